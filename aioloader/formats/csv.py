"""CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from aioloader.checks import MissingExtra, require
from aioloader.errors import FormatError
from aioloader.formats.base import Item, Options
from aioloader.formats.fields import convert, converted
from aioloader.formats.text import TextParser, has_lone_return, not_text
from aioloader.order.columns import Column
from aioloader.tensors.table import Table, floats_with_nulls

# Regular lines, by column.

# With less text than this, and as much again for each 16 columns, a call to pyarrow costs more than it saves.
_LEAST_BYTES = 1 << 12
# pyarrow forgives text after a closing quote, and a quote that never closes. This matches lines that have neither.
_SOUND_QUOTES = rb'(?:[^"]*+(?:(?<=[^%(d)s\n])"|"(?:[^"]*+"")*+[^"]*+"(?=[%(d)s\r\n])))*+[^"]*+'


@cache
def _pyarrow() -> Any:
    with suppress(MissingExtra):
        require("pyarrow.csv", "tables", "reading CSV by column")
        return require("pyarrow", "tables", "reading CSV by column")


def regular_table(text: bytes, delimiter: str, names: list[str], options: Options) -> Table | None:
    """What the row parser gives, if each line is a good record and pyarrow is there. `text` ends with a newline."""
    if len(text) < _LEAST_BYTES * (1 + len(names) / 16) or (arrow := _pyarrow()) is None:
        return None
    if text.startswith("\ufeff".encode()) or b"\0" in text or has_lone_return(text):
        return None
    if b'"' in text and not re.fullmatch(_SOUND_QUOTES % {b"d": re.escape(delimiter.encode())}, text):
        return None
    # pyarrow's own allocator takes several huge pages for each thread, and each open file has a thread.
    pool = arrow.system_memory_pool()
    # A thread of pyarrow's may be the last to hold the text. It must not need the GIL for that as Python exits.
    memoryview(copy := arrow.allocate_buffer(len(text), pool)).cast("B")[:] = text
    try:  # On the main thread, `read_csv` would take over Ctrl-C.
        table = arrow.csv.open_csv(
            copy,
            arrow.csv.ReadOptions(use_threads=False, block_size=len(text), column_names=names),
            arrow.csv.ParseOptions(delimiter=delimiter),
            arrow.csv.ConvertOptions(column_types=dict.fromkeys(names, arrow.string())),
            pool,
        ).read_all()
        if len(table) != np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")):
            return None
        columns = {name: _column(table[name], options.types.get(name), pool) for name in options.columns or names}
    except Exception:  # The row parser says what is wrong, also where a function of the user's has raised.
        return None
    # A row of blank cells is no record.
    has_numbers = any(type(column) is np.ndarray for column in columns.values())
    is_filled = has_numbers or any(all(map(str.strip, column.to_numpy())) for column in table.columns)
    return Table(columns) if is_filled else None


def _column(cells: Any, kind: Callable[[Any], Any] | None, pool: Any) -> Column:
    if kind is int or kind is float:
        # pyarrow refuses some of the numbers that Python takes, and takes two that Python refuses: 0x1f and nan(1).
        digits = b"".join(chunk.buffers()[2] for chunk in cells.chunks)
        if not any(sign in digits for sign in b"xX("):
            with suppress(ValueError):
                cast = require("pyarrow.compute", "tables", "reading CSV by column").cast
                return np.asarray(cast(cells, "int64" if kind is int else "float64", memory_pool=pool).to_numpy())
    texts: list[str] = cells.to_numpy().tolist()
    values = texts if kind is None else [converted(text, kind) if text.strip() else None for text in texts]
    return floats_with_nulls(values) if kind is float else values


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


# The row parser.

_WINDOW_LINES = 100
_WINDOW_BYTES = 1 << 20
_QUOTE_LINES = 20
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
        plain = not undecodable and None not in names
        reshape = columns is not None or bool(types)
        items: list[Item] = []
        firsts, used = [], 0
        for first, used, row in self._rows(lines, texts, final):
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

    @cached_property
    def _by_column(self) -> bool:
        context = self._context
        plain = None not in context["names"] and not context["spaced"] and context["delimiter"].isascii()
        return plain and self._line_encoding in (None, "utf-8")

    def _regular(self, text: bytes) -> Table | None:
        return regular_table(text, self._context["delimiter"], self._context["names"], self.options)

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
        self, lines: list[bytes], texts: list[str], final: bool
    ) -> Iterator[tuple[int, int, list[str] | FormatError]]:
        """Each complete row, after the indexes of its first line and of the line that follows it."""
        # After a stray quote, a few lines are read at a time: to follow each one to its end would be quadratic.
        first, reach, long_row = 0, len(texts), None
        delimiter, spaced, width = self._context["delimiter"], self._context["spaced"], len(self._context["names"])
        # Only then does a row of several lines need a closer look.
        wary = delimiter == "\t" or self._held > self.options.limits.max_record_bytes
        while first < len(texts):
            base, stop = first, len(texts) if first == long_row else min(len(texts), first + reach)
            some = map(texts.__getitem__, range(base, stop))
            reader = csv.reader(some, delimiter=delimiter, skipinitialspace=spaced, strict=True)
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
            if delimiter == "\t" and (width > 1 or unreadable):
                stray = self._stray_quote(texts[first : min(end, first + _QUOTE_LINES)], unclosed and not final)
                if stray is None and not self._problem:
                    return
                if stray:
                    yield first, first + 1, texts[first].rstrip("\r\n").split("\t")
                    first += 1
                    reach = _QUOTE_LINES if width > 1 else reach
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
