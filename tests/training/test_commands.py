"""`somcaps evaluate`, `predict` and `export`."""

import csv
import io
import json
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from somcaps import cli
from somcaps.training import TrainingError, drawing, folders, load_model
from somcaps.training.classifier import CustomClassifier
from somcaps.training.evaluation import tally
from somcaps.training.text import inert, quoted
from tests.datasets.pictures import colours, picture
from tests.training.support import (
    BLUE,
    GREEN,
    RED,
    assert_refused,
    command,
    contents,
    flags,
    metrics,
    succeed,
)


@pytest.fixture
def new(tmp_path):
    folder = tmp_path / "new"
    (folder / "more").mkdir(parents=True)
    picture(1, (300, 200), (200, 40, 40)).save(folder / "a.JPG")
    picture(2, (5, 9), (40, 200, 40)).save(folder / "b.webp")
    picture(3, (40, 40), (40, 40, 200)).save(folder / "more" / "a.png")
    (folder / "._a.JPG").write_bytes(b"clutter")
    return folder


def test_predict_prints_json_from_the_checkpoint_alone(trained, new, tmp_path):
    (tmp_path / "moved").mkdir()
    shutil.copy(trained[0] / "checkpoint.pt", tmp_path / "moved")
    found = json.loads(command("predict", tmp_path / "moved", new / "*.webp", "--json", new).out)
    names = [("b.webp", GREEN), ("a.JPG", RED), ("b.webp", GREEN), ("more/a.png", BLUE)]
    assert [(each["path"], each["label"]) for each in found] == [
        (str(new / name), label) for name, label in names
    ]
    assert all(
        list(each) == ["path", "label", "probability"] and 0.5 < each["probability"] <= 1 for each in found
    )


def test_predict_prints_a_table_and_csv_that_a_spreadsheet_keeps_as_text(trained, new, monkeypatch):
    header, *rows = command("predict", trained[0], new).out.splitlines()
    assert [row[header.index("label") :].split()[0] for row in rows] == [RED, GREEN, "bleu,"]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["predict", str(trained[0]), str(new), "--csv"]) == 0
    rows = csv.DictReader(io.StringIO(sys.stdout.buffer.getvalue().decode("utf-8-sig")))
    assert [row["label"] for row in rows] == [f"'{RED}", GREEN, BLUE]
    assert [inert(cell)[0] for cell in ("+1", "-1", "@a", " =1", "\t1", "a=1")] == [*"'''''a"]


def test_predict_lists_what_it_cannot_read(trained, new):
    (new / "empty.png").touch()
    given = ("predict", trained[0], new, new / "absent.png", "--json")
    result = command(*given)
    assert (result.status, result.out, len(result.err.splitlines())) == (1, "", 3)
    result = command(*given, "--skip-unreadable")
    assert (len(json.loads(result.out)), "absent.png" in result.err) == (3, True)


def test_predict_saves_a_picture_for_each_image_though_names_repeat(trained, new, tmp_path):
    assert command("predict", trained[0], new, "--regions", tmp_path / "seen").status == 0
    assert sorted(contents(tmp_path / "seen")) == ["a.regions-2.png", "a.regions.png", "b.regions.png"]


def test_the_regions_are_where_the_class_s_colour_is_and_add_up_to_its_lead(trained):
    model, image = load_model(trained[0]), torch.tensor([200, 40, 40])[:, None, None].repeat(1, 12, 12) / 255
    image[:, :4] = torch.tensor([40, 200, 40])[:, None, None] / 255
    votes, logits = model._votes(image[None])
    assert model.classes[logits.argmax()] == RED
    assert votes[-1].mean() > votes[0].mean()
    torch.testing.assert_close(votes.sum(), logits.max() - logits.mean())


def test_evaluate_repeats_the_run_s_own_score(trained):
    result = command("evaluate", trained[0])
    assert "Accuracy 100.00% on 6 validation images" in result.out
    with Image.open(trained[0] / "confusion.png") as picture:
        assert picture.format == "PNG"
    assert "the run trained on most of these" in command("evaluate", *trained).err


def test_evaluate_needs_no_leave_to_write_unless_a_picture_is_asked_for(trained, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(folders, "write_atomically", refuse)
    result, asked = command("evaluate", trained[0], "--json"), trained[0] / "confusion.png"
    assert (result.status, json.loads(result.out)["accuracy"]) == (0, 1)
    assert f"Left out {asked}" in result.err
    assert_refused(command("evaluate", trained[0], "--confusion", asked), asked, "Permission denied")


@pytest.mark.slow
def test_evaluate_knows_its_own_images_after_they_have_moved(trained, tmp_path):
    moved = command("evaluate", trained[0], shutil.copytree(trained[1], tmp_path / "moved"), "--json")
    held_out = json.loads(command("evaluate", trained[0], "--json").out)
    assert json.loads(moved.out)["confusion"] == held_out["confusion"]
    assert "only those held out are scored" in moved.err


def test_evaluate_names_the_worst_mistakes(trained, tmp_path):
    folder = colours(tmp_path / "check", 3, 1, {RED: (200, 40, 40), GREEN: (40, 200, 40)})
    (folder / GREEN / "0.png").rename(folder / RED / "wrong.png")
    found = json.loads(command("evaluate", trained[0], folder, "--json").out)
    assert found["confusion"] == [[2, 0, 0], [1, 3, 0], [0, 0, 0]]
    assert found["precision"] == {GREEN: 2 / 3, RED: 1, BLUE: None}
    assert found["recall"] == {GREEN: 1, RED: 3 / 4, BLUE: None}
    assert (found["accuracy"], found["balanced_accuracy"]) == (5 / 6, 7 / 8)
    last = command("evaluate", trained[0], folder).out.splitlines()[-2]
    assert last.split()[:3] == [str(folder / RED / "wrong.png"), RED, GREEN]
    (folder / GREEN).rename(folder / "8")
    assert_refused(command("evaluate", trained[0], folder), folder, "classes that the model lacks: '8'")


@pytest.mark.slow
def test_evaluate_does_not_guess_at_a_split_that_has_changed(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data")
    succeed(folder, "--epochs", 1, "--out", tmp_path / "run")
    (folder / "blue/0.png").unlink()
    assert_refused(command("evaluate", tmp_path / "run"), folder, "has changed since the run")
    shutil.rmtree(folder)
    assert_refused(command("evaluate", tmp_path / "run"), folder, "give the PATH")


@pytest.mark.slow
def test_multimnist_is_counted_by_digit_and_by_image(data, tmp_path):
    labels = torch.tensor([[0, 1], [1, 0], [2, 0], [2, 3]])
    found = tally([torch.tensor([[9.0, 8, 1, 0]] * 4)], labels, tuple("abcd"))
    assert (found.accuracy, found.image_accuracy) == (5 / 8, 2 / 4)
    assert [each[:3] for each in found.mistakes] == [
        ("image 3", "c", "a"),
        ("image 2", "c", "b"),
        ("image 3", "d", "b"),
    ]
    said = succeed(*flags(data, tmp_path, "--dataset", "multimnist", "--epochs", 1)).out
    by_digit, by_image = (metrics(tmp_path)[f"test_{kind}accuracy"] for kind in ("", "image_"))
    assert f"{by_digit:.2%} by digit and {by_image:.2%} by image" in said
    assert f"both digits right, it is {by_image:.2%}" in command("evaluate", tmp_path).out


@pytest.mark.parametrize("count", [2, 1000])
def test_the_confusion_matrix_is_dark_where_the_counts_are(count):
    counts = torch.zeros(count, count, dtype=torch.int64)
    counts[0, -1] = 7
    drawn = np.asarray(drawing.confusion(counts, ["$^$\n"] * count))
    rows, columns = (drawn == (8, 64, 140)).all(2).nonzero()
    assert rows.max() < 55
    assert columns.min() > drawn.shape[1] - 55


@pytest.fixture
def runtime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


@pytest.mark.slow
def test_the_onnx_file_serves_by_itself(trained, new, tmp_path, runtime):
    assert command("export", trained[0], "--out", tmp_path / "a/model.onnx").status == 0
    assert list(contents(tmp_path / "a")) == ["model.onnx"]
    session = runtime.InferenceSession(tmp_path / "a/model.onnx")
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    size, files = (
        (about["preprocessing"]["width"], about["preprocessing"]["height"]),
        [new / "a.JPG", new / "b.webp"] * 3,
    )
    images = np.stack([Image.open(file).resize(size, Image.Resampling.BICUBIC) for file in files])
    (found,) = session.run(
        ["probabilities"], {"images": images.transpose(0, 3, 1, 2).astype(np.float32) / 255}
    )
    np.testing.assert_allclose(found, load_model(trained[0]).probabilities(files), atol=1e-4)
    assert [about["classes"][at] for at in found.argmax(1)] == [RED, GREEN] * 3
    assert b"classifiers.py" not in (tmp_path / "a/model.onnx").read_bytes()


@pytest.mark.slow
def test_a_file_that_fails_the_check_is_not_put_in_place(tmp_path, runtime):
    class OtherWhenExported(torch.nn.Flatten):
        def forward(self, images):
            return super().forward(images) + 0.1 * torch.compiler.is_exporting()

    model = CustomClassifier(
        torch.nn.Sequential(OtherWhenExported(), torch.nn.Linear(4, 2)), (1, 2, 2), ("a", "b")
    )
    torch.nn.init.ones_(model.model[1].weight)
    (tmp_path / "model.onnx").write_bytes(b"the last good one")
    with pytest.raises(TrainingError, match=r"differ from the model's by 0\.4, so nothing was written"):
        model.export(tmp_path / "model.onnx")
    assert contents(tmp_path) == {"model.onnx": b"the last good one"}


def test_export_names_the_package_to_install(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert_refused(command("export", trained[0], "--out", tmp_path / "a.onnx"), "export", "pip install onnx")


@pytest.mark.parametrize(("name", "flag"), [("export", "--out"), ("evaluate", "--confusion")])
def test_a_slip_cannot_replace_the_checkpoint(trained, name, flag):
    path, before = trained[0] / "checkpoint.pt", contents(trained[0])
    assert_refused(command(name, trained[0], flag, path), path, "must end in")
    assert contents(trained[0]) == before


@pytest.mark.parametrize(
    ("path", "sh", "cmd"),
    [
        ("runs/a-1", "runs/a-1", "runs/a-1"),
        ("it's a & b", '"it\'s a & b"', '"it\'s a & b"'),
        ("$HOME", "'$HOME'", '"$HOME"'),
        ("my runs\\", "'my runs\\'", '"my runs\\\\"'),
        ("%PATH%", '"%PATH%"', '""^%"PATH"^%""'),
    ],
)
def test_a_printed_path_is_one_argument(path, sh, cmd):
    assert (quoted(path, windows=False), quoted(path, windows=True)) == (sh, cmd)
    assert shlex.split(sh) == [path]
