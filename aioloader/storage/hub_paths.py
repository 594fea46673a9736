"""What an `hf://` URL says. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_URL = re.compile(
    r"(?P<start>(?i:hf)://(?:(?P<kind>models|datasets|spaces|kernels|buckets)/)?+(?P<repo>[\w.-]+/[\w.-]+))"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/{*?]+))?(?P<rest>/.*)?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ALIASES = {"~parquet": "refs/convert/parquet"}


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
    if not (parts := _URL.fullmatch(location)):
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
