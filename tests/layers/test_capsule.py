import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

from somcaps import (
    CapsuleLayer,
    DynamicRouting,
    PerSampleSOMRouting,
    ReducedVotes,
    Routed,
    Router,
    SharedVotes,
    SOMRouting,
)
from somcaps.layers import voting
from somcaps.ops import dispatch
from tests.contract.support import assert_near, assert_same, outputs, step


def small(votes=ReducedVotes, routing=SOMRouting, **options):
    return CapsuleLayer(votes(5, 3, 4, 6), routing(4, 6, **options)).double()


@pytest.fixture
def x():
    return torch.randn(7, 5, 3, dtype=torch.float64)


@pytest.fixture
def formed(monkeypatch):
    """A list that grows whenever a vote layer forms its votes."""
    calls, original = [], voting.form_votes
    monkeypatch.setattr(voting, "form_votes", lambda *args: calls.append(1) or original(*args))
    return calls


def assert_equals_its_parts(layer, x):
    start = layer.routing.parents.clone()
    expected = step(layer, (x,), lambda x: layer.routing(layer.votes(x)))
    layer.routing.parents.copy_(start)
    assert_near(step(layer, (x,)), expected)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in outputs(result):
            self.entries = max(self.entries, x.untyped_storage().nbytes() // x.element_size())
        return result


@pytest.mark.parametrize(
    ("votes", "routing", "options"),
    [
        (ReducedVotes, SOMRouting, {"thetas": (1.0, 0.2), "iterations": 2}),
        (ReducedVotes, SOMRouting, {"vote_norm": "squash", "winners": "softmax"}),
        (SharedVotes, SOMRouting, {"vote_norm": "unit"}),
        (ReducedVotes, PerSampleSOMRouting, {}),
        (ReducedVotes, PerSampleSOMRouting, {"rule": "literal"}),
        (ReducedVotes, DynamicRouting, {}),
    ],
)
def test_the_fast_path_allocates_nothing_near_the_size_of_the_votes(votes, routing, options, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 2**13)
    monkeypatch.setattr(dispatch, "MOST_HELD", 2**13)
    layer, x = CapsuleLayer(votes(40, 8, 4, 32), routing(4, 32, **options)), torch.randn(64, 40, 8)
    shares = []
    for layer.fused in (True, False):
        with Largest() as largest:
            step(layer, (x,), mask=torch.rand(64, 40) < 0.9)
        shares.append(largest.entries / (64 * 40 * 4 * 32))
    assert shares[0] <= 1 / 6
    assert shares[1] >= 1


def test_plain_modules_skip_the_votes_unless_told_not_to(x, formed):
    layer = small()
    layer(x)
    assert not formed
    CapsuleLayer(layer.votes, layer.routing, fused=False)(x)
    assert formed


@pytest.mark.parametrize("part", ["votes", "routing"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.filterwarnings("ignore:For backward hooks")
def test_hooks_run_and_the_fast_path_returns_without_them(x, formed, part, kind, everywhere):
    layer, seen = small(), []
    module = getattr(layer, part)
    register = (
        getattr(nn.modules.module, f"register_module_{kind}_hook")
        if everywhere
        else getattr(module, f"register_{kind}_hook")
    )
    before = nn.modules.module._global_is_full_backward_hook
    with register(lambda module, *_: seen.append(module)):
        step(layer, (x,))
    nn.modules.module._global_is_full_backward_hook = before  # removing a hook leaves this set
    assert seen.count(module) == 1
    formed.clear()
    layer(x)
    assert not formed


class BentVotes(ReducedVotes):
    def forward(self, children):
        return super().forward(children).tanh()


class BentOnCall(ReducedVotes):
    def __call__(self, children):
        return super().__call__(children).tanh()


class BentRouting(SOMRouting):
    def forward(self, votes, mask=None):
        return super().forward(votes.tanh(), mask)


def patched():
    layer = small()
    original = layer.votes.forward
    layer.votes.forward = lambda children: original(children).tanh()
    return layer


@pytest.mark.parametrize(
    "build",
    [lambda: small(BentVotes), lambda: small(BentOnCall), lambda: small(routing=BentRouting), patched],
)
def test_an_overridden_forward_is_called(x, build):
    layer = build()
    assert_equals_its_parts(layer, x)
    with pytest.raises(ValueError, match="overridden"):
        layer.to_linear()


def test_overridden_assignments_are_called(x):
    class Halved(SOMRouting):
        def assignments(self, votes, **options):
            return super().assignments(votes, **options) / 2

    assert small(routing=Halved).assignments(x).max() == 0.5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("change", "stays_fast"),
    [
        (lambda votes: prune.l1_unstructured(votes, "weight", 0.5), False),
        (nn.utils.weight_norm, False),
        (parametrizations.weight_norm, True),
        (lambda votes: parametrize.register_parametrization(votes, "weight", nn.Tanh()), True),
    ],
    ids=["prune", "weight_norm", "parametrizations.weight_norm", "parametrize"],
)
def test_reparametrised_matrices_are_fresh_after_each_optimiser_step(x, formed, change, stays_fast):
    layer = small()
    change(layer.votes)
    optimiser = torch.optim.SGD(layer.parameters(), lr=1.0)
    for _ in range(2):
        layer(x).scores.square().sum().backward()
        optimiser.step()
    found = layer.eval()(x)
    assert (not formed) == stays_fast
    assert_near(found, layer.routing(layer.votes(x)))
    assert_equals_its_parts(layer.train(), x)


def test_a_parametrisation_runs_once_a_pass(x):
    layer, calls = small(), []
    parametrize.register_parametrization(layer.votes, "weight", bend := nn.Tanh())
    bend.register_forward_hook(lambda *_: calls.append(1))
    layer(x)
    assert len(calls) == 1


def test_a_rule_of_your_own_gets_the_fast_path(x, formed):
    class Adding(Router):
        def route(self, votes):
            return Routed(votes.sum().sum(-1), votes.sum())

    layer = small(routing=Adding)
    capsules = layer(x).capsules
    assert not formed
    assert_near(capsules, layer.votes(x).sum(1))
    with pytest.raises(NotImplementedError, match="Adding must implement assign"):
        layer.assignments(x)


class Recorder(nn.Module):
    def forward(self, votes, **keywords):
        return keywords


def test_a_foreign_router_gets_a_mask_only_when_there_is_one_and_one_entry_a_vote():
    layer, x = CapsuleLayer(SharedVotes(2, 3, 2, 6), Recorder()), torch.randn(1, 2, 3)
    assert layer(x) == {}
    assert layer(x, torch.tensor([[True, False]]))["mask"].tolist() == [[True, True, False, False]]
    with pytest.raises(ValueError, match="got 3 votes from 2 children"):
        CapsuleLayer(nn.Conv1d(2, 3, 1), Recorder())(x, torch.tensor([[True, False]]))


@pytest.mark.parametrize("votes", [ReducedVotes, SharedVotes])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_to_linear_gives_the_eval_scores_and_is_a_copy(x, votes, reduction):
    layer = small(votes, reduction=reduction, parent_norm="unit")
    layer(x)
    before = copy.deepcopy(layer.state_dict())
    linear = layer.to_linear()
    assert type(linear) is nn.Linear
    assert_near(linear(x.flatten(1)), layer.eval()(x).scores)
    nn.init.zeros_(linear.weight)
    assert_same(layer.state_dict(), before)


def test_to_linear_follows_a_parametrisation_and_the_dtype(x):
    layer = small().eval()
    parametrize.register_parametrization(layer.votes, "weight", nn.Sigmoid())
    assert_near(layer.to_linear()(x.flatten(1)), layer(x).scores)
    assert layer.bfloat16().to_linear().weight.dtype == torch.bfloat16


def test_to_linear_says_why_not():
    with pytest.raises(ValueError, match="vote_norm='unit' makes the scores non-linear"):
        small(vote_norm="unit").to_linear()
    with pytest.raises(ValueError, match="this is DynamicRouting"):
        small(routing=DynamicRouting).to_linear()
    layer = small()
    layer.register_forward_pre_hook(lambda module, args: args[0].relu())
    with pytest.raises(ValueError, match="a hook"):
        layer.to_linear()


@pytest.mark.parametrize("fused", [True, False])
def test_stacking_needs_a_router_whose_capsules_depend_on_the_sample(x, fused):
    top = CapsuleLayer(ReducedVotes(4, 6, 2, 3), SOMRouting(2, 3), fused=fused).double()
    with pytest.raises(ValueError, match="capsules='pose'"):
        nn.Sequential(small(routing=SOMRouting.thesis), top)(x)
    net = nn.Sequential(small(), top)
    net(x).scores.sum().backward()
    assert net[0].votes.weight.grad.any()


def test_mistakes_in_building_are_named():
    with pytest.raises(TypeError, match="swap the two"):
        CapsuleLayer(SOMRouting(4, 6), ReducedVotes(5, 3, 4, 6))
    with pytest.raises(TypeError, match=r"routing must be a torch\.nn\.Module, got type"):
        CapsuleLayer(ReducedVotes(5, 3, 4, 6), SOMRouting)
    with pytest.raises(ValueError, match="the same num_parents and dim"):
        CapsuleLayer(ReducedVotes(5, 3, 4, 6), SOMRouting(3, 6))
    with pytest.raises(ValueError, match="the same num_parents and dim"):
        CapsuleLayer(ReducedVotes(5, 3, 1, 6), SOMRouting(3, 7))


@pytest.mark.parametrize("fused", [True, False])
def test_mistakes_in_calling_are_named(x, fused):
    layer = small()
    layer.fused = fused
    with pytest.raises(ValueError, match=r"\(batch, 5, 3\), got \(7, 4, 3\); PrimaryCaps\.num_children"):
        layer(x[:, :4])
    with pytest.raises(TypeError, match=r"the layer's dtype, torch\.float64, got torch\.float32"):
        layer(x.float())
