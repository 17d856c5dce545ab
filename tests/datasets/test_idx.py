import gzip
import hashlib
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from somcaps.datasets import DataError, _idx, _reading

from .support import header, idx


def fuzz(test):
    options = settings(
        max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return seed(0)(options(test))


def reference(content, axes):
    """Return the shape and the values of a well-formed file, or None."""
    start = 4 + 4 * axes
    shape = tuple(int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4))
    if content[:4] == bytes([0, 0, 8, axes]) and len(content) - start == math.prod(shape) > 0:
        return shape, content[start:]
    return None


def read(path, content, axes):
    """Return the same from the reader, which may fail only with one line that names the file."""
    path.write_bytes(content)
    try:
        array = _idx.read_idx(path, axes)
    except DataError as error:
        message = str(error)
    else:
        return array.shape, array.tobytes()
    assert message.startswith(f"{path}: ")
    assert message.isprintable()
    return None


@st.composite
def well_formed(draw):
    axes = draw(st.sampled_from([1, 3]))
    shape = draw(st.lists(st.integers(1, 4), min_size=axes, max_size=axes))
    return header(*shape) + draw(st.binary(min_size=math.prod(shape), max_size=math.prod(shape))), axes


@st.composite
def damaged(draw, content):
    at, junk = draw(st.integers(0, len(content))), draw(st.binary(min_size=1, max_size=4))
    before, after = content[:at], content[at:]
    choices = [before + junk + after[len(junk) :], before, before + junk + after, before + after[1:]]
    return draw(st.sampled_from(choices))


@pytest.mark.slow
@fuzz
@given(well_formed(), st.booleans(), st.data())
def test_damaged_content_is_judged_as_the_reference_judges_it(tmp_path, file, gzipped, data):
    content, axes = file
    pack = gzip.compress if gzipped else bytes
    assert reference(content, axes)
    assert read(tmp_path / "file", pack(content), axes) == reference(content, axes)
    content = data.draw(damaged(content))
    assert read(tmp_path / "file", pack(content), axes) == reference(content, axes)


@pytest.mark.slow
@fuzz
@given(well_formed(), st.data())
def test_a_damaged_gzip_stream_never_gives_wrong_values(tmp_path, file, data):
    content, axes = file
    packed = data.draw(damaged(gzip.compress(content, mtime=0)))
    assert read(tmp_path / "file", packed, axes) in (None, reference(content, axes))


@pytest.mark.slow
@fuzz
@given(st.lists(st.integers(0, 2) | st.integers(0, 2**32 - 1), max_size=4), st.binary(max_size=8))
def test_any_header(tmp_path, shape, values):
    content = header(*shape) + values
    for axes in (1, 3):
        assert read(tmp_path / "file", content, axes) == reference(content, axes)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_is_measured_and_then_read_in_chunks(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(_idx, "_TRUSTED_BYTES", 10)
    monkeypatch.setattr(_reading, "CHUNK_BYTES", 7)
    content = idx(np.arange(60).reshape(3, 4, 5))
    assert read(tmp_path / "file", pack(content), 3) == ((3, 4, 5), bytes(range(60)))
    assert _idx.checksum(_idx.read_idx(tmp_path / "file", 3)) == hashlib.sha256(content).hexdigest()


def test_the_size_limit_is_256_mebibytes(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(header(256, 1024, 1024))
    with pytest.raises(DataError, match="cut short"):
        _idx.read_idx(path, 3)
    path.write_bytes(header(1, 1, 2**28 + 1))
    with pytest.raises(DataError, match="over the limit"):
        _idx.read_idx(path, 3)
