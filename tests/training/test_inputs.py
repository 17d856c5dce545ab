"""Ranges, sizes, uploads and labels, as `fit` and the commands take them."""

import ast
import io
import re
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from somcaps.datasets import DataError, DataWarning
from somcaps.datasets.own import Levels, fitted
from somcaps.training import fit, labels, load_model
from somcaps.training.decoding import describe
from somcaps.training.recipe import Recipe
from tests.conftest import ROOT
from tests.datasets.pictures import picture, png, put
from tests.datasets.test_depths import CHANNELS, SCENE, png_files, whole
from tests.training.support import assert_refused, assert_same_run, command, stop_early, succeed, train
from tests.training.test_fit import IMAGES, LABELS, SHORT


def test_narrow_scans_get_a_warning_whose_range_keeps_them_and_is_stored(tmp_path):
    scans = (
        np.random.default_rng(0).integers(1000, 1050, (16, 8, 8, 1))
        + np.arange(16)[:, None, None, None] % 2 * 50
    )
    for at, scan in enumerate(scans):
        (tmp_path / "scans" / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / "ab"[at % 2] / f"{at}.png").write_bytes(png(scan, 16))
    given = (tmp_path / "scans", "--out", tmp_path / "run", "--overwrite", "--epochs", 1)
    said = succeed(*given).err
    assert (
        "16 of 16 images lose nearly all their contrast at 8 bits; train with --pixel-range 1000 1099" in said
    )
    assert "warning" not in succeed(*given, "--pixel-range", 1000, 1099).err
    model, seen = load_model(tmp_path / "run"), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
    model.predict(tmp_path / "scans/a/0.png")
    torch.testing.assert_close(seen[0], torch.tensor(scans[0, ..., 0] - 1000) / 99, atol=0.002, rtol=0)
    assert model.preprocessing["pixel_range"] == [1000, 1099]
    assert "warning" not in command("evaluate", tmp_path / "run").err
    with pytest.warns(DataWarning, match="contrast.*1000 for black and 1099 for white"):
        model.predict(png(scans[0] - 1000, 8))


def test_an_array_out_of_its_range_is_never_skipped():
    with pytest.raises(DataError, match=r"^data\[0\]: int16 pixels .* --pixel-range LOW HIGH$"):
        fit(IMAGES.short() - 1000, LABELS, skip_unreadable=True, **SHORT)


@pytest.mark.slow
def test_the_size_may_be_a_height_and_a_width(photos, tmp_path):
    given = ("--image-size", "9x16", photos, "--epochs", 2, "--device", "cpu")
    succeed(*given, "--out", tmp_path / "a")
    stop_early(*given, "--out", tmp_path / "b")
    model = fit(photos, image_size=[9, 16], out=tmp_path / "b", resume=True, device="cpu", verbose=False)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert model.image_shape == load_model(tmp_path / "a").image_shape == (3, 9, 16)
    assert_refused(train(photos, "--image-size", "9x4"), "--image-size", "at least 8, got 4")
    assert_refused(train(photos, "--pixel-range", -1, -5), "--pixel-range", "from low to high, got -1 to -5")
    assert train(photos, "--image-size", "9x").status == 2


def test_predict_takes_bytes_and_open_files(trained):
    model, path = load_model(trained[0]), trained[1] / "08/0.png"
    data, expected = path.read_bytes(), model.predict(path)[0][1:]
    (written := io.BytesIO()).write(data)
    with path.open("rb") as file:
        forms = [data, bytearray(data), memoryview(data), written, file]
        assert [model.predict(form)[0][1:] for form in forms] == [expected] * 5
        assert [each.label for each in model.predict(forms)] == [expected[0]] * 5
    assert model.regions(data) == model.regions(path)
    with pytest.raises(DataError, match=r"images\[0\]: a web page"):
        model.predict(b"<html>Not found</html>")
    with path.open(encoding="utf-8") as file, pytest.raises(DataError, match="open it with 'rb'"):
        model.predict(file)


def documented_prepare():
    page = (ROOT / "docs" / "your-images.md").read_text(encoding="utf-8")
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "onnxruntime" in block)
    kept = [
        node
        for node in ast.parse(code).body
        if "session" not in ast.unparse(node) and "about" not in ast.unparse(node)
    ]
    exec("\n".join(ast.unparse(node) for node in kept if "onnxruntime" not in ast.unparse(node)), names := {})
    return names["prepare"]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_documented_function_prepares_pictures_as_predict_does(channels):
    prepare, shape = documented_prepare(), (channels, 9, 4)
    files = [
        data
        for mode in CHANNELS
        for bits in (8, 16)
        for data, _ in png_files(mode, bits)
        if bits == 8 or b"tRNS" not in data
    ]
    cut_out = Image.fromarray(whole(SCENE, 8).astype(np.uint8))
    for image, kind in (
        (picture().convert("CMYK"), "JPEG"),
        (cut_out, "WEBP"),
        (cut_out.quantize(), "PNG"),
        (cut_out, "GIF"),
    ):
        image.save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    cases = [(data, None) for data in files] + [(png(900 + whole(SCENE[..., :1], 8), 16), (950, 1100))]
    for data, pixel_range in cases:
        found = prepare(io.BytesIO(data), describe(shape, pixel_range))
        assert found.dtype == np.float32
        assert np.array_equal(np.rint(255 * found), fitted(data, shape, Levels(pixel_range)))


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["cat", "dog", "cat;dog"], "'cat;dog' look like lists"),
        (["Mass|Nodule", "Mass|Edema", "No Finding"], "lists"),
        (["['cat']", "['dog']", "['cat', 'dog']"], "lists"),
        (["clear primary", "clear primary water", "haze primary", "haze water", "cloudy"], "lists"),
        (["0", "1", "0 1"], "lists"),
        (["3.7", "12,5", "4"], "'3.7', '12,5' look like measurements"),
        (["dog", "hot dog", "pot", "sea lion", "lion"], None),
        (["red car", "blue car", "red bus", "blue bus"], None),
        (["T-shirt/top", "Shirt", "crème, brûlée", "a;b"], None),
        (["08", "8", "5.0"], None),
    ],
)
def test_labels_that_are_no_classes_get_a_warning(names, doubt, recwarn):
    labels.warn_of_classes("data", Counter(names * 2), Recipe())
    said = [str(each.message) for each in recwarn]
    assert len(said) == bool(doubt)
    assert all(doubt in each and "one label an image" in each and "no regression" in each for each in said)


def test_classes_that_differ_by_case_or_a_full_stop_get_a_warning():
    with pytest.warns(DataWarning, match=r"'Red\.', 'red' look alike"):
        labels.warn_of_classes("data", Counter(["Red.", "red", "a", "A"]), Recipe())


@pytest.mark.parametrize(
    "given",
    [np.linspace(0, 1, 24), [[0, 1]] * 24, np.eye(3)[LABELS] + np.eye(3)[LABELS - 1], np.arange(20, 44)],
    ids=["floats", "lists", "multi-hot", "ages"],
)
def test_fit_refuses_measurements_and_lists(given):
    with pytest.raises(DataError, match=r"one label an image.*no regression or multi-label"):
        fit(IMAGES, given, **SHORT)


@pytest.mark.parametrize(
    "table",
    [
        "file,kg\n0,1.5\n1,2.5\n2,7",
        "file,cat,dog\n0,1,0\n1,1,1\n2,0,1",
        "file,label\n0,a\n0,b\n1,a\n1,b\n2,a",
    ],
    ids=["measurements", "a column each", "a row each"],
)
def test_so_does_the_command(tmp_path, table):
    (put(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text(table, encoding="utf-8")
    result = train(tmp_path, "--out", tmp_path / "run")
    assert (result.status, "one label an image" in result.err) == (1, True)


def test_nothing_outside_the_data_sets_reaches_into_them():
    folders = ("somcaps/training", "somcaps/cli", "examples", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert len(files) > 40
    assert [path.name for path in files if "somcaps.datasets._" in path.read_text(encoding="utf-8")] == []


def test_a_size_may_be_oblong():
    assert fit(IMAGES, LABELS, image_size=(8, 16), **SHORT).image_shape == (3, 8, 16)
