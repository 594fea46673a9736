"""`repeat`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.passes import BORROWED, InPasses, is_borrowed, reshard_passes
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.errors import LoaderError
from aioloader.order.columns import repeated
from aioloader.order.flushing import consume
from aioloader.order.identity import PASS, Tagged
from aioloader.order.sharding import ShardSpec

# Passes in a row without a sample before an endless repeat gives up. A random filter may empty a few.
_MOST_EMPTY = 100


@dataclass(frozen=True, kw_only=True)
class Repeat(Stage):
    times: int | None
    borrows: bool = True  # a rank or lane with an empty share repeats the whole source
    implied: bool = False  # it was written after the mix that it is in

    traits: ClassVar[Traits] = Traits(spans_ranks=True, columns="keeps")

    def length(self, upstream: Length) -> Length:
        if self.times is None:
            return ENDLESS if self.borrows or upstream != 0 else 0
        if self.times == 0:
            return 0
        return None if upstream is None else upstream * self.times

    def signature(self) -> str:
        return f"repeat({self.times})"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Repeating(self, planned, context, saved)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return reshard_passes(planned, dumps, spec, self.times)


class _Repeating(InPasses):
    def __init__(self, stage: Repeat, planned: PlannedStage, context: Context, saved: Any) -> None:
        super().__init__(saved)
        finishing = context.spec is not None and context.spec.finishing
        self._times = max(self.begun, default=-1) + 1 if finishing else stage.times
        self._borrows = stage.borrows and stage.times is None and context.spec is not None and context.spec.world > 1
        self._ends_quietly = not stage.borrows and bool(context.lanes)
        self._planned = planned
        self._context = context
        self._meter = context.meters.stage(planned.key, stage.name)

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        if self._times is not None and number >= self._times:
            return End()
        if self._times is None and self.empty >= _MOST_EMPTY:
            error = LoaderError("repeat() would never end: the stages before it give no samples")
            return End(None if self._ends_quietly else error)
        draws = self._context.draws
        context = dataclasses.replace(self._context, draws=draws._replace(passes=(*draws.passes, number)))
        return (_OwnOrWhole if self._borrows else PlannedStage.open_upstream)(self._planned, context, saved)

    async def pull(self, want: int) -> Message:
        message = await super().pull(want)
        if isinstance(message, Chunk):
            self._meter.count += len(message)
            message.ids = Tagged.of(PASS, message.ids, repeated(self.number, len(message)))
        return message


class _OwnOrWhole:
    """One pass of a rank or lane: its own share, or the whole source if that share is empty."""

    def __init__(self, planned: PlannedStage, context: Context, saved: Any) -> None:
        self.cursor = self
        self._planned = planned
        self._context = context
        self._may_borrow = saved is None
        self._borrowed = is_borrowed(saved)
        self._stream = self._whole(saved[1]) if self._borrowed else planned.open_upstream(context, saved)

    def _whole(self, saved: Any) -> Stream:
        spec, draws = self._context.spec, self._context.draws
        assert spec is not None
        draws = draws._replace(passes=(*draws.passes, spec.rank))  # Each borrower has an order and draws of its own.
        whole = ShardSpec(0, 1, finishing=spec.finishing)
        return self._planned.open_upstream(dataclasses.replace(self._context, spec=whole, draws=draws), saved)

    async def pull(self, want: int) -> Message:
        message = await self._stream.pull(want)
        if self._may_borrow and isinstance(message, End) and message.error is None:
            self._stream.close()
            self._stream, self._may_borrow, self._borrowed = self._whole(None), False, True
            return await self._stream.pull(want)
        self._may_borrow &= not isinstance(message, Chunk)
        return message

    def close(self) -> None:
        self._stream.close()

    def settle(self, keys: Sequence[Any]) -> None:
        self._stream.cursor.settle(keys)

    def touch(self, keys: Sequence[Any]) -> None:
        self._stream.cursor.touch(keys)

    def consume(self, keys: Sequence[Any]) -> None:
        consume(self._stream.cursor, keys)

    def dump(self) -> Any:
        dump = self._stream.cursor.dump()
        return [BORROWED, dump] if dump and self._borrowed else dump
