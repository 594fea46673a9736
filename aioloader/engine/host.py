"""A loader's own thread and event loop, and the workers and connections that outlive an epoch."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, cast

from aioloader.executors.crew import CALL_GRACE, EXIT_GRACE, Crew, OwnThread, log
from aioloader.executors.portals import AsyncioPortal, BackgroundLoop, new_loop, wind_up


class Resource(Protocol):
    async def close(self) -> None: ...


R = TypeVar("R", bound=Resource)


class Latest:
    """A resource that only remembers something from one epoch to the next."""

    value: Any = None

    async def close(self) -> None:
        self.value = None


class Host:
    """It holds no reference to its loader, so that dropping the loader can close it."""

    def __init__(self) -> None:
        self.loop = new_loop()
        self.crew = Crew()
        self.closed: Future[None] = Future()
        self._mail: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._mail_posted = False
        self._resources: dict[Hashable, Resource] = {}
        self._background: BackgroundLoop | None = None
        self._closing = asyncio.Event()
        self._pid = os.getpid()
        self._thread = OwnThread("engine", self._run)
        self._thread.start()
        self.portal = AsyncioPortal(self.loop, self._thread.ident)

    @property
    def forked(self) -> bool:
        """This is a child process, in which the thread does not exist."""
        return os.getpid() != self._pid

    def post(self, callback: Callable[[Any], object], argument: Any = None) -> None:
        """From any thread: calls back on the engine's, in order. Many posts share one wake-up."""
        self._mail.append((callback, argument))
        if not self._mail_posted:
            self._mail_posted = True
            self.portal.call(self._deliver)

    def _deliver(self) -> None:
        self._mail_posted = False
        for _ in range(len(self._mail)):
            callback, argument = self._mail.popleft()
            try:
                callback(argument)
            except Exception:
                log.exception("a fault in aioloader's engine")

    def resource(self, key: Hashable, make: Callable[[], R]) -> R:
        """The resource under `key`, made at first use and closed with the host."""
        if key not in self._resources:
            self._resources[key] = make()
        return cast(R, self._resources[key])

    def discard(self, key: Hashable) -> None:
        if resource := self._resources.pop(key, None):
            self.portal.spawn(resource.close, lambda _: None)

    def background(self) -> BackgroundLoop:
        if self._background is None:
            self._background = BackgroundLoop(self.crew)
        return self._background

    def begin_close(self) -> None:
        if not self.forked:
            self.post(lambda _: self._closing.set())

    def close(self) -> None:
        self.begin_close()
        # The garbage collector can bring us here on one of our own threads, which cannot wait for itself.
        if not self.forked and not isinstance(threading.current_thread(), OwnThread):
            self._thread.join(CALL_GRACE + EXIT_GRACE)

    def _run(self) -> None:
        try:
            self.loop.run_until_complete(self._serve())
            wind_up(self.loop, grace=0.2)
            self.crew.join()
        finally:
            self._mail.clear()
            self.closed.set_result(None)

    async def _serve(self) -> None:
        await self._closing.wait()
        while self._resources:
            _, resource = self._resources.popitem()
            try:
                await resource.close()
            except Exception:
                log.exception("a fault while closing")
        if self._background is not None:
            await self._background.close()
