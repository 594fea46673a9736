"""The options `columns`, `types` and `arrays`: choosing and converting the values of a record."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.formats.base import Item, Options
from aioloader.tensors.table import Table

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_DECIMAL = re.compile(r"\s*[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,4})?\s*").fullmatch
_ROUNDED_FROM = 10**11  # Spreadsheets save such an integer as 1.23457E+11.
_MOST_DIGITS = 4300  # as for `int`
_EXACT_UP_TO = 2**53


def _to_bool(value: Any) -> bool:
    truth = _TRUTHS.get(str(value).strip().lower())
    if truth is None:
        raise ValueError("it is neither true nor false")
    return truth


def _to_int(value: Any) -> int:
    try:
        whole = int(value)
    except ValueError:
        if not isinstance(value, str) or len(value) > _MOST_DIGITS or not _DECIMAL(value):
            raise
        value = Decimal(value)
        if int(value.as_tuple().exponent) > 0 and value.copy_abs() >= _ROUNDED_FROM:
            raise ValueError("its last digits are not written, so it may have been rounded") from None
        whole = int(value)
    if type(value) is not str and whole != value and isinstance(value, Number):
        raise ValueError("it is not a whole number")
    return whole


def _prepared(value: Any, kind: Callable[[Any], Any]) -> Any:
    """Bytes are read as text for Python's own types, and `list` gives Python's own numbers."""
    if isinstance(value, bytes) and kind in (int, float, bool, str):
        return value.decode()
    if isinstance(value, np.ndarray) and kind in (list, tuple):
        return value.tolist()
    if isinstance(value, list) and value and isinstance(value[0], bytes) and kind in (np.array, np.asarray):
        return np.array(value, object)  # NumPy's own type for bytes drops the zeros at their end.
    return value


def converted(value: Any, kind: Callable[[Any], Any]) -> Any:
    return _to_int(value) if kind is int else _to_bool(value) if kind is bool else kind(value)


def convert(record: dict[str, Any], types: Mapping[str, Callable[[Any], Any]], *, cells: bool = False) -> str | None:
    """Converts in place, and returns the problem if there is one. `cells`: empty text stands for no value."""
    for column, kind in types.items():
        if (value := record.get(column)) is None:
            continue
        try:
            value = value if cells else _prepared(value, kind)
            record[column] = None if cells and not value.strip() else converted(value, kind)
        except Exception as error:  # a user's function may raise anything at a value that it does not like
            name = getattr(kind, "__name__", "its type")
            reason = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else f"{error!s:.200}"
            return f"column {column!r} has {reprlib.repr(value)}, which does not convert to {name} ({reason})"
    return None


def reshaped(record: Any, options: Options, not_a_dict: str) -> tuple[Any, str | None]:
    """Applies `columns` and `types` to a value of any kind. Also returns the problem, if there is one."""
    if not isinstance(record, dict):
        return record, None if options.columns is None else f"{not_a_dict}, so it has no columns"
    if options.columns is not None:
        try:
            record = {column: record[column] for column in options.columns}
        except KeyError as error:
            return record, f"there is no column {error}, only {[key for key in record if type(key) is str]!s:.500}"
    return record, convert(record, options.types)


def with_arrays(items: Sequence[Item]) -> Sequence[Item]:
    """Lists of numbers become NumPy arrays, in records whose file does not state their types."""
    if type(items) is Table:
        columns = items.columns.items()
        return Table({name: list(map(as_arrays, each)) if type(each) is list else each for name, each in columns})
    return list(map(as_arrays, items))


def as_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: as_arrays(item) for key, item in value.items()}
    if type(value) is not list:
        return value
    first: Any = value
    while type(first) is list and first:
        first = first[0]
    if type(first) in (int, float, bool):
        with suppress(ValueError):  # ragged
            array = np.array(value)
            if array.dtype.kind in "biu" or (array.dtype.kind == "f" and not _is_rounded(array, value)):
                return array
    return list(map(as_arrays, value))


def _is_rounded(array: NDArray[Any], value: list[Any]) -> bool:
    large = np.abs(array) >= _EXACT_UP_TO
    return bool(large.any()) and array[large].tolist() != np.array(value, object)[large].tolist()
