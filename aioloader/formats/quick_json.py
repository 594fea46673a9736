"""The quickest JSON parser at hand. It refuses some of what `json.loads` takes, and makes floats of long integers."""

import json
from typing import Any

__all__ = ["quick_load", "without_escapes"]

try:
    from orjson import loads as quick_load
except ImportError:  # It does not build for free-threaded Python.

    def quick_load(text: bytes | bytearray) -> Any:  # type: ignore[misc]
        return json.loads(text.decode())


def without_escapes(text: bytes) -> bytes:
    """As long as `text`, but every quote in it opens or closes a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
