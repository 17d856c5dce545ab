"""A picture gives the same pixels however it was saved."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from somcaps.datasets import DataError
from somcaps.datasets._own.arrays import from_memory
from somcaps.datasets._own.pictures import fitted
from somcaps.datasets._own.types import Example
from somcaps.training.decoding import decode, natural_shape
from somcaps.training.rows import Rows
from tests.datasets.pictures import picture
from tests.datasets.support import allocating_under

SHAPE = (3, 10, 12)
COLOUR = picture().quantize(16).convert("RGB")
GREY = COLOUR.convert("L")


def pixels(image):
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def saved(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return fitted(tmp_path / name, SHAPE)


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        *(("RGB", name, {}) for name in ("a.png", "a.bmp", "a.tif", "a.ppm")),
        ("RGB", "a.webp", {"lossless": True}),
        ("RGB", "really-a-png.JPG", {"format": "PNG"}),
        ("RGB", "a.png", {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}),
        ("RGB", "a.png", {"icc_profile": b"not a profile", "exif": b"Exif\0\0nonsense"}),
        ("RGBA", "a.png", {}),
        ("CMYK", "a.tif", {}),
        ("P", "a.png", {}),
        ("P", "a.gif", {}),
    ],
)
def test_every_lossless_form_gives_the_same_pixels(tmp_path, mode, name, options):
    image = COLOUR.quantize(16) if mode == "P" else COLOUR.convert(mode)
    assert np.array_equal(saved(tmp_path, image, name, **options), pixels(COLOUR))


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (GREY, "a.png"),
        (GREY.convert("LA"), "a.png"),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "a.png"),
        (Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")), "a.tif"),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "a.tif"),
    ],
    ids=["8", "alpha", "16", "16-big-endian", "float"],
)
def test_grey_of_every_depth_gives_the_same_pixels(tmp_path, image, name):
    assert np.array_equal(saved(tmp_path, image, name), pixels(GREY))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_differs_only_by_its_loss(tmp_path, mode):
    found = saved(tmp_path, COLOUR.convert(mode), "a.jpeg", quality=100, subsampling=0)
    assert np.abs(found.astype(int) - pixels(COLOUR)).max() <= 4


TURNS = Image.Transpose
STORED = {
    2: TURNS.FLIP_LEFT_RIGHT,
    3: TURNS.ROTATE_180,
    5: TURNS.TRANSPOSE,
    6: TURNS.ROTATE_90,
    8: TURNS.ROTATE_270,
}


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("tag", STORED)
def test_the_exif_tag_turns_it_upright(tmp_path, tag, name):
    exif = Image.Exif()
    exif[0x0112] = tag
    options = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {}
    found = saved(tmp_path, COLOUR.transpose(STORED[tag]), name, exif=exif, **options)
    assert np.abs(found.astype(int) - pixels(COLOUR)).max() <= (4 if options else 0)


def test_what_is_transparent_is_white_whatever_lies_under_it(tmp_path):
    clear = COLOUR.convert("RGBA")
    clear.putalpha(0)
    assert (saved(tmp_path, clear, "a.png") == 255).all()
    assert (saved(tmp_path, Image.new("P", (12, 10)), "b.png", transparency=0) == 255).all()


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile under another name, with red and blue exchanged.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    found = saved(tmp_path, COLOUR, "a.png", icc_profile=swapped)
    assert np.abs(found.astype(int) - pixels(COLOUR)[::-1]).max() <= 1


def test_an_array_is_resized_as_its_file_is():
    for shape in ((3, 7, 20), (1, 5, 5)):
        assert np.array_equal(fitted(pixels(COLOUR), shape), fitted(COLOUR, shape))


def claiming(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    start = chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + start + chunk(b"IDAT", zlib.compress(bytes(10**5))) + chunk(b"IEND", b"")


def test_every_unreadable_file_is_listed_with_its_cause(tmp_path):
    jpeg = io.BytesIO()
    picture(size=(64, 64)).save(jpeg, "JPEG")
    files = {
        "empty.jpg": (b"", "empty"),
        "cut.jpg": (jpeg.getvalue()[:-500], "truncated"),
        "page.jpg": (b"<!DOCTYPE html>", "web page"),
        "script.png": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "format that is not read"),
        "large.png": (claiming(12_000, 12_000), "over the limit of 120,000,000 pixels"),
        "bomb.png": (claiming(90_000, 90_000), "over the limit of 120,000,000 pixels"),
        "good.jpg": (jpeg.getvalue(), None),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    found = decode([Example(name, tmp_path / name, "a") for name in [*files, "absent.png"]], SHAPE)
    assert found.names == ["good.jpg"]
    causes = {name: cause for name, (_, cause) in files.items() if cause} | {"absent.png": "No such file"}
    for line, (name, cause) in zip(found.failures, causes.items(), strict=True):
        assert line.startswith(f"{name}: ")
        assert cause in line


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(1, 2, 0),
        lambda x: x / 255,
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.float32),
        lambda x: (torch.tensor(x) / 255).requires_grad_(),
    ],
    ids=["channels-last", "float", "int64", "uint16", "float-to-255", "tensor"],
)
def test_every_kind_of_array_gives_the_same_pixels(change):
    (example,) = from_memory("x", [change(pixels(COLOUR))], [0], None)[0]
    assert np.array_equal(fitted(example.picture, SHAPE), pixels(COLOUR))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.full((4, 4), -0.5), "no mean taken off"),
        (np.full((4, 4), np.nan), "numbers, got nan"),
        (np.full((4, 4), 300), "from 0 to 255, got 300"),
        (np.zeros(9), r"got \(9,\)"),
        (np.zeros((20, 20, 20)), "at most 16 channels"),
    ],
)
def test_an_array_that_is_no_image_is_refused(image, cause):
    with pytest.raises(DataError, match=cause):
        decode(from_memory("x", [image], [0], None)[0], SHAPE)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(28, 20)] * 2, (3, 20, 28)),
        ([(200, 50)] * 2, (3, 24, 96)),
        ([(30, 20), (10, 25)], (3, 30, 30)),
        ([(300, 200), (10, 25)], (3, 48, 48)),
        ([(1, 1)], (3, 8, 8)),
    ],
)
def test_the_size_to_train_at(sizes, expected):
    assert natural_shape([Example("", picture(size=size), "a") for size in sizes], 48, 8) == expected


def test_rows_are_selected_as_a_tensor_is():
    values, rows, order = torch.randn(9, 2, 3).half(), Rows((2, 3), np.float16), torch.randperm(9)
    for part in values.split(4):
        rows.append(part.numpy())
    assert torch.equal(rows[order][2:8][1::2].read(), values[order][2:8][1::2])
    assert [part.shape for part in rows.split(4)] == [(4, 2, 3), (4, 2, 3), (1, 2, 3)]
    assert rows[5:5].read().shape == (0, 2, 3)


def test_decoding_keeps_the_order_and_does_not_hold_the_pixels():
    examples = (Example("", np.full((3, 128, 128), at % 256, np.uint8), "a") for at in range(1000))
    with allocating_under(12):  # they come to 47 MiB
        found = decode(examples, (3, 128, 128))
    assert found.images[::37].read()[:, 0, 0, 0].tolist() == [at % 256 for at in range(0, 1000, 37)]
