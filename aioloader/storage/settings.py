"""The options of `fetch`, once checked."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from ssl import SSLContext
from typing import Any

_STORAGE_KEYS = ("headers", "proxy", "ssl", "resolver")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class FetchSettings:
    timeout: float | None = None
    retries: int = 0
    per_host: int | None = None
    max_bytes: int | None = None
    hedge: bool = True
    public_only: bool = False
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    proxy: str | None = dataclasses.field(default=None, repr=False)  # None: the environment's; "": none
    ssl: SSLContext | bool = True
    resolver: Callable[[str], Sequence[str]] | None = None  # from a host name to its addresses

    def with_storage(self, storage: Mapping[str, Any]) -> "FetchSettings":
        for key in storage:
            if key not in _STORAGE_KEYS:
                raise ValueError(f"storage has no option {key!r}: the options are {', '.join(_STORAGE_KEYS)}")
        headers = dict(storage.get("headers") or {})
        if not all(isinstance(text, str) for pair in headers.items() for text in pair):
            raise TypeError("storage['headers'] must map strings to strings")
        for name, text in headers.items():
            if not _HEADER_NAME.fullmatch(name) or re.search(r"[\r\n\0]", text):
                raise ValueError(f"the header {name!r} has a line break or another character that HTTP forbids")
        return dataclasses.replace(self, **{**storage, "headers": headers})
