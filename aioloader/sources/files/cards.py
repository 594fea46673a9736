"""The configs that a dataset's card declares: the YAML at the top of its README. No I/O."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from aioloader.extras import require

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
