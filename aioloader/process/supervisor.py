"""Keeping one worker running: starting it, timing its calls, and saying what is to blame when it dies.

`on="process"`, `on="ray"`, `Loader(workers=)` and `DataLoader` each subclass `WorkerSupervisor`, and add only what
becomes of a request whose worker has died.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from aioloader.errors import WorkerDied
from aioloader.executors.base import CallTimer
from aioloader.process.child import Service
from aioloader.process.status import SETUP, STOP, CurrentCall, Status, current_call

LOOK_EVERY = 0.25
# For a worker to finish its call as the loader closes. Killed, it might take a shared lock with it.
CLOSING_GRACE = 0.6
FORGIVEN_KILLS = 2  # under `workers=`
Look = Callable[[], object]


class Death(NamedTuple):
    what: str  # as in "a worker process was killed by SIGKILL"
    stack: str = ""
    restarts: int = 0  # how many such deaths in a row are forgiven: none, unless it may have been killed from outside
    advice: str = ""
    on_own_thread: bool = False  # one of aioloader's, and not the main one
    timed_out: bool = False
    call: CurrentCall | None = None  # the one to blame

    def error(self, where: str, sample: object = None) -> WorkerDied:
        stack = f" It was at:\n{self.stack.rstrip()}" if self.stack else ""
        advice = f"\n{self.advice}" if self.advice else ""
        return WorkerDied(f"{self.what} {where}.{stack}{advice}", sample, self.stack)


class Died(Exception):
    def __init__(self, death: Death) -> None:
        self.death = death


class Worker(Protocol):
    """A process or an actor. One thread drives it; any may read its status, take its stack or kill it."""

    status: Status
    ready: bool
    pid: int

    def begin(self, look: Look) -> None:
        """Waits until it is ready, calling `look` meanwhile. Raises Died, or whatever kept it from starting."""

    def ask(self, packed: bytes, look: Look, every: float) -> Any:
        """The reply to a request from `pack_samples`. Raises Died."""

    def stack(self) -> str: ...

    def kill(self) -> None: ...

    def close(self) -> None:
        """Lets an idle worker leave its `setup`, and kills one that stays in a call."""


class Launcher:
    """Starts the workers of one service, which is pickled once for them all.

    Whoever uses it is inside `with`, and the last to leave frees what the workers shared.
    """

    def __init__(self, service: Service, sending: Callable[[], None]) -> None:
        """`sending` is called before the service is pickled."""
        self.service = service
        self.closing = threading.Event()  # Set it to end the starts that nobody waits for any more.
        self._sending = sending
        self._lock = threading.Lock()
        self._users = 0
        self._shared = ExitStack()
        self._packed: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._packed = None
                self._shared.close()

    def launch(self) -> Worker:
        raise NotImplementedError

    def packed(self) -> Any:
        with self._lock:
            if self._packed is None:
                self._sending()
                self._packed = self._pack()
            return self._packed

    def _pack(self) -> Any:
        raise NotImplementedError


class WorkerSupervisor:
    """One worker, and those that replace it. One thread calls `prepare` and `ask`; any may call the rest.

    A death is blamed only on the call that the worker's status page shows. Deaths that no call is to blame for
    are counted, so that they cannot go on for ever.
    """

    forgiven_kills = 0  # from outside, in one call, before that call is blamed
    runs_engine = False  # The worker does, so a crash on a thread of ours is not the current call's.
    between_calls = "before it began a sample"
    look_every = LOOK_EVERY

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self._timer = CallTimer()
        self._deaths = 0  # in a row
        self._kills: Counter[int] = Counter()  # by the key of the call that they hit
        self._kill_at = math.inf
        self._closing = threading.Lock()

    def _launch(self) -> Worker:
        raise NotImplementedError

    def _timeout(self, call: CurrentCall) -> float | None:
        return call.timeout

    def _is_progress(self, reply: Any) -> bool:
        return True

    def _named(self, call: CurrentCall, status: Status) -> CurrentCall:
        """With its key and its label."""
        return call

    def prepare(self) -> Death | None:
        """Sees to it that a worker is ready, unless that one dies too."""
        if (worker := self.worker) is None:
            worker = self.worker = self._launch()
            self._timer = CallTimer()
        return None if worker.ready else self._guard(worker, worker.begin, self._look)

    def ask(self, packed: bytes) -> Any:
        """After `prepare`: the reply, or a `Death`. Raises WorkerDied if another worker would be of no use."""
        worker = self.worker
        if worker is None:
            return Death("a worker was closed")
        reply = self._guard(worker, worker.ask, packed, self._look, self.look_every)
        worker.status[STOP] = 0
        if type(reply) is not Death and self._is_progress(reply):
            self._deaths = 0
        return reply

    def call(self) -> CurrentCall | None:
        return current_call(worker.status) if (worker := self.worker) else None

    def stack(self) -> str:
        return worker.stack() if (worker := self.worker) else "  (waiting for a worker to start)\n"

    def cut_short(self) -> None:
        """The current request, or else the next, is to end with its current sample."""
        if worker := self.worker:
            worker.status[STOP] = 1

    def stop(self, grace: float) -> None:
        """As `cut_short`, and for good. A worker that is still waited for after `grace` seconds is killed."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace)
        self.cut_short()

    @property
    def stopped(self) -> bool:
        return self._kill_at != math.inf

    def kill(self) -> None:
        if worker := self.worker:
            worker.kill()

    def close(self) -> None:
        """Ends the worker. `prepare` would start another."""
        with self._closing:
            worker, self.worker = self.worker, None
        if worker is not None:
            worker.close()

    def _guard(self, worker: Worker, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return method(*arguments)
        except Died as died:
            death = died.death
        except BaseException:
            self.close()
            raise
        call = death.call or (None if death.on_own_thread and self.runs_engine else current_call(worker.status))
        call = call and self._named(call, worker.status)
        self.close()
        return self._blame(death, call, self.between_calls if worker.ready else "while it was starting")

    def _blame(self, death: Death, call: CurrentCall | None, otherwise: str) -> Death:
        deaths, self._deaths = self._deaths + 1, 0
        if call is not None and call.step != SETUP:
            self._kills[call.key] += 1
            if not death.restarts or self._kills[call.key] > self.forgiven_kills:
                return death._replace(call=call)
        if deaths > death.restarts:
            raise death.error((call and call.label) or otherwise)
        self._deaths = deaths
        return death

    def _look(self) -> CurrentCall | None:
        """While the worker is waited for."""
        call, now = self.call(), time.monotonic()
        self._timer.see(call, now)
        if now >= self._kill_at:
            self.kill()
        elif call is not None and self._timer.exceeds(self._timeout(call)):
            stack = self.stack()
            self.kill()
            raise Died(Death("a worker timed out", stack, timed_out=True, call=call))
        return call
