"""Turning what the workers report into a `DataLoader`'s stats and skips."""

import time
from collections import deque
from dataclasses import dataclass, field

from aioloader.dropin.fetcher import STAGE
from aioloader.dropin.orders import BatchResult
from aioloader.engine.skips import SkipLimit
from aioloader.engine.stream import Notice, SampleCounts, Skip
from aioloader.errors import LoaderError
from aioloader.loader import SKIPS_KEPT
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Positions


@dataclass
class Record:
    meters: Meters = field(default_factory=Meters)
    skipped: deque[Skip] = field(default_factory=lambda: deque(maxlen=SKIPS_KEPT))


class EpochTally:
    def __init__(self, record: Record, workers: int, delivered: int, *, ordered: bool) -> None:
        record.skipped.clear()
        self._record = record
        record.meters.num_workers = workers
        self._workers = max(1, workers)
        self._keeps_order = ordered and workers > 1
        self._first = not record.meters.batches
        self._limit = SkipLimit("auto")
        self._tally = SampleCounts()
        self._tally.seen = delivered  # so that a bad end of a resumed epoch is not taken for all of it
        self._counted_to = time.perf_counter()

    def add(self, loaded: BatchResult) -> LoaderError | None:
        """Returns the error that ends the run, if too much has been skipped."""
        meters, tally = self._record.meters, self._tally
        dataset = meters.stage(1, STAGE)
        meters.batches += loaded.has_batch
        dataset.retries += loaded.retries
        if loaded.seconds[0]:
            fetching, collating = loaded.seconds
            fetched = loaded.began + fetching
            if self._keeps_order and dataset.count and dataset.is_straggler(fetching, loaded.count):
                dataset.straggled(fetching, time.perf_counter(), "a batch")
            dataset.record(loaded.count, fetching, self._workers, began=loaded.began)
            meters.stage(3, "collate").record(loaded.has_batch, collating, self._workers, began=fetched)
        # In a batch that kept some samples, the skips are not known to be in a row: none gets the next position.
        tally.seen += loaded.count and loaded.count + len(loaded.skips)
        for index, error in loaded.skips:
            skip = Skip(index, STAGE, error, index=index)
            self._record.skipped.append(skip)
            dataset.skips += 1
            tally.seen += not loaded.count
            tally.skipped += 1
            if too_many := self._limit.add(Notice(Positions(None), (), skip, dataset, tally, tally.seen)):
                return too_many
        return None

    def finish(self) -> LoaderError | None:
        """The verdict on the whole epoch, given once."""
        limit, self._limit = self._limit, SkipLimit(None)
        return limit.finish()

    def waited(self, since: float) -> None:
        meters, now = self._record.meters, time.perf_counter()
        meters.waited(since, now, first=self._first)
        self._first = False
        meters.elapsed += now - self._counted_to
        self._counted_to = now
