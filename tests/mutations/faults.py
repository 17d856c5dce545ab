"""Plausible mistakes in the readers, the routing rules and the kernels, and the tests that must catch them.

To add one, give its description, a piece of the source that occurs once, and what to put in its place.
"""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    #: Under somcaps/.
    file: str
    #: Patterns of files under tests/, without ".py", the nearest first.
    tests: str
    what: str
    old: str
    new: str
    #: How the names of the tests that must catch it start, after "test_". By default any test of the files may.
    names: str = ""

    def __str__(self):
        return f"{self.file}: {self.what}"

    def path(self, tree):
        return tree / "somcaps" / self.file

    def applied(self, tree):
        """Return the source with the fault in it."""
        source = self.path(tree).read_text(encoding="utf-8")
        if (count := source.count(self.old)) != 1:
            raise LookupError(f"{self}: {self.old!r} occurs {count} times; update tests/mutations/faults.py")
        return source.replace(self.old, self.new)

    def test_files(self, tree):
        found = {pattern: sorted(tree.glob(f"tests/{pattern}.py")) for pattern in self.tests.split()}
        if missing := [pattern for pattern, paths in found.items() if not paths]:
            raise LookupError(f"{self}: no test file matches {missing}")
        return list(dict.fromkeys(str(path.relative_to(tree)) for paths in found.values() for path in paths))


def faults(file, tests, *changes):
    return [Fault(file, tests, *change) for change in changes]


def reader(name, nearest, *changes):
    return faults(f"datasets/{name}.py", f"datasets/test_{nearest} datasets/test_*", *changes)


SOM = "functional/test_som routing/test_map_guards routing/test_golden routing/test_som"
PEERS = "routing/test_peers routing/test_em routing/test_dynamic routing/test_vmf"
WEIGHTS = "routing/test_base contract/test_weights"
BLOCKED = "ops/test_blocked ops/test_registration votes/test_votes"
GPU = "gpu/test_kernels"
CPP = "ops/test_cpp functional/test_norms votes/test_votes ops/test_accuracy"

# fmt: off
# ruff: noqa: E501
FAULTS = [
    *reader("_idx", "bad_files",
        ("bytes after the last image go unnoticed", "read_up_to(stream, size + 1)", "read_up_to(stream, size)"),
        ("so they do in a streamed file", "count * size + len(stream.read(1))", "count * size"),
        ("a streamed image has its sides swapped", ".reshape(height, width)", ".reshape(width, height)"),
        ("images of no width pass", "if 0 in shape:", "if shape[0] == 0:"),
    ),
    *reader("_reading", "bad_files",
        ("label 10 of 10 classes passes", "labels.max() >= len(entry.classes)", "labels.max() > len(entry.classes)"),
        ("a negative label passes", " or labels.min() < 0:", ":"),
        ("a web page with a byte order mark is not known", '.removeprefix(b"\\xef\\xbb\\xbf")', ""),
    ),
    *reader("_cifar", "cifar",
        ("a pickle in Fortran order is scrambled", 'order="F" if fortran else "C"', 'order="C"'),
        ("signed pixels pass", 'dtype.arguments[0] != "u1" or ', ""),
        ("the fifth batch is dropped", "(batches[:-1], ", "(batches[:4], "),
        ("pickles are preferred to the binary files", "if pickled and not binary else", "if pickled else"),
    ),
    *reader("_mnist", "loading", ("one published file makes the set canonical", "checksums == entry.checksums", "checksums[0] == entry.checksums[0]")),
    *reader("_cache", "download", ("a flipped pixel in the cache is served", "if dataset.canonical:", "if dataset:")),
    *reader("_download", "download", ("a failed mirror stays first", "mirrors.append(mirrors.pop(0))", "pass")),
    *reader("_smallnorb", "packed",
        ("a file that is too long passes", "read_up_to(stream, size + 1)", "read_up_to(stream, size)"),
        ("the test split gets the training viewpoints", "SMALLNORB.files[at].replace", "SMALLNORB.files[0].replace"),
    ),
    *reader("_multimnist", "multimnist", ("a pair may share a class", "second >= start", "second > start")),
    *reader("_own/arrays", "packed",
        ("a label with two ones passes as one-hot", "np.count_nonzero(values) == 1 == values.max()", "values.max() == 1"),
        ("label -1 is the last class", "0 <= index < len(classes)", "index < len(classes)"),
    ),
    *reader("_own/levels", "packed",
        ("float pixels are rounded down", "np.rint(above", "np.floor(above"),
        ("wide integers of 8 bits turn black", "(values.itemsize == 2 or high > 255)", "True"),
        ("what lies outside a range wraps around", ".clip(0, 255)", ""),
    ),
    *reader("_own/viewing", "depths",
        ("transparency is over black", 'image.size, "white")', 'image.size, "black")'),
        ("white-is-zero comes out negative", "255 - pixels if", "pixels if"),
        ("a grey profile is dropped", '"L" if greys', '"RGB" if greys'),
    ),
    *reader("_own/cells", "tables",
        ("Excel's text is read as Latin-1", '"windows-1252"', '"latin-1"'),
        ("an open quote swallows the other rows", "skipinitialspace=True, strict=True", "skipinitialspace=True"),
    ),
    *reader("_own/folders", "folders", ("files come in the system's order", "found.sort()", "pass")),
    *reader("_own/npz", "packed", ("an array in Fortran order is scrambled", 'order="F" if self.fortran else "C"', 'order="C"')),
    *reader("_own/packed", "packed",
        ("EMNIST's tables stay transposed", "pixels.transpose(0, 2, 1) if _is_transposed(path) else pixels", "pixels"),
        ("a pixel is taken for a label that stands last", "(named or others or filled)[0]", "(named or filled)[0]"),
        ("a fraction passes as a pixel", " & (pixels == np.rint(pixels))", ""),
    ),
    *reader("_own/tables", "tables",
        ("the order of rows decides that of the images", "(each.label, clean(each.name))", "each.label"),
        ("a row does not prefer its own split's file", "ranked[parts == given, own_split,", "ranked[parts == given, False,"),
    ),
    *reader("_own/pictures", "pictures",
        ("arrays are resized by another filter", "fromarray(plane).resize(size, Image.Resampling.BICUBIC)", "fromarray(plane).resize(size, Image.Resampling.BILINEAR)"),
    ),
    *faults("training/rows.py", "datasets/test_pictures", ("a selection of a selection forgets the first", "selection._chosen = self._numbers()[", "selection._chosen = np.arange(self._count)[")),
    *faults("training/decoding.py", "datasets/test_pictures", ("a long run of images comes out of order", "                yield from pending.popleft()", "                yield from pending.pop()")),
    *faults("training/state.py", "training/test_watching",
        ("the best weights follow the model", "tensor.clone()", "tensor"),
        ("patience lasts an epoch too long", "done - best >= patience", "done - best > patience"),
    ),
    *faults("training/run.py", "training/test_watching", ("the test split is watched", "validates=VALIDATION in scored", "validates=True")),
    *faults("training/augment.py", "training/test_devices", ("a step draws on the host", "torch.rand(batch, 1, 1, 1, device=device)", "torch.rand(batch, 1, 1, 1).to(device)")),

    *faults("routing/som.py", SOM,
        ("the win ratio forgets earlier iterations", "wins = wins + ranks", "wins = ranks"),
        ("tanh wins are counted with their sign", '(firsts + count) / 2 if contest.winners == "tanh" else firsts', "firsts"),
        ("only the last iteration is guarded", "torch.maximum(peak, moved.abs().amax())", "moved.abs().amax()"),
        ("assignments ignore the vote norm", "self._prepare(votes).ranking(", "votes.ranking("),
        ("scores come from the map before its step", "parents = som_routing(", "som_routing("),
    ),
    *faults("routing/som_rule.py", f"{SOM} {WEIGHTS}", ("a mean ignores the weights", "votes.mask is None and votes.weights is None", "votes.mask is None")),
    *faults("ops/update.py", f"{SOM} {WEIGHTS}",
        ("soft wins are rounded down", "wins.round().long()", "wins.long()"),
        ("a skipped update counts its wins", "torch.where(sound, wins, 0.0)", "wins"),
        ("a map that starts huge may never move", "torch.maximum(limit, start.abs().amax())", "limit"),
        ("absent parents share in the win ratio", "wins / divisor(count), -torch.inf", "wins / divisor(count), 0.0"),
        ("a radical step is not averaged over iterations", "(parents * (iterations - 1) + rate * won) / iterations", "rate * won"),
        ("weights that add up to under 1 count as 1", "total + (total == 0)", "total.clamp_min(1)"),
    ),
    *faults("ops/winners.py", SOM,
        ("ties go to the last parent", "torch.arange(similarity.shape[-1], 0, -1,", "torch.arange(1, similarity.shape[-1] + 1,"),
        ("a winner is zeroed in place of removed", "masks[-1].bool(), -torch.inf)", "masks[-1].bool(), 0.0)"),
    ),
    *faults("routing/per_sample.py", "routing/test_per_sample",
        ("each iteration starts from the last, not the map", "rule.move(start, parents, won, mass)", "rule.move(parents, parents, won, mass)"),
        ("the literal rule's assignments are one step late", "self.iterations - 1", "self.iterations"),
    ),
    *faults("routing/dynamic.py", "routing/test_dynamic",
        ("the logits are replaced, not added up", "accumulate=True", "accumulate=False"),
        ("votes take the last rows of the starting logits", "logits[: votes.shape[1]]", "logits[-votes.shape[1] :]"),
        ("learnt logits get a gradient under detach", "logits.detach() if self.detach else logits", "logits"),
    ),
    *faults("routing/em.py", PEERS,
        ("the temperature has no schedule", " * (step / em.iterations)", ""),
        ("rounding can make a variance negative", "(square - mean.square()).clamp_min(0)", "(square - mean.square())"),
    ),
    *faults("routing/kmeans.py", PEERS, ("the cosine is always taken", "cosine=cosine", "cosine=True")),
    *faults("routing/vmf.py", "routing/test_vmf", ("kappa is ignored", "sharpness=kappa", "sharpness=1.0")),
    *faults("routing/attention.py", PEERS, ("logits are scaled by the parents, not the dims", "math.sqrt(self.dim)", "math.sqrt(self.num_parents)")),
    *faults("routing/weighting.py", WEIGHTS, ("a masked child's weight is checked and counted", "zero_absent(weights.to(votes.dtype), votes.mask)", "weights.to(votes.dtype)")),

    *faults("ops/blocked.py", BLOCKED,
        ("the parents' gradient keeps only the last block", "beta=min(index, 1)", "beta=0"),
        ("two gradients share one scratch tensor", "2 if needs[0] and needs[2] else 1", "1"),
        ("a squared length's gradient lacks its 2", "mul_(2 * grads[0]", "mul_(grads[0]"),
    ),
    *faults("ops/dispatch.py", BLOCKED, ("a short last block is dropped", "range(0, count, step)", "range(0, max(1, count - step + 1), step)")),
    *faults("ops/registration.py", BLOCKED, ("autocast reaches the kernels", "with no_autocast(saved[0].device):", "if True:")),
    *faults("ops/pairs.py", "routing/test_lattice", ("distances cancel in float32", "points.double(), nodes.double()", "points, nodes")),
    *faults("ops/formed.py", "gpu/test_launches", ("each block replaces the matrices' gradient", "if by_matrices is None else by_matrices.baddbmm_(x.mT, by_votes)", "")),
    *faults("functional/lattice.py", "routing/test_lattice maps/test_measures",
        ("the neighbourhood is too narrow", "(gaps / radius).square() / 2", "(gaps / radius).square()"),
        ("odd rows reach as the even ones do", "gaps + 0.5]) - odd / 2", "gaps + 0.5])"),
        ("diagonal nodes are no neighbours", "square() < 2.5", "square() < 1.5"),
        ("only the columns wrap", "down[:, None] - down, rows, wrap)", "down[:, None] - down, rows, False)"),
    ),
    *faults("routing/som.py", "routing/test_lattice",
        ("a neighbour's votes come without their mass", "torch.stack([mass, tallies[1], tallies[2]])", "tallies"),
    ),
    *faults("ops/rule.py", "routing/test_lattice",
        ("a node forgets its start", "else start + scaled(won", "else parents + scaled(won"),
    ),
    *faults("routing/seeded.py", "test_interests",
        ("a start keeps away only from the last one", "torch.minimum(gain, weights * (_NEAR - cosines))", "weights * (_NEAR - cosines)"),
    ),
    *faults("models/interests.py", "test_interests",
        ("padding ages an item", "present.sum(1, keepdim=True) - present.cumsum(1)", "present.shape[1] - (present * 0 + 1).cumsum(1)"),
        ("the largest interest can be dropped", " | (shares == shares.amax(1, keepdim=True))", ""),
    ),
    *faults("maps/_learning.py", "maps/test_fitting maps/test_estimator maps/test_keeping",
        ("only the last chunk counts", "offsets += torch.zeros_like", "offsets[:] = torch.zeros_like"),
        ("a node out of reach is divided by 0", "torch.where(masses > 0, sums / masses, nodes)", "sums / masses"),
        ("a gap pulls toward the winner", "present * weights[:, None])", "torch.ones_like(chunk) * weights[:, None])"),
        ("a stream forgets its rows", "sums + earlier * nodes, masses + earlier", "sums, masses"),
    ),
    *faults("maps/_clusters.py", "maps/test_estimator", ("nodes count alike, whatever their rows", "weights[busy], count", "np.ones(busy.sum()), count")),
    *faults("maps/_points.py", "maps/test_estimator", ("an empty row passes", "missing == self.dim", "missing > self.dim")),
    *faults("maps/_storage.py", "maps/test_keeping", ("a pair comes back as a list", '"tuple": tuple', '"tuple": list')),
    *faults("plots/page.py", "maps/test_page", ("text can end the script", '.replace("<", ', '.replace("<<", ')),
    *faults("maps/starting.py", "maps/test_starting",
        ("an untrained map is all idle", " & wins.any()", ""),
        ("a revived node is too short to win", "found = found * length(nodes[~idle]).max()", "found = found * 1e-3"),
    ),
    *faults("ops/csrc/compete.h", CPP,
        ("all tied parents win", "weight = select(best, Vec{}, weight);", ""),
        ("a lone theta is taken to be 1", "const float theta = call.thetas[0];", "const float theta = 1;"),
        ("ranks start from a similarity of 0", "Vec peak = splat(-__builtin_inff());", "Vec peak{};"),
    ),
    *faults("ops/csrc/curves.h", CPP,
        ("the softmax underflows if all logits are far below 0", "peaks[b] = splat(-FLT_MAX)", "peaks[b] = Vec{}"),
        ("tanh's series has a wrong term", "-17.0f / 315", "17.0f / 315"),
        ("a huge vector's square overflows", "select(n > 1e9f, splat(1e9f), n)", "n"),
    ),
    *faults("ops/csrc/nearest.h", "ops/test_nearest",
        ("products are always trusted", "if (ranking.last() < list.bound(n)) continue;", "continue;"),
        ("the bound ignores rounding", "shrink(1 - float(D + 8) * 0x1p-23f)", "shrink(1)"),
        ("the last of equal nodes wins", "node > found[rank]", "node < found[rank]"),
    ),
    *faults("ops/nearest.py", "ops/test_nearest",
        ("the first products decide", "lowest(costs, min(ranks, self.size))", "lowest(rough, min(ranks, self.size))"),
        ("a group's padding can win", "value=torch.nan)", "value=0.0)"),
    ),
    *faults("ops/csrc/simd.h", CPP, ("the exponential drops shares of 1e-9", "twos < -115.0f", "twos < -29.0f")),
    *faults("ops/csrc/rule.h", CPP,
        ("parents that accumulate pass no gradient to earlier steps", "r.write(later, r.g, step + 2 < call.steps)", "r.write(later, r.g)"),
        ("the start gets no gradient through the moves", "if (call.steps > 1) r.read(r.g, anchored())", "if (false) r.read(r.g, anchored())"),
    ),
    *faults("ops/csrc/couplings.h", CPP, ("only the last step gives the weights a gradient", "1, step > 0)", "1, false)")),
    *faults("ops/csrc/pass.h", CPP, ("the terms after the fourth replace the first", "add_terms<count, true>", "add_terms<count, false>")),
    *faults("ops/codebook.py", "layers/test_quantizer",
        ("a code also takes its own features by error", "own + (spread(by_error) - by_error)", "own + spread(by_error)"),
        ("the neighbours' pull depends on the scale", "by_error / mean_error.clamp_min(tiny)", "by_error"),
        ("a dead code joins the neighbour that fits best", ".argmax(1, keepdim=True)", ".argmin(1, keepdim=True)"),
        ("reviving stops at a joined edge", "places % size if wrap", "places % size if False"),
    ),
    *faults("layers/quantizer.py", "layers/test_quantizer",
        ("masked features move a code", "present = mask.reshape(-1).to(codebook.dtype)", "pass"),
        ("a small batch counts as a whole step", "+ self.decay) ** share.clamp_max(1)", "+ self.decay)"),
        ("a large batch hurries the schedule", "count.clamp_max(self._full_step)", "count"),
        ("a load starts the schedule again", "            self._start_counts()  #", "            self.clock.zero_()  #"),
        ("no code is revived", "_PATIENCE = 16", "_PATIENCE = 10**9"),
    ),
    Fault("routing/per_sample.py", "routing/test_per_sample", "a learnt start gets no gradient", "self.parents.to(votes.dtype, copy=True)", "self.parents.detach().to(votes.dtype, copy=True)"),
    Fault("layers/quantizer.py", "contract/test_state", "a NaN reaches the codebook", "taken = finite & (count > 0)", "taken = count > 0", "a_bad_value"),
    Fault("layers/quantizer.py", "routing/test_sync", "each process learns alone", "if self.sync:", "if False:", "a_codebook"),
    *faults("ops/gpu/kernels/products.py", GPU,
        ("an earlier parent's odds are not rescaled", "total * tl.exp(top - peak) +", "total +"),
        ("a logit's gradient meets the wrong step's parents", "(index - steps + skipped) * rows", "(index - steps) * rows"),
    ),
    *faults("ops/gpu/kernels/maps.py", GPU,
        ("padding competes as a parent", "tl.where(real, similarity, -INF)", "similarity"),
        ("the fused update keeps a NaN", "tl.where(moved == moved, tl.abs(moved), INF)", "tl.where(moved == moved, tl.abs(moved), 0.0)"),
    ),
    *faults("ops/gpu/kernels/rows.py", GPU, ("tanh's series has a wrong term", "(2 / 15 +", "(-2 / 15 +")),
    *faults("ops/gpu/trust.py", GPU, ("a wrong gradient passes the check", "zip(by_kernels, by_reference", "zip(by_kernels[:1], by_reference")),
]
# fmt: on
