"""Which files of a dataset's folder make a split, by the conventions of the Hugging Face Hub and TFDS. No I/O."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from aioloader.errors import FetchError
from aioloader.extras import require
from aioloader.formats.registry import extension_of, format_named
from aioloader.log import log
from aioloader.storage import patterns
from aioloader.storage.addresses import redact
from aioloader.storage.listing import Found

_Files = dict[str, Found]  # by their paths
_Splits = dict[str, list[Found]]

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY_WORD = re.compile("train|val|dev|test")
_WORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_WORDS)})(?=[-._ 0-9/])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_TFDS_SHARD = re.compile(r"(.*/)?\w+-([\w-]+)\.tfrecord-\d{5,}-of-\d{5,}")
# A split of many files has parts, and a huge one is only partly there.
_CONVERTED = re.compile(r"([^/]+)/((?:partial-)?[\w.]+)(?:-part\d+)?/\d{4}\.parquet")
_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_NOT_DATA = frozenset({"config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip", "LICENSE"})
_CONFIG_KEYS = frozenset({"config_name", "data_files", "data_dir", "default", "description", "version"})
_MOST_SHOWN = 50
_MANY_FILES = 20_000
_NO_DIGITS = str.maketrans("123456789", "0" * 9)


class _DatasetConfig(NamedTuple):
    folder: str = ""  # with its closing slash
    globs: dict[str, list[str]] | None = None  # of each split; None: the files' names tell
    default: bool = False
    options: tuple[str, ...] = ()  # for the parsers of `datasets`


def choose_split(
    inside: list[Found], read_text: Callable[[Found], str], split: str | None, config: str | None
) -> list[Found]:
    """The files of that split and config. With neither, `inside` itself, and a warning if it joins several."""
    if not inside:
        return inside
    asked = split is not None or config is not None
    files = {file.below or "": file for file in (inside if asked else _samples(inside))}
    where = redact(inside[0].location.removesuffix(inside[0].below or ""))
    _refuse_script(files, where)
    if not asked:
        _warn_of_joining(files, read_text, where)
        return inside
    configs = _configs(files, read_text)
    name = _config_name(configs, config, where)
    chosen, what = configs[name], f"the config {name!r} of {where}" if len(configs) > 1 else where
    if chosen.options:
        log.warning("the README sets %s for %s, which read does not apply", _shown(chosen.options), what)
    splits = _splits(files, chosen, split, what)
    if len(splits) > 1:
        log.warning("%s has the splits %s, which are read as one: choose with split=", what, _shown(splits))
    return list(dict.fromkeys(file for each in splits.values() for file in each))


def _samples(inside: list[Found]) -> Iterable[Found]:
    """In a large folder, one file for all whose paths differ only in their digits. That is enough for a warning."""
    if len(inside) < _MANY_FILES:
        return inside
    shapes = "\0".join([file.below or "" for file in inside]).translate(_NO_DIGITS).split("\0")
    return dict(zip(shapes, inside, strict=False)).values()


def _shown(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    more = len(quoted) - _MOST_SHOWN
    return ", ".join(quoted[:_MOST_SHOWN]) + f" and {more:,} more" * (more > 0)


def _is_data(path: str) -> bool:
    return not path.endswith((".py", ".md")) and path.rpartition("/")[2] not in _NOT_DATA and "/__" not in f"/{path}"


def _refuse_script(files: _Files, where: str) -> None:
    if any(_is_data(path) and path != "requirements.txt" for path in files):
        return
    if script := next((path for path in files if path.endswith(".py") and "/" not in path), None):
        raise ValueError(
            f"{where} has no data files, only the loading script {script}, which is never run. "
            "The Hub may have a Parquet copy of it: read hf://datasets/ORG/NAME@~parquet"
        )


def _warn_of_joining(files: _Files, read_text: Callable[[Found], str], where: str) -> None:
    try:
        configs = _configs(files, read_text)
    except (ValueError, ImportError, FetchError):  # Nobody asked for the README, so its faults stop nothing.
        configs = {"default": _DatasetConfig()}
    if len(configs) > 1:
        log.warning(
            "%s has the configs %s, which are read as one: choose with config= and split=", where, _shown(configs)
        )
        return
    [only] = configs.values()
    names = list(only.globs or ()) or [
        name
        for name, each in _named_splits(_below(files, only.folder)).items()
        if any(format_named(extension_of(file.below or "")) for file in each)
    ]
    if len(names) > 1:
        log.warning("%s has the splits %s, which are read as one: choose with split=", where, _shown(names))


def _config_name(configs: dict[str, _DatasetConfig], asked: str | None, where: str) -> str:
    if asked is None:
        defaults = [name for name, each in configs.items() if each.default or name == "default" or len(configs) == 1]
        if len(defaults) != 1:
            raise ValueError(f"{where} has no single default config: pass config=, one of {_shown(configs)}")
        return defaults[0]
    if asked not in configs:
        raise ValueError(f"{where} has no config {asked!r}: its configs are {_shown(configs)}")
    return asked


def _splits(files: _Files, config: _DatasetConfig, asked: str | None, what: str) -> _Splits:
    """The one that is asked for, or else all."""
    named: _Splits = {}
    if not config.globs:
        below = _below(files, config.folder)
        named = _named_splits(below) or {"train": [file for path, file in below.items() if _is_data(path)]}
    names = list(config.globs or named)
    if asked is not None and asked not in names:
        raise ValueError(f"{what} has no split {asked!r}: its splits are {_shown(names)}")
    splits = {}
    for name in names if asked is None else [asked]:
        globs = config.globs[name] if config.globs else []
        splits[name] = named.get(name) or [file for glob in globs for file in _matching(files, glob, what)]
        if not splits[name]:
            place = _shown(globs or [f"{config.folder}**"])
            raise ValueError(f"the split {name!r} of {what} has no data files: nothing matches {place}")
    return splits


def _below(files: _Files, folder: str) -> _Files:
    return {path[len(folder) :]: file for path, file in files.items() if path.startswith(folder)} if folder else files


def _matching(files: _Files, glob: str, what: str) -> list[Found]:
    if glob in files:
        return [files[glob]]
    if not patterns.is_glob(glob):
        raise ValueError(f"the README names {redact(glob)} for {what}, but there is no such file")
    # Older READMEs have `**.csv` for `**/*.csv`.
    folder, steps = patterns.split_glob(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", glob))
    below = _below(files, folder)
    return [file for path, file in below.items() if patterns.matches(steps, path.split("/")) and _is_data(path)]


def _named_splits(files: _Files) -> _Splits:
    """By the first convention that any file follows. Empty if there is none."""
    splits: _Splits = defaultdict(list)
    if "dataset_dict.json" in files:  # `save_to_disk` made a folder for each
        for path, file in files.items():
            if "/" in path:
                splits[path.partition("/")[0]].append(file)
        return splits
    for path, file in files.items():
        if path.startswith("data/") and (shard := _SHARD.fullmatch(path)):
            splits[shard[1]].append(file)
        elif (
            "-of-" in path and (shard := _TFDS_SHARD.fullmatch(path)) and f"{shard[1] or ''}dataset_info.json" in files
        ):
            splits[shard[2]].append(file)
    if splits:
        return splits
    by_name: _Splits = defaultdict(list)
    in_folder = cache(_splits_in)
    for path in filter(_is_data, filter(_ANY_WORD.search, files)):
        folder, _, name = path.rpartition("/")
        for split in in_folder(f"{folder}/"):
            splits[split].append(files[path])
        for split in () if splits else _splits_in(name):
            by_name[split].append(files[path])
    return splits or by_name


def _splits_in(name: str) -> list[str]:
    return list(dict.fromkeys(_WORDS[word] for word in _WORD.findall(name)))


def _configs(files: _Files, read_text: Callable[[Found], str]) -> dict[str, _DatasetConfig]:
    if (readme := files.get("README.md")) and (declared := _declared(read_text(readme), redact(readme.location))):
        return declared
    return _converted(filter(_is_data, files)) or {"default": _DatasetConfig()}


def _converted(files: Iterable[str]) -> dict[str, _DatasetConfig]:
    """The configs of the Hub's own Parquet copy of a dataset, if these files are one."""
    paths: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path in files:
        if not (parts := _CONVERTED.fullmatch(path)):
            return {}
        paths[parts[1]].setdefault(parts[2], []).append(path)
    # Any two levels of folders may hold files that are named so.
    is_copy = any(_ANY_WORD.search(split) for splits in paths.values() for split in splits)
    return {name: _DatasetConfig(globs=splits) for name, splits in paths.items()} if is_copy else {}


def _declared(readme: str, name: str) -> dict[str, _DatasetConfig]:
    """The `configs` in the YAML that a README begins with."""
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
    raise ValueError(f"cannot read the configs in {name}: {reason}. Name the files with a glob instead")


def _config(entry: Any) -> _DatasetConfig:
    folder = posixpath.normpath(_text(entry.get("data_dir") or ".")).strip("/")
    globs: dict[str, list[str]] = defaultdict(list)
    for each in _listed(entry.get("data_files") or []):
        split, paths = (each["split"], each["path"]) if isinstance(each, dict) else ("train", each)
        globs[_text(split)] += [posixpath.normpath(f"{folder}/{_text(path)}") for path in _listed(paths)]
    options = tuple(str(key) for key in entry if key not in _CONFIG_KEYS)
    return _DatasetConfig(
        "" if folder == "." else f"{folder}/", dict(globs) or None, bool(entry.get("default")), options
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    """YAML makes a number of `2020`, and a date of `2020-01-01`."""
    if value is None or isinstance(value, list | dict):
        raise TypeError
    return str(value)
