"""The threads that start a loader's workers, ask them for batches, and watch the calls that they are in."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

from aioloader.engine.thread import EngineThread
from aioloader.errors import WorkerDied
from aioloader.executors.base import CallTimer
from aioloader.executors.thread_group import OwnThread
from aioloader.process.launch import Launch
from aioloader.process.parcel import PackedOnce
from aioloader.process.pool import Launcher
from aioloader.process.worker import FORGIVEN_KILLS, Died, RestartLimit, WorkerProcess, ending
from aioloader.workers.board import SETUP, CallBoard
from aioloader.workers.messages import Delivery, Fault, WorkerRequest
from aioloader.workers.service import PipelineService

RESOURCE = "workers"  # the pool's key among the engine's resources
_LOOK_EVERY = 0.1
_CLOSING_GRACE = 0.5  # for the call that a worker is in
_SLOW_START = 60.0  # Importing torch from a network disk may take this long.


class Lost(NamedTuple):
    """The worker is gone, and its share must start again. With a `fault`, the call of that `key` is to blame."""

    key: int = 0
    fault: Fault | None = None


class Callbacks(NamedTuple):
    """Its functions are called on the engine's thread."""

    answered: Callable[[Delivery | Lost | BaseException], None]
    stalled: Callable[[tuple[str, str]], None]  # with the problem and the stack


class WorkerPool:
    """It lasts across epochs."""

    def __init__(
        self,
        engine: EngineThread,
        service: PipelineService,
        explain: Callable[[Exception], Exception],
        signature: object,
    ) -> None:
        self.engine = engine
        self.service = service
        self.explain = explain
        self.signature = signature  # of the pipeline as the workers have it
        self.launcher = Launcher()
        self.packed = PackedOnce()
        self.runs = count(1)
        self.logged: set[str] = set()
        self.closed_at: float | None = None
        self._supervisors: list[WorkerSupervisor] = []

    @property
    def starting(self) -> bool:
        return any(supervisor.starting for supervisor in self._supervisors)

    def supervisors(self, wanted: int) -> list["WorkerSupervisor"]:
        self._supervisors += [WorkerSupervisor(self) for _ in range(len(self._supervisors), wanted)]
        return self._supervisors[:wanted]

    async def close(self) -> None:
        self.closed_at = time.monotonic()
        self.launcher.interrupt()
        supervisors, self._supervisors = self._supervisors, []
        for supervisor in supervisors:
            supervisor.close()
        self.engine.thread_group.start(OwnThread("close", partial(_kill_late, supervisors, self.closed_at)))


def _kill_late(supervisors: list["WorkerSupervisor"], closed_at: float) -> None:
    """A supervisor cannot do that itself: its worker may have been stopped in the middle of a message."""
    for supervisor in supervisors:
        if not supervisor.idle.wait(max(0.0, closed_at + _CLOSING_GRACE - time.monotonic())):
            supervisor.kill()


class WorkerSupervisor:
    def __init__(self, pool: WorkerPool) -> None:
        self.starting = False
        self.idle = threading.Event()  # it has no more orders, and its worker is in no call
        self._pool = pool
        self._orders: SimpleQueue[tuple[WorkerRequest, Callbacks | None] | None] = SimpleQueue()
        self._wanted = 0  # the run
        self._process: WorkerProcess | None = None
        self._board: CallBoard | None = None
        self._timer = CallTimer()
        self._timed_out: Lost | None = None
        self._restarts = RestartLimit()
        self._kills: Counter[int] = Counter()  # from outside, by the call that they hit
        pool.engine.thread_group.start(OwnThread("supervisor", self._run))

    def ask(self, request: WorkerRequest, callbacks: Callbacks | None = None) -> None:
        self._wanted = request.run
        if (board := self._board) is not None:
            board.run = request.run
        self._orders.put((request, callbacks))

    def close(self) -> None:
        self.ask(WorkerRequest(0))
        self._orders.put(None)

    def kill(self) -> None:
        if (process := self._process) is not None:
            process.kill()

    @property
    def silent(self) -> str | None:
        """The worker's name, unless it is starting or in a call, of which the supervisor warns."""
        process, board = self._process, self._board
        return None if self.starting or not (process and board) or board.call() else f"worker process {process.pid}"

    def _run(self) -> None:
        with ExitStack() as stack:
            launch = self._pool.launcher.enter(stack)
            stack.callback(self._close_process)
            while order := self._orders.get():
                request, callbacks = order
                if request.run == self._wanted and (request.run or self._process):
                    answer = self._answer(launch, request, callbacks)
                    if callbacks is not None:
                        self._pool.engine.post(callbacks.answered, answer)
                    del answer
                del order, callbacks
            while self._process is not None and self._board is not None and self._board.call() and self._process.alive:
                time.sleep(0.005)  # A worker that is idle in time can leave its `setup`.
            self.idle.set()
        self._pool.packed.forget()

    def _answer(
        self, launch: Launch, request: WorkerRequest, callbacks: Callbacks | None
    ) -> Delivery | Lost | BaseException:
        lost: Lost | BaseException
        try:
            if self._process is None and request.start is None:
                return Lost()
            process = self._process or self._start(launch, callbacks)
            delivery: Delivery = process.ask(process.pack(request), partial(self._look, callbacks), _LOOK_EVERY)
        except Died as death:
            lost = self._blame(death)
        except BaseException as error:
            lost = error
        else:
            if delivery.entries:
                self._restarts.worked()
            return delivery
        self._close_process()
        return lost

    def _start(self, launch: Launch, callbacks: Callbacks | None) -> WorkerProcess:
        pool = self._pool
        self._timer, self._timed_out, self.starting = CallTimer(), None, True
        pool.engine.copies.sending(RESOURCE, pool.service.plan)
        self._process = process = WorkerProcess(launch, pool.packed.parcel(pool.service, pool.explain), pool.explain)
        self._board = CallBoard(process.board)
        self._board.run = self._wanted
        process.begin(partial(self._look_at_start, callbacks))
        self.starting = False
        return process

    def _look_at_start(self, callbacks: Callbacks | None) -> None:
        assert self._process is not None
        stall = self._pool.service.settings.stall
        self._timer.see(None, time.monotonic())
        if self._pool.closed_at is not None:
            self._process.kill()
        elif callbacks is not None and self._timer.stalls(stall and max(stall, _SLOW_START)):
            self._pool.engine.post(callbacks.stalled, ("a worker process is still starting", self._process.stack()))

    def _look(self, callbacks: Callbacks | None) -> None:
        assert self._process is not None and self._board is not None
        call, now = self._board.call(), time.monotonic()
        self._timer.see(call.number if call else object(), now)
        if call is None or self._timed_out:
            return
        if self._timer.exceeds(call.timeout):
            self._timed_out = Lost(call.key, Fault(None, self._process.stack()))
            self._process.kill()
        elif callbacks is not None and self._timer.stalls(self._pool.service.settings.stall):
            self._pool.engine.post(callbacks.stalled, (f"a worker is stuck {call.where}", self._process.stack()))

    def _blame(self, death: Died) -> Lost | BaseException:
        call = self._board.call() if self._board and not death.beside_calls else None
        if self._timed_out:
            return self._timed_out
        if call is not None and call.key != SETUP:
            self._kills[call.key] += 1
            if not death.restarts or self._kills[call.key] > FORGIVEN_KILLS:
                self._restarts.worked()
                return Lost(call.key, Fault(ending(death.code), death.stack))
        if self._restarts.may_restart(death):
            return Lost()
        self._restarts.worked()  # The next epoch may try again.
        return WorkerDied(death.message(call.where if call else "outside any sync function"), None, death.stack)

    def _close_process(self) -> None:
        process, self._process, self._board, self.starting = self._process, None, None, False
        if process is not None:
            process.close()
