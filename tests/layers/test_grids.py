"""Capsule convolutions on grids of any size."""

import functools
import pkgutil

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import somcaps
from somcaps import (
    CapsuleConv1d,
    CapsuleConv2d,
    CapsuleConv3d,
    CapsuleConvTranspose2d,
    DynamicRouting,
    PerSampleSOMRouting,
    PrimaryCaps,
    SumRouting,
    squash,
)
from tests.contract.support import EXHAUSTIVE, assert_near, step
from tests.references import conv
from tests.test_fixtures import FOLDER, on_flat_grid

F64 = torch.float64
CONVS = {1: CapsuleConv1d, 2: CapsuleConv2d, 3: CapsuleConv3d}
ROUTERS = ["PerSampleSOM", "Dynamic", "KMeans", "EM", "SelfAttention", "VMF", "Sum"]


def literal_vote(layer, kind):
    weight = layer.window.votes.weight
    if kind == "matrix":
        return lambda slot, child: (child.view(2, 2) @ weight[slot]).flatten(1)
    return lambda slot, child: weight[:, :, slot % weight.shape[2]] @ child


def check_against_the_reference(layer, kind, grid, masked):
    x, mask = torch.randn(2, *grid, 2, 4, dtype=F64), None
    if masked:
        mask = torch.rand(x.shape[:-1]) < 0.6
        x[~mask] = torch.nan
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    source = conv.sources(*geometry, transposed=isinstance(layer, CapsuleConvTranspose2d))
    *expected, present = conv.route_grid(
        x.requires_grad_(),
        mask,
        literal_vote(layer, kind),
        layer.window.routing,
        layer.grid_size(*grid),
        source,
    )
    found = list(layer(x, mask))
    assert_close(found, expected)
    inputs, seeds = [x, *layer.parameters()], [torch.randn_like(out) for out in found]
    assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(expected, inputs, seeds))
    full = torch.ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
    assert torch.equal(layer.output_mask(full), present[..., None].expand_as(found[0]))
    assert torch.equal(layer.output_mask(full.any(-1)), present)
    assert torch.equal(layer.assignments(x, mask).flatten(-2).any(-1), present)


@pytest.mark.parametrize("kind", ["reduced", "shared", "tied", "matrix"])
@pytest.mark.parametrize(
    ("cls", "grid", "geometry", "masked"),
    [
        (CapsuleConv1d, (7,), (3, 2, 2, 2), False),
        (CapsuleConv2d, (3, 4), ((2, 3), (1, 2), (0, 1), (2, 1)), True),
        (CapsuleConv3d, (2, 3, 2), ((1, 2, 2), (1, 2, 1), (0, 1, 0)), True),
        (CapsuleConvTranspose2d, (2, 2), ((3, 2), 2, (1, 0), (1, 0)), True),
    ],
)
def test_every_kind_of_votes_equals_routing_window_by_window(cls, grid, geometry, masked, kind):
    layer = cls(2, 4, PerSampleSOMRouting(3, 4, reduction="mean"), *geometry, votes=kind, dtype=F64)
    check_against_the_reference(layer, kind, grid, masked)


@pytest.mark.parametrize("name", ROUTERS)
def test_the_transposed_layer_equals_routing_position_by_position(name):
    router = getattr(somcaps, f"{name}Routing")(3, 5)
    layer = CapsuleConvTranspose2d(2, 4, router, (3, 2), (2, 1), (1, 0), dtype=F64)
    check_against_the_reference(layer, "reduced", (2, 2), masked=name in ("EM", "Dynamic"))


def axis(transposed):
    """The size, kernel, stride, padding, perhaps output padding, and dilation."""
    numbers = [(1, 6), (1, 4), (1, 3), (0, 2), *[(0, 2)] * transposed, (1, 3)]
    return st.tuples(*[st.integers(*limits) for limits in numbers])


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=40)
@given(data=st.data())
def test_without_routing_it_is_the_convolution_of_torch(axes, transposed, data):
    grid, kernel, *geometry = zip(*data.draw(st.tuples(*[axis(transposed)] * axes)), strict=True)
    x, weight = torch.randn(2, *grid, 2, 3, dtype=F64), torch.randn(4, 5, *kernel, 2, 3, dtype=F64)
    channels, filters = x.flatten(-2).movedim(-1, 1), weight.flatten(-2).flatten(0, 1).movedim(-1, 1)
    try:
        if transposed:
            transpose = getattr(F, f"conv_transpose{axes}d")
            total = transpose(channels, filters.transpose(0, 1), None, *geometry[:3], 1, geometry[3])
        else:
            total = getattr(F, f"conv{axes}d")(channels, filters, None, *geometry)
    except RuntimeError:
        reject()
    if total.numel() == 0:
        reject()
    cls = getattr(somcaps, f"CapsuleConvTranspose{axes}d") if transposed else CONVS[axes]
    layer = cls(2, 3, SumRouting(4, 5), kernel, *geometry, dtype=F64)
    layer.load_state_dict({"window.votes.weight": weight.flatten(2, -2)})
    assert_close(layer(x).capsules, squash(total.movedim(1, -1).unflatten(-1, (4, 5))))
    assert layer.grid_size(*grid) == total.shape[2:]


@pytest.mark.parametrize("cls", [CapsuleConv2d, CapsuleConvTranspose2d])
def test_the_fastest_back_end_serves_and_agrees_with_formed_votes(cls):
    layer, x = cls(2, 8, DynamicRouting(3, 8), 4, 2, 1), torch.randn(2, 4, 6, 2, 8)
    dense = somcaps.CapsuleLayer(somcaps.ReducedVotes(32, 8, 3, 8), DynamicRouting(3, 8))
    assert somcaps.explain(layer, x).backends == somcaps.explain(dense, torch.randn(2, 32, 8)).backends
    fast = step(layer, (x,))
    layer.fused = False
    assert somcaps.explain(layer, x).backends == {"reference"}
    assert_near(fast, step(layer, (x,)), 1e-3)


def test_the_transposed_layer_skips_empty_places_unless_something_could_tell(monkeypatch):
    layer, x, seen = CapsuleConvTranspose2d(2, 3, SumRouting(3, 4), 4, 2, 1), torch.randn(1, 2, 3, 2, 3), []
    route = SumRouting.route
    monkeypatch.setattr(SumRouting, "route", lambda self, v: seen.append(v.shape[:2]) or route(self, v))
    expected = layer(x)
    assert seen == [(6, 8)] * 4
    layer.window.register_forward_hook(lambda *_: seen.append("hook"))
    assert_close(layer(x), expected)
    assert seen[4:] == [(24, 32), "hook"]

    for by_place in (
        somcaps.SelfAttentionRouting(3, 4, num_votes=32),
        DynamicRouting(3, 4, logits=torch.randn(32, 3)),
    ):
        layer = CapsuleConvTranspose2d(2, 3, by_place, 4, 2, 1)
        expected, layer.fused = layer(x), False
        assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("grid", [(5, 8), (6, 7)])
def test_output_size_undoes_the_rounding_of_a_stride(grid):
    down, up = [cls(2, 3, SumRouting(2, 3), 3, 2, 1) for cls in (CapsuleConv2d, CapsuleConvTranspose2d)]
    padded = CapsuleConvTranspose2d(2, 3, SumRouting(2, 3), 3, 2, 1, [1 - size % 2 for size in grid])
    padded.load_state_dict(up.state_dict())
    coarse = down(torch.randn(1, *grid, 2, 3))
    assert up(coarse, output_size=grid).scores.shape == (1, *grid, 2)
    assert_close(up(coarse, output_size=grid), padded(coarse))
    assert_close(up.assignments(coarse, output_size=grid), padded.assignments(coarse))


def test_a_vote_layer_of_your_own_takes_each_window():
    votes = nn.Sequential(nn.Linear(3, 20, bias=False), nn.Unflatten(2, (4, 5)))
    own, tied = [
        CapsuleConv1d(1, 3, DynamicRouting(4, 5), 3, padding=1, votes=each) for each in (votes, "tied")
    ]
    votes[0].weight.data = tied.window.votes.weight.data.view(20, 3)
    x = torch.randn(2, 6, 1, 3)
    assert_close(own(x), tied(x))


@pytest.mark.parametrize("cls", [CapsuleConv2d, CapsuleConvTranspose2d])
def test_each_child_takes_its_weight_into_every_window(cls):
    layer, x = cls(2, 3, SumRouting(4, 5), 3, 2, 1, dtype=F64), torch.randn(2, 3, 4, 2, 3, dtype=F64)
    for weights in (torch.rand(2, 3, 4, 2, dtype=F64), torch.rand(2, 3, 4, dtype=F64)):
        found = step(layer, (x, weights), lambda x, w: layer(x, weights=w))
        assert_near(found, step(layer, (x, weights), lambda x, w: layer(x * w.view(2, 3, 4, -1, 1))))
    layer.window.routing, mask = DynamicRouting(4, 5), weights > 0.5
    assert_close(layer(x, weights=mask.double()), layer(x, mask))


def test_a_padded_sequence_gives_the_capsules_of_the_short_one():
    block = somcaps.ResidualCapsules(CapsuleConv1d(2, 3, DynamicRouting(2, 3), 3, padding=1), dtype=F64)
    x = torch.randn(1, 7, 2, 3, dtype=F64)
    x[:, 4:] = torch.nan
    found = block(x, torch.arange(7)[None] < 4).capsules
    assert_close(found[:, :4], block(x[:, :4]).capsules)
    assert not found[:, 4:].any()


@pytest.mark.slow
def test_one_exported_program_takes_every_size():
    net = nn.Sequential(
        PrimaryCaps(1, 2, 3, 3, flatten=False),
        somcaps.ResidualCapsules(CapsuleConv2d(2, 3, SumRouting(2, 3), (1, 3), padding=(0, 1))),
    ).eval()
    if EXHAUSTIVE:
        net.append(CapsuleConvTranspose2d(2, 3, SumRouting(2, 3), 2, 2))
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = torch.export.export(
        net, (torch.rand(2, 1, 8, 9),), dynamic_shapes=[sizes], strict=False
    ).module()
    for shape in [(3, 1, 11, 6), (2, 1, 7, 12)]:
        images = torch.rand(shape)
        assert_close(program(images), net(images), atol=1e-4, rtol=1e-4)


def test_modules_and_state_that_version_0_1_stored_predict_as_before():
    path = FOLDER / "grids.pt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert all(name.startswith(("somcaps.", "torch.nn.")) or name == "functools.partial" for name in names)
    with torch.serialization.safe_globals([(pkgutil.resolve_name(name), name) for name in names]):
        stored = torch.load(path, weights_only=True)
    rebuilt = nn.Sequential(
        PrimaryCaps(1, 2, 3, 3, flatten=False),
        CapsuleConv2d(2, 3, PerSampleSOMRouting(3, 4), (2, 3), (1, 2), (0, 1)),
        CapsuleConv2d(3, 4, DynamicRouting(2, 5), 3, padding=1),
    )
    rebuilt.load_state_dict(stored["state"])
    for found in (stored["net"](stored["images"]), on_flat_grid(rebuilt, stored["images"])):
        assert_close(list(found), stored["outputs"], atol=1e-5, rtol=1e-4)
    assert_close(stored["loss"](stored["outputs"][0], torch.tensor([0, 1])), stored["margin"])
    assert_close(stored["capsnet"](stored["images"]).scores, stored["logits"], atol=1e-4, rtol=1e-4)


def build(cls=CapsuleConv2d, *geometry, **options):
    return cls(2, 3, SumRouting(4, 5), *(geometry or [3]), **options)


GRID, UP = torch.zeros(1, 4, 5, 2, 3), functools.partial(build, CapsuleConvTranspose2d)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: build()(GRID.flatten(1, 3)),
            r"\(batch, height, width, 2, 3\), got \(1, 40, 3\).*flatten=False",
        ),
        (lambda: build(dilation=2)(GRID), r"dilation=\(2, 2\).*got height 4 and width 5"),
        (
            lambda: build()(GRID, torch.ones(1, 5, 4).bool()),
            r"mask must have shape \(1, 4, 5\), got \(1, 5, 4\)",
        ),
        (
            lambda: build(CapsuleConv3d, (3, 3)),
            r"kernel_size must be an integer or a \(depth, height, width\)",
        ),
        (lambda: build(dilation=0), "dilation must be at least 1, got 0"),
        (lambda: build(votes="dense"), "votes must be one of 'reduced'"),
        (lambda: build(votes="matrix"), "square size.*child_dim=3 and dim=5"),
        (lambda: build(votes="shared"), "cannot tell its 4 parents apart"),
        (lambda: build(votes=nn.Identity(), gain=2), "gain must be None when votes is a module"),
        (lambda: UP(3, 2, 0, 2), r"output_padding must be below stride=\(2, 2\).*got \(2, 2\)"),
        (lambda: UP(3, 2)(GRID, output_size=(9, 13)), r"output_size\[1\] must be from 11 to 12.*got 13"),
        (lambda: UP(3, 2)(GRID, output_size=9), r"output_size must be a \(height, width\) pair, got 9"),
        (lambda: UP(1, 1, 2)(GRID), "leaves nothing of an input of height 4"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_transposed_layers_mask_follows_output_size():
    layer = somcaps.CapsuleConvTranspose2d(2, 3, somcaps.SumRouting(2, 3), 3, stride=2, padding=1)
    x, mask = torch.randn(2, 4, 5, 2, 3), torch.rand(2, 4, 5) < 0.3
    scores = layer(x, mask, output_size=(8, 9)).scores
    assert torch.equal(layer.output_mask(mask, (8, 9)), scores.sum(-1) > 0)


def test_a_residual_block_takes_the_weight_zero_as_absent():
    block = somcaps.ResidualCapsules(somcaps.CapsuleConv1d(3, 5, somcaps.DynamicRouting(3, 5), 3, padding=1))
    x, weights = torch.randn(1, 9, 3, 5), (torch.arange(9) < 5).float()[None]
    x[:, 5:] = torch.nan
    capsules = block(x, weights=weights).capsules
    assert_close(capsules[:, :5], block(x[:, :5]).capsules)
    assert not capsules[:, 5:].any()


def test_a_router_of_poses_takes_the_last_layers_scores_as_activations():
    def em():
        return somcaps.EMRouting(3, 4, poses=True)

    poses, activations = torch.randn(2, 4, 4, 2, 4), torch.rand(2, 4, 4, 2)
    head = somcaps.CapsuleLayer(somcaps.MatrixVotes(2, 3, 2), em())
    for layer in (head, somcaps.CapsuleConv2d(2, 4, em(), 3), somcaps.CapsuleConvTranspose2d(2, 4, em(), 3)):
        found = layer(somcaps.Routed(activations, poses))
        assert_close(found, layer(poses, weights=activations))
        assert not torch.allclose(found.capsules, layer(poses).capsules)
