"""Files that take turns to give a record, and how far that has got.

The files in the *layout* give one record each, round and round. When the turn comes to one that has ended, the
next unopened file takes its place and that turn. So the order follows from the records alone.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE

ENDED = -1


class FilePosition(NamedTuple):
    """How far one file has been read."""

    record: int = 0  # the next one's number, or ENDED
    bookmark: Any = None  # leads to record `marked`, at or before that one
    marked: int = 0
    done: int = 0  # about how many of the file's bytes are behind it
    check: Any = None  # tells whether it is still the same file


class RecordRange(NamedTuple):
    """Records of one file that were read together. `numbers` ends with one more: where to go on after them."""

    numbers: Sequence[int]
    bookmark: Any
    marked: int
    extent: tuple[int, int]
    check: Any

    def place(self, at: int) -> FilePosition:
        low, high = self.extent
        done = low + (high - low) * at // max(1, len(self.numbers) - 1)
        return FilePosition(self.numbers[at], self.bookmark, self.marked, done, self.check)


def range_at(place: FilePosition) -> RecordRange:
    return RecordRange([place.record], place.bookmark, place.marked, (place.done, place.done), place.check)


class OpenFiles(NamedTuple):
    slots: list[tuple[int, FilePosition]]  # each open file's number in the epoch's order, the next to give first
    opened: int  # how many files have been opened

    @classmethod
    def load(cls, saved: Any) -> "OpenFiles":
        return cls([(number, FilePosition(*place)) for number, place in saved[0]], saved[1])


def share_of(count: int, slot: int, width: int) -> int:
    """How many of the next `count` records a slot gives."""
    return (count - slot + width - 1) // width


class InterleavedSpan(NamedTuple):
    """Positions in which no file ends, and none runs out of its stretch."""

    start: int
    stop: int
    slots: list[tuple[int, RecordRange, int]]  # at `start`: each file, its stretch, and how far into that it is
    opened: int

    def layout(self, position: int) -> OpenFiles:
        count, width = position - self.start, len(self.slots)
        slots = [
            (number, stretch.place(at + share_of(count, slot, width)))
            for slot, (number, stretch, at) in enumerate(self.slots)
        ]
        return OpenFiles(slots[count % width :] + slots[: count % width], self.opened)


class Interleaved:
    """The cursor. A key is a position in the interleaved order, and a dump is [ledger, layout at its low end].

    For a rank's part, it goes on with: horizon, layout at the horizon, earlier deals, and the files' total size.
    """

    def __init__(self, saved: Any, *, dealt: bool = False) -> None:
        more: Any = saved[2:] if saved and dealt else (0, None, [], None)
        self.horizon, self._beyond, self.earlier, self.size = more
        self._dealt = dealt
        self.ledger = Ledger(saved[0] if saved else None)
        self._saved = OpenFiles.load(saved[1]) if saved and saved[1] else None
        self._spans: deque[InterleavedSpan] = deque()

    def note(self, span: InterleavedSpan) -> None:
        """Before its records are handed on."""
        self._spans.append(span)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)
        while len(self._spans) > 1 and self._spans[0].stop < self.ledger.low:
            self._spans.popleft()

    def layout(self, position: int) -> OpenFiles | None:
        """None before the first record. `position` is the ledger's low end, or beyond it."""
        span = next((span for span in self._spans.copy() if span.start < position <= span.stop), None)
        return self._saved if span is None else span.layout(position)

    def dump(self) -> Any:
        finished = self.ledger.dump()
        if not self._dealt:
            return finished and [finished, self.layout(self.ledger.low)]
        self.touch([self.ledger.high - 1])
        if not (self.horizon or self.earlier):
            return None
        return [finished, self.layout(self.ledger.low), self.horizon, self._beyond, self.earlier, self.size]

    def touch(self, keys: Sequence[int]) -> None:
        if self._dealt and (horizon := max(keys, default=-1) + 1) > self.horizon:
            self.horizon, self._beyond = horizon, self.layout(horizon)

    @staticmethod
    def reshard(dumps: Sequence[Any]) -> Any:
        layouts = [DONE if dump == DONE else dump and dump[3] for dump in dumps]
        begun: list[Any] = [dump[4:] for dump in dumps if dump and dump != DONE]
        earlier, size = [*begun, ([], None)][0]
        return [None, None, 0, None, [*earlier, layouts], size]
