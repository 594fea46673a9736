"""The cursors of `mix`. See `cursors` for what a cursor is, and `flushing` for what consuming is."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from aioloader.order.cursors import Cursor, grouped, unpack
from aioloader.order.flushing import Flushed, consume, with_flushed
from aioloader.order.ledger import Ledger
from aioloader.order.schedules import Schedule

MixedKey = tuple[Any, int, Any]  # the turn, the source, and that source's key


class Mixed:
    """Its dump is [the schedule's, a list of each source's]."""

    def __init__(self, schedule: Schedule, sources: Mapping[int, Cursor]) -> None:
        self._schedule = schedule
        self._sources = sources

    def _by_source(self, keys: Sequence[MixedKey]) -> Iterator[tuple[Cursor, list[Any]]]:
        found = grouped((source, key) for _, source, key in keys)
        return ((self._sources[source], inner) for source, inner in found.items())

    def settle(self, keys: Sequence[MixedKey]) -> None:
        self._schedule.settle([turn for turn, _, _ in keys])
        for cursor, inner in self._by_source(keys):
            cursor.settle(inner)

    def touch(self, keys: Sequence[MixedKey]) -> None:
        for cursor, inner in self._by_source(keys):
            cursor.touch(inner)

    def dump(self) -> Any:
        dumps = [source.dump() for source in self._sources.values()]
        return [self._schedule.dump(), dumps] if any(dumps) else None


class MixedByName(Mixed):
    """Its dump has a dict in place of the list, which keeps the `saved` place of each source that is not running."""

    def __init__(
        self, schedule: Schedule, sources: Mapping[int, Cursor], names: Sequence[Any], saved: Mapping[str, Any]
    ) -> None:
        super().__init__(schedule, sources)
        self._names = names
        self._saved = saved

    def consume(self, keys: Sequence[MixedKey]) -> None:
        for cursor, inner in self._by_source(keys):
            consume(cursor, inner)

    def dump(self) -> Any:
        dumps = {**self._saved, **{self._names[at]: source.dump() for at, source in self._sources.items()}}
        return with_flushed([self._schedule.dump(), dumps], self._schedule.flushed()) if any(dumps.values()) else None


class Numbered:
    """A key is an item's number in its source. They are settled upstream in order, so a resume numbers them alike.

    The own part of its dump is a ledger's dump, of which `start` is where the source goes on: [start, finished].
    """

    NO_KEY = object()  # for a number whose sample was skipped when it was read again

    def __init__(self, upstream: Cursor, saved: Any, flushed: Flushed) -> None:
        start, finished = unpack(saved)
        self.start: int = start or 0
        self._upstream = upstream
        self._settled = Ledger(finished)
        self._consumed = Ledger(unpack(flushed.own)[1])
        self._keys: deque[Any] = deque()  # upstream's, from `start` on
        self._touched = self.start

    def note(self, upstream_keys: Sequence[Any]) -> None:
        self._keys.extend(upstream_keys)

    def settle(self, keys: Sequence[int]) -> None:
        self._consumed.add(keys)
        self._settled.add(keys)
        count = min(self._settled.low - self.start, len(self._keys))
        self.start += count
        if done := [key for _ in range(count) if (key := self._keys.popleft()) is not self.NO_KEY]:
            self._upstream.settle(done)

    def touch(self, keys: Sequence[int]) -> None:
        if (first := max(self._touched, self.start)) <= (last := max(keys, default=-1)):
            inner = list(islice(self._keys.copy(), first - self.start, last + 1 - self.start))
            self._touched = first + len(inner)
            self._upstream.touch([key for key in inner if key is not self.NO_KEY])

    def consume(self, keys: Sequence[int]) -> None:
        self._consumed.add(keys)

    def dump(self) -> Any:
        high = self._consumed.high
        self.touch([high - 1])
        before = self._upstream.dump()
        if not high:
            return before and [None, before]
        return with_flushed([[self.start, self._settled.dump()], before], [self.start, self._consumed.dump()])
