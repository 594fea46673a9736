"""A loader's own thread and event loop, and the workers and connections that outlive an epoch."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Protocol, Self, TypeVar, cast

from aioloader.errors import log
from aioloader.executors.copies import Copies
from aioloader.executors.portals import AsyncioPortal, BackgroundLoop, new_loop, wind_up
from aioloader.executors.thread_group import CALL_GRACE, EXIT_GRACE, OwnThread, ThreadGroup, guard_exit


class Resource(Protocol):
    async def close(self) -> None: ...


R = TypeVar("R", bound=Resource)


class Latest:
    """A resource that only remembers something from one epoch to the next."""

    value: Any = None

    async def close(self) -> None:
        self.value = None


class EngineThread:
    """It holds no reference to its loader, so that dropping the loader can close it.

    It owns nothing until `start`, so whoever makes it can store it first, and close it after a Ctrl-C.
    """

    # A Proactor loop that is made on the main thread takes over its signals, so the engine's thread makes these.
    loop: asyncio.AbstractEventLoop
    portal: AsyncioPortal

    def __init__(self) -> None:
        self.thread_group = ThreadGroup()
        self.copies = Copies()
        self.closed: Future[None] = Future()
        self._started: Future[None] = Future()
        self.forked = False  # this is a child process, in which the thread does not exist
        self._mail: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._mail_posted = self._listening = False
        self._resources: dict[Hashable, Resource] = {}
        self._background: BackgroundLoop | None = None
        self._closing = asyncio.Event()
        self._thread: threading.Thread | None = None
        self._claim = threading.Lock()
        _engines.add(self)

    @property
    def started(self) -> bool:
        return self._started.done()

    def start(self) -> None:
        """It may be called again. After a Ctrl-C nobody knows whether a thread was launched, so the first one wins."""
        if not self.started:
            OwnThread("engine", self._run).start()
        self._started.result()

    def post(self, callback: Callable[[Any], object], argument: Any = None, *, urgent: bool = False) -> None:
        """From any thread: calls back on the engine's, in order. Many posts share one wake-up.

        An `urgent` one has its own, so it gets through from a signal handler that has interrupted another.
        """
        self._mail.append((callback, argument))
        if self._listening and (urgent or not self._mail_posted):
            try:
                self._mail_posted = True
                self.portal.call(self._deliver)
            except BaseException:
                self._mail_posted = False
                raise

    def _deliver(self) -> None:
        self._mail_posted = False
        for _ in range(len(self._mail)):
            callback, argument = self._mail.popleft()
            try:
                callback(argument)
            except Exception:
                log.exception("a fault in aioloader's engine")

    def resource(self, key: Hashable, make: Callable[[], R]) -> R:
        """The resource under `key`, made at first use and closed with the engine."""
        if key not in self._resources:
            self._resources[key] = make()
        return cast(R, self._resources[key])

    def discard(self, key: Hashable) -> None:
        self.copies.forget(key)
        if resource := self._resources.pop(key, None):
            self.portal.spawn(resource.close, lambda _: None)

    def background(self) -> BackgroundLoop:
        if self._background is None:
            self._background = BackgroundLoop(self.thread_group)
        return self._background

    def begin_close(self) -> None:
        self.post(lambda _: self._closing.set(), urgent=True)

    def close(self) -> None:
        self.begin_close()
        # The garbage collector can bring us here on one of our own threads, which cannot wait for itself.
        thread = None if self.forked else self._thread
        if thread is not None and thread.is_alive() and not isinstance(threading.current_thread(), OwnThread):
            thread.join(CALL_GRACE + EXIT_GRACE)

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        try:
            self.loop = new_loop()
        except OSError as error:
            self._started.set_exception(error)
            return self.closed.set_result(None)
        self._started.set_result(None)
        try:
            self.portal = AsyncioPortal(self.loop, threading.get_ident())
            self.loop.run_until_complete(self._serve())
            wind_up(self.loop, grace=0.2)
            self.thread_group.join()
        finally:
            self._mail.clear()
            self.closed.set_result(None)

    async def _serve(self) -> None:
        self._listening = True
        self._deliver()
        await self._closing.wait()
        while self._resources:
            key, resource = self._resources.popitem()
            self.copies.forget(key)
            try:
                await resource.close()
            except Exception:
                log.exception("a fault while closing")
        if self._background is not None:
            await self._background.close()


_engines: "weakref.WeakSet[EngineThread]" = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine.forked, engine._listening = True, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
guard_exit()


class Closing:
    """`with` and `async with` for whatever can be closed both ways."""

    def close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
