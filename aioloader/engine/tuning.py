"""How many samples go in a job, and how many jobs run at once. Plain code: time is an argument."""

from statistics import fmean, median

# Below this many seconds a call is all interpreter: a second worker would only fight for the GIL.
CHEAP = 20e-6
_JOB_SECONDS = 0.002
_LARGEST_JOB = 4096


class ChunkSizer:
    """Aims at jobs of two milliseconds. It grows by steps, and shrinks at once."""

    def __init__(self, largest: int = _LARGEST_JOB) -> None:
        self.size = 1
        self.cost: float | None = None  # the usual seconds for one sample
        self._largest = largest

    def observe(self, count: int, seconds: float) -> None:
        cost = max(seconds / count, 1e-8)
        # One slow sample moves the estimate by a bounded factor.
        self.cost = (
            cost if self.cost is None else 0.7 * min(self.cost, 8 * cost) + 0.3 * min(cost, 8 * self.cost)
        )
        self.size = max(1, min(int(_JOB_SECONDS / self.cost), max(self.size, 4 * count), self._largest))


class Tuner:
    """Climbs to the level past which more concurrency buys no more throughput.

    Throughput is the level divided by the latency. The tuner doubles the level while that pays, then
    holds it and probes ever more rarely: up when work had to wait for a place, down when latency shows
    that calls are waiting for each other. `level` is always between 1 and `ceiling`.
    """

    def __init__(self, start: int, ceiling: int, *, floor: int = 1, fixed: bool = False, tails: bool = False):
        self.level = min(start, ceiling)
        self.ceiling = ceiling
        self.fixed = fixed
        self._floor = min(floor, ceiling)
        # A store's slow tail says nothing about queueing; a thread's long waits for the GIL do.
        self._typical = median if tails else fmean
        self._latencies: list[float] = []
        self._opened: float | None = None
        self._pressed = False
        self._best = float("inf")
        self._before: tuple[int, float] | None = None  # the level and throughput that a probe competes with
        self._climbing = True
        self._rest, self._next_rest = 0, 4
        self._downwards = False

    def press(self) -> None:
        """Work that the reader was waiting for had to wait for a place."""
        self._pressed = True

    def observe(self, level: int, latency: float, now: float) -> None:
        """One job that was started at `level` took `latency` for each sample."""
        if self.fixed or level != self.level:
            return
        self._latencies.append(latency)
        if self._opened is None:
            self._opened = now
        elapsed = now - self._opened
        if len(self._latencies) >= max(level, 8 if elapsed < 0.2 else 2) and elapsed >= 0.01:
            self._decide()
            self._latencies, self._opened, self._pressed = [], None, False

    def _decide(self) -> None:
        latency = max(self._typical(self._latencies), 1e-9)
        self._best = min(self._best * 1.02, latency)
        if median(self._latencies) < CHEAP:
            self.level, self._before, self._climbing = 1, None, True
            return
        throughput = self.level / latency
        if self._before is not None:
            (old_level, old_throughput), self._before = self._before, None
            ratio = self.level / old_level
            # More places must return a quarter of what they promise; fewer may cost that much.
            if throughput / old_throughput < 1 + (ratio - 1) / 4:
                self.level, self._climbing, self._downwards = old_level, False, ratio > 1
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, 64)
                return
        if self.level < self._floor:
            self.level = self._floor
        elif self._rest:
            self._rest -= 1
        elif self._downwards and self.level > self._floor and latency > 2 * self._best:
            self._probe(max(self._floor, self.level * 2 // 3), throughput)
        elif self._pressed and self.level < self.ceiling:
            self._downwards = False
            step = self.level if self._climbing else max(1, self.level // 2)
            self._probe(min(self.ceiling, self.level + step), throughput)

    def _probe(self, level: int, throughput: float) -> None:
        self._before, self.level = (self.level, throughput), level
