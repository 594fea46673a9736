"""One connection, for either side: frames in and out, and pings that show that the peer is alive."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

from aioloader.service.protocol import PING, PREAMBLE, Decoder, Frame, ProtocolError, frame

SILENCE = 20.0
_JOINED_UP_TO = 1 << 14  # Smaller pieces are copied together, which costs less than a system call each.
_LINGER = 1.0


class FramedSocket(asyncio.BufferedProtocol):
    """`on_frame` may raise ProtocolError, which goes to `on_fault`. `lost` gets why the connection ended."""

    def __init__(
        self,
        decoder: Decoder,
        on_frame: Callable[[Frame], None],
        on_fault: Callable[[ProtocolError], None],
        silence: float = SILENCE,
    ) -> None:
        self.decoder = decoder
        self.silence = silence
        self.closing = False
        self._on_frame = on_frame
        self._on_fault = on_fault
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[str] = self._loop.create_future()
        self._writable = asyncio.Event()
        self._heard = False
        self.quiet = 0.0  # about how long the peer has been silent
        self._ticked = time.monotonic()
        self._reason = "the connection was closed"
        self._discarded = bytearray(4096)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writable.set()
        self._transport.write(PREAMBLE)
        self._timer = self._loop.call_later(min(PING, self.silence / 4), self._tick)

    def get_buffer(self, sizehint: int) -> Any:
        return self._discarded if self.closing else self.decoder.space

    def buffer_updated(self, nbytes: int) -> None:
        self._heard = True
        try:
            for received in () if self.closing else self.decoder.advance(nbytes):
                if received.kind != "ping":
                    self._on_frame(received)
        except ProtocolError as error:
            self._on_fault(error)
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.closing = True
        self._timer.cancel()
        self._writable.set()
        if not self.lost.done():
            self.lost.set_result(self._reason if error is None else f"the connection failed ({error})")

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def send(self, message: Frame) -> None:
        pieces, small = message.encode(), list[Any]()
        if self.closing or self._transport.is_closing():
            return
        for piece in pieces:
            if len(piece) <= _JOINED_UP_TO:
                small.append(piece)
            else:
                self._transport.writelines([b"".join(small), piece] if small else [piece])
                small = []
        if small:
            self._transport.write(b"".join(small))

    async def drained(self) -> None:
        await self._writable.wait()

    def close(self) -> None:
        """What has been sent gets a moment to arrive. Closing with input unread would reset the connection instead."""
        if not self.closing:
            self.closing = True
            self._timer.cancel()
            self._timer = self._loop.call_later(_LINGER, self._transport.abort)
            if self._transport.can_write_eof() and not self._transport.is_closing():
                self._transport.write_eof()
            else:
                self._transport.close()

    def abort(self, reason: str = "the connection was closed") -> None:
        self.closing, self._reason = True, reason
        self._transport.abort()

    def _tick(self) -> None:
        # Time in which this loop could not run says nothing about the peer.
        now, period = time.monotonic(), min(PING, self.silence / 4)
        self.quiet = 0.0 if self._heard else self.quiet + min(period, now - self._ticked)
        self._heard, self._ticked = False, now
        if self.quiet >= self.silence:
            return self.abort(f"it was silent for {self.silence:g} s")
        self._timer = self._loop.call_later(period, self._tick)
        if self._writable.is_set():
            self.send(frame("ping"))
