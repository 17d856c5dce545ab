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
def test_matrices_of_rank_one_lose_no_more_than_formed_votes_do(router, backend):
    layer = sc.CapsuleLayer(sc.ReducedVotes(96, 8, 10, 16), NORMALISING[router](10, 16), backend=backend)
    layer.votes.weight.data = 0.01 * torch.randn(10, 16, 96, 1) * torch.randn(10, 1, 96, 8)
    formed, x = copy.deepcopy(layer), sc.squash(torch.randn(32, 96, 8))
    formed.backend = "reference"
    truths = step(copy.deepcopy(formed).double(), (x.double(),))["gradients"]
    results = step(layer, (x,))["gradients"], step(formed, (x,))["gradients"], truths
    for found, plain, truth in zip(*results, strict=True):
        assert error(found, truth) < 1e-4 + 5 * error(plain, truth)


class EveryRouter(nn.ModuleDict):
    def forward(self, votes):
        return [router(votes).scores for router in self.values()]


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
