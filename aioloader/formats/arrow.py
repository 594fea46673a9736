"""Arrow through pyarrow, one batch at a time: streams, as Hugging Face's `save_to_disk` writes, and Feather files."""

import io
import struct
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Options, actual_kind
from aioloader.formats.columnar import ANY_RATIO_UP_TO, ColumnarReader, RangeFile, shares_values
from aioloader.formats.reader import BlockCache, ByteSource, ParsedRecords

# The sizes that Arrow's messages claim, which pyarrow would allocate before it tells them. No I/O.
#
# message = 0xFFFFFFFF (not in old files), the length of its description, that description as a flatbuffer, its body
# stream  = a schema, then dictionaries and batches, then a length of 0
# file    = "ARROW1", a stream, a footer that says where each message is, the footer's length, "ARROW1"
#
# Nonsense raises `struct.error` or ValueError.

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
PREFIX_BYTES = 8
_MOST_PADDING = 64  # less than any batch takes


class _FlatTable:
    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._at = reference + self._read("I", reference)

    def number(self, field: int, code: str) -> int:
        return self._read(code, at) if (at := self._find(field)) else 0

    def table(self, field: int) -> "_FlatTable | None":
        return _FlatTable(self._data, at) if (at := self._find(field)) else None

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not (at := self._find(field)):
            return []
        at += self._read("I", at) + 4
        size = self._read("I", at - 4) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self._data[at : at + size]))

    def _find(self, field: int) -> int:
        fields = self._at - self._read("i", self._at)
        offset = self._read("H", fields + 4 + 2 * field) if 6 + 2 * field <= self._read("H", fields) else 0
        return offset and self._at + offset

    def _read(self, code: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset points outside of it")
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])


class ArrowMessage(NamedTuple):
    start: int
    body: int  # where its body begins
    stop: int
    kind: int
    rows: int
    values: int  # in all of its columns. Nulls and runs take no bytes
    compressed: list[int]  # where each compressed buffer begins in the body
    counted: int = 0  # the rows of its first column
    dictionary: int = 0  # the id of a dictionary
    adds: bool = False  # whether it extends that dictionary, and does not replace it

    def expanded_bytes(self, data: bytes) -> int:
        """`data` is the whole message. A compressed buffer begins with its own size."""
        sizes = (struct.unpack_from("<q", data, self.body - self.start + at)[0] for at in self.compressed)
        return self.values // 8 + sum(max(0, size) for size in sizes)


def head_bytes(prefix: bytes) -> int:
    """The size of a message without its body, from its first eight bytes. It is 0 at the end of a stream."""
    marked = prefix.startswith(b"\xff" * 4)
    (length,) = struct.unpack_from("<I", prefix, 4 * marked)
    return int(length and length + 4 + 4 * marked)


def message_at(start: int, head: bytes) -> ArrowMessage:
    message = _description(head)
    kind, header, length = message.number(1, "B"), message.table(2), message.number(3, "Q")
    if kind not in (SCHEMA, DICTIONARY, BATCH) or header is None:
        raise ValueError("it is neither a schema, a dictionary nor a batch")
    batch = header if kind == BATCH else header.table(1) if kind == DICTIONARY else None
    bounds = start, start + len(head), start + len(head) + length
    if batch is None:
        return ArrowMessage(*bounds, kind, 0, 0, [])
    rows, counts = batch.number(0, "Q"), [count for count, _ in batch.structs(1, "<QQ")]
    compressed = [at for at, size in batch.structs(2, "<QQ") if size] if batch.table(3) else []
    if max(compressed, default=0) > length:
        raise ValueError("a buffer lies outside of it")
    found = ArrowMessage(*bounds, kind, rows, max(rows, sum(counts)), compressed, (counts or [-length])[0])
    return (
        found if kind == BATCH else found._replace(dictionary=header.number(0, "q"), adds=bool(header.number(2, "B")))
    )


def parts_in(head: bytes) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]], list[int]]:
    """A batch's arrays (values, nulls), its buffers (offset, size), and the number of buffers behind each view."""
    batch = _description(head).table(2)
    if batch is None:
        raise ValueError("it is no batch")
    return batch.structs(1, "<QQ"), batch.structs(2, "<QQ"), [count for (count,) in batch.structs(4, "<Q")]


def _description(head: bytes) -> _FlatTable:
    return _FlatTable(head[8 if head.startswith(b"\xff" * 4) else 4 :])


def starts_in(footer: bytes, first: int | None, stop: int) -> tuple[list[int], list[int]]:
    """Where a file's dictionaries begin, and its batches. They must fill it from `first`, if known, to `stop`."""
    table = _FlatTable(footer)
    dictionaries, batches = (table.structs(field, "<QI4xQ") for field in (2, 3))
    blocks = sorted([*dictionaries, *batches, (stop, 0, 0)])
    if first is None:  # The schema lies before them, and is no larger than the footer, which has it too.
        first = min(blocks[0][0], len(footer))
    for start, head, body in blocks:
        if not 0 <= start - first <= _MOST_PADDING:
            raise ValueError(f"it does not account for the bytes at offset {first}")
        first = start + head + body
    return [start for start, *_ in dictionaries], [start for start, *_ in batches]


# One row of an uncompressed Arrow batch, from only its own bytes.
#
# A memory map would do the same, but to touch a page that its file has lost kills the process.

Read = Callable[[int, int], bytes]
_Values = Callable[[Read, int, int], Any]  # from the bounds of some values to an array of them
_INLINE_BYTES = 12
READ_COST = 1 << 16  # the bytes of a whole batch that take as long as one small read


class StoredBatch:
    """Raises NotImplementedError for a type that it cannot cut, and ValueError for nonsense."""

    def __init__(self, arrow: Any, schema: Any, message: ArrowMessage, read: Read) -> None:
        self._arrow, self._message = arrow, message
        try:
            nodes, buffers, views = parts_in(read(message.start, message.body))
        except struct.error as error:
            raise ValueError("its description is damaged") from error
        self.size = 1024 * len(nodes)  # about what it takes itself
        self.spent = 0  # on single rows, as READ_COST counts
        self._nodes, self._buffers, self._views = iter(nodes), iter(buffers), iter(views)
        try:
            self._columns = {field.name: self._column(field.type) for field in schema}
        except StopIteration:
            raise ValueError("it has fewer columns than its schema") from None
        if not nodes or next(self._nodes, None):
            raise ValueError("it has other columns than its schema")

    def row(self, read: Read, number: int, names: Sequence[str] | None) -> Any:
        batch = self._arrow.record_batch(
            [self._columns[name](read, number, number + 1) for name in names or self._columns],
            [*(names or self._columns)],
        )
        batch.validate(full=True)
        return batch

    def _column(self, kind: Any) -> _Values:
        arrow, types = self._arrow, self._arrow.types
        if hasattr(kind, "storage_type"):
            stored = self._column(kind.storage_type)
            return lambda read, start, stop: kind.wrap_array(stored(read, start, stop))
        count, nulls = next(self._nodes)
        if types.is_null(kind):
            return lambda read, start, stop: arrow.nulls(stop - start)
        validity, parts = next(self._buffers), self._parts(kind)

        def values(read: Read, start: int, stop: int) -> Any:
            if not 0 <= start <= stop <= count:
                raise ValueError("an offset points outside of its column")
            if start == stop:
                return arrow.nulls(0, kind)
            valid = self._bits(read, validity, start, stop) if nulls else None
            data, children = parts(read, start, stop)
            buffers = [each if each is None else arrow.py_buffer(each) for each in (valid, *data)]
            return arrow.Array.from_buffers(kind, stop - start, buffers, children=children)

        return values

    def _parts(self, kind: Any) -> Callable[[Read, int, int], tuple[list[Any], list[Any]]]:
        """What gives the other buffers of some values, and their children."""
        types, name = self._arrow.types, str(kind).partition("<")[0]
        if types.is_struct(kind):
            fields = [self._column(field.type) for field in kind]
            return lambda read, start, stop: ([], [field(read, start, stop) for field in fields])
        if types.is_fixed_size_list(kind):
            items, size = self._column(kind.value_type), kind.list_size
            return lambda read, start, stop: ([], [items(read, start * size, stop * size)])
        own = next(self._buffers)
        if name in ("string_view", "binary_view"):
            data = [next(self._buffers) for _ in range(next(self._views))]
            return lambda read, start, stop: (
                self._viewed(read, self._bytes(read, own, 16 * start, 16 * stop), data),
                [],
            )
        if name.removeprefix("large_") in ("string", "binary", "list", "map"):
            width = 8 if name.startswith("large_") else 4
            inner = self._column(kind.field(0).type) if kind.num_fields else None
            content = own if inner else next(self._buffers)

            def between_offsets(read: Read, start: int, stop: int) -> tuple[list[Any], list[Any]]:
                offsets = np.frombuffer(self._bytes(read, own, width * start, width * (stop + 1)), f"<i{width}")
                low, high = int(offsets[0]), int(offsets[-1])
                if inner:
                    return [offsets - offsets[0]], [inner(read, low, high)]
                return [offsets - offsets[0], self._bytes(read, content, low, high)], []

            return between_offsets
        if types.is_boolean(kind):
            return lambda read, start, stop: ([self._bits(read, own, start, stop)], [])
        if kind.num_fields or types.is_dictionary(kind):
            raise NotImplementedError
        size = kind.byte_width
        return lambda read, start, stop: ([self._bytes(read, own, size * start, size * stop)], [])

    def _viewed(self, read: Read, views: bytes, data: list[tuple[int, ...]]) -> list[Any]:
        """A long value is a length, its first bytes, a buffer and an offset. Here each gets a buffer to itself."""
        own, total = bytearray(views), 0
        values: list[bytes] = []
        for at, (length, _, buffer, offset) in enumerate(struct.iter_unpack("<4i", views)):
            if length > _INLINE_BYTES and 0 <= buffer < len(data):
                if (total := total + length) > self._message.stop - self._message.start:
                    raise NotImplementedError  # They share their bytes, and must be measured first.
                struct.pack_into("<2i", own, 16 * at + 8, len(values), 0)
                values.append(self._bytes(read, data[buffer], offset, offset + length))
            elif length > _INLINE_BYTES:
                struct.pack_into("<i", own, 16 * at + 8, -1)
        return [own, *values]

    def _bits(self, read: Read, buffer: tuple[int, ...], start: int, stop: int) -> bytes:
        data = self._bytes(read, buffer, start // 8, (stop + 7) // 8)
        return (int.from_bytes(data, "little") >> start % 8).to_bytes(len(data), "little")

    def _bytes(self, read: Read, buffer: tuple[int, ...], start: int, stop: int) -> bytes:
        at, size = self._message.body + buffer[0], buffer[1]
        if not 0 <= start <= stop <= size or at + size > self._message.stop:
            raise ValueError("an offset points outside of its buffer")
        self.spent += READ_COST + stop - start
        return read(at + start, at + stop)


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
_MOST_ROWS = 8192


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
        self._has_dictionaries = any("dictionary<" in str(getattr(x, "storage_type", x)) for x in self.schema.types)
        self._shares_values = any(map(shares_values, self.schema.types))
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
            part, extent = f"the batch at offset {message.start}", (message.start + low, message.start + high)
            yield self.parsed(rows, part, [message.start, row], extent)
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
                        return self.only_record(stored.row(self.file.range, row, self._columns), part)
                    stored.spent = 0
                except NotImplementedError:
                    self._reads_rows = False
        with self._lock:
            batch = cache.get(key, lambda: self._loaded(message, index))
        return self.only_record(batch.slice(row, 1), part)

    def _stored(self, message: ArrowMessage) -> tuple[StoredBatch, int]:
        stored = StoredBatch(self._arrow, self.schema, message, self.file.range)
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
                batch = self._arrow.ipc.read_record_batch(data, self.schema)
            else:
                decoder, self._decoder = self._decoder or StreamDecoder(self._arrow, self._described), None
                batch = decoder.batch(data, chains, lambda x: passed.get(x.start) or self._bytes_of(x, self.file.range))
                self._decoder = decoder
            batch = self._validated_batch(batch if self._needed is None else batch.select(self._needed))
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
