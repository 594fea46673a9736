"""The fields of a tar header, in the ustar, GNU and pax dialects. Nonsense raises ValueError."""

import re

BLOCK = 512

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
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
