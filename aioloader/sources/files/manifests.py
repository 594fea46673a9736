"""Datasets in which a file of their own says which files hold the records. No I/O, apart from the `read` given."""

import io
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from aioloader.errors import FormatError
from aioloader.extras import require

NAMES = ("index.json", "state.json")
_DELTA_LOG = "_delta_log/"
_DELTA_ENTRY = re.compile(rf"(?:^|/){_DELTA_LOG}\d+\.").search

Read = Callable[[str], bytes]  # from a path in the folder


def listed_in(manifest: bytes, name: str) -> list[list[str]] | None:
    """For each shard, the names that it may have, the best first. None if this is no manifest that is known."""
    try:
        content = json.loads(manifest)
        if "chunks" in content and "config" in content:
            raise FormatError(f"{name} describes a LitData dataset, which cannot be read: convert it to Parquet", name)
        if "_data_files" in content:
            return [[str(file["filename"])] for file in content["_data_files"]]
        kept = ("raw_data", "zip_data")
        shards = [[str(shard[key]["basename"]) for key in kept if shard[key]] for shard in content["shards"]]
        if others := {shard["format"] for shard in content["shards"]} - {"mds"}:
            raise FormatError(f"{name} describes MosaicML shards in {others.pop()} format, and only MDS is read", name)
        return shards
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def data_files(paths: list[str], read: Read, where: str) -> tuple[list[str], list[str]]:
    """The files that the manifests and logs among `paths` name, and the folders that those speak for."""
    if any("metadata/" in path and path.endswith(".metadata.json") for path in paths):
        raise ValueError(f"{where} is an Iceberg table, whose files also hold deleted rows: export it to Parquet")
    found: list[str] = []
    folders: list[str] = []
    present = set(paths)
    for path in sorted((each for each in paths if _may_be_manifest(each)), key=lambda each: each.count("/")):
        folder = path.partition(_DELTA_LOG)[0] if _DELTA_LOG in path else path[: path.rfind("/") + 1]
        if folder.startswith(tuple(folders)):
            continue
        if _DELTA_LOG in path:
            shards: list[list[str]] | None = [[name] for name in _delta_files(folder, paths, read, where + folder)]
        elif (shards := listed_in(read(path), where + path)) is None:
            continue
        folders.append(folder)
        for names in shards or ():
            if not (there := [folder + name for name in names if folder + name in present]):
                raise FormatError(f"{where + path} names {names[-1]}, but there is no such file", where + path)
            found.append(there[0])
    return found, folders


def _may_be_manifest(path: str) -> bool:
    return path.rpartition("/")[2] in NAMES or bool(_DELTA_ENTRY(path))


def _delta_files(folder: str, paths: list[str], read: Read, table: str) -> list[str]:
    """Those of the table's latest version. The others still hold rows that were removed or changed."""
    log = folder + _DELTA_LOG
    entries = [path.removeprefix(log).partition(".") for path in paths if path.startswith(log)]
    commits = {int(number) for number, _, kind in entries if kind == "json" and number.isdecimal()}
    base = max((int(number) for number, _, kind in entries if kind == "checkpoint.parquet"), default=-1)
    versions = sorted(version for version in commits if version > base)

    def refuse(reason: str) -> FormatError:
        return FormatError(f"{table} is a Delta table {reason}: export it to Parquet", table)

    if versions != list(range(base + 1, base + 1 + len(versions))):
        raise refuse("whose log has gaps, or checkpoints of a kind that is not read")
    live: dict[str, Any] = {}
    try:
        steps = [_checkpoint(read(f"{log}{base:020}.checkpoint.parquet"))] if base >= 0 else []
        steps += [list(map(json.loads, read(f"{log}{version:020}.json").splitlines())) for version in versions]
        for actions in steps:
            for action in actions:
                live.pop((action.get("remove") or {}).get("path", ""), None)
                settings = dict((action.get("metaData") or {}).get("configuration") or {})
                if settings.get("delta.columnMapping.mode", "none") != "none" or action.get("sidecar"):
                    raise refuse("with renamed columns, or checkpoints in several files")
            live |= {action["add"]["path"]: action["add"] for action in actions if action.get("add")}
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise refuse(f"whose log cannot be read ({error})") from error
    if any(added.get("deletionVector") for added in live.values()):
        raise refuse("with deletion vectors, whose files still hold the deleted rows")
    return list(map(unquote, live))


def _checkpoint(data: bytes) -> list[dict[str, Any]]:
    return list(require("pyarrow.parquet", "tables", "reading a Delta table").read_table(io.BytesIO(data)).to_pylist())
