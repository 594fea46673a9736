"""Copying a sample's large arrays into its batch as soon as the sample is made.

The array is then still in the cache, and is freed at once for the next sample to reuse. The row is a
prediction. When a skip or a reordering makes it wrong, `collate` sees that and copies again.
"""

import threading
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.tensors.buffers import BufferPool

PLACED_FROM = 32 * 1024


class PlacedRow:
    """Stands in a sample for an array that now lies in `slab[index]`."""

    __slots__ = ("index", "slab")

    def __init__(self, slab: NDArray[Any], index: int) -> None:
        self.slab = slab
        self.index = index

    @property
    def array(self) -> NDArray[Any]:
        row: NDArray[Any] = self.slab[self.index]
        return row

    @property
    def nbytes(self) -> int:
        return self.slab.strides[0]


def plain_array(value: Any) -> NDArray[Any] | None:
    """`value` as an array of numbers that torch can view, if it is one or an ordinary CPU tensor."""
    if type(value) is torch.Tensor:
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, on a device, or with a gradient
            return None
    if isinstance(value, np.ndarray) and value.dtype.char in "?bBhHiIlLqefdFD" and value.dtype.isnative:
        return value
    return None


class BatchBuffer:
    """The buffers of one future batch. Each row is written once, so a late worker cannot change a batch."""

    def __init__(self, size: int, pool: BufferPool) -> None:
        self.size = size
        self._pool = pool
        self._lock = threading.Lock()
        self._taken: set[int] = set()
        self._slabs: dict[tuple[Any, ...], NDArray[Any]] = {}

    @property
    def used(self) -> bool:
        return bool(self._slabs)

    def place(self, sample: Any, index: int) -> Any:
        """`sample` with its large arrays replaced by rows. The original is not changed."""
        with self._lock:
            if index in self._taken:
                return sample
            self._taken.add(index)
        return self._place(sample, index, ())

    def _place(self, value: Any, index: int, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            if len(value) > 16:
                return value
            return kind([self._place(item, index, (*path, at)) for at, item in enumerate(value)])
        if kind is dict:
            return {key: self._place(item, index, (*path, key)) for key, item in value.items()}
        array = plain_array(value)
        if array is None or array.nbytes < PLACED_FROM:
            return value
        with self._lock:
            slab = self._slabs.get(path)
            if slab is None:
                slab = self._slabs[path] = self._pool.array((self.size, *array.shape), array.dtype)
        if slab.shape[1:] != array.shape or slab.dtype != array.dtype:
            return value
        slab[index] = array
        return PlacedRow(slab, index)


RowSlot: TypeAlias = tuple[BatchBuffer, int]


class RowPlanner:
    """Predicts the batch and the row of each sample, in the order in which the samples are started."""

    def __init__(self, size: int, pool: BufferPool) -> None:
        self.size = size
        self._pool = pool
        self._number = -1
        self._buffer: BatchBuffer | None = None

    def slots(self, start: int, count: int) -> list[RowSlot]:
        """For the `count` samples from the `start`th that `batch` will see."""
        slots = []
        for position in range(start, start + count):
            number, index = divmod(position, self.size)
            if number != self._number or self._buffer is None:
                self._number, self._buffer = number, BatchBuffer(self.size, self._pool)
            slots.append((self._buffer, index))
            if index == self.size - 1:
                self._buffer = None
        return slots


class PlaceRows:
    """A job's hook that places each result. A worker process gets only the rows' numbers, and has its own buffers."""

    first = 1

    def __init__(self, slots: list[RowSlot]) -> None:
        self._slots = slots

    def __call__(self, results: list[Any], failed: bool) -> int:
        buffer, row = self._slots[len(results) - 1]
        with suppress(Exception):  # `batch` then meets the same fault, and can name the sample.
            results[-1] = buffer.place(results[-1], row)
        return len(results) + 1

    def part(self, start: int, stop: int) -> "PlaceRows":
        return PlaceRows(self._slots[start:stop])

    def __getstate__(self) -> tuple[int, int, int]:
        buffer, row = self._slots[0]
        return buffer.size, row, len(self._slots)

    def __setstate__(self, state: tuple[int, int, int]) -> None:
        self._sent = state

    def in_process(self, buffers: BufferPool) -> "PlaceRows":
        size, row, count = self._sent
        return PlaceRows(RowPlanner(size, buffers).slots(row, count))
