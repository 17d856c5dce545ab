"""How much work a training step gives the host, counted without a GPU."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import somcaps as sc
from benchmarks.gpu import as_if_on_gpu, without_launches
from somcaps.ops import dispatch, modes
from somcaps.ops.gpu import plans
from somcaps.ops.winners import rank_masks
from tests.contract.support import assert_near, step
from tests.contract.test_devices import StayOnDevice
from tests.gpu.checks import VOTES, assert_agree, buffers, exact_twin
from tests.gpu.rounding import precision
from tests.ops import draws

USUAL = 128, 1152, 8, 10, 16


class Operators(TorchDispatchMode):
    """Notes each operator that is no view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def operators(router, size, device, backend):
    layer = sc.CapsuleLayer(sc.ReducedVotes(*size[1:]), router(*size[3:]), backend=backend, device=device)
    x, grad = (
        torch.zeros(size[:3], device=device, requires_grad=True),
        torch.ones(size[0], size[3], device=device),
    )
    with StayOnDevice(device), Operators() as seen:
        torch.autograd.grad(layer(x).scores, [x, layer.votes.weight], grad)
    return [name for name in seen.names if "empty" not in name and name != "_unsafe_view"]


@pytest.mark.parametrize("size", [USUAL, (64, 64, 8, 10, 8), (1, 1152, 8, 10, 16)], ids=str)
@pytest.mark.parametrize(
    ("router", "most"), [(sc.SOMRouting, 19), (sc.PerSampleSOMRouting, 15), (sc.DynamicRouting, 18)]
)
def test_a_step_on_triton_takes_few_launches_and_reads_no_value(router, most, size, monkeypatch):
    monkeypatch.setattr(modes, "is_in_torch_dispatch_mode", lambda: False)  # so it sees inside our operators
    with without_launches() as launches, as_if_on_gpu():
        names = operators(router, size, "cpu", "triton")
    launches += names
    assert 8 < len(launches) <= most, Counter(launches)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("router", "most"),
    [(sc.SOMRouting, 54), (sc.SOMRouting.thesis, 43), (sc.PerSampleSOMRouting, 37), (sc.DynamicRouting, 91)],
)
def test_a_step_in_pytorch_takes_few_operators_on_an_accelerator(router, most, backend):
    names = operators(router, USUAL, "meta", backend)
    assert 20 < len(names) <= most, Counter(names)


@pytest.mark.parametrize("kind", ["reduced", "shared"])
@pytest.mark.parametrize(
    "router",
    [sc.SOMRouting, sc.SOMRouting.thesis, partial(sc.SOMRouting, thetas=(1, 0.3), use_win_ratio=True)],
)
def test_those_operators_move_a_map_as_the_reference_does(router, kind, device):
    layer, x = sc.CapsuleLayer(VOTES[kind](), router(4, 5), backend="torch"), torch.randn(5, 6, 3)
    twin, tied, spoilt, huge = exact_twin(layer), x.clone(), x.clone(), x.clone()
    tied[0], spoilt[1, 2, 0], huge[0, 0] = 0, torch.nan, 1e12
    layer.to(device)
    for batch in (x, tied, spoilt, huge):
        with as_if_on_gpu():
            found = step(layer, (batch.to(device),))
        expected = step(twin, (batch.double(),))
        assert_agree(buffers(layer), buffers(twin))
        if batch is x or batch is tied:
            assert_agree(found, expected)
    assert layer.routing.skipped_updates == 2


def test_they_give_a_tie_to_the_first_parent_and_a_nan_to_none(device):
    similarity = torch.tensor([[1, 2, 2], [0, torch.nan, 1], [-torch.inf] * 3], device=device)
    with as_if_on_gpu():
        assert rank_masks(similarity, 1, "hard")[0].tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("block", [2**20, 300])
def test_a_whole_rule_in_them_equals_the_reference(block, device, monkeypatch):
    monkeypatch.setattr(dispatch, "FEW_ENTRIES", block - 300)
    monkeypatch.setattr(dispatch, "CPU_BLOCK", block)
    monkeypatch.setattr(dispatch, "ACCELERATOR_BLOCK", block)
    for seed in range(20):
        draws.check_rule(seed + block, (5, 7, 3, 4, 6), "torch", device)
        draws.check_norm(seed + block, "torch", device)


@pytest.mark.parametrize("scale", [0.0, 1e-25, 1e20])
@pytest.mark.parametrize("router", [sc.PerSampleSOMRouting, sc.DynamicRouting])
def test_it_does_not_overflow_either(router, scale, device, monkeypatch):
    monkeypatch.setattr(dispatch, "_in_blocks", lambda *_: True)
    layer = sc.CapsuleLayer(sc.ReducedVotes(7, 3, 4, 6), router(4, 6), backend="torch", device=device)
    x = scale * torch.randn(5, 7, 3, device=device)
    found, layer.backend = step(layer, (x,)), "reference"
    assert all(grad.isfinite().all() for grad in found["gradients"])
    sizes = [out.abs().max().clamp_min(1e-30) for out in found["outputs"]]
    for one, other, size in zip(found["outputs"], step(layer, (x,))["outputs"], sizes, strict=True):
        assert_near(one / size, other / size, 1e-4)


@pytest.mark.parametrize("capsule_norm", [None, "squash"])
def test_its_results_may_be_changed_in_place(capsule_norm, monkeypatch):
    monkeypatch.setattr(dispatch, "_in_blocks", lambda *_: True)
    router = sc.PerSampleSOMRouting(4, 6, capsule_norm=capsule_norm)
    layer, x = sc.CapsuleLayer(sc.ReducedVotes(7, 3, 4, 6), router, backend="torch"), torch.randn(5, 7, 3)
    found, layer.backend = step(layer, (x,), lambda x: [out.mul_(2) for out in layer(x)]), "reference"
    assert_near(found, step(layer, (x,), lambda x: [2 * out for out in layer(x)]), 1e-4)


@pytest.mark.parametrize(
    ("size", "formed"),
    [(USUAL, True), ((128, 1152, 4, 10, 16), False), ((512, 4608, 8, 10, 16), False)],
    ids=str,
)
def test_an_accelerator_materialises_the_votes_where_that_moves_fewer_bytes_and_they_fit(size, formed):
    layer = sc.CapsuleLayer(sc.ReducedVotes(*size[1:]), sc.PerSampleSOMRouting(*size[3:], winners="hard"))
    report = sc.explain(layer.to("meta"), torch.zeros(size[:3], device="meta"))
    assert ("reference" in report.backends) == formed


@pytest.mark.parametrize(("setting", "taken"), [("highest", "tf32x3"), ("high", "tf32"), ("medium", "tf32")])
def test_the_kernels_take_the_precision_that_torch_takes_on_cuda(setting, taken):
    with precision(setting):
        launch = plans.plan(torch.zeros(2, 3, 4), torch.zeros(5, 6, 3, 4)).launch("gather")
    assert launch.fixed["PRECISION"] == taken


@pytest.mark.parametrize("router", [sc.SOMRouting, sc.DynamicRouting])
def test_rocm_takes_pytorch_even_if_triton_is_asked_for(router, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    layer = sc.CapsuleLayer(sc.ReducedVotes(6, 3, 4, 5), router(4, 5), backend="triton")
    x = torch.randn(5, 6, 3)
    expected = step(exact_twin(layer), (x.double(),))
    with without_launches() as launches:
        assert_agree(step(layer, (x,)), expected)
        report = sc.explain(layer, x)
    assert launches == []
    assert "ROCm" in str(report)
