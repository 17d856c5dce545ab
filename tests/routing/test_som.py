import copy
import gc
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.swa_utils import update_bn

from somcaps import CapsuleLayer, ReducedVotes, SharedVotes, SOMRouting
from somcaps.ops import dispatch
from tests.contract.support import assert_near, assert_same, gradients, loss_of
from tests.references.som import som_routing
from tests.references.voting import cast_votes

F64 = torch.float64
norms = st.sampled_from([None, None, "squash", "tanh", "unit"])
options = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([1.0, 0.3, 2.0, 0.0]),
        "iterations": st.sampled_from([1, 2, 3, 0]),
        "thetas": st.lists(st.sampled_from([1.0, 0.25, -0.5, 0.0]), min_size=1, max_size=5),
        "winners": st.sampled_from(["hard", "hard", "softmax", "tanh"]),
        "radical": st.booleans(),
        "use_similarity": st.booleans(),
        "use_win_ratio": st.booleans(),
        "vote_norm": norms,
        "parent_norm": norms,
        "reduction": st.sampled_from(["mean", "sum"]),
    }
)


def router_with(parents, **options):
    routing = SOMRouting.thesis(*torch.as_tensor(parents).shape, **options)
    routing.parents.copy_(torch.as_tensor(parents))
    return routing


@pytest.mark.filterwarnings("ignore:Without a parent_norm")
@pytest.mark.parametrize("values", ["normal", "negative", "tied"])
@pytest.mark.parametrize("shared", [False, True])
@settings(max_examples=40)
@given(options=options, seed=st.integers(0, 2**16))
def test_both_paths_equal_the_reference(values, shared, options, seed):
    torch.manual_seed(seed)
    batch, children, parents = torch.randint(1, 6, (3,)).tolist()
    child_dim, dim, m = torch.randint(2, 5, (3,)).tolist()
    options = {**options, "thetas": options["thetas"][:parents]}
    votes = (SharedVotes if shared else ReducedVotes)(children, child_dim, m - 1 if shared else parents, dim)
    layer = CapsuleLayer(votes, SOMRouting.thesis(parents, dim, **options), dtype=F64)
    x, weight, start = torch.randn(batch, children, child_dim, dtype=F64), votes.weight, layer.routing.parents
    if values == "negative":
        x, weight.data, start[:] = x.abs(), weight.abs(), -start.abs()
    if values == "tied":
        # Small integers tie exactly, in any order of addition, until a normaliser or a step rounds them.
        x, weight.data, start[:] = x.round(), torch.randn_like(weight).round(), start.round()
        options |= {"iterations": 1, "vote_norm": None}
        layer.routing.iterations, layer.routing.vote_norm = 1, None
    mask = torch.rand(batch, children) < 0.7 if seed % 2 else None
    vote_mask = None if mask is None else mask.repeat_interleave(m - 1 if shared else 1, 1)
    training = seed % 5 > 0

    x.requires_grad_()
    scores, moved = som_routing(cast_votes(x, weight, shared), start, vote_mask, training=training, **options)
    expected = gradients(loss_of(scores) + 0 * x.sum(), layer, (x,))
    for fused in (True, False):
        twin = copy.deepcopy(layer).train(training)
        twin.fused = fused
        found = twin(x, mask)
        assert_near(found.scores, scores, 1e-8)
        assert_near(twin.routing.parents, moved, 1e-8)
        assert_same(found.capsules, twin.routing.parents.expand(batch, -1, -1))
        assert not found.capsules.requires_grad
        assert_near(gradients(loss_of(found.scores), twin, (x,)), expected, 1e-8)


def test_a_step_worked_by_hand():
    routing = router_with([[1.0, 0.0], [0.0, 1.0]], thetas=(1.0, 0.5))
    scores, _ = routing(torch.tensor([[3.0, 1.0], [1.0, 5.0]]).view(1, 2, 1, 2))
    # Parent 0 moves by ((2, 1) + (0, 5) / 2) / 2, and parent 1 by ((3, 0) / 2 + (1, 4)) / 2.
    assert routing.parents.tolist() == [[2.0, 1.75], [1.25, 3.0]]
    assert scores.tolist() == [[9.25, 11.5]]


def test_zero_votes_all_go_to_the_first_parent():
    routing = SOMRouting.thesis(3, 2)
    before = routing.parents.clone()
    routing(torch.zeros(2, 5, 3, 2))
    assert routing.win_counts.tolist() == [10, 0, 0]
    assert_same(routing.parents[1:], before[1:])


def test_a_zero_parent_stays_zero_under_the_unit_norm():
    routing = router_with([[1.0, 0.0], [0.0, 0.0]], parent_norm="unit")
    routing(torch.tensor([2.0, 0.0]).view(1, 1, 1, 2))
    assert routing.parents.tolist() == [[1.0, 0.0], [0.0, 0.0]]


def test_wins_are_counted_once_a_vote_and_idle_parents_listed():
    routing = router_with([[1.0, 0.0], [-1.0, -1.0], [0.0, 1.0]], lr=0.1, iterations=2, thetas=(1.0, 0.1))
    votes = torch.tensor([[2.0, 0.0], [3.0, 1.0], [0.0, 1.0], [-9.0, -9.0]]).view(1, 4, 1, 2)
    mask = torch.tensor([[True, True, True, False]])
    routing(votes, mask), routing(votes, mask), routing.eval()(votes)
    assert routing.win_counts.tolist() == [4, 0, 2]
    assert routing.idle_parents().tolist() == [1]
    assert routing.assignments(votes, mask)[0].tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("winners", ["softmax", "tanh"])
def test_soft_wins_count_as_shares(winners):
    routing = router_with(torch.zeros(4, 2), winners=winners, parent_norm="unit")
    routing(torch.randn(5, 8, 1, 2))
    assert routing.win_counts.tolist() == [10, 10, 10, 10]
    routing.parents.zero_()
    routing(torch.randn(1, 7, 1, 2))
    assert routing.win_counts.tolist() == [12, 12, 12, 12]  # 1.75 each, rounded


@pytest.mark.parametrize(("vote_norm", "expected"), [(None, [1, 0]), ("unit", [0, 1])])
def test_assignments_compare_the_normalised_votes(vote_norm, expected):
    routing = router_with(torch.eye(2), vote_norm=vote_norm)
    assert routing.assignments(torch.tensor([[[[3.0, 4.0], [0.0, 1.0]]]])).tolist() == [[expected]]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.0}, {"winners": "softmax"}, {"iterations": 3, "radical": True, "parent_norm": "unit"}],
    ids=str,
)
def test_one_bad_entry_skips_one_update(bad, options):
    routing, votes = SOMRouting(3, 2, **options), torch.randn(4, 5, 3, 2)
    twin, spoilt = copy.deepcopy(routing), votes.clone()
    spoilt[1, 2, 0, 1] = bad
    assert not routing(spoilt).scores[1, 0].isfinite()
    assert_same(routing(votes), twin(votes))
    assert_same(routing.win_counts, twin.win_counts)
    assert (routing.skipped_updates, twin.skipped_updates) == (1, 0)


def test_an_update_too_large_for_the_map_is_skipped():
    routing = SOMRouting(3, 2)
    routing(torch.full((1, 1, 1, 2), 1e200, dtype=F64))
    assert routing.parents.isfinite().all()
    assert routing.skipped_updates == 1


def test_accumulation_steps_once_a_micro_batch_unless_frozen():
    routing, halves = SOMRouting.thesis(3, 2, dtype=F64), torch.randn(2, 4, 5, 3, 2, dtype=F64)
    twin, start = copy.deepcopy(routing), routing.parents.clone()
    for index, votes in enumerate(halves):
        twin.frozen = index == 0
        routing(votes), twin(votes)
    assert_near(routing.parents, som_routing(halves[1], som_routing(halves[0], start)[1])[1])
    assert_near(twin.parents, som_routing(halves[1], start)[1])


@pytest.mark.parametrize("frozen", [False, True])
def test_update_bn_moves_the_map_unless_frozen(frozen):
    net = torch.nn.Sequential(torch.nn.BatchNorm2d(5), SOMRouting(3, 2, frozen=frozen)).eval()
    before = net[1].parents.clone()
    update_bn([torch.randn(4, 5, 3, 2)], net)
    assert torch.equal(net[1].parents, before) == frozen


@pytest.mark.slow
def test_no_tensor_piles_up_over_a_thousand_steps():
    layer = CapsuleLayer(ReducedVotes(3, 2, 2, 2), SOMRouting(2, 2))

    def tensors_after(steps):
        for _ in range(steps):
            layer(torch.randn(2, 3, 2)).scores.sum().backward()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    assert tensors_after(2) >= tensors_after(1000)
    assert layer.routing.parents.grad_fn is None


def test_loading_a_map_restarts_the_counts():
    routing = SOMRouting(3, 2)
    routing(torch.randn(4, 5, 3, 2))
    routing.load_state_dict({}, strict=False)
    assert routing.win_counts.sum() == 20
    routing.load_state_dict({"parents": torch.ones(3, 2)})
    assert routing.win_counts.sum() == 0


def test_the_map_starts_uniform_on_minus_one_to_one():
    parents = SOMRouting(100, 100).parents
    assert_near(parents.quantile(torch.tensor([0, 0.25, 0.5, 1])), torch.tensor([-1, -0.5, 0, 1]), 0.03)


def test_setting_an_option_takes_effect_and_a_bad_one_changes_nothing():
    routing, votes = SOMRouting(3, 2), torch.randn(4, 5, 3, 2)
    built = SOMRouting(3, 2, lr=0.25, thetas=(1.0, 0.5))
    built.load_state_dict(routing.state_dict())
    routing.lr *= 0.25
    routing.thetas = [1, 0.5]
    with pytest.raises(ValueError, match="lr must be at least 0"):
        routing.lr = -1
    assert_same(routing(votes), built(votes))
    assert repr(routing).startswith("SOMRouting(3, 2, lr=0.25, thetas=(1.0, 0.5), parent_norm=")


def test_data_parallel_is_warned_against_while_the_map_moves():
    routing = SOMRouting(3, 2)
    # What torch.nn.parallel.replicate calls for each module, which itself needs GPUs.
    with pytest.warns(UserWarning, match="DistributedDataParallel"):
        routing._replicate_for_data_parallel()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        routing.eval()._replicate_for_data_parallel()


@pytest.mark.parametrize("options", [{"winners": "tanh"}, {"radical": True, "use_similarity": True}], ids=str)
def test_unstable_options_warn_unless_the_parents_are_normalised(options):
    with pytest.warns(UserWarning, match="parent_norm") as caught:
        SOMRouting(3, 2, parent_norm=None, **options)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SOMRouting(3, 2, **options)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_parents", 0, ValueError),
        ("dim", 2.0, TypeError),
        ("lr", -0.1, ValueError),
        ("lr", float("nan"), ValueError),
        ("lr", "1", TypeError),
        ("iterations", -1, ValueError),
        ("iterations", True, TypeError),
        ("thetas", (), ValueError),
        ("thetas", (1, 1, 1, 1), ValueError),
        ("thetas", (1, float("inf")), ValueError),
        ("thetas", 1.0, TypeError),
        ("winners", "soft", ValueError),
        ("radical", "no", TypeError),
        ("use_similarity", 1, TypeError),
        ("use_win_ratio", None, TypeError),
        ("vote_norm", True, ValueError),
        ("parent_norm", "l2", ValueError),
        ("reduction", "none", ValueError),
        ("capsules", "poses", ValueError),
        ("frozen", 0, TypeError),
        ("sync", "yes", TypeError),
        ("dtype", torch.int64, TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=f"{name} must .*got"):
        SOMRouting(**{"num_parents": 3, "dim": 2, name: value})


@pytest.mark.parametrize("kind", [ReducedVotes, SharedVotes])
@pytest.mark.parametrize("vote_norm", [None, "squash"])
def test_an_update_gathered_from_blocks_of_children_equals_the_whole(kind, vote_norm, monkeypatch):
    options = {"iterations": 2, "thetas": (1.0, 0.3), "use_win_ratio": True, "vote_norm": vote_norm}
    whole = CapsuleLayer(kind(7, 2, 3, 4), SOMRouting(3, 4, **options), fused=False).double()
    in_blocks = copy.deepcopy(whole)
    in_blocks.fused = True
    children, mask = torch.randn(5, 7, 2, dtype=torch.double), torch.rand(5, 7) < 0.7
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 180)  # six and one children, or two at a time if shared
    torch.testing.assert_close(in_blocks(children, mask), whole(children, mask))
    assert torch.equal(in_blocks.routing.win_counts, whole.routing.win_counts)
