"""`on="ray"`: each thread of a pool drives one actor, as it would a worker process."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from aioloader.errors import LoaderError, log
from aioloader.executors import pickling
from aioloader.executors.base import ExecutorContext
from aioloader.executors.job import Redo, Step
from aioloader.executors.ray.actor import BUSY, SLOTS, TICKET, ActorReply
from aioloader.executors.ray.cluster import Cluster, check_installed, connection, kill, node_cpus, share_of
from aioloader.executors.thread_group import EXIT_GRACE
from aioloader.process.child import STACK_SIGNAL
from aioloader.process.pool import RemoteExecutor, StartWorker
from aioloader.process.status import CALLS, INDEX, NOWHERE, STEP, STOP, format_dump
from aioloader.process.steps import JobRequest, JobResult, StepService
from aioloader.process.worker import Died

# The loader's handle on one actor. One thread drives it; the engine's only reads and sets its attributes.

_WAKE_EVERY = 0.05
_FIRST_LOOK = 0.1  # twice the length of an ordinary job, which therefore costs no look
_LAST_LOOK_WAIT = 10.0
_RESTARTS = 3  # Ray does not say whether an actor was killed or crashed by itself.


class ActorDied(Died):
    def __init__(self, reason: str, stack: str) -> None:
        super().__init__(1, stack)
        self.restarts = _RESTARTS
        self._reason = reason

    def message(self, where: str) -> str:
        stack = f" It was at:\n{self.stack.rstrip()}" if self.stack else ""
        return f"a Ray actor died {where}.{stack}\nRay says: {self._reason}"


class RemoteActor:
    """`board` and `stack()` are as of the last look, so reading them never waits for the network.

    `stack_after` is the soonest that the engine may want the stack of a call. `recount` is called whenever Ray is
    connected and work is about to start.
    """

    def __init__(
        self,
        cluster: Cluster,
        stack_after: float,
        recount: Callable[[], None],
        service: StepService,
        explain: Callable[[Exception], Exception],
    ) -> None:
        self.board = memoryview(bytearray(8 * SLOTS)).cast("q")
        self.board[STEP] = NOWHERE
        self._cluster = cluster
        self._stack_after = stack_after
        self._recount = recount
        self._service = service
        self._explain = explain
        self._actor: Any = None
        self._monitor: Any = None
        self._node = ""
        self._pid = 0
        self._ticket = 0
        self._count = 0
        self._stack = ""
        self._call, self._since = (0, 0), 0.0
        self._idle = False
        self._killed = False

    def begin(self) -> None:
        self._stack = "  (waiting for ray.init() to connect)\n"
        opened = connection.open()
        while not wait([opened], _WAKE_EVERY).done:
            self._check_wanted()
        opened.result()
        self._recount()
        self._stack = "  (waiting for Ray to start an actor: see `ray status`)\n"
        packed = self._cluster.packed(self._service, self._explain)
        self._actor, self._node = self._cluster.start_actor()
        path = [os.path.abspath(entry) for entry in sys.path]
        node, self._pid, *files = self._result(self._send(self._actor.prepare, path))
        self._monitor = self._cluster.monitor(node)
        self._watched(self._send(self._monitor.watch, self._pid, *files))
        self._stack = ""
        if (error := self._exchange(self._actor.begin, packed)) is not None:
            error.add_note("raised while a Ray actor was starting")
            raise error

    def pack(self, request: object) -> bytes:
        assert isinstance(request, JobRequest)
        self._count = len(request.values)
        return pickling.pack(request)

    def ask(self, packed: bytes) -> JobResult:
        self._recount()
        self._ticket += 1
        self.board[STEP], self.board[STOP], self._stack = NOWHERE, 0, ""
        reply: JobResult = self._exchange(self._actor.ask, self._ticket, packed)
        # A request to stop can arrive a job late.
        reply.results.extend([Redo] * (self._count - len(reply.results)))
        return reply

    def stack(self) -> str:
        return self._stack or "  (waiting for the actor to give its stack)\n"

    def kill(self) -> None:
        self._killed = True

    def close(self) -> None:
        """Lets an idle actor leave its `setup`, and kills any other."""
        if self._actor is None:
            return
        with suppress(Exception), connection.calling() as ray:  # It, or Ray, may be gone.
            if self._idle:
                try:
                    ray.get(self._actor.leave.remote(), timeout=EXIT_GRACE / 2)
                except ray.exceptions.RayTaskError:
                    log.exception("the setup of stage %r failed as it was left", self._service.steps[-1].name)
        kill(self._actor)
        if self._monitor is not None:
            with suppress(Exception):
                self._send(self._monitor.forget, self._pid)
        self._cluster.release(self._node)
        self._actor = self._monitor = None

    def _exchange(self, method: Any, *arguments: object) -> Any:
        self._idle = False
        answer = self._send(method, *arguments)
        self._call, self._since = (-1, 0), time.monotonic()
        look, due = None, self._since + min(_FIRST_LOOK, self._stack_after / 10)
        while True:
            pause = _WAKE_EVERY if look else min(_WAKE_EVERY, max(0.0, due - time.monotonic()))
            ready = self._first([answer, look] if look else [answer], pause)
            if ready == answer:
                break
            age = time.monotonic() - self._since
            if ready is not None:
                self._take_in(*self._watched(ready))
                look, due = None, time.monotonic() + min(max(0.025, age / 10), self._stack_after / 10, 1.0)
            elif look is None and time.monotonic() >= due:
                # The signal can interrupt a system call, so only a call that is near its limit gets it.
                look = self._look(STACK_SIGNAL if age >= 0.7 * self._stack_after else None)
        self.board[STEP] = NOWHERE  # The time that the reply takes to arrive is no sample's.
        try:
            reply: ActorReply = self._result(answer)
        except ActorDied as death:
            self._last_look(death)
            raise
        self._idle = True
        try:
            return reply.open()
        except Exception as error:
            raise LoaderError(f"what a Ray actor returned cannot be unpickled here: {error!r}") from error

    def _look(self, signal: int | None) -> Any:
        return self._send(self._monitor.look, self._pid, SLOTS, STOP if self.board[STOP] else None, signal)

    def _take_in(self, board: list[int], dumped: str) -> None:
        if (call := (board[TICKET], board[CALLS])) != self._call:
            self._call, self._since, self._stack = call, time.monotonic(), ""
        if dumped:
            self._stack = format_dump(dumped)
        running = board[TICKET] == self._ticket and board[BUSY]
        self.board[INDEX], self.board[STEP] = board[INDEX], board[STEP] if running else NOWHERE

    def _last_look(self, death: ActorDied) -> None:
        """Finds the call that it died in. If the monitor is gone too, the node was lost and no sample is to blame."""
        with suppress(ActorDied):
            board, dumped = self._watched(self._look(None), _LAST_LOOK_WAIT)
            death.stack = format_dump(dumped)
            if board[TICKET] == self._ticket > 0:
                self.board[INDEX], self.board[STEP] = board[INDEX], board[STEP]

    def _watched(self, answer: Any, within: float = float("inf")) -> Any:
        """An answer of the monitor. Without one the actor cannot be timed, so it counts as lost too."""
        try:
            return self._result(answer, within)
        except ActorDied:
            self.board[STEP] = NOWHERE
            if not self._killed:
                self._cluster.lost(self._monitor)
            raise

    def _result(self, answer: Any, within: float = float("inf")) -> Any:
        deadline = time.monotonic() + within
        while self._first([answer], _WAKE_EVERY) is None:
            if time.monotonic() > deadline:
                raise ActorDied("its node does not answer", "")
        with connection.calling() as ray:
            errors = ray.exceptions
            try:
                return ray.get(answer)
            except errors.RayTaskError as error:
                raise LoaderError(f"a Ray actor failed outside any sample: {error}") from None
            except errors.RayError as error:
                raise ActorDied(str(error), "") from None

    def _first(self, answers: list[Any], timeout: float) -> Any:
        self._check_wanted()
        with connection.calling() as ray:
            ready, _ = ray.wait(answers, timeout=timeout)
        return ready[0] if ready else None

    def _send(self, method: Any, *arguments: object) -> Any:
        with connection.calling():
            return method.remote(*arguments)

    def _check_wanted(self) -> None:
        if self._killed or self._cluster.closing.is_set():
            self._killed = True
            raise ActorDied("the loader ended it", "")


# `on="ray"`: each thread of a pool drives one actor, as it would a worker process.

_RECOUNT_EVERY = 5.0


class Actors(RemoteExecutor):
    check_installed = staticmethod(check_installed)
    capacity = 1  # An actor takes seconds to start, which would drown a tuner's probes: it follows the cluster's CPUs.

    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._stack_after = min(filter(None, (context.timeout, context.stall)), default=math.inf)
        self._counted = -math.inf
        self._cluster = Cluster()

    async def close(self) -> None:
        await super().close()
        self._cluster.closing.set()

    def _starter(self, stack: ExitStack) -> StartWorker:
        stack.enter_context(self._cluster)
        return partial(RemoteActor, self._cluster, self._stack_after, self._recount)

    def _recount(self) -> None:
        if time.monotonic() >= self._counted + _RECOUNT_EVERY:
            self._counted = time.monotonic()
            self.capacity = share_of(sum(node_cpus().values()))
