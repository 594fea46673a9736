"""Fetching a URL in spite of the network: waiting for its host, timing out, hedging and trying again."""

import asyncio
import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

from aioloader.errors import FetchError
from aioloader.observe.meters import Meter
from aioloader.storage.retries import LONGEST_RETRY_AFTER, RetryPolicy
from aioloader.storage.store import Info, Store, TimedOut, Transient
from aioloader.storage.stores import Stores

# When to hedge, and how hard to press one host. Plain code: time is an argument.

HEDGE_SHARE = 0.05
MOST_HEDGES = 3  # for one request: a hedge can be slow too
_FEWEST_PEERS = 10
_SHORTEST_HEDGE_DELAY = 0.05


class HostPace:
    """One host's recent behaviour. Hedges never exceed 5% of its requests, and `window` is at least 1."""

    def __init__(self, most: int | None) -> None:
        self.active = 0
        self.paused_until = 0.0
        self._most = most or math.inf
        self.window = self._most  # how many requests it may have at once
        self._cut_at = -math.inf
        self._requests = 0
        self._hedges = 0
        self._latencies: deque[float] = deque(maxlen=128)
        self._usual_bytes = 0.0
        self._delay: float | None = None

    def admits(self, now: float) -> bool:
        return self.active + 1 <= self.window and now >= self.paused_until

    def requested(self) -> None:
        self._requests += 1

    def succeeded(self, seconds: float, nbytes: int) -> None:
        self._latencies.append(seconds)
        self._usual_bytes += (nbytes - self._usual_bytes) / len(self._latencies)
        self._delay = None
        if self.window < self._most:
            self.window = min(self._most, self.window + 1 / self.window)

    def throttled(self, started: float, now: float, pause: float | None) -> None:
        """A request that was sent at `started` got 429 or 503."""
        if pause:
            self.paused_until = max(self.paused_until, now + pause)
        # The requests of one burst are refused together, and count as one signal.
        if started >= self._cut_at:
            self._cut_at = now
            self.window = max(1.0, 0.7 * min(self.window, self.active))

    def should_hedge(self, waited: float, nbytes: int, now: float) -> bool:
        """For a request of `nbytes` (0 if not known) that has had no complete answer for `waited`."""
        if waited < _SHORTEST_HEDGE_DELAY or len(self._latencies) < _FEWEST_PEERS:
            return False
        if self._delay is None:
            ranked = sorted(self._latencies)
            self._delay = max(3 * ranked[len(ranked) // 2], 1.5 * ranked[len(ranked) * 85 // 100])
        slow = waited >= self._delay * max(1.0, nbytes / max(self._usual_bytes, 1 << 16))
        return slow and self._hedges + 1 <= HEDGE_SHARE * self._requests and self.admits(now)

    def hedged(self) -> None:
        self._hedges += 1


# Fetching a URL in spite of the network: waiting for its host, timing out, hedging and trying again.

# One request. It is given a function to call with the body's length, and returns the body and its Info.
Request = Callable[[Callable[[int], None]], Awaitable[tuple[bytes, Info]]]

_SWEEP = 0.01
_MOST_HOSTS = 4096


class _Host(HostPace):
    def __init__(self, most: int | None) -> None:
        super().__init__(most)
        self.users = 0
        self.queue: deque[asyncio.Future[None]] = deque()


class _Try:
    """One try at a URL. It runs in the caller's own task; a winning hedge or the timeout interrupts that."""

    __slots__ = ("hedges", "host", "length", "outcome", "request", "sent", "started", "task")

    def __init__(self, request: Request, host: _Host, task: "asyncio.Task[Any]") -> None:
        self.request = request
        self.host = host
        self.task = task
        self.started = self.sent = monotonic()
        self.length = 0
        self.hedges: list[asyncio.Task[None]] = []
        self.outcome: tuple[bytes, Info] | Transient | None = None

    def expect(self, length: int) -> None:
        self.length = length

    def interrupt(self, outcome: tuple[bytes, Info] | Transient) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.task.cancel()


class Client:
    """No more than `stores.connections` requests are under way, hedges included."""

    def __init__(self, stores: Stores, meter: Meter) -> None:
        self.waiting = 0  # fetches that are waiting for their host or for a retry, and use no connection
        self._settings = stores.settings
        self._meter = meter
        self._retries = RetryPolicy(stores.settings.retries, self._wait_to_retry)
        self._free = stores.connections
        self._starved: deque[_Host] = deque()  # hosts that would admit a request, if a connection were free
        self._hosts: OrderedDict[str, _Host] = OrderedDict()
        self._tries: dict[_Try, None] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def get(self, store: Store, location: str) -> Awaitable[tuple[bytes, Info]]:
        return self._call(store, location, partial(store.get, location))

    async def stat(self, store: Store, location: str, known: Info) -> Info:
        async def request(_: object) -> tuple[bytes, Info]:
            return b"", await store.stat(location, known)

        return (await self._call(store, location, request))[1]

    def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()

    async def _call(self, store: Store, location: str, request: Request) -> tuple[bytes, Info]:
        host = self._host(store.host(location))
        host.users += 1
        host.requested()
        try:
            return await self._retries.run(location, partial(self._try, request, host))
        finally:
            host.users -= 1

    def _host(self, name: str) -> _Host:
        hosts = self._hosts
        if name not in hosts:
            if len(hosts) >= _MOST_HOSTS and (unused := next((n for n in hosts if not hosts[n].users), None)):
                del hosts[unused]
            hosts[name] = _Host(self._settings.per_host)
        hosts.move_to_end(name)
        return hosts[name]

    def _occupy(self, host: _Host) -> None:
        host.active += 1
        self._free -= 1

    def _vacate(self, host: _Host) -> None:
        host.active -= 1
        self._free += 1
        while self._starved and self._free:
            self._admit(self._starved.popleft())
        if host.queue:
            self._admit(host)

    def _admit(self, host: _Host) -> None:
        """Gives connections to those who wait for `host`, in order."""
        while host.queue and host.admits(monotonic()):
            if not self._free:
                if host not in self._starved:
                    self._starved.append(host)
                return
            if not (turn := host.queue.popleft()).done():
                self._occupy(host)
                turn.set_result(None)

    async def _wait_for(self, host: _Host) -> None:
        turn = asyncio.get_running_loop().create_future()
        host.queue.append(turn)
        self._admit(host)
        self.waiting += 1
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._vacate(host)
            raise
        finally:
            self.waiting -= 1

    def _end_pause(self, host: _Host) -> None:
        if (left := host.paused_until - monotonic()) > 0:
            asyncio.get_running_loop().call_later(left + 0.001, self._end_pause, host)
        else:
            self._admit(host)

    async def _wait_to_retry(self, failure: Transient, seconds: float) -> None:
        self._meter.retries += 1
        self.waiting += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self.waiting -= 1

    async def _try(self, request: Request, host: _Host) -> tuple[bytes, Info]:
        if host.queue or not self._free or not host.admits(monotonic()):
            await self._wait_for(host)
        else:
            self._occupy(host)
        task = asyncio.current_task()
        assert task is not None
        attempt = _Try(request, host, task)
        self._tries[attempt] = None
        if self._sweeper is None:
            self._schedule_sweep()
        try:
            return await self._request(attempt)
        except asyncio.CancelledError:
            if attempt.outcome is None or task.uncancel():
                raise
        finally:
            del self._tries[attempt]
            self._vacate(host)
            for hedge in attempt.hedges:
                hedge.cancel()
        if isinstance(attempt.outcome, Transient):
            raise attempt.outcome
        return attempt.outcome

    async def _request(self, attempt: _Try) -> tuple[bytes, Info]:
        host, started = attempt.host, monotonic()
        try:
            found = await attempt.request(attempt.expect)
        except Transient as failure:
            if failure.throttles:
                self._meter.throttled += 1
                pause = failure.pause if (failure.pause or 0) <= LONGEST_RETRY_AFTER else None
                host.throttled(started, monotonic(), pause)
                if pause:
                    self._end_pause(host)
            raise
        host.succeeded(monotonic() - started, len(found[0]))
        return found

    async def _hedge(self, attempt: _Try) -> None:
        try:
            found = await self._request(attempt)
        except (Transient, FetchError):
            return  # The first request is still under way, and may do better.
        if attempt in self._tries:
            attempt.interrupt(found)

    def _schedule_sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP, self._sweep, monotonic() + _SWEEP)

    def _sweep(self, due: float) -> None:
        """One timer for all requests. It also finds those that began before their host had a history."""
        now, timeout = monotonic(), self._settings.timeout
        # After a pause of this thread, answers are waiting unread and every request looks slow.
        hedging = self._settings.hedge and now - due < 2 * _SWEEP
        for attempt in self._tries:
            waited, host = now - attempt.started, attempt.host
            if waited < _SWEEP:
                break
            if timeout is not None and waited >= timeout:
                attempt.interrupt(TimedOut(f"no whole answer within {timeout:g} s"))
            elif (
                hedging
                and self._free
                and len(attempt.hedges) < MOST_HEDGES
                and host.should_hedge((now - attempt.sent) / 2 ** len(attempt.hedges), attempt.length, now)
            ):
                attempt.sent = now
                host.hedged()
                self._meter.hedges += 1
                self._occupy(host)
                hedge = asyncio.create_task(self._hedge(attempt))
                hedge.add_done_callback(lambda _, host=host: self._vacate(host))  # type: ignore[misc]
                attempt.hedges.append(hedge)
        self._sweeper = None
        if self._tries:
            self._schedule_sweep()
