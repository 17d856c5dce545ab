"""What each of two gloo processes does for test_sync.py, which judges the results.

Usage: python -m tests.routing.sync_worker FOLDER RANK [SCENARIO ...]
"""

import copy
import gc
import pickle
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed.nn  # before the group exists; see `process_group` in somcaps.training.processes
from torch import distributed as dist
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from somcaps import (
    CapsuleLayer,
    PerSampleSOMRouting,
    ReducedVotes,
    ResidualSOMQuantizer,
    SharedVotes,
    SOMQuantizer,
    SOMRouting,
)
from somcaps.maps import revive_maps, start_maps
from tests.contract.support import state

OPTIONS = {
    "default": {},
    "win-ratio": {"iterations": 3, "thetas": (1.0, 0.2), "use_win_ratio": True},
    "soft": {"iterations": 2, "winners": "softmax", "radical": True, "vote_norm": "tanh", "shared": True},
    "formed": {"use_similarity": True, "parent_norm": "unit", "fused": False},
    "lattice": {"iterations": 2, "metric": "euclidean", "lattice": (2, 2), "radius": 0.5, "shared": True},
}
MENDED = {"scattered": {"metric": "euclidean"}, "sheet": OPTIONS["lattice"] | {"radius": 0.2}}
SPLITS = (4, 6, 8, 0)  # rank 0's share of 8 samples


def build(seed=0, shared=False, fused=True, **options):
    torch.manual_seed(seed)
    votes = SharedVotes(5, 3, 2, 6) if shared else ReducedVotes(5, 3, 4, 6)
    return CapsuleLayer(votes, SOMRouting(4, 6, **options), fused=fused).double()


def batches():
    generator = torch.Generator().manual_seed(1)
    children = torch.randn(3, 8, 5, 3, dtype=torch.float64, generator=generator)
    return list(zip(children, torch.rand(3, 8, 5, generator=generator) < 0.8, strict=True))


def shard(split):
    return slice(split) if dist.get_rank() == 0 else slice(split, None)


def train(layer, call, rows=slice(None), scale=1, lr=0.05):
    """Take three SGD steps on a summed loss. ``scale`` undoes a wrapper's averaging of gradients."""
    optimiser = torch.optim.SGD(layer.parameters(), lr=lr)
    for children, mask in batches():
        optimiser.zero_grad()
        scores = call(children[rows], mask[rows]).scores
        (scale * scores.sin().sum()).backward()
        optimiser.step()
    weight = layer.votes.weight.detach()
    weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return {"scores": scores.detach(), "weight": weight, **state(layer)}


def under_ddp(options, split):
    layer = build(**OPTIONS[options])
    return train(layer, DistributedDataParallel(layer), shard(split), 2)


QUANTIZERS = {
    "single": partial(SOMQuantizer, 3, (4, 5), anneal_steps=2),
    "stack": partial(ResidualSOMQuantizer, 3, (4, 5), 3, anneal_steps=2, dropout=0.8),
    "shared": partial(ResidualSOMQuantizer, 3, (4, 5), 2, groups=2, codebook_dim=2, shared=True),
}


def tokenizer(kind):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), QUANTIZERS[kind]()).double()


def tokenize(net, call, rows=slice(None), scale=1):
    """Train past the schedule's end, with codes to revive, and a NaN that only one rank sees."""
    optimiser, steps = torch.optim.SGD(net.parameters(), lr=0.01), [x for x, _ in 2 * batches()]
    first = getattr(net[1], "layers", net[1:])[0]
    first.codebook[1::2] = 100
    torch.manual_seed(rows.start or 0)  # each rank has random numbers of its own
    for x in steps:
        first.idle.fill_(1000)
        optimiser.zero_grad()
        vectors, indices, loss = call(x[rows])
        (scale * (vectors.sin().sum() + loss * indices.numel())).backward()
        optimiser.step()
    x[0] = torch.nan
    net[1](x[rows])
    found = {"scores": vectors.detach(), "weight": net[0].weight.detach(), "skipped": first.skipped_updates}
    return found | state(net)


def codebook_under_ddp(kind, split):
    net = tokenizer(kind)
    return tokenize(net, DistributedDataParallel(net), shard(split), 2)


def unsynced_under_ddp():
    layer = build(sync=False)
    wrapped = DistributedDataParallel(layer)
    wrapped(batches()[0][0][shard(4)]).scores.sum().backward()
    wrapped.eval()(*batches()[1])
    return layer.routing.parents


def compiled():
    layer = build(**OPTIONS["win-ratio"])
    call = torch.compile(layer, backend="aot_eager", fullgraph=True)
    layer.votes.weight.register_hook(lambda grad: dist.all_reduce(total := grad.clone()) or total)
    return train(layer, call, shard(6))


def compiled_under_ddp():
    layer = build()
    return train(layer, torch.compile(DistributedDataParallel(layer), backend="aot_eager"), shard(6), 2)


def under_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(build(), mesh=init_device_mesh("cpu", (2,)))
    return train(layer, layer, shard(6), 2)


def collectives(layer):
    seen = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    with Listening():
        layer(*batches()[0])
    return [name for name in seen if "c10d" in name]


def counted():
    return {
        "three iterations": collectives(build(**OPTIONS["win-ratio"])),
        "eval": collectives(build().eval()),
        "frozen": collectives(build(frozen=True)),
        "no sync": collectives(build(sync=False)),
    }


def different_starts():
    found = []
    for rows in (shard(4), slice(0)):
        layer = build(seed=dist.get_rank())
        layer(batches()[0][0][rows])
        found.append(layer.routing.parents)
    return found


def bad_value_on_one_rank():
    layer, children = build(iterations=2), batches()[0][0]
    children[7, 0, 0] = torch.nan
    layer(children[shard(4)])
    return state(layer)


def eval_on_one_rank():
    layer = build()
    wrapped = DistributedDataParallel(layer)
    train(layer, wrapped, shard(4), 2)
    if dist.get_rank() == 1:
        wrapped.module.eval()(*batches()[0])
        pickle.loads(pickle.dumps(wrapped.module))(*batches()[0])
    return train(layer.train(), wrapped, shard(4), 2)


def two_forwards(rule):
    torch.manual_seed(0)
    routing = SOMRouting(4, 6) if rule is None else PerSampleSOMRouting(4, 6, rule=rule)
    layer = CapsuleLayer(ReducedVotes(5, 3, 4, 6), routing).double()
    twin = copy.deepcopy(layer)
    for call in (DistributedDataParallel(layer), twin):
        sum(call(*batch).scores.sin().sum() for batch in batches()).backward()
    return layer.votes.weight.grad, twin.votes.weight.grad


def uneven_steps_under_join():
    layer = build()
    wrapped, steps = DistributedDataParallel(layer), 0
    try:
        with Join([wrapped], throw_on_early_termination=True):
            for batch in batches()[: 2 + dist.get_rank()]:
                wrapped(*batch).scores.sum().backward()
                steps += 1
    except RuntimeError as error:
        return steps, str(error), layer.routing.parents


def start_and_revive(layer, call, rows=slice(None), scale=1):
    """Start the map, train with one node far away, revive it, and train on."""
    batch = [x[rows] for x in batches()[0]]
    start_maps(call, *batch)
    started = layer.routing.parents.clone()
    layer.routing.parents[2] = 50
    train(layer, call, rows, scale, 1e-6)  # the far node makes steep gradients
    moved = list(revive_maps(call, *batch).values())
    return {"started": started, "moved": moved, **train(layer, call, rows, scale)}


def mended_under_ddp(options, split):
    layer = build(**MENDED[options])
    return start_and_revive(layer, DistributedDataParallel(layer), shard(split), 2)


def idle_on_one_rank():
    layer = build(seed=dist.get_rank(), sync=False, **MENDED["scattered"])
    layer.routing.win_counts[dist.get_rank()] = 7
    return revive_maps(layer, batches()[0][0][shard(4)])["routing"], layer.routing.parents


def start_with_a_bad_value_on_one_rank():
    layer, children = build(), batches()[0][0]
    children[7, 0, 0] = torch.nan
    try:
        start_maps(layer, children[shard(4)])
    except ValueError as error:
        return str(error), layer.routing.parents


SCENARIOS = {
    **{
        f"mended-{name}-{split}": partial(mended_under_ddp, name, split)
        for name in MENDED
        for split in SPLITS
    },
    **{f"{name}-{split}": partial(under_ddp, name, split) for name in OPTIONS for split in SPLITS},
    **{
        f"{kind}-codebook-{split}": partial(codebook_under_ddp, kind, split)
        for kind in QUANTIZERS
        for split in SPLITS
    },
    **{f"two_forwards-{rule}": partial(two_forwards, rule) for rule in (None, "literal")},
    **{
        scenario.__name__: scenario
        for scenario in (
            counted,
            idle_on_one_rank,
            start_with_a_bad_value_on_one_rank,
            unsynced_under_ddp,
            different_starts,
            bad_value_on_one_rank,
            eval_on_one_rank,
            uneven_steps_under_join,
            compiled,
            compiled_under_ddp,
            under_fsdp,
        )
    },
}


def main(folder, rank, names):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=3))
    results = {}
    for name in names or SCENARIOS:
        try:
            results[name] = SCENARIOS[name]()
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
