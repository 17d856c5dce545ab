"""A table of labels gives the same result however it was typed or exported."""

import sys
from pathlib import Path

import pytest

from somcaps.datasets import DataError, DataWarning
from somcaps.datasets._own.discovery import discover
from tests.datasets.pictures import put
from tests.datasets.support import refused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LABELS = {"1.png": "08", "2.png": "08", "a b.png": "5.0", "é.png": "NA", "z.png": "crème, brûlée"}
EXPECTED = list(LABELS.items())


def typed(row='{},"{}"', header="file,label", end="\n", name=lambda file: file):
    return end.join([*([header] if header else []), *(row.format(name(f), l) for f, l in EXPECTED), ""])  # noqa: E741


@pytest.fixture
def root(tmp_path):
    return put(tmp_path, *(f"images/{name}" for name in LABELS))


def listing(path, split="train", **options):
    return [(Path(each.name).name, each.label) for each in discover(path, **options).parts[split]]


FORMS = {
    "plain": typed(),
    "no-header": typed(header=""),
    "other-header": typed(header="Bild,Sorte"),
    "semicolons": typed("{};{}", "file;label"),
    "tabs": typed("{}\t{}", "file\tlabel"),
    "excel-hint": "sep=;\n" + typed("{};{}", "file;label"),
    "crlf": typed(end="\r\n"),
    "cr": typed(end="\r"),
    "spaces": typed(' {} , " {} "', " File Name , Label "),
    "title-and-blanks": "My pictures\n\n" + typed(end="\n,\n\n"),
    "comment": "# exported today\n" + typed() + "# the end\n",
    "label-first": typed('"{1}",{0}', "class,image"),
    "r-row-numbers": typed('7\t"{1}"\t"{0}"', '"label"\t"file"'),
    "more-columns": typed('7,{},"{}",ok,', "id,file,label,note,"),
    "an-empty-category": typed('{},"{}",', "file,label,category"),
    "fixed-width": typed('{}\0,"{}"') if sys.version_info >= (3, 11) else typed(),
    "twice": typed() * 2,
    "reversed": "\n".join(["file,label", *typed(header="").splitlines()[::-1]]),
    "no-suffix": typed(name=lambda file: file[:-4]),
    "no-break-space": typed(name=lambda file: file.replace(" ", "\xa0")),
    "remarks": typed('{},"{}",checked', "file,kind,remarks"),
    "upper-case": typed(name=str.upper),
    "relative": typed(name="./images/{}".format),
    "from-windows": typed(name="C:\\Users\\me\\images\\{}".format),
    "macos-accents": typed().replace("é", "e\u0301"),
    **{encoding: typed().encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le")},
    "big-endian": ("\ufeff" + typed()).encode("utf-16-be"),
    "joined-with-marks": ("\ufeff" + typed()) * 2 + "\x1a",
    "a-note-of-two-lines": typed('{},"{}","one\ntwo, three"', "file,label,note"),
    "quotes-in-a-note": typed('{}\t{}\t"Best" of, "all', "file\tlabel\tnote"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(root, form):
    content = FORMS[form]
    (root / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert listing(root) == listing(root / "labels.csv") == EXPECTED


def test_so_does_excel_s_own_encoding_with_a_warning(root):
    # Latin-1 has neither of these two letters.
    (root / "labels.csv").write_text(typed().replace("brûlée", "œuf à 2 €"), "cp1252")
    with pytest.warns(DataWarning, match=r"Windows-1252, which gives 'é\.png'.*another encoding") as caught:
        assert listing(root / "labels.csv") == [*EXPECTED[:-1], ("z.png", "crème, œuf à 2 €")]
    assert len(caught) == 1


def two_classes(folder, names, encoding):
    rows = [f"{at}.png,{name}" for at, name in enumerate(names * 2)]
    put(folder, *(f"{at}.png" for at in range(4)))
    (folder / "labels.csv").write_text("\n".join(["file,label", *rows]), encoding)
    return folder / "labels.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "names", [("20°C", "±1 ½"), ("5 €", "µm"), ("قطة", "كلب"), ("++", "??"), ("猫", "🐶")]
)
def test_unicode_is_never_taken_for_another_encoding(tmp_path, names, encoding):
    assert {label for _, label in listing(two_classes(tmp_path, names, encoding))} == set(names)


@pytest.mark.parametrize(("names", "encoding"), [(("кошка", "собака"), "cp1251"), (("ねこ", "犬"), "cp932")])
def test_another_script_s_encoding_is_refused(tmp_path, names, encoding):
    with refused(two_classes(tmp_path, names, encoding), "its encoding is not UTF-8"):
        discover(tmp_path)


def test_a_table_joined_from_two_encodings_is_refused(tmp_path):
    table = two_classes(tmp_path, ("café", "thé"), "cp1252")
    table.write_bytes(table.read_bytes().replace(b"3.png,th\xe9", "3.png,thé".encode()))
    with refused(table, "Windows-1252 throughout"):
        discover(tmp_path)


@pytest.mark.parametrize(
    ("header", "cell", "cause"),
    [
        ("file,label,writer", "", "'label' is empty"),
        ("file,Label,category", "", "'Label' is empty"),
        ("file,class,writer", "", "'class' is empty"),
        ("file,label,category", "?", "could be in 'label', 'category'"),
    ],
)
def test_no_other_column_stands_in_for_labels_that_are_yet_to_be_filled_in(root, header, cell, cause):
    (root / "labels.csv").write_text(typed(f'{{}},{cell},"{{}}"', header), "utf-8")
    with refused(root / "labels.csv", cause):
        discover(root)
    assert listing(root, label_column=header.split(",")[2]) == EXPECTED


def test_so_does_a_workbook(root, monkeypatch):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet()
    for row in [("file", "label"), (), *EXPECTED]:
        sheet.append(row)
    book.save(root / "labels.xlsx")
    assert listing(root) == EXPECTED
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with refused(root / "labels.xlsx", "pip install openpyxl"):
        discover(root)


def test_a_total_and_images_with_no_row_are_mentioned(root):
    (put(root, "images/extra.png") / "labels.csv").write_text(typed() + "Total,5\n", "utf-8")
    with pytest.warns(DataWarning) as caught:
        assert listing(root) == EXPECTED
    assert ["line 7" in str(caught[0].message), "extra.png" in str(caught[1].message)] == [True, True]


def test_so_they_are_when_the_table_itself_is_given(root):
    (put(root, "images/extra.png") / "labels.csv").write_text(typed(), "utf-8")
    with pytest.warns(DataWarning, match=r"skipped '.*extra\.png', with no label"):
        assert listing(root / "labels.csv") == EXPECTED


def with_notes(root, *notes):
    rows = [f"{file}\t{label}\t{note}" for (file, label), note in zip(EXPECTED, notes, strict=True)]
    (root / "labels.tsv").write_text("\n".join(["file\tlabel\tnote", *rows]), "utf-8")
    return root / "labels.tsv"


@pytest.mark.parametrize("later", ["ok", '"dark', 'a 5" print'])
def test_an_open_quote_in_an_unused_column_is_refused_by_its_line(root, later):
    with refused(with_notes(root, "ok", '"blurry', "ok", later, "ok"), "line 3: "):
        discover(root)


def test_two_stray_quotes_that_make_a_sound_cell_get_a_warning(root):
    with pytest.warns(DataWarning) as caught:
        discover(with_notes(root, "ok", '"blurry', "ok", 'a print of 5"', "ok"))
    assert "line 3: a quoted cell takes in 2 more lines that look like rows" in str(caught[0].message)


def test_row_numbers_are_not_taken_for_numbered_files(tmp_path):
    put(tmp_path, "0.png", "1.png", "2.png")
    (tmp_path / "labels.csv").write_text(",file,kind\n0,2.png,1\n1,0.png,0\n2,1.png,0\n", encoding="utf-8")
    assert listing(tmp_path) == [("0.png", "0"), ("1.png", "0"), ("2.png", "1")]


def test_every_bad_row_is_listed(root):
    rows = ["gone,08", "1,08", "2,", "1,NA", ",NA", "z,crème, brûlée", "other/a b,NA", "lost,NA"]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]), "utf-8")
    with pytest.raises(DataError, match="7 rows cannot be used") as caught:
        discover(root)
    assert caught.value.details == (
        "line 2: 'gone' is missing",
        "line 4: '2' has no label",
        "line 5: '1' is 'NA', but '08' on line 3",
        "line 6: has no file name",
        "line 7: has more than 2 cells; put quotes around a label with a comma",
        "line 8: 'other/a b' is missing",
        "line 9: 'lost' is missing",
    )


def test_a_table_may_point_outside_its_folder(root, monkeypatch):
    monkeypatch.chdir(root)
    Path("lists").mkdir()
    for name in ("../images/{}".format, lambda file: root / "images" / file):
        Path("lists/a.csv").write_text(typed(name=name), "utf-8")
        assert listing("lists/a.csv") == EXPECTED
    Path("lists/a.csv").rename("a.csv")
    assert listing(".") == EXPECTED


def test_a_name_in_two_folders_is_ambiguous(root):
    (put(root, "images/old/z.png") / "labels.csv").write_text(typed(), "utf-8")
    with pytest.raises(DataError, match=r"'z\.png' could be .*give more of its path"):
        discover(root / "labels.csv")


def test_the_label_column_can_be_chosen(root):
    (root / "labels.csv").write_text(
        typed('{},"{}",red', "file,kind,colour").replace("red", "tan", 2), "utf-8"
    )
    with refused(root / "labels.csv", "could be in 'kind', 'colour'; pass --label-column"):
        discover(root)
    with refused(root / "labels.csv", "got 'size'"):
        discover(root, "size")
    assert listing(root, label_column="Kind") == EXPECTED


def test_splits_come_from_a_column_or_from_the_tables_names(tmp_path):
    first = put(tmp_path / "first", "1.png", "2.png")
    (first / "labels.csv").write_text("file,kind,split\n1.png,a,train\n2.png,b,Valid\n", encoding="utf-8")
    assert (listing(first), listing(first, "validation")) == ([("1.png", "a")], [("2.png", "b")])
    second = put(tmp_path / "second", "train/1.png", "test/1.png")
    for name, label in (("train", "a"), ("test", "b"), ("sample_submission", "c")):
        (second / f"{name}.csv").write_text(f"id,label\n1,{label}\n", encoding="utf-8")
    found = {split: part[0][::2] for split, part in discover(second).parts.items()}
    assert found == {"train": (str(second / "train/1.png"), "a"), "test": (str(second / "test/1.png"), "b")}


def test_a_table_beside_class_folders_must_agree_with_them(tmp_path):
    table = put(tmp_path, "cat/1.png", "dog/2.png") / "labels.csv"
    table.write_text("1.png,cat\n2.png,dog\n", encoding="utf-8")
    assert listing(tmp_path) == [("1.png", "cat"), ("2.png", "dog")]
    table.write_text("1.png,young\n2.png,old\n", encoding="utf-8")
    with refused(tmp_path, "the folders' names, or those in 'labels.csv'"):
        discover(tmp_path)
    assert listing(table) == [("2.png", "old"), ("1.png", "young")]


def test_two_tables_are_ambiguous(root):
    for name in ("old.csv", "new.csv"):
        (root / name).write_text(typed(), "utf-8")
    with refused(root, "'new.csv', 'old.csv' all list images"):
        discover(root)
