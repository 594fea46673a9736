"""Any other scheme, and any chain of schemes, through fsspec. Its calls block, so they run in threads."""

import asyncio
import io
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from functools import lru_cache, partial
from tarfile import TarError
from time import monotonic
from typing import Any, TypeVar

from aioloader.checks import require
from aioloader.errors import LoaderError
from aioloader.formats.base import Limits
from aioloader.formats.compression import inflated
from aioloader.storage.addresses import COMPRESSIONS, first_link, links_of, redact, scheme_of, split_archive
from aioloader.storage.client import Client
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import (
    NETWORK_PIECE,
    PIECE,
    Body,
    Entry,
    Info,
    Store,
    Transient,
    check_size,
    final,
    read_all,
    status_error,
)

T = TypeVar("T")

_VERSIONS = ("ETag", "etag", "blob_id", "sha", "checksum", "mtime", "modificationTime", "LastModified", "created")
_SECRETS = re.compile(r"(?<=://)[^/?#\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_MOST_CHAINS = 64
_SMALLEST_REQUEST, _LARGEST_REQUEST = 1 << 14, 1 << 22


class _Chain:
    """The file system of a chained URL. It is kept, since opening a tar reads all of it, and is not thread-safe."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.lock = threading.Lock()
        self.system: Any = None
        self.path = ""


class FsspecStore(Store):
    def __init__(self, client: Client, settings: FetchSettings) -> None:
        super().__init__(client, settings)
        self._chain = lru_cache(_MOST_CHAINS)(_Chain)
        self._request_size = PIECE
        self._listings: dict[str, tuple[list[str], list[Entry]]] = {}  # that failed, to go on with

    def host(self, location: str) -> str | None:
        return super().host(links_of(location)[-1])

    async def stat(self, location: str, known: Info | None = None) -> Info:
        info = await self._call(location, _info)
        return info._replace(size=None) if _codec(location) else info

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        def read(system: Any, path: str) -> tuple[bytes, Info]:
            info = _info(system, path)
            check_size(location, info.size, self.settings.max_bytes)
            return system.cat_file(path), info

        if not first_link(location)[1]:
            return await self._call(location, read)
        with closing(await self.open(location, 0, None)) as body:
            check_size(location, body.info.size, self.settings.max_bytes)
            data = await read_all(location, body.read, self.settings.max_bytes)
        if body.info.size not in (None, len(data)):
            raise final(
                location, f"it gave {len(data):,} bytes of {body.info.size:,}: if it is cached, empty that cache"
            )
        return data, body.info

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        chain, codec = self._chain_of(location), _codec(location)
        info, file = await self._call(location, lambda system, path: (_info(system, path), _open(system, path)))
        if codec:
            info, start, stop = info._replace(size=None), 0, None

        def stored() -> Iterator[bytes]:
            position = start
            while position != stop:
                size, began = self._request_size, monotonic()
                with nullcontext() if chain is None else chain.lock:
                    if position == start > 0:
                        file.seek(start)
                    piece = file.read(size if stop is None else min(size, stop - position))
                if not piece:
                    return
                self._adapt_request_size(len(piece), monotonic() - began)
                position += len(piece)
                yield from (piece[at : at + NETWORK_PIECE] for at in range(0, len(piece), NETWORK_PIECE))

        pieces = inflated(stored(), codec, redact(location), Limits()) if codec else stored()

        async def read() -> bytes:
            try:
                return await self._blocking_call(location, lambda: next(pieces, b""))
            except asyncio.CancelledError:
                self._request_size = _SMALLEST_REQUEST
                raise

        def close_file() -> None:
            with suppress(Exception):
                file.close()

        return Body(info, start, read, partial(self.blocking.run, close_file, f"closing {redact(location)}"))

    def _adapt_request_size(self, size: int, seconds: float) -> None:
        """Nothing is heard of a request until it is whole, so each must be too short to be taken for silence."""
        fits = int(size * (self.settings.timeout or 60.0) / 4 / max(seconds, 1e-6))
        if size >= self._request_size // 2:
            self._request_size = max(_SMALLEST_REQUEST, min(fits, 4 * size, _LARGEST_REQUEST))

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        """fsspec's own `walk` and `find` pass over a folder that cannot be listed."""
        inside, _ = split_archive(folder)
        archive, compressed = folder[len(inside) :], _codec(folder)
        pending, found = self._listings.pop(folder, ([""], []))
        while pending:
            try:
                children = await self._call(folder, partial(_children, pending[-1]))
            except (Transient, asyncio.CancelledError):
                self._listings[folder] = pending, found
                raise
            on_page()
            pending.pop()
            for name, info in children:
                if info.get("type") == "directory":
                    pending.append(name)
                else:
                    found.append(Entry(inside + name + archive, None if compressed else info.get("size")))
        return found

    async def put(self, location: str, data: bytes) -> None:
        await self._call(location, lambda system, path: system.pipe_file(path, data))

    async def close(self) -> None:
        self._chain.cache_clear()

    async def _call(self, location: str, action: Callable[[Any, str], T]) -> T:
        fsspec = _fsspec("core")
        url, chain = _without_codec(location), self._chain_of(location)

        def run() -> T:
            if chain is None:
                return action(*fsspec.url_to_fs(url, **self._options(url)))
            with chain.lock:
                if chain.system is None:
                    chain.system, chain.path = fsspec.url_to_fs(chain.url, **self._options(url))
                inside, archive = split_archive(url)
                return action(chain.system, inside.partition("://")[2] if archive else chain.path)

        return await self._blocking_call(location, run)

    def _chain_of(self, location: str) -> _Chain | None:
        """The members of an archive share one."""
        if not first_link(url := _without_codec(location))[1]:
            return None
        inside, archive = split_archive(url)
        return self._chain(f"{inside.partition('://')[0]}://::{archive}" if archive else url)

    def _options(self, url: str) -> dict[str, Any]:
        """As in fsspec, those under no scheme's name are for the first link."""
        given = self.settings.store_options
        *wrappers, last = links_of(url)
        first, *others = [*(link.partition("://")[0] for link in wrappers), scheme_of(last) or "file"]
        plain = {key: value for key, value in given.items() if not isinstance(value, Mapping)}
        return plain | {scheme: dict(given.get(scheme, {})) for scheme in others} | dict(given.get(first, {}))

    async def _blocking_call(self, location: str, call: Callable[[], T]) -> T:
        try:
            return await self.blocking.run(call, f"reading {redact(location)}")
        except LoaderError:
            raise
        except Exception as error:
            failure = _translated(location, error)
            if redact(location) == location and not _SECRETS.search(str(error)):
                raise failure from error
        # Raised out here, because fsspec's error may show a secret and must not become the context.
        raise failure


def _fsspec(module: str) -> Any:
    return require(f"fsspec.{module}", "cloud", "reading this scheme")


def _codec(location: str) -> str | None:
    """fsspec has no scheme for a compression, unless `datasets` has been imported."""
    return scheme if (scheme := scheme_of(location)) in COMPRESSIONS and first_link(location)[1] else None


def _without_codec(location: str) -> str:
    return first_link(location)[1] if _codec(location) else location


def _info(system: Any, path: str) -> Info:
    # A cache's own answer comes from listing the whole folder, which HTTP cannot do.
    if isinstance(system, _fsspec("implementations.cached").CachingFileSystem):
        behind = _info(system.fs, path)
        return behind._replace(size=None) if system.compression else behind
    info = system.info(path)
    if info.get("type") == "directory":
        raise FileNotFoundError("it is a folder")
    return Info(info.get("size"), next((str(info[key]) for key in _VERSIONS if info.get(key)), None))


def _open(system: Any, path: str) -> Any:
    caching = _fsspec("caching")
    file = system.open(path, "rb")
    if isinstance(file, io.BytesIO):  # Some file systems hand the same object to every reader.
        return io.BytesIO(file.getvalue())
    # Without its read-ahead, each read asks for exactly its own bytes. Not every file system takes `cache_type`.
    cache = getattr(file, "cache", None)
    if isinstance(cache, caching.BaseCache) and not isinstance(cache, caching.MMapCache):
        file.cache = caching.BaseCache(cache.blocksize, cache.fetcher, cache.size)
        getattr(cache, "close", lambda: None)()
    return file


def _children(below: str, system: Any, path: str) -> list[tuple[str, Mapping[str, Any]]]:
    """What is in the folder `below` the one at `path`, with each one's path from there."""
    here = f"{path.rstrip('/')}/{below}" if below and path else below or path
    try:
        listed = system.ls(here, detail=True)
    except FileNotFoundError:
        if below:
            raise OSError(f"its folder {below} is gone") from None
        return []
    names = [info["name"].rstrip("/") for info in listed]
    return [
        (f"{below}/{name.rpartition('/')[2]}".lstrip("/"), info)
        for name, info in zip(names, listed, strict=True)
        if name.strip("/") != here.strip("/")
    ]


def _translated(location: str, error: Exception) -> Exception:
    reason = _SECRETS.sub("", f"{type(error).__name__}: {error}")
    if redact(location).endswith("://..."):  # The error may quote part of a password, as a bad port.
        reason = type(error).__name__
    if isinstance(error, FileNotFoundError):
        return final(location, "there is no such file", 404)
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status_error(location, reason, status)
    if isinstance(error, PermissionError):
        return final(location, reason, 403)
    lasting = ValueError | TypeError | ImportError | NotImplementedError | LookupError | EOFError | TarError
    return final(location, reason) if isinstance(error, lasting) else Transient(reason)
