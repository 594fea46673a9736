"""The stages of a `DataLoader`'s pipeline. Its sampler is read by the consumer, as torch's is, and feeds them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aioloader.dropin.fetcher import STAGE
from aioloader.dropin.lanes import TorchWorker, TorchWorkers
from aioloader.dropin.orders import BatchRequest, BatchResult
from aioloader.engine.context import Context, Signal
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel.map import ParallelMap
from aioloader.engine.parallel.pool import pool_for
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Backlog, Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.executors.job import Step
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Groups, Positions
from aioloader.order.identity import BATCH, NAMED, Identity


def _identity(order: BatchRequest) -> Identity:
    return (BATCH, (NAMED, order.number, next(iter(order.indices), None)), order.number)


class Orders:
    """From the consumer to the engine."""

    def __init__(self) -> None:
        self.waiting: deque[BatchRequest] = deque()
        self.notify: Callable[[], None] = lambda: None

    def put(self, order: BatchRequest) -> None:
        self.waiting.append(order)
        self.notify()


@dataclass(frozen=True, kw_only=True)
class FromOrders(Stage):
    """Gives each order; or with `opened`, each of its indices (a notice if it has none), and puts the order there."""

    orders: Orders
    opened: deque[BatchRequest] | None = None

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Ordering(self, context)


class _Ordering:
    def __init__(self, stage: FromOrders, context: Context) -> None:
        self.cursor = Positions(None)
        self._stage = stage
        self._position = 0
        self._arrived = Signal()
        stage.orders.notify = lambda: context.engine.post(self._arrived.wake)

    async def pull(self, want: int) -> Message:
        waiting, opened = self._stage.orders.waiting, self._stage.opened
        while not waiting:
            await self._arrived.wait()
        values: list[Any] = []
        while waiting and (opened is None or waiting[0].indices):
            values.append(waiting.popleft())
        if opened is not None and not values:
            opened.append(waiting.popleft())
            return Notice(self.cursor, ())
        ids: list[Identity] = [_identity(order) for order in values]
        if opened is not None:
            opened.extend(values)
            ids = [(NAMED, at, index) for order in values for at, index in enumerate(order.indices, order.start)]
            values = [index for order in values for index in order.indices]
        start, self._position = self._position, self._position + len(values)
        return Chunk(values, ids, range(start, self._position), 0)

    def close(self) -> None:
        self._stage.orders.notify = lambda: None


@dataclass(frozen=True, kw_only=True)
class InLanes(Stage):
    lanes: Sequence[TorchWorker]
    outstanding: int

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        steps, options = [Step(STAGE, planned.number, print)], [CheckedOptions(concurrency=self.outstanding)]
        # The workers report their own times, and a lane keeps its own timeouts.
        unmetered = replace(context, meters=Meters())
        team = pool_for(unmetered, planned.key, steps, options, partial(TorchWorkers, lanes=self.lanes))
        return ParallelMap(context, planned.open_upstream(context, saved), team, ordered=planned.ordered)


@dataclass(frozen=True, kw_only=True)
class Regroup(Stage):
    """From single samples, in order, back to `(order, samples, skips)` for each order."""

    opened: deque[BatchRequest]

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Regrouping(planned.open_upstream(context, saved), self.opened)


class _Regrouping(Wrapper):
    def __init__(self, upstream: Stream, opened: deque[BatchRequest]) -> None:
        super().__init__(upstream, Groups(upstream.cursor))
        self._opened = opened
        self._samples = Backlog()
        self._skips: list[Notice] = []

    async def pull(self, want: int) -> Message:
        while not self._opened or (missing := self._kept() - self._samples.count) > 0:
            message = await self._upstream.pull(missing if self._opened else 1)
            if isinstance(message, Chunk):
                self._samples.add(message)
            elif isinstance(message, Notice):
                self._skips.append(message)
            else:
                return message
        count = self._kept()
        order, skips, self._skips = self._opened.popleft(), self._skips, []
        group = self._samples.take(count) if count else Chunk([], [], [], 0)
        loaded = BatchResult(order)
        loaded.skips = [(each.skip.sample, each.skip.error) for each in skips if each.skip]
        keys = [*group.keys, *(key for each in skips for key in each.keys)]
        return Chunk([(loaded, order.number, group)], [_identity(order)], [keys], group.nbytes)

    def _kept(self) -> int:
        """How many samples the oldest order has, unless more notices come."""
        return max(1, len(self._opened[0].indices)) - len(self._skips)
