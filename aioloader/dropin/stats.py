"""Turning what the fetchers report into a `DataLoader`'s stats and skips."""

from collections import deque
from time import perf_counter

from aioloader.dropin.batches import STAGE, BatchResult
from aioloader.engine.faults import SkipLimit
from aioloader.engine.stream import Notice, SampleCounts, Skip
from aioloader.errors import LoaderError
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Positions


class IteratorStats:
    def __init__(self, meters: Meters, skipped: deque[Skip], workers: int, *, ordered: bool) -> None:
        self.meters = meters
        self.skipped = skipped
        meters.num_workers = workers
        self._workers = max(1, workers)
        self._keeps_order = ordered and workers > 1
        self._began: float | None = None

    @property
    def running_for(self) -> float:
        began = self._began
        return 0.0 if began is None else perf_counter() - began

    def begin_epoch(self, delivered: int) -> None:
        self.stop_clock()
        self.skipped.clear()
        self._first = not self.meters.batches
        self._limit = SkipLimit("auto")
        self._counts = SampleCounts()
        self._counts.seen = delivered  # so that a bad end of a resumed epoch is not taken for all of it
        self._began = perf_counter()

    def stop_clock(self) -> None:
        self._began, self.meters.elapsed = None, self.meters.elapsed + self.running_for

    def add(self, result: BatchResult) -> LoaderError | None:
        """Returns the error that ends the run, if too much has been skipped."""
        meters, counts = self.meters, self._counts
        dataset = meters.stage(1, STAGE)
        meters.batches += result.has_batch
        dataset.retries += result.retries
        if seconds := result.fetch_seconds:
            if self._keeps_order and dataset.count and dataset.is_straggler(seconds, result.count):
                dataset.straggled(seconds, perf_counter(), "a batch")
            dataset.record(result.count, seconds, self._workers, (), result.began)
            collate = meters.stage(3, "collate")
            collate.record(result.has_batch, result.collate_seconds, self._workers, (), result.began + seconds)
        # In a batch that kept some samples, the skips are not known to be in a row: none gets the next position.
        counts.seen += result.count and result.count + len(result.skips)
        for index, error in result.skips:
            self.skipped.append(skip := Skip(index, STAGE, error, index=index))
            dataset.skips += 1
            counts.seen += not result.count
            counts.skipped += 1
            if too_many := self._limit.add(Notice(Positions(None), (), skip, dataset, counts, counts.seen)):
                return too_many
        return None

    def end_epoch(self) -> LoaderError | None:
        """The verdict on the whole epoch, given once."""
        self.stop_clock()
        limit, self._limit = self._limit, SkipLimit(None)
        return limit.finish()

    def waited(self, since: float) -> None:
        self.meters.waited(since, perf_counter(), first=self._first)
        self._first = False
