"""Streams that are a plain function of the stream before them."""

from collections.abc import Sequence

from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.order.cursors import Cursor
from aioloader.order.ledger import Ledger


class Wrapper:
    """A base for a stream with one input, which it closes with itself. A subclass adds `pull`."""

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
            if isinstance(message, Chunk) and _lowest(message.keys) < self._high:
                message = message.pick([at for at, key in enumerate(message.keys) if key not in self._finished])
                if not message:
                    continue
            elif isinstance(message, Notice) and message.cursor is self.cursor and message.keys[0] in self._finished:
                continue
            return message


def _lowest(keys: Sequence[int]) -> int:
    return keys[0] if type(keys) is range else min(keys)


def holes_in(finished: Sequence[int] | None) -> Sequence[int] | None:
    """A ledger's dump, if it has more than the run from zero that a source jumps over."""
    return finished if finished and len(finished) > 1 else None


def undelivered(upstream: Stream, finished: Sequence[int] | None) -> Stream:
    return Undelivered(upstream, finished) if finished else upstream
