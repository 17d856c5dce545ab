"""Files that hold many images, in the forms that they are passed around in."""

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
import torch

from somcaps.datasets import DataError, DataWarning, load
from somcaps.datasets._own.discovery import discover
from somcaps.datasets.own import fitted
from tests.datasets.support import allocating_under, header, idx, norb_files, refused, write

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(256, size=(6, 9, 9), dtype=np.uint8), np.array([2, 0, 9, 2, 0, 9], np.uint8)
HALVES = {"train": slice(4), "test": slice(4, None)}


def idx_files(name="{}-{}-ubyte", test="t10k", images=IMAGES):
    return {
        name.format(word, kind): idx(values[HALVES[split]])
        for split, word in (("train", "train"), ("test", test))
        for kind, values in (("images-idx3", images), ("labels-idx1", LABELS))
    }


def as_csv(part, head=True, delimiter=",", images=IMAGES):
    rows = [["label", *(f"pixel{at}" for at in range(81))]] * head
    rows += [[label, *image.flat] for label, image in zip(LABELS[part], images[part], strict=True)]
    return "".join(delimiter.join(map(str, row)) + "\r\n" for row in rows).encode()


def keras(folder):
    arrays = {
        f"{key}_{name}": x[part] for name, part in HALVES.items() for key, x in (("x", IMAGES), ("y", LABELS))
    }
    np.savez_compressed(folder / "mnist.npz", **arrays)


def kaggle_idx(folder):
    for name, data in idx_files().items():
        write(folder / name, {name.replace("-idx", ".idx"): data})


def savetxt(folder):
    for name, part in HALVES.items():
        np.savetxt(folder / f"mnist_{name}.csv", np.c_[LABELS, IMAGES.reshape(6, -1)][part])


def data_frame(folder):
    pandas = pytest.importorskip("pandas")
    for name, part in HALVES.items():
        pandas.DataFrame(np.c_[LABELS, IMAGES.reshape(6, -1)])[part].to_csv(folder / f"mnist_{name}.csv")


FORMS = {
    "savetxt": savetxt,
    "data-frame": data_frame,
    "torchvision": lambda folder: write(folder / "MNIST/raw", idx_files(), gzipped=True),
    "kaggle-idx": kaggle_idx,
    "kaggle-csv": lambda folder: write(folder, {f"mnist_{n}.csv": as_csv(p) for n, p in HALVES.items()}),
    "bare-csv": lambda folder: write(
        folder, {f"mnist_{n}.csv": as_csv(p, False, ";") for n, p in HALVES.items()}
    ),
    "keras": keras,
}


def assert_holds_the_digits(path, names=str):
    parts = discover(path).parts
    assert parts.keys() == HALVES.keys()
    for split, part in HALVES.items():
        examples = list(parts[split])
        assert [each.label for each in examples] == [names(label) for label in LABELS[part]]
        assert np.array_equal([each.picture[0] for each in examples], IMAGES[part])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mnist_gives_the_same_digits(tmp_path, form):
    FORMS[form](tmp_path)
    assert_holds_the_digits(tmp_path)
    dataset = load("mnist", tmp_path)
    assert np.array_equal(torch.cat([dataset.train.images, dataset.test.images])[:, 0], IMAGES)
    assert torch.cat([dataset.train.labels, dataset.test.labels]).tolist() == LABELS.tolist()


def test_emnist_is_turned_back_and_named_by_its_mapping(tmp_path):
    for split in ("letters", "digits"):
        write(tmp_path, idx_files(f"emnist-{split}-{{}}-{{}}-ubyte", "test", IMAGES.transpose(0, 2, 1)))
    (tmp_path / "emnist-letters-mapping.txt").write_text("0 65 97\n2 67 99\n9 74 106\n", encoding="utf-8")
    with refused(tmp_path, "'emnist-digits-', 'emnist-letters-'; give one file"):
        discover(tmp_path)
    assert_holds_the_digits(tmp_path / "emnist-letters-train-images-idx3-ubyte", lambda at: chr(65 + at))


def test_so_are_emnist_s_tables(tmp_path):
    turned = IMAGES.transpose(0, 2, 1)
    write(tmp_path, {f"emnist-digits-{n}.csv": as_csv(p, False, images=turned) for n, p in HALVES.items()})
    assert_holds_the_digits(tmp_path)


def test_idx_images_need_not_be_square(tmp_path):
    examples = discover(write(tmp_path, idx_files(images=IMAGES[:, :5]))).parts["train"]
    assert np.array_equal([each.picture[0] for each in examples], IMAGES[:4, :5])


@pytest.mark.parametrize(("size", "cause"), [(300, "claims 324 bytes, but 300 follow"), (325, "too long")])
def test_an_idx_file_of_the_wrong_length_is_named(tmp_path, size, cause):
    write(tmp_path, idx_files() | {"train-images-idx3-ubyte": header(4, 9, 9) + bytes(size)})
    with refused(tmp_path / "train-images-idx3-ubyte", cause):
        list(discover(tmp_path).parts["train"])


def test_a_competition_s_unlabelled_test_table_is_skipped(tmp_path):
    unlabelled = b"\n".join(line.partition(b",")[2] for line in as_csv(slice(2)).splitlines())
    with pytest.warns(DataWarning, match="test.csv: skipped"):
        parts = discover(write(tmp_path, {"train.csv": as_csv(slice(6)), "test.csv": unlabelled})).parts
    assert {name: len(list(part)) for name, part in parts.items()} == {"train": 6}


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (b"1,2\n", "has 2 cells"),
        (b"1" + b",256" * 81, "from 0 to 255"),
        (b"1" + b",0.5" * 81, "whole numbers"),
    ],
    ids=["short", "too bright", "fractions"],
)
def test_a_bad_row_of_pixels_is_named(tmp_path, end, cause):
    path = write(tmp_path, {"a.csv": as_csv(slice(3)) + end}) / "a.csv"
    with refused(f"{path}: line 5", cause):
        list(discover(path).parts["train"])


def pixel_table(folder, header, labels, *, last=True, encoding="utf-8"):
    rows = [
        [*image.flat, label] if last else [label, *image.flat]
        for image, label in zip(IMAGES, labels, strict=True)
    ]
    lines = ["Digits, as scanned", *(",".join(map(str, row)) for row in [header, *rows])]
    (folder / "a.csv").write_text("\n".join(lines), encoding)
    return folder / "a.csv"


PIXEL_NAMES, TWO = [f"pixel_{at // 9}_{at % 9}" for at in range(81)], ["7", "8"] * 3


@pytest.mark.parametrize(
    ("header", "labels", "column", "form"),
    [
        ([*PIXEL_NAMES, "digit"], TWO, "Digit", {}),
        ([*PIXEL_NAMES, "digit"], TWO, None, {"encoding": "utf-16"}),
        (["digit", *PIXEL_NAMES], TWO, None, {"last": False}),
        (["label", *("x" * at for at in range(1, 82))], TWO, None, {"last": False}),
        ([*range(81), "y"], TWO, None, {}),
        (range(82), TWO, "82", {}),
        ([], TWO, "82", {}),
        ([], TWO, None, {"last": False}),
        ([], ["sept", "huit"] * 3, None, {}),
    ],
    ids=[
        "named",
        "odd-one-last",
        "odd-one-first",
        "letters",
        "pandas",
        "all-numbered",
        "by-number",
        "bare",
        "text",
    ],
)
def test_a_pixel_is_never_taken_for_the_label(tmp_path, header, labels, column, form):
    for path in (pixel_table(tmp_path, header, labels, **form), tmp_path):
        examples = list(discover(path, column).parts["train"])
        assert [each.label for each in examples] == labels
        assert np.array_equal([each.picture[0] for each in examples], IMAGES)


@pytest.mark.parametrize(("column", "cause"), [(None, "pass --label-column"), ("digit", "got 'digit'")])
def test_a_doubt_about_the_label_names_the_flag(tmp_path, column, cause):
    with refused(path := pixel_table(tmp_path, [], TWO), cause):
        list(discover(path, column).parts["train"])


@pytest.mark.parametrize(("cells", "cause"), [("", "'label' is empty"), ("x", "pass --label-column")])
def test_no_other_column_is_taken_for_the_one_called_label(tmp_path, cells, cause):
    labels = [f"{each},{cells}" for each in TWO]
    path = pixel_table(tmp_path, ["category", "label", *PIXEL_NAMES], labels, last=False)
    with refused(path, cause):
        list(discover(path).parts["train"])
    assert [each.label for each in discover(path, "category").parts["train"]] == TWO


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_whole_of_a_long_table_decides_its_encoding(tmp_path, encoding, recwarn):
    # The only accents come after a mebibyte, and in UTF-8 the first lies across that boundary.
    start, pixels = as_csv(slice(6)).ljust(2**20 - 1), ",0" * 81
    path = write(tmp_path, {"a.csv": start + f"éclair{pixels}\nîle{pixels}".encode(encoding)}) / "a.csv"
    assert [each.label for each in discover(path).parts["train"]][6:] == ["éclair", "île"]
    assert ["gives 'éclair'" in str(each.message) for each in recwarn] == [True] * (encoding == "cp1252")


def test_pixels_may_be_in_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["label", *PIXEL_NAMES], *np.c_[LABELS, IMAGES.reshape(6, -1)].tolist()]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    examples = list(discover(tmp_path).parts["train"])
    assert [each.label for each in examples] == [str(label) for label in LABELS]
    assert np.array_equal([each.picture[0] for each in examples], IMAGES)


def test_named_pixels_may_stand_in_any_order_and_beside_other_columns(tmp_path):
    rows = [line.split(",") for line in as_csv(slice(6)).decode().split()]
    lines = [",".join([str(at or "id"), *reversed(row), ""]) for at, row in enumerate(rows)]
    examples = list(discover(write(tmp_path, {"a.csv": "\n".join(lines).encode()})).parts["train"])
    assert [each.label for each in examples] == [str(label) for label in LABELS]
    assert np.array_equal([each.picture[0] for each in examples], IMAGES)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": IMAGES, "y": LABELS},
        {"images": IMAGES[..., None] / 255, "labels": LABELS[:, None]},
        {"x": (IMAGES / 255).astype(np.float16), "y": LABELS},
        {"X": IMAGES.reshape(6, 81).astype(float), "y": np.eye(10)[LABELS]},
        {"arr_0": np.asfortranarray(IMAGES), "arr_1": LABELS.astype(str)},
        {"x": IMAGES[:, None], "y": 9 - LABELS, "classes": list("9876543210")},
    ],
    ids=["plain", "floats", "half-floats", "flat-one-hot", "fortran-text", "named"],
)
def test_every_form_of_npz_gives_the_same_examples(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    examples = list(discover(tmp_path / "a.npz").parts["train"])
    assert [each.label for each in examples] == [str(label) for label in LABELS]
    assert np.array_equal([fitted(each.picture, (1, 9, 9))[0] for each in examples], IMAGES)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": IMAGES}, "found 'a'"),
        ({"x": IMAGES, "y": LABELS[:5]}, "6 images, but 5 labels"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "pickled objects"),
        ({"x": IMAGES, "y": LABELS / 4}, "a label must be text, a whole number or one-hot, got 0.5"),
        ({"x": IMAGES, "y": LABELS, "classes": ["a", "b", "c"]}, "label is 9, but only 3 classes"),
        ({"x": IMAGES, "y": np.full(6, -1), "classes": ["a", "b"]}, "label is -1, but only 2 classes"),
        ({"x": IMAGES, "y": np.tile([1, 0, 1], (6, 1))}, "a label must be text, a whole number or one-hot"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        list(discover(tmp_path / "a.npz").parts["train"])


def test_an_npz_is_read_an_image_at_a_time_and_damage_is_noticed(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=np.zeros((400, 256, 256), np.uint8), y=np.zeros(400, int))
    with allocating_under(4):  # they come to 25 MiB
        assert sum(1 for _ in discover(path).parts["train"]) == 400
    path.write_bytes(path.read_bytes()[:-30])
    with refused(path, "damaged"):
        discover(path)


BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
PIXELS = RNG.integers(256, size=(2, 3072), dtype=np.uint8)


def python2_pickle():
    """Return a batch in the opcodes that Python 2 and its numpy wrote."""
    start = b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    data = b"\x89T" + struct.pack("<I", PIXELS.size) + PIXELS.tobytes()
    return start + b"(K\x01K\x02M\x00\x0c\x86" + dtype + data + b"tbU\x06labels](K\x03K\x09eu."


@pytest.mark.parametrize(
    "content",
    [
        python2_pickle(),
        *(pickle.dumps({b"data": PIXELS, b"labels": [3, 9]}, protocol) for protocol in (2, 4)),
        pickle.dumps({b"data": np.asfortranarray(PIXELS), b"labels": [3, 9]}, 4),
    ],
    ids=["python-2", "protocol-2", "protocol-4", "fortran"],
)
def test_cifar_s_python_version(tmp_path, content):
    write(tmp_path / "cifar-10-batches-py", dict.fromkeys(BATCHES, content))
    images, labels = load("cifar10", tmp_path).test
    assert (images.flatten(1).tolist(), labels.tolist()) == (PIXELS.tolist(), [3, 9])
    assert [each.label for each in discover(tmp_path).parts["train"]] == ["cat", "truck"] * 5


def test_signed_pixels_in_a_pickle_are_refused(tmp_path):
    content = pickle.dumps({b"data": PIXELS.view(np.int8), b"labels": [3, 9]}, 4)
    with refused(write(tmp_path, dict.fromkeys(BATCHES, content)) / BATCHES[0], "expected uint8"):
        load("cifar10", tmp_path)


def test_with_both_versions_of_cifar_no_pickle_is_opened(tmp_path):
    write(tmp_path, {f"{name}.bin": b"\x07" + PIXELS[0].tobytes() for name in BATCHES})
    write(tmp_path, dict.fromkeys(BATCHES, python2_pickle()))
    assert load("cifar10", tmp_path).test.labels.tolist() == [7]


def test_nothing_in_a_pickle_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, dict.fromkeys(BATCHES, pickle.dumps({"data": MakesAFolder()})))
    with refused(tmp_path / BATCHES[0], "mkdir, which is never run"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("gzipped", [False, True])
def test_smallnorb(tmp_path, gzipped):
    files, arrays = norb_files()
    dataset = load("smallnorb", write(tmp_path, files, gzipped=gzipped))
    assert dataset.classes == ("animal", "human", "airplane", "truck", "car")
    found = [*dataset.train, dataset.info["train"], *dataset.test, dataset.info["test"]]
    assert [tensor.tolist() for tensor in found] == [array.tolist() for array in arrays]
    assert next(iter(discover(tmp_path).parts["test"])).picture.shape == (2, 96, 96)


NORB_FAULTS = {
    "cut": (0, lambda good: good[:-1], "cut short"),
    "long": (1, lambda good: good + bytes(4), "too long"),
    "matlab": (0, lambda good: b"MATLAB 5.0 MAT-file" + good, "not a smallNORB file of images"),
    "billions": (0, lambda good: good[:8] + struct.pack("<i", 2**30) + good[12:], "over 512 MiB"),
    "bomb": (1, lambda good: gzip.compress(good) + gzip.compress(bytes(2**20)) * 512, "too long"),
    "label": (1, lambda good: good[:-4] + struct.pack("<i", -1), "label -1 at index 5"),
    "count": (1, lambda good: good[:8] + struct.pack("<i", 5) + good[12:-4], "has 5 labels"),
}


@pytest.mark.parametrize("kind", NORB_FAULTS)
def test_a_bad_smallnorb_file_is_named(tmp_path, kind):
    files, (at, damage, cause) = norb_files()[0], NORB_FAULTS[kind]
    name = list(files)[at]
    write(tmp_path, files | {name: damage(files[name])})
    with allocating_under(16), refused(tmp_path / name, cause):
        load("smallnorb", tmp_path)
