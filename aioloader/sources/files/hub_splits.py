"""Which files of a dataset's folder make a split, by the conventions of the Hugging Face Hub, TFDS and Hive. No I/O."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from aioloader.formats.registry import extension_of
from aioloader.sources.files.cards import DatasetConfig, declared_configs
from aioloader.sources.files.split_names import (
    WORDS,
    are_splits,
    by_words,
    differ_by_words,
    is_split_name,
    splits_in,
    words_in,
)
from aioloader.storage import patterns
from aioloader.storage.listing import Found, path_shown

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
        for name in names:
            globs = config.globs[name] if config.globs else []
            for glob in globs:
                if glob not in self._files and not patterns.is_glob(glob):
                    raise ValueError(f"the README names {path_shown(glob)} for {what}, but there is no such file")
            if not splits[name]:
                place = _shown(globs or [f"{config.folder}**"])
                raise ValueError(f"the split {name!r} of {what} has no data files: nothing matches {place}")
        files = list(dict.fromkeys(file for name in names for file in splits[name]))
        if split is None or split in splits or split == ALL:
            return files
        return [file for file in files if split.lower() in words_in(file.below or "")] or files  # `dev`, and not `val`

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
        if glob in files or not patterns.is_glob(glob):
            return [files[glob]] if glob in files else []
        # Older READMEs have `**.csv` for `**/*.csv`.
        folder, steps = patterns.split_glob(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", glob))
        below = _below(files, folder).items()
        return [file for path, file in below if patterns.matches(steps, path.split("/")) and self._counts(path)]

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
