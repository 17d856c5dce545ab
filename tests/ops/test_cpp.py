"""The C++ kernels: their values on every instruction set, and what they must not cost the process."""

import os
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from somcaps.ops import cpp, dispatch, library, toolchain
from somcaps.ops.rule import SoftRule
from tests.conftest import ROOT, needs_cpp
from tests.contract.support import assert_near, assert_same
from tests.ops import draws

pytestmark = needs_cpp


@pytest.fixture(params=library.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(library, "current", library.Library(request.param))


@pytest.fixture
def threads(monkeypatch):
    """Cut the work for this many threads, without changing torch's pool under the other tests."""

    def use(count):
        monkeypatch.setattr(library, "_fork", None)
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)

    return use


def usual():
    x, w = draws.factors(24, 130, 8, 10, 16)
    return x, w, torch.randn(24, 10, 16), None, None, None, None, SoftRule(2, "unit")


def both_passes(arguments):
    *found, trail, sums = cpp.iterate(*arguments)
    return found, cpp.iterate_backward(found, [True] * 3 + [False] * 3, [trail, sums], *arguments)


@pytest.mark.parametrize("offset", [-500.0, 0.0, 500.0])
def test_shares_keep_their_digits_however_small_and_wherever_the_logits_lie(instruction_set, offset):
    logits = offset - torch.tensor([[0.0, 1.0, 10.0, 30.0, 75.0]])
    x, w = draws.factors(1, 1, 3, 5, 2)
    mass = cpp.iterate(
        0 * x, w, torch.zeros(5, 2), None, logits, None, None, SoftRule(1, metric="euclidean")
    )[1]
    torch.testing.assert_close(mass, logits.softmax(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("held", [0, 2**20], ids=["formed again", "held"])
def test_the_rule_equals_the_reference(instruction_set, held, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_HELD", held)
    for seed in range(held, held + 100):
        draws.check_rule(seed)
    for seed, size in enumerate([(3, 20, 1, 4, 5), (3, 20, 5, 4, 1), (1, 1, 1, 1, 1)] * 4):
        draws.check_rule(seed, size)


def test_the_competition_and_the_norms_equal_the_reference(instruction_set):
    for seed in range(80):
        draws.check_competition(seed)
        draws.check_norm(seed)
        draws.check_map_step(seed)


@pytest.mark.slow
@pytest.mark.parametrize("size", draws.LARGE, ids=str)
def test_every_blocking_on_several_threads(size, threads):
    for count in (1, 2, 5):
        threads(count)
        draws.check_rule(count + size[0], size)
    draws.check_competition(size[0], size)


@pytest.mark.slow
def test_every_output_is_written_when_threads_split_the_batch(instruction_set, threads, monkeypatch):
    threads(3)
    empty = library.empty
    # Memory fresh from the system is zero, which would hide a sum into an array that was never written.
    monkeypatch.setattr(library, "empty", lambda *shape: empty(*shape).fill_(torch.nan))
    for seed in range(6):
        draws.check_rule(seed, (600, 3, 16, 9, 8))  # too few children to share out


def test_threads_add_up_in_a_fixed_order_and_callers_may_be_threads(threads):
    threads(3)
    arguments = usual()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(both_passes, [arguments] * 9)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_number_shows_in_its_own_sample_alone(bad, instruction_set):
    arguments = usual()
    clean = cpp.iterate(*arguments)[0]
    arguments[0][3, 129, 7] = bad
    won = cpp.iterate(*arguments)[0]
    assert not won[3].isfinite().any()
    assert_same(won[4:], clean[4:])
    assert_same(won[:3], clean[:3])


def test_subnormals_survive_loading_and_running():
    both_passes(usual())
    assert torch.tensor(1e-40) * 2 > 0
    assert 5e-324 * len(sys.argv[:1]) > 0


@pytest.mark.parametrize("norm", [None, "squash"])
def test_what_is_kept_is_written_whole(norm, instruction_set, monkeypatch):
    monkeypatch.setattr(library, "empty", lambda shape: torch.full((1,), torch.nan).repeat(shape))
    found = cpp.iterate(*draws.factors(3, 5, 4, 2, 6), None, None, None, None, norm, SoftRule(3, "squash"))
    assert all(each.numel() > 0 and each.isfinite().all() for each in found)


def test_held_votes_that_have_moved_off_their_alignment_are_formed_again():
    arguments = usual()
    *found, trail, held = cpp.iterate(*arguments)
    shifted = torch.cat([held[:1], held])[1:]
    by_held, anew = (
        cpp.iterate_backward(found, [True] * 3 + [False], [trail, x], *arguments) for x in (held, shifted)
    )
    assert held.numel() > 0
    for one, other in zip(by_held[:3], anew[:3], strict=True):
        assert_near(one / other.abs().max(), other / other.abs().max(), 1e-4)


def test_strided_inputs_are_copied():
    x, w, c, *rest = usual()
    strided = x.mT.contiguous().mT, w.repeat_interleave(2, 0)[::2], c[:1].expand_as(c)
    assert_same(both_passes((*strided, *rest)), both_passes((x, w, strided[2].contiguous(), *rest)))


@pytest.mark.parametrize(
    ("index", "spoil", "name"),
    [
        (0, lambda x: x.double(), "x"),
        (0, lambda x: x.to("meta"), "x"),
        (0, lambda x: x[:0], "x"),
        (1, lambda w: w[:, :, 1:], "w"),
        (2, lambda c: c[1:], "c"),
        (2, lambda c: c[0, 1:], "c"),
        (4, lambda _: torch.zeros(24, 9), "bias"),
        (3, lambda _: torch.ones(24, 130, dtype=torch.bool), "weights"),
    ],
)
def test_no_pointer_is_passed_unchecked(index, spoil, name):
    arguments = list(usual())
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=f"^{name} must be a CPU tensor of torch.float32 and shape"):
        cpp.iterate(*arguments)


FORK = """
import os, signal, sys, torch
from tests.ops.test_cpp import cpp, usual
torch.set_num_threads(2)
arguments = usual()
torch.ones(10**6).sum()
threads = len(os.listdir("/proc/self/task"))
expected = cpp.iterate(*arguments)[0].tolist()
if len(os.listdir("/proc/self/task")) != threads:
    sys.exit("the kernels keep threads beside torch's")
if os.fork() == 0:
    signal.alarm(60)
    torch.set_num_threads(2)  # LLVM's runtime forgets it
    os._exit(cpp.iterate(*arguments)[0].tolist() != expected)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_torchs_threads_are_used_and_a_forked_child_does_not_wait_for_them():
    subprocess.run([sys.executable, "-c", FORK], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_a_preloaded_openmp_runtime_is_the_one_that_is_used(tmp_path):
    source, runtime = tmp_path / "runtime.cpp", tmp_path / "runtime.so"
    source.write_text('extern "C" void GOMP_parallel(void (*f)(void*), void* x) { f(x); }', encoding="utf-8")
    subprocess.run([*toolchain.find_compiler(), "-shared", "-fPIC", source, "-o", runtime], check=True)
    code = f"""
import ctypes
from somcaps.ops import library
assert library._fork == ctypes.cast(ctypes.CDLL({str(runtime)!r}).GOMP_parallel, ctypes.c_void_p).value
"""
    preloaded = os.environ | {"LD_PRELOAD": str(runtime)}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=preloaded, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names in an ELF file")
def test_neither_torch_nor_python_nor_openmp_is_linked():
    binary = (library.FOLDER / toolchain.library_name("baseline")).read_bytes()
    linked = [
        name for name in (b"libc.so", b"libtorch", b"libpython", b"libgomp", b"libomp") if name in binary
    ]
    assert linked == [b"libc.so"]


def test_the_processor_decides_the_instruction_set(monkeypatch):
    for reported, expected in {"AVX2": "avx2", "DEFAULT": "baseline", "SVE256": "baseline"}.items():
        if expected in library.instruction_sets():
            with monkeypatch.context() as patch:
                patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=reported: name)
                assert library.load()[0].instruction_set == expected


def test_no_library_passes_for_a_python_module():
    assert all(module.name.isidentifier() for module in pkgutil.iter_modules([str(library.FOLDER)]))


def test_kernels_of_other_sources_are_not_loaded(monkeypatch):
    monkeypatch.setattr(toolchain, "fingerprint", lambda: "other")
    assert library.load() == (
        None,
        "the C++ kernels did not load: they were built from other sources; install somcaps again",
    )


def test_without_a_compiler_the_build_leaves_its_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    (problem,) = toolchain.build(tmp_path)
    assert problem.startswith("no C++ compiler was found")
    assert library.load(tmp_path) == (None, f"the C++ kernels were not built: {problem}")
