"""A map is loaded only where its nodes keep their meaning, and transformers loads and starts every layer."""

from functools import partial

import pytest
import torch
from torch import nn

import somcaps as sc
from somcaps.models import MultiInterest
from tests.contract.support import assert_same

LATTICE = {"metric": "euclidean", "lattice": (2, 4)}
MAPS = [partial(sc.SOMRouting, 8, 3), partial(sc.PerSampleSOMRouting, 8, 3), partial(sc.SOMQuantizer, 3)]


@pytest.mark.parametrize("build", MAPS, ids=lambda build: build.func.__name__)
@pytest.mark.parametrize("name", ["metric", "lattice", "topology", "wrap"])
def test_a_map_with_another_layout_is_refused_by_name_and_nothing_changes(build, name):
    safetensors = pytest.importorskip("safetensors.torch")
    state = safetensors.load(safetensors.save(build(**LATTICE).state_dict()))
    metric = "cosine" if build.func is sc.SOMQuantizer else "dot"
    value = {"metric": metric, "lattice": (4, 2), "topology": "hexagonal", "wrap": True}[name]
    other = build(**LATTICE | {name: value})
    before = {key: x.clone() for key, x in other.state_dict().items()}
    with pytest.raises(RuntimeError, match=f"a map with {name}=.* has {name}="):
        other.load_state_dict(state)
    assert_same(dict(other.state_dict()), before)


def test_the_settings_that_are_saved_are_those_that_hold_then():
    router, other = sc.SOMRouting(8, 3), sc.SOMRouting(8, 3, **LATTICE)
    router.metric, router.lattice = LATTICE.values()
    router.settings.sub_(1)  # as an average of integer buffers can
    other.load_state_dict(router.state_dict())
    assert_same(other.parents, router.parents)


def heads():
    return {
        "som": sc.CapsuleLayer(sc.TiedVotes(16, 3, 8), sc.SOMRouting(3, 8)),
        "learnt": sc.CapsuleLayer(
            sc.ReducedVotes(12, 16, 3, 8), sc.PerSampleSOMRouting(3, 8, learn_start=True)
        ),
        "em": sc.CapsuleLayer(sc.MatrixVotes(1, 3), sc.EMRouting(3, 16)),
        "residual": sc.ResidualCapsules(sc.CapsuleLayer(sc.TiedVotes(16, 12, 16), sc.SOMRouting(12, 16))),
        "interests": MultiInterest(16, 2),
        "quantizer": sc.SOMQuantizer(16, (4, 4)),
    }


@pytest.fixture
def bert():
    """A model class with our layers on top, and its configuration. Unwritten memory shows as NaN."""
    transformers = pytest.importorskip("transformers")

    class WithHeads(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.heads = transformers.BertModel(config), nn.ModuleDict(heads())
            self.post_init()

        def forward(self, tokens):
            return {name: list(head(tokens)) for name, head in self.heads.items()}

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.use_deterministic_algorithms(True)
    yield WithHeads, transformers.BertConfig(vocab_size=30, **sizes)
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_from_pretrained_starts_new_heads_as_their_constructors_do(bert, tmp_path):
    kind, config = bert
    kind(config).bert.save_pretrained(tmp_path)
    found, new = kind.from_pretrained(tmp_path).heads.state_dict(), nn.ModuleDict(heads()).state_dict()
    again = nn.ModuleDict(heads()).state_dict()
    for name, x in new.items():
        if torch.equal(x, again[name]):
            assert_same(found[name], x)
        else:
            assert 0.5 < found[name].std() / x.std() < 2, name


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_from_pretrained_goes_on_as_the_saved_model_does(bert, tmp_path, released):
    kind, config = bert
    model, tokens = kind(config), torch.randn(8, 12, 16)
    if released:  # with the options and the keys of version 0.3
        model.heads["som"].routing = sc.SOMRouting.thesis(3, 8)
    model(tokens)
    dropped = "heads.som.routing.settings" if released else None
    model.save_pretrained(tmp_path, state_dict={k: x for k, x in model.state_dict().items() if k != dropped})
    loaded = kind.from_pretrained(tmp_path).train()
    counters = [x for name, x in loaded.named_buffers() if name.endswith(("_counts", "_updates"))]
    assert counters
    assert not any(x.any() for x in counters)
    assert_same(loaded(tokens), model(tokens))
