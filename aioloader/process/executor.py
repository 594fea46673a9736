"""`on="process"`: a worker calls a stage's functions, seeded for each call, and a thread here supervises it."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from aioloader.executors import calls, limits, pickling
from aioloader.executors.base import ExecutorContext, Scaling
from aioloader.executors.job import Draws, Failure, Job, Position, Redo, ResultHook, Step, whereabouts
from aioloader.executors.thread import Threads
from aioloader.order.identity import Identity, name_of
from aioloader.process.child import Service
from aioloader.process.seeded import SeededSteps
from aioloader.process.status import CurrentCall, JobNames, Status
from aioloader.process.supervisor import FORGIVEN_KILLS, Death, Launcher, Worker, WorkerSupervisor
from aioloader.process.worker import ProcessLauncher
from aioloader.tensors.buffers import BufferPool


class JobRequest(NamedTuple):
    values: list[Any]
    ids: Sequence[Identity]
    draws: Draws
    attempt: int
    epoch: int
    hook: ResultHook | None
    reports_draws: bool

    @classmethod
    def of(cls, job: Job) -> "JobRequest":
        return cls(job.values.copy(), job.ids, job.draws, job.attempt, job.epoch, job.hook, job.reports_draws)

    def job(self, steps: Sequence[Step]) -> Job:
        job = Job(steps, self.values, self.ids, self.draws)
        job.attempt, job.epoch, job.reports_draws = self.attempt, self.epoch, self.reports_draws
        return job


class JobResult(NamedTuple):
    results: list[Any]
    seconds: float
    cpu: float
    timings: Sequence[list[float]]
    drew: bool
    drew_globally: bool = False

    def fill(self, job: Job) -> None:
        job.results, job.seconds, job.timings, job.drew = self.results, self.seconds, self.timings, self.drew
        job.irregular, job.drew_globally = True, self.drew_globally


@dataclass(frozen=True)
class StepService(Service):
    steps: Sequence[Step]

    def parts(self) -> Mapping[str, object]:
        return {
            name: part
            for step in self.steps
            for name, part in ((step.name, step.fn), (f"{step.name}'s setup", step.setup))
        }

    def open(self, status: Status, pool: BufferPool, stack: ExitStack) -> Callable[[JobRequest], JobResult]:
        functions = SeededSteps(self.steps, stack, status)
        epochs = calls.EpochForwarder(self.steps)

        def answer(request: JobRequest) -> JobResult:
            started, job = time.process_time(), request.job(self.steps)
            job.hook = request.hook and request.hook.in_process(pool)
            if epochs.enter(job):
                functions.run(job)
            results = list(map(pickling.portable, job.results)) if job.irregular else job.results
            cpu = time.process_time() - started
            return JobResult(results, job.seconds, cpu, job.timings, job.drew, job.drew_globally)

        return answer

    def picklable(self, reply: JobResult) -> JobResult:
        for at, result in enumerate(reply.results):
            if error := pickling.unreturnable("the result", result):
                reply.results[at] = Failure(len(self.steps) - 1, error)
        return reply


class JobSupervisor(WorkerSupervisor):
    """The engine times these calls, as it does those of threads."""

    def __init__(self, launcher: Launcher, forgiven_kills: int = 0) -> None:
        super().__init__()
        self.forgiven_kills = forgiven_kills
        self.job: Job | None = None
        self.cpu = 0.0  # seconds, of all its workers
        self._launcher = launcher

    def _launch(self) -> Worker:
        return self._launcher.launch()

    def _named(self, call: CurrentCall, status: Status) -> CurrentCall:
        return call if self.job is None else JobNames.of(self.job).complete(call)

    def run(self, job: Job) -> None:
        """Fills the job's results."""
        self.job = job
        try:
            while job.values and not job.results:  # An abandoned job has no values.
                death = self._send(job) if self.worker else self.prepare()
                if death is not None and death.call is not None:
                    _fail_sample(job, death, death.call)
        except BaseException as error:
            job.fail(Failure(0, error, fatal=True))
        finally:
            self.job = None

    def _send(self, job: Job) -> Death | None:
        request = JobRequest.of(job)
        try:
            packed = pickling.pack_samples(request)
        except Exception as error:
            # Singly, the sample that cannot be sent gets the blame.
            failure = Failure(0, pickling.unsendable("the sample", (values := request.values)[0], error))
            job.results, job.irregular = [Redo] * len(values) if len(values) > 1 else [failure], True
            return None
        if isinstance(reply := self.ask(packed), Death):
            return reply
        reply.fill(job)
        self.cpu += reply.cpu
        return None


def _fail_sample(job: Job, death: Death, call: CurrentCall) -> None:
    error = death.error(whereabouts(job, Position(call.sample, call.step)), name_of(job.ids[call.sample]))
    failure, listed = Failure(call.step, error), job.steps[0].list_size
    job.results = [failure if listed or at == call.sample else Redo for at in range(len(job.ids))]
    job.irregular = True


class Processes(Threads):
    splits = False
    one_at_a_time = False
    forgiven_kills = 0

    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._launcher = self._new_launcher(StepService(steps), partial(context.sending, steps))
        self._supervisors: dict[object, JobSupervisor] = {}  # by thread

    def _new_launcher(self, service: StepService, sending: Callable[[], None]) -> Launcher:
        return ProcessLauncher(service, sending)

    def scaling(self) -> Scaling:
        start = min(limits.cores(), 8)
        # A round trip to a process costs about ten times one to a thread.
        return Scaling(start, start, limits.process_ceiling(), share_gil=False, job_seconds=0.05, tick=0.025)

    def cpu(self) -> float:
        return sum([each.cpu for each in self._supervisors.copy().values()])

    def position(self, job: Job) -> Position:
        call = (supervisor := self._supervisor(job)) and supervisor.call()
        return Position(call.sample, call.step) if call else Position(0, None)

    def cut_short(self, job: Job) -> bool:
        if supervisor := self._supervisor(job):
            supervisor.cut_short()
        return supervisor is not None

    def stack(self, job: Job) -> str:
        return supervisor.stack() if (supervisor := self._supervisors.get(job.handle)) else ""

    def cancel(self, job: Job) -> None:
        job.abandon()
        self.cut_short(job)

    def evict(self, job: Job) -> None:
        job.abandon()
        if supervisor := self._supervisor(job):
            supervisor.kill()

    async def close(self) -> None:
        await super().close()
        self._launcher.closing.set()
        for job in self.running():
            self.evict(job)
        for supervisor in self._supervisors.copy().values():
            supervisor.stop(0)

    def _supervisor(self, job: Job) -> JobSupervisor | None:
        """None once its thread has moved on to another job."""
        supervisor = self._supervisors.get(job.handle)
        return supervisor if supervisor is not None and supervisor.job is job else None

    def _open(self, stack: ExitStack) -> Callable[[Job], None]:
        stack.enter_context(self._launcher)
        supervisor = self._supervisors[threading.current_thread()] = JobSupervisor(self._launcher, self.forgiven_kills)
        stack.callback(supervisor.close)
        return supervisor.run


class Helpers(Processes):
    """Under `workers=`, the processes that run a stage's functions for the worker that coordinates."""

    forgiven_kills = FORGIVEN_KILLS

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, count: int) -> None:
        super().__init__(steps, context)
        self.capacity = count
