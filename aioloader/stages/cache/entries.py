"""The entries of a `cache` stage: what became of each sample, and which files went into that.

Each is an outcome's kind, its detail and its `FetchedFile`s. Its key is the stage's prefix, the digest of the sample as
the first function got it, and its number among the children of each `flat_map`. Version 3 has them in `Packs`. Versions
1 and 2, which are only read, have each as `dumps` in an entry of `storage/cache.py`, with a CRC-32 as its version.
"""

import hashlib
import json
import os
import pickle
import secrets
import shutil
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgpack

from aioloader.engine.parallel_map import Bypass
from aioloader.engine.source import Source
from aioloader.errors import FetchError
from aioloader.order.permutation import digest
from aioloader.stages.cache.encoding import decode, encode
from aioloader.stages.cache.packs import Buffer, Packs
from aioloader.stages.fetch import Fetch
from aioloader.storage.addresses import redact
from aioloader.storage.cache import Cache, Lease
from aioloader.storage.listing import path_shown
from aioloader.storage.local import info_of, local_path
from aioloader.storage.settings import DOWNLOADS
from aioloader.storage.store import Info
from aioloader.tensors.codec import loads, simplify

LAYOUT = "aioloader-cache-2"  # Packs lie beside the entries of version 2, so that one size holds for both.


class Adopted(NamedTuple):
    root: Path
    prefix: str
    since: int  # a file's time, in nanoseconds


def adopt(folder: str, adopter: str | None) -> Adopted | None:
    """A folder of version 1, whose entries the first `version=` to open it goes on reading.

    Its `pipeline.json` described the pipeline, and the digest of that begins each entry's key. Adoption replaces the
    description, which may hold secrets, by that digest and the adopter's. The entries stay where and as they are.
    `adopter` is None without a version.
    """
    file = (root := Path(folder, DOWNLOADS)) / "pipeline.json"
    if not file.exists():
        return None
    if "adopter" not in (stored := _read(file)):
        if adopter is None:
            raise ValueError(
                f"the cache {folder} was made by an earlier aioloader, which kept entries for later runs. To go on "
                "using them, pass version='1', and change it whenever the source or the stages before cache() change. "
                "Or use another folder"
            )
        prefix = f"{digest(*sorted(stored['recipe'].items())):032x}"
        stored = {"version": 2, "recipe": {}, "prefix": prefix, "adopter": adopter}
        try:
            _replace_once(file, stored)
            stored = _read(file)
        except OSError as error:
            raise ValueError(
                f"cannot note in {file} which version its entries belong to ({error.strerror or error}): "
                "make the folder writable, or use a copy of it"
            ) from error
    return Adopted(root, stored["prefix"], file.stat().st_mtime_ns) if stored["adopter"] == adopter else None


def _replace_once(file: Path, stored: dict[str, Any]) -> None:
    """Of several processes, the first decides, since no folder can be renamed over one that holds a file."""
    (draft := file.with_name(f"adopted.{secrets.token_hex(8)}")).mkdir()
    try:
        _write(draft / file.name, json.dumps(stored).encode())
        with suppress(OSError):
            draft.rename(file.with_name("adopted"))
        draft.mkdir(exist_ok=True)
        _write(draft / file.name, (file.with_name("adopted") / file.name).read_bytes())
        (draft / file.name).replace(file)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _read(file: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(file.read_bytes())
        version, stored["recipe"] = stored["version"], dict(stored["recipe"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{file} is damaged: delete the cache {file.parents[1]}") from None
    if version not in (1, 2):
        raise ValueError(f"the cache {file.parents[1]} was made by a later aioloader: upgrade, or use another folder")
    return stored


class Outcome(NamedTuple):
    """`detail` is the value, the number of the stage that dropped the sample, or how many children it had."""

    kind: Literal["value", "dropped", "children"]
    detail: Any


class FetchedFile(NamedTuple):
    fetch: int  # which of the cached `fetch` stages read it
    location: str  # in an entry, empty if the sample holds it
    size: int | None
    version: str | None

    def is_unchanged(self, now: Info) -> bool:
        """A server may tell the size with only one of GET and HEAD."""
        return now.version == self.version and (now.size == self.size or None in (now.size, self.size))


class Key(NamedTuple):
    name: str
    lasts: bool  # beyond this run
    locations: Sequence[str | None]  # what each `fetch` would find in the sample
    files: Sequence[FetchedFile] = ()


class Lookup(NamedTuple):
    key: Key
    sample: Any
    hit: Bypass | None = None  # holds an `Outcome`, with the children in place of their number
    unchecked: Sequence[FetchedFile] = ()  # the hit's remote files


def _plain(value: Any) -> Any:
    try:
        return simplify(value)
    except TypeError:
        return pickle.dumps(value)  # It is only hashed.


def _status(path: object) -> os.stat_result | None:
    """Of a regular file."""
    if isinstance(path, str | os.PathLike):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return status
    return None


def _stamp(status: os.stat_result | None) -> bytes:
    return b"" if status is None else f"{status.st_size} {status.st_mtime_ns}".encode()


def _name_for(sample: Any) -> str:
    """By its content, since a stream may give its samples in another order each time. A dataset's is its index."""
    try:
        content = msgpack.packb(sample, default=_plain, strict_types=True)
    except Exception as error:
        raise TypeError(f"cache() knows a sample by its content, and cannot read this one's: {error}") from error
    path = sample[0] if isinstance(sample, tuple) and sample else sample  # A function may open what `files` gives.
    return hashlib.sha256(content + _stamp(_status(path))).hexdigest()[:32]


def _location(fetch: Fetch, sample: Any) -> str | None:
    with suppress(FetchError):
        return fetch.location_in(sample)
    return None


def _path(location: str | None) -> str | None:
    with suppress(FetchError):
        return location and local_path(location)
    return None


def _from_file(cache: Cache, name: str) -> Any:
    found = cache.get(name, None)
    return loads(found[0]) if found and found[1].version == str(zlib.crc32(found[0])) else None


def _find(read: Callable[[str], Any], name: str, files: dict[FetchedFile, None]) -> Bypass | None:
    if (found := read(name)) is None:
        return None
    kind, detail, *fetched = found
    files.update((FetchedFile(*each), None) for each in fetched)
    if kind == "children" and None in (detail := [_find(read, f"{name}/{n}", files) for n in range(detail)]):
        return None
    return Bypass(Outcome(kind, detail))


class Outcomes:
    """Its methods block, and several threads call them. `indexed` is a source whose samples are numbers of records."""

    def __init__(
        self,
        cache: Cache,
        prefix: str,
        lasts: bool,
        adopted: Adopted | None,
        fetches: Sequence[Fetch],
        indexed: Source | None,
    ) -> None:
        self.packs = Packs(cache, prefix)
        self._cache = cache
        self._prefix = prefix
        self._lasts = lasts
        self._adopted = adopted
        self._old = adopted and Cache(Lease(adopted.root), 0)
        self._fetches = fetches
        self._indexed = indexed
        self._infos: dict[str | None, list[Info]] = defaultdict(list)  # URLs may differ only in what is redacted.
        for location, info in indexed.versions() if indexed else ():
            self._infos[redact(location)].append(info)

    def look_up(self, sample: Any) -> Lookup:
        name = _name_for(sample)
        key = Key(name, self._lasts, [_location(fetch, sample) for fetch in self._fetches])
        file = None
        if self._indexed is not None:
            file, number = self._indexed.locate(sample)
            infos, stamp = self._infos[file], _stamp(_status(_path(file)))
            state = digest(path_shown(file or "").rpartition("/")[2], number, [*map(tuple, infos)], stamp)
            key = key._replace(name=f"{name} {state:x}", lasts=key.lasts and all(info.version for info in infos))
        files: dict[FetchedFile, None] = {}
        hit = _find(self._from_packs, entry := f"{self._prefix} {key.name}", files)
        if hit is None and self.packs.beside_files:
            hit = _find(partial(_from_file, self._cache), entry, files := {})
        if hit is None and self._adopted and self._old:
            # These entries name no files, so only the times of local ones can tell of a change.
            statuses = filter(None, (_status(_path(each)) for each in (file, *key.locations)))
            if all(status.st_mtime_ns <= self._adopted.since for status in statuses):
                return Lookup(key, sample, _find(partial(_from_file, self._old), f"{self._adopted.prefix} {name}", {}))
        remote = []
        for each in files if hit else ():
            location = each.location or key.locations[each.fetch]
            if location and (path := _path(location)) is None:
                remote.append(each._replace(location=location))
            elif not (location and (status := _status(path)) and each.is_unchanged(info_of(status))):
                return Lookup(key, sample)
        return Lookup(key, sample, hit, remote)

    def _from_packs(self, name: str) -> Any:
        return None if (entry := self.packs.get(name)) is None else decode(entry)

    def keep(self, key: Key, outcome: Outcome) -> Buffer:
        """What a later run could not check lasts only for this one. So does what came from a URL with secrets."""
        files, lasts = [], key.lasts and all(file.version for file in key.files)
        for file in key.files:
            if file.location == key.locations[file.fetch]:
                files.append(file._replace(location=""))
            elif redact(file.location) == file.location:
                files.append(file)
            else:
                lasts = False
        entry = encode([*outcome, *map(list, files)])
        self.packs.put(f"{self._prefix} {key.name}", entry, lasts)
        return entry

    async def close(self) -> None:
        self.packs.close()
