"""What every remote store is, and the errors that it raises."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from aioloader.errors import FetchError
from aioloader.executors.thread_group import OwnThread, ThreadGroup
from aioloader.storage.addresses import redact, split_bucket
from aioloader.storage.settings import FetchSettings

# Blocking system calls, off the engine's loop. The standard pool's threads would block exit.

T = TypeVar("T")
_Call = tuple[Callable[[], Any], "asyncio.Future[Any]", str]


class BlockingCalls:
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


# What every remote store is, and the errors that it raises.

PIECE = 1 << 18  # the bytes that are read, and so parsed, at a time
NETWORK_PIECE = 1 << 20  # more, because each piece costs a hand-over between threads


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


class Store(ABC):
    """Serves the schemes that `stores.STORES` gives it. Its methods run on a loop, and block only through `blocking`.

    Each makes one try, and raises Transient if another may succeed, or else `final(...)`: with the status 404 for a
    file that is not there. Retries, timeouts, hedges and the cache are the caller's.
    """

    store_of: Callable[[str], "Store"]  # by scheme, for a store whose files are inside those of another

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, connections: int) -> None:
        self.settings = settings
        self.blocking = blocking

    def host(self, location: str) -> str:
        """Requests to one host share `per_host`, and slow down together when it throttles."""
        return split_bucket(location)[0]

    async def pin(self, pattern: str) -> str:
        """The pattern, with whatever in it may move, such as a branch, replaced by what it stands for now."""
        return pattern

    @abstractmethod
    async def stat(self, location: str, known: Info | None = None) -> Info:
        """`known` is what the caller expects, which may save sending a body."""

    @abstractmethod
    async def open(self, location: str, start: int, stop: int | None) -> Body:
        """The bytes from `start` up to `stop`, or to the end."""

    @abstractmethod
    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        """The whole file, if it is within `max_bytes`. `on_length` may be told its size before it has arrived."""

    @abstractmethod
    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        """The files under `folder`, in any order. Calling `on_page` starts the timeout again."""

    @abstractmethod
    async def put(self, location: str, data: bytes) -> None:
        """Writes a whole file, such as an index."""

    async def close(self) -> None:  # noqa: B027
        """Closes its connections, if it keeps any."""


class Transient(Exception):
    """A failure that another try may not have."""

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
