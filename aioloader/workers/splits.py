"""How a pipeline's work is shared among workers, and how what they send is counted as delivered.

There are two splits. In both, `lanes` gives each worker's lanes, which take turns as those of `shard` do. `share` says
where a new worker starts, so as to go on after all that was `received`. `key` and `notice` take an entry in its turn.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, cast

from aioloader.engine.context import Context
from aioloader.engine.stage import Stage
from aioloader.engine.stream import Backlog, Chunk, Notice
from aioloader.order.cursors import Cursor, batch_cursor, unpack
from aioloader.order.lanes import LaneCursor, LanePosition, Turns, dump_of, positions_in
from aioloader.order.sharding import BatchSizes, Stride
from aioloader.sources.indexed import Indexed
from aioloader.stages.batch import Batch
from aioloader.workers.messages import LaneEntry, LatestDump


class _ReceivedLane:
    """How far a lane has been received."""

    def __init__(self, position: LanePosition) -> None:
        self.given = position.given
        self.cursor = LatestDump(position.dump)


class ByLanes:
    """Each worker runs some of the rank's lanes, or one runs the whole of a pipeline that has none."""

    workers_count_evening = True  # what `shard` pads and drops

    def __init__(self, lanes: int | None, workers: int, context: Context, saved: Any) -> None:
        spec, self._whole = context.spec, not lanes
        positions = positions_in(saved, lanes, *spec[:2]) if lanes and spec else [LanePosition(0, 0, saved)]
        by_lane = {each.lane: each for each in positions}
        in_turn = [by_lane[lane] for lane in Turns(positions).lanes]
        self.lanes = [in_turn[worker::workers] for worker in range(min(workers, len(in_turn)))]
        self._cursors = {each.lane: LatestDump(each.dump) for each in positions}
        self._received = {each.lane: _ReceivedLane(each) for each in positions}
        self.cursor: Cursor = (
            self._cursors[0] if self._whole else LaneCursor(positions, self._cursors, resumed=saved is not None)
        )

    def share(self, worker: int) -> tuple[Any, None]:
        running = [(each.lane, self._received.get(each.lane)) for each in self.lanes[worker]]
        positions = [LanePosition(lane, found.given, found.cursor.dump()) for lane, found in running if found]
        return positions[0].dump if self._whole else dump_of(positions), None

    def received(self, entry: LaneEntry) -> None:
        if entry.kind == "end":
            del self._received[entry.lane]
        elif entry.kind != "error":
            self._received[entry.lane].cursor.settle([entry.dump])
            self._received[entry.lane].given += entry.kind == "item"

    async def key(self, entry: LaneEntry) -> Any:
        return entry.dump if self._whole else (entry.lane, entry.dump)

    async def notice(self, entry: LaneEntry) -> Notice:
        return Notice(self._cursors[entry.lane], [entry.dump])

    async def finish(self) -> None:
        pass


class ByBatches:
    """Of n workers, each makes every nth batch of an indexed source. The indices are drawn here too, for the cursor."""

    workers_count_evening = False

    def __init__(self, stages: Sequence[Stage], workers: int, context: Context, saved: Any) -> None:
        at = next((at for at, stage in enumerate(stages) if isinstance(stage, Batch)), 0)
        self._batched = bool(at)
        own, before = unpack(saved) if at else (None, saved)
        self._indices = cast(Indexed, stages[0]).open_indices(context, before)
        self.cursor: Cursor = self._indices.cursor
        self._sizes = BatchSizes(1)
        if isinstance(batch := stages[at], Batch):
            number, self._sizes = batch.start(own, stages[:at], context.spec)
            self.cursor = batch_cursor(self.cursor, number, self._sizes, resumed=own is not None)
        self._next_sizes = self._sizes.each()
        self.lanes = [[LanePosition(worker)] for worker in range(workers)]
        self._saved = saved
        self._received = [0] * workers
        self._backlog = Backlog()
        self._keys: list[deque[Sequence[Any]]] = [deque() for _ in range(workers)]  # of each one's next batches
        self._next = 0  # the worker that the next indices are for

    def share(self, worker: int) -> tuple[Any, Stride]:
        return self._saved, Stride(worker, len(self.lanes), self._sizes, self._received[worker])

    def received(self, entry: LaneEntry) -> None:
        self._received[entry.lane] += entry.kind in ("item", "notice")

    async def key(self, entry: LaneEntry) -> Any:
        keys = await self._keys_for(entry.lane)
        return keys if self._batched else keys[0]

    async def notice(self, entry: LaneEntry) -> Notice:
        """It stands for the short batch that `drop_last` leaves out."""
        return Notice(self._indices.cursor, await self._keys_for(entry.lane))

    async def finish(self) -> None:
        await self._indices.pull(1)  # At their end they count what `shard` has dropped.

    async def _keys_for(self, worker: int) -> Sequence[Any]:
        backlog = self._backlog
        while not self._keys[worker]:
            size = next(self._next_sizes)
            while backlog.count < size and isinstance(chunk := await self._indices.pull(size - backlog.count), Chunk):
                backlog.add(chunk)
            self._keys[self._next].append(backlog.take(min(size, backlog.count)).keys)
            self._next = (self._next + 1) % len(self._keys)
        return self._keys[worker].popleft()


Split = ByLanes | ByBatches


def spreads_by_batches(stages: Sequence[Stage]) -> bool:
    """Whether the indices alone say what each batch holds, and any worker may make any batch."""
    batches = [stage for stage in stages if stage.traits.batching]
    if (
        not isinstance(stages[0], Indexed)
        or stages[0].length(None) is None
        or len(batches) > 1
        or any(stage.traits.serial for stage in stages)
    ):
        return False
    return all(
        (stage.traits.one_to_one or stage.traits.batching) and stage.length(1) is not None for stage in stages[1:]
    )
