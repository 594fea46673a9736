"""The storage options of `fetch`, `files` and `read`, once checked."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from ssl import SSLContext
from typing import Any

from aioloader.storage.addresses import redact, scheme_of
from aioloader.storage.buckets.config import BUCKETS, endpoint, is_option
from aioloader.storage.headers import Headers
from aioloader.storage.hub_paths import unpinned
from aioloader.storage.lease import Lease

Folder = str | os.PathLike[str]

CACHE_SIZE = "10GiB"
DOWNLOADS = "aioloader-cache-1"  # a subfolder, so that nothing else in the user's folder is ever deleted
_STORAGE_KEYS = ("headers", "proxy", "ssl", "resolver", "private_redirects")
_HUB_KEYS = ("token", "endpoint")


def cache_folder(folder: Folder) -> str:
    if not isinstance(folder, str | os.PathLike) or scheme_of(os.fspath(folder)):
        raise TypeError(f"cache must be a local folder, not {redact(str(folder))!r}")
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.isfile(path):
        raise ValueError(f"cache must be a folder, but {path} is a file")
    return path


@dataclass(frozen=True)
class FetchSettings:
    timeout: float | None = None
    retries: int = 0
    per_host: int | None = None
    max_bytes: int | None = None
    hedge: bool = True
    public_only: bool = False
    private_redirects: bool = False  # a public host may redirect to a private one
    headers: Headers = dataclasses.field(default_factory=Headers, repr=False)
    proxy: str | None = dataclasses.field(default=None, repr=False)  # None: the environment's; "": none
    ssl: SSLContext | bool = True
    resolver: Callable[[str], Sequence[str]] | None = None  # from a host name to its addresses
    store_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # obstore's or fsspec's
    wants_versions: bool = False  # `Store.get` must tell them, even at a cost
    cache: Lease | None = None
    cache_size: int = 0

    def with_cache(self, folder: Folder | None, size: int) -> "FetchSettings":
        if folder is None:
            return self
        lease = Lease(Path(cache_folder(folder), DOWNLOADS))
        return dataclasses.replace(self, cache=lease, cache_size=size, wants_versions=True)

    def without_cache(self) -> "FetchSettings":
        return dataclasses.replace(self, cache=None)

    def cache_key(self, use: str, location: str) -> str:
        """Two endpoints may have buckets of one name, and a server may answer by the headers.

        The Hub's commit is left out: an entry's version tells whether a later commit has changed the file.
        """
        in_bucket = scheme_of(location) in BUCKETS
        asked = endpoint(self.store_options) if in_bucket else sorted(self.headers.given_for(location).items()) or ""
        return f"{use} {asked} {unpinned(location)}"

    def with_storage(self, storage: Mapping[str, Any] | None, *, any_key: bool = False) -> "FetchSettings":
        """`any_key`: they are for fsspec, whose options cannot be checked."""
        storage = {} if storage is None else storage
        if not isinstance(storage, Mapping):
            raise TypeError(f"storage must be a dict of options, not a {type(storage).__name__}")
        others = {key: value for key, value in storage.items() if key not in _STORAGE_KEYS}
        for key, value in others.items():
            typo = difflib.get_close_matches(key, _STORAGE_KEYS, cutoff=0.8)
            if not any_key and (typo or not (isinstance(value, Mapping) or key in _HUB_KEYS or is_option(key))):
                raise ValueError(
                    f"storage has no option {key!r}: the options are {', '.join(_STORAGE_KEYS)} for HTTP, "
                    f"{' and '.join(_HUB_KEYS)} for the Hugging Face Hub, and "
                    "obstore's (endpoint, region, access_key_id, secret_access_key, skip_signature...) for buckets"
                )
        own = {key: storage[key] for key in _STORAGE_KEYS if key in storage}
        return dataclasses.replace(self, **{**own, "headers": Headers(storage.get("headers"))}, store_options=others)
