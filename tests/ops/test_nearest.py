"""The nearest-node operation, in each of its forms."""

import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks._measure import peak_mb
from somcaps.ops import library, toolchain
from somcaps.ops import nearest as module
from somcaps.ops.nearest import nearest
from tests.conftest import needs_cpp
from tests.ops import draws
from tests.references.maps import ranking


@pytest.fixture(params=[pytest.param("cpp", marks=needs_cpp), "torch"])
def search(request, device, monkeypatch):
    for name in ("CPU_BLOCK", "ACCELERATOR_BLOCK"):  # what fits in one block is searched by differences
        monkeypatch.setattr(module.dispatch, name, 2**15)
    place = "cpu" if request.param == "cpp" else device
    return lambda points, nodes, *ranks, **options: nearest(
        points.to(place), nodes.to(place), *ranks, backend=request.param, **options
    ).cpu()


def assert_nearest(found, points, nodes, slack=1e-5):
    distances = (points.double()[:, None] - nodes.double()).norm(dim=2)
    assert (distances.gather(1, found) <= (1 + slack) * distances.sort().values[:, : found.shape[1]]).all()
    assert (found.sort().values.diff() > 0).all()


def test_the_reference_is_the_definition():
    points, nodes = torch.randn(9, 3).double(), torch.randn(6, 3).double()
    expected = [ranking(nodes.tolist(), point) for point in points.tolist()]
    assert nearest(points, nodes, 6, backend="reference").tolist() == expected
    point, nodes = torch.tensor([[0.0, 0, math.nan]]), torch.tensor([[3.0, 0, 0], [2, 2, 9], [0, 0, 99]])
    assert nearest(point, nodes, 3, gaps=True, backend="reference").tolist() == [[2, 1, 0]]
    assert nearest(point, nodes, 3, gaps=True, metric="manhattan", backend="reference").tolist() == [
        [2, 0, 1]
    ]


@needs_cpp
@pytest.mark.parametrize("instruction_set", library.instruction_sets())
def test_the_kernel_equals_the_reference(instruction_set, monkeypatch):
    monkeypatch.setattr(library, "current", library.Library(instruction_set))
    for seed in range(100):
        draws.check_nearest(seed)
    monkeypatch.setattr(library, "_fork", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    draws.check_nearest(0, size=(700, 19, 300))


@needs_cpp
@pytest.mark.slow
def test_the_kernel_is_right_with_the_lanes_of_avx_512(tmp_path, monkeypatch):
    try:
        flags = ["-O0", "-w", "-fPIC", "-shared", "-DSOMCAPS_LANES=16"]
        toolchain.compile_kernels(tmp_path / toolchain.library_name("baseline"), flags)
        monkeypatch.setattr(library, "current", library.Library("baseline", tmp_path))
    except (toolchain.BuildError, OSError) as error:
        pytest.skip(f"needs a C++ compiler: {error}")
    for seed in range(200):
        draws.check_nearest(seed)


@pytest.mark.parametrize("group", [3, 32])
def test_the_pytorch_form_equals_the_reference(group, monkeypatch):
    monkeypatch.setattr(module, "GROUP", group)
    monkeypatch.setattr(module.dispatch, "CPU_BLOCK", 5000)
    for seed in range(60):
        draws.check_nearest(seed, module.by_torch)


@pytest.mark.parametrize("dim", [2, 24])
@pytest.mark.parametrize(("dtype", "apart"), [(torch.float32, 150), (torch.float64, 1e10)])
def test_tight_clusters_far_apart_are_searched_in_detail(search, dim, dtype, apart):
    towns = apart * torch.randn(5, dim, dtype=dtype)
    points, nodes = (towns[torch.arange(n) % 5] + 0.02 * torch.randn(n, dim) for n in (300, 200))
    assert_nearest(search(points, nodes, 2), points, nodes)


@pytest.mark.parametrize(("dtype", "power"), [(torch.float32, 120), (torch.float64, 900)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_units_do_not_matter(search, dtype, power, sign):
    points, nodes = torch.randint(9, (150, 6)).to(dtype), torch.randint(9, (70, 6)).to(dtype)
    unit = 2.0 ** (sign * power)
    assert torch.equal(search(points * unit, nodes * unit, 2), search(points, nodes, 2))


def test_a_short_last_group_adds_no_node_at_the_origin(search):
    points, nodes = torch.randn(2 * module.GROUP, 6), 10 + torch.randn(module.GROUP + 1, 6)
    assert_nearest(search(points, nodes), points, nodes)


@pytest.mark.parametrize("distant", [0, 5, slice(60)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "far"), [(torch.float32, 1e6), (torch.float32, 1e20), (torch.float64, 1e18)]
)
def test_distant_nodes_spoil_nothing(search, distant, dtype, far):
    points, nodes = torch.randn(150, 6, dtype=dtype), torch.randn(70, 6, dtype=dtype)
    nodes[distant] = far
    assert_nearest(search(points, nodes), points, nodes)


@pytest.mark.parametrize("ranks", [1, 2])
def test_copies_of_a_node_come_in_order_however_products_round_them(ranks, monkeypatch):
    monkeypatch.setattr(module.dispatch, "CPU_BLOCK", 2**15)
    monkeypatch.setattr(module, "exact_matmul", lambda x, c: x @ c * (1 + 1e-9 * torch.randn(100).double()))
    points, nodes = torch.randn(150, 6).double(), torch.randn(20, 6).double().repeat(5, 1)
    found = nearest(points, nodes, ranks, backend="torch")
    assert torch.equal(found, nearest(points, nodes, ranks, backend="reference"))


def test_the_lowest_of_equal_nodes_wins(search):
    points = torch.randn(150, 6)
    assert search(points, torch.zeros(300, 6), 3).tolist() == [[0, 1, 2]] * 150


@pytest.mark.parametrize("count", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_a_codebook_of_65536_nodes(search, count):
    nodes, chosen = torch.randn(65_536, 5), torch.linspace(0, 65_535, count).long()
    assert torch.equal(search(nodes[chosen] + 1e-3, nodes)[:, 0], chosen)


def test_no_points_and_any_layout_or_type(search):
    points, nodes = torch.randint(9, (150, 6)).float(), torch.randint(9, (70, 6)).float()
    none, expected = search(points[:0], nodes, 2), search(points, nodes)
    assert (none.shape, none.dtype) == ((0, 2), torch.int64)
    assert torch.equal(search(points.t().contiguous().t().requires_grad_(), nodes.bfloat16()), expected)
    with torch.autocast("cpu"):
        assert torch.equal(search(points.half() + 500, nodes.double() + 500), expected)
        assert torch.equal(search(points * 37, nodes * 37), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("cpp", marks=needs_cpp), "torch"])
def test_memory_does_not_grow_with_the_distances(backend, monkeypatch):
    monkeypatch.setattr(module.dispatch, "CPU_BLOCK", 2**16)
    points, nodes = torch.randn(8000, 5), torch.randn(512, 5)  # 16 MB of distances
    assert peak_mb(lambda: nearest(points, nodes, backend=backend), points.device) < 2


@pytest.mark.parametrize("options", [{}, {"gaps": True, "metric": "manhattan"}])
def test_the_pytorch_form_reads_no_value_and_needs_no_float64(options):
    arguments = {"ranks": 2, "metric": "euclidean", "gaps": False} | options
    graph = make_fx(lambda x, c: module.by_torch(x, c, **arguments))(
        torch.empty(10**6, 6, device="meta"), torch.empty(70, 6, device="meta")
    ).graph
    types = {getattr(node.meta.get("val"), "dtype", None) for node in graph.nodes}
    assert torch.float32 in types
    assert torch.float64 not in types


def test_it_runs_under_vmap(monkeypatch):
    monkeypatch.setattr(module.dispatch, "CPU_BLOCK", 2**15)
    points, nodes = torch.randint(9, (2, 150, 6)).float(), torch.randint(9, (70, 6)).float()
    found = torch.vmap(lambda x: nearest(x, nodes, 2))(points)
    assert torch.equal(found.flatten(0, 1), nearest(points.flatten(0, 1), nodes, 2))


class Coder(nn.Module):
    def __init__(self, dim, backend="auto"):
        super().__init__()
        self.nodes, self.backend = nn.Parameter(torch.randint(9, (140, dim)).float()), backend

    def forward(self, points):
        return nearest(points, self.nodes, 2, backend=self.backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_it_compiles_whole_for_any_batch(backend, device):
    coder = Coder(6, backend).to(device)
    compiled = torch.compile(coder, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (5, 150):
        points = torch.randint(9, (count, 6), device=device).float()
        assert torch.equal(compiled(points), coder(points))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 6])
def test_it_exports_to_onnx_for_any_batch(dim, tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    coder, points = Coder(dim).eval(), torch.randint(9, (150, dim)).float()
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(coder, (points[:5],), tmp_path / "coder.onnx", dynamo=True, dynamic_shapes=shapes)
    points[7, 0] = torch.nan
    (found,) = runtime.InferenceSession(tmp_path / "coder.onnx").run(None, {"points": points.numpy()})
    assert found.tolist() == coder(points).tolist()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": torch.ones(3)}, ValueError, r"points must have shape \(points, dim\)"),
        ({"points": torch.ones(3, 2).long()}, TypeError, "points must be a floating-point tensor"),
        ({"nodes": torch.ones(4, 3)}, ValueError, r"nodes must have shape \(nodes, 2\)"),
        ({"nodes": torch.ones(0, 2)}, ValueError, "nodes must not be empty"),
        ({"nodes": torch.ones(4, 2, device="meta")}, ValueError, "on the points' device, cpu, got meta"),
        ({"ranks": 5}, ValueError, "ranks must be at most the number of nodes, 4, got 5"),
        ({"metric": "cosine"}, ValueError, "metric must be one of"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        nearest(**{"points": torch.ones(3, 2), "nodes": torch.ones(4, 2)} | change)
