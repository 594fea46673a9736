"""Reused memory for batches. Touching fresh pages costs more than the copy that fills them."""

import math
import threading
import weakref
from collections import deque
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

T = TypeVar("T")
Bytes: TypeAlias = NDArray[np.uint8]

# The allocator already reuses anything smaller than this.
POOLED_FROM = 128 * 1024
_ALIGNMENT = 64
_MOST_IDLE = 64
_ALWAYS_WATCHED = 16


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that batches of similar size share blocks."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


def tensor_of(array: NDArray[Any]) -> torch.Tensor:
    """As `torch.from_numpy`, but in the storage of the pinned block that `array` views, if it views one.

    torch finds the block under a non-blocking copy by its storage, or else by its first address, which a slice lacks.
    """
    tensor, block = torch.from_numpy(array), array.base
    while isinstance(block, np.ndarray):
        block = block.base
    if not isinstance(block, torch.Tensor):
        return tensor
    storage = block.untyped_storage()
    return tensor.set_(
        storage, (tensor.data_ptr() - storage.data_ptr()) // array.itemsize, array.shape, tensor.stride()
    )


class FreedViews(Generic[T]):
    """Tells which arrays are gone, by the value that each was watched with.

    No Python code runs as one is freed. That is often on the user's thread, between two steps, and Python would drop a
    Ctrl-C that came during a finalizer.
    """

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[Bytes], T]] = {}
        self._gone: deque[weakref.ref[Bytes]] = deque()

    def __len__(self) -> int:
        return len(self._watched)

    def watch(self, view: Bytes, value: T) -> None:
        reference = weakref.ref(view, self._gone.append)
        self._watched[id(reference)] = reference, value

    def take(self) -> list[T]:
        found = (self._watched.pop(id(self._gone.popleft()), None) for _ in range(len(self._gone)))
        return [entry[1] for entry in found if entry is not None]

    def forget_oldest(self) -> T:
        return self._watched.pop(next(iter(self._watched)))[1]


class BufferPool:
    """Gives out blocks, to any thread. A block is reused only once the last array or tensor that views it is gone.

    The pool holds on to the latest blocks that it gave out, and leaves older ones to be freed with their last view.
    Pinned blocks are left to torch's allocator, which alone knows whether a non-blocking copy still reads one.
    """

    def __init__(self, idle_limit: int, *, pinned: bool = False) -> None:
        self.pinned = pinned
        self._idle_limit = idle_limit
        self._idle: deque[Bytes] = deque()
        self._lent: FreedViews[Bytes] = FreedViews()
        self._lent_bytes = 0
        self._lock = threading.Lock()

    def wants(self, nbytes: int) -> bool:
        """Whether a result of this size belongs in a block of ours."""
        return nbytes >= (1 if self.pinned else POOLED_FROM)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self._acquire(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return tensor_of(self._acquire(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def close(self) -> None:
        """Frees what is idle. What is still in use stays valid. It takes no lock, since a finalizer may call it."""
        self._idle_limit, self._idle, self._lent = 0, deque(), FreedViews()

    def _acquire(self, nbytes: int) -> Bytes:
        if self.pinned:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        size = size_class(nbytes)
        with self._lock:
            block = self._reuse(size)
        block = self._allocate(size) if block is None else block
        # NumPy points a view of a view at the original array. The memoryview ends that chain, so that
        # everything derived from this view keeps the view itself alive.
        view = np.frombuffer(block.data, np.uint8, nbytes)
        with self._lock:
            lent = self._lent
            if self._idle_limit:
                lent.watch(view, block)
                self._lent_bytes += size
            while len(lent) > _ALWAYS_WATCHED and self._lent_bytes > 2 * self._idle_limit:
                self._lent_bytes -= lent.forget_oldest().nbytes
        return view

    def _reuse(self, size: int) -> Bytes | None:
        idle, returned = self._idle, self._lent.take()
        self._lent_bytes -= sum(block.nbytes for block in returned)
        idle.extend(filter(self._is_reusable, returned))
        found = None
        if (at := next((at for at in reversed(range(len(idle))) if idle[at].nbytes == size), None)) is not None:
            found = idle[at]
            del idle[at]
        while idle and (len(idle) > _MOST_IDLE or sum(block.nbytes for block in idle) > self._idle_limit):
            idle.popleft()
        return found

    def _is_reusable(self, block: Bytes) -> bool:
        return True

    def _allocate(self, size: int) -> Bytes:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size]
