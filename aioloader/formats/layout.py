"""Finding a table's delimiter, header and column names from its first lines."""

import csv
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+$€£]?\d[-+\d.,:/ eE%]*").fullmatch
_PLAIN_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?").fullmatch
_YEAR = re.compile(r"(?:1[89]|2[01])\d\d").fullmatch
# What a column's name hardly is: a URL, an address, a file's name and a sentence.
_VALUES = [
    re.compile(each).fullmatch
    for each in (
        r"\w+://\S+",
        r"[^\s@]+@[^\s@]+",
        r"(?i).+\.(?:jpe?g|png|tiff?|webp|wav|flac|mp[34]|npy|txt)",
        r"(?s)\S+ .+[.!]",
    )
]
_DIGITS = re.compile(r"\d\d+")
_NO_VALUE = frozenset({"", "?", "na", "n/a", "nan", "null", "none"})
_LEAST_SERIES = 5


class Unclear(Exception):
    """The header is either the first row or the one at line index `args[0]`."""


class Row(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell.strip()]


class Layout(NamedTuple):
    delimiter: str
    spaced: bool  # a space follows each delimiter
    names: list[str | None]  # None for a column with neither name nor values
    end: int  # the index of the first line below the header
    like_data: bool = False  # the header seems to be a record


def find_layout(lines: list[str], given: str | None, preferred: str, *, titles: bool) -> Layout | None:
    """None when no row has anything in it. `titles`: something may stand above the header."""
    given, start = _hinted(lines[0], given)
    tables = {each: _rows(lines, start, each) for each in given or _DELIMITERS}
    if not all(tables.values()):
        return None
    delimiter = max(tables, key=lambda each: _fit(tables[each], each, preferred, titles))
    rows = tables[delimiter]
    at = _header(rows) if titles else 0
    if len(rows[at].cells) == 1 and not given:
        delimiter, rows = preferred, tables[preferred]
    cells = rows[at].cells
    spaced = delimiter != "\t" and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if spaced:
        rows, at = _rows(lines, rows[at].start, delimiter, spaced=True) or rows[at:], 0
    header, below = rows[at], rows[at + 1 :]
    return Layout(delimiter, spaced, _names(header, below), header.end, _is_like_data(header, below))


def layout_without_header(lines: list[str], given: str | None, preferred: str) -> Layout | None:
    """There are as many columns as most rows have. No row is taken for a title, since it may be a record."""
    given, start = _hinted(lines[0], given)
    tables = {each: _rows(lines, start, each) for each in given or _DELIMITERS}
    if not all(tables.values()):
        return None
    widths = {each: Counter(len(row.cells) for row in rows).most_common(1)[0][0] for each, rows in tables.items()}
    splitting = [each for each in tables if widths[each] > 1] or [given or preferred]
    delimiter = max(splitting, key=lambda each: _fit(tables[each], each, preferred, titles=True))
    later = [cell for row in tables[delimiter] for cell in row.cells[1:] if cell]
    spaced = delimiter != "\t" and bool(later) and all(cell.startswith(" ") for cell in later)
    if spaced:  # A quote after a space was not seen as one.
        widths[delimiter] = Counter(len(row.cells) for row in _rows(lines, start, delimiter, True)).most_common(1)[0][0]
    return Layout(delimiter, spaced, [f"column_{column + 1}" for column in range(widths[delimiter])], start)


def _hinted(first: str, given: str | None) -> tuple[str | None, int]:
    """The delimiter, and how many lines Excel's `sep=` takes up."""
    hint = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', first, re.IGNORECASE)
    return (given or hint[1], 1) if hint else (given, 0)


def _rows(lines: list[str], start: int, delimiter: str, spaced: bool = False) -> list[Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced)
    rows, begin = [], start
    for cells in reader:
        if "".join(cells).strip():
            rows.append(Row(begin, start + reader.line_num, cells))
        begin = start + reader.line_num
    return rows


def _fit(rows: list[Row], delimiter: str, preferred: str, titles: bool) -> tuple[float, bool, int, bool]:
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    splits_first = len(rows[0].cells) > 1
    if not (widths and (titles or splits_first)):
        return 0, False, 0, delimiter == preferred
    width, count = widths.most_common(1)[0]
    # Ragged rows must not give the choice to a character that is merely common in the values.
    share = count / len(rows) + (0.5 if splits_first and count > 1 else 0)
    return share, delimiter == preferred == "\t", width, delimiter == preferred


def _header(rows: list[Row]) -> int:
    extents = [row.filled[-1] + 1 for row in rows]
    wide = Counter(extent for extent, row in zip(extents, rows, strict=True) if len(row.filled) > 1)
    if not wide:
        return 0
    usual = wide.most_common(1)[0][0]
    at = next(index for index, extent in enumerate(extents) if extent >= usual)
    above, header, below = rows[:at], rows[at], rows[at + 1 :]
    agreeing = sum(len(row.cells) >= extents[at] for row in below)
    if not above or 2 * agreeing <= len(below):
        return 0
    lone_cells = all(len(row.filled) == 1 for row in above)
    if any(map(_NUMBER, header.cells)):
        if lone_cells:
            raise Unclear(header.start)
        return 0
    gap = header.start > above[-1].end
    numbers_below = any(
        all(_NUMBER("".join(row.cells[column : column + 1])) for row in below) for column in header.filled
    )
    prose = any(cell.startswith(" ") for cell in header.cells)
    titled = lone_cells and not prose and (len(header.filled) > 2 or " " in "".join(above[0].cells).strip())
    if gap or numbers_below or titled:
        return at
    raise Unclear(header.start)


def _kind(cell: str) -> str:
    return "number" if _PLAIN_NUMBER(cell) else "date or amount" if _NUMBER(cell) else "text"


def _is_like_data(header: Row, below: list[Row]) -> bool:
    """Whether it has numbers over numbers or a value like those of its column, and no name over numbers."""
    rows = [row.cells for row in below if row.cells != header.cells]  # Files joined with cat repeat the header.
    names = [header.cells[column].strip() for column in header.filled]
    numbers, under_numbers, alike = [], [], False
    for column, name in zip(header.filled, names, strict=True):
        cells = [row[column].strip() for row in rows if column < len(row)]
        cells = [cell for cell in cells if cell.lower() not in _NO_VALUE]
        kinds = set(map(_kind, cells))
        if "text" in kinds or name.lower() in _NO_VALUE:
            alike = alike or (bool(cells) and _is_like(name, cells))
        elif kinds and _kind(name) not in kinds:
            return False
        elif _kind(name) != "text":
            numbers.append(name)
            under_numbers += cells
    if not numbers:
        return alike
    whole = bool(under_numbers) and all(map(str.isdecimal, under_numbers))
    if all(map(_YEAR, numbers)):
        return whole and (all(map(_YEAR, under_numbers)) or (len(numbers) == 1 and 4 in map(len, under_numbers)))
    if names == list(map(str, range(len(names)))):  # as pandas names columns
        return whole and len(numbers) == len(names)
    # Months, ages or wavelengths.
    steps = (
        {int(b) - int(a) for a, b in pairwise(numbers)} if all(n.isdecimal() and len(n) < 9 for n in numbers) else ()
    )
    return len(numbers) < _LEAST_SERIES or len(steps) != 1 or 0 in steps or (whole and len(numbers) == len(names))


def _is_like(name: str, cells: list[str]) -> bool:
    """Whether it is among them, or has the form of most, as `img_001` has that of `img_002`."""
    if 10 * cells.count(name) >= len(cells):
        return True
    forms = [form for form in _VALUES if form(name)]
    if _DIGITS.search(name) and _kind(name) == "text":
        forms.append(re.compile(_DIGITS.pattern.join(map(re.escape, _DIGITS.split(name[:200])))).fullmatch)
    return any(2 * sum(1 for cell in cells if form(cell)) > len(cells) for form in forms)


def _names(header: Row, below: list[Row]) -> list[str | None]:
    """A column without a name is column_3, after its position; the second "id" is id_2."""
    given = [cell.strip() for cell in header.cells]
    used = {column for row in below for column in row.filled}
    reserved, counts = set(given), Counter[str]()
    names: list[str | None] = []
    for column, cell in enumerate(given):
        if not cell and column not in used:
            names.append(None)
            continue
        name = stem = cell or f"column_{column + 1}"
        counts[stem] += 1
        if counts[stem] > 1 or not cell:
            while name in reserved:
                counts[stem] = max(counts[stem], 2)
                name = f"{stem}_{counts[stem]}"
                counts[stem] += name in reserved
        reserved.add(name)
        names.append(name)
    while names[-1] is None:
        names.pop()
    return names
