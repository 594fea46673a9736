"""Which encoding a text file has: that of its byte-order mark, or the one that was given, or else UTF-8."""

import codecs

WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # in this order, as one's mark begins with another's


def declared(head: bytes, given: str | None) -> tuple[str | None, int]:
    """The encoding, None if nothing says, and the size of the byte-order mark. Raises LookupError for `given`."""
    for encoding in ("utf-8", *WIDE):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    name = given and codecs.lookup(given).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        if head:
            raise LookupError(f'there is no byte-order mark, so pass "{name}-le" or "{name}-be"')
        return None, 0
    if name is not None and name not in WIDE and (not name or "\r\n".encode(name) != b"\r\n"):
        raise LookupError(f"lines in {given!r} cannot be told apart")
    return name, 0


def not_text(encoding: str | None) -> str:
    """What to say of bytes that do not decode."""
    return (
        f"is not {encoding or 'UTF-8'} text: pass the file's encoding="
        + '. Excel saves Western text as encoding="cp1252"' * (encoding != "cp1252")
    )
