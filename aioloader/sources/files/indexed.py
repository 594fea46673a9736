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
from aioloader.executors import limits
from aioloader.sources.base import Permutable, show_source
from aioloader.sources.dataset import DatasetSource
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.records import Contents, RecordDataset
from aioloader.sources.files.sidecar import StaleIndex
from aioloader.sources.files.streamed import network_for
from aioloader.storage.access import Access


@dataclass(frozen=True, kw_only=True)
class IndexedFiles(Permutable):
    collection: Collection
    contents: Sequence[Contents]
    options: CheckedOptions

    @property
    def count(self) -> int:
        return sum(each.length for each in self.contents)

    def length(self, upstream: Length) -> Length:
        return self.count if self.options.policy.errors == "raise" else None

    def signature(self) -> str:
        return (
            f"a {'shuffled ' * self.permuted}source of {self.count} records (file list {self.collection.fingerprint})"
        )

    def show(self) -> str:
        return show_source(self.name, [self.collection.show(), *self.options.show()], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        network = network_for(
            planned, context, self.collection, context.meters.stage(planned.key, self.name, "indexed")
        )
        kept = context.engine.resource((planned.key, "records"), lambda: _Kept(self, Access(network), context))
        options = self.options
        if options.policy.errors != "raise":
            options = CheckedOptions(policy=FaultPolicy(errors=partial(_unless_stale, options.policy)))
        source = dataclasses.replace(DatasetSource.of(kept.records, self.name, options), permuted=self.permuted)
        return dataclasses.replace(planned, stage=source).open(context, saved)


def _unless_stale(policy: FaultPolicy, error: Exception) -> str:
    return "raise" if isinstance(error, StaleIndex) else policy.errors(error) if callable(policy.errors) else "skip"


class _Kept:
    """Open files and decoded row groups last from one epoch to the next."""

    def __init__(self, stage: IndexedFiles, access: Access, context: Context) -> None:
        self._access = access
        most_open, room = min(1024, limits.descriptor_limit() // 4), context.budget.limit // 2
        self.records = RecordDataset(access, stage.collection, stage.contents, most_open=most_open, room=room)

    async def close(self) -> None:
        self._access.interrupt()
        self.records.close()
