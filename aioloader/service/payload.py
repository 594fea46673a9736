"""Batches and errors as parts of frames. Never pickle: the receiver builds only data, and errors that it knows."""

import builtins
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

import aioloader.errors as errors
from aioloader.tensors import codec
from aioloader.tensors.raw import describe_array, describe_tensor, view_array, view_tensor

_APART = 98  # an ext value whose data says which buffer a tensor or an array is in
_DETAILS = ("sample", "stack", "url", "status", "file", "offset", "line")


def pack(value: Any) -> tuple[bytes, list[memoryview]]:
    buffers: list[memoryview] = []

    def simplify(item: Any) -> Any:
        if not isinstance(item, torch.Tensor | np.ndarray):
            return codec.simplify(item)
        raw = describe_tensor(item) if isinstance(item, torch.Tensor) else describe_array(item)
        buffers.append(raw.data)
        return msgpack.ExtType(_APART, msgpack.packb([torch.is_tensor(item), raw.dtype, raw.shape, len(buffers) - 1]))

    return msgpack.packb(value, default=simplify, strict_types=True), buffers


def unpack(data: bytes, buffers: Sequence[NDArray[np.uint8]]) -> Any:
    """Its tensors and arrays are views of `buffers`."""

    def build(code: int, description: bytes) -> Any:
        if code != _APART:
            return codec.plain_ext(code, description)
        is_tensor, dtype, shape, number = codec.loads(description)
        return (view_tensor if is_tensor else view_array)(dtype, shape, buffers[number])

    return codec.unpack(data, len(data), codec.MAX_DEPTH, build)


def describe_error(error: BaseException) -> dict[str, Any]:
    kinds = [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__]
    details = {name: getattr(error, name, None) for name in _DETAILS} if isinstance(error, errors.LoaderError) else {}
    causes = traceback.format_exception_only(error.__cause__) if error.__cause__ else []
    return {
        "kinds": kinds,
        "message": str(error),
        "notes": [*map(str, getattr(error, "__notes__", ())), *(f"caused by {line.strip()}" for line in causes[:1])],
        "details": {name: value for name, value in details.items() if isinstance(value, str | int)},
    }


def build_error(description: dict[str, Any]) -> Exception:
    """Of its own type if that is a built-in one or ours; else of the nearest such, with its own type's name."""
    (_, own), message = description["kinds"][0], description["message"]
    error: Exception = errors.LoaderError(f"{own}: {message}")
    for module, name in description["kinds"]:
        kind = getattr({"builtins": builtins, errors.__name__: errors}.get(module), name, None)
        known = isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception
        if known and kind is not None and not issubclass(kind, StopIteration | StopAsyncIteration):
            with suppress(TypeError):  # It takes more than a message.
                error = kind(message if name == own else f"{own}: {message}")
                break
    vars(error).update({name: value for name, value in description["details"].items() if name in _DETAILS})
    for note in description["notes"]:
        error.add_note(note)
    return error
