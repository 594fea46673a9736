"""`mix`: a source whose items come from several pipelines."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from aioloader.engine.context import Context
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, is_live, length_of
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.order.draws import Draw
from aioloader.order.identity import MIXED
from aioloader.order.joined import Mixed
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import digest
from aioloader.order.sharding import DONE, ShardSpec

_PAGE = 1024


@dataclass(frozen=True, kw_only=True)
class Mix(Stage):
    parts: Sequence[Sequence[Stage]]
    weights: Sequence[float]
    until: Literal["first", "last"]

    def sources(self) -> Sequence[Stage]:
        return [source for part in self.parts for source in part[0].sources()]

    def measured(self, length_of: Callable[[Any], int] = len) -> "Mix":
        return replace(self, parts=[(part[0].measured(length_of), *part[1:]) for part in self.parts])

    def own_length(self, spec: ShardSpec | None) -> Length:
        lengths = [length_of(part, spec) for part, weight in zip(self.parts, self.weights, strict=True) if weight]
        if (all if self.until == "first" else any)(length == ENDLESS for length in lengths):
            return ENDLESS
        known = [length for length in lengths if length is not None]
        return sum(known) if len(known) == len(lengths) and (self.until == "last" or len(known) == 1) else None

    def signature(self) -> str:
        return f"mix(weights={[round(weight, 9) for weight in self.weights]}, until={self.until!r})"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        finished, dumps = saved or (None, [None] * len(self.parts))
        streams = []
        for at, (part, dump) in enumerate(zip(self.parts, dumps, strict=True)):
            # A negative number is no pass of `repeat`, so each part has draws of its own.
            own = replace(context, draws=context.draws._replace(passes=(*context.draws.passes, -1 - at)))
            if planned.live and not is_live(part):  # Beside a stream that goes on, it starts anew with each epoch.
                own = replace(own, draws=own.draws._replace(epoch=context.epoch), continues_live=False)
                dump = None if context.continues_live else dump
            streams.append(planned.within(part, at, len(self.parts)).open(own, dump))
        return _Mixing(self, planned, context, streams, finished)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = []
        for at, part in enumerate(self.parts):
            old = [DONE if dump == DONE else dump and dump[1][at] for dump in dumps]
            own.append(planned.within(part, at, len(self.parts)).reshard(old, spec))
        return [None, own]


class _Mixing:
    def __init__(
        self, stage: Mix, planned: PlannedStage, context: Context, streams: list[Stream], finished: Any
    ) -> None:
        spec = context.spec
        self.cursor = Mixed([stream.cursor for stream in streams], finished)
        self._streams = streams
        self._to_the_last = stage.until == "last" or (spec is not None and spec.finishing)
        self._draw = Draw(stage.weights, digest("mix", *context.draws, spec.rank if spec else 0))
        self._meter = context.meters.stage(planned.key, stage.name)
        self._finished = Ledger(finished)
        self._planned: deque[tuple[int, int]] = deque()  # each draw's number and winner
        self._next = self._finished.low  # the first draw that is not planned
        self._ready: list[deque[tuple[Any, Any, Any, int]]] = [deque() for _ in streams]
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        while self._end is None and self._draw.running:
            while not self._planned:
                self._plan(self._next)
            draw, source = self._planned[0]
            if self._ready[source]:
                return self._take(want)
            needed = sum(winner == source for _, (_, winner) in zip(range(want), self._planned, strict=False))
            message = await self._streams[source].pull(needed)
            if isinstance(message, Chunk):
                sizes = [message.size] * len(message)
                self._ready[source].extend(zip(message.values, message.ids, message.keys, sizes, strict=True))
            elif not isinstance(message, End):
                return message
            elif message.error is not None or not self._to_the_last:
                self._end = message
            else:
                self._draw.retire(source)
                self._planned.clear()
                self._next = draw
        return self._end or End()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _plan(self, start: int) -> None:
        self._next = start + _PAGE
        winners = enumerate(self._draw.winners(start, self._next), start)
        self._planned.extend(pair for pair in winners if pair[0] not in self._finished)

    def _take(self, want: int) -> Chunk:
        values: list[Any] = []
        ids, keys, nbytes, planned = [], [], 0, self._planned
        while planned and len(values) < want and self._ready[planned[0][1]]:
            draw, source = planned.popleft()
            value, identity, key, size = self._ready[source].popleft()
            values.append(value)
            ids.append((MIXED, identity, source))
            keys.append((draw, source, key))
            nbytes += size
        self._meter.count += len(values)
        return Chunk(values, ids, keys, nbytes // len(values))
