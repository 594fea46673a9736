"""Sharding a stream that cannot be divided beforehand: every rank reads all of it, and keeps its own part."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.order.cursors import Cursor
from aioloader.order.sharding import ShardCursor, ShardDump, ShardPositions, ShardSpec

_ENDLESS = 1 << 61


class _ShardedCursor(ShardCursor):
    """The stream's own cursor follows, up to just past the last sample that is settled in order."""

    def __init__(self, saved: Any, spec: ShardSpec, position: Callable[[Any], int]) -> None:
        super().__init__(saved)
        self.own = ShardPositions(spec._replace(even=None), _ENDLESS, self.earlier)
        self.before = ShardDump.of(saved).stream
        self.inner: Cursor | None = None
        self._followed = position(self.before)

    def settle(self, keys: Sequence[int]) -> None:
        super().settle(keys)
        if self.inner is not None and (low := self.ledger.low):
            start, self._followed = self._followed, int(self.own.positions(low - 1, low)[0]) + 1
            self.inner.settle(range(start, self._followed))

    def dump(self) -> Any:
        own = super().dump()
        return own and [*own, self.before if self.inner is None else self.inner.dump()]


class EveryNth:
    def __init__(
        self,
        open_stream: Callable[[Any], Stream],
        spec: ShardSpec,
        saved: Any,
        position: Callable[[Any], int],
        if_empty: End | None = None,
    ) -> None:
        """The stream's keys are consecutive numbers. `position` tells from its dump which comes next."""
        self._end = if_empty or End()
        self.cursor = self._cursor = _ShardedCursor(saved, spec, position)
        self._open_stream = open_stream
        self._opened: Stream | None = None
        self._world = spec.world
        self._next = self._cursor.ledger.low
        self._stop = self._cursor.horizon if spec.finishing else self._cursor.own.count

    async def pull(self, want: int) -> Message:
        while self._next < self._stop:
            if self._opened is None:  # Not sooner: an old rank with nothing to finish must not use an iterator up.
                self._opened = self._open_stream(self._cursor.before)
                self._cursor.inner = self._opened.cursor
            message = await self._opened.pull((min(want, self._stop - self._next) - 1) * self._world + 1)
            if isinstance(message, End) and message.error is None:
                return self._end
            about = message.culprit if isinstance(message, End) else message
            if isinstance(about, Notice) and about.cursor is not self._opened.cursor:  # an earlier stage's
                return message
            if isinstance(message, End):
                culprit = message.culprit and self._own(message.culprit.keys)
                return End(message.error, Notice(self.cursor, range(self._next, self._next + 1)) if culprit else None)
            own, first = self._own(message.keys), self._next
            self._next += len(own)
            self._end = End() if own else self._end
            if own and isinstance(message, Notice):
                return Notice(self.cursor, [first], message.skip, message.meter, message.counts, message.seen)
            if own and isinstance(message, Chunk):
                kept = message.pick(own)
                return Chunk(kept.values, kept.ids, range(first, self._next), kept.size)
        return End()

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()

    def _own(self, positions: Sequence[int]) -> list[int]:
        """Which of these consecutive positions are this rank's."""
        wanted = self._cursor.own.positions(self._next, min(self._stop, self._next + len(positions))).tolist()
        return [position - positions[0] for position in wanted[: bisect_left(wanted, positions[-1] + 1)]]
