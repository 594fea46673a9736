"""`repeat`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.errors import LoaderError
from aioloader.order.cursors import Pass, Passes, unpack
from aioloader.order.identity import PASS
from aioloader.order.ledger import Ledger
from aioloader.stages.base import ENDLESS, Length, Site, Stage

# Passes in a row without a sample before an endless repeat gives up. A random filter may empty a few.
_MOST_EMPTY = 100


@dataclass(frozen=True, kw_only=True)
class Repeat(Stage):
    times: int | None

    def length(self, upstream: Length) -> Length:
        if upstream == 0 or self.times == 0:
            return 0
        if self.times is None:
            return ENDLESS
        return None if upstream is None else upstream * self.times

    def signature(self) -> str:
        return f"repeat({self.times})"

    def open(self, site: Site, context: Context, saved: Any) -> Stream:
        return _Repeating(self, site, context, saved)


class _Repeating:
    def __init__(self, stage: Repeat, site: Site, context: Context, saved: Any) -> None:
        finished, begun = unpack(saved)
        self.cursor = Passes(saved)
        self._times = stage.times
        self._site = site
        self._context = context
        self._meter = context.meters.stage(site.number, stage.name)
        self._finished = Ledger(finished)
        self._begun: dict[int, Any] = dict(begun or ())
        self._number = self._finished.low
        self._current: tuple[Pass, Stream] | None = None
        self._given = 0
        self._empty = 0

    async def pull(self, want: int) -> Message:
        if self._current is None:
            while self._number in self._finished:
                self._number += 1
            if self._times is not None and self._number >= self._times:
                return End()
            if self._times is None and self._empty >= _MOST_EMPTY:
                return End(LoaderError("repeat() would never end: the stages before it give no samples"))
            draws = self._context.draws
            context = dataclasses.replace(self._context, draws=draws._replace(passes=(*draws.passes, self._number)))
            stream = self._site.open_upstream(context, self._begun.pop(self._number, None))
            self._current, self._given = (self.cursor.open(self._number, stream.cursor), stream), 0
        current, stream = self._current
        message = await stream.pull(want)
        if isinstance(message, Chunk):
            self._given += len(message)
            self._meter.count += len(message)
            ids = [(PASS, identity, current.number) for identity in message.ids]
            return Chunk(message.values, ids, [(current, key) for key in message.keys], message.size)
        if isinstance(message, End) and message.error is None:
            self.close()
            self._empty = 0 if self._given else self._empty + 1
            self._number += 1
            current.total = self._given + 1
            # The pass is not over until the consumer has seen its last skips too.
            return Notice(self.cursor, [(current, None)])
        return message

    def close(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None
