"""JSON Lines: one value on each line, read as `json.loads` reads it."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

import numpy as np

from aioloader.errors import FormatError
from aioloader.formats.base import Item
from aioloader.formats.fields import convert
from aioloader.formats.text import TextParser

try:
    from orjson import loads as _quick_load
except ImportError:  # It does not build for free-threaded Python.

    def _quick_load(line: bytes) -> Any:  # type: ignore[misc]
        return json.loads(line.decode())


# A line's shape shows quickly whether it may nest too deep, or hold an integer that orjson would make a float of.
_CLASSES = dict.fromkeys(b"0123456789", "0") | dict.fromkeys(b"[{", "[") | dict.fromkeys(b'."', ".")
_SHAPE = "".join(_CLASSES.get(byte, " ") for byte in range(256)).encode()
_DIGITS = b"0" * 19
_LONG_INTEGER = re.compile(rb"(?<![.0])0{19}").search
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NOT_BRACKETS = bytes(set(range(256)) - set(_STEPS))
_SIFTED_FROM = 1 << 13  # bytes; with fewer, a look at every line is quicker than NumPy
_BLANK, _UNREAD = object(), object()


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
    brackets = _STRINGS.sub(b"", line).translate(None, _NOT_BRACKETS)
    return any(map(depth.__lt__, accumulate(map(_STEPS.__getitem__, brackets))))


class JsonlParser(TextParser):
    _is_json = True

    @property
    def cuts_at_newlines(self) -> bool:
        return self._context is None or not self._wide

    def _begin(self, lines: list[bytes], final: bool) -> tuple[dict[str, Any], int] | FormatError | None:
        first = lines[0].strip()
        if not first.startswith((b"[", b"{")) or type(value := self._load(first, 0)) is dict:
            return {}, 0
        second = next((line for line in islice(lines, 1, None) if not line.isspace()), None)
        if second is None and not final:
            return None
        if isinstance(value, list):
            document = second is None and all(isinstance(each, dict) for each in value)
        elif second is None:
            document = False
        else:
            continued = first.endswith((b",", b"[", b"{")) or second.lstrip().startswith((b",", b"]"))
            document = first == b"[" or (continued and type(self._load(second, 0)) not in (dict, list))
        if not document:
            return {}, 0
        what, fix = ("one JSON array", ".[]") if first.startswith(b"[") else ("pretty-printed JSON", ".")
        problem = f"this is {what}, not JSONL with a record on each line: convert it with jq -c '{fix}'"
        return self._bad_line(problem, 0, breaking=True)

    def _records(self, lines: list[bytes], final: bool) -> tuple[Sequence[Item], Sequence[int], int]:
        items: list[Item] = []
        unread, depth = [], self.options.limits.max_depth
        values = map(_quick_load, lines if self._line_encoding in (None, "utf-8") else ())
        while len(items) < len(lines):
            with suppress(ValueError, RecursionError):
                items.extend(values)
            if len(items) < len(lines):
                unread.append(len(items))
                items.append(_UNREAD)
        for index in {*unread, *_suspects(lines, depth)}:
            line = lines[index]
            shape = line.translate(_SHAPE)
            if len(line) > depth and shape.count(b"[") > depth and _nests_deeper(line, depth):
                problem = f"the record nests over the limit of {depth}: raise max_depth= if that is right"
                items[index] = self._bad_line(problem, index)
            elif items[index] is _UNREAD or (shape.find(_DIGITS) >= 0 and _LONG_INTEGER(shape)):
                items[index] = self._load(line, index)
        firsts: Sequence[int] = range(len(lines))
        if unread:
            firsts = [index for index in firsts if items[index] is not _BLANK]
            items = [items[index] for index in firsts]
        if self.options.columns is not None or self.options.types:
            items = list(map(self._reshape, items, firsts))
        return items, firsts, len(lines)

    def _load(self, line: bytes, index: int) -> Item:
        try:
            # Files joined with cat have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
            text = self._text(line).lstrip("\ufeff").rstrip("\r\n")
            return json.loads(text) if text.strip(" \t\x1a") else _BLANK
        except UnicodeError:
            problem = f"the line is not {self._encoding or 'UTF-8'} text: pass encoding= if the file has another"
        except json.JSONDecodeError as error:
            problem = f"the line is not JSON ({error.msg}: column {error.colno}): {text[:60]!r}"
        except (ValueError, RecursionError) as error:
            problem = f"the line is more than Python can read as JSON ({error})"
        return self._bad_line(problem, index)

    def _reshape(self, item: Item, index: int) -> Item:
        columns = self.options.columns
        if not isinstance(item, dict):
            if columns is None or isinstance(item, FormatError):
                return item
            return self._bad_line("the line is not an object, so it has no columns", index)
        if columns is not None:
            try:
                item = {column: item[column] for column in columns}
            except KeyError as error:
                return self._bad_line(f"there is no column {error}, only {list(item)!s:.500}", index)
        problem = convert(item, self.options.types, cells=False)
        return self._bad_line(problem, index) if problem else item
