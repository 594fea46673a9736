"""Values, tensors included, as msgpack.

What msgpack lacks is an array that begins with a tag: an ext value of type 97 whose data is one of the names below.
No ext value holds another value, so decoding never recurses and one limit covers every kind of nesting.
"""

import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, overload

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.errors import FormatError
from aioloader.tensors.buffers import tensor_of
from aioloader.tensors.jagged import from_parts

# A tensor or an array as plain data (its dtype, its shape and its bytes in row-major order), and back.
#
# Describing does not copy what is already dense and on the CPU. Rebuilding trusts nothing: the description must
# account for exactly the bytes given before anything is allocated, or it is a ValueError.

Bytes: TypeAlias = bytes | bytearray | memoryview

_MAX_DIMENSIONS = 64
_TORCH_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
# np.dtype takes a whole small language, of which we need only this.
_SIMPLE_DTYPE = re.compile(r"[<>|]([biufcSUV]\d{1,10}|[mM]8(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?)")


class Raw(NamedTuple):
    dtype: Any  # a name, or for a structured array, nested lists and maps of names
    shape: list[int]
    data: memoryview


def is_one_block(value: Any) -> bool:
    """Whether it is for `describe_array` or `describe_tensor`. `simplify` makes two tensors of a jagged one."""
    return isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.layout is not torch.jagged)


def describe_tensor(tensor: torch.Tensor) -> Raw:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("cannot encode a sparse or nested tensor, unless its layout is jagged: make it dense first")
    if tensor.is_quantized:
        raise TypeError(f"cannot encode a quantized tensor ({tensor.dtype}): call dequantize() or int_repr() first")
    if tensor.is_meta:
        raise TypeError("cannot encode a tensor on the meta device: it has no data")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return Raw(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), _tensor_bytes(dense))


def build_tensor(dtype: Any, shape: Any, pieces: Sequence[Bytes]) -> torch.Tensor:
    """A new tensor, whose bytes are those of `pieces` one after another."""
    element = _tensor_element(dtype, shape, pieces)
    tensor = torch.empty(shape, dtype=element, device="cpu")
    _fill(_tensor_bytes(tensor), pieces)
    return tensor


def view_tensor(dtype: Any, shape: Any, buffer: NDArray[np.uint8]) -> torch.Tensor:
    """A tensor in the memory of `buffer`."""
    element = _tensor_element(dtype, shape, [buffer.data])
    return tensor_of(buffer).view(element).view(shape) if buffer.size else torch.empty(shape, dtype=element)


def _tensor_element(dtype: Any, shape: Any, pieces: Sequence[Bytes]) -> torch.dtype:
    if not isinstance(dtype, str) or dtype not in _TORCH_DTYPES:
        raise ValueError(f"torch {torch.__version__} has no dtype {dtype!r:.40}")
    _check_size(shape, _TORCH_DTYPES[dtype].itemsize, pieces)
    return _TORCH_DTYPES[dtype]


def describe_array(array: NDArray[Any]) -> Raw:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("cannot encode a MaskedArray: give its data and its mask separately")
    if array.dtype.hasobject:
        raise TypeError(f"cannot encode an array of objects (dtype {array.dtype}): convert it with astype or tolist")
    return Raw(_describe_dtype(array.dtype), list(array.shape), _array_bytes(np.asarray(array, order="C")))


def build_array(dtype: Any, shape: Any, pieces: Sequence[Bytes]) -> NDArray[Any]:
    """A new array, whose bytes are those of `pieces` one after another."""
    element = _array_element(dtype, shape, pieces)
    array = np.empty(shape, element)
    _fill(_array_bytes(array), pieces)
    return array


def view_array(dtype: Any, shape: Any, buffer: NDArray[np.uint8]) -> NDArray[Any]:
    """An array in the memory of `buffer`."""
    element = _array_element(dtype, shape, [buffer.data])
    return buffer.view(element).reshape(shape) if buffer.size else np.empty(shape, element)


def _array_element(dtype: Any, shape: Any, pieces: Sequence[Bytes]) -> np.dtype[Any]:
    element = _build_dtype(dtype)
    # NumPy would widen an empty string type, and so allocate whatever the shape claims.
    if element.subdtype or (element.kind in "SU" and not element.itemsize):
        raise ValueError(f"no array has the dtype {element}")
    _check_size(shape, element.itemsize, pieces)
    return element


def _tensor_bytes(dense: torch.Tensor) -> memoryview:
    if not dense.numel():
        return memoryview(bytearray())
    # A contiguous tensor of one element may have any stride, which `view` refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def _array_bytes(dense: NDArray[Any]) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data if dense.nbytes else memoryview(bytearray())


def _check_size(shape: Any, itemsize: int, pieces: Sequence[Bytes]) -> None:
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(length) is int and 0 <= length < 2**63 for length in shape)
    ):
        raise ValueError("a shape is not a short list of lengths")
    needed, given = math.prod(shape) * itemsize, sum(map(len, pieces))
    if needed != given:
        raise ValueError(f"the shape {tuple(shape)} needs {needed} bytes, but there are {given}")


def _fill(target: memoryview, pieces: Sequence[Bytes]) -> None:
    at = 0
    for piece in pieces:
        target[at : at + len(piece)] = piece
        at += len(piece)


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_describe_dtype(dtype.base), list(dtype.shape)]
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [_describe_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) == 3 else None for field in fields],
            "itemsize": dtype.itemsize,
        }
    if not _SIMPLE_DTYPE.fullmatch(dtype.str) or np.dtype(dtype.str) != dtype:
        raise TypeError(f"cannot encode an array of dtype {dtype}")
    return dtype.str


def _build_dtype(description: Any) -> np.dtype[Any]:
    built: np.dtype[Any]
    match description:
        case str() if _SIMPLE_DTYPE.fullmatch(description):
            built = np.dtype(description)
        case [base, list(shape)]:
            built = np.dtype((_build_dtype(base), tuple(shape)))
        case {"names": list(), "formats": list(formats), "offsets": list(), "titles": list(), "itemsize": int()}:
            layout: Any = {key: description[key] for key in ("names", "offsets", "titles", "itemsize")}
            built = np.dtype(layout | {"formats": [_build_dtype(each) for each in formats]})
        case _:
            raise ValueError("an array has an unknown dtype")
    return built


# Reading one value from a file, and not a byte more, since a pipe cannot take any back. msgpack's `Unpacker` does that
# only with `read_size=1`, which took 50 times as long for a tensor of 1 MiB.

_READ_PIECE = 1 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class NoMoreValues(FormatError, EOFError):
    """The file ends where a value would begin."""


# By first byte: the width of its length, then the bytes and the values that follow, each as (fixed, per unit).
_NOTHING = (0, 0, 0, 0, 0)
_LAYOUTS = {
    **{0x80 + n: (0, 0, 0, 2 * n, 0) for n in range(16)},
    **{0x90 + n: (0, 0, 0, n, 0) for n in range(16)},
    **{0xA0 + n: (0, n, 0, 0, 0) for n in range(32)},
    **{first + n: (1 << n, 0, 1, 0, 0) for first in (0xC4, 0xD9) for n in range(3)},
    **{0xC7 + n: (1 << n, 1, 1, 0, 0) for n in range(3)},
    **{0xCA + n: (0, 4 << n, 0, 0, 0) for n in range(2)},
    **{first + n: (0, 1 << n, 0, 0, 0) for first in (0xCC, 0xD0) for n in range(4)},
    **{0xD4 + n: (0, 1 + (1 << n), 0, 0, 0) for n in range(5)},
    **{0xDC + n: (2 << n, 0, 0, 0, 1) for n in range(2)},
    **{0xDE + n: (2 << n, 0, 0, 0, 2) for n in range(2)},
}


def read_value(file: Readable, max_bytes: int | None) -> bytearray:
    """Every value still owed takes at least a byte, so that many can always be read without passing the end."""
    data = bytearray()

    def read_to(needed: int, owed: int) -> None:
        if max_bytes is not None and needed + owed > max_bytes:
            raise FormatError(f"the value is larger than max_bytes={max_bytes}")
        while len(data) < needed:
            piece = file.read(min(needed + owed - len(data), _READ_PIECE))
            if isinstance(piece, str):
                raise TypeError("loads needs a file opened in binary mode")
            if piece is None:
                raise BlockingIOError("loads needs a blocking file")
            if not piece:
                if not data:
                    raise NoMoreValues("the file has no more values")
                raise FormatError(f"the value is truncated after {len(data)} bytes", offset=len(data))
            data.extend(piece)

    at, owed = 0, 1
    while owed:
        owed -= 1
        if at >= len(data):
            read_to(at + 1, owed)
        width, size, size_per_unit, values, values_per_unit = _LAYOUTS.get(data[at], _NOTHING)
        at += 1
        if width:
            read_to(at + width, owed)
            units = int.from_bytes(data[at : at + width])
            size += width + units * size_per_unit
            values += units * values_per_unit
        at += size
        owed += values
    read_to(at, 0)
    return data


# Values, tensors included, as msgpack.

MAX_DEPTH = 200

_CODE = 97
_TUPLE, _INTEGER, _COMPLEX, _TENSOR, _ARRAY, _SCALAR = (
    msgpack.ExtType(_CODE, name) for name in (b"tupl", b"bint", b"cplx", b"tens", b"ndar", b"ndsc")
)
_JAGGED = "jagged"  # in the place of a dtype, so that a reader that does not know it raises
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
        return _tagged(_TENSOR, describe_tensor(value)) if is_one_block(value) else _tagged_jagged(value)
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


def _tagged_jagged(tensor: Any) -> list[Any]:
    if not tensor.size(0) or isinstance(tensor.size(1), int):
        raise TypeError("cannot encode a jagged tensor that has no rows, or is transposed")
    values, offsets, lengths = tensor.values(), tensor.offsets(), tensor.lengths()
    if lengths is not None:  # There are gaps between its rows.
        values, offsets = torch.cat(tensor.unbind()), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return [_TENSOR, _JAGGED, values[offsets[0] : offsets[-1]], (offsets - offsets[0]).long()]


def _build_jagged(values: Any, offsets: Any) -> torch.Tensor:
    if not all(type(each) is torch.Tensor for each in (values, offsets)) or offsets.dtype != torch.int64:
        raise ValueError("a jagged tensor is not values and offsets")
    if offsets.ndim != 1 or offsets[0] != 0 or offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("a jagged tensor's offsets do not fit its values")
    return from_parts(values, offsets)


def _build_integer(data: bytes) -> int:
    if not isinstance(data, bytes):
        raise ValueError("a big integer is not bytes")
    return int.from_bytes(data, signed=True)


_BUILDERS: dict[Any, Callable[[list[Any]], Any]] = {
    _TUPLE: tuple,
    _INTEGER: lambda parts: _build_integer(*parts),
    _COMPLEX: lambda parts: complex(*parts),
    _TENSOR: lambda parts: (
        _build_jagged(*parts[1:]) if parts[0] == _JAGGED else build_tensor(parts[0], parts[1], parts[2:])
    ),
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
    if containers > max_depth and deeper_than(value, max_depth):
        raise FormatError(too_deep(max_depth))
    return value


def deeper_than(value: Any, limit: int) -> bool:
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
