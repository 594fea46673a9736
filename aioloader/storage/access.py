"""Storage for code that runs in a thread: blocking calls, which `close` interrupts."""

import asyncio
import threading
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from aioloader.errors import LoaderError
from aioloader.executors.portals import BackgroundLoop
from aioloader.executors.thread_group import ThreadGroup
from aioloader.storage.addresses import scheme_of
from aioloader.storage.retries import RetryPolicy, unless_silent
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Body, Entry, Info, Store, Transient, changed
from aioloader.storage.stores import Stores

# Reading a remote file from start to end over a network that fails.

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


# Storage for code that runs in a thread: blocking calls, which `close` interrupts.

T = TypeVar("T")
# One try. It gets a function, for any thread, that says that it is getting somewhere.
_Attempt = Callable[[Store, Callable[[], None]], Awaitable[T]]

CONNECTIONS = 256


class Interrupted(LoaderError):
    """Nobody wants what this thread was reading any more."""


class Network(Stores):
    """The stores, with the loop that they run on. Here `timeout` is for one wait, and not for a whole file."""

    def __init__(
        self,
        settings: FetchSettings,
        thread_group: ThreadGroup,
        loop: Callable[[], asyncio.AbstractEventLoop],
        on_retry: Callable[[Transient], None] = lambda _: None,
    ) -> None:
        super().__init__(settings, thread_group, CONNECTIONS)
        self.loop = loop
        self._on_retry = on_retry
        self._retries = RetryPolicy(settings.retries, self._wait)

    async def call(self, location: str, attempt: _Attempt[T]) -> T:
        timed = partial(unless_silent, self.settings.timeout, partial(attempt, self.of(scheme_of(location))))
        return await self._retries.run(location, timed)

    async def _wait(self, failure: Transient, seconds: float) -> None:
        self._on_retry(failure)
        await asyncio.sleep(seconds)


class Access:
    """For any number of threads. After `interrupt`, every call raises Interrupted, those under way included."""

    def __init__(self, network: Network) -> None:
        self.settings = network.settings
        self.cache = network.cache
        self._network = network
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._downloads: set[Download] = set()
        self._interrupted = False

    def pin(self, pattern: str) -> str:
        return self._call(pattern, lambda store, _: store.pin(pattern))

    def stat(self, location: str, known: Info | None = None) -> Info:
        return self._call(location, lambda store, _: store.stat(location, known))

    def list(self, folder: str) -> list[Entry]:
        return self._call(folder, lambda store, progressed: store.list(folder, progressed))

    def put(self, location: str, data: bytes) -> None:
        self._call(location, lambda store, _: store.put(location, data))

    @contextmanager
    def download(self, location: str, start: int, stop: int | None, info: Info | None) -> Iterator[Download]:
        download = Download(location, start, stop, info)
        self._downloads.add(download)
        try:
            yield download
        finally:
            self._downloads.discard(download)
            self.disconnect(download)

    def disconnect(self, download: Download) -> None:
        """A later `read` connects again."""
        with suppress(RuntimeError):  # the loop has closed
            self._network.loop().call_soon_threadsafe(download.close)

    def read(self, download: Download) -> bytes:
        return self._call(download.location, download.read)

    def check(self) -> None:
        if self._interrupted:
            raise Interrupted("the loader has stopped")

    def interrupt(self) -> None:
        """On the loop's own thread."""
        with self._lock:
            self._interrupted = True
        for future in self._pending.copy():
            future.cancel()
        for download in self._downloads.copy():
            download.close()

    def _call(self, location: str, attempt: _Attempt[T]) -> T:
        with self._lock:
            self.check()
            future = asyncio.run_coroutine_threadsafe(self._network.call(location, attempt), self._network.loop())
            self._pending.add(future)
        try:
            return future.result()
        except CancelledError:
            raise Interrupted("the loader has stopped") from None
        finally:
            self._pending.discard(future)
            future.cancel()
            del future  # Or this frame and an error in the future would keep each other alive.


@contextmanager
def temporary_access(settings: FetchSettings) -> Iterator[Access]:
    """For work outside a loader. A thread is started only if something remote is read."""
    thread_group = ThreadGroup()
    loops: list[BackgroundLoop] = []

    def loop() -> asyncio.AbstractEventLoop:
        if not loops:
            loops.append(BackgroundLoop(thread_group))
        return cast(asyncio.AbstractEventLoop, loops[0].loop)

    async def close() -> None:
        access.interrupt()
        await network.close()
        await loops[0].close()

    network = Network(settings, thread_group, loop)
    access = Access(network)
    try:
        yield access
    finally:
        if loops:
            asyncio.run_coroutine_threadsafe(close(), loop())
            thread_group.join()


# Asking storage about many files at once.

A = TypeVar("A")

_AT_ONCE = 32


def for_each(call: Callable[[A], T], arguments: Iterable[A]) -> list[T]:
    """For calls that mostly wait on storage. Interrupt their `Access` to end those that outlive an error."""
    pool = ThreadPoolExecutor(_AT_ONCE, "aioloader-files")
    try:
        found = list(pool.map(call, arguments))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return found
