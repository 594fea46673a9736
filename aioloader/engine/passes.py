"""Streams that run what is before them several times, one pass after another."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.order.cursors import Pass, Passes, unpack
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardSpec

BORROWED = "borrowed"  # begins the dump of a pass that reads the whole source, because its own share is empty


class _Resharding(Protocol):
    def reshard_upstream(self, dumps: Sequence[Any], spec: ShardSpec) -> Any: ...


def dump_of_pass(saved: Any, number: int) -> Any:
    """From a dump of `Passes`: that pass's own dump, None if it has not begun, or DONE."""
    if saved == DONE or number in Ledger(unpack(saved)[0]):
        return DONE
    return dict(unpack(saved)[1] or ()).get(number)


def dump_of_passes(dumps: Mapping[int, Any], finished: Sequence[int] | None = None) -> Any:
    begun = [[number, dump] for number, dump in dumps.items() if dump]
    return [finished, begun] if finished or begun else None


def reshard_passes(planned: _Resharding, dumps: Sequence[Any], spec: ShardSpec, times: int | None) -> Any:
    """From every old rank's dump of `Passes`, of which there are `times`. The ranks may be in different passes."""
    running = [unpack(dump) for dump in dumps if dump != DONE]
    low = min((Ledger(finished).low for finished, _ in running), default=times or 0)
    highs = [max(Ledger(finished).high, *(at + 1 for at, _ in begun or ()), 0) for finished, begun in running]
    high = max([*highs, times or 0 if DONE in dumps else 0])
    passes = {number: [dump_of_pass(dump, number) for dump in dumps] for number in range(low, high)}
    own = {number: [DONE if is_borrowed(dump) else dump for dump in each] for number, each in passes.items()}
    return dump_of_passes(
        {at: planned.reshard_upstream(each, spec) for at, each in own.items()}, [low] if low else None
    )


def is_borrowed(dump: Any) -> bool:
    return isinstance(dump, list) and dump[0] == BORROWED


class InPasses:
    """A subclass says what each pass is."""

    def __init__(self, saved: Any, *, kept: int | None = None) -> None:
        """The cursor of the pass `kept` stays in the dump after its end, because the next epoch goes on from it."""
        self._kept = kept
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
            return Notice(self.passes, [] if current.number == self._kept else [(current, None)])
        return message

    def close(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None
