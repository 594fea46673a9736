"""Which of the user's HTTP headers go to which origin. No I/O."""

import re
from collections.abc import Mapping
from typing import Any

from aioloader.storage.addresses import links_of, redact

_ANY_ORIGIN = "*"
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HARMLESS = re.compile(
    r"user-agent|accept(-\w+)?|range|referer|from|dnt|cache-control|pragma|sec-[\w-]+", re.IGNORECASE
)
_REMEDY = (
    "Give the headers for each origin, as storage={'headers': {'https://example.com': {...}}}, "
    "or under '*' if any host may see them"
)


def origin_of(location: str) -> str | None:
    """The scheme, host and port that a request for it goes to. None, unless it ends in a valid HTTP URL."""
    from aioloader.storage.http.urls import target_of  # Local data need not pay for importing yarl.

    try:
        return target_of(links_of(location.strip())[-1].lstrip()).origin.name
    except ValueError:
        return None


class Headers:
    """A header may be a credential unless it is known to be none. Those that name no origin go to the first claimed."""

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
