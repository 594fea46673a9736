"""Which files `read` takes for a pattern: what a folder, an archive or a manifest holds that is data."""

import mimetypes
import os
import re
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from aioloader.formats.registry import extension_of, format_named
from aioloader.log import log
from aioloader.sources.files import manifests
from aioloader.sources.files.hub_splits import choose_split
from aioloader.storage.access import Access
from aioloader.storage.addresses import inner_name, redact, scheme_of
from aioloader.storage.file import File
from aioloader.storage.listing import Found, find, path_shown

_LARGEST_MANIFEST = 256 << 20
# Caches and conversions in these formats often lie beside the files that they were made from.
_DERIVED = ("arrow", "mds", "tfrecord")
_DESCRIBES_DATASET = re.compile(r"(?:^|/)(?:dataset_(?:infos?|dict)|features)\.json$").search
_MAY_DESCRIBE = re.compile(r"(?:^|/)(?:index|state|manifest|meta(?:data)?|config|info|[^/]*stats|sizes)\.json$").search
_MDS_COMPRESSION = re.compile(r"\.mds\.(?:br|bz2|gz|snappy|xz|zstd?)(?=$|::|\?)")
_NOTES = frozenset({"", "md", "txt", "rst", "pdf", "html", "yaml", "yml", "toml", "py", "sh", "ipynb", "log", "crc"})
_INDEXES = frozenset({"idx", "index", "lock", "md5", "sha256", "cff", "bib"})


def extension(location: str) -> str:
    return extension_of(inner_name(redact(location)))


def _is_zip(file: Found) -> bool:
    return ".zip" in file.location.lower() and extension(file.location) == "zip"


@dataclass(frozen=True)
class DataFinder:
    access: Access
    format: str | None
    split: str | None = None
    config: str | None = None

    def find(self, names: list[str]) -> list[Found]:
        found = find(self.access, names, self._in_folder)
        named = [file for file in found if file.below is None and not _is_zip(file)]
        if named and (self.split or self.config):
            raise ValueError("split= and config= choose among the files of a folder: name the dataset's folder")
        if named and not scheme_of(named[0].location):
            _warn_of_delta(named[0].location)
        if len(found) == len(named) == 1 and (shards := self._of_manifest(found[0])):
            return shards
        return _without_copies([each for file in found for each in self._unpacked(file)])

    def _unpacked(self, file: Found) -> list[Found]:
        if not _is_zip(file):
            return [file]
        finder = self if file.below is None else replace(self, split=None, config=None)
        return find(self.access, [f"zip://::{file.location}"], finder._in_folder)

    def _of_manifest(self, file: Found) -> list[Found]:
        """To name the manifest itself is the only way over HTTP, which has no listings."""
        name = path_shown(file.location).rpartition("/")[2]
        if name not in manifests.NAMES or self.format == "jsonl":
            return []
        shards = manifests.listed_in(self._read(file), redact(file.location))
        before, _, after = file.location.rpartition(name)
        return [Found(before + names[-1] + after) for names in shards or ()]

    def _read(self, file: Found) -> bytes:
        with closing(File(self.access, file.location)) as opened:
            return opened.range(0, min(opened.size(), _LARGEST_MANIFEST))

    def _in_folder(self, inside: list[Found]) -> list[Found]:
        if not inside:
            return inside
        where = path_shown(inside[0].location).removesuffix(inside[0].below or "")
        inside = choose_split(inside, lambda file: self._read(file).decode(errors="replace"), self.split, self.config)
        files = {file.below or "": file for file in inside}
        listed, folders = manifests.data_files(list(files), lambda path: self._read(files[path]), where)
        if len(folders) > 1 and "dataset_dict.json" in files:
            raise ValueError(f"{where} has the splits {[each[:-1] for each in folders]}: choose one with split=")
        # Spark and others keep unfinished and bookkeeping files under names that begin with `_`.
        rest = [path for path in files if "/_" not in f"/{path}" and not path.startswith(tuple(folders))]
        taken = self._of_one_format([*listed, *rest], where, must=not folders)
        passed = sorted(path for path in {*listed, *rest} - {*taken} if self._may_be_data(path))
        if passed and all(map(_MAY_DESCRIBE, taken)):
            raise ValueError(
                f"{where}{taken[0] if taken else ''} seems only to describe a dataset, whose files, such as "
                f"{passed[0]}, are in no format that is known. Name the files that hold the records, or pass format="
            )
        if passed:
            more = f" and {len(passed) - 3:,} more" * (len(passed) > 3)
            log.warning(
                "in %s, read() takes files such as %s, and passes over %s%s. Choose the files with a glob or a list",
                *(where, taken[0], ", ".join(passed[:3]), more),
            )
        return [files[path] for path in taken]

    def _of_one_format(self, paths: list[str], where: str, must: bool) -> list[str]:
        """A folder of shards often also has a README, or a .json that describes them."""
        kinds: dict[str | None, list[str]] = defaultdict(list)
        for path in paths:
            if not _DESCRIBES_DATASET(path):
                ending = extension_of(path)
                kinds[ending if ending in ("json", "zip") else format_named(ending)].append(path)
        unknown, documents, archives = (kinds.pop(kind, []) for kind in (None, "json", "zip"))
        if self.format is not None:
            own = kinds[self.format] + (documents if self.format == "jsonl" else [])
            return own or archives or unknown + documents + [path for each in kinds.values() for path in each]
        found = {kind: each for kind, each in kinds.items() if kind not in _DERIVED}
        records = [path for path in documents if not _MAY_DESCRIBE(path)]
        if not found and sum(map(len, kinds.values())) > len(records):
            found = kinds
        if len(found) > 1:
            shown = ", ".join(where + each[-1] for each in found.values())
            raise ValueError(f"the folder mixes formats ({shown}): choose with format= or a glob")
        if found or records:
            return next(iter(found.values()), documents)
        return archives or documents or (unknown if must else [])

    def _may_be_data(self, path: str) -> bool:
        """Images and sounds beside a table are what its rows name."""
        ending = extension_of(path)
        if _DESCRIBES_DATASET(path) or _MAY_DESCRIBE(path):
            return False
        if format_named(ending) or ending == "zip":
            return self.format is None
        media = mimetypes.types_map.get(f".{ending}", "").startswith(("image", "audio", "video"))
        is_note = ending in _NOTES and not path.rpartition("/")[2].startswith(("part", "shard"))
        return not (media or is_note or ending in _INDEXES or ending in ("webp", "flac", "ogg", "mkv", "m4a"))


def _without_copies(files: list[Found]) -> list[Found]:
    """MosaicML's reader unpacks each shard beside the compressed one. The plain one is read, since it has an index."""
    shards = {file.location: _MDS_COMPRESSION.sub(".mds", file.location) for file in files if ".mds" in file.location}
    chosen = {plain: plain if plain in shards else location for location, plain in shards.items()}
    copies = shards.keys() - chosen.values()
    return [file for file in files if file.location not in copies]


def _warn_of_delta(path: str) -> None:
    for folder in Path(os.path.abspath(path)).parents:
        if (folder / "_delta_log").is_dir():
            log.warning(
                "%s is a file of a Delta table, and may hold rows that were removed. Name the table's folder", path
            )
        if "=" not in folder.name and folder.name != "_delta_log":
            return
