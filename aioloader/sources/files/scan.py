"""One file's records in order, from its start or from a bookmark."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark, Options, Parser
from aioloader.formats.compression import codec_of, inflated
from aioloader.formats.parquet import Parquet
from aioloader.formats.registry import PARQUET, PARSERS
from aioloader.storage.file import File

MAGIC_BYTES = 16


class ParsedRecords(NamedTuple):
    """Consecutive items. `bookmark` is JSON data that leads back to the first, and `extent` is about where they are."""

    items: Sequence[Item]
    bookmark: Any
    extent: tuple[int, int]


def scan(file: File, format: str, options: Options, bookmark: Any = None) -> Generator[ParsedRecords, None, None]:
    """An error that reading can go on after is an item. Any other is raised, after the records before it."""
    if format == PARQUET:
        return _row_groups(file, options, *(bookmark or (0, 0)))
    mark, codec = (Mark(*bookmark[:3]), bookmark[3]) if bookmark else (None, None)
    return parsed(file, PARSERS[format](file.name, options, mark), mark.offset if mark else 0, codec)


def parsed(
    file: File, parser: Parser, offset: int = 0, codec: str | None = None
) -> Generator[ParsedRecords, None, None]:
    """A compressed file cannot seek, so it is undone again up to `offset`, but not parsed."""
    counter = _Counter(0 if codec else offset)
    with closing(file.pieces(counter.position)) as stored:
        pieces = counter.count(stored)
        if not offset:
            head = _head(pieces)
            codec, pieces = codec_of(head), chain([head], pieces)
        if codec:
            pieces = _after(offset, inflated(pieces, codec, file.name, parser.options.limits))
        ended, start, failure = False, counter.first, None
        while not ended:
            mark = parser.mark()
            try:
                piece = next(pieces, None)
            except FormatError as error:
                piece, failure = None, error
            items = parser.finish() if piece is None else parser.feed(piece)
            ended = piece is None or parser.broken
            if parser.broken or (failure and items):
                *items, last = items  # At a break in the compression, it may be only a part of a record.
                failure = failure or last
            if items:
                yield ParsedRecords(items, [*mark, codec] if mark.offset else None, (start, counter.position))
                start = counter.position
        if failure is not None:
            raise failure


class _Counter:
    def __init__(self, position: int) -> None:
        self.first = self.position = position

    def count(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self.position += len(piece)
            yield piece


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


def _row_groups(file: File, options: Options, first_group: int, first_row: int) -> Generator[ParsedRecords, None, None]:
    table = Parquet(file.name, file.range, file.size(), options)
    for group in range(first_group, len(table.counts)):
        (start, stop), count, row = table.extent(group), max(1, table.counts[group]), 0
        try:
            for batch in table.batches(group):
                if group == first_group and row < first_row:  # A bookmark need not lie between two batches.
                    passed = min(first_row - row, len(batch))
                    batch, row = batch.slice(passed), row + passed
                if len(batch):
                    low, high = (start + (stop - start) * at // count for at in (row, row + len(batch)))
                    yield ParsedRecords(table.records(batch, group), [group, row], (low, high))
                row += len(batch)
        except FormatError as error:
            yield ParsedRecords([error], [group, row], (stop, stop))
