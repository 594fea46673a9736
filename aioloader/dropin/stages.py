"""The stages of a `DataLoader`'s pipeline. Its sampler is read by the consumer, as torch's is, and feeds them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aioloader.dropin.batches import STAGE, BatchRequest, BatchResult
from aioloader.dropin.workers import TorchWorker, TorchWorkers
from aioloader.engine.context import Context, Signal
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.source import Source
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Backlog, Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.executors.job import Step
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Groups, Positions
from aioloader.order.identity import BATCH, NAMED, Identity


def _identity(request: BatchRequest) -> Identity:
    return (BATCH, (NAMED, request.number, next(iter(request.indices), None)), request.number)


class RequestQueue:
    """From the consumer to the engine."""

    def __init__(self) -> None:
        self.waiting: deque[BatchRequest] = deque()
        self.notify: Callable[[], None] = lambda: None

    def put(self, request: BatchRequest) -> None:
        self.waiting.append(request)
        self.notify()


@dataclass(frozen=True, kw_only=True)
class RequestSource(Source):
    """Gives each request. With `opened` it puts the request there, and gives its indices, or a notice for none."""

    requests: RequestQueue
    opened: deque[BatchRequest] | None = None

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _RequestStream(self, context)


class _RequestStream:
    def __init__(self, stage: RequestSource, context: Context) -> None:
        self.cursor = Positions(None)
        self._stage = stage
        self._position = 0
        self._arrived = Signal()
        stage.requests.notify = lambda: context.engine.post(self._arrived.wake)

    async def pull(self, want: int) -> Message:
        waiting, opened = self._stage.requests.waiting, self._stage.opened
        while not waiting:
            await self._arrived.wait()
        values: list[Any] = []
        while waiting and (opened is None or waiting[0].indices):
            values.append(waiting.popleft())
        if opened is not None and not values:
            opened.append(waiting.popleft())
            return Notice(self.cursor, ())
        ids: list[Identity] = [_identity(request) for request in values]
        if opened is not None:
            opened.extend(values)
            ids = [(NAMED, at, index) for request in values for at, index in enumerate(request.indices, request.start)]
            values = [index for request in values for index in request.indices]
        start, self._position = self._position, self._position + len(values)
        return Chunk(values, ids, range(start, self._position), 0)

    def close(self) -> None:
        self._stage.requests.notify = lambda: None


@dataclass(frozen=True, kw_only=True)
class InWorkers(Stage):
    workers: Sequence[TorchWorker]
    at_once: int

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        step = Step(STAGE, planned.number, lambda request, worker: worker.load(request))
        unmetered = replace(context, meters=Meters())  # The workers report their own times.
        start = partial(TorchWorkers, workers=self.workers)
        pool = pool_for(unmetered, planned.key, [step], [CheckedOptions(concurrency=self.at_once)], start)
        return ParallelMap(context, planned.open_upstream(context, saved), pool, ordered=planned.ordered)


@dataclass(frozen=True, kw_only=True)
class Regroup(Stage):
    """From single samples, in order, back to `(result, samples)` for each request."""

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
        request, skips, self._skips = self._opened.popleft(), self._skips, []
        group = self._samples.take(count) if count else Chunk([], [], [], 0)
        result = BatchResult(request)
        result.skips = [(each.skip.sample, each.skip.error) for each in skips if each.skip]
        keys = [*group.keys, *(key for each in skips for key in each.keys)]
        return Chunk([(result, group)], [_identity(request)], [keys], group.nbytes)

    def _kept(self) -> int:
        """How many samples the oldest request has, unless more notices come."""
        return max(1, len(self._opened[0].indices)) - len(self._skips)
