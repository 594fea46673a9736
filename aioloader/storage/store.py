"""What every remote store is, and the errors that it raises."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aioloader.errors import FetchError
from aioloader.storage.addresses import redact, split_bucket
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.settings import FetchSettings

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
