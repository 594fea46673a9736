"""The counters behind `stats()`. Each has one writing thread; readers take what is there."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

_PER_OCTAVE = 8


class Latencies:
    """A histogram whose buckets are 9% wide."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = round(math.log2(max(seconds, 1e-8)) * _PER_OCTAVE)
        self._counts[bucket] = self._counts.get(bucket, 0) + count

    def percentile(self, fraction: float) -> float:
        counts = self._counts.copy()
        left = fraction * sum(counts.values())
        for bucket in sorted(counts):
            left -= counts[bucket]
            if left <= 0:
                return float(2 ** (bucket / _PER_OCTAVE))
        return 0.0


class Meter:
    """One stage."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.busy = 0.0
        self.load = 0.0  # busy time divided by the concurrency: how long it would have taken alone
        self.waiting = 0.0
        self.retries = 0
        self.hedges = 0
        self.skips = 0
        self.concurrency = 1
        self.warned = False  # for a stage that has something to say once
        self.latencies = Latencies()

    def record(self, count: int, seconds: float, level: int = 1, each: Sequence[float] = ()) -> None:
        self.count += count
        self.busy += seconds
        self.load += seconds / level
        self.concurrency = level
        if each and (count <= 64 or max(each) > 1e-3):
            for one in each:
                self.latencies.add(one)
        elif count:
            self.latencies.add(seconds / count, count)


class Meters:
    """One loader, over all its epochs."""

    def __init__(self, stages: dict[float, Meter] | None = None) -> None:
        self.stages = {} if stages is None else stages
        self.batches = 0
        self.consumer_wait = 0.0
        self.elapsed = 0.0
        self.peak_bytes = 0
        self.evening: Counter[str] = Counter()

    def stage(self, place: float, name: str) -> Meter:
        if place not in self.stages:
            self.stages[place] = Meter(name)
        return self.stages[place]

    def evened(self, how: Literal["padded", "dropped"], count: int, *, batches: bool = False) -> None:
        self.evening[f"{how}_batches" if batches else how] += count

    def saw_buffered(self, nbytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, nbytes)
