"""Turning what the workers report into a `DataLoader`'s stats and skips."""

import time
from collections import deque
from dataclasses import dataclass, field

from aioloader.dropin.fetcher import STAGE
from aioloader.dropin.orders import Loaded
from aioloader.engine.skips import SkipLimit
from aioloader.engine.stream import Notice, Skip, Tally
from aioloader.errors import LoaderError
from aioloader.loader import SKIPS_KEPT
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Positions


@dataclass
class Record:
    meters: Meters = field(default_factory=Meters)
    skipped: deque[Skip] = field(default_factory=lambda: deque(maxlen=SKIPS_KEPT))


class EpochTally:
    def __init__(self, record: Record, workers: int, delivered: int) -> None:
        record.skipped.clear()
        self._record = record
        self._workers = workers
        self._limit = SkipLimit("auto")
        self._tally = Tally()
        self._tally.seen = delivered  # so that a bad end of a resumed epoch is not taken for all of it
        self._counted_to = time.perf_counter()

    def add(self, loaded: Loaded) -> LoaderError | None:
        """Returns the error that ends the run, if too much has been skipped."""
        meters, tally = self._record.meters, self._tally
        dataset = meters.stage(1, STAGE)
        meters.batches += loaded.has_batch
        dataset.retries += loaded.retries
        if loaded.seconds[0]:
            dataset.record(loaded.count, loaded.seconds[0], self._workers)
            meters.stage(3, "collate").record(loaded.has_batch, loaded.seconds[1], self._workers)
        tally.seen += loaded.count
        for index, error in loaded.skips:
            skip = Skip(index, STAGE, error, index=index)
            self._record.skipped.append(skip)
            dataset.skips += 1
            tally.seen += 1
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
        meters.consumer_wait += now - since
        meters.elapsed += now - self._counted_to
        self._counted_to = now
