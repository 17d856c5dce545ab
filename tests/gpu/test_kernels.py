"""The Triton kernels against the reference, in values and gradients."""

import pytest
import torch

from tests.gpu import checks
from tests.gpu.conftest import needs_triton

pytestmark = needs_triton
slow = pytest.mark.slow


def each(*sizes):
    return pytest.mark.parametrize(("size", "types"), sizes, ids=str)


# B, I, Di, J and D, and the types of tied votes. A tile has 64 samples, 64 columns and 32 dims.
ODD, TIED = ((5, 11, 5, 3, 7), None), ((3, 12, 8, 2, 16), 3)
EDGES = ((1, 1, 1, 1, 1), None), ((67, 9, 8, 2, 37), None), ((2, 3, 70, 18, 4), None), ((3, 20, 3, 2, 5), 1)


@slow
@each(ODD, TIED, *EDGES[:3])
def test_whole_rules(run, size, types):
    run(checks.rules, range(size[0], size[0] + (6 if size == ODD[0] else 1)), size, types)


@slow
@each(ODD, TIED, *EDGES)
def test_products(run, size, types):
    run(checks.products, size, types)


@slow
@pytest.mark.parametrize("size", [(5, 3, 5, 3, 7), (200, 2, 8, 20, 40)], ids=str)
def test_competitions(run, size):
    run(checks.competitions, range(8 if size[0] < 9 else 2), size)


@slow
def test_norms(run):
    run(checks.norms, [1, 2, 4, 5, 6, 7])


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("som", "per-sample") else slow) for x in checks.LAYERS]
)
def test_every_router_gives_what_materialised_votes_give(run, name):
    run(checks.layer, name)


@slow
@pytest.mark.parametrize("name", ["som", "per-sample", "literal"])
def test_so_it_does_when_compiled(run, name):
    run(checks.layer, name, compiled=True)


@slow
def test_a_convolution_keeps_its_tied_matrices(run):
    run(checks.convolution)


@slow
@pytest.mark.parametrize(("name", "dtype"), [("per-sample", torch.float16), ("som", torch.bfloat16)])
def test_half_precision_children_are_read_as_they_are(run, name, dtype):
    run(checks.half_children, name, dtype)


def test_the_fused_update_skips_what_the_plain_one_skips(run):
    run(checks.guarded_updates)


@pytest.mark.parametrize("fault", ["value", pytest.param("compile", marks=slow)])
def test_a_broken_kernel_warns_once_and_leaves_the_work_to_pytorch(run, fault):
    run(checks.broken_kernel, fault)
