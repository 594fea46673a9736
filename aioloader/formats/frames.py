"""The layout of a record file. Numbers are little-endian, and checksums are CRC-32.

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

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.tensors.raw import Bytes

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
