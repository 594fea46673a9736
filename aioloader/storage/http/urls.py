"""An HTTP URL as the site that it is at and the path to ask for. Nonsense raises ValueError."""

import re
from functools import lru_cache
from typing import NamedTuple

from yarl import URL

from aioloader.storage.addresses import sendable

_PARTS = re.compile(r"([^/?#]*//[^/?#]*)([^#]*)").match


class UrlOrigin(NamedTuple):
    url: URL  # the scheme, the credentials, the host and the port
    name: str  # without the credentials


class Target(NamedTuple):
    origin: UrlOrigin
    path: str  # with its query


@lru_cache(maxsize=1)  # A fetch asks twice in a row: for the host to wait for, then for the request.
def target_of(location: str) -> Target:
    """Exactly as written, apart from characters that cannot be sent. Only a new origin pays for a full parse."""
    if not (parts := _PARTS(location)):
        raise ValueError("it is not an HTTP URL")
    path = sendable(parts[2])
    return Target(_origin(parts[1]), path if path[:1] == "/" else f"/{path}")


def redirected(base: Target, location: str) -> Target:
    written, url = URL(sendable(location), encoded=True), base.origin.url
    if written.absolute and not written.scheme:
        location = f"{url.scheme}:{location}"
    elif not written.absolute and location.startswith("/"):
        location = f"{url.scheme}://{url.raw_authority}{location}"
    elif not written.scheme:
        location = str(URL(f"{url.scheme}://{url.raw_authority}{base.path}", encoded=True).join(written))
    return target_of(location)


@lru_cache(maxsize=1024)
def _origin(text: str) -> UrlOrigin:
    url = URL(sendable(text), encoded=True)
    if not text.isascii() and url.raw_host and "%" in url.raw_host:
        url = url.with_host(URL(text).host or "")
    if url.scheme not in ("http", "https") or not url.raw_host or url.port is None:
        raise ValueError("it is not an HTTP URL")
    return UrlOrigin(url, f"{url.scheme}://{url.raw_host}:{url.port}".lower())
