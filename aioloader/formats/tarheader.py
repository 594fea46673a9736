"""The fields of a tar header, in the ustar, GNU and pax dialects. Nonsense raises ValueError."""

import re
from typing import NamedTuple

import numpy as np

BLOCK = 512

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_USTAR = int.from_bytes(b"\0ustar", "little")
_NUMBERS = np.r_[124:135, 148:154]  # the digits of the size and of the checksum
_EIGHTS = 8 ** np.arange(10, -1, -1)
# Most pax headers only hold times, and need no parsing.
PAX_MATTERS = re.compile(rb" (?:path=|size=|GNU\.sparse\.)").search

# For a checksum field, the low half of adler32 over a header that it fits: the byte sum, far quicker than sum().
ADLER_SUMS: dict[bytes, int] = {}


def number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if not (match := _OCTAL.fullmatch(field)):
        raise ValueError(f"{field!r} is not a number")
    return int(match[1] or b"0", 8)


def checksum_fits(header: bytes) -> bool:
    field = header[148:156]
    try:
        claimed = number(field)
    except ValueError:
        return False
    rest = header[:148] + header[156:]
    total = sum(rest) + 8 * ord(" ")
    if claimed == total:
        if len(ADLER_SUMS) > 1 << 14:
            ADLER_SUMS.clear()
        ADLER_SUMS[field] = (1 + sum(header)) % 65521
        return True
    # Some old tars add the bytes up as signed.
    return claimed == total - 256 * sum(byte > 127 for byte in rest)


def pax_records(body: bytes) -> dict[bytes, bytes]:
    records: dict[bytes, bytes] = {}
    at = 0
    while at < len(body) and body[at]:
        space = body.index(b" ", at)
        end = at + int(body[at:space])
        key, equals, value = body[space + 1 : end].partition(b"=")
        if not (space < end <= len(body) and equals and value.endswith(b"\n")):
            raise ValueError("a pax record has the wrong length")
        records[key] = value[:-1]
        at = end
    if not records.get(b"size", b"0").isdigit():
        raise ValueError("a pax size is not a number")
    return records


class Members(NamedTuple):
    """Consecutive members in columns. Offsets count from the start of the data."""

    names: list[bytes]
    bodies: list[int]
    ends: list[int]


def plain_members(data: bytes, start: int) -> Members:
    """The whole members from `start` on, for as long as they are regular files with one sound, ordinary header.

    NumPy checks them all at once, in a fraction of the time that a loop takes.
    """
    blocks = np.frombuffer(data, np.uint8, (len(data) - start) // BLOCK * BLOCK, start).reshape(-1, BLOCK)
    found = np.flatnonzero(blocks.view("<u8")[:, 32] & 0xFFFFFFFFFFFF == _USTAR)
    heads = blocks[found]
    digits = heads[:, _NUMBERS] - ord("0")
    sizes, claimed = digits[:, :11] @ _EIGHTS, digits[:, 11:] @ _EIGHTS[-6:]
    heads[:, 148:156] = ord(" ")
    following = found + 1 + (sizes + BLOCK - 1) // BLOCK
    sound = (claimed == heads.sum(1, np.uint32)) & (digits.max(1, initial=0) < 8) & (following <= len(blocks))
    sound &= (heads[:, 156] == ord("0")) & (heads[:, 345] == 0) & ((heads[:, 135] | 32) == 32)
    sound &= (blocks[found, 154] == 0) & (found == np.concatenate([[0], following[:-1]])[: len(found)])
    count = len(sound) if sound.all() else int(sound.argmin())
    bodies = start + BLOCK * (found[:count] + 1)
    return Members(heads[:count, :100].view("S100")[:, 0].tolist(), bodies.tolist(), (bodies + sizes[:count]).tolist())
