"""Reading a remote file from start to end over a network that fails."""

import asyncio
import random
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Body, Info, TimedOut, Transient, changed
from aioloader.storage.stores import Stores

T = TypeVar("T")

_OVERLAP = 1 << 16


class Retrier:
    """`timeout` is for one wait, and `retries` for failures in a row."""

    def __init__(self, settings: FetchSettings, on_retry: Callable[[Transient], None]) -> None:
        self._settings = settings
        self._on_retry = on_retry
        self._jitter = random.Random()

    async def call(self, location: str, attempt: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
        """`attempt` gets a function, for any thread, that says that it is getting somewhere."""
        retry = 0
        while True:
            try:
                return await self._timed(attempt)
            except Transient as transient:
                failure = transient
            delay = failure.delay(location, retry, self._settings.retries, self._jitter)
            self._on_retry(failure)
            await asyncio.sleep(delay)
            retry += 1

    async def _timed(self, attempt: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
        timeout, loop = self._settings.timeout, asyncio.get_running_loop()
        running = True

        def extend() -> None:
            if running and timeout is not None and not limit.expired():
                limit.reschedule(loop.time() + timeout)

        def progressed() -> None:
            loop.call_soon_threadsafe(extend)

        try:
            async with asyncio.timeout(timeout) as limit:
                return await attempt(progressed)
        except TimeoutError:
            raise TimedOut(f"nothing came within timeout={timeout:g} s") from None
        finally:
            running = False


class Download:
    """Each byte from `start` to `stop` is given once, and all are from one version of the file.

    A server that names no version is checked by the bytes themselves: some that it has sent are asked for again.
    """

    def __init__(
        self, stores: Stores, retrier: Retrier, location: str, start: int, stop: int | None, info: Info | None
    ) -> None:
        self.info = info
        self.ignores_ranges = False
        self._stores = stores
        self._retrier = retrier
        self._location = location
        self._start = self._position = start
        self._stop = stop
        self._body: Body | None = None
        self._connected_at = start
        self._tail = b""  # without a version: the latest bytes given,
        self._checksum = 0  # and the checksum of them all

    async def read(self) -> bytes:
        """The next piece, or nothing at the end."""
        piece = b"" if self._position == self._stop else await self._retrier.call(self._location, self._try)
        self._position += len(piece)
        if self.info is not None and self.info.version is None:
            self._tail = (self._tail + piece[-_OVERLAP:])[-_OVERLAP:]
            self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    async def _try(self, progressed: Callable[[], None]) -> bytes:
        try:
            while True:
                fresh = self._body is None
                piece = await self._connect(progressed) if self._body is None else await self._body.read()
                if piece:
                    return piece if self._stop is None else piece[: self._stop - self._position]
                if self.info is None or self._position >= (self.info.size or 0):
                    return b""
                if fresh:
                    raise Transient("the body was cut short")
                self.close()  # A server may give less than the range that was asked for.
        except BaseException:
            self.close()
            raise

    async def _connect(self, progressed: Callable[[], None]) -> bytes:
        """Opens a body, and returns its first new bytes."""
        # Never so much that a server which always drops early is read no further.
        again = min(len(self._tail), (self._position - self._connected_at + 1) // 2)
        body = self._body = await self._stores.of(self._location).open(
            self._location, self._position - again, self._stop
        )
        self._check_same(body.info)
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
                raise changed(self._location)
        elif at < self._position and self._position > self._start:
            raise Transient("the body was cut short")
        if new:
            self._connected_at = self._position
        return new

    def _check_same(self, info: Info) -> None:
        self.info = self.info or info
        if any(None not in pair and pair[0] != pair[1] for pair in zip(self.info, info, strict=True)):
            raise changed(self._location)
