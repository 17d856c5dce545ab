"""An option that is assigned to a built layer is checked, and then acts as if it had been built with it."""

import copy
import inspect
from functools import partial

import pytest
import torch

import somcaps as sc
from somcaps.generative import CapsuleMixture, TopDownAttention
from tests.conftest import reseed
from tests.contract.support import assert_same, each, layer_classes, outputs

#: These say how `reset_parameters` draws.
STARTS = {"gain", "initial_share"}
#: These choose how a result is computed; test_dispatch.py and test_sync.py set them.
WAYS = {"fused", "backend", "sync"}

SOM = {
    "lr": 0.5,
    "iterations": 3,
    "thetas": (1.0, 0.5),
    "winners": "softmax",
    "radical": True,
    "use_similarity": True,
    "use_win_ratio": True,
    "vote_norm": "squash",
    "metric": "euclidean",
    "lattice": (2, 2),
}
THESIS_UNDONE = {"parent_norm": "unit", "reduction": "sum"}
LATTICE = {"lattice": (1, 4), "radius": 0.5}
TOTAL = {"total_weight": 2.0}
VOTES, SCORES = [(2, 5, 4, 6)], [(3, 4), torch.tensor([0, 1, 3])]
QUANTIZER = partial(sc.SOMQuantizer, 3, (4, 4), anneal_steps=1)
QUANTIZERS = QUANTIZER, partial(sc.ResidualSOMQuantizer, 3, (4, 4), 3, anneal_steps=1)
SCHEDULE = {"radius": 0.6, "anneal_steps": 5, "decay": 0.5, "frozen": True}
#: A way to build a module, its inputs or their shapes, and a new value for each option.
MODULES = [
    (partial(sc.SOMRouting, 4, 6), VOTES, SOM | {"parent_norm": None, "reduction": "mean"}),
    (partial(sc.SOMRouting, 4, 6), VOTES, {"frozen": True, "capsules": "map"}),
    (partial(sc.SOMRouting, 4, 6), VOTES, TOTAL),
    (partial(sc.PerSampleSOMRouting, 4, 6, rule="literal"), VOTES, SOM | THESIS_UNDONE),
    (partial(sc.PerSampleSOMRouting, 4, 6), VOTES, TOTAL | {"sharpness": 1.0, "capsule_norm": "tanh"}),
    (partial(sc.SOMRouting, 4, 6, lattice=(2, 2)), VOTES, LATTICE | {"topology": "hexagonal"}),
    (partial(sc.PerSampleSOMRouting, 4, 6, lattice=(2, 2)), VOTES, LATTICE | {"topology": "hexagonal"}),
    (partial(sc.SOMRouting, 4, 6, lattice=(1, 4)), VOTES, {"wrap": True}),
    (partial(sc.PerSampleSOMRouting, 4, 6, lattice=(1, 4)), VOTES, {"wrap": True}),
    (partial(sc.DynamicRouting, 4, 6), VOTES, TOTAL | {"iterations": 2, "detach": True}),
    (partial(sc.VMFRouting, 4, 6), VOTES, TOTAL | {"iterations": 2, "detach": True, "kappa": 3.0}),
    (partial(sc.KMeansRouting, 4, 6), VOTES, TOTAL | {"iterations": 2, "similarity": "dot"}),
    (partial(sc.SelfAttentionRouting, 4, 6), VOTES, TOTAL),
    (partial(sc.SumRouting, 4, 6), VOTES, TOTAL),
    (partial(sc.InvertedDotRouting, 4, 6), VOTES, TOTAL | {"iterations": 3}),
    (partial(sc.EMRouting, 4, 6), VOTES, {"iterations": 2, "inverse_temperature": 2.0, "min_variance": 0.1}),
    (partial(sc.EMRouting, 4, 6), VOTES, {"poses": True, "tempered": False}),
    *[(build, [(40, 3)], SCHEDULE | {"topology": "hexagonal", "wrap": True}) for build in QUANTIZERS],
    *[(build, [(9, 3, 3)], {"channels_first": True}) for build in QUANTIZERS],
    (QUANTIZERS[1], [(40, 3)], {"dropout": 1.0}),
    (partial(sc.PrimaryCaps, 2, 2, 3, 2), [(1, 2, 5, 5)], {"stride": 2, "padding": 1, "flatten": False}),
    (partial(sc.PrimaryCaps1d, 2, 2, 3, 2), [(1, 2, 5)], {"stride": 2, "padding": 1}),
    (partial(sc.PrimaryCaps3d, 2, 2, 3, 2), [(1, 2, 4, 4, 4)], {"stride": 2, "padding": 1}),
    (partial(sc.MatrixVotes, 2, 3, 2), [(1, 3, 2, 2, 4)], {"coordinates": True}),
    (partial(sc.MarginLoss), SCORES, {"positive": 0.8, "negative": 0.2, "absent_weight": 1.0}),
    (partial(sc.MarginLoss), SCORES, {"ignore_index": 1, "reduction": "sum"}),
    (partial(sc.SpreadLoss), SCORES, {"margin": 0.5, "reduction": "sum"}),
    (partial(sc.ReconstructionLoss), [(2, 1, 3, 3)] * 2, {"reduction": "sum"}),
    (partial(CapsuleMixture, 5, 3, 4, 6), [(2, 5, 3), (2, 4, 6)], {"kappa": 3.0, "sigma": 0.5}),
    (partial(TopDownAttention, 5, 3, 4, 6), [(2, 5, 3), (2, 4, 6)], {"beta": 3.0, "steps": 2}),
]


def built(build, **options):
    reseed(0)
    return build(**options)


def results(module, inputs):
    """Return the outputs and the first input's gradient."""
    reseed(1)
    x, *rest = [torch.randn(each) if isinstance(each, tuple) else each for each in inputs]
    for _ in range(3 if hasattr(module, "num_codes") else 0):  # it answers before it moves
        module(torch.randn_like(x))
    found = outputs(module(x.requires_grad_(), *rest))
    return [*found, *torch.autograd.grad(sum(out.sin().sum() for out in found), x)]


@pytest.mark.parametrize(
    ("build", "inputs", "name", "value"),
    [
        pytest.param(build, inputs, *option, id=f"{build.func.__name__}.{option[0]}")
        for build, inputs, options in MODULES
        for option in options.items()
    ],
)
def test_a_new_value_is_used_from_the_next_pass(build, inputs, name, value):
    module = built(build)
    start = copy.deepcopy(module.state_dict())
    before = results(module, inputs)
    module.load_state_dict(start)
    setattr(module, name, value)
    after = results(module, inputs)
    assert_same(after, results(built(build, **{name: value}), inputs))
    assert not all(map(torch.equal, after, before))


def test_the_table_has_every_option_that_may_change():
    tried = {(build.func, name) for build, _, options in MODULES for name in options}
    tried.add((sc.EMRouting, "total_weight"))  # which, as its docstring says, changes nothing
    free = {
        (cls, name)
        for cls in layer_classes()
        for name, option in getattr(cls, "_known", {}).items()
        if not option.fixed and name not in STARTS | WAYS
    }
    assert not free - tried, "add these to MODULES"


@each(lambda case: case.first)
def test_every_argument_that_is_kept_as_an_attribute_refuses_nonsense(case):
    for part in case.build("cpu").modules():
        cls = next((cls for cls in type(part).__mro__ if cls in layer_classes()), object)
        for name in inspect.signature(cls.__init__).parameters.keys() & vars(part).keys():
            before = getattr(part, name)
            with pytest.raises((TypeError, ValueError, AttributeError), match=name):
                setattr(part, name, "nonsense")
            assert getattr(part, name) == before


def test_a_fixed_option_says_so():
    with pytest.raises(
        AttributeError, match=r"kernel_size is fixed at \(3, 3\) .*got \(5, 5\); build another"
    ):
        sc.PrimaryCaps(1, 2, 3, 3).kernel_size = 5


@each(lambda case: case.first)
def test_a_size_that_the_tensors_were_built_for_cannot_change(case):
    sizes = {"num_children", "child_dim", "num_parents", "m", "dim", "num_types", "in_channels"}
    for part in case.build("cpu").modules():
        for name in sizes & vars(part).keys() if type(part) in layer_classes() else ():
            with pytest.raises(AttributeError, match=f"{name} is fixed"):
                setattr(part, name, getattr(part, name) + 1)


def test_how_to_start_is_used_by_the_next_reset():
    for build in (partial(sc.ReducedVotes, 5, 3, 4, 6), partial(sc.TiedVotes, 3, 4, 6)):
        votes = build()
        votes.gain = 7.0
        built(votes.reset_parameters)
        assert_same(votes.weight, built(build, gain=7.0).weight)
    block = sc.ResidualCapsules(torch.nn.Identity())
    block.initial_share = 0.5
    block.reset_parameters()
    assert block.share == 0.5
