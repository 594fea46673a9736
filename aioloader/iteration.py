"""The consumer's side of one epoch."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import anyio

from aioloader.engine.run import Run
from aioloader.engine.skips import SkipLimit
from aioloader.engine.stream import End, Notice, Skip
from aioloader.executors.crew import log
from aioloader.executors.portals import Portal
from aioloader.observe.meters import Meters
from aioloader.observe.progress import ProgressBar
from aioloader.order.state import State
from aioloader.tensors.device import Arriving

T = TypeVar("T")

# A consumer that always finds a batch ready still gives its loop a turn this often.
_TURN = 0.001


class Nothing:
    """The class itself stands for no batch, because None can be one."""


class Epoch:
    """What has been delivered in one epoch. The loader keeps it for `state_dict` after the iterator is gone."""

    def __init__(
        self,
        start: State,
        *,
        open_run: Callable[[Portal | None], Run],
        meters: Meters,
        limit: SkipLimit,
        on_skip: Callable[[Skip], object],
    ) -> None:
        self.start = start
        self.finished = False  # it reached its end
        self.over = False  # for that reason or any other
        self.displaced = False  # a new iteration cut it short
        self.bar: ProgressBar | None = None
        self._open_run: Callable[[Portal | None], Run] | None = open_run
        self._meters = meters
        self._limit = limit
        self._on_skip = on_skip
        self._run: Run | None = None
        self._began: float | None = None
        self._lock = threading.RLock()  # `state_dict` may come from another thread or a signal handler

    @property
    def running_for(self) -> float:
        return 0.0 if self._began is None else time.perf_counter() - self._began

    def dump(self) -> Any:
        with self._lock:
            return self.start.cursor if self._run is None or self._run.cursor is None else self._run.cursor.dump()

    def begin(self, caller: Portal | None) -> None:
        open_run, self._open_run = self._open_run, None
        if open_run is not None and not self.over:
            self._began = time.perf_counter()
            self._run = open_run(caller)

    def stop(self) -> None:
        if not self.over:
            self.over, self._open_run = True, None
            self._meters.elapsed += self.running_for
            self._began = None
            if self._run is not None:
                self._run.stop()
            if self.bar is not None:
                self.bar.close()

    def poll(self) -> Any:
        """The next batch, or `Nothing` if none is ready or the epoch is over."""
        while not self.over and self._run is not None:
            with self._lock:
                found = self._run.poll()
                if isinstance(found, tuple):
                    assert self._run.cursor is not None
                    self._run.cursor.settle(found[1])
                elif isinstance(found, Notice):
                    found.cursor.settle(found.keys)
                elif found is not None and found.culprit is not None:
                    found.culprit.cursor.settle(found.culprit.keys)
            if found is None:
                break
            if isinstance(found, tuple):
                return self._deliver(found[0])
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
            self.displaced = False
            log.warning(
                "epoch %d ends early, because a new iteration over the same loader began. To look at a batch in "
                "mid-epoch, as with next(iter(loader)), use a second Loader",
                self.start.epoch,
            )
        return Nothing

    def _deliver(self, batch: Any) -> Any:
        self._meters.batches += 1
        if self.bar is not None:
            self.bar.advance()
        return batch.receive() if type(batch) is Arriving else batch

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
        assert self._run is not None
        started = time.perf_counter()
        try:
            yield self._run.when_ready(wake)
        finally:
            self._run.stop_waiting(wake)
            self._meters.waited(started, time.perf_counter(), first=not self._meters.batches)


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
        self._epoch.stop()

    def __iter__(self) -> "Iteration[T]":
        return self

    def __aiter__(self) -> "Iteration[T]":
        return self

    def __next__(self) -> T:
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
