"""Read who chose which items, and in what order. Ids are text: ``007`` and ``7`` are two items.

A table (CSV, TSV or Excel, gzipped or not) has a row for each choice: a user, an item and perhaps a time.
Rows of equal time keep the order of the file, and a row that repeats another counts once. The other form has
no header, and a line for each user: the user, then their items, oldest first.
"""

import re
import sys
from functools import partial
from pathlib import Path

import pandas as pd

from somcaps.datasets.own import Reading, clean, readings

#: What a column may be called, best first. Case, punctuation and a last "id" do not count.
HEADS = {
    "user": "user customer reviewer visitor account client member session",
    "item": "item product asin parentasin sku stockcode article movie track book",
    "time": "timestamp datetime unixreviewtime eventtime createdat ts date orderdate invoicedate "
    "purchasedate time",
}
DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
DAYS += ("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
TOMORROW = pd.Timestamp.now("UTC") + pd.Timedelta(days=1)
moments = partial(pd.to_datetime, utc=True, errors="coerce")
Name, Histories = str | None, dict[str, list[str]]
Given = dict[str, Name]


def note(message: str) -> None:
    print(message, file=sys.stderr)


def _numbers(point: str, texts: pd.Series) -> pd.Series:
    """Read numbers whose decimal mark is ``point``. Other marks may only part thousands."""
    if not "".join(texts).isdecimal():
        form = rf"[+-]?(\d+|\d{{1,3}}([^\w{point}:/-]\d{{3}})+)([{point}]\d+)?([eE][+-]?\d+)?"
        texts = texts.where(texts.str.fullmatch(form), "").str.replace(rf"[^\deE+{point}-]", "", regex=True)
        texts = texts.str.replace(point, ".")
    return pd.to_numeric(texts, errors="coerce")


def _dates(day: str, texts: pd.Series) -> pd.Series:
    """Read a day of this form, with any marks between its parts, and perhaps a time of day after it."""
    parts = texts.str.extract(r"^(\w+\W+\w+\W+\d+)\W*?(\b\d+:\d.*)?$").fillna("")
    (on, days), (at, clocks) = parts[0].factorize(), parts[1].factorize()  # few of either differ
    days = moments(days.str.replace(r"\W+", " ", regex=True), format=day)
    clocks = moments("1970-01-01 " + clocks, format="mixed") - pd.Timestamp(0, tz="UTC")
    return pd.Series(days[on] + clocks[at], texts.index)


def rank_times(times: pd.Series, time_format: str | None) -> pd.Series:
    """Return each time's place in order. A way of reading must fit them all, and agree with any others."""
    ways = [partial(_numbers, "."), partial(_numbers, ",")]
    ways += [lambda texts: moments(texts.str.removesuffix("UTC"), format="ISO8601")]
    if time_format is not None:
        ways = [partial(moments, format=time_format)]
    elif ways[-1](times[:100]).isna().any():
        ways += [partial(_dates, day) for day in DAYS]
    # Most ways fail at once, on the first few.
    tried = [way(times) if (first := way(times[:100])).notna().all() else first for way in ways]
    fitting = [each for each in tried if each.notna().all()]
    remedy = "mend it, or give --time-format, such as '%d/%m/%y' for 31/12/24 or '%d/%m/%Y %H:%M'"
    like = "like the others" if time_format is None else f"in the format {time_format!r}"
    if not fitting:
        line = max(each.isna().idxmax() for each in tried)
        raise ValueError(f"line {line}: cannot read {times[line]!r} as a time {like}; {remedy}")
    # A year of two digits may stand first or last, but nothing is bought in the future.
    past = [each for each in fitting if each.dtype.kind != "M" or each.max() < TOMORROW]
    order, *others = (each.rank(method="dense") for each in past or fitting)
    if lines := [(other != order).idxmax() for other in others if (other != order).any()]:
        raise ValueError(f"line {lines[0]}: the time {times[lines[0]]!r} can be read in two ways; {remedy}")
    return order


def _key(head: str) -> str:
    return re.sub(r"[\W_]|:(token|float)$", "", head.casefold())


def _column(cells: list[str], role: str, given: str | None) -> int | None:
    """Return where ``cells``, taken as a header, have the column for ``role``."""
    if given is not None and given.isdecimal():
        return int(given) - 1 if 0 < int(given) <= len(cells) and cells[int(given) - 1] else None
    keys, known = list(map(_key, cells)), [head + end for head in HEADS[role].split() for end in ("id", "")]
    return next(
        (keys.index(head) for head in (known if given is None else [_key(given)]) if head in keys), None
    )


def _frame(reading: Reading, start: int, width: int) -> pd.DataFrame:
    """Return the rows from line ``start`` on, as text, under the numbers of their lines."""
    lines, widest = [], width
    for line, cells in reading.records():  # pandas knows no lines, nor an open quote from a long cell
        lines.append(line if line >= start and "".join(cells).strip() else 0)
        if len(cells) > width:
            widest = max(widest, len(cells))
            if lines[-1] and any(map(clean, cells[width:])):
                raise ValueError(
                    f"line {line}: expected {width} cells, got {len(cells)}; is a quote missing?"
                )
    if reading.sheet is not None:
        return pd.DataFrame([cells for _, cells in reading.sheet], lines).drop(0, errors="ignore").fillna("")
    with reading.text() as text:
        as_it_is = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        frame = pd.read_csv(text, sep=reading.delimiter, names=range(widest), **as_it_is)
    return frame.set_axis(lines).drop(0, errors="ignore")


def _times(frame: pd.DataFrame, header: list[str], given: Name) -> pd.Series | None:
    if (time := _column(header, "time", given)) is None:
        if given is not None:
            raise ValueError(f"line {frame.index[0]}: no column {given!r} for --time among {header}")
        return note("No column of times was found (--time names one), so the rows count as oldest first.")
    clock = _column(header, "time", "time")  # the day and the hour may have a column each
    if given is None and clock is not None and _key(header[time]).endswith("date"):
        return (frame[time] + " " + frame[clock]).map(clean)
    return frame[time].map(clean)


def _has_header(rows: pd.DataFrame, timed: bool) -> bool:
    """Judge columns given by number. A header's time has no digit; with no times, its ids never recur."""
    user, item, time = rows.iloc[0]
    lone = (rows["user"] == user).sum() == (rows["item"] == item).sum() == 1
    if found := (timed or lone) and not re.search(r"\d", time or user + item):
        note(f"Line {rows.index[0]} is taken for a header.")
    return found


def _table(reading: Reading, start: int, header: list[str], given: Given, time_format: Name) -> Histories:
    frame, roles = _frame(reading, start, len(header)), ("user", "item")
    times = _times(frame, header, given["time"])
    rows = pd.DataFrame({role: frame[_column(header, role, given[role])].map(clean) for role in roles})
    rows["time"] = "" if times is None else times
    named = not all((given[role] or "").isdecimal() for role in roles)
    named = named or None not in [_column(header, role, None) for role in roles]
    if named or _has_header(rows, times is not None):
        rows = rows[(rows.to_numpy() != rows.iloc[0].to_numpy()).any(1)]  # also where two files were joined
    if (bare := (rows["user"] == "") | (rows["item"] == "")).any():
        note(f"Rows that lack a user or an item are left out: {bare.sum():,}, from line {bare.idxmax()}.")
    rows, histories = rows[~bare], {}
    if times is not None and len(rows):
        if (missing := rows["time"] == "").any():
            raise ValueError(f"line {missing.idxmax()}: the time is missing; fill it in, or remove the row")
        rows = rows.assign(time=rank_times(rows["time"], time_format)).sort_values("time", kind="stable")
    for who, what in rows.drop_duplicates()[list(roles)].to_numpy():
        histories.setdefault(who, []).append(what)
    return histories


def _lines(reading: Reading) -> Histories:
    rows = [(line, [cell for cell in cells if cell]) for line, cells in reading.chosen().rows()]
    if all(len(cells) <= 2 for _, cells in rows):  # one mark after the user, and another between the items
        rows = [(line, [cells[0], *" ".join(cells[1:]).replace(",", " ").split()]) for line, cells in rows]
    histories: Histories = {}
    for line, (user, *items) in rows:
        if histories.setdefault(user, items) != items:
            raise ValueError(
                f"found no user and item among the columns {rows[0][1][:10]}; give --user, --item and "
                f"--time, by name or number. Nor has it one line a user, since line {line} repeats {user!r}"
            )
    return histories


def read(
    path: Path, user: Name = None, item: Name = None, time: Name = None, time_format: Name = None
) -> Histories:
    """Return each user's items, oldest first. A column is given by its name, or by its number from 1."""
    given, ways = {"user": user, "item": item, "time": time}, readings(path)
    try:
        for reading in ways:
            for line, cells in reading.start(20):  # a title may stand above the header
                if len({_column(cells, role, given[role]) for role in ("user", "item")} - {None}) == 2:
                    return _table(reading.chosen(), line, cells, given, time_format)
        if any(given.values()):
            raise ValueError(
                f"found no columns for --user and --item in {[row for _, row in ways[0].start(1)]}"
            )
        return _lines(max(ways, key=lambda way: sum(len(cells) > 1 for _, cells in way.start(1000))))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
