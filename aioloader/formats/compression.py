"""Undoing gzip, zlib, zstd, bz2 and xz on a stream, in bounded memory."""

import bz2
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.formats.base import Limits

SUFFIXES: Mapping[str, str] = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}

_SKIPPABLE = rb"[\x50-\x5f]\x2a\x4d\x18"
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|" + _SKIPPABLE),
    "bz2": re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
# Too short to tell zlib from plain data, so only a format that can rule that out looks for it.
ZLIB_MAGIC = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
MAGIC_BYTES = 12
_STARTS = (b"\x1f\x8b", b"\x28\xb5", b"BZ", b"\xfd7")
_COMPRESSED_NAME = re.compile(rf"\.(?:{'|'.join(SUFFIXES)}|zlib|zz)(?:-\d+-of-\d+)?$", re.IGNORECASE).search
_PIECE = 1 << 18
_SLICE = 1 << 16
_RATIO_FLOOR = 1 << 26


class _Damaged(Exception):
    """Apart from FormatError, so that one raised by the source of the bytes passes through."""


class _Input:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._piece = b""
        self._at = 0
        self.offset = 0

    def some(self, most: int) -> bytes:
        """Empty only at the end."""
        while self._at == len(self._piece):
            if (piece := next(self._pieces, None)) is None:
                return b""
            self._piece, self._at = piece, 0
        data = self._piece[self._at : self._at + most]
        self._at += len(data)
        self.offset += len(data)
        return data

    def up_to(self, size: int) -> bytes:
        parts = []
        while size and (data := self.some(size)):
            parts.append(data)
            size -= len(data)
        return b"".join(parts)

    def exactly(self, size: int) -> bytes:
        if len(data := self.up_to(size)) < size:
            raise _Damaged("is truncated")
        return data

    def more(self, most: int = _SLICE) -> bytes:
        return self.some(most) or self.exactly(1)

    def put_back(self, data: bytes) -> None:
        self.offset -= len(data)
        if len(data) <= self._at:
            self._at -= len(data)
        else:
            self._piece, self._at = data + self._piece[self._at :], 0


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


def is_cut_at_start(name: str, head: bytes) -> bool:
    """Whether a file that is named as compressed ends before a header would. Such a file has lost its records."""
    named = _COMPRESSED_NAME(name.partition("::")[0])
    return bool(named) and len(head) < MAGIC_BYTES and any(start.startswith(head[:2]) for start in _STARTS)


def inflated(pieces: Iterable[bytes], codec: str, name: str, limits: Limits) -> Iterator[bytes]:
    """The decompressed bytes, 256 KiB at most at a time. An error's offset counts compressed bytes."""
    source, total = _Input(pieces), 0
    try:
        for data in _members(source, codec, limits):
            total += len(data)
            if total > _RATIO_FLOOR and total > limits.max_ratio * source.offset:
                raise _Damaged(f"expands over {limits.max_ratio:,} times: raise max_ratio= if that is right")
            if data:
                yield data
    except _Damaged as error:
        message = f"{name}, offset {source.offset}: the {codec} data {error}"
        raise FormatError(message, name, source.offset) from None


def _members(source: _Input, codec: str, limits: Limits) -> Iterator[bytes]:
    # A header says how much memory its window takes; ordinary settings stay under 128 MiB.
    window = min(max(limits.max_record_bytes, 1 << 27), 1 << 31)
    while head := source.up_to(MAGIC_BYTES):
        source.put_back(head)
        if source.offset and not head[0]:
            source.put_back(source.some(_SLICE).lstrip(b"\0"))
        elif not (ZLIB_MAGIC if codec == "zlib" else _MAGIC[codec]).match(head):
            if len(head) < MAGIC_BYTES and not source.offset:
                raise _Damaged("is truncated")
            raise _Damaged("is followed by garbage" if source.offset else f"is something else: it begins {head!r}")
        elif codec in ("gzip", "zlib"):
            yield from _deflate(source, 31 if codec == "gzip" else 15)
        elif codec == "zstd":
            yield from _zstd(source, window)
        else:
            yield from _stream(
                source, bz2.BZ2Decompressor() if codec == "bz2" else lzma.LZMADecompressor(memlimit=window)
            )


def _deflate(source: _Input, wbits: int) -> Iterator[bytes]:
    inflater, full = zlib.decompressobj(wbits), False
    while not inflater.eof:
        data = source.some(_SLICE) if full else source.more()
        before = inflater.copy()
        try:
            out = inflater.decompress(data, _PIECE)
        except zlib.error as error:
            # The failed call kept its output, so it is made again up to the byte that is wrong.
            source.put_back(data)
            good = bytearray()
            with suppress(zlib.error):
                for _ in data:
                    good += before.decompress(source.some(1))
            yield bytes(good)
            raise _Damaged(f"is corrupt ({error})") from None
        source.put_back(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        full = len(out) == _PIECE
        yield out


def _stream(source: _Input, inflater: bz2.BZ2Decompressor | lzma.LZMADecompressor) -> Iterator[bytes]:
    out = b""
    while not inflater.eof:
        # Output may be waiting even when `needs_input` is set. Small slices lose little in a call that fails.
        data = source.more(1 << 12) if inflater.needs_input and not out else b""
        try:
            out = inflater.decompress(data, _PIECE)
        except (OSError, lzma.LZMAError) as error:
            raise _refusal(error) from None
        yield out
    source.put_back(inflater.unused_data)


def _zstd(source: _Input, window: int) -> Iterator[bytes]:
    """zstandard cannot bound its output, so it is fed one block, which gives at most 128 KiB, at a time."""
    zstandard = require("zstandard", "zstd", "Reading zstd")
    head = source.exactly(5)
    if re.match(_SKIPPABLE, head):
        size = int.from_bytes(head[4:] + source.exactly(3), "little")
        while size:
            size -= len(source.more(min(size, _SLICE)))
        return
    inflater = zstandard.ZstdDecompressor(max_window_size=window).decompressobj()

    def inflate(data: bytes) -> bytes:
        try:
            return bytes(inflater.decompress(data))
        except zstandard.ZstdError as error:
            raise _refusal(error) from None

    inflate(head + source.exactly(zstandard.frame_header_size(head) - len(head)))
    last = False
    while not last:
        header = source.exactly(3)
        bits = int.from_bytes(header, "little")
        last, repeated = bool(bits & 1), bits >> 1 & 3 == 1
        yield inflate(header + source.exactly(1 if repeated else bits >> 3))
    if not inflater.eof:
        inflate(source.exactly(4))  # the checksum


def _refusal(error: Exception) -> _Damaged:
    if "memory" in str(error).lower():
        return _Damaged("asks for a very large window: raise max_record_bytes= if that is right")
    return _Damaged(f"is corrupt ({error})")
