"""Buckets as a store."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from aioloader.errors import LoaderError
from aioloader.extras import require
from aioloader.storage.addresses import redact, split_bucket
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.buckets.config import BucketClient, open_bucket
from aioloader.storage.buckets.listing import BucketListing
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import NETWORK_PIECE, Body, Entry, Info, Store, Transient, check_size, final, status_error

_STATUS = re.compile(r"status code: (\d{3})")
_METADATA = ("/latest/api/token", "/latest/meta-data", "computeMetadata", "/metadata/identity")
# botocore's errors, and their bases, for a program or a service that gives credentials.
_LOOKUP_FAILURES = {"CredentialRetrievalError", "MetadataRetrievalError", "ConnectionError", "HTTPClientError"}
_PAGE_PAUSE = 0.1
_RELEASE_WAIT = 0.01


class BucketStore(Store):
    _runtime_pid: ClassVar[int | None] = None  # the process in which obstore's threads were started

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, connections: int) -> None:
        super().__init__(settings, blocking, connections)
        self._obstore = require("obstore", "cloud", "reading from an object store")
        self._buckets: dict[str, asyncio.Future[BucketClient]] = {}
        self._answered: set[str] = set()  # the buckets for which credentials have worked
        self._listings: dict[str, BucketListing] = {}  # those that a failure has interrupted
        self._least_piece = NETWORK_PIECE

    async def _bucket(self, location: str) -> BucketClient:
        url = split_bucket(location)[0]
        if (found := self._buckets.get(url)) is None or (found.done() and found.exception()):
            self._check_process(location)
            # Finding credentials reads files, and may run a program.
            opening = partial(open_bucket, url, self.settings.store_options)
            found = self._buckets[url] = self.blocking.run(opening, f"finding the credentials for {redact(url)}")
        try:
            return found.result() if found.done() else await asyncio.shield(found)
        except ImportError:
            raise
        except Exception as error:
            reason = str(error).partition("\n\nDebug source")[0]
            if _LOOKUP_FAILURES & {kind.__name__ for kind in type(error).__mro__}:
                raise Transient(f"finding the credentials failed ({reason})") from None
            raise final(location, reason) from None

    def _check_process(self, location: str) -> None:
        """A fork copies no threads, and obstore never starts them again, so a request would wait for ever."""
        BucketStore._runtime_pid = BucketStore._runtime_pid or os.getpid()
        if BucketStore._runtime_pid != os.getpid():
            raise final(
                location,
                "this process was forked from one that had already used a bucket, and obstore does not survive a "
                "fork. Start it with the 'spawn' or 'forkserver' method (in a DataLoader, multiprocessing_context=), "
                "or use no bucket before the fork",
            )

    async def _find(self, location: str) -> tuple[Any, str]:
        return (await self._bucket(location)).store, split_bucket(location)[1]

    async def stat(self, location: str, known: Info | None = None) -> Info:
        bucket, key = await self._find(location)
        with self._explained(location):
            return _info(await self._obstore.head_async(bucket, key))

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        bucket, key = await self._find(location)
        with self._explained(location):
            result = await self._obstore.get_async(bucket, key)
            info = _info(result.meta)
            check_size(location, info.size, self.settings.max_bytes)
            on_length(info.size or 0)
            return (await result.bytes_async()).to_bytes(), info

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        bucket, key = await self._find(location)
        wanted = {"range": {"offset": start} if stop is None else (start, stop)} if start or stop else None
        with self._explained(location):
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
            with self._explained(location):
                return bytes(await anext(stream[0], b""))
        except BaseException:
            # A failure loses the piece that was being gathered, so after one, pieces are taken as they come.
            self._least_piece = 1
            raise

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        bucket = await self._bucket(folder)
        listing = self._listings.pop(folder, None) or BucketListing(folder, self.blocking)
        try:
            while True:
                before = listing.steps
                try:
                    with self._explained(folder):
                        return await listing.run(bucket, on_page)
                except Transient:
                    # `retries` counts failures in a row, so the caller hears only of a try that got no further.
                    if listing.steps == before or not self.settings.retries:
                        raise
                on_page()
                await asyncio.sleep(_PAGE_PAUSE)
        except (Transient, asyncio.CancelledError):
            self._listings[folder] = listing
            raise

    async def put(self, location: str, data: bytes) -> None:
        bucket, key = await self._find(location)
        with self._explained(location):
            await self._obstore.put_async(bucket, key, data)

    async def close(self) -> None:
        self._buckets.clear()
        # What obstore's own threads let go of, such as a listing with its connection, is freed only at its next call.
        await asyncio.sleep(_RELEASE_WAIT)
        self._obstore.store.MemoryStore()

    @contextmanager
    def _explained(self, location: str) -> Iterator[None]:
        try:
            yield
        except (LoaderError, Transient, ImportError):
            raise
        except Exception as error:
            # obstore's own message may show a signed query, so it must not be shown as the context.
            raise _meaning(location, error, self.host(location) in self._answered) from None
        self._answered.add(self.host(location))


def _info(meta: Any) -> Info:
    modified = meta["last_modified"].timestamp()
    return Info(meta["size"], meta["e_tag"] or (str(modified) if modified else None))


def _meaning(location: str, error: Exception, renewing: bool) -> Exception:
    text = str(error).partition("\n\nDebug source")[0]
    reason = re.sub(r"\?\S+", "", text.removeprefix("Generic "))
    from_metadata = any(path in text for path in _METADATA)
    if re.search(r"External \w+ credential provider", text) or (from_metadata and renewing):
        return Transient(f"getting credentials failed ({reason.rpartition('credential provider: ')[2]})")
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
    if from_metadata:
        return final(location, f"no credentials were found; a public bucket needs 'skip_signature': True ({reason})")
    if "HTTP error" in text and "builder error" not in text:
        return Transient(f"the connection failed ({reason})")
    return final(location, reason)
