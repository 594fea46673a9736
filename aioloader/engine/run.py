"""One epoch: the engine's side fills a queue of ready batches, and the consumer's side empties it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aioloader.engine.budget import Budget
from aioloader.engine.context import Context, Signal
from aioloader.engine.host import Host
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.watchdog import Watchdog
from aioloader.executors.job import Draws
from aioloader.executors.portals import Portal
from aioloader.executors.stacks import thread_stack
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Cursor
from aioloader.order.deal import Deal
from aioloader.ranks.world import Meeting
from aioloader.tensors.buffers import BufferPool

_MOST_NOTICES = 1024
_TURN = 0.002


@dataclass(frozen=True)
class Settings:
    ahead: int  # how many items may be ready
    memory: int
    stall: float | None
    live: bool


class Run:
    """Counters that both sides use have one writer each, so that taking a batch needs no lock."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        meters: Meters,
        pool: BufferPool,
        *,
        caller: Portal | None,
        epoch: int,
        draws: Draws,
        continues_live: bool,
        deal: Deal | None,
        meeting: Meeting | None,
        open_stream: Callable[[Context], Stream],
    ) -> None:
        self.cursor: Cursor | None = None  # set before the first message
        self._host = host
        self._settings = settings
        self._messages: deque[Message] = deque()
        self._lock = threading.Lock()
        self._waiters: dict[Callable[[], object], None] = {}
        self._made = self._taken = 0
        self._made_bytes = self._taken_bytes = 0
        self._made_notices = self._taken_notices = 0
        self._offset = 0  # into the first chunk
        self._driver_idle = False
        self._space = Signal()
        self._over = False
        self._stream: Stream | None = None
        self._driver: asyncio.Task[None] | None = None
        self._progress = (-1, 0.0)
        self._stall_timer: asyncio.TimerHandle | None = None
        self._context = Context(
            host=host,
            caller=caller,
            epoch=epoch,
            draws=draws,
            budget=Budget(settings.memory, meters.saw_buffered),
            reads_ahead=settings.ahead > 0,
            continues_live=continues_live,
            meters=meters,
            pool=pool,
            watchdog=Watchdog(host.loop, settings.stall, self._fail),
            fail=self._fail,
            deal=deal,
            meeting=meeting,
        )
        host.post(self._begin, open_stream)

    # The consumer's side.

    def poll(self) -> tuple[Any, Any] | Notice | End | None:
        """The next item with its keys, or a notice, or the end; None when nothing is ready."""
        for hook in self._context.on_ask:
            hook()
        if not self._messages:
            return None
        message = self._messages[0]
        if isinstance(message, End):
            # Once raised, an error refers to the loader through its traceback, and would keep it from being dropped.
            self._messages[0] = End()
            return message
        found: tuple[Any, Any] | Notice
        if isinstance(message, Notice):
            self._messages.popleft()
            self._taken_notices += 1
            found = message
        else:
            at = self._offset
            found = (message.values[at], message.keys[at : at + 1])
            message.values[at] = None
            self._offset += 1
            if self._offset == len(message.ids):
                self._messages.popleft()
                self._offset = 0
            self._taken += 1
            self._taken_bytes += message.size
            if self._made - self._taken >= self._settings.ahead > 0:
                return found  # Enough is still ready, and waking the engine costs a hand-over of the GIL.
        if self._driver_idle:
            self._driver_idle = False
            self._host.post(self._space.wake)
        return found

    def when_ready(self, wake: Callable[[], object]) -> bool:
        """Arranges for `wake` to be called once, from any thread. False if there is no need to wait."""
        with self._lock:
            if self._messages:
                return False
            self._waiters[wake] = None
        if not self._settings.ahead:
            self._host.post(self._space.wake)
        return True

    def stop_waiting(self, wake: Callable[[], object]) -> None:
        self._waiters.pop(wake, None)

    def stop(self) -> None:
        """From any thread, finalizers included: so it takes no lock."""
        self._host.post(self._stopped)

    # The engine's side.

    def _begin(self, open_stream: Callable[[Context], Stream]) -> None:
        try:
            self._stream = open_stream(self._context)
        except Exception as error:
            self._fail(error)
            return
        self.cursor = self._stream.cursor
        self._driver = self._context.spawn(self._drive(self._stream))
        self._check_stall()

    async def _drive(self, stream: Stream) -> None:
        size, turn = None, time.perf_counter()
        while True:
            # Set before the counters are read, so that a batch taken in between still wakes us.
            self._driver_idle = True
            want = self._want(size)
            if not want:
                await self._space.wait()
                continue
            message = await stream.pull(want)
            if isinstance(message, End):
                self._end(message)
                return
            if isinstance(message, Chunk):
                size = max(1, message.size)
                self._made += len(message)
                self._made_bytes += message.nbytes
            else:
                self._made_notices += 1
            self._send(message)
            del message
            if time.perf_counter() - turn > _TURN:  # A pull need not suspend, and a stop must get through.
                await asyncio.sleep(0)
                turn = time.perf_counter()

    def _want(self, size: int | None) -> int:
        budget, ahead = self._context.budget, self._settings.ahead
        budget.report(self, self._made_bytes - self._taken_bytes)
        ready = self._made - self._taken
        # A live source keeps a dropped sample until the consumer has taken its notice.
        most = 1 if self._settings.live and not budget.room else _MOST_NOTICES
        if self._made_notices - self._taken_notices >= most:
            return 0
        if not ahead:
            return int(not ready and bool(self._waiters))
        affordable = budget.room // size if size else 0
        if not affordable:
            budget.when_freed(self._space.wake)
        return max(int(not ready), min(ahead - ready, affordable))

    def _send(self, message: Message) -> None:
        with self._lock:
            self._messages.append(message)
            # With no read-ahead, a consumer that is woken for a notice asks again by itself.
            waiters, self._waiters = self._waiters, {}
        for wake in waiters.copy():
            wake()

    def _stopped(self, _: object) -> None:
        self._end(End())
        while self._context.on_stop:
            self._context.on_stop.pop()()

    def _fail(self, error: BaseException) -> None:
        self._end(End(error))

    def _end(self, end: End) -> None:
        if self._over:
            return
        self._over = True
        self._send(end if self._settings.live else End(end.error))
        for running in (self._driver, self._stall_timer):
            if running is not None:
                running.cancel()
        self._context.watchdog.close()
        if self._stream is not None:
            self._stream.close()
        self._stream = self._driver = None

    def _check_stall(self) -> None:
        """The net under the stages' own warnings: the consumer waits, and nothing gets through."""
        stall, context = self._settings.stall, self._context
        if stall is None:
            return
        self._stall_timer = self._host.loop.call_later(stall / 4, self._check_stall)
        now, count = time.monotonic(), self._made + context.watchdog.headway
        if count != self._progress[0] or not self._waiters or self._settings.live:
            self._progress = (count, now)
        elif now - self._progress[1] >= 1.5 * stall and context.watchdog.warned_at < self._progress[1]:
            counts = ", ".join(f"{each.name!r} {each.count:,}" for each in context.meters.stages.values())
            caller = context.caller or self._host.portal
            context.watchdog.warn(
                f"the consumer is waiting, and these stages have finished so many calls: {counts}. "
                "A filter may be dropping everything, or this event loop may be blocked:",
                lambda: thread_stack(caller.thread),
            )
