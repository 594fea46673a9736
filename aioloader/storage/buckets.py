"""S3, Google Cloud Storage and Azure as a store, through obstore."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, ClassVar, cast

from aioloader.checks import require
from aioloader.errors import LoaderError
from aioloader.storage.addresses import redact, split_bucket
from aioloader.storage.bucket_config import AwsSetup, BucketClient, bucket_name, open_bucket
from aioloader.storage.client import Client
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import (
    NETWORK_PIECE,
    BlockingCalls,
    Body,
    Entry,
    Info,
    Store,
    Transient,
    check_size,
    final,
    status_error,
)

_PAGE = 1000
_AT_ONCE = 16
_MOST_CHECKS = 1000
_UNREADABLE = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # as obstore sees it
_RENAME = (
    "a key with an empty, . or .. part or a control character cannot be read. Rename it, or write a pattern that "
    "leaves it out"
)
_STATUS = re.compile(r"status code: (\d{3})")
_METADATA = ("/latest/api/token", "/latest/meta-data", "computeMetadata", "/metadata/identity")
# botocore's errors, and their bases, for a program or a service that gives credentials.
_LOOKUP_FAILURES = {"CredentialRetrievalError", "MetadataRetrievalError", "ConnectionError", "HTTPClientError"}
_RELEASE_WAIT = 0.01
_PART = 8 << 20
_PARTS_AT_ONCE = 4


class BucketListing:
    """Lists a folder in spite of failed pages, folders' markers and keys that obstore refuses.

    What one try has found is kept for the next. `steps` changes whenever it gets further.
    """

    def __init__(self, folder: str, blocking: BlockingCalls) -> None:
        self.steps = 0
        self._folder = folder
        self._url, prefix = split_bucket(folder)
        self._prefix = prefix and prefix.rstrip("/") + "/"
        self._blocking = blocking
        self._sizes: dict[str, int] = {}
        self._last = ""
        self._chunk = _PAGE
        self._with_boto3 = False  # which takes any key as it is
        self._maybe_markers: set[str] | None = None  # once every key is known

    async def run(self, bucket: BucketClient, on_page: Callable[[], None]) -> list[Entry]:
        if self._maybe_markers is None:
            if not self._with_boto3:
                await self._list(bucket, on_page)
            if self._with_boto3 and bucket.aws is not None:
                await self._list_with_boto3(bucket.aws, on_page)
            self._maybe_markers = self._drop_markers()
        while some := list(islice(self._maybe_markers, _AT_ONCE)):
            checks = [self._drop_if_marker(bucket, key, self._maybe_markers) for key in some]
            for failure in filter(None, await asyncio.gather(*checks, return_exceptions=True)):
                raise failure
            on_page()
        odd = set(filter(_UNREADABLE.search, self._sizes)) if self._with_boto3 else ()
        return [Entry(f"{self._url}/{key}", size, _RENAME if key in odd else None) for key, size in self._sizes.items()]

    def _add(self, page: list[tuple[str, int]]) -> None:
        self.steps -= len(self._sizes)
        self._sizes.update(page)
        self.steps += len(self._sizes)
        self._last = page[-1][0] if page else self._last

    def _offset(self, bucket: BucketClient) -> str | None:
        """A key that all those still to come sort after."""
        if not self._last.startswith(self._prefix) or self._url.endswith("--x-s3"):  # S3 Express lists in no order.
            return None
        if type(bucket.store).__name__ == "AzureStore":  # With a hierarchical namespace, a/b comes before a-b.
            return self._prefix + self._last.removeprefix(self._prefix).partition("/")[0] or None
        return self._last or None

    async def _list(self, bucket: BucketClient, on_page: Callable[[], None]) -> None:
        before = self.steps
        pages = bucket.store.list(self._prefix or None, offset=self._offset(bucket), chunk_size=self._chunk)
        try:
            async for page in pages:
                self._add([(meta["path"], meta["size"]) for meta in page])
                on_page()
        except BaseException as error:
            if self.steps == before:  # A failure loses the chunk being gathered, and the server's pages may be small.
                self._chunk = max(1, self._chunk // 32)
            if type(error).__name__ != "InvalidPathError":
                raise
            if bucket.aws is None:
                reason = str(error).partition("\n\nDebug source")[0]
                raise final(self._folder, f"{reason}. Rename it, or name the files by a range or a list") from None
            self._with_boto3, self._sizes, self._last = True, {}, ""

    async def _list_with_boto3(self, aws: AwsSetup, on_page: Callable[[], None]) -> None:
        """obstore refuses a whole page for one key such as a//b."""
        doing = f"listing {redact(self._url)}"
        keys = await self._blocking.run(aws.provider, doing) if aws.provider else {}
        keys = await keys if hasattr(keys, "__await__") else keys
        with closing(await self._blocking.run(partial(self._client, aws, keys), doing)) as client:
            start = {"StartAfter": self._last} if self._last else {}
            while True:
                answer = await self._blocking.run(partial(self._page, client, start), doing)
                self._add([(each["Key"], each["Size"]) for each in answer.get("Contents", ())])
                on_page()
                if not answer.get("NextContinuationToken"):
                    return
                start = {"ContinuationToken": answer["NextContinuationToken"]}

    def _client(self, aws: AwsSetup, keys: dict[str, Any]) -> Any:
        boto3, botocore = (require(name, "cloud", "listing keys such as a//b") for name in ("boto3", "botocore"))
        config = boto3.session.Config(
            signature_version=botocore.UNSIGNED if aws.anonymous else "s3v4",
            retries={"total_max_attempts": 1},
            ignore_configured_endpoint_urls=True,
        )
        session = boto3.Session(keys.get("access_key_id"), keys.get("secret_access_key"), keys.get("token"))
        return session.client(
            "s3", aws.region or "us-east-1", endpoint_url=aws.endpoint, verify=aws.ca_bundle, config=config
        )

    def _page(self, client: Any, start: dict[str, str]) -> Any:
        errors = require("botocore.exceptions", "cloud", "listing keys such as a//b")
        try:
            return client.list_objects_v2(Bucket=bucket_name(self._url), Prefix=self._prefix, **start)
        except errors.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise status_error(self._folder, f"HTTP {status}", status) from None
        except (errors.ConnectionError, errors.HTTPClientError) as error:
            raise Transient(f"the connection failed ({type(error).__name__})") from None

    def _drop_markers(self) -> set[str]:
        """Drops the keys that are no files, and gives those that need a request to tell."""
        sizes = self._sizes
        if self._with_boto3:
            self._sizes = {key: size for key, size in sizes.items() if size or not key.endswith("/")}
            return set()
        # Tools mark a folder with an empty object, whose closing slash obstore drops.
        empty = {key for key, size in sizes.items() if not size}
        if not empty:
            return empty
        parents = {key[:at] for key in (*sizes, self._prefix) for at, letter in enumerate(key) if letter == "/"}
        for key in empty & parents:
            del sizes[key]
        empty -= parents
        # So many are files, such as the labels of images with nothing in them.
        return empty if len(empty) <= _MOST_CHECKS else {key for key in empty if "." not in key.rpartition("/")[2]}

    async def _drop_if_marker(self, bucket: BucketClient, key: str, maybe_markers: set[str]) -> None:
        if await bucket.store.list(key).collect_async():  # A marker is inside its own folder.
            del self._sizes[key]
        maybe_markers.remove(key)
        self.steps += 1


class BucketStore(Store):
    _runtime_pid: ClassVar[int | None] = None  # the process in which obstore's threads were started

    def __init__(self, client: Client, settings: FetchSettings) -> None:
        super().__init__(client, settings)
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
        before = listing.steps
        try:
            with self._explained(folder):
                return await listing.run(bucket, on_page)
        except (Transient, asyncio.CancelledError) as failure:
            self._listings[folder] = listing
            if isinstance(failure, Transient):
                failure.after_progress = listing.steps != before
            raise

    async def put(self, location: str, data: bytes) -> None:
        bucket, key = await self._find(location)
        with self._explained(location):
            await self._obstore.put_async(bucket, key, data)

    async def upload(self, location: str, file: BinaryIO, on_part: Callable[[], None]) -> None:
        """The object appears whole, or not at all. Only a few parts of the file are in memory at a time."""

        async def parts() -> AsyncIterator[bytes]:
            for start in range(0, size, _PART):
                on_part()
                file.seek(start)  # A try that has timed out may have moved it.
                yield file.read(_PART)

        bucket, key = await self._find(location)
        size = file.seek(0, os.SEEK_END)
        content = parts() if size > _PART else await anext(parts(), b"")
        with self._explained(location):
            await self._obstore.put_async(bucket, key, content, chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE)

    async def swap(self, location: str, old: bytes | None, new: bytes) -> bool:
        """Writes `new` if the object has `old`, where None is no object. Whether it has `new` afterwards."""
        bucket, key = await self._find(location)
        errors = self._obstore.exceptions
        with self._explained(location):
            found, condition = None, cast(Any, "create")
            with suppress(FileNotFoundError):
                result = await self._obstore.get_async(bucket, key)
                condition = {name: tag for name in ("e_tag", "version") if (tag := result.meta[name])}
                found = (await result.bytes_async()).to_bytes()
            if found != old:
                return found == new  # An earlier try may have arrived, and its answer not.
            try:
                await self._obstore.put_async(bucket, key, new, mode=condition)
            except (errors.AlreadyExistsError, errors.PreconditionError):
                raise Transient("it was written by another request at the same time") from None
        return True

    async def copy(self, source: str, location: str) -> None:
        bucket, key = await self._find(location)
        with self._explained(location):
            await self._obstore.copy_async(bucket, split_bucket(source)[1], key)
        if (await self.stat(location)).size != (await self.stat(source)).size:  # Azure may answer before it has copied.
            raise Transient("its copy is not complete")

    async def delete(self, location: str) -> None:
        bucket, key = await self._find(location)
        with self._explained(location):
            await self._obstore.delete_async(bucket, key)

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
            raise _translated(location, error, split_bucket(location)[0] in self._answered) from None
        self._answered.add(split_bucket(location)[0])


def _info(meta: Any) -> Info:
    modified = meta["last_modified"].timestamp()
    return Info(meta["size"], meta["e_tag"] or (str(modified) if modified else None))


def _translated(location: str, error: Exception, renewing: bool) -> Exception:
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
