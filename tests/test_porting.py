"""Nets written in the styles of public capsule code, and what `port_capsules` makes of them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from somcaps import CapsuleLayer, DynamicRouting, PrimaryCaps, ReducedVotes, port_capsules, squash
from tests.conftest import ROOT
from tests.test_docs import examples

# All different, and the grid is 3 x 4.
TYPES, CHILD_DIM, PARENTS, DIM, CHILDREN = 2, 6, 5, 7, 24
FEATURES = (4, 3, 7, 9)


def shrink(s, axis=-1):
    squared = s.pow(2).sum(axis, keepdim=True)
    return squared / (1 + squared) * s / (squared.sqrt() + 1e-9)


def convs(count):
    return nn.ModuleList(nn.Conv2d(3, TYPES * CHILD_DIM // count, 3, 2) for _ in range(count))


def rows(maps):
    return maps.flatten(2).transpose(1, 2)


# Each style's layout, its number of convolutions, and how it makes children of their outputs.
PRIMARIES = {
    "channels last": ("position", 1, lambda ys: ys[0].permute(0, 2, 3, 1).reshape(-1, CHILDREN, CHILD_DIM)),
    "view, then permute": (
        "type",
        1,
        lambda ys: (
            ys[0].view(-1, TYPES, CHILD_DIM, 3, 4).permute(0, 1, 3, 4, 2).reshape(-1, CHILDREN, CHILD_DIM)
        ),
    ),
    "a conv a type": ("type", TYPES, lambda ys: torch.cat([rows(y) for y in ys], 1)),
    "a conv an entry": (
        "component",
        CHILD_DIM,
        lambda ys: torch.cat([y.view(len(y), -1, 1) for y in ys], -1),
    ),
    "view, then transpose": ("component", 1, lambda ys: ys[0].view(-1, CHILD_DIM, CHILDREN).transpose(1, 2)),
    "plain view": ("view", 1, lambda ys: ys[0].view(-1, CHILDREN, CHILD_DIM)),
    "stack, then view": ("view", CHILD_DIM, lambda ys: torch.stack(ys, 1).view(-1, CHILDREN, CHILD_DIM)),
}
# For each order of axes, the shape of W and how it makes votes (B, I, J, D) of children u.
MATRICES = {
    "I J D Di": ((1, CHILDREN, PARENTS, DIM, CHILD_DIM), lambda w, u: (w @ u[:, :, None, :, None])[..., 0]),
    "I J Di D": ((CHILDREN, PARENTS, CHILD_DIM, DIM), lambda w, u: (u[:, :, None, None] @ w)[:, :, :, 0]),
    "J I D Di": (
        (1, PARENTS, CHILDREN, DIM, CHILD_DIM),
        lambda w, u: (w @ u[:, None, :, :, None])[..., 0].transpose(1, 2),
    ),
    "J I Di D": (
        (PARENTS, CHILDREN, CHILD_DIM, DIM),
        lambda w, u: (u[None, :, :, None] @ w[:, None])[:, :, :, 0].permute(1, 2, 0, 3),
    ),
    "I Di J*D": (
        (CHILDREN, CHILD_DIM, PARENTS * DIM),
        lambda w, u: (u.unsqueeze(2) @ w).view(-1, CHILDREN, PARENTS, DIM),
    ),
    "I J*D Di": (
        (1, CHILDREN, PARENTS * DIM, CHILD_DIM, 1),
        lambda w, u: (w * u[:, :, None, :, None]).sum(3).view(-1, CHILDREN, PARENTS, DIM),
    ),
}


class Theirs(nn.Module):
    def __init__(self, style="view, then permute", axes="I J D Di", softmax_axis=2):
        super().__init__()
        self.layout, count, self.cut = PRIMARIES[style]
        shape, self.vote = MATRICES[axes]
        self.convs, self.W, self.axis = convs(count), nn.Parameter(torch.randn(shape)), softmax_axis

    def primary(self, x):
        return shrink(self.cut([conv(x) for conv in self.convs]))

    def forward(self, x):
        votes = self.vote(self.W, self.primary(x))
        logits = torch.zeros_like(votes[..., :1])
        for _ in range(3):
            capsules = shrink((logits.softmax(self.axis) * votes).sum(1, keepdim=True))
            logits = logits + (votes * capsules).sum(-1, keepdim=True)
        return capsules[:, 0]


def port(net, **options):
    conv = net.convs if len(net.convs) > 1 else net.convs[0]
    return port_capsules(net.W, conv, DynamicRouting(PARENTS, DIM), **options)


@pytest.mark.parametrize("axes", MATRICES)
@pytest.mark.parametrize("style", PRIMARIES)
def test_the_ported_net_gives_the_same_capsules(style, axes):
    net, x, example = Theirs(style, axes), torch.randn(FEATURES), torch.randn(FEATURES)
    told, found = (
        port(net, layout=net.layout, axes=axes),
        port(net, axes=axes, check=(example, net(example)[..., None])),
    )
    for ported in (told, found):
        assert_close(ported(x).capsules, net(x), atol=1e-5, rtol=0)
    head = port_capsules(net.W, None, DynamicRouting(PARENTS, DIM), axes=axes)
    assert_close(head(net.primary(x)).capsules, net(x), atol=1e-5, rtol=0)


def test_the_result_is_a_copy_made_of_ordinary_layers():
    net, x = Theirs("a conv an entry").double(), torch.randn(FEATURES).double()
    for conv in net.convs:
        conv.bias = None
    ported, expected = port(net, check=(x, net(x))), net(x)
    net.W.data.zero_()
    assert all(module.training for module in ported.modules())
    head = CapsuleLayer(ReducedVotes(CHILDREN, CHILD_DIM, PARENTS, DIM), DynamicRouting(PARENTS, DIM))
    rebuilt = nn.ModuleDict({"primary": PrimaryCaps(3, TYPES, CHILD_DIM, 3, 2), "head": head}).double()
    rebuilt.load_state_dict(ported.state_dict())
    assert_close(rebuilt["head"](rebuilt["primary"](x)).capsules, expected)


def test_the_router_in_the_docs_ports_a_net_whose_softmax_runs_over_the_children():
    namespace = {"squash": squash}
    (code,) = [each for each in examples(ROOT / "docs" / "porting.md") if "class OverChildren" in each]
    exec(code, namespace)
    net, x = Theirs("a conv an entry", "J I Di D", softmax_axis=1), torch.randn(FEATURES)
    router = namespace["OverChildren"](PARENTS, DIM)
    ported = port_capsules(net.W, net.convs, router, layout="component", axes="J I Di D")
    assert_close(ported(x).capsules, net(x), atol=1e-5, rtol=0)


def test_check_refuses_a_wrong_layout_and_another_rule():
    net, other, x = Theirs(), Theirs(softmax_axis=1), torch.randn(FEATURES)
    assert not torch.allclose(port(net, layout="position")(x).capsules, net(x), atol=0.1)
    with pytest.raises(ValueError, match=r"check failed.* for 'position'\. Look at layout"):
        port(net, layout="position", check=(x, net(x)))
    with pytest.raises(ValueError, match=r"for 'view'.*softmax runs over the children"):
        port(other, check=(x, other(x)))
    with pytest.raises(ValueError, match="check failed"):
        port(net, check=(x, torch.nan * net(x)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layout": None}, ValueError, "layout must be one of .* or found by check"),
        ({"layout": "rows"}, ValueError, "layout must be one of 'position'"),
        ({"axes": "I J D"}, ValueError, "axes must name I, J, D and Di once each"),
        ({"axes": "J I D Di"}, ValueError, r"J=5 and D=7, got shape \(1, 24, 5, 7, 6\)"),
        ({"weight": [1.0]}, TypeError, "weight must be a floating-point tensor, got list"),
        ({"conv": None}, ValueError, "layout must be None without a conv"),
        ({"conv": nn.Linear(2, 2)}, TypeError, "conv must be an nn.Conv2d.*got Linear"),
        ({"conv": nn.Conv2d(3, 4, 3)}, ValueError, "got 4 channels, and a weight with I=24 and Di=6"),
        ({"conv": nn.Conv2d(3, 12, 3, dilation=2)}, ValueError, "no dilation or groups.*conv=None"),
        ({"conv": [nn.Conv2d(3, 6, 3), nn.Conv2d(3, 6, 3, 2)]}, ValueError, "convolutions of one shape"),
        ({"routing": "dynamic"}, TypeError, r"routing must be a somcaps\.Router, got str"),
        ({"check": torch.ones(2)}, TypeError, "check must be a pair"),
        (
            {"check": (torch.ones(FEATURES), torch.ones(4, 5))},
            ValueError,
            r"check\[1\] must have shape \(4, 5, 7\)",
        ),
        ({"check": (torch.ones(FEATURES), torch.zeros(4, 5, 7))}, ValueError, "not all zero"),
    ],
)
def test_mistakes_are_named(options, error, message):
    net = Theirs()
    usual = {"weight": net.W, "conv": net.convs, "routing": DynamicRouting(PARENTS, DIM), "layout": "type"}
    with pytest.raises(error, match=message):
        port_capsules(**usual | options)
