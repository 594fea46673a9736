"""How many bytes a cache holds, counted by any number of processes, none of which waits for another.

The file is a random id, and then changes to the count, in 8 bytes each. Processes only append to it, and each adds up
what is new to it. A recount replaces the file, and ends with its correction and a zero.
"""

import os
import secrets
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

_CHANGE = struct.Struct("<q")
_APPEND = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)


class SizeLog:
    """For one thread at a time. A change that overlaps a recount makes the count too high, and never too low."""

    def __init__(self, path: Path) -> None:
        self.total: int | None = None  # as it was last read. None if the file is missing or damaged
        self._path = path
        self._id = b""
        self._offset = 0
        self._recounted = False

    def read(self) -> int | None:
        return self._append(())

    def add(self, size: int) -> int | None:
        """After a file has grown, so that a recount sees either that or this."""
        return self._append((size,) if size else ())

    def subtract(self, size: int) -> None:
        """What was deleted since the last read, unless a recount may have missed it and so have taken it off too."""
        if size and self._recounted:
            self._append((-size,), self._id)

    def recount(self, count: Callable[[], int]) -> int:
        """Meanwhile the others go on from the count so far."""
        so_far = self.read()
        so_far = (count() if so_far is None else so_far) or 1  # A zero would end the recount.
        draft = self._path.with_suffix(f".{(name := secrets.token_bytes(8)).hex()}")
        try:
            draft.write_bytes(name + _CHANGE.pack(so_far))
            with suppress(PermissionError):  # Windows replaces no file that is open.
                draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        found = count()
        self._append((found - so_far, 0), name)
        return found

    def _append(self, changes: tuple[int, ...], only_to: bytes | None = None) -> int | None:
        total, self.total = self.total, None
        with suppress(FileNotFoundError), open(os.open(self._path, _APPEND), "r+b", 0) as file:
            if (name := file.read(8)) != self._id or total is None:
                self._id, self._offset, self._recounted, total = name, 8, False, 0
            if changes and only_to in (None, name):
                file.write(b"".join(map(_CHANGE.pack, changes)))
            file.seek(self._offset)
            if len(name) == 8 and not len(data := file.read()) % 8:
                new = np.frombuffer(data, "<i8").tolist()
                self._offset += len(data)
                self._recounted |= 0 in new
                self.total = total if (total := total + sum(new)) >= 0 else None
        return self.total
