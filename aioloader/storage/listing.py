"""From a pattern to the files that it names."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.errors import FetchError, NothingMatches
from aioloader.order.permutation import digest
from aioloader.storage.addresses import (
    BUCKETS,
    COMPRESSIONS,
    HTTP,
    HUB,
    links_of,
    redact,
    scheme_of,
    split_archive,
    unchained,
    unpinned,
)
from aioloader.storage.file import Access
from aioloader.storage.local import cannot_read, local_path
from aioloader.storage.store import final

_TOKENS = re.compile(r"\{\d+\.\.\d+(?:\.\.\d+)?\}|[{},]|[^{},]+")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)(?:\.\.(\d+))?\}")
_WILD = re.compile(r"[*?]|\[[^\]/]+\]")
MOST_NAMES = 10_000_000
_MOST_NESTED = 100
SIDECAR = ".aioidx"
_IGNORED = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS"})
Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class _Braces:
    """A range or a list of choices. Its names are counted before any is made."""

    count: int
    names: Iterable[str]


def expand(pattern: str) -> list[str]:
    """Every name that `{000..099}` and `{a,b}` in it stand for. Other braces are part of the name.

    `braceexpand` cannot keep to `MOST_NAMES`, since it makes a whole range before its first name. It also splits the
    JSON in a query, and refuses a name with one brace.
    """
    parts: list[str | _Braces] = []
    opened: list[int] = []
    for token in _TOKENS.findall(pattern):
        if numbers := _RANGE.fullmatch(token):
            parts.append(_range(numbers))
        elif token == "}" and opened and "," in parts[opened[-1] :]:
            if len(opened) > _MOST_NESTED:
                raise ValueError(f"the pattern nests braces more than {_MOST_NESTED} deep: pass a list of names")
            start = opened.pop()
            parts[start:] = [_choice(parts[start + 1 :])]
        else:
            if token == "{":
                opened.append(len(parts))
            elif token == "}":  # Braces around plain ones are plain too, as in a query that holds JSON.
                opened.clear()
            parts.append(token)
    return list(_joined(parts).names)


def _range(numbers: re.Match[str]) -> _Braces:
    ends, step = numbers.group(1, 2), int(numbers[3] or 1) or 1
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    low, high = sorted(map(int, ends))
    return _Braces((high - low) // step + 1, (f"{number:0{width}}" for number in range(low, high + 1, step)))


def _choice(parts: list[str | _Braces]) -> _Braces:
    commas = [-1, *(at for at, part in enumerate(parts) if part == ","), len(parts)]
    choices = [_joined(parts[start + 1 : stop]) for start, stop in pairwise(commas)]
    return _Braces(sum(each.count for each in choices), (name for each in choices for name in each.names))


def _joined(parts: list[str | _Braces]) -> _Braces:
    count = 1
    for part in parts:
        count *= 1 if isinstance(part, str) else part.count
        if count > MOST_NAMES:
            raise ValueError(f"the pattern stands for more than {MOST_NAMES:,} names: narrow its braces, or use a glob")

    def names() -> Iterator[str]:  # `product` would make its factors' names at once
        yield from map("".join, product(*([part] if isinstance(part, str) else part.names for part in parts)))

    return _Braces(count, names())


def is_glob(pattern: str) -> bool:
    return _WILD.search(pattern) is not None


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """The folder that holds every match, with its closing slash, and the steps below it."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:].split("/")


def matches(steps: Sequence[str], parts: Sequence[str]) -> bool:
    """As a shell does: `*` stays within a folder, `**` crosses them, and neither matches a leading dot."""
    reached = {0}  # how many of the steps the parts so far may have used up
    for part in parts:
        visible, after = not part.startswith("."), set()
        for at, step in enumerate(steps):
            if at not in reached:
                continue
            if step == "**":
                reached.add(at + 1)
                after |= {at, at + 1} if visible else set()
            elif (visible or step.startswith(".")) and fnmatch.fnmatchcase(part, step):
                after.add(at + 1)
        reached = after
    return len(steps) in reached


class Found(NamedTuple):
    location: str
    size: int | None = None
    below: str | None = None  # its path inside the folder that was named, if one was


_Pick = Callable[[list[Found]], list[Found]]


def names_in(pattern: Any) -> list[str]:
    # A Pipeline has `__aiter__`. It may be endless, and its shuffle would be lost.
    several = isinstance(pattern, Iterable) and not isinstance(pattern, str | AsyncIterable)
    given: list[Any] = [*pattern] if several else [pattern]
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
            raise _no_match(name)
        if [] in listings and _RANGE.search(name):  # Of `*.{jpg,png}` one may be missing; of a range, none.
            raise _no_match(each[listings.index([])])
        for one, listed in zip(each, listings, strict=True):
            if listed is None:
                written.append((unpinned(one, given), Found(one)))
            for found in listed or ():
                as_given = unpinned(found.location, given)
                matched[as_given if alone and found.below else _absolute(as_given)] = as_given, found
    for as_given, _ in written:
        matched.pop(_absolute(as_given), None)
    paths = (local_path(found.location) for _, found in written)
    if not matched and not any(path is None or os.path.exists(path) for path in paths):
        raise _no_match(names[0] if names else "an empty list")
    return [found for _, found in sorted([*written, *matched.values()], key=lambda pair: unchained(pair[0]))]


def digest_of_names(files: Sequence[Found]) -> str:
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
        return expand(name)
    return [before + last for before in expand(name.removesuffix(last))]


def _absolute(location: str) -> str:
    return location if scheme_of(location) else os.path.abspath(location)


def _no_match(name: str) -> NothingMatches:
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
        if os.path.lexists(path) or not is_glob(path):
            return None
        found = glob.glob(path, recursive=True)
        return [
            Found(as_url(each)) for each in found if os.path.isfile(each) and not _is_ignored(each.replace(os.sep, "/"))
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
    is_pattern = is_glob(archive) or archive.startswith("~")
    archives = _listed(access, archive, list, alone=False) if is_pattern else None
    if archives is None and not alone and not _is_glob_or_folder(name) and "." in name.rpartition("/")[2]:
        return None  # One of many names, which are not checked beforehand. Without an extension it may be a folder.
    listed: list[Found] = []
    for each in [archive] if archives is None else [found.location for found in archives]:
        try:
            inside = _in_store(access, name, f"::{each}", pick, alone=True)
        except FetchError as error:
            if error.status == 404:
                raise _no_match(each) from None
            raise
        if archives is None:
            return None if inside == [] and not alone and not _is_glob_or_folder(name) else inside
        if inside == [] and not _is_glob_or_folder(name):
            raise _no_match(f"{name}::{each}")
        listed += [Found(f"{name}::{each}")] if inside is None else inside
    return listed


def _is_glob_or_folder(name: str) -> bool:
    return is_glob(name) or name.endswith("/")


def _in_store(access: Access, name: str, archive: str, pick: _Pick, alone: bool) -> list[Found] | None:
    """`archive` is what follows the name in a chained URL, with its `::`."""
    refusal = None
    if not _is_glob_or_folder(name):
        try:
            if not alone or _exists(access, name, archive):
                return None
        except FetchError as error:
            # A policy that allows `train/*` refuses `train` itself.
            if error.status != 403 or archive:
                raise
            refusal = error
    globbed = is_glob(name)
    scheme, _, path = name.rpartition("://")
    top = f"{scheme}://{path.rstrip('/')}/" if path.strip("/") else f"{scheme}://{path[:1]}"
    folder, steps = split_glob(name) if globbed else (top, ["**"])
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
        if folder + below == name or (matches(steps, below.split("/")) and not _is_ignored(below)):
            listed.append(Found(location, size, None if globbed else below))
    listed = listed if globbed else pick(listed)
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


def _is_ignored(path: str) -> bool:
    return not _IGNORED.isdisjoint(path.split("/")) or f"{SIDECAR}/" in f"{path}/"


def _walk(root: str, below: str, above: tuple[str, ...]) -> Iterator[str]:
    """Follows links, but not round in a circle."""
    folder = os.path.join(root, below)
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".") and not _is_ignored(entry.name)]
    except OSError as error:
        raise cannot_read(folder, error) from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(root, f"{below}{entry.name}/", (*above, real))
        else:
            yield below + entry.name
