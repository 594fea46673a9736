"""What every store is, which one serves which scheme, and the errors that they raise."""

import asyncio
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from aioloader.errors import FetchError
from aioloader.executors.thread_group import OwnThread, ThreadGroup
from aioloader.storage.addresses import BUCKETS, HTTP, HUB, LOCAL, ZIP, first_link, redact, scheme_of, split_bucket

if TYPE_CHECKING:
    from aioloader.storage.settings import FetchSettings

# Imported at first use: aiohttp takes a fifth of a second, which worker processes and local data need not pay.
STORES = {
    **dict.fromkeys(LOCAL, "aioloader.storage.local:LocalStore"),
    **dict.fromkeys(HTTP, "aioloader.storage.http:HttpStore"),
    **dict.fromkeys(BUCKETS, "aioloader.storage.buckets:BucketStore"),
    HUB: "aioloader.storage.hub:HubStore",
    ZIP: "aioloader.storage.zip:ZipStore",
}
_ANY_OTHER = "aioloader.storage.filesystems:FsspecStore"

PIECE = 1 << 18  # the bytes that are read, and so parsed, at a time
NETWORK_PIECE = 1 << 20  # more, because each piece costs a hand-over between threads
_OVERLAP = 1 << 16

T = TypeVar("T")
_Call = tuple[Callable[[], Any], "asyncio.Future[Any]", str]


def store_class(location: str) -> str:
    scheme = scheme_of(location)
    if scheme == HUB and location.partition("://")[2].startswith("buckets/"):
        return _ANY_OTHER
    return STORES.get(scheme, _ANY_OTHER)


def goes_to_fsspec(location: str) -> bool:
    while scheme_of(location) == ZIP:
        if not (location := first_link(location)[1]):
            return True  # Its archive is in the options, as fsspec's `fo`.
    return scheme_of(location) == HUB or scheme_of(location) not in STORES


class Info(NamedTuple):
    """What tells one content of a file from another. A store may know neither."""

    size: int | None
    version: str | None


class Entry(NamedTuple):
    location: str
    size: int | None = None
    problem: str | None = None  # why it cannot be read as it is listed, which is an error if a pattern takes it


class Body(NamedTuple):
    """Bytes on their way. `start` is where they begin, which is 0 from a server that ignores ranges."""

    info: Info
    start: int
    read: Callable[[], Awaitable[bytes]] = lambda: asyncio.sleep(0, b"")  # empty at the end
    close: Callable[[], object] = lambda: None


Opener = Callable[[str, int, int | None], Awaitable[Body]]  # such as `Store.open`


class StoreOwner(Protocol):
    blocking: "BlockingCalls"


class Store(ABC):
    """Serves the schemes that `STORES` gives it. Its methods run on a loop, and block only through `blocking`.

    Each makes one try, and raises Transient if another may succeed, or else `final(...)`: with the status 404 for a
    file that is not there. Retries, timeouts, hedges and the cache are the caller's.
    """

    remote: ClassVar[bool] = True  # If not, a file is neither cached nor asked for twice: it may be a pipe.

    def __init__(self, client: StoreOwner, settings: "FetchSettings") -> None:
        self.settings = settings
        self.blocking = client.blocking

    def host(self, location: str) -> str | None:
        """Requests to one host share `per_host`, and slow down together when it throttles. None for this machine."""
        return split_bucket(location)[0]

    async def pin(self, pattern: str) -> str:
        """The pattern, with whatever in it may move, such as a branch, replaced by what it stands for now."""
        return pattern

    @abstractmethod
    async def stat(self, location: str, known: Info | None = None) -> Info:
        """`known` is what the caller expects, which may save sending a body."""

    @abstractmethod
    async def open(self, location: str, start: int, stop: int | None) -> Body:
        """The bytes from `start` up to `stop`, or to the end. If the body ends sooner, the rest is asked for."""

    @abstractmethod
    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        """The whole file, if it is within `max_bytes`. `on_length` may be told its size before it has arrived."""

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        """The files under `folder`, in any order. Calling `on_page` starts the timeout again."""
        raise final(folder, "its store has no listings")

    async def put(self, location: str, data: bytes) -> None:
        """Writes a whole file, such as an index."""
        raise final(location, "nothing can be written to its store")

    async def close(self) -> None:  # noqa: B027
        """Closes its connections, if it keeps any."""


class Transient(Exception):
    """A failure that another try may not have."""

    after_progress = False  # The next try goes on from further along, so the count of failures in a row starts again.

    def __init__(self, reason: str, status: int | None = None, pause: float | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.pause = pause

    @property
    def throttles(self) -> bool:
        return self.status in (429, 503)


class TimedOut(Transient):
    """A try that took too long."""


def status_error(location: str, reason: str, status: int, pause: float | None = None) -> Exception:
    transient = status in (408, 429) or status >= 500
    return Transient(reason, status, pause) if transient else final(location, reason, status)


def final(location: str, reason: str, status: int | None = None) -> FetchError:
    shown = redact(location)
    return FetchError(f"cannot fetch {shown}: {reason}", shown, status)


def changed(location: str) -> FetchError:
    return final(location, "it changed while it was being read, and two versions are never joined")


def check_size(location: str, size: int | None, limit: int | None) -> None:
    if limit is not None and (size or 0) > limit:
        raise FetchError(f"{redact(location)} is larger than max_bytes={limit:,}", redact(location))


async def read_all(location: str, read: Callable[[], Awaitable[bytes]], limit: int | None = None) -> bytes:
    pieces, size = [], 0
    while piece := await read():
        pieces.append(piece)
        check_size(location, size := size + len(piece), limit)
    return b"".join(pieces)


class Download:
    """Each byte from `start` to `stop` is given once, and all are from one version of the file.

    A server that names no version is checked by the bytes themselves: some that it has sent are asked for again.
    """

    def __init__(self, open_body: Opener, location: str, start: int, stop: int | None, info: Info | None) -> None:
        self.location = location
        self.info = info
        self.ignores_ranges = False
        self._open_body = open_body
        self._start = self._position = start
        self._stop = stop
        self._body: Body | None = None
        self._connected_at = start
        self._tail = b""  # without a version: the latest bytes given,
        self._checksum = 0  # and the checksum of them all

    async def read(self, progressed: Callable[[], None] = lambda: None) -> bytes:
        """One try at the next piece, which is empty at the end. After a failure it goes on from the same byte."""
        try:
            piece = b"" if self._position == self._stop else await self._next(progressed)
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

    async def _next(self, progressed: Callable[[], None]) -> bytes:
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

    async def _connect(self, progressed: Callable[[], None]) -> bytes:
        """Opens a body, and returns its first new bytes."""
        # Never so much that a server which always drops early is read no further.
        again = min(len(self._tail), (self._position - self._connected_at + 1) // 2)
        body = self._body = await self._open_body(self.location, self._position - again, self._stop)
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


class BlockingCalls:
    """Runs calls in threads, off the loop. The standard pool's threads would block exit."""

    def __init__(self, thread_group: ThreadGroup, most: int) -> None:
        self._thread_group = thread_group
        self._most = most
        self._threads = 0
        self._unfinished = 0
        self._closed = False
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()

    def run(self, call: Callable[[], T], doing: str) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((call, future, doing))
        self._unfinished += 1
        if self._threads < min(self._unfinished, self._most):
            self._threads += 1
            self._thread_group.start(OwnThread("io", self._work))
        if self._closed:  # Something is being cleaned up late, and its thread must end too.
            self.close()
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)
        self._threads, self._closed = 0, True

    def _work(self) -> None:
        while entry := self._calls.get():
            self._do(*entry)

    def _do(self, call: Callable[[], Any], future: "asyncio.Future[Any]", doing: str) -> None:
        thread = threading.current_thread()
        assert isinstance(thread, OwnThread)
        result = None
        error: Exception | None = None
        thread.doing = lambda: doing
        try:
            result = None if future.cancelled() else call()
        except StopIteration as raised:  # A future refuses it, and would never be done.
            error = RuntimeError(f"StopIteration was raised while {doing}")
            error.__cause__ = raised
        except Exception as raised:
            error = raised
        thread.doing = None
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(self._resolve, future, result, error)

    def _resolve(self, future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
        self._unfinished -= 1
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
