"""`read(indexed=True)`: files as a dataset."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aioloader.engine import limits
from aioloader.engine.context import Context
from aioloader.engine.faults import Policy
from aioloader.engine.stream import Stream
from aioloader.reading.collection import Collection
from aioloader.reading.index import StaleIndex
from aioloader.reading.records import Contents, Records
from aioloader.stages.base import Length, Site, Stage
from aioloader.stages.indexed import Indexed
from aioloader.stages.options import Running
from aioloader.stages.read import network_for
from aioloader.storage.access import Access


@dataclass(frozen=True, kw_only=True)
class ReadIndexed(Stage):
    collection: Collection
    contents: Sequence[Contents]
    running: Running
    permuted: bool = False

    @property
    def count(self) -> int:
        return sum(each.length for each in self.contents)

    def length(self, upstream: Length) -> Length:
        return self.count if self.running.policy.errors == "raise" else None

    def signature(self) -> str:
        return (
            f"a {'shuffled ' * self.permuted}source of {self.count} records (file list {self.collection.fingerprint})"
        )

    def open(self, site: Site, context: Context, saved: Any) -> Stream:
        network = network_for(site, context, self.collection, context.meters.stage(site.key, self.name, "indexed"))
        kept = context.host.resource((site.key, "records"), lambda: _Kept(self, Access(network), context))
        running = self.running
        if running.policy.errors != "raise":
            running = Running(policy=Policy(errors=partial(_unless_stale, running.policy)))
        source = dataclasses.replace(Indexed.of(kept.records, self.name, running), permuted=self.permuted)
        return site.with_source(source).open(context, saved)


def _unless_stale(policy: Policy, error: Exception) -> str:
    return "skip" if not isinstance(error, StaleIndex) and policy.skips(error) else "raise"


class _Kept:
    """Open files and decoded row groups last from one epoch to the next."""

    def __init__(self, stage: ReadIndexed, access: Access, context: Context) -> None:
        self._access = access
        most_open, room = min(1024, limits.descriptor_limit() // 4), context.budget.limit // 2
        self.records = Records(access, stage.collection, stage.contents, most_open=most_open, room=room)

    async def close(self) -> None:
        self._access.interrupt()
        self.records.close()
