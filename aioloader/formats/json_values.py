"""JSON values that each have a piece of a file to themselves, read as `json.loads` reads them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from aioloader.errors import FormatError
from aioloader.formats.base import Item
from aioloader.formats.encoding import not_text
from aioloader.formats.fields import convert
from aioloader.formats.quick_json import quick_load
from aioloader.formats.text import TextParser

# A line's shape shows quickly whether it may nest too deep, or hold an integer that orjson would make a float of.
_CLASSES = dict.fromkeys(b"0123456789", "0") | dict.fromkeys(b"[{", "[") | dict.fromkeys(b'."', ".")
_SHAPE = "".join(_CLASSES.get(byte, " ") for byte in range(256)).encode()
_DIGITS = b"0" * 19
_LONG_INTEGER = re.compile(rb"(?<![.0])0{19}").search
STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
NOT_BRACKETS = bytes(set(range(256)) - set(_STEPS))
_SIFTED_FROM = 1 << 13  # bytes; with fewer, a look at every line is quicker than NumPy
BLANK, _UNREAD = object(), object()


def _suspects(lines: list[bytes], depth: int) -> Iterable[int]:
    """The lines with more brackets than `depth`, or a long run of digits. There may be others among them."""
    data = np.frombuffer(b"".join(lines), np.uint8)
    if len(data) < _SIFTED_FROM:
        return range(len(lines))
    # Any 19 digits in a row cover four aligned groups of four.
    groups = (data[: len(data) // 4 * 4] - ord("0") < 10).view(np.uint32) == 0x01010101
    pairs = groups[1:] & groups[:-1]
    digits = 4 * np.flatnonzero(pairs[2:] & pairs[:-2])
    if not len(digits) and max(map(len, lines)) <= depth:
        return ()
    ends = np.cumsum(np.fromiter(map(len, lines), np.int64, len(lines)))
    brackets = np.bincount(ends.searchsorted(np.flatnonzero(data | 32 == ord("{")), "right"))
    return {*ends.searchsorted(digits, "right").tolist(), *np.flatnonzero(brackets > depth).tolist()}


def _nests_deeper(line: bytes, depth: int) -> bool:
    brackets = STRINGS.sub(b"", line).translate(None, NOT_BRACKETS)
    return any(map(depth.__lt__, accumulate(map(_STEPS.__getitem__, brackets))))


class JsonValues(TextParser):
    _is_json = True
    _unit = "line"  # what messages call the text of one value

    def _load(self, line: bytes, index: int) -> Item:
        """The slow way, for what `quick_load` refuses or may get wrong. It may give `BLANK`."""
        raise NotImplementedError

    def _values(self, lines: list[bytes]) -> tuple[list[Item], Sequence[int]]:
        """The items, and the index of each in `lines`."""
        items: list[Item] = []
        unread, depth = [], self.options.limits.max_depth
        values = map(quick_load, lines if self._line_encoding in (None, "utf-8") else ())
        while len(items) < len(lines):
            with suppress(ValueError, RecursionError):
                items.extend(values)
            if len(items) < len(lines):
                unread.append(len(items))
                items.append(_UNREAD)
        for index in sorted({*unread, *_suspects(lines, depth)}):
            line = lines[index]
            shape = line.translate(_SHAPE)
            if len(line) > depth and shape.count(b"[") > depth and _nests_deeper(line, depth):
                problem = f"the record nests over the limit of {depth}: raise max_depth= if that is right"
                items[index] = self._bad_line(problem, index)
            elif items[index] is _UNREAD or (shape.find(_DIGITS) >= 0 and _LONG_INTEGER(shape)):
                items[index] = self._load(line, index)
        firsts: Sequence[int] = range(len(lines))
        if unread:
            firsts = [index for index in firsts if items[index] is not BLANK]
            items = [items[index] for index in firsts]
        if self.options.columns is not None or self.options.types:
            items = list(map(self._reshape, items, firsts))
        return items, firsts

    def _unreadable(self, error: Exception, index: int) -> FormatError:
        if isinstance(error, UnicodeError):
            problem = not_text(self._encoding)
        else:
            problem = f"is more than Python can read as JSON ({error})"
        return self._bad_line(f"the {self._unit} {problem}", index)

    def _reshape(self, item: Item, index: int) -> Item:
        columns = self.options.columns
        if not isinstance(item, dict):
            if columns is None or isinstance(item, FormatError):
                return item
            return self._bad_line(f"the {self._unit} is not an object, so it has no columns", index)
        if columns is not None:
            try:
                item = {column: item[column] for column in columns}
            except KeyError as error:
                return self._bad_line(f"there is no column {error}, only {list(item)!s:.500}", index)
        problem = convert(item, self.options.types, cells=False)
        return self._bad_line(problem, index) if problem else item
