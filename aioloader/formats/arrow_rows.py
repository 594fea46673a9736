"""One row of an uncompressed Arrow batch, from only its own bytes.

A memory map would do the same, but to touch a page that its file has lost kills the process.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioloader.formats.arrow_layout import ArrowMessage, parts_in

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
