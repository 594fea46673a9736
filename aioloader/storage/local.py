"""The local disk. It is no `Store`: it needs no retries, and threads read it without going through a loop."""

import asyncio
import os
import stat
from urllib.parse import urlsplit
from urllib.request import url2pathname

from aioloader.errors import FetchError, FetchTimeout
from aioloader.storage.addresses import redact
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import BlockingCalls, Info, check_size


def cannot_read(path: str, error: Exception) -> FetchError:
    shown = redact(path)
    if isinstance(error, OSError) and error.filename == path:
        error.filename = shown  # It is shown too, as the cause.
    return FetchError(f"cannot read {shown}: {getattr(error, 'strerror', None) or error}", shown)


def path_of(url: str) -> str:
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost"):
        raise FetchError(f"{redact(url)} names another machine: a local file is file:///path", redact(url))
    return url2pathname(parts.path)


def info_of(status: os.stat_result) -> Info:
    return Info(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else Info(None, None)


async def read_file(path: str, settings: FetchSettings, blocking: BlockingCalls) -> tuple[bytes, os.stat_result]:
    try:
        async with asyncio.timeout(settings.timeout) as limit:
            return await blocking.run(lambda: _read(path, settings.max_bytes), f"reading {path}")
    except (OSError, ValueError) as error:
        if limit.expired():
            raise FetchTimeout(f"reading {path} took more than {settings.timeout:g} s", path) from None
        raise cannot_read(path, error) from error


def _read(path: str, limit: int | None) -> tuple[bytes, os.stat_result]:
    with open(path, "rb") as file:
        size = (status := os.fstat(file.fileno())).st_size
        if limit is None or 0 < size <= limit:
            return file.read(), status
        check_size(path, size, limit)
        # A pipe or a device has no size, and may have no end.
        data = bytearray()
        while piece := file.read(1 << 16):
            data += piece
            check_size(path, len(data), limit)
        return bytes(data), status
