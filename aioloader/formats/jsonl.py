"""JSON Lines, and telling it from one JSON array, which goes by the same names."""

import codecs
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark, Options, Parser
from aioloader.formats.encoding import declared
from aioloader.formats.json_array import ArrayScanner, JsonArrayParser
from aioloader.formats.json_columns import regular_table
from aioloader.formats.json_values import BLANK, STRINGS, JsonValues
from aioloader.formats.sniff import HEAD_BYTES
from aioloader.tensors.table import Table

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
