"""Arrow through pyarrow, one batch at a time: streams, as Hugging Face's `save_to_disk` writes, and Feather files."""

import io
import struct
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, TypeAlias

from aioloader.errors import FormatError
from aioloader.formats.arrow_layout import (
    BATCH,
    DICTIONARY,
    PREFIX_BYTES,
    READ_COST,
    SCHEMA,
    ArrowMessage,
    Read,
    StoredBatch,
    head_bytes,
    message_at,
    starts_in,
)
from aioloader.formats.base import HEAD_BYTES, Item, Options, actual_kind
from aioloader.formats.columnar import ANY_RATIO_UP_TO, ColumnarReader, RangeFile, shares_values
from aioloader.formats.reader import BlockCache, ByteSource, ParsedRecords

# The dictionaries of an Arrow stream. A message replaces one or adds to it, and each is decoded only once.

# A whole dictionary, and then what was added to it. Additions change no earlier index, so they may all come first.
Chain: TypeAlias = list[ArrowMessage]


def chains_of(messages: Iterable[ArrowMessage]) -> dict[int, list[Chain]]:
    """For each dictionary's id, in the stream's order."""
    chains: dict[int, list[Chain]] = {}
    for message in messages:
        if message.kind != BATCH:
            own = chains.setdefault(message.dictionary, [])
            if not (own and message.adds):
                own.append([])
            own[-1].append(message)
    return chains


def additions_first(messages: Iterable[tuple[ArrowMessage, bytes]]) -> Iterator[tuple[ArrowMessage, bytes]]:
    """pyarrow copies a dictionary whenever it has grown. So batches wait for as many bytes as it has."""
    waiting: list[tuple[ArrowMessage, bytes]] = []
    added = until = 0
    try:
        for message, data in messages:
            if message.kind == BATCH:
                waiting.append((message, data))
            if message.stop >= until or not (message.adds or message.kind == BATCH):
                yield from waiting
                waiting, until = [], message.stop + added
            if message.kind != BATCH:
                added += len(data) * message.adds
                yield message, data
    except FormatError:
        yield from waiting
        raise
    yield from waiting


class _Queue(io.RawIOBase):
    def __init__(self) -> None:
        self.messages: deque[memoryview] = deque()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not (size and self.messages):
            return b""
        data = self.messages.popleft()
        if size < len(data):
            self.messages.appendleft(data[size:])
        return data[:size]


class StreamDecoder:
    """Decodes a stream's batches in any order. After an error it is of no more use."""

    def __init__(self, arrow: Any, schema: bytes) -> None:
        self._queue = _Queue()
        self._queue.messages.append(memoryview(schema))
        self._reader = arrow.ipc.open_stream(self._queue)
        self._known: dict[int, tuple[int, int]] = {}  # for each id, where its chain begins, and how much of it is read

    def batch(self, data: bytes, chains: Iterable[Chain], bytes_of: Callable[[ArrowMessage], bytes]) -> Any:
        new = []
        for chain in chains:
            start, count = self._known.get(chain[0].dictionary, (0, 0))
            new += chain[count if start == chain[0].start else 0 :]
            self._known[chain[0].dictionary] = chain[0].start, len(chain)
        self._queue.messages.extend(map(memoryview, [*map(bytes_of, sorted(new)), data]))
        try:
            return self._reader.read_next_batch()
        except StopIteration:
            raise ValueError("its dictionary is missing") from None


# The reader.

_MAGIC = b"ARROW1"
_USUAL_HEAD = 4096
_LARGEST_HEAD = 64 << 20
_MOST_ROWS = 4096


@dataclass(frozen=True)
class ArrowIndex:
    dictionaries: dict[int, list[Chain]]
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
        self._starts: dict[int, int] | None = None  # the number of each batch of a Feather file, by where it begins
        self._decoder: StreamDecoder | None = None
        self._validated: dict[int, Any] = {}  # the latest dictionary of each column
        head = file.range(0, HEAD_BYTES)
        if head.startswith(_MAGIC):
            self._use_schema(self._open_feather())
        elif what := "empty" if not head else "Feather 1" if head.startswith(b"FEA1") else actual_kind(head):
            raise self._bad(f"it is not an Arrow file: it is {what}", 0)
        else:
            self._use_schema(self._open_stream())
        self._has_dictionaries = any("dictionary<" in str(getattr(x, "storage_type", x)) for x in self._schema.types)
        self._shares_values = any(map(shares_values, self._schema.types))
        self._reads_rows = file.path is not None and not self._has_dictionaries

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
        schema, first = self._leading_schema()
        try:
            dictionaries, starts = starts_in(footer, first, end - length)
        except (struct.error, ValueError) as error:
            raise self._bad(f"its footer is damaged ({error})", end) from None
        self._starts = {start: number for number, start in enumerate(starts)}
        for message in self._listed(dictionaries, DICTIONARY):  # pyarrow reads them by itself
            self._bytes_of(message, self.file.range)
        self._ranges.held = [(end - length, footer + tail)]
        with self._explained("its footer", end):
            self._feather = self._arrow.ipc.open_file(self._ranges)
            if schema is not None and schema != self._feather.schema:
                raise ValueError("its schema is not the one at the start of the file")
            return self._feather.schema

    def _leading_schema(self) -> tuple[Any, int | None]:
        """And where it ends. Some writers leave out its length, so it need not be readable."""
        padded = self.file.range(len(_MAGIC), 128)
        start = (len(_MAGIC) + len(padded) - len(padded.lstrip(b"\0"))) // 8 * 8
        with suppress(FormatError), self._explained("its schema", start):
            if (message := self._message(self.file.range, start)) and message.kind == SCHEMA:
                return self._arrow.ipc.open_stream(self.file.range(start, message.stop)).schema, message.stop
        return None, None

    def index(self) -> ArrowIndex:
        """A stream has none of its own, so this reads the description of every batch."""
        messages = list(self._messages(self.file.range, 0))
        batches = [message for message in messages if message.kind == BATCH]
        if odd := next((batch for batch in batches if batch.rows != batch.counted), None):
            raise self._bad("a batch is damaged: its number of rows is wrong", odd.start)
        return ArrowIndex(chains_of(messages), batches, [0, *accumulate(batch.rows for batch in batches)])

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
        before = takewhile(lambda each: each.start < start, self._messages(self.file.range, 0))
        earlier = chains_of(before if self._has_dictionaries and self._starts is None else ())
        chains = {dictionary: own[-1] for dictionary, own in earlier.items()}
        passed: dict[int, bytes] = {}  # the dictionaries since the last batch, by where they begin
        with closing(self.file.pieces(start)) as pieces:
            read = _Forward(pieces, start).range if self._starts is None else self.file.range
            own = takewhile(lambda each: not self._last or [each.start, 0] < self._last, self._messages(read, start))
            for message, data in additions_first((each, self._bytes_of(each, read)) for each in own):
                if message.kind != BATCH:
                    if not (message.adds and message.dictionary in chains):
                        chains[message.dictionary] = []
                    chains[message.dictionary].append(message)
                    passed[message.start] = data
                    continue
                stop = self._last[1] if self._last and message.start == self._last[0] else message.rows
                first = first_row if message.start == start else 0
                try:
                    batch, sizes = self._batch(message, data, chains.values(), passed)
                except FormatError as error:
                    if not first:  # Otherwise the lane before this one reports it.
                        yield ParsedRecords([error], [message.start, 0], (message.stop, message.stop))
                    continue
                finally:
                    passed.clear()
                yield from self._runs(message, batch, sizes, first, stop)

    def _runs(self, message: ArrowMessage, batch: Any, sizes: Any, row: int, stop: int) -> Iterator[ParsedRecords]:
        step = self.step * len(batch) // max(1, batch.get_total_buffer_size())
        while row < stop:
            if sizes is not None:
                step = int(sizes[row : row + _MOST_ROWS].cumsum().searchsorted(self.step))
            rows = batch.slice(row, max(1, min(step, _MOST_ROWS, stop - row)))
            low, high = ((message.stop - message.start) * at // message.rows for at in (row, row + len(rows)))
            records = self.records(rows, f"the batch at offset {message.start}")
            yield ParsedRecords(records, [message.start, row], (message.start + low, message.start + high))
            row += len(rows)

    def record(self, number: int, index: ArrowIndex, cache: BlockCache) -> Item:
        at = bisect_right(index.firsts, number) - 1
        message, row = index.batches[at], number - index.firsts[at]
        key, part = (self.file.location, at), f"the batch at offset {message.start}"
        # A shuffle of more than the cache holds would read a batch for each row. So rows are read by themselves,
        # until that has cost as much as their batch would.
        size, least = message.stop - message.start, READ_COST * len(self._columns or self.fields)
        if self._reads_rows and not message.compressed and size > least and key not in cache:
            with self._explained("the batch", message.start):
                try:
                    stored = cache.get((*key, "layout"), lambda: self._stored(message))
                    if stored.spent < size:
                        return self.records(stored.row(self.file.range, row, self._columns), part)[0]
                    stored.spent = 0
                except NotImplementedError:
                    self._reads_rows = False
        with self._lock:
            batch = cache.get(key, lambda: self._loaded(message, index))
        return self.records(batch.slice(row, 1), part)[0]

    def _stored(self, message: ArrowMessage) -> tuple[StoredBatch, int]:
        stored = StoredBatch(self._arrow, self._schema, message, self.file.range)
        return stored, stored.size

    def _loaded(self, message: ArrowMessage, index: ArrowIndex) -> tuple[Any, int]:
        self._decoded = 0
        chains = [
            own[at - 1]
            for own in index.dictionaries.values()
            if (at := bisect_right(own, message.start, key=lambda chain: chain[0].start))
        ]
        batch, _ = self._batch(message, self._bytes_of(message, self.file.range), chains, {})
        return batch, batch.get_total_buffer_size()

    def _batch(
        self, message: ArrowMessage, data: bytes, chains: Iterable[Chain], passed: dict[int, bytes]
    ) -> tuple[Any, Any]:
        """And the size of each row, if rows share values."""
        with self._explained("the batch", message.start):
            if self._starts is not None:
                self._ranges.held = [(message.start, data)]
                batch = self._feather.get_batch(self._starts[message.start])
            elif not self._has_dictionaries:
                batch = self._arrow.ipc.read_record_batch(data, self._schema)
            else:
                decoder, self._decoder = self._decoder or StreamDecoder(self._arrow, self._described), None
                batch = decoder.batch(data, chains, lambda x: passed.get(x.start) or self._bytes_of(x, self.file.range))
                self._decoder = decoder
            batch = self._validated_batch(batch if self._columns is None else batch.select(self._columns))
            if not len(batch) == message.rows == message.counted or (message.rows and not batch.num_columns):
                raise ValueError("its number of rows is wrong")
            if not self._shares_values:
                return batch, None
            sizes = self._row_bytes(batch)
        if not sizes.max(initial=0) <= (limit := self.options.limits.max_record_bytes):
            problem = f"a batch has rows over max_record_bytes={limit:,}: raise it if that is right"
            raise self._bad(problem, message.start)
        self._count_decoded(sizes.sum(), message.start)
        return batch, sizes

    def _validated_batch(self, batch: Any) -> Any:
        """Until it is validated, a wrong offset in it would be followed out of its memory."""
        if self._has_dictionaries:
            batch.validate()
            columns = [self._with_own_values(at, column) for at, column in enumerate(batch.columns)]
            batch = self._arrow.record_batch(columns, batch.schema.names)
        batch.validate(full=True)
        return batch

    def _with_own_values(self, at: int, column: Any) -> Any:
        """Cuts a large dictionary of text down to what this batch uses, or each batch would cost all of it."""
        words: Any = getattr(column, "dictionary", ())
        if len(words) <= len(column) or str(words.type).removeprefix("large_") not in ("string", "binary"):
            return column
        known = self._validated.get(at)
        if known is None or (len(known), known.buffers()[1].address) != (len(words), words.buffers()[1].address):
            words.validate(full=True)
            self._validated[at] = words
        used = column.indices.dictionary_encode()
        return self._arrow.DictionaryArray.from_arrays(used.indices, words.take(used.dictionary))

    def _messages(self, read: Read, start: int) -> Iterator[ArrowMessage]:
        """From `start` on, without the schema. Of a Feather file, only the batches."""
        if self._starts is not None:
            yield from self._listed([*self._starts][self._starts[start] if start else 0 :], BATCH)
            return
        start = max(start, len(self._described))
        while message := self._message(read, start):
            if message.kind not in (BATCH, DICTIONARY if self._has_dictionaries else BATCH):
                raise self._bad("it is damaged: it has something else in the place of a batch", start)
            yield message
            start = message.stop
        if self.file.size() - start > PREFIX_BYTES:
            raise self._bad("there is data after the stream's end mark", start)

    def _listed(self, starts: list[int], kind: int) -> Iterator[ArrowMessage]:
        for start in starts:
            if (message := self._message(self.file.range, start)) is None or message.kind != kind:
                raise self._bad("its footer names a batch that is not there", None)
            yield message

    def _message(self, read: Read, start: int) -> ArrowMessage | None:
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

    def _bytes_of(self, message: ArrowMessage, read: Read) -> bytes:
        data = read(message.start, message.stop)
        try:
            self._check_size(message, size := message.expanded_bytes(data))
        except struct.error:
            raise self._bad("a batch is damaged", message.start) from None
        self._count_decoded(max(size, 8 * message.values), message.start)
        return data

    def _check_size(self, message: ArrowMessage, size: int) -> None:
        limits = self.options.limits
        if message.kind != SCHEMA and size > limits.max_record_bytes * max(1, message.rows):
            problem = f"has rows over max_record_bytes={limits.max_record_bytes:,}"
        elif max(size, 8 * message.values) > max(ANY_RATIO_UP_TO, limits.max_ratio * (message.stop - message.start)):
            problem = f"expands by more than max_ratio={limits.max_ratio:,}"
        else:
            return
        raise self._bad(f"a batch {problem}: raise it if that is right", message.start)
