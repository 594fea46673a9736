"""Listing a bucket's folder, in spite of failed pages, folders' markers and keys that obstore refuses."""

import asyncio
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from aioloader.extras import require
from aioloader.storage.addresses import redact, split_bucket
from aioloader.storage.blocking import BlockingCalls
from aioloader.storage.buckets.aws import AwsSetup
from aioloader.storage.buckets.config import BucketClient, bucket_name
from aioloader.storage.store import Entry, Transient, final, status_error

_PAGE = 1000
_AT_ONCE = 16
_MOST_CHECKS = 1000
_UNREADABLE = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # as obstore sees it
_RENAME = (
    "a key with an empty, . or .. part or a control character cannot be read. Rename it, or write a pattern that "
    "leaves it out"
)


class BucketListing:
    """What one try has found is kept for the next. `steps` grows whenever it gets further."""

    def __init__(self, folder: str, blocking: BlockingCalls) -> None:
        self.steps = 0
        self._folder = folder
        self._url, prefix = split_bucket(folder)
        self._prefix = prefix and prefix.rstrip("/") + "/"
        self._blocking = blocking
        self._sizes: dict[str, int] = {}
        self._last = ""
        self._chunk = _PAGE
        self._exact = False  # through boto3, which takes any key as it is
        self._unsure: set[str] | None = None  # once every key is known: those that may be folders' markers

    async def run(self, bucket: BucketClient, on_page: Callable[[], None]) -> list[Entry]:
        if self._unsure is None:
            if not self._exact:
                await self._list(bucket, on_page)
            if self._exact and bucket.aws is not None:
                await self._list_exactly(bucket.aws, on_page)
            self._unsure = self._sift()
        while some := list(islice(self._unsure, _AT_ONCE)):
            checks = [self._check(bucket, key, self._unsure) for key in some]
            for failure in filter(None, await asyncio.gather(*checks, return_exceptions=True)):
                raise failure
            on_page()
        odd = set(filter(_UNREADABLE.search, self._sizes)) if self._exact else ()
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
            self._exact, self._sizes, self._last = True, {}, ""

    async def _list_exactly(self, aws: AwsSetup, on_page: Callable[[], None]) -> None:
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

    def _sift(self) -> set[str]:
        """Drops the keys that are no files, and gives those that need a request to tell."""
        sizes = self._sizes
        if self._exact:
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

    async def _check(self, bucket: BucketClient, key: str, unsure: set[str]) -> None:
        if await bucket.store.list(key).collect_async():  # A marker is inside its own folder.
            del self._sizes[key]
        unsure.remove(key)
        self.steps += 1
