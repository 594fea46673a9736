"""The files that hold sounds and videos: whether one is whole, and opening it with FFmpeg."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from aioloader.checks import require

# Playlists, concat scripts and image sequences are left out, since they name other files.
_DEMUXERS = (
    "aac,ac3,aiff,amr,asf,au,avi,caf,dv,eac3,flac,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,mpegts,mpegvideo,"
    "mxf,nistsphere,nut,obu,ogg,w64,wav,wv,yuv4mpegpipe"
)
_UNKNOWN_LENGTH = 0x7F000000  # A program that writes WAV or AIFF to a pipe puts a number near 2**31 or 2**32.
_LONGEST_OGG_PAGE = 65307
_MOST_PARTS = 64
_TRANSPORT_PACKETS = ((188, 0), (192, 4), (204, 0))  # the size of each in MPEG-TS, and where its sync byte is
_MP3_SUMMARY = re.compile(rb"\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", re.DOTALL).match

is_mp4 = re.compile(rb"....(?:ftyp|moov|mdat|wide)", re.DOTALL).match


class SeekableFile:
    """What gives the bytes between two offsets, as a file with a position of its own."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._position = 0
        self.size = size

    def read(self, size: int, /) -> bytes:
        stop = min(self._position + size, self.size)
        data = self._read(self._position, stop) if self._position < stop else b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position


def in_memory(data: bytes) -> SeekableFile:
    return SeekableFile(lambda start, stop: data[start:stop], len(data))


def part_of(file: SeekableFile, start: int, stop: int | None = None) -> SeekableFile:
    return SeekableFile(lambda low, high: read_at(file, start + low, high - low), (stop or file.size) - start)


def read_at(file: SeekableFile, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def open_container(file: SeekableFile, kind: Literal["audio", "video"], **options: str) -> tuple[Any, Any]:
    """PyAV's container, which the caller closes, and its main stream of that kind. It can open nothing else."""
    av = require("av", kind, f"Decoding this {kind} file")
    file.seek(0)
    allowed = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    try:
        container = av.open(file, "r", options=allowed | options, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or is not in a known {kind} format ({error.strerror})") from error
    try:
        stream = container.streams.best(kind)
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise ValueError(f"it has no {kind} stream")
        if stream.codec_context is None:
            raise ValueError(f"FFmpeg has no decoder for its {kind} stream")
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        stream.codec_context.thread_count = 1  # The loader runs a decoder on each core already.
    except BaseException:
        container.close()
        raise
    return container, stream


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """From where the container is to its end."""
    for packet in container.demux(stream):
        if packet.is_corrupt and container.format.name != "wav":  # Without a length, WAV ends in a short one.
            raise ValueError("it is truncated or damaged: a packet is incomplete")
        if packet.size:
            yield packet


def check_whole(file: SeekableFile) -> None:
    """The decoders take most truncated files for shorter ones, so this compares the size with what the file says."""
    if not (size := file.size):
        raise ValueError("it is empty")
    if (stated := _stated_size(file, size)) > size:
        raise ValueError(f"it is truncated: it has {size:,} bytes of at least {stated:,}")


def _stated_size(file: SeekableFile, size: int) -> int:
    """0 if the file does not say."""
    head = read_at(file, 0, 1024)
    if is_mp4(head):
        return _mp4_size(file, size)
    if head.startswith((b"RIFF", b"FORM")):
        return _chunks_size(file, size, "little" if head.startswith(b"RIFF") else "big")
    if head.startswith(b"RF64"):
        return int.from_bytes(head[20:28], "little")
    if head.startswith(b"\x1aE\xdf\xa3"):
        return _matroska_size(head[:256])
    if head.startswith(b"OggS"):
        page = last_ogg_pages(file)[1]
        segments = page[26] if len(page) > 26 else 0
        return size - len(page) + 27 + segments + sum(page[27 : 27 + segments])
    if head.startswith(b".snd") and (length := int.from_bytes(head[8:12])) < _UNKNOWN_LENGTH:
        return int.from_bytes(head[4:8]) + length
    for packet, sync in _TRANSPORT_PACKETS:
        if len(marks := head[sync::packet]) > 1 and not marks.strip(b"G"):
            return size + -size % packet
    return mp3_size(file)


def _mp4_size(file: SeekableFile, size: int) -> int:
    at = 0
    seen: set[bytes] = set()
    for _ in range(_MOST_PARTS):
        if at + 8 > size or seen >= {b"moov", b"mdat"}:
            break
        box = read_at(file, at, 16)
        length = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4])
        if length < 8:  # It runs to the end of the file.
            break
        at += length
        seen.add(box[4:8])
    return at


def _chunks_size(file: SeekableFile, size: int, order: Literal["little", "big"]) -> int:
    at = 12
    for _ in range(_MOST_PARTS):
        if at + 8 > size:
            return at + 8
        chunk = read_at(file, at, 12)
        length = int.from_bytes(chunk[4:8], order)
        if chunk[:4] in (b"data", b"SSND") or chunk[8:] == b"movi":
            return at + 8 + length if length < _UNKNOWN_LENGTH else 0
        if not chunk[:4].replace(b" ", b"").isalnum():
            break
        at += 8 + length + length % 2
    return 0


def _matroska_size(head: bytes) -> int:
    _, found, rest = head.partition(b"\x18S\x80g")  # the segment, which holds everything else
    if not found or len(rest) < 8 or not rest[0]:
        return 0
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(rest[:width]) & unknown
    return 0 if length == unknown else len(head) - len(rest) + width + length


def last_ogg_pages(file: SeekableFile) -> tuple[bytes, bytes]:
    tail = read_at(file, max(0, file.size - 2 * _LONGEST_OGG_PAGE), 2 * _LONGEST_OGG_PAGE)
    last = max(0, tail.rfind(b"OggS\0"))
    return tail[max(0, tail.rfind(b"OggS\0", 0, last)) : last], tail[last:]


def _id3_size(head: bytes) -> int:
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))


def mp3_size(file: SeekableFile) -> int:
    """The size that an MP3 file's first frame states beside the number of frames, or 0."""
    head = read_at(file, 0, 10)
    summary = _MP3_SUMMARY(read_at(file, _id3_size(head) if head.startswith(b"ID3") else 0, 64))
    return int.from_bytes(summary[1]) if summary else 0  # Some encoders count the tag in it, and some do not.


# MP3 and Ogg files that were joined byte for byte. Each has its own format, and its own silence to trim.

_LONGEST_PADDING = 1 << 16
_LONGEST_FRAME = 1441
_BLOCK = 1 << 20
_FIRST_PAGE = b"OggS\0\2"
_FRAME = re.compile(rb"OggS|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd][\x10-\xef]").match
_LYRICS_END = re.compile(rb"LYRICS(?:200|END)").search


def is_counted(file: SeekableFile) -> bool:
    """Whether an MP3 file's header counts all of its frames. Some sizes leave out the header's own."""
    size = mp3_size(file)
    return size > 0 and _after_tags(file, _after_tags(file, 0) + size) + _LONGEST_FRAME >= file.size


def first_end(file: SeekableFile) -> int | None:
    """Where the first file ends, if another follows. An MP3 file must say so in its header."""
    if read_at(file, 0, 4) == b"OggS":
        return _next_chained(file)
    if size := mp3_size(file):
        for end in (_after_tags(file, 0) + size, size):  # Some encoders count the tag in it.
            start = next_file(file, end)
            if start and (read_at(file, end, 1).isalpha() or mp3_size(part_of(file, start, start + _LONGEST_FRAME))):
                return end
    return None


def _next_chained(file: SeekableFile) -> int | None:
    """Streams that play together have their first pages in a row. Any later first page begins another file."""
    at, serials = 0, set()
    while (page := read_at(file, at, 27 + 255)).startswith(_FIRST_PAGE) and len(page) > 27:
        serials.add(page[14:18])
        at += 27 + page[26] + sum(page[27 : 27 + page[26]])
    if last_ogg_pages(file)[1][14:18] not in serials:
        while block := read_at(file, at, _BLOCK + len(_FIRST_PAGE)):
            if (found := block.find(_FIRST_PAGE)) >= 0:
                return at + found
            at += _BLOCK
    return None


def next_file(file: SeekableFile, end: int) -> int | None:
    """Where the first frame after `end` is, if only tags and padding lie between."""
    start = _after_tags(file, end)
    return start if _FRAME(read_at(file, start, 4)) else None


def _after_tags(file: SeekableFile, at: int) -> int:
    while at < file.size:
        head = read_at(file, at, 32)
        if head.startswith(b"ID3") and len(head) > 10:
            at += _id3_size(head) + (10 if head[5] & 0x10 else 0)  # with its footer
        elif head.startswith(b"TAG"):
            at += 227 if head.startswith(b"TAG+") and read_at(file, at + 227, 3) == b"TAG" else 128
        elif head.startswith(b"APETAGEX"):
            at += 32 + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"LYRICSBEGIN") and (end := _LYRICS_END(read_at(file, at, _LONGEST_PADDING))):
            at += end.end()
        elif head.startswith(b"\0"):
            padding = read_at(file, at, _LONGEST_PADDING)
            at += len(padding) - len(padding.lstrip(b"\0"))
        else:
            break
    return at
