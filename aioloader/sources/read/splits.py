"""Which files of a dataset's folder make a split, by the conventions of the Hugging Face Hub, TFDS and Hive. No I/O."""

import mimetypes
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from aioloader.checks import require
from aioloader.formats.registry import extension_of
from aioloader.storage import listing
from aioloader.storage.listing import Found, path_shown

# The splits that the names of folders and files stand for, such as `train/` or `reviews_dev.csv`.

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
WORD = re.compile(rf"(?<![^-._ 0-9/=])({'|'.join(WORDS)})(set|data|)(?![^-._ 0-9/])", re.IGNORECASE | re.ASCII)
_MAY_HAVE_WORD = re.compile("train|val|dev|test|ldout").search
_NO_LETTERS = re.compile(r"[-._ 0-9]")

# For each split, its paths, each with its beginning up to the name that has the split's word.
NamedSplits: TypeAlias = dict[str, dict[str, str]]


def words_in(name: str) -> list[str]:
    return [word.lower() for word, _ in WORD.findall(name)]


def splits_in(name: str) -> list[str]:
    return list(dict.fromkeys(WORDS[word] for word in words_in(name)))


def is_split_name(name: str) -> bool:
    """Whether it says nothing else, as `val2017` does and `test_tube` does not."""
    stem = name.partition(".")[0]
    return bool(WORD.fullmatch(stem.strip("-_ 0123456789"))) or name.lower().startswith("split=")


def split_folder(folders: list[str]) -> int | None:
    """Which of a path's folders tells its split. Only one does: `val/train/` holds pictures of trains."""
    telling = (at for test in (is_split_name, WORD.search) for at, name in enumerate(folders) if test(name))
    return next(telling, None)


def by_words(paths: Collection[str]) -> NamedSplits:
    """Folders decide before the names of files, unless they put everything into one split."""

    @cache
    def of_folder(folder: str) -> tuple[list[str], str]:
        at = split_folder(names := folder.split("/"))
        return ([], "") if at is None else (splits_in(names[at]), "/".join([*names[: at + 1], ""]))

    by_folder: NamedSplits = defaultdict(dict)
    by_name: NamedSplits = defaultdict(dict)
    at_top: NamedSplits = defaultdict(dict)
    for path in paths:
        if _MAY_HAVE_WORD(path.lower()):
            folder, _, name = path.rpartition("/")
            splits, place = of_folder(folder)
            for split in splits:
                by_folder[split][path] = place
            for split in splits_in(name):
                by_name[split][path] = path
                if not folder:
                    at_top[split][path] = path
    if not by_folder or (len(by_folder) == 1 < len(by_name) and are_splits(by_name, len(paths))):
        return dict(by_name)
    return {**at_top, **by_folder}


def are_splits(splits: NamedSplits, total: int) -> bool:
    """Whether the words are no accident: half of the files have one, or two names differ only in theirs."""
    return 2 * sum(map(len, splits.values())) >= total or differ_by_words(splits)


def differ_by_words(splits: NamedSplits) -> bool:
    rests = [{_NO_LETTERS.sub("", WORD.sub("", place)) for place in {*each.values()}} for each in splits.values()]
    return len(set().union(*rests)) < sum(map(len, rests))


# The configs that a dataset's card declares: the YAML at the top of its README.

_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_CONFIG_KEYS = frozenset({"config_name", "data_files", "data_dir", "default", "description", "version"})
# They concern speed, or conversions that `read` leaves to `types=`.
_NO_EFFECT = frozenset(
    {"batch_size", "block_size", "chunksize", "engine", "low_memory", "use_threads"}
    | {"features", "dtype", "keep_default_na", "na_filter", "drop_labels", "drop_metadata"}
)


class DatasetConfig(NamedTuple):
    folder: str = ""  # with its closing slash
    globs: dict[str, list[str]] | None = None  # of each split; None: the files' names tell
    default: bool = False
    options: Mapping[str, Any] = {}  # for the parsers of `datasets`


def declared_configs(readme: str, name: str) -> dict[str, DatasetConfig]:
    front = _FRONT_MATTER.match(readme)
    if front is None or "configs" not in front[1]:
        return {}
    yaml = require("yaml", "hub", "reading the configs in a dataset's README")
    try:
        card = yaml.safe_load(front[1])
        entries = card.get("configs") if isinstance(card, dict) else None
        return {_text(entry["config_name"]): _config(entry) for entry in entries or ()}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = f"its YAML is not valid ({getattr(error, 'problem', None) or error})"
    except (TypeError, LookupError, AttributeError):
        reason = "each needs a config_name, and its data_files must be paths, or a list of {split, path}"
    raise ValueError(f'cannot read the configs in {name}: {reason}. Name the files with a glob, or pass split="all"')


def parser_options(config: DatasetConfig, where: str) -> dict[str, Any]:
    """The fields of `Options` that say what the config's own options do."""
    found: dict[str, Any] = {}
    for key, value in config.options.items():
        match key, value:
            case "sep" | "delimiter", str() if len(delimiter := value.replace("\\t", "\t")) == 1:
                found["delimiter"] = delimiter
            case "encoding", str():
                found["encoding"] = value
            case "skiprows", int() if value >= 0:
                found["skip_rows"] = value
            case "column_names" | "names", [_, *_] if config.options.get("header") in (None, "infer"):
                found |= {"header": False, "names": tuple(map(str, value))}
            case "header", None | 0 if value is not False:
                found["header"] = value == 0
            case (_, None) | ("header", "infer") | ("quotechar", '"'):
                pass
            case _ if key not in _NO_EFFECT:
                raise ValueError(
                    f"the README of {where} sets {key}: {value!r:.80}, which read() cannot apply. "
                    "To read the files without the README's options, name them with a glob"
                )
    return found


def _config(entry: Any) -> DatasetConfig:
    folder = posixpath.normpath(_text(entry.get("data_dir") or ".")).strip("/")
    globs: dict[str, list[str]] = defaultdict(list)
    for each in _listed(entry.get("data_files") or []):
        split, paths = (each["split"], each["path"]) if isinstance(each, dict) else ("train", each)
        globs[_text(split)] += [posixpath.normpath(f"{folder}/{_text(path)}") for path in _listed(paths)]
    options = {str(key): value for key, value in entry.items() if key not in _CONFIG_KEYS}
    return DatasetConfig(
        "" if folder == "." else f"{folder}/", dict(globs) or None, bool(entry.get("default")), options
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    """YAML makes a number of `2020`, and a date of `2020-01-01`."""
    if value is None or isinstance(value, list | dict):
        raise TypeError
    return str(value)


# A folder, by its card, its layout and those names.

ALL = "all"

_Files = dict[str, Found]  # by their paths
_Splits = dict[str, list[Found]]

_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_TFDS_SHARD = re.compile(r"(.*/)?\w+-([\w-]+)\.tfrecord-\d{5,}-of-\d{5,}")
_HIVE = re.compile(r"(?:^|/)split=([^/]+)/", re.IGNORECASE)
# A split of many files has parts, and a huge one is only partly there.
_CONVERTED = re.compile(r"([^/]+)/((?:partial-)?[\w.]+)(?:-part\d+)?/\d{4}\.parquet")
_NOT_DATA = frozenset(
    {"config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip", "LICENSE"}
)
_HIDDEN = re.compile(r"(?!/|.*(?:\.\.|[{:\\]))(?:.*/)?\.[^/]").match  # and cannot lead out of the folder
_MORE_MEDIA = frozenset({"webp", "flac", "ogg", "mkv", "m4a"})
_MOST_SHOWN = 50
_MANY_FILES = 20_000
_NO_DIGITS = str.maketrans("123456789", "0" * 9)


class SeveralSplits(ValueError):
    pass


def is_media(path: str) -> bool:
    ending = path.rpartition(".")[2].lower()
    return ending in _MORE_MEDIA or mimetypes.types_map.get(f".{ending}", "").startswith(("image", "audio", "video"))


def is_data(path: str) -> bool:
    """As the Hub has it."""
    folder, _, name = path.rpartition("/")
    return not name.endswith((".py", ".md")) and name not in _NOT_DATA and "/__" not in f"/{folder}"


def folder_of(inside: list[Found]) -> str:
    return path_shown(inside[0].location).removesuffix(inside[0].below or "")


class DatasetFolder:
    """`counts` tells the paths that a split can have. A caller takes some of `chosen()`, and then calls `check`."""

    def __init__(
        self,
        inside: list[Found],
        read_text: Callable[[Found], str],
        split: str | None,
        config: str | None,
        counts: Callable[[str], bool],
        where: str | None = None,
    ) -> None:
        self.where = where or folder_of(inside)
        self._files = {file.below or "": file for file in inside}
        self._read_text = read_text
        self._split = split
        self._config = config
        self._counts = counts

    def chosen(self) -> list[Found]:
        if self._takes_everything:
            if len(configs := self.configs()) == 1 and (self._split or len(configs[0].globs or ()) == 1):
                self._check_present(configs[0], self._declared(configs[0], self._files), self.where)
            return list(self._files.values())
        return self.files_of(self._split)

    def files_of(self, split: str | None) -> list[Found]:
        config, what = self._one_config()
        splits = self._splits(config, split, what)
        if split == ALL and ALL not in splits:
            names = list(splits)
        elif split is None and len(splits) > 1:
            raise SeveralSplits(f'{what} has the splits {_shown(splits)}: choose one with split=, or pass split="all"')
        else:
            names = list(splits) if split is None else [_name_among(splits, split, what)]
        self._check_present(config, {name: splits[name] for name in names}, what)
        files = list(dict.fromkeys(file for name in names for file in splits[name]))
        if split is None or split in splits or split == ALL:
            return files
        return [file for file in files if split.lower() in words_in(file.below or "")] or files  # `dev`, and not `val`

    def _check_present(self, config: DatasetConfig, splits: _Splits, what: str) -> None:
        for name, files in splits.items():
            globs = config.globs[name] if config.globs else []
            for glob in globs:
                if glob not in self._files and not listing.is_glob(glob):
                    raise ValueError(f"the README names {path_shown(glob)} for {what}, but there is no such file")
            if not files:
                place = _shown(globs or [f"{config.folder}**"])
                raise ValueError(f"the split {name!r} of {what} has no data files: nothing matches {place}")

    def add_hidden(self, find: Callable[[str], list[Found]]) -> None:
        """A listing leaves out names that begin with a dot, so those that the README gives are looked up."""
        for config in self.configs():
            for glob in {glob for globs in (config.globs or {}).values() for glob in globs if _HIDDEN(glob)}:
                self._files |= {file.below or "": file for file in find(glob)}

    def configs(self) -> list[DatasetConfig]:
        """Those whose files are chosen."""
        if not self._takes_everything:
            return [self._one_config()[0]]
        try:
            return list(self._configs.values())
        except (ValueError, ImportError):  # split="all" is the way around a README that cannot be used.
            return []

    def named(self) -> set[str]:
        """The paths that the README gives for the chosen configs. Their names need not look like those of data."""
        splits = (self._declared(config, self._files) for config in self.configs())
        return {file.below or "" for each in splits for files in each.values() for file in files}

    def check(self, taken: list[Found]) -> None:
        """With no choice made, raises if these files are not all of one split."""
        if self._split is not None or self._config is not None:
            return
        config, _ = self._one_config()
        files = {path: file for file in _samples(taken) if self._counts(path := file.below or "")}
        splits = self._declared(config, files) or self._by_convention(_below(files, config.folder))
        declared = bool(config.globs or config.folder)
        if len(splits) < 2 and not config.globs:
            below = _below(files, config.folder)
            named = by_words(below)
            if len(named) > 1 and are_splits(named, len(below)):
                splits = {name: [] for name in named}
            elif held_out := [
                name for name in named if name != "train" and any(map(_is_top_split, named[name].values()))
            ]:
                splits, declared = {held_out[0]: [below[path] for path in named[held_out[0]]]}, True
            else:
                splits = {"train": list(below.values())}
        if len(splits) > 1:
            raise SeveralSplits(
                f'{self.where} has the splits {_shown(splits)}: choose one with split=, or pass split="all"'
            )
        [(name, own)] = splits.items()
        if declared and (others := files.keys() - {file.below for file in own}):
            raise SeveralSplits(
                f"{self.where} has the split {name!r}, and also files such as {min(others)}: pass split={name!r} or "
                'split="all", or name the files with a glob'
            )

    @cached_property
    def _takes_everything(self) -> bool:
        if self._config is not None or self._split not in (None, ALL):
            return False
        if self._split is None and len(self._configs) > 1:
            raise SeveralSplits(
                f"{self.where} has the configs {_shown(self._configs)}: choose with config= and split=, "
                'or pass split="all" for every file'
            )
        with suppress(ValueError, ImportError):  # A split may itself be called "all".
            config, _ = self._one_config()
            return self._split is None or ALL not in (config.globs or self._by_convention(self._files))
        return True

    @cached_property
    def _configs(self) -> dict[str, DatasetConfig]:
        readme = self._files.get("README.md")
        declared = declared_configs(self._read_text(readme), f"{self.where}README.md") if readme else {}
        return declared or _converted(filter(is_data, self._files)) or {"default": DatasetConfig()}

    def _one_config(self) -> tuple[DatasetConfig, str]:
        """And what messages call it."""
        configs, name = self._configs, self._config
        if name is None:
            defaults = [
                name for name, each in configs.items() if each.default or name == "default" or len(configs) == 1
            ]
            if len(defaults) != 1:
                raise ValueError(f"{self.where} has no single default config: pass config=, one of {_shown(configs)}")
            name = defaults[0]
        if name not in configs:
            raise ValueError(f"{self.where} has no config {name!r}: its configs are {_shown(configs)}")
        return configs[name], f"the config {name!r} of {self.where}" if len(configs) > 1 else self.where

    def _splits(self, config: DatasetConfig, asked: str | None, what: str) -> _Splits:
        files = _below(self._files, config.folder)
        if splits := self._declared(config, self._files) or self._by_convention(files):
            return splits
        named = by_words(counted := {path: file for path, file in files.items() if self._counts(path)})
        names = (place.rstrip("/").rpartition("/")[2] for each in named.values() for place in each.values())
        wanted = WORDS.get(str(asked).lower(), "")
        kinds = {extension_of(path) for paths in named.values() for path in paths}
        others = [path for path in counted.keys() - set().union(*named.values()) if extension_of(path) in kinds]
        plain = any(map(is_split_name, names))
        if named and (plain or are_splits(named, len(counted))):
            # A word inside a longer name may be chance. It leaves others out only if two names differ just in theirs.
            sure = plain or differ_by_words(named)
            unsure = [path for path in others if not sure or wanted in splits_in(path)]
            if not unsure:
                return {name: [files[path] for path in paths] for name, paths in named.items()}
            raise ValueError(
                f"it is unclear whether {min(unsure)} in {what} belongs to the split {asked!r}: "
                'name the files with a glob, or pass split="all"'
            )
        if paths := named.get(wanted):
            raise ValueError(
                f"few of the files in {what} have a split's word in their names, so it is unclear whether the split "
                f'{asked!r} is only those such as {min(paths)}: name the files with a glob, or pass split="all"'
            )
        return {"train": list(counted.values())}

    def _declared(self, config: DatasetConfig, files: _Files) -> _Splits:
        return {
            name: [file for glob in globs for file in self._matching(files, glob)]
            for name, globs in (config.globs or {}).items()
        }

    def _matching(self, files: _Files, glob: str) -> list[Found]:
        if glob in files or not listing.is_glob(glob):
            return [files[glob]] if glob in files else []
        # Older READMEs have `**.csv` for `**/*.csv`.
        folder, steps = listing.split_glob(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", glob))
        below = _below(files, folder).items()
        return [file for path, file in below if listing.matches(steps, path.split("/")) and self._counts(path)]

    def _by_convention(self, files: _Files) -> _Splits:
        """Those that a library's own layout shows, whatever they are called."""
        splits: _Splits = defaultdict(list)
        for path, file in files.items():
            top = (file.below or "").removesuffix(path)
            if "/" in path and f"{top}dataset_dict.json" in self._files:  # `save_to_disk` made a folder for each
                splits[path.partition("/")[0]].append(file)
            elif "=" in path and (column := _HIVE.search(path)):
                splits[unquote(column[1])].append(file)
            elif "-of-" not in path:
                continue
            elif shard := _SHARD.fullmatch(path):
                splits[shard[1]].append(file)
            elif (shard := _TFDS_SHARD.fullmatch(path)) and f"{top}{shard[1] or ''}dataset_info.json" in self._files:
                splits[shard[2]].append(file)
        return dict(splits)


def _name_among(splits: _Splits, asked: str, what: str) -> str:
    """`val` and `validation` stand for each other, where the folder has only one of them."""
    group = WORDS.get(str(asked).lower())
    names = [asked] if asked in splits else [name for name in splits if group and WORDS.get(name.lower()) == group]
    if len(names) != 1:
        raise ValueError(f"{what} has no split {asked!r}: its splits are {_shown(splits)}")
    return names[0]


def _is_top_split(place: str) -> bool:
    return "/" not in place[:-1] and is_split_name(place.rstrip("/")) and not is_media(place)


def _samples(files: list[Found]) -> Iterable[Found]:
    """In a large folder, one file for all whose paths differ only in their digits. That shows the same words."""
    if len(files) < _MANY_FILES:
        return files
    shapes = "\0".join([file.below or "" for file in files]).translate(_NO_DIGITS).split("\0")
    return dict(zip(shapes, files, strict=False)).values()


def _shown(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    more = len(quoted) - _MOST_SHOWN
    return ", ".join(quoted[:_MOST_SHOWN]) + f" and {more:,} more" * (more > 0)


def _below(files: _Files, folder: str) -> _Files:
    return {path[len(folder) :]: file for path, file in files.items() if path.startswith(folder)} if folder else files


def _converted(files: Iterable[str]) -> dict[str, DatasetConfig]:
    """The configs of the Hub's own Parquet copy of a dataset, if these files are one."""
    paths: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path in files:
        if not (parts := _CONVERTED.fullmatch(path)):
            return {}
        paths[parts[1]].setdefault(parts[2], []).append(path)
    # Any two levels of folders may hold files that are named so.
    is_copy = any(word in split for splits in paths.values() for split in splits for word in WORDS)
    return {name: DatasetConfig(globs=splits) for name, splits in paths.items()} if is_copy else {}
