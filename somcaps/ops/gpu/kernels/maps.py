"""A map that all samples share: its competition for votes, and its update."""

import triton
import triton.language as tl

from somcaps.ops.gpu.kernels.rows import normalize
from somcaps.ops.gpu.kernels.tiles import load, wide

INF = tl.constexpr(float("inf"))


@triton.jit
def _ranked(
    similarity, real, thetas, RANKS: tl.constexpr, WINNERS: tl.constexpr, USE_SIMILARITY: tl.constexpr
):
    """Return each vote's pull on each parent, its wins at any rank, and those at the first."""
    pull, wins = tl.zeros_like(similarity), tl.zeros_like(similarity)
    if WINNERS == "hard":
        j, free = tl.arange(0, similarity.shape[1])[None, :], tl.broadcast_to(real, similarity.shape)
        for rank in tl.static_range(RANKS):
            best = free & (similarity == tl.max(tl.where(free, similarity, -INF), 1)[:, None])
            won = j == tl.min(tl.where(best, j, similarity.shape[1]), 1)[:, None]  # the first among equals
            free, pull, wins = free & ~won, pull + won * tl.load(thetas + rank), wins + won
            if rank == 0:
                firsts = wins
    else:
        logits = tl.where(real, similarity, -INF)
        odds = tl.exp(logits - tl.max(logits, 1)[:, None])
        firsts = odds / tl.sum(odds, 1)[:, None]
        if WINNERS == "tanh":
            firsts = 2 * firsts - 1
        for rank in tl.static_range(RANKS):  # soft winners have no ranks, so the thetas add up
            pull, wins = pull + firsts * tl.load(thetas + rank), wins + firsts
    return wins * similarity if USE_SIMILARITY else pull, wins, firsts


@triton.jit(do_not_specialize=["B", "I", "J", "rounds", "span"])
def compete(
    x, w, c, thetas, weights, out, B, I, J, rounds, span,
    K: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, JT: tl.constexpr, KT: tl.constexpr, DT: tl.constexpr,
    PRECISION: tl.constexpr, SHARED: tl.constexpr, RANKS: tl.constexpr, WINNERS: tl.constexpr,
    USE_SIMILARITY: tl.constexpr,
):  # fmt: skip
    """Let the map c (J, D) compete for one child's votes, or for one of its `rounds` of shared votes.

    The map is folded into the child's matrices, and the winners are added up before they are multiplied.
    Each program writes J * D won sums and 3 * J tallies, for `span` tiles of samples.
    """
    B, I, J, program, part = wide(B), wide(I), wide(J), wide(tl.program_id(0)), wide(tl.program_id(1))
    i, j, k = program % I, wide(tl.arange(0, JT)), tl.arange(0, KT)
    own = j * 0 + program // I if SHARED else j
    matrices, inside = w + (own[:, None] * D * I + i) * K + k[None, :], (j < J)[:, None] & (k < K)[None, :]
    folded = tl.zeros((JT, KT), tl.float32)
    for first in range(0, D, DT):
        d = wide(first + tl.arange(0, DT))
        some = tl.load(matrices[None] + d[:, None, None] * I * K, (d < D)[:, None, None] & inside[None], 0.0)
        folded += tl.sum(some * load(c, d, 1, j * D, d < D, j < J)[:, :, None], 0)

    pooled = tl.zeros((JT, KT), tl.float32)
    mass, wins, firsts = tl.zeros((JT,), tl.float32), tl.zeros((JT,), tl.float32), tl.zeros((JT,), tl.float32)
    for tile in range(part * span, tl.minimum(part * span + span, tl.cdiv(B, BT))):
        b = tile * BT + tl.arange(0, BT)
        children = load(x + i * K, b, I * K, k, b < B, k < K)
        counts = (b < B).to(tl.float32) if weights is None else tl.load(weights + b * I + i, b < B, 0.0)
        similarity = tl.dot(children, tl.trans(folded), tl.zeros((BT, JT), tl.float32), PRECISION)
        pull, ranked, best = _ranked(similarity, (j < J)[None, :], thetas, RANKS, WINNERS, USE_SIMILARITY)
        pull *= counts[:, None]
        pooled = tl.dot(tl.trans(pull), children, pooled, PRECISION)
        mass += tl.sum(pull, 0)
        wins += tl.sum(ranked * counts[:, None], 0)
        firsts += tl.sum(best * counts[:, None], 0)

    out += (part * rounds * I + program) * J * (D + 3)
    for first in range(0, D, DT):
        d = wide(first + tl.arange(0, DT))
        some = tl.load(matrices[None] + d[:, None, None] * I * K, (d < D)[:, None, None] & inside[None], 0.0)
        has = (d < D)[:, None] & (j < J)[None, :]
        tl.store(out + d[:, None] + j[None, :] * D, tl.sum(some * pooled[None], 2), has)
    tl.store(out + J * D + j, mass, j < J)
    tl.store(out + J * (D + 1) + j, wins, j < J)
    tl.store(out + J * (D + 2) + j, firsts, j < J)


@triton.jit
def _limit(sizes, votes, lr, reach, FORGETS: tl.constexpr, USE_SIMILARITY: tl.constexpr):
    logs, number = tl.zeros((1024,), tl.float32), tl.zeros((1024,), tl.float32)
    for first in range(0, wide(votes), 1024):
        at = first + tl.arange(0, 1024)
        size = tl.load(sizes + at, at < votes, 0.0)
        logs, number = logs + tl.log(tl.where(size < 1, 1.0, size)), number + (size > 0)
    typical = tl.exp(tl.sum(logs) / tl.maximum(tl.sum(number), 1.0))
    limit = reach * typical
    if FORGETS:
        limit *= (1 + lr) * (typical if USE_SIMILARITY else 1.0)
    return limit


@triton.jit(
    do_not_specialize=["votes"],
    do_not_specialize_on_alignment=["won", "tallies", "parents", "win_counts", "skipped", "updates"],
)
def update(
    start, won, tallies, counted, sizes, parents, win_counts, skipped, updates, out, lr, reach, ceiling,
    votes: tl.int64, J: tl.constexpr, D: tl.constexpr, JT: tl.constexpr, DT: tl.constexpr,
    RADICAL: tl.constexpr, USE_SIMILARITY: tl.constexpr, USE_WIN_RATIO: tl.constexpr, NORM: tl.constexpr,
    SIGNED: tl.constexpr,
):  # fmt: skip
    """Take `somcaps.ops.update.step_once` in one program. Without `counted`, each vote counts once."""
    j, d = wide(tl.arange(0, JT)), tl.arange(0, DT)
    at, inside = j[:, None] * D + d[None, :], (j < J)[:, None] & (d < D)[None, :]
    old, sums = tl.load(start + at, inside, 0.0), tl.load(won + at, inside, 0.0)
    count = tl.cast(votes, tl.float32) if counted is None else tl.load(counted)
    divisor = tl.where(count == 0, 1.0, count)
    rate = tl.zeros((JT,), tl.float32) + lr / divisor
    if USE_WIN_RATIO:
        shares = tl.where(j < J, tl.load(tallies + J + j, j < J, 0.0) / divisor, -INF)
        odds = tl.exp(shares - tl.max(shares))
        rate *= odds / tl.sum(odds)
    mass = tl.load(tallies + j, j < J, 0.0)
    moved = rate[:, None] * sums if RADICAL else old + rate[:, None] * (sums - mass[:, None] * old)

    peak, limit = tl.max(tl.where(moved == moved, tl.abs(moved), INF)), reach
    if (peak > reach) & (peak < INF):
        limit = _limit(sizes, votes, lr, reach, RADICAL or NORM is not None, USE_SIMILARITY)
        limit = tl.maximum(tl.minimum(limit, ceiling), tl.max(tl.abs(old)))
    sound = peak <= limit
    moved = normalize(moved, NORM)
    moved = tl.where(sound & (count > 0), moved, old)
    tl.store(out + at, moved, inside)

    firsts = tl.load(tallies + 2 * J + j, j < J, 0.0)
    firsts = tl.where(sound, (firsts + count) / 2 if SIGNED else firsts, 0.0)
    whole = tl.floor(firsts).to(tl.int64)
    whole += (firsts - whole > 0.5) | ((firsts - whole == 0.5) & (whole % 2 != 0))  # a half goes to the even
    counts, skips, steps = tl.load(win_counts + j, j < J, 0), tl.load(skipped), tl.load(updates)
    tl.debug_barrier()  # several threads read each of them, and `start` may be `parents`
    tl.store(parents + at, moved, inside)
    tl.store(win_counts + j, counts + whole, j < J)
    tl.store(skipped, skips + (sound == 0))
    tl.store(updates, steps + 1)
