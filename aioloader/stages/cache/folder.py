"""The folder of a `cache` stage: whose it is, and what became of each sample.

`pipeline.json` holds a version and the recipe. The entries are those of `storage/cache.py`, with a CRC-32 as their
version. Each is `dumps` of one `Outcome`, and its name is the recipe's digest, that of the sample as the first function
got it (with the size and time of a local file that it names), and its number among the children of each `flat_map`.
"""

import hashlib
import json
import os
import pickle
import stat
import zlib
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgpack

from aioloader.engine.parallel.map import Bypass
from aioloader.log import log
from aioloader.order.permutation import digest
from aioloader.stages.cache.recipe import GLOBAL, PATH, Recipe
from aioloader.storage.cache import Cache
from aioloader.storage.store import Info
from aioloader.tensors.codec import dumps, loads, simplify

_VERSION = 1


class Outcome(NamedTuple):
    """`detail` is the value, the number of the stage that dropped the sample, or how many children it had."""

    kind: Literal["value", "dropped", "children"]
    detail: Any


def claim(cache: Cache, recipe: Recipe, check: bool) -> str:
    """Makes the folder this recipe's, or raises if it is another's. Returns what its entries' names begin with."""
    file, folder = cache.root / "pipeline.json", cache.root.parent
    try:
        if not file.exists():
            with cache.locked():
                if not file.exists():
                    with open(draft := file.with_suffix(".part"), "w") as written:
                        json.dump({"version": _VERSION, "recipe": recipe}, written, indent=1)
                        written.flush()
                        os.fsync(written.fileno())
                    draft.replace(file)
        stored = json.loads(file.read_bytes())
        version, made_with = stored["version"], dict(stored["recipe"])
    except OSError as error:
        cache.warn(error.strerror or str(error))
        version, made_with = _VERSION, recipe
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{file} is damaged: delete the cache {folder}") from None
    if version != _VERSION:
        raise ValueError(f"the cache {folder} was made by a later aioloader: upgrade, or use another folder")
    changes = _changes(made_with, recipe, str(folder)) if check else []
    return f"{digest(*sorted(made_with.items()), *changes):032x}"


def _changes(made_with: Recipe, recipe: Recipe, folder: str) -> list[tuple[str, str]]:
    """The global variables that differ. Any other difference is an error, unless files have only moved."""
    changed = [path for path, now in recipe.items() if made_with.get(path, now) != now]
    moved = [path for path in changed if recipe[path].startswith(PATH) and made_with[path].startswith(PATH)]
    of_globals = [path for path in changed if GLOBAL in path and path not in moved]

    def shown(path: str) -> str:
        number, _, setting = path.partition(".")
        where = "the chain" if not setting else f"{'the source' if number == '0' else f'stage {number}'}: {setting}"
        return f"{where} was {made_with[path]}, and is now {recipe[path]}"

    if others := [path for path in changed if path not in (*moved, *of_globals)]:
        raise ValueError(
            f"the cache {folder} was made from another source or other stages ({shown(others[0])}). Use another "
            "folder, or delete this one. If the results are still the same, pass check=False"
        )
    if of_globals:
        log.warning(
            "the cache %s was made with other settings (%s), so its entries are made again. If the results are still "
            "the same, pass check=False",
            *(folder, shown(of_globals[0])),
        )
    elif moved:
        log.warning(
            "the cache %s is used, although it was made with another path (%s). Delete it if that changes the results",
            *(folder, shown(moved[0])),
        )
    return [(path, recipe[path]) for path in of_globals]


def _plain(value: Any) -> Any:
    try:
        return simplify(value)
    except TypeError:
        return pickle.dumps(value)  # It is only hashed.


def _file_version(sample: Any) -> bytes:
    """The size and time of the local file that a path or a (path, label) names, so that a changed file is a miss."""
    path = sample[0] if isinstance(sample, tuple) and sample else sample
    if isinstance(path, str | os.PathLike):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return f"{status.st_size} {status.st_mtime_ns}".encode()
    return b""


class Outcomes:
    """Its methods block, and several threads call them."""

    def __init__(self, cache: Cache, prefix: str) -> None:
        self.cache = cache
        self._prefix = prefix

    def name_for(self, sample: Any) -> str:
        """By its content, since a stream may give its samples in another order each time. A dataset's is its index."""
        try:
            content = msgpack.packb(sample, default=_plain, strict_types=True)
        except Exception as error:
            raise TypeError(f"cache() knows a sample by its content, and cannot read this one's: {error}") from error
        return hashlib.sha256(content + _file_version(sample)).hexdigest()[:32]

    def find(self, name: str) -> Bypass | None:
        """It holds an `Outcome`, with the children in place of their number."""
        found = self.cache.get(f"{self._prefix} {name}", None)
        if found is None or found[1].version != str(zlib.crc32(found[0])):
            return None
        kind, detail = loads(found[0])
        if kind == "children" and None in (detail := [self.find(f"{name}/{at}") for at in range(detail)]):
            return None
        return Bypass(Outcome(kind, detail))

    def keep(self, name: str, outcome: Outcome) -> bytes:
        data = dumps(outcome)
        self.cache.put(f"{self._prefix} {name}", Info(len(data), str(zlib.crc32(data))), data, sync=False)
        return data

    async def close(self) -> None:
        pass
