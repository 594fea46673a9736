"""From a pattern to the files that it names."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.errors import FetchError, NothingMatches
from aioloader.order.permutation import digest
from aioloader.storage import patterns
from aioloader.storage.access import Access
from aioloader.storage.addresses import COMPRESSIONS, links_of, redact, scheme_of, split_archive, unchained
from aioloader.storage.buckets.config import BUCKETS
from aioloader.storage.file import local_path
from aioloader.storage.hub_paths import unpinned
from aioloader.storage.local import cannot_read
from aioloader.storage.store import final
from aioloader.storage.stores import HTTP, HUB

SIDECAR = ".aioidx"
_CLUTTER = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS"})

Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Found(NamedTuple):
    location: str
    size: int | None = None
    below: str | None = None  # its path inside the folder that was named, if one was


_Pick = Callable[[list[Found]], list[Found]]


def names_in(pattern: Any) -> list[str]:
    given: list[Any] = [*pattern] if isinstance(pattern, Iterable) and not isinstance(pattern, str) else [pattern]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise TypeError(f"a pattern is a path, a URL or a list of them, not {pattern!r:.100}")
    return [os.fspath(each) for each in given]


def find(access: Access, names: list[str], pick: _Pick = list) -> list[Found]:
    """Sorted. `pick` chooses among a folder's files. Only a name that is written twice is there twice."""
    # Each file comes with its name at the revision that was written, whichever commit of the Hub's that is now.
    written: list[tuple[str, Found]] = []
    matched: dict[str, tuple[str, Found]] = {}
    for given in names:
        name = _pinned(access, given)
        each = _expanded(name)
        for one in each:
            access.settings.headers.claim(one)
        alone = len(names) == len(each) == 1
        listings = [_listed(access, one, pick, alone) for one in each]
        if all(listed == [] for listed in listings):
            raise _nothing(name)
        if [] in listings and patterns.has_range(name):  # Of `*.{jpg,png}` one may be missing; of a range, none.
            raise _nothing(each[listings.index([])])
        for one, listed in zip(each, listings, strict=True):
            if listed is None:
                written.append((unpinned(one, given), Found(one)))
            for found in listed or ():
                as_given = unpinned(found.location, given)
                matched[as_given if alone and found.below else _same(as_given)] = as_given, found
    for as_given, _ in written:
        matched.pop(_same(as_given), None)
    paths = (local_path(found.location) for _, found in written)
    if not matched and not any(path is None or os.path.exists(path) for path in paths):
        raise _nothing(names[0] if names else "an empty list")
    return [found for _, found in sorted([*written, *matched.values()], key=lambda pair: unchained(pair[0]))]


def fingerprint(files: Sequence[Found]) -> str:
    """Of their names without the folder that they share, so that a copy of them elsewhere has the same."""
    names = [path_shown(file.location) for file in files]
    first, last = min(names, default=""), max(names, default="")
    cut = first.rfind("/") + 1
    while first[:cut] != last[:cut]:
        cut = first.rfind("/", 0, cut - 1) + 1
    return f"{digest(*(name[cut:] for name in names)):032x}"[:12]


def short_names(files: Sequence[Found]) -> list[str]:
    """Each one's name, with only as many of its folders as tell it from the others."""
    paths = [tuple(path_shown(file.location).split("/")) for file in files]
    names, left, depth = {}, set(paths), 1
    while left:
        counts = Counter(path[-depth:] for path in left)
        names.update({path: "/".join(path[-depth:]) for path in left if counts[path[-depth:]] == 1})
        left, depth = left - names.keys(), depth + 1
    return [names[path] for path in paths]


def path_shown(location: str) -> str:
    """Without secrets or a Hub commit, with `/` between its folders, and with an archive as one of them."""
    return unchained(redact(unpinned(location))).replace("\\", "/")


def sidecar_of(location: str) -> str:
    """Where a file's index is. That of an archive's member is beside the archive."""
    inside, archive = split_archive(location)
    mark = ""
    while archive:
        mark += f".{digest(inside):032x}"[:13]
        inside, archive = split_archive(archive)
    *before, last = links_of(inside)
    path, sign, query = last.partition("?") if scheme_of(last) in HTTP else (last, "", "")
    caches = [link for link in before if link.removesuffix("://") not in COMPRESSIONS]
    return "::".join([*caches, f"{path}{mark}{SIDECAR}{sign}{query}"])


def _pinned(access: Access, name: str) -> str:
    last = links_of(name)[-1]
    return name.removesuffix(last) + access.pin(last) if scheme_of(last) == HUB else name


def _expanded(name: str) -> list[str]:
    """The names that its braces stand for, unless they are part of the name of a file that is there."""
    last = links_of(name)[-1]
    if (path := local_path(last)) is None or not os.path.lexists(path):
        return patterns.expand(name)
    return [before + last for before in patterns.expand(name.removesuffix(last))]


def _same(location: str) -> str:
    return location if scheme_of(location) else os.path.abspath(location)


def _nothing(name: str) -> NothingMatches:
    where = "" if scheme_of(name) or os.path.isabs(name) else f" (from {os.getcwd()})"
    return NothingMatches(f"no files match {redact(name)}{where}", redact(name), 404)


def _listed(access: Access, name: str, pick: _Pick, alone: bool) -> list[Found] | None:
    """The files in a folder or of a glob. None if `name` is a file's own."""
    path = local_path(name)
    if path is not None:
        as_url = (lambda each: Path(each).as_uri()) if scheme_of(name) else str
        if os.path.isdir(path):
            top = os.path.join(path, "")
            return pick([Found(as_url(top + below), None, below) for below in _walk(path, "", ())])
        if not scheme_of(name) and path.startswith("~") and not os.path.lexists(path):
            expanded = os.path.expanduser(path)
            itself = [Found(expanded)] if os.path.isfile(expanded) else []
            return None if expanded == path else _listed(access, expanded, pick, alone) or itself
        if os.path.lexists(path) or not patterns.is_glob(path):
            return None
        found = glob.glob(path, recursive=True)
        return [
            Found(as_url(each)) for each in found if os.path.isfile(each) and not _is_clutter(each.replace(os.sep, "/"))
        ]
    inside, archive = split_archive(name)
    if archive:
        return _in_archives(access, inside if "://" in inside else f"{inside}://", archive, pick, alone)
    last = links_of(name)[-1]
    if local_path(last) is not None:  # behind a compression or a cache
        behind, before = _listed(access, last, pick, alone), name.removesuffix(last)
        return behind and [found._replace(location=before + found.location) for found in behind]
    if scheme_of(last) in HTTP:
        plain = name.partition("?")[0]
        return [Found(*entry[:2]) for entry in access.list(name)] if "*" in plain or plain.endswith("/") else None
    return _in_store(access, name, "", pick, alone)


def _in_archives(access: Access, name: str, archive: str, pick: _Pick, alone: bool) -> list[Found] | None:
    """`archive` may be a pattern too."""
    is_pattern = patterns.is_glob(archive) or archive.startswith("~")
    archives = _listed(access, archive, list, alone=False) if is_pattern else None
    if archives is None and not alone and not _is_many(name) and "." in name.rpartition("/")[2]:
        return None  # One of many names, which are not checked beforehand. Without an extension it may be a folder.
    listed: list[Found] = []
    for each in [archive] if archives is None else [found.location for found in archives]:
        try:
            inside = _in_store(access, name, f"::{each}", pick, alone=True)
        except FetchError as error:
            if error.status == 404:
                raise _nothing(each) from None
            raise
        if archives is None:
            return None if inside == [] and not alone and not _is_many(name) else inside
        if inside == [] and not _is_many(name):
            raise _nothing(f"{name}::{each}")
        listed += [Found(f"{name}::{each}")] if inside is None else inside
    return listed


def _is_many(name: str) -> bool:
    return patterns.is_glob(name) or name.endswith("/")


def _in_store(access: Access, name: str, archive: str, pick: _Pick, alone: bool) -> list[Found] | None:
    """`archive` is what follows the name in a chained URL, with its `::`."""
    refusal = None
    if not _is_many(name):
        try:
            if not alone or _exists(access, name, archive):
                return None
        except FetchError as error:
            # A policy that allows `train/*` refuses `train` itself.
            if error.status != 403 or archive:
                raise
            refusal = error
    is_glob = patterns.is_glob(name)
    scheme, _, path = name.rpartition("://")
    top = f"{scheme}://{path.rstrip('/')}/" if path.strip("/") else f"{scheme}://{path[:1]}"
    folder, steps = patterns.split_glob(name) if is_glob else (top, ["**"])
    try:
        entries = access.list(folder + archive)
    except FetchError as error:
        raise (refusal or error) from error.__cause__
    if refusal and not entries:
        raise refusal
    listed, problems = [], {}
    for location, size, problem in entries:
        below = location[len(folder) : len(location) - len(archive)]
        below = below.removeprefix("./") if archive else below  # as `tar cf set.tar .` writes them
        if problem:
            problems[location] = problem
            below = "/".join(part for part in below.split("/") if part not in ("", ".", ".."))
        if folder + below == name or (patterns.matches(steps, below.split("/")) and not _is_clutter(below)):
            listed.append(Found(location, size, None if is_glob else below))
    listed = listed if is_glob else pick(listed)
    for found in listed if problems else ():
        if found.location in problems:
            raise final(found.location, problems[found.location])
    return listed


def _exists(access: Access, name: str, archive: str) -> bool:
    """Without an extension it may as well be a folder, and a store may answer for the folder's marker."""
    if not archive and scheme_of(name) in (*BUCKETS, HUB) and "/" not in name.partition("://")[2]:
        return False
    try:
        return access.stat(name + archive).size != 0 or bool(archive) or "." in name.rpartition("/")[2]
    except FetchError as error:
        if error.status != 404:
            raise
    return False


def _is_clutter(path: str) -> bool:
    return not _CLUTTER.isdisjoint(path.split("/")) or f"{SIDECAR}/" in f"{path}/"


def _walk(root: str, below: str, above: tuple[str, ...]) -> Iterator[str]:
    """Follows links, but not round in a circle."""
    folder = os.path.join(root, below)
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".") and not _is_clutter(entry.name)]
    except OSError as error:
        raise cannot_read(folder, error) from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(root, f"{below}{entry.name}/", (*above, real))
        else:
            yield below + entry.name
