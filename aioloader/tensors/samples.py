"""Walking through a sample: to estimate how many bytes it keeps alive, and to copy it."""

import array
import copy
import dataclasses
import sys
from collections import UserDict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from aioloader.checks import attributes_of

_OBJECT = 64  # about what any Python object costs
_DEEPEST = 6
_FIELDS = 32
_SCALARS = frozenset({int, float, bool, type(None)})


def attributes(value: object) -> Iterable[Any]:
    """The values of an object's own attributes, whether they are in a `__dict__` or in slots."""
    yield from getattr(value, "__dict__", {}).values()
    for base in type(value).__mro__:
        slots = base.__dict__.get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                yield getattr(value, name, None)


def size_of(value: Any, depth: int = 0) -> int:
    kind = type(value)
    if kind is bytes or kind is str:
        return len(value) + _OBJECT
    if kind in _SCALARS or depth > _DEEPEST:
        return _OBJECT // 2
    if kind is tuple or kind is list:
        return _OBJECT + len(value) * mean_size(value, _FIELDS, depth + 1)
    if kind is dict and len(value) <= _FIELDS:
        return _OBJECT + sum([size_of(item, depth + 1) for item in value.values()])
    if kind is np.ndarray:
        return _OBJECT + int(value.nbytes)
    if isinstance(value, torch.Tensor):
        return _OBJECT + (
            value.nbytes if value.layout is torch.strided else value.values().nbytes if value.is_nested else 0
        )
    try:
        return _OBJECT + _other_size(value, depth + 1)
    except Exception:  # An estimate must not fail a run over an object with unusual attributes.
        return _OBJECT


def _other_size(value: Any, depth: int) -> int:
    if isinstance(value, dict | set | frozenset) or (isinstance(value, Mapping) and hasattr(value, "data")):
        items = value.values() if isinstance(value, Mapping) else value
        return len(value) * mean_size(list(islice(items, 8 * _FIELDS)), 8 * _FIELDS, depth)
    if isinstance(value, tuple | list):
        return len(value) * mean_size(value, _FIELDS, depth)
    if hasattr(type(value), "nbytes"):
        return int(value.nbytes)
    if hasattr(type(value), "getbands"):  # a Pillow image, which pads its pixels to four bytes
        return int(value.width * value.height) * (1 if value.mode in ("1", "L", "P") else 4)
    return sys.getsizeof(value) + sum(size_of(item, depth) for item in islice(attributes(value), _FIELDS))


def mean_size(values: Sequence[Any], looks: int = 5, depth: int = 0) -> int:
    """The mean size of `values`, from about `looks` of them."""
    if len(values) == 1:
        return size_of(values[0], depth)
    # An odd step, so that samples that alternate in size are both seen.
    some = values if len(values) <= looks else values[:: len(values) // looks | 1]
    return sum([size_of(value, depth) for value in some]) // len(some) if some else 0


def stored_size(record: Any) -> int:
    """About the bytes of a record in its file. It decides where blocks end, so it is part of the state format."""
    if isinstance(record, dict | list | tuple):
        return sum(map(stored_size, record.values() if isinstance(record, dict) else record))
    return len(record) if isinstance(record, str | bytes) else int(getattr(record, "nbytes", 8))


# Copying a sample as it is yielded, because its iterable may fill the same array or dict again.

_UNCHANGING = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST_COPY = 16


def own_copy(value: Any, depth: int = 0) -> Any:
    """Arrays, buffers and the containers around them are copied. Any other object is itself."""
    kind = type(value)
    if kind in _UNCHANGING or depth > _DEEPEST_COPY:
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
