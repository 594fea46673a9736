"""Reading a format that has a `Parser`: in order, compressed or not, and by the offsets of its records."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark, Options, Parser, error_in
from aioloader.formats.compression import MAGIC_BYTES, codec_of, inflated, is_cut_at_start
from aioloader.formats.fields import convert
from aioloader.formats.reader import BlockCache, ByteSource, FormatReader, ParsedRecords

_FIRST_PROBE = 1 << 12
_LARGEST_PROBE = 1 << 20


@dataclass(frozen=True)
class Offsets:
    bounds: NDArray[np.uint64]  # record n lies from bounds[n] to bounds[n + 1]
    context: Any
    from_sidecar: bool = False

    def __len__(self) -> int:
        return len(self.bounds) - 1


class StaleIndex(FormatError):
    """No record can be trusted, so it is never skipped."""


def stale(name: str) -> FormatError:
    return StaleIndex(f"the index of {name} is stale, because the file has changed: run `aioloader index` again", name)


class StreamingReader(FormatReader):
    """A bookmark is a mark's fields and then the name of the compression."""

    def __init__(
        self,
        parser: type[Parser],
        file: ByteSource,
        options: Options,
        *,
        codec_of: Callable[[bytes], str | None] = codec_of,
    ) -> None:
        """`codec_of` tells the compression from the first bytes, for a format that knows better than the magic."""
        super().__init__(file, options)
        self._codec_of = codec_of
        self._parser = parser
        self.key_field = parser.key_field
        self._start: Mark | None = None  # and `_stop`, once it is cut
        self._stop: int | None = None

    def scan(self, bookmark: Any) -> Generator[ParsedRecords, None, None]:
        *mark, codec = bookmark or [None]
        return self._parse(self._parser(self.file.name, self.options, Mark(*mark) if mark else self._start), codec)

    def cut(self, parts: int, low: int, high: int) -> int | None:
        parser = self._parser(self.file.name, self.options)
        if not (parser.cuts_at_newlines or parser.stores_index) or self._codec():
            return None
        find = self._cut_by_index if parser.stores_index else partial(self._cut_by_lines, parser)
        if (found := find(Fraction(low, parts), Fraction(high, parts))) is None:
            return None
        self._start, self._stop = found
        return self._start.offset

    def _cut_by_index(self, low: Fraction, high: Fraction) -> tuple[Mark, int] | None:
        try:
            index = self.index()
        except FormatError:
            return None
        if index is None:
            return None
        start, stop = (int(index.bounds[int(len(index) * at)]) for at in (low, high))
        return Mark(start, None, index.context), stop

    def _cut_by_lines(self, parser: Parser, low: Fraction, high: Fraction) -> tuple[Mark, int] | None:
        starts: list[int] = []
        parser.starts = starts
        has_items = any(map(parser.feed, self._probes(0))) or parser.finish()
        if not has_items or parser.broken or not parser.cuts_at_newlines:
            return None
        start, stop = (self._line_from(int(self.file.size() * at), starts[0]) for at in (low, high))
        return Mark(start, None, parser.mark().context), stop

    def _line_from(self, offset: int, first: int) -> int:
        """Where the first line begins that is neither before `offset` nor before the `first` record."""
        if offset <= first or offset >= self.file.size():
            return max(first, offset)
        offset -= 1
        for piece in self._probes(offset):
            if (at := piece.find(b"\n")) >= 0:
                return offset + at + 1
            offset += len(piece)
        return offset

    def _probes(self, offset: int) -> Iterator[bytes]:
        """The file from `offset` on, in pieces that begin small, since little of it is needed."""
        size = _FIRST_PROBE
        while offset < self.file.size() and (piece := self.file.range(offset, min(offset + size, self.file.size()))):
            yield piece
            offset, size = offset + len(piece), min(2 * size, _LARGEST_PROBE)

    def index(self) -> Offsets | None:
        stored = self._parser.stored_starts(self.file.range, self.file.size(), self.file.name)
        return None if stored is None else Offsets(*stored)

    def record(self, number: int, index: Offsets, cache: BlockCache) -> Item:
        name, (start, stop) = self.file.name, index.bounds[number : number + 2].tolist()
        parser = self._parser(name, self.options, Mark(start, None, index.context))
        items = parser.feed(self.file.range(start, stop))
        if not parser.broken:
            items = [*items, *parser.finish(whole=False)]
        if len(items) == 1:
            return items[0]
        damaged = error_in(name, "its index does not fit its records", start)
        return stale(name) if index.from_sidecar else damaged

    def context(self) -> Any:
        """What the parser learns at the start of the file. None if there is no record."""
        parser = self._parser(self.file.name, self.options)
        with closing(self._parse(parser, None)) as runs:
            return next(runs, None) and parser.mark().context

    def find_offsets(self) -> tuple[Offsets, int]:
        """Parses the whole file. Also returns how many of its records are bad."""
        self.check_seekable()
        parser = self._parser(self.file.name, self.options)
        parser.starts = []
        bad = sum(type(item) is FormatError for run in self._parse(parser, None) for item in run.items)
        return Offsets(np.array([*parser.starts, self.file.size()], "<u8"), parser.mark().context), bad

    def check_seekable(self) -> None:
        if codec := self._codec():
            raise FormatError(
                f"{self.file.name} is compressed ({codec}), so it cannot be read by index: decompress it, or read it "
                "as a stream with shuffle(window=...)",
                self.file.name,
            )

    def _codec(self) -> str | None:
        return self._codec_of(self.file.range(0, min(MAGIC_BYTES, self.file.size())))

    def _parse(self, parser: Parser, codec: str | None) -> Generator[ParsedRecords, None, None]:
        """A compressed file cannot seek, so it is undone again up to the parser's mark, but not parsed."""
        offset = parser.mark().offset
        start = position = 0 if codec else offset

        def counted(piece: bytes) -> bytes:
            nonlocal position
            position += len(piece)
            return piece

        with closing(self.file.pieces(start, self._stop)) as stored:
            pieces: Iterator[bytes] = map(counted, stored)
            if not offset and self._stop is None:
                head = _head(pieces)
                codec, pieces = self._codec_of(head), chain([head], pieces)
                if not codec and is_cut_at_start(name := self.file.name, head):
                    problem = "truncated" if head else "empty, which compressed data never is"
                    raise FormatError(f"{name} is {problem}: copy or download it again", name, 0)
            if codec:
                pieces = _after(offset, inflated(pieces, codec, self.file.name, self.options.limits))
            ended, failure = False, None
            while not ended:
                mark = parser.mark()
                try:
                    piece = next(pieces, None)
                except FormatError as error:
                    piece, failure = None, error
                items = parser.finish(whole=self._stop is None) if piece is None else parser.feed(piece)
                ended = piece is None or parser.broken
                if parser.broken or (failure and items):
                    *items, last = items  # At a break in the compression, it may be only a part of a record.
                    failure = failure or last
                if items:
                    yield ParsedRecords(items, [*mark, codec] if mark.offset else None, (start, position))
                    start = position
            if failure is not None:
                raise failure


def _head(pieces: Iterator[bytes]) -> bytes:
    head = b""
    while len(head) < MAGIC_BYTES and (piece := next(pieces, b"")):
        head += piece
    return head


def _after(offset: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        if offset < len(piece):
            yield piece[offset:]
        offset = max(0, offset - len(piece))


class SizedParser(Parser):
    """For binary records whose start says how long they are.

    It holds the bytes from `_offset` on, and joins them only once there are as many as `_parse` asked for.
    """

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._offset, _, self._context = mark or Mark()
        self._items: list[Item] = []
        self._held: list[bytes] = []
        self._missing = 0
        self._ended = False  # what is held is the file's end mark

    def mark(self) -> Mark:
        return Mark(self._offset, None, self._context)

    def feed(self, data: bytes) -> list[Item]:
        at = 0
        # Only the record that was cut is put together, its head and then its body. The rest is parsed where it lies.
        for _ in range(2):
            if self._held and self._context is not None and 0 < self._missing < len(data) - at:
                start, at = at, at + self._missing
                self._held.append(data[start:at])
                self._advance()
        if self._held:
            self._held.append(data[at:])
            self._missing -= len(data) - at
            if self._missing <= 0:
                self._advance()
        elif not self.broken and at < len(data):
            self._parse_from(data, at, final=False)
        items, self._items = self._items, []
        return items

    def finish(self, *, whole: bool = True) -> list[Item]:
        if not self.broken and (self._context is None or any(self._held)):
            self._advance(final=True)
        if not (self.broken or self._ended):
            if any(self._held):
                self._fail("the file is truncated in the middle of a record")
            elif whole:
                self._check_end()
        items, self._items = self._items, []
        return items

    def _parse(self, data: bytes, at: int, final: bool) -> int:
        """Gives the whole records in `data`. Returns how long it had to be for one more.

        They begin at `at`, which is `_offset` in the file, and is 0 for as long as there is no context.
        """
        raise NotImplementedError

    def _check_end(self) -> None:
        """The file has ended between two records."""

    def _advance(self, final: bool = False) -> None:
        data = b"".join(self._held)
        self._held.clear()
        self._parse_from(data, 0, final)

    def _parse_from(self, data: bytes, at: int, final: bool) -> None:
        base = self._offset - at
        self._missing = self._parse(data, at, final) - len(data)
        if not self.broken and (rest := data[self._offset - base :]):
            self._held.append(rest)

    def _give(self, item: Item, length: int) -> None:
        self._items.append(item)
        if self.starts is not None:
            self.starts.append(self._offset)
        self._offset += length

    def _fail(self, problem: str) -> int:
        self._give(self._break(problem, offset=self._offset), 0)
        return 0

    def _typed(self, record: dict[str, Any]) -> Item:
        """Applies `types` to the record at `_offset`."""
        problem = convert(record, self.options.types)
        return self._bad(problem, offset=self._offset) if problem else record
