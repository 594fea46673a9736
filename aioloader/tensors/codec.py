"""Values, tensors included, as msgpack.

What msgpack lacks is an array that begins with a tag: an ext value of type 97 whose data is one of the names below.
No ext value holds another value, so decoding never recurses and one limit covers every kind of nesting.
"""

import io
from collections.abc import Callable, Mapping
from typing import Any, Protocol, overload

import msgpack
import numpy as np
import torch

from aioloader.errors import FormatError
from aioloader.tensors.extent import Readable, read_value
from aioloader.tensors.raw import Bytes, Raw, build_array, build_tensor, describe_array, describe_tensor

MAX_DEPTH = 200

_CODE = 97
_TUPLE, _INTEGER, _COMPLEX, _TENSOR, _ARRAY, _SCALAR = (
    msgpack.ExtType(_CODE, name) for name in (b"tupl", b"bint", b"cplx", b"tens", b"ndar", b"ndsc")
)
_PIECE = 1 << 30  # a msgpack bin holds less than 4 GiB
# The library allocates a list when it sees its header. Longer ones wait until their items are known to be there.
_TRUSTED_LENGTH = 256
_CONTAINERS = frozenset({list, tuple, dict})
_PLAIN_TYPES: dict[type, type] = {Mapping: dict, list: list, float: float, bytes: bytes, bytearray: bytes}


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


@overload
def dumps(value: Any, file: None = None) -> bytes: ...
@overload
def dumps(value: Any, file: Writable) -> None: ...
def dumps(value: Any, file: Writable | None = None) -> bytes | None:
    """`value` as msgpack bytes, which are returned, or written to the binary `file`.

    It takes numbers, text, bytes, None, lists, tuples, mappings, arrays and tensors. Any other type is a TypeError.
    """
    data: bytes = msgpack.packb(value, default=simplify, strict_types=True)
    if file is None:
        return data
    if isinstance(file, io.RawIOBase):
        rest = memoryview(data)
        while rest:
            if (written := file.write(rest)) is None:
                raise BlockingIOError("dumps needs a blocking file")
            rest = rest[written:]
    else:
        file.write(data)
    return None


def loads(data: Bytes | Readable, *, max_bytes: int | None = None, max_depth: int = MAX_DEPTH) -> Any:
    """The one value in `data`, or the next one of a binary file. It runs no code, so the data need not be trusted.

    Data that is damaged, longer than `max_bytes` or nested deeper than `max_depth` is a FormatError.
    """
    if isinstance(data, memoryview):
        data = data.cast("B") if data.c_contiguous and data.nbytes else data.tobytes()
    elif not isinstance(data, bytes | bytearray):
        if not hasattr(data, "read"):
            raise TypeError(f"loads takes bytes or a binary file, not {type(data).__name__}")
        data = read_value(data, max_bytes)
    if max_bytes is not None and len(data) > max_bytes:
        raise FormatError(f"the value is larger than max_bytes={max_bytes}")
    try:
        return unpack(data, _TRUSTED_LENGTH, max_depth)
    except FormatError:
        _check_complete(data, max_depth)
    return unpack(data, len(data), max_depth)


def too_deep(max_depth: int) -> str:
    return f"the value nests over the limit of {min(max_depth, 1024)}: raise max_depth= (up to 1024) if that is right"


def simplify(value: Any) -> Any:
    # NumPy comes first because some of its scalars are also floats, strings or bytes.
    if isinstance(value, np.generic):
        return _tagged(_SCALAR, describe_array(np.asarray(value)))
    if isinstance(value, np.ndarray):
        return _tagged(_ARRAY, describe_array(value))
    if isinstance(value, torch.Tensor):
        return _tagged(_TENSOR, describe_tensor(value))
    if isinstance(value, tuple):
        return [_TUPLE, *value]
    if isinstance(value, int):
        number = int.__index__(value)
        if -(2**63) <= number < 2**64:
            return number
        return [_INTEGER, number.to_bytes(number.bit_length() // 8 + 1, signed=True)]
    if isinstance(value, complex):
        return [_COMPLEX, value.real, value.imag]
    if isinstance(value, str):
        return str.__str__(value)  # str() of an enum member is its name
    for kind, plain in _PLAIN_TYPES.items():
        if isinstance(value, kind):
            return plain(value)
    name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    raise TypeError(f"cannot encode a value of type {name}: use numbers, text, bytes, lists, dicts, arrays or tensors")


def _tagged(tag: Any, raw: Raw) -> list[Any]:
    return [tag, raw.dtype, raw.shape, *(raw.data[at : at + _PIECE] for at in range(0, len(raw.data), _PIECE))]


def _build_integer(data: bytes) -> int:
    if not isinstance(data, bytes):
        raise ValueError("a big integer is not bytes")
    return int.from_bytes(data, signed=True)


_BUILDERS: dict[Any, Callable[[list[Any]], Any]] = {
    _TUPLE: tuple,
    _INTEGER: lambda parts: _build_integer(*parts),
    _COMPLEX: lambda parts: complex(*parts),
    _TENSOR: lambda parts: build_tensor(parts[0], parts[1], parts[2:]),
    _ARRAY: lambda parts: build_array(parts[0], parts[1], parts[2:]),
    _SCALAR: lambda parts: build_array(parts[0], [], parts[2:])[()],
}


def plain_ext(code: int, data: bytes) -> Any:
    return msgpack.ExtType._make((code, data))  # the constructor refuses the negative, reserved codes


def unpack(data: Bytes, max_length: int, max_depth: int, on_ext: Callable[[int, bytes], Any] = plain_ext) -> Any:
    containers = 0

    def on_map(pairs: dict[Any, Any]) -> Any:
        nonlocal containers
        containers += 1
        return pairs

    def on_list(items: list[Any]) -> Any:
        nonlocal containers
        containers += 1
        if items and type(items[0]) is msgpack.ExtType and (build := _BUILDERS.get(items[0])):
            return build(items[1:])
        return items

    try:
        value = msgpack.unpackb(
            data, strict_map_key=False, ext_hook=on_ext, list_hook=on_list, object_hook=on_map, max_array_len=max_length
        )
    except MemoryError:
        raise
    except Exception as error:  # NumPy and torch refuse a bad description with errors of many types
        raise FormatError(f"the value is corrupt: {str(error)[:200] or type(error).__name__}") from None
    if containers > max_depth and _deeper_than(value, max_depth):
        raise FormatError(too_deep(max_depth))
    return value


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(limit):
        if not level:
            break
        level = [
            child
            for parent in level
            for child in ((*parent, *parent.values()) if type(parent) is dict else parent)
            if type(child) in _CONTAINERS
        ]
    return bool(level)


def _check_complete(data: Bytes, max_depth: int) -> None:
    """Walks over the value without building any of it."""
    scanner = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    scanner.feed(data)
    try:
        scanner.skip()
    except msgpack.OutOfData:
        raise FormatError(f"the value is truncated after {len(data)} bytes", offset=len(data)) from None
    except msgpack.StackError:
        raise FormatError(too_deep(max_depth)) from None
    except ValueError:
        raise FormatError("the value is corrupt: it is not msgpack") from None
    if (end := scanner.tell()) < len(data):
        raise FormatError(f"{len(data) - end} trailing bytes follow the value", offset=end) from None
