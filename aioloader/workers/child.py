"""Inside a worker: the engine runs the pipeline, the main thread its functions, and another thread answers."""

import multiprocessing
import pickle
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar

from aioloader.engine.context import Context, FirstSamples
from aioloader.engine.faults import in_stage, timed_out
from aioloader.engine.plan import Plan
from aioloader.engine.run import Run, Settings
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.thread import EngineThread
from aioloader.engine.wrappers import Wrapper
from aioloader.executors import calls, pickling
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.generators import seed_globals
from aioloader.executors.job import Job, Step
from aioloader.executors.registry import StartExecutor
from aioloader.observe.meters import Meters
from aioloader.order.identity import describe, name_of
from aioloader.order.ledger import packs_dumps
from aioloader.process.child import Service
from aioloader.process.executor import Helpers
from aioloader.process.memory import SharedPool
from aioloader.process.seeded import SeededSteps
from aioloader.process.status import (
    NOWHERE,
    SETUP,
    STEP,
    STOP,
    TIMEOUT,
    JobNames,
    Status,
    leave_call,
    show_names,
    show_one_name,
)
from aioloader.process.supervisor import Death
from aioloader.workers.messages import (
    Delivery,
    KeptLog,
    LaneEntry,
    LatestDump,
    Reporter,
    SkipReport,
    Start,
    WorkerRequest,
)

_LONGEST_WAIT = 0.5  # before it answers without an entry, so that its counters and its log get through
_LOOK_EVERY = 0.02  # whether what is waited for is still wanted


class MainThread:
    """Sync functions run on it one at a time, so that each can have the global generators."""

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
        self._functions: SeededSteps | None = None
        self._job: Job | None = None

    def scaling(self) -> Scaling:
        return Scaling(1, 1, 1, largest_job=1024, job_seconds=0.04, tick=0.1)

    def submit(self, job: Job) -> None:
        self._main.inbox.put(partial(self._run, job))

    def running(self) -> Sequence[Job]:
        return [job] if (job := self._job) else []

    async def close(self) -> None:
        self._main.inbox.put(partial(calls.leave, self._steps, self._setups))

    def _run(self, job: Job) -> None:
        generators = self._main.generators
        while not job.abandoned:
            if generators.acquire(timeout=_LOOK_EVERY):
                try:
                    return self._run_in_turn(job)
                finally:
                    generators.release()

    def _run_in_turn(self, job: Job) -> None:
        self._job, before, status, names = job, time.thread_time(), self._main.status, JobNames.of(job)
        shown = show_names(status, names)
        try:
            status[STEP], status[TIMEOUT] = (NOWHERE if self._functions else SETUP), 0
            self._functions = self._functions or SeededSteps(self._steps, self._setups, status, self._context.timeouts)
        except BaseException as error:
            job.fail(calls.setup_failure(error))
        else:
            self._functions.run(job, partial(self._before, job, names) if self._main.faults or not shown else None)
        leave_call(status)
        self._job, job.cpu = None, time.thread_time() - before
        if not job.abandoned:
            self._context.post(job.on_done, job)

    def _before(self, job: Job, names: JobNames, at: int) -> None:
        """A call that has ended an earlier worker fails in that way, without being made."""
        show_one_name(self._main.status, names, len(job.results))
        if deaths := self._main.faults.get(key := names.key(len(job.results), at)):
            death, name, identity = deaths.popleft(), self._steps[at].name, job.ids[len(job.results)]
            if not deaths:
                del self._main.faults[key]
            if death.timed_out:
                timeout = self._context.timeouts[at] or 0
                raise timed_out(describe(identity), timeout, name, name_of(identity), death.stack)
            raise death.error(in_stage(name, identity), name_of(identity))


@dataclass
class PipelineService(Service):
    plan: Plan
    settings: Settings
    helpers: int  # processes of its own for each stage's sync functions
    _worker: "_PipelineWorker" = field(init=False, repr=False, compare=False)

    def parts(self) -> Mapping[str, object]:
        return {stage.name: stage for stage in self.plan.stages}

    def open(self, status: Status, pool: SharedPool, stack: ExitStack) -> Callable[[WorkerRequest], Delivery]:
        multiprocessing.current_process().daemon = False  # Or it could not start helpers.
        pool.keep_idle(self.settings.memory)
        self._worker = _PipelineWorker(self, status, pool)
        return self._worker.answer

    def host(self, answer_requests: Callable[[], None]) -> None:
        worker = self._worker

        def answer() -> None:
            try:
                answer_requests()
            finally:
                worker.close()

        threading.Thread(target=answer, name="aioloader-requests", daemon=True).start()
        worker.main.run()

    def picklable(self, delivery: Delivery) -> Delivery:
        for at, entry in enumerate(delivery.entries):
            if error := pickling.unreturnable("the result", entry.value):
                return delivery._replace(entries=[*delivery.entries[:at], LaneEntry("error", entry.lane, error)])
        return delivery


class _PipelineWorker:
    def __init__(self, service: PipelineService, status: Status, pool: SharedPool) -> None:
        self.main = MainThread(status)
        self._service = service
        self._pool = pool
        self._meters = Meters()
        self._reporter = Reporter(self._meters)
        self._log = KeptLog()
        self._first_samples: deque[FirstSamples] = deque()  # for the loader to compare
        self._engine = EngineThread()
        self._run: Run | None = None
        self._sent = 0  # items of that run
        self._context: Context | None = None
        self._watched = (0, -float("inf"))  # the watchdog's progress and latest warning, as last reported
        here: StartExecutor = partial(OnMainThread, self.main)
        processes = partial(Helpers, count=service.helpers) if service.helpers else here
        self._executors: dict[object, StartExecutor] = {None: here, "process": processes}

    def answer(self, request: WorkerRequest) -> Delivery:
        self._reporter.trace(request.traces)
        try:
            if request.start is not None or not request.run:
                self._stop()
            if request.start is not None:
                self._start(request.start)
            if self._run and request.wanted is not None:
                self._run.allow(self._sent + request.wanted)
            entries = self._take(request.room, self._run) if self._run else []
            self._sent += sum(entry.kind == "item" for entry in entries)
        except Exception as error:
            entries = [LaneEntry("error", 0, pickling.portable_error(error))]
        return self._delivery(entries)

    def close(self) -> None:
        self._stop()
        self._engine.close()
        self.main.inbox.put(None)

    def _stop(self) -> None:
        if self._run is not None:
            self._run.stop()
        self._run = self._context = None

    def _start(self, start: Start) -> None:
        self._service.plan.set_epoch(start.epoch)
        plan = self._service.plan.reweighted(start.weights).measured()
        self.main.begin_run(start.faults)
        self._reporter.new_run()
        self._sent = 0
        self._first_samples = found = deque[FirstSamples]()
        self._engine.start()

        async def open_stream(context: Context) -> Stream:
            self._context, self._watched = context, (0, context.watchdog.warned_at)
            return plan.last.open(context, start.saved)

        context = partial(
            Context,
            caller=None,
            epoch=start.epoch,
            draws=start.draws,
            continues_live=False,
            buffers=self._pool,
            spec=start.spec,
            stride=start.stride,
            executors=self._executors,
            generators=self.main.generators,
            compare=found.append,
        )
        self._run = Run(self._engine, self._service.settings, self._meters)
        self._run.start(context, open_stream)

    def _take(self, room: int, run: Run) -> list[LaneEntry]:
        self._wait(run)
        entries: list[LaneEntry] = []
        nbytes = 0
        while run.ready and not isinstance(run.ready[0], End):
            found = run.ready[0]
            entry = found.keys[0] if isinstance(found, Notice) else found
            if nbytes and nbytes + entry.size > room:
                return entries
            run.pop()
            entries.append(entry)
            nbytes += entry.size
        if run.ready and isinstance(end := run.ready[0], End) and end.error is not None:
            entries.append(LaneEntry("error", 0, _portable(end.error)))
        return entries

    def _wait(self, run: Run) -> None:
        ready, deadline = threading.Lock(), time.monotonic() + _LONGEST_WAIT
        ready.acquire()
        must_wait = not run.ready and run.when_ready(ready.release)
        while must_wait and not self.main.status[STOP] and time.monotonic() < deadline:
            must_wait = not ready.acquire(timeout=_LOOK_EVERY)
        run.stop_waiting(ready.release)

    def _delivery(self, entries: list[LaneEntry]) -> Delivery:
        context, plain = self._context, all(entry.kind == "item" for entry in entries)
        report = self._reporter.report(context) if self._reporter.due or not (plain and entries) else None
        if context is None:
            return Delivery(entries, report, self._log.take())
        if not plain:
            entries = [self._with_skip(entry, context) if entry.kind == "notice" else entry for entry in entries]
        before, self._watched = self._watched, (context.watchdog.progress, context.watchdog.warned_at)
        progress, stalled = (now != then for now, then in zip(self._watched, before, strict=True))
        found = [self._first_samples.popleft() for _ in range(len(self._first_samples))]
        return Delivery(entries, report, self._log.take(), context.budget.used, progress, stalled, found)

    def _with_skip(self, entry: LaneEntry, context: Context) -> LaneEntry:
        notice: Notice = entry.value
        if notice.skip is None or notice.meter is None:
            return entry._replace(value=None)
        stages = list(context.sample_counts.items())
        stage = next(key for key, by_lane in stages if by_lane.get(entry.lane) is notice.counts)
        skip = replace(notice.skip, error=_portable(notice.skip.error))
        behind = self._reporter.seen(stage, entry.lane) - notice.seen
        return entry._replace(value=SkipReport(skip, notice.meter.number, stage, behind))


def _portable(error: BaseException) -> Any:
    if any("worker's traceback" in note for note in getattr(error, "__notes__", ())):
        error.__traceback__ = None
    return pickling.portable_error(error)


@dataclass(frozen=True, kw_only=True)
class Export(Stage):
    """The last stage of each lane. It turns messages into entries, with the dump that each leads to."""

    traits: ClassVar[Traits] = Traits(spans_ranks=True)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Exporting(planned.open_upstream(context, saved), context)


class _Exporting(Wrapper):
    """It settles each item at once. With a stride it settles none: the loader then has the cursor."""

    def __init__(self, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, LatestDump(None))
        self._lane = context.lane if context.stride is None else context.stride.worker
        self._settles = context.stride is None
        self._ended = False

    async def pull(self, want: int) -> Message:
        message = End() if self._ended else await self._upstream.pull(want)
        if isinstance(message, Chunk):
            cursor, size = self._upstream.cursor, message.size
            entries = [
                LaneEntry(
                    "item", self._lane, value, self._dump_after(cursor, message.keys[at : at + 1]), identity, size
                )
                for at, (value, identity) in enumerate(zip(message.values, message.ids, strict=True))
            ]
            return Chunk(entries, message.ids, [None] * len(entries), size)
        if isinstance(message, Notice):
            return self._notice(
                LaneEntry("notice", self._lane, message, self._dump_after(message.cursor, message.keys))
            )
        if self._ended or message.error is not None:
            return message
        self._ended = True
        return self._notice(LaneEntry("end", self._lane))

    def _dump_after(self, cursor: Any, keys: Sequence[Any]) -> bytes | None:
        if not self._settles:
            return None
        cursor.settle(keys)
        packs_dumps.set(True)
        return pickle.dumps(self._upstream.cursor.dump())

    def _notice(self, entry: LaneEntry) -> Notice:
        """So that it takes no turn among the lanes."""
        return Notice(LatestDump(None), [entry])
