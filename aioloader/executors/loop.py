"""Running async functions on an event loop: the caller's, a background one, or the engine's."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import anyio

from aioloader.errors import LoaderError, log
from aioloader.executors import calls, limits
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.job import Failure, Job, Step, next_wanted
from aioloader.executors.portals import Portal, Task, task_stack
from aioloader.executors.stacks import thread_stack

_LATE = 0.01  # A quicker answer says more about the scheduler than about the loop.


def loop_gone() -> LoaderError:
    return LoaderError(
        "the event loop that this epoch's async code runs on has closed, or its tasks were cancelled. "
        "Finish an epoch on the loop that began it, or pass on='background'."
    )


class LoopClock:
    """Counts only the time in which a loop answers. Each reading sends it a heartbeat."""

    def __init__(self, portal: Portal) -> None:
        self._portal = portal
        self._elapsed = 0.0
        self._answered_at: float | None = time.monotonic()
        self._asked_at = 0.0
        self.alive = True
        self.unanswered = 0.0  # seconds, summed over the late answers

    @property
    def blocked(self) -> bool:
        return self._answered_at is None

    def read(self) -> float:
        if self._answered_at is None:
            self.alive = not getattr(self._portal.loop, "is_closed", bool)()
        else:
            if self._asked_at and (delay := self._answered_at - self._asked_at) >= _LATE:
                self.unanswered += delay
            self._asked_at = time.monotonic()
            self._elapsed += self._asked_at - self._answered_at
            self._answered_at = None
            self.alive = self._portal.call(self._answer)
        return self._elapsed

    def _answer(self) -> None:
        self._answered_at = time.monotonic()


class LoopTasks(Executor):
    """Tasks that take jobs while there are any. Methods with a leading underscore run on the target loop.

    With `queued` jobs at hand, a call starts as the one before it ends. Calls that start in bursts
    allocate in bursts, which sets off the garbage collector.
    """

    queued = 0
    splits = True

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, portal: Portal) -> None:
        super().__init__(steps, context)
        self.portal = portal
        self._limit = 1
        self._tasks: set[Task] = set()
        self._step = step = steps[0]
        self._post = context.post
        self._clock = LoopClock(portal)
        self._inbox: deque[Job] = deque()
        self._start_posted = False
        self._jobs: dict[Job, None] = {}
        self._call: Callable[[Any], Any] | None = None if step.setup else step.fn
        self._holder: Any = None  # the task that stays inside `setup`
        self._leave: anyio.Event | None = None

    def scaling(self) -> Scaling:
        return Scaling(32, 4, limits.task_ceiling())

    def submit(self, job: Job) -> None:
        self._jobs[job] = None
        self._inbox.append(job)
        self.resize(self._limit)

    def resize(self, limit: int) -> None:
        self._limit = limit
        if self._inbox and not self._start_posted:
            self._start_posted = True
            if not self.portal.call(self._start):
                self._fail_all(Failure(0, loop_gone(), fatal=True))

    def running(self) -> Sequence[Job]:
        return [job for job in self._jobs.copy() if job.handle or self._call is None]

    def clock(self) -> float:
        now = self._clock.read()
        if not self._clock.alive:
            self._fail_all(Failure(0, loop_gone(), fatal=True))
        return now

    def blocked(self) -> float:
        seconds, self._clock.unanswered = self._clock.unanswered, 0.0
        return seconds

    def stack(self, job: Job) -> str:
        task = job.handle or self._holder
        if task is None or getattr(task.get_coro(), "cr_running", False):
            return thread_stack(self.portal.thread)
        return task_stack(task)

    def cancel(self, job: Job) -> None:
        job.abandon()
        self._jobs.pop(job, None)
        self.portal.call(partial(self._interrupt, job))

    async def close(self) -> None:
        self.portal.call(self._release)

    def _start(self) -> None:
        self._start_posted = False
        if self._call is None:
            if self._holder is None and any(not job.abandoned for job in self._inbox.copy()):
                self._holder = self.portal.spawn(self._hold, self._left)
            return
        while len(self._tasks) < self._limit and (job := next_wanted(self._inbox)):
            current = [job]
            job.handle = self.portal.spawn(partial(self._work, current, self._call), partial(self._exited, current))
            self._tasks.add(job.handle)

    def _interrupt(self, job: Job) -> None:
        if task := job.handle:
            task.cancel()
            self._tasks.discard(task)  # It may ignore that, and must not count as a worker.
            self._start()

    async def _work(self, current: list[Job], call: Callable[[Any], Any]) -> None:
        while current:
            job = current[0]
            await calls.run_async(job, call)
            current.clear()
            # A job that was abandoned may have swallowed a cancellation, which leaves its task unfit.
            if (
                self.queued
                and len(self._tasks) <= self._limit
                and not job.abandoned
                and (following := next_wanted(self._inbox))
            ):
                following.handle = job.handle
                current.append(following)
            self._ended(job, last=not current)

    def _exited(self, current: list[Job], error: BaseException | None) -> None:
        if current:
            current[0].fail(Failure(0, error or loop_gone(), fatal=True))
            self._ended(current.pop(), last=True)
        if self._inbox:
            self.resize(self._limit)

    def _ended(self, job: Job, *, last: bool) -> None:
        if last:
            self._tasks.discard(job.handle)
        job.handle = None
        self._jobs.pop(job, None)
        if not job.abandoned:
            self._post(job.on_done, job)

    async def _hold(self) -> None:
        # One task enters and leaves, as task groups and cancel scopes inside a `setup` require.
        self._leave = anyio.Event()
        async with AsyncExitStack() as stack:
            self._call = await calls.enter_async(self._step, stack)
            self._start()
            await self._leave.wait()

    def _left(self, error: BaseException | None) -> None:
        entered, self._call, self._holder = self._call is not None, None, None
        if entered and isinstance(error, Exception):
            log.error("the setup of stage %r failed as it was left", self._step.name, exc_info=error)
        if error is not None:
            self._fail_all(calls.setup_failure(error if isinstance(error, Exception) else loop_gone()))

    def _release(self) -> None:
        if self._holder is not None and self._leave is not None and self._call is not None:
            self._leave.set()
        elif self._holder is not None:
            self._holder.cancel()

    def _fail_all(self, failure: Failure) -> None:
        self._inbox.clear()
        while self._jobs:
            job, _ = self._jobs.popitem()
            job.fail(failure)
            self._post(job.on_done, job)
