import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from somcaps import MarginLoss, ReconstructionLoss, Routed, SOMRouting
from somcaps.functional import margin_loss, mask_capsules, reconstruction_loss

LABELS = torch.tensor([2, 0, 3])
MULTI_HOT = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("target", [LABELS, MULTI_HOT, MULTI_HOT.bool(), MULTI_HOT * 0.7])
@pytest.mark.parametrize("options", [{}, {"positive": 0.8, "negative": 0.3, "absent_weight": 2.0}])
def test_margin_loss_equals_the_formula(target, options):
    scores = torch.linspace(-0.1, 1.1, 12)[torch.randperm(12)].view(3, 4).requires_grad_()
    high, low, weight = options.values() or (0.9, 0.1, 0.5)
    expected = torch.zeros(3)
    for b in range(3):
        for j in range(4):
            t = float(target[b] == j if target.dim() == 1 else target[b, j])
            expected[b] += t * max(0, high - scores[b, j]) ** 2
            expected[b] += weight * (1 - t) * max(0, scores[b, j] - low) ** 2
    found = margin_loss(scores, target, **options)
    assert_close(found, expected.mean())
    assert_close(torch.autograd.grad(found, scores), torch.autograd.grad(expected.mean(), scores))
    assert_close(margin_loss(Routed(scores, None), target, reduction="sum", **options), expected.sum())
    assert_close(MarginLoss(reduction="none", **options)(scores, target), expected)


def test_margins_follow_a_schedule_without_recompiling():
    loss, counter = MarginLoss(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True)
    scores, target = torch.rand(4, 3), torch.arange(4) % 3
    for step in range(4):
        loss.positive, loss.negative, loss.absent_weight = 0.9 - step / 50, 0.1 + step / 50, 0.5 + step / 50
        assert_close(compiled(scores, target), loss(scores, target))
    torch.compiler.reset()
    assert counter.frame_count <= 2


def test_margin_loss_takes_the_shared_map():
    routed = SOMRouting.thesis(4, 2)(torch.randn(3, 5, 4, 2))
    assert_close(margin_loss(routed, LABELS), margin_loss(routed.scores, LABELS))


def test_reconstruction_loss_sums_over_pixels():
    a, b = torch.rand(2, 3, 2, 4, 5)
    expected = torch.stack([torch.nn.functional.mse_loss(a[k], b[k], reduction="sum") for k in range(3)])
    assert_close(reconstruction_loss(a, b), expected.mean())
    assert_close(reconstruction_loss(a.flatten(1), b.flatten(1), reduction="sum"), expected.sum())
    assert_close(ReconstructionLoss(reduction="none")(a, b), expected)


def test_half_precision_does_not_overflow():
    ones = torch.ones(1, 3, 200, 200, dtype=torch.float16)
    assert_close(reconstruction_loss(ones, 0 * ones), torch.tensor(120_000.0))
    assert_close(margin_loss(ones[0, :1, :1, 0] * 1000, torch.zeros(1, 1)), torch.tensor(0.5 * 999.9**2))


def test_an_empty_batch_costs_nothing():
    assert margin_loss(torch.zeros(0, 4), LABELS[:0]) == 0
    assert reconstruction_loss(torch.zeros(0, 1, 2, 2), torch.zeros(0, 1, 2, 2)) == 0
    assert mask_capsules(torch.zeros(0, 4, 2)).shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("target", "kept"),
    [(None, [[1], [0], [2]]), (LABELS, [[2], [0], [3]]), (MULTI_HOT.float(), [[0, 2], [], [1, 2, 3]])],
)
def test_masking_keeps_the_chosen_capsules_even_beside_nan(target, kept):
    scores = torch.tensor([[0.1, 0.9, 0.2, 0.3], [0.0, 0.0, 0.0, 0.0], [0.1, 0.2, 0.7, 0.7]])
    capsules, expected = torch.full((3, 4, 2), torch.nan), torch.zeros(3, 4, 2)
    for b, parents in enumerate(kept):
        capsules[b, parents] = expected[b, parents] = torch.randn(len(parents), 2)
    found = mask_capsules(Routed(scores, capsules.requires_grad_()), target)
    assert torch.equal(found, expected)
    assert torch.equal(torch.autograd.grad(found.sum(), capsules)[0], (expected != 0).float())


def test_masking_bare_capsules_keeps_the_longest():
    assert mask_capsules(torch.tensor([[[1.0, 1.0], [0.0, -2.0]]])).tolist() == [[[0, 0], [0, -2]]]


def test_masking_refuses_the_shared_map():
    with pytest.raises(ValueError, match="capsules='pose'"):
        mask_capsules(SOMRouting.thesis(4, 2)(torch.randn(3, 5, 4, 2)), LABELS)


def test_masking_and_mean_losses_compile_whole_and_read_no_value():
    def total(scores, capsules, labels):
        routed = Routed(scores, capsules)
        masked = mask_capsules(routed), mask_capsules(routed, labels)
        return margin_loss(routed, labels) + reconstruction_loss(*masked)

    inputs = torch.rand(3, 4), torch.randn(3, 4, 2), LABELS
    assert total(*[x.to("meta") for x in inputs]).is_meta
    assert_close(torch.compile(total, backend="eager", fullgraph=True)(*inputs), total(*inputs))


@pytest.mark.parametrize("function", [margin_loss, mask_capsules])
@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (torch.tensor([0, 4, 1]), ValueError, "labels from 0 to 3, got 0 to 4"),
        (torch.tensor([0, -1, 1]), ValueError, "labels from 0 to 3, got -1 to 1"),
        (LABELS.float(), TypeError, "int64 labels, got torch.float32"),
        (LABELS[:1], ValueError, r"target must have shape \(3\), got \(1,\)"),
        (LABELS[:, None], ValueError, r"target must have shape \(3, 4\), got \(3, 1\)"),
        ([2, 0, 3], TypeError, "target must be a tensor, got list"),
    ],
)
def test_bad_targets_are_named(function, target, error, message):
    with pytest.raises(error, match=message):
        function(Routed(torch.rand(3, 4), torch.rand(3, 4, 2)), target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarginLoss(positive=0.1, negative=0.9), "positive must be at least negative=0.9"),
        (lambda: MarginLoss(absent_weight=-1), "absent_weight"),
        (lambda: MarginLoss(reduction="average"), "reduction"),
        (lambda: ReconstructionLoss(reduction="average"), "reduction"),
        (lambda: margin_loss(torch.rand(3, 4), LABELS, reduction="average"), "reduction"),
        (lambda: reconstruction_loss(torch.rand(2, 1, 3, 3), torch.rand(2, 3, 3)), "images must have shape"),
        (lambda: reconstruction_loss(torch.rand(2, 3), torch.ones(2, 3).byte()), "images .* torch.uint8"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
