"""Streams that run what is before them several times, one pass after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from aioloader.engine.context import Context
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.order.columns import Columns, repeated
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
            if isinstance(message.values, Columns):
                message.keys = Columns({"owners": repeated(current, len(message)), "keys": message.keys})
                return message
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


# After a change of world size: the old ranks' half-delivered blocks, then this rank's part of the rest.
#
# The dump is a dict, which no stage's own is: {"old": [[rank, world], ...], "passes": a pass for each, and a last}.


def reshard_blocks(dumps: Sequence[Any], spec: ShardSpec, reshard: Callable[[Sequence[Any]], Any]) -> Any:
    """From every old rank's dump to the new rank's. `redeal` does that for what nobody has begun."""
    unfinished, current = [], []
    for rank, dump in enumerate(dumps):
        if isinstance(dump, dict):
            unfinished += [(old, dump_of_pass(dump["passes"], at)) for at, old in enumerate(dump["old"])]
            dump = dump_of_pass(dump["passes"], len(dump["old"]))
        unfinished.append(([rank, len(dumps)], dump))
        current.append(dump)
    own = [pair for pair in unfinished if pair[1] not in (None, DONE)][spec.rank :: spec.world]
    passes = dump_of_passes(dict(enumerate([*(dump for _, dump in own), reshard(current)])))
    return {"old": [old for old, _ in own], "passes": passes}


def parts_of_resharded(saved: Any, spec: ShardSpec) -> list[tuple[Any, ShardSpec]]:
    """The dump of each pass that is not over, and whose it is."""
    specs = [*(ShardSpec(rank, world, finishing=True) for rank, world in saved["old"]), spec]
    dumps = [dump_of_pass(saved["passes"], at) for at in range(len(specs))]
    return [pair for pair in zip(dumps, specs, strict=True) if pair[0] != DONE]


def renew_resharded(saved: Any, renew: Callable[[Any], Any]) -> Any:
    *old, own = (dump_of_pass(saved["passes"], at) for at in range(len(saved["old"]) + 1))
    left = [pair for pair in zip(saved["old"], old, strict=True) if pair[1] != DONE]
    passes = dump_of_passes(dict(enumerate([*(dump for _, dump in left), renew(own)])))
    return {"old": [rank for rank, _ in left], "passes": passes} if left else renew(own)


class _ReshardedCursor(Passes):
    def __init__(self, saved: Any) -> None:
        super().__init__(saved["passes"])
        self._old = saved["old"]

    def dump(self) -> Any:
        return {"old": self._old, "passes": super().dump()}


class Resharded(InPasses):
    def __init__(
        self, open_stream: Callable[[Context, Any], Stream], context: Context, saved: Any, *, continues: bool
    ) -> None:
        super().__init__(saved["passes"], kept=len(saved["old"]) if continues else None)
        self.cursor = self.passes = _ReshardedCursor(saved)
        self._open_stream = open_stream
        self._context = replace(context, resharded=True)
        self._old = saved["old"]

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        context = self._context
        assert context.spec is not None
        if number < len(self._old):
            rank, world = self._old[number]
            context = replace(context, spec=ShardSpec(rank, world, context.spec.even, finishing=True))
        return End() if number > len(self._old) else self._open_stream(context, saved)
