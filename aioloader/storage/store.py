"""What every remote store is. A store makes one try at each thing; trying again is its caller's job."""

import random
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from aioloader.errors import FetchError, FetchTimeout
from aioloader.storage.addresses import redact
from aioloader.storage.pacing import LONGEST_RETRY_AFTER, backoff

PIECE = 1 << 18  # the bytes that are read, and so parsed, at a time
NETWORK_PIECE = 1 << 20  # more, because each piece costs a hand-over between threads


class Info(NamedTuple):
    """What tells one content of a file from another. A store may know neither."""

    size: int | None
    version: str | None


class Entry(NamedTuple):
    location: str
    size: int | None = None


class Body(NamedTuple):
    """Bytes on their way. `start` is where they begin, which is 0 from a server that ignores ranges."""

    info: Info
    start: int
    read: Callable[[], Awaitable[bytes]]  # empty at the end
    close: Callable[[], None]


class Store(Protocol):
    """Its methods raise Transient, or FetchError for a failure that is final."""

    async def stat(self, location: str, known: Info | None = None) -> Info:
        """`known` is what the caller expects, which may save sending a body."""

    async def open(self, location: str, start: int, stop: int | None) -> Body: ...

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        """The whole of it, if that is no more than `max_bytes`."""

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        """The files under `folder`, in any order."""

    async def put(self, location: str, data: bytes) -> None: ...

    async def close(self) -> None: ...


class Transient(Exception):
    """A failure that another try may not have."""

    def __init__(self, reason: str, status: int | None = None, pause: float | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.pause = pause

    @property
    def throttles(self) -> bool:
        return self.status in (429, 503)

    def delay(self, location: str, retry: int, retries: int, jitter: random.Random) -> float:
        """The seconds before retry number `retry`. Raises the final error if there is to be none."""
        too_long = (self.pause or 0) > LONGEST_RETRY_AFTER
        if retry >= retries or too_long:
            shown = redact(location)
            when = f"and asks for a pause of {self.pause:.0f} s" if too_long else f"on try {retry + 1}, the last"
            kind = FetchTimeout if isinstance(self, TimedOut) else FetchError
            error = kind(f"cannot fetch {shown}: {self} {when}", shown)
            error.status = self.status
            raise error from None
        return (self.pause or 0) + backoff(retry, jitter)


class TimedOut(Transient):
    pass


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def final(location: str, reason: str, status: int | None = None) -> FetchError:
    shown = redact(location)
    return FetchError(f"cannot fetch {shown}: {reason}", shown, status)


def changed(location: str) -> FetchError:
    return final(location, "it changed while it was being read, and two versions are never joined")


def too_large(shown: str, limit: int) -> FetchError:
    return FetchError(f"{shown} is larger than max_bytes={limit:,}", shown)
