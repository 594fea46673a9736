"""Reading a remote file from start to end over a network that fails."""

import zlib
from collections.abc import Callable

from aioloader.storage.store import Body, Info, Store, Transient, changed

_OVERLAP = 1 << 16


class Download:
    """Each byte from `start` to `stop` is given once, and all are from one version of the file.

    A server that names no version is checked by the bytes themselves: some that it has sent are asked for again.
    """

    def __init__(self, location: str, start: int, stop: int | None, info: Info | None) -> None:
        self.location = location
        self.info = info
        self.ignores_ranges = False
        self._start = self._position = start
        self._stop = stop
        self._body: Body | None = None
        self._connected_at = start
        self._tail = b""  # without a version: the latest bytes given,
        self._checksum = 0  # and the checksum of them all

    async def read(self, store: Store, progressed: Callable[[], None]) -> bytes:
        """One try at the next piece, which is empty at the end. After a failure it goes on from the same byte."""
        try:
            piece = b"" if self._position == self._stop else await self._next(store, progressed)
        except BaseException:
            self.close()
            raise
        self._position += len(piece)
        if self.info is not None and self.info.version is None:
            self._tail = (self._tail + piece[-_OVERLAP:])[-_OVERLAP:]
            self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    async def _next(self, store: Store, progressed: Callable[[], None]) -> bytes:
        while True:
            fresh = self._body is None
            piece = await self._connect(store, progressed) if self._body is None else await self._body.read()
            if piece:
                return piece if self._stop is None else piece[: self._stop - self._position]
            if self.info is None or self._position >= (self.info.size or 0):
                return b""
            if fresh:
                raise Transient("the body was cut short")
            self.close()  # A server may give less than the range that was asked for.

    async def _connect(self, store: Store, progressed: Callable[[], None]) -> bytes:
        """Opens a body, and returns its first new bytes."""
        # Never so much that a server which always drops early is read no further.
        again = min(len(self._tail), (self._position - self._connected_at + 1) // 2)
        body = self._body = await store.open(self.location, self._position - again, self._stop)
        self.info = self.info or body.info
        if any(None not in pair and pair[0] != pair[1] for pair in zip(self.info, body.info, strict=True)):
            raise changed(self.location)
        self.ignores_ranges |= body.start < self._position - again
        at, checksum, tail = body.start, 0, b""
        while True:
            progressed()
            piece = await body.read()
            old, new = piece[: self._position - at], piece[self._position - at :]
            if self._tail:
                checksum = zlib.crc32(old[max(0, self._start - at) :], checksum)
                tail = (tail + old)[-again:] if again else b""
            at += len(old)
            if new or not piece:
                break
        if self._tail and at == self._position:
            if not self._tail.endswith(tail) or (body.start <= self._start and checksum != self._checksum):
                raise changed(self.location)
        elif at < self._position and self._position > self._start:
            raise Transient("the body was cut short")
        if new:
            self._connected_at = self._position
        return new
