"""Each question that a rule may ask, answered by both classes and by plain tensor code."""

import pytest
import torch

from somcaps.ops import dispatch
from somcaps.votes import FactoredVotes, StoredVotes
from tests.contract.support import assert_near, loss_of
from tests.references.norms import NEW_LENGTH
from tests.references.voting import cast_votes

B, CHILDREN, J = 3, 5, 4

# name: (ask Votes, compute from a tensor), given parents c (B, J, D) and weights a (B, N, J).
QUESTIONS = {
    "similarity": (lambda v, c, a: v.similarity(c[0]), lambda v, c, a: (v * c[0]).sum(3)),
    "similarity-own": (lambda v, c, a: v.similarity(c), lambda v, c, a: (v * c[:, None]).sum(3)),
    "total": (lambda v, c, a: v.total_similarity(c[0]), lambda v, c, a: (v * c[0]).sum((1, 3))),
    "total-own": (lambda v, c, a: v.total_similarity(c), lambda v, c, a: (v * c[:, None]).sum((1, 3))),
    "weighted": (lambda v, c, a: v.weighted_sum(a), lambda v, c, a: (v * a[..., None]).sum(1)),
    "pooled": (lambda v, c, a: v.pooled_sum(a), lambda v, c, a: (v * a[..., None]).sum((0, 1))),
    "sum": (lambda v, c, a: v.sum(), lambda v, c, a: v.sum(1)),
    "tensor": (lambda v, c, a: v.tensor(), lambda v, c, a: v),
}


def stored(x, weight, shared, mask=None):
    repeats = len(weight) if shared else 1
    return StoredVotes(
        cast_votes(x, weight, shared), None if mask is None else mask.repeat_interleave(repeats, 1)
    )


both = pytest.mark.parametrize("kind", [stored, FactoredVotes], ids=["stored", "factored"])


def factors(shared, child_dim=3, dim=6, dtype=torch.float64):
    columns = 2 if shared else J
    shapes = [
        (B, CHILDREN, child_dim),
        (columns, dim, CHILDREN, child_dim),
        (B, J, dim),
        (B, CHILDREN * (columns if shared else 1), J),
    ]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@both
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("norms", "dim"),
    [((), 6), (("squash",), 6), (("tanh",), 3), (("unit",), 2), (("tanh", "squash"), 6)],
    ids=str,
)
@pytest.mark.parametrize("block", [2**30, 80])
def test_answers_and_their_gradients(kind, shared, norms, dim, block, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", block)
    x, weight, c, a = given = factors(shared, dim=dim)
    for name, (ask, compute) in QUESTIONS.items():
        votes, whole = kind(x, weight, shared), cast_votes(x, weight, shared)
        for norm in norms:
            n = whole.norm(dim=-1, keepdim=True)
            votes, whole = votes.normalized(norm), whole / n * NEW_LENGTH[norm](n)
        assert votes.shape == whole.shape
        found, expected = (
            {name: (answer, torch.autograd.grad(loss_of(answer), given, materialize_grads=True))}
            for answer in (ask(votes, c, a), compute(whole, c, a))
        )
        assert_near(found, expected)
        detached = ask(votes.detach(), c.detach(), a.detach())
        assert not detached.requires_grad
        assert_near(detached, expected[name][0])


@both
@pytest.mark.parametrize("shared", [False, True])
def test_masks_follow_the_votes(kind, shared):
    x, weight, _, a = factors(shared)
    mask = torch.rand(B, CHILDREN) < 0.5
    present = mask.repeat_interleave(2 if shared else 1, 1)
    votes = kind(x * mask[..., None], weight, shared, mask).normalized("unit").detach()
    assert torch.equal(votes.mask, present)
    assert_near(votes.count(), present.sum(1, keepdim=True).double())
    assert_near(votes.drop_absent(a), a * present[..., None])
    assert_near(votes.tensor().norm(dim=-1), present[..., None].double().expand(votes.shape[:3]))
    assert kind(x, weight, shared).count().tolist() == [[present.shape[1]]] * B


@pytest.mark.parametrize("norm", NEW_LENGTH)
@pytest.mark.parametrize(
    ("child_scale", "weight_scale"), [(1e25, 1), (1, 1e25), (1e-25, 1), (1e20, 1e-20), (0, 1), (1, 0)]
)
def test_normalised_factors_hold_wherever_stored_votes_do(norm, child_scale, weight_scale):
    x, weight, c, _ = factors(False, dtype=torch.float32)
    found = []
    for kind in (FactoredVotes, stored):
        total = kind(x * child_scale, weight * weight_scale, False).normalized(norm).total_similarity(c[0])
        found.append((total, torch.autograd.grad(loss_of(total), (x, weight))))
    assert_near(*found, 1e-4)
