"""Making a `DataLoader`'s batches on the engine, wherever the consumer's own thread does not make them.

The consumer reads the sampler, as under torch, and puts a request for each batch in a queue. A fetcher answers them,
in a worker process or on a thread, and the results are pinned or copied to the device.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader.dropin.fetcher import COLLATE, STAGE, BatchRequest, BatchResult, Fetcher
from aioloader.dropin.workers import TorchWorker, TorchWorkers
from aioloader.engine.context import Context, Signal
from aioloader.engine.faults import timed_out
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.stream import Chunk, Message, Stream
from aioloader.engine.watchdog import TICK
from aioloader.errors import LoaderError
from aioloader.executors.base import CallTimer, ExecutorContext, Scaling
from aioloader.executors.job import Draws, Failure, Job, Position, Step
from aioloader.executors.loop import LoopClock, loop_gone
from aioloader.executors.portals import Portal, Task, task_stack
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread import Threads
from aioloader.observe.meters import Meter, Meters
from aioloader.order.cursors import Positions
from aioloader.order.identity import BATCH, NAMED, Identity
from aioloader.process.status import CALLS, INDEX, STEP
from aioloader.sources.iterable.readers import close_async
from aioloader.stages.device import open_transfer
from aioloader.tensors.device import Transfer


def _identity(request: BatchRequest) -> Identity:
    return (BATCH, (NAMED, request.number, next(iter(request.indices), None)), request.number)


class RequestQueue:
    """A stream of the requests that the consumer has put."""

    def __init__(self) -> None:
        self.cursor = Positions(None)
        self._waiting: deque[BatchRequest] = deque()
        self._arrived = Signal()
        self._notify: Callable[[], None] | None = None
        self._pulled = 0

    def put(self, request: BatchRequest) -> None:
        self._waiting.append(request)
        if notify := self._notify:
            notify()

    def open(self, context: Context) -> Stream:
        self._notify = partial(context.engine.post, self._arrived.wake)
        return self

    async def pull(self, want: int) -> Message:
        while not self._waiting:
            await self._arrived.wait()
        requests = [self._waiting.popleft() for _ in range(len(self._waiting))]
        start, self._pulled = self._pulled, self._pulled + len(requests)
        return Chunk(requests, list(map(_identity, requests)), range(start, self._pulled), 0)

    def close(self) -> None:
        self._notify = None


async def open_results(
    context: Context,
    *,
    requests: RequestQueue,
    fetcher: Fetcher | Sequence[TorchWorker],
    at_once: int,
    ordered: bool,
    device: torch.device | None,
    pins: bool,
    meters: Meters,
) -> Stream:
    """A `BatchResult` for each request. `meters` are the loader's, in which the consumer counts what results report."""
    start: Callable[[Sequence[Step], ExecutorContext], Any]
    if not isinstance(fetcher, Fetcher):
        start = partial(TorchWorkers, workers=fetcher)
    elif fetcher.options.is_async:
        portal, meter = context.loop_for(None), meters.stage(1, STAGE)
        meter.kind = "caller" if portal is context.caller else "background"
        start = partial(OnLoop, fetcher=fetcher, portal=portal, meter=meter)
    else:
        start = partial(WithTimeout if fetcher.by_sample else OnThread, fetcher=fetcher)
    step = Step(STAGE, 1, lambda request, worker: worker.load(request))
    pool = pool_for(context, STAGE, [step], [CheckedOptions(concurrency=at_once)], start)
    results = ParallelMap(context, requests.open(context), pool, ordered=ordered)
    if device is not None and device.type == "cuda":  # It pins too. The consumer copies to any other device.
        step = Step("device", 4, _send, setup=partial(open_transfer, device))
    elif pins:
        step = Step("pin_memory", 4, pin)
    else:
        return results
    traced = replace(context, meters=Meters(meters.tap))
    pool = pool_for(traced, step.name, [step], [CheckedOptions("thread", 1)], Threads)
    return ParallelMap(context, results, pool, ordered=True)


def pin(result: BatchResult) -> BatchResult:
    result.batch = pin_memory(result.batch)  # type: ignore[no-untyped-call]
    return result


def _send(result: BatchResult, transfer: Transfer) -> BatchResult:
    if result.has_batch:
        result.batch = transfer(result.batch)
    return result


class OnThread(Threads):
    """One thread answers the requests, in their order. As under torch, it draws from this process's generators."""

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, fetcher: Fetcher) -> None:
        super().__init__([replace(steps[0], fn=self._answer, setup=self._setup)], context)
        self._fetcher = fetcher
        self._indices: Sequence[Any] = ()

    def scaling(self) -> Scaling:
        return Scaling(1, 1, 1, largest_job=1)

    def resize(self, limit: int) -> None:
        """More jobs may be submitted, but they wait for the one thread."""

    def position(self, job: Job) -> Position:
        collates = self._fetcher.status[STEP] == COLLATE and not self._fetcher.awaiting
        return Position(0, job.step, "the collate_fn" if collates else f"sample {self._sample()!r}")

    async def close(self) -> None:
        self._fetcher.stop()
        await super().close()

    def _setup(self) -> Any:
        return closing(self._fetcher)

    def _answer(self, request: BatchRequest, _: object) -> BatchResult:
        self._indices = request.indices
        result = self._load(request)
        result.fatal = self._fetcher.by_sample and result.error is not None
        return result

    def _load(self, request: BatchRequest) -> BatchResult:
        return self._fetcher.load(request)

    def _sample(self) -> Any:
        """The one that the fetcher is on, or has awaited for longest."""
        fetcher, indices = self._fetcher, self._indices
        at = fetcher.status[INDEX]
        current = at if fetcher.options.iterable or at >= len(indices) else indices[at]
        return next(iter(fetcher.awaiting.copy().values()), current)

    def _wait(self, done: "Future[Any]", clock: Callable[[], float], timeout: float | None) -> int | None:
        """Until the fetcher, which runs elsewhere, is `done`. If a sample takes too long, returns its INDEX."""
        status, timer = self._fetcher.status, CallTimer()
        while not self._closed:
            with suppress(TimeoutError):
                done.exception(TICK)
                return None
            timer.see((status[CALLS], at := status[INDEX], step := status[STEP]), clock())
            if step != COLLATE and timer.exceeds(timeout):
                return at
        raise LoaderError("the loader was closed")


class WithTimeout(OnThread):
    """The dataset runs on a second thread, which is left behind if a sample takes too long."""

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, fetcher: Fetcher) -> None:
        super().__init__(steps, context, fetcher)
        load = replace(steps[0], fn=lambda pair, fetcher: fetcher.load(*pair), setup=super()._setup)
        self._dataset_thread = Threads([load], context._replace(post=lambda callback, job: callback(job)))
        self._job: Job | None = None

    def stack(self, job: Job) -> str:
        return self._dataset_thread.stack(own) if (own := self._job) else ""

    async def close(self) -> None:
        await super().close()
        await self._dataset_thread.close()

    def _setup(self) -> Any:
        return nullcontext()

    def _load(self, request: BatchRequest) -> BatchResult:
        result, options = BatchResult(request), self._fetcher.options
        result.so_far, timeout = [], options.policy.timeout
        assert timeout is not None
        while result.error is None:
            done: Future[Job] = Future()
            job = self._job = Job(self._steps, [(request, result)], [_identity(request)], Draws(0, 0), done.set_result)
            self._dataset_thread.submit(job)
            if (at := self._wait(done, time.monotonic, timeout)) is None:
                if isinstance(failure := job.results[0], Failure):
                    raise failure.error
                break
            self._fetcher.stop()
            sample = at if options.iterable else request.indices[at]
            error = timed_out(f"sample {sample!r}", timeout, STAGE, sample, self.stack(job))
            self._dataset_thread.evict(job)
            if options.iterable:
                raise error
            self._fetcher, result = self._fetcher.after_timeout(request, result, at, error)
        self._job = result.so_far = None
        return result


class OnLoop(OnThread):
    """An async dataset runs on an event loop, from the moment of each request. The thread waits, and collates."""

    def __init__(
        self, steps: Sequence[Step], context: ExecutorContext, fetcher: Fetcher, portal: Portal, meter: Meter
    ) -> None:
        super().__init__(steps, context, fetcher)
        self._portal = portal
        self._meter = meter
        self._clock = LoopClock(portal)
        self._elapsed = 0.0
        self._results: dict[int, Future[BatchResult]] = {}  # by the request's number
        self._inbox: deque[tuple[BatchRequest, Future[BatchResult]]] = deque()
        self._asked: anyio.Event | None = None
        self._task: Task | None = None
        self._ended_by: BaseException | None = None
        portal.call(self._start)

    def submit(self, job: Job) -> None:
        request = job.values[0]
        self._inbox.append((request, self._results.setdefault(request.number, Future())))
        self._portal.call(self._wake)
        super().submit(job)

    def clock(self) -> float:
        return self._elapsed

    def stack(self, job: Job) -> str:
        if self._clock.blocked:
            return thread_stack(self._portal.thread)
        return task_stack(self._task, next(iter(self._fetcher.awaiting.copy()), self._fetcher.iterator))

    async def close(self) -> None:
        self._portal.call(lambda: self._task and self._task.cancel())
        await super().close()

    def _setup(self) -> Any:
        return nullcontext()

    def _load(self, request: BatchRequest) -> BatchResult:
        options, done = self._fetcher.options, self._results.pop(request.number)
        timeout = options.policy.timeout if options.iterable else None  # The fetcher times calls that it can cancel.
        if (at := self._wait(done, self._read_clock, timeout)) is not None:
            assert timeout is not None
            raise timed_out(f"sample {at}", timeout, STAGE, at, task_stack(self._task, self._fetcher.iterator))
        self._fetcher.collate(result := done.result())
        return result

    def _read_clock(self) -> float:
        self._elapsed = self._clock.read()
        self._meter.loop_blocked += self._clock.unanswered
        self._clock.unanswered = 0.0
        if self._ended_by is not None or not self._clock.alive:
            raise loop_gone() from self._ended_by
        return self._elapsed

    # On the loop.

    def _start(self) -> None:
        self._task = self._portal.spawn(self._serve, partial(setattr, self, "_ended_by"))

    def _wake(self) -> None:
        if self._asked is not None:
            self._asked.set()

    async def _serve(self) -> None:
        """This one task reads the whole of an iterable, as task groups and cancel scopes inside it need."""
        fetcher = self._fetcher
        async with anyio.create_task_group() as tasks:
            try:
                while True:
                    self._asked = anyio.Event()
                    while self._inbox:
                        if fetcher.options.iterable:
                            await self._read(*self._inbox.popleft())
                        else:
                            tasks.start_soon(self._read, *self._inbox.popleft())
                    await self._asked.wait()
            finally:
                await close_async(fetcher.iterator, fetcher.options.dataset)

    async def _read(self, request: BatchRequest, done: "Future[BatchResult]") -> None:
        try:
            done.set_result(await self._fetcher.load_async(request, BatchResult(request)))
        except Exception as error:
            done.set_exception(error)
