"""Sending one service to many workers, which share its large arrays and lists in place of each having a copy."""

import io
import mmap
import os
import pickle
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from aioloader.executors import pickling
from aioloader.process.libraries import module_of
from aioloader.process.memory import SharedList, anonymous_file, holds_only_values

_LARGE_BYTES = 1 << 20
_LONG_LIST = 50_000
_ALIGNMENT = 64
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_SAMPLED = 256  # of the items of a long list


def _mapped_again(path: str, mode: Any, start: int, size: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode, start, (size,)), offset, strides).view(np.memmap)


def _by_file(array: "np.memmap[Any, Any]") -> Any:
    """NumPy would pickle all of the file's content."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not (whole.filename and os.path.isfile(whole.filename)):
        return NotImplemented
    layout = (array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides)
    return _mapped_again, (whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes, layout)


def _tensor_view(whole: torch.Tensor, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(whole.untyped_storage(), *layout)


def _overlapping(array: NDArray[Any]) -> Any:
    """Sliding windows and broadcasts span far fewer bytes than NumPy would pickle."""
    if array.dtype.hasobject or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return NotImplemented
    span = (
        1 + sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)) // array.itemsize
    )
    if span >= array.size:
        return NotImplemented
    return as_strided, (as_strided(array, (span,), (array.itemsize,)), array.shape, array.strides)


def _lists_in(samples: list[Any]) -> Iterator[list[Any]]:
    for sample in samples if samples and type(samples[0]) in (dict, tuple, list) else ():
        fields = sample.values() if type(sample) is dict else sample if type(sample) is tuple else (sample,)
        yield from (field for field in fields if type(field) is list and len(field) >= _LONG_LIST)


class ArrayPickler(pickling.CodePickler):
    """It hands each array's bytes to `on_buffer`, which says whether they stay in the pickle."""

    def __init__(self, file: Any, on_buffer: Callable[[pickle.PickleBuffer], object]) -> None:
        super().__init__(file, {}, buffer_callback=on_buffer)
        self._storages: dict[tuple[int, int], torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.memmap and value.size and (reduced := _by_file(value)) is not NotImplemented:
            return reduced
        if type(value) is torch.Tensor:
            is_view = pickling.is_plain(value) and value.numel() and not (value.is_conj() or value.is_neg())
            return self._by_storage(value) if is_view else pickling.by_elements(value)
        if type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES and not value.flags.forc:
            reduced = _overlapping(value)
            return np.ascontiguousarray(value).__reduce_ex__(5) if reduced is NotImplemented else reduced
        return super().reducer_override(value)

    def _by_storage(self, tensor: torch.Tensor) -> Any:
        """torch would pickle a whole storage again for each of its views."""
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes())
        if tensor is self._storages.get(key):
            return torch.from_numpy, (tensor.numpy(),)
        if key not in self._storages:
            self._storages[key] = torch.empty(0, dtype=torch.uint8).set_(storage)
        return _tensor_view, (self._storages[key], tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


class _SharingPickler(ArrayPickler):
    def __init__(self, file: io.BytesIO, share: Callable[[list[Any]], Any]) -> None:
        self.large: list[memoryview] = []
        self.modules: set[str] = set()  # that unpickling imports
        super().__init__(file, self._stays_inline)
        self._share = share
        self._lists: dict[int, tuple[list[Any], Any]] = {}  # The list is kept, so that its id stays its own.

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, _BY_NAME):
            self.modules.add(module_of(value))
        return reduced

    def persistent_id(self, value: Any) -> Any:
        """pickle asks nothing else about a list."""
        if type(value) is not list:
            return None
        if id(value) not in self._lists:
            shared = self._share(value) if len(value) >= _LONG_LIST else None
            if shared is None:  # What may be a sample's field stays a real list.
                self._lists |= {id(field): (field, None) for field in _lists_in(value)}
                return None
            self._lists[id(value)] = (value, shared)
        return self._lists[id(value)][1]

    def _stays_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE_BYTES:
            self.large.append(raw)
        return raw.nbytes < _LARGE_BYTES


class _SharingUnpickler(pickle.Unpickler):
    def persistent_load(self, shared: Any) -> Any:
        return shared


def check_picklable(value: object) -> set[str]:
    """Raises what pickling it would, and gives the modules that it names. For speed, it only samples long lists."""
    pickler = _SharingPickler(io.BytesIO(), lambda items: items[:: len(items) // _SAMPLED])
    pickler.dump(value)
    return pickler.modules


class SharedPickle:
    """A pickled service in shared memory. It is itself pickled as the positions in there, and `descriptor` follows."""

    def __init__(self, service: object) -> None:
        pickled = io.BytesIO()
        pickler = _SharingPickler(pickled, lambda items: SharedList.of(items) if holds_only_values(items) else None)
        pickler.pack(service)
        self.modules = pickler.modules
        self.descriptor = anonymous_file()
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self._spans: list[tuple[int, int]] = []
        with open(self.descriptor, "wb", closefd=False) as file:
            for part in (*pickler.large, pickled.getbuffer()):
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                self._spans.append((start, start + file.write(part)))
        pickler.large.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {"_spans": self._spans}

    def unpack(self, descriptor: int) -> Any:
        """In a worker. What it writes to an array, only it sees."""
        memory = memoryview(mmap.mmap(descriptor, self._spans[-1][1], access=mmap.ACCESS_COPY))
        os.close(descriptor)
        *buffers, pickled = (memory[start:stop] for start, stop in self._spans)
        return pickling.unpack_with(_SharingUnpickler(io.BytesIO(pickled), buffers=buffers))
