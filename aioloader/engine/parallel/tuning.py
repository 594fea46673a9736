"""How many samples go in a job, and how many jobs run at once. Plain code: time is an argument."""

import math
from collections.abc import Callable
from statistics import median

# Below this many seconds a call is all interpreter: a second worker would only fight for the GIL.
CHEAP = 20e-6
_LARGEST_JOB = 4096
_WINDOW = 0.025


class ChunkSizer:
    """Aims at jobs of `seconds`. It grows by steps, and shrinks at once."""

    def __init__(self, largest: int = _LARGEST_JOB, seconds: float = 0.002) -> None:
        self._seconds = seconds
        self.size = 1
        self.cost: float | None = None  # the usual seconds for one sample
        self._largest = largest

    def observe(self, count: int, seconds: float) -> None:
        cost = max(seconds / count, 1e-8)
        # One slow sample moves the estimate by a bounded factor.
        self.cost = cost if self.cost is None else 0.7 * min(self.cost, 8 * cost) + 0.3 * min(cost, 8 * self.cost)
        self.size = max(1, min(int(self._seconds / self.cost), max(self.size, 4 * count), self._largest))


class Tuner:
    """Climbs to the level past which more concurrency buys no more throughput.

    It doubles the level while that pays, then holds it and probes ever more rarely: up when work had to
    wait for a worker and a core is free, down when none is, or calls are waiting for each other.
    `level` is always between 1 and `ceiling`.
    """

    def __init__(
        self, start: int, ceiling: int, *, floor: int = 1, cores: float = math.inf, cheap: float = CHEAP
    ) -> None:
        self._cheap = cheap
        self.level = min(start, ceiling)
        self.ceiling = ceiling
        self.fixed = False
        self._floor = min(floor, ceiling)
        self._cores = cores  # how many the work could keep busy
        self._latencies: list[float] = []
        self._count = 0
        self._opened: tuple[float, float] | None = None  # the wall and CPU clocks as this window began
        self._closes = 0.0
        self._pressed = False
        self._best = math.inf
        self._before: tuple[int, float] | None = None  # the level and throughput that a probe competes with
        self._climbing = True
        self._rest, self._next_rest = 0, 2
        self._downwards = True

    @classmethod
    def at(cls, level: int) -> "Tuner":
        tuner = cls(level, level)
        tuner.fixed = True
        return tuner

    def press(self) -> None:
        """Work that the reader was waiting for had to wait for a worker."""
        self._pressed = True

    def pause(self) -> None:
        """The work has run out, so the open window says nothing about the level."""
        self._opened = None

    def observe(self, level: int, count: int, seconds: float, now: float, cpu: Callable[[], float]) -> None:
        """A job of `count` calls, started at `level`, took `seconds`. `cpu` reads the process's CPU clock."""
        if self.fixed:
            return
        if self._opened is None:
            if level == self.level:
                self._opened, self._closes = (now, cpu()), now + max(_WINDOW, 1.9 * seconds)
                self._latencies, self._count, self._pressed = [], 0, False
            return
        self._latencies.append(seconds / count)
        self._count += count
        if now >= self._closes and len(self._latencies) >= max(4, self.level):
            elapsed = now - self._opened[0]
            self._decide(self._count / elapsed, median(self._latencies), (cpu() - self._opened[1]) / elapsed)
            self._opened = None

    def _decide(self, throughput: float, latency: float, cores_used: float) -> None:
        self._best = min(self._best * 1.02, latency)
        if latency < self._cheap:
            self.level, self._before, self._climbing = 1, None, True
            return
        if self._before is not None:
            (old_level, old_throughput), self._before = self._before, None
            ratio = self.level / old_level
            # More workers must return a quarter of what they promise; fewer may cost that much.
            if throughput / old_throughput < 1 + (ratio - 1) / 4:
                self.level, self._downwards = old_level, ratio > 1
                # A climb that stops while calls are as quick as ever may have met only noise.
                self._climbing &= ratio > 1 and latency < 1.2 * self._best
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, 32)
                return
        busy = cores_used >= max(0.6, self._cores - 0.7)  # less than a whole core is left
        if self.level < self._floor:
            self.level = self._floor
        elif self._rest:
            self._rest -= 1
        elif self._downwards and self.level > self._floor and (busy or latency > 2 * self._best):
            self._probe(max(self._floor, self.level * 2 // 3), throughput)
        elif self._pressed and self.level < self.ceiling and not busy:
            step = self.level if self._climbing else max(1, self.level // 2)
            self._probe(min(self.ceiling, self.level + step), throughput)
        else:
            self._downwards = True

    def _probe(self, level: int, throughput: float) -> None:
        self._before, self.level = (self.level, throughput), level
