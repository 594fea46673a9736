"""A mix of named sources. Where it is the loader's own source, each keeps its place whatever happens to the others.

A source that is not in the mix when the world size changes cannot be dealt out, since its stages are unknown. Its dump
is then {"ranks": each old rank's dump}, until it returns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage, Stage, show
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.order.cursors import unpack
from aioloader.order.flushing import Flushed
from aioloader.order.ledger import Ledger
from aioloader.order.mixed import MixedByName, Numbered
from aioloader.order.permutation import digest
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.sources.base import show_source
from aioloader.sources.mix.stage import Mix
from aioloader.sources.mix.stream import Mixing


@dataclass(frozen=True, kw_only=True)
class NamedMix(Mix):
    @property
    def changeable(self) -> bool:
        return True

    def signatures(self, planned: PlannedStage) -> list[str]:
        return [f"a mix of named sources, until={self.until!r}"] if planned.changeable else super().signatures(planned)

    def show(self) -> str:
        return show_source(
            self.name, [f"{each.name}: {each.weight:.3g} x [{show(each.stages)}]" for each in self.parts]
        )

    def _plan(self, planned: PlannedStage, at: int) -> list[PlannedStage]:
        if not planned.changeable:
            return self._plan_stages(planned, at, self.parts[at].stages, named=True)
        *stages, last = self._plan_stages(planned, at, [*self.parts[at].stages, _Numbering(name="mix")], named=True)
        return [*stages, replace(last, joins_ranks=True)]

    def _draws_number(self, at: int) -> int:
        return digest(self.parts[at].name) % 2**62

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        if not planned.changeable:
            return super().open(planned, context, saved)
        turns, dumps = unpack(saved)
        dumps, inputs = dumps or {}, {}
        for at, part in enumerate(self.parts):
            if part.weight:
                dump = self._dealt(planned, at, dumps.get(part.name), context.spec)
                inputs[at] = self._open_part(planned, context, at, dump)
        schedule, names = self._schedule(context, turns), [part.name for part in self.parts]
        cursor = MixedByName(schedule, {at: each.stream.cursor for at, each in inputs.items()}, names, dumps)
        return Mixing(planned, context, inputs, schedule, cursor, until=self.until, by=self.by)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        if not planned.changeable:
            return super().reshard(planned, dumps, spec)
        by_rank: list[Any] = [DONE if dump == DONE else unpack(dump)[1] or {} for dump in dumps]
        places = {}
        for name in {name: None for each in by_rank if each != DONE for name in each}:
            old = [DONE if each == DONE else each.get(name) for each in by_rank]
            untouched = _is_undealt(old[0]) and all(dump == old[0] for dump in old)
            places[name] = old[0] if untouched else {"ranks": old} if any(old) else None
        for at, part in enumerate(self.parts):
            if part.weight:
                places[part.name] = self._dealt(planned, at, places.get(part.name), spec)
        return [None, places]

    def _dealt(self, planned: PlannedStage, at: int, dump: Any, spec: ShardSpec | None) -> Any:
        if not _is_undealt(dump):
            return dump
        assert spec is not None
        world = len(dump["ranks"])
        old = [self._dealt(planned, at, each, ShardSpec(rank, world)) for rank, each in enumerate(dump["ranks"])]
        return self._plan(planned, at)[-1].reshard(old, spec)


def _is_undealt(dump: Any) -> bool:
    return isinstance(dump, dict) and "ranks" in dump


@dataclass(frozen=True, kw_only=True)
class _Numbering(Stage):
    """The last stage of each source. It lets a state say exactly which of that source's items were delivered."""

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _NumberedItems(planned.open_upstream(context, unpack(saved)[1]), saved)


class _NumberedItems(Wrapper):
    def __init__(self, upstream: Stream, saved: Any) -> None:
        own = unpack(saved)[0]
        self._numbered = Numbered(upstream.cursor, own, Flushed.of(saved))
        super().__init__(upstream, self._numbered)
        self._finished = Ledger(unpack(own)[1])
        self._read_before = Ledger(unpack(Flushed.of(saved).own)[1]).high
        self._next = self._numbered.start
        self._due: list[int] = []  # numbers that no item will carry

    async def pull(self, want: int) -> Message:
        if self._due:
            due, self._due = self._due, []
            return Notice(self.cursor, due)
        message = await self._upstream.pull(want)
        if isinstance(message, Notice) and message.skip is not None and self._next < self._read_before:
            # Earlier skips are not read again, so this sample had a number the first time, and keeps it.
            self._due += self._number([Numbered.NO_KEY])
        if not isinstance(message, Chunk):
            return message
        numbers = self._number(message.keys)
        chunk = Chunk(message.values, message.ids, numbers, message.size)
        if numbers.start >= self._read_before:
            return chunk
        self._due = [number for number in numbers if number in self._finished]
        new = chunk.pick([at for at, number in enumerate(numbers) if number not in self._finished])
        return new or await self.pull(want)

    def _number(self, keys: Sequence[Any]) -> range:
        self._numbered.note(keys)
        self._next += len(keys)
        return range(self._next - len(keys), self._next)
