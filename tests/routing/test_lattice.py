"""Lattices and Euclidean competition, on every path, against loops."""

import copy
import pickle

import pytest
import torch

import somcaps
from somcaps import CapsuleLayer, PerSampleSOMRouting, ReducedVotes, SharedVotes, SOMRouting, TiedVotes
from somcaps.functional.lattice import spread
from somcaps.ops import cpp, dispatch, reference
from somcaps.votes import FactoredVotes, tied
from tests.conftest import needs_cpp
from tests.contract.support import assert_near, assert_same, gradients, loss_of, step
from tests.ops.draws import assert_close, factors, wide
from tests.references.lattice import influence, route
from tests.routing.test_schedules import follow

F64 = torch.float64
GRID, EUCLIDEAN = {"lattice": (3, 2), "radius": 0.8}, {"metric": "euclidean"}
HEXAGONS = GRID | EUCLIDEAN | {"topology": "hexagonal"}
OPTIONS = {
    "shared-grid": GRID | {"iterations": 2, "thetas": (1.0, 0.3), "parent_norm": "unit"},
    "shared-hexagons": HEXAGONS | {"iterations": 2},
    "shared-soft": EUCLIDEAN | {"winners": "softmax", "vote_norm": "tanh", "lr": 0.5},
    "literal-hexagons": HEXAGONS | {"iterations": 2, "winners": "softmax"},
    "batch-grid": GRID | {"lr": 0.5},
    "batch-hexagons": HEXAGONS | {"iterations": 3, "sharpness": 3.0, "lr": 0.5, "thetas": (1.0, 0.5)},
    "batch-norm": EUCLIDEAN | {"vote_norm": "squash"},
    "batch-hard": HEXAGONS | {"winners": "hard", "thetas": (1.0, 0.3)},
}
VOTES = {
    "reduced": lambda: ReducedVotes(4, 3, 6, 5),
    "shared": lambda: SharedVotes(4, 3, 2, 5),
    "tied": lambda: TiedVotes(3, 6, 5, num_types=2),
    "tied-wide": lambda: TiedVotes(6, 6, 5, num_types=2),  # too wide for Gram matrices
}


def router(rule, count=6, dim=5, **options):
    if rule == "shared":
        return SOMRouting.thesis(count, dim, **options)
    return PerSampleSOMRouting(count, dim, rule=rule, **options)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("kind", VOTES)
@pytest.mark.parametrize(
    "given",
    [
        pytest.param("mask", marks=pytest.mark.slow),
        pytest.param("mask weights", marks=pytest.mark.slow),
        "weights parent_mask",
    ],
)
def test_every_path_equals_the_loops_in_values_and_gradients(name, kind, given, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 30)
    monkeypatch.setattr(dispatch, "SMALL_TIED", 0)
    rule, options = name.split("-")[0], OPTIONS[name]
    layer = CapsuleLayer(VOTES[kind](), router(rule, **options), dtype=F64)
    x = torch.randn(3, 4, 6 if kind == "tied-wide" else 3, dtype=F64, requires_grad=True)
    weights = (torch.rand(3, 4, dtype=F64) + 0.5).requires_grad_()
    mask, present = torch.ones(3, 4, dtype=torch.bool), torch.ones(3, 6, dtype=torch.bool)
    mask[0, 1:3], present[1, ::2] = "mask" not in given.split(), "parent_mask" not in given
    times = 2 if kind == "shared" else 1
    counted = (weights if "weights" in given else torch.ones_like(weights)).repeat_interleave(times, 1)
    arguments = layer.votes(x), layer.routing.parents, mask.repeat_interleave(times, 1), counted, present
    expected = route(rule, *arguments, **options)
    expected = [out.detach() for out in expected], gradients(loss_of(expected), layer, (x, weights))

    for backend, dtype in [("reference", F64), ("torch", F64), ("auto", torch.float32)]:
        twin = copy.deepcopy(layer).to(dtype)
        twin.backend = backend

        def call(x, weights, twin=twin):
            offered = {"mask": mask, "weights": weights, "parent_mask": present}
            return twin(x, **{key: offered[key] for key in given.split()})

        found = step(twin, (x.to(dtype), weights.to(dtype)), call)
        found = wide(found["outputs"]), wide(found["gradients"])
        assert_near(found, expected, 1e-9 if dtype == F64 else 3e-4)


@pytest.mark.parametrize("lattice", [(1, 1), (1, 5), (5, 1), (4, 7)])
@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("radius", [0.0, 0.3, 2.5])
def test_the_neighbourhood_is_a_gaussian_on_the_lattice(lattice, topology, radius):
    eye = torch.eye(lattice[0] * lattice[1], dtype=F64)
    assert_near(spread(eye, lattice, topology, radius), influence(len(eye), lattice, topology, radius), 1e-12)


SIZES = [(1, 1, 2, 1, 2), (21, 17, 8, 10, 16), (45, 70, 5, 3, 7), (35, 37, 16, 300, 16)]


@needs_cpp
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("winners", "norm"), [("hard", None), ("softmax", "tanh")])
def test_the_compiled_competition_by_distance(size, winners, norm):
    batch, count, child_dim, parents, dim = size
    # Small whole numbers give exact distances, so both forms pick the same winners, ties included.
    x, w = (t.mul(2).round() for t in factors(batch, count, child_dim, parents, dim))
    centres = torch.randn(parents, dim).mul(2).round()
    centres = centres if norm is None else centres / centres.abs().max().clamp_min(1)
    thetas, weights = torch.tensor([1.0, 0.5][:parents]), torch.randint(3, (batch, count)).float()
    arguments = x, w, centres, thetas, weights, False, norm, winners, False, True
    for found, expected in zip(cpp.compete(*arguments), reference.compete(*wide(arguments)), strict=True):
        assert_close(found, expected, f"{size}")


@pytest.mark.parametrize("kind", ["reduced", "shared", "tied"])
@pytest.mark.parametrize("rule", ["shared", "batch", "literal"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_distances_materialise_only_shared_votes(kind, rule, backend):
    def forms(**options):
        layer = CapsuleLayer(VOTES[kind](), router(rule, **options), backend=backend)
        return "reference" in somcaps.explain(layer, torch.randn(9, 4, 3)).backends

    assert forms() == (kind == "shared" and rule != "shared")
    assert forms(**HEXAGONS) == (kind == "shared")


@pytest.mark.parametrize("types", [1, 3, 64])
@pytest.mark.parametrize("norm", [None, "unit"])
def test_tied_votes_compete_in_blocks(types, norm, monkeypatch):
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 2000)
    x, parents = torch.randn(40, 7 * types, 3, dtype=F64), torch.randn(30, 4, dtype=F64)
    votes = tied.TiedFactors(x, torch.randn(30, 4, types, 3, dtype=F64))
    votes = votes if norm is None else votes.normalized(norm)
    expected = somcaps.votes.StoredVotes(votes.tensor()).compete(parents, (1.0, 0.5), "hard", False)
    sizes, similarity = [], FactoredVotes.similarity

    def measured(self, parents):
        sizes.append((found := similarity(self, parents)).numel())
        return found

    monkeypatch.setattr(FactoredVotes, "similarity", measured)
    assert_near(votes.compete(parents, (1.0, 0.5), "hard", False), expected)
    assert 0 < max(sizes) <= 2000


@pytest.mark.parametrize("columns", [1, 6])
def test_distances_do_not_cancel_far_from_the_origin(columns):
    near, votes = SOMRouting(6, 5, **HEXAGONS), torch.randn(50, 3, columns, 5).mul(64).round() / 64
    near.parents.mul_(64).round_().div_(64)
    far = copy.deepcopy(near)
    far.parents += 4096
    assert_same(far.assignments(votes + 4096), near.assignments(votes))
    assert_near(far.eval()(votes + 4096).scores, near.eval()(votes).scores, 1e-4)


@pytest.mark.parametrize("kind", ["reduced", "shared", "tied", "tied-wide"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_nor_do_they_for_votes_that_are_never_formed(kind, backend, monkeypatch):
    monkeypatch.setattr(dispatch, "SMALL_TIED", 0)
    layer = CapsuleLayer(VOTES[kind](), SOMRouting(6, 5, **EUCLIDEAN), backend=backend).eval()
    x = 1000 + torch.randn(50, 4, 6 if kind == "tied-wide" else 3)
    with torch.no_grad():  # the same matrices for each child, so that all votes lie near their parent
        for weight in layer.votes.parameters():
            weight.copy_(0.1 + 1e-4 * torch.randn_like(weight))
    layer.routing.parents += layer.votes(x).detach().mean()
    exact = copy.deepcopy(layer).double()
    exact.backend = "reference"
    torch.testing.assert_close(layer(x).scores.double(), exact(x.double()).scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_stored_shared_votes_compete_in_blocks(metric, monkeypatch):
    whole = SOMRouting(6, 5, metric=metric, dtype=F64, **GRID)
    parts, votes, mask = copy.deepcopy(whole), torch.randn(9, 7, 1, 5, dtype=F64), torch.rand(9, 7) < 0.7
    whole(votes.expand(-1, -1, 6, -1), mask)
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 100)
    parts(votes, mask)
    assert_near([parts.parents, parts.win_counts], [whole.parents, whole.win_counts])


@pytest.mark.parametrize("seed", range(3))
def test_a_map_of_raw_iris_uses_its_nodes(seed):
    x = torch.tensor(pytest.importorskip("sklearn.datasets").load_iris().data).float()[:, None, None]
    torch.manual_seed(seed)
    som = SOMRouting(9, 4, lattice=(3, 3), **EUCLIDEAN)
    for _ in range(200):
        som(x[torch.randint(150, (30,))])
    assert som.assignments(x).argmax(-1).unique().numel() >= 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "names"), [("shared", ["radius", "lr"]), ("batch", ["radius", "sharpness"])]
)
def test_a_radius_follows_a_schedule_when_compiled(rule, names):
    layer = CapsuleLayer(VOTES["reduced"](), router(rule, **HEXAGONS)).requires_grad_(False)
    follow(layer, "routing", names, (torch.randn(3, 4, 3),))


@pytest.mark.parametrize(
    ("rule", "options", "error", "message"),
    [
        ("shared", {"lattice": (2, 2)}, ValueError, "num_parents=6 nodes, got 2 x 2"),
        ("shared", {"lattice": 6}, TypeError, r"lattice must be a pair \(rows, columns\)"),
        ("shared", {"lattice": (-2, -3)}, ValueError, "rows of lattice must be at least 1"),
        ("shared", {"radius": 2.0}, ValueError, "radius=2.0 has no meaning without a lattice"),
        ("batch", {"topology": "hexagonal"}, ValueError, "no meaning without a lattice"),
        ("shared", {"lattice": (2, 3), "radius": -1}, ValueError, "radius must be at least 0"),
        ("shared", {"metric": "cosine"}, ValueError, "metric must be one of 'dot', 'euclidean'"),
        ("literal", EUCLIDEAN | {"use_similarity": True}, ValueError, "needs metric='dot'"),
        ("batch", {"lattice": (2, 3), "iterations": 1}, ValueError, "iterations of at least 2"),
        ("batch", EUCLIDEAN | {"winners": "tanh"}, ValueError, "weighted mean"),
        ("batch", EUCLIDEAN | {"thetas": (1.0, -0.5)}, ValueError, "weighted mean"),
    ],
)
def test_options_that_clash_are_refused_when_built_and_when_set(rule, options, error, message):
    with pytest.raises(error, match=message):
        router(rule, **options)
    *others, (name, value) = options.items()
    built = router(rule, **dict(others))
    before = repr(built)
    with pytest.raises(error, match=message):
        setattr(built, name, value)
    assert repr(built) == before


def test_a_euclidean_layer_is_not_linear():
    with pytest.raises(ValueError, match="quadratic in the children"):
        CapsuleLayer(VOTES["reduced"](), SOMRouting(6, 5, **EUCLIDEAN)).to_linear()


@pytest.mark.parametrize("rule", ["shared", "batch"])
def test_a_router_pickled_without_these_options_has_their_defaults(rule):
    new, votes = router(rule), torch.randn(2, 3, 6, 5)
    old = copy.deepcopy(new)
    for name in ("metric", "lattice", "topology", "radius"):
        del vars(old)[name]
    assert_same(pickle.loads(pickle.dumps(old))(votes), new(votes))


TOWNS = torch.tensor([[40.71, -74.0], [51.5, -0.12], [35.68, 139.69]])


@pytest.mark.parametrize("kind", [ReducedVotes, SharedVotes, TiedVotes])
@pytest.mark.parametrize("rule", ["shared", "batch"])
@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
def test_distances_do_not_cancel_among_tight_clusters_that_lie_far_apart(kind, rule, backend, monkeypatch):
    monkeypatch.setattr(dispatch, "SMALL_TIED", 0)
    # On a grid of 1 / 1024, every difference is exact.
    x, nodes = (((TOWNS.repeat(n, 1) + 0.02 * torch.randn(3 * n, 2)) * 1024).round() / 1024 for n in (20, 4))
    votes = TiedVotes(2, 12, 2) if kind is TiedVotes else kind(1, 2, 1 if kind is SharedVotes else 12, 2)
    votes.weight.data = torch.eye(2)[:, None].expand_as(votes.weight).clone()
    options = {"lr": 1.0} if rule == "shared" else {"iterations": 1, "sharpness": 1000.0}
    layer = CapsuleLayer(votes, router(rule, 12, 2, **EUCLIDEAN, **options), backend=backend)
    layer.routing.parents.copy_(nodes)
    nearness = (x.double()[:, None] - nodes).square().sum(2) / -2
    if rule == "batch":
        expected = (1000 * nearness).softmax(1)[..., None] * x[:, None]
        return assert_near(layer(x[:, None]).capsules.double(), expected, 1e-3)
    torch.testing.assert_close(layer.eval()(x[:, None]).scores.double(), nearness, rtol=1e-5, atol=1e-9)
    assert torch.equal(layer.assignments(x[:, None])[:, 0].argmax(1), nearness.argmax(1))
    layer.train()(x[:, None])
    assert torch.equal(layer.routing.win_counts, nearness.argmax(1).bincount(minlength=12))


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("lattice", [(4, 5), (2, 2), (1, 6), (6, 1)])
def test_a_wrapped_lattice_reaches_the_shorter_way_round(lattice, topology):
    count, layout = lattice[0] * lattice[1], {"lattice": lattice, "topology": topology, "wrap": True}
    reach = influence(count, radius=1.3, **layout)
    assert_near(spread(torch.eye(count, dtype=F64), lattice, topology, 1.3, True), reach, 1e-12)
    som = SOMRouting(count, 1, metric="euclidean", radius=1.3, dtype=F64, **layout)
    som.parents.zero_()
    som(torch.ones(1, 1, 1, 1, dtype=F64))
    assert_near(som.parents[:, 0], reach[0], 1e-12)


def test_hexagons_wrap_only_in_an_even_number_of_rows():
    with pytest.raises(ValueError, match="even number of rows on a hexagonal lattice, got 3"):
        SOMRouting(6, 2, lattice=(3, 2), topology="hexagonal", wrap=True)
