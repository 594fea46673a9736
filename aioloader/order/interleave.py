"""Files that take turns to give a record, and how far that has got.

The open files give one record each, round and round. When the turn comes to one that has ended, the
next unopened file replaces it and takes that turn. So the order follows from the records alone.
"""

from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from heapq import heapreplace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from aioloader.order.columns import Indices, array_of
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

    numbers: Indices
    bookmark: Any
    marked: int
    extent: tuple[int, int]
    check: Any

    def position(self, at: int) -> FilePosition:
        low, high = self.extent
        done = low + (high - low) * at // max(1, len(self.numbers) - 1)
        return FilePosition(int(self.numbers[at]), self.bookmark, self.marked, done, self.check)


def range_at(start: FilePosition) -> RecordRange:
    return RecordRange([start.record], start.bookmark, start.marked, (start.done, start.done), start.check)


class OpenFiles(NamedTuple):
    files: list[tuple[int, FilePosition]]  # each one's number in the epoch's order, the next to give first
    opened: int  # how many files have been opened

    @classmethod
    def load(cls, saved: Any) -> "OpenFiles":
        files, opened = saved
        return cls([(number, FilePosition(*position)) for number, position in files], opened)


def share_of(count: int, turn: int, width: int) -> int:
    """How many of the next `count` records the file gives that has `turn` others before it."""
    return (count - turn + width - 1) // width


class InterleavedSpan(NamedTuple):
    """Positions in which no file ends, and none runs out of its range."""

    start: int
    stop: int
    files: list[tuple[int, RecordRange, int]]  # at `start`: each file, its range, and how far into that it is
    opened: int

    def open_files(self, position: int) -> OpenFiles:
        count, width = position - self.start, len(self.files)
        files = [
            (number, records.position(at + share_of(count, turn, width)))
            for turn, (number, records, at) in enumerate(self.files)
        ]
        return OpenFiles(files[count % width :] + files[: count % width], self.opened)


class InterleavedState(NamedTuple):
    """It is saved as a list, which ends after `open_files` unless the files are sharded."""

    ledger: Any
    open_files: Any  # at the ledger's low end
    horizon: int
    at_horizon: Any  # the open files there
    earlier: list[Any]  # for each earlier world size, each rank's `at_horizon`
    size: int | None  # of all the files


class Interleaved:
    """The cursor. A key is a position in the interleaved order."""

    def __init__(self, saved: Any, *, sharded: bool = False) -> None:
        ledger, open_files, *rest = saved or (None, None)
        self.saved = state = InterleavedState(ledger, open_files, *(rest if saved and sharded else (0, None, [], None)))
        self.horizon, self._at_horizon, self.size = state.horizon, state.at_horizon, state.size
        self._sharded = sharded
        self.ledger = Ledger(ledger)
        self._resumed = OpenFiles.load(open_files) if open_files else None
        self._read = self.ledger.low  # the end of the last span
        self._spans: deque[InterleavedSpan] = deque()

    def note(self, span: InterleavedSpan) -> None:
        """Before its records are passed on."""
        self._spans.append(span)
        self._read = span.stop

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)
        while len(self._spans) > 1 and self._spans[0].stop < self.ledger.low:
            self._spans.popleft()

    def open_files(self, position: int) -> OpenFiles | None:
        """None before the first record. `position` is the ledger's low end, or beyond it."""
        span = next((span for span in self._spans.copy() if span.start < position <= span.stop), None)
        return self._resumed if span is None else span.open_files(position)

    def dump(self) -> Any:
        # What an earlier run delivered may reach beyond what this one has read, where the files' places are unknown.
        start = min(self.ledger.low, self._read)
        ledger, open_files, earlier = self.ledger.dump(start), self.open_files(start), self.saved.earlier
        if not self._sharded:
            return ledger and [ledger, open_files]
        self.touch([self.ledger.high - 1])
        state = InterleavedState(ledger, open_files, self.horizon, self._at_horizon, earlier, self.size)
        return list(state) if self.horizon or earlier else None

    def touch(self, keys: Sequence[int]) -> None:
        if self._sharded and (horizon := max(keys, default=-1) + 1) > self.horizon:
            self.horizon, self._at_horizon = horizon, self.open_files(horizon)

    @staticmethod
    def reshard(dumps: Sequence[Any]) -> Any:
        reached = [DONE if dump == DONE else dump and InterleavedState(*dump).at_horizon for dump in dumps]
        begun = Interleaved(next((dump for dump in dumps if dump and dump != DONE), None), sharded=True).saved
        return list(InterleavedState(None, None, 0, None, [*begun.earlier, reached], begun.size))


# Dividing files among ranks by their sizes.
#
# The files are laid end to end and cut into equal lengths. A cut near the end of a file moves there. Any other
# splits its file: each rank that shares it reads all of it, and keeps its stride of the records. A lane reads
# only that fraction of the file instead, where the format can be cut.

RecordStride = tuple[int, int, int]  # of every `period` records, those from `low` up to `high`: (period, low, high)

_TOLERANCE = Fraction(1, 20)  # how far a cut may move, in ranks' shares


class FilePart(NamedTuple):
    """A file's records from `start` on that pass each stride in turn."""

    file: int
    weight: Fraction = Fraction(1)
    strides: tuple[RecordStride, ...] = ()
    start: FilePosition = FilePosition()

    def keep(self, numbers: Indices) -> Indices:
        """Those of these record numbers that are its own."""
        places = numbers
        for period, low, high in self.strides:
            rounds, rests = np.divmod(array_of(places), period)
            own = (low <= rests) & (rests < high)
            numbers, places = array_of(numbers)[own], (rounds * (high - low) + rests - low)[own]
        return numbers


def split_parts(parts: Sequence[FilePart], world: int) -> list[list[FilePart]]:
    by_rank: list[list[FilePart]] = [[] for _ in range(world)]
    share = sum((part.weight for part in parts), Fraction()) / world
    slack, rank, start = share * _TOLERANCE, 0, Fraction()
    for part in parts:
        stop = start + part.weight
        while rank < world - 1 and (rank + 1) * share <= start + min(slack, part.weight / 2):
            rank += 1
        cuts: list[Fraction] = []
        while rank + len(cuts) < world - 1 and (cut := (rank + len(cuts) + 1) * share) < stop - slack:
            cuts.append((cut - start) / part.weight)
        for period, low, high in _strides(cuts, slack / part.weight) if cuts else ():
            strides = (*part.strides, (period, low, high))
            by_rank[rank].append(part._replace(weight=part.weight * (high - low) / period, strides=strides))
            rank += high < period
        if not cuts:
            by_rank[rank].append(part)
        start = stop
    return by_rank


def _strides(cuts: list[Fraction], slack: Fraction) -> list[RecordStride]:
    """With the shortest period that comes near every cut, so that even a short file has something for each."""
    period = len(cuts) + 1
    while True:
        ends = [0, *(round(cut * period) for cut in cuts), period]
        near = all(abs(Fraction(end, period) - cut) <= slack for end, cut in zip(ends[1:], cuts, strict=False))
        if near and all(low < high for low, high in pairwise(ends)):
            return [(period, low, high) for low, high in pairwise(ends)]
        period += 1 + period // 64


def parts_of(
    order: Sequence[int], sizes: Sequence[int], earlier: Sequence[Any], rank: int, world: int
) -> list[FilePart]:
    """`earlier` has, for each earlier world size, each rank's open files at its horizon: None at its start, or DONE."""
    parts = [FilePart(file, Fraction(max(1, sizes[file]))) for file in order]
    for reached in earlier:
        by_rank = split_parts(parts, len(reached))
        parts = [part for pair in zip(by_rank, reached, strict=True) for part in _unread(*pair, sizes)]
    return split_parts(parts, world)[rank]


@lru_cache(4)
def parts_by_lane(order: tuple[int, ...], sizes: tuple[int, ...], lanes: int) -> list[list[FilePart]]:
    """It is kept, because every lane asks."""
    return split_parts([FilePart(file, Fraction(max(1, sizes[file]))) for file in order], lanes)


def whole_files_by_lane(order: Sequence[int], sizes: Sequence[int], lanes: int) -> list[list[FilePart]]:
    """Each file goes to the lane that has the fewest bytes so far."""
    loads = [(0, lane) for lane in range(lanes)]
    parts: list[list[FilePart]] = [[] for _ in range(lanes)]
    for file in order:
        parts[loads[0][1]].append(FilePart(file))
        heapreplace(loads, (loads[0][0] + max(1, sizes[file]), loads[0][1]))
    return parts


def _unread(parts: list[FilePart], saved: Any, sizes: Sequence[int]) -> list[FilePart]:
    if saved is None or saved == DONE:
        return [] if saved else parts
    (files, opened), begun = OpenFiles.load(saved), []
    for number, position in sorted(files):
        part = parts[number]
        before, now = (max(1, sizes[part.file] - each.done) for each in (part.start, position))
        if position.record != ENDED:
            begun.append(part._replace(start=position, weight=part.weight * now / before))
    return begun + parts[opened:]
