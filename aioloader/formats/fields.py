"""The `types` option: converting the values of a record."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from aioloader.tensors.table import Column

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def _to_bool(value: Any) -> bool:
    truth = _TRUTHS.get(str(value).strip().lower())
    if truth is None:
        raise ValueError("it is neither true nor false")
    return truth


def _to_int(value: Any) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError("it is not a whole number")
    return int(value)


def convert(record: dict[str, Any], types: Mapping[str, Callable[[Any], Any]], *, cells: bool) -> str | None:
    """Converts in place, and returns the problem if there is one. `cells`: empty text stands for no value."""
    for column, kind in types.items():
        value = record.get(column)
        if value is None:
            continue
        if cells and not value.strip():
            record[column] = None
            continue
        try:
            record[column] = _to_int(value) if kind is int else _to_bool(value) if kind is bool else kind(value)
        except Exception as error:  # a user's function may raise anything at a value that it does not like
            name = getattr(kind, "__name__", "its type")
            return f"column {column!r} has {reprlib.repr(value)}, which does not convert to {name} ({error!s:.200})"
    return None


def convert_cells(cells: Sequence[str], kind: Callable[[Any], Any]) -> Column:
    """A column of text, converted as far as the first cell that does not convert."""
    if kind is int or kind is float:
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(kind, cells), np.int64 if kind is int else np.float64, len(cells))
    values: list[Any] = []
    with suppress(Exception):
        values.extend((_to_bool if kind is bool else kind)(cell) if cell.strip() else None for cell in cells)
    return values
