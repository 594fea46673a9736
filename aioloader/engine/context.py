"""An epoch's context, its memory budget, and the signals that its stages wait on."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from aioloader.engine.stream import SampleCounts
from aioloader.engine.thread import EngineThread
from aioloader.engine.watchdog import Watchdog
from aioloader.errors import LoaderError
from aioloader.executors.base import CallTimer
from aioloader.executors.job import Draws
from aioloader.executors.portals import Portal
from aioloader.executors.registry import StartExecutor
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread
from aioloader.observe.meters import Meters
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.permutation import digest
from aioloader.order.sharding import ShardSpec, Stride
from aioloader.ranks.world import Rendezvous
from aioloader.tensors.buffers import BufferPool

# The bound on read-ahead, in bytes.

_WOKEN = 8  # at a time, those first that have waited longest. Hundreds of lanes may wait for room that suits one.


class Budget:
    """`used` is the sum of what every holder last reported. Only the engine's thread touches it."""

    def __init__(self, limit: int, on_peak: Callable[[int], None]) -> None:
        self.limit = limit
        self.used = 0
        self._peak = 0
        self._on_peak = on_peak
        self._held: dict[object, int] = {}
        self._waiting: dict[Callable[[], None], None] = {}

    @property
    def room(self) -> int:
        return max(0, self.limit - self.used)

    def report(self, holder: object, nbytes: int) -> None:
        change = nbytes - self._held.pop(holder, 0)
        if nbytes:
            self._held[holder] = nbytes
        self.used += change
        if self.used > self._peak:
            self._peak = self.used
            self._on_peak(self.used)
        elif change < 0 and self._waiting:
            for wake in list(islice(self._waiting, _WOKEN)):
                del self._waiting[wake]
                wake()

    def when_freed(self, wake: Callable[[], None]) -> None:
        """Calls `wake` once, when it is its turn and something is given back. It must only schedule work."""
        self._waiting[wake] = None


# What the stages of one epoch share.

T = TypeVar("T")


class FirstSamples(NamedTuple):
    key: str
    name: str
    found: Fingerprint
    is_list: bool


@dataclass(frozen=True)
class Context:
    engine: EngineThread
    caller: Portal | None  # None under a plain `for`
    epoch: int
    draws: Draws
    budget: Budget
    reads_ahead: bool  # files and connections may
    calls_ahead: float  # for how many of a stream's items a call may be begun before they are wanted
    continues_live: bool  # the saved cursor is the previous iteration's, on a live source
    meters: Meters
    buffers: BufferPool
    watchdog: Watchdog
    fail: Callable[[BaseException], None]  # ends the run at once, for a fault of our own
    waiters: Collection[object] = ()  # one for each wait that the consumer is in
    # Under a bound: how many of a stream's items are sure to be within it by now, whatever a pull has asked for.
    within_bound: Callable[[], int] | None = None
    spec: ShardSpec | None = None  # of a sharded pipeline
    rendezvous: Rendezvous | None = None  # where its ranks agree on the last step, if they must
    lanes: int = 0  # inside a lane: how many this process runs
    lane: int = 0
    sources: int = 1  # how many share the budget with it in its lane, itself included
    own_epoch: int | None = None  # of a source of a mix, where that may be behind the loader's
    whole_batches: int = sys.maxsize  # how many full batches come before any is made smaller to even the ranks
    compare: Callable[[FirstSamples], None] = lambda found: None  # raises if other lanes or ranks have others
    keep_places: Callable[[], bool] = lambda: False  # for a source that learns late that it `continues`: may it?
    stride: Stride | None = None  # in a worker that makes every nth batch
    executors: Mapping[object, StartExecutor] = field(default_factory=dict)  # what `on=` means instead, in a worker
    around: Mapping[float, Callable[..., Any]] = field(default_factory=dict)  # by a stage's key: see `open_map`
    generators: "threading.Lock | None" = None  # in a worker: held by whoever uses the global generators
    whole_files: bool = False  # no two lanes may share a file
    resharded: bool = False  # what comes before `batch` is opened several times, for old ranks
    remixed: bool = False  # its mix has changed in this epoch, so the lengths that follow from the plan do not hold
    blocked_loop: object = None  # the event loop that a plain `for` was begun on
    on_ask: list[Callable[[], None]] = field(default_factory=list)  # on any thread: it is done with what is settled
    on_stop: list[Callable[[], None]] = field(default_factory=list)  # on the engine's, once the consumer has left
    on_caller: set[object] = field(default_factory=set)  # not empty once a stage has asked for the caller's loop
    sample_counts: dict[Hashable, dict[int, SampleCounts]] = field(default_factory=dict)

    def for_input(self, each: float) -> "Context":
        """For a stream of which `each` items make one of this one's. It is infinite if that cannot be told."""
        known = self.within_bound if each < math.inf else None
        ahead = self.calls_ahead and self.calls_ahead * each
        return replace(self, calls_ahead=ahead, within_bound=known and (lambda: known() * int(each)))

    def loop_for(self, on: object) -> Portal:
        """Where the user's async code runs."""
        if on != "background":
            self.on_caller.add(on)
        return self.engine.background() if on == "background" or self.caller is None else self.caller

    @property
    def data_epoch(self) -> int:
        """What decides the samples of an iterable, or of a source's function."""
        return self.epoch if self.own_epoch is None else self.own_epoch

    def compare_first(self, stage: object, name: str, found: Fingerprint, *, is_list: bool) -> None:
        """Of a source's first pass in the epoch. A later one would tell nothing new."""
        if max(self.draws.passes, default=0) <= 0:
            self.compare(FirstSamples(f"{digest(stage, *self.draws[1:], self.data_epoch):x}", name, found, is_list))

    def counts(self, key: Hashable, lane: int | None = None) -> SampleCounts:
        by_lane = self.sample_counts.setdefault(key, {})
        return by_lane.setdefault(self.lane if lane is None else lane, SampleCounts(by_lane))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = self.engine.loop.create_task(work)
        task.add_done_callback(self._check)
        return task

    async def in_thread(self, call: Callable[[], T], where: str) -> T:
        """Calls what may block. `where` completes "stuck ..." in the stall warning."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error if isinstance(error, Exception) else LoaderError(f"{error!r} {where}"))
            thread.doing = None
            self.engine.post(done.wake)

        thread = OwnThread("call", run)
        done = WatchedSignal(self.watchdog, lambda: (f"stuck {where}", thread_stack(thread.ident)))
        thread.doing = lambda: where
        self.engine.thread_group.start(thread)
        await done.wait()
        return outcome.result()

    def _check(self, task: "asyncio.Task[Any]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


class Signal:
    """Wakes the one task that waits on it. Lighter than `asyncio.Event`, and never stays set."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    def wait(self) -> "asyncio.Future[None]":
        self._future = asyncio.get_running_loop().create_future()
        return self._future

    def wake(self, _: object = None) -> None:
        future, self._future = self._future, None
        if future is not None and not future.done():
            future.set_result(None)


class WatchedSignal(Signal):
    """Logs a wait that lasts too long. `describe` gives what it is for, and a stack if there is one."""

    __slots__ = ("_describe", "_timer", "_watchdog")

    def __init__(self, watchdog: Watchdog, describe: Callable[[], tuple[str, str]]) -> None:
        super().__init__()
        self._watchdog = watchdog
        self._describe = describe
        self._timer = CallTimer()

    def wait(self) -> "asyncio.Future[None]":
        if self._watchdog.stall is not None:
            self._watchdog.watch(self, self._watchdog.stall / 8)
        self._timer.see(future := super().wait(), time.monotonic())
        return future

    def inspect(self, cpu_is_idle: bool) -> float | None:
        stall = self._watchdog.stall
        if stall is None or self._future is None or self._future.done():
            return None
        self._timer.see(self._future, time.monotonic())
        if not self._timer.stalls(stall):
            return stall / 8
        problem, stack = self._describe()
        self._watchdog.warn(problem, lambda: stack)
        return None
