"""One epoch as its consumer sees it, and the threads and buffers that it runs on."""

import copy
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import anyio

from aioloader.engine.context import Context
from aioloader.engine.faults import SkipLimit
from aioloader.engine.run import Run, Settings
from aioloader.engine.stream import End, Notice, Skip, Stream
from aioloader.engine.thread import EngineThread
from aioloader.errors import LoaderError
from aioloader.executors.job import Draws
from aioloader.executors.portals import Portal, portal_to, running_loop, until_done
from aioloader.executors.thread_group import CALL_GRACE, EXIT_GRACE, own_threads_cpu, use_gpu
from aioloader.observe.meters import Meters
from aioloader.observe.progress import ProgressBar
from aioloader.order.identity import Identity
from aioloader.state.format import State
from aioloader.state.setup import EpochSetup
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import Arriving

T = TypeVar("T")

# A consumer that always finds a batch ready still gives its loop a turn this often.
_TURN = 0.001

# Is called with a loader as an iteration begins or its length is taken. Lightning does both before it gives the
# loader to any callback, so ours sets this.
before_use: ContextVar[Callable[[Any], None]] = ContextVar("before_use", default=lambda _: None)


def forked_error() -> LoaderError:
    return LoaderError("this loader was started before the process forked: make a new one here")


class Nothing:
    """The class itself stands for no batch, because None can be one."""


class Epoch:
    """What has been delivered in one epoch. The loader keeps it for `state_dict` after the iterator is gone."""

    def __init__(
        self,
        start: State,
        *,
        continues_live: bool,
        run: Run,
        start_run: Callable[[Portal | None], None],
        sample_counts: dict[Any, Any],
        meters: Meters,
        limit: SkipLimit,
        on_skip: Callable[[Skip], object],
    ) -> None:
        self.start = start
        self.continues_live = continues_live
        self.holds_loaded = False  # it began at a loaded position, and has not been asked for a batch
        self.finished = False  # it reached its end
        self.over = False  # for that reason or any other
        self.displaced = False  # a new iteration cut it short
        self.has_moved = False  # something has been taken since `start`
        self.delivered = start.delivered
        self.sample_counts = sample_counts
        self.caller: Portal | None = None
        self.bar: ProgressBar | None = None
        self._start_run: Callable[[Portal | None], None] | None = start_run
        self._meters = meters
        self._limit = limit
        self._on_skip = on_skip
        self._run = run
        self._began: float | None = None
        self._latest: Identity | None = None  # from before `start`
        self.lock = threading.RLock()  # for consumers on several threads

    @property
    def running_for(self) -> float:
        return 0.0 if self._began is None else time.perf_counter() - self._began

    def dump(self) -> Any:
        if self.start.cursor and not (self.has_moved or self.continues_live):
            return self.start.cursor  # whether or not its stages have opened yet
        return self._run.dump(self.start.cursor)

    def latest(self) -> Identity | None:
        return self._latest if (found := self._run.latest()) is None else found

    def go_on_as(self, other: "Epoch") -> None:
        """Drops what is read ahead, and gives the batches of `other`, which has not begun."""
        self._latest, old, begun = self.latest(), self._run, self._start_run is None
        other.sample_counts.update(self.sample_counts)  # `max_skipped` judges the whole epoch.
        self.start, self._run, self._start_run, self.has_moved = other.start, other._run, other._start_run, False
        self.continues_live, self.sample_counts = other.continues_live, other.sample_counts
        old.stop()
        if begun and not self.over:
            self._meters.elapsed += self.running_for
            self.begin(self.caller)

    @property
    def is_sound(self) -> bool:
        """It has not been stopped, and has met no error that a new start might not."""
        ready = self._run.ready
        return not (self.over or (ready and type(ready[-1]) is End and ready[-1].error))

    def suits(self, caller: Portal | None) -> bool:
        """Whether its stages run where they would if `caller` had begun it."""
        return caller is self.caller or not self._run.wants_caller

    def needs_loop(self, loop: object) -> bool:
        return self.caller is not None and self.caller.loop is loop and self._run.wants_caller

    def restart_clock(self) -> None:
        self._began = self._began and time.perf_counter()

    def begin(self, caller: Portal | None) -> None:
        if self._start_run is not None and not self.over:
            try:
                self.caller = caller
                self._began = time.perf_counter()
                self._meters.step.pause()
                self._start_run(caller)
                self._start_run = None
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        self.over = True
        self._run.stop()
        self._meters.elapsed += self.running_for
        self._began, bar, self.bar = None, self.bar, None
        if bar is not None:
            bar.close(self.delivered)

    def poll(self) -> Any:
        """The next batch, or `Nothing` if none is ready or the epoch is over."""
        self.holds_loaded = False
        if self._run.engine.forked:
            raise forked_error()
        while not self.over:
            with self.lock:
                if not (run := self._run).ready:
                    break
                found = run.ready[0]
                if type(found) is End:
                    self.over = True  # Nothing follows it, so a Ctrl-C from here on must not leave a wait for more.
                elif type(found) is Arriving:
                    found = self._receive(found)
                self.has_moved = True
                run.pop()
            if type(found) is not Notice and type(found) is not End:
                self._meters.batches += 1
                self.delivered += 1
                if time.perf_counter() >= self._meters.step.due:
                    self._meters.step.read(self._meters.consumer_wait, own_threads_cpu)
                if self.bar is not None:
                    self.bar.show(self.delivered)
                return found
            if isinstance(found, End):
                error = found.error or self._limit.finish()
                self.finished = error is None
                self._end(error)
            elif found.skip is not None and found.meter is not None:
                found.meter.skips += 1
                self._on_skip(found.skip)
                if error := self._limit.add(found):
                    self._end(error)
        if self.displaced:
            raise LoaderError(
                f"epoch {self.start.epoch} cannot go on, because a new iteration over the same loader has begun. To "
                "look at a batch, write loader.peek() in place of next(iter(loader)). For two loops, make two loaders"
            )
        return Nothing

    def _receive(self, batch: Arriving) -> Any:
        """A batch whose copy fails ends the epoch, and a resume gives it again."""
        try:
            return batch.receive()
        except BaseException as error:
            if self._run.settings.live and isinstance(error, Exception):  # It could otherwise never get past the batch.
                self.has_moved = True
                self._run.pop()
            self.stop()
            raise

    def _end(self, error: BaseException | None) -> None:
        self.stop()
        if error is not None:
            try:
                raise error
            finally:
                del error  # Or this frame and the error would keep each other, and the loader, alive.

    def wait(self, deadline: float) -> None:
        ready = threading.Lock()
        ready.acquire()
        with self._waiting(ready.release) as must_wait:
            # In slices, because Ctrl-C does not interrupt a wait on Windows.
            while must_wait and not self.over and (left := deadline - time.monotonic()) > 0:
                must_wait = not ready.acquire(timeout=min(left, 0.5))

    async def wait_on(self, portal: Portal) -> None:
        ready = anyio.Event()
        with self._waiting(lambda: portal.call(ready.set)) as must_wait:
            if must_wait:
                await ready.wait()

    @contextmanager
    def _waiting(self, wake: Callable[[], object]) -> Iterator[bool]:
        started = time.perf_counter()
        try:
            yield self._run.when_ready(wake)
        finally:
            self._run.stop_waiting(wake)
            self._meters.waited(started, time.perf_counter(), first=not self._meters.batches)


class Peek:
    """A look at an epoch's next batch. It pops nothing, so skips are reported later and the position stays."""

    def __init__(self, epoch: Epoch, limit: SkipLimit) -> None:
        self.batch: Any = Nothing
        self._epoch = epoch
        self._limit = limit

    def __enter__(self) -> "Peek":
        return self

    def __exit__(self, *_: object) -> None:
        self._epoch._run.looked_past = 0

    def must_wait(self) -> bool:
        epoch = self._epoch
        while not epoch.over:
            with epoch.lock:
                run = epoch._run
                if len(run.ready) <= run.looked_past:
                    return True
                found = run.ready[run.looked_past]
                if type(found) is Arriving:
                    found = run.ready[run.looked_past] = epoch._receive(found)
            if type(found) is Notice:
                run.looked_past += 1
                if found.skip is not None and found.meter is not None and (error := self._limit.add(found)):
                    raise error
                continue
            if type(found) is not End:
                self.batch = copy.deepcopy(found)
            elif failure := found.error or self._limit.finish():
                raise failure
            break
        return False


class Owner(Protocol):
    def _portal(self) -> Portal | None: ...


class Iteration(Generic[T]):
    """The iterator. It keeps its loader alive, and dropping it stops the epoch's work.

    It is a class and not a generator so that it owns nothing bound to the caller's task. Cancelling a
    wait for the next batch loses nothing.
    """

    def __init__(self, owner: Owner, epoch: Epoch) -> None:
        self._owner = owner
        self._epoch = epoch
        self._turn = 0.0

    def __del__(self) -> None:
        if epoch := getattr(self, "_epoch", None):  # Ctrl-C may have come before `__init__`.
            epoch.stop()

    def __iter__(self) -> "Iteration[T]":
        return self

    def __aiter__(self) -> "Iteration[T]":
        return self

    def __next__(self) -> T:
        if (hook := self._epoch._meters.before_batch) is not None:
            hook()
        found: T = self.next_by(math.inf)
        return found

    def next_by(self, deadline: float) -> Any:
        """The next batch, or `Nothing` once `time.monotonic()` has passed `deadline`."""
        epoch = self._epoch
        epoch.begin(None)
        while (batch := epoch.poll()) is Nothing:
            if epoch.over:
                raise StopIteration
            if time.monotonic() >= deadline:
                break
            epoch.wait(deadline)
        return batch

    async def __anext__(self) -> T:
        epoch = self._epoch
        if time.perf_counter() - self._turn > _TURN:
            epoch.begin(self._owner._portal())
            await anyio.lowlevel.checkpoint()
            self._turn = time.perf_counter()
        while (batch := epoch.poll()) is Nothing:
            portal = self._owner._portal()
            if epoch.over or portal is None:
                raise StopAsyncIteration
            await epoch.wait_on(portal)
        found: T = batch
        return found


class PreparedEpoch(NamedTuple):
    epoch: Epoch
    setup: EpochSetup
    bar: ProgressBar | None


class LoaderParts:
    """What must be closed. Nothing here refers to the loader, so dropping the loader closes it."""

    def __init__(self, buffers: BufferPool) -> None:
        self.buffers = buffers
        self.engine: EngineThread | None = None
        self.epoch: Epoch | None = None
        self.peeked: PreparedEpoch | None = None
        self.closed = False
        self._caller: Portal | None = None

    @property
    def running(self) -> Epoch | None:
        return None if self.epoch is None or self.epoch.over else self.epoch

    def portal(self) -> Portal | None:
        """The way to the loop that is calling, if one is."""
        loop = running_loop()
        if loop is not None and (self._caller is None or self._caller.loop is not loop):
            self._caller = portal_to(loop)
        return None if loop is None else self._caller

    def new_epoch(
        self,
        start: State,
        open_stream: Callable[[Context], Awaitable[Stream]],
        *,
        settings: Settings,
        meters: Meters,
        gpu: int,
        limit: SkipLimit,
        on_skip: Callable[[Skip], object],
        continues_live: bool = False,
    ) -> Epoch:
        """An epoch of what `open_stream` gives. Nothing runs until its `begin`."""
        self.engine = self.engine or EngineThread()
        run = Run(self.engine, settings, meters)
        counts: dict[Any, Any] = {}
        context = partial(
            Context,
            sample_counts=counts,
            epoch=start.epoch,
            draws=Draws(start.seed, start.draws),
            continues_live=continues_live,
            buffers=self.buffers,
            remixed=start.remixed,
        )
        begin = partial(_start_run, run, gpu, context, open_stream)
        return Epoch(
            start,
            continues_live=continues_live,
            run=run,
            start_run=begin,
            sample_counts=counts,
            meters=meters,
            limit=limit,
            on_skip=on_skip,
        )

    def has_peeked(self, start: State, caller: Portal | None) -> bool:
        epoch = self.peeked and self.peeked.epoch
        return epoch is not None and epoch.is_sound and epoch.start == start and epoch.suits(caller)

    def drop_peeked(self) -> None:
        peeked, self.peeked = self.peeked, None
        if peeked is not None:
            peeked.epoch.stop()

    def begin_close(self) -> None:
        self.closed = True
        if self.engine is not None and self.engine.forked:
            return
        if self.epoch is not None:
            self.epoch.stop()
        self.drop_peeked()
        if self.engine is not None:
            self.engine.begin_close()

    def close(self) -> None:
        self.begin_close()
        if self.engine is not None:
            self.engine.close()
        self.buffers.close()

    async def aclose(self) -> None:
        portal, engine = self.portal(), self.engine
        self.begin_close()
        with anyio.move_on_after(CALL_GRACE + EXIT_GRACE, shield=True):
            if portal is not None and engine is not None and engine.started and not engine.forked:
                await until_done(engine.closed)
                while portal.tasks:
                    await anyio.sleep(0.001)
        self.close()


def _start_run(run: Run, gpu: int, context: Callable[..., Context], open_stream: Any, caller: Portal | None) -> None:
    engine = run.engine
    if gpu != engine.thread_group.gpu:
        engine.thread_group.gpu = gpu
        engine.post(use_gpu, gpu)
        if engine.started:
            engine.post(lambda _: engine.background().call(partial(use_gpu, gpu)))
    engine.start()
    run.start(partial(context, caller=caller, blocked_loop=None if caller else running_loop()), open_stream)
