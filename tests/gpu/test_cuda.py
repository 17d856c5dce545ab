"""What only a real GPU can show."""

import copy
import random
from unittest import mock

import pytest
import torch

import somcaps as sc
from somcaps.ops.gpu import forms, trust
from tests.contract.support import assert_near, assert_same, step
from tests.gpu import checks


@pytest.mark.parametrize("seed", range(10))
def test_random_sizes_up_to_each_limit(cuda, seed):
    draw = random.Random(seed)
    count = draw.choice([1, 7, 16, 60])
    size = [
        draw.choice([1, 63, 130]),
        count,
        draw.choice([2, 8, 13, 33]),
        draw.choice([1, 10, 40]),
        draw.choice([3, 16, 70]),
    ]
    if seed < 3:
        size[2:] = [(128, 3, 20), (4, 2, 1024), (8, 128, 16)][seed]
    types = draw.choice([None, None, 1, 4 if count % 4 == 0 else None])
    checks.run(checks.rules, cuda, [seed], tuple(size), types)
    checks.run(checks.products, cuda, tuple(size), types)
    checks.run(checks.competitions, cuda, [seed], tuple(size))


@pytest.mark.parametrize("name", ["som", "per-sample-tied", "dynamic", "kmeans", "som-distance"])
def test_results_repeat_bit_for_bit(cuda, name):
    checks.run(checks.repeats, cuda, name)


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("name", ["som", "per-sample", "dynamic", "kmeans", "literal"])
def test_a_training_step_is_captured_in_a_graph(cuda, name, warm):
    model, x, _ = checks.built(name)
    model, x = model.to(cuda), x.to(cuda)
    step(copy.deepcopy(model), (x,))
    step(checks.exact_twin(model).float(), (x,))  # cuBLAS cannot start inside a capture
    eager, graph = copy.deepcopy(model), torch.cuda.CUDAGraph()
    # A form that has not been checked yet is left out of the graph.
    with mock.patch.object(trust, "_passed", trust._passed if warm else set()), torch.cuda.graph(graph):
        found = step(model, (x,))
    for _ in range(2):
        x.copy_(torch.randn_like(x))
        graph.replay()
        (assert_same if warm else lambda *both: assert_near(*both, 1e-3))(found, step(eager, (x,)))


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("highest", 0, 5e-6), ("high", 2e-5, 5e-3), ("medium", 2e-5, 5e-3)]
)
def test_the_precision_is_the_one_that_torch_was_asked_for(cuda, precision, least, most):
    model, x, _ = checks.built("per-sample")
    expected = step(checks.exact_twin(model), (x.double(),))["gradients"][1]
    torch.set_float32_matmul_precision(precision)
    try:
        found = step(model.to(cuda), (x.to(cuda),))["gradients"][1]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert least <= (found.cpu() - expected).norm() / expected.norm() < most


def test_inductor_compiles_both_som_routers_for_any_batch(cuda):
    first, x, _ = checks.built("per-sample")
    second = sc.CapsuleLayer(
        sc.ReducedVotes(4, 5, 3, 6), sc.SOMRouting(3, 6, winners="softmax"), backend="triton"
    )
    model = torch.nn.Sequential(first, second).to(cuda)
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True)
    for batch in (9, 70):
        x = torch.randn(batch, 6, 3, device=cuda)
        assert_near(step(model, (x,), compiled), step(eager, (x,)), 1e-3)


@pytest.mark.parametrize("large", ["children and couplings", "matrices"])
def test_nothing_overflows_at_two_to_the_31_entries(cuda, large):
    if torch.cuda.mem_get_info(cuda)[0] < 30e9:
        pytest.skip("needs 30 GB on the GPU")
    batch, count, parents, dim = (
        (2**17 + 3, 2**11, 8, 16) if large != "matrices" else (2, 2**15, 2**9 + 1, 16)
    )
    x = torch.randn(batch, count, 8, device=cuda, dtype=torch.bfloat16)
    w, c = torch.randn(parents, dim, count, 8, device=cuda), torch.randn(batch, parents, dim, device=cuda)
    (a,) = forms.similarity(x, w, c)
    votes = torch.einsum("ik,dik->id", x[-1].float(), w[-1])
    assert_near(a[:, -1, -1], votes @ c[-1, -1], 1e-3)
    assert_near(forms.weighted_sum(x, w, a)[0][-1, -1] / count, a[:, -1, -1] @ votes / count, 1e-3)
    by_x, by_w, _ = forms.similarity_backward([a], [True, True, False], (), x, w, c)
    assert_near(
        by_x[-1, -1] / parents,
        torch.einsum("j,jd,jdk->k", a[-1, :, -1], c[-1], w[:, :, -1]).bfloat16() / parents,
        2e-2,
    )
    assert_near(by_w[-1, :, -1] / batch, (c[:, -1].t() * a[-1, -1]) @ x[:, -1].float() / batch, 1e-2)
    del x, w, a, by_x, by_w, votes
    torch.cuda.empty_cache()
