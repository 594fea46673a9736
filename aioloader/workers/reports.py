"""A worker's counters and log on their way to its loader."""

import logging
import time
from collections import Counter, deque
from collections.abc import Hashable

from aioloader.engine.context import Context
from aioloader.errors import log
from aioloader.observe.meters import MeterChanges, Meters
from aioloader.observe.trace import Trace
from aioloader.workers.messages import Report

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
