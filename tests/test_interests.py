"""`MultiInterest`. The contract suite has its devices, precisions, compilation and saving."""

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from somcaps import PerSampleSOMRouting, Routed, TiedVotes
from somcaps.models import MultiInterest
from tests.contract.support import assert_near, assert_same, gradients, loss_of
from tests.references import interests as reference

F64 = torch.float64


def unusual(**options):
    """Return a model whose learnt weights are not the ones it starts with."""
    model = MultiInterest(6, 4, num_ages=5, dtype=F64, **options)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def clusters(*topics):
    """Return a history whose items lie near these axes."""
    return (torch.eye(16)[list(topics)] + 0.03 * torch.randn(len(topics), 16))[None]


@pytest.mark.parametrize("size", [1, 3, 4, 9, 300])
@pytest.mark.parametrize("options", [{}, {"iterations": 3, "sharpness": 3, "context": 1, "temperature": 0.5}])
def test_values_and_gradients_match_the_equations(size, options):
    model = unusual(**options)
    history, items = (torch.randn(shape, dtype=F64, requires_grad=True) for shape in ((3, size, 6), (7, 6)))
    routed = model(history)
    found = [*routed, model.score(routed, items)]
    rows = [reference.interests(model, one) for one in history]
    shares, queries, given = (torch.stack(column) for column in zip(*rows, strict=True))
    logits = torch.stack([reference.score(model, *row[:2], items) for row in rows])
    assert_near(found, [shares, queries, logits])
    assert_near(model.assignments(history), given)
    wanted = gradients(loss_of([shares, queries, logits]), model, (history, items))
    assert_near(gradients(loss_of(found), model, (history, items)), wanted, 1e-7)


@pytest.mark.parametrize(
    "places", [range(7), range(5, 12), (0, 2, 3, 6, 7, 8, 10)], ids=["right", "left", "gaps"]
)
def test_padding_may_lie_anywhere_and_hold_nan(places):
    model, history = unusual(), torch.randn(2, 7, 6, dtype=F64)
    padded, mask = torch.full((2, 12, 6), torch.nan, dtype=F64), torch.zeros(2, 12, dtype=torch.bool)
    padded[:, list(places)], mask[:, list(places)] = history, True
    assert_near(model(padded, mask=mask), model(history))
    assert_near(
        gradients(loss_of(model(padded, mask)), model, ()), gradients(loss_of(model(history)), model, ())
    )
    given = model.assignments(padded, mask)
    assert_near(given[:, list(places)], model.assignments(history))
    assert not given[~mask].any()


@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 3)])
@pytest.mark.parametrize("min_share", [0, 0.1])
def test_an_empty_history_has_no_interest_and_prefers_nothing(shape, min_share):
    model, items = MultiInterest(6, 3, min_share=min_share), torch.randn(5, 6)
    history, mask = torch.randn(*shape, 6), torch.zeros(shape, dtype=torch.bool)
    routed = model(history, mask)
    logits = model.score(routed, items)
    assert_same(routed, Routed(torch.zeros(shape[0], 3), torch.zeros(shape[0], 3, 6)))
    assert_near(logits, torch.zeros(shape[0], 5), 1e-6)
    assert_same(model.assignments(history, mask), torch.zeros(*shape, 3))
    assert all(x.isfinite().all() for x in gradients(loss_of(logits), model, ()))


def test_it_is_built_from_the_layers_and_is_deterministic():
    model, history = MultiInterest(6, 3), torch.randn(4, 9, 6)
    assert isinstance(model.votes, TiedVotes)
    assert isinstance(model.routing, PerSampleSOMRouting)
    state = torch.get_rng_state()
    assert_same(model(history), model.eval()(history))
    assert_same(torch.get_rng_state(), state)


def test_each_topic_gets_an_interest_and_the_newest_comes_first():
    topics = (0, 1, 2, 0, 1, 0, 3, 2)
    model, history = MultiInterest(16, 4), clusters(*topics)
    assert model(history).capsules[0].argmax(1).tolist() == [2, 3, 0, 1]
    assert model.assignments(history)[0].argmax(1).tolist() == [[2, 3, 0, 1].index(x) for x in topics]


def test_small_interests_are_dropped_and_the_largest_never():
    model, items = MultiInterest(16, 4, min_share=0.05), torch.randn(9, 16)
    history = clusters(0, 1, 1, 0, 1)
    shares, queries = routed = model(history)
    assert (shares > 0).tolist() == queries.any(2).tolist() == [[True, True, False, False]]
    assert model.assignments(history).any(1).tolist() == [[True, True, False, False]]
    assert shares.sum().item() == pytest.approx(1)
    assert_near(model.score(routed, items), model.score(Routed(shares[:, :2], queries[:, :2]), items), 1e-5)
    assert all(x.isfinite().all() for x in gradients(loss_of(model.score(routed, items)), model, ()))
    model.min_share = 1
    assert model(history).scores.tolist() == [[1, 0, 0, 0]]


def test_each_history_may_have_candidates_of_its_own():
    model, items = unusual(), torch.randn(3, 5, 6, dtype=F64)
    routed = model(torch.randn(3, 8, 6, dtype=F64))
    assert_near(model.score(routed, items), torch.stack([model.score(routed, items[b])[b] for b in range(3)]))


def test_a_nan_in_a_present_item_shows_in_that_history_alone():
    model, history = MultiInterest(6, 3, min_share=0.1), torch.randn(2, 4, 6)
    history[0, 1, 2] = torch.nan
    assert model.score(model(history), torch.randn(5, 6)).isnan().tolist() == [[True] * 5, [False] * 5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_stay_wide_under_autocast_and_finite_when_cold(dtype):
    model, history, items = MultiInterest(16, 2, temperature=1e-3), clusters(0, 1, 0), torch.randn(5, 16)
    with torch.autocast("cpu", dtype):
        logits = model.score(model(history), items.to(dtype))
    assert logits.dtype == torch.float32
    assert_near(logits / 1e3, model.score(model(history), items) / 1e3, 2e-2)


def test_cross_entropy_teaches_it_which_age_matters():
    model, items = MultiInterest(16, 4), normalize(torch.randn(50, 16))
    optimizer = torch.optim.Adam([model.age_bias], 0.2)
    for _ in range(25):
        ids = torch.randint(50, (64, 6))
        optimizer.zero_grad()
        cross_entropy(model.score(model(items[ids]), items), ids[:, -3]).backward()
        optimizer.step()
    assert (model.score(model(items[ids]), items).argmax(1) == ids[:, -3]).float().mean() > 0.9


def test_options_can_be_assigned_and_are_checked():
    model = MultiInterest(6, 3)
    model.sharpness, model.iterations = 2, 5
    assert (model.routing.sharpness, model.routing.iterations) == (2, 5)
    with pytest.raises(AttributeError, match="num_interests is fixed"):
        model.num_interests = 2
    bad = {
        "num_interests": 0,
        "min_share": 2,
        "temperature": 0,
        "context": -1,
        "iterations": 0,
        "num_ages": 0,
    }
    for name, value in bad.items():
        with pytest.raises(ValueError, match=f"{name} must .* got {value}"):
            MultiInterest(**{"dim": 6, "num_interests": 3, name: value})


def test_score_names_bad_input():
    model = MultiInterest(6, 3)
    routed = model(torch.randn(2, 4, 6))
    with pytest.raises(TypeError, match=r"routed must be the Routed .* got Tensor"):
        model.score(routed.capsules, torch.randn(5, 6))
    with pytest.raises(ValueError, match=r"items must have shape \(items, 6\), got \(5, 7\)"):
        model.score(routed, torch.randn(5, 7))
    with pytest.raises(ValueError, match=r"items must have shape \(2, items, 6\), got \(3, 5, 6\)"):
        model.score(routed, torch.randn(3, 5, 6))


class Scorer(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, history, mask, items):
        routed = self.model(history, mask)
        return *routed, self.model.score(routed, items)


@pytest.mark.slow
def test_onnx_takes_any_batch_length_and_catalogue():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")

    def inputs(batch, size, count):
        history, mask = torch.randn(batch, size, 6), torch.rand(batch, size) < 0.7
        mask[1:2] = False
        return history.masked_fill(~mask[..., None], torch.nan), mask, torch.randn(count, 6)

    scorer, free = Scorer(unusual(min_share=0.05).float()).eval(), torch.export.Dim.DYNAMIC
    shapes = {0: free, 1: free}, {0: free, 1: free}, {0: free}
    program = torch.onnx.export(scorer, inputs(3, 7, 9), dynamic_shapes=shapes, dynamo=True, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for sizes in ((1, 0, 2), (1, 1, 1), (2, 3, 5), (5, 40, 11)):
        given = inputs(*sizes)
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), given, strict=True)}
        assert_near([torch.from_numpy(x) for x in session.run(None, feed)], list(scorer(*given)), 1e-4)
