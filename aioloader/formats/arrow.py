"""Arrow through pyarrow, one batch at a time: streams, as Hugging Face's `save_to_disk` writes, and Feather files."""

import struct
import threading
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from aioloader.errors import FormatError
from aioloader.formats.arrow_layout import BATCH, PREFIX_BYTES, SCHEMA, ArrowMessage, head_bytes, message_at, starts_in
from aioloader.formats.base import Item, Options
from aioloader.formats.cache import BlockCache
from aioloader.formats.columnar import ANY_RATIO_UP_TO, BATCH_BYTES, ColumnarReader, RangeFile
from aioloader.formats.reader import ByteSource, ParsedRecords
from aioloader.formats.sniff import HEAD_BYTES, impostor

_MAGIC = b"ARROW1"
_USUAL_HEAD = 4096
_LARGEST_HEAD = 64 << 20
_MOST_ROWS = 4096
_SHARED_ROWS = 32  # at a time, where each may be a copy of one long value
_MAPPED_BYTES = 1 << 16  # what a batch in a memory map counts for in the cache

_Read = Callable[[int, int], bytes]


@dataclass(frozen=True)
class ArrowIndex:
    dictionaries: list[ArrowMessage]
    batches: list[ArrowMessage]
    firsts: list[int]  # each batch's first row, and then the number of rows

    def __len__(self) -> int:
        return self.firsts[-1]


class _Forward:
    """Ranges of a file, from one pass over it. None begins before an earlier one."""

    def __init__(self, pieces: Iterator[bytes], start: int) -> None:
        self._pieces, self._start, self._data = pieces, start, b""

    def range(self, start: int, stop: int) -> bytes:
        parts, missing = [self._data[start - self._start :]], stop - self._start - len(self._data)
        while missing > 0 and (piece := next(self._pieces, b"")):
            parts.append(piece)
            missing -= len(piece)
        if len(parts) > 1:
            self._start, self._data = start, b"".join(parts)
        return self._data[start - self._start : stop - self._start]


class ArrowReader(ColumnarReader):
    """A bookmark is where a batch begins, and a row in it. Only `record` is for several threads."""

    def __init__(self, file: ByteSource, options: Options) -> None:
        super().__init__(file, options, "Arrow")
        self._lock = threading.Lock()
        self._first: list[int] | None = None  # the bookmarks of its part, once it is cut
        self._last: list[int] | None = None
        self._starts: list[int] | None = None  # of the batches in a Feather file
        self._mapped: Any = None
        head = file.range(0, HEAD_BYTES)
        if head.startswith(_MAGIC):
            self._use_schema(self._open_feather())
        elif what := "empty" if not head else "Feather 1" if head.startswith(b"FEA1") else impostor(head):
            raise self._bad(f"it is not an Arrow file: it is {what}", 0)
        else:
            self._use_schema(self._open_stream())
        kinds = "".join(str(field.type) for field in self._schema)
        self._has_dictionaries = "dictionary<" in kinds
        self._shares_values = any(word in kinds for word in ("dictionary<", "_view", "run_end_encoded"))

    def _open_stream(self) -> Any:
        message = self._message(self.file.range, 0)
        if message is None or message.kind != SCHEMA:
            raise self._bad("it is not an Arrow file: it does not begin with a schema", 0)
        self._described = self._bytes_of(message, self.file.range)
        with self._explained("its schema", 0):
            return self._arrow.ipc.open_stream(self._described).schema

    def _open_feather(self) -> Any:
        self._ranges = RangeFile(self.file)
        end = max(0, self.file.size() - 4 - len(_MAGIC))
        tail = self.file.range(end, self.file.size())
        if tail[4:] != _MAGIC or (length := int.from_bytes(tail[:4], "little")) > min(end, _LARGEST_HEAD):
            raise self._bad("it is cut short, or its footer is damaged", end)
        footer = self.file.range(end - length, end)
        try:
            dictionaries, self._starts = starts_in(footer)
        except (struct.error, ValueError) as error:
            raise self._bad(f"its footer is damaged ({error})", end) from None
        for message in self._listed(dictionaries):  # pyarrow reads them by itself
            self._bytes_of(message, self.file.range)
        self._ranges.held = [(end - length, footer + tail)]
        with self._explained("its footer", end):
            self._feather = self._arrow.ipc.open_file(self._ranges)
            return self._feather.schema

    def index(self) -> ArrowIndex:
        """A stream has none of its own, so this reads the description of every batch."""
        messages = list(self._messages(self.file.range, 0))
        batches = [message for message in messages if message.kind == BATCH]
        others = [message for message in messages if message.kind != BATCH]
        return ArrowIndex(others, batches, [0, *accumulate(batch.rows for batch in batches)])

    def cut(self, parts: int, low: int, high: int) -> int | None:
        try:
            index = self.index()
        except FormatError:
            return None
        if len(index.batches) < 2:
            return None

        def bookmark(row: int) -> list[int]:
            at = min(bisect_right(index.firsts, row), len(index.batches)) - 1
            return [index.batches[at].start, row - index.firsts[at]]

        self._first, self._last = bookmark(len(index) * low // parts), bookmark(len(index) * high // parts)
        return len(index) * low // parts

    def scan(self, bookmark: Any) -> Generator[ParsedRecords, None, None]:
        start, first_row = bookmark or self._first or (0, 0)
        start = start if self._starts is not None else max(start, len(self._described))
        dictionaries = self._dictionaries_before(start)
        with closing(self.file.pieces(start)) as pieces:
            read = _Forward(pieces, start).range if self._starts is None else self.file.range
            for message in self._messages(read, start):
                if self._last and [message.start, 0] >= self._last:
                    return
                data = self._bytes_of(message, read)
                if message.kind != BATCH:
                    dictionaries.append(data)
                    continue
                stop = self._last[1] if self._last and message.start == self._last[0] else message.rows
                first = first_row if message.start == start else 0
                try:
                    batch = self._batch(message, data, dictionaries)
                except FormatError as error:
                    if not first:  # Otherwise the lane before this one reports it.
                        yield ParsedRecords([error], [message.start, 0], (message.stop, message.stop))
                    continue
                yield from self._runs(message, batch, first, stop)

    def _runs(self, message: ArrowMessage, batch: Any, first: int, stop: int) -> Iterator[ParsedRecords]:
        step = BATCH_BYTES * len(batch) // max(1, batch.get_total_buffer_size())
        step = max(1, min(step, _SHARED_ROWS if self._shares_values else _MOST_ROWS))
        for row in range(first, stop, step):
            rows = batch.slice(row, min(step, stop - row))
            low, high = ((message.stop - message.start) * at // message.rows for at in (row, row + len(rows)))
            records = self.records(rows, f"the batch at offset {message.start}")
            yield ParsedRecords(records, [message.start, row], (message.start + low, message.start + high))

    def record(self, number: int, index: ArrowIndex, cache: BlockCache) -> Item:
        at = bisect_right(index.firsts, number) - 1
        message = index.batches[at]
        with self._lock:
            batch = cache.get((self.file.location, at), lambda: self._loaded(message, index))
        if self._mapped is not None:
            self.file.range(0, 1)  # It raises if the file has changed, which a map would not.
        return self.records(batch.slice(number - index.firsts[at], 1), f"the batch at offset {message.start}")[0]

    def _loaded(self, message: ArrowMessage, index: ArrowIndex) -> tuple[Any, int]:
        """A batch and its size. Those of a local file are not read but mapped, so a shuffle needs no room for them."""
        if self.file.path is None or message.compressed or self._has_dictionaries:
            before = [self._bytes_of(each, self.file.range) for each in index.dictionaries if each < message]
            batch = self._batch(message, self._bytes_of(message, self.file.range), before)
            return batch, batch.get_total_buffer_size()
        self.file.range(0, 1)
        with self._explained("the batch", message.start):
            if self._mapped is None:
                with self._arrow.memory_map(self.file.path) as file:
                    self._mapped = file.read_buffer()
            data = self._mapped[message.start : message.stop]
            self._check_expansion(message, data)
            return self._checked(message, self._arrow.ipc.read_record_batch(data, self._schema)), _MAPPED_BYTES

    def _batch(self, message: ArrowMessage, data: bytes, dictionaries: list[bytes]) -> Any:
        with self._explained("the batch", message.start):
            if self._starts is not None:
                self._ranges.held = [(message.start, data)]
                return self._checked(message, self._feather.get_batch(self._starts.index(message.start)))
            if not self._has_dictionaries:
                return self._checked(message, self._arrow.ipc.read_record_batch(data, self._schema))
            stream = self._arrow.ipc.open_stream(b"".join([self._described, *dictionaries, data]))
            return self._checked(message, stream.read_next_batch())

    def _checked(self, message: ArrowMessage, batch: Any) -> Any:
        """Until it is validated, a wrong offset in it would be followed out of its memory."""
        batch = batch if self._columns is None else batch.select(self._columns)
        batch.validate(full=True)
        if len(batch) != message.rows:
            raise ValueError("its number of rows is wrong")
        return batch

    def _dictionaries_before(self, start: int) -> list[bytes]:
        found = []
        if self._has_dictionaries and self._starts is None:
            for message in self._messages(self.file.range, 0):
                if message.start >= start:
                    break
                if message.kind != BATCH:
                    found.append(self._bytes_of(message, self.file.range))
        return found

    def _messages(self, read: _Read, start: int) -> Iterator[ArrowMessage]:
        """From `start` on, without the schema. Of a Feather file, only the batches."""
        if self._starts is not None:
            yield from self._listed(self._starts[self._starts.index(start) if start else 0 :])
            return
        start = max(start, len(self._described))
        while message := self._message(read, start):
            yield message
            start = message.stop
        if self.file.size() - start > PREFIX_BYTES:
            raise self._bad("there is data after the stream's end mark", start)

    def _listed(self, starts: list[int]) -> Iterator[ArrowMessage]:
        for start in starts:
            if start >= self.file.size() or (message := self._message(self.file.range, start)) is None:
                raise self._bad("its footer names a batch that is not there", None)
            yield message

    def _message(self, read: _Read, start: int) -> ArrowMessage | None:
        """None at the end of a stream."""
        head = read(start, min(start + _USUAL_HEAD, self.file.size()))
        if not head:  # The format allows that, but its writers all end with the mark.
            raise self._bad("it is cut short: it stops before its end mark", start)
        try:
            if not (length := head_bytes(head)):
                return None
            if length > min(_LARGEST_HEAD, self.file.size() - start):
                raise ValueError(f"a description claims {length:,} bytes")
            message = message_at(start, head[:length] if length <= len(head) else read(start, start + length))
        except (struct.error, ValueError) as error:
            raise self._bad(f"it is cut short, damaged or not an Arrow file ({error})", start) from None
        if message.stop > self.file.size():
            raise self._bad("it is cut short, in the middle of a batch", start)
        self._check_size(message, max(message.values // 8, message.stop - start))
        return message

    def _bytes_of(self, message: ArrowMessage, read: _Read) -> bytes:
        data = read(message.start, message.stop)
        self._check_expansion(message, data)
        return data

    def _check_expansion(self, message: ArrowMessage, data: bytes) -> None:
        try:
            self._check_size(message, message.expanded_bytes(data))
        except struct.error:
            raise self._bad("a batch is damaged", message.start) from None

    def _check_size(self, message: ArrowMessage, size: int) -> None:
        limits = self.options.limits
        if message.kind != SCHEMA and size > limits.max_record_bytes * max(1, message.rows):
            problem = f"has rows over max_record_bytes={limits.max_record_bytes:,}"
        elif max(size, 8 * message.values) > max(ANY_RATIO_UP_TO, limits.max_ratio * (message.stop - message.start)):
            problem = f"expands by more than max_ratio={limits.max_ratio:,}"
        else:
            return
        raise self._bad(f"a batch {problem}: raise it if that is right", message.start)
