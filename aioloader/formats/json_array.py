"""One JSON array, whose elements are the records. It is cut at its own commas, so its lines do not matter."""

import codecs
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark, Options
from aioloader.formats.json_values import NOT_BRACKETS, STRINGS, JsonValues
from aioloader.formats.quick_json import without_escapes

_QUOTE, _COMMA, _OPEN, _CLOSE = 1, 2, 3, 4
_KINDS = {ord('"'): _QUOTE, ord(","): _COMMA} | dict.fromkeys(b"[{", _OPEN) | dict.fromkeys(b"]}", _CLOSE)
_KIND_OF = bytes(_KINDS.get(byte, 0) for byte in range(256))
_STEP_OF = np.array([0, 0, 0, 1, -1])
_SPACE = b" \t\r\n"
_SCANNED_AT_ONCE = 1 << 18  # bytes, each of which may cost several integers
_BETWEEN_OBJECTS = re.compile(rb"}\s*,\s*{").search
_LOST = ", so the elements after it cannot be told apart"


class ArrayScanner:
    """Finds an array's own commas and its end, in bytes that are cut anywhere. It checks nothing else."""

    def __init__(self) -> None:
        self.closed = False
        self.in_string = False
        self._depth = 0  # of the next byte, within its element
        self._escaping = False

    def separators(self, data: bytes) -> list[int]:
        """Where they are in `data`, which follows the opening bracket. Once it is `closed`, the last is the end."""
        found: list[int] = []
        for start in range(0, len(data), _SCANNED_AT_ONCE):
            if not self.closed:
                found += (self._scan(data[start : start + _SCANNED_AT_ONCE]) + start).tolist()
        return found

    def _scan(self, data: bytes) -> NDArray[Any]:
        data = without_escapes(b"\\" + data)[1:] if self._escaping else without_escapes(data)
        self._escaping = data.endswith(b"\\")
        every = np.frombuffer(data.translate(_KIND_OF), np.uint8)
        places = np.flatnonzero(every != 0)
        if not len(places):
            return places
        kinds = every[places]
        quoted = np.logical_xor.accumulate(kinds == _QUOTE) != self.in_string
        kinds[quoted] = 0
        depths = np.cumsum(_STEP_OF[kinds]) + self._depth
        self.in_string, self._depth = bool(quoted[-1]), int(depths[-1])
        separates = (kinds == _COMMA) & (depths == 0)
        if depths.min() < 0:
            end = np.argmax(depths < 0)
            self.closed, separates[end], separates[end + 1 :] = True, True, False
        found: NDArray[Any] = places[separates]
        return found


class JsonArrayParser(JsonValues):
    """Its "lines" are the elements, each with the bracket or comma before it.

    So a mark is at a separator, and the byte there tells whether the array begins, goes on or has ended.
    """

    _unit = "element"

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._scanner: ArrayScanner | None = None  # until the first separator
        self._ended = False
        self._whole = True
        self._located = (0, 0, 0)  # an index into `_lines`, and the bytes and the newlines before it

    def finish(self, *, whole: bool = True) -> Sequence[Item]:
        self._whole = whole
        return super().finish(whole=whole)

    def _use(self, encoding: str | None) -> None:
        super()._use(encoding)
        if encoding not in (None, "utf-8") and not self._wide:  # In Shift JIS, half a letter may look like a bracket.
            self._wide, self._line_encoding = codecs.getincrementaldecoder(str(encoding))(), "utf-8"

    def _begin(self, lines: list[bytes], final: bool) -> tuple[dict[str, Any], int]:
        return {"array": True}, 0

    def _split(self, data: bytes, final: bool) -> None:
        if self._scanner is None:
            data = self._open(data)
        if self._scanner is not None and not self._ended:
            data = self._cut(self._scanner, data)
        if self._ended:
            if data.strip(_SPACE + b"\x1a"):
                self._problem = (
                    "there is more after the end of the JSON array: give each array a file of its own, "
                    "or pass skip_rows=0 if each line is a record"
                )
        elif final and not self._problem:
            last = b"".join(self._tail)
            # A number may have lost digits, but a value that closes is all there.
            if not self._whole or (last.rstrip().endswith((b"}", b"]", b'"')) and _parses(last[1:])):
                self._keep([last])
            if self._whole:
                self._problem = "the JSON array never ends: the file is truncated, or a bracket or a quote is missing"

    def _open(self, data: bytes) -> bytes:
        """Takes the first separator, and returns what follows it."""
        rest = data.lstrip(_SPACE)
        self._keep([data[: len(data) - len(rest)]] if len(rest) < len(data) else [])
        if rest.startswith((b"[", b",", b"]")):
            self._scanner, self._ended = ArrayScanner(), rest.startswith(b"]")
            self._tail, self._tail_size = [rest[:1]], 1
        elif rest:
            self._problem = "no element of a JSON array begins here: the file has changed"
        return rest[1:]

    def _cut(self, scanner: ArrayScanner, data: bytes) -> bytes:
        """Takes the elements that `data` completes. Returns what follows the end of the array."""
        cuts, elements = scanner.separators(data), []
        if cuts:
            elements = [b"".join([*self._tail, data[: cuts[0]]]), *[data[a:b] for a, b in pairwise(cuts)]]
            self._tail, self._tail_size, data = [], 0, data[cuts[-1] :]
        if not scanner.closed:
            self._tail.append(data)
            self._tail_size += len(data)
        sizes, limit = [*map(len, elements), self._tail_size], self.options.limits.max_record_bytes + 1
        if max(sizes) > limit:
            del elements[next(index for index, size in enumerate(sizes) if size > limit) :]
            self._problem = self._too_long()
        elif scanner.closed and not data.startswith(b"]"):
            elements.pop()
            self._problem = f"a brace in this element closes nothing{_LOST}"
        elif scanner.closed:
            self._ended = True
            if elements[-1].rstrip(_SPACE) == b"[":  # An empty array, which is as good as space.
                elements = [b" " + elements[-1][1:]]
        self._keep(elements)
        return data[1:]

    def _keep(self, elements: list[bytes]) -> None:
        self._lines += elements
        self._held += sum(map(len, elements))

    def _records(self, lines: list[bytes], final: bool) -> tuple[Sequence[Item], Sequence[int], int]:
        texts = [line[1:] for line in lines]
        items, firsts = self._values(texts)
        if FormatError in map(type, items):
            for index, item in enumerate(items):
                if type(item) is FormatError and not (_parses(texts[index]) or _is_bounded(texts[index])):
                    self.broken = True
                    items[index] = FormatError(f"{item}{_LOST}", self.name, item.offset, item.line)
                    return items[: index + 1], firsts[: index + 1], index
        return items, firsts, len(lines)

    def _load(self, text: bytes, index: int) -> Item:
        if not text.strip(_SPACE):
            return self._bad_line("a comma has no element beside it: remove the comma", index)
        try:
            return json.loads(self._text(text))
        except json.JSONDecodeError as error:
            near = error.doc[max(0, error.pos - 40) : error.pos + 20].strip()
            return self._bad_line(f"the element is not JSON ({error.msg.removesuffix(' at')}, near {near!r})", index)
        except (ValueError, RecursionError) as error:
            return self._unreadable(error, index)

    def _drop(self, count: int) -> None:
        line = None if self._line is None else self._line + b"".join(self._lines[:count]).count(b"\n")
        super()._drop(count)
        self._line, self._located = line, (0, 0, 0)

    def _bad_line(self, problem: str, index: int, *, breaking: bool = False) -> FormatError:
        # Going on from the last error keeps many errors linear in time.
        start, size, newlines = self._located if self._located[0] <= index else (0, 0, 0)
        passed = self._lines[start:index]
        size, newlines = size + sum(self._sizes(passed)), newlines + b"".join(passed).count(b"\n")
        self._located = index, size, newlines
        if not breaking:
            element = self._lines[index]
            lead = element[: len(element) - len(element[1:].lstrip(_SPACE))]
            size, newlines = size + self._sizes([lead])[0], newlines + lead.count(b"\n")
        offset, line = self._offset + size, None if self._line is None else self._line + newlines + 1
        self.broken |= breaking
        # A line alone says little when the whole array is on it.
        where = f"offset {offset}" if line is None else f"line {line}, offset {offset}"
        return FormatError(f"{self.name}, {where}: {problem}", self.name, offset, line)


def _parses(element: bytes) -> bool:
    try:
        json.loads(element.decode("latin-1"))
    except (ValueError, RecursionError):
        return False
    return True


def _is_bounded(element: bytes) -> bool:
    """Whether a bad element seems to end where it was cut. A stray quote or bracket moves the cuts."""
    if any(map(_BETWEEN_OBJECTS, STRINGS.findall(element))):
        return False
    opened = bytearray()
    for bracket in STRINGS.sub(b"", element).translate(None, NOT_BRACKETS):
        if bracket in b"[{":
            opened.append(bracket + 2)  # the one that closes it
        elif not opened or opened.pop() != bracket:
            return False
    return not opened
