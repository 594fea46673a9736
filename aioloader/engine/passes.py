"""Streams that run what is before them several times, one pass after another."""

from collections.abc import Mapping, Sequence
from typing import Any

from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.order.cursors import Pass, Passes, unpack
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE


def dump_of_pass(saved: Any, number: int) -> Any:
    """From a dump of `Passes`: that pass's own dump, None if it has not begun, or DONE."""
    if saved == DONE or number in Ledger(unpack(saved)[0]):
        return DONE
    return dict(unpack(saved)[1] or ()).get(number)


def dump_of_passes(dumps: Mapping[int, Any], finished: Sequence[int] | None = None) -> Any:
    begun = [[number, dump] for number, dump in dumps.items() if dump]
    return [finished, begun] if finished or begun else None


class InPasses:
    """A subclass says what each pass is."""

    def __init__(self, saved: Any) -> None:
        finished, begun = unpack(saved)
        self.passes = Passes(saved)
        self.cursor: Any = self.passes
        self.begun: dict[int, Any] = dict(begun or ())
        self.empty = 0  # passes in a row without an item
        self._finished = Ledger(finished)
        self.number = self._finished.low
        self._current: tuple[Pass, Stream] | None = None
        self._given = 0

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        raise NotImplementedError

    async def pull(self, want: int) -> Message:
        if self._current is None:
            while self.number in self._finished:
                self.number += 1
            stream = self.open_pass(self.number, self.begun.pop(self.number, None))
            if isinstance(stream, End):
                return stream
            self._current, self._given = (self.passes.open(self.number, stream.cursor), stream), 0
        current, stream = self._current
        message = await stream.pull(want)
        if isinstance(message, Chunk):
            self._given += len(message)
            return Chunk(message.values, message.ids, [(current, key) for key in message.keys], message.size)
        if isinstance(message, End) and message.error is None:
            self.close()
            self.empty = 0 if self._given else self.empty + 1
            self.number += 1
            current.total = self._given + 1
            # The pass is not over until the consumer has seen its last skips too.
            return Notice(self.passes, [(current, None)])
        return message

    def close(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None
