"""Every layer that the contract suite runs over. A new layer joins by adding one line.

    *router("dotted.path.Class", **options),
    *module("dotted.path.Class", *args, example=(shape of one sample), **options),

`router` builds ``Class(num_parents, dim, **options)`` behind each kind of votes that it takes, on each
back end. `module` takes anything else; see its docstring in cases.py. A class may have several lines.
"""

import torch

import somcaps
from tests.contract.cases import module, router
from tests.contract.registry_grids import GRID_CASES

# fmt: off
# ruff: noqa: E501
CASES = [
    *GRID_CASES,
    *router("somcaps.SOMRouting"),
    *router("somcaps.SOMRouting", label="all", iterations=2, thetas=(1.0, 0.2), use_win_ratio=True, vote_norm="squash", parent_norm="unit"),
    *router("somcaps.SOMRouting", label="thesis", parent_norm=None, reduction="mean", capsules="map"),
    *router("somcaps.PerSampleSOMRouting"),
    *router("somcaps.PerSampleSOMRouting", label="literal", rule="literal"),
    *router("somcaps.SOMRouting", label="euclidean", metric="euclidean"),
    *module("somcaps.PerSampleSOMRouting", label="euclidean", example=(5, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(somcaps.ReducedVotes(5, 3, 4, 6), cls(4, 6, metric="euclidean"), **factory)),
    # A lattice fixes the number and the order of the parents, which the tests of `router` vary.
    *module("somcaps.SOMRouting", label="lattice", example=(240, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(somcaps.TiedVotes(3, 4, 6, num_types=2), cls(4, 6, lattice=(2, 2), topology="hexagonal", metric="euclidean"), **factory)),
    *module("somcaps.PerSampleSOMRouting", label="lattice", example=(5, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(somcaps.ReducedVotes(5, 3, 6, 4), cls(6, 4, lattice=(2, 3), radius=0.7), **factory)),
    *module("somcaps.PerSampleSOMRouting", label="slots", example=(5, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(somcaps.TiedVotes(3, 4, 6, shared=True, **factory), cls(4, 6, metric="euclidean", learn_start=True, **factory))),
    *router("somcaps.DynamicRouting"),
    *router("somcaps.DynamicRouting", label="total", iterations=2, total_weight=8.0),
    *module("somcaps.DynamicRouting", label="logits", example=(5, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(somcaps.TiedVotes(3, 4, 6, shared=True), cls(4, 6, iterations=2, logits=torch.randn(9, 4)), **factory)),
    *router("somcaps.VMFRouting"),
    *router("somcaps.SumRouting"),
    *router("somcaps.KMeansRouting"),
    *router("somcaps.EMRouting"),
    *router("somcaps.EMRouting", label="poses", poses=True, iterations=2),
    *router("somcaps.SelfAttentionRouting"),
    *router("somcaps.InvertedDotRouting"),
    *module("somcaps.SOMQuantizer", 6, (3, 4), example=(5, 6), masked=True, anneal_steps=1),
    *module("somcaps.SOMQuantizer", 6, (4, 3), label="cosine", example=(5, 6), masked=True, metric="cosine", topology="hexagonal", wrap=True),
    *module("somcaps.ResidualSOMQuantizer", 6, (3, 4), 2, example=(5, 6), masked=True, groups=2, codebook_dim=4, anneal_steps=1),
    *module("somcaps.ResidualSOMQuantizer", 6, (3, 4), 3, label="shared", example=(5, 6), masked=True, shared=True, metric="cosine"),
    *module("somcaps.PrimaryCaps", 3, 2, 4, (3, 2), stride=(2, 1), example=(3, 7, 4)),
    *module("somcaps.ReducedVotes", 5, 3, 4, 6, example=(5, 3)),
    *module("somcaps.SharedVotes", 5, 3, 2, 6, example=(5, 3)),
    *module("somcaps.TiedVotes", 3, 4, 6, num_types=2, example=(10, 3)),
    *module("somcaps.MatrixVotes", 2, 3, 2, coordinates=True, example=(3, 5, 2, 4)),
    *module("somcaps.TiedVotes", label="routed", example=(240, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(cls(3, 4, 6, num_types=2), somcaps.KMeansRouting(4, 6, iterations=2), **factory)),
    *module("somcaps.TiedVotes", label="em", example=(240, 3), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(cls(3, 4, 6, num_types=2), somcaps.EMRouting(4, 6, iterations=2), **factory)),
    *module("somcaps.MatrixVotes", label="routed", example=(5, 1, 4), masked=True, build=lambda cls, **factory: somcaps.CapsuleLayer(cls(1, 3, 2, coordinates=True), somcaps.DynamicRouting(3, 4, iterations=2), **factory)),
    *module("somcaps.models.MultiInterest", 6, 3, num_ages=4, example=(5, 6), masked=True),
    *module("somcaps.DenseDecoder", 3, 4, (2, 5, 6), hidden=(9,), example=(3, 4)),
    *module("somcaps.ConvDecoder", 3, 4, (2, 5, 6), hidden=(4, 3), example=(3, 4)),
    *module("tests.layers.loss_adapter.LossAdapter", "MarginLoss", label="MarginLoss", example=lambda batch: (torch.randn(batch, 4), torch.randint(4, (batch,)))),
    *module("tests.layers.loss_adapter.LossAdapter", "SpreadLoss", label="SpreadLoss", example=lambda batch: (torch.randn(batch, 4), torch.randint(4, (batch,)))),
    *module("tests.layers.loss_adapter.LossAdapter", "ReconstructionLoss", label="ReconstructionLoss", example=lambda batch: (torch.rand(batch, 2, 3, 4), torch.rand(batch, 2, 3, 4))),
]
# fmt: on
