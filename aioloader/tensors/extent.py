"""Reading one msgpack value from a file, and not a byte more: the library's own reader reads ahead."""

from typing import Protocol

from aioloader.errors import FormatError

_PIECE = 1 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class NoMoreValues(FormatError, EOFError):
    """The file ends where a value would begin."""


# By first byte: the width of its length, then the bytes and the values that follow, each as (fixed, per unit).
_NOTHING = (0, 0, 0, 0, 0)
_LAYOUTS = {
    **{0x80 + n: (0, 0, 0, 2 * n, 0) for n in range(16)},
    **{0x90 + n: (0, 0, 0, n, 0) for n in range(16)},
    **{0xA0 + n: (0, n, 0, 0, 0) for n in range(32)},
    **{first + n: (1 << n, 0, 1, 0, 0) for first in (0xC4, 0xD9) for n in range(3)},
    **{0xC7 + n: (1 << n, 1, 1, 0, 0) for n in range(3)},
    **{0xCA + n: (0, 4 << n, 0, 0, 0) for n in range(2)},
    **{first + n: (0, 1 << n, 0, 0, 0) for first in (0xCC, 0xD0) for n in range(4)},
    **{0xD4 + n: (0, 1 + (1 << n), 0, 0, 0) for n in range(5)},
    **{0xDC + n: (2 << n, 0, 0, 0, 1) for n in range(2)},
    **{0xDE + n: (2 << n, 0, 0, 0, 2) for n in range(2)},
}


def read_value(file: Readable, max_bytes: int | None) -> bytearray:
    """Every value still owed takes at least a byte, so that many can always be read without passing the end."""
    data = bytearray()

    def read_to(needed: int, owed: int) -> None:
        if max_bytes is not None and needed + owed > max_bytes:
            raise FormatError(f"the value is larger than max_bytes={max_bytes}")
        while len(data) < needed:
            piece = file.read(min(needed + owed - len(data), _PIECE))
            if isinstance(piece, str):
                raise TypeError("loads needs a file opened in binary mode")
            if piece is None:
                raise BlockingIOError("loads needs a blocking file")
            if not piece:
                if not data:
                    raise NoMoreValues("the file has no more values")
                raise FormatError(f"the value is truncated after {len(data)} bytes", offset=len(data))
            data.extend(piece)

    at, owed = 0, 1
    while owed:
        owed -= 1
        if at >= len(data):
            read_to(at + 1, owed)
        width, size, size_per_unit, values, values_per_unit = _LAYOUTS.get(data[at], _NOTHING)
        at += 1
        if width:
            read_to(at + width, owed)
            units = int.from_bytes(data[at : at + width])
            size += width + units * size_per_unit
            values += units * values_per_unit
        at += size
        owed += values
    read_to(at, 0)
    return data
