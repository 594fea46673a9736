"""The storage options of `fetch`, `files` and `read`, once checked."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from ssl import SSLContext
from typing import Any

from aioloader.storage.addresses import BUCKETS, origin_of, redact, scheme_of, unpinned
from aioloader.storage.bucket_config import endpoint, is_option
from aioloader.storage.cache import Lease

_ANY_ORIGIN = "*"
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HARMLESS = re.compile(
    r"user-agent|accept(-\w+)?|range|referer|from|dnt|cache-control|pragma|sec-[\w-]+", re.IGNORECASE
)
_REMEDY = (
    "Give the headers for each origin, as storage={'headers': {'https://example.com': {...}}}, "
    "or under '*' if any host may see them"
)
Folder = str | os.PathLike[str]
CACHE_SIZE = "10GiB"
DOWNLOADS = "aioloader-cache-1"  # a subfolder, so that nothing else in the user's folder is ever deleted
_STORAGE_KEYS = ("headers", "proxy", "ssl", "resolver", "private_redirects")
_HUB_KEYS = ("token", "endpoint")


class Headers:
    """Which of the user's HTTP headers go to which origin.

    A header may be a credential unless it is known to be none. Those that name no origin go to the first claimed.
    """

    def __init__(self, given: Any = None) -> None:
        self.by_origin: dict[str, dict[str, str]] = {}
        self._credentials: dict[str, str] = {}
        self._claimed: str | None = None
        if isinstance(given, str):
            raise TypeError("storage['headers'] must map strings to strings")
        for key, value in dict(given or {}).items():
            if isinstance(value, Mapping):
                self.by_origin.setdefault(_checked_origin(key), {}).update(map(_checked, value, value.values()))
            elif _HARMLESS.fullmatch(_checked(key, value)[0]):
                self.by_origin.setdefault(_ANY_ORIGIN, {})[key] = value
            else:
                self._credentials[key] = value

    @property
    def unclaimed(self) -> bool:
        return bool(self._credentials) and self._claimed is None

    def claim(self, location: str) -> None:
        """Before a request that is no redirect. Raises if the credentials are another origin's."""
        if self._credentials and (origin := origin_of(location)) not in (None, self._claimed):
            if self._claimed is not None:
                raise ValueError(
                    f"the headers {list(self._credentials)} may be credentials, and the URLs are at more than one "
                    f"origin: {self._claimed} and {origin}. {_REMEDY}"
                )
            assert origin is not None
            self._claimed = origin
            self.by_origin[origin] = self._credentials | self.by_origin.get(origin, {})

    def check_claimed(self) -> None:
        """Before several processes get a copy, each of which would claim the first origin that it meets."""
        if self.unclaimed:
            raise ValueError(
                f"the headers {list(self._credentials)} may be credentials, and workers or ranks cannot tell which "
                f"origin they are for. {_REMEDY}"
            )

    def sent_to(self, origin: str | None) -> dict[str, str]:
        """An origin's own header replaces a general one of that name, in any case of letters."""
        given = [*self.by_origin.get(_ANY_ORIGIN, {}).items(), *self.by_origin.get(origin or "", {}).items()]
        return dict({name.lower(): (name, text) for name, text in given}.values())

    def given_for(self, location: str) -> dict[str, str]:
        """Whether or not its origin has been claimed yet."""
        return self._credentials | self.sent_to(origin_of(location)) if self.by_origin else self._credentials


def _checked(name: Any, text: Any) -> tuple[str, str]:
    if not (isinstance(name, str) and isinstance(text, str)):
        raise TypeError("storage['headers'] must map strings to strings, or origins to such dicts")
    if not _NAME.fullmatch(name) or re.search(r"[\r\n\0]", text):
        raise ValueError(f"the header {redact(name)!r} has a line break or another character that HTTP forbids")
    return name, text


def _checked_origin(key: Any) -> str:
    if key == _ANY_ORIGIN:
        return _ANY_ORIGIN
    if not (isinstance(key, str) and re.fullmatch(r"\w+://[^/?#*]+/?", key) and (origin := origin_of(key))):
        shown = redact(str(key))
        raise ValueError(
            f"storage['headers'] takes an origin without a path, such as 'https://example.com', not {shown!r}"
        )
    return origin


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
