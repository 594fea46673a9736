"""Noticing that a dataset holds an open file or connection, which threads cannot share."""

import io
import logging
import mmap
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np
import torch

from aioloader.executors.crew import log

# Classes, or their bases, that have neither a file's methods nor a database's.
_NAMES = frozenset({
    "TarFile", "ZipFile", "Shelf", "HLObject", "HDFStore", "InputContainer", "VideoCapture", "VideoReader",
    "VideoDecoder", "AudioDecoder",
})  # fmt: skip
_METHODS = (("seek", "read"), ("cursor", "commit"), ("execute", "fetchone"))
_HOLDS_NONE = (
    str, bytes, int, float, type(None), range, np.ndarray, np.generic, torch.Tensor, type, types.ModuleType,
    types.BuiltinFunctionType, logging.Logger, logging.Handler, threading.local, threading.Thread,
)  # fmt: skip
_MOST_OBJECTS = 512
_MOST_ITEMS = 4096  # of one container, whose types are looked at
_ALONE_FOR = 0.5  # A slow first sample holds up the others no longer than this.
_SHARE = 0.02  # of the time, for looking again


def _remembered(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return lru_cache(1024)(test)


@_remembered
def _is_handle(kind: type) -> bool:
    named = any(base.__name__ in _NAMES for base in kind.__mro__)
    return named or any(all(hasattr(kind, name) for name in names) for names in _METHODS)


@_remembered
def _may_hold(kind: type) -> bool:
    return not issubclass(kind, _HOLDS_NONE)


def _is_harmless(handle: Any) -> bool:
    """A log that is only written to, or a memory map that is only sliced."""
    if isinstance(handle, mmap.mmap):
        return handle.closed or not handle.tell()
    if isinstance(handle, io.IOBase) and not handle.closed:
        return not handle.readable() or handle in (sys.stdout, sys.stderr)
    return False


def _inside(value: Any) -> Iterable[Any]:
    """What it refers to, found without running the user's code."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), _MOST_ITEMS))
    for container in (list, tuple, set, deque):
        if issubclass(kind, container):
            return list(islice(container.__iter__(value), _MOST_ITEMS))
    if kind is types.FunctionType:
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*(value.__closure__ or ()), *(each for each in named if not callable(each))]
    if kind is types.CellType:
        return [value.cell_contents]
    if kind is types.MethodType:
        return [value.__self__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    return list(_attributes(value))


def _attributes(value: object) -> Iterator[Any]:
    for base in type(value).__mro__[:-1]:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType:  # a slot
                yield getattr(value, name, None)
            elif name == "__dict__":
                yield from member.__get__(value).values()
            elif (
                name in ("__getitem__", "__getitems__")
                or _is_handle(type(member))
                or (type(member) in (dict, list) and not name.startswith("__"))
            ):
                yield member


def find_handle(dataset: object) -> str | None:
    """The name of the class of a handle that `dataset` holds, in a bounded search of what it refers to."""
    waiting, seen = deque([dataset]), {id(dataset)}
    while waiting:
        try:
            inside = _inside(waiting.popleft())
            if not (kinds := set(filter(_may_hold, set(map(type, inside))))):
                continue
            others = [each for each in inside if type(each) in kinds]
            for each in others if any(map(_is_handle, kinds)) else ():
                if _is_handle(type(each)) and not _is_harmless(each):
                    return type(each).__name__
        except Exception:  # Another thread may be changing it.
            continue
        for each in others if len(others) <= 64 else chain(others[:8], others[-8:]):
            if id(each) not in seen and len(seen) < _MOST_OBJECTS and not _is_handle(type(each)):
                seen.add(id(each))
                waiting.append(each)
    return None


class HandleGuard:
    """Many datasets open their handle at first use. So the first call runs alone, and results are checked after."""

    def __init__(self, dataset: object, warned: set[str]) -> None:
        self._dataset = dataset
        self._warned = warned  # the kinds of handle that the user has been told of
        self._found = False
        self._shared = False
        self._began: float | None = None
        self._spent = 0.0

    @property
    def alone(self) -> bool:
        """Whether calls must be one at a time now."""
        if not (self._shared or self._found):
            self._began = self._began or perf_counter()
            self._shared = perf_counter() - self._began > _ALONE_FOR
        return self._found or not self._shared

    def look(self) -> bool:
        handle = find_handle(self._dataset)
        self._found |= handle is not None
        if handle is not None and handle not in self._warned:
            self._warned.add(handle)
            log.warning(
                "%s holds an open %s, which threads cannot share, so it is called for one sample at a time. To load "
                "in parallel, open one for each thread with setup=, or pass on='process'. If it is safe in threads, "
                "pass concurrency=",
                *(type(self._dataset).__name__, handle),
            )
        return self._found

    def spoiled(self) -> bool:
        """Call it when there are new results. True, once, if threads may have shared a handle to make them."""
        started = perf_counter()
        if self._found or self._spent > 0.05 + _SHARE * (started - (self._began or started)):
            return False
        shared, self._shared = self._shared, True
        found = self.look()
        self._spent += perf_counter() - started
        return found and shared
