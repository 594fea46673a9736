"""What follows a station whose results are not one for each input: filters and `flat_map`."""

from collections.abc import Mapping
from typing import Any

from aioloader.engine.stage import Wrapper
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.executors.job import Dropped
from aioloader.order.cursors import FlatMapCursor, FlatMapInput, Groups
from aioloader.order.identity import CHILD, Identity, essence
from aioloader.order.ledger import Ledger

_MOST_DROPS = 1 << 14


class DropFiltered(Wrapper):
    """Takes out the dropped. Each is settled with the next sample kept, so a saved state has no holes."""

    def __init__(self, upstream: Stream, *, live: bool) -> None:
        super().__init__(upstream, Groups(upstream.cursor))
        self._most = 1 if live else _MOST_DROPS  # A live source holds each sample until it is settled.
        self._dropped: list[Any] = []
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        while True:
            if self._dropped and (self._end is not None or len(self._dropped) >= self._most):
                dropped, self._dropped = self._dropped, []
                return Notice(self._upstream.cursor, dropped)
            message = self._end or await self._upstream.pull(want)
            if isinstance(message, End) and self._dropped:
                self._end = message
            elif not isinstance(message, Chunk):
                return message
            elif kept := self._sift(message):
                return kept

    def _sift(self, chunk: Chunk) -> Chunk:
        values, ids, keys, group = [], [], [], self._dropped
        for value, identity, key in zip(chunk.values, chunk.ids, chunk.keys, strict=True):
            group.append(key)
            if value is not Dropped:
                values.append(value)
                ids.append(identity)
                keys.append(group)
                group = []
        self._dropped = group
        return Chunk(values, ids, keys, chunk.nbytes // max(1, len(values)))


class Flatten(Wrapper):
    """Turns each list of children into samples, leaving out those that a saved state has as delivered."""

    def __init__(self, upstream: Stream, saved: Mapping[str, Any] | None) -> None:
        super().__init__(upstream, FlatMapCursor(upstream.cursor, saved))
        self._begun = {name: Ledger(finished) for name, finished in (saved or {}).items()}
        self._per_parent: float | None = None

    async def pull(self, want: int) -> Message:
        while True:
            parents = 1 if self._per_parent is None else max(1, int(want / self._per_parent))
            message = await self._upstream.pull(parents)
            if not isinstance(message, Chunk):
                return message
            if children := self._spread(message):
                return children

    def _spread(self, chunk: Chunk) -> Chunk:
        values: list[Any] = []
        ids: list[Identity] = []
        keys: list[tuple[FlatMapInput, int]] = []
        total = 0
        for children, identity, key in zip(chunk.values, chunk.ids, chunk.keys, strict=True):
            family = FlatMapInput(repr(essence(identity)), key, len(children))
            finished = self._begun.pop(family.name, ())
            numbers = [number for number in range(len(children)) if number not in finished]
            values += [children[number] for number in numbers]
            ids += [(CHILD, identity, number) for number in numbers]
            keys += [(family, number) for number in numbers]
            total += len(children)
        self._per_parent = total / len(chunk)
        return Chunk(values, ids, keys, chunk.nbytes // total)
