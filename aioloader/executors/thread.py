"""Long-lived worker threads for sync functions."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from queue import SimpleQueue

from aioloader.errors import LoaderError
from aioloader.executors import calls, limits
from aioloader.executors.job import Failure, FinalError, Job, Step, next_wanted, whereabouts
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread, use_gpu
from aioloader.executors.turns import datasets_in, turn
from aioloader.executors.workers import Scaling, WorkerContext, Workers
from aioloader.log import log
from aioloader.observe.gil import GilProbe

STUCK_LIMIT = 32  # threads of one stage that may be stuck past their timeout at once


def too_many_stuck(name: str) -> LoaderError:
    return LoaderError(
        f"stage {name!r} has more than {STUCK_LIMIT} threads stuck past their timeout, and a thread cannot "
        "be killed. Give the blocking call a timeout of its own, or run the stage with on='process'."
    )


class _Worker(OwnThread):
    def __init__(self, name: str, work: Callable[["_Worker"], None]) -> None:
        super().__init__(name, lambda: work(threading.current_thread()))  # type: ignore[arg-type]
        self.inbox: SimpleQueue[Job | None] = SimpleQueue()


class Threads(Workers):
    queued = 1
    splits = True

    def __init__(self, steps: Sequence[Step], context: WorkerContext) -> None:
        super().__init__(steps, context)
        self._thread_group = context.thread_group
        self._lock = threading.Lock()
        self._limit = 1
        self._queue: deque[Job] = deque()
        self._running: dict[_Worker, Job] = {}
        self._idle: list[_Worker] = []
        self._stuck: list[_Worker] = []
        self._closed = False
        self._gil = GilProbe()
        self._datasets = None if steps[0].dataset is None else frozenset(map(id, datasets_in(steps[0].dataset)))

    @property
    def one_at_a_time(self) -> bool:
        return self._datasets is not None

    def scaling(self) -> Scaling:
        cores, ceiling = limits.cores(), limits.thread_ceiling()
        if any(step.setup for step in self._steps):
            ceiling = min(ceiling, max(8, cores))  # Each thread holds a resource of its own.
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        # A job is just under the GIL's switch interval.
        return Scaling(max(2, min(cores, 4)), 2, ceiling, share_gil=has_gil, job_seconds=0.004)

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        self._dispatch()

    def resize(self, limit: int) -> None:
        self._limit = limit
        self._dispatch()

    def running(self) -> Sequence[Job]:
        with self._lock:
            return list(self._running.values())

    def stack(self, job: Job) -> str:
        return thread_stack(job.handle.ident) if job.handle else ""

    def evict(self, job: Job) -> None:
        job.abandon()
        with self._lock:
            worker = job.handle
            if self._running.get(worker) is job:
                del self._running[worker]
                worker.given_up = True
                self._stuck = [each for each in self._stuck if each.is_alive()] + [worker]
        if len(self._stuck) > STUCK_LIMIT:
            raise too_many_stuck(self._steps[job.step or 0].name)
        self._dispatch()

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.clear()
            for worker in self._idle:
                worker.inbox.put(None)

    def _dispatch(self) -> None:
        with self._lock:
            while len(self._running) < self._limit and (job := next_wanted(self._queue)):
                if self._idle:
                    worker = self._idle.pop()
                else:
                    worker = _Worker(self._steps[-1].name, self._work)
                    self._thread_group.start(worker)
                job.handle, self._running[worker] = worker, job
                worker.inbox.put(job)

    def _open(self, stack: ExitStack) -> Callable[[Job], None]:
        """On a new worker's thread: what it does with each job."""
        return partial(self._call, calls.enter(self._steps, stack))

    def _call(self, functions: calls.Calls, job: Job) -> None:
        before = time.thread_time()
        try:
            with turn(job, self._datasets) if self._datasets and self.one_at_a_time else nullcontext():
                calls.run(job, functions)
        except FinalError as error:
            job.fail(Failure(0, error, fatal=True))
        job.cpu = time.thread_time() - before
        if len(self._running) > 1 and self._calls_plainly() and self._gil.due(job.began, job.cpu):
            job.gil_taken = self._gil.taken(self._mid_job)

    def _calls_plainly(self) -> bool:
        """Whether only the functions themselves decide when their threads give up the GIL."""
        return True

    def _mid_job(self) -> list[int | None]:
        return [worker.ident for worker, job in self._running.copy().items() if job.began and not job.seconds]

    def _describe(self, job: Job) -> str:
        return whereabouts(job, self.position(job))

    def _work(self, worker: _Worker) -> None:
        try:
            with ExitStack() as stack:
                run = None
                while job := worker.inbox.get():
                    worker.doing = partial(self._describe, job)
                    if worker.gpu != self._thread_group.gpu:  # Only then, so that a `setup` may choose another.
                        worker.gpu = self._thread_group.gpu
                        use_gpu(worker.gpu)
                    try:
                        run = run or self._open(stack)
                    except BaseException as error:
                        job.fail(calls.setup_failure(error))
                    else:
                        run(job)
                    worker.doing = None
                    self._finish(worker, job)
                    job = None  # An idle worker must not keep a batch's memory out of the pool.
        except Exception:
            log.exception("the setup of stage %r failed as it was left", self._steps[-1].name)

    def _finish(self, worker: _Worker, job: Job) -> None:
        with self._lock:
            self._running.pop(worker, None)
            if worker.given_up or self._closed:
                worker.inbox.put(None)
            elif len(self._running) < self._limit and (following := next_wanted(self._queue)):
                following.handle, self._running[worker] = worker, following
                worker.inbox.put(following)
            else:
                self._idle.append(worker)
        if not job.abandoned:
            self._context.post(job.on_done, job)
