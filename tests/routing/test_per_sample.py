import random
from itertools import pairwise

import pytest
import torch
from torch import nn

from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SharedVotes, SOMRouting, TiedVotes
from somcaps.ops import dispatch
from tests.references.per_sample import per_sample_routing

NORMS = (None, "squash", "tanh", "unit")


def draw_options(rule, seed):
    pick = random.Random(seed).choice
    options = {
        "lr": pick((0.3, 1.0, 4.0)),
        "iterations": pick((1, 2, 3) if rule == "batch" else (0, 1, 2, 3)),
        "thetas": pick(((1.0,), (0.7,), (1.0, 0.2), (1.0, 0.5, -0.1))),
        "winners": pick(("hard", "softmax", "tanh")),
        "use_similarity": pick((False, True)),
        "vote_norm": pick(NORMS),
        "reduction": pick(("mean", "sum")),
    }
    if rule == "batch":
        return options | {"sharpness": pick((0.5, 3.0)), "capsule_norm": pick(NORMS[:3])}
    return options | {
        "radical": pick((False, True)),
        "use_win_ratio": pick((False, True)),
        "parent_norm": pick(NORMS),
    }


@pytest.mark.parametrize("rule", ["batch", "literal"])
@pytest.mark.parametrize("seed", range(30))
def test_every_path_equals_the_reference_in_values_and_gradients(rule, seed, monkeypatch):
    options = {"rule": rule, **(draw_options(rule, seed) if seed > 1 else {})}
    torch.manual_seed(seed)
    votes = (SharedVotes(5, 3, 2, 4) if seed % 2 else ReducedVotes(5, 3, 3, 4)).double()
    router = PerSampleSOMRouting(3, 4, **options).double()
    children = (3 * torch.randn(3, 5, 3, dtype=torch.double)).requires_grad_()
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]]).bool()
    upstream = torch.randn(3, 3, dtype=torch.double), torch.randn(3, 3, 4, dtype=torch.double)

    def with_gradients(outputs):
        total = sum((output * weight).sum() for output, weight in zip(outputs, upstream, strict=True))
        return *outputs, *torch.autograd.grad(total, (children, votes.weight))

    vote_mask = mask.repeat_interleave(2 if seed % 2 else 1, 1)
    want = with_gradients(per_sample_routing(votes(children), router.parents, vote_mask, **options))
    for fused, block in ((False, dispatch.CPU_BLOCK), (True, dispatch.CPU_BLOCK), (True, 60)):
        monkeypatch.setattr(dispatch, "CPU_BLOCK", block)
        torch.testing.assert_close(
            with_gradients(CapsuleLayer(votes, router, fused=fused)(children, mask)), want
        )


@pytest.mark.filterwarnings("ignore:Without a parent_norm")
@pytest.mark.parametrize("seed", range(20))
def test_literal_rule_is_a_training_pass_of_som_routing_on_each_sample(seed):
    options = draw_options("literal", seed) if seed else {}
    router = PerSampleSOMRouting(3, 4, rule="literal", **options).double()
    votes = torch.randn(4, 7, 1 if seed % 2 else 3, 4, dtype=torch.double)
    together = router(votes)
    for index, sample in enumerate(votes):
        shared = SOMRouting.thesis(3, 4, **options).double()
        shared.load_state_dict(router.state_dict())
        scores, capsules = shared(sample[None])
        torch.testing.assert_close(
            (together.scores[index], together.capsules[index]), (scores[0], capsules[0])
        )


@pytest.mark.parametrize("rule", ["batch", "literal"])
def test_training_and_eval_agree_and_leave_the_map_alone(rule):
    router, votes = PerSampleSOMRouting(3, 4, rule=rule), torch.randn(2, 7, 3, 4)
    before = router.parents.clone()
    assert torch.equal(router(votes).capsules, router.eval()(votes).capsules)
    assert torch.equal(router.parents, before)


def test_assignments_are_the_weights_behind_the_capsules():
    router, votes = PerSampleSOMRouting(3, 4), torch.randn(2, 7, 3, 4)
    torch.testing.assert_close((router.assignments(votes)[..., None] * votes).sum(1), router(votes).capsules)


@pytest.mark.parametrize("iterations", [1, 2])
def test_the_literal_rules_assignments_are_those_that_its_last_step_followed(iterations):
    router, votes = PerSampleSOMRouting(3, 4, rule="literal", iterations=iterations), torch.randn(1, 60, 1, 4)
    shared = SOMRouting.thesis(3, 4, iterations=iterations - 1)
    shared.load_state_dict(router.state_dict())
    shared(votes)
    assert torch.equal(router.assignments(votes), shared.assignments(votes))


@pytest.mark.parametrize("sizes", [(24, 4), (24, 8, 8, 4)], ids=["one layer", "three layers"])
def test_defaults_learn_with_default_votes_and_plain_cross_entropy(sizes):
    layers = [CapsuleLayer(ReducedVotes(i, 8, j, 8), PerSampleSOMRouting(j, 8)) for i, j in pairwise(sizes)]
    net, labels = nn.Sequential(*layers), torch.arange(64) % 4
    children = 0.1 * (torch.randn(4, 24, 8)[labels] + torch.randn(64, 24, 8))
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(80):
        loss = nn.functional.cross_entropy(net(children).scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "online"}, "rule must be one of 'batch', 'literal', got 'online'"),
        ({"iterations": 0}, "iterations must be at least 1, got 0"),
        ({"sharpness": 0}, "sharpness must be above 0, got 0"),
        ({"capsule_norm": "unit"}, "capsule_norm must be one of"),
        ({"thetas": (1, 1, 1, 1)}, "thetas must hold 1 to num_parents=3 weights, got 4"),
        ({"radical": True}, "radical=True has no meaning under rule='batch'"),
        ({"rule": "literal", "sharpness": 9}, "sharpness=9.0 has no meaning under rule='literal'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PerSampleSOMRouting(3, 4, **options)


def test_a_new_option_value_counts_or_is_refused_whole():
    router, votes = PerSampleSOMRouting(3, 4), torch.randn(2, 7, 3, 4)
    other = PerSampleSOMRouting(3, 4, iterations=3)
    other.load_state_dict(router.state_dict())
    router.iterations = 3
    with pytest.raises(ValueError, match="radical=True has no meaning"):
        router.radical = True
    assert not router.radical
    assert torch.equal(router(votes).scores, other(votes).scores)


@pytest.mark.parametrize("rule", ["batch", "literal"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_learnt_start_gets_the_gradient_of_the_reference(rule, shared):
    votes = TiedVotes(3, 4, 6, shared=shared) if shared else ReducedVotes(5, 3, 4, 6)
    router, children = PerSampleSOMRouting(4, 6, rule=rule, learn_start=True), 3 * torch.randn(3, 5, 3)
    assert [name for name, _ in router.named_parameters()] == ["parents"]
    found = CapsuleLayer(votes, router)(children)
    mask = torch.ones(3, 5, dtype=torch.bool)
    wanted = per_sample_routing(votes(children), router.parents, mask, rule=rule)
    found, wanted = (torch.autograd.grad(each[1].sin().sum(), router.parents) for each in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_assignments_pass_true_gradients_when_asked(fused, shared):
    router = PerSampleSOMRouting(4, 6, learn_start=True)
    layer = CapsuleLayer(TiedVotes(3, 4, 6, shared=shared), router, fused=fused).double()
    children, mask = torch.randn(2, 5, 3, dtype=torch.double, requires_grad=True), torch.rand(2, 5) < 0.8
    # gradcheck nudges the parameters in place.
    tensors = (children, *layer.parameters())
    assert torch.autograd.gradcheck(
        lambda x, *_: layer.assignments(x, mask, grad=True), tensors, fast_mode=True
    )
    assert not layer.assignments(children).requires_grad
    assert not router.assignments(layer.votes(children)).requires_grad
    with torch.no_grad():
        assert not layer.assignments(children, grad=True).requires_grad
    with pytest.raises(TypeError, match="grad must be True or False, got 1"):
        layer.assignments(children, grad=1)
