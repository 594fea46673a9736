"""Dividing files among ranks by their sizes.

The files are laid end to end and cut into equal lengths. A cut near the end of a file moves there. Any other
splits its file: each rank that shares it reads all of it, and keeps its stride of the records. A lane reads
only that fraction of the file instead, where the format can be cut.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from aioloader.order.interleave import ENDED, FilePosition, OpenFiles
from aioloader.order.sharding import DONE

RecordStride = tuple[int, int, int]  # of every `period` records, those from `low` up to `high`: (period, low, high)

_TOLERANCE = Fraction(1, 20)  # how far a cut may move, in ranks' shares


class FilePart(NamedTuple):
    """A file's records from `start` on that pass each stride in turn."""

    file: int
    weight: Fraction = Fraction(1)
    strides: tuple[RecordStride, ...] = ()
    start: FilePosition = FilePosition()

    def keep(self, numbers: Sequence[int]) -> Sequence[int]:
        """Those of these record numbers that are its own."""
        pairs = [(number, number) for number in numbers] if self.strides else []
        for period, low, high in self.strides:
            pairs = [
                (number, at // period * (high - low) + at % period - low)
                for number, at in pairs
                if low <= at % period < high
            ]
        return [number for number, _ in pairs] if self.strides else numbers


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
