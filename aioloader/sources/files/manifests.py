"""Datasets in which a file of their own says which files hold the records. No I/O, apart from the `read` given."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

from aioloader.errors import FormatError

# For each manifest, a key that only it has, and the files that lie beside it.
_SIGNS = {
    "state.json": (b'"_data_files"', re.compile(r"(?:data-\d+-of-\d+|cache-[^/]*)\.arrow")),
    "index.json": (b'"raw_data"', re.compile(r".*\.mds(?:\.\w+)?")),
}
NAMES = tuple(_SIGNS)
_DAMAGE = (ValueError, LookupError, TypeError, RecursionError)

Read = Callable[[str], bytes]  # from a path in the folder


def listed_in(manifest: bytes, name: str, beside: list[str]) -> list[list[str]] | None:
    """For each shard, the names that it may have, the best first. None if this file only has a manifest's name."""
    key, is_shard = _SIGNS[name.rpartition("/")[2]]
    try:
        content = json.loads(manifest)
        if "chunks" in content and "config" in content:
            raise FormatError(f"{name} describes a LitData dataset, which cannot be read: convert it to Parquet", name)
        if "_data_files" in content:
            shards = [[file["filename"]] for file in content["_data_files"]]
        else:
            kept = ("raw_data", "zip_data")
            shards = [[shard[key]["basename"] for key in kept if shard[key]] for shard in content["shards"]]
            if others := {shard["format"] for shard in content["shards"]} - {"mds"}:
                problem = f"describes MosaicML shards in {others.pop()} format, and only MDS is read"
                raise FormatError(f"{name} {problem}: convert them", name)
        if not all(names and all(type(each) is str for each in names) for names in shards):
            raise ValueError("a shard has no name")
        if twice := [shard for shard, count in Counter(names[0] for names in shards).items() if count > 1]:
            raise ValueError(f"it names {twice[0]} twice")
        if not shards and any(map(is_shard.fullmatch, beside)):
            raise ValueError("it names no shard")
        return shards
    except FormatError:
        raise
    except _DAMAGE as error:
        if key in manifest or any(map(is_shard.fullmatch, beside)):
            raise _damaged(name, error) from None
        return None


def data_files(paths: list[str], read: Read, where: str) -> tuple[list[str], list[str]]:
    """The files that the manifests among `paths` name, and the folders that those speak for."""
    if any("metadata/" in path and path.endswith(".metadata.json") for path in paths):
        raise ValueError(f"{where} is an Iceberg table, whose files also hold deleted rows: export it to Parquet")
    found: list[str] = []
    folders: list[str] = []
    present, ordered = set(paths), sorted(paths)

    def first_there(manifest: str, folder: str, names: list[str]) -> str:
        if not (there := [folder + name for name in names if folder + name in present]):
            problem = f"names {names[-1]}, but there is no such file: copy the whole dataset"
            raise FormatError(f"{where + manifest} {problem}", where + manifest)
        return there[0]

    for path in sorted((each for each in paths if each.endswith(".json")), key=lambda each: each.count("/")):
        folder = path.removesuffix(name := path.rpartition("/")[2])
        if name == "dataset_dict.json":
            text = read(path)
            try:
                splits = [split + "/state.json" for split in json.loads(text)["splits"]]
            except _DAMAGE as error:
                raise _damaged(where + path, error) from None
            for split in splits:
                first_there(path, folder, [split])
        elif name in NAMES and not folder.startswith(tuple(folders)):
            own = ordered[bisect_left(ordered, folder) : bisect_left(ordered, folder + "\U0010ffff")]
            shards = listed_in(read(path), where + path, [each.removeprefix(folder) for each in own])
            if shards is not None:
                folders.append(folder)
                found += [first_there(path, folder, names) for names in shards]
    return found, folders


def _damaged(name: str, error: Exception) -> FormatError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return FormatError(f"{name} is damaged ({reason:.200}): restore it, or name the shards with a glob", name)
