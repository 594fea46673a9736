"""A client's line to its server: a connection that is made again whenever it drops."""

import asyncio
import random
import secrets
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from aioloader.errors import LoaderError
from aioloader.executors.crew import log
from aioloader.service.address import Address
from aioloader.service.link import SILENCE, Link
from aioloader.service.protocol import BATCH_BYTES, PING, Decoder, Frame, ProtocolError, frame
from aioloader.tensors.buffers import BufferPool

_QUIET_FOR = 3.0  # of trying, before a warning


@dataclass(frozen=True)
class Target:
    address: Address
    job: str | None
    token: bytes | None = field(repr=False)
    ssl: ssl.SSLContext | None
    timeout: float | None


class Listener(Protocol):
    def request(self, kind: str) -> Frame: ...

    def receive(self, message: Frame) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Line:
    """It lasts from one epoch to the next, so the server keeps its workers."""

    def __init__(self, target: Target, pool: BufferPool, on_retry: Callable[[], None]) -> None:
        self._target = target
        self._pool = pool
        self._on_retry = on_retry
        self._name = secrets.token_hex(8)
        self._link: Link | None = None
        self._welcomed = self._ever_welcomed = False
        self._listener: Listener | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._hanging_up: list[Link] = []
        self._problem: str | None = None
        self._trouble_since: float | None = None

    def begin(self, listener: Listener) -> None:
        self._listener, self._trouble_since = listener, None
        self.tell("start")
        self._keeper = asyncio.get_running_loop().create_task(self._keep(listener))

    def tell(self, kind: str) -> None:
        if self._link is not None and self._welcomed and self._listener is not None:
            self._link.send(self._listener.request(kind))

    def finish(self, *, whole: bool) -> None:
        """An epoch that was not read to its end takes the connection with it."""
        self.tell("credit" if whole else "bye")
        if self._keeper is not None:
            self._keeper.cancel()
        if self._link is not None and not whole:
            self._link.close()
            self._hanging_up = [link for link in (*self._hanging_up, self._link) if not link.lost.done()]
            self._link = None
        self._listener = None

    async def close(self) -> None:
        if self._link is not None and self._welcomed and self._listener is None:
            self._link.send(frame("bye", credit=0, done=[]))
        self.finish(whole=False)
        for link in self._hanging_up:
            await link.lost

    def _allocate(self, size: int) -> Any:
        return self._pool.array((size,), np.dtype(np.uint8)) if self._pool.wants(size) else np.empty(size, np.uint8)

    async def _keep(self, listener: Listener) -> None:
        target, pause, warned = self._target, 0.0, False
        for link in self._hanging_up:  # The server must hear the last epoch's goodbye before this one's hello.
            await asyncio.shield(link.lost)
        while True:
            began, self._problem = time.monotonic(), None
            try:
                if self._link is None or self._link.closing:
                    await self._connect()
                assert self._link is not None
                problem = await asyncio.shield(self._link.lost)
                if self._welcomed and time.monotonic() - began > 2 * PING:
                    self._trouble_since = None
                began = time.monotonic()
            except ssl.SSLError as error:
                return listener.fail(LoaderError(f"TLS with {target.address.shown} failed: {error}"))
            except OSError as error:
                problem = error.strerror or "it does not answer"
            if self._trouble_since is None:
                self._trouble_since, pause = began, 0.0
            waited, problem = time.monotonic() - self._trouble_since, self._problem or problem
            if target.timeout is not None and waited >= target.timeout:
                return listener.fail(LoaderError(f"cannot reach {target.address.shown} for {waited:.0f} s: {problem}"))
            if waited >= _QUIET_FOR and not warned:
                warned = True
                log.warning("cannot reach %s (%s); still trying", target.address.shown, problem)
            self._on_retry()
            await asyncio.sleep(pause * random.Random().uniform(0.5, 1))
            pause = min(0.5, 0.01 + 2 * pause)

    async def _connect(self) -> None:
        target, loop = self._target, asyncio.get_running_loop()
        silence = max(2 * PING, min(SILENCE, target.timeout or SILENCE))
        make = partial(Link, Decoder(BATCH_BYTES, self._allocate), self._handle, self._fault, silence)
        self._link, self._welcomed = None, False
        _, host, port, path, _ = target.address
        async with asyncio.timeout(min(silence, target.timeout or silence)):
            if path is not None:
                name = "localhost" if target.ssl else None
                _, link = await loop.create_unix_connection(make, path, ssl=target.ssl, server_hostname=name)
            else:
                _, link = await loop.create_connection(make, host or "", port or 0, ssl=target.ssl)
        self._link = link
        link.send(frame("hello", token=target.token, client=self._name, job=target.job))

    def _fault(self, error: ProtocolError) -> None:
        if self._listener is not None:
            self._listener.fail(ProtocolError(f"cannot use {self._target.address.shown}: {error}"))

    def _handle(self, message: Frame) -> None:
        if message.kind == "welcome":
            self._welcomed = self._ever_welcomed = True
            self.tell("start")
        elif message.kind == "refused":
            self._problem = message.get("reason", str)
            if self._listener is not None and not (message.fields.get("passing") and self._ever_welcomed):
                self._listener.fail(LoaderError(f"{self._target.address.shown} refused: {self._problem}"))
        elif self._listener is not None:
            if message.kind != "started":
                self._trouble_since = None
            self._listener.receive(message)
