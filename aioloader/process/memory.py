"""Results come back through shared segments that have no name, so that nothing can be left behind.

A worker sends a segment with a reply, and may reuse it once the parent has said that its last view is gone.
"""

import ctypes
import io
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections import UserList
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, chain, count
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.executors import pickling
from aioloader.tensors.buffers import BufferPool, Bytes, FreedViews
from aioloader.tensors.device import dense_parts
from aioloader.tensors.jagged import from_parts

# A long list that lies in shared memory, in a form that reading does not copy.
#
# A real list cannot be shared: using an item changes its reference count, so each process ends up with its own pages.

_BLOCK = 16  # items that are pickled together
_IMMUTABLE = (str, bytes, int, float, complex, type(None), PurePath, np.number)


def _importable(kind: type) -> bool:
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, type(None))
    return found is kind and kind.__module__ != "__main__"


def holds_only_values(items: list[Any]) -> bool:
    """Whether nothing in it can be changed in place. Such a change would be lost in a `SharedList`."""
    kinds = set(map(type, items))
    if not all(issubclass(kind, (*_IMMUTABLE, tuple)) for kind in kinds):
        return False
    if not all(map(_importable, kinds)):
        return False
    if not any(issubclass(kind, tuple) for kind in kinds):
        return True
    return holds_only_values(list(chain.from_iterable(item for item in items if isinstance(item, tuple))))


class SharedList(UserList[Any]):
    """It passes for a list. Anything but indexing, `len` and iteration first makes this process a real one."""

    def __init__(self, blocks: NDArray[np.uint8], bounds: NDArray[np.int64], length: int) -> None:
        self._blocks = blocks
        self._bounds = bounds
        self._length = length

    @classmethod
    def of(cls, items: list[Any]) -> "SharedList":
        blocks = [pickle.dumps(items[at : at + _BLOCK], 5) for at in range(0, len(items), _BLOCK)]
        bounds = np.fromiter(accumulate(map(len, blocks), initial=0), np.int64)
        return cls(np.frombuffer(b"".join(blocks), np.uint8), bounds, len(items))

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._length

    def __iter__(self) -> Iterator[Any]:
        if "data" in vars(self):
            return iter(self.data)
        return chain.from_iterable(map(self._block, range(len(self._bounds) - 1)))

    def __getitem__(self, at: Any) -> Any:
        if "data" in vars(self):
            return self.data[at]
        if isinstance(at, slice):
            return list(map(self.__getitem__, range(self._length)[at]))
        block, within = divmod(range(self._length)[at], _BLOCK)
        return self._block(block)[within]

    def __copy__(self) -> Any:
        return list(self)

    def __reduce_ex__(self, protocol: object) -> Any:
        if "data" in vars(self):
            return list, (self.data,)
        return SharedList, (self._blocks, self._bounds, self._length)

    def _block(self, number: int) -> Any:
        return pickle.loads(self._blocks.data[self._bounds[number] : self._bounds[number + 1]])


_SHARED_FROM = 1 << 16
_IDLE_BYTES = 1 << 30
_MOST_SEGMENTS = 4096  # for one worker, well under the kernel's limit on a process's mappings
_MFD_CLOEXEC = 1
_ZEROS = 1 << 20

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def anonymous_file(size: int = 0) -> int:
    """On Linux it is memory that does not count against /dev/shm, which containers keep small."""
    if sys.platform == "linux" and hasattr(_libc, "memfd_create"):  # conda's Python has no `os.memfd_create`.
        if (descriptor := int(_libc.memfd_create(b"aioloader", _MFD_CLOEXEC))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        with tempfile.TemporaryFile() as file:
            # A sparse file on a full disk would kill whoever writes to its mapping.
            file.writelines(bytes(min(_ZEROS, size - at)) for at in range(0, size, _ZEROS))
            file.flush()
            file.seek(0)
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_file(descriptor: int, size: int) -> Bytes:
    """The file as an array, unmapped with its last view. Python's own mmap would keep a descriptor for each."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"cannot map shared memory: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


class Reply(NamedTuple):
    """A pickled reply whose large buffers lie in segments."""

    data: bytes | None  # None if the pickle is large itself: it is then the last buffer
    buffers: list[tuple[int, int, int]]  # segment, offset, length
    new: list[tuple[int, int]]  # the number and size of each segment whose descriptor follows
    retired: list[int]


def _sparse(layout: torch.layout, parts: list[torch.Tensor], shape: torch.Size, coalesced: bool) -> Any:
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], shape, layout=layout, check_invariants=False)


class ReplyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and "sparse" in str(value.layout) and not value.requires_grad:
            # Unpickled torch's way, a sparse tensor stays on a list that only `torch.load` empties.
            return _sparse, (value.layout, dense_parts(value), value.shape, value.is_sparse and value.is_coalesced())
        if isinstance(value, torch.Tensor) and value.layout is torch.jagged and value.is_contiguous():
            return from_parts, (value.values(), value.offsets())  # type: ignore[attr-defined]
        if type(value) is torch.Tensor:
            return pickling.by_elements(value)
        if type(value) is SharedList:
            return list, (list(value),)
        if isinstance(value, type) and value in pickling.received:
            return pickling.sent_class, (pickling.received[value],)
        if isinstance(value, type | type(_sparse)) and "<" in value.__qualname__:
            return pickling.unpack, (pickling.pack(value),)
        return NotImplemented


class SharedPool(BufferPool):
    """The worker's side."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(_IDLE_BYTES)
        self._warn = warn
        self._numbers = count()
        self._segments: dict[int, tuple[int, int]] = {}  # number: address and size
        self._views: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._with_parent: dict[int, Bytes] = {}
        self._unsent: dict[int, int] = {}  # number: descriptor
        self._retired: list[int] = []
        self._unreusable: set[int] = set()
        self._by_address: dict[int, int] = {}

    def wants(self, nbytes: int) -> bool:
        return nbytes >= _SHARED_FROM

    def keep_idle(self, nbytes: int) -> None:
        self._idle_limit = nbytes

    def release(self, numbers: list[int]) -> None:
        """`~number` stands for a segment that must never be written again."""
        for number in numbers:
            if number < 0:
                self._unreusable.add(number := ~number)
            self._with_parent.pop(number, None)

    def _is_reusable(self, block: Bytes) -> bool:
        return self._by_address.get(block.ctypes.data) not in self._unreusable

    def wrap(self, value: object) -> tuple[Reply, list[int]]:
        """The reply, and the descriptors to send after it and then close."""
        buffers: list[tuple[int, int, int]] = []
        sent: dict[int, Bytes] = {}

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            view = np.frombuffer(buffer.raw(), np.uint8)
            if not self.wants(view.nbytes):
                return True
            found = self._locate(view)
            if found is None:
                original, view = view, self._acquire(view.nbytes)
                if (found := self._locate(view)) is None:
                    return True
                view[:] = original
            sent[found[0]] = self._views[found[0]]
            buffers.append((*found, view.nbytes))
            return False

        file = io.BytesIO()
        ReplyPickler(file, 5, buffer_callback=stays_inline).dump(value)
        data = file.getvalue() if stays_inline(pickle.PickleBuffer(file.getbuffer())) else None
        self._with_parent.update(sent)
        new = [number for number in sent if number in self._unsent]
        retired, self._retired = self._retired, []
        reply = Reply(data, buffers, [(each, self._segments[each][1]) for each in new], retired)
        return reply, [self._unsent.pop(number) for number in new]

    def _locate(self, view: Bytes) -> tuple[int, int] | None:
        """The segment and offset of `view`, unless it is elsewhere or the parent already has that segment."""
        address = view.ctypes.data
        number = self._by_address.get(address)
        if number is None:
            owners = (n for n, (start, size) in self._segments.copy().items() if start <= address < start + size)
            number = next(owners, None)
        if number is None or number in self._with_parent:
            return None
        return number, address - self._segments[number][0]

    def _acquire(self, nbytes: int) -> Bytes:
        view = super()._acquire(nbytes)
        if (number := self._by_address.get(view.ctypes.data)) is not None:
            self._views[number] = view
        return view

    def _allocate(self, size: int) -> Bytes:
        if len(self._segments) >= _MOST_SEGMENTS or len(self._unsent) >= 64:
            return super()._allocate(size)
        descriptor = None
        try:
            descriptor = anonymous_file(size)
            block = map_file(descriptor, size)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            self._warn(f"there is no shared memory ({error}), so batches are copied through a pipe")
            return super()._allocate(size)
        number = self._by_address[block.ctypes.data] = next(self._numbers)
        self._segments[number], self._unsent[number] = (block.ctypes.data, size), descriptor
        weakref.finalize(block, self._retire, number).atexit = False
        return block

    def _retire(self, number: int) -> None:
        self._unreusable.discard(number)
        del self._by_address[self._segments.pop(number)[0]]
        if number in self._unsent:
            os.close(self._unsent.pop(number))
        else:
            self._retired.append(number)


_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _forks.append(None))


class SharedViews:
    """The parent's side. What it has handed out stays valid after the worker is gone."""

    def __init__(self) -> None:
        self._segments: dict[int, Bytes] = {}
        self._lent: FreedViews[tuple[int, int]] = FreedViews()

    def freed(self) -> list[int]:
        # A child that was forked meanwhile has inherited the batch, and may still be reading it.
        return [number if forks == len(_forks) else ~number for number, forks in self._lent.take()]

    def attach(self, number: int, size: int, descriptor: int) -> None:
        try:
            self._segments[number] = map_file(descriptor, size)
        finally:
            os.close(descriptor)

    def unwrap(self, reply: Reply) -> Any:
        for number in reply.retired:
            self._segments.pop(number, None)
        whole: dict[int, Bytes] = {}
        for number, _, _ in reply.buffers:
            if number not in whole:
                whole[number] = np.frombuffer(self._segments[number].data, np.uint8)
                self._lent.watch(whole[number], (number, len(_forks)))
        views = [whole[number][offset : offset + length] for number, offset, length in reply.buffers]
        return pickle.loads(views.pop().data if reply.data is None else reply.data, buffers=views)
