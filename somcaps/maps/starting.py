"""Start the maps inside a model from a batch of data, and revive their idle nodes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from somcaps._checks import check_flag, check_int, check_number
from somcaps.functional import length, normalize
from somcaps.functional.lattice import positions
from somcaps.functional.placing import plane, principal_axes, scatter
from somcaps.maps._ranks import Ranks
from somcaps.maps._sampling import Sample, draw
from somcaps.routing.som import SOMRouting
from somcaps.routing.som_rule import SOMRouter
from somcaps.votes import Votes

#: Takes a router's name, its nodes, a sample of its votes and a generator to its new nodes.
Place = Callable[[str, Tensor, Sample, torch.Generator], Tensor]


@torch.no_grad()
def start_maps(
    model: nn.Module,
    /,
    *args: Any,
    only: nn.Module | None = None,
    seed: int = 0,
    sync: bool = True,
    **kwargs: Any,
) -> list[str]:
    """Run ``model(*args, **kwargs)`` once, and put the map of each SOM router among the votes that reach it.

    A lattice on shared votes becomes a flat sheet along their principal axes. Any other map gets its nodes
    from the votes, far apart, as in k-means++. Under the dot metric all nodes get one length.

    Each layer sees what the started layers before it give. Only the maps change, and their counts restart; a
    ``frozen`` map stays. The model runs eagerly, in the mode that it is in.

    Args:
        model: A model with `SOMRouting` or `PerSampleSOMRouting` in it, or such a router.
        *args: A batch, with several votes for each node. Masks and child weights are supported.
        only: A part of the model, outside which the maps stay.
        seed: Picks the votes. The global random generators are left alone.
        sync: In a process group, every rank must call, and all get what one process would from the joined
            batch. False keeps to this process.
        **kwargs: Further arguments of the model.

    Returns:
        The names of the routers that were started.

    Examples:
        >>> som = SOMRouting(9, 2, lattice=(3, 3), metric="euclidean")
        >>> votes = 100 + torch.randn(500, 1, 1, 2)
        >>> _ = start_maps(som, votes)
        >>> som.assignments(votes).argmax(-1).unique().numel()
        9
    """
    routers = _routers(model, only, SOMRouter, seed, sync)

    def place(name: str, nodes: Tensor, sample: Sample, generator: torch.Generator) -> Tensor:
        return _started(routers[name], nodes, sample, generator)

    started = _run(model, args, kwargs, routers, place, seed, sync)
    if not started:
        raise ValueError(f"model must call one of its routers {list(routers)} on this batch, and called none")
    for router in (routers[name] for name in started):
        if isinstance(router, SOMRouting):
            router.win_counts.zero_()
    return started


@torch.no_grad()
def revive_maps(
    model: nn.Module,
    /,
    *args: Any,
    share: float = 0.0,
    only: nn.Module | None = None,
    seed: int = 0,
    sync: bool = True,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """Move the idle nodes of each `SOMRouting` onto votes of this batch that their winners fit badly.

    Call it between steps, once an epoch for instance. It judges the nodes by their ``win_counts`` and then
    sets those to zero, so a map that has not trained since the last call, or since it was loaded, stays. On a
    lattice, a node takes a vote from the nearest nodes that win any, so that the map keeps its order.

    Args:
        model: A model with `SOMRouting` in it, or such a router. It runs only if a node is idle.
        *args: A batch.
        share: A node is idle if it has won at most this share of what the mean node has. Below 1.
        only: See `start_maps`.
        seed: Likewise.
        sync: Likewise. The wins of all ranks count.
        **kwargs: Further arguments of the model.

    Returns:
        For each router's name, the indices of the nodes that moved, on the CPU.

    Examples:
        >>> som = SOMRouting(4, 2, metric="euclidean")
        >>> votes = 100 + torch.randn(500, 1, 1, 2)
        >>> _ = som(votes)
        >>> idle = som.idle_parents()
        >>> torch.equal(revive_maps(som, votes)[""], idle)
        True
    """
    if check_number("share", share, 0) >= 1:
        raise ValueError(f"share must be below 1, or every node could be idle, got {share}")
    routers, idle = _routers(model, only, SOMRouting, seed, sync), {}
    for name, router in routers.items():
        wins = Ranks(sync, router.parents.device).add(router.win_counts.cpu()).double()
        idle[name] = (wins <= share * wins.mean()) & wins.any()
    moved = {name: torch.zeros_like(each) for name, each in idle.items()}

    def place(name: str, nodes: Tensor, sample: Sample, generator: torch.Generator) -> Tensor:
        nodes, moved[name] = _revived(routers[name], nodes, idle[name], sample, generator)
        return nodes

    if needy := {name: router for name, router in routers.items() if idle[name].any()}:
        _run(model, args, kwargs, needy, place, seed, sync)
    for router in routers.values():
        router.win_counts.zero_()
    return {name: each.nonzero()[:, 0] for name, each in moved.items()}


def _routers(model: nn.Module, only: nn.Module | None, kind: type, seed: int, sync: bool) -> dict[str, Any]:
    """Check the arguments, and return the routers of this kind whose maps may change, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if only is not None and not any(only is part for part in model.modules()):
        raise ValueError(f"only must be a module of the model, got another {type(only).__name__}")
    check_int("seed", seed, 0)
    check_flag("sync", sync)
    parts = {id(part) for part in (model if only is None else only).modules() if isinstance(part, kind)}
    if not parts:
        wanted = "a SOMRouting" + (
            " or PerSampleSOMRouting" if kind is SOMRouter else ", which counts its wins"
        )
        raise ValueError(f"{'model' if only is None else 'only'} must hold {wanted}, got none")
    named = [(name, part) for name, part in model.named_modules() if id(part) in parts]
    routers = {name: part for name, part in named if not getattr(part, "frozen", False)}
    if not routers and kind is SOMRouter:
        raise ValueError(
            "model must hold a map that may move, got only frozen ones; set frozen = False first"
        )
    for name, router in routers.items():
        if parametrize.is_parametrized(router, "parents"):
            raise ValueError(f"the parents of {_called(name)} are parametrized, so a new map would be lost")
    return routers


def _called(name: str) -> str:
    return f"the router {name!r}" if name else "the router"


def _run(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    routers: dict[str, Any],
    place: Place,
    seed: int,
    sync: bool,
) -> list[str]:
    """Run the model, placing each router's map as its first votes come, and return the names of those.

    The pass works on copies of the buffers, so an error in it changes nothing.
    """
    placed: dict[str, Tensor] = {}

    def meet(name: str, votes: Votes) -> None:
        router = routers[name]
        if name not in placed:
            ranks, generator = Ranks(sync, router.parents.device), torch.Generator().manual_seed(seed)
            sample = draw(_called(name), votes, router.num_parents, ranks, generator)
            if router.vote_norm is not None:
                sample = sample._replace(votes=normalize(sample.votes, router.vote_norm))
            nodes = place(name, ranks.first(router.parents.cpu()).double(), sample, generator)
            # Ranks on different processors may round differently.
            placed[name] = ranks.first(nodes.to(router.parents.dtype))
            router.parents.copy_(placed[name])

    copies = {name: buffer.clone() for name, buffer in model.named_buffers()}
    learnt = {id(router.parents) for router in routers.values()}
    copies |= {name: x.clone() for name, x in model.named_parameters() if id(x) in learnt}
    with ExitStack() as stack:
        for name, router in routers.items():
            stack.callback(setattr, router, "votes_hook", router.votes_hook)
            router.votes_hook = partial(meet, name)
        for part in model.modules():
            if isinstance(part, SOMRouting):
                stack.callback(setattr, part, "frozen", part.frozen)
                part.frozen = True
        stack.enter_context(torch.random.fork_rng(list({x.device for x in copies.values() if x.is_cuda})))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.func.functional_call(model, copies, args, kwargs)
    for name, nodes in placed.items():
        routers[name].parents.copy_(nodes)
    return list(placed)


def _started(router: SOMRouter, nodes: Tensor, sample: Sample, generator: torch.Generator) -> Tensor:
    """Return a map that lies among these votes."""
    # Nodes of one length compete by direction, where otherwise the longest would win nearly all.
    dot, moved = router.metric == "dot", sample.masks.any(0)
    votes = normalize(sample.votes, "unit") if dot else sample.votes
    if router.lattice is not None and votes.shape[1] == 1:
        centre = votes[:, 0].mean(0)
        centred = votes[:, 0] - centre
        axes = principal_axes(centred, 4 if router.wrap else 2, generator)
        found = centre + plane(centred, axes, router.lattice, router.topology, router.wrap)
    else:
        found, moved = scatter(votes, _open(sample, dot), nodes, moved, None, generator)
    if dot:
        found, moved = normalize(found, "unit") * length(sample.votes).mean(), moved & found.any(1)
    if router.parent_norm is not None:
        found = normalize(found, router.parent_norm)
    return torch.where(moved[:, None], found, nodes)


def _revived(
    router: SOMRouting, nodes: Tensor, idle: Tensor, sample: Sample, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the map with its ``idle`` nodes on some of these votes, and which of them have moved."""
    dot = router.metric == "dot"
    votes, found = (normalize(x, "unit") if dot else x for x in (sample.votes, nodes))
    places = None if router.lattice is None else positions(router.lattice, router.topology, nodes)
    found, moved = scatter(votes, _open(sample, dot), found, idle, places, generator)
    if dot:  # a shorter node could lose even the vote that it points at
        found = found * length(nodes[~idle]).max()
    return torch.where(moved[:, None], found, nodes), moved


def _open(sample: Sample, dot: bool) -> Callable[[int], Tensor]:
    """Return which votes a node may take. Under the dot metric, a node at zero could never move."""
    usable = (sample.votes.any(2) | (not dot)).expand(-1, sample.masks.shape[1])
    return lambda node: sample.masks[:, node][sample.owners] & usable[:, node]
