"""Hive partitions: folders such as `year=2020` are columns of the files below them. No I/O."""

import re
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

from aioloader.formats.base import Item, Options
from aioloader.formats.fields import convert
from aioloader.storage.listing import Found, path_shown
from aioloader.tensors.table import Table

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch


def partitions_of(files: Sequence[Found], names: list[str], options: Options) -> dict[int, dict[str, Any]]:
    """The columns of each file that has any, by its number.

    A folder that every pattern names, such as `runs/lr=0.1/`, only says where the dataset is, unless it is asked for.
    """
    if not any("=" in file.location for file in files):
        return {}
    written = set.intersection(*({*path_shown(name).split("/")} for name in names))
    asked = {*(options.columns or ()), *options.types}
    found = {}
    for number, file in enumerate(files):
        if pairs := _pairs(file, written, asked):
            found[number] = pairs
    # As text, `zip=01234` keeps its zero.
    texts = {key for pairs in found.values() for key, text in pairs.items() if text and not _INTEGER(text)}
    for number, pairs in found.items():
        for key in pairs.keys() - texts - options.types.keys():
            pairs[key] = int(pairs[key]) if pairs[key] else None
        if problem := convert(pairs, options.types, cells=True):
            raise ValueError(f"in the folders of {path_shown(files[number].location)}, {problem}")
    return found


def _pairs(file: Found, written: set[str], asked: Collection[str]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    below = None if file.below is None else file.below.split("/")[:-1]
    for folder in [*path_shown(file.location).split("/")[: -1 - len(below or ())], *(below or ())]:
        key, sign, text = map(unquote, folder.partition("="))
        if key and sign and (key in asked or folder in (below or ()) or folder not in written):
            pairs[key] = None if text == _NULL else text
    return pairs


def with_partition(items: Sequence[Item], partition: dict[str, Any], columns: Sequence[str] | None) -> Sequence[Item]:
    """A record's own field wins over its folder's."""

    def joined(own: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
        fields = own | {key: value for key, value in added.items() if key not in own}
        return fields if columns is None else {key: fields[key] for key in fields if key in columns or key[:2] == "__"}

    if type(items) is Table:
        return Table(joined(items.columns, {key: [value] * len(items) for key, value in partition.items()}))
    return [joined(item, partition) if type(item) is dict else item for item in items]
