"""Running a stage on the user's own `concurrent.futures.Executor`, whose workers are not ours to end."""

import multiprocessing.util
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from aioloader.errors import LoaderError, WorkerDied
from aioloader.executors import calls, limits
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.job import Failure, Job, Step
from aioloader.executors.pickling import pack, portable, unpack
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread
from aioloader.process.executor import JobRequest, JobResult


class _Entered(NamedTuple):
    steps: Sequence[Step]
    functions: calls.Calls
    setups: ExitStack


_entered: dict[tuple[str, int], _Entered] = {}  # by the stage's token and the worker's thread, in this process


def _run_here(token: str, steps: Sequence[Step], job: Job) -> None:
    job.handle = thread = threading.get_ident()
    try:
        if (token, thread) not in _entered:
            with ExitStack() as stack:
                _entered[token, thread] = _Entered(steps, calls.enter(steps, stack), stack.pop_all())
    except BaseException as error:
        job.fail(calls.setup_failure(error))
    else:
        calls.run(job, _entered[token, thread].functions)


def _run_elsewhere(token: str, owner: int, packed_steps: bytes, request: JobRequest) -> JobResult:
    known = _entered.get((token, threading.get_ident()))
    if known is None and os.getpid() != owner:
        multiprocessing.util.Finalize(None, _leave, (token,), exitpriority=0)
    job = request.job(known.steps if known else unpack(packed_steps))
    if calls.EpochForwarder(job.steps).enter(job):
        _run_here(token, job.steps, job)
    return JobResult(list(map(portable, job.results)), job.seconds, 0.0, job.timings, job.drew)


def _leave(token: str) -> None:
    for stage, thread in _entered.copy():
        if stage == token and (entry := _entered.pop((stage, thread), None)):
            calls.leave(entry.steps, entry.setups)


def _attempt(submit: Callable[[], "Future[Any]"]) -> "Future[Any]":
    try:
        return submit()
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


class UserExecutor(Executor):
    queued = 0

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, executor: futures.Executor) -> None:
        super().__init__(steps, context)
        self._executor = executor
        self._post = context.post
        self._token = uuid.uuid4().hex
        self._futures: dict[Job, Future[Any]] = {}
        self._stuck: list[Future[Any]] = []
        # Only a thread pool is known to share our memory. Any other gets copies and sends copies back.
        self.splits = isinstance(executor, ThreadPoolExecutor)
        self._unsent: SimpleQueue[Job | None] = SimpleQueue()
        if not self.splits:
            context.thread_group.start(OwnThread("submit", self._send_jobs))
        self.size: int | None = getattr(executor, "_max_workers", None)

    def scaling(self) -> Scaling:
        scaling = Scaling(size := self.size or limits.cores(), size, size)
        # Only with one sample in a job is it known which a worker is on.
        return scaling._replace(largest_job=1) if self._context.timeout and not self.splits else scaling

    def submit(self, job: Job) -> None:
        if self.splits:
            self._submitted(job, _attempt(partial(self._executor.submit, _run_here, self._token, self._steps, job)))
        else:
            self._unsent.put(job)

    def _send_jobs(self) -> None:
        """On a thread of its own, because pickling the user's code and starting the executor's workers take time."""
        self._context.sending(self._steps)
        packed_steps = cache(partial(pack, self._steps))

        def send(job: Job) -> "Future[Any]":
            request = JobRequest.of(job)._replace(hook=None)
            return self._executor.submit(_run_elsewhere, self._token, os.getpid(), packed_steps(), request)

        while job := self._unsent.get():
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
            future.result().fill(job)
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
        self._unsent.put(None)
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
