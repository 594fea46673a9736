"""A folder of version 1, whose entries the first `version=` to open it goes on reading.

Its `pipeline.json` described the pipeline, and the digest of that begins each entry's key. Adoption replaces the
description, which may hold secrets, by that digest and the adopter's. The entries stay where and as they are.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.order.permutation import digest
from aioloader.storage.cache import Cache
from aioloader.storage.lease import Lease
from aioloader.storage.settings import DOWNLOADS


class Adopted(NamedTuple):
    root: Path
    prefix: str
    since: int  # a file's time, in nanoseconds


def adopt(folder: str, adopter: str | None) -> Adopted | None:
    """`adopter` is None without a version."""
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
        cache = Cache(Lease(root), 0)
        try:
            with cache.locked():
                if "adopter" not in _read(file):
                    with open(draft := file.with_suffix(".part"), "w") as written:
                        json.dump(stored, written)
                        written.flush()
                        os.fsync(written.fileno())
                    draft.replace(file)
            stored = _read(file)
        except OSError as error:
            raise ValueError(
                f"cannot note in {file} which version its entries belong to ({error.strerror or error}): "
                "make the folder writable, or use a copy of it"
            ) from error
    return Adopted(root, stored["prefix"], file.stat().st_mtime_ns) if stored["adopter"] == adopter else None


def _read(file: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(file.read_bytes())
        version, stored["recipe"] = stored["version"], dict(stored["recipe"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{file} is damaged: delete the cache {file.parents[1]}") from None
    if version not in (1, 2):
        raise ValueError(f"the cache {file.parents[1]} was made by a later aioloader: upgrade, or use another folder")
    return stored
