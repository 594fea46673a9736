"""Finding, pinning and moving the tensors of a nested batch."""

import copy
import dataclasses
import functools
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch

from aioloader.log import log
from aioloader.tensors.sizing import attributes

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_NARROWER_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def move(value: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        if device.type == "mps" and value.dtype in _NARROWER_ON_MPS:
            value = value.to(_narrower(value.dtype))
        return value.to(device, non_blocking=non_blocking)
    if _has_method(value, "to"):
        moved = value.to(device)
        return value if moved is None else moved
    return _map_fields(value, functools.partial(move, device=device, non_blocking=non_blocking))


@functools.cache  # so that it warns once
def _narrower(dtype: torch.dtype) -> torch.dtype:
    log.warning(
        "MPS has no %s, so such tensors (Python's floats collate to torch.float64) arrive as %s. "
        "Convert them in your own function to silence this",
        dtype,
        _NARROWER_ON_MPS[dtype],
    )
    return _NARROWER_ON_MPS[dtype]


def pin(value: Any) -> Any:
    """`value` with its CPU tensors in pinned memory. Those that are there already are not copied."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return _pin_tensor(value) if value.is_cpu else value
    if _has_method(value, "pin_memory"):
        # It would raise for a tensor that is on a GPU already.
        pinned = value.pin_memory() if all(tensor.is_cpu for tensor in tensors_in(value)) else None
        return value if pinned is None else pinned
    if _has_method(value, "to") and not (isinstance(value, UserDict) or _is_dataclass(value)):
        return value  # It is not known how to rebuild it.
    return _map_fields(value, pin)


def _pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    # torch cannot pin every layout, and pinned memory can run out. The copy is then slower, but still right.
    with suppress(RuntimeError):
        if tensor.is_pinned():
            return tensor
        if type(tensor) is torch.Tensor and _is_plain(tensor):
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory` refuses expanded tensors.
        if type(pinned := tensor.pin_memory()) is type(tensor):
            return pinned
    return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Ordinary tensors that view all the memory of `tensor`. `record_stream` takes no other kind."""
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps others, as a jagged tensor does
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each)]
    if _is_plain(tensor):
        return [tensor]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    parts = [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())]
    if tensor.is_quantized and tensor.qscheme() is not torch.per_tensor_affine:
        parts += [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    return parts


def _has_method(value: Any, name: str) -> bool:
    return callable(getattr(type(value), name, None))


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _map_fields(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type, with `change` applied to what it holds. Anything else is left as it is."""
    if isinstance(value, Mapping):
        fields = {key: change(item) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return fields
        clone = copy.copy(value)
        clone.update(fields)
        return clone
    if isinstance(value, list | tuple):
        items = [change(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_dataclass(value):
        twin = copy.copy(value)
        for field in dataclasses.fields(twin):
            if hasattr(twin, field.name):
                object.__setattr__(twin, field.name, change(getattr(twin, field.name)))
        return twin
    return value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Every tensor that `value` holds, in containers or in attributes."""
    return (each for each in _objects_in(value, set()) if isinstance(each, torch.Tensor))


def memory_on(device: torch.device, value: Any) -> Iterator[Any]:
    """What in `value` has memory on `device`, and a `record_stream` for it. A graph may have more than its tensors."""
    for each in _objects_in(value, set()):
        if isinstance(each, torch.Tensor):
            yield from (part for part in (dense_parts(each) if each.device == device else ()) if part.device == device)
        elif _has_method(each, "record_stream"):
            own = getattr(each, "device", None)
            places = [own] if isinstance(own, torch.device) else [tensor.device for tensor in tensors_in(each)]
            if device in places or not places:
                yield each


def _objects_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | type) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, Mapping):
        inside = list(value.values())
    elif isinstance(value, list | tuple | set | deque):
        inside = list(value)
    else:
        opaque = isinstance(value, torch.Tensor) or type(value).__module__ == "builtins"
        inside = [] if opaque else list(attributes(value))
    for item in inside:
        yield from _objects_in(item, seen)
