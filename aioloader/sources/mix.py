"""`mix`: a source whose items come from several pipelines."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from aioloader.engine.context import Context
from aioloader.engine.plan import plan_stages
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, is_live, length_of, show
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.order.draws import Draw
from aioloader.order.identity import MIXED
from aioloader.order.joined import Mixed, MixedDump
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import digest
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.pipeline import Pipeline, stages_of
from aioloader.sources.base import show_source

T = TypeVar("T")

_PAGE = 1024


def mix(
    pipelines: Iterable[Pipeline[T]],
    weights: Iterable[float] | None = None,
    *,
    until: Literal["first", "last"] = "first",
    name: str | None = None,
) -> Pipeline[T]:
    """Draws each item from one of `pipelines`, by weight, until the first or the last of them runs out.

    `pipelines` may be a dict from each pipeline to its weight.
    """
    given = [] if isinstance(pipelines, Pipeline) else list(pipelines)
    if not given or not all(isinstance(each, Pipeline) for each in given):
        raise TypeError("mix() takes a list of one or more pipelines, such as [source(a), read(b)]")
    if weights is None and isinstance(pipelines, Mapping):
        weights = pipelines.values()
    shares = [1.0] * len(given) if weights is None else list(map(float, weights))
    if len(shares) != len(given) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights must be {len(given)} numbers, none negative and not all zero, not {shares}")
    if until not in ("first", "last"):
        raise ValueError(f"until must be 'first' or 'last', not {until!r}")
    parts = [stages_of(each) for each in given]
    if any(part[0].shard != parts[0][0].shard for part in parts):
        raise ValueError("the pipelines of a mix must be sharded alike: shard none of them, and write mix(...).shard()")
    shares = [share / sum(shares) for share in shares]
    return Pipeline((Mix(name=name or "mix", parts=parts, weights=shares, until=until, shard=parts[0][0].shard),))


@dataclass(frozen=True, kw_only=True)
class Mix(Stage):
    parts: Sequence[Sequence[Stage]]
    weights: Sequence[float]
    until: Literal["first", "last"]

    def sources(self) -> Sequence[Stage]:
        return [source for part in self.parts for source in part[0].sources()]

    def measured(self, length_of: Callable[[Any], int] = len) -> "Mix":
        return replace(self, parts=[(part[0].measured(length_of), *part[1:]) for part in self.parts])

    def in_worker(self) -> "Mix":
        return replace(self, shard=None, parts=[[stage.in_worker() for stage in part] for part in self.parts])

    def own_length(self, spec: ShardSpec | None) -> Length:
        lengths = [length_of(part, spec) for part, weight in zip(self.parts, self.weights, strict=True) if weight]
        if (all if self.until == "first" else any)(length == ENDLESS for length in lengths):
            return ENDLESS
        known = [length for length in lengths if length is not None]
        return sum(known) if len(known) == len(lengths) and (self.until == "last" or len(known) == 1) else None

    def signature(self) -> str:
        return f"mix(weights={[round(weight, 9) for weight in self.weights]}, until={self.until!r})"

    def signatures(self, planned: PlannedStage) -> list[str]:
        inside = [(at, each) for at in range(len(self.parts)) for each in self._plan(planned, at)]
        texts = [f"{text} in the mix's pipeline {at}" for at, each in inside for text in each.stage.signatures(each)]
        return [self.signature(), *texts]

    def show(self) -> str:
        weighted = zip(self.weights, self.parts, strict=True)
        return show_source(self.name, [f"{weight:.3g} x [{show(part)}]" for weight, part in weighted])

    def shuffled(self, *, must: bool) -> "Mix | None":
        firsts = [part[0].shuffled(must=must) for part in self.parts]
        parts = [(first or part[0], *part[1:]) for first, part in zip(firsts, self.parts, strict=True)]
        return None if must and None in firsts else replace(self, parts=parts)

    def interleaved(self, files: int) -> "Mix | None":
        firsts = [part[0].interleaved(files) for part in self.parts]
        parts = [(first or part[0], *part[1:]) for first, part in zip(firsts, self.parts, strict=True)]
        return replace(self, parts=parts) if any(firsts) else None

    def warnings(self, later: Sequence[Stage], lanes: int | None) -> list[str]:
        return [warning for part in self.parts for warning in part[0].warnings([*part[1:], *later], lanes)]

    @property
    def makes_batches(self) -> bool:
        return any(stage.makes_batches for part in self.parts for stage in part)

    def _plan(self, planned: PlannedStage, at: int) -> list[PlannedStage]:
        """The parts' keys lie in the gap before the mix's own."""
        count = len(self.parts)
        spacing = planned.spacing / count / (len(self.parts[at]) + 2)
        origin = planned.key - planned.spacing * (count - at) / count + 1.5 * spacing
        return plan_stages(self.parts[at], origin=origin, spacing=spacing, mixed=True)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        finished, dumps = saved or (None, [None] * len(self.parts))
        streams = []
        for at, (part, dump) in enumerate(zip(self.parts, dumps, strict=True)):
            # A negative number is no pass of `repeat`, so each part has draws of its own.
            own = replace(context, draws=context.draws._replace(passes=(*context.draws.passes, -1 - at)))
            if planned.live and not is_live(part):  # Beside a stream that goes on, it starts anew with each epoch.
                own = replace(own, draws=own.draws._replace(epoch=context.epoch), continues_live=False)
                dump = None if context.continues_live else dump
            streams.append(self._plan(planned, at)[-1].open(own, dump))
        return _Mixing(self, planned, context, streams, finished)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = []
        for at in range(len(self.parts)):
            old = [DONE if dump == DONE else dump and MixedDump(*dump).sources[at] for dump in dumps]
            own.append(self._plan(planned, at)[-1].reshard(old, spec))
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
