"""One epoch on the engine, and the queue from there to the consumer."""

import _thread
import asyncio
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from aioloader.engine.context import Budget, Context, Signal
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.thread import EngineThread
from aioloader.engine.watchdog import Watchdog
from aioloader.executors.base import CallTimer
from aioloader.executors.stacks import thread_stack
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Cursor
from aioloader.order.identity import Identity

# The queue from the engine to the consumer, which settles the cursors of what has been taken from it.


class ReadyQueue:
    """An item is delivered at the moment when the consumer pops it from `items`.

    That is one step, so a signal handler or Ctrl-C sees it as done or not done. Settling takes many steps, so it is
    left to `settle`, which must not run on the main thread while the engine is at work.
    """

    def __init__(self) -> None:
        self.items: deque[Any] = deque()  # values, notices, and last the end
        self.cursor: Cursor | None = None  # set before the first value
        self.lock = threading.RLock()  # The consumer never takes it, so its signal handler may wait for it.
        self.on_ask: list[Callable[[], None]] = []  # called when the consumer is done with all that is settled
        # Of what has not been settled:
        self.values = self.nbytes = self.notices = 0
        self._unsettled: deque[Chunk | Notice | End] = deque()  # a chunk without its values
        self._offset = 0  # into the first of them
        self.latest: tuple[Sequence[Identity], int] | None = None  # the last settled value's identity is among these

    def put(self, message: Message) -> None:
        with self.lock:
            if isinstance(message, Chunk):
                self.values += len(message)
                self.nbytes += message.nbytes
                self._unsettled.append(Chunk([], message.ids, message.keys, message.size))
                self.items.extend(message.values)
            else:
                self.notices += 1
                # Not the error: once raised, it refers to the loader, and would keep it from being dropped.
                self._unsettled.append(message if isinstance(message, Notice) else message.culprit or End())
                self.items.append(message)

    def settle(self) -> None:
        with self.lock:
            while (taken := self.values + self.notices - len(self.items)) > 0:
                for hook in self.on_ask:
                    hook()
                oldest = self._unsettled[0]
                if isinstance(oldest, Chunk):
                    self._settle_values(oldest, 1 if self.on_ask else taken)
                    continue
                self.notices -= 1
                self._unsettled.popleft()
                if isinstance(oldest, Notice):
                    oldest.cursor.settle(oldest.keys)

    def _settle_values(self, chunk: Chunk, most: int) -> None:
        assert self.cursor is not None
        keys, size = chunk.keys, chunk.size
        taken = keys[self._offset : self._offset + most]
        self.values -= len(taken)
        self.nbytes -= len(taken) * size
        self._offset += len(taken)
        self.latest = (chunk.ids, self._offset - 1)
        if self._offset == len(keys):
            self._unsettled.popleft()
            self._offset = 0
        self.cursor.settle(taken)


# One epoch on the engine: pulling from the last stage into the queue that the consumer takes from.

T = TypeVar("T")

_MOST_NOTICES = 1024
_TURN = 0.002


@dataclass(frozen=True)
class Settings:
    ahead: int  # how many items may be ready
    memory: int
    stall: float | None
    live: bool
    in_worker: bool = False
    bounded: bool = False  # no call is begun for an item beyond those


class Run:
    """The consumer's side takes no lock, because a signal handler may interrupt it anywhere and call `dump`."""

    def __init__(self, engine: EngineThread, settings: Settings, meters: Meters) -> None:
        self.engine = engine
        self.settings = settings
        self._meters = meters
        self._queue = ReadyQueue()
        self.ready = self._queue.items  # The consumer may look at the first, and then `pop` it.
        self.looked_past = 0  # how many notices it has left there, while it peeks at what follows them
        self._waiters: dict[Callable[[], object], None] = {}
        self._made = 0
        self._allowed = 0 if settings.bounded and settings.in_worker else sys.maxsize  # items, in all
        self._driver_idle = False
        self._space = Signal()
        self._over = False
        self._left = False  # the consumer has left, and all that it took is settled
        self._context: Context | None = None
        self._stream: Stream | None = None
        self._driver: asyncio.Task[None] | None = None
        self._waiting = CallTimer()
        self._stall_timer: asyncio.TimerHandle | None = None

    # The consumer's side.

    def start(self, make_context: Callable[..., Context], open_stream: Callable[[Context], Awaitable[Stream]]) -> None:
        """`make_context` gets the fields of a `Context` that are the run's own."""
        self.engine.post(lambda _: self._begin(make_context, open_stream))

    def pop(self) -> None:
        queue = self._queue
        if type(self.ready.popleft()) is Notice or queue.on_ask or self.settings.bounded:
            self.engine.post(self._wake)
        # While enough is still ready the engine sleeps on, because waking it costs a hand-over of the GIL.
        elif self._driver_idle and len(self.ready) - queue.notices < max(1, self.settings.ahead):
            try:
                self._driver_idle = False
                self.engine.post(self._wake)
            except BaseException:
                self._driver_idle = True
                raise

    def when_ready(self, wake: Callable[[], object]) -> bool:
        """Arranges for `wake` to be called once, from any thread. False if there is no need to wait."""
        self._waiters[wake] = None
        if len(self.ready) > self.looked_past or self._over:
            return False
        if self._driver_idle or self._queue.on_ask or not self.settings.ahead:
            self.engine.post(self._wake)
        return True

    def allow(self, count: int) -> None:
        """In a worker under a bound, which cannot tell how far the consumer is: it may make so many items in all."""
        self._allowed = count
        self.engine.post(self._wake)

    def stop_waiting(self, wake: Callable[[], object]) -> None:
        self._waiters.pop(wake, None)

    def stop(self) -> None:
        """From any thread, finalizers included."""
        if not self._left:
            self.engine.post(self._stopped)

    def dump(self, otherwise: Any) -> Any:
        """The cursor after the last item that was popped, or `otherwise` if the stream has not been opened."""
        return self._when_settled(lambda queue: otherwise if queue.cursor is None else queue.cursor.dump())

    def latest(self) -> Identity | None:
        """Of the last value that was popped."""
        return self._when_settled(lambda queue: queue.latest and queue.latest[0][queue.latest[1]])

    @property
    def wants_caller(self) -> bool:
        """Whether a stage runs on the caller's loop, if there is one."""
        return self._context is not None and bool(self._context.on_caller)

    def _when_settled(self, read: Callable[[ReadyQueue], T]) -> T:
        queue, done = self._queue, threading.Lock()
        found: list[T] = []

        def settle_and_read() -> T:
            with queue.lock:
                queue.settle()
                return read(queue)

        def beyond_signals() -> None:
            with suppress(Exception):  # It is met again below, by the caller.
                found.append(settle_and_read())
            done.release()

        if self.engine.forked:
            queue.lock = threading.RLock()  # Its holder may have stayed in the parent.
        elif threading.current_thread() is threading.main_thread() and not self._left:
            done.acquire()
            # Neither the engine's thread nor `threading`'s, which may need a lock that the interrupted code holds.
            with suppress(RuntimeError):  # Python is shutting down.
                _thread.start_new_thread(beyond_signals, ())
                done.acquire()
        return found[0] if found else settle_and_read()

    # The engine's side.

    def _begin(self, make_context: Callable[..., Context], open_stream: Callable[[Context], Awaitable[Stream]]) -> None:
        if self._over:
            return
        context = self._context = make_context(
            engine=self.engine,
            budget=Budget(self.settings.memory, self._meters.saw_buffered),
            reads_ahead=self.settings.ahead > 0,
            calls_ahead=0 if self.settings.bounded else math.inf,
            within_bound=self._within_bound if self.settings.bounded and not self.settings.in_worker else None,
            meters=self._meters,
            watchdog=Watchdog(self.engine.loop, self.settings.stall, self._fail),
            fail=self._fail,
            waiters=self._waiters,
            on_ask=self._queue.on_ask,
        )
        self._driver = context.spawn(self._drive(context, open_stream))
        self._check_stall(context)

    def _within_bound(self) -> int:
        return self._made - self._queue.values + self.settings.ahead

    def _wake(self, _: object) -> None:
        try:
            self._queue.settle()
        except Exception as error:
            self._fail(error)
        if self._context is not None:
            self._context.budget.report(self, self._queue.nbytes)
        for hook in self._queue.on_ask if self._waiters else ():
            hook()
        self._space.wake()

    async def _drive(self, context: Context, open_stream: Callable[[Context], Awaitable[Stream]]) -> None:
        stream = self._stream = await open_stream(context)
        self._queue.cursor = stream.cursor
        size, turn = None, time.perf_counter()
        while True:
            # Set before the queue is read, so that a batch taken in between still wakes us.
            self._driver_idle = True
            want = self._want(context.budget, size)
            if not want:
                await self._space.wait()
                continue
            self._driver_idle = False
            message = await stream.pull(want)
            if isinstance(message, End):
                self._end(message)
                return
            if isinstance(message, Chunk):
                size = max(1, message.size)
                self._made += len(message)
            self._send(message)
            del message
            if time.perf_counter() - turn > _TURN:  # A pull need not suspend, and a stop must get through.
                await asyncio.sleep(0)
                turn = time.perf_counter()

    def _want(self, budget: Budget, size: int | None) -> int:
        queue, ahead = self._queue, self.settings.ahead
        queue.settle()
        budget.report(self, queue.nbytes)
        # A live source keeps a dropped sample until the consumer has taken its notice.
        if queue.notices - self.looked_past >= (1 if self.settings.live and not budget.room else _MOST_NOTICES):
            return 0
        if not ahead and not self.settings.in_worker:
            return int(not queue.values and bool(self._waiters))
        affordable = budget.room // size if size else 0
        if not affordable:
            budget.when_freed(self._space.wake)
        return max(
            0, min(max(int(not queue.values), min(ahead - queue.values, affordable)), self._allowed - self._made)
        )

    def _send(self, message: Message) -> None:
        self._queue.put(message)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        # With no read-ahead, a consumer that is woken for a notice asks again by itself.
        for wake in self._waiters.copy():
            if self._waiters.pop(wake, True) is None:
                wake()

    def _stopped(self, _: object) -> None:
        try:
            self._queue.settle()
        finally:
            self._left = True
            self._end(End())
        while self._context is not None and self._context.on_stop:
            self._context.on_stop.pop()()

    def _fail(self, error: BaseException) -> None:
        self._end(End(error))

    def _end(self, end: End) -> None:
        if self._over:
            return
        self._queue.put(end if self.settings.live else End(end.error))
        self._over = True
        self._wake_waiters()
        for running in (self._driver, self._stall_timer):
            if running is not None:
                running.cancel()
        if self._context is not None:
            self._context.watchdog.close()
        if self._stream is not None:
            self._stream.close()
        self._stream = self._driver = None

    def _check_stall(self, context: Context) -> None:
        """The net under the stages' own warnings: the consumer waits, and nothing gets through."""
        stall = self.settings.stall
        if stall is None or self.settings.in_worker:
            return
        self._stall_timer = self.engine.loop.call_later(stall / 4, self._check_stall, context)
        waits, timer = self._waiters and not self.settings.live, self._waiting
        timer.see(self._made + context.watchdog.progress if waits else object(), time.monotonic())
        if timer.stalls(1.5 * stall) and context.watchdog.warned_at < timer.since:
            counts = ", ".join(f"{each.name!r} {each.count:,}" for each in context.meters.stages.values())
            caller = context.caller or self.engine.portal
            context.watchdog.log_stall(
                f"the consumer is waiting, and these stages have finished so many calls: {counts}. "
                "A filter may be dropping everything, or this event loop may be blocked:",
                thread_stack(caller.thread),
            )
