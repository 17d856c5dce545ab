"""Each point's nearest nodes: the one search behind maps, codebooks and the Euclidean router."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import embedding, pad, threshold

from somcaps._checks import check_choice, check_floats, check_int
from somcaps._precision import no_autocast, wide_dtype
from somcaps.ops import dispatch, library, modes
from somcaps.ops.pairs import centre_of, exact_matmul, joined
from somcaps.ops.registration import Form, Operator

Distance = Literal["euclidean", "manhattan"]
DISTANCES: tuple[Distance, ...] = get_args(Distance)

#: Nodes in a group of `_Groups`.
GROUP = 128


def nearest(
    points: Tensor,
    nodes: Tensor,
    ranks: int = 1,
    *,
    metric: Distance = "euclidean",
    gaps: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Return the indices of each point's ``ranks`` nearest nodes, nearest first, as int64 ``(N, ranks)``.

    The lowest index wins a tie. A distance that is NaN counts as infinite, so every index is valid, and a
    point's indices all differ. Nothing waits for the host, and no gradient is recorded. Autocast and torch's
    precision for matrix products change nothing.

    Args:
        points: ``(N, D)``.
        nodes: ``(J, D)``. The search is in float64 if either is, and otherwise in float32.
        ranks: From 1 to J.
        metric: "euclidean" or "manhattan". For the cosine, give the nodes unit length.
        gaps: Skip the entries of a point that are NaN.
        backend: As for a layer.
    """
    check_floats("points", points, ("points", "dim"))
    check_floats("nodes", nodes, ("nodes", points.shape[1]))
    if 0 in nodes.shape:
        raise ValueError(f"nodes must not be empty, got shape {tuple(nodes.shape)}")
    if check_int("ranks", ranks) > nodes.shape[0]:
        raise ValueError(f"ranks must be at most the number of nodes, {nodes.shape[0]}, got {ranks}")
    if nodes.device != points.device:
        raise ValueError(f"nodes must be on the points' device, {points.device}, got {nodes.device}")
    dtype = wide_dtype(torch.promote_types(points.dtype, nodes.dtype))
    points, nodes = points.detach().to(dtype), nodes.detach().to(dtype)
    arguments = points, nodes, ranks, check_choice("metric", metric, DISTANCES), gaps

    if modes.exporting() or modes.needs_plain_code((points, nodes)):
        return by_torch(*arguments)[0]
    backend = dispatch.for_nearest(backend, points)
    return reference(*arguments) if backend == "reference" else _operator(backend, *arguments)


def _distances(steps: Tensor, metric: str) -> Tensor:
    """Return what orders differences ``(..., D)`` by their length."""
    return (steps.square() if metric == "euclidean" else steps.abs()).sum(-1)


def reference(points: Tensor, nodes: Tensor, ranks: int, metric: str, gaps: bool) -> Tensor:
    """Sort every distance."""
    steps = points[:, None] - nodes
    if gaps:
        steps = steps.masked_fill(points.isnan()[:, None], 0)
    distances = _distances(steps, metric).nan_to_num(torch.inf, torch.inf)
    return distances.argsort(dim=1, stable=True)[:, :ranks]


def by_cpp(points: Tensor, nodes: Tensor, ranks: int, metric: str, gaps: bool) -> tuple[Tensor]:
    """Run csrc/nearest.h, which takes every array as float32 words."""
    if library.current is None:
        raise RuntimeError(library.missing)
    (count, dim), words = points.shape, points.element_size() // 4
    found = points.new_empty((count, ranks), dtype=torch.int64)
    if count > 0:
        sizes = {"x": count * dim * words, "c": len(nodes) * dim * words, "out": count * ranks * 2}
        arrays: dict[str, library.Array] = {
            name: (x.resolve_neg().contiguous().flatten().view(torch.float32), (sizes[name],))
            for name, x in (("x", points), ("c", nodes), ("out", found))
        }
        options = {"euclidean": metric == "euclidean", "gaps": gaps, "wide": words == 2}
        library.current.run(
            "nearest", arrays, batch=count, parents=len(nodes), dim=dim, ranks=ranks, **options
        )
    return (found,)


def by_torch(points: Tensor, nodes: Tensor, ranks: int, metric: str, gaps: bool) -> tuple[Tensor]:
    """Search with PyTorch's own operators, a piece of the points at a time."""
    # A power of two, which rounds nothing, keeps the squares in range.
    finite, highest = nodes.nan_to_num(0.0, 0.0, 0.0), 1000 if nodes.dtype == torch.float64 else 120
    largest = threshold(vector_norm(finite, torch.inf), 0.0, 1.0)
    scale = (32 - largest.log2().floor()).clamp_max(highest).exp2()
    nodes, (count, dim) = nodes * scale, nodes.shape
    few = not _any_batch() and points.shape[0] <= max(GROUP, dispatch.block(count * dim, points.device))
    if gaps or metric != "euclidean" or few or count <= 8 * ranks or dim <= 4:
        pieces = _pieces(points, count * dim)
        found = [_by_differences(piece * scale, nodes, ranks, metric, gaps) for piece in pieces]
    else:
        groups = _Groups(nodes, centre_of(finite) * scale, ranks)
        pieces = _pieces(points, max(count, groups.count * (ranks + 2) * dim))
        with no_autocast(points.device):
            found = [groups.search(piece * scale) for piece in pieces]
    return (joined(found),)


def _any_batch() -> bool:
    """Return whether this code is being traced into a program that must serve every number of points."""
    return modes.exporting() or torch.jit.is_tracing()


def _pieces(x: Tensor, width: int) -> tuple[Tensor, ...]:
    """Split the rows of ``x`` for work that holds ``width`` entries for each."""
    return (x,) if _any_batch() else x.split(dispatch.block(width, x.device))


def lowest(costs: Tensor, ranks: int) -> Tensor:
    """Return where the ``ranks`` least costs are along the last axis, the first among equals first.

    The costs are overwritten.
    """
    largest = torch.finfo(costs.dtype).max
    costs.nan_to_num_(largest, largest)  # which leaves infinity for those already taken
    found = [costs.min(-1, keepdim=True).indices]
    for _ in range(ranks - 1):
        costs = costs.scatter(-1, found[-1], torch.inf)
        found.append(costs.min(-1, keepdim=True).indices)
    return joined(found, -1)


def _by_differences(points: Tensor, nodes: Tensor, ranks: int, metric: str, gaps: bool) -> Tensor:
    steps = points.unsqueeze(1) - nodes  # to export a slice, torch 2.7 would bound the batch
    return lowest(_distances(steps.masked_fill(points.isnan()[:, None], 0) if gaps else steps, metric), ranks)


class _Groups:
    """A Euclidean search by matrix products that does not cancel, at a cost that the values cannot change.

    In each group of nodes, ``|c|² - 2 x . c`` finds a node a that is near x, if not the nearest.
    Then ``|c - a|² - 2 (x - a) . c`` ranks the group: its first term is from a table of differences, and
    its second is small. Differences decide between each group's best, of which one more is kept than asked.
    """

    def __init__(self, nodes: Tensor, centre: Tensor, ranks: int) -> None:
        self.centre, self.ranks, self.count = centre, ranks, (nodes.shape[0] + GROUP - 1) // GROUP
        self.size = (nodes.shape[0] + self.count - 1) // self.count
        spare = self.count * self.size - nodes.shape[0]
        self.nodes = pad(nodes, (0, 0, 0, spare), value=torch.nan) if spare else nodes  # NaN never wins
        self.firsts = torch.arange(0, self.count * self.size, self.size, device=nodes.device)[:, None]
        grouped = self.nodes.unflatten(0, (self.count, self.size))
        self.centred = (grouped - centre).transpose(1, 2)
        self.squares = self.centred.square().sum(1, keepdim=True)
        rows = [
            _distances(piece.unsqueeze(2) - some.unsqueeze(1), "euclidean").flatten(0, 1)
            for some in _pieces(grouped, self.size * grouped[0].numel())
            for piece in some.split(dispatch.block(some.numel(), nodes.device), 1)
        ]
        table = joined(rows).unflatten(0, (self.count, self.size))
        # A product may round equal nodes differently, so those whose earlier copies fill the ranks are out.
        copies = (table == 0).triu(1).sum(1, keepdim=True)
        self.table = table.masked_fill(copies >= ranks, torch.inf).flatten(0, 1)

    def search(self, points: Tensor) -> Tensor:
        centred = (points - self.centre).expand(self.count, -1, -1)
        anchors = (
            self.firsts + lowest(torch.baddbmm(self.squares, centred, self.centred, alpha=-2), 1)[..., 0]
        )
        products = exact_matmul(points - embedding(anchors, self.nodes), self.centred)
        costs = torch.add(embedding(anchors, self.table), products, alpha=-2)
        best = lowest(costs, min(self.ranks + 1, self.size)) + self.firsts[..., None]
        best = best.transpose(0, 1).flatten(1).sort(1).values
        steps = points.unsqueeze(1) - embedding(best, self.nodes)
        return best.gather(1, lowest(_distances(steps, "euclidean"), self.ranks))


_operator = Operator(
    "nearest",
    "Tensor points, Tensor nodes, int ranks, str metric, bool gaps",
    1,
    reference,
    {"cpp": Form(by_cpp), "torch": Form(by_torch)},
)
