"""Time the capsule convolutions against materialised votes, and write the table of benchmarks/grids.md.

python -m benchmarks.grids
"""

from functools import partial

import torch
from torch import Tensor, nn

import somcaps
from benchmarks._measure import RESULTS, ROOT, interleaved_ms, machine, replace_block, save, table

#: Each layer's class, its kernel, stride and padding, and the grid that it takes.
LAYERS = {
    "1-D, kernel 5, on 512": (somcaps.CapsuleConv1d, (5, 1, 2), (512,)),
    "2-D, kernel 3, on 16 x 16": (somcaps.CapsuleConv2d, (3, 1, 1), (16, 16)),
    "3-D, kernel 3, on 4 x 5 x 5": (somcaps.CapsuleConv3d, (3, 1, 1), (4, 5, 5)),
    "transposed, kernel 4, stride 2, on 8 x 8": (somcaps.CapsuleConvTranspose2d, (4, 2, 1), (8, 8)),
}
PATHS = {"default": {}, '`backend="torch"`': {"backend": "torch"}, "`fused=False`": {"fused": False}}


def step(layer: nn.Module, children: Tensor) -> None:
    torch.autograd.grad(layer(children).scores.sum(), [children, *layer.parameters()])


def main() -> None:
    cpu, results = torch.device("cpu"), {}
    for name, (kind, geometry, grid) in LAYERS.items():
        children = somcaps.squash(torch.randn(8, *grid, 4, 8)).requires_grad_()
        layers = {
            path: kind(4, 8, somcaps.DynamicRouting(4, 8), *geometry, **options)
            for path, options in PATHS.items()
        }
        results[name] = interleaved_ms(
            {path: partial(step, each, children) for path, each in layers.items()}, cpu, 7
        )
    save(RESULTS / "grids.json", {"machine": machine(cpu), "milliseconds": results})
    rows = [
        [
            name,
            *[f"{each:.1f}" for each in times.values()],
            f"{times['`fused=False`'] / times['default']:.1f}x",
        ]
        for name, times in results.items()
    ]
    header = ["layer", *PATHS, "materialised / default"]
    replace_block(ROOT / "benchmarks" / "grids.md", "speed", table(header, rows))


if __name__ == "__main__":
    main()
