"""Each rank's share of a sequence, and the sizes of its batches.

Rank r of w gets positions r, r + w, r + 2w... Its *horizon* is how many of those it has delivered or holds in a
half-delivered block. When the world size changes, one new rank finishes each old one up to its horizon, and
what lies beyond the horizons is a new sequence, which is split in the same way.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.order.ledger import Ledger

# How one rank's or lane's samples are cut into as many batches as the longest share gives.


class BatchSizes(NamedTuple):
    """Batches are full until the last few, which share the rest evenly: one of a single sample would break BatchNorm.

    Each size follows from what is left, so a resume cuts the same batches.
    """

    size: int
    left: int = 0  # samples of this share
    longest: int = 0  # samples that the longest share has left, or 0 if the shares are not evened in this way

    @property
    def steps(self) -> int:
        return -(-self.longest // self.size)

    @property
    def possible(self) -> bool:
        return self.left >= self.steps

    @property
    def full(self) -> int:
        """How many batches come before the first that is made smaller."""
        half = -(-self.size // 2)
        if self.left > (self.steps - 1) * self.size or self.size == 1:
            return sys.maxsize
        return max(0, (self.left - self.steps * half) // (self.size - half))

    def each(self) -> Iterator[int]:
        """Without an end."""
        if (full := self.full) != sys.maxsize:
            yield from repeat(self.size, full)
            left = self.left - full * self.size
            for steps in range(self.steps - full, 0, -1):
                size = self.size if BatchSizes(self.size, left, steps * self.size).full else max(1, -(-left // steps))
                left -= size
                yield size
        yield from repeat(self.size)


# Splitting a sequence among ranks, and splitting what is left of it again.

Even = Literal["pad", "drop"] | None
Horizons = Sequence[int | None]  # for each rank; None if it has finished

DONE = "done"  # in place of the dump of a cursor that reached its end and was let go


class ShardSpec(NamedTuple):
    rank: int
    world: int
    even: Even = None
    finishing: bool = False  # it is an old rank's, and goes only as far as its horizon
    longest: int = 0  # the samples of the longest share, if every share is cut into as many batches as that

    def count(self, length: int) -> int:
        """How many of `length` this rank gets, once that is evened out."""
        if self.even is None:
            return len(range(self.rank, length, self.world))
        return length // self.world if self.even == "drop" else -(-length // self.world)


class Stride(NamedTuple):
    """Of the blocks of `sizes` that a sequence is cut into, one worker's: every nth, from its `done`th own on."""

    worker: int
    workers: int
    sizes: BatchSizes
    done: int = 0

    @property
    def first(self) -> int:
        return self.worker + self.done * self.workers


class Leftover:
    """The positions beyond `horizons`, in their order."""

    def __init__(self, horizons: Horizons) -> None:
        self._horizons = horizons
        self._array = np.array([2**62 if each is None else each for each in horizons], np.int64)
        # From each of these rows to the next, the same ranks have something left.
        self._rows = np.unique([each for each in horizons if each is not None]).astype(np.int64)
        widths = np.searchsorted(np.sort(self._array), self._rows, side="right")
        self._firsts = np.concatenate([[0], np.cumsum(np.diff(self._rows) * widths[:-1])]).astype(np.int64)

    def length(self, whole: int) -> int:
        world = len(self._horizons)
        return sum(len(range(rank, whole, world)[at:]) for rank, at in enumerate(self._horizons) if at is not None)

    def locate(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the leftovers of these numbers were."""
        bands, found = np.searchsorted(self._firsts, numbers, side="right") - 1, np.empty_like(numbers)
        for band in np.unique(bands):
            ranks, among = np.flatnonzero(self._array <= self._rows[band]), bands == band
            rows, columns = np.divmod(numbers[among] - self._firsts[band], len(ranks))
            found[among] = (rows + self._rows[band]) * len(self._horizons) + ranks[columns]
        return found


class ShardPositions:
    """One rank's positions in the source, after any number of earlier world sizes."""

    def __init__(self, spec: ShardSpec, length: int, earlier: Sequence[Horizons]) -> None:
        self._spec = spec
        self._layers = [Leftover(horizons) for horizons in earlier]
        for layer in self._layers:
            length = layer.length(length)
        self.left = length  # for all ranks together
        self.count = spec.count(length)
        self.own = spec._replace(even=None).count(length)

    def positions(self, start: int, stop: int) -> NDArray[np.int64]:
        numbers = (np.arange(start, stop, dtype=np.int64) * self._spec.world + self._spec.rank) % max(1, self.left)
        for layer in reversed(self._layers):
            numbers = layer.locate(numbers)
        return numbers


class ShardDump(NamedTuple):
    """The saved form of a `ShardCursor`."""

    finished: Sequence[int] | None = None  # a ledger's dump
    horizon: int = 0
    earlier: Sequence[Horizons] = ()  # for each earlier world size of this epoch
    stream: Any = None  # of an iterable: the dump of the whole stream's own cursor

    @classmethod
    def of(cls, saved: Any) -> "ShardDump":
        return cls(*saved or ())


class ShardCursor:
    """The cursor of a sharded source. A key counts this rank's own samples."""

    def __init__(self, saved: Any) -> None:
        finished, self.horizon, self.earlier, _ = ShardDump.of(saved)
        self.ledger = Ledger(finished)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)

    def touch(self, keys: Sequence[int]) -> None:
        self.horizon = max(self.horizon, max(keys, default=-1) + 1)

    def dump(self) -> Any:
        horizon = max(self.horizon, self.ledger.high)
        return [self.ledger.dump(), horizon, self.earlier] if horizon or self.earlier else None

    @staticmethod
    def reshard(dumps: Sequence[Any], stream: Any = None) -> Any:
        horizons = [None if dump == DONE else ShardDump.of(dump).horizon for dump in dumps]
        earlier = next((ShardDump.of(dump).earlier for dump in dumps if dump and dump != DONE), ())
        return list(ShardDump(earlier=[*earlier, horizons], stream=stream))
