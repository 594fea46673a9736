"""Which encoding a text file has."""

import codecs
import re

WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # in this order, as one's mark begins with another's

# Any bytes are nearly valid Windows-1252, so these signs of something else keep it from being misread.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}"  # a word in another alphabet
    rb"|[\x82\x83].[\x82\x83]|[\x81-\x9f][\\^`{}~@][\x80-\xff]"  # Shift JIS
    rb"|[\xc2\xc3][\x80-\xbf]|[a-z][\xc2\xc3]|\xe2\x80"  # UTF-8, damaged or mixed with something
    rb"|[a-z][\x82-\x84\x87-\x8c\x8e\x9f]"  # an accent from a DOS or Mac code page
).search


def detect(head: bytes, given: str | None) -> tuple[str | None, int]:
    """The encoding, None if nothing says, and the size of the byte-order mark. Raises LookupError for `given`."""
    name = given and codecs.lookup(given).name.removesuffix("-sig")
    for encoding in ("utf-8", *WIDE):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    if name in WIDE:
        return name, 0
    if name in (None, "utf-16", "utf-32"):
        for encoding in WIDE:
            first = head[: 2 * len("a".encode(encoding))].decode(encoding, "replace")
            if len(first) == 2 and all("\t" <= letter <= "\xff" for letter in first):
                return encoding, 0
        return name and f"{name}-le", 0
    if not name or "\r\n".encode(name) != b"\r\n":
        raise LookupError(f"lines in {given!r} cannot be told apart")
    return name, 0


def decode(line: bytes, encoding: str | None) -> str:
    """With no encoding, UTF-8 or else Windows-1252. Each line is judged alone, so a resumed read agrees."""
    try:
        return line.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding or _NOT_WESTERN(line):
            raise
        return line.decode("cp1252")
