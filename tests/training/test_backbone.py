"""Pretrained backbones, stood in for by tiny random ones in a local folder."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from somcaps.training import TrainingError, backbone, fit, load_model
from tests.training.support import (
    assert_refused,
    assert_same_run,
    command,
    metrics,
    read,
    stop_early,
    succeed,
    tiny_backbone,
    train,
)

transformers = pytest.importorskip("transformers")
AutoImageProcessor = pytest.importorskip("transformers.models.auto.image_processing_auto").AutoImageProcessor


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    return {kind: tiny_backbone(folder / kind, kind) for kind in ("vit", "dinov2_with_registers", "resnet")}


@pytest.mark.parametrize(("kind", "skipped"), [("vit", 1), ("dinov2_with_registers", 10), ("resnet", None)])
def test_features_are_the_model_s_own_under_its_own_normalisation(hub, kind, skipped):
    found, size = backbone.download(str(hub[kind]), None, True)
    images = torch.rand(2, 3, *size)
    pixels = (images - torch.tensor([0.2, 0.4, 0.6])[:, None, None]) * torch.tensor([2, 4, 8])[:, None, None]
    expected = transformers.AutoModel.from_pretrained(hub[kind])(pixels).last_hidden_state
    if skipped:
        expected = (expected[:, skipped:] + expected[:, :1]).view(2, 4, 4, 16).permute(0, 3, 1, 2)
    assert size == (16, 16)
    torch.testing.assert_close(found.train()(images), F.layer_norm(expected, (16, 4, 4)))
    assert found(torch.rand(1, 3, 50, 50)).shape[2] in (6, 7)  # 12 or 13 rows, averaged in pairs


SQUARE = {"height": 16, "width": 16}


@pytest.mark.parametrize(
    "settings",
    [
        {
            "image_processor_type": "MobileViTImageProcessor",
            "size": {"shortest_edge": 16},
            "crop_size": SQUARE,
        },
        {"image_processor_type": "EfficientNetImageProcessor", "size": SQUARE, "rescale_offset": True},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 16},
        {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 16, "width": 24},
            "do_rescale": False,
        },
    ],
    ids=["blue-first", "normalised-twice", "defaults", "oblong-and-unscaled"],
)
def test_a_backbone_gets_what_its_own_processor_gives(hub, tmp_path, settings):
    folder = shutil.copytree(hub["resnet"], tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8")
    found, size = backbone.download(str(folder), None, True)
    pixels, seen = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8), []
    expected = AutoImageProcessor.from_pretrained(folder)(Image.fromarray(pixels), return_tensors="pt")
    again = backbone.rebuild(found.description, frozen=True)
    again.model.register_forward_pre_hook(
        lambda *call: seen.append(call[2]["pixel_values"]), with_kwargs=True
    )
    again(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(seen[0], expected["pixel_values"].float(), atol=1e-4, rtol=1e-4)


# As the hub has it, but for the statistics and the size.
DINOV3 = {"image_processor_type": "DINOv3ViTImageProcessorFast", "size": SQUARE, "resample": 2}
DINOV3 |= dict.fromkeys(("default_to_square", "do_normalize", "do_rescale", "do_resize"), True)
DINOV3 |= dict.fromkeys(("crop_size", "device", "do_center_crop", "do_convert_rgb", "return_tensors"))


def test_dinov3_needs_no_torchvision(tmp_path):
    found, size = backbone.download(str(tiny_backbone(tmp_path, "dinov3_vit", **DINOV3)), None, True)
    assert (size, found(torch.rand(2, 3, *size)).shape) == ((16, 16), (2, 16, 4, 4))
    assert found.mean.flatten().tolist() == pytest.approx([0.2, 0.4, 0.6])
    assert found.std.flatten().tolist() == [0.5, 0.25, 0.125]


def test_no_plain_processor_stands_in_for_one_with_a_step_of_its_own(tmp_path, monkeypatch):
    def absent(*_, **__):
        raise ImportError("it needs torchvision")

    monkeypatch.setattr(AutoImageProcessor, "from_pretrained", absent)
    with pytest.raises(TrainingError, match="it needs torchvision"):
        backbone.download(str(tiny_backbone(tmp_path, "resnet", do_flip_channel_order=True)), None, True)


@pytest.mark.parametrize(
    "content", [b'{"size": 16,}', b"", b"[]", b"\xff\xfe{\0}\0", b'{"image_mean": [0.5, 1]}']
)
def test_only_an_absent_processor_file_means_imagenet_s_statistics(hub, tmp_path, content):
    file = shutil.copytree(hub["resnet"], tmp_path / "model") / "preprocessor_config.json"
    file.write_bytes(content)
    with pytest.raises(TrainingError, match=r"its preprocessor_config\.json cannot be used"):
        backbone.download(str(file.parent), (16, 16), True)
    file.unlink()
    assert backbone.download(str(file.parent), (16, 16), True)[0].description["mean"] == [0.485, 0.456, 0.406]


def test_a_processor_that_does_more_than_scale_is_refused(hub, monkeypatch):
    def brightening(image, return_tensors):
        return {"pixel_values": torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] ** 0.5}

    monkeypatch.setattr(AutoImageProcessor, "from_pretrained", lambda *_, **__: brightening)
    with pytest.raises(TrainingError, match="does more to pixels than scale each channel"):
        backbone.download(str(hub["resnet"]), None, True)


@pytest.mark.parametrize("size", [(20, 20), (12, 40)])
def test_a_map_with_its_channels_last_is_turned(hub, monkeypatch, size):
    images, forward = torch.rand(2, 3, *size), transformers.ResNetModel.forward
    expected = backbone.download(str(hub["resnet"]), size, True)[0](images)

    def channels_last(self, pixel_values):
        output = forward(self, pixel_values)
        output.last_hidden_state = output.last_hidden_state.movedim(1, 3)
        return output

    monkeypatch.setattr(transformers.ResNetModel, "forward", channels_last)
    found = backbone.download(str(hub["resnet"]), size, True)[0]
    torch.testing.assert_close(found(images), expected)
    assert found.description["width"] == 16


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "grid"), [("dinov2_with_registers", (4, 8)), ("swin", (2, 4))])
def test_the_tokens_of_an_oblong_image_are_on_their_grid(photos, tmp_path, kind, grid):
    given = {"image_size": (16, 32), "options": {"m": 2}, "epochs": 1, "verbose": False, "device": "cpu"}
    model = fit(photos, backbone=tiny_backbone(tmp_path / kind, kind), out=tmp_path / "run", **given)
    assert model.backbone(torch.rand(1, 3, 16, 32)).shape[2:] == grid
    loaded = load_model(tmp_path / "run")
    torch.testing.assert_close(loaded.probabilities(photos), model.probabilities(photos))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"), [("resnet", ()), ("resnet", ("--fine-tune",)), ("vit", ("--fine-tune",))]
)
def test_a_run_resumes_and_predicts_without_the_backbone_s_folder(hub, photos, tmp_path, kind, more):
    folder = shutil.copytree(hub[kind], tmp_path / "model")
    given = (photos, "--backbone", folder, "--epochs", 2, "--image-size", 20, "--device", "cpu", *more)
    succeed(*given, "--out", tmp_path / "a")
    stop_early(*given, "--out", tmp_path / "b")
    shutil.rmtree(folder)
    assert "after epoch 1 of 2" in succeed("--resume", "--out", tmp_path / "b", "--device", "cpu").out
    assert_same_run(tmp_path / "a", tmp_path / "b")

    found = json.loads(command("evaluate", tmp_path / "b", "--json").out)
    assert found["accuracy"] == metrics(tmp_path / "a")["validation_accuracy"]
    before = transformers.AutoModel.from_pretrained(hub[kind]).state_dict()
    after = load_model(tmp_path / "b").backbone.model.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert bool(changed) == bool(more)
    assert not [name for name in changed if "running" in name]


@pytest.mark.slow
@pytest.mark.parametrize(("more", "copies"), [((), 1), (("--flip",), 2)])
def test_a_frozen_backbone_sees_each_image_once_and_its_head_learns(
    hub, photos, tmp_path, monkeypatch, more, copies
):
    sizes, forward = [], backbone.Pretrained.forward
    monkeypatch.setattr(
        backbone.Pretrained, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x)
    )
    succeed(photos, "--backbone", hub["resnet"], "--epochs", 15, "--out", tmp_path, *more)
    assert [size for size in sizes if size > 2] == [18] * copies + [6]
    assert metrics(tmp_path)["validation_accuracy"] == 1


@pytest.mark.slow
def test_it_exports(hub, photos, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    succeed(photos, "--backbone", hub["vit"], "--epochs", 1, "--image-size", 36, "--out", tmp_path)
    model, images = load_model(tmp_path), torch.rand(5, 3, 36, 36)
    model.export(tmp_path / "a.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "a.onnx").run(["scores"], {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(images).scores, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_stored_configuration_cannot_ask_for_code(hub, photos, tmp_path):
    succeed(photos, "--backbone", hub["vit"], "--epochs", 1, "--out", tmp_path)
    stored, expected = read(tmp_path / "checkpoint.pt"), load_model(tmp_path).predict(photos)
    asks = dict.fromkeys(("attn_implementation", "_attn_implementation"), "no-such-kind")
    asks["auto_map"] = {"AutoModel": "absent.Model"}
    stored["backbone"]["config"] = json.dumps(json.loads(stored["backbone"]["config"]) | asks)
    torch.save(stored, tmp_path / "checkpoint.pt")
    assert load_model(tmp_path).predict(photos) == expected


@pytest.mark.slow
def test_a_backbone_that_cannot_serve_is_refused(hub, photos, tmp_path, monkeypatch):
    deeper = shutil.copytree(hub["vit"], tmp_path / "deeper")
    config = json.loads((deeper / "config.json").read_text(encoding="utf-8"))
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}), encoding="utf-8")
    causes = {
        tmp_path / "absent": "no such folder",
        photos: "cannot be loaded",
        tiny_backbone(tmp_path / "bert", "bert"): "takes no images",
        deeper: "its files lack",
    }
    for folder, cause in causes.items():
        assert_refused(
            train(photos, "--backbone", folder, "--out", tmp_path / "out"), f"--backbone {folder}", cause
        )
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = train(photos, "--backbone", hub["vit"], "--out", tmp_path / "out")
    assert_refused(result, "a pretrained backbone", "pip install transformers")
