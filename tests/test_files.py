import errno
import os
import stat

import pytest

from somcaps._files import clear_leftovers, write_atomically


@pytest.mark.parametrize("name", ["mon modèle.pt", "x" * 255], ids=["accents", "longest"])
def test_it_creates_and_replaces(tmp_path, name):
    for data in (b"first version", b"second", b""):
        write_atomically(tmp_path / name, data)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]
        assert (tmp_path / name).exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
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


@pytest.mark.parametrize(("locked", "removed"), [(False, {"old"}), (True, {"old", "new", "released"})])
def test_only_our_own_abandoned_files_are_cleared(tmp_path, locked, removed):
    names = {"old": f".somcaps-{'a' * 32}.tmp", "new": f".somcaps-{'b' * 32}.tmp"}
    names |= {"released": f".{'c' * 32}.tmp", "theirs": ".notes.tmp"}
    for kind, name in names.items():
        (tmp_path / name).touch()
        if kind != "new":
            os.utime(tmp_path / name, (0, 0))
    clear_leftovers(tmp_path, locked=locked)
    assert {kind for kind, name in names.items() if not (tmp_path / name).exists()} == removed
