"""Storage for code that runs in a thread: blocking calls, which `close` interrupts."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from aioloader.errors import LoaderError
from aioloader.executors.portals import BackgroundLoop
from aioloader.executors.thread_group import ThreadGroup
from aioloader.storage.addresses import scheme_of
from aioloader.storage.download import Download
from aioloader.storage.retries import RetryPolicy, unless_silent
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import Entry, Info, Store, Transient
from aioloader.storage.stores import Stores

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
