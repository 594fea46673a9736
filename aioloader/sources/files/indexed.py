"""`read(indexed=True)`: files as a dataset."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Stream
from aioloader.formats.streaming import StaleIndex
from aioloader.sources.base import show_source
from aioloader.sources.dataset import DatasetSource, Indexed
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.records import FileIndex, RecordDataset
from aioloader.sources.files.streamed import network_for
from aioloader.storage.access import Access


@dataclass(frozen=True, kw_only=True)
class IndexedFiles(Indexed):
    collection: Collection
    indexes: Sequence[FileIndex]
    options: CheckedOptions

    @property
    def count(self) -> int:
        return sum(len(each.records) for each in self.indexes)

    def length(self, upstream: Length) -> Length:
        return self.count if self.options.policy.errors == "raise" else None

    def signature(self) -> str:
        return (
            f"a {'shuffled ' * self.permuted}source of {self.count} records (file list {self.collection.fingerprint})"
        )

    def show(self) -> str:
        return show_source(self.name, [self.collection.show(), *self.options.show()], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        meter, room = context.meters.stage(planned.key, self.name, "indexed"), context.budget.limit // 2
        network = network_for(planned, context, self.collection, meter)
        records = context.engine.resource(
            (planned.key, "records"), lambda: RecordDataset(Access(network), self.collection, self.indexes, room)
        )
        options = self.options
        if options.policy.errors != "raise":
            options = CheckedOptions(policy=FaultPolicy(errors=partial(_unless_stale, options.policy)))
        options = dataclasses.replace(options, on="thread")  # in a worker too: it mostly waits for storage
        source = dataclasses.replace(DatasetSource.of(records, self.name, options), permuted=self.permuted)
        return dataclasses.replace(planned, stage=source).open(context, saved)


def _unless_stale(policy: FaultPolicy, error: Exception) -> str:
    return "raise" if isinstance(error, StaleIndex) else policy.errors(error) if callable(policy.errors) else "skip"
