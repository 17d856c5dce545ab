import io
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from somcaps.training import load_model
from somcaps.training.checkpoint import load_run
from somcaps.training.error import TrainingError
from somcaps.training.recipe import Recipe
from tests.datasets.support import allocating_under
from tests.training.support import assert_refused, read, slow_but, train


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def zipped(content, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        archive.writestr("archive/data.pkl", content)
    return buffer.getvalue()


def flipped(content, position, bit=0):
    return content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]


def first_weight(content):
    return read(io.BytesIO(content))["model"]["backbone.0.weight"].numpy().tobytes()


def central_header(content, name):
    return content.rindex(b"PK\x01\x02", 0, content.rindex(name + b"PK"))


def assert_not_resumed(folder, cause):
    path = folder / "checkpoint.pt"
    before = sorted(os.listdir(folder)), path.stat().st_mtime_ns
    assert_refused(train("--resume", "--out", folder), path, cause)
    assert (sorted(os.listdir(folder)), path.stat().st_mtime_ns) == before


def assert_same_state(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(first.optimizer_state, second.optimizer_state, rtol=0, atol=0)
    assert (first.recipe, first.history) == (second.recipe, second.history)


def test_load_model_gives_the_final_weights_in_eval_mode_and_draws_nothing(unbroken, recwarn):
    state = torch.get_rng_state()
    model = load_model(str(unbroken))
    torch.testing.assert_close(model.state_dict(), read(unbroken / "weights.pt"), rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert not recwarn


def test_load_model_warns_of_an_unfinished_run(stopped):
    with pytest.warns(UserWarning, match="only 1 of 3 epochs"):
        load_model(stopped)


def test_load_model_names_the_missing_file(tmp_path):
    with pytest.raises(TrainingError, match=r"checkpoint\.pt: no such file"):
        load_model(tmp_path)


DAMAGE = {
    "empty": (lambda good: b"", "it is empty"),
    "cut": (lambda good: good[: len(good) // 2], "not a zip file"),
    "last-byte-missing": (lambda good: good[:-1], "not a zip file"),
    "start-missing": (lambda good: good[1000:], "damaged"),
    "zeros": (lambda good: bytes(len(good)), "not a zip file"),
    "html": (lambda good: b"<html>Not found</html>", "not a zip file"),
    "plain-pickle": (lambda good: pickle.dumps({"format": 1}), "not a zip file"),
    "flipped-weight": (lambda good: flipped(good, good.index(first_weight(good))), "CRC"),
    "claims-2-GiB": (lambda good: flipped(good, central_header(good, b"data/0") + 27, 7), "more bytes"),
    "bomb": (lambda good: zipped(bytes(2**25), zipfile.ZIP_DEFLATED), "compressed"),
    "another-zip": (lambda good: zipped(b"notes"), "damaged"),
    "a-state-dict": (lambda good: saved(read(io.BytesIO(good))["model"]), "not a checkpoint of somcaps"),
    "a-tensor": (lambda good: saved(torch.zeros(3)), "not a checkpoint of somcaps"),
}


@pytest.mark.parametrize("kind", slow_but(DAMAGE, "empty", "cut", "flipped-weight", "a-state-dict"))
def test_a_damaged_file_gets_one_line(stopped, kind):
    path, (damage, cause) = stopped / "checkpoint.pt", DAMAGE[kind]
    path.write_bytes(damage(path.read_bytes()))
    with allocating_under(16):
        assert_not_resumed(stopped, cause)


@pytest.mark.skipif(os.name == "nt", reason="would write 4 GiB, as files there are not sparse")
def test_a_file_over_the_limit_is_not_read(stopped):
    os.truncate(stopped / "checkpoint.pt", 2**32 + 1)  # sparse
    assert_not_resumed(stopped, "over the limit of 4096 MiB")


def test_an_object_in_a_checkpoint_is_never_built(stopped, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "recipe": MakesAFolder()}, stopped / "checkpoint.pt")
    assert_not_resumed(stopped, "more than tensors and plain values")
    assert not (tmp_path / "ran").exists()


FIRST = "backbone.0.weight"
EDITS = {
    "newer": (lambda c: c.update(format=5), "has format 5, and this somcaps reads up to 4"),
    "format": (lambda c: c.update(format="1"), "format must be an integer"),
    "unknown-setting": (lambda c: c["recipe"].update(colour=1), "colour"),
    "bad-setting": (lambda c: c["recipe"].update(epochs=0), "epochs must be at least 1"),
    "other-router": (lambda c: c["recipe"].update(routing="sum"), "do not fit"),
    "wide": (lambda c: c["recipe"].update(stages=((2000, 2000),)), "do not fit"),
    "huge-images": (lambda c: c.update(image_shape=(1, 10**6, 10**6)), "over the limit"),
    "many-classes": (lambda c: c.update(classes=["a"] * 99), "do not fit"),
    "unnamed-classes": (lambda c: c.update(classes=list(range(10))), "classes must be names"),
    "preprocessing": (lambda c: c["preprocessing"].update(resize="crop"), "preprocessing"),
    "missing-weight": (lambda c: c["model"].pop(FIRST), "do not fit"),
    "integer-weight": (lambda c: c["model"].update({FIRST: c["model"][FIRST].long()}), "do not fit"),
    "no-optimiser": (lambda c: c["optimizer_state"].clear(), "optimiser"),
    "no-step": (lambda c: c["optimizer_state"][0].pop("step"), "optimiser"),
    "bad-moment": (lambda c: c["optimizer_state"][0].update(exp_avg=torch.zeros(1)), "optimiser"),
    "no-epochs": (lambda c: c.update(history=[]), "optimiser"),
    "other-history": (lambda c: c["history"][0].update(epoch=2), "epoch must be one of 1"),
    "bad-history": (lambda c: c["history"][0].update(validation_loss="low"), "must be a number"),
    "stray-best": (lambda c: c.update(best=c["model"]), "best epoch do not fit"),
    "bad-option": (lambda c: c["recipe"].update(options={"colour": 1}), "'colour' does not exist"),
    "too-many-epochs": (lambda c: c.update(history=c["history"][:1] * 4), "4 epochs, out of 3"),
    "data": (lambda c: c.update(data=5), "data must be a path"),
    "fingerprint": (lambda c: c.update(fingerprint=torch.zeros(2)), "fingerprint must be an integer"),
}


@pytest.mark.parametrize("kind", slow_but(EDITS, "newer", "bad-setting", "missing-weight", "stray-best"))
def test_wrong_contents_get_one_line_before_a_model_is_allocated(stopped, monkeypatch, kind):
    path, (edit, cause), build, devices = stopped / "checkpoint.pt", EDITS[kind], Recipe.build, set()
    stored = read(path)
    edit(stored)
    torch.save(stored, path)
    monkeypatch.setattr(
        Recipe, "build", lambda *given: devices.add(torch.empty(0).device.type) or build(*given)
    )
    assert_not_resumed(stopped, cause)
    assert devices <= {"meta"}


@pytest.mark.slow
def test_every_key_is_needed(stopped):
    stored = read(stopped / "checkpoint.pt")
    for key in stored.keys() - {"format"}:
        torch.save({name: value for name, value in stored.items() if name != key}, stopped / "checkpoint.pt")
        assert_not_resumed(stopped, f"'{key}' is missing")


@pytest.mark.slow
def test_a_tensor_flagged_as_a_folder_is_not_read_as_uninitialised_memory(stopped):
    path, expected = stopped / "checkpoint.pt", load_run(stopped)
    good = path.read_bytes()
    path.write_bytes(flipped(good, central_header(good, b"data/0") + 38, 4))
    assert_same_state(load_run(stopped), expected)


@pytest.mark.slow
def test_a_flipped_bit_is_refused_or_changes_nothing(stopped):
    path, expected = stopped / "checkpoint.pt", load_run(stopped)
    good, refusals = path.read_bytes(), []

    # The headers at both ends are the part that no checksum covers.
    @settings(max_examples=25)
    @given(st.integers(0, 99) | st.integers(good.index(b"PK\x01\x02"), len(good) - 1), st.integers(0, 7))
    def check(position, bit):
        path.write_bytes(flipped(good, position, bit))
        try:
            found = load_run(stopped)
        except TrainingError as error:
            refusals.append(str(error))
        else:
            assert_same_state(found, expected)

    check()
    assert len(refusals) > 2
    assert all(message.startswith(f"{path}: damaged checkpoint: ") for message in refusals)
