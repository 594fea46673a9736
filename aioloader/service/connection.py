"""A client's connection to its server, which is made again whenever it drops."""

import asyncio
import hmac
import os
import platform
import random
import secrets
import ssl
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import numpy as np

from aioloader.engine.thread import EngineThread
from aioloader.errors import LoaderError, log
from aioloader.service.auth import NONCE_BYTES, found_token, proof
from aioloader.service.framed_socket import SILENCE, FramedSocket
from aioloader.service.protocol import BATCH_BYTES, HELLO_BYTES, PING, Decoder, Frame, ProtocolError, frame
from aioloader.tensors.buffers import BufferPool

_WARN_AFTER = 3.0  # of trying, before a warning
_TO_CONFIRM = 3.0  # for a member of a job to get its last acknowledgements through; the server waits 5 s for them


class Address(NamedTuple):
    shown: str
    host: str | None = None
    port: int | None = None
    path: str | None = None
    tls: bool = False

    @classmethod
    def parse(cls, text: object) -> "Address":
        if isinstance(text, str) and text.startswith("unix:") and (path := text[5:].removeprefix("//")):
            return cls(text, path=path)
        try:
            url = urlsplit(text if "://" in text else f"tcp://{text}") if isinstance(text, str) else None
            if url and url.scheme in ("tcp", "tls") and url.hostname and url.port and "@" not in url.netloc:
                return cls(f"{url.scheme}://{url.netloc}", url.hostname, url.port, tls=url.scheme == "tls")
        except ValueError:
            pass
        raise ValueError("an address looks like tcp://host:7700, tls://host:7700 or unix:///path")


@dataclass(frozen=True)
class ServerTarget:
    address: Address
    job: str | None
    share: str | None
    token: bytes | None = field(repr=False)
    ssl: ssl.SSLContext | None
    timeout: float | None


class Listener(Protocol):
    def request(self, kind: str) -> Frame: ...

    def receive(self, message: Frame) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _Leaving:
    """Listens in place of an epoch that has ended, until the server has its last acknowledgements."""

    def __init__(self, listener: Listener, last: str) -> None:
        self.over = asyncio.Event()
        self._start, self._last = listener.request("start"), listener.request(last)
        self._start.fields["credit"] = self._last.fields["credit"] = 0
        self._last.fields["confirm"] = True
        self.rejoined = False

    def request(self, kind: str) -> Frame:
        return self._start if kind == "start" else self._last

    def receive(self, message: Frame) -> None:
        if message.kind == "started":
            self.rejoined = True
        if message.kind in ("started", "confirmed", "error"):  # A `start` carries the acknowledgements too.
            self.over.set()

    def fail(self, error: Exception) -> None:
        self.over.set()


class ClientConnection:
    """It lasts from one epoch to the next, so the server keeps its workers."""

    def __init__(self, target: ServerTarget, pool: BufferPool, on_retry: Callable[[], None], **hello: Any) -> None:
        self._target = target
        self._pool = pool
        self._on_retry = on_retry
        name = f"{platform.node()}:{os.getpid()}:{secrets.token_hex(6)}"  # The server's metrics show it.
        self._hello = {"client": name, "job": target.job, "share": target.share, **hello}
        self._socket: FramedSocket | None = None
        self._welcomed = self._ever_welcomed = False
        self._listener: Listener | None = None
        self._wanted: Listener | None = None  # the current epoch's, which listens once the last one has left
        self._reconnecting: asyncio.Task[None] | None = None
        self._epoch: asyncio.Task[None] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._nonce = b""
        self._expected: bytes | None = None  # the server's proof, once it has asked for ours
        self._closing: list[FramedSocket] = []
        self._problem: str | None = None
        self._failing_since: float | None = None

    def begin(self, listener: Listener) -> None:
        self._wanted = listener
        self._epoch = asyncio.get_running_loop().create_task(self._listen(listener, self._leaving))

    def tell(self, kind: str) -> None:
        if self._listener is self._wanted:
            self._send(kind)

    def finish(self, *, whole: bool, in_job: bool) -> None:
        """An epoch that was not read to its end takes the connection with it."""
        listener, self._wanted = self._wanted, None
        if self._epoch is not None:
            self._epoch.cancel()
        if listener is None or listener is not self._listener:
            return
        if in_job:
            leaving = self._listener = _Leaving(listener, "credit" if whole else "bye")
            self._send("last")
            self._leaving = asyncio.get_running_loop().create_task(self._leave(leaving, whole))
        else:
            self._send("credit" if whole else "bye")
            self._end_epoch(disconnect=not whole)

    async def close(self) -> None:
        self.finish(whole=False, in_job=False)
        if self._leaving is not None:
            await self._leaving
        self._send_bye()
        for socket in self._closing:
            await socket.lost

    async def _listen(self, listener: Listener, earlier: "asyncio.Task[None] | None") -> None:
        if earlier is not None:
            await asyncio.shield(earlier)
        self._listener, self._failing_since = listener, None
        self._send("start")
        self._reconnecting = asyncio.get_running_loop().create_task(self._stay_connected())

    async def _leave(self, leaving: _Leaving, whole: bool) -> None:
        """The last message may have gone into a connection that was cut, and then the job would repeat batches."""
        try:
            async with asyncio.timeout(_TO_CONFIRM):
                await leaving.over.wait()
        except TimeoutError:
            log.warning(
                "cannot tell %s which batches were received, so job %r may repeat the last of them",
                *(self._target.address.shown, self._target.job),
            )
        if leaving.rejoined or not leaving.over.is_set():
            self._send_bye()
        self._end_epoch(disconnect=not whole)

    def _send(self, kind: str) -> None:
        if self._socket is not None and self._welcomed and self._listener is not None:
            self._socket.send(self._listener.request(kind))

    def _send_bye(self) -> None:
        if self._socket is not None and self._welcomed:
            self._socket.send(frame("bye", credit=0, done=[]))
        self._end_epoch(disconnect=True)

    def _end_epoch(self, *, disconnect: bool) -> None:
        if self._reconnecting is not None:
            self._reconnecting.cancel()
        if self._socket is not None and disconnect:
            self._socket.close()
            self._closing = [socket for socket in (*self._closing, self._socket) if not socket.lost.done()]
            self._socket = None
        self._listener = None

    def _allocate(self, size: int) -> Any:
        return self._pool.array((size,), np.dtype(np.uint8)) if self._pool.wants(size) else np.empty(size, np.uint8)

    async def _stay_connected(self) -> None:
        target, pause, warned = self._target, 0.0, False
        for socket in self._closing:  # The server must hear the last epoch's bye before this one's hello.
            await asyncio.shield(socket.lost)
        while True:
            began, self._problem = time.monotonic(), None
            try:
                if self._socket is None or self._socket.closing:
                    await self._connect()
                assert self._socket is not None
                problem = await asyncio.shield(self._socket.lost)
                if self._welcomed and time.monotonic() - began > 2 * PING:
                    self._failing_since = None
                began = time.monotonic()
            except ssl.SSLError as error:
                return self._fail(LoaderError(f"TLS with {target.address.shown} failed: {error}"))
            except OSError as error:
                problem = error.strerror or "it does not answer"
            if self._failing_since is None:
                self._failing_since, pause = began, 0.0
            waited, problem = time.monotonic() - self._failing_since, self._problem or problem
            if target.timeout is not None and waited >= target.timeout:
                return self._fail(LoaderError(f"cannot reach {target.address.shown} for {waited:.0f} s: {problem}"))
            if waited >= _WARN_AFTER and not warned:
                warned = True
                log.warning("cannot reach %s (%s); still trying", target.address.shown, problem)
            self._on_retry()
            await asyncio.sleep(pause * random.Random().uniform(0.5, 1))
            pause = min(0.5, 0.01 + 2 * pause)

    async def _connect(self) -> None:
        target, loop = self._target, asyncio.get_running_loop()
        silence = max(2 * PING, min(SILENCE, target.timeout or SILENCE))
        make = partial(FramedSocket, Decoder(HELLO_BYTES, self._allocate), self._handle, self._fault, silence)
        self._socket, self._welcomed = None, False
        _, host, port, path, _ = target.address
        async with asyncio.timeout(min(silence, target.timeout or silence)):
            if path is not None:
                name = "localhost" if target.ssl else None
                _, socket = await loop.create_unix_connection(make, path, ssl=target.ssl, server_hostname=name)
            else:
                _, socket = await loop.create_connection(make, host or "", port or 0, ssl=target.ssl)
        self._socket, self._nonce, self._expected = socket, secrets.token_bytes(NONCE_BYTES), None
        socket.send(frame("hello", nonce=self._nonce, **self._hello))

    def _fault(self, error: ProtocolError) -> None:
        self._fail(ProtocolError(f"cannot use {self._target.address.shown}: {error}"))

    def _fail(self, error: Exception) -> None:
        if self._listener is not None:
            self._listener.fail(error)

    def _handle(self, message: Frame) -> None:
        if message.kind == "refused":
            self._problem = message.get("reason", str)
            if not (message.fields.get("passing") and self._ever_welcomed):
                self._fail(LoaderError(f"{self._target.address.shown} refused: {self._problem}"))
        elif not self._welcomed:
            self._greet(message)
        elif self._listener is not None:
            if message.kind != "started":
                self._failing_since = None
            self._listener.receive(message)

    def _greet(self, message: Frame) -> None:
        if self._socket is None or message.kind not in ("challenge", "welcome"):
            raise ProtocolError(f"it sent a {message.kind!r:.40} message out of turn")
        if message.kind == "challenge":
            if (token := self._target.token or found_token()) is None:
                raise ProtocolError("it needs a token: give connect() the server's, as token= or AIOLOADER_TOKEN")
            nonces = self._nonce, message.get("nonce", bytes)
            self._expected = proof(token, "server", *nonces)
            return self._socket.send(frame("proof", proof=proof(token, "client", *nonces)))
        shown = message.get("proof", bytes | None) or b""
        if not (hmac.compare_digest(self._expected, shown) if self._expected else self._target.token is None):
            raise ProtocolError(
                "it does not have the token, so it may not be your server. For a server that runs without one, "
                "leave out token= and AIOLOADER_TOKEN"
            )
        self._welcomed = self._ever_welcomed = True
        self._socket.decoder.limit = BATCH_BYTES
        if self._listener is not None and "length" in self._hello:
            self._listener.receive(message)
        self._send("start")


class _Length:
    """Listens for the welcome alone."""

    def __init__(self) -> None:
        self.answer: Future[Frame | Exception] = Future()

    def request(self, kind: str) -> Frame:
        return frame("ping")

    def receive(self, message: Frame | Exception) -> None:
        if not self.answer.done():
            self.answer.set_result(message)

    def fail(self, error: Exception) -> None:
        self.receive(error)


def served_length(target: ServerTarget) -> int | None:
    """It blocks, and has a connection of its own, since no loader need be running."""
    engine, listener = EngineThread(), _Length()
    connection = partial(ClientConnection, target, BufferPool(0), lambda: None, length=True)
    try:
        engine.start()
        engine.post(lambda _: engine.resource("connection", connection).begin(listener))
        answer = listener.answer.result()
    finally:
        engine.close()
    if isinstance(answer, Exception):
        raise answer
    if failure := answer.get("error", str | None):
        raise LoaderError(f"{target.address.shown} cannot tell its length: {failure}")
    length: int | None = answer.get("length", int | None)
    return length
