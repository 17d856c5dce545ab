"""What a release stored, every later release must load. Add fixtures; never change or remove one.

fixtures/format-1/layers.pt is the state dict of `layers`, and checkpoint.pt is a run on the bundled sample,
stopped after one of its two epochs. outputs.pt has inputs, and what those two made of them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps.generative import CapsuleMixture, TopDownAttention
from somcaps.training import load_model
from tests.training.support import read, succeed

FOLDER = Path(__file__).parent / "fixtures" / "format-1"


def layers():
    def routed(router):
        return sc.CapsuleLayer(sc.ReducedVotes(8, 3, 4, 5), router)

    heads = {
        "som": routed(sc.SOMRouting(4, 5)),
        "shared": sc.CapsuleLayer(sc.SharedVotes(8, 3, 2, 5), sc.SOMRouting(4, 5)),
        "per_sample": routed(sc.PerSampleSOMRouting(4, 5)),
        "literal": routed(sc.PerSampleSOMRouting(4, 5, rule="literal")),
        "dynamic": routed(sc.DynamicRouting(4, 5)),
        "sum": routed(sc.SumRouting(4, 5)),
        "kmeans": routed(sc.KMeansRouting(4, 5)),
        "em": routed(sc.EMRouting(4, 5)),
        "attention": routed(sc.SelfAttentionRouting(4, 5, num_votes=8)),
        "vmf": routed(sc.VMFRouting(4, 5)),
        "conv": sc.CapsuleConv2d(2, 3, sc.DynamicRouting(2, 4), (1, 2)),
        "dense_decoder": sc.DenseDecoder(8, 3, (1, 4, 4), hidden=(6,)),
        "conv_decoder": sc.ConvDecoder(8, 3, (1, 4, 4), hidden=(3, 2)),
    }
    others = {
        "primary": sc.PrimaryCaps(1, 2, 3, 3),
        "mixture": CapsuleMixture(8, 3, 4, 5),
        "top_down": TopDownAttention(8, 3, 4, 5),
    }
    return nn.ModuleDict({"heads": nn.ModuleDict(heads), **others}).eval()


def on_flat_grid(layer, grid):
    """Run the `CapsuleConv2d` that takes a `ConvCapsuleLayer`'s state dict, or that layer out of a pickle."""
    scores, capsules = layer(grid)
    return scores.flatten(1), capsules.flatten(1, -2)


def outputs(model, images):
    children = model["primary"](images)
    found = {name: head(children) for name, head in model["heads"].items() if name != "conv"}
    found["conv"] = on_flat_grid(model["heads"]["conv"], children.unflatten(1, (2, 2, 2)))
    parents = found["dynamic"].capsules
    found |= {
        "mixture": model["mixture"](children, parents),
        "top_down": model["top_down"](children, parents),
    }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in found.items()}


def test_stored_layers_give_the_stored_outputs():
    model, stored = layers(), read(FOLDER / "outputs.pt")
    model.load_state_dict(read(FOLDER / "layers.pt"))
    torch.testing.assert_close(outputs(model, stored["patches"]), stored["layers"], atol=1e-4, rtol=1e-4)


def test_stored_checkpoint_gives_the_stored_scores():
    with pytest.warns(UserWarning, match="1 of 2 epochs"):
        model = load_model(FOLDER)
    stored = read(FOLDER / "outputs.pt")
    torch.testing.assert_close(model(stored["images"]).scores, stored["scores"], atol=1e-4, rtol=1e-4)


def test_stored_checkpoint_resumes(tmp_path):
    shutil.copy(FOLDER / "checkpoint.pt", tmp_path)
    succeed("--resume", "--out", tmp_path, "--device", "cpu")
    first, second = json.loads((tmp_path / "metrics.json").read_text(encoding="utf-8"))["train_losses"]
    assert [first] == read(FOLDER / "checkpoint.pt")["losses"]
    assert second < 0.9 * first
