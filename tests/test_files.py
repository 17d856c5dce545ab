import errno
import os
import stat
import subprocess
import sys

import pytest

from somcaps._files import write_atomically

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and signals")


@pytest.mark.parametrize("name", ["mon modèle.pt", "x" * 255], ids=["accents", "longest"])
def test_it_creates_and_replaces(tmp_path, name):
    for data in (b"first version", b"second", b""):
        write_atomically(tmp_path / name, data)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]
        assert (tmp_path / name).exists()


@posix
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_permissions_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_atomically(tmp_path / "file", b"data")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


def test_all_the_bytes_are_synced_while_the_old_file_still_stands(tmp_path, monkeypatch):
    path, seen = tmp_path / "file", []
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file).st_size, path.read_bytes())))
    write_atomically(path, b"newer")
    assert seen == [(5, b"old")]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_keeps_the_old_file_and_leaves_no_litter(tmp_path, monkeypatch, step, error):
    def fail(*args):
        raise error

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    path = tmp_path / "absent" / "file"
    with pytest.raises(FileNotFoundError) as caught:
        write_atomically(path, b"data")
    assert caught.value.filename == str(path)


def test_a_write_in_the_middle_of_another_does_not_mix_with_it(tmp_path, monkeypatch):
    def interrupt(file):
        monkeypatch.undo()
        write_atomically(tmp_path / "file", b"the inner and longer write")

    monkeypatch.setattr(os, "fsync", interrupt)
    write_atomically(tmp_path / "file", b"outer")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"outer"]


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_an_old_file_keeps_its_mode_and_is_private_meanwhile(tmp_path, monkeypatch, mode):
    path, seen = tmp_path / "file", []
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(os.fstat(file).st_mode & 0o077))
    write_atomically(path, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), seen) == (mode, [0])


@posix
def test_a_link_is_written_through_even_before_its_file_exists(tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "latest").symlink_to("versions/1")
    for data in (b"first", b"second"):
        write_atomically(tmp_path / "latest", data)
        assert [path.read_bytes() for path in (tmp_path / "versions").iterdir()] == [data]
    assert (tmp_path / "latest").is_symlink()


@posix
def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", b"data")
        assert reader.read() == b"data"


@posix
def test_the_next_write_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    code = "import os, pathlib, runpy, sys; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    code += "runpy.run_path(sys.argv[1])['write_atomically'](pathlib.Path('other'), b'lost')"
    source = write_atomically.__code__.co_filename
    assert subprocess.run([sys.executable, "-c", code, source], cwd=tmp_path).returncode == -9
    assert b"lost" in [path.read_bytes() for path in tmp_path.iterdir()]
    (tmp_path / ".notes.tmp").touch()
    write_atomically(tmp_path / "file", b"data")
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", "file"]
