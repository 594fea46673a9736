"""The quickest JSON parser at hand. It refuses some of what `json.loads` takes, and makes floats of long integers."""

import json
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
