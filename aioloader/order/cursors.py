"""How far the consumer has got, in terms of each stage's input.

Every item carries a key that only the cursor of the stage that made it understands. When the consumer
receives an item, its key is *settled*: each cursor turns it into keys of the stage before and settles
those. So a cursor never counts what was only read ahead, and delivery may be in any order.

A half-delivered block is read again on a resume. Its input is not settled but *touched*, which tells a sharded
source how far it must go for that block to be finished on another rank.

One thread at a time settles or dumps. A dump is JSON data without samples, or None when nothing is settled.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

from aioloader.order.columns import Columns, joined
from aioloader.order.flushing import Divided, Flushed, PartsConsumed, consume, with_flushed
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import BatchSizes

K = TypeVar("K")


class Cursor(Protocol):
    def settle(self, keys: Sequence[Any]) -> None: ...

    def touch(self, keys: Sequence[Any]) -> None: ...

    def dump(self) -> Any: ...


def unpack(saved: Any) -> tuple[Any, Any]:
    """A dump as (the stage's own part, its upstream's dump)."""
    return (None, None) if saved is None else (saved[0], saved[1])


def grouped(pairs: Iterable[tuple[K | None, Any]]) -> dict[K, Any]:
    """The keys of each owner, from pairs of an owner and a key. Those of None are left out."""
    found: dict[K, Any] = {}
    if type(pairs) is Columns and len(only := {*pairs.columns["owners"].tolist()}) == 1:
        return {only.pop(): pairs.columns["keys"]}
    for owner, key in pairs:
        if owner is not None:
            found.setdefault(owner, []).append(key)
    return found


def _pack(own: Any, upstream: Cursor) -> Any:
    before = upstream.dump()
    return [own or None, before] if own or before else None


class Positions:
    """A source's cursor. A key is a position in the epoch's order."""

    def __init__(self, saved: Any) -> None:
        self.ledger = Ledger(saved)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)

    def touch(self, keys: Sequence[int]) -> None:
        """It is not sharded, so it has no horizon."""

    def dump(self) -> Any:
        return self.ledger.dump()


class Groups:
    """A key is a sequence of upstream keys: a batch, or a kept sample with those dropped before it."""

    def __init__(self, upstream: Cursor) -> None:
        self._upstream = upstream

    def settle(self, keys: Sequence[Sequence[Any]]) -> None:
        self._upstream.settle(joined(keys))

    def touch(self, keys: Sequence[Sequence[Any]]) -> None:
        self._upstream.touch(list(chain.from_iterable(keys)))

    def consume(self, keys: Sequence[Sequence[Any]]) -> None:
        consume(self._upstream, joined(keys))

    def dump(self) -> Any:
        return self._upstream.dump()


class Counted:
    """Passes keys on, and counts them."""

    def __init__(self, upstream: Cursor, count: int) -> None:
        self._upstream = upstream
        self._count = count

    def settle(self, keys: Sequence[Any]) -> None:
        self._count += len(keys)
        self._upstream.settle(keys)

    def touch(self, keys: Sequence[Any]) -> None:
        self._upstream.touch(keys)

    def consume(self, keys: Sequence[Any]) -> None:
        consume(self._upstream, keys)

    def dump(self) -> Any:
        return _pack(self._count, self._upstream)


class EvenBatches(Groups):
    """Of batches that even the ranks out. Its own part is [how many are delivered, and the rest of `BatchSizes`]."""

    def __init__(self, upstream: Cursor, number: int, sizes: BatchSizes, *, resumed: bool) -> None:
        super().__init__(upstream)
        self._own = [number, sizes.left, sizes.longest]
        self._size = sizes.size
        self._resumed = resumed

    def settle(self, keys: Sequence[Sequence[Any]]) -> None:
        number, left, longest = self._own
        self._own = [number + len(keys), left - sum(map(len, keys)), max(0, longest - len(keys) * self._size)]
        super().settle(keys)

    def dump(self) -> Any:
        return _pack(self._own if self._own[0] or self._resumed else None, self._upstream)


def batch_cursor(upstream: Cursor, number: int, sizes: BatchSizes, *, resumed: bool) -> Cursor:
    return EvenBatches(upstream, number, sizes, resumed=resumed) if sizes.longest else Counted(Groups(upstream), number)


class BlocksDump(NamedTuple):
    """The own part of the dump of `Blocks`."""

    start: int = 0  # of the first block that is not wholly delivered
    sizes: Sequence[int] = ()  # of the blocks that are begun, from there on
    finished: Sequence[int] | None = None  # a ledger's dump
    moved: bool = False  # something has been consumed since the last flush


class Blocks:
    """A key is a position in the output. A block's input is settled only once all its output is."""

    def __init__(self, upstream: Cursor, saved: Any, *, consumes: bool = False) -> None:
        self._upstream = upstream
        self.consumes = consumes
        self._unconsumed: dict[int, Any] = {}  # the input's key for each position
        start, sizes, finished, self._moved = BlocksDump(*saved or ())
        self.start = start
        self._sizes: deque[int] = deque(sizes)  # of the blocks from `start` on
        self._inputs: deque[Sequence[Any]] = deque()
        self._restored = len(sizes)
        self._touched = start  # the end of the blocks whose input has been touched
        self._ledger = Ledger(finished)

    def open(self, size: int, upstream_keys: Sequence[Any]) -> None:
        """Records the next block, before any of its output is handed on."""
        self._inputs.append(upstream_keys)
        if self._restored:
            self._restored -= 1
        else:
            self._sizes.append(size)

    def arranged(self, inputs: Mapping[int, Any]) -> None:
        """If it consumes: the input's key for each of that block's positions."""
        self._unconsumed.update({position: key for position, key in inputs.items() if position not in self._ledger})

    def consume(self, keys: Sequence[int]) -> None:
        self._moved = True
        consume(self._upstream, [self._unconsumed.pop(key) for key in keys if key in self._unconsumed])

    def settle(self, keys: Sequence[int]) -> None:
        if self.consumes and keys:
            self.consume(keys)
        self._ledger.add(keys)
        while self._inputs and self._sizes and self._ledger.low >= self.start + self._sizes[0]:
            self.start += self._sizes.popleft()
            self._upstream.settle(self._inputs.popleft())

    def touch(self, keys: Sequence[int]) -> None:
        start, last = self.start, max(keys, default=-1)
        for size, inputs in zip(self._sizes.copy(), self._inputs.copy(), strict=False):
            if self._touched <= start <= last:
                self._upstream.touch(inputs)
                self._touched = start + size
            start += size

    def dump(self) -> Any:
        begun, end, high = [], self.start, self._ledger.high
        self.touch([high - 1])
        for size in self._sizes.copy():
            if end >= high:
                break
            begun.append(size)
            end += size
        own = [self.start, begun, self._ledger.dump()]
        dump = _pack([*own, True] if self._moved else high and own, self._upstream)
        # Positions decide a block's order, which must differ after each flush, or the same inputs would always wait.
        start = self.start + self._moved
        return with_flushed(dump, [start, [], [start]] if start else None) if self.consumes else dump


class FlatMapCursor:
    """A key is (input, the output's number). An input is settled with its last output."""

    def __init__(self, upstream: Cursor, saved: Any, flushed: Flushed | None = None) -> None:
        self._upstream = upstream
        self._begun = {name: Ledger(finished) for name, finished in (saved or {}).items()}
        self._consumed = None if flushed is None else PartsConsumed(upstream, flushed.own)

    def settle(self, keys: Sequence[tuple[Divided, int]]) -> None:
        self.consume(keys)
        complete = []
        for parent, numbers in grouped(keys).items():
            ledger = self._begun.pop(parent.name, None) or Ledger()
            ledger.add(numbers)
            if ledger.low >= parent.size:
                complete.append(parent.key)
                if self._consumed is not None:
                    self._consumed.finish(parent)
            else:
                self._begun[parent.name] = ledger
                self._upstream.touch([parent.key])
        if complete:
            self._upstream.settle(complete)

    def touch(self, keys: Sequence[tuple[Divided, int]]) -> None:
        self._upstream.touch([parent.key for parent in dict(keys)])

    def consume(self, keys: Sequence[tuple[Divided, int]]) -> None:
        if self._consumed is not None:
            for parent, numbers in grouped(keys).items():
                self._consumed.add(parent, numbers)

    def dump(self) -> Any:
        dump = _pack({name: ledger.dump() for name, ledger in self._begun.items()}, self._upstream)
        return dump if self._consumed is None else with_flushed(dump, self._consumed.dump())


@dataclass(eq=False, slots=True)
class Pass:
    """One pass of `repeat`."""

    number: int
    cursor: Cursor
    settled: int = 0
    total: int | None = None  # how many keys it gave out, once that is known


class Passes:
    """A key is (pass, upstream key), and each pass ends with the key (pass, None). (None, None) belongs to no pass."""

    def __init__(self, saved: Any) -> None:
        finished, begun = unpack(saved)
        self._finished = Ledger(finished)
        self._restored: dict[int, Any] = dict(begun or ())
        self._open: dict[int, Pass] = {}

    def open(self, number: int, cursor: Cursor) -> Pass:
        opened = self._open[number] = Pass(number, cursor)
        return opened

    def touch(self, keys: Sequence[tuple[Pass, Any]]) -> None:
        for owner, inner in grouped(keys).items():
            owner.cursor.touch(inner)

    def consume(self, keys: Sequence[tuple[Pass, Any]]) -> None:
        for owner, inner in grouped(keys).items():
            consume(owner.cursor, inner)

    def settle(self, keys: Sequence[tuple[Pass | None, Any]]) -> None:
        for owner, inner in grouped(keys).items():
            if items := [key for key in inner if key is not None] if type(inner) is list else inner:
                owner.cursor.settle(items)
            owner.settled += len(inner)
            if owner.settled == owner.total:
                self._finished.add([owner.number])
                self._restored.pop(owner.number, None)
                del self._open[owner.number]

    def dump(self) -> Any:
        dumps = self._restored | {number: each.cursor.dump() for number, each in self._open.copy().items()}
        begun = [[number, saved] for number, saved in dumps.items() if saved]
        finished = self._finished.dump()
        return [finished, begun] if finished or begun else None
