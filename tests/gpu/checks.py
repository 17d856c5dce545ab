"""What the Triton kernels must do. Each function takes a device, and runs there or in the interpreter."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch

import somcaps as sc
from somcaps.ops.gpu import forms, launching, trust
from tests.contract.support import assert_same, outputs, ragged_mask, step
from tests.ops import draws

SOM, PER_SAMPLE = sc.SOMRouting, sc.PerSampleSOMRouting
GRID = {"lattice": (2, 2), "radius": 0.7}
VOTES = {
    "reduced": lambda: sc.ReducedVotes(6, 3, 4, 5),
    "shared": lambda: sc.SharedVotes(6, 3, 2, 5),
    "tied": lambda: sc.TiedVotes(3, 4, 5, num_types=2),
}
#: The votes, the router, and which of mask, weights and parent_mask it is given.
LAYERS = {
    "som": ("reduced", SOM, ""),
    "som-shared": ("shared", partial(SOM, thetas=(1, 0.2), use_win_ratio=True, parent_norm="unit"), "m"),
    "som-soft": ("tied", partial(SOM, winners="tanh", radical=True, parent_norm="tanh", **GRID), "w"),
    "som-similarity": ("reduced", partial(SOM, use_similarity=True, iterations=2), "mw"),
    "som-norm": ("shared", partial(SOM, vote_norm="squash"), "p"),
    "som-distance": ("reduced", partial(SOM, metric="euclidean", **GRID), "mw"),
    "per-sample": ("reduced", PER_SAMPLE, "m"),
    "per-sample-tied": ("tied", PER_SAMPLE, ""),
    "per-sample-weights": ("reduced", partial(PER_SAMPLE, vote_norm="tanh", **GRID), "mwp"),
    "per-sample-distance": ("tied", partial(PER_SAMPLE, metric="euclidean"), "wp"),
    "literal": ("reduced", partial(PER_SAMPLE, rule="literal", iterations=2, thetas=(1, 0.5)), "m"),
    "dynamic": ("reduced", sc.DynamicRouting, ""),
    "dynamic-detach": ("reduced", partial(sc.DynamicRouting, detach=True), ""),
    "kmeans": ("reduced", partial(sc.KMeansRouting, iterations=2), "m"),
    "vmf": ("reduced", partial(sc.VMFRouting, kappa=2.0), "p"),
    "attention": ("reduced", partial(sc.SelfAttentionRouting, num_votes=6), ""),
}


def prepare_interpreter():
    """Halve the interpreter's time, which it spends patching `triton.language` again at every call."""
    import numpy
    from triton.runtime import interpreter

    numpy.seterr(all="ignore")  # it works out both sides of a `where`
    patch, launch, patched = interpreter._patch_lang, launching.Launch.__call__, set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = once
    launching.Launch.__call__ = lambda *arguments: patched.clear() or launch(*arguments)
    trust._SAMPLES, trust._CHILDREN = 3, 6


def run(check, device, *arguments, **named):
    """Run a check from a clean slate. A kernel that fails its own check is an error, not a warning."""
    trust._failed.clear()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "somcaps takes PyTorch's operators")
        check(device, *arguments, **named)


def rules(device, seeds, size, types=None):
    for seed in seeds:
        draws.check_rule(seed, size, "triton", device, types)


def products(device, size, types=None):
    draws.check_products(sum(size), size, "triton", device, types)


def competitions(device, seeds, size):
    for seed in seeds:
        draws.check_competition(seed, size, "triton", device)


def norms(device, seeds):
    for seed in seeds:
        draws.check_norm(seed, "triton", device)
    x = torch.tensor([[0, 0], [3e20, 4e20], [3e-25, 4e-25], [torch.nan, 1]], device=device)
    for norm in ("squash", "tanh", "unit", "length"):
        found, expected = draws.RESIZE("triton", x, norm), draws.norms.resize(x, norm)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-35, equal_nan=True)


def assert_agree(found, expected, tolerance=2e-4):
    for one, exact in zip(outputs(found), outputs(expected), strict=True):
        scale = max(1.0, float(exact.detach().abs().max()))
        torch.testing.assert_close(one.cpu().double(), exact.double(), rtol=0, atol=tolerance * scale)


def built(name):
    votes, router, given = LAYERS[name]
    layer, x = sc.CapsuleLayer(VOTES[votes](), router(4, 5), backend="triton"), torch.randn(5, 6, 3)
    offered = {"mask": ragged_mask(x), "weights": 2 * torch.rand(5, 6), "parent_mask": torch.rand(5, 4) < 0.7}
    return layer, x, {key: value for key, value in offered.items() if key[0] in given}


def exact_twin(layer):
    twin = copy.deepcopy(layer).double()
    twin.backend = "reference"
    return twin


def buffers(layer):
    return list(layer.buffers())


def layer(device, name, compiled=False):
    model, x, keywords = built(name)
    twin, moved = exact_twin(model), {key: value.to(device) for key, value in keywords.items()}
    call = (
        torch.compile(model.to(device), backend="aot_eager", fullgraph=True) if compiled else model.to(device)
    )
    found = step(model, (x.to(device),), call, **moved)
    assert_agree([found, buffers(model)], [step(twin, (x.double(),), **keywords), buffers(twin)])
    assert "triton" in sc.explain(model, x.to(device), **moved).backends


def convolution(device):
    model = sc.CapsuleConv2d(2, 3, PER_SAMPLE(4, 5), 2, padding=1, votes="tied", backend="triton")
    twin, x = exact_twin(model), torch.randn(1, 2, 2, 2, 3)
    with mock.patch.object(forms, "plan", wraps=forms.plan) as plan:
        assert_agree(step(model.to(device), (x.to(device),)), step(twin, (x.double(),)))
    assert {call.args[1].shape[2] for call in plan.call_args_list} == {2}  # no copy for each child


def half_children(device, name, dtype):
    model, x, _ = built(name)
    twin, x = exact_twin(model), x.to(dtype)
    with torch.autocast(device.type, dtype), mock.patch.object(forms, "plan", wraps=forms.plan) as plan:
        found = step(model.to(device), (x.to(device),))
    expected = step(twin, (x.double(),))
    assert {call.args[0].dtype for call in plan.call_args_list} == {dtype}
    assert_agree(found["outputs"], expected["outputs"], 2e-4 if name != "som" else 2e-2)
    assert_agree(found["gradients"], expected["gradients"], 2e-2)


def guarded_updates(device):
    model, x, _ = built("som")
    twin = exact_twin(model)
    model.to(device)
    spoilt, huge = x.clone(), x.clone()
    spoilt[1, 2, 0], huge[0, 0] = torch.nan, 1e12
    for batch in (spoilt, huge, 1e6 * x):
        model(batch.to(device)), twin(batch.double())
        assert_agree(buffers(model), buffers(twin))
    assert model.routing.skipped_updates == 2


def broken_kernel(device, fault):
    """A kernel that is wrong, or cannot be compiled, costs one warning and no accuracy."""
    launch = launching.Launch.__call__

    def spoilt(self, *arguments):
        if fault == "compile" and self.kernel == "products:outer":
            raise RuntimeError("ptxas failed")
        launch(self, *arguments)
        if self.kernel == "products:outer":
            arguments[-1].mul_(1.01)

    model, x, _ = built("dynamic")
    expected = step(exact_twin(model), (x.double(),))
    with mock.patch.object(launching.Launch, "__call__", spoilt), mock.patch.object(trust, "_passed", set()):
        with pytest.warns(
            RuntimeWarning, match="is off by" if fault == "value" else "ptxas failed"
        ) as caught:
            found = [step(model.to(device), (x.to(device),)) for _ in range(2)]
        report = sc.explain(model, x.to(device))
    trust._failed.clear()
    assert len(caught) == 1
    assert_agree(found, [expected, expected])
    assert "triton" not in report.backends
    assert "its kernel for iterate" in str(report)


def repeats(device, name):
    model, x, _ = built(name)
    x = torch.randn(700, *x.shape[1:], device=device)
    first, *others = (step(copy.deepcopy(model).to(device), (x,)) for _ in range(4))
    assert_same(others, [first] * 3)
