"""Every rule for pictures holds at every depth and in every mode, or the file is refused by its cause."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from somcaps.datasets.own import Levels, Unreadable, fitted, reading_pictures
from tests.datasets.pictures import png, profile, tiff

# Thirds, which every depth from 2 bits holds exactly. The last channel serves as alpha.
SCENE = np.random.default_rng(0).integers(4, size=(5, 6, 4)) / 3
CHANNELS = {"grey": [0], "grey+alpha": [0, 3], "colour": [0, 1, 2], "colour+alpha": [0, 1, 2, 3]}


def shown(data, levels=None, size=(5, 6)):
    with reading_pictures():
        return fitted(data, (3, *size), levels).transpose(1, 2, 0).astype(int)


def cross(write, mode, *, keys=(False,)):
    """Yield a file for each way to store the scene, and what a viewer shows of it."""
    for turned, linear, keyed in itertools.product((False, True), (False, True), keys):
        values = SCENE[..., CHANNELS[mode]]
        light = values[..., : 1 if "grey" in mode else 3]
        alpha = values[..., -1:] if "alpha" in mode else 1
        if keyed:
            alpha = (light != light[0, 0]).any(2, keepdims=True)
        seen = np.where(light > 0, 1.055 * light ** (1 / 2.4) - 0.055, 0) if linear else light
        options = {"icc": profile("sRGB, but linear", grey="grey" in mode) if linear else None}
        options |= {"turn": 6 if turned else 1} | ({"key": light[0, 0]} if keyed else {})
        yield write(np.rot90(values) if turned else values, **options), 255 * (seen * alpha + 1 - alpha)


def whole(values, bits):
    return np.rint(values * (2**bits - 1)).astype(np.int64)


def png_files(mode, bits):
    def write(values, key=None, **options):
        return png(whole(values, bits), bits, key=None if key is None else whole(key, bits), **options)

    return cross(write, mode, keys=(False,) if "alpha" in mode else (False, True))


PNGS = [("grey", 2), ("grey", 4), *itertools.product(CHANNELS, (8, 16))]


@pytest.mark.parametrize(("mode", "bits"), PNGS)
def test_png(mode, bits):
    for data, expected in png_files(mode, bits):
        assert np.abs(shown(data) - expected).max() <= 1.5


def refusal(mode, kind, bits, order, inverted, planar, deflate):
    """Return why a TIFF may be refused, if it may."""
    if bits == 16 and planar and not deflate:
        return "separate planes"
    if order == ">" and deflate and kind != "u" and bits > 8 and not (inverted and kind == "i"):
        return "big-endian"
    plain = kind == "u" and (bits in (4, 8) or (bits == 16 and not inverted and mode != "grey+alpha"))
    return None if plain or (order == "<" and mode == "grey" and not inverted) else "depth and these channels"


# The type of a sample, its bits, and how many of those the values span.
SAMPLES = [("u", 4, 4), ("u", 8, 8), ("u", 12, 12), ("u", 16, 16), ("u", 32, 8), ("u", 32, 16), ("i", 32, 8)]
SAMPLES += [("i", 32, 16), ("f", 32, None)]


@pytest.mark.parametrize(
    ("mode", "kind", "bits", "span"),
    [("grey", *sample) for sample in SAMPLES]
    + [(mode, "u", n, n) for mode in list(CHANNELS)[1:] for n in (8, 16)],
)
def test_tiff(mode, kind, bits, span):
    read = 0
    for order, deflate, other in itertools.product("<>", (False, True), (False, True)):
        form = {"order": order, "deflate": deflate, "inverted": other and mode == "grey"}
        form["planar"] = other and "colour" in mode

        def write(values, form=form, **options):
            values = 1 - values if form["inverted"] else values
            return tiff(whole(values, span) if span else values, bits, kind=kind, **form, **options)

        for data, expected in cross(write, mode):
            try:
                found = shown(data)
            except Unreadable as error:
                cause = str(error)
            else:
                assert np.abs(found - expected).max() <= 1.5, form
                read += 1
                continue
            assert (refusal(mode, kind, bits, **form) or "no refusal") in cause, form
    assert read or (mode, bits) == ("grey+alpha", 16)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.tif", tiff(SCENE[..., :1], 64, kind="f"), "cannot read this depth and these channels"),
        ("a.tif", tiff(SCENE[..., :3], 32, kind="f"), "cannot read this depth and these channels"),
        ("a.tif", tiff(SCENE[..., :1] * 90 - 30, 8, kind="i"), "got -30 to 60.*--pixel-range"),
        ("a.tif", tiff(SCENE[..., :1] * 900, 32, kind="f"), "from 0 to 1, got 0 to 900.*--pixel-range"),
        ("a.tif", tiff(whole(SCENE[..., :1], 32), 32), r"got 0 to 4\.29497e\+09"),
        ("a.tif", tiff(whole(SCENE[..., :1], 8), 8)[:60], "damaged"),
        ("a.nef", tiff(whole(SCENE[..., :3], 8), 8), r"\.nef files are not read"),
        ("a.heic", b"\0\0\0\x18ftypheic" + bytes(40), r"\.heic files are not read"),
        ("a.svg", b'<?xml version="1.0"?><svg/>', r"\.svg files are not read"),
    ],
    ids=["double", "float-colour", "negative", "large", "huge", "cut", "raw", "heic", "svg"],
)
def test_what_cannot_be_read_is_refused_by_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(Unreadable, match=cause):
        shown(tmp_path / name)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "TIFF"])
def test_a_palette_has_its_profile_its_transparency_and_its_first_frame(kind):
    first, file = Image.fromarray(whole(SCENE[..., 0], 2).astype(np.uint8)), io.BytesIO()
    first.putpalette([0, 0, 0, 55, 55, 55, 255, 0, 0, 0, 0, 255])
    options = {"icc_profile": profile("linear")} | ({} if kind == "TIFF" else {"transparency": 3})
    first.save(file, kind, save_all=True, append_images=[first.rotate(180)], **options)
    colours = [
        [0] * 3,
        [55 if kind == "GIF" else 128] * 3,
        [255, 0, 0],
        [0, 0, 255] if kind == "TIFF" else [255] * 3,
    ]
    assert np.abs(shown(file.getvalue()) - np.array(colours)[np.asarray(first)]).max() <= 2


@pytest.mark.parametrize("mode", ["1", "La", "RGBa", "PA", "I", "I;16", "F", "YCbCr", "HSV", "LAB"])
def test_a_pillow_image_of_any_mode(mode):
    stripes = np.indices((5, 6))[1] % 2
    if mode[0] in "IF":
        image = Image.fromarray(
            stripes.astype({"I": "i4", "I;16": "u2", "F": "f4"}[mode])
            * {"I": 255, "I;16": 65535, "F": 1}[mode]
        )
    else:
        image = (
            Image.fromarray(255 * stripes.astype(np.uint8))
            .convert("LA" if mode == "La" else "RGB")
            .convert(mode)
        )
    assert np.abs(shown(image) - 255 * stripes[..., None]).max() <= 3


@pytest.mark.parametrize(
    ("dtype", "span"),
    [(each, 8) for each in ("i2", "i4", "u4", "i8", "u8", ">u4")] + [("u4", 16), (">u2", 16)],
)
def test_an_array_of_any_integers(dtype, span):
    assert np.array_equal(
        shown(whole(SCENE[..., :3], span).transpose(2, 0, 1).astype(dtype)), whole(SCENE[..., :3], 8)
    )


@pytest.mark.parametrize(
    ("low", "store"),
    [
        (1000, lambda values: png(values, 16)),
        (10, lambda values: png(values, 8)),
        (1000, lambda values: tiff(values, 12)),
        (-1000, lambda values: tiff(values, 16, kind="i")),
        (3_000_000_000, lambda values: tiff(values, 32)),
        (-1000, lambda values: tiff(values, 32, kind="f")),
        (-1000, lambda values: values.transpose(2, 0, 1).astype("i2")),
        (1000, lambda values: values.transpose(2, 0, 1).repeat(3, 0).astype("f4")),
    ],
)
def test_a_range_spans_the_8_bits_and_clips_the_rest(low, store):
    values, expected = low + 20 * whole(SCENE[..., :1], 2), whole(SCENE[..., :1], 8)
    values[expected == 0] -= 5
    values[expected == 255] += 5
    assert (shown(store(values), Levels((low, low + 60))) == expected).all()


def test_a_range_is_refused_where_it_could_not_be_kept():
    with pytest.raises(Unreadable, match="needs grey files or arrays"):
        shown(png(whole(SCENE[..., :3], 16), 16), Levels((0, 4095)))
    with pytest.raises(Unreadable, match="got nan"):
        shown(np.full((3, 5, 6), np.nan), Levels((0, 1)))


def test_only_an_image_that_had_contrast_can_lose_it():
    ramp = np.arange(900).reshape(30, 30, 1)
    hot = np.where(ramp == 0, 65535, 1000 + ramp)
    cases = {
        "narrow": (png(1000 + ramp, 16), [(1001, 1898)]),
        "a hot pixel": (png(hot, 16), [(1002, 1899)]),
        "in colour": (png(ramp.repeat(3, 2), 16), [(0, 1023)]),
        "wide": (png(70 * ramp, 16), []),
        "blank": (png(0 * ramp + 9, 16), []),
        "a mask": (png(65535 * (ramp % 2), 16), []),
        "dark, at 8 bits": ((ramp % 9).transpose(2, 0, 1) / 255, []),
    }
    for name, (data, expected) in cases.items():
        shown(data, levels := Levels())
        assert levels.faint == expected, name


def test_large_metadata_is_read_up_to_a_limit(monkeypatch):
    srgb, file = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), io.BytesIO()
    history, usual = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    history.add_itxt("XML:com.adobe.xmp", "edit " * 500_000, zip=True)
    Image.new("RGB", (6, 5), "teal").save(
        file, "PNG", pnginfo=history, icc_profile=srgb.ljust(1_500_000, b"\0")
    )
    assert (shown(file.getvalue()) == (0, 128, 128)).all()
    assert usual == PngImagePlugin.MAX_TEXT_CHUNK
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_MEMORY", 2 << 20)
    with pytest.raises(Unreadable, match="metadata is over 2 MiB"):
        shown(file.getvalue())
