"""A tensor or an array as plain data (its dtype, its shape and its bytes in row-major order), and back.

Describing does not copy what is already dense and on the CPU. Rebuilding trusts nothing: the description must
account for exactly the bytes given before anything is allocated, or it is a ValueError.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.tensors.buffers import tensor_of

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


def describe_tensor(tensor: torch.Tensor) -> Raw:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("cannot encode a sparse or nested tensor: make it dense first")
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
