"""What passes between stages."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any, Protocol, TypeAlias

from aioloader.observe.meters import Meter
from aioloader.order.columns import Indices, joined, picked
from aioloader.order.cursors import Cursor
from aioloader.order.identity import Identity, index_of, name_of


class Chunk:
    """Items in columns: the values, who they are, and the keys that settle them. `size` is bytes each.

    Each of the three may be `Columns`, and `values` is otherwise a list: see `PlannedStage.tables`.
    """

    __slots__ = ("ids", "keys", "size", "values")

    def __init__(self, values: Any, ids: Sequence[Identity], keys: Sequence[Any], size: int) -> None:
        self.values = values
        self.ids = ids
        self.keys = keys
        self.size = size

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        return self.size * len(self.ids)

    def cut(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.values[start:stop], self.ids[start:stop], self.keys[start:stop], self.size)

    def pick(self, positions: Indices) -> "Chunk":
        values, ids, keys = (picked(column, positions) for column in (self.values, self.ids, self.keys))
        return Chunk(values, ids, keys, self.size)


@dataclass(frozen=True)
class Skip:
    """A sample that was left out. `sample` is its URL if it was fetched, else its `index` in the source."""

    sample: int | str
    stage: str
    error: BaseException
    index: int = field(default=0, kw_only=True)


class SampleCounts:
    """How many samples one stage has finished in one lane of this run, and how many of them it skipped."""

    __slots__ = ("_by_lane", "seen", "skipped")

    def __init__(self, by_lane: Mapping[int, "SampleCounts"] | None = None) -> None:
        self.seen = 0
        self.skipped = 0
        self._by_lane = {} if by_lane is None else by_lane

    @property
    def in_other_lanes(self) -> list["SampleCounts"]:
        return [each for each in list(self._by_lane.values()) if each is not self]

    def skip(self, notice: "Notice") -> "Notice":
        self.seen += 1
        self.skipped += 1
        return replace(notice, counts=self, seen=self.seen)


@dataclass(frozen=True)
class Notice:
    """Keys that no item will carry. Stages pass it on in its place, and the consumer settles it."""

    cursor: Cursor
    keys: Sequence[Any]
    skip: Skip | None = None
    meter: Meter | None = None
    counts: SampleCounts | None = None
    seen: int = 0  # `counts.seen`, up to and including this skip


def skip_notice(cursor: Cursor, keys: Sequence[Any], identity: Identity, meter: Meter, error: BaseException) -> Notice:
    """It must go through `SampleCounts.skip`, in its turn."""
    return Notice(cursor, keys, Skip(name_of(identity), meter.name, error, index=index_of(identity)), meter)


@dataclass(frozen=True)
class End:
    """The last message. An error travels as data, so it keeps its place in the order."""

    error: BaseException | None = None
    culprit: Notice | None = None  # settled on a live source, which could otherwise never get past it


Message: TypeAlias = Chunk | Notice | End


class Stream(Protocol):
    """A running stage. It lives on the engine's loop and has one reader."""

    @property
    def cursor(self) -> Cursor: ...

    async def pull(self, want: int) -> Message:
        """The next message. A chunk is never empty, and may hold fewer or more than `want` items.

        `want` is what the reader needs to go on: that much is worked on even when memory is full.
        """

    def close(self) -> None:
        """Stops this stage and those before it."""


class Backlog:
    """A queue of items that go in and come out in chunks of any length."""

    def __init__(self) -> None:
        self._chunks: deque[Chunk] = deque()
        self._offset = 0
        self.count = 0
        self.nbytes = 0

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self.count += len(chunk.ids)
        self.nbytes += chunk.nbytes

    def value(self, at: int) -> Any:
        at += self._offset
        for chunk in self._chunks:
            if at < len(chunk):
                return chunk.values[at]
            at -= len(chunk)
        raise IndexError(at)

    def leading(self, kind: type, most: int) -> tuple[bool, int]:
        """Whether the oldest item has that type, and how many in a row, up to `most`, are like it in that."""
        first, *others = (chunk.values for chunk in islice(self._chunks, most))
        values = islice(chain(first[self._offset : self._offset + most], *others), most)
        has_it, run = next(groupby(values, lambda value: type(value) is kind))
        return has_it, len(list(run))

    def take(self, count: int) -> Chunk:
        """The oldest `count` items, of which there must be that many."""
        parts = []
        self.count -= count
        while count:
            head, start = self._chunks[0], self._offset
            left = len(head.ids) - start
            taken = min(count, left)
            parts.append(head if taken == len(head.ids) else head.cut(start, start + taken))
            if taken == left:
                self._chunks.popleft()
                self._offset = 0
            else:
                if type(head.values) is list:  # What has left must not be kept alive by what stays.
                    head.values[start : start + taken] = [None] * taken
                self._offset += taken
            self.nbytes -= taken * head.size
            count -= taken
        return parts[0] if len(parts) == 1 else merge(parts)


def merge(parts: list[Chunk]) -> Chunk:
    values = joined([part.values for part in parts])
    size = sum([part.nbytes for part in parts]) // len(values)
    return Chunk(values, joined([part.ids for part in parts]), joined([part.keys for part in parts]), size)
