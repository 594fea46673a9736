"""Sending one service to many workers, which share its large arrays and lists in place of each having a copy."""

import io
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from aioloader.executors import pickling
from aioloader.executors.process.memory import anonymous_file
from aioloader.executors.process.shared_list import SharedList, holds_only_values
from aioloader.tensors.placement import plain_array

_LARGE_BYTES = 1 << 20
_LONG_LIST = 50_000
_ALIGNMENT = 64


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


class _SharingPickler(pickling.CodePickler):
    def __init__(self, file: io.BytesIO, share: Callable[[list[Any]], Any]) -> None:
        self.large: list[memoryview] = []
        super().__init__(file, {}, buffer_callback=self._stays_inline)
        self._share = share
        self._lists: dict[int, tuple[list[Any], Any]] = {}  # The list is kept, so that its id stays its own.

    def persistent_id(self, value: Any) -> Any:
        """pickle asks nothing else about a list."""
        if type(value) is not list or len(value) < _LONG_LIST:
            return None
        if id(value) not in self._lists:
            self._lists[id(value)] = (value, self._share(value))
        return self._lists[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.memmap and value.size and (reduced := _by_file(value)) is not NotImplemented:
            return reduced
        if type(value) is torch.Tensor and (array := plain_array(value)) is not None and array.nbytes >= _LARGE_BYTES:
            return torch.from_numpy, (array,)
        if type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES and not value.flags.forc:
            return np.ascontiguousarray(value).__reduce_ex__(5)
        return super().reducer_override(value)

    def _stays_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE_BYTES:
            self.large.append(raw)
        return raw.nbytes < _LARGE_BYTES


class _SharingUnpickler(pickle.Unpickler):
    def persistent_load(self, shared: Any) -> Any:
        return shared


def check_sendable(value: object) -> None:
    """Raises what pickling it would. It is quick, because it passes over large arrays and long lists."""
    _SharingPickler(io.BytesIO(), len).dump(value)


class Parcel:
    """A pickled service in shared memory. It is itself pickled as the positions in there, and `descriptor` follows."""

    def __init__(self, service: object) -> None:
        pickled = io.BytesIO()
        pickler = _SharingPickler(pickled, lambda items: SharedList.of(items) if holds_only_values(items) else None)
        pickler.pack(service)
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


class PackedOnce:
    """For the threads that start a pool's workers. The first to ask makes the parcel."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parcel: Parcel | None = None

    def parcel(self, service: object, explain: Callable[[Exception], Exception]) -> Parcel:
        with self._lock:
            try:
                self._parcel = self._parcel or Parcel(service)
            except Exception as error:
                raise explain(error) from None
            return self._parcel

    def forget(self) -> None:
        """Its memory is freed once no worker is left."""
        self._parcel = None
