"""Inputs on which a shortcut or an export loses digits that the plain formula keeps."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import somcaps as sc
from tests.conftest import needs_cpp
from tests.contract.support import step

NORMALISING = {
    "kmeans": sc.KMeansRouting,
    **{norm: partial(sc.PerSampleSOMRouting, vote_norm=norm) for norm in ("unit", "squash", "tanh")},
    "som": partial(sc.SOMRouting, vote_norm="unit", winners="softmax"),
}


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


@pytest.mark.parametrize("backend", [pytest.param("cpp", marks=needs_cpp), "torch"])
@pytest.mark.parametrize("router", NORMALISING)
def test_votes_that_nearly_cancel_keep_their_digits(router, backend):
    # Each vote is a thousandth of its terms. That costs three digits, and a quadratic form would lose six.
    layer = sc.CapsuleLayer(sc.ReducedVotes(24, 8, 5, 16), NORMALISING[router](5, 16), backend=backend)
    layer.votes.weight.data = torch.randn(5, 16, 24, 8) / 16
    layer.votes.weight.data[..., 1] = layer.votes.weight.data[..., 0]
    formed, x = copy.deepcopy(layer).double(), torch.randn(32, 24, 8)
    x[..., 0], x[..., 1], formed.backend = 1024, -1024, "reference"
    found, truth = step(layer, (x,)), step(formed, (x.double(),))
    for part in ("outputs", "gradients"):
        assert max(map(error, found[part], truth[part])) < 2e-3


class EveryRouter(nn.ModuleDict):
    def forward(self, votes):
        return [router(votes).scores for router in self.values()]


@pytest.mark.slow
def test_small_scores_keep_their_digits_in_onnx():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    routers = {
        "attention": sc.SelfAttentionRouting(3, 4),
        "dynamic": sc.DynamicRouting(3, 4, iterations=1),
        "em": sc.EMRouting(3, 4, iterations=1),
        "kmeans": sc.KMeansRouting(3, 4, iterations=1),
        "som": sc.PerSampleSOMRouting(3, 4, iterations=1, capsule_norm="tanh"),
        "sum": sc.SumRouting(3, 4),
        "vmf": sc.VMFRouting(3, 4, iterations=1),
    }
    model, votes = EveryRouter(routers).eval(), torch.randn(2, 8, 3, 4)
    program = torch.export.export(model, (votes,), strict=False)
    exported = torch.onnx.export(program, dynamo=True, verbose=False).model_proto.SerializeToString()
    session = runtime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    for scale in (1e3, 1, 1e-3, 1e-6, 1e-9):
        found = session.run(None, {session.get_inputs()[0].name: (votes * scale).numpy()})
        for name, scores, expected in zip(routers, found, model(votes * scale), strict=True):
            torch.testing.assert_close(
                torch.from_numpy(scores), expected, rtol=1e-3, atol=1e-30, msg=f"{name} at {scale}"
            )
