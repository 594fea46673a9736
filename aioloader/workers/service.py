"""Inside a worker: the engine runs the pipeline, the main thread its functions, and another thread answers."""

import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from aioloader.engine.context import Context, FirstSamples
from aioloader.engine.plan import Plan
from aioloader.engine.run import Run, Settings
from aioloader.engine.stream import End, Notice, Stream
from aioloader.engine.thread import EngineThread
from aioloader.executors import pickling
from aioloader.executors.registry import StartExecutor
from aioloader.observe.meters import Meters
from aioloader.process.child import Service
from aioloader.process.executor import Helpers
from aioloader.process.memory import SharedPool
from aioloader.process.status import STOP, Status
from aioloader.workers.main_thread import MainThread, OnMainThread
from aioloader.workers.messages import Delivery, LaneEntry, SkipReport, Start, WorkerRequest
from aioloader.workers.reports import KeptLog, Reporter

_LONGEST_WAIT = 0.5  # before it answers without an entry, so that its counters and its log get through
_LOOK_EVERY = 0.02  # whether the loader still wants the answer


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
        entries = []
        for entry in delivery.entries:
            try:
                pickling.pack(entry.value)
            except Exception as why:
                error = pickling.unsendable("the result", entry.value, why, "back from a worker process")
                entries.append(LaneEntry("error", entry.lane, error))
                break
            entries.append(entry._replace(value=pickling.ByValue(entry.value)))
        return delivery._replace(entries=entries)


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
            entries = self._take(request.room, self._run) if self._run else []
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
        plan = self._service.plan.measured()
        self.main.begin_run(start.faults)
        self._reporter.new_run()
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
