"""`repeat`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.passes import InPasses, dump_of_pass, dump_of_passes
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.errors import LoaderError
from aioloader.log import log
from aioloader.order.cursors import unpack
from aioloader.order.identity import PASS
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardSpec

# Passes in a row without a sample before an endless repeat gives up. A random filter may empty a few.
_MOST_EMPTY = 100


@dataclass(frozen=True, kw_only=True)
class Repeat(Stage):
    times: int | None

    spans_ranks: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        if upstream == 0 or self.times == 0:
            return 0
        if self.times is None:
            return ENDLESS
        return None if upstream is None else upstream * self.times

    def signature(self) -> str:
        return f"repeat({self.times})"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Repeating(self, planned, context, saved)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        running = [unpack(dump) for dump in dumps if dump != DONE]
        low = min((Ledger(finished).low for finished, _ in running), default=self.times or 0)
        highs = [max(Ledger(finished).high, *(at + 1 for at, _ in begun or ()), 0) for finished, begun in running]
        high = self.times if DONE in dumps and self.times is not None else max(highs, default=0)
        passes = {number: [dump_of_pass(dump, number) for dump in dumps] for number in range(low, high)}
        return dump_of_passes(
            {at: planned.reshard_upstream(each, spec) for at, each in passes.items()}, [low] if low else None
        )


class _Repeating(InPasses):
    def __init__(self, stage: Repeat, planned: PlannedStage, context: Context, saved: Any) -> None:
        super().__init__(saved)
        finishing = context.spec is not None and context.spec.finishing
        self._times = max(self.begun, default=-1) + 1 if finishing else stage.times
        self._planned = planned
        self._context = context
        self._meter = context.meters.stage(planned.key, stage.name)

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        if self._times is not None and number >= self._times:
            return End()
        if self._times is None and self.empty >= _MOST_EMPTY:
            if not self._context.lanes:
                return End(LoaderError("repeat() would never end: the stages before it give no samples"))
            if not self._meter.warned:
                self._meter.warned = True
                log.warning("a lane has no samples to repeat, so it ends, and its rank may too: use fewer lanes")
            return End()
        draws = self._context.draws
        context = dataclasses.replace(self._context, draws=draws._replace(passes=(*draws.passes, number)))
        return self._planned.open_upstream(context, saved)

    async def pull(self, want: int) -> Message:
        message = await super().pull(want)
        if isinstance(message, Chunk):
            self._meter.count += len(message)
            message.ids = [(PASS, identity, self.number) for identity in message.ids]
        return message
