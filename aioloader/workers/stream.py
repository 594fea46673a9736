"""The stream of what the workers send, in the order that one process would have made it, and the threads that ask."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from queue import SimpleQueue
from typing import NamedTuple

from aioloader.engine.context import Context, Signal
from aioloader.engine.stream import Chunk, End, Message, Notice
from aioloader.engine.thread import EngineThread
from aioloader.errors import StateError, log
from aioloader.executors import pickling
from aioloader.executors.base import CallTimer
from aioloader.executors.thread_group import OwnThread
from aioloader.order.lanes import Turns
from aioloader.process.status import CurrentCall, Status, with_shown_names
from aioloader.process.supervisor import CLOSING_GRACE, FORGIVEN_KILLS, Death, WorkerSupervisor
from aioloader.process.worker import ProcessLauncher, WorkerProcess
from aioloader.workers.child import PipelineService
from aioloader.workers.messages import Delivery, LaneEntry, SkipReport, Start, WorkerRequest, add_report
from aioloader.workers.splits import Split

RESOURCE = "workers"  # their key among the engine's resources
_SLOW_START = 60.0  # Importing torch from a network disk may take this long.


class Callbacks(NamedTuple):
    """Its functions are called on the engine's thread."""

    answered: Callable[[Delivery | Death | BaseException], None]
    stalled: Callable[[tuple[str, str]], None]  # with the problem and the stack


class PipelineWorkers:
    """They last across epochs."""

    def __init__(self, engine: EngineThread, service: PipelineService, signature: object) -> None:
        self.engine = engine
        self.stall = service.settings.stall
        self.signature = signature  # of the pipeline as the workers have it
        self.launcher = ProcessLauncher(service, partial(engine.copies.sending, RESOURCE, service.plan))
        self.runs = count(1)
        self.logged: set[str] = set()
        self._supervisors: list[PipelineSupervisor] = []

    @property
    def starting(self) -> bool:
        return any(supervisor.starting for supervisor in self._supervisors)

    def supervisors(self, wanted: int) -> list["PipelineSupervisor"]:
        self._supervisors += [PipelineSupervisor(self) for _ in range(len(self._supervisors), wanted)]
        return self._supervisors[:wanted]

    async def close(self) -> None:
        self.launcher.closing.set()
        supervisors, self._supervisors = self._supervisors, []
        for supervisor in supervisors:
            supervisor.finish()
        self.engine.thread_group.start(OwnThread("close", partial(_kill_late, supervisors)))


def _kill_late(supervisors: list["PipelineSupervisor"]) -> None:
    """A supervisor cannot do that itself: its worker may have been stopped in the middle of a message."""
    deadline = time.monotonic() + CLOSING_GRACE
    for supervisor in supervisors:
        if not supervisor.idle.wait(max(0.0, deadline - time.monotonic())):
            supervisor.kill()


class PipelineSupervisor(WorkerSupervisor):
    """It has a thread, which takes its orders from the engine's."""

    forgiven_kills = FORGIVEN_KILLS
    runs_engine = True
    between_calls = "outside any sync function"
    look_every = 0.1

    def __init__(self, pool: PipelineWorkers) -> None:
        super().__init__()
        self.starting = False
        self.idle = threading.Event()  # it has no more orders
        self._pool = pool
        self._orders: SimpleQueue[tuple[WorkerRequest, Callbacks | None] | None] = SimpleQueue()
        self._wanted = 0  # the run
        self._callbacks: Callbacks | None = None
        pool.engine.thread_group.start(OwnThread("supervisor", self._run))

    def order(self, request: WorkerRequest, callbacks: Callbacks | None = None) -> None:
        ended, self._wanted = self._wanted, request.run
        if ended not in (0, request.run):
            self.cut_short()
        self._orders.put((request, callbacks))

    def finish(self) -> None:
        self.order(WorkerRequest(0))
        self._orders.put(None)

    @property
    def silent(self) -> str | None:
        """The worker's name, unless it is starting or in a call, of which the supervisor warns."""
        worker = self.worker
        return None if self.starting or worker is None or self.call() else f"worker process {worker.pid}"

    def _run(self) -> None:
        with self._pool.launcher, closing(self):
            while order := self._orders.get():
                request, self._callbacks = order
                if (answer := self._answer(request)) is not None and self._callbacks is not None:
                    self._pool.engine.post(self._callbacks.answered, answer)
                order = answer = self._callbacks = None
            self.idle.set()

    def _answer(self, request: WorkerRequest) -> Delivery | Death | BaseException | None:
        """None for a request that is no longer wanted, which may come about while its worker starts."""
        try:
            self.starting = self.worker is None and 0 < request.run == self._wanted
            if self.starting and (death := self.prepare()):
                return death
            self.starting = False
            return self.ask(pickling.pack_samples(request)) if request.run == self._wanted else None
        except BaseException as error:
            return error
        finally:
            self.starting = False

    def _launch(self) -> WorkerProcess:
        return self._pool.launcher.launch()

    def _named(self, call: CurrentCall, status: Status) -> CurrentCall:
        return with_shown_names(call, status)

    def _is_progress(self, delivery: Delivery) -> bool:
        return bool(delivery.entries)

    def _look(self) -> CurrentCall | None:
        call, pool = super()._look(), self._pool
        if self.starting and pool.launcher.closing.is_set():
            self.kill()
        elif self._callbacks is not None and (call or self.starting):
            limit = pool.stall if call else pool.stall and max(pool.stall, _SLOW_START)
            if self._timer.stalls(limit):
                label = call and self.worker and self._named(call, self.worker.status).label
                problem = f"a worker is stuck {label}" if label else "a worker process is still starting"
                pool.engine.post(self._callbacks.stalled, (problem, self.stack()))
        return call


_ASKED_BELOW = 2  # entries of one worker that wait here
_MOST_LOGGED = 1000
_SILENCE = 1.0


class _Share:
    """One worker's part in this stream."""

    def __init__(self, number: int, supervisor: PipelineSupervisor, lanes: int) -> None:
        self.number = number
        self.supervisor = supervisor
        self.lanes = lanes  # that have more to send
        self.entries: deque[LaneEntry] = deque()
        self.faults: dict[int, list[Death]] = {}
        self.started = self.asked = self.lost = False
        self.answers = 0
        self.silence = CallTimer()
        self.held = 0  # bytes, in the worker


class Receiving:
    def __init__(
        self,
        context: Context,
        pool: PipelineWorkers,
        split: Split,
        weights: Mapping[str, float],
        *,
        ordered: bool,
        reserved: int,
    ) -> None:
        """`reserved` is the part of the memory budget that is the workers' own."""
        self.cursor = split.cursor
        self._context = context
        self._pool = pool
        self._split = split
        self._weights = weights
        self._ordered = ordered
        self._reserved = reserved
        self._run = next(pool.runs)
        supervisors = pool.supervisors(len(split.lanes))
        self._shares = [_Share(at, supervisors[at], len(lanes)) for at, lanes in enumerate(split.lanes)]
        self._owners = {each.lane: share for share in self._shares for each in split.lanes[share.number]}
        self._turns = Turns(each for lanes in split.lanes for each in lanes)
        self._nbytes = self._size = 0  # of the entries that wait, and of the latest
        self._waiting = self._closed = False
        self._want = 0  # items, of the latest pull, that it has not given
        self._arrived = Signal()

    async def pull(self, want: int) -> Message:
        self._want = want
        while self._turns.lanes:
            share = self._ready_share()
            if share is None:
                self._waiting = True
                self._ask()
                if self._context.watchdog.stall is not None:
                    self._context.watchdog.watch(self, self._context.watchdog.stall / 8)
                await self._arrived.wait()
                self._waiting = False
            elif share.entries[0].kind == "item":
                return await self._take(want)
            elif (entry := share.entries.popleft()).kind == "error":
                return End(entry.value)
            elif entry.kind == "end":
                self._turns.ended(entry.lane)
            else:
                notice = await self._split.notice(entry)
                return replace(entry.value, cursor=notice.cursor, keys=notice.keys) if entry.value else notice
        await self._split.finish()
        return End()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._context.watchdog.forget(self)
            for share in self._shares:
                share.supervisor.order(WorkerRequest(0))
                share.entries.clear()
            self._context.budget.report(self, 0)

    def inspect(self, cpu_is_idle: bool) -> float | None:
        """A worker that is starting is not stuck. Its supervisor says when that takes too long."""
        self._context.watchdog.progress += self._pool.starting
        for share in self._shares:  # A worker answers twice a second, even if it has nothing to send.
            name = share.supervisor.silent if share.asked else None
            share.silence.see(share.answers if name else object(), time.monotonic())
            if share.silence.stalls(self._context.watchdog.stall and max(self._context.watchdog.stall, _SILENCE)):
                self._context.watchdog.warn(f"{name} does not answer: it has been stopped, or C code holds its GIL")
        return (self._context.watchdog.stall or 0) / 8 if self._waiting else None

    def _due(self) -> Sequence[_Share]:
        """The workers whose next entry may be delivered."""
        lanes = self._turns.lanes
        return [self._owners[lane] for lane in (lanes[:1] if self._ordered else lanes)]

    def _ready_share(self) -> _Share | None:
        return next((share for share in self._due() if share.entries), None)

    async def _take(self, want: int) -> Chunk:
        entries: list[LaneEntry] = []
        keys = []
        while len(entries) < want and (share := self._ready_share()) and share.entries[0].kind == "item":
            entries.append(entry := share.entries.popleft())
            keys.append(await self._split.key(entry))
            self._turns.gave(entry.lane)
        nbytes = sum([entry.size for entry in entries])
        self._nbytes -= nbytes
        self._want -= len(entries)
        self._ask()
        values, ids = [entry.value for entry in entries], [entry.identity for entry in entries]
        return Chunk(values, ids, keys, nbytes // len(entries))

    def _ask(self) -> None:
        context, held = self._context, sum([share.held for share in self._shares])
        context.budget.report(self, self._nbytes + held)
        room = (context.budget.room - max(0, self._reserved - held)) // len(self._shares)
        if not context.calls_ahead:
            turns = Counter(self._owners[lane] for lane in islice(cycle(self._turns.lanes), self._want))
            for share, own in turns.items():
                wanted = own - sum(entry.kind == "item" for entry in share.entries)
                if wanted > 0 and share.lanes and not share.asked:
                    self._send(share, room, wanted)
            return
        ahead, needed = room >= self._size, self._due() if self._waiting else ()
        for share in self._shares:
            is_wanted = len(share.entries) < _ASKED_BELOW if ahead else share in needed and not share.entries
            if is_wanted and share.lanes and not share.asked:
                self._send(share, room)

    def _send(self, share: _Share, room: int, wanted: int | None = None) -> None:
        context, start = self._context, None
        if not share.started:
            faults = {key: each.copy() for key, each in share.faults.items()}
            saved, stride = self._split.share(share.number)
            start = Start(context.epoch, context.draws, context.spec, self._weights, saved, stride, faults)
        share.started = share.asked = True
        request = WorkerRequest(self._run, start, room, context.meters.tap.trace is not None, wanted)
        share.supervisor.order(request, Callbacks(partial(self._answered, share), self._stalled))

    def _stalled(self, stall: tuple[str, str]) -> None:
        if not self._closed:
            self._context.watchdog.warn(stall[0], lambda: stall[1])

    def _answered(self, share: _Share, answer: Delivery | Death | BaseException) -> None:
        if self._closed:
            return
        try:
            share.asked, share.answers = False, share.answers + 1
            if isinstance(answer, Death):
                share.started, share.lost, share.held = False, True, 0
                if answer.call is not None:
                    share.faults.setdefault(answer.call.key, []).append(answer)
                self._context.watchdog.progress += 1
            else:
                self._add(share, answer if isinstance(answer, Delivery) else Delivery([LaneEntry("error", 0, answer)]))
            if self._waiting and self._ready_share():
                self._arrived.wake()
            else:
                self._ask()
        except Exception as error:
            self._context.fail(error)

    def _add(self, share: _Share, delivery: Delivery) -> None:
        context, share.held = self._context, delivery.held
        if delivery.report is not None:
            add_report(delivery.report, context, len(self._shares), evening=self._split.workers_count_evening)
        context.watchdog.progress += delivery.progress
        self._log(delivery)
        for found in delivery.first_samples:
            context.compare(found)
        for entry in delivery.entries:
            self._split.received(entry)
            if entry.kind == "item":
                self._nbytes, self._size = self._nbytes + entry.size, entry.size
            elif entry.kind == "notice":
                entry = entry._replace(value=entry.value and self._skip_notice(entry.lane, entry.value))
            else:
                if share.lost and isinstance(entry.value, StateError):
                    entry.value.add_note(
                        "A worker died, and the new one had to read the source again up to that place."
                    )
                share.lanes = share.lanes - 1 if entry.kind == "end" else 0
            share.entries.append(entry)

    def _skip_notice(self, lane: int, report: SkipReport) -> Notice:
        counts, meter = self._context.counts(report.counts, lane), self._context.meters.stages[report.meter]
        return Notice(self.cursor, (), report.skip, meter, counts, counts.seen - report.behind)

    def _log(self, delivery: Delivery) -> None:
        """What every worker has to say is said once."""
        logged = self._pool.logged
        for level, text in delivery.logs:
            if text not in logged:
                log.log(level, "%s", text)
                if not delivery.stalled and len(logged) < _MOST_LOGGED:
                    logged.add(text)
        if delivery.stalled:
            self._context.watchdog.note_warning()
