"""The meters behind `stats()`. Each has one writing thread; readers take what is there."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Literal, NamedTuple

from aioloader.observe.trace import CONSUMER, Tap

# How much time the loader's threads take from the consumer's step, mostly by holding the GIL.

_WINDOW = 0.05
_COMPUTES = 0.2  # of its time. A step that uses less only waits, and so loses nothing.


class StepMeter:
    """A step has lost at most the time in which it did not run, and at most the CPU time of the loader's threads."""

    def __init__(self) -> None:
        self.seconds = self.lost = 0.0
        self.due = 0.0  # by `perf_counter`
        self._before: tuple[int, tuple[float, ...]] | None = None

    def pause(self) -> None:
        self._before, self.due = None, 0.0

    def read(self, waited: float, loader_cpu: Callable[[], float]) -> None:
        """On the consumer's thread. `waited` is its total time in waiting for batches."""
        now, thread = time.perf_counter(), threading.get_ident()
        clocks = (now - waited, time.process_time(), loader_cpu())
        if self._before is not None and self._before[0] == thread:
            self.add(*(after - before for after, before in zip(clocks, self._before[1], strict=True)))
        self._before, self.due = (thread, clocks), now + _WINDOW

    def add(self, stepping: float, process_cpu: float, loader_cpu: float) -> None:
        self.seconds += stepping
        if (own := process_cpu - loader_cpu) >= _COMPUTES * stepping:
            self.lost += max(0.0, min(stepping - own, loader_cpu))


# The counters behind `stats()`. Each has one writing thread; readers take what is there.

_PER_OCTAVE = 8
STRAGGLING = 0.05  # Seconds before a call counts as slow: a shorter one may only have lost its core.

# Where a stage's work is done, which decides what a user can change about it.
Kind = Literal[
    "other", "worker", "thread", "process", "ray", "executor", "caller", "background",
    "fetch", "read", "indexed", "stream", "connect", "collate", "device", "cache",
]  # fmt: skip


class Latencies:
    """A histogram whose buckets are 9% wide."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = round(math.log2(max(seconds, 1e-8)) * _PER_OCTAVE)
        self.counts[bucket] = self.counts.get(bucket, 0) + count

    def percentile(self, fraction: float) -> float:
        counts = self.counts.copy()
        left = fraction * sum(counts.values())
        for bucket in sorted(counts):
            left -= counts[bucket]
            if left <= 0:
                return float(2 ** (bucket / _PER_OCTAVE))
        return 0.0


_SUMS = ("count", "busy", "cpu", "retries", "hedges", "throttled", "gil_probes", "gil_taken")
_MEANS = ("load", "waiting", "loop_blocked", "held_up")  # over workers, which run side by side


class MeterChange(NamedTuple):
    """What a worker process has added to one stage's meter."""

    number: float
    name: str
    kind: Kind
    amounts: list[float]  # for `_SUMS`, and then `_MEANS`
    latencies: dict[int, int]
    concurrency: int
    fixed: bool
    straggler: tuple[float, str]
    mixed: dict[int | str, tuple[int, float, int]]  # for each source of a mix: its count, amount and passes


class WorkerLayout(NamedTuple):
    """How `Loader(workers=)` shares the work."""

    asked: int
    running: int  # that send batches
    how: Literal["lanes", "batches", "coordinator"]


class Meter:
    """One stage."""

    def __init__(self, name: str, kind: Kind = "other", tap: Tap | None = None, number: float = 0) -> None:
        self.name = name
        self.number = number
        self.kind = kind
        self.fixed = False  # the user chose its concurrency
        self.cpu = 0.0  # of its threads
        self.gil_probes = 0
        self.gil_taken = 0  # probes that had to wait for the GIL
        self.throttled = 0  # answers of 429 or 503
        self.loop_blocked = 0.0  # while it had calls under way
        self.held_up = 0.0  # how long finished samples waited behind a straggler
        self.straggler = (0.0, "")  # the worst one's seconds, and which it was
        self._held_until = 0.0
        self._tap = tap or Tap()
        self._track = (number, name)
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
        # Of a mix, by source.
        self.mixed_counts: defaultdict[int | str, int] = defaultdict(int)
        self.mixed_amounts: defaultdict[int | str, float] = defaultdict(float)
        self.passes: dict[int | str, int] = {}

    def mixed(self) -> dict[int | str, tuple[int, float, int]]:
        counts, amounts = self.mixed_counts, self.mixed_amounts
        return {
            name: (counts.get(name, 0), amounts.get(name, 0), passes) for name, passes in self.passes.copy().items()
        }

    def record(self, count: int, seconds: float, level: int = 1, each: Sequence[float] = (), began: float = 0) -> None:
        """Without `began`, the work is taken to have ended just now."""
        if (trace := self._tap.trace) is not None:
            trace.add(self._track, began or perf_counter() - seconds, seconds, count)
        self.count += count
        self.busy += seconds
        self.load += seconds / level
        self.concurrency = level
        if each and (count <= 64 or max(each) > 1e-3):
            for one in each:
                self.latencies.add(one)
        elif count:
            self.latencies.add(seconds / count, count)

    def add(self, change: MeterChange, workers: int) -> None:
        for name, amount in zip((*_SUMS, *_MEANS), change.amounts, strict=True):
            setattr(self, name, getattr(self, name) + (amount / workers if name in _MEANS else amount))
        for bucket, count in change.latencies.items():
            self.latencies.counts[bucket] = self.latencies.counts.get(bucket, 0) + count
        self.concurrency, self.fixed = change.concurrency * workers, change.fixed
        self.straggler = max(self.straggler, change.straggler)
        for source, (count, amount, passes) in change.mixed.items():
            self.mixed_counts[source] += count
            self.mixed_amounts[source] += amount
            self.passes[source] = max(self.passes.get(source, 0), passes)

    def is_straggler(self, seconds: float, samples: int = 1) -> bool:
        return seconds >= STRAGGLING and seconds >= 8 * samples * self.latencies.percentile(0.5)

    def straggled(self, seconds: float, now: float, which: str) -> None:
        """Stragglers that overlap hold up the order only once."""
        self.held_up += min(seconds, now - self._held_until)
        self._held_until = now
        self.straggler = max(self.straggler, (seconds, which))


class Meters:
    """One loader, over all its epochs."""

    def __init__(self, tap: Tap | None = None) -> None:
        """With another's `tap`, its stages are traced there."""
        self.stages: dict[float, Meter] = {}
        self.tap = tap or Tap()
        self.num_workers: int | None = None  # of a `DataLoader`
        self.workers: WorkerLayout | None = None  # of a `Loader`
        self.worker_cpu = 0.0  # the mean of those that send batches
        self.step = StepMeter()
        self.before_batch: Callable[[], None] | None = None  # is called as the consumer asks for one
        self.first_wait = 0.0  # the part of `consumer_wait` before the first batch
        self.batches = 0
        self.consumer_wait = 0.0
        self.elapsed = 0.0
        self.peak_bytes = 0
        self.evening: Counter[str] = Counter()

    def stage(self, number: float, name: str, kind: Kind = "other") -> Meter:
        if number not in self.stages:
            self.stages[number] = Meter(name, kind, self.tap, number)
        return self.stages[number]

    def waited(self, since: float, now: float, *, first: bool) -> None:
        self.consumer_wait += now - since
        if first:
            self.first_wait += now - since
        if (trace := self.tap.trace) is not None:
            trace.add(CONSUMER, since, now - since, 0)

    def evened(self, how: Literal["padded", "dropped"], count: int, *, batches: bool = False) -> None:
        self.evening[f"{how}_batches" if batches else how] += count

    def saw_buffered(self, nbytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, nbytes)


class MeterChanges:
    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._before: dict[float, tuple[list[float], Counter[int]]] = {}
        self._mixed: dict[tuple[float, int | str], tuple[int, float]] = {}

    def take(self) -> list[MeterChange]:
        """What has changed since the last call."""
        changes = []
        for number, meter in self._meters.stages.copy().items():
            now = [getattr(meter, name) for name in (*_SUMS, *_MEANS)], Counter(meter.latencies.counts.copy())
            if now != (before := self._before.get(number)):
                self._before[number], before = now, before or ([0] * len(now[0]), Counter())
                amounts = [after - earlier for after, earlier in zip(now[0], before[0], strict=True)]
                rest = (dict(now[1] - before[1]), meter.concurrency, meter.fixed, meter.straggler)
                changes.append(MeterChange(number, meter.name, meter.kind, amounts, *rest, self._newly_mixed(meter)))
        return changes

    def _newly_mixed(self, meter: Meter) -> dict[int | str, tuple[int, float, int]]:
        changes = {}
        for source, (count, amount, passes) in meter.mixed().items():
            before = self._mixed.get((meter.number, source), (0, 0))
            self._mixed[meter.number, source] = count, amount
            changes[source] = (count - before[0], amount - before[1], passes)
        return changes
