"""The server's side of one connection."""

import asyncio
import hmac
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from aioloader.log import log
from aioloader.service import payload
from aioloader.service.framed_socket import FramedSocket
from aioloader.service.jobs import SharedEpoch, SharedJob
from aioloader.service.protocol import HELLO_BYTES, REQUEST_BYTES, Decoder, Frame, ProtocolError, frame
from aioloader.service.served_loader import ServedLoader

if TYPE_CHECKING:
    from aioloader.service.server_state import ServerState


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
    def __init__(self, hub: "ServerState") -> None:
        super().__init__(Decoder(HELLO_BYTES), self._handle, lambda error: self.refuse("protocol", str(error)))
        self.client: str | None = None  # once it has shown its token
        self._hub = hub
        self._job: SharedJob | None = None
        self._job_name: str | None = None
        self._epoch: SharedEpoch | None = None
        self._supply: ServedLoader | None = None
        self._sender: asyncio.Task[None] | None = None
        self._credit = 0
        self._credited = asyncio.Event()

    @property
    def busy(self) -> bool:
        return self._sender is not None and not self._sender.done()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        limit = self._hub.limits.hello
        self._deadline = self._loop.call_later(limit, self.refuse, "silent", f"no hello came within {limit:g} s")
        self._hub.arrived(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.end(for_good=False)
        self._hub.departed(self)

    def refuse(self, kind: str, reason: str) -> None:
        if not self.closing:
            self._hub.counts[f"refused {kind}"] += 1
            self.send(frame("refused", reason=reason, passing=kind in ("full", "silent", "draining")))
            self.end(for_good=False)
            self.close()

    def end(self, *, for_good: bool) -> None:
        """Lets go of everything, once."""
        self._deadline.cancel()
        if self._sender is not None:
            self._sender.cancel()
        if self._supply is not None:
            self._hub.retire(self._supply)
        if self._job is not None and self.client is not None:
            (self._job.leave if for_good else self._job.dropped)(self.client)
        self._supply = self._job = self._epoch = None

    def _handle(self, message: Frame) -> None:
        if self.client is None:
            return self._hello(message)
        if message.kind not in ("start", "credit", "bye"):
            raise ProtocolError(f"a client sends no {message.kind!r:.40} message")
        if message.kind == "start":
            self._start(message)
        self._credit = message.get("credit", int)
        self._credited.set()
        if self._epoch is not None:
            self._epoch.acknowledge(self.client, _Acknowledged(message.get("done", list)))
        if message.fields.get("confirm"):
            self.send(frame("confirmed"))
        if message.kind == "bye":
            self.end(for_good=True)
            self.close()

    def _hello(self, message: Frame) -> None:
        if message.kind != "hello":
            raise ProtocolError("the first message must be hello")
        token, shown = self._hub.token, message.get("token", bytes | None)
        if token is not None and not hmac.compare_digest(token, shown or b""):
            return self.refuse("token", "the token is wrong" if shown else "it needs a token: pass token= to connect()")
        client, self._job_name = message.get("client", str), message.get("job", str | None)
        if self._hub.admit(self, client):
            self.client, self.decoder.limit = client, REQUEST_BYTES
            self._deadline.cancel()
            self.send(frame("welcome", confirms=True))

    def _start(self, message: Frame) -> None:
        assert self.client is not None
        seed, epoch, received = (message.get(name, int) for name in ("seed", "epoch", "received"))
        state = message.get("state", dict | None)
        if self.busy:
            raise ProtocolError("an epoch is running on this connection already")
        if self._hub.draining:
            return self.refuse("draining", "it is shutting down")
        try:
            self._job = self._hub.job(self._job_name, seed)
            if self._job is not None:
                self._epoch = self._job.join(self.client, epoch, received)
            else:
                if self._supply is not None and self._supply.seed != seed:
                    self._hub.retire(self._supply)
                    self._supply = None
                self._supply = self._supply or self._hub.supply(seed)
                self._supply.begin(epoch, state)
        except Exception as error:
            return self.send(frame("error", error=payload.describe_error(error)))
        self.send(frame("started", run=self._epoch and self._epoch.name))
        self._sender = self._loop.create_task(self._send_epoch(self.client, received))

    async def _send_epoch(self, client: str, number: int) -> None:
        epoch, supply, counts = self._epoch, self._supply, self._hub.counts
        try:
            while True:
                while number >= self._credit:
                    self._credited.clear()
                    await self._credited.wait()
                await self.drained()
                if epoch is not None:
                    made = await epoch.next_frame(client, number)
                else:
                    assert supply is not None
                    made = await supply.next_frame(with_state=True)
                self.send(made)
                counts.update({made.kind: 1, "bytes": made.nbytes, "skips": len(made.fields.get("skips", ()))})
                if made.kind != "batch":
                    return
                number += 1
                del made  # While it waits for credit, it must not keep a batch alive.
        except Exception as error:
            log.exception("a fault in aioloader's server")
            self.send(frame("error", error=payload.describe_error(error)))
