"""What `SOMQuantizer` promises beyond the contract suite."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from somcaps import SOMQuantizer, maps
from tests.conftest import ROOT
from tests.contract.support import assert_near, assert_same, gradients, loss_of, outputs, step
from tests.contract.test_devices import StayOnDevice
from tests.gpu.test_launches import Operators
from tests.references.codebook import quantize
from tests.training.support import read, unpickled

F64 = torch.float64


def trained(layer, draw, steps):
    for _ in range(steps):
        layer(draw())
    return layer


@pytest.mark.parametrize("batch", [2, 9, 40])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "cosine", "decay": 0.5},
        {"topology": "hexagonal", "wrap": True, "radius": 0.6},
        {"radius": 0.0, "anneal_steps": 0},
        {"radius": 2.0},
    ],
    ids=str,
)
def test_values_gradients_and_state_equal_the_reference(options, batch):
    layer = SOMQuantizer(3, (4, 5), **{"anneal_steps": 3} | options, dtype=F64)
    layer.drawn.copy_(layer.codebook.normal_()[0])
    layer.mass.fill_(0.5)
    for _ in range(7):
        layer.idle[::3] = 318  # near the limit
        x = torch.randn(batch, 3, dtype=F64, requires_grad=True)
        expected, state = quantize(layer, x)
        found = step(layer, (x,))
        assert_near(found["outputs"], list(expected))
        assert_near(found["gradients"], gradients(loss_of(expected), layer, (x,)))
        assert_near(found["state"], state)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_any_leading_axes_and_a_masked_feature_equals_a_removed_one(shape):
    layer = trained(SOMQuantizer(3, (4, 5), dtype=F64), lambda: torch.randn(30, 3, dtype=F64), 3)
    twin, x = copy.deepcopy(layer), torch.randn(*shape, 3, dtype=F64)
    mask = (torch.arange(x[..., 0].numel()) % 3 == 0).view(shape)
    codes = layer.codebook.clone()
    vectors, indices, loss = layer(x, mask=mask)
    assert_near((vectors[mask], indices[mask], loss), tuple(twin(x[mask])))
    assert_near(layer.state_dict(), twin.state_dict())
    assert_same(vectors[mask], codes[indices[mask]])
    assert (indices[~mask] == -1).all()
    assert not vectors[~mask].any()


def test_a_batch_that_is_all_masked_costs_nothing_and_starts_nothing():
    layer = SOMQuantizer(3, (4, 5))
    before = copy.deepcopy(layer.state_dict())
    assert layer(torch.randn(6, 3), torch.zeros(6, dtype=torch.bool)).loss == 0
    assert_same(layer.state_dict(), before)
    assert layer.skipped_updates == 0


def test_indices_decode_and_have_places_and_a_usage():
    layer, indices = SOMQuantizer(3, (2, 4)), torch.tensor([[6, 6], [-1, 6], [1, 3]], dtype=torch.int16)
    assert_same(layer.decode(indices)[1], torch.stack([torch.zeros(3), layer.codebook[6]]))
    assert layer.coordinates(indices)[1:].tolist() == [[[-1, -1], [1, 2]], [[0, 1], [0, 3]]]
    counts, used, perplexity = layer.usage(indices)
    assert counts.tolist() == [0, 1, 0, 1, 0, 0, 3, 0]
    assert used == 3 / 8
    assert perplexity == pytest.approx(0.6**-0.6 * 0.2**-0.4, rel=1e-5)
    assert layer.usage(indices[:0]).used == 0


def test_a_narrow_layer_decodes_in_its_type_from_codes_that_stay_wide():
    layer, index = trained(SOMQuantizer(3, (2, 4)), lambda: torch.randn(9, 3), 2), torch.tensor(1)
    before = copy.deepcopy(layer.state_dict())
    assert layer.half().to("cpu").decode(index).dtype == torch.float16
    assert_same(layer.state_dict(), before)
    assert_same(layer.float().decode(index), before["codebook"][1])
    narrow = {name: x.bfloat16() if x.is_floating_point() else x for name, x in before.items()}
    layer.load_state_dict(narrow, assign=True)
    assert (layer.decode(index).dtype, layer.mass.dtype) == (torch.bfloat16, torch.float32)


def test_autocast_does_not_reach_the_update():
    layer, x = SOMQuantizer(3, (4, 5)), torch.randn(50, 3).bfloat16()
    twin = copy.deepcopy(layer)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x)
    assert_same((found, layer.state_dict()), (twin(x.float()), twin.state_dict()))


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 100)])
def test_the_first_batch_places_every_code(scale, offset):
    x = (1 + torch.rand(5, 3)) * scale + offset
    codes = trained(SOMQuantizer(3, (8, 8)), lambda: x, 1).codebook
    assert ((x.amin(0) * 0.999 < codes) & (codes < x.amax(0) * 1.001)).all()


@pytest.mark.parametrize(
    ("batch", "steps", "metric"),
    [
        (256, 120, "euclidean"),
        (256, 120, "cosine"),
        (16, 300, "euclidean"),
        pytest.param(1, 4000, "euclidean", marks=pytest.mark.slow),
    ],
)
def test_codes_stay_in_use_and_in_order_after_a_constant_first_batch(batch, steps, metric):
    sheet = torch.randn(3, 8)
    layer = trained(SOMQuantizer(8, (8, 8), metric=metric), lambda: torch.ones(4, 8), 1)
    trained(layer, lambda: torch.randn(batch, 3) @ sheet, steps).eval()
    assert layer.usage(layer(torch.randn(5000, 3) @ sheet).indices).used >= 0.95
    assert maps.u_matrix(layer).mean() < 0.7 * torch.pdist(layer.codebook).mean()


def test_no_code_is_stranded_between_clusters():
    def draw(count=512):
        return 10 * torch.eye(8)[torch.randint(8, (count,))] + torch.randn(count, 8) / 2

    layer = trained(SOMQuantizer(8, (8, 8)), draw, 150).eval()
    assert layer.usage(layer(draw(5000)).indices).used >= 0.95


def clusters(count):
    return 4 * torch.eye(8)[torch.randint(8, (count,))] + torch.randn(count, 8) / 2


@pytest.mark.slow
def test_codes_settle_on_fixed_data_unless_a_decay_is_given_and_follow_when_it_moves():
    rows, kept = clusters(4000), {}

    def batch():
        return rows[torch.randint(len(rows), (256,))]

    for decay in (0.8, None):
        layer = trained(SOMQuantizer(8, (8, 8), decay=decay), batch, 700)
        before = layer.eval()(rows)
        after = trained(layer.train(), batch, 100).eval()(rows)
        kept[decay] = (before.indices == after.indices).float().mean()
    assert kept[None] > 0.9 > 0.7 > kept[0.8]
    rows += 1
    assert trained(layer.train(), batch, 150).eval()(rows).loss < 1.2 * after.loss


def test_codes_keep_up_with_features_that_run_away_better_than_at_a_fixed_decay():
    layers = SOMQuantizer(8, (8, 8)), SOMQuantizer(8, (8, 8), decay=0.8)
    for moved in range(40):
        x = clusters(256) + moved
        ours, fixed = (layer(x).loss for layer in layers)
    assert ours < 0.8 * fixed


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("copied", [False, True])
def test_given_codes_keep_their_indices(metric, copied):
    codes, layer = torch.nn.functional.normalize(torch.randn(30, 8)), SOMQuantizer(8, (5, 6), metric=metric)
    if copied:
        layer.codebook.copy_(codes)
    else:
        trained(layer, lambda: clusters(50), 3).start(torch.nn.Parameter(codes.double()))
    for _ in range(10):  # the last ten codes win nothing
        assert layer(codes[:20] + torch.randn(20, 8) / 100).indices.tolist() == list(range(20))
    assert_near(layer.codebook, codes, 0.05)


def test_the_sums_of_a_large_batch_far_from_the_origin_do_not_drift():
    layer = trained(SOMQuantizer(1, (1, 2)), lambda: 1000 + torch.randn(64, 1), 20)
    wide, x = copy.deepcopy(layer).double(), 1000 + torch.randn(400_000, 1)
    layer(x), wide(x.double())
    assert_near(layer.codebook.double() - 1000, wide.codebook - 1000, 0.01)


def test_a_step_takes_a_third_fewer_operators_than_the_214_of_version_0_3():
    layer = SOMQuantizer(16, (32, 32), device="meta")
    x = torch.zeros(16, 64, 16, device="meta", requires_grad=True)
    grads = torch.ones_like(x), x.new_ones(())
    with StayOnDevice("meta"), Operators() as seen:
        vectors, _, loss = layer(x)
        torch.autograd.grad([vectors, loss], x, grads)
    assert 50 < len(seen.names) <= 142


@pytest.mark.parametrize("pickled", [False, True])
def test_what_version_0_3_stored_answers_as_it_did_and_trains_on(pickled):
    folder = ROOT / "tests" / "fixtures" / "format-3" / "quantizers"
    stored, layers = read(folder / "outputs.pt"), unpickled(folder / "modules.pt")
    if not pickled:
        options = {"metric": "cosine", "radius": 0.5, "topology": "hexagonal", "wrap": True}
        for name in list(layers):
            layers[name] = SOMQuantizer(3, (4, 5), anneal_steps=50, **options if name == "cosine" else {})
        layers.load_state_dict(read(folder / "state.pt"))
    for name, layer in layers.items():
        assert_near(list(layer.eval()(stored["features"], stored["mask"])), stored["outputs"][name], 1e-5)
        assert_near(layer.current_radius(), stored["radii"][name], 1e-5)
        clock = int(layer.clock)
        layer.train()(stored["features"])
        assert layer.clock == clock + 3
        assert layer.state_dict().keys() == SOMQuantizer(3, (4, 5)).state_dict().keys()


def test_the_radius_falls_and_a_loaded_state_goes_on_from_there():
    layer, radii = SOMQuantizer(3, (4, 8), radius=0.5, anneal_steps=2), []
    for _ in range(4):
        radii.append(float(layer.current_radius()))
        resumed, x = SOMQuantizer(3, (4, 8), radius=0.5, anneal_steps=2), torch.randn(20, 3)
        resumed.load_state_dict(layer.state_dict())
        assert_same(step(resumed, (x,)), step(layer, (x,)))
    assert radii == pytest.approx([2, 1, 0.5, 0.5], rel=1e-5)


def test_a_loaded_frozen_codebook_may_be_checkpointed():
    layer, x = SOMQuantizer(3, (4, 5), frozen=True), torch.randn(9, 3)
    layer.load_state_dict(trained(SOMQuantizer(3, (4, 5)), lambda: x, 2).state_dict())
    assert_same(step(layer, (x,), lambda x: checkpoint(layer, x, use_reentrant=False)), step(layer, (x,)))


@pytest.mark.slow
def test_one_graph_serves_the_whole_schedule():
    layer, counter = (
        SOMQuantizer(3, (4, 5), anneal_steps=3, dtype=F64),
        CompileCounterWithBackend("aot_eager"),
    )
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, backend=counter, fullgraph=True)
    for x in torch.randn(6, 200, 3, dtype=F64):
        for each in (layer, eager):  # a code to revive
            each.codebook[7], each.idle[7] = 100, 1000
        assert_near(step(layer, (x,), compiled), step(eager, (x,)))
    torch.compiler.reset()
    assert counter.frame_count == 1
    assert layer.current_radius() == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_65536_codes_never_hold_features_times_codes(backend, monkeypatch):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(x.untyped_storage().nbytes() // x.element_size() for x in outputs(result))
            return result

    layer, sizes, x = SOMQuantizer(8, (256, 256)), [], torch.randn(1024, 8)
    monkeypatch.setenv("SOMCAPS_BACKEND", backend)
    with Sizes():
        step(layer, (x,))
    assert max(sizes) < 1024 * 65536 / 4
    assert layer.clock == 1024


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_measures_see_what_the_layer_sees(metric):
    layer = SOMQuantizer(3, (4, 6), metric=metric, topology="hexagonal", wrap=True, dtype=F64)
    x = torch.randn(200, 3, dtype=F64)
    indices = trained(layer, lambda: x, 60).eval()(x).indices
    assert_same(maps.best_nodes(layer, x), indices)
    assert_same(maps.hit_map(layer, x), layer.usage(indices).counts.view(4, 6))
    described = maps.adapter.as_map(layer)
    assert (described.metric, described.topology, described.wrap) == (metric, "hexagonal", True)


def test_the_plots_take_it():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    from somcaps import plots

    x = torch.randn(200, 3)
    layer = trained(SOMQuantizer(3, (4, 6)), lambda: x, 5).eval()
    figure = plots.u_matrix(layer)
    drawn = torch.tensor(figure.axes[0].collections[0].get_array().data)
    pyplot.close(figure)
    assert_near(drawn.flatten().float(), maps.u_matrix(layer).flatten(), 1e-6)


def test_data_parallel_is_warned_of():
    with pytest.warns(UserWarning, match="use DistributedDataParallel"):
        SOMQuantizer(3, (2, 2))._replicate_for_data_parallel()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: SOMQuantizer(0, (2, 2)), "dim must be at least 1, got 0"),
        (lambda layer: SOMQuantizer(3, 1024), r"lattice must be a pair \(rows, columns\).*got 1024"),
        (lambda layer: SOMQuantizer(3, (2, 2), decay=1), "decay must be below 1, got 1"),
        (lambda layer: SOMQuantizer(3, (3, 2), topology="hexagonal", wrap=True), "even number of rows"),
        (lambda layer: layer(torch.zeros(2, 4)), r"features must have shape \(..., 3\), got \(2, 4\)"),
        (lambda layer: layer(torch.zeros(2, 3, device="meta")), "features must be on .* cpu, got meta"),
        (lambda layer: layer.start(torch.zeros(3, 3)), r"codes must have shape \(4, 3\), got \(3, 3\)"),
        (lambda layer: layer.start(torch.zeros(4, 3) / 0), "codes must be finite"),
        (lambda layer: layer.decode([1]), "indices must be an integer tensor, got list"),
        (lambda layer: layer.usage(torch.ones(2)), "indices must be an integer tensor, got torch.float32"),
        (lambda layer: layer.decode(torch.tensor([3, 4])), "indices must be from -1 to 3, got 4"),
        (lambda layer: layer.coordinates(torch.tensor(-2)), "indices must be from -1 to 3, got -2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(SOMQuantizer(3, (2, 2)))
