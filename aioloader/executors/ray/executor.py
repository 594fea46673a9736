"""`on="ray"`: each thread of a pool supervises one actor, as it would a worker process."""

import math
import os
import sys
import time
from array import array
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

from aioloader.errors import LoaderError, log
from aioloader.executors import pickling
from aioloader.executors.base import CallTimer
from aioloader.executors.ray.actor import ActorReply, StageActor
from aioloader.executors.ray.cluster import check_installed, connection, emptiest, kill, node_cpus, share_of, start
from aioloader.executors.ray.monitor import ActorMonitor
from aioloader.executors.thread_group import EXIT_GRACE
from aioloader.process.child import STACK_SIGNAL
from aioloader.process.executor import Processes, StepService
from aioloader.process.status import CALLS, STATUS_BYTES, STOP, format_dump, leave_call
from aioloader.process.supervisor import Death, Died, Launcher, Look

_RECOUNT_EVERY = 5.0
_WAKE_EVERY = 0.05
_FIRST_LOOK = 0.1  # twice the length of an ordinary job, which therefore costs no look
_LAST_LOOK_WAIT = 10.0
_RESTARTS = 3  # Ray does not say whether an actor was killed or crashed by itself.


def _died(reason: str) -> Died:
    return Died(Death("a Ray actor died", restarts=_RESTARTS, advice=f"Ray says: {reason}"))


class ActorLauncher(Launcher):
    """It spreads a stage's actors over the nodes, and keeps a monitor on each."""

    def __init__(self, service: StepService, sending: Callable[[], None], stack_after: float) -> None:
        """`stack_after` is the soonest that the engine may want the stack of a call."""
        super().__init__(service, sending)
        self.stage = service.steps[-1].name
        self.stack_after = stack_after
        self.share = 1  # how many actors the cluster has CPUs for
        self._counted = -math.inf
        self._actors: Counter[str] = Counter()
        self._monitors: dict[str, Any] = {}
        self._warned = False

    def launch(self) -> "RemoteActor":
        return RemoteActor(self)

    def _pack(self) -> Any:
        """A reference into the object store, so that a large dataset goes to each node once."""
        data = self.service.packed(pickling.pack)
        self._shared.callback(self._end_monitors)
        with connection.calling() as ray:
            return ray.put(data)

    def _end_monitors(self) -> None:
        while self._monitors:
            kill(self._monitors.popitem()[1])

    def recount(self) -> None:
        if time.monotonic() >= self._counted + _RECOUNT_EVERY:
            self._counted = time.monotonic()
            self.share = share_of(sum(node_cpus().values()))

    def start_actor(self) -> tuple[Any, str]:
        """An actor, and the node to `release` after it."""
        cpus = node_cpus()
        if not cpus:
            raise LoaderError("the Ray cluster has no live node")
        with self._lock:
            if not any(cpus.values()) and not self._warned:
                self._warned = True
                log.warning("no node of the Ray cluster has a CPU to offer, so actors run on nodes that have none")
            node = emptiest(cpus, self._actors)
            self._actors[node] += 1
        self.monitor(node)  # so that the two start side by side
        return start(StageActor, node, soft=True), node

    def release(self, node: str) -> None:
        with self._lock:
            self._actors[node] -= 1

    def monitor(self, node: str) -> Any:
        with self._lock:
            if node not in self._monitors:
                self._monitors[node] = start(ActorMonitor, node, soft=False)
            return self._monitors[node]

    def lost(self, dead: Any) -> None:
        with self._lock:
            self._monitors = {node: each for node, each in self._monitors.items() if each is not dead}


class RemoteActor:
    """A `Worker`. `status` and `stack()` are as of the last look, so reading them never waits for the network."""

    def __init__(self, launcher: ActorLauncher) -> None:
        self.status = memoryview(bytearray(STATUS_BYTES)).cast("q")
        leave_call(self.status)
        self.ready = False
        self.pid = 0
        self._launcher = launcher
        self._supervise: Look = bool
        self._actor: Any = None
        self._monitor: Any = None
        self._node = self._stack = ""
        self._idle = self._killed = False

    def begin(self, look: Look) -> None:
        launcher, self._supervise = self._launcher, look
        self._stack = "  (waiting for ray.init() to connect)\n"
        opened = connection.open()
        while not wait([opened], _WAKE_EVERY).done:
            self._check_wanted()
        opened.result()
        launcher.recount()
        self._stack = "  (waiting for Ray to start an actor: see `ray status`)\n"
        packed = launcher.packed()
        self._actor, self._node = launcher.start_actor()
        path = [os.path.abspath(entry) for entry in sys.path]
        node, self.pid, *files = self._result(_send(self._actor.prepare, path))
        self._monitor = launcher.monitor(node)
        self._watched(_send(self._monitor.watch, self.pid, *files))
        if (error := self._exchange(self._actor.begin, packed)) is not None:
            error.add_note("raised while a Ray actor was starting")
            raise error
        self.ready = True

    def ask(self, packed: bytes, look: Look, every: float) -> Any:
        self._launcher.recount()
        return self._exchange(self._actor.ask, packed)

    def stack(self) -> str:
        return self._stack or "  (waiting for the actor to give its stack)\n"

    def kill(self) -> None:
        self._killed = True

    def close(self) -> None:
        if self._actor is None:
            return
        with suppress(Exception), connection.calling() as ray:  # It, or Ray, may be gone.
            if self._idle:
                try:
                    ray.get(self._actor.leave.remote(), timeout=EXIT_GRACE / 2)
                except ray.exceptions.RayTaskError:
                    log.exception("the setup of stage %r failed as it was left", self._launcher.stage)
        kill(self._actor)
        if self._monitor is not None:
            with suppress(Exception):
                _send(self._monitor.forget, self.pid)
        self._launcher.release(self._node)
        self._actor = self._monitor = None

    def _exchange(self, method: Any, argument: object) -> Any:
        self._idle, self._stack, stack_after = False, "", self._launcher.stack_after
        answer, timer = _send(method, argument), CallTimer()
        timer.see(None, time.monotonic())
        look, due = None, timer.since + min(_FIRST_LOOK, stack_after / 10)
        while True:
            pause = _WAKE_EVERY if look else min(_WAKE_EVERY, max(0.0, due - time.monotonic()))
            ready = self._first([answer, look] if look else [answer], pause)
            if ready == answer:
                break
            age = time.monotonic() - timer.since
            if ready is not None:
                stack = self._take_in(ready)
                new_call = timer.see(self.status[CALLS], time.monotonic())
                self._stack = stack or ("" if new_call else self._stack)
                look, due = None, time.monotonic() + min(max(0.025, age / 10), stack_after / 10, 1.0)
            elif look is None and time.monotonic() >= due:
                # The signal can interrupt a system call, so only a call that is near its limit gets it.
                look = self._look(STACK_SIGNAL if age >= 0.7 * stack_after else None)
        leave_call(self.status)  # The time that the reply takes to arrive is no sample's.
        try:
            reply: ActorReply = self._result(answer)
        except Died as died:
            with suppress(Died):  # If the monitor is gone too, the node was lost and no sample is to blame.
                died.death = died.death._replace(stack=self._take_in(self._look(None), _LAST_LOOK_WAIT))
            raise
        self._idle = True
        try:
            return reply.open()
        except Exception as error:
            raise LoaderError(f"what a Ray actor returned cannot be unpickled here: {error!r}") from error

    def _look(self, signal: int | None) -> Any:
        return _send(self._monitor.look, self.pid, STOP, STOP if self.status[STOP] else None, signal)

    def _take_in(self, look: Any, within: float = math.inf) -> str:
        """Copies the actor's slots, and returns the stack that it has dumped."""
        slots, dumped = self._watched(look, within)
        self.status[:STOP] = array("q", slots)
        return format_dump(dumped)

    def _watched(self, answer: Any, within: float = math.inf) -> Any:
        """An answer of the monitor. Without one the actor cannot be timed, so it counts as lost too."""
        try:
            return self._result(answer, within)
        except Died:
            leave_call(self.status)
            if not self._killed:
                self._launcher.lost(self._monitor)
            raise

    def _result(self, answer: Any, within: float = math.inf) -> Any:
        deadline = time.monotonic() + within
        while self._first([answer], _WAKE_EVERY) is None:
            if time.monotonic() > deadline:
                raise _died("its node does not answer")
        with connection.calling() as ray:
            errors = ray.exceptions
            try:
                return ray.get(answer)
            except errors.RayTaskError as error:
                raise LoaderError(f"a Ray actor failed outside any sample: {error}") from None
            except errors.RayError as error:
                raise _died(str(error)) from None

    def _first(self, answers: list[Any], timeout: float) -> Any:
        self._check_wanted()
        with connection.calling() as ray:
            ready, _ = ray.wait(answers, timeout=timeout)
        return ready[0] if ready else None

    def _check_wanted(self) -> None:
        self._supervise()
        if self._killed:
            raise _died("the loader ended it")


def _send(method: Any, *arguments: object) -> Any:
    with connection.calling():
        return method.remote(*arguments)


class Actors(Processes):
    check_installed = staticmethod(check_installed)
    _launcher: ActorLauncher

    @property
    def capacity(self) -> int:  # type: ignore[override]
        """An actor takes seconds to start, which would drown a tuner's probes, so this follows the cluster's CPUs."""
        return self._launcher.share

    def _new_launcher(self, service: StepService, sending: Callable[[], None]) -> Launcher:
        limits = (self._context.timeout, self._context.stall)
        return ActorLauncher(service, sending, min(filter(None, limits), default=math.inf))
