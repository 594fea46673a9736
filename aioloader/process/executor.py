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
from aioloader.executors.copies import generators_in
from aioloader.executors.generators import GLOBALS, capture, restore, seed_globals, seed_one
from aioloader.executors.job import Draws, Failure, Job, Position, Redo, ResultHook, Step, current_job, whereabouts
from aioloader.executors.thread import Threads
from aioloader.order.identity import Identity, name_of
from aioloader.order.permutation import digest
from aioloader.process.child import Service, exit_as_asked
from aioloader.process.status import STOP, CurrentCall, Status, enter_call
from aioloader.process.supervisor import FORGIVEN_KILLS, Death, Launcher, Worker, WorkerSupervisor
from aioloader.process.worker import ProcessLauncher
from aioloader.tensors.buffers import BufferPool

_NOT_RNG = 0x9E3779B97F4A7C15_F39CC0605CEDC834  # keeps the global generators apart from `rng()`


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
        functions = [partial(_reported, status, at, call) for at, call in enumerate(enter_seeded(self.steps, stack))]
        epochs = calls.EpochForwarder(self.steps)

        def answer(request: JobRequest) -> JobResult:
            started, job = time.process_time(), request.job(self.steps)
            job.hook = request.hook and request.hook.in_process(pool)
            if epochs.enter(job):
                calls.run(job, functions)
            results = list(map(pickling.portable, job.results)) if job.irregular else job.results
            cpu = time.process_time() - started
            return JobResult(results, job.seconds, cpu, job.timings, job.drew, job.drew_globally)

        return answer

    def picklable(self, reply: JobResult) -> JobResult:
        for at, result in enumerate(reply.results):
            if error := pickling.unreturnable("the result", result):
                reply.results[at] = Failure(len(self.steps) - 1, error)
        return reply


class SeededCall:
    """A function in a process that runs one call at a time. Every generator that it can reach is seeded for each."""

    def __init__(self, step: Step, call: Callable[[Any], Any]) -> None:
        self._step = step
        self._call = call if step.kind != "flat_map" and not step.list_size else partial(calls.whole, step, call)
        held = generators_in(step.fn) if pickling.received_generators else []
        self._held = {str(at): each for at, each in enumerate(held)}
        # A cache must not keep draws, and lists that depend on timing must not share them.
        self._reports = step.cached or not step.fixed_lists

    def __call__(self, job: Job, seed: int, value: Any) -> Any:
        seed_globals(seed ^ _NOT_RNG)
        try:
            return self._watched(job, seed, value)
        except SystemExit as request:
            exit_as_asked(request)

    def _watched(self, job: Job, seed: int, value: Any) -> Any:
        if not (self._held or self._reports or job.reports_draws):
            return self._call(value)
        # `set_epoch` must find them alike in every worker, since it may shuffle with them.
        kept = capture(self._held) if self._step.set_epoch else {}
        for name, generator in self._held.items():
            seed_one(generator, digest(seed, name))
        watched = {**GLOBALS, **self._held} if self._reports else GLOBALS if job.reports_draws else {}
        before = capture(watched)
        try:
            return self._call(value)
        finally:
            if capture(watched) != before:
                job.drew = job.drew_globally = True
            restore(self._held, kept)


def enter_seeded(steps: Sequence[Step], stack: ExitStack) -> list[SeededCall]:
    seed_globals(0)  # so that a `setup` builds the same thing in every worker
    return list(map(SeededCall, steps, calls.enter(steps, stack)))


def call_key(job: Job, seed: int) -> int:
    """For the status page. A list and its first sample have one seed, but are different calls."""
    return (seed + (len(job.ids) if job.steps[0].list_size else 1)) % (1 << 63)


def _reported(status: Status, step: int, call: SeededCall, value: Any) -> Any:
    job = current_job.get()
    assert job is not None
    seed = job.key(index := len(job.results), step)
    enter_call(status, step, index, call_key(job, seed))
    try:
        return call(job, seed, value)
    finally:
        if status[STOP]:
            del job.values[index + 1 :]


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
