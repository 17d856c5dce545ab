"""Small pictures, folders of them, and files of every depth."""

import struct
import zlib

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(seed=0, size=(12, 10), colour=(120, 120, 120)):
    noise = np.random.default_rng(seed).integers(-40, 41, (size[1], size[0], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def put(root, *names):
    """Save a different picture under each name."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name, "PNG")
    return root


def colours(root, count=8, seed=0, classes=None):
    """Make a folder for each class, of pictures in its colour and of mixed sizes."""
    for at, (name, colour) in enumerate((classes or COLOURS).items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture((seed, at, index), (12, 8 + index % 5), colour).save(root / name / f"{index}.png")
    return root


def profile(name, *, grey=False):
    """Return a colour profile of linear light, with the primaries of sRGB."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    text, curve, white = name.encode() + b"\0", b"curv\0\0\0\0\0\0\0\1\1\0\0\0", xyz(0.9642, 1, 0.8249)
    tags = {b"desc": b"desc\0\0\0\0" + struct.pack(">I", len(text)) + text + bytes(78), b"wtpt": white}
    tags |= dict.fromkeys([b"kTRC"] if grey else [b"rTRC", b"gTRC", b"bTRC"], curve)
    if not grey:
        tags |= {b"rXYZ": xyz(0.4361, 0.2225, 0.0139), b"gXYZ": xyz(0.3851, 0.7169, 0.0971)}
        tags[b"bXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for tag, data in tags.items():
        table += tag + struct.pack(">2I", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    space = b"GRAY" if grey else b"RGB "
    head = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    return (head + white[8:]).ljust(128, b"\0") + table + body


def _packed(values, bits, order=">"):
    """Return each row of ``(H, W, C)`` whole numbers as bytes."""
    if bits % 8 == 0:
        return [row.astype(f"{order}u{bits // 8}").tobytes() for row in values]
    return [np.packbits(row.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes() for row in values]


def png(values, bits, *, key=None, icc=None, turn=1):
    """Return a PNG file of whole numbers ``(H, W, C)``, at depths that Pillow cannot write too."""
    exif = Image.Exif()
    exif[0x0112] = turn
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    chunks = {
        b"IHDR": struct.pack(">2I5B", values.shape[1], len(values), bits, kind, 0, 0, 0),
        b"iCCP": icc and b"a\0\0" + zlib.compress(icc),
        b"tRNS": None if key is None else key.astype(">u2").tobytes(),
        b"eXIf": exif.tobytes().removeprefix(b"Exif\0\0"),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in _packed(values, bits))),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
        if body is not None
    )


def tiff(values, bits, *, kind="u", order="<", inverted=False, planar=False, deflate=False, icc=None, turn=1):
    """Return a TIFF file of numbers ``(H, W, C)``, likewise. A second or a fourth channel is alpha."""
    height, width, channels = values.shape
    planes = np.split(values, channels, 2) if planar else [values]
    strips = [
        b"".join(_packed(plane, bits, order))
        if kind == "u"
        else plane.astype(f"{order}{kind}{bits // 8}").tobytes()
        for plane in planes
    ]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    starts = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1]}
    tags |= {262: [2 if channels > 2 else int(not inverted)], 273: starts[:-1], 274: [turn], 277: [channels]}
    tags |= {278: [height], 279: [len(strip) for strip in strips], 284: [1 + planar]}
    tags |= {338: [2] * (1 - channels % 2), 339: [" uif".index(kind)] * channels, 34675: icc}
    body, entries = b"".join(strips), []
    for tag, value in ((tag, value) for tag, value in tags.items() if value):
        data = value if tag == 34675 else struct.pack(f"{order}{len(value)}H", *value)
        place = data.ljust(4, b"\0") if len(data) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        entries.append(struct.pack(f"{order}HHI", tag, 7 if tag == 34675 else 3, len(value)) + place)
        body += data
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
