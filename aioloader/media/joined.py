"""MP3 and Ogg files that were joined byte for byte. Each has its own format, and its own silence to trim."""

import os
import re

from aioloader.media.containers import SeekableFile, last_ogg_pages, mp3_size, read_at

_LONGEST_PADDING = 1 << 16
_LONGEST_FRAME = 1441
_BLOCK = 1 << 20
_FIRST_PAGE = b"OggS\0\2"
_FRAME = re.compile(rb"OggS|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd][\x10-\xef]").match
_LYRICS_END = re.compile(rb"LYRICS(?:200|END)").search


class FileSlice:
    """Some bytes of a file, with a position of their own."""

    def __init__(self, file: SeekableFile, start: int, stop: int | None = None) -> None:
        self._file = file
        self._start = start
        self._size = (stop or file.seek(0, os.SEEK_END)) - start
        self._position = 0

    def read(self, size: int, /) -> bytes:
        data = read_at(self._file, self._start + self._position, max(0, min(size, self._size - self._position)))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position


def is_counted(file: SeekableFile) -> bool:
    """Whether an MP3 file's header counts all of its frames. Some sizes leave out the header's own."""
    size = mp3_size(file)
    return size > 0 and _after_tags(file, _after_tags(file, 0) + size) + _LONGEST_FRAME >= file.seek(0, os.SEEK_END)


def first_end(file: SeekableFile) -> int | None:
    """Where the first file ends, if another follows. An MP3 file must say so in its header."""
    if read_at(file, 0, 4) == b"OggS":
        return _next_chained(file)
    if size := mp3_size(file):
        for end in (_after_tags(file, 0) + size, size):  # Some encoders count the tag in it.
            start = next_file(file, end)
            if start and (read_at(file, end, 1).isalpha() or mp3_size(FileSlice(file, start, start + _LONGEST_FRAME))):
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
    size = file.seek(0, os.SEEK_END)
    while at < size:
        head = read_at(file, at, 32)
        if head.startswith(b"ID3") and len(head) > 10:
            footer = 10 if head[5] & 0x10 else 0
            at += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))) + footer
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
