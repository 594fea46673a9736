"""JSON Lines, and one JSON array of records, which goes by the same names. Values are as `json.loads` reads them."""

import codecs
import json
import re
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Mark, Options, Parser
from aioloader.formats.fields import reshaped
from aioloader.formats.text import TextParser, declared, not_text
from aioloader.order.columns import Column
from aioloader.tensors.table import Table

try:  # It refuses some of what `json.loads` takes, and makes floats of long integers.
    from orjson import loads as quick_load
except ImportError:  # It does not build for free-threaded Python.

    def quick_load(text: bytes | bytearray) -> Any:  # type: ignore[misc]
        return json.loads(text.decode())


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


def without_escapes(text: bytes) -> bytes:
    """As long as `text`, but every quote in it opens or closes a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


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
    """JSON values that each have a piece of the file to themselves."""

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
        if isinstance(item, FormatError):
            return item
        item, problem = reshaped(item, self.options, f"the {self._unit} is not an object")
        return self._bad_line(problem, index) if problem else item


# Reading JSON lines by column, where all are flat objects with the same keys, written the same way.
#
# The keys are checked and blanked out, which leaves one flat list of the values. So no dict is made for a line.
#
# `pyarrow.json` took 2.0 ms where this takes 1.5, for 6,000 lines of three fields. It also gives other records: 1.0 for
# a 1 among floats, None for a missing key, and dates for some strings.

_LEAST_LINES = 200  # and as many again for every ten keys: with fewer, the calls to NumPy cost more than they save
_LONGEST_MEAN_LINE = 512  # bytes, on average: in longer ones, the time goes into the text and not into the dicts
_LOOKS = 8
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_FIELD = re.compile(rb'[{,] *(%s) *: *(%s|[^"\[\]{},]++)' % (_STRING, _STRING))
_SCALARS = frozenset({str, int, float, bool, type(None)})


def regular_table(text: bytes) -> Table | None:
    """What `json.loads` gives for each line, or None if the lines are not that regular."""
    first, *others = some = [_line_at(text, len(text) * look // _LOOKS) for look in range(_LOOKS)]
    if (mean := sum(map(len, some)) / _LOOKS) > _LONGEST_MEAN_LINE or not (fields := _fields(first)):
        return None
    count = without_escapes(first).count(b'"')
    if len(text) < mean * _LEAST_LINES * max(1, len(fields) / 10):
        return None
    end = first[fields[-1].end() :]
    if not text.endswith(end) or any(without_escapes(line).count(b'"') != count for line in others):
        return None
    # With the last line's end moved to the front, the same text comes before the first value of every line.
    flat = bytearray().join([end, text])
    quotes = np.flatnonzero(np.frombuffer(without_escapes(text), np.uint8) == ord('"'))
    lines, surplus = divmod(len(quotes), count)
    if surplus:
        return None
    column = 0
    for number, field in enumerate(fields):
        key = (b"" if number else end) + first[field.start() : field.start(2)]
        places = quotes[column::count] + (len(end) - key.index(b'"'))
        windows: Any = np.ndarray(len(flat) - len(key) + 1, f"V{len(key)}", flat, strides=(1,))
        if places[-1] >= len(windows) or windows[places].tobytes() != key * lines:
            return None
        windows[places] = np.void(b",".ljust(len(key)))
        column += 4 if field[2].startswith(b'"') else 2
    flat[0], flat[-len(end) :] = ord("["), b"]".ljust(len(end))
    if b"\n" in flat or b"\r" in flat:  # To JSON they are only spaces.
        return None
    try:
        values, names = quick_load(flat), [quick_load(field[1]) for field in fields]
    except (ValueError, RecursionError):
        return None
    if len(values) != len(names) * lines or len(set(names)) != len(names):
        return None
    columns = {}
    for number, name in enumerate(names):
        if (each := _column(values[number :: len(names)])) is None:
            return None
        columns[name] = each
    return Table(columns)


def _line_at(text: bytes, at: int) -> bytes:
    return text[text.rfind(b"\n", 0, at) + 1 : text.find(b"\n", at) + 1]


def _fields(line: bytes) -> list[re.Match[bytes]]:
    """The keys and values of a flat object. There are none if the line is anything else."""
    fields = list(_FIELD.finditer(line)) if line.startswith(b"{") and line.count(b"{") < _LOOKS else []
    if not fields or fields[0].start() or line[fields[-1].end() :] not in (b"}\n", b"}\r\n"):
        return []
    return fields if all(a.end() == b.start() and b[0].startswith(b",") for a, b in pairwise(fields)) else []


def _column(values: list[Any]) -> Column | None:
    """None if a value is nested, or may be a long integer that was made a float."""
    kinds = set(map(type, values))
    if kinds == {int}:
        with suppress(struct.error):  # over 64 bits
            return _packed(values, "q")
    if float in kinds:
        floats = _packed(values if len(kinds) == 1 else [x for x in values if type(x) is float], "d")
        if not (abs(floats) < 2.0**63).all():
            return None
        if len(kinds) == 1:
            return floats
    return values if kinds <= _SCALARS else None


def _packed(numbers: list[Any], code: str) -> NDArray[Any]:
    """`struct` is quicker at this than NumPy."""
    array = np.empty(len(numbers), np.int64 if code == "q" else np.float64)
    struct.pack_into(f"{len(numbers)}{code}", array.data, 0, *numbers)
    return array


# One JSON array, whose elements are the records. It is cut at its own commas, so its lines do not matter.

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


# JSON Lines, and telling it from one JSON array.

# A first line that is an array may have others below it. After this many bytes of it, it is taken to have none.
_LONGEST_LINE = 32 << 20
_LONGEST_LINE_IN_JSON = 4 << 20
_NAMED_JSON = re.compile(r"\.json(?![\w/\\])", re.IGNORECASE).search
_TELLING_LINES = 5
_LINES_TO_FIND_A_LIST = 100
_LINES = re.compile(rb"\S[^\r\n]*+").finditer
_TOKENS = re.compile(rb"(%s)\s*:\s*\[|%s|[\[\]{}]" % (STRINGS.pattern, STRINGS.pattern)).finditer


class JsonlParser(Parser):
    """Holds the start of the file until that shows which parser it needs."""

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._parser: Parser | None = None
        self._head = bytearray()
        self._retry_at = HEAD_BYTES
        if mark is not None and mark.context is not None:
            self._parser = (JsonArrayParser if mark.context.get("array") else JsonLinesParser)(name, options, mark)

    @property
    def cuts_at_newlines(self) -> bool:
        return self._parser is None or self._parser.cuts_at_newlines

    def mark(self) -> Mark:
        return Mark() if self._parser is None else self._parser.mark()

    def feed(self, data: bytes) -> Sequence[Item]:
        return self._feed(data, final=False)

    def finish(self, *, whole: bool = True) -> Sequence[Item]:
        held = self._feed(b"", final=True) if self._parser is None else []
        assert self._parser is not None
        self._parser.starts = self.starts
        items = self._parser.finish(whole=whole)
        self.broken = self._parser.broken
        return [*held, *items] if held else items

    def _feed(self, data: bytes, final: bool) -> Sequence[Item]:
        if self._parser is None:
            self._head += data
            if len(self._head) < self._retry_at and not final:
                return []
            data = bytes(self._head)
            if (array := self._is_array(data, final)) is None:
                self._retry_at = 2 * len(data)
                return []
            self._parser = (JsonArrayParser if array else JsonLinesParser)(self.name, self.options)
            self._head.clear()
        self._parser.starts = self.starts
        items = self._parser.feed(data)
        self.broken = self._parser.broken
        return items

    def _is_array(self, head: bytes, final: bool) -> bool | None:
        """None if it takes more bytes to tell."""
        named_json = bool(_NAMED_JSON(self.name))
        limit = _LONGEST_LINE_IN_JSON if named_json else _LONGEST_LINE
        enough = len(head) > limit
        try:
            encoding, start = declared(head, self.options.encoding)
        except LookupError:
            return False
        text = head[start:limit]
        if encoding not in (None, "utf-8"):
            text = codecs.getincrementaldecoder(str(encoding))("replace").decode(text).encode(errors="replace")
        text = text.lstrip(b" \t\r\n")
        if self.options.skip_rows is not None or not text.startswith(b"["):
            return False if text or final or enough else None
        first, *others = (match[0].rstrip() for match in islice(_LINES(text.rstrip(b"\x1a")), _TELLING_LINES + 1))
        if not (others or final or enough):
            return None
        if others:
            scanner = ArrayScanner()
            scanner.separators(first[1:])
            if scanner.closed or scanner.in_string:
                return False
            if len(others) == _TELLING_LINES:
                return _goes_on(first, others[:-1], last=False)
            return _goes_on(first, others, last=not enough) if final or enough else None
        if enough:
            return named_json or first[1:].lstrip().startswith(b"{")
        value = _value_of(first)
        return named_json or not isinstance(value, list) or all(isinstance(each, dict) for each in value)


class JsonLinesParser(JsonValues):
    @property
    def cuts_at_newlines(self) -> bool:
        return self._context is None or not self._wide

    def _begin(self, lines: list[bytes], final: bool) -> tuple[dict[str, Any], int] | FormatError | None:
        first = lines[0].strip()
        openers = (b"{",) if self.options.skip_rows is None else (b"{", b"[")
        if not first.startswith(openers) or type(self._load(first, 0)) in (dict, list):
            return {}, 0
        others = list(islice(filter(None, map(bytes.strip, islice(lines, 1, None))), 2))
        if len(others) < 2 and not final:
            return None
        separated = any(line.startswith((b",", b"]")) for line in others)
        unfinished = others and first.endswith((b",", b"[", b"{")) and not _is_whole(others[0])
        if not (separated or unfinished):
            return {}, 0
        if len(lines) < _LINES_TO_FIND_A_LIST and not final:
            return None
        return self._bad_line(_not_lines(b"".join(lines[:_LINES_TO_FIND_A_LIST])), 0, breaking=True)

    @property
    def _by_column(self) -> bool:
        return self.options.tables and not self.options.types and self._line_encoding in (None, "utf-8")

    def _regular(self, text: bytes) -> Table | None:
        table, columns = regular_table(text), self.options.columns
        if table is None or columns is None:
            return table
        return Table({name: table.columns[name] for name in columns}) if {*columns} <= {*table.columns} else None

    def _records(self, lines: list[bytes], final: bool) -> tuple[Sequence[Item], Sequence[int], int]:
        return *self._values(lines), len(lines)

    def _load(self, line: bytes, index: int) -> Item:
        try:
            # Files joined with cat have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
            text = self._text(line).lstrip("\ufeff").rstrip("\r\n")
            return json.loads(text) if text.strip(" \t\x1a") else BLANK
        except json.JSONDecodeError as error:
            return self._bad_line(f"the line is not JSON ({error.msg}: column {error.colno}): {text[:60]!r}", index)
        except (ValueError, RecursionError) as error:
            return self._unreadable(error, index)


def _value_of(line: bytes) -> Any:
    """Enough to tell its kind, in any encoding. None if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(line.decode("latin-1"))


def _is_whole(line: bytes) -> bool:
    return type(_value_of(line)) in (dict, list)


def _goes_on(first: bytes, others: list[bytes], *, last: bool) -> bool:
    """Whether a first line that leaves an array open begins a document, and is not just a bad line of JSONL.

    In one document, two lines in a row are never both whole values, and nor is the `last` line.
    """
    return first == b"[" or not any(map(all, pairwise([*map(_is_whole, others), last])))


def _not_lines(start: bytes) -> str:
    """What is wrong with a document of several lines that begins with `start`."""
    if start.lstrip().startswith(b"["):
        return "this is one JSON array, which is read only from the top of a file: leave out skip_rows="
    depth, keys = 0, []
    for token in _TOKENS(start):
        if token[1] and depth == 1:
            keys.append(token[1].decode(errors="replace"))
        depth += 1 if token[1] or token[0] in b"[{" else -1 if token[0] in b"]}" else 0
    problem = "this is a pretty-printed JSON object, not an array of records or JSONL with a record on each line. "
    if keys:
        problem += f"If it wraps the records, as its list {keys[0]:.80}, take them out with jq -c '.{keys[0]:.80}[]'. "
    return f"{problem}If the object is itself a record, convert it with jq -c ."
