"""The headers of a Parquet column's pages, which pyarrow does not show. They are in Thrift's compact protocol."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_DICTIONARY_PAGE = 2
# For each type of page, the field of the header that describes it, and the field of that which gives its encoding.
_DESCRIBED = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}
_DICTIONARY_ENCODINGS = (2, 8)
_HEADER_BYTES = 1 << 14  # with room for statistics
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
_DEEPEST = 3


class Page(NamedTuple):
    is_dictionary: bool
    uses_dictionary: bool
    size: int  # once decompressed
    values: int


def pages_of(read: Callable[[int, int], bytes | memoryview], start: int, stop: int) -> Iterator[Page]:
    """Of the column chunk from `start` to `stop`. Raises ValueError at a header that it does not understand."""
    while start < stop:
        try:
            header, length = _struct(read(start, min(stop, start + _HEADER_BYTES)), 0, _DEEPEST)
            described, encoding = _DESCRIBED[header[1]]
            size, stored, values = header[2], header[3], header[described][1]
            indices = header[described][encoding] in _DICTIONARY_ENCODINGS
            if min(size, stored, values) < 0:
                raise ValueError("a page has a negative size")
        except (LookupError, TypeError) as error:
            raise ValueError("a page's header is unusual") from error
        is_dictionary = header[1] == _DICTIONARY_PAGE
        yield Page(is_dictionary, indices and not is_dictionary, size, values)
        start += length + stored


def _struct(data: bytes | memoryview, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """Its integers and structs by field number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        (step, kind), at = divmod(data[at], 16), at + 1
        number += step
        if not step or kind not in (*_BOOLEANS, *_INTEGERS, _BINARY, _STRUCT) or not depth:
            raise ValueError("a page's header is unusual")
        if kind == _STRUCT:
            fields[number], at = _struct(data, at, depth - 1)
        elif kind in _INTEGERS:
            zigzag, at = _varint(data, at)
            fields[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif kind == _BINARY:
            at = sum(_varint(data, at))
    return fields, at + 1


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number does not end")
