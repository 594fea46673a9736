"""Reused memory for batches. Touching fresh pages costs more than the copy that fills them."""

import math
import weakref
from collections import deque
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

# The allocator already reuses anything smaller than this.
POOLED_FROM = 128 * 1024
_ALIGNMENT = 64


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that batches of similar size share blocks."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // step) * step


class BufferPool:
    """Gives out blocks. A block comes back only when the last array or tensor that views it is gone.

    Blocks come back from finalizers, which can run on any thread at any allocation, so there is no lock:
    each step is one atomic deque operation.
    """

    def __init__(self, idle_limit: int, *, pinned: bool = False) -> None:
        self.pinned = pinned
        self._idle_limit = idle_limit
        self._idle: deque[Bytes] = deque()

    def wants(self, nbytes: int) -> bool:
        """Whether a result of this size belongs in a block of ours."""
        return nbytes >= (1 if self.pinned else POOLED_FROM)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self._acquire(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(self._acquire(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def close(self) -> None:
        """Frees what is idle. What is still in use stays valid, and is freed by its last user."""
        self._idle_limit = 0
        self._idle.clear()

    def _acquire(self, nbytes: int) -> Bytes:
        block = self._reuse(size_class(nbytes))
        # NumPy points a view of a view at the original array. The memoryview ends that chain, so that
        # everything derived from this view keeps the view itself alive.
        view = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(view, self._release, block).atexit = False
        return view

    def _reuse(self, size: int) -> Bytes:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.pop()
            except IndexError:
                break
            if block.nbytes == size:
                return block
            self._idle.appendleft(block)
        return self._allocate(size)

    def _allocate(self, size: int) -> Bytes:
        if self.pinned:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size]

    def _release(self, block: Bytes) -> None:
        if not self._idle_limit:
            return
        self._idle.append(block)
        try:
            while len(self._idle) > 1 and (
                len(self._idle) > 64 or sum(each.nbytes for each in self._idle.copy()) > self._idle_limit
            ):
                self._idle.popleft()
        except (IndexError, RuntimeError):
            pass  # Another thread is at the same deque; the next return trims it.
