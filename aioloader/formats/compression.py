"""Undoing gzip, zlib, zstd, bz2 and xz on a stream, in bounded memory.

Each library's decompressor is fed directly, since their file objects hide damage: those of `bz2` and `lzma` pass over
whatever follows a stream, and zstandard's takes a truncated frame for a whole one.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from aioloader.checks import require
from aioloader.formats.base import Limits, error_in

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
        self._held = b""
        self._start = 0  # the offset of what is held
        self.offset = 0  # It may be moved back over the latest bytes that were taken.

    def take(self, least: int, most: int = 0) -> bytes:
        """Fewer than `least` only at the end."""
        if (have := len(self._held) - (at := self.offset - self._start)) < least:
            parts = [self._held[at:]] if have else []
            while have < least and (piece := next(self._pieces, None)) is not None:
                parts.append(piece)
                have += len(piece)
            self._held, self._start, at = b"".join(parts), self.offset, 0
        data = self._held[at : at + max(least, most)]
        self.offset += len(data)
        return data

    def need(self, least: int, most: int = 0) -> bytes:
        if len(data := self.take(least, most)) < least:
            raise _Damaged("is truncated")
        return data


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
        raise error_in(name, f"the {codec} data {error}", source.offset) from None


def _members(source: _Input, codec: str, limits: Limits) -> Iterator[bytes]:
    # A header says how much memory its window takes; ordinary settings stay under 128 MiB.
    window = min(max(limits.max_record_bytes, 1 << 27), 1 << 31)
    while head := source.take(MAGIC_BYTES):
        source.offset -= len(head)
        if source.offset and not head[0]:
            rest = source.take(1, _SLICE).lstrip(b"\0")
            source.offset -= len(rest)
        elif not (ZLIB_MAGIC if codec == "zlib" else _MAGIC[codec]).match(head):
            if len(head) < MAGIC_BYTES and not source.offset:
                raise _Damaged("is truncated")
            raise _Damaged("is followed by garbage" if source.offset else f"is something else: it begins {head!r}")
        elif codec in ("gzip", "zlib"):
            yield from _deflate(source, 31 if codec == "gzip" else 15)
        elif codec == "zstd":
            yield from _zstd(source, window)
        else:
            inflater = bz2.BZ2Decompressor() if codec == "bz2" else lzma.LZMADecompressor(memlimit=window)
            yield from _stream(source, inflater)


def _deflate(source: _Input, wbits: int) -> Iterator[bytes]:
    inflater, full = zlib.decompressobj(wbits), False
    while not inflater.eof:
        data = source.take(1, _SLICE) if full else source.need(1, _SLICE)
        before = inflater.copy()
        try:
            out = inflater.decompress(data, _PIECE)
        except zlib.error as error:
            # The failed call kept its output, so it is made again up to the byte that is wrong.
            source.offset -= len(data)
            good = bytearray()
            with suppress(zlib.error):
                for _ in data:
                    good += before.decompress(source.take(1))
            yield bytes(good)
            raise _refusal(error) from None
        source.offset -= len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        full = len(out) == _PIECE
        yield out


def _stream(source: _Input, inflater: bz2.BZ2Decompressor | lzma.LZMADecompressor) -> Iterator[bytes]:
    out = b""
    while not inflater.eof:
        # Output may be waiting even when `needs_input` is set. Small slices lose little in a call that fails.
        data = source.need(1, 1 << 12) if inflater.needs_input and not out else b""
        try:
            out = inflater.decompress(data, _PIECE)
        except (OSError, lzma.LZMAError) as error:
            raise _refusal(error) from None
        yield out
    source.offset -= len(inflater.unused_data)


def _zstd(source: _Input, window: int) -> Iterator[bytes]:
    """zstandard cannot bound its output, so it is fed one block, which gives at most 128 KiB, at a time."""
    zstandard = require("zstandard", "zstd", "Reading zstd")
    head = source.need(5)
    if re.match(_SKIPPABLE, head):
        size = int.from_bytes(head[4:] + source.need(3), "little")
        while size:
            size -= len(source.need(1, min(size, _SLICE)))
        return
    inflater = zstandard.ZstdDecompressor(max_window_size=window).decompressobj()

    def inflate(data: bytes) -> bytes:
        try:
            return bytes(inflater.decompress(data))
        except zstandard.ZstdError as error:
            raise _refusal(error) from None

    inflate(head + source.need(zstandard.frame_header_size(head) - len(head)))
    last = False
    while not last:
        header = source.need(3)
        bits = int.from_bytes(header, "little")
        last, repeated = bool(bits & 1), bits >> 1 & 3 == 1
        yield inflate(header + source.need(1 if repeated else bits >> 3))
    if not inflater.eof:
        inflate(source.need(4))  # the checksum


def _refusal(error: Exception) -> _Damaged:
    if "memory" in str(error).lower():
        return _Damaged("asks for a very large window: raise max_record_bytes= if that is right")
    return _Damaged(f"is corrupt ({error})")
