"""The files of a Delta table's latest version.

`deltalake` replays the log. It gets a local copy, so a table may be in any store, and only our own requests leave.
"""

import json
import os
import re
import tempfile
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from aioloader.checks import require
from aioloader.errors import FetchError, FormatError, LoaderError
from aioloader.formats.base import Limits, Options
from aioloader.formats.delta import DeltaFile, from_z85
from aioloader.formats.parquet import ParquetReader
from aioloader.storage.addresses import HTTP, links_of, redact, scheme_of, split_archive
from aioloader.storage.file import Access, File, for_each
from aioloader.storage.listing import Found, path_shown
from aioloader.storage.local import local_path

_LOG = "_delta_log/"
_TABLE_OF = re.compile(rf"(|.*?/){_LOG}(?:\d{{20}}\.|_last_checkpoint)").match
_ENTRY = re.compile(rf"{_LOG}(\d{{20}})\.(?:json|(checkpoint)\.(?:\d{{10}}\.(\d{{10}})\.|[\w-]+\.)?(?:parquet|json))")
_HAS_VECTOR = re.compile(rb'"deletionVector"\s*:\s*\{').search
_FEATURES = frozenset(
    {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
    | {"typeWidening", "typeWidening-preview", "variantType", "variantType-preview"}
)
_ANY_ACTIONS_UP_TO = 100_000
_LONGEST_PREFIX = 3  # of the random folders that a table may have in place of its partitions'


def latest_versions(
    access: Access, inside: list[Found], where: str, limits: Limits
) -> tuple[list[Found], dict[str, tuple[Found, DeltaFile]]]:
    """A folder's files, with only the live ones of each table. And for those, by location, their table and its word."""
    logged: dict[str, tuple[Found, DeltaFile]] = {}
    tables = {found[1] for file in inside if _LOG in (path := file.below or "") and (found := _TABLE_OF(path))}
    for table in sorted(tables):
        own = {path.removeprefix(table): file for file in inside if (path := file.below or "").startswith(table)}
        inside = [file for file in inside if not (path := file.below or "").startswith(table) or path == "README.md"]
        if not own:  # It lies in another table's folder.
            continue
        for path, entry in _Log(access, own, where + table, limits).live_files().items():
            # A column named `split` chooses the split, whether or not the folders are named for it.
            splits = [value for name, value in entry.partition.items() if name.lower() == "split"]
            marked = f"split={quote(str(splits[0]), safe='')}/" if splits and "split=" not in path.lower() else ""
            inside.append(own[path]._replace(below=table + marked + path))
            logged[own[path].location] = Found(where + table, None, table), entry
    return inside, logged


class _Log:
    def __init__(self, access: Access, files: dict[str, Found], name: str, limits: Limits) -> None:
        self._access, self._files, self._name, self._limits = access, files, name, limits
        self._deltalake = require("deltalake", "delta", "reading a Delta table")
        self._arrow = require("pyarrow", "delta", "reading a Delta table")
        self._has_vectors = False

    def live_files(self) -> dict[str, DeltaFile]:
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, _LOG, "_sidecars").mkdir(parents=True)
                sidecars = for_each(lambda path: self._copy(path, folder), self._needed())
                if any(for_each(lambda path: self._copy(path, folder), set().union(*sidecars))):
                    raise ValueError("a checkpoint's sidecar names another")
                return self._replayed(self._deltalake.DeltaTable(folder))
        except (LoaderError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # Its errors have no common class, and a panic is no Exception.
            reason = str(error).partition("\n")[0]
            if reason.startswith("Forked process"):
                raise LoaderError(
                    f"{self._name} is a Delta table, and deltalake does not survive a fork: call read() before the "
                    "fork, or start this process with the 'spawn' or 'forkserver' method"
                ) from None
            raise self._bad(f"whose log cannot be read ({reason:.300}): restore the log") from None

    def _needed(self) -> list[str]:
        """The latest checkpoint that has all its parts, and what follows it."""
        entries = list(filter(None, map(_ENTRY.fullmatch, self._files)))
        parts = Counter((entry[1], int(entry[3] or 1)) for entry in entries if entry[2])
        first = max((version for (version, count), found in parts.items() if found >= count), default="")
        return [entry[0] for entry in entries if entry[1] > first or (entry[1] == first and entry[2])]

    def _copy(self, path: str, folder: str) -> set[str]:
        """Checks what `deltalake` does not, and returns the sidecars that a checkpoint names."""
        with closing(self._open(path)) as file, open(copy := Path(folder, path), "wb") as written:
            written.writelines(file.pieces())
        if path.endswith(".json"):
            if not (data := copy.read_bytes()).strip():
                raise ValueError(f"{path} is empty")
            if _HAS_VECTOR(data):
                self._has_vectors = True
            sidecars = [json.loads(line).get("sidecar") for line in data.splitlines() if b'"sidecar"' in line]
        else:
            with closing(File(self._access, str(copy))) as file:
                file.name = self._name + path
                sidecars = list(self._sidecars_in(file))
        names = {sidecar["path"] for sidecar in sidecars if sidecar}
        if odd := [name for name in names if not re.fullmatch(r"[\w.-]+\.parquet", name)]:
            raise self._bad(f"with a checkpoint in {redact(odd[0])}, outside of its log: export it to Parquet")
        return {f"{_LOG}_sidecars/{name}" for name in names}

    def _sidecars_in(self, checkpoint: File) -> Iterator[Any]:
        """All of it is decoded here, within the limits, since `deltalake` has none."""
        reader = ParquetReader(checkpoint, Options(limits=self._limits))
        if sum(reader.counts) > max(_ANY_ACTIONS_UP_TO, checkpoint.size()):
            raise ValueError(f"{checkpoint.name} claims more actions than it has bytes")
        for group in range(len(reader.counts)):
            for batch in reader.batches(group):
                if "sidecar" in reader.fields:
                    yield from batch.column("sidecar").drop_null().to_pylist()

    def _replayed(self, table: Any) -> dict[str, DeltaFile]:
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
        unknown = {*(table.protocol().reader_features or ())} - _FEATURES
        if unknown or mapping not in ("none", "name"):
            feature = min(unknown, default=f"column mapping by {mapping}")
            raise self._bad(f"that needs the reader feature {feature}, which is not supported: export it to Parquet")
        fields = self._arrow.schema(table.schema().to_arrow())
        schema, stored = (
            self._arrow.schema([self._field(each, physical) for each in fields])
            for physical in (False, mapping == "name")
        )
        added = self._arrow.table(table.get_add_actions())
        if self._has_vectors and "deletion_vector" not in added.column_names:
            raise ValueError("it has deletion vectors, but its protocol does not say so")
        wanted = [name for name in ("path", "partition", "deletion_vector") if name in added.column_names]
        actions = {unquote(action["path"]): action for action in added.select(wanted).to_pylist()}
        if len(actions) < len(added):
            raise ValueError("it adds a file twice")
        for path in actions:
            self._check_present(path)
        marked = {path: how for path, action in actions.items() if (how := action.get("deletion_vector"))}
        vectors = dict(zip(marked, for_each(self._vector, marked.values()), strict=True))
        return {
            path: DeltaFile(schema, stored, action.get("partition") or {}, *vectors.get(path, ()))
            for path, action in actions.items()
        }

    def _field(self, field: Any, physical: bool) -> Any:
        """It may be null at any depth, as a file's own fields may. `physical`: with the names that the files use."""
        arrow, kind = self._arrow, field.type
        if arrow.types.is_struct(kind):
            kind = arrow.struct([self._field(each, physical) for each in kind])
        elif arrow.types.is_map(kind):
            kind = arrow.map_(self._field(kind.key_field, physical).type, self._field(kind.item_field, physical).type)
        elif arrow.types.is_list(kind):
            kind = arrow.list_(self._field(kind.value_field, physical))
        name = (field.metadata or {}).get(b"delta.columnMapping.physicalName") if physical else None
        return arrow.field(name or field.name, kind)

    def _vector(self, how: dict[str, Any]) -> tuple[bytes, int]:
        """A file of vectors has each one's length before it, and its checksum after it."""
        place, size = how["pathOrInlineDv"], how["sizeInBytes"]
        if size <= 0:
            raise ValueError("a deletion vector is empty")
        if how["storageType"] == "i":
            return from_z85(place)[:size], how["cardinality"]
        if how["storageType"] != "u":
            raise self._bad(f"with a deletion vector outside of its folder, in {redact(place)}: export it to Parquet")
        path = f"{place[:-20]}/deletion_vector_{uuid.UUID(bytes=from_z85(place[-20:]))}.bin".lstrip("/")
        with closing(self._open(path)) as file:
            data = file.range(start := (how["offset"] or 1) + 4, start + size + 4)
        if zlib.crc32(data[:size]).to_bytes(4, "big") != data[size:]:
            raise ValueError(f"a checksum in {path} is wrong")
        return data[:size], how["cardinality"]

    def _open(self, path: str) -> File:
        self._check_present(path)
        return File(self._access, self._files[path].location)

    def _check_present(self, path: str) -> None:
        if path not in self._files:
            raise self._bad(f"whose log names {redact(path)}, but its folder has no such file: copy the whole table")

    def _bad(self, problem: str) -> FormatError:
        return FormatError(f"{self._name} is a Delta table {problem}", self._name)


def refuse_parts_of_tables(access: Access, files: Sequence[Found]) -> None:
    """For Parquet files that a glob matched, or that lie in a folder that was named."""
    first: dict[str, Found] = {}  # for each set of folders that differ only in their partitions
    for file in files:
        first.setdefault(re.sub(r"/[^/]*=[^/]*(?=/)", "", path_shown(file.location)).rpartition("/")[0], file)
    folders = {folder: file for file in first.values() for folder in _possible_tables(file)}
    for (name, archive), found in zip(folders, for_each(lambda each: _has_log(access, *each), folders), strict=True):
        if found:
            raise ValueError(
                f"{redact(folders[name, archive].location)} is a file of a Delta table, and may hold rows that were "
                f"removed. Name the table's folder, {redact(name + archive)}, or else give a list of the files"
            )


def _possible_tables(file: Found) -> Iterator[tuple[str, str]]:
    """The folders above it that have not been listed whole, each with what follows it in a chained URL."""
    name, _ = split_archive(file.location)
    archive, below = file.location.removeprefix(name), (file.below or "").count("/") + bool(file.below)
    if (path := local_path(name)) is not None:
        name = Path(os.path.abspath(path)).as_posix()
    elif scheme_of(links_of(name)[-1]) in HTTP:
        return
    while (folder := name.rpartition("/")[0]) and not (folder.endswith(":/") and not archive):
        if (below := below - 1) < 0:
            yield f"{folder}/", archive
        name, last = folder, folder.rpartition("/")[2]
        if not last or not ("=" in last or last[0] == "_" or len(last) <= _LONGEST_PREFIX):
            return


def _has_log(access: Access, folder: str, archive: str) -> bool:
    if not archive and not scheme_of(folder):
        return os.path.isdir(folder + _LOG)
    with suppress(FetchError):  # A policy may allow only the files that were named.
        return bool(access.list(folder + _LOG + archive))
    return False
