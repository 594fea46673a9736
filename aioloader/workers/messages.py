"""What passes between a loader and its workers: requests, batches, counters and the log."""

import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from aioloader.engine.context import Context, FirstSamples
from aioloader.engine.stream import Skip
from aioloader.errors import log
from aioloader.executors.job import Draws
from aioloader.observe.meters import MeterChange, MeterChanges, Meters
from aioloader.observe.trace import Trace, Track
from aioloader.order.sharding import ShardSpec, Stride
from aioloader.process.supervisor import Death


class Start(NamedTuple):
    """A worker's share of an epoch, from some point on."""

    epoch: int
    draws: Draws
    spec: ShardSpec | None
    weights: Mapping[str, float]  # of a named mix
    saved: Any
    stride: Stride | None
    faults: Mapping[int, Sequence[Death]]  # by the key of a call: its next tries fail in these ways, without being made


class WorkerRequest(NamedTuple):
    run: int  # A new number ends the run before it, and 0 starts none.
    start: Start | None = None  # with a new number
    room: int = 0  # bytes, for items beyond the first
    traces: bool = False
    wanted: int | None = None  # under a bound: how many items it may make, beyond those that it has sent


class SkipReport(NamedTuple):
    skip: Skip
    meter: float
    counts: Hashable
    behind: int  # how many samples its stage had finished after it, when the reply was made


class LaneEntry(NamedTuple):
    """One message of a lane. A pipeline without lanes has one for each worker."""

    kind: Literal["item", "notice", "end", "error"]
    lane: int
    value: Any = None  # the item, a notice's `SkipReport` if it has one, or the error
    dump: bytes | None = None  # the lane's pickled dump, once this is delivered
    identity: Any = 0
    size: int = 0


class LatestDump:
    """The cursor of a lane that runs elsewhere. A key is the pickled dump after that item."""

    def __init__(self, saved: Any) -> None:
        self._saved = saved
        self._latest: bytes | None = None

    def settle(self, keys: Sequence[bytes | None]) -> None:
        self._latest = keys[-1] if keys else self._latest

    def touch(self, keys: Sequence[Any]) -> None:
        """Its worker has done that before each dump."""

    def dump(self) -> Any:
        return self._saved if self._latest is None else pickle.loads(self._latest)


class Report(NamedTuple):
    """What has changed in a worker's counters since its last report."""

    meters: list[MeterChange]
    samples: list[tuple[Hashable, int, int, int]]  # a stage and a lane, and how many more it has seen and skipped
    evening: Mapping[str, int]
    spans: list[tuple[Track, float, float, int]]
    cpu: float


class Delivery(NamedTuple):
    entries: list[LaneEntry]
    report: Report | None = None
    logs: Sequence[tuple[int, str]] = ()
    held: int = 0  # the bytes that it has read ahead
    progress: bool = False
    stalled: bool = False  # one of the logs is a stall warning
    first_samples: Sequence[FirstSamples] = ()


_EVERY = 0.05


class KeptLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: deque[tuple[int, str]] = deque()
        log.handlers, log.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._records.popleft() for _ in range(len(self._records))]


class Reporter:
    """In a worker."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._changes = MeterChanges(meters)
        self._evening: Counter[str] = Counter()
        self._samples: dict[tuple[Hashable, int], tuple[int, int]] = {}
        self._cpu = time.process_time()
        self._latest = 0.0

    def new_run(self) -> None:
        self._samples, self._latest = {}, 0.0

    def trace(self, wanted: bool) -> None:
        tap = self._meters.tap
        tap.trace = (tap.trace or Trace()) if wanted else None

    @property
    def due(self) -> bool:
        return self._meters.tap.trace is not None or time.monotonic() - self._latest >= _EVERY

    def seen(self, stage: Hashable, lane: int) -> int:
        """As of the latest report."""
        return self._samples[stage, lane][0]

    def report(self, context: Context | None) -> Report:
        samples = []
        for stage, by_lane in list(context.sample_counts.items()) if context else ():
            for lane, counts in list(by_lane.items()):
                before, now = self._samples.get((stage, lane), (0, 0)), (counts.seen, counts.skipped)
                if now != before:
                    self._samples[stage, lane] = now
                    samples.append((stage, lane, now[0] - before[0], now[1] - before[1]))
        evening, cpu, trace = self._meters.evening.copy(), time.process_time(), self._meters.tap.trace
        report = Report(
            self._changes.take(), samples, evening - self._evening, trace.take() if trace else [], cpu - self._cpu
        )
        self._evening, self._cpu, self._latest = evening, cpu, time.monotonic()
        return report


def add_report(report: Report, context: Context, workers: int, *, evening: bool) -> None:
    """In the loader."""
    meters = context.meters
    for change in report.meters:
        meters.stage(change.number, change.name, change.kind).add(change, workers)
    for stage, lane, seen, skipped in report.samples:
        counts = context.counts(stage, lane)
        counts.seen += seen
        counts.skipped += skipped
    if evening:
        meters.evening.update(report.evening)
    if (trace := meters.tap.trace) is not None:
        for span in report.spans:
            trace.add(*span)
    meters.worker_cpu += report.cpu / workers
