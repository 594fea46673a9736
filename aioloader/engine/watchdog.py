"""One timer that looks at every running call, in place of a timer for each sample."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol

from aioloader.errors import log

TICK = 0.01
STALL = 30.0  # the default seconds before a wait is logged
_EARLY = 0.002  # timers are not exact, and those that are due together share one


class Watched(Protocol):
    def inspect(self, cpu_is_idle: bool) -> float | None:
        """Acts on whatever is overdue. Returns how soon to look again, or None if nothing is running."""


class Watchdog:
    """It ticks only while something is running, so an idle loader costs nothing."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, stall: float | None, fail: Callable[[BaseException], None]
    ) -> None:
        self.stall = stall
        self._loop = loop
        self._fail = fail
        self._watched: dict[Watched, float] = {}  # and when each is due
        self._timer: asyncio.TimerHandle | None = None
        self._clocks = (0.0, 0.0)
        self.warned_at = -math.inf
        self.progress = 0  # samples gathered towards a batch or a window, which is progress without delivery

    def watch(self, watched: Watched, within: float = TICK) -> None:
        if watched not in self._watched:
            self._watched[watched] = time.monotonic() + within
            self._arm(within)

    def forget(self, watched: Watched) -> None:
        self._watched.pop(watched, None)

    def close(self) -> None:
        self._watched.clear()
        if self._timer is not None:
            self._timer.cancel()

    def warn(self, problem: str, stack: Callable[[], str] = str) -> None:
        """Logs a stall. When many calls are stuck together, one in each period speaks for them."""
        if (now := time.monotonic()) >= self.warned_at + (self.stall or 0) / 2:
            self.warned_at = now
            self.log_stall(problem, stack())

    def log_stall(self, problem: str, stack: str) -> None:
        """Unlike `warn`, it holds back no later warning, which may know more."""
        log.warning("no progress for %g s: %s\n%s", self.stall, problem, stack)

    def note_warning(self) -> None:
        """A worker has logged a stall of its own."""
        self.warned_at = time.monotonic()

    def _arm(self, delay: float) -> None:
        if self._timer is not None:
            if self._timer.when() <= self._loop.time() + delay:
                return
            self._timer.cancel()
        self._clocks = (time.monotonic(), time.process_time())
        self._timer = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._timer = None
        wall, cpu = self._clocks
        cpu_is_idle = time.process_time() - cpu < (time.monotonic() - wall) / 2
        try:
            for watched, due in list(self._watched.items()):
                now = time.monotonic()
                delay = due - now if due - now > _EARLY else watched.inspect(cpu_is_idle)
                if delay is None:
                    self.forget(watched)
                elif watched in self._watched:
                    self._watched[watched] = now + delay
                    self._arm(delay)
        except Exception as error:
            self._fail(error)
