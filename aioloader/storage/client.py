"""The one loop that every request goes through: it waits for the host, times out, hedges and tries again."""

import asyncio
import math
import random
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pkgutil import resolve_name
from time import monotonic
from typing import Any, TypeVar

from aioloader.errors import FetchError, FetchTimeout
from aioloader.executors.thread_group import ThreadGroup
from aioloader.observe.meters import Meter
from aioloader.storage.addresses import redact
from aioloader.storage.cache import Cache
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import BlockingCalls, Info, Store, TimedOut, Transient, store_class

T = TypeVar("T")

LONGEST_RETRY_AFTER = 300.0
HEDGE_SHARE = 0.05
MOST_HEDGES = 3  # for one request: a hedge can be slow too
_FEWEST_PEERS = 10
_SHORTEST_HEDGE_DELAY = 0.05
_SWEEP = 0.01
_MOST_HOSTS = 4096
_SPARE_THREADS = 64
_JITTER = random.SystemRandom()  # It draws from no generator that a seed or a fork makes the same for all.


def retry_delay(location: str, failure: Transient, failures: int, retries: int) -> float:
    """The server's pause, plus about 0.1 s doubling up to 10 s. Raises the final error if there is to be no retry."""
    pause = failure.pause or 0
    too_long = pause > LONGEST_RETRY_AFTER
    if failures > retries or too_long:
        when = f"and asks for a pause of {pause:.0f} s" if too_long else f"on try {failures}, the last"
        kind = FetchTimeout if isinstance(failure, TimedOut) else FetchError
        error = kind(f"cannot fetch {redact(location)}: {failure} {when}", redact(location))
        error.status = failure.status
        raise error from None
    return pause + min(10.0, 0.05 * 2.0 ** min(failures, 16)) * _JITTER.uniform(0.5, 1.0)


class Host:
    """When to hedge, and how hard to press one host. Time is an argument.

    Hedges never exceed 5% of its requests, and `window` is at least 1.
    """

    def __init__(self, most: int | None) -> None:
        self.active = 0
        self.users = 0  # calls that have not returned
        self.queue: deque[asyncio.Future[None]] = deque()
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


class _Hosts:
    """Shares a number of connections among the hosts, so that a slow one holds up no other."""

    def __init__(self, connections: int, per_host: int | None) -> None:
        self.free = connections
        self._per_host = per_host
        self._by_name: OrderedDict[str, Host] = OrderedDict()
        self._ready: deque[Host] = deque()  # those that would admit a request, if a connection were free

    def named(self, name: str) -> Host:
        hosts = self._by_name
        if name not in hosts:
            if len(hosts) >= _MOST_HOSTS and (unused := next((n for n in hosts if not hosts[n].users), None)):
                del hosts[unused]
            hosts[name] = Host(self._per_host)
        hosts.move_to_end(name)
        return hosts[name]

    def occupy(self, host: Host) -> None:
        host.active += 1
        self.free -= 1

    def vacate(self, host: Host) -> None:
        host.active -= 1
        self.free += 1
        while self._ready and self.free:
            self._admit(self._ready.popleft())
        if host.queue:
            self._admit(host)

    async def wait_and_occupy(self, host: Host) -> None:
        turn = asyncio.get_running_loop().create_future()
        host.queue.append(turn)
        self._admit(host)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.vacate(host)
            raise

    def admit_after_pause(self, host: Host) -> None:
        if (left := host.paused_until - monotonic()) > 0:
            asyncio.get_running_loop().call_later(left + 0.001, self.admit_after_pause, host)
        else:
            self._admit(host)

    def _admit(self, host: Host) -> None:
        """Gives connections to those who wait for `host`, in order."""
        while host.queue and host.admits(monotonic()):
            if not self.free:
                if host not in self._ready:
                    self._ready.append(host)
                return
            if not (turn := host.queue.popleft()).done():
                self.occupy(host)
                turn.set_result(None)


class Try:
    """One try at a request. It runs in the caller's own task; a winning hedge or the timeout interrupts that."""

    __slots__ = ("heard", "hedges", "host", "length", "outcome", "request", "sent", "task")

    def __init__(self, request: "Request[Any]", host: Host | None) -> None:
        self.request = request
        self.host = host
        self.task = asyncio.current_task()
        self.heard = self.sent = monotonic()
        self.length = 0
        self.hedges: list[asyncio.Task[None]] = []
        self.outcome: tuple[bytes, Info] | TimedOut | None = None

    def progressed(self) -> None:
        """Starts the timeout again. Any thread may call it."""
        self.heard = monotonic()

    def expect(self, length: int) -> None:
        """A body of that length gets its share of time before it is hedged."""
        self.length = length

    def interrupt(self, outcome: tuple[bytes, Info] | TimedOut) -> None:
        if self.outcome is None and self.task is not None:
            self.outcome = outcome
            self.task.cancel()


Request = Callable[[Try], Awaitable[T]]


class Client:
    """One stage's stores, threads and cache. A store is made at first use, on the loop that it then belongs to."""

    def __init__(self, settings: FetchSettings, threads: ThreadGroup, connections: int, meter: Meter) -> None:
        self.settings = settings
        self.connections = connections
        self.cache = None if settings.cache is None else Cache(settings.cache, settings.cache_size)
        # A lookup or a read that has timed out keeps its thread, and must not make others wait for one.
        self.blocking = BlockingCalls(threads, 2 * connections + _SPARE_THREADS)
        self.waiting = 0  # calls that are waiting for their host or for a retry, and use no connection
        self._meter = meter
        self._stores: dict[tuple[str, bool], Store] = {}
        self._hosts = _Hosts(connections, settings.per_host)
        self._tries: dict[Try, None] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def store(self, location: str, public_only: bool = False) -> Store:
        """A store for public addresses shares no connection with the other, and judges each address as it dials."""
        key = store_class(location), public_only or self.settings.public_only
        if key not in self._stores:
            self._stores[key] = resolve_name(key[0])(self, replace(self.settings, public_only=key[1]))
        return self._stores[key]

    def get(self, store: Store, location: str) -> Awaitable[tuple[bytes, Info]]:
        """A whole file, within `timeout`. No more than `connections` are under way, hedges included."""
        return self.call(store, location, lambda attempt: store.get(location, attempt.expect), store.host(location))

    async def stat(self, store: Store, location: str, known: Info) -> Info:
        """In place of a `get`, and under the same limits."""

        async def request(_: Try) -> tuple[bytes, Info]:
            return b"", await store.stat(location, known)

        return (await self.call(store, location, request, store.host(location)))[1]

    async def call(self, store: Store, location: str, request: Request[T], host_name: str | None = None) -> T:
        """Allows `retries` failures in a row. With a host, it waits its turn and may be hedged, as `get` does."""
        host = None if host_name is None else self._hosts.named(host_name)
        if host is not None:
            host.users += 1
            host.requested()
        failures = 0
        try:
            while True:
                try:
                    return await self._try(request, host)
                except Transient as failure:
                    self._meter.throttled += failure.throttles
                    failures = 1 if failure.after_progress else failures + 1
                    delay = retry_delay(location, failure, failures, self.settings.retries if store.remote else 0)
                self._meter.retries += 1
                await self._wait(asyncio.sleep(delay))
        finally:
            if host is not None:
                host.users -= 1

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        for store in [*self._stores.values()]:
            await store.close()
        self.blocking.close()

    async def _wait(self, until: Awaitable[None]) -> None:
        self.waiting += 1
        try:
            await until
        finally:
            self.waiting -= 1

    async def _try(self, request: Request[T], host: Host | None) -> T:
        hosts = self._hosts
        if host is not None:
            if host.queue or not hosts.free or not host.admits(monotonic()):
                await self._wait(hosts.wait_and_occupy(host))
            else:
                hosts.occupy(host)
        attempt = Try(request, host)
        self._tries[attempt] = None
        if self._sweeper is None:
            self._schedule_sweep()
        try:
            return await (request(attempt) if host is None else self._ask_host(attempt, host))
        except asyncio.CancelledError:
            if attempt.outcome is None or attempt.task is None or attempt.task.uncancel():
                raise
        finally:
            del self._tries[attempt]
            if host is not None:
                hosts.vacate(host)
            for hedge in attempt.hedges:
                hedge.cancel()
        if isinstance(attempt.outcome, TimedOut):
            raise attempt.outcome
        return attempt.outcome  # type: ignore[return-value]

    async def _ask_host(self, attempt: Try, host: Host) -> Any:
        started = monotonic()
        try:
            found = await attempt.request(attempt)
        except Transient as failure:
            if failure.throttles:
                pause = failure.pause if (failure.pause or 0) <= LONGEST_RETRY_AFTER else None
                host.throttled(started, monotonic(), pause)
                if pause:
                    self._hosts.admit_after_pause(host)
            raise
        host.succeeded(monotonic() - started, len(found[0]))
        return found

    def _schedule_sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP, self._sweep, monotonic() + _SWEEP)

    def _sweep(self, due: float) -> None:
        """One timer for all requests. It also finds those that began before their host had a history."""
        now, timeout = monotonic(), self.settings.timeout
        # After a pause of this thread, answers are waiting unread and every request looks slow.
        hedging = self.settings.hedge and now - due < 2 * _SWEEP
        for attempt in self._tries:
            if timeout is not None and now - attempt.heard >= timeout:
                attempt.interrupt(TimedOut(f"it took longer than timeout={timeout:g} s"))
            elif (
                hedging
                and (host := attempt.host)
                and self._hosts.free
                and len(attempt.hedges) < MOST_HEDGES
                and host.should_hedge((now - attempt.sent) / 2 ** len(attempt.hedges), attempt.length, now)
            ):
                self._start_hedge(attempt, host)
        self._sweeper = None
        if self._tries:
            self._schedule_sweep()

    def _start_hedge(self, attempt: Try, host: Host) -> None:
        async def hedge() -> None:
            try:
                found = await self._ask_host(attempt, host)
            except (Transient, FetchError) as failure:
                self._meter.throttled += isinstance(failure, Transient) and failure.throttles
                return  # The first request is still under way, and may do better.
            if attempt in self._tries:
                attempt.interrupt(found)

        attempt.sent = monotonic()
        host.hedged()
        self._meter.hedges += 1
        self._hosts.occupy(host)
        attempt.hedges.append(task := asyncio.create_task(hedge()))
        task.add_done_callback(lambda _: self._hosts.vacate(host))
