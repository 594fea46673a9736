"""Finding the open files and connections that a dataset holds, without running any of its code."""

import gc
import io
import logging
import mmap
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Classes, or their bases, that have neither a file's methods nor a database's.
_NAMES = frozenset({
    "TarFile", "ZipFile", "Shelf", "HLObject", "HDFStore", "InputContainer", "VideoCapture", "VideoReader",
    "VideoDecoder", "AudioDecoder",
})  # fmt: skip
_HOLDS_NONE = (
    str, bytes, int, float, type(None), range, np.ndarray, np.generic, torch.Tensor, type, types.ModuleType,
    types.BuiltinFunctionType, logging.Logger, logging.Handler, threading.local, threading.Thread,
)  # fmt: skip
_CONTAINERS = (list, tuple, set, deque)
_CACHED = type(cache(len))
_MOST_OBJECTS = 512  # that are looked into, apart from datasets
_MOST_ITEMS = 4096  # of one container, whose types are looked at
_FEW = 16


class Handle(NamedTuple):
    value: object
    dataset: object  # the innermost that it was found in


def _for_each_class(find: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(1024)(find)


def is_database(kind: type) -> bool:
    return (hasattr(kind, "cursor") and hasattr(kind, "commit")) or hasattr(kind, "fetchone")


@_for_each_class
def _is_handle(kind: type) -> bool:
    is_file = hasattr(kind, "seek") and hasattr(kind, "read")
    return is_file or is_database(kind) or any(base.__name__ in _NAMES for base in kind.__mro__)


@_for_each_class
def _may_hold(kind: type) -> bool:
    return not issubclass(kind, _HOLDS_NONE)


@_for_each_class
def _is_dataset(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and not issubclass(kind, (dict, *_CONTAINERS))


@_for_each_class
def _members_used(kind: type) -> list[str]:
    """The names of the class's own members that getting a sample may reach."""
    members = {name: member for base in reversed(kind.__mro__[:-1]) for name, member in vars(base).items()}
    names: list[str] = [name for name in ("__getitem__", "__getitems__") if name in members]
    for name in names:
        code = getattr(_function_in(members[name]), "__code__", None)
        names += [each for each in (code.co_names if code else ()) if each in members and each not in names]
    return names


def _function_in(member: Any) -> Any:
    if isinstance(member, (staticmethod, classmethod, _CACHED)):
        return member.__wrapped__
    return member.fget if isinstance(member, property) else member


def _is_harmless(handle: Any, neighbours: int) -> bool:
    """A log that is only written to, a memory map that is only sliced, or one sample's own buffer among many."""
    if isinstance(handle, mmap.mmap):
        return handle.closed or not handle.tell()
    if isinstance(handle, io.BytesIO):
        return neighbours > _FEW
    return isinstance(handle, io.IOBase) and not handle.closed and not handle.readable()


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), _MOST_ITEMS))
    for container in _CONTAINERS:
        if issubclass(kind, container):
            return list(islice(container.__iter__(value), _MOST_ITEMS))
    if kind is types.FunctionType:
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *filter(_is_users, named)]
    if kind in (types.CellType, types.MethodType, partial, staticmethod, classmethod, property, _CACHED):
        return gc.get_referents(value)
    return list(_attributes(value))


def _is_users(value: object) -> bool:
    """A library's functions are not followed, because they lead everywhere."""
    return not (isinstance(value, types.FunctionType) and value.__code__.co_filename.startswith(_LIBRARIES))


_LIBRARIES = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", "<frozen")


def _attributes(value: object) -> Iterator[Any]:
    used = _members_used(type(value))
    for base in type(value).__mro__[:-1]:
        members = vars(base)
        yield from (members[name] for name in used if name in members)
        if "__dict__" in members:
            yield from members["__dict__"].__get__(value).values()
        for member in members.values() if "__slots__" in members else ():
            if type(member) is types.MemberDescriptorType:
                yield getattr(value, member.__name__, None)


def find_handles(dataset: object) -> list[Handle]:
    """A bounded search of what `dataset` refers to. Of a long list it looks into the datasets, and a few others."""
    waiting, seen, found, room = deque([(dataset, dataset)]), {id(dataset)}, [], _MOST_OBJECTS
    while waiting:
        value, owner = waiting.popleft()
        try:
            inside = _inside(value)
            kinds = set(filter(_may_hold, set(map(type, inside))))
            others = [each for each in inside if type(each) in kinds] if kinds else []
            handles = [each for each in others if _is_handle(type(each))] if any(map(_is_handle, kinds)) else []
            found += [Handle(each, owner) for each in handles if not _is_harmless(each, len(handles))]
        except Exception:  # Another thread may be changing it.
            continue
        if len(others) > 4 * _FEW and not any(map(_is_dataset, kinds)):
            others = others[: _FEW // 2] + others[-_FEW // 2 :]
        for each in others:
            is_dataset = _is_dataset(type(each))
            if id(each) not in seen and not _is_handle(type(each)) and (room > 0 or is_dataset):
                seen.add(id(each))
                room += 8 if is_dataset and len(seen) < 8 * _MOST_ITEMS else -1
                waiting.append((each, each if is_dataset else owner))
        if len(seen) >= 8 * _MOST_ITEMS:
            break
    return found
