"""Which files `read` takes for a pattern: what a folder, an archive or a manifest holds that is data."""

import json
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from aioloader.errors import FetchError, FormatError
from aioloader.formats.base import Limits
from aioloader.formats.compression import SUFFIXES
from aioloader.formats.delta import DeltaFile
from aioloader.formats.registry import FORMATS, extension_of, format_named
from aioloader.sources.read.delta import latest_versions, refuse_parts_of_tables
from aioloader.sources.read.splits import (
    ALL,
    DatasetFolder,
    SeveralSplits,
    folder_of,
    is_data,
    is_media,
    parser_options,
)
from aioloader.storage.addresses import inner_name, redact
from aioloader.storage.file import Access, File
from aioloader.storage.listing import Found, find, path_shown

# Datasets in which a file of their own says which files hold the records. No I/O, apart from the `read` given.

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
            saved = (each.removeprefix(folder) for each in paths if each.startswith(folder))
            stale = [each for each in saved if each.partition("/")[2] == "state.json" and each not in splits]
            folders += [folder + each.removesuffix("state.json") for each in stale]  # An earlier save has left them.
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


# What the names of a folder's files show to be missing, or to be there twice.

_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,9})[-_]of[-_](\d{1,9})(?!\d)(.*)", re.DOTALL).fullmatch
_COMPRESSION = re.compile(rf"\.(?:{'|'.join(SUFFIXES)})$", re.IGNORECASE)
# The hash of an upload to the Hub, and what a browser or a file manager adds to the name of a copy.
_VERSION = re.compile(r"-[0-9a-f]{16}(?=\.)| ?\(\d+\)|(?: -)? [cC]opy(?: \d+)?")


def _set_of(path: str) -> tuple[str, ...] | None:
    return found.group(1, 3, 4) if "of" in path and (found := _NUMBERED(path)) else None


def check_shards(paths: list[str], where: str, beside: Iterable[str] = ()) -> None:
    """A set such as `train-00000-of-00004` may count from 0 or from 1, and may be spread over several folders.

    A README may choose only some of a set, whose others are then among the paths `beside` them.
    """
    chosen = set(filter(None, map(_set_of, paths)))
    paths = [*paths, *(path for path in (beside if chosen else ()) if _set_of(path) in chosen)]
    seen: dict[object, str] = {}
    sets: dict[tuple[str, str], list[tuple[str, str, str]]] = defaultdict(list)
    for path in sorted(set(paths)):
        plain = _COMPRESSION.sub("", path)
        if (other := seen.setdefault(plain, path)) != path and not plain.endswith(".mds"):  # One of those is chosen.
            raise _doubled(where, other, path)
        if "of" in path and (found := _NUMBERED(plain.rpartition("/")[2])):
            sets[found[1], _VERSION.sub("", found[4])].append((path, found[2], found[3]))
    for shards in sets.values():
        # Without leading zeros, it may be a name such as `best-10-of-2020`, unless half of the set is there.
        padded = any(total[0] == "0" or (number[0] == "0" and len(number) == len(total)) for _, number, total in shards)
        if padded or all(int(number) <= int(total) <= 2 * len(shards) for _, number, total in shards):
            _check_set([(path, int(number), int(total)) for path, number, total in shards], where)


def _check_set(shards: list[tuple[str, int, int]], where: str) -> None:
    in_folder: dict[str, tuple[str, int]] = {}
    seen: dict[tuple[str, int], str] = {}
    numbers: dict[int, Counter[int]] = defaultdict(Counter)
    for path, number, total in shards:
        folder = path.rpartition("/")[0]
        first, first_total = in_folder.setdefault(folder, (path, total))
        if (other := first if first_total != total else seen.setdefault((folder, number), path)) != path:
            raise _doubled(where, other, path)
        numbers[total][number] += 1
    for total, found in numbers.items():
        first_number, copies = int(0 not in found and total in found), max(found.values())
        missing = next(number for number in count(first_number) if found[number] < copies)
        if missing < first_number + total:
            folders = Counter(path.rpartition("/")[0] for path, _, own in shards if own == total)
            path = min((folders[path.rpartition("/")[0]], path) for path, _, own in shards if own == total)[1]
            raise FormatError(
                f"{where}{path} is one of {total:,} shards, but number {missing} is missing: copy the whole dataset, "
                "or name the files with a glob to read only those that are there",
                where + path,
            )


def _doubled(where: str, first: str, second: str) -> FormatError:
    return FormatError(
        f"{where}{first} and {second} seem to hold the same records: remove one, or name the files with a glob",
        where + second,
    )


# Choosing among a folder's files.

_LARGEST_MANIFEST = 256 << 20
_DESCRIBES_DATASET = re.compile(r"(?:^|/)(?:dataset_(?:infos?|dict)|features)\.json$").search
_MAY_DESCRIBE = re.compile(
    r"(?:^|/)_?(?:index|state|manifest|meta(?:data)?|config|info|[^/]*stats|sizes)\.json$"
).search
# Where Spark and others keep unfinished and bookkeeping files.
_BOOKKEEPING = re.compile(r"(?:^|/)_(?:temporary|delta_log|change_data|spark_metadata|checkpoints?|_pycache__)/").search
# What `datasets` leaves beside its shards after a `map`.
_IS_CACHE = re.compile(r"(?:^|/)cache-[0-9a-f]{16}[\w-]*\.arrow$").search
_MDS_COMPRESSION = re.compile(r"\.mds\.(?:br|bz2|gz|snappy|xz|zstd?)(?=$|::|\?)")
_NOTES = frozenset({"", "md", "txt", "rst", "pdf", "html", "yaml", "yml", "toml", "py", "sh", "ipynb", "log", "crc"})
_INDEXES = frozenset({"idx", "index", "lock", "md5", "sha256", "cff", "bib"})


def open_folder(
    access: Access, inside: list[Found], split: str | None, config: str | None, counts: Callable[[str], bool]
) -> DatasetFolder:
    return DatasetFolder(inside, partial(_text, access), split, config, counts)


def is_missing(error: FetchError) -> bool:
    """To those who may not list it, a bucket answers 403 for a key that is not there."""
    return error.status in (403, 404) or isinstance(error.__cause__, FileNotFoundError)


def is_sample(path: str) -> bool:
    """For `files`, which takes any kind."""
    return path not in ("README.md", "LICENSE")


def of_one_split(
    access: Access, split: str | None, config: str | None, counts: Callable[[str], bool], inside: list[Found]
) -> list[Found]:
    if not inside:
        return inside
    folder = open_folder(access, inside, split, config, counts)
    folder.check(files := folder.chosen())
    return files


def check_folders_only(files: list[Found], split: str | None, config: str | None) -> None:
    if (split not in (None, ALL) or config is not None) and any(file.below is None for file in files):
        raise ValueError("split= and config= choose among the files of a folder: name the dataset's folder")


def _read(access: Access, file: Found) -> bytes:
    with closing(File(access, file.location)) as opened:
        return opened.range(0, min(opened.size(), _LARGEST_MANIFEST))


def _text(access: Access, file: Found) -> str:
    return _read(access, file).decode(errors="replace")


def _may_hold_records(path: str) -> bool:
    """Images and sounds beside a table are what its rows name."""
    return is_data(path) and not is_media(path) and not _BOOKKEEPING(path)


def _is_set_apart(path: str) -> bool:
    return "/_" in f"/{path}" or bool(_IS_CACHE(path))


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
    limits: Limits = field(default_factory=Limits)
    logged: dict[str, tuple[Found, DeltaFile]] = field(default_factory=dict)  # as `latest_versions` gives them
    _cards: list[dict[str, Any]] = field(default_factory=list)  # the options for each folder or named file

    def find(self, names: list[str]) -> list[Found]:
        found = find(self.access, names, partial(self._in_folder, self.split, self.config))
        named = [file for file in found if file.below is None and not _is_zip(file)]
        check_folders_only(named, self.split, self.config)
        self._cards.extend([{}] * bool(named))
        written = set(names)
        matched = [file for file in found if file.location not in written and ".parquet" in file.location]
        refuse_parts_of_tables(self.access, [file for file in matched if file.location not in self.logged])
        if len(found) == len(named) == 1 and (shards := self._of_manifest(found[0])):
            return shards
        return _without_copies([each for file in found for each in self._unpacked(file)])

    def card_options(self) -> dict[str, Any]:
        """The fields of `Options` that the READMEs of what was found set."""
        if any(each != self._cards[0] for each in self._cards):
            raise ValueError(
                "a README sets options for only some of these files: read each folder or config by itself, "
                "or name the files with a glob to read them without those options"
            )
        return self._cards[0] if self._cards else {}

    def _unpacked(self, file: Found) -> list[Found]:
        if not _is_zip(file):
            return [file]

        def pick(inside: list[Found]) -> list[Found]:
            if file.below is not None:  # The choice was for the folder around it, unless it has splits itself.
                with suppress(SeveralSplits):
                    return self._in_folder(None, None, inside, archived=True)
            return self._in_folder(self.split, self.config, inside)

        return find(self.access, [f"zip://::{file.location}"], pick)

    def _of_manifest(self, file: Found) -> list[Found]:
        """To name the manifest itself is the only way over HTTP, which has no listings."""
        name = path_shown(file.location).rpartition("/")[2]
        if name not in NAMES or self.format == "jsonl":
            return []
        shards = listed_in(_read(self.access, file), path_shown(file.location), [])
        before, _, after = file.location.rpartition(name)
        check_shards([names[-1] for names in shards or ()], path_shown(before))
        return [Found(before + names[-1] + after) for names in shards or ()]

    def _in_folder(
        self, split: str | None, config: str | None, inside: list[Found], archived: bool = False
    ) -> list[Found]:
        if not inside:
            return inside
        _refuse_script(inside, where := folder_of(inside))
        inside, logged = latest_versions(self.access, inside, where, self.limits)
        if not inside:
            raise ValueError(f"{where} is a Delta table whose latest version has no rows")
        self.logged.update(logged)
        folder = DatasetFolder(inside, partial(_text, self.access), split, config, _may_hold_records, where)
        folder.add_hidden(partial(self._beside_readme, inside, where))
        files = {file.below or "": file for file in folder.chosen()}
        listed, folders = data_files(list(files), lambda path: _read(self.access, files[path]), where)
        named = folder.named() | {path for path, file in files.items() if file.location in logged}
        rest = [path for path in files if not path.startswith(tuple(folders))]
        rest = [path for path in rest if path in named or not _BOOKKEEPING(path)]
        visible = [path for path in rest if path in named or not _is_set_apart(path)]
        taken = self._of_one_format([*listed, *visible], named, where, must=not folders)
        if folders and not (taken or rest):
            raise ValueError(f"{where} has no records: its manifest lists no files")
        folder.check([files[path] for path in taken])
        self._check_rest(taken, sorted({*listed, *rest} - {*taken}), named, where)
        beside = [file.below or "" for file in inside] if named.issuperset(taken) else []
        check_shards([path for path in taken if files[path].location not in logged], where, beside)
        cards = [parser_options(each, where) for each in folder.configs()] or [{}]
        self._cards.extend(filter(None, cards) if archived else cards)
        return [files[path] for path in taken]

    def _beside_readme(self, inside: list[Found], where: str, glob: str) -> list[Found]:
        before, _, after = next(file.location for file in inside if file.below == "README.md").rpartition("README.md")
        with suppress(FileNotFoundError):
            found = find(self.access, [before + glob + after])
            return [file._replace(below=path_shown(file.location).removeprefix(where)) for file in found]
        return []

    def _of_one_format(self, paths: list[str], named: set[str], where: str, must: bool) -> list[str]:
        """A folder of shards often also has a README, or a .json that describes them."""
        kinds: dict[str | None, list[str]] = defaultdict(list)
        for path in paths:
            if path in named or not _DESCRIBES_DATASET(path):
                ending = extension_of(path)
                kinds[ending if ending in ("json", "zip") else format_named(ending)].append(path)
        unknown, documents, archives = (kinds.pop(kind, []) for kind in (None, "json", "zip"))
        if self.format is not None:
            own = kinds[self.format] + (documents if self.format == "jsonl" else [])
            return own or archives or unknown + documents + [path for each in kinds.values() for path in each]
        if kinds.keys() <= {"jsonl"} and not archives:  # Beside any other format, they may still describe it.
            kinds["jsonl"] += [path for path in documents if path in named]
            documents = [path for path in documents if path not in named]
        found = [*kinds.values(), [path for path in documents if not _MAY_DESCRIBE(path)], archives]
        if len(found := list(filter(None, found))) > 1:
            shown = ", ".join(max(each) for each in found)
            raise ValueError(f"{where} mixes formats ({shown}): choose with format=, or name the files with a glob")
        return found[0] if found else documents or (unknown if must else [])

    def _check_rest(self, taken: list[str], rest: list[str], named: set[str], where: str) -> None:
        """No file that may hold records is passed over, unless `format` leaves it out."""
        among_json = self.format is None and bool(taken) and extension_of(taken[0]) == "json"
        passed = [path for path in rest if self._may_be_data(path) or (among_json and _MAY_DESCRIBE(path))]
        if not passed:
            return
        if taken and named.isdisjoint(taken) and all(map(_MAY_DESCRIBE, taken)):
            raise ValueError(
                f"{where}{taken[0]} seems only to describe a dataset, whose files, such as {passed[0]}, are in no "
                "format that is known. Name the files that hold the records, or pass format="
            )
        shown = ", ".join(passed[:3]) + f" and {len(passed) - 3:,} more" * (len(passed) > 3)
        by_format = self.format is None and not any(map(_is_set_apart, passed))
        raise ValueError(
            f"it is unclear whether {shown} in {where} should be read{f' with {min(taken)}' if taken else ''}: "
            f"name the files with a glob{', or take all those of one kind with format=' * by_format}"
        )

    def _may_be_data(self, path: str) -> bool:
        ending, name = extension_of(path), path.rpartition("/")[2].lower()
        if _DESCRIBES_DATASET(path) or _MAY_DESCRIBE(path) or is_media(path) or ending in _INDEXES:
            return False
        if self.format is not None:  # as in `a.jsonl.lz4`
            return ending not in _NOTES and not {self.format, *FORMATS[self.format].aliases}.isdisjoint(
                name.split(".")[1:]
            )
        return ending not in _NOTES or name.startswith(("part", "shard"))


def _refuse_script(inside: list[Found], where: str) -> None:
    if any(is_data(file.below or "") and file.below != "requirements.txt" for file in inside):
        return
    for path in (file.below or "" for file in inside):
        if path.endswith(".py") and "/" not in path:
            raise ValueError(
                f"{where} has no data files, only the loading script {path}, which is never run. "
                "The Hub may have a Parquet copy of it: read hf://datasets/ORG/NAME@~parquet"
            )


def _without_copies(files: list[Found]) -> list[Found]:
    """MosaicML's reader unpacks each shard beside the compressed one. The plain one is read, since it has an index."""
    shards = {file.location: _MDS_COMPRESSION.sub(".mds", file.location) for file in files if ".mds" in file.location}
    chosen = {plain: plain if plain in shards else location for location, plain in shards.items()}
    copies = shards.keys() - chosen.values()
    return [file for file in files if file.location not in copies]
