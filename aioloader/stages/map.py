"""`map`, `filter` and `flat_map`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self, cast

import numpy as np

from aioloader.checks import is_async
from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.jobs import Filtered
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import open_map
from aioloader.engine.pool import StagePool, pool_for
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper, undelivered
from aioloader.executors.job import Dropped, Step
from aioloader.order.columns import picked
from aioloader.order.cursors import FlatMapCursor, Groups, unpack
from aioloader.order.flushing import Divided, Flushed, parts_of_all
from aioloader.order.identity import CHILD, Identity, saved_name
from aioloader.order.ledger import Ledger
from aioloader.tensors.early import EarlyCollation

_MOST_DROPS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class Map(Stage):
    fn: Callable[..., Any]
    options: CheckedOptions
    kind: Literal["map", "filter", "flat_map"] = "map"
    list_size: int | None = None
    keeps_samples: bool = False  # it only pairs each with something that the next stage needs

    @property
    def traits(self) -> Traits:
        return Traits(
            one_to_one=self.kind == "map" and not self.list_size,
            cuts_items=self.kind == "flat_map",
            holds_blocks=self.kind == "flat_map" or bool(self.list_size),
            calls_function=True,
            columns="keeps" if self.kind == "filter" or self.keeps_samples else None,
            serial=self.options.concurrency == 1,
        )

    def length(self, upstream: Length) -> Length:
        if upstream in (0, ENDLESS) or (self.kind == "map" and self.options.policy.errors == "raise"):
            return upstream
        return None

    def without_skips(self) -> Self:
        return replace(self, options=self.options.without_skips())

    def signature(self) -> str:
        return self.kind + (f"(batch_size={self.list_size})" if self.list_size else "")

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [self.signature() + " in order" * self.replays_lists(planned)]

    def show(self) -> str:
        return f"{self.kind}({', '.join([self.name, *self.options.show()])})"

    def in_worker(self) -> Self:
        self.options.check_movable(self.name)
        on = self.options.on or (None if is_async(self.fn) else "process")
        return replace(self, options=replace(self.options, on=on))

    @property
    def fusable(self) -> bool:
        # A thread that is given up takes its `setup` with it, and the tuner would multiply those.
        return not (is_async(self.fn) or self.list_size or self.options.setup) and self.options.concurrency == "auto"

    def fuses_with(self, following: Stage) -> bool:
        return (
            isinstance(following, Map)
            and self.fusable
            and following.fusable
            and self.kind != "flat_map"
            and self.options.executor(is_async=False) == following.options.executor(is_async=False)
            # A retry starts from the job's input, which an earlier function may have changed in place.
            and not following.options.policy.retries
        )

    def step(self, planned: PlannedStage) -> Step:
        step = Step(self.name, planned.key, self.fn, self.kind, is_async(self.fn), self.options.setup, self.list_size)
        return replace(step, draw_key=planned.draw_key, watched=self.options.on is None)

    def replays_lists(self, planned: PlannedStage) -> bool:
        """Whether a resume must rebuild the very same lists, which it can when they do not depend on timing."""
        return self.list_size is not None and planned.ordered and not planned.live

    def layers(self, planned: PlannedStage) -> int:
        return int(self.kind == "flat_map" or self.replays_lists(planned))

    def carried(self, flushed: Sequence[Any]) -> Any:
        return parts_of_all(flushed) if self.kind == "flat_map" else None

    def open_input(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return planned.open_upstream(context, saved)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        fused = [planned]
        while fused[0].fused and fused[0].upstream is not None:
            fused.insert(0, fused[0].upstream)
        stages = [cast(Map, each.stage) for each in fused]
        steps = [stage.step(each) for stage, each in zip(stages, fused, strict=True)]
        if planned.key in context.around:  # In a worker the generators move all the time, so threads cannot be watched.
            steps = [replace(step, cached=True, watched=context.generators is None) for step in steps]
        pool = pool_for(context, planned.key, steps, [stage.options for stage in stages])
        own, before = unpack(saved) if self.layers(planned) else (None, saved)
        drops = any(stage.kind != "map" for stage in stages)
        context = context.for_input(math.inf) if drops else context
        stream = stages[0].open_input(fused[0], context, before)
        if self.list_size and self.replays_lists(planned):
            stream = BlockReader(planned, context, stream, self.list_size, own)
        early = None if drops else _early_collation(planned, context, pool)
        stream = open_map(context, stream, pool, ordered=planned.ordered, live=planned.live, grouping=early)
        if self.replays_lists(planned):
            return undelivered(stream, finished_in(own))
        if drops:
            stream = DropFiltered(stream, live=planned.live)
        return Flatten(stream, own, planned.flushed(saved)) if self.kind == "flat_map" else stream


def _early_collation(planned: PlannedStage, context: Context, pool: StagePool) -> EarlyCollation | None:
    if planned.collation is None or not planned.collation.whole or pool.steps[0].is_async or pool.list_size:
        return None
    in_order = planned.ordered and not (planned.live or context.resharded)
    may_stack = in_order and all(policy == FaultPolicy() for policy in pool.policies)
    stacked = context.whole_batches if may_stack else 0
    return EarlyCollation(planned.collation.size, context.buffers, stacked=stacked, remote=not pool.executor.splits)


class DropFiltered(Wrapper):
    """Takes out the dropped. Each is settled with the next sample kept, so a saved state has no holes."""

    def __init__(self, upstream: Stream, *, live: bool) -> None:
        super().__init__(upstream, Groups(upstream.cursor))
        self._most = 1 if live else _MOST_DROPS  # A live source holds each sample until it is settled.
        self._dropped: list[Any] = []
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        while True:
            if self._dropped and (self._end is not None or len(self._dropped) >= self._most):
                dropped, self._dropped = self._dropped, []
                return Notice(self._upstream.cursor, dropped)
            message = self._end or await self._upstream.pull(want)
            if isinstance(message, End) and self._dropped:
                self._end = message
            elif not isinstance(message, Chunk):
                return message
            elif kept := self._sift(message):
                return kept

    def _sift(self, chunk: Chunk) -> Chunk:
        values = chunk.values
        if type(values) is Filtered:
            values, kept = values.values, np.flatnonzero(values.valid).tolist()
        else:
            values = values if type(values) is list else list(values)
            kept = [at for at, value in enumerate(values) if value is not Dropped]
        if not kept:
            self._dropped += chunk.keys
            return Chunk([], [], [], 0)
        inputs = [*self._dropped, *chunk.keys]
        ends = [0, *[at + 1 + len(self._dropped) for at in kept]]
        keys, self._dropped = [inputs[start:stop] for start, stop in pairwise(ends)], inputs[ends[-1] :]
        size = chunk.nbytes // len(kept) if type(values) is list else chunk.size
        return Chunk(picked(values, kept), picked(chunk.ids, kept), keys, size)


class Flatten(Wrapper):
    """Turns each list of children into samples, leaving out those that a saved state has as delivered."""

    def __init__(self, upstream: Stream, saved: Mapping[str, Any] | None, flushed: Flushed | None) -> None:
        super().__init__(upstream, FlatMapCursor(upstream.cursor, saved, flushed))
        self._begun = {name: Ledger(finished) for name, finished in (saved or {}).items()}
        self._per_parent: float | None = None

    async def pull(self, want: int) -> Message:
        while True:
            parents = 1 if self._per_parent is None else max(1, int(want / self._per_parent))
            message = await self._upstream.pull(parents)
            if not isinstance(message, Chunk):
                return message
            if children := self._spread(message):
                return children

    def _spread(self, chunk: Chunk) -> Chunk:
        values: list[Any] = []
        ids: list[Identity] = []
        keys: list[tuple[Divided, int]] = []
        total = 0
        for children, identity, key in zip(chunk.values, chunk.ids, chunk.keys, strict=True):
            family = Divided(saved_name(identity), key, len(children))
            finished = self._begun.pop(family.name, ())
            numbers = [number for number in range(len(children)) if number not in finished]
            values += [children[number] for number in numbers]
            ids += [(CHILD, identity, number) for number in numbers]
            keys += [(family, number) for number in numbers]
            total += len(children)
        self._per_parent = total / len(chunk)
        return Chunk(values, ids, keys, chunk.nbytes // total)
