"""What every source and stage is: an immutable description that can be opened as a stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.order.cursors import Cursor
from aioloader.order.ledger import Ledger

ENDLESS = math.inf
Length = float | None  # a count, ENDLESS, or None when it cannot be known before running


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str

    needs_order: ClassVar[bool] = False  # `ordered=False` applies only after the last such stage

    def length(self, upstream: Length) -> Length:
        return upstream

    def signature(self) -> str:
        """Whatever about this stage gives a saved cursor its meaning."""
        return type(self).__name__

    def open(self, site: "Site", context: Context, saved: Any) -> Stream:
        """Starts at `saved`, a dump of the stream's cursor. Runs on the engine's thread and must not block."""
        raise NotImplementedError


@dataclass(frozen=True)
class Site:
    """A stage in its place in one loader's pipeline."""

    stages: Sequence[Stage]
    number: int
    ordered_up_to: int  # stages with a lower number must release in order
    live: bool

    @property
    def stage(self) -> Stage:
        return self.stages[self.number]

    @property
    def ordered(self) -> bool:
        return self.number < self.ordered_up_to

    @property
    def following(self) -> Sequence[Stage]:
        return self.stages[self.number + 1 :]

    def at(self, number: int) -> "Site":
        return Site(self.stages, number, self.ordered_up_to, self.live)

    def with_source(self, source: Stage) -> "Site":
        """For a source that finds out only as it runs which other it stands for."""
        return replace(self, stages=[source, *self.stages[1:]])

    def open(self, context: Context, saved: Any) -> Stream:
        return self.stage.open(self, context, saved)

    def open_upstream(self, context: Context, saved: Any) -> Stream:
        return self.at(self.number - 1).open(context, saved)


class Wrapper:
    """A stream that is a plain function of the stream before it."""

    def __init__(self, upstream: Stream, cursor: Cursor) -> None:
        self.cursor = cursor
        self._upstream = upstream

    def close(self) -> None:
        self._upstream.close()


class Undelivered(Wrapper):
    """Leaves out the positions that a saved state has as finished."""

    def __init__(self, upstream: Stream, finished: Sequence[int] | None) -> None:
        super().__init__(upstream, upstream.cursor)
        self._finished = Ledger(finished)
        self._high = self._finished.high

    async def pull(self, want: int) -> Message:
        while True:
            message = await self._upstream.pull(want)
            if isinstance(message, Chunk) and min(message.keys) < self._high:
                message = message.pick([at for at, key in enumerate(message.keys) if key not in self._finished])
                if not message:
                    continue
            elif isinstance(message, Notice) and message.cursor is self.cursor and message.keys[0] in self._finished:
                continue
            return message


def undelivered(upstream: Stream, finished: Sequence[int] | None) -> Stream:
    return Undelivered(upstream, finished) if finished else upstream
