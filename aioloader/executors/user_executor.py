"""Running a stage on the user's own `concurrent.futures.Executor`, whose workers are not ours to end."""

import multiprocessing.util
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from aioloader.errors import LoaderError, WorkerDied
from aioloader.executors import calls, limits
from aioloader.executors.job import Draws, Failure, Job, Step
from aioloader.executors.pickling import pack, portable, unpack
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread
from aioloader.executors.workers import Scaling, WorkerContext, Workers
from aioloader.log import log
from aioloader.order.identity import Identity

# For each stage and worker thread in this process: its functions, and the `setup` that it is inside.
_entered: dict[tuple[str, int], tuple[Sequence[Step], calls.Calls, ExitStack]] = {}


def _run_here(token: str, steps: Sequence[Step], job: Job) -> None:
    key = (token, threading.get_ident())
    job.handle = key[1]
    try:
        if key not in _entered:
            with ExitStack() as stack:
                _entered[key] = (steps, calls.enter(steps, stack), stack.pop_all())
    except BaseException as error:
        job.fail(calls.setup_failure(error))
    else:
        calls.run(job, _entered[key][1])


def _run_elsewhere(
    token: str,
    owner: int,
    shipped: bytes,
    values: list[Any],
    ids: Sequence[Identity],
    draws: Draws,
    attempt: int,
) -> tuple[list[Any], float, Sequence[Sequence[float]], bool]:
    known = _entered.get((token, threading.get_ident()))
    if known is None and os.getpid() != owner:
        multiprocessing.util.Finalize(None, _leave, (token,), exitpriority=0)
    steps = known[0] if known else unpack(shipped)
    job = Job(steps, values, ids, draws)
    job.attempt = attempt
    if calls.EpochForwarder(steps).enter(job):
        _run_here(token, steps, job)
    results = list(map(portable, job.results))
    return results, job.seconds, job.timings, job.drew


def _leave(token: str) -> None:
    for key in [key for key in _entered.copy() if key[0] == token]:
        if entry := _entered.pop(key, None):
            try:
                entry[2].close()
            except Exception:
                log.exception("the setup of stage %r failed as it was left", entry[0][-1].name)


def _attempt(submit: Callable[[], "Future[Any]"]) -> "Future[Any]":
    try:
        return submit()
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


class UserExecutor(Workers):
    queued = 0

    def __init__(self, steps: Sequence[Step], context: WorkerContext, executor: Executor) -> None:
        super().__init__(steps, context)
        self._executor = executor
        self._post = context.post
        self._token = uuid.uuid4().hex
        self._futures: dict[Job, Future[Any]] = {}
        self._stuck: list[Future[Any]] = []
        # Only a thread pool is known to share our memory. Any other gets copies and sends copies back.
        self.splits = isinstance(executor, ThreadPoolExecutor)
        self._outbox: SimpleQueue[Job | None] = SimpleQueue()
        if not self.splits:
            context.thread_group.start(OwnThread("submit", self._ship))
        self.size: int | None = getattr(executor, "_max_workers", None)

    def scaling(self) -> Scaling:
        scaling = Scaling(size := self.size or limits.cores(), size, size)
        # Only with one sample in a job is it known which a worker is on.
        return scaling._replace(largest_job=1) if self._context.timeout and not self.splits else scaling

    def submit(self, job: Job) -> None:
        if self.splits:
            self._submitted(job, _attempt(partial(self._executor.submit, _run_here, self._token, self._steps, job)))
        else:
            self._outbox.put(job)

    def _ship(self) -> None:
        """On a thread of its own, because pickling the user's code and starting the executor's workers take time."""
        shipped = cache(partial(pack, self._steps))

        def send(job: Job) -> "Future[Any]":
            shipment = (shipped(), job.values.copy(), job.ids, job.draws, job.attempt)
            return self._executor.submit(_run_elsewhere, self._token, os.getpid(), *shipment)

        while job := self._outbox.get():
            if not job.abandoned:
                self._post(partial(self._submitted, job), _attempt(partial(send, job)))
            del job

    def _submitted(self, job: Job, future: "Future[Any]") -> None:
        self._futures[job] = future
        future.add_done_callback(partial(self._post, partial(self._ended, job)))
        if job.abandoned:
            future.cancel()

    def _ended(self, job: Job, future: "Future[Any]") -> None:
        self._futures.pop(job, None)
        if job.abandoned:
            return
        error = LoaderError("the executor was shut down") if future.cancelled() else future.exception()
        if isinstance(error, BrokenExecutor):
            error = WorkerDied(f"the stage's executor broke, at this sample or one beside it: {error}")
        if error is not None:
            job.fail(Failure(0, error, fatal=True))
        elif not self.splits:
            job.results, job.seconds, job.timings, job.drew = future.result()
            job.irregular = True
        job.on_done(job)

    def running(self) -> Sequence[Job]:
        if self.splits:
            return [job for job in self._futures if job.handle]
        # A process pool calls a future running while it still waits in the queue, behind the older ones.
        self._stuck = [future for future in self._stuck if not future.done()]
        started = [job for job, future in self._futures.items() if future.running()]
        started = started[: self.size - len(self._stuck)] if self.size else started
        for job in started:
            job.step = 0
        return started

    def stack(self, job: Job) -> str:
        return thread_stack(job.handle) if self.splits else "  (in a worker of the stage's own executor)\n"

    def cancel(self, job: Job) -> None:
        job.abandon()
        if future := self._futures.get(job):
            future.cancel()

    def evict(self, job: Job) -> None:
        job.abandon()
        if future := self._futures.pop(job, None):
            self._stuck = [each for each in self._stuck if not each.done()] + [future]

    async def close(self) -> None:
        self._outbox.put(None)
        # A resource cannot be closed under a call that is still using it.
        unfinished = [*self._futures.values(), *self._stuck]

        def leave_when_idle(_: object = None) -> None:
            if all(future.done() for future in unfinished):
                _leave(self._token)

        def leave() -> None:
            for future in unfinished:
                future.add_done_callback(leave_when_idle)
            leave_when_idle()

        self._context.thread_group.start(OwnThread("leave", leave))
