"""What every source and stage is: an immutable description that can be opened as a stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.resharding import Resharded, reshard_blocks
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.order.cursors import Cursor, unpack
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardCursor, ShardSpec
from aioloader.ranks.world import Shard
from aioloader.sources.iterable.snapshots import earliest

ENDLESS = math.inf
Length = float | None  # a count, ENDLESS, or None when it cannot be known before running


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    shard: Shard | None = None  # only on a pipeline's source

    needs_order: ClassVar[bool] = False  # `ordered=False` applies only after the last such stage
    makes_batches: ClassVar[bool] = False
    cannot_shard: ClassVar[str] = ""  # why, for a source that cannot be

    def length(self, upstream: Length) -> Length:
        return upstream

    def own_length(self, spec: ShardSpec | None) -> Length:
        """Of a source, for one rank."""
        length = self.length(None)
        return length if spec is None or length is None else spec.count(int(length))

    def measured(self, length_of: Callable[[Any], int] = len) -> "Stage":
        """A source that has called the user's `__len__` for the last time, since that may be slow."""
        return self

    def sources(self) -> Sequence["Stage"]:
        return [self]

    @property
    def live(self) -> bool:
        """A source that cannot be read again, so that a new iteration goes on where the last one stopped."""
        return False

    @property
    def never_replays(self) -> bool:
        """A live source of which a new one gives new items, so that a saved position in it means nothing."""
        return False

    def signature(self) -> str:
        """Whatever about this stage gives a saved cursor its meaning."""
        return type(self).__name__

    def open(self, planned: "PlannedStage", context: Context, saved: Any) -> Stream:
        """Starts at `saved`, a dump of the stream's cursor. Runs on the engine's thread and must not block."""
        raise NotImplementedError

    def layers(self, planned: "PlannedStage") -> int:
        """How many times its dump wraps its upstream's, as [its own part, the rest]."""
        return 0

    def reshard(self, planned: "PlannedStage", dumps: Sequence[Any], spec: ShardSpec) -> Any:
        """From the dumps of all ranks of another world size, where `deal` starts on what none of them has begun."""
        if not planned.number:
            streams = [dump[3] if dump and dump[3:] else None for dump in dumps if dump != DONE]
            return [*ShardCursor.reshard(dumps), earliest(streams)]
        for _ in range(self.layers(planned)):
            dumps = [DONE if dump == DONE else unpack(dump)[1] for dump in dumps]
        saved = planned.at(planned.number - 1).reshard(dumps, spec)
        for _ in range(self.layers(planned)):
            saved = [None, saved]
        return saved


def is_live(stages: Sequence[Stage]) -> bool:
    return any(source.live for source in stages[0].sources())


def length_of(stages: Sequence[Stage], spec: ShardSpec | None) -> Length:
    length = stages[0].own_length(spec)
    for stage in stages[1:]:
        length = stage.length(length)
    return length


@dataclass(frozen=True)
class PlannedStage:
    """A stage in its place in one loader's pipeline."""

    stages: Sequence[Stage]
    number: int
    ordered_up_to: int  # stages with a lower number must release in order
    live: bool
    joint: int = -1  # the stage after which old ranks' blocks join in
    origin: float = 0  # the parts of a `mix` have keys in the gap before its own
    spacing: float = 1

    @property
    def key(self) -> float:
        """Tells it from every other stage of the loader, and sorts as the stages run."""
        return self.origin + self.number * self.spacing

    @property
    def stage(self) -> Stage:
        return self.stages[self.number]

    @property
    def ordered(self) -> bool:
        return self.number < self.ordered_up_to

    @property
    def following(self) -> Sequence[Stage]:
        return self.stages[self.number + 1 :]

    def at(self, number: int) -> "PlannedStage":
        return replace(self, number=number)

    def within(self, part: Sequence[Stage], at: int, parts: int) -> "PlannedStage":
        """The end of one of the pipelines that this stage mixes."""
        spacing = self.spacing / parts / (len(part) + 2)
        origin = self.key - self.spacing * (parts - at) / parts + 1.5 * spacing
        return PlannedStage(part, len(part) - 1, len(part), is_live(part), origin=origin, spacing=spacing)

    def with_source(self, source: Stage) -> "PlannedStage":
        """For a source that finds out only as it runs which other it stands for."""
        return replace(self, stages=[source, *self.stages[1:]])

    def open(self, context: Context, saved: Any) -> Stream:
        if isinstance(saved, dict):
            return Resharded(partial(self.stage.open, self), context, saved)
        return self.stage.open(self, context, saved)

    def reshard(self, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        own = partial(self.stage.reshard, self, spec=spec)
        return reshard_blocks(dumps, spec, own) if self.number == self.joint else own(dumps)

    def open_upstream(self, context: Context, saved: Any) -> Stream:
        return self.at(self.number - 1).open(context, saved)


class Wrapper:
    """A stream that is a plain function of the stream before it."""

    def __init__(self, upstream: Stream, cursor: Cursor) -> None:
        self.cursor = cursor
        self._upstream = upstream

    def close(self) -> None:
        self._upstream.close()


class Undelivered(Wrapper):
    """Leaves out the positions that a saved state has as finished."""

    def __init__(self, upstream: Stream, finished: Sequence[int] | None) -> None:
        super().__init__(upstream, upstream.cursor)
        self._finished = Ledger(finished)
        self._high = self._finished.high

    async def pull(self, want: int) -> Message:
        while True:
            message = await self._upstream.pull(want)
            if isinstance(message, Chunk) and min(message.keys) < self._high:
                message = message.pick([at for at, key in enumerate(message.keys) if key not in self._finished])
                if not message:
                    continue
            elif isinstance(message, Notice) and message.cursor is self.cursor and message.keys[0] in self._finished:
                continue
            return message


def holes_in(finished: Sequence[int] | None) -> Sequence[int] | None:
    """A ledger's dump, if it has more than the run from zero that a source jumps over."""
    return finished if finished and len(finished) > 1 else None


def undelivered(upstream: Stream, finished: Sequence[int] | None) -> Stream:
    return Undelivered(upstream, finished) if finished else upstream
