"""Storage for code that runs in a thread: one file, wherever it is, and blocking calls that can be interrupted."""

import asyncio
import io
import os
import stat
import tempfile
import threading
import zlib
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from aioloader.errors import FetchError, LoaderError
from aioloader.executors.portals import BackgroundLoop
from aioloader.executors.thread_group import ThreadGroup
from aioloader.observe.meters import Meter
from aioloader.storage.addresses import redact
from aioloader.storage.cache import Cached, CacheWriter
from aioloader.storage.client import Client, Try
from aioloader.storage.local import cannot_read, local_path
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import PIECE, Download, Entry, Info, Store, changed

T = TypeVar("T")
A = TypeVar("A")

CONNECTIONS = 256
_AT_ONCE = 32
_END = 8192
_TINY = 1 << 14


class Interrupted(LoaderError):
    """Nobody wants what this thread was reading any more."""


class Network(Client):
    """A client for other threads, with the loop that it runs on. Here `timeout` is for one wait, not a whole file."""

    def __init__(
        self, settings: FetchSettings, threads: ThreadGroup, loop: Callable[[], asyncio.AbstractEventLoop], meter: Meter
    ) -> None:
        super().__init__(settings, threads, CONNECTIONS, meter)
        self.loop = loop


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
        return self.call(pattern, lambda store, _: store.pin(pattern))

    def stat(self, location: str, known: Info | None = None) -> Info:
        return self.call(location, lambda store, _: store.stat(location, known))

    def list(self, folder: str) -> list[Entry]:
        return self.call(folder, lambda store, attempt: store.list(folder, attempt.progressed))

    def put(self, location: str, data: bytes) -> None:
        self.call(location, lambda store, _: store.put(location, data))

    @contextmanager
    def download(self, location: str, start: int, stop: int | None, info: Info | None) -> Iterator[Download]:
        download = Download(lambda *where: self._network.store(location).open(*where), location, start, stop, info)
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
        return self.call(download.location, lambda _, attempt: download.read(attempt.progressed))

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

    def call(self, location: str, request: Callable[[Store, Try], Awaitable[T]]) -> T:
        async def on_loop() -> T:
            store = self._network.store(location)
            return await self._network.call(store, location, partial(request, store))

        with self._lock:
            self.check()
            future = asyncio.run_coroutine_threadsafe(on_loop(), self._network.loop())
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

    network = Network(settings, thread_group, loop, Meter("storage"))
    access = Access(network)
    try:
        yield access
    finally:
        if loops:
            asyncio.run_coroutine_threadsafe(close(), loop())
            thread_group.join()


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


def _checksum_of_ends(file: BinaryIO, size: int) -> str:
    """Stands for a local file's version. Unlike its time, this is the same in a copy."""
    head = file.read(_END)
    file.seek(max(0, size - _END))
    return str(zlib.crc32(head + file.read(_END)))


def _in_memory(raw: io.FileIO, size: int) -> BinaryIO:
    """Each system call lets go of the GIL, and a tiny file needs only one."""
    with raw:
        return io.BytesIO(raw.read(size))


class File:
    """All that it gives is from one version of the file. `range` may be called from several threads."""

    def __init__(self, access: Access, location: str, info: Info | None = None, *, piece: int = PIECE) -> None:
        self.location = location
        self.name = redact(location)
        self.info = info  # known once anything has been read
        self._access = access
        self.path = local_path(location)
        self._key = "" if access.cache is None else access.settings.cache_key("read", location)
        self._copy: Cached | None = None  # the file itself if it is local; else in the cache, or a temporary one
        self._modified: int | None = None  # of a local file, as it was opened
        self._opened = self._fetched = self._temporary = False
        self._piece = piece
        self._streaming: tuple[Download, CacheWriter | None] | None = None
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            if self._copy is not None:
                self._copy.file.close()
            self._copy, self._opened, self._fetched, self._temporary = None, False, False, False

    def enlarge_pieces(self, most: int) -> None:
        self._piece = max(self._piece, min(2 * self._piece, most))

    def suspend(self) -> None:
        """Gives back its descriptors, unless it is a pipe or a temporary copy. Reading opens it again."""
        if self._streaming is not None:
            download, writer = self._streaming
            self._access.disconnect(download)
            if writer is not None:
                writer.discard()
        elif not self._temporary and (self.path is None or self._modified is not None):
            self.close()

    def stat(self) -> Info:
        self._open()
        if self.info is None:
            self.info = self._access.stat(self.location)
        return self.info

    def size(self) -> int:
        size = self.stat().size
        if size is None:
            self._copy_to_temporary()
        return self._copy.length if self._copy is not None else size or 0

    def pieces(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        while start != stop:
            self._open()
            if self._copy is None:
                yield from self._stream(start, stop)
                return
            if not (piece := self._from_copy(start, self._piece if stop is None else min(self._piece, stop - start))):
                if self.path is not None and start < self._copy.length:
                    raise changed(self.location)
                return
            start += len(piece)
            yield piece

    def range(self, start: int, stop: int) -> bytes:
        """Shorter where the file ends. With a cache, the whole file is fetched into it first."""
        self._open()
        if self._access.cache is not None and not self._fetched:
            self._fetch_into_cache()
        if start >= stop:
            return b""
        if self._copy is not None:
            return self._from_copy(start, min(stop, max(start, self._copy.length)) - start)
        with self._access.download(self.location, start, stop, self.info) as download:
            data = b"".join(iter(lambda: self._access.read(download), b""))
        self.info = download.info
        if download.ignores_ranges:  # Every further range would be read from the start again.
            self._copy_to_temporary()
        return data

    def _open(self) -> None:
        """Opens a local file, or an entry of the cache that is still valid."""
        with self._lock:
            if self._opened:
                return
            if self.path is not None:
                with self._disk_errors():
                    raw = io.FileIO(self.path)
                    status = os.fstat(raw.fileno())
                    regular = stat.S_ISREG(status.st_mode)
                    file = _in_memory(raw, status.st_size) if regular and 0 < status.st_size <= _TINY else None
                    file = file or io.BufferedReader(raw)
                    info = Info(status.st_size, _checksum_of_ends(file, status.st_size) if regular else None)
                found = Cached(file, 0, status.st_size, info)
                self._modified = self._modified or status.st_mtime_ns if regular else None
                if self.info not in (None, found.info):
                    file.close()
                    raise changed(self.location)
                self._copy, self.info = found, found.info
            elif self._access.cache is not None and (entry := self._access.cache.find(self._key)):
                try:
                    self.info = self.info or self._access.stat(self.location, entry.info)
                    self._copy = entry if entry.info == self.info else None
                finally:
                    if self._copy is None:
                        entry.file.close()
            self._opened = True

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except FetchError:
            raise
        except (OSError, ValueError) as error:
            raise cannot_read(self.name, error) from error

    def _from_copy(self, start: int, length: int) -> bytes:
        self._access.check()
        with self._lock, self._disk_errors():
            assert self._copy is not None
            file = self._copy.file
            if file.seekable():  # A pipe can still be read once, from its start.
                file.seek(self._copy.start + start)
            data = file.read(length)
            on_disk = self._modified is not None and type(file) is not io.BytesIO
            if on_disk and os.fstat(file.fileno()).st_mtime_ns != self._modified:
                raise changed(self.location)
            return data

    def _stream(
        self, start: int, stop: int | None = None, *, only_for_cache: bool = False
    ) -> Generator[bytes, None, None]:
        cache, writer = None if start or stop is not None else self._access.cache, None
        with self._access.download(self.location, start, stop, self.info) as download:
            try:
                while True:
                    piece = self._access.read(download)
                    self.info = download.info
                    if cache is not None and self.info is not None:
                        writer = writer or CacheWriter(cache, self._key, self.info, self.info.size)
                        writer.write(piece)
                        if not piece:
                            writer.publish()
                        elif only_for_cache and not writer.alive:
                            return
                    if not piece:
                        return
                    self._streaming = (download, writer)
                    yield piece
            finally:
                self._streaming = None
                if writer is not None:
                    writer.discard()

    def _fetch_into_cache(self) -> None:
        with self._lock:
            if self._copy is None and not self._fetched:
                for _ in self._stream(0, only_for_cache=True):
                    pass
                self._opened = False
                self._open()
            self._fetched = True

    def _copy_to_temporary(self) -> None:
        with self._lock:
            if self._copy is not None:
                return
            with self._disk_errors():
                file: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115
                try:
                    with closing(self._stream(0)) as pieces:
                        file.writelines(pieces)
                except BaseException:
                    file.close()
                    raise
            self._copy = Cached(file, 0, file.tell(), self.info or Info(None, None))
            self._temporary = True
