"""`read(indexed=True)`: files as a dataset."""

import dataclasses
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, ClassVar, Self

from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Stream
from aioloader.formats.streaming import StaleIndex
from aioloader.order.identity import Identity, index_of
from aioloader.sources.base import show_source
from aioloader.sources.dataset import DatasetSource, Indexed
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.records import FileIndex, RecordDataset
from aioloader.sources.files.streamed import network_for
from aioloader.storage.access import Access
from aioloader.storage.addresses import redact


@dataclass(frozen=True, kw_only=True)
class IndexedFiles(Indexed):
    collection: Collection
    indexes: Sequence[FileIndex]
    options: CheckedOptions

    calls_function: ClassVar[bool] = True

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(len(each.records) for each in self.indexes)]

    @property
    def total(self) -> int:
        return self._firsts[-1]

    def length(self, upstream: Length) -> Length:
        return self.count if self.options.policy.errors == "raise" else None

    def without_skips(self) -> Self:
        return dataclasses.replace(self, options=self.options.without_skips())

    def signature(self) -> str:
        return f"{self._signature('records')} (file list {self.collection.fingerprint})"

    def locate(self, identity: Identity) -> tuple[str, int]:
        number = bisect_right(self._firsts, index := index_of(identity)) - 1
        return redact(self.collection.files[number].location), index - self._firsts[number]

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
        source = DatasetSource.of(records, self.name, options)
        source = dataclasses.replace(source, permuted=self.permuted, selection=self.selection)
        return dataclasses.replace(planned, stage=source).open(context, saved)


def _unless_stale(policy: FaultPolicy, error: Exception) -> str:
    return "raise" if isinstance(error, StaleIndex) else policy.errors(error) if callable(policy.errors) else "skip"
