"""CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import Item
from aioloader.formats.fields import convert, convert_cells
from aioloader.formats.text import TextParser, not_text
from aioloader.tensors.table import Table

# Finding the cells of many CSV lines at once, where each line is a row of the header's width.

_QUOTE, _RETURN, _NEWLINE = b'"\r\n'
# Two characters that tables do not have. One is written where a cell ends, and the other over a quote that is not text.
_END, _DROPPED = b"\0", b"\x1a"


def regular_cells(text: bytes, delimiter: str, width: int) -> list[str] | None:
    """What a strict `csv.reader` gives, row after row, or None if some line needs a closer look.

    `text` is UTF-8 and ends with a newline, and `delimiter` is ASCII.
    """
    if _END in text or _DROPPED in text:
        return None
    codes = np.frombuffer(flat := bytearray(text), np.uint8)
    ends = np.flatnonzero((codes == ord(delimiter)) | (codes == _NEWLINE))
    quotes = np.flatnonzero(codes == _QUOTE) if b'"' in text else None
    if quotes is not None:
        ends = ends[quotes.searchsorted(ends) & 1 == 0]
    newlines = ends[width - 1 :: width]
    if not len(ends) or len(ends) % width or (codes[newlines] != _NEWLINE).any():
        return None
    if np.count_nonzero(codes[ends] == _NEWLINE) != len(newlines):
        return None
    codes[ends] = ord(_END)
    if returns := b"\r" in text:
        if (codes[newlines - 1] != _RETURN).any():
            return None
        codes[newlines - 1] = ord(_END)
    if b"\n" in flat or b"\r" in flat or (quotes is not None and not _mark_quotes(codes, quotes)):
        return None
    try:
        whole = flat.decode()
    except UnicodeError:
        return None
    cells = whole.replace(_DROPPED.decode(), "").split(_END.decode())
    cells.pop()
    if returns:
        del cells[width :: width + 1]
    return cells if all(map(str.strip, cells[::width])) else None


def _mark_quotes(codes: NDArray[np.uint8], quotes: NDArray[Any]) -> bool:
    """Leaves one quote of each doubled pair. False unless all others stand at the two ends of a cell."""
    opening, closing = quotes[::2], quotes[1::2]
    before, after = codes[opening - 1], codes[closing + 1]  # Before the first byte comes the last, a cell's end.
    if any(((beside != ord(_END)) & (beside != _QUOTE)).any() for beside in (before, after)):
        return False
    codes[opening[before != _QUOTE]] = codes[closing] = ord(_DROPPED)
    return True


# Finding a table's delimiter, header and column names from its first lines.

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


# CSV and TSV, as people and spreadsheets save them.

_WINDOW_LINES = 100
_WINDOW_BYTES = 1 << 20
_QUOTE_LINES = 20
_MOST_COLUMNS_FOR_A_ROW = 1000
_UNCLOSED = "a quote is opened and never closed: the file is truncated, or the quote should be doubled"


def _allow_fields_of(size: int) -> None:
    # The limit is the whole process's, so it is only ever raised, and only when a file needs it.
    if size > csv.field_size_limit():
        csv.field_size_limit(2**31 - 1)


class CsvParser(TextParser):
    """The layout is decided from a fixed number of first lines, however they arrive."""

    _preferred = ","

    def _begin(self, lines: list[bytes], final: bool) -> tuple[dict[str, Any], int] | FormatError | None:
        sizes = list(accumulate(map(len, lines[:_WINDOW_LINES])))
        count = next((index + 1 for index, size in enumerate(sizes) if index > 4 and size > _WINDOW_BYTES), None)
        if count is None and len(sizes) < _WINDOW_LINES and not final:
            return None
        options, window = self.options, lines[: count or _WINDOW_LINES]
        if options.delimiter is not None and (len(options.delimiter) != 1 or options.delimiter in '"\r\n'):
            return self._break(f"delimiter= is one character, not a quote or a line end; got {options.delimiter!r}")
        if b"\0" in window[0]:
            return self._break("this is not a table but binary data, or text that needs encoding=")
        texts, undecodable = self._decode(window)
        _allow_fields_of(sizes[len(window) - 1])
        try:
            if options.header is not False:
                layout = find_layout(texts, options.delimiter, self._preferred, titles=options.skip_rows is None)
            else:
                layout = layout_without_header(texts, options.delimiter, self._preferred)
        except Unclear as unclear:
            first, other = self._line or 0, (self._line or 0) + unclear.args[0]
            problem = f"the header may be this line or line {other + 1}: pass skip_rows={first} or skip_rows={other}"
            return self._bad_line(problem, 0, breaking=True)
        if layout is None:
            if count is None and len(window) < _WINDOW_LINES:
                return None
            return self._bad_line("the first rows are all empty: pass skip_rows=", 0, breaking=True)
        if undecodable and min(undecodable) < layout.end:
            return self._bad_line(self._not_text(), min(undecodable), breaking=True)
        *_, last = csv.reader([*texts[: layout.end], ""], delimiter=layout.delimiter, skipinitialspace=layout.spaced)
        if last:  # the empty line was swallowed by a quote
            return self._bad_line(_UNCLOSED, 0, breaking=True)
        if layout.like_data and options.header is None:
            problem = f"the first row looks like a record, {texts[layout.end - 1].strip()!r:.80}"
            remedy = "pass header=False if it is one, or header=True if it has the columns' names"
            return self._bad_line(f"{problem}: {remedy}", layout.end - 1, breaking=True)
        layout = layout._replace(names=list(options.names or layout.names))
        names = [name for name in layout.names if name is not None]
        known = set(names)
        for column in (*(options.columns or ()), *options.types):
            if column not in known:
                return self._break(f"there is no column {column!r}; the columns are {names}")
        return {"delimiter": layout.delimiter, "spaced": layout.spaced, "names": layout.names}, layout.end

    @cached_property
    def _positions(self) -> dict[Any, int]:
        """Where each column is in a row. None is a key if a column has no name."""
        return {name: position for position, name in enumerate(self._context["names"])}

    def _decode(self, lines: list[bytes]) -> tuple[list[str], set[int]]:
        """The lines as text, and the indexes of those that had to be patched."""
        if self._line_encoding in (None, "utf-8"):
            with suppress(UnicodeError):
                return list(map(bytes.decode, lines)), set()
        texts, undecodable = [], set()
        for index, line in enumerate(lines):
            try:
                texts.append(self._text(line))
            except UnicodeError:
                texts.append(line.decode("latin-1"))
                undecodable.add(index)
        return texts, undecodable

    def _not_text(self) -> str:
        return f"the line {not_text(self._encoding)}"

    def _records(self, lines: list[bytes], final: bool) -> tuple[Sequence[Item], Sequence[int], int]:
        texts, undecodable = self._decode(lines)
        names, columns, types = self._context["names"], self.options.columns, self.options.types
        width = len(names)
        plain = not undecodable and None not in self._positions
        reshape = columns is not None or bool(types)
        regular = None
        if self._enough_rows(len(lines)) and plain and (cells := self._leading_cells(texts)):
            regular = self._table(cells)
            if len(regular) == len(lines):
                return regular, range(len(lines)), len(lines)
        items: list[Item] = list(regular or ())
        used = done = len(items)
        firsts = list(range(done))
        for first, used, row in self._rows(lines, texts, done, final):
            if isinstance(row, FormatError):
                item: Item = row
            elif plain and len(row) == width and (row[0].strip() or "".join(row).strip()):
                item = dict(zip(names, row))  # noqa: B905 (the keyword alone costs a tenth of the time)
            elif not "".join(row).strip(" \t\r\n\x1a"):
                continue
            elif not undecodable.isdisjoint(range(first, used)):
                item = self._bad_line(self._not_text(), first)
            else:
                item = self._fit(row, first)
            if reshape and type(item) is dict:
                if columns is not None:
                    item = {column: item[column] for column in columns}
                if problem := convert(item, types, cells=True):
                    item = self._bad_line(problem, first)
            items.append(item)
            firsts.append(first)
        return items, firsts, used

    @property
    def _by_column(self) -> bool:
        plain = None not in self._positions and not self._context["spaced"] and self._context["delimiter"].isascii()
        return plain and self._line_encoding in (None, "utf-8")

    def _enough_rows(self, count: int) -> bool:
        """In a few very wide rows, a list for each column would cost more than a dict for each row."""
        return len(self._positions) <= _MOST_COLUMNS_FOR_A_ROW * count

    def _regular(self, text: bytes) -> Table | None:
        cells = regular_cells(text, self._context["delimiter"], len(self._positions))
        if cells is None or not self._enough_rows(count := len(cells) // len(self._positions)):
            return None
        return table if len(table := self._table(cells)) == count else None

    def _leading_cells(self, texts: list[str]) -> list[str]:
        """The cells of the rows before the first that needs a closer look."""
        names: list[str] = self._context["names"]
        cells: list[str] = []  # in one list, because a list for each row would set off the garbage collector
        width, reader = len(names), self._reader(texts)
        with suppress(csv.Error):
            for number, row in enumerate(reader, 1):
                if len(row) != width or reader.line_num != number or not row[0].strip():
                    break
                cells += row
        return cells

    def _table(self, cells: list[str]) -> Table:
        """Its rows stop before a cell that does not convert."""
        positions, types = self._positions, self.options.types
        texts = {name: cells[positions[name] :: len(positions)] for name in self.options.columns or positions}
        columns = {name: convert_cells(each, types[name]) if name in types else each for name, each in texts.items()}
        count = min(map(len, columns.values()))
        return Table({name: each if len(each) == count else each[:count] for name, each in columns.items()})

    def _reader(self, texts: Iterable[str]) -> Any:
        context = self._context
        return csv.reader(texts, delimiter=context["delimiter"], skipinitialspace=context["spaced"], strict=True)

    def _fit(self, row: list[str], index: int) -> Item:
        names = self._context["names"]
        if len(row) < len(names) or "".join(row[len(names) :]).strip():
            usual = "the first rows have" if self.options.header is False else "the header has"
            problem = f"{usual} {len(names)} fields but this row has {len(row)}, {row[:3]!s:.80}"
            return self._bad_line(f"{problem}: check its quotes, or pass delimiter= or skip_rows=", index)
        if any(cell.strip() for name, cell in zip(names, row, strict=False) if name is None):
            return self._bad_line("the row has a value in a column without a name: name it in the header", index)
        return {name: cell for name, cell in zip(names, row, strict=False) if name is not None}

    def _rows(
        self, lines: list[bytes], texts: list[str], first: int, final: bool
    ) -> Iterator[tuple[int, int, list[str] | FormatError]]:
        """Each complete row, after the indexes of its first line and of the line that follows it."""
        # After a stray quote, a few lines are read at a time: to follow each one to its end would be quadratic.
        reach, long_row = len(texts), None
        # Only then does a row of several lines need a closer look.
        wary = self._context["delimiter"] == "\t" or self._held > self.options.limits.max_record_bytes
        while first < len(texts):
            base, stop = first, len(texts) if first == long_row else min(len(texts), first + reach)
            reader = self._reader(map(texts.__getitem__, range(base, stop)))
            row: list[str] | None = None
            problem = ""
            try:
                for row in reader:
                    if (end := base + reader.line_num) > first + 1 and wary:
                        break
                    yield first, end, row
                    first = end
                else:
                    continue
            except csv.Error as error:
                row, end, problem = None, base + reader.line_num, str(error)
            if end == stop < len(texts) and (first > base or not self._stray_quote(texts[base:stop], False)):
                long_row = base
                continue
            if "field limit" in problem and csv.field_size_limit() < 2**31 - 1:
                _allow_fields_of(2**31 - 1)
                continue
            unclosed = "end of data" in problem
            # In a single column any line would do as a row, so there only a quote that cannot be read is text.
            unreadable = row is None and (final or not unclosed)
            if self._context["delimiter"] == "\t" and (len(self._context["names"]) > 1 or unreadable):
                stray = self._stray_quote(texts[first : min(end, first + _QUOTE_LINES)], unclosed and not final)
                if stray is None and not self._problem:
                    return
                if stray:
                    yield first, first + 1, texts[first].rstrip("\r\n").split("\t")
                    first += 1
                    reach = _QUOTE_LINES if len(self._positions) > 1 else reach
                    continue
            if sum(map(len, lines[first:end])) > self.options.limits.max_record_bytes:
                yield first, first, self._bad_line(self._too_long(), first, breaking=True)
                return
            if unclosed:
                if final:
                    yield first, first, self._bad_line(_UNCLOSED, first, breaking=True)
                return
            if row is None:
                yield first, end, self._bad_line("a quote inside a quoted field is not doubled", first)
            else:
                yield first, end, row
            first = end

    def _stray_quote(self, spanned: list[str], undecided: bool) -> bool | None:
        """Whether a quote is only text, in a TSV that never quotes: each line it would span is a row as it stands.

        None: it takes more lines to tell.
        """
        tabs = len(self._context["names"]) - 1
        if any(text.count("\t") != tabs for text in spanned if text.strip("\r\n")):
            return False
        return None if undecided and len(spanned) < _QUOTE_LINES else True


class TsvParser(CsvParser):
    _preferred = "\t"
