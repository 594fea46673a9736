"""Buckets as a store."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aioloader.errors import LoaderError
from aioloader.extras import require
from aioloader.storage.addresses import split_bucket
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.buckets.config import open_bucket
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import NETWORK_PIECE, Body, Entry, Info, Store, Transient, check_size, final, status_error

_STATUS = re.compile(r"status code: (\d{3})")
_PAGE = 1000
_RELEASE_WAIT = 0.01


class BucketStore(Store):
    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, connections: int) -> None:
        super().__init__(settings, blocking, connections)
        self._obstore = require("obstore", "cloud", "reading from an object store")
        self._buckets: dict[str, asyncio.Future[Any]] = {}
        self._least_piece = NETWORK_PIECE

    async def _find(self, location: str) -> tuple[Any, str]:
        url, key = split_bucket(location)
        if url not in self._buckets:
            # Finding credentials reads files, and may run a program.
            opening = partial(open_bucket, url, self.settings.store_options)
            self._buckets[url] = self.blocking.run(opening, f"finding the credentials for {url}")
        found = self._buckets[url]
        return found.result() if found.done() else await asyncio.shield(found), key

    async def stat(self, location: str, known: Info | None = None) -> Info:
        bucket, key = await self._find(location)
        with _explained(location):
            return _info(await self._obstore.head_async(bucket, key))

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        bucket, key = await self._find(location)
        with _explained(location):
            result = await self._obstore.get_async(bucket, key)
            info = _info(result.meta)
            check_size(location, info.size, self.settings.max_bytes)
            on_length(info.size or 0)
            return (await result.bytes_async()).to_bytes(), info

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        bucket, key = await self._find(location)
        wanted = {"range": {"offset": start} if stop is None else (start, stop)} if start or stop else None
        with _explained(location):
            try:
                result = await self._obstore.get_async(bucket, key, options=wanted)
            except self._obstore.exceptions.GenericError as error:
                if "non-partial response" not in str(error) and "status code: 416" not in str(error):
                    raise
                # The server ignores ranges, or there is nothing from `start` on.
                info = _info(await self._obstore.head_async(bucket, key))
                if start >= (info.size or 0):
                    return Body(info, start)
                result = await self._obstore.get_async(bucket, key)
            info, begins = _info(result.meta), result.range[0]
            stream = [result.stream(self._least_piece)]
        return Body(info, begins, partial(self._read, location, stream), stream.clear)

    async def _read(self, location: str, stream: list[Any]) -> bytes:
        try:
            with _explained(location):
                return bytes(await anext(stream[0], b""))
        except BaseException:
            # A failure loses the piece that was being gathered, so after one, pieces are taken as they come.
            self._least_piece = 1
            raise

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        bucket, prefix = await self._find(folder)
        found = []
        with _explained(folder):
            async for page in self._obstore.list(bucket, prefix or None, chunk_size=_PAGE):
                found += [(meta["path"], meta["size"]) for meta in page]
                on_page()
        # Tools mark a folder with an empty object, whose closing slash obstore drops.
        parents = {key[:at] for key, _ in found for at, letter in enumerate(key) if letter == "/"}
        url = split_bucket(folder)[0]
        return [Entry(f"{url}/{key}", size) for key, size in found if size or key not in parents]

    async def put(self, location: str, data: bytes) -> None:
        bucket, key = await self._find(location)
        with _explained(location):
            await self._obstore.put_async(bucket, key, data)

    async def close(self) -> None:
        self._buckets.clear()
        # What obstore's own threads let go of, such as a listing with its connection, is freed only at its next call.
        await asyncio.sleep(_RELEASE_WAIT)
        self._obstore.store.MemoryStore()


def _info(meta: Any) -> Info:
    modified = meta["last_modified"].timestamp()
    return Info(meta["size"], meta["e_tag"] or (str(modified) if modified else None))


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except LoaderError:
        raise
    except Exception as error:
        # obstore's own message may show a signed query, so it must not be shown as the context.
        raise _meaning(location, error) from None


def _meaning(location: str, error: Exception) -> Exception:
    text = str(error).partition("\n\nDebug source")[0]
    if match := _STATUS.search(text):
        status, code = int(match[1]), re.search(r"<Code>(\w+)</Code>", text)
        reason = f"HTTP {status}" + (f" {code[1]}" if code else " Not Found" * (status == 404))
        if status in (401, 403):
            reason += ": check the credentials, or pass storage={'skip_signature': True} for a public bucket"
        return status_error(location, reason, status)
    if isinstance(error, FileNotFoundError):
        return final(location, "there is no such object", 404)
    if "configured region" in text:
        return final(location, "the bucket is in another region: name it with storage={'region': ...}")
    reason = re.sub(r"\?\S+", "", text.removeprefix("Generic "))
    if "/latest/api/token" in text or "computeMetadata" in text or "/metadata/identity" in text:
        return final(location, f"no credentials were found; a public bucket needs 'skip_signature': True ({reason})")
    if "HTTP error" in text and "builder error" not in text:
        return Transient(f"the connection failed ({reason})")
    return final(location, reason)
