"""Dealing files out to ranks by their sizes.

The files are laid end to end and cut into equal lengths. A cut near the end of a file moves there. Any other
splits its file: each rank that shares it reads all of it, and keeps its stride of the records.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from aioloader.order.interleave import ENDED, FilePosition, OpenFiles
from aioloader.order.sharding import DONE

Stride = tuple[int, int, int]  # of every `period` records, those from `low` up to `high`: (period, low, high)

_TOLERANCE = Fraction(1, 20)  # how far a cut may move, in ranks' shares


class FilePart(NamedTuple):
    """A file's records from `place` on that pass each stride in turn."""

    file: int
    weight: Fraction = Fraction(1)
    strides: tuple[Stride, ...] = ()
    place: FilePosition = FilePosition()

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


def split_parts(pieces: Sequence[FilePart], world: int) -> list[list[FilePart]]:
    hands: list[list[FilePart]] = [[] for _ in range(world)]
    share = sum((piece.weight for piece in pieces), Fraction()) / world
    slack, rank, start = share * _TOLERANCE, 0, Fraction()
    for piece in pieces:
        stop = start + piece.weight
        while rank < world - 1 and (rank + 1) * share <= start + min(slack, piece.weight / 2):
            rank += 1
        cuts: list[Fraction] = []
        while rank + len(cuts) < world - 1 and (cut := (rank + len(cuts) + 1) * share) < stop - slack:
            cuts.append((cut - start) / piece.weight)
        for stride in _strides(cuts, slack / piece.weight) if cuts else ():
            part = piece.weight * (stride[2] - stride[1]) / stride[0]
            hands[rank].append(piece._replace(weight=part, strides=(*piece.strides, stride)))
            rank += stride[2] < stride[0]
        if not cuts:
            hands[rank].append(piece)
        start = stop
    return hands


def _strides(cuts: list[Fraction], slack: Fraction) -> list[Stride]:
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
    """`earlier` has, for each earlier deal, each rank's layout at its horizon: None at its start, or DONE."""
    pieces = [FilePart(file, Fraction(max(1, sizes[file]))) for file in order]
    for layouts in earlier:
        hands = split_parts(pieces, len(layouts))
        pieces = [piece for pair in zip(hands, layouts, strict=True) for piece in _unread(*pair, sizes)]
    return split_parts(pieces, world)[rank]


def _unread(hand: list[FilePart], saved: Any, sizes: Sequence[int]) -> list[FilePart]:
    if saved is None or saved == DONE:
        return [] if saved else hand
    layout, begun = OpenFiles.load(saved), []
    for number, place in sorted(layout.slots, key=lambda slot: slot[0]):
        piece = hand[number]
        before, now = (max(1, sizes[piece.file] - each.done) for each in (piece.place, place))
        if place.record != ENDED:
            begun.append(piece._replace(place=place, weight=piece.weight * now / before))
    return begun + hand[layout.opened :]
