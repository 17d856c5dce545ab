"""Time and peak memory of the capsule layers, beside fixed baselines.

    python -m benchmarks.speed [--only main options ...]

Layers that are compared take turns in one run, in float32 on the CPU. `python -m benchmarks.speed_report`
turns the results into the tables and the chart of docs/speed.md, and the tables of benchmarks/speed.md.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks._measure import RESULTS, Step, interleaved_ms, machine, peak_mb, save
from somcaps import (
    CapsuleLayer,
    DynamicRouting,
    InvertedDotRouting,
    KMeansRouting,
    PerSampleSOMRouting,
    ReducedVotes,
    SelfAttentionRouting,
    SharedVotes,
    SOMRouting,
    squash,
)
from somcaps.ops import library

CPU = torch.device("cpu")


class Size(NamedTuple):
    batch: int = 128
    children: int = 1152
    child_dim: int = 8
    parents: int = 10
    dim: int = 16


class Baseline(nn.Module):
    """The fixed baseline: three iterations of dynamic routing, as fast as stored votes allow.

    Votes lie as (B, J, I, D), every product is a matmul, and only the last iteration keeps a graph.
    It stays as it is, whatever happens to `DynamicRouting`.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.01 * torch.randn(size.parents, size.children, size.child_dim, size.dim))

    def forward(self, children: Tensor) -> Tensor:
        votes = torch.einsum("bid,jido->bjio", children, self.weight).contiguous()
        fixed = votes.detach()
        logits = votes.new_zeros(votes.shape[0], votes.shape[1], 1, votes.shape[2])
        for _ in range(2):
            logits = logits + self._squash(logits.softmax(1) @ fixed) @ fixed.mT
        return self._squash(logits.softmax(1) @ votes).squeeze(2).norm(dim=-1)

    @staticmethod
    def _squash(x: Tensor) -> Tensor:
        squared = x.square().sum(-1, keepdim=True)
        return x * squared / ((1 + squared) * (squared + 1e-8).sqrt())


def linear(size: Size) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(size.children * size.child_dim, size.parents))


def layer(
    size: Size,
    router: Callable[..., nn.Module] = SOMRouting,
    *,
    m: int = 0,
    fused: bool = True,
    backend: Any = "auto",
    **options: Any,
) -> nn.Module:
    votes = (SharedVotes if m else ReducedVotes)(size.children, size.child_dim, m or size.parents, size.dim)
    return CapsuleLayer(votes, router(size.parents, size.dim, **options), fused=fused, backend=backend)


def compiled(size: Size, build: Callable[[Size], nn.Module]) -> nn.Module:
    module = build(size)
    module.compile(fullgraph=True, dynamic=False)
    return module


class OnInstructionSet(nn.Module):
    """A per-sample SOM layer that takes the kernels of one instruction set."""

    def __init__(self, size: Size, name: str) -> None:
        super().__init__()
        self.layer, self.kernels = layer(size, PerSampleSOMRouting), library.Library(name)

    def forward(self, children: Tensor) -> Tensor:
        library.current = self.kernels
        return self.layer(children).scores


class Sgemm(nn.Module):
    """Products of square matrices, which show how fast the machine multiplies. Eval is one of them."""

    SIDE = 1024

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(self.SIDE, self.SIDE)) for _ in range(2))

    def forward(self, children: Tensor) -> Tensor:
        return (self.left @ self.right)[0, 0] + children[0, 0, 0]


Build = Callable[[Size], nn.Module]


def peer() -> dict[str, Build]:
    """Return labml-nn's dynamic routing, if it is installed (``pip install --no-deps labml-nn``)."""
    try:
        from labml_nn.capsule_networks import Router
    except ImportError as error:
        print(f"Skipping labml-nn: {error}")
        return {}
    return {"labml-nn Router": lambda size: Router(size.children, size.parents, size.child_dim, size.dim, 3)}


def steps(build: Build, size: Size, device: torch.device) -> tuple[Step, Step]:
    """Return a training step (forward, and backward to the weights and the children) and an eval step."""
    torch.manual_seed(0)
    module = build(size).to(device)
    children = squash(torch.randn(size[:3], device=device)).requires_grad_()

    def train() -> None:
        if not module.training:
            module.train()
        output = module(children)
        if isinstance(output, tuple):  # a map passes no gradient
            output = output.capsules if output.capsules.requires_grad else output.scores
        torch.autograd.grad(output.square().sum(), [children, *module.parameters()])

    def evaluate() -> None:
        if module.training:
            module.eval()
        with torch.no_grad():
            module(children)

    return train, evaluate


def at(size: Size, builds: dict[str, Build]) -> dict[str, tuple[Build, Size]]:
    return {name: (build, size) for name, build in builds.items()}


# Batch, children, child_dim, parents and dim: sizes that are no multiple of a vector, many parents,
# wide children, few children and few samples.
SWEEP = [
    Size(1024, 72, 8, 16, 8),
    Size(127, 1151, 7, 11, 15),
    Size(99, 577, 13, 9, 17),
    Size(37, 1001, 7, 13, 11),
    Size(128, 576, 16, 10, 16),
    Size(32, 288, 8, 100, 16),
    Size(50, 100, 5, 333, 7),
    Size(64, 32, 8, 1000, 8),
    Size(32, 72, 8, 1000, 16),
    Size(16, 128, 16, 1000, 16),
    Size(1024, 10, 16, 30, 16),
    Size(4, 1152, 8, 100, 16),
]
WIDE = [Size(32, 144, width, 10, width) for width in (16, 32, 64, 128)]

Contestants = dict[str, tuple[Build, Size]]


def across(sizes: list[Size], builds: dict[str, Build]) -> list[Contestants]:
    """Return one interleaved run for each size."""
    return [
        {f"{name}: {', '.join(map(str, size))}": (build, size) for name, build in builds.items()}
        for size in sizes
    ]


def sections() -> dict[str, tuple[int, list[Contestants]]]:
    """Return the rounds of each section, and the contestants of each of its interleaved runs."""
    per_sample = partial(layer, router=PerSampleSOMRouting)
    core: dict[str, Build] = {
        "nn.Linear": linear,
        "SOM": layer,
        "SOM, the thesis's": partial(layer, router=SOMRouting.thesis),
        "per-sample SOM": per_sample,
        "DynamicRouting": partial(layer, router=DynamicRouting),
        "baseline": Baseline,
        "baseline, compiled": partial(compiled, build=Baseline),
    }
    main = core | {
        "SOM, stored votes": partial(layer, fused=False),
        "per-sample SOM, stored votes": partial(per_sample, fused=False),
        "DynamicRouting, detach": partial(layer, router=DynamicRouting, detach=True),
        "KMeansRouting": partial(layer, router=KMeansRouting),
        "SelfAttentionRouting": partial(layer, router=SelfAttentionRouting),
        "InvertedDotRouting": partial(layer, router=InvertedDotRouting),
        "InvertedDotRouting, stored votes": partial(layer, router=InvertedDotRouting, fused=False),
    }
    backends: dict[str, Build] = {"baseline": Baseline}
    if library.current is not None:
        backends |= {
            f"cpp, {name}": partial(OnInstructionSet, name=name) for name in library.instruction_sets()
        }
    backends |= {name: partial(per_sample, backend=name) for name in ("torch", "reference")} | {
        "sgemm": Sgemm
    }
    wide: dict[str, Build] = {
        f"{name}{note}": partial(layer, router=router, **options)
        for name, router in (("per-sample SOM", PerSampleSOMRouting), ("KMeansRouting", KMeansRouting))
        for note, options in (("", {}), (", stored votes", {"fused": False}))
    }
    options: list[dict[str, Any]] = [
        {"capsules": "map"},
        {"iterations": 3},
        {"thetas": (1.0, 0.2)},
        {"winners": "softmax"},
        {"winners": "tanh"},
        {"radical": True},
        {"use_similarity": True},
        {"use_win_ratio": True},
        {"m": 1},
        {"m": 2},
        {"vote_norm": "squash"},
        {"vote_norm": "squash", "fused": False},
        {"fused": False},
    ]
    named: dict[str, Build] = {
        ", ".join(f"{k}={v!r}" for k, v in each.items()): partial(layer, **each) for each in options
    }
    inductor: dict[str, Build] = {
        "SOM": layer,
        "SOM, compiled": partial(compiled, build=layer),
        "per-sample SOM": per_sample,
        "per-sample SOM, compiled": partial(compiled, build=per_sample),
    }
    grown = {
        "base": Size(),
        "batch": Size(batch=1280),
        "children": Size(children=11520),
        "parents": Size(parents=100),
    }
    scaling = {
        f"{name}: {axis}": (core[name], size)
        for name in ("nn.Linear", "SOM", "per-sample SOM")
        for axis, size in grown.items()
    }
    large: dict[str, Build] = {"SOM": layer, "per-sample SOM": per_sample}
    return {
        "main": (5, [at(Size(), main | peer())]),
        "small": (101, [at(Size(48, 80, 8, 12, 8), core)]),
        "broad": (7, [at(Size(48, 200, 16, 43, 32), core)]),
        "single": (51, [at(Size(batch=1), core)]),
        "sweep": (3, across(SWEEP, {name: core[name] for name in ("baseline", "per-sample SOM")})),
        "backends": (3, [at(Size(), backends)]),
        "wide": (3, across(WIDE, wide)),
        "options": (5, [at(Size(), {"defaults": layer} | named)]),
        "compiled": (5, [at(Size(), inductor)]),
        "large": (1, [at(Size(512, 4608, 8, 10, 32), large)]),
        "scaling": (3, [scaling]),
    }


def measure(rounds: int, contestants: Contestants) -> dict[str, Any]:
    """Return the size, the times in each of three runs, and the training step's peak of each contestant."""
    pairs = {name: steps(build, size, CPU) for name, (build, size) in contestants.items()}
    rows = {name: {"size": size} for name, (_, size) in contestants.items()}
    for at, key in enumerate(("train_ms", "eval_ms")):
        runs = [interleaved_ms({name: pairs[name][at] for name in rows}, CPU, rounds) for _ in range(3)]
        for name, row in rows.items():
            times = [run[name] for run in runs]
            row |= {key: statistics.median(times), f"{key}_runs": times}
    return {name: row | {"peak_mb": peak_mb(pairs[name][0], CPU)} for name, row in rows.items()}


def main() -> None:
    available, kernels = sections(), library.current
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(available), default=list(available))
    parser.add_argument("--out", type=Path, default=RESULTS / "speed-cpu.json")
    args = parser.parse_args()
    results = json.loads(args.out.read_text(encoding="utf-8")) if args.out.exists() else {}
    for section in args.only:
        rounds, runs = available[section]
        torch.compiler.reset()
        rows = {name: row for run in runs for name, row in measure(rounds, run).items()}
        library.current = kernels
        results[section] = {"machine": machine(CPU), "rounds": rounds, "rows": rows}
        save(args.out, results)
        print(f"\n{section:60}  train ms   eval ms   peak MB")
        for name, row in rows.items():
            print(f"{name:60}{row['train_ms']:10.2f}{row['eval_ms']:10.2f}{row['peak_mb']:10.1f}")


if __name__ == "__main__":
    main()
