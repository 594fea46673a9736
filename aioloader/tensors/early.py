"""Choosing how a worker begins the collation of its own results: by placing large samples, or stacking small ones."""

from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.placement import PLACED_FROM, PlaceRows, RowPlanner
from aioloader.tensors.stacking import StackBatches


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
