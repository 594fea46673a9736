"""`take`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.stage import Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.observe.meters import Meter
from aioloader.order.cursors import Counted, unpack
from aioloader.order.sharding import DONE, ShardSpec


@dataclass(frozen=True, kw_only=True)
class Take(Stage):
    count: int

    traits: ClassVar[Traits] = Traits(takes_first=True, needs_order=True, spans_ranks=True, columns="keeps")

    def length(self, upstream: Length) -> Length:
        return None if upstream is None else min(upstream, self.count)

    def signature(self) -> str:
        return f"take({self.count})"

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        pairs = [(self.count, DONE) if dump == DONE else unpack(dump) for dump in dumps]
        before = planned.reshard_upstream([before for _, before in pairs], spec)
        return [max(taken or 0 for taken, _ in pairs), before]

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        assert planned.upstream is not None
        return [None, planned.upstream.renewed(saved[1])]

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        taken, before = unpack(saved)
        taken = 0 if context.continues_live else taken or 0
        left, known = self.count - taken, context.within_bound
        inner = replace(
            context, calls_ahead=min(context.calls_ahead, left), within_bound=known and (lambda: min(known(), left))
        )
        return _Taking(planned.open_upstream(inner, before), taken, left, context.meters.stage(planned.key, self.name))


class _Taking(Wrapper):
    def __init__(self, upstream: Stream, taken: int, left: int, meter: Meter) -> None:
        super().__init__(upstream, Counted(upstream.cursor, taken))
        self._left = left
        self._meter = meter

    async def pull(self, want: int) -> Message:
        if not self._left:
            return End()
        message = await self._upstream.pull(min(want, self._left))
        if isinstance(message, Chunk):
            message = message.cut(0, self._left)
            self._left -= len(message)
            self._meter.count += len(message)
            if not self._left:
                self._upstream.close()
        return message
