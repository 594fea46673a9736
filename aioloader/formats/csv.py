"""CSV and TSV, as people and spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

from aioloader.errors import FormatError
from aioloader.formats.base import Item
from aioloader.formats.csv_cells import regular_cells
from aioloader.formats.encoding import not_text
from aioloader.formats.fields import convert, convert_cells
from aioloader.formats.layout import Unclear, find_layout, layout_without_header
from aioloader.formats.text import TextParser
from aioloader.tensors.table import Table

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
