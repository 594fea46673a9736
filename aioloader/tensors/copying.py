"""Copying a sample as it is yielded, because its iterable may fill the same array or dict again."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_UNCHANGING = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST = 16


def own_copy(value: Any, depth: int = 0) -> Any:
    """Arrays, buffers and the containers around them are copied. Any other object is itself."""
    kind = type(value)
    if kind in _UNCHANGING or depth > _DEEPEST:
        return value
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, item in value.items():
            if type(item) not in _UNCHANGING:
                made[key] = own_copy(item, depth + 1)
        return made
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = value if _UNCHANGING.issuperset(map(type, value)) else [own_copy(item, depth + 1) for item in value]
        return kind(items) if kind in (list, tuple) else value._make(items)
    if kind is np.ndarray:
        return value.copy(order="K")
    if isinstance(value, torch.Tensor):
        return value.clone()
    if kind is bytearray:
        return value.copy()
    if kind is memoryview and not value.readonly:
        return np.array(value).data
    fields = getattr(value, "__dict__", {}) if kind is SimpleNamespace or dataclasses.is_dataclass(kind) else {}
    # One without arrays may be a request, which its owner knows by its identity.
    if any(isinstance(field, np.ndarray | torch.Tensor | bytearray) for field in fields.values()):
        made = copy.copy(value)
        vars(made).update(own_copy(fields, depth + 1))
        return made
    return value
