"""Copying a sample as it is yielded, because its iterable may fill the same array or dict again."""

import array
import copy
import dataclasses
from collections import UserDict, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from aioloader.checks import attributes_of

_UNCHANGING = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST = 16


def own_copy(value: Any, depth: int = 0) -> Any:
    """Arrays, buffers and the containers around them are copied. Any other object is itself."""
    kind = type(value)
    if kind in _UNCHANGING or depth > _DEEPEST:
        return value
    if isinstance(value, dict | UserDict):
        made = copy.copy(value)
        for key, item in value.items():
            if type(item) not in _UNCHANGING:
                made[key] = own_copy(item, depth + 1)
        return made
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = value if _UNCHANGING.issuperset(map(type, value)) else [own_copy(item, depth + 1) for item in value]
        return kind(items) if kind in (list, tuple) else value._make(items)
    if isinstance(value, np.ndarray):
        return value if isinstance(value, np.memmap) else value.copy(order="K")
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, bytearray | array.array | set):
        return copy.copy(value)
    if isinstance(value, deque):
        return deque((own_copy(item, depth + 1) for item in value), value.maxlen)
    if kind is memoryview:
        return value if value.readonly else np.array(value).data
    if hasattr(kind, "copy") and (hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")):
        # A table or an image. One that has only been opened is a file's, and copying would decode it.
        return value if getattr(value, "fp", None) and not getattr(value, "is_animated", False) else value.copy()
    # A plain object without arrays may be a request, which is known by its identity. One deeper in may be shared.
    is_record = not depth or kind is SimpleNamespace or dataclasses.is_dataclass(kind)
    fields = attributes_of(value) if is_record and not callable(value) else {}
    changes = dataclasses.is_dataclass(kind) and not value.__dataclass_params__.frozen
    if changes or any(isinstance(field, np.ndarray | torch.Tensor | bytearray) for field in fields.values()):
        made = copy.copy(value)
        for name, field in fields.items():
            object.__setattr__(made, name, own_copy(field, depth + 1))
        return made
    return value
