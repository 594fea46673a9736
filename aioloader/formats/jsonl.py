"""JSON Lines: one value on each line, read as `json.loads` reads it."""

import json
import re
from itertools import accumulate, islice
from typing import Any

import orjson

from aioloader.errors import FormatError
from aioloader.formats.base import Item
from aioloader.formats.fields import convert
from aioloader.formats.text import TextParser

# A line's shape shows quickly whether it may nest too deep, or hold an integer that orjson would make a float of.
_CLASSES = dict.fromkeys(b"0123456789", "0") | dict.fromkeys(b"[{", "[") | dict.fromkeys(b'."', ".")
_SHAPE = "".join(_CLASSES.get(byte, " ") for byte in range(256)).encode()
_DIGITS = b"0" * 19
_LONG_INTEGER = re.compile(rb"(?<![.0])0{19}").search
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_NOT_BRACKETS = bytes(set(range(256)) - set(_STEPS))
_LONG_LINE = 400  # from here on, a look at the values is quicker than one at every byte
_BLANK, _UNREAD = object(), object()


def _is_plain(value: Any, depth: int) -> bool:
    """Whether a short look shows that a container is shallow enough and has no float that was an integer."""
    if type(value) not in (dict, list) or len(value) > 32 or depth < 1:
        return False
    for each in value.values() if type(value) is dict else value:
        kind = type(each)
        if kind is float and abs(each) > 9e18:
            return False
        if (kind is dict or kind is list) and not _is_plain(each, min(depth - 1, 8)):
            return False
    return True


def _nests_deeper(line: bytes, depth: int) -> bool:
    brackets = _STRINGS.sub(b"", line).translate(None, _NOT_BRACKETS)
    return any(map(depth.__lt__, accumulate(map(_STEPS.__getitem__, brackets))))


class JsonlParser(TextParser):
    _is_json = True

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

    def _records(self, lines: list[bytes], final: bool) -> tuple[list[Item], list[int], int]:
        items: list[Item] = []
        firsts: list[int] = []
        loads, depth = orjson.loads, self.options.limits.max_depth
        utf8 = self._line_encoding in (None, "utf-8")
        reshape = self.options.columns is not None or bool(self.options.types)
        for index, line in enumerate(lines):
            try:
                item = loads(line) if utf8 else _UNREAD
            except orjson.JSONDecodeError:
                item = _UNREAD
            if len(line) < _LONG_LINE or not _is_plain(item, depth):
                shape = line.translate(_SHAPE)
                if len(line) > depth and shape.count(b"[") > depth and _nests_deeper(line, depth):
                    problem = f"the record nests over the limit of {depth}: raise max_depth= if that is right"
                    item = self._bad_line(problem, index)
                elif item is _UNREAD or (shape.find(_DIGITS) >= 0 and _LONG_INTEGER(shape)):
                    item = self._load(line, index)
            if item is not _BLANK:
                items.append(self._reshape(item, index) if reshape else item)
                firsts.append(index)
        return items, firsts, len(lines)

    def _load(self, line: bytes, index: int) -> Item:
        try:
            # Files joined with cat have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
            text = line.decode(self._line_encoding or "utf-8").lstrip("\ufeff").rstrip("\r\n")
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
