"""The ready function for `map` after reading tar shards."""

from collections.abc import Mapping
from typing import Any

from aioloader.errors import FormatError
from aioloader.formats.base import Limits
from aioloader.formats.members import decode_field


def decode(record: Mapping[str, Any], *, max_bytes: int = Limits.max_record_bytes) -> dict[str, Any]:
    """A new record in which each field of bytes is decoded by its extension. Unknown ones, and pickles, stay bytes.

    Images become RGB uint8 tensors (3, H, W), `cls` an integer, `txt` text, `json` its value, `npy` an array.
    `max_bytes` bounds what one compressed field or image may expand to.
    """
    if not isinstance(record, Mapping):
        raise TypeError(f"decode takes a record, a dict of fields named by extension, not {type(record).__name__}")
    decoded = dict(record)
    for field, value in record.items():
        if isinstance(value, bytes | bytearray | memoryview) and isinstance(field, str):
            try:
                decoded[field] = decode_field(field, bytes(value), max_bytes)
            except (ImportError, MemoryError):
                raise
            except Exception as error:  # the decoders' libraries raise errors of every type for bad data
                shard = str(record.get("__url__", ""))
                where = [shard] * bool(shard) + ([f"key {record['__key__']!r}"] if "__key__" in record else [])
                raise FormatError(", ".join([*where, f"field {field!r}: {error}"]), shard) from error
    return decoded
