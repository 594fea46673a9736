"""The `types` option: converting the values of a record."""

import json
import re
import reprlib
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.tensors.table import Column

# The quickest JSON parser at hand. It refuses some of what `json.loads` takes, and makes floats of long integers.

__all__ = ["number_array", "quick_load", "without_escapes"]

try:
    from orjson import loads as quick_load
except ImportError:  # It does not build for free-threaded Python.

    def quick_load(text: bytes | bytearray) -> Any:  # type: ignore[misc]
        return json.loads(text.decode())


def number_array(values: list[Any], kind: type) -> NDArray[Any] | None:
    """Of int64 or float64. None if a value does not fit: unlike NumPy, it parses no text and drops no fraction."""
    numbers = np.empty(len(values), np.int64 if kind is int else np.float64)
    try:
        struct.pack_into(f"{len(values)}{'q' if kind is int else 'd'}", numbers.data, 0, *values)
    except (struct.error, OverflowError):
        return None
    return numbers


def without_escapes(text: bytes) -> bytes:
    """As long as `text`, but every quote in it opens or closes a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


# The `types` option: converting the values of a record.

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_DECIMAL = re.compile(r"\s*[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,4})?\s*").fullmatch
_ROUNDED_FROM = 10**11  # Spreadsheets save such an integer as 1.23457E+11.
_MOST_DIGITS = 4300  # as for `int`
_MINUS_ZERO = re.compile(rb"-0(?![.eE\d])").search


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
        if (numbers := _json_numbers(cells, kind)) is not None:
            return numbers
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(kind, cells), np.int64 if kind is int else np.float64, len(cells))
    values: list[Any] = []
    function = _to_int if kind is int else _to_bool if kind is bool else kind
    with suppress(Exception):
        values.extend(function(cell) if cell.strip() else None for cell in cells)
    return values


def _json_numbers(cells: Sequence[str], kind: type) -> Column | None:
    """Most numbers are spelt as in JSON, and one call parses those several times as quickly as a call for each."""
    with suppress(ValueError, RecursionError):
        text = f"[{','.join(cells)}]".encode()
        # True and false would pass for numbers, and JSON's -0 is an integer, which has no sign.
        if b"u" not in text and b"l" not in text and not _MINUS_ZERO(text):
            values = quick_load(text)
            return number_array(values, kind) if len(values) == len(cells) else None
    return None
