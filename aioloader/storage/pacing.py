"""When to hedge, and how hard to press one host. Plain code: time is an argument."""

import math
from collections import deque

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
