import copy

import pytest
import torch
from torch.testing import assert_close

import somcaps
from somcaps import CapsuleConv2d, CapsuleLayer, PrimaryCaps, ReducedVotes, SOMRouting, SumRouting
from tests.references import conv

F64 = torch.float64
# The grid, the kernel, the stride and the padding.
AWKWARD = ((3, 4), (2, 3), (1, 2), (0, 1))
GEOMETRIES = [
    ((1, 1), (1, 1), (1, 1), (0, 0)),
    ((2, 3), (2, 3), (1, 1), (0, 0)),  # one window
    ((6, 5), (2, 1), (3, 2), (0, 0)),  # gaps between windows, and a row left over
    ((1, 2), (3, 3), (1, 1), (1, 1)),  # a kernel larger than the grid
    ((2, 1), (1, 1), (1, 1), (1, 0)),  # windows of nothing but padding
]
ROUTERS = ["PerSampleSOM", "Dynamic", "KMeans", "EM", "SelfAttention"]


@pytest.mark.parametrize(("masked", "fused"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(
    ("name", "geometry"), [*[(name, AWKWARD) for name in ROUTERS], *[("Sum", each) for each in GEOMETRIES]]
)
def test_equals_routing_window_by_window(name, geometry, masked, fused):
    router, grid = getattr(somcaps, f"{name}Routing")(3, 5), geometry[0]
    layer = CapsuleConv2d(2, 4, router, *geometry[1:], fused=fused, dtype=F64)
    x, mask = 2 * torch.randn(2, grid[0] * grid[1] * 2, 4, dtype=F64), None
    if masked:
        mask = torch.rand(x.shape[:2]) < torch.tensor([[0.3], [0.9]])
        x[~mask] = torch.nan
    weight = layer.window.votes.weight
    *expected, assignments, present = conv.route(x.requires_grad_(), mask, weight, router, *geometry)

    on_grid = [None if each is None else each.unflatten(1, (*grid, 2)) for each in (x, mask)]
    found = [out.flatten(1, 3) for out in layer(*on_grid)]
    assert_close(found, expected)
    inputs, seeds = [x, *layer.parameters()], [torch.randn_like(out) for out in found]
    assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(expected, inputs, seeds))
    assert_close(layer.assignments(*on_grid).flatten(1, 3), assignments)
    mask = torch.ones(2, *grid, 2).bool() if mask is None else on_grid[1]
    assert torch.equal(layer.output_mask(mask).flatten(1), present)


def test_a_stack_moves_its_capsules_with_the_image():
    primary = PrimaryCaps(1, 2, 4, 3, flatten=False)
    first = CapsuleConv2d(2, 4, SumRouting(3, 5), (2, 3))
    second = CapsuleConv2d(3, 5, SumRouting(4, 6), 2, stride=2)
    net, image = torch.nn.Sequential(primary, first, second), 9 * torch.randn(1, 1, 9, 11)
    before, after = [net(x).capsules for x in (image, image.roll(2, 3))]
    assert_close(after[:, :, 1:], before[:, :, :-1], atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-4, rtol=0)

    net.append(CapsuleLayer(ReducedVotes(36, 6, 7, 8), SOMRouting(7, 8)))
    net(image).scores.square().sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("name", ["Sum", "SOM", *ROUTERS])
def test_capsules_do_not_vanish_in_a_fresh_stack(name):
    router = getattr(somcaps, f"{name}Routing")
    net = torch.nn.Sequential(*[CapsuleConv2d(6, 8, router(6, 8), 3, padding=1) for _ in range(4)])
    net[0].reset_parameters()
    # Per-sample SOM has no squash, so no gain holds its lengths. It starts on the side that fades slowly.
    least = 0.01 if name == "PerSampleSOM" else 0.1
    assert least < net(somcaps.squash(0.3 * torch.randn(2, 3, 3, 6, 8))).capsules.norm(dim=-1).mean() < 1


def test_a_map_is_refused_as_output_and_as_input():
    router = SOMRouting(3, 5, capsules="map")
    with pytest.raises(ValueError, match="capsules='pose'"):
        CapsuleConv2d(1, 4, router, 1)(torch.randn(2, 2, 2, 1, 4))
    with pytest.raises(ValueError, match="capsules='pose'"):
        CapsuleConv2d(1, 5, SumRouting(3, 5), 1)(router(torch.randn(2, 5, 3, 5)))


@pytest.mark.parametrize("cls", [CapsuleConv2d, somcaps.CapsuleConvTranspose2d])
def test_a_shared_map_moves_once_for_all_the_windows(cls):
    layer, x = cls(2, 3, SOMRouting(4, 5), 3, 2, 1, dtype=F64), torch.randn(2, 3, 4, 2, 3, dtype=F64)
    formed = copy.deepcopy(layer)
    formed.fused = False
    for training in (True, False):
        assert_close(layer.train(training)(x), formed.train(training)(x))
        assert_close(layer.state_dict(), formed.state_dict())


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"routing must be a somcaps\.Router, got Identity"):
        CapsuleConv2d(1, 4, torch.nn.Identity(), 1)
    with pytest.raises(ValueError, match=r"kernel_size=\(3, 3\).*height 2 and width 5"):
        CapsuleConv2d(1, 4, SumRouting(3, 5), 3)(torch.randn(1, 2, 5, 1, 4))
    with pytest.raises(TypeError, match="mask must be a bool"):
        CapsuleConv2d(2, 4, SumRouting(3, 5), 1).output_mask(torch.ones(1, 2, 5))


@pytest.mark.parametrize("name", ["votes", "routing"])
def test_a_part_that_would_be_ignored_cannot_be_assigned(name):
    layer = CapsuleConv2d(2, 4, somcaps.SumRouting(3, 4), 3)
    with pytest.raises(AttributeError, match=f"window.{name}"):
        setattr(layer, name, somcaps.DynamicRouting(3, 4))
