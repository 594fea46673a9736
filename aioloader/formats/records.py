"""msgpack files: our record files, and plain streams of values from other tools.

In a record file, numbers are little-endian and checksums are CRC-32.

    file   = MAGIC, version (4 bytes), a frame "R" for each record, a frame "E"
    frame  = kind (1), length of the body (8), checksum of the body (4), checksum of these three (4), body
    "R"    = one value of the codec
    "E"    = the offset of every frame, its own last (8 each)

A frame's own checksum starts from its offset, so frames that have moved are noticed too.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, actual_kind, error_in
from aioloader.formats.fields import reshaped
from aioloader.formats.streaming import SizedParser
from aioloader.tensors.codec import Bytes, loads, too_deep

MAGIC = b"\xc1AIOREC\n"  # msgpack never uses 0xc1, so no plain stream begins like this
VERSION = 1
HEADER = MAGIC + VERSION.to_bytes(4, "little")
RECORD, END = b"R", b"E"

_FIELDS = struct.Struct("<cQI")
FRAME_BYTES = _FIELDS.size + 4
_PLAIN = "plain"
_CONTAINERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])  # the first bytes of maps and lists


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
        raise error_in(name, problem, 0)
    damaged = error_in(name, "the index is damaged, or the file is truncated", size)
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


class MsgpackParser(SizedParser):
    """A mark's context is a record file's version, or "plain". It is None until the head of the file is seen."""

    stores_index = True
    stored_starts = staticmethod(stored_starts)

    def _parse(self, data: bytes, at: int, final: bool) -> int:
        if self._context is not None:
            return self._parse_plain(data, at) if self._context == _PLAIN else self._parse_frames(data, at, final)
        if not data or (len(data) < len(HEADER) and not final):
            return len(HEADER)
        if is_record_file(data):
            if problem := header_problem(data):
                return self._fail(problem)
            self._offset, self._context = len(HEADER), VERSION
            return self._parse_frames(data, len(HEADER), final)
        if data[0] not in _CONTAINERS:
            if len(data) < HEAD_BYTES and not final:
                return HEAD_BYTES
            if what := actual_kind(data):
                return self._fail(f"this is not msgpack but {what}")
        self._context = _PLAIN
        return self._parse_plain(data, 0)

    def _parse_frames(self, data: bytes, at: int, final: bool) -> int:
        view, limits = memoryview(data), self.options.limits
        while (body := at + FRAME_BYTES) <= len(data):
            if (frame := read_frame_head(data[at:body], self._offset)) is None:
                return self._fail("the file is corrupt: the checksum of a record's length is wrong")
            kind, length, checksum = frame
            if kind == END:
                return body + self._check_index(view[body:], length, checksum, final)
            if length > limits.max_record_bytes:
                return self._fail(limits.too_large(f"the record claims {length:,} bytes,"))
            if (at := body + length) > len(data):
                return at
            if zlib.crc32(view[body:at]) == checksum:
                item = self._record(view[body:at])
            else:
                item = self._bad("the record is corrupt: its checksum is wrong", offset=self._offset)
            self._give(item, FRAME_BYTES + length)
        return body

    def _check_index(self, rest: memoryview, length: int, checksum: int, final: bool) -> int:
        """Returns how long `rest`, which follows the head of the last frame, must be to show anything more."""
        if length > self._offset:  # Each record takes more bytes than its offset does.
            return self._fail("the index after the last record is corrupt: it is too long")
        if len(rest) < length:
            return self._fail("the file is truncated in its index, after its last record") if final else length
        if zlib.crc32(rest[:length]) != checksum:
            return self._fail("the index after the last record is corrupt: its checksum is wrong")
        if len(rest) > length:
            return self._fail("there is data after the end mark (record files cannot be joined with cat)")
        self._ended = True
        return length + 1

    def _parse_plain(self, data: bytes, at: int) -> int:
        """msgpack is never shown more than the limit, so which error comes first does not depend on the cuts."""
        view, limits = memoryview(data), self.options.limits
        while True:
            start, shown = at, view[at : at + limits.max_record_bytes]
            unpacker = msgpack.Unpacker(max_buffer_size=len(shown) + 1)
            unpacker.feed(shown)
            try:
                while True:
                    unpacker.skip()
                    stop = start + unpacker.tell()
                    self._give(self._record(view[at:stop]), stop - at)
                    at = stop
            except msgpack.OutOfData:
                if (
                    len(shown) < limits.max_record_bytes
                ):  # To wait for twice as much keeps a long record linear in time.
                    return at + min(2 * (len(data) - at) + 1, limits.max_record_bytes)
                if at == start:
                    return self._fail(limits.too_large("the record is"))
            except msgpack.StackError:
                return self._fail(too_deep(limits.max_depth))
            except ValueError:
                return self._fail("the file is corrupt, or is not msgpack")

    def _record(self, data: Bytes) -> Item:
        try:
            record = loads(data, max_depth=self.options.limits.max_depth)
        except FormatError as error:
            return self._bad(str(error), offset=self._offset)
        if self.options.columns is None and not self.options.types:
            return record
        record, problem = reshaped(record, self.options, "the record is not a map")
        return self._bad(problem, offset=self._offset) if problem else record

    def _check_end(self) -> None:
        if self._context == VERSION:
            self._fail("the file is truncated: it stops before its end mark")
