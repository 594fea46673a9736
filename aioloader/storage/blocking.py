"""Blocking system calls, off the engine's loop. The standard pool's threads would block exit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from aioloader.executors.thread_group import OwnThread, ThreadGroup

T = TypeVar("T")
_Call = tuple[Callable[[], Any], "asyncio.Future[Any]", str]


class BlockingCalls:
    def __init__(self, thread_group: ThreadGroup, most: int) -> None:
        self._thread_group = thread_group
        self._most = most
        self._threads = 0
        self._unfinished = 0
        self._closed = False
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()

    def run(self, call: Callable[[], T], doing: str) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((call, future, doing))
        self._unfinished += 1
        if self._threads < min(self._unfinished, self._most):
            self._threads += 1
            self._thread_group.start(OwnThread("io", self._work))
        if self._closed:  # Something is being cleaned up late, and its thread must end too.
            self.close()
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)
        self._threads, self._closed = 0, True

    def _work(self) -> None:
        while entry := self._calls.get():
            self._do(*entry)

    def _do(self, call: Callable[[], Any], future: "asyncio.Future[Any]", doing: str) -> None:
        thread = threading.current_thread()
        assert isinstance(thread, OwnThread)
        result = None
        error: Exception | None = None
        thread.doing = lambda: doing
        try:
            result = None if future.cancelled() else call()
        except StopIteration as raised:  # A future refuses it, and would never be done.
            error = RuntimeError(f"StopIteration was raised while {doing}")
            error.__cause__ = raised
        except Exception as raised:
            error = raised
        thread.doing = None
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(self._resolve, future, result, error)

    def _resolve(self, future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
        self._unfinished -= 1
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
