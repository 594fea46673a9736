"""`shard(lanes=)`: the stages before this one run once for each of a rank's lanes, which give an item in turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from aioloader.engine.context import Context, Signal
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.order.interleave import share_of
from aioloader.order.lanes import LaneCursor, LanePosition, Turns, dump_of, hand_over, positions_in
from aioloader.order.sharding import ShardSpec

_PULLED_AHEAD = 3  # lanes beyond the one whose turn it is


@dataclass(frozen=True, kw_only=True)
class Lanes(Stage):
    count: int

    traits: ClassVar[Traits] = Traits(spans_ranks=True)

    def signature(self) -> str:
        return f"shard(lanes={self.count})"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        assert context.spec is not None
        positions = positions_in(saved, self.count, context.spec.rank, context.spec.world)
        streams = {}
        for lane, _, dump in positions:
            spec = ShardSpec(lane, self.count, longest=context.spec.longest)
            streams[lane] = planned.open_upstream(replace(context, spec=spec, lanes=len(positions), lane=lane), dump)
        return _TakingTurns(context, positions, streams, ordered=planned.ordered, resumed=saved is not None)

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        assert planned.upstream is not None
        return dump_of(LanePosition(lane, 0, planned.upstream.renewed(dump)) for lane, _, dump in saved[0])

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return dump_of(hand_over(dumps, self.count, spec.world)[spec.rank])


class _TakingTurns:
    def __init__(
        self,
        context: Context,
        positions: Sequence[LanePosition],
        streams: dict[int, Stream],
        *,
        ordered: bool,
        resumed: bool,
    ) -> None:
        self.cursor = LaneCursor(positions, {lane: each.cursor for lane, each in streams.items()}, resumed=resumed)
        self._context = context
        self._streams = streams
        self._ordered = ordered
        self._turns = Turns(positions)
        self._pulling: dict[int, asyncio.Task[None]] = {}
        self._pulled: dict[int, Message] = {}
        self._offsets: dict[int, int] = {}  # into a chunk that has been pulled
        self._size: int | None = None  # of the latest item
        self._nbytes = 0
        self._arrived = Signal()

    async def pull(self, want: int) -> Message:
        while self._turns.lanes:
            self._pull_lanes(want)
            if (lane := self._ready_lane()) is None:
                await self._arrived.wait()
            elif isinstance(self._pulled[lane], Chunk):
                return self._take(want)
            elif isinstance(message := self._pulled.pop(lane), End) and message.error is None:
                self._turns.ended(lane)
                self._streams.pop(lane).close()
            else:
                return message
        return End()

    def close(self) -> None:
        for task in self._pulling.values():
            task.cancel()
        for stream in self._streams.values():
            stream.close()
        for held in (self._pulling, self._pulled, self._streams):  # A cancelled task refers back to this.
            held.clear()
        self._context.budget.report(self, 0)

    def _ready_lane(self) -> int | None:
        lanes = self._turns.lanes
        return next((lane for lane in (lanes[:1] if self._ordered else lanes) if lane in self._pulled), None)

    def _pull_lanes(self, want: int) -> None:
        """What a lane is asked for is worked on even when memory is full, so later turns are asked only with room."""
        lanes, context = self._turns.lanes, self._context
        share = -(-want // len(lanes))
        ahead = 1 if self._size is None else context.budget.room // max(1, share * self._size)
        if context.calls_ahead:
            ahead = min(ahead, _PULLED_AHEAD if self._ordered else len(lanes))
        for turn, lane in enumerate(lanes[: 1 + ahead]):
            own = share if context.calls_ahead else share_of(want, turn, len(lanes))
            if own and lane not in self._pulled and lane not in self._pulling:
                self._pulling[lane] = context.spawn(self._pull_lane(lane, own))

    async def _pull_lane(self, lane: int, want: int) -> None:
        message = self._pulled[lane] = await self._streams[lane].pull(want)
        del self._pulling[lane]
        if isinstance(message, Chunk):
            self._size, self._offsets[lane] = message.size, 0
            self._nbytes += message.nbytes
            self._context.budget.report(self, self._nbytes)
        self._arrived.wake()

    def _take(self, want: int) -> Chunk:
        values: list[Any] = []
        ids, keys, nbytes = [], [], 0
        while len(values) < want and (lane := self._ready_lane()) is not None:
            chunk = self._pulled[lane]
            if not isinstance(chunk, Chunk):
                break
            at = self._offsets[lane]
            values.append(chunk.values[at])
            ids.append(chunk.ids[at])
            keys.append((lane, chunk.keys[at]))
            nbytes += chunk.size
            self._offsets[lane] += 1
            if at + 1 == len(chunk):
                del self._pulled[lane]
            self._turns.gave(lane)
        self._nbytes -= nbytes
        self._context.budget.report(self, self._nbytes)
        return Chunk(values, ids, keys, nbytes // len(values))
