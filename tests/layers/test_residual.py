import pytest
import torch
from torch import nn
from torch.testing import assert_close

from somcaps import (
    CapsuleConv2d,
    CapsuleLayer,
    CapsuleNorm,
    DynamicRouting,
    ReducedVotes,
    ResidualCapsules,
    Routed,
    SOMRouting,
    SumRouting,
)
from tests.contract.support import assert_near, step

F64 = torch.float64


def norm(x):
    return torch.stack([each / each.square().sum(-1).mean().sqrt() for each in x])


@pytest.mark.parametrize("shape", [(3, 5, 4), (3, 2, 5, 3, 4), (1, 1, 1)])
def test_the_norm_gives_each_sample_a_root_mean_square_length_of_one(shape):
    x = torch.randn(shape, dtype=F64)
    assert_near(step(CapsuleNorm(), (x,)), step(CapsuleNorm(), (x,), norm))
    assert_close(CapsuleNorm()(Routed(None, x)), Routed(norm(x).norm(dim=-1), norm(x)))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 1e-25), (torch.float32, 1e25), (torch.float16, 1e-3), (torch.float16, 1e4)],
)
def test_the_norm_restores_capsules_that_have_faded_or_grown(dtype, scale):
    x = torch.randn(2, 300, 8)
    assert_close(CapsuleNorm()((scale * x).to(dtype)), norm(x).to(dtype), atol=2e-3, rtol=2e-3)


def test_the_norm_leaves_absent_capsules_out():
    x, keep = torch.randn(2, 5, 3, 4), torch.tensor([True, False, True, True, False])
    x[:, ~keep] = torch.nan
    for mask in (keep.expand(2, 5), keep[:, None].expand(2, 5, 3)):
        found = CapsuleNorm()(x, mask)
        assert_close(found[:, keep], norm(x[:, keep]))
        assert not found[:, ~keep].any()
    assert CapsuleNorm()(x[:, :0]).shape == (2, 0, 3, 4)


@pytest.mark.parametrize("dense", [True, False])
def test_a_residual_layer_adds_a_learnt_share_of_the_normalised_output(dense):
    router = DynamicRouting(3, 4)
    layer = CapsuleLayer(ReducedVotes(3, 4, 3, 4), router) if dense else CapsuleConv2d(3, 4, router, 3, 1, 1)
    block, x = ResidualCapsules(layer.double()), 9 * torch.randn(2, *[] if dense else [2, 5], 3, 4, dtype=F64)
    assert (block.share.item(), block.share.dtype) == (0.1, F64)

    def literal(x):
        capsules = norm(x) + block.share * norm(layer(norm(x)).capsules)
        return capsules.norm(dim=-1), capsules

    assert_near(step(block, (x,)), step(block, (x,), literal))
    assert_close(block(Routed(None, x)), block(x))


def test_a_layer_that_returns_a_tensor_serves_too():
    x = torch.randn(2, 3, 4)
    assert_close(ResidualCapsules(nn.Identity(), initial_share=0.5)(x).capsules, 1.5 * norm(x))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="such as a CapsuleLayer, got SumRouting"):
        ResidualCapsules(SumRouting(3, 4))
    with pytest.raises(ValueError, match="capsules='pose'"):
        CapsuleNorm()(SOMRouting.thesis(3, 4)(torch.randn(2, 5, 3, 4)))
    with pytest.raises(ValueError, match=r"output of layer must have shape \(2, 3, 4\), got \(2, 1, 4\)"):
        ResidualCapsules(CapsuleLayer(ReducedVotes(3, 4, 1, 4), SumRouting(1, 4)))(torch.randn(2, 3, 4))
