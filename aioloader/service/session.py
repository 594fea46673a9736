"""The server's side of its connections: a `Session` for each, and what they share. It lives on the server's loop."""

import asyncio
import hmac
import secrets
from bisect import bisect_right
from collections import Counter
from functools import partial
from itertools import accumulate
from typing import Any

from aioloader.errors import LoaderError, log
from aioloader.service import protocol
from aioloader.service.auth import NONCE_BYTES, proof
from aioloader.service.framed_socket import FramedSocket
from aioloader.service.jobs import ServerLimits, SharedEpoch, SharedJob
from aioloader.service.protocol import HELLO_BYTES, PING, REQUEST_BYTES, Decoder, Frame, ProtocolError, frame
from aioloader.service.served import Batches, ServedLoaders
from aioloader.service.shares import Share

_MOST_BEFORE_HELLO = 64
_MOST_IDLE_SHARES = 2  # Each holds `memory`, and a loader.


class _Acknowledged:
    """A ledger's dump, read without unrolling whatever runs a peer may claim."""

    def __init__(self, dump: list[Any]) -> None:
        if not all(type(each) is int and each >= 0 for each in dump):
            raise ProtocolError("acknowledgements are not a list of counts")
        self._edges = list(accumulate(dump))

    def __contains__(self, number: Any) -> bool:
        passed = bisect_right(self._edges, number)
        return passed % 2 == 0 and passed < len(self._edges)


class Session(FramedSocket):
    def __init__(self, server: "ServerState") -> None:
        super().__init__(Decoder(HELLO_BYTES), self._handle, lambda error: self.refuse("protocol", str(error)))
        self.client: str | None = None  # once it is admitted
        self._hello: Frame | None = None
        self._nonce = secrets.token_bytes(NONCE_BYTES)
        self._server = server
        self._job: SharedJob | None = None
        self._job_name: str | None = None
        self._epoch: SharedEpoch | None = None
        self._share_name: str | None = None
        self._loader: Batches | None = None
        self._sender: asyncio.Task[None] | None = None
        self._credit = 0
        self._credited = asyncio.Event()

    @property
    def busy(self) -> bool:
        return self._sender is not None and not self._sender.done()

    @property
    def reads_from(self) -> Batches | None:
        return self._loader if self._epoch is None else self._epoch.loader

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        limit = self._server.limits.hello
        self._deadline = self._loop.call_later(limit, self.refuse, "silent", f"no hello came within {limit:g} s")
        self._server.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.end(left=False)
        self._server.remove(self)

    def refuse(self, kind: str, reason: str) -> None:
        if not self.closing:
            self._server.counts[f"refused {kind}"] += 1
            self.send(frame("refused", reason=reason, passing=kind in ("full", "silent", "draining")))
            self.end(left=False)
            self.close()

    def end(self, *, left: bool) -> None:
        """Releases everything, once. A client that has not `left` may come back for its batches."""
        self._deadline.cancel()
        if self._sender is not None:
            self._sender.cancel()
        if self._loader is not None:
            self._loader.release()
        if self._job is not None and self.client is not None:
            (self._job.leave if left else self._job.dropped)(self.client)
        self._loader = self._job = self._epoch = None

    def _handle(self, message: Frame) -> None:
        if self.client is None:
            return self._greet(message)
        if message.kind not in ("start", "credit", "bye"):
            raise ProtocolError(f"a client sends no {message.kind!r:.40} message")
        if message.kind == "start":
            self._start(message)
        self._credit = message.get("credit", int)
        self._credited.set()
        if (waited := message.get("waited", float | None)) is not None:
            self._server.report_wait((self.client, self._job_name or "", self._share_name or ""), waited)
        if self._epoch is not None:
            self._epoch.acknowledge(self.client, _Acknowledged(message.get("done", list)))
        if message.fields.get("confirm"):
            self.send(frame("confirmed"))
        if message.kind == "bye":
            self.end(left=True)
            self.close()

    def _greet(self, message: Frame) -> None:
        token, hello = self._server.token, self._hello or message
        if message.kind != (expected := "hello" if self._hello is None else "proof"):
            raise ProtocolError(f"this message must be {expected}")
        client, self._job_name = hello.get("client", str), hello.get("job", str | None)
        self._share_name = hello.get("share", str | None)
        nonces = hello.get("nonce", bytes), self._nonce
        if token is not None and self._hello is None:
            self._hello = hello
            return self.send(frame("challenge", nonce=self._nonce))
        if token is not None and not hmac.compare_digest(proof(token, "client", *nonces), message.get("proof", bytes)):
            return self.refuse("token", "the token is wrong: give connect() the server's, as token= or AIOLOADER_TOKEN")
        welcome = frame("welcome", proof=token and proof(token, "server", *nonces))
        if hello.fields.get("length"):  # It will not read, so a full server answers too.
            self._deadline.cancel()
            self._sender = self._sender or self._loop.create_task(self._send_length(welcome))
        elif self._server.admit(self, client):
            self.client, self.decoder.limit = client, REQUEST_BYTES
            self._deadline.cancel()
            self.send(welcome)

    async def _send_length(self, welcome: Frame) -> None:
        try:
            welcome.fields["length"] = await asyncio.to_thread(self._server.loaders.length)
        except Exception as error:
            welcome.fields["error"] = repr(error)[:500]  # A welcome must be short.
        self.send(welcome)

    def _start(self, message: Frame) -> None:
        assert self.client is not None
        seed, epoch, received = (message.get(name, int) for name in ("seed", "epoch", "received"))
        state = message.get("state", dict | None)
        if self.busy:
            raise ProtocolError("an epoch is running on this connection already")
        if self._server.draining:
            return self.refuse("draining", "it is shutting down")
        try:
            self._job = self._server.job(self._job_name, self._share_name, seed)
            if self._job is not None:
                self._epoch = self._job.join(self.client, epoch, received)
                if message.fields.get("early"):
                    self._epoch.early.add(self.client)
            else:
                if self._loader is not None and self._loader.seed != seed:
                    self._loader.release()
                    self._loader = None
                self._loader = self._loader or self._server.batches(self._share_name, seed)
                self._loader.begin(epoch, state)
        except Exception as error:
            return self.send(frame("error", error=protocol.describe_error(error)))
        seeds = sum(name == self._share_name and bool(each.readers) for (name, _), each in self._server.shares.items())
        loaders, run = self._server.loaders, self._epoch and self._epoch.name
        continues = loaders.continues and self._job is None
        self.send(frame("started", run=run, seeds=seeds, continues=continues, endless=loaders.endless))
        self._sender = self._loop.create_task(self._send_epoch(self.client, received))

    async def _send_epoch(self, client: str, number: int) -> None:
        job, epoch, loader, counts = self._job, self._epoch, self._loader, self._server.counts
        try:
            while True:
                while number >= self._credit:
                    self._credited.clear()
                    await self._credited.wait()
                await self.drained()
                if job is not None and epoch is not None:
                    made = await epoch.next_frame(client, number)
                    if made.kind == "end" and (loss := job.take_loss()):
                        made.fields.update(type="error", error=protocol.describe_error(loss))
                else:
                    assert loader is not None
                    made = await loader.next_frame(with_state=True)
                self.send(made)
                counts.update({made.kind: 1, "bytes": made.nbytes, "skips": len(made.fields.get("skips", ()))})
                if made.kind != "batch":
                    return
                number += 1
                del made  # While it waits for credit, it must not keep a batch alive.
        except Exception as error:
            log.exception("a fault in aioloader's server")
            self.send(frame("error", error=protocol.describe_error(error)))


class ServerState:
    def __init__(self, loaders: ServedLoaders, limits: ServerLimits, token: bytes | None) -> None:
        self.loaders = loaders
        self.limits = limits
        self.token = token
        self.draining = False
        self.counts: Counter[str] = Counter()
        self.clients: dict[str, Session] = {}
        self.jobs: dict[str, SharedJob] = {}
        self.shares: dict[tuple[str, int], Share] = {}  # by name and seed
        self.waits: dict[tuple[str, str, str], float] = {}  # by client, job and share
        self._live = loaders.live
        self._sessions: dict[Session, None] = {}
        self._idle_since: dict[str, float] = {}
        self._loop = asyncio.get_running_loop()
        self._sweeper = self._loop.call_soon(self._sweep)

    def add(self, session: Session) -> None:
        """Connections that never say hello must not keep a real client out, so the oldest is dropped."""
        self._sessions[session] = None
        if len(self._sessions) - len(self.clients) > _MOST_BEFORE_HELLO:
            oldest = next(each for each in self._sessions if self.clients.get(each.client or "") is not each)
            oldest.refuse("full", "too many connections are waiting to say hello")
            oldest.abort()
            del self._sessions[oldest]

    def admit(self, session: Session, client: str) -> bool:
        if former := self.clients.pop(client, None):  # It has noticed the drop before we have.
            former.end(left=False)
            former.abort()
        if sum(not each.closing for each in self.clients.values()) >= self.limits.clients:
            session.refuse("full", f"it has its limit of {self.limits.clients} clients (--max-clients)")
            return False
        self.clients[client] = session
        return True

    def remove(self, session: Session) -> None:
        self._sessions.pop(session, None)
        if session.client is not None and self.clients.get(session.client) is session:
            del self.clients[session.client]

    def report_wait(self, who: tuple[str, str, str], seconds: float) -> None:
        """Clients that have left are shown until others take their places."""
        self.waits[who] = seconds
        if len(self.waits) > self.limits.clients:
            del self.waits[min(self.waits, key=lambda each: each[0] in self.clients)]

    def batches(self, share: str | None, seed: int) -> Batches:
        if share is None:
            return self.loaders.make(seed)
        found = self.shares.pop((share, seed), None) or Share(seed, self.loaders, self.limits, self._listening)
        for idle in [each for each in self.shares.values() if not each.readers][:-_MOST_IDLE_SHARES]:
            idle.close_unread()
        self.shares[share, seed] = found
        return found.join()

    def _listening(self) -> set[Batches | None]:
        return {each.reads_from for each in self.clients.values() if each.quiet < 1.5 * PING}

    def job(self, name: str | None, share: str | None, seed: int) -> SharedJob | None:
        """A live source can be read only once, so all its clients are one job."""
        if self._live and share is not None:
            raise ValueError(
                "share= needs a source that can be read again, but this server's is a queue or an iterator"
            )
        name = "" if self._live else name
        if name is None:
            return None
        if name not in self.jobs:
            if len(self.jobs) >= self.limits.clients:
                if not self._idle_since:
                    raise LoaderError(f"the server has its limit of {self.limits.clients} jobs (--max-clients)")
                self._forget(next(iter(self._idle_since)))
            self.jobs[name] = SharedJob(name, partial(self.batches, share, seed), self.limits, live=self._live)
        self._idle_since.pop(name, None)
        return self.jobs[name]

    async def close(self, drain: float) -> None:
        """Epochs that are running get `drain` seconds to end."""
        self.draining, deadline = True, self._loop.time() + drain
        while any(session.busy for session in self._sessions) and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        sessions = list(self._sessions)
        for session in sessions:
            session.end(left=False)
            session.close()
        for name in list(self.jobs):
            self._forget(name)
        for share in self.shares.values():
            share.close_unread()
        await asyncio.gather(*(session.lost for session in sessions), *self.loaders.closing)

    def _forget(self, name: str) -> None:
        self._idle_since.pop(name, None)
        self.jobs.pop(name).close()

    def _sweep(self) -> None:
        now, limit = self._loop.time(), self.limits.idle_job
        for name, job in list(self.jobs.items()):
            if job.is_idle and not self._live and now - self._idle_since.setdefault(name, now) >= limit:
                self._forget(name)
        for share in self.shares.values():
            share.close_unread(limit)
        self.shares = {key: share for key, share in self.shares.items() if share.readers or share.recordings}
        self._sweeper = self._loop.call_later(min(1.0, limit / 4), self._sweep)
