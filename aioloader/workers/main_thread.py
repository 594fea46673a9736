"""A worker's sync functions run one at a time on its main thread, so that each can have the global generators."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

from aioloader.engine.faults import in_stage, timed_out
from aioloader.errors import log
from aioloader.executors import calls
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.generators import seed_globals
from aioloader.executors.job import Job, Step, current_job
from aioloader.order.identity import describe, name_of
from aioloader.process.status import SETUP, Status, enter_call, leave_call
from aioloader.process.steps import SeededCall, call_key, enter_seeded
from aioloader.process.supervisor import Death

_LOOK_EVERY = 0.1  # whether a job that waits for its turn is still wanted


class MainThread:
    def __init__(self, status: Status) -> None:
        self.status = status
        self.faults: dict[int, deque[Death]] = {}
        self.generators = threading.Lock()  # An iterable that is read on another thread takes turns at them.
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def begin_run(self, faults: Mapping[int, Sequence[Death]]) -> None:
        seed_globals(secrets.randbits(128))  # Or async functions would draw the same in every worker.
        self.generators = threading.Lock()  # The last run's iterable may be stuck with the old one.
        self.faults = {key: deque(each) for key, each in faults.items()}

    def run(self) -> None:
        while work := self.inbox.get():
            work()
            del work  # While it waits, it must not keep a batch's memory out of the pool.


class OnMainThread(Executor):
    queued = 1
    splits = True
    capacity = 1
    supervised = True

    def __init__(self, main: MainThread, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._main = main
        self._setups = ExitStack()
        self._functions: calls.Calls | None = None
        self._job: Job | None = None

    def scaling(self) -> Scaling:
        return Scaling(1, 1, 1, job_seconds=0.01, tick=0.05)

    def submit(self, job: Job) -> None:
        self._main.inbox.put(partial(self._run, job))

    def running(self) -> Sequence[Job]:
        return [job] if (job := self._job) else []

    async def close(self) -> None:
        self._main.inbox.put(self._leave_setups)

    def _run(self, job: Job) -> None:
        generators = self._main.generators
        while not job.abandoned:
            if generators.acquire(timeout=_LOOK_EVERY):
                try:
                    return self._run_in_turn(job)
                finally:
                    generators.release()

    def _run_in_turn(self, job: Job) -> None:
        self._job, before = job, time.thread_time()
        try:
            self._functions = self._functions or self._enter_setups()
        except BaseException as error:
            job.fail(calls.setup_failure(error))
        else:
            calls.run(job, self._functions)
        self._job, job.cpu = None, time.thread_time() - before
        if not job.abandoned:
            self._context.post(job.on_done, job)

    def _enter_setups(self) -> calls.Calls:
        enter_call(self._main.status, SETUP, 0, 0, label=f"in the setup of stage {self._steps[0].name!r}")
        try:
            return [partial(self._call, at, call) for at, call in enumerate(enter_seeded(self._steps, self._setups))]
        finally:
            leave_call(self._main.status)

    def _leave_setups(self) -> None:
        try:
            self._setups.close()
        except Exception:
            log.exception("the setup of stage %r failed as it was left", self._steps[-1].name)

    def _call(self, at: int, call: SeededCall, value: Any) -> Any:
        job, step, timeout, main = current_job.get(), self._steps[at], self._context.timeouts[at], self._main
        assert job is not None
        index = len(job.results)
        identity, seed = job.ids[index], job.key(index, at)
        key, where = call_key(job, seed), in_stage(step.name, identity)
        if main.faults and (deaths := main.faults.get(key)):
            if (death := deaths.popleft()).timed_out:
                raise timed_out(describe(identity), timeout or 0, step.name, name_of(identity), death.stack)
            raise death.error(where, name_of(identity))
        # A dataset's `__getitems__` has the time of all its samples.
        enter_call(main.status, at, index, key, timeout and timeout * (1 if step.fixed_lists else len(job.ids)), where)
        try:
            return call(job, seed, value)
        finally:
            leave_call(main.status)
