"""Searches, maps and codebooks give the same answers whatever torch may do to matrix products."""

import copy
from unittest import mock

import pytest
import torch

import somcaps as sc
from benchmarks.gpu import as_if_on_gpu
from somcaps._precision import rounds_products, takes_tf32
from somcaps.ops import dispatch
from somcaps.ops.nearest import nearest
from somcaps.ops.pairs import exact_matmul
from tests.gpu.rounding import precision, rounding
from tests.maps.accelerator import accelerator
from tests.maps.tables import SelfOrganizingMap


@pytest.fixture(autouse=True)
def _by_products(monkeypatch):
    monkeypatch.setenv("SOMCAPS_BACKEND", "torch")
    monkeypatch.setattr(dispatch, "CPU_BLOCK", 2**17)
    monkeypatch.setattr(dispatch, "ACCELERATOR_BLOCK", 2**17)


@pytest.fixture(params=["cpu", "accelerator"])
def place(request, device):
    if request.param == "cpu":
        yield torch.device("cpu")
    else:
        with accelerator(device) as (found, _):
            yield found


def towns(*counts):
    """Return sets of points in three tight clusters, far from each other and from zero."""
    centres = 30 * torch.randn(3, 12)
    return [centres[torch.arange(count) % 3] + 0.1 * torch.randn(count, 12) for count in counts]


def test_the_exact_product_is_so_in_values_where_the_plain_one_is_not(place):
    left, right = torch.randn(2, 20, 30), torch.randn(30, 10)
    with rounding("medium", place):
        both = left.to(place), right.to(place)
        exact, plain = exact_matmul(*both).cpu(), torch.matmul(*both).cpu()
    assert (exact - left @ right).abs().max() < 2e-5 < 1e-3 < (plain - left @ right).abs().max()


def test_its_two_parts_pass_the_gradients_of_the_plain_product(device):
    both = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4, 3), (3, 5))]
    expected = torch.autograd.grad(torch.matmul(*both).square().sum(), both)
    with as_if_on_gpu(), precision("high"):
        found = torch.autograd.grad(exact_matmul(*both).square().sum(), both)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=5e-2)


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_the_search_is_exact_and_never_changes_the_setting(setting, place):
    points, nodes = towns(400, 200)
    expected = nearest(points.double(), nodes.double(), 2, backend="reference")
    with (
        rounding(setting, place),
        mock.patch.object(torch, "set_float32_matmul_precision", None),
        torch.autocast("cpu"),
    ):
        found = nearest(points.to(place), nodes.to(place), 2).cpu()
    assert torch.equal(found, expected)


def test_a_quantizer_gives_the_same_codes_and_learns_the_same(place):
    *batches, codes = towns(400, 400, 100)
    plain = sc.SOMQuantizer(12, (10, 10), anneal_steps=0)
    plain.codebook.copy_(codes)
    plain.mass.fill_(1)
    layer = copy.deepcopy(plain)._apply(lambda x: x.to(place))
    for batch in batches:
        with rounding("medium", place):
            found = layer(batch.to(place)).indices.cpu()
        assert torch.equal(found, plain(batch).indices)
        torch.testing.assert_close(layer.codebook.cpu(), plain.codebook, rtol=0, atol=3e-3)


def test_a_euclidean_router_has_the_same_winners_and_learns_the_same():
    votes, parents = towns(400, 100)
    plain = sc.SOMRouting(100, 12, metric="euclidean", lattice=(10, 10), radius=0.3)
    plain.parents.copy_(parents)
    router, votes = copy.deepcopy(plain), votes.view(8, 50, 1, 12)
    with rounding("medium", votes.device):
        found = router(votes)
    torch.testing.assert_close(found, plain(votes), rtol=1e-5, atol=1e-4)
    assert torch.equal(router.win_counts, plain.win_counts)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(
    ("everywhere", "on_cuda", "tf32", "rounds"),
    [
        ("tf32", "none", True, True),
        ("none", "tf32", True, True),
        ("tf32", "ieee", False, True),
        ("bf16", "none", False, True),
        ("ieee", "none", False, False),
    ],
)
def test_the_newer_settings_are_read(everywhere, on_cuda, tf32, rounds):
    backends = torch.backends
    backends.fp32_precision, backends.mkldnn.matmul.fp32_precision = everywhere, "none"
    backends.cuda.matmul.fp32_precision = on_cuda
    try:
        assert (takes_tf32(), rounds_products()) == (tf32, rounds)
    finally:
        backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("metric", "gaps"), [("euclidean", False), ("cosine", True)])
def test_the_estimator_fits_the_same_map(metric, gaps):
    X = torch.randn(300, 12) + 3
    X[::7, 0] = torch.nan if gaps else X[::7, 0]
    plain = SelfOrganizingMap((3, 4), metric=metric, random_state=0).fit(X)
    with rounding("medium", X.device):
        som = SelfOrganizingMap((3, 4), metric=metric, random_state=0).fit(X)
        found = plain.predict(X)
    assert torch.equal(found, plain.predict(X))
    assert torch.equal(som.labels_, plain.labels_)
