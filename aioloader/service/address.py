"""Where a server is."""

from typing import NamedTuple
from urllib.parse import urlsplit


class Address(NamedTuple):
    shown: str
    host: str | None = None
    port: int | None = None
    path: str | None = None
    tls: bool = False

    @classmethod
    def parse(cls, text: object) -> "Address":
        if isinstance(text, str) and text.startswith("unix:") and (path := text[5:].removeprefix("//")):
            return cls(text, path=path)
        try:
            url = urlsplit(text if "://" in text else f"tcp://{text}") if isinstance(text, str) else None
            if url and url.scheme in ("tcp", "tls") and url.hostname and url.port and "@" not in url.netloc:
                return cls(f"{url.scheme}://{url.netloc}", url.hostname, url.port, tls=url.scheme == "tls")
        except ValueError:
            pass
        raise ValueError("an address looks like tcp://host:7700, tls://host:7700 or unix:///path")
