import pytest
import torch
from torch.testing import assert_close

import somcaps
from somcaps import CapsuleLayer, ConvCapsuleLayer, PrimaryCaps, ReducedVotes, SOMRouting, SumRouting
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
    layer = ConvCapsuleLayer(grid, 2, 4, router, *geometry[1:], fused=fused, dtype=F64)
    x, mask = 2 * torch.randn(2, grid[0] * grid[1] * 2, 4, dtype=F64), None
    if masked:
        mask = torch.rand(x.shape[:2]) < torch.tensor([[0.3], [0.9]])
        x[~mask] = torch.nan
    weight = layer.window.votes.weight
    *expected, assignments, present = conv.route(x.requires_grad_(), mask, weight, router, *geometry)

    found = list(layer(x, mask))
    assert_close(found, expected)
    assert layer.num_outputs == found[0].shape[1]
    inputs, seeds = [x, *layer.parameters()], [torch.randn_like(out) for out in found]
    assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(expected, inputs, seeds))
    assert_close(layer.assignments(x, mask), assignments.unflatten(1, (*layer.out_grid, -1)))
    assert torch.equal(layer.output_mask(torch.ones(x.shape[:2]).bool() if mask is None else mask), present)


def test_a_stack_moves_its_capsules_with_the_image():
    primary = PrimaryCaps(1, 2, 4, 3)
    first = ConvCapsuleLayer(primary.grid_size(9, 11), 2, 4, SumRouting(3, 5), (2, 3))
    second = ConvCapsuleLayer(first.out_grid, 3, 5, SumRouting(4, 6), 2, stride=2)
    net, image = torch.nn.Sequential(primary, first, second), 9 * torch.randn(1, 1, 9, 11)
    before, after = [net(x).capsules.unflatten(1, (3, 3, 4)) for x in (image, image.roll(2, 3))]
    assert_close(after[:, :, 1:], before[:, :, :-1], atol=1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-4, rtol=0)

    net.append(CapsuleLayer(ReducedVotes(second.num_outputs, 6, 7, 8), SOMRouting(7, 8)))
    net(image).scores.square().sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("name", ["Sum", *ROUTERS])
def test_capsules_do_not_vanish_in_a_fresh_stack(name):
    router = getattr(somcaps, f"{name}Routing")
    net = torch.nn.Sequential(*[ConvCapsuleLayer(3, 6, 8, router(6, 8), 3, padding=1) for _ in range(4)])
    net[0].reset_parameters()
    # Per-sample SOM has no squash, so no gain holds its lengths. It starts on the side that fades slowly.
    least = 0.01 if name == "PerSampleSOM" else 0.1
    assert least < net(somcaps.squash(0.3 * torch.randn(2, 54, 8))).capsules.norm(dim=-1).mean() < 1


def test_the_shared_map_is_refused_as_router_and_as_input():
    with pytest.raises(TypeError, match="such as PerSampleSOMRouting, got SOMRouting"):
        ConvCapsuleLayer(2, 1, 4, SOMRouting(3, 5), 1)
    layer, routed = ConvCapsuleLayer(2, 1, 4, SumRouting(3, 5), 1), SOMRouting(4, 4)(torch.randn(2, 5, 4, 4))
    with pytest.raises(ValueError, match="Use PerSampleSOMRouting"):
        layer(routed)
    layer.window.routing = SOMRouting(3, 5)
    with pytest.raises(ValueError, match="Use PerSampleSOMRouting"):
        layer(torch.randn(2, 4, 4))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"routing must be a somcaps\.Router, got Identity"):
        ConvCapsuleLayer(2, 1, 4, torch.nn.Identity(), 1)
    with pytest.raises(ValueError, match=r"kernel_size=\(3, 3\).*height 2 and width 5"):
        ConvCapsuleLayer((2, 5), 1, 4, SumRouting(3, 5), 3)
    layer = ConvCapsuleLayer((2, 5), 2, 4, SumRouting(3, 5), 1)
    with pytest.raises(ValueError, match=r"\(batch, 20, 4\), got \(1, 18, 4\).*in_grid=\(2, 5\)"):
        layer(torch.randn(1, 18, 4))
    with pytest.raises(TypeError, match="mask must be a bool"):
        layer.output_mask(torch.ones(1, 20))
