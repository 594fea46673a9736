"""Reading an iterable where it must be read, into a buffer that the engine empties."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Set, ValuesView
from contextlib import AbstractContextManager, suppress
from time import perf_counter
from typing import Any

import anyio

from aioloader.engine.thread import EngineThread
from aioloader.executors.calls import survives_errors
from aioloader.executors.loop import LoopClock, loop_gone
from aioloader.executors.portals import Portal, Task, task_stack
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread
from aioloader.sources.iterable.resume import Snapshots
from aioloader.tensors.samples import own_copy

_TURN = 0.002  # how long an iterator that never suspends may keep its loop
_HOLD_THEIR_ITEMS: tuple[type, ...] = (asyncio.Queue, deque, Set, ValuesView, type(iter([])), type(iter(())))


class Raised:
    """In the buffer, in the place of an item."""

    def __init__(self, error: BaseException, *, last: bool) -> None:
        self.error = error
        self.last = last  # the iterator cannot go on


class IterableReader:
    """The reader only appends to `items`, and reads while `count` is below `target`.

    What it takes from the source is in `items` before it can be interrupted, so stopping loses nothing.
    """

    def __init__(self, engine: EngineThread, data: Any, discard: int, snapshots: Snapshots) -> None:
        self.items: deque[Any] = deque()
        self.snapshots = snapshots
        self.count = snapshots.start
        self.target = 0
        self.ended = False
        self.busy = 0.0
        self.on_item: Callable[[Any], None] | None = None  # posted once, when there is something new
        self._engine = engine
        self._data = data
        self._copies = not isinstance(data, _HOLD_THEIR_ITEMS)
        self._discard = discard  # items that a saved state has as delivered
        self._closed = False

    def ask(self, target: int) -> None:
        raise NotImplementedError

    def clock(self) -> float:
        return perf_counter()

    def stack(self) -> str:
        raise NotImplementedError

    async def close(self) -> None:
        self.stop()

    def stop(self) -> None:
        raise NotImplementedError

    def _put(self, item: Any) -> None:
        snapshots = self.snapshots
        if self.count == snapshots.fingerprint.due:
            snapshots.fingerprint.add(None if type(item) is Raised else item)
        if self.count == self._discard - 1:
            snapshots.check_replay()
        if snapshots.owner is not None and self.count >= self._discard - 1:
            snapshots.take(self.count + 1)
        if self.count >= self._discard or (type(item) is Raised and item.last):
            self.items.append(own_copy(item) if self._copies else item)
        self.count += 1
        if self.on_item is not None and self.items:
            self._notify()

    def _finish(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.items.append(Raised(error, last=True))
        self.ended = True
        self._notify()

    def _notify(self) -> None:
        # Cleared only if set: without a GIL, the engine can set it between this read and a write.
        if (callback := self.on_item) is not None:
            self.on_item = None
            self._engine.post(callback)


class ThreadReader(IterableReader):
    """One thread makes the iterator and reads all of it, as thread-bound handles need."""

    def __init__(
        self,
        engine: EngineThread,
        data: Any,
        discard: int,
        snapshots: Snapshots,
        name: str,
        guard: AbstractContextManager[None],
    ) -> None:
        """The iterable is read only inside `guard`."""
        super().__init__(engine, data, discard, snapshots)
        self._guard = guard
        self._name = name
        self._asked = threading.Event()
        self.thread = OwnThread(name, self._read)
        engine.thread_group.start(self.thread)

    def ask(self, target: int) -> None:
        self.target = max(self.target, target)
        self._asked.set()

    def stack(self) -> str:
        return thread_stack(self.thread.ident)

    def stop(self) -> None:
        self._closed, self.target = True, 0
        self._asked.set()

    def _read(self) -> None:
        iterator: Iterator[Any] | None = None
        try:
            while not self.ended:
                self._asked.wait()
                self._asked.clear()
                if self._closed:
                    return
                self.thread.doing = lambda: f"in stage {self._name!r}, on sample {self.count}"
                with self._guard:
                    started = perf_counter()
                    iterator = self.snapshots.open(self._data, iter) if iterator is None else iterator
                    self._read_some(iterator)
                self.busy += perf_counter() - started
                self.thread.doing = None
        except BaseException as error:
            self._finish(error)
        finally:
            self.thread.doing = None

    def _read_some(self, iterator: Iterator[Any]) -> None:
        while self.count < self.target:
            try:
                item = next(iterator)
            except StopIteration:
                return self._finish()
            except Exception as error:
                if not survives_errors(iterator):
                    raise
                item = Raised(error, last=False)
            self._put(item)
        return None


async def close_async(iterator: object, data: object) -> None:
    """Closes an iterator that was made from `data`. One that the user made is theirs to close."""
    if iterator is not data and (aclose := getattr(iterator, "aclose", None)):
        with anyio.CancelScope(shield=True):
            await aclose()


class LoopReader(IterableReader):
    """One task reads the whole iterator, as task groups and cancel scopes inside it need."""

    def __init__(
        self, engine: EngineThread, data: Any, discard: int, snapshots: Snapshots, portal: Portal, *, own_loop: bool
    ) -> None:
        super().__init__(engine, data, discard, snapshots)
        self._iterator: AsyncIterator[Any] | None = None
        self._asked: anyio.Event | None = None
        self._task: Task | None = None
        self.move_to(portal, own_loop=own_loop)

    def move_to(self, portal: Portal, *, own_loop: bool) -> None:
        """Reads on that loop from now on. `own_loop`: it is ours, so a queue's producers are elsewhere."""
        if getattr(self, "_portal", portal) is not portal and self._task is not None:
            self._portal.call(self._task.cancel)
            self._task = self._asked = None
        self._portal: Portal = portal
        self._own_loop = own_loop
        self._clock = LoopClock(portal)

    def ask(self, target: int) -> None:
        if target > self.target or self._task is None:
            self.target = max(self.target, target)
            if not self._portal.call(self._wake_task):
                self._finish(loop_gone())

    def clock(self) -> float:
        return self._clock.read()

    def stack(self) -> str:
        return thread_stack(self._portal.thread) if self._clock.blocked else task_stack(self._task, self._iterator)

    def stop(self) -> None:
        self._closed = True
        self._portal.call(lambda: self._task and self._task.cancel())

    def _wake_task(self) -> None:
        if self._task is None and not (self._closed or self.ended):
            portal = self._portal
            self._task = portal.spawn(self._read, lambda error: self._exited(portal, error))
        elif self._asked is not None:
            self._asked.set()

    def _exited(self, portal: Portal, error: BaseException | None) -> None:
        if portal is self._portal:
            self._task = self._asked = None
            if not isinstance(error, asyncio.CancelledError):
                self._finish(error)
            elif not (self._closed or isinstance(self._data, asyncio.Queue)):
                self._finish(loop_gone())

    async def _read(self) -> None:
        try:
            while await self._read_some():
                self._asked = anyio.Event()
                if self.count >= self.target:
                    await self._asked.wait()
        finally:
            if self._closed:
                await close_async(self._iterator, self._data)

    async def _read_some(self) -> bool:
        """Reads up to `target`. False at the end."""
        if (iterator := self._iterator) is None:
            iterator = self._iterator = self.snapshots.open(self._data, aiter)
        turn = started = perf_counter()
        while self.count < self.target:
            try:
                item = await anext(iterator)
            except StopAsyncIteration:
                return False
            except Exception as error:
                if not survives_errors(iterator):
                    raise
                item = Raised(error, last=False)
            self._put(item)
            now = perf_counter()
            self.busy += now - started
            if now - turn > _TURN:
                await anyio.lowlevel.checkpoint()
                turn = now = perf_counter()
            started = now
        return True


# Reading an `asyncio.Queue`, whose producers may be on another event loop than the reader.

_POLL = 0.002
_SHUT_DOWN: Any = getattr(asyncio, "QueueShutDown", ())


def _loop_of(queue: Any) -> asyncio.AbstractEventLoop | None:
    """A queue learns its loop only when something waits on it."""
    loop: asyncio.AbstractEventLoop | None = queue._loop or queue._finished._loop
    return loop


class QueueReader(LoopReader):
    """A queue is not thread-safe, so items are taken, and producers woken, on its own loop.

    That is impossible while the loop is unknown, stopped, or blocked by the consumer's `for`. Items are then taken in
    a way that wakes nobody, and the loop is asked to do the waking when it runs.
    """

    blocked_loop: object = None
    _visiting: object = None  # the loop that has been asked to take items, and has not yet
    _owes_waking = False

    async def _read_some(self) -> bool:
        queue, here = self._data, asyncio.get_running_loop()
        while self.count < self.target:
            self._wake_producers()
            home = _loop_of(queue) or (None if self._own_loop else here)
            if home is here:
                try:
                    self._put(await queue.get())
                except _SHUT_DOWN:
                    return False
                queue.task_done()
            elif self._visiting is None and queue.empty() and getattr(queue, "_is_shutdown", False):
                return False
            elif home is not None and home.is_running() and home is not self.blocked_loop:
                await self._take_on(home, here)
            else:
                await self._take_quietly()
        self._wake_producers()
        return True

    def stop(self) -> None:
        super().stop()
        self._wake_producers()

    async def _take_on(self, home: asyncio.AbstractEventLoop, here: asyncio.AbstractEventLoop) -> None:
        queue, taken = self._data, here.create_future()

        def take() -> None:
            while self._visiting and self.count < self.target and not (self._closed or queue.empty()):
                self._put(queue.get_nowait())
                queue.task_done()
            self._visiting = None
            _call_on(here, lambda: taken.set_result(None))

        if self._visiting is None and not queue.empty():
            self._visiting = home
            _call_on(home, take)
        await asyncio.wait([taken], timeout=_POLL)

    async def _take_quietly(self) -> None:
        queue, self._visiting = self._data, None
        if queue.empty():
            return await asyncio.sleep(_POLL)
        self._put(queue._get())
        queue._unfinished_tasks = max(0, queue._unfinished_tasks - 1)  # With none left, `join` does not wait.
        self._owes_waking = True

    def _wake_producers(self) -> None:
        """Also one that had seen the queue full, and began to wait only after an item was taken."""
        queue = self._data

        def wake() -> None:
            for _ in range(len(queue._putters)):
                queue._wakeup_next(queue._putters)  # Each looks again, and waits on if the queue is still full.
            if not queue._unfinished_tasks:
                queue._finished.set()

        if self._owes_waking and (home := _loop_of(queue)):
            self._owes_waking = False
            _call_on(home, wake)


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # It is closed.
        loop.call_soon_threadsafe(callback)
