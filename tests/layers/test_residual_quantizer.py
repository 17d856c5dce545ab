"""What `ResidualSOMQuantizer` promises beyond the contract suite, and the options of both quantisers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from somcaps import ResidualSOMQuantizer, SOMQuantizer
from tests.contract.support import assert_near, assert_same, step

F64 = torch.float64
BOTH = pytest.mark.parametrize(
    "build",
    [partial(SOMQuantizer, 6, (3, 4)), partial(ResidualSOMQuantizer, 6, (3, 4), 3, groups=2)],
    ids=["single", "stack"],
)


def trained(layer, steps=5):
    for _ in range(steps):
        layer(torch.randn(50, 6, dtype=F64))
    return layer


def by_hand(layers, x):
    """The loop over single layers that the stack stands for."""
    total, indices, losses = torch.zeros_like(x), [], []
    for layer in layers:
        found = layer(x - total)
        total = total + found.vectors.detach()
        indices.append(found.indices)
        losses.append(found.loss)
    return total + (x - x.detach()), torch.stack(indices, -1), sum(losses) / len(layers)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("groups", [1, 2])
def test_it_equals_a_loop_over_single_layers(groups, metric):
    stack = ResidualSOMQuantizer(6, (3, 4), 3, groups=groups, metric=metric, anneal_steps=2, dtype=F64)
    twin = copy.deepcopy(stack)

    def looped(x):
        parts = [normalize(part, dim=-1) if metric == "cosine" else part for part in x.chunk(groups, -1)]
        found = [by_hand(twin.layers[3 * group : 3 * group + 3], part) for group, part in enumerate(parts)]
        vectors, indices, losses = zip(*found, strict=True)
        return torch.cat(vectors, -1), torch.stack(indices, -2).squeeze(-2), sum(losses) / groups

    for x in torch.randn(4, 5, 9, 6, dtype=F64):
        assert_near(step(stack, (x,)), step(twin, (x,), looped))


def test_a_shared_codebook_takes_one_step_on_the_residuals_of_all_levels():
    stack = trained(ResidualSOMQuantizer(6, (3, 4), 2, shared=True, dtype=F64))
    single, x = copy.deepcopy(stack.layers[0]).eval(), torch.randn(30, 6, dtype=F64)
    assert_near(tuple(stack(x)), by_hand([single, single], x))
    rows = torch.cat([x, x - single(x).vectors])
    single.train()(rows)
    assert_near(stack.layers.state_dict(), nn.ModuleList([single]).state_dict())


def test_any_first_levels_decode_and_each_level_fits_better():
    stack = trained(ResidualSOMQuantizer(6, (3, 4), 3, groups=2, dtype=F64), 30).eval()
    x = torch.randn(200, 6, dtype=F64)
    vectors, indices, _ = stack(x)
    assert_same(stack.decode(indices), vectors)
    errors = [(stack.decode(indices[..., :depth]) - x).square().mean() for depth in (1, 2, 3)]
    assert errors[0] > 1.5 * errors[1] > 2 * errors[2]
    assert_same(stack.decode(indices.index_fill(-1, torch.tensor(2), -1)), stack.decode(indices[..., :2]))


@pytest.mark.parametrize("frozen", [False, True])
def test_dropout_stops_a_share_of_batches_at_any_level_and_spares_the_rest(frozen):
    stack = ResidualSOMQuantizer(6, (3, 4), 3, dropout=0.6, frozen=frozen, dtype=F64)
    depths = []
    for x in torch.randn(150, 4, 6, dtype=F64):
        before = copy.deepcopy(stack).eval()
        vectors, indices, loss = stack(x)
        depths.append(depth := int((indices[0] >= 0).sum()))
        assert (indices[:, depth:] == -1).all()
        assert_near((vectors, indices[:, :depth], loss), by_hand(before.layers[:depth], x))
        assert_same(stack.layers[depth:].state_dict(), before.layers[depth:].state_dict())
    assert (torch.tensor(depths).bincount()[1:] / 150).tolist() == pytest.approx([0.2, 0.2, 0.6], abs=0.12)
    assert (stack.eval()(x).indices >= 0).all()
    assert not any(layer.skipped_updates for layer in stack.layers)


def test_dropout_resumes_bit_for_bit_from_the_state_alone():
    stack, resumed = (ResidualSOMQuantizer(6, (3, 4), 4, dropout=1.0, dtype=F64) for _ in range(2))
    resumed.load_state_dict(trained(stack).state_dict())
    for x in torch.randn(6, 20, 6, dtype=F64):
        assert_same(step(resumed, (x,)), step(stack, (x,)))


@pytest.mark.slow
def test_dropout_compiles_to_one_graph():
    stack = ResidualSOMQuantizer(6, (3, 4), 2, dropout=1.0, shared=True, dtype=F64)
    eager, compiled = copy.deepcopy(stack), torch.compile(stack, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in torch.randn(6, 20, 6, dtype=F64):
            assert_near(step(stack, (x,), compiled), step(eager, (x,)))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("options", "shape"), [({}, (2, 12, 6)), ({"groups": 3}, (3, 2, 12, 2)), ({"shared": True}, (12, 6))]
)
def test_it_starts_from_given_codes_or_from_none_of_them(options, shape):
    stack, codes = ResidualSOMQuantizer(6, (3, 4), 2, **options), torch.randn(shape)
    stack.start(codes)
    bad = codes + 1
    bad.view(-1)[-1] = torch.nan
    with pytest.raises(ValueError, match="codes must be finite"):
        stack.start(bad)
    assert_same(torch.stack([layer.codebook for layer in stack.layers]).view(shape), codes)


@BOTH
def test_channels_first_and_a_mask_that_broadcasts(build):
    layer = trained(build(codebook_dim=2, dtype=F64))
    twin, x = copy.deepcopy(layer), torch.randn(3, 6, 4, 5, dtype=F64)
    mask, layer.channels_first = torch.tensor([[True], [False], [True], [True]]), True
    vectors, indices, loss = layer(x, mask)
    assert_same((vectors.movedim(1, -1), indices, loss), tuple(twin(x.movedim(1, -1), mask.expand(3, 4, 5))))
    assert_same(layer.state_dict(), twin.state_dict())
    assert not vectors[:, :, 1].any()
    vectors, indices, _ = layer.eval()(x, mask)
    assert_same(layer.decode(indices), vectors)


@BOTH
def test_the_search_lies_between_two_projections_that_learn(build):
    layer, x = build(codebook_dim=2), torch.randn(256, 2) @ torch.randn(2, 6)
    adam = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(80):
        vectors, _, loss = layer(x)
        adam.zero_grad()
        ((error := (vectors - x).square().mean()) + 0.25 * loss).backward()
        adam.step()
    assert error < 0.3 * x.var()
    assert next(layer.buffers()).shape == (12, 2)


@pytest.mark.slow
@BOTH
def test_decoding_exports_for_any_batch(build):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = build(codebook_dim=2).eval()

        def forward(self, indices):
            return self.layer.decode(indices)

    decoder = Decoder()
    indices = decoder.layer(torch.randn(9, 6), torch.arange(9) != 1).indices
    shapes = [{0: torch.export.Dim("batch", min=1, max=10_000)}]
    program = torch.export.export(decoder, (indices,), dynamic_shapes=shapes).module()
    assert_near(program(indices[:4]), decoder(indices[:4]), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda stack: ResidualSOMQuantizer(6, (2, 2), 0), "levels must be at least 1, got 0"),
        (lambda stack: ResidualSOMQuantizer(6, (2, 2), 2, groups=4), "groups must divide dim=6, got 4"),
        (lambda stack: ResidualSOMQuantizer(6, (2, 2), 2, dropout=2), "dropout must be at most 1, got 2"),
        (lambda stack: stack.decode(torch.zeros(5, 3, 4).long()), r"\(..., 3, 1 to 2\), got \(5, 3, 4\)"),
        (lambda stack: stack.decode(torch.zeros(5, 2).long()), r"\(..., 3, 1 to 2\), got \(5, 2\)"),
        (lambda stack: stack.start(torch.zeros(2, 4, 2)), r"codes must have shape \(3, 2, 4, 2\)"),
        (lambda stack: stack(torch.zeros(2, 5, 6)), r"features must have shape \(batch, 6, ...\)"),
        (lambda stack: stack(torch.zeros(2, 6, 5), torch.ones(2).bool()), r"mask must have shape \(2, 5\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ResidualSOMQuantizer(6, (2, 2), 2, groups=3, channels_first=True))


def test_a_feature_that_is_not_finite_gets_no_id():
    x = torch.randn(3, 4)
    x[1, 3] = torch.nan
    indices = ResidualSOMQuantizer(4, (2, 2), 3, groups=2).eval()(x).indices
    assert (indices[1] == -1).all()
    assert (indices[::2] >= 0).all()
