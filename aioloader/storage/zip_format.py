"""The directory and the members of a zip archive, from its bytes. No I/O.

`zipfile` cannot serve here. With our checks, a directory of 200,000 members took it 2.3 s and 164 MB against 0.6 s and
52 MB, and every worker reads the directory. It passes over a directory that has lost entries, does not bound what bzip2
and LZMA expand to, and has no Deflate64.
"""

import bz2
import lzma
import struct
import threading
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from aioloader.checks import require
from aioloader.formats.base import Limits
from aioloader.storage.store import PIECE

MEMBER_MAGIC = b"PK\3\4"
STORED, DEFLATE, DEFLATE64, BZIP2, LZMA = 0, 8, 9, 12, 14
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 93: "Zstandard", 95: "XZ", 98: "PPMd"}

_END = struct.Struct("<4xHH2xHIIH")
_LOCATOR_SIZE = 20
_END64 = struct.Struct("<16xII8xQQQ")
_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_HEADER = struct.Struct("<4s22xHH")
_LZMA_HEAD = struct.Struct("<2xHBI")
_LONGEST_FIELD = 0xFFFF
TAIL = _END64.size + _LOCATOR_SIZE + _END.size + _LONGEST_FIELD  # the end records are within so many last bytes

_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x0001, 0x7075
_ENCRYPTED, _UTF8 = 0x41, 0x800
_LINK = 1 << 16  # our own flag, above the format's
_UNIX = 3
_LARGEST_DIRECTORY = 1 << 30
_LARGEST_WINDOW = 1 << 28
_RATIO_FLOOR = 1 << 26
_DEFLATE64_STEP = 512  # So many bytes expand to 15 MB at most.


class ZipProblem(Exception):
    """What is wrong with an archive or a member, in words that follow its name."""


class ZipMember(NamedTuple):
    offset: int  # of its header
    stop: int  # nothing of it is beyond this offset
    packed_size: int
    size: int
    crc: int
    method: int
    flags: int
    name_size: int
    name_crc: int

    @property
    def header_size(self) -> int:
        """Up to the end of its name."""
        return _HEADER.size + self.name_size

    def data_offset(self, header: bytes) -> int:
        magic, name_size, extra_size = _HEADER.unpack_from(header)
        name = header[_HEADER.size : self.header_size]
        if magic != MEMBER_MAGIC or name_size != self.name_size or _name_crc(name) != self.name_crc:
            raise ZipProblem("is damaged: its header does not match the archive's directory")
        offset = self.offset + self.header_size + int(extra_size)
        if offset + self.packed_size > self.stop:
            raise ZipProblem("is damaged, or part of a zip bomb: it overlaps the next member")
        return offset

    def check_readable(self) -> None:
        if self.flags & _ENCRYPTED:
            raise ZipProblem("is encrypted: unpack the archive with its password first")
        if self.flags & _LINK:
            raise ZipProblem("is a symbolic link: unpack the archive, or make it again with the files themselves")
        if self.method not in (STORED, DEFLATE, DEFLATE64, BZIP2, LZMA):
            method = _OTHER_METHODS.get(self.method, f"method {self.method}")
            raise ZipProblem(f"is compressed with {method}: unpack the archive, or make it again with deflate")
        if (self.method == STORED and self.size != self.packed_size) or (self.crc and not self.size):
            raise ZipProblem("is damaged: its size in the archive's directory is wrong")
        if self.size > max(_RATIO_FLOOR, Limits.max_ratio * self.packed_size):
            raise ZipProblem(f"expands over {Limits.max_ratio:,} times, like a zip bomb: unpack it if that is right")


class ZipDirectory:
    """Made from an archive's last `TAIL` bytes. Then `parse` is given those from `start` to `stop`."""

    def __init__(self, tail: bytes, size: int, encoding: str | None) -> None:
        self._count, length, claimed, at = _end_record(tail)
        self.stop = size - len(tail) + at
        self.start = self.stop - length
        self.shift = self.start - claimed  # how many bytes, such as a program that unpacks it, precede the archive
        if self.shift < 0 or (self.shift and not length):
            raise ZipProblem("is damaged: its directory is not where it should be")
        if length > _LARGEST_DIRECTORY:
            raise ZipProblem(f"has a directory of {length:,} bytes, which is too large: divide it into several")
        self.repeated: set[str] = set()  # the names that members of different content have
        self.undecoded: set[str] = set()  # the names whose encoding is unknown, as cp437 has them
        self._encoding = encoding
        self._numbers: dict[str, int] = {}
        self._fields = array("Q")  # An object for each of a million members would take gigabytes over all workers.

    def parse(self, data: bytes) -> None:
        at = 0
        while at + _ENTRY.size <= len(data):
            magic, system, flags, method, crc, packed, size, name_size, extra_size, comment_size, mode, offset = (
                _ENTRY.unpack_from(data, at)
            )
            if magic != b"PK\1\2":
                raise ZipProblem("is damaged: its directory is corrupt")
            extra_at = at + _ENTRY.size + name_size
            if extra_at + extra_size + comment_size > len(data):
                break
            raw, extra = data[extra_at - name_size : extra_at], data[extra_at : extra_at + extra_size]
            at = extra_at + extra_size + comment_size
            if _IN_ZIP64 in (size, packed, offset):
                size, packed, offset = _widened((size, packed, offset), extra)
            offset += self.shift
            if offset + _HEADER.size + name_size + packed > self.start:
                raise ZipProblem("is damaged: a member lies outside it")
            written = raw.decode() if raw.isascii() else self._decoded(raw, flags, extra)
            if (name := member_name(written)) and (size or not written.endswith(("/", "\\"))):
                if (earlier := self.member(name)) and (earlier.size, earlier.crc) != (size, crc):
                    self.repeated.add(name)
                self._numbers[name] = len(self._fields)
            flags |= _LINK * (system == _UNIX and mode >> 28 == 0o12)
            self._fields.extend((offset, 0, packed, size, crc, method, flags, name_size, _name_crc(raw)))
        table = np.frombuffer(self._fields, np.uint64).reshape(-1, len(ZipMember._fields))
        # Some writers let the count wrap round, or stop it at its largest value, instead of using Zip64.
        counted = (len(table) - self._count) % 0x10000 == 0 or self._count == 0xFFFF
        if at != len(data) or not counted or len(table) < self._count:
            raise ZipProblem(f"is damaged: its directory has {len(table):,} members of {self._count:,}")
        offsets, stops, packed_sizes, *_, name_sizes, _ = table.T
        order = np.argsort(offsets)
        stops[order[:-1]], stops[order[-1:]] = offsets[order[1:]], self.start
        least = offsets + name_sizes + packed_sizes + np.uint64(_HEADER.size)
        if (least > stops).any():
            raise ZipProblem("is damaged, or a zip bomb: its members overlap")
        np.minimum(stops, least + np.uint64(_LONGEST_FIELD), out=stops)

    def member(self, name: str) -> ZipMember | None:
        at = self._numbers.get(name)
        return None if at is None else ZipMember(*self._fields[at : at + len(ZipMember._fields)])

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        column = ZipMember._fields.index("size")
        return ((name, self._fields[at + column]) for name, at in self._numbers.items() if name.startswith(prefix))

    def _decoded(self, raw: bytes, flags: int, extra: bytes) -> str:
        """macOS and Linux write UTF-8 without saying so, and Windows its local code page."""
        field = _field(extra, _UNICODE_NAME_FIELD)
        with suppress(UnicodeError):
            if field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(raw)):
                return field[5:].decode()
        with suppress(UnicodeError):
            return raw.decode("utf-8" if flags & _UTF8 else self._encoding or "utf-8")
        self.undecoded.add(member_name(written := raw.decode("cp437")))
        return written


def member_name(written: str) -> str:
    """Its path below the folder that the archive would be unpacked into."""
    return "/".join([part for part in written.replace("\\", "/").split("/") if part not in ("", ".", "..")])


def _name_crc(raw: bytes) -> int:
    return zlib.crc32(raw.replace(b"\\", b"/"))


def _end_record(tail: bytes) -> tuple[int, int, int, int]:
    """The directory's count of members, length and offset, and where in `tail` it ends."""
    # The archive's comment may hold the magic too. The true record is the one whose comment ends with the file.
    candidates, at = [], len(tail) - _END.size + 1
    while at > 0 and (at := tail.rfind(b"PK\5\6", 0, at + 3)) >= 0:
        candidates.append(at)
    if not candidates:
        raise ZipProblem("is truncated, or is no zip archive: it does not end with a directory")
    at = next((at for at in candidates if at + _END.size + _END.unpack_from(tail, at)[-1] == len(tail)), candidates[0])
    disk, first_disk, count, length, offset, _ = _END.unpack_from(tail, at)
    wide = at - _LOCATOR_SIZE - _END64.size
    if wide >= 0 and tail.startswith(b"PK\6\7", at - _LOCATOR_SIZE) and tail.startswith(b"PK\6\6", wide):
        disk, first_disk, count, length, offset = _END64.unpack_from(tail, at := wide)
    if disk or first_disk:
        raise ZipProblem("is one part of a split archive: join the parts with `zip -s 0 set.zip --out whole.zip`")
    return count, length, offset, at


def _field(extra: bytes, wanted: int) -> bytes:
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        at += 4 + size
        if kind == wanted:
            return extra[at - size : at]
    return b""


def _widened(numbers: tuple[int, ...], extra: bytes) -> list[int]:
    field = _field(extra, _ZIP64_FIELD)
    wide = iter(struct.unpack_from(f"<{len(field) // 8}Q", field))
    return [next(wide, number) if number == _IN_ZIP64 else number for number in numbers]


class MemberUnpacker:
    """Is fed the archive from a member's header on. Its last piece is given only if the CRC of them all is right."""

    def __init__(self, member: ZipMember) -> None:
        self.member = member
        self.offset = member.offset  # in the archive, of the next byte to feed
        self.position = 0  # in the member, of the next byte to take
        self.needs_input = True
        self._data_offset: int | None = None
        self._input = b""
        self._crc = 0
        self._inflater: Any = None

    def feed(self, piece: bytes) -> None:
        """An empty piece says that there is no more."""
        member = self.member
        if not piece:
            raise ZipProblem("is damaged: it is shorter than the archive's directory says")
        self.offset += len(piece)
        self._input += piece
        if self._data_offset is None:
            if len(self._input) < member.header_size:
                return
            self._data_offset = member.data_offset(self._input)
        start = self._data_offset - (self.offset - len(self._input))
        self._input = self._input[max(0, start) : max(0, start + member.packed_size)]
        self.needs_input = not self._input

    def take(self) -> bytes:
        """The next piece, which may be empty."""
        if self.needs_input:
            return b""
        most = min(PIECE, self.member.size - self.position)
        try:
            piece = self._inflate(most)
        except (zlib.error, lzma.LZMAError, OSError, EOFError, ValueError) as error:
            raise ZipProblem(f"is damaged: its compressed data is corrupt ({error})") from None
        self.position += len(piece)
        self._crc = zlib.crc32(piece, self._crc)
        if self.position == self.member.size:
            if self._crc != self.member.crc:
                raise ZipProblem("is damaged: its CRC is wrong")
        elif self._inflater is not None and self._inflater.eof:
            self.feed(b"")
        return piece

    def _inflate(self, most: int) -> bytes:
        method, data, self._input = self.member.method, self._input, b""
        if method == STORED:
            self.needs_input = True
            return data
        if self._inflater is None:
            if method == LZMA and len(data) < _LZMA_HEAD.size:
                self._input, self.needs_input = data, True
                return b""
            if method == LZMA:
                self._inflater, data = _lzma(data, self.member.size), data[_LZMA_HEAD.size :]
            elif method == DEFLATE64:
                self._inflater = _Deflate64(self.member.packed_size)
            else:
                self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if method == DEFLATE else bz2.BZ2Decompressor()
        piece: bytes = self._inflater.decompress(data, most)
        if method == DEFLATE:
            self._input = self._inflater.unconsumed_tail
        # Output may be waiting even when all the input has been taken.
        self.needs_input = not piece or (method == DEFLATE and len(piece) < most)
        return piece


class _Deflate64:
    """Like `bz2.BZ2Decompressor`. inflate64 takes no limit for its output, so it is fed a little at a time."""

    eof = False
    _own = threading.local()  # inflate64 never frees an object that it is given, so each thread has only one.

    def __init__(self, packed_size: int) -> None:
        self._inflater = require("inflate64", "zip", "A zip archive in Deflate64").Inflater()
        self._missing = packed_size
        self._input = bytearray()
        self._output = bytearray()

    def decompress(self, data: bytes, most: int) -> bytes:
        self._input += data
        self._missing -= len(data)
        step = vars(self._own).setdefault("step", bytearray(_DEFLATE64_STEP))
        while len(self._output) < most and len(self._input) >= (len(step) if self._missing else 1):
            step[:] = self._input[: len(step)].ljust(len(step), b"\0")
            del self._input[: len(step)]
            self._output += self._inflater.inflate(step)
        piece = bytes(self._output[:most])
        del self._output[:most]
        return piece


def _lzma(head: bytes, size: int) -> lzma.LZMADecompressor:
    length, bits, window = _LZMA_HEAD.unpack_from(head)
    if length != 5:
        raise lzma.LZMAError("unknown properties")
    if (window := max(4096, min(window, size))) > _LARGEST_WINDOW:
        raise ZipProblem(f"needs a window of {window:,} bytes, which is too large: unpack the archive")
    options = {"id": lzma.FILTER_LZMA1, "dict_size": window, "lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45}
    return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[options])
