"""What Apple's MPS cannot hold, and what CUDA refuses under deterministic algorithms, on stand-ins."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import somcaps as sc
from somcaps import maps
from tests.maps.accelerator import STAND_IN, Watch, accelerator
from tests.maps.conftest import few_steps  # noqa: F401
from tests.maps.tables import SelfOrganizingMap, blobs
from tests.maps.test_devices import work

pytestmark = pytest.mark.usefixtures("few_steps")
MPS, aten = torch.device("mps"), torch.ops.aten
# From the list in the documentation of `torch.use_deterministic_algorithms`.
REFUSED = (aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default, aten.histc.default, aten.put_.default)


class CalledMPS(TorchFunctionMode):
    """Have the stand-in go by the name of MPS."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def renamed(x):
            return STAND_IN if isinstance(x, torch.device) and x.type == "mps" else x

        found = function(*map(renamed, args), **tree_map(renamed, kwargs or {}))
        return MPS if isinstance(found, torch.device) and found.type == STAND_IN.type else found


class Refusing(TorchDispatchMode):
    """Fail where ``refuses`` says so of an operator, its arguments, and its tensors off the CPU."""

    def __init__(self, refuses):
        super().__init__()
        self.refuses = refuses

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **(kwargs or {}))
        away = [x for x in tree_leaves((args, found)) if isinstance(x, torch.Tensor) and not x.is_cpu]
        assert not (away and self.refuses(function, args, away)), f"the device refuses this {function}"
        return found


def holds_float64(function, args, tensors):
    return any(x.dtype == torch.float64 for x in tensors)


def has_no_fixed_order(function, args, tensors):
    if function is aten.bincount.default:
        return len(args) > 1 and args[1] is not None
    return function in REFUSED or (function is aten.cumsum.default and args[0].is_floating_point())


@contextmanager
def mps():
    with Watch(), Refusing(holds_float64), CalledMPS():
        yield MPS


def layers(place):
    """Train a codebook and a Euclidean map, and measure both."""
    points = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        quantizer = sc.SOMQuantizer(6, (4, 4))._apply(lambda x: x.to(place))
        router = sc.SOMRouting(16, 6, metric="euclidean", lattice=(4, 4))._apply(lambda x: x.to(place))
    points = points.to(place)
    found = [quantizer(points).indices, router(points.view(4, 50, 1, 6)).scores]
    for som in (quantizer, router):
        found += [measure(som, points) for measure in (maps.novelty, maps.nearest_inputs)]
        found.append(maps.u_matrix(som))
    return [x.cpu() for x in found]


def test_the_stand_ins_refuse_what_the_devices_do(device):
    with mps() as place:
        assert torch.ones(2).to(place).device.type == "mps"
        with pytest.raises(AssertionError, match="refuses"):
            torch.ones(2).double().to(place)
    with accelerator(device) as (place, _), Refusing(has_no_fixed_order):
        x = torch.ones(2).to(place)
        with pytest.raises(AssertionError, match="refuses"):
            x.median(0)


def test_layers_send_no_float64_to_mps():
    with mps() as place:
        found = layers(place)
    torch.testing.assert_close(found, layers("cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_nor_does_a_map_of_a_table_that_is_there(dtype):
    X, groups = map(torch.from_numpy, blobs())
    tensors = (10 * X).to(dtype), groups, torch.linspace(1, 2, 90)
    with mps() as place:
        found = [x.cpu() for x in work(*(x.to(place) for x in tensors))[0]]
    torch.testing.assert_close(found, work(*tensors)[0], rtol=1e-5, atol=1e-5, check_dtype=False)


def test_nor_does_a_map_that_was_fitted_in_float64():
    X = blobs()[0]
    with mps() as place:
        som, rows = SelfOrganizingMap((2, 3), device=place).fit(X), torch.from_numpy(X).float().to(place)
        found = [x.cpu() for x in (som.transform(rows), maps.novelty(som, rows), som.to_router().parents)]
        expected = som.transform(X), maps.novelty(som, X), som.nodes_
    for one, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, exact, atol=1e-4)


@pytest.mark.slow
def test_maps_and_codebooks_repeat_under_deterministic_algorithms(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    arrays = *blobs(gaps=0.1), np.linspace(1, 2, 90)
    torch.use_deterministic_algorithms(True)
    try:
        with accelerator(device) as (place, _), Refusing(has_no_fixed_order):
            first, second = ([*work(*arrays, device=place)[0], *layers(place)] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
