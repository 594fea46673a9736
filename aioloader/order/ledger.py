"""A set of finished positions that stays small because most of it is one run from zero."""

from collections.abc import Iterator, Sequence
from itertools import chain


class Ledger:
    """Every position below `low` is finished, `low` itself is not, and a few above it are."""

    __slots__ = ("_above", "low")

    def __init__(self, saved: Sequence[int] | None = None) -> None:
        self.low = saved[0] if saved else 0
        self._above: set[int] = set()
        position = self.low
        for gap, run in zip(saved[1::2], saved[2::2], strict=True) if saved else ():
            position += gap + run
            self._above.update(range(position - run, position))

    def add(self, positions: Sequence[int]) -> None:
        if type(positions) is range and positions.start == self.low:
            low = max(self.low, positions.stop)
        else:
            low = self.low
            self._above.update(positions)
        above = self._above
        while low in above:
            above.remove(low)
            low += 1
        self.low = low

    def merge(self, positions: Sequence[int]) -> None:
        """As `add`, for positions that may be finished already."""
        if type(positions) is range and positions.start <= self.low:
            self.add(range(self.low, positions.stop))
            self._above = {position for position in self._above if position > self.low}
        else:
            self.add([position for position in positions if position >= self.low])

    def __iter__(self) -> Iterator[int]:
        return chain(range(self.low), sorted(self._above))

    @property
    def count(self) -> int:
        return self.low + len(self._above)

    def __contains__(self, position: int) -> bool:
        return position < self.low or position in self._above

    @property
    def high(self) -> int:
        """One past the last finished position."""
        return max(self._above) + 1 if self._above else self.low

    def dump(self) -> list[int] | None:
        """`[low, gap, run, gap, run, ...]`, or None when nothing is finished."""
        saved, end = [self.low], self.low
        for position in sorted(self._above):
            if position == end:
                saved[-1] += 1
            else:
                saved += [position - end, 1]
            end = position + 1
        return saved if end else None
