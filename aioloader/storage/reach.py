"""What a location may name, when it comes from data that someone else may have written. No I/O."""

from functools import lru_cache
from typing import NamedTuple

from aioloader.storage.addresses import (
    BUCKETS,
    COMPRESSIONS,
    HTTP,
    HUB,
    LOCAL,
    ZIP,
    links_of,
    origin_of,
    scheme_of,
    split_bucket,
)
from aioloader.storage.store import final


class Reach(NamedTuple):
    """Public HTTP addresses are always within it."""

    stores: bool = True  # buckets, the Hub, and the members of archives
    local: bool = False
    origin: str | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def of_table(location: str) -> "Reach":
        last = links_of(location)[-1].lstrip()
        return Reach(local=True) if scheme_of(last) in LOCAL else Reach(origin=_origin(last))

    def must_be_public(self, location: str) -> bool:
        """Whether its address has yet to be judged, as it is dialled. Raises if it is out of reach anyway."""
        *archives, last = (link.lstrip() for link in links_of(location.strip()))
        scheme, kinds = scheme_of(last), {link.partition("://")[0].lower() for link in archives}
        if not self.stores and (archives or scheme not in HTTP):
            raise final(location, "public_only=True allows only HTTP(S) URLs")
        # fsspec reads any other archive. It knows no guard, and begins a new link at every `::`.
        unguarded = (
            kinds <= {ZIP, "tar", *COMPRESSIONS} and location.count("::") == len(archives) and scheme not in HTTP
        )
        if kinds <= {ZIP} or unguarded:
            if scheme in HTTP:
                return self.origin is None or origin_of(last) != self.origin
            if self.local if scheme in LOCAL else scheme in (*BUCKETS, HUB) or _origin(last) == self.origin:
                return False
        reason = (
            "only a local table may name a local file"
            if scheme in LOCAL and not self.local
            else ("data may name only public HTTP(S) URLs, buckets and its own origin")
        )
        raise final(location, f"{reason}. If you trust the data, pass public_only=False to fetch()")


def _origin(link: str) -> str | None:
    return origin_of(link) if scheme_of(link) in HTTP else split_bucket(link)[0]
