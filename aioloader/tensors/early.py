"""The part of a collation that a worker does, on its own results."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader.order.columns import Column, Columns, Runs
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator, has_custom_types
from aioloader.tensors.placement import PLACED_FROM, PlaceRows, RowPlanner
from aioloader.tensors.samples import size_of
from aioloader.tensors.table import Record, row_size

# Collating a batch of small samples in the worker that made them, the moment that it is complete.
#
# Thousands of samples waiting between two stages set off Python's garbage collector, which then takes longer than
# making them did: small dicts take twice the CPU time without this. It is only for a stage whose results are known to
# reach `batch` one for one, and in order.

_LEAVES = frozenset({int, float, bool, str, bytes, np.ndarray, torch.Tensor})
_QUICK_BYTES = 1 << 20


class Stacked:
    """Stands in for samples of one batch. Any that were read before it was made are still themselves."""

    __slots__ = ("batch", "nbytes")

    def __init__(self, batch: Any, nbytes: int) -> None:
        self.batch = batch
        self.nbytes = nbytes  # for each sample


def stacked_among(samples: list[Any]) -> Stacked | None:
    if type(samples) is not list:
        return None
    if type(samples[-1]) is not Stacked and Stacked not in map(type, samples):
        return None
    found: Stacked = next(sample for sample in reversed(samples) if type(sample) is Stacked)
    return found


def is_quick(samples: Sequence[Any]) -> bool:
    """Whether collating them is brief, and runs none of the user's code."""
    if isinstance(samples, Columns):
        return row_size(samples) * len(samples) <= _QUICK_BYTES and _are_plain(samples) and not has_custom_types()
    first = samples[0]
    if type(first) is Stacked:
        return True
    return _is_plain(first) and size_of(first) * len(samples) <= _QUICK_BYTES and not has_custom_types()


def _are_plain(rows: Column) -> bool:
    if isinstance(rows, Columns):
        return _are_plain(rows.base) if isinstance(rows, Runs) else all(map(_are_plain, rows.columns.values()))
    return type(rows) is np.ndarray or _is_plain(rows[0])


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (tuple, list, dict, Record) and depth < 3 and len(value) <= 32:
        return all(_is_plain(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return kind in _LEAVES or isinstance(value, np.number)


class StackBatches(NamedTuple):
    """A job's hook that collates each batch whose samples are all the job's."""

    size: int
    position: int  # of the job's first sample, among those that `batch` will see
    buffers: BufferPool

    @property
    def first(self) -> int:
        return self.size + -self.position % self.size

    def __call__(self, results: list[Any], failed: bool) -> int:
        samples = results[-self.size :]
        if not failed and is_quick(samples):
            with suppress(Exception):  # `batch` then meets the same fault, and can name the samples.
                results[-self.size :] = [
                    Stacked(Collator(self.buffers).batch(samples), size_of(samples[0]))
                ] * self.size
        return len(results) + self.size

    def part(self, start: int, stop: int) -> "StackBatches":
        return self._replace(position=self.position + start)

    def in_process(self, buffers: BufferPool) -> "StackBatches":
        return self._replace(buffers=buffers)


# Choosing how a worker begins the collation of its own results: by placing large samples, or stacking small ones.


class EarlyCollation:
    """`stacked`: how many batches are sure to be the next results. `remote`: each worker has its own buffers."""

    def __init__(self, size: int, buffers: BufferPool, *, stacked: int, remote: bool) -> None:
        self._rows = RowPlanner(size, buffers)
        self._size = size
        self._buffers = buffers
        self._remote = remote
        self._stacks = stacked > 0 and size > 1 and not remote
        self._stacked_until = stacked * size

    def group_size(self, job_size: int, result_size: int, item_size: int, memory: int) -> int:
        """The batch size, if a job should be whole batches: a worker can stack only what it has made itself."""
        if self._stacks and 2 * job_size >= self._size:
            return self._size if self._size * item_size <= memory // 16 else 0
        return (
            self._size if self._remote and result_size >= PLACED_FROM and self._size * item_size <= memory // 4 else 0
        )

    def hook(self, position: int, count: int, result_size: int | None) -> PlaceRows | StackBatches | None:
        if result_size is None or result_size >= PLACED_FROM:
            return PlaceRows(self._rows.slots(position, count))
        stacks = self._stacks and position + count <= self._stacked_until
        return StackBatches(self._size, position, self._buffers) if stacks else None
