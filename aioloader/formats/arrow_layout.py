"""The sizes that Arrow's messages claim, which pyarrow would allocate before it tells them. No I/O.

message = 0xFFFFFFFF (not in old files), the length of its description, that description as a flatbuffer, its body
stream  = a schema, then dictionaries and batches, then a length of 0
file    = "ARROW1", a stream, a footer that says where each message is, the footer's length, "ARROW1"

Nonsense raises `struct.error` or ValueError.
"""

import struct
from typing import NamedTuple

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
