"""Lanes: fixed shares of the source, which ranks own and take turns among.

The turn belongs to the lane that has given the fewest items, and among those to the lowest. So the counts alone say
how the global sequence goes on, whoever owns the lanes.
"""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from aioloader.order.cursors import Cursor, grouped
from aioloader.order.sharding import DONE, ShardSpec


class LanePosition(NamedTuple):
    lane: int
    given: int = 0  # items
    dump: Any = None  # of its own cursor


def dump_of(positions: Iterable[LanePosition]) -> Any:
    """Nested, so that the dump of a rank without a lane differs from that of one at its start."""
    return [[list(each) for each in positions]]


def positions_in(saved: Any, lanes: int, rank: int, world: int) -> list[LanePosition]:
    if saved is None:
        return [LanePosition(lane) for lane in range(rank, lanes, world)]
    return [] if saved == DONE else [LanePosition(*each) for each in saved[0]]


def hand_over(dumps: Sequence[Any], lanes: int, world: int) -> list[list[LanePosition]]:
    """From every old rank's dump to each new rank's lanes. Rank 0 gets the lane whose turn it is, rank 1 the next."""
    positions = [each for rank, dump in enumerate(dumps) for each in positions_in(dump, lanes, rank, len(dumps))]
    positions.sort(key=lambda each: (each.given, each.lane))
    return [positions[rank::world] for rank in range(world)]


def steps_of(lengths: Sequence[float], spec: ShardSpec, owned: Sequence[Sequence[LanePosition]] = ()) -> float:
    """How many more items this rank gives, once that is evened out. `lengths` has each lane's whole length."""
    owned = owned or [positions_in(None, len(lengths), rank, spec.world) for rank in range(spec.world)]
    left = [sum(lengths[each.lane] - each.given for each in positions) for positions in owned]
    return left[spec.rank] if spec.even is None else max(left) if spec.even == "pad" else min(left)


class Turns:
    """The lanes that have not ended, in the order of their turns."""

    def __init__(self, positions: Iterable[LanePosition]) -> None:
        self._given = {each.lane: each.given for each in positions}
        self.lanes = sorted(self._given, key=self._place)

    def gave(self, lane: int) -> None:
        self.lanes.remove(lane)
        self._given[lane] += 1
        insort(self.lanes, lane, key=self._place)

    def ended(self, lane: int) -> None:
        self.lanes.remove(lane)

    def _place(self, lane: int) -> tuple[int, int]:
        return self._given[lane], lane


class LaneCursor:
    """A key is (lane, that lane's key)."""

    def __init__(self, positions: Iterable[LanePosition], cursors: Mapping[int, Cursor], *, resumed: bool) -> None:
        self._given = {each.lane: each.given for each in positions}
        self._cursors = cursors
        self._resumed = resumed

    def settle(self, keys: Sequence[tuple[int, Any]]) -> None:
        for lane, own in grouped(keys).items():
            self._cursors[lane].settle(own)
            self._given[lane] += len(own)

    def touch(self, keys: Sequence[Any]) -> None:
        """Lanes are handed over whole, so they need no horizon."""

    def dump(self) -> Any:
        positions = [LanePosition(lane, given, self._cursors[lane].dump()) for lane, given in self._given.items()]
        return dump_of(positions) if self._resumed or any(each.given or each.dump for each in positions) else None
