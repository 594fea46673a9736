"""The threads that start a loader's workers, ask them for batches, and watch the calls that they are in."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

from aioloader.engine.thread import EngineThread
from aioloader.executors import pickling
from aioloader.executors.thread_group import OwnThread
from aioloader.process.status import CurrentCall
from aioloader.process.supervisor import FORGIVEN_KILLS, Death, WorkerSupervisor
from aioloader.process.worker import ProcessLauncher, WorkerProcess
from aioloader.workers.messages import Delivery, WorkerRequest
from aioloader.workers.service import PipelineService

RESOURCE = "workers"  # their key among the engine's resources
_CLOSING_GRACE = 0.5  # for the call that a worker is in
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
    deadline = time.monotonic() + _CLOSING_GRACE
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
        self.idle = threading.Event()  # it has no more orders, and its worker is in no call
        self._pool = pool
        self._orders: SimpleQueue[tuple[WorkerRequest, Callbacks | None] | None] = SimpleQueue()
        self._wanted = 0  # the run
        self._callbacks: Callbacks | None = None
        pool.engine.thread_group.start(OwnThread("supervisor", self._run))

    def order(self, request: WorkerRequest, callbacks: Callbacks | None = None) -> None:
        ended, self._wanted = self._wanted, request.run
        if ended not in (0, request.run):
            self.curtail()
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
            while isinstance(worker := self.worker, WorkerProcess) and self.call() and worker.alive:
                time.sleep(0.005)  # A worker that is idle in time can leave its `setup`.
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

    def _is_progress(self, delivery: Delivery) -> bool:
        return bool(delivery.entries)

    def _look(self) -> CurrentCall | None:
        call, pool = super()._look(), self._pool
        if self.starting and pool.launcher.closing.is_set():
            self.kill()
        elif self._callbacks is not None and (call or self.starting):
            problem = f"a worker is stuck {call.label}" if call else "a worker process is still starting"
            if self._timer.stalls(pool.stall if call else pool.stall and max(pool.stall, _SLOW_START)):
                pool.engine.post(self._callbacks.stalled, (problem, self.stack()))
        return call
