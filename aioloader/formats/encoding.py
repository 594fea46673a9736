"""Which encoding a text file has."""

import codecs
import json
import math

from charset_normalizer import from_bytes

from aioloader.formats.warn import warn_once

WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # in this order, as one's mark begins with another's


def declared(head: bytes, given: str | None) -> tuple[str | None, int]:
    """The encoding, None if nothing says, and the size of the byte-order mark. Raises LookupError for `given`."""
    name = given and codecs.lookup(given).name.removesuffix("-sig")
    for encoding in ("utf-8", *WIDE):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    if name in (None, "utf-16", "utf-32"):
        # It goes by the zero bytes of Latin letters, and is right on short files, where charset-normalizer is not.
        found = json.detect_encoding(head)
        wide = found in WIDE and max(head[:4].decode(found, "replace")) <= "\xff"
        return found if wide else name and f"{name}-le", 0
    if name not in WIDE and (not name or "\r\n".encode(name) != b"\r\n"):
        raise LookupError(f"lines in {given!r} cannot be told apart")
    return name, 0


def code_page(line: bytes, file: str) -> str:
    """For a line that is not UTF-8. Raises UnicodeError if none fits."""
    # On one line, the library's measure of noise is as high for good Western text as for other alphabets.
    match = from_bytes(line, cp_isolation=["cp1252"], threshold=math.inf).best()
    if match is None:
        raise UnicodeError
    warn_once(
        "%s has lines that are not UTF-8. They are read as Windows-1252, which may be wrong: pass encoding=", file
    )
    return match.encoding
