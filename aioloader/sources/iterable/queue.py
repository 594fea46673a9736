"""Reading an `asyncio.Queue`, whose producers may be on another event loop than the reader."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aioloader.sources.iterable.readers import LoopReader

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
