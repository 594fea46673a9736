"""A folder of version 1, whose entries the first `version=` to open it goes on reading.

Its `pipeline.json` described the pipeline, and the digest of that begins each entry's key. Adoption replaces the
description, which may hold secrets, by that digest and the adopter's. The entries stay where and as they are.
"""

import json
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from aioloader.order.permutation import digest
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
