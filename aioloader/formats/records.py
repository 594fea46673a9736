"""msgpack files: our record files, and plain streams of values from other tools."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Mark, Options, Parser, impostor
from aioloader.formats.fields import convert
from aioloader.tensors.codec import Bytes, loads, too_deep

# The layout of a record file. Numbers are little-endian, and checksums are CRC-32.
#
#     file   = MAGIC, version (4 bytes), a frame "R" for each record, a frame "E"
#     frame  = kind (1), length of the body (8), checksum of the body (4), checksum of these three (4), body
#     "R"    = one value of the codec
#     "E"    = the offset of every frame, its own last (8 each)
#
# A frame's own checksum starts from its offset, so frames that have moved are noticed too.

MAGIC = b"\xc1AIOREC\n"  # msgpack never uses 0xc1, so no plain stream begins like this
VERSION = 1
HEADER = MAGIC + VERSION.to_bytes(4, "little")
RECORD, END = b"R", b"E"

_FIELDS = struct.Struct("<cQI")
FRAME_BYTES = _FIELDS.size + 4


def frame_head(kind: bytes, body: Bytes, offset: int) -> bytes:
    fields = _FIELDS.pack(kind, len(body), zlib.crc32(body))
    return fields + zlib.crc32(fields, offset & 0xFFFFFFFF).to_bytes(4, "little")


def end_frame(starts: Sequence[int], offset: int) -> bytes:
    body = np.asarray(starts, "<u8").tobytes() + offset.to_bytes(8, "little")
    return frame_head(END, body, offset) + body


def read_frame_head(head: Bytes, offset: int) -> tuple[bytes, int, int] | None:
    """(kind, length, checksum), or None when it is damaged."""
    if zlib.crc32(head[: _FIELDS.size], offset & 0xFFFFFFFF).to_bytes(4, "little") != head[_FIELDS.size :]:
        return None
    kind, length, checksum = _FIELDS.unpack_from(head)
    return (kind, length, checksum) if kind in (RECORD, END) else None


def is_record_file(head: bytes) -> bool:
    """Also when its first byte is damaged, which would otherwise turn it into a stream of small integers."""
    return head[:1] == MAGIC[:1] or head[1 : len(MAGIC)] == MAGIC[1:]


def header_problem(head: bytes) -> str | None:
    if not MAGIC.startswith(head[: len(MAGIC)]):
        return "it is not msgpack, or is a record file with a damaged header"
    if len(head) < len(HEADER):
        return "the file is truncated in its header"
    version = int.from_bytes(head[len(MAGIC) : len(HEADER)], "little")
    if version != VERSION:
        return f"it is a record file of version {version}, and this aioloader reads {VERSION}: upgrade aioloader"
    return None


def stored_starts(
    read_range: Callable[[int, int], bytes], size: int, name: str
) -> tuple[NDArray[np.uint64], Any] | None:
    """See `Parser.stored_starts`. None for a plain stream."""
    head = read_range(0, min(size, len(HEADER))) if size else b""
    if not is_record_file(head):
        return None
    if problem := header_problem(head):
        raise FormatError(f"{name}, offset 0: {problem}", name, 0)
    damaged = FormatError(f"{name}, offset {size}: the index is damaged, or the file is truncated", name, size)
    end = int.from_bytes(read_range(size - 8, size), "little")
    body_start = end + FRAME_BYTES
    if end < len(HEADER) or body_start + 8 > size or (size - body_start) % 8:
        raise damaged
    # The frame's head is checked first, so that a wrong offset cannot make us fetch most of the file.
    frame = read_frame_head(read_range(end, body_start), end)
    if frame is None or frame[:2] != (END, size - body_start):
        raise damaged
    body = read_range(body_start, size)
    if len(body) != frame[1] or zlib.crc32(body) != frame[2]:
        raise damaged
    starts = np.frombuffer(body, "<u8").astype(np.uint64)
    if starts[0] != len(HEADER) or (starts[1:] <= starts[:-1]).any():
        raise damaged
    return starts, VERSION


# msgpack files: our record files, and plain streams of values from other tools.

_PLAIN = "plain"
_CONTAINERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_SCAN_BYTES = 1 << 20


class MsgpackParser(Parser):
    """A mark's context is a record file's version, or "plain". It is None until the head of the file is seen."""

    stores_index = True
    stored_starts = staticmethod(stored_starts)

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._offset, _, self._context = mark or Mark()  # of the next item, or of the end frame
        self._buffer = bytearray()
        self._items: list[Item] = []
        self._frame: tuple[bytes, int, int] | None = None  # once its head has left the buffer
        self._index_bytes = self._index_checksum = 0
        self._scanner: Any = None
        self._scanner_start = self._scanned = self._offset

    def mark(self) -> Mark:
        return Mark(self._offset, None, self._context)

    def feed(self, data: bytes) -> list[Item]:
        if not self.broken:
            self._buffer += data
            self._parse(final=False)
        items, self._items = self._items, []
        return items

    def finish(self, *, whole: bool = True) -> list[Item]:
        if not self.broken:
            self._parse(final=True)
        if not self.broken:
            if self._frame is not None and self._frame[0] == END:
                if self._index_bytes < self._frame[1]:
                    self._fail("the file is truncated in its index, after its last record")
            elif self._buffer or self._frame is not None:
                self._fail("the file is truncated in the middle of a record")
            elif whole and self._context == VERSION:
                self._fail("the file is truncated: it stops before its end mark")
        items, self._items = self._items, []
        return items

    def _parse(self, final: bool) -> None:
        if self._context is None:
            self._recognise(final)
        if self._context == _PLAIN:
            self._parse_plain()
        elif self._context is not None:
            self._parse_frames()

    def _recognise(self, final: bool) -> None:
        head = bytes(self._buffer[:HEAD_BYTES])
        if not head or (len(head) < len(HEADER) and not final):
            return
        if is_record_file(head):
            if problem := header_problem(head):
                return self._fail(problem)
            del self._buffer[: len(HEADER)]
            self._offset += len(HEADER)
            self._context = VERSION
        elif head[0] in _CONTAINERS:
            self._context = _PLAIN
        elif final or len(head) == HEAD_BYTES:
            if what := impostor(head):
                return self._fail(f"this is not msgpack but {what}")
            self._context = _PLAIN

    def _parse_frames(self) -> None:
        buffer, limit = self._buffer, self.options.limits.max_record_bytes
        while True:
            if self._frame is None:
                if len(buffer) < FRAME_BYTES:
                    return
                self._frame = read_frame_head(buffer[:FRAME_BYTES], self._offset)
                if self._frame is None:
                    return self._fail("the file is corrupt: the checksum of a record's length is wrong")
                del buffer[:FRAME_BYTES]
            kind, length, checksum = self._frame
            if kind == END:
                return self._pass_index(length, checksum)
            if length > limit:
                return self._too_large(f"claims {length:,} bytes,")
            if len(buffer) < length:
                return
            body = self._take(length)
            self._frame = None
            if zlib.crc32(body) == checksum:
                self._give(self._record(body), FRAME_BYTES + length)
            else:
                problem = "the record is corrupt: its checksum is wrong"
                self._give(self._bad(problem, offset=self._offset), FRAME_BYTES + length)

    def _pass_index(self, length: int, checksum: int) -> None:
        piece = self._take(min(length - self._index_bytes, len(self._buffer)))
        self._index_bytes += len(piece)
        self._index_checksum = zlib.crc32(piece, self._index_checksum)
        if self._index_bytes == length and self._index_checksum != checksum:
            self._fail("the index after the last record is corrupt: its checksum is wrong")
        elif self._buffer:
            self._fail("there is data after the end mark (record files cannot be joined with cat)")

    def _parse_plain(self) -> None:
        """The scanner finds where each value ends without building it, and goes on from where it stopped."""
        limit = self.options.limits.max_record_bytes
        if self._scanner is None:
            self._scanner = msgpack.Unpacker(max_buffer_size=min(limit + _SCAN_BYTES, 1 << 62))
        while True:
            try:
                self._scanner.skip()
            except msgpack.OutOfData:
                seen = self._scanned - self._offset
                if seen >= limit:
                    return self._too_large("is")
                # It is never shown more than the limit, so which error comes first does not depend on the cuts.
                piece = self._buffer[seen : min(seen + _SCAN_BYTES, limit)]
                if not piece:
                    return
                self._scanner.feed(piece)
                self._scanned += len(piece)
            except msgpack.StackError:
                return self._fail(too_deep(self.options.limits.max_depth))
            except ValueError:
                return self._fail("the file is corrupt, or is not msgpack")
            else:
                length = self._scanner_start + self._scanner.tell() - self._offset
                self._give(self._record(self._take(length)), length)

    def _take(self, length: int) -> bytearray:
        taken = self._buffer[:length]
        del self._buffer[:length]  # a bytearray drops its front without moving the rest
        return taken

    def _record(self, data: bytearray) -> Item:
        columns, types = self.options.columns, self.options.types
        try:
            record = loads(data, max_depth=self.options.limits.max_depth)
        except FormatError as error:
            return self._bad(str(error), offset=self._offset)
        problem = None
        if columns is not None:
            if not isinstance(record, dict):
                problem = "the record is not a map, so it has no columns"
            elif missing := [column for column in columns if column not in record]:
                problem = f"there is no column {missing[0]!r}, only {[k for k in record if type(k) is str]!s:.500}"
            else:
                record = {column: record[column] for column in columns}
        if types and not problem and isinstance(record, dict):
            problem = convert(record, types, cells=False)
        return self._bad(problem, offset=self._offset) if problem else record

    def _give(self, item: Item, length: int) -> None:
        self._items.append(item)
        if self.starts is not None:
            self.starts.append(self._offset)
        self._offset += length

    def _fail(self, problem: str) -> None:
        self._give(self._break(problem, offset=self._offset), 0)
        self._buffer.clear()

    def _too_large(self, claim: str) -> None:
        limit = self.options.limits.max_record_bytes
        self._fail(f"the record {claim} over the limit of {limit:,} bytes: raise max_record_bytes= if that is right")
