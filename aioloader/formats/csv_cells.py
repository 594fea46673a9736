"""Finding the cells of many CSV lines at once, where each line is a row of the header's width."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUOTE, _RETURN, _NEWLINE = b'"\r\n'
# Two characters that tables do not have. One is written where a cell ends, and the other over a quote that is not text.
_END, _DROPPED = b"\0", b"\x1a"


def regular_cells(text: bytes, delimiter: str, width: int) -> list[str] | None:
    """What a strict `csv.reader` gives, row after row, or None if some line needs a closer look.

    `text` is UTF-8 and ends with a newline, and `delimiter` is ASCII.
    """
    if _END in text or _DROPPED in text:
        return None
    codes = np.frombuffer(flat := bytearray(text), np.uint8)
    ends = np.flatnonzero((codes == ord(delimiter)) | (codes == _NEWLINE))
    quotes = np.flatnonzero(codes == _QUOTE) if b'"' in text else None
    if quotes is not None:
        ends = ends[quotes.searchsorted(ends) & 1 == 0]
    newlines = ends[width - 1 :: width]
    if not len(ends) or len(ends) % width or (codes[newlines] != _NEWLINE).any():
        return None
    if np.count_nonzero(codes[ends] == _NEWLINE) != len(newlines):
        return None
    codes[ends] = ord(_END)
    if returns := b"\r" in text:
        if (codes[newlines - 1] != _RETURN).any():
            return None
        codes[newlines - 1] = ord(_END)
    if b"\n" in flat or b"\r" in flat or (quotes is not None and not _mark_quotes(codes, quotes)):
        return None
    try:
        whole = flat.decode()
    except UnicodeError:
        return None
    cells = whole.replace(_DROPPED.decode(), "").split(_END.decode())
    cells.pop()
    if returns:
        del cells[width :: width + 1]
    return cells if all(map(str.strip, cells[::width])) else None


def _mark_quotes(codes: NDArray[np.uint8], quotes: NDArray[Any]) -> bool:
    """Leaves one quote of each doubled pair. False unless all others stand at the two ends of a cell."""
    opening, closing = quotes[::2], quotes[1::2]
    before, after = codes[opening - 1], codes[closing + 1]  # Before the first byte comes the last, a cell's end.
    if any(((beside != ord(_END)) & (beside != _QUOTE)).any() for beside in (before, after)):
        return False
    codes[opening[before != _QUOTE]] = codes[closing] = ord(_DROPPED)
    return True
