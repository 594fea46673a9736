"""The local disk as a store. Code that is in a thread already, `File` and the listing, reads it without one."""

import os
import stat
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from aioloader.errors import FetchError
from aioloader.storage.addresses import LOCAL, redact, scheme_of
from aioloader.storage.store import PIECE, BlockingCalls, Body, Info, Store, check_size, final

T = TypeVar("T")


def local_path(location: str) -> str | None:
    scheme = scheme_of(location)
    return None if scheme not in LOCAL else _path(location) if scheme else location


def _path(location: str) -> str:
    if not scheme_of(location.lstrip()):
        return location
    parts = urlsplit(location)
    if parts.netloc not in ("", "localhost"):
        raise FetchError(f"{redact(location)} names another machine: a local file is file:///path", redact(location))
    return url2pathname(parts.path)


def cannot_read(path: str, error: Exception) -> FetchError:
    shown = redact(path)
    if isinstance(error, OSError) and error.filename == path:
        error.filename = shown  # It is shown too, as the cause.
    return FetchError(f"cannot read {shown}: {getattr(error, 'strerror', None) or error}", shown)


def info_of(status: os.stat_result) -> Info:
    return Info(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else Info(None, None)


async def on_disk(blocking: BlockingCalls, path: str, call: Callable[[], T]) -> T:
    try:
        return await blocking.run(call, f"reading {redact(path)}")
    except FetchError:
        raise
    except (OSError, ValueError) as error:
        raise cannot_read(path, error) from error


def one_piece(info: Info, start: int, piece: bytes) -> Body:
    pieces = iter([piece])

    async def read() -> bytes:
        return next(pieces, b"")

    return Body(info, start, read)


class LocalStore(Store):
    remote = False

    def host(self, location: str) -> None:
        return None

    async def stat(self, location: str, known: Info | None = None) -> Info:
        path = _path(location)
        try:
            status = await on_disk(self.blocking, path, partial(os.stat, path))
        except FetchError as error:
            error.status = 404 if isinstance(error.__cause__, FileNotFoundError) else None
            raise
        if not stat.S_ISREG(status.st_mode):
            raise final(location, "it must be a regular file, because it is not read from its start")
        return info_of(status)

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        """Opened for each piece, so that any number of files need no more descriptors than there are threads."""
        path, length = _path(location), PIECE if stop is None else min(PIECE, stop - start)
        return await on_disk(self.blocking, path, partial(_read_piece, path, start, length))

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        path = _path(location)
        return await on_disk(self.blocking, path, partial(_read_whole, path, self.settings.max_bytes))


def _read_piece(path: str, start: int, length: int) -> Body:
    with open(path, "rb") as file:
        file.seek(start)
        piece = file.read(length)
        return one_piece(info_of(os.fstat(file.fileno())), start, piece)


def _read_whole(path: str, limit: int | None) -> tuple[bytes, Info]:
    with open(path, "rb") as file:
        size = (status := os.fstat(file.fileno())).st_size
        if limit is None or 0 < size <= limit:
            return file.read(), info_of(status)
        check_size(path, size, limit)
        # A pipe or a device has no size, and may have no end.
        data = bytearray()
        while piece := file.read(1 << 16):
            data += piece
            check_size(path, len(data), limit)
        return bytes(data), info_of(status)
