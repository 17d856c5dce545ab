"""examples/recommend.py, and the files that it reads."""

import gzip
import io
import json
import random
from datetime import datetime, timedelta

import pytest
import torch

from somcaps.datasets import DataError
from tests.test_integrations import example

HISTORIES = {"ann": ["007", "7", "thé"], "bob": ["NA", "007"]}
TABLE = "user,item,time\nann,thé,{2}\nbob,NA,{0}\nann,007,{0}\nbob,007,{1}\nann,7,{1}\n"
CLEAN = TABLE.format(9, 10, 100)
FORMS = {
    "clean": CLEAN,
    "excel": "\ufeffSales\r\n\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";;\r\nTotal;;\r\n",
    "other names": CLEAN.replace("user,item,time", "Customer ID, product_id, Order Date"),
    "repeated rows and header": CLEAN + CLEAN,
    "iso": TABLE.format("2024-01-02T09:00:00+09:00", "2024-01-02 01:00:00", "2024-01-02T02:00:00Z"),
    "day first": TABLE.format("02.01.2024", "13.01.2024 8:05", "01.02.2024"),
    "month first": TABLE.format("1/2/24 11:00 AM", "1/2/24 1:00 PM", "1/13/24 9:00 AM"),
    "month names": TABLE.format("9-Jan-24", "1-Feb-24", "1-Apr-24"),
    "nanoseconds": TABLE.format(*[1700000000000000000 + n for n in range(3)]),
    "decimal comma": TABLE.replace(",", ";").format("9,25", "9,5", "1.000,5"),
    "date and clock": TABLE.replace("time", "date,time").format(
        "2024-01-01,23:00", "2024-01-02,08:00", "2024-01-02,09:00"
    ),
    "zones": TABLE.format("02/13/2024 09:00 +09:00", "02/13/2024 01:00:00.5", "02/13/2024 2:00 AM"),
    "month first, in words": TABLE.format('"Jan 9, 2024"', '"Feb 1, 2024 9:05"', '"Apr 1, 2024"'),
    "utf-16": CLEAN.encode("utf-16"),
    "joined, with marks": "\ufeff" + CLEAN + "\ufeff" + CLEAN + "\x1a",
    "notes": CLEAN.replace("\n", ',"two\nlines, ""quoted"""\n').replace("9,", "9 ,") + "ann,007,9,,,,\n",
    "no time": "item\tuser\n007\tann\nNA\tbob\n7\tann\n007\tbob\nthé\tann\n7\tann\n",
    "lines": "ann 007 7  thé\n\nbob NA 007 \n",
    "lines, with a tab after the user": "ann\t007 7 thé\nbob\tNA 007\n",
    "lines from a spreadsheet": "ann,007,7,thé\nbob,NA,007,\n",
}


def read(tmp_path, text, **columns):
    (tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
    return example("purchases", "pandas").read(tmp_path / "file", **columns)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_histories(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == HISTORIES


def test_columns_by_name_or_number_and_a_time_format(tmp_path):
    body = CLEAN.partition("\n")[2]
    assert read(tmp_path, "wer,was,wann\n" + body, user="wer", item="was", time="wann") == HISTORIES
    assert read(tmp_path, gzip.compress(body.encode()), user="1", item="2", time="3") == HISTORIES
    assert read(tmp_path, CLEAN, user="1", item="2", time="3") == HISTORIES
    unclear = TABLE.format("02/01/2024", "03/01/2024", "01/02/2024")
    assert read(tmp_path, unclear, time_format="%d/%m/%Y") == HISTORIES


@pytest.mark.parametrize("time", ["3", None])
def test_a_header_is_no_purchase_when_columns_are_given_by_number(tmp_path, time, capsys):
    text = "Kunde;Artikel;Datum\nann;tea;1,5\nann;pot;2,5\n"
    assert read(tmp_path, text, user="1", item="2", time=time) == {"ann": ["tea", "pot"]}
    assert "Line 1 is taken for a header" in capsys.readouterr().err
    assert read(tmp_path, text.partition("\n")[2], user="1", item="2", time=time) == {"ann": ["tea", "pot"]}


@pytest.mark.parametrize(
    "dates", [("23-12-30", "24-01-15", "24-02-03"), ("30.12.23", "15.01.24", "03.02.24")]
)
def test_a_short_year_is_where_no_purchase_lies_in_the_future(tmp_path, monkeypatch, dates):
    purchases = example("purchases", "pandas")
    monkeypatch.setattr(purchases, "TOMORROW", purchases.moments("2025-01-01"))
    assert read(tmp_path, TABLE.format(*dates)) == HISTORIES
    monkeypatch.setattr(purchases, "TOMORROW", purchases.moments("2035-01-01"))
    with pytest.raises(ValueError, match=r"two ways.*--time-format"):
        read(tmp_path, TABLE.format(*dates))


def test_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["About"])
    sheet = book.create_sheet()
    for user, item, time in (line.split(",") for line in CLEAN.splitlines()):
        sheet.append(
            [user, item, datetime(2024, 1, 1) + timedelta(hours=int(time)) if time.isdecimal() else time]
        )
    book.save(file := io.BytesIO())
    assert read(tmp_path, file.getvalue()) == HISTORIES


def test_an_open_quote_in_an_unused_column_is_refused_by_its_line(tmp_path):
    with pytest.raises(DataError, match=r"line 3: .* is a quote left open"):
        read(tmp_path, 'user\titem\tnote\na\tb\tfine\na\tc\t"Best\na\td\t"Worst\na\te\tfine\n')


def test_an_item_chosen_again_counts_again_and_ties_keep_their_order(tmp_path):
    assert read(tmp_path, "user,item,time\nu,b,2\nu,z,1\nu,b,1\nu,b,1.0\n") == {"u": ["z", "b", "b"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.format("02/01/2024", "03/01/2024", "01/02/2024"), "line 2: the time '01/02/2024' .* two ways"),
        (TABLE.format(1, "soon", 3), "line 5: cannot read 'soon' as a time"),
        (TABLE.format("19-01-15", "20-01-03", "21-01-02"), "line 2: the time '21-01-02' .* two ways"),
        (FORMS["notes"] + "bob,7,soon\n", "line 14: cannot read 'soon'"),
        (TABLE.format(1, "", 3), "line 5: the time is missing"),
        (CLEAN + "bob,nuts, salted,4\n", "line 7: expected 3 cells, got 4"),
        (CLEAN.partition("\n")[2], "found no user and item among .* give --user.* line 3 repeats 'ann'"),
    ],
)
def test_an_unclear_file_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"file: {message}"):
        read(tmp_path, text)


@pytest.fixture(scope="module")
def recommend():
    return example("recommend", "faiss")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each user buys from two of ten shelves."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("shop") / "shop.csv"
    rows = ["user,item,time"]
    for user in range(300):
        liked = [f"{shelf}-{n:02}" for shelf in draw.sample("abcdefghij", 2) for n in range(10)]
        rows += [f"{user},{item},{time}" for time, item in enumerate(draw.sample(liked, draw.randint(5, 12)))]
    path.write_text("\n".join(rows), encoding="utf-8")
    return path


def test_a_model_that_it_trains_answers_a_history(recommend, tmp_path, capsys):
    (tmp_path / "shop.csv").write_text(CLEAN, encoding="utf-8")
    recommend.main(["train", str(tmp_path / "shop.csv"), "--out", str(tmp_path / "m.pt"), "--dim", "4"])
    assert capsys.readouterr().out.startswith("2 users chose 4 items 5 times.")
    recommend.main(["top", str(tmp_path / "m.pt"), "007", "7"])
    assert sorted(json.loads(capsys.readouterr().out)["top"]) == ["NA", "thé"]


@pytest.mark.slow
def test_it_trains_and_serves_both_interests(recommend, shop, tmp_path, capsys):
    def top(*history):
        recommend.main(["top", str(tmp_path / "m.pt"), *history, "--count", "16"])
        return json.loads(capsys.readouterr().out)

    recommend.main(["train", str(shop), "--out", str(tmp_path / "m.pt"), "--dim", "16", "--epochs", "3"])
    out, err = capsys.readouterr()
    served, exact, popular, agreement = (float(line.split("%")[0]) for line in out.splitlines()[2:])
    assert min(served, exact) > 85 > 40 > popular
    assert agreement > 95
    assert "training: 100%" in err

    history = ["a-01", "c-03", "new", "a-02", "c-04"]
    answer = top(*history)
    assert sorted(item[0] for item in answer["top"]) == ["a"] * 8 + ["c"] * 8
    assert not set(answer["top"]) & set(history)
    assert answer["unknown"] == ["new"]
    assert top("--index", "Flat", *history) == answer
    assert all(len({item[0] for item in interest["items"]}) <= 1 for interest in answer["interests"])
    assert top()["top"] == top("new")["top"] == recommend.Recommender.load(tmp_path / "m.pt").items[:16]


def test_agreement_falls_with_a_coarse_index_and_lists_may_come_short(recommend):
    model = recommend.Recommender([str(n) for n in range(800)], 16, 2)
    histories = [[str(n) for n in torch.randperm(800)[:5].tolist()] for _ in range(10)]
    fine, coarse = (recommend.Server(model, index) for index in ("Flat", "IVF20,Flat"))
    name = "share of the exact top 20 that FAISS finds"
    assert (
        recommend.evaluate(fine, histories, 20)[name] > 95 > recommend.evaluate(coarse, histories, 20)[name]
    )
    assert recommend.evaluate(recommend.Server(model, "IVF20,Flat", nprobe=20), histories, 20)[name] > 95
    assert sorted(fine.top([3, 4], 5000)) == [0, 1, 2, *range(5, 800)]
    assert 0 <= min(coarse.top([3], 5000)) < len(coarse.top([3], 5000)) < 799


def test_mistakes_end_with_one_line(recommend, shop, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("ann a\nbob b\n", encoding="utf-8")
    mistakes = {
        "nothing to learn": ["train", tmp_path / "short.txt", "--out", tmp_path / "m.pt"],
        "cannot be read": ["train", tmp_path / "none.csv", "--out", tmp_path / "m.pt"],
        "--out must name a file other than the data": ["train", shop, "--out", shop],
        "no column 'when' for --time": ["train", shop, "--time", "when", "--out", tmp_path / "m.pt"],
        "cannot build the index": ["train", shop, "--index", "Fast", "--out", tmp_path / "m.pt"],
        "--nprobe needs an IVF index": ["train", shop, "--nprobe", "4", "--out", tmp_path / "m.pt"],
        "not a model": ["top", shop],
    }
    for message, words in mistakes.items():
        with pytest.raises(SystemExit, match="2"):
            recommend.main([str(word) for word in words])
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "m.pt").exists()
