"""What a URL says, what of it may be shown, and which addresses count as public. No I/O."""

import ipaddress
import re
from urllib.parse import quote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@")
_UNSENDABLE = re.compile(r"[^\x21-\x7e]+")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons call most of it global


def scheme_of(location: str) -> str:
    """In lower case; empty for a path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def split_bucket(location: str) -> tuple[str, str]:
    """The bucket's URL, and the key. A key is taken as written: `?`, `#` and `%` are part of it."""
    scheme, _, rest = location.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


def redact(location: str) -> str:
    """A URL without its credentials and query, which may hold secrets. A path is shown whole."""
    if not scheme_of(location.lstrip()):
        return location
    # In a store's key these signs are ordinary, unless they look like a query.
    query = r"[?#]" if scheme_of(location.lstrip()) in ("http", "https") else r"\?(?=[^/]*=)"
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
