"""What a URL says, what of it may be shown, and which addresses count as public. No I/O."""

import ipaddress
import re
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from yarl import URL

LOCAL = ("", "file")
HTTP = ("http", "https")
BUCKETS = frozenset({"s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"})
HUB = "hf"
ZIP = "zip"
# The links of a chained URL, such as `zip://a.csv::simplecache::s3://b/set.zip`, that stand before another.
ARCHIVES = ("zip", "tar", "libarchive", "reference", "dir")
COMPRESSIONS = ("gzip", "bz2", "xz", "zstd")
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_WRAPPERS = (*ARCHIVES, *COMPRESSIONS, *_CACHES)
_NEVER_CHAINED = ("file", "http", "https")  # `::` is part of a name or of a query

_NAME = r"[A-Za-z][A-Za-z0-9+.-]+"
_WRAPPER = f"(?:{'|'.join(_WRAPPERS)})(?=::)"
_SCHEME = re.compile(rf"{_NAME}(?=://|::{_NAME}://|::{_WRAPPER})|{_WRAPPER}")
_NEXT_LINK = re.compile(rf"::(?=\s*(?:{_NAME}://|{_WRAPPER}))")
_NEXT_URL = re.compile(rf"::(?={_NAME}://)")
_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@")
# With a `/`, `?` or `#` in a password, its start reads as a port, and nothing tells where the secrets end.
_BROKEN_LOGIN = re.compile(
    r"://(?:[^/?#]*@)?[^/?#@:\[]*:(?!\d{1,5}[/?#])[^/?#@]*[/?#].*@"
    r"|://(?!localhost:)[\w-]+:\d+[/?#].*@(?:[\w.-]+\.[a-z]{2,}|\d+(?:\.\d+){3}|localhost)(?::\d+)?/",
    re.DOTALL | re.IGNORECASE,
)
# A URL that has lost its scheme or a slash reads as a path.
_MISTYPED = re.compile(r"\s*(?:https?(?::|//)|(?://)?[\w.-]{2,}:[^/\\]*@[^/]+/)", re.IGNORECASE)
_UNSENDABLE = re.compile(r"[^\x21-\x7e]+")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons call most of it global
_HUB_URL = re.compile(
    r"(?P<start>(?i:hf)://(?:(?P<kind>models|datasets|spaces|kernels|buckets)/)?+(?P<repo>[\w.-]+/[\w.-]+))"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/{*?]+))?(?P<rest>/.*)?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ALIASES = {"~parquet": "refs/convert/parquet"}
_HTTP_URL = re.compile(r"([^/?#]*//[^/?#]*)([^#]*)").match


def scheme_of(location: str) -> str:
    """In lower case; empty for a path. That of a chained URL is its first link's."""
    match = _SCHEME.match(location)
    return match[0].lower() if match else ""


def first_link(location: str) -> tuple[str, str]:
    """The first link of a chained URL, and the rest, which is empty if it is not chained."""
    if "::" not in location or not (scheme := scheme_of(location)) or scheme in _NEVER_CHAINED:
        return location, ""
    if location.startswith("::", len(scheme)):
        at = len(scheme)
    elif scheme in _WRAPPERS:  # Before a path, any `::` but the last is part of a member's name.
        following = _NEXT_LINK.search(location)
        at = following.start() if following else location.rfind("::")
    elif following := _NEXT_URL.search(location):  # Any other `::` is part of a key, a password or an address.
        at = following.start()
    else:
        return location, ""
    return location[:at], location[at + 2 :]


def links_of(location: str) -> list[str]:
    if location.startswith("zip://") and location.count("::") == 1 and location[-1] != ":":
        return location.rsplit("::", 1)  # A listing asks this of millions of members.
    links: list[str] = []
    while location or not links:
        link, location = first_link(location)
        links.append(link)
    return links


def split_archive(location: str) -> tuple[str, str]:
    """A chained URL up to the end of the file's own name, and the archive that holds it, which may be empty."""
    link, rest = first_link(location)
    while rest and link.removesuffix("://") in (*COMPRESSIONS, *_CACHES):
        link, rest = first_link(rest)
    return location.removesuffix(f"::{rest}") if rest else location, rest


def inner_name(location: str) -> str:
    """The part that has the file's own name: its path in an archive, or else the last link of a chain."""
    if "::" not in location:
        return location
    *before, last = links_of(location)
    return next(filter(None, (link.partition("://")[2] for link in before)), last)


def unchained(location: str) -> str:
    """Where the file would be if each archive were a folder of the same name."""
    if "::" not in location:
        return location
    *before, last = links_of(location)
    return "/".join([last, *filter(None, (link.partition("://")[2] for link in reversed(before)))])


def split_bucket(location: str) -> tuple[str, str]:
    """The bucket's URL, and the key. A key is taken as written: `?`, `#` and `%` are part of it."""
    scheme, _, rest = location.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def redact(location: str) -> str:
    """A URL without its credentials and query, which may hold secrets. A path is shown whole."""
    if ":" not in location:
        return location
    if "::" in location and len(links := links_of(location.lstrip())) > 1:
        # A member's name has no secrets, and may look as if it had: `logo@2x.png`.
        return "::".join(link if scheme_of(link) in ARCHIVES else _redacted(link) for link in links)
    return _redacted(location)


def _redacted(location: str) -> str:
    if not scheme_of(location.lstrip()):
        if not _MISTYPED.match(location):
            return location
        return "a mistyped URL" if "@" in location else location.partition("?")[0]
    if "@" in location and _BROKEN_LOGIN.match(location, location.find("://")):
        return location.partition("://")[0] + "://..."
    # In a store's key these signs are ordinary, unless they look like a query.
    query = r"[?#]" if scheme_of(location.lstrip()) in HTTP else r"\?(?=[^/]*=)"
    return re.split(query, _CREDENTIALS.sub("", location, count=1), maxsplit=1)[0]


def sendable(url: str) -> str:
    """Quotes only what cannot be sent at all. Requoting anything else would break a signature."""
    if url.isascii() and url.isprintable() and " " not in url:
        return url
    return _UNSENDABLE.sub(lambda match: quote(match[0], errors="surrogateescape"), url)


def is_public(address: str) -> bool:
    """Whether an IP address is on the open internet, and is no other address in disguise."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast and ip not in _PROTOCOL_ASSIGNMENTS
    inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
    if inner is not None:
        return is_public(str(inner))
    return ip in _GLOBAL_UNICAST and ip.is_global


class HubPath(NamedTuple):
    start: str  # as written, up to the end of the repo's name
    kind: str
    repo: str
    revision: str | None
    rest: str  # as written, after the revision

    @property
    def path(self) -> str:
        return self.rest.strip("/")

    @property
    def is_pinned(self) -> bool:
        return _COMMIT.fullmatch(self.revision or "") is not None

    def at(self, revision: str | None) -> str:
        """Its URL at another revision."""
        return self.start + (f"@{quote(revision, safe='')}" if revision else "") + self.rest


def hub_path(location: str) -> HubPath | None:
    """None, unless it names one repo."""
    if not (parts := _HUB_URL.fullmatch(location)):
        return None
    revision = parts["revision"] and unquote(_ALIASES.get(parts["revision"], parts["revision"]))
    return HubPath(parts["start"], parts["kind"] or "models", parts["repo"], revision, parts["rest"] or "")


def unpinned(location: str, pattern: str | None = None) -> str:
    """Without its commit: at the revision that `pattern` is written with, or at none. Only a Hub URL changes."""
    if "@" not in location:
        return location
    before, link, last = location.rpartition("::")  # The Hub may end a chain, as it does for a member of an archive.
    found = hub_path(last)
    if found is None or not found.is_pinned:
        return location
    if pattern is None:
        return before + link + found.at(None)
    pattern = pattern.rpartition("::")[2]
    written = hub_path(pattern)
    return location if written is None else before + link + pattern.removesuffix(written.rest) + found.rest


class UrlOrigin(NamedTuple):
    url: "URL"  # the scheme, the credentials, the host and the port
    name: str  # without the credentials


class Target(NamedTuple):
    """An HTTP URL as the site that it is at and the path to ask for."""

    origin: UrlOrigin
    path: str  # with its query


@lru_cache(maxsize=1)  # A fetch asks twice in a row: for the host to wait for, then for the request.
def target_of(location: str) -> Target:
    """Exactly as written, apart from characters that cannot be sent. Nonsense raises ValueError."""
    if not (parts := _HTTP_URL(location)):
        raise ValueError("it is not an HTTP URL")
    path = sendable(parts[2])
    return Target(_origin(parts[1]), path if path[:1] == "/" else f"/{path}")


@lru_cache(maxsize=1024)
def _origin(text: str) -> UrlOrigin:
    from yarl import URL  # Local data need not pay for importing it.

    url = URL(sendable(text), encoded=True)
    if not text.isascii() and url.raw_host and "%" in url.raw_host:
        url = url.with_host(URL(text).host or "")
    if url.scheme not in HTTP or not url.raw_host or url.port is None:
        raise ValueError("it is not an HTTP URL")
    return UrlOrigin(url, f"{url.scheme}://{url.raw_host}:{url.port}".lower())


def origin_of(location: str) -> str | None:
    """The scheme, host and port that a request for it goes to. None, unless it ends in a valid HTTP URL."""
    try:
        return target_of(links_of(location.strip())[-1].lstrip()).origin.name
    except ValueError:
        return None
