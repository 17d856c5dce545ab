"""Seeded random calls of the kernels, each checked against the reference in float64."""

import copy
import functools
import math
import random

import torch

from somcaps import CapsuleLayer, ReducedVotes, SharedVotes, SOMRouting
from somcaps.ops import nearest, norms, reference
from somcaps.ops.operators import COMPETE, ITERATE, PRODUCTS
from somcaps.ops.resizing import RESIZE
from somcaps.ops.rule import SoftRule

NORMS = (None, None, "squash", "tanh", "unit")
# (B, I, Di, J, D) that leave the usual blocking: several blocks of samples, tasks that split the batch,
# matrices that do not stay packed, votes that are formed again, and rows too wide for any shortcut.
LARGE = [
    (45, 130, 8, 10, 16),
    (300, 7, 16, 9, 8),
    (35, 37, 16, 300, 16),
    (40, 19, 3, 700, 12),
    (3, 21, 67, 4, 70),
]


def sizes(draw):
    return (
        draw.choice([1, 2, 3, 5, 21, 43]),
        draw.choice([1, 2, 7, 8, 15, 16, 17, 33, 70]),
        draw.choice([2, 3, 4, 5, 7, 8, 8, 9, 13, 16, 17, 22]),
        draw.choice([1, 2, 3, 4, 5, 7, 10]),
        draw.choice([2, 3, 4, 5, 6, 8, 11, 16, 19]),
    )


def wide(arguments):
    return [x.detach().double() if isinstance(x, torch.Tensor) else x for x in arguments]


def assert_close(found, expected, what):
    torch.testing.assert_close(
        found.detach().cpu().double(),
        expected,
        rtol=0,
        atol=3e-5 * max(1.0, float(expected.abs().max())),
        msg=lambda text: f"{what}: {text}",
    )


def factors(batch, count, child_dim, columns, dim):
    return torch.randn(batch, count, child_dim), torch.randn(columns, dim, count, child_dim) / child_dim**0.5


def results(function, arguments, needs, grads):
    """Return the outputs, and the gradients that `needs` marks for these gradients of the outputs."""
    arguments = [x.detach().requires_grad_() if at in needs else x for at, x in enumerate(arguments)]
    found = function(*arguments)
    found = [found] if isinstance(found, torch.Tensor) else found
    loss = sum((out * grad.to(out)).sum() for out, grad in zip(found, grads, strict=True) if grad is not None)
    wanted = [arguments[at] for at in needs]
    by_inputs = (
        torch.autograd.grad(loss + 0 * wanted[0].sum(), wanted, materialize_grads=True) if needs else ()
    )
    return [x.detach() for x in (*found, *by_inputs)]


def check(operator, backend, arguments, needs, grads, what, device="cpu"):
    """Hold a form to the reference. Return False if rounding the arguments already changes the answer."""
    expected = results(operator.reference, wide(arguments), needs, grads)
    shaken = [x * (1 + 1e-7 * torch.randn_like(x)) if torch.is_tensor(x) else x for x in wide(arguments)]
    for moved, exact in zip(results(operator.reference, shaken, needs, grads), expected, strict=True):
        if (moved - exact).abs().max() > 1.5e-6 * max(1.0, exact.abs().max()):
            return False
    arguments = [x.to(device) if torch.is_tensor(x) else x for x in arguments]
    found = results(functools.partial(operator, backend), arguments, needs, grads)
    for index, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, f"{what}, result {index}")
    return True


def rule_arguments(draw, size, plain):
    """Draw the arguments of `reference.iterate`. A `plain` rule is one that the GPU forms take."""
    batch, count, child_dim, parents, dim = size
    x, w = factors(*size)
    shape = draw.choice([None, None, (parents, dim), (batch, parents, dim)])
    curves = NORMS if child_dim > 1 and dim > 1 else NORMS[:-1]
    rule = SoftRule(
        draw.choice([1, 1, 2, 2, 3, 5] if math.prod(size) < 10**6 else [1, 3]),
        draw.choice(curves),
        draw.choice([1.0, 0.4]),
        draw.choice([1.0, 0.7]),
        *[draw.random() < odds for odds in (0.3, 0.4)],
        detach=draw.random() < 0.2,
        capsule_norm=draw.choice(curves),
    )
    weights = bias = vote_norm = None
    if not plain:
        vote_norm = draw.choice([None, *curves])
        if draw.random() < 0.3:
            bias = (torch.rand(batch, parents) < 0.7).float().log()
        if vote_norm or draw.random() < 0.3:
            weights = 2 * torch.rand(batch, count) * (torch.rand(batch, count) < 0.8) / count**0.5
        if shape and rule.steps == 1 and draw.random() < 0.6:
            rule = rule._replace(metric="euclidean")
        elif vote_norm is None and "unit" in curves and draw.random() < 0.3:
            rule = rule._replace(cosine=True)
    w = w if weights is not None else w / (count * dim) ** 0.25 / count**0.25
    return x, w, shape and torch.randn(shape) / dim**0.5, weights, bias, None, vote_norm, rule


def check_rule(seed, size=None, backend="cpp", device="cpu", types=None):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    size = size or sizes(draw)
    for _ in range(20):
        x, w, *rest = rule_arguments(draw, size, backend != "cpp")
        arguments, shape = (x, w[:, :, :types].contiguous(), *rest), (size[0], *size[3:])
        needs = [at for at in range(4 if backend == "cpp" else 2) if arguments[at] is not None]
        needs = [at for at in needs if draw.random() < 0.8]
        grads = draw.choice([(1, 1), (1, 1), (1, 0), (0, 1)])
        grads = [
            torch.randn(each) if grad else None for grad, each in zip(grads, (shape, shape[:2]), strict=True)
        ]
        if check(ITERATE, backend, arguments, needs, grads, f"seed {seed}, size {size}, {rest[-2:]}", device):
            return
    raise AssertionError(f"seed {seed} draws no well-conditioned rule of size {size}")


def check_products(seed, size=None, backend="torch", device="cpu", types=None):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    batch, count, _, parents, dim = size = size or sizes(draw)
    (x, w), c, a = factors(*size), torch.randn(batch, parents, dim), torch.randn(count, parents, batch)
    for name, third, grad in (
        ("similarity", c, a),
        ("weighted_sum", a, c),
        ("distances", draw.choice([c, None]), a),
    ):
        if backend not in PRODUCTS[name].forms:
            continue
        needs = [at for at in range(2 + (third is not None)) if draw.random() < 0.8]
        arguments = x, w[:, :, :types].contiguous(), third
        assert check(
            PRODUCTS[name], backend, arguments, needs, [grad], f"seed {seed}, {name} of {size}", device
        )


def check_competition(seed, size=None, backend="cpp", device="cpu"):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    batch, count, child_dim, parents, dim = size = size or sizes(draw)
    shared, winners, norm = draw.random() < 0.4, draw.choice(["hard", "hard", "softmax", "tanh"]), None
    # Small whole numbers give exact similarities, so both forms pick the same winners, ties included.
    x, w = (t.mul(2).round() for t in factors(batch, count, child_dim, 2 if shared else parents, dim))
    centres = torch.randn(parents, dim).mul(2).round() / 16
    if winners != "hard" or batch * count < 40:
        norm = draw.choice(NORMS) if backend == "cpp" else None
        x, w = factors(batch, count, child_dim, len(w), dim)
        centres = torch.randn(parents, dim)
    thetas = torch.tensor([0.75, 0.5, 0.25][: draw.randint(1, min(3, parents))])
    weights = torch.randint(3, (batch, count)).float() if draw.random() < 0.5 else None
    options = shared, norm, winners, draw.random() < 0.3, False
    tensors = [None if each is None else each.to(device) for each in (x, w, centres, thetas, weights)]
    expected = reference.compete(*wide([x, w, centres, thetas, weights]), *options)
    for found, exact in zip(COMPETE(backend, *tensors, *options), expected, strict=True):
        assert_close(found, exact, f"seed {seed}, size {size}, options {options}")


def check_map_step(seed):
    """Hold the kernel of a shared map's whole step to the loop on stored votes. Soft winners have no ties."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    batch, count, child_dim, parents, dim = sizes(draw)
    winners = draw.choice(["softmax", "tanh", "hard" if batch * count < 40 else "softmax"])
    options = {name: draw.random() < 0.3 for name in ("radical", "use_win_ratio", "use_similarity")}
    options |= {"iterations": draw.randint(1, 3), "lr": draw.choice([1.0, 0.3]), "winners": winners}
    router = SOMRouting(
        parents, dim, parent_norm=draw.choice(NORMS[2:]), vote_norm=draw.choice(NORMS), **options
    )
    votes = (
        SharedVotes(count, child_dim, 2, dim)
        if draw.random() < 0.3
        else ReducedVotes(count, child_dim, parents, dim)
    )
    layer, x = CapsuleLayer(votes, router, backend="cpp"), torch.randn(batch, count, child_dim) * count**0.5
    mask = torch.rand(batch, count) < 0.8 if draw.random() < 0.4 else None
    exact = copy.deepcopy(layer).double()
    exact.backend = "reference"
    layer(x, mask), exact(x.double(), mask)
    torch.testing.assert_close(router.parents.double(), exact.routing.parents, rtol=0, atol=2e-3)
    torch.testing.assert_close(router.win_counts, exact.routing.win_counts, rtol=0, atol=winners != "hard")
    assert router._updates == 1


def check_norm(seed, backend="cpp", device="cpu"):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    norm = draw.choice(["squash", "tanh", "unit", "length"])
    x = torch.randn(draw.choice([1, 5, 16, 37, 3000]), draw.choice([1, 2, 3, 4, 7, 8, 12, 16, 17, 70]))
    x = (x + x.sign() * 0.5) * draw.choice([0.1, 1, 30])
    x[3:4] = 0
    grad = torch.randn(x.shape[:1] if norm == "length" else x.shape)
    expected = results(norms.resize, [x.double(), norm], [0], [grad])
    found = results(functools.partial(RESIZE, backend), [x.to(device), norm], [0], [grad])
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, f"seed {seed}, {norm} of {tuple(x.shape)}")


def check_nearest(seed, form=nearest.by_cpp, size=None):
    """Whole numbers have many ties and exact distances, so the indices must be the reference's own."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, dim, nodes = size or (
        draw.choice([1, 2, 11, 24, 49, 140, 140]),
        draw.choice([1, 2, 3, 4, 5, 8, 16, 17, 70]),
        draw.choice([1, 2, 7, 16, 33, 70, 129, 200]),
    )
    dtype, towns = draw.choice([torch.float32, torch.float64]), draw.choice([1, 1, 2])

    def rows(length):
        town = torch.randint(towns, (length, 1), generator=generator)
        return (torch.randint(-4, 5, (length, dim), generator=generator) + 5000 * town - 700).to(dtype)

    x, c = rows(count), rows(nodes)
    metric, gaps = draw.choice(["euclidean"] * 3 + ["manhattan"]), draw.random() < 0.2
    if gaps:
        x[torch.rand(x.shape, generator=generator) < 0.2] = torch.nan
    if draw.random() < 0.3:
        draw.choice([x, c])[0, -1] = draw.choice([torch.nan, torch.inf, -torch.inf])
    # Distances between towns are rounded, so a point is asked only for as many nodes as its own has.
    own = (c[:, 0] > 0).sum().item()
    if towns > 1 and min(own, nodes - own) < 6:
        x, c = (x + 704) % 5000, (c + 704) % 5000
    arguments = min(nodes, draw.choice([1, 1, 2, 5])), metric, gaps
    expected = nearest.reference(x.double(), c.double(), *arguments)
    assert torch.equal(form(x, c, *arguments)[0], expected), (seed, x.shape, c.shape, dtype, arguments)
