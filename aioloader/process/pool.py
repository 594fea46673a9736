"""`on="process"`: each thread of a pool drives one worker process, and replaces it when it dies."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from aioloader.errors import WorkerDied
from aioloader.executors import limits, pickling
from aioloader.executors.base import ExecutorContext, Scaling
from aioloader.executors.job import Failure, Job, Position, Redo, Step
from aioloader.executors.thread import Threads
from aioloader.order.identity import describe, name_of
from aioloader.process.fork_server import fork_server_of
from aioloader.process.launch import Launch, launcher
from aioloader.process.parcel import PackedOnce
from aioloader.process.status import INDEX, NOWHERE, STEP, STOP
from aioloader.process.steps import JobRequest, JobResult, StepService
from aioloader.process.worker import FORGIVEN_KILLS, Died, RestartLimit, WorkerProcess

USES_FORK_SERVER = sys.platform == "linux"


class RemoteWorker(Protocol):
    """One worker that can die, as `WorkerProcess` describes it."""

    board: "memoryview[int]"

    def begin(self) -> None: ...

    def pack(self, request: object) -> bytes: ...

    def ask(self, packed: bytes) -> Any: ...

    def stack(self) -> str: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


StartWorker = Callable[[StepService, Callable[[Exception], Exception]], RemoteWorker]


class RemoteExecutor(Threads):
    """Workers outside this process, with a thread here for each."""

    splits = False
    one_at_a_time = False
    forgiven_kills = 0  # from outside, in one job, before the sample that they hit is blamed

    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._cpu = 0.0
        self._drivers: dict[object, Driver] = {}

    def scaling(self) -> Scaling:
        start = min(limits.cores(), 8)
        # A round trip to a process costs about ten times one to a thread.
        return Scaling(start, start, limits.process_ceiling(), share_gil=False, job_seconds=0.05, tick=0.025)

    def cpu(self) -> float:
        return self._cpu

    def position(self, job: Job) -> Position:
        remote = self._remote(job)
        index, step = (remote.board[INDEX], remote.board[STEP]) if remote else (0, NOWHERE)
        return Position(0, None) if step == NOWHERE else Position(index, step)

    def curtail(self, job: Job) -> bool:
        if remote := self._remote(job):
            remote.board[STOP] = 1
        return remote is not None

    def stack(self, job: Job) -> str:
        driver = self._drivers.get(job.handle)
        return driver.remote.stack() if driver and driver.remote else "  (waiting for a worker to start)\n"

    def cancel(self, job: Job) -> None:
        job.abandon()
        self.curtail(job)

    def evict(self, job: Job) -> None:
        job.abandon()
        if remote := self._remote(job):
            remote.kill()

    async def close(self) -> None:
        await super().close()
        for job in self.running():
            job.abandon()
            if (driver := self._drivers.get(job.handle)) and (remote := driver.remote):
                remote.kill()

    def _remote(self, job: Job) -> RemoteWorker | None:
        driver = self._drivers.get(job.handle)
        return driver.remote if driver is not None and driver.asked is job else None

    def _starter(self, stack: ExitStack) -> StartWorker:
        """On a new thread: how it gets a worker."""
        raise NotImplementedError

    def _open(self, stack: ExitStack) -> Callable[[Job], None]:
        self._context.sending(self._steps)
        driver = self._drivers[threading.current_thread()] = Driver(self._steps, self._starter(stack))
        stack.callback(driver.close_worker)

        def run(job: Job) -> None:
            cpu = driver.run(job, self.forgiven_kills)
            self._cpu += cpu

        return run


class Launcher:
    """How the workers of one pool start: on Linux from a fork server, and elsewhere as new interpreters."""

    def __init__(self) -> None:
        self._unwanted = threading.Event()

    def enter(self, stack: ExitStack) -> Launch:
        if not USES_FORK_SERVER:
            return launcher(multiprocessing.get_context("spawn"))
        return partial(stack.enter_context(fork_server_of(os.getpid())).launch, self._unwanted)

    def interrupt(self) -> None:
        """Ends a start that nobody is waiting for any more, and any that is yet to begin."""
        self._unwanted.set()


class Processes(RemoteExecutor):
    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._launcher = Launcher()

    async def close(self) -> None:
        await super().close()
        self._launcher.interrupt()

    def _starter(self, stack: ExitStack) -> StartWorker:
        return partial(WorkerProcess, self._launcher.enter(stack))


class Helpers(Processes):
    """Under `workers=`, the processes that run a stage's functions for the worker that coordinates."""

    forgiven_kills = FORGIVEN_KILLS

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, count: int) -> None:
        super().__init__(steps, context)
        self.capacity = count
        self._packed = PackedOnce()

    def _starter(self, stack: ExitStack) -> StartWorker:
        launch = self._launcher.enter(stack)
        return lambda service, explain: WorkerProcess(launch, self._packed.parcel(service, explain), explain)


class Driver:
    def __init__(self, steps: Sequence[Step], start_worker: StartWorker) -> None:
        self.remote: RemoteWorker | None = None
        self.asked: Job | None = None  # the job that the worker's board is about
        self._steps = steps
        self._start_worker = start_worker
        self._restarts = RestartLimit()

    def close_worker(self) -> None:
        remote, self.remote = self.remote, None
        if remote is not None:
            remote.close()

    def run(self, job: Job, forgiven_kills: int) -> float:
        """Fills the job's results, and returns the CPU time that they took."""
        while not job.abandoned:
            try:
                return self._ask(job)
            except Died as death:
                asked, self.asked = self.asked, None
                assert self.remote is not None
                index, step = self.remote.board[INDEX], self.remote.board[STEP]
                self.close_worker()
                forgiven_kills -= 1
                if asked is not None and step != NOWHERE and (forgiven_kills < 0 or not death.restarts):
                    self._restarts.worked()
                    self._fail_sample(job, index, step, death)
                    break
                if not (job.abandoned or self._restarts.may_restart(death)):
                    error = WorkerDied(death.message("before it began a sample"), None, death.stack)
                    job.fail(Failure(0, error, fatal=True))
                    break
            except BaseException as error:
                self.asked = None
                self.close_worker()
                job.fail(Failure(0, error, fatal=True))
                break
        return 0.0

    def _ask(self, job: Job) -> float:
        if self.remote is None:
            self.remote = self._start_worker(StepService(self._steps), self._explain)
            self.remote.begin()
        request = JobRequest.of(job)
        values = request.values
        try:
            packed = self.remote.pack(request)
        except Exception as error:
            # Singly, the sample that cannot be sent gets the blame.
            failure = Failure(0, pickling.unsendable("the sample", values[0], error))
            job.results, job.irregular = [Redo] * len(values) if len(values) > 1 else [failure], True
            return 0.0
        self.remote.board[STEP] = NOWHERE
        self.asked = job
        reply: JobResult = self.remote.ask(packed)
        self.asked = None
        self._restarts.worked()
        reply.fill(job)
        return reply.cpu

    def _fail_sample(self, job: Job, index: int, step: int, death: Died) -> None:
        identity = job.ids[index]
        where = f"in stage {self._steps[step].name!r}, on {describe(identity)}"
        failure = Failure(step, WorkerDied(death.message(where), name_of(identity), death.stack))
        job.results = [failure if at == index or self._steps[0].list_size else Redo for at in range(len(job.ids))]
        job.irregular = True

    def _explain(self, error: Exception) -> Exception:
        parts = {
            f"{step.name}{part}": value
            for step in self._steps
            for part, value in (("", step.fn), ("'s setup", step.setup))
        }
        return pickling.unsendable_among(parts, error)
