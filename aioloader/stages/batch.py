"""`batch`: gathering samples on the engine's loop, then collating them in threads."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from aioloader.checks import is_async
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.source import length_of, source_of
from aioloader.engine.stage import ENDLESS, Batching, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Backlog, Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.errors import StateError
from aioloader.executors.job import Step
from aioloader.observe.meters import Meter
from aioloader.order.cursors import batch_cursor, unpack
from aioloader.order.identity import BATCH, PARTS, Identity, Parts, describe
from aioloader.order.sharding import DONE, BatchSizes, ShardSpec
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import collate
from aioloader.tensors.early import is_quick, stacked_among
from aioloader.tensors.table import collator_for

Collate = Callable[[list[Any]], Any]

_SURPLUS = 32


class Gathered(NamedTuple):
    samples: list[Any]
    ids: Sequence[Identity]
    number: int  # the batch's


@dataclass(frozen=True, kw_only=True)
class Batch(Stage):
    size: int
    drop_last: bool
    collate: Collate | None
    max_wait: float | None

    @property
    def traits(self) -> Traits:
        batching = Batching(self.size, self.drop_last, self.stacks, whole=self.max_wait is None)
        return Traits(
            joins_items=True,
            makes_batches=True,
            batching=batching,
            spans_ranks=True,
            columns="takes" if self.stacks else None,
        )

    @property
    def stacks(self) -> bool:
        return is_default(self.collate)

    def length(self, upstream: Length) -> Length:
        if upstream is None or upstream == ENDLESS:
            return upstream
        if self.max_wait is not None:
            return None
        return upstream // self.size if self.drop_last else -(-upstream // self.size)

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [self.show() if planned.counted else "batch"]

    def show(self) -> str:
        return f"batch({self.size})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        """Where it can be told what each new rank has left, the last batches even them out."""
        saved, upstream, shard = (
            super().reshard(planned, dumps, spec),
            planned.upstream,
            source_of(planned.stages).shard,
        )
        evens = (
            planned.evens and upstream and upstream.joins_ranks and not (self.drop_last or self.max_wait is not None)
        )
        if evens and upstream and shard and shard.even == "auto" and upstream.remaining(saved[1], spec) is not None:
            before = [DONE if dump == DONE else unpack(dump)[1] for dump in dumps]
            ranks = [spec._replace(rank=rank) for rank in range(spec.world)]
            counts = [upstream.remaining(upstream.reshard(before, rank), rank) or 0 for rank in ranks]
            if BatchSizes(self.size, min(counts), max(counts)).possible:
                return [[0, counts[spec.rank], max(counts)], saved[1]]
        return saved

    def remaining(self, planned: PlannedStage, saved: Any, spec: ShardSpec) -> int | None:
        own = unpack(saved)[0]
        return BatchSizes(self.size, *own[1:]).steps if isinstance(own, list) else None

    def start(self, own: Any, before: Sequence[Stage], spec: ShardSpec | None) -> tuple[int, BatchSizes]:
        """The next batch's number and the sizes from there on, given the own part of its dump."""
        if isinstance(own, list):
            if not (sizes := BatchSizes(self.size, *own[1:])).possible:
                raise StateError(f"what is left cannot be cut into equally many batches of {self.size}: keep the size")
            return own[0], sizes
        if own or spec is None or not spec.longest:
            return own or 0, BatchSizes(self.size)
        return 0, BatchSizes(self.size, int(length_of(before, spec._replace(even=None)) or 0), spec.longest)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        spec = context.spec if planned.evens else None
        number, sizes = self.start(None if context.continues_live else own, planned.stages[:-1], spec)
        whole = sizes.full // (context.stride.workers if context.stride else 1)
        upstream = planned.open_upstream(replace(context, whole_batches=whole), before)
        gathering = _Gathering(self, context, upstream, number, sizes, resumed=own is not None)
        step = collate_step(planned, context, self.collate)
        meter = context.meters.stage(planned.key, self.name, "collate")
        pool = pool_for(context, planned.key, [step], [CheckedOptions()])
        # `prefetch` counts batches, so only as many are collated as are asked for.
        parallel = partial(ParallelMap, context, gathering, pool, ordered=planned.ordered, reads_ahead=False)
        eager = bool(context.calls_ahead) and planned.is_last and not planned.live
        return _Collating(gathering, parallel, step, meter, eager) if self.stacks else parallel()


def batches_of(groups: list[Chunk], first: int, step: int = 1) -> Chunk:
    """An item of `Gathered` for each group, numbered from `first`."""
    numbered = [(first + at * step, group) for at, group in enumerate(groups)]
    return Chunk(
        [Gathered(group.values, group.ids, number) for number, group in numbered],
        [(PARTS, (BATCH, group.ids[0], number), Parts(group.ids, are_rows=True)) for number, group in numbered],
        [group.keys for group in groups],
        max(group.nbytes for group in groups),
    )


def is_default(fn: Collate | None) -> bool:
    return fn is None or fn is collate


def collate_step(planned: PlannedStage, context: Context, fn: Collate | None) -> Step:
    """It makes a batch of each `Gathered`."""
    step = partial(Step, planned.stage.name, planned.key)
    if is_default(fn):
        return step(partial(_stack, context.buffers))
    assert fn is not None
    if is_async(fn):
        return step(partial(_await_collate, fn), is_async=True)
    return step(partial(_call_collate, fn), watched=fn is not list)


def _stack(buffers: BufferPool, members: Gathered) -> Any:
    samples, ids, number = members
    if stacked := stacked_among(samples):
        return stacked.batch
    return collator_for(samples)(buffers, lambda at: describe(ids[at]), f" (batch {number})").batch(samples)


def _call_collate(fn: Collate, members: Gathered) -> Any:
    return fn(members.samples)


async def _await_collate(fn: Collate, members: Gathered) -> Any:
    return await fn(members.samples)


class _Collating:
    """Collates on the spot for as long as that is quicker than handing a batch to a thread.

    If `eager`, it then makes every batch whose samples are at hand: that reads no further ahead, and saves wake-ups.
    """

    def __init__(
        self, gathering: "_Gathering", parallel: Callable[[], Stream], step: Step, meter: Meter, eager: bool
    ) -> None:
        self.cursor = gathering.cursor
        self._gathering = gathering
        self._open_parallel = parallel
        self._parallel: Stream | None = None
        self._collate = step.fn
        self._meter = meter
        self._eager = eager

    async def pull(self, want: int) -> Message:
        if self._parallel is None:
            asked = time.perf_counter()
            message = await self._gathering.pull(want)
            started = time.perf_counter()
            self._meter.waiting += started - asked
            if not isinstance(message, Chunk):
                return message
            if all(is_quick(samples) for samples, _, _ in message.values):
                with suppress(Exception):  # The parallel map meets the same fault, and reports it in its place.
                    message.values = list(map(self._collate, message.values))
                    self._meter.record(len(message), time.perf_counter() - started)
                    self._gathering.surplus = _SURPLUS * self._eager
                    return message
            self._gathering.returned, self._gathering.surplus = message, 0
            self._parallel = self._open_parallel()
            del message
        return await self._parallel.pull(want)

    def close(self) -> None:
        (self._parallel or self._gathering).close()


class _Gathering(Wrapper):
    def __init__(
        self, stage: Batch, context: Context, upstream: Stream, number: int, sizes: BatchSizes, *, resumed: bool
    ) -> None:
        super().__init__(upstream, batch_cursor(upstream.cursor, number, sizes, resumed=resumed))
        self._stage = stage
        self._context = context
        self._number = number + (context.stride.first if context.stride else 0)
        self._step = context.stride.workers if context.stride else 1
        self._sizes = islice(sizes.each(), context.stride.first if context.stride else 0, None, self._step)
        self._size = next(self._sizes)  # of the next batch
        self.returned: Chunk | None = None  # to be given again
        self.surplus = 0  # how many batches it may give beyond those that are wanted
        self._backlog = Backlog()
        self._oldest = 0.0  # when the first sample of the open batch came
        self._pulling: asyncio.Task[Message] | None = None
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        size, backlog = self._size, self._backlog
        if self.returned is not None:
            returned, self.returned = self.returned, None
            return returned
        while backlog.count < size:
            if self._end is not None:
                if self._end.error is not None or not backlog.count:
                    return self._end
                if self._stage.drop_last:
                    return Notice(self._upstream.cursor, backlog.take(backlog.count).keys)
                return self._batches(1)
            message = await self._next(want * size - backlog.count)
            if message is None:
                return self._batches(1)
            if isinstance(message, Notice):
                return message
            if isinstance(message, End):
                self._end = message
                continue
            if backlog.count % size == 0 or backlog.count + len(message) > size:
                self._oldest = time.monotonic()
            backlog.add(message)
            del message
            self._context.watchdog.progress += 1
            self._context.budget.report(self, backlog.nbytes)
        return self._batches(want + self.surplus)

    async def _next(self, want: int) -> Message | None:
        """The next message, or None once the open batch has waited long enough."""
        max_wait = self._stage.max_wait
        if max_wait is None:
            return await self._upstream.pull(want)
        # The pull outlives the wait, so that what it brings later is not lost.
        pulling = self._pulling = self._pulling or self._context.spawn(self._upstream.pull(want))
        left = max(0.0, self._oldest + max_wait - time.monotonic()) if self._backlog.count else None
        await asyncio.wait([pulling], timeout=left)
        if not pulling.done():
            return None
        self._pulling = None
        return pulling.result()

    def _batches(self, most: int) -> Chunk:
        """The first may be short."""
        backlog = self._backlog
        groups: list[Chunk] = []
        while not groups or (len(groups) < most and backlog.count >= self._size):
            groups.append(backlog.take(min(self._size, backlog.count)))
            self._size = next(self._sizes)
        first, self._number = self._number, self._number + len(groups) * self._step
        self._context.budget.report(self, self._backlog.nbytes)
        return batches_of(groups, first, self._step)

    def close(self) -> None:
        if self._pulling is not None:
            self._pulling.cancel()
        self._context.budget.report(self, 0)
        super().close()
