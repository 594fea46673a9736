"""Finding a table's delimiter, header and column names from its first lines."""

import csv
import re
from collections import Counter
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+$€£]?\d[-+\d.,:/ eE%]*").fullmatch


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


def find_layout(lines: list[str], given: str | None, preferred: str, *, titles: bool) -> Layout | None:
    """None when no row has anything in it. `titles`: something may stand above the header."""
    start = 0
    if hint := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0], re.IGNORECASE):
        given, start = given or hint[1], 1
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
    return Layout(delimiter, spaced, _names(rows[at], rows[at + 1 :]), rows[at].end)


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
