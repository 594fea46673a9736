"""The sizes that Arrow's messages claim, which pyarrow would allocate before it tells them. No I/O.

message = 0xFFFFFFFF (not in old files), the length of its description, that description as a flatbuffer, its body
stream  = a schema, then dictionaries and batches, then a length of 0
file    = "ARROW1", a stream, a footer that says where each message is, the footer's length, "ARROW1"

Nonsense raises `struct.error` or ValueError.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
