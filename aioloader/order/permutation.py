"""Permutations that are computed, not stored.

Saved states depend on these orders, so they use integer arithmetic of our own and no NumPy generator.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.order.columns import Indices, array_of

# A Feistel network over few bits is visibly uneven, so short orders come from sorting hashes instead.
_SORTED_UP_TO = 1 << 16
_ROUNDS = 6
_PAGE = 1 << 13


def digest(*parts: object) -> int:
    """128 bits fixed by `parts`: integers, strings and tuples of them. Neighbours share nothing."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest(), "little")


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser: a bijection on 64-bit words."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def uniform(seed: int, start: int, stop: int) -> NDArray[np.float64]:
    """A slice of an endless sequence of numbers between 0 and 1, fixed by `seed`."""
    return uniform_at(seed, np.arange(start, stop, dtype=np.int64))


def uniform_at(seed: int, positions: NDArray[np.int64]) -> NDArray[np.float64]:
    words = _mix(_mix(positions.astype(np.uint64) + np.uint64(seed % 2**64)) ^ np.uint64(seed >> 64))
    return ((words >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


class Permutation:
    """A bijection on `range(length)`, fixed by `seed`. Any slice costs only its own length."""

    def __init__(self, length: int, seed: int) -> None:
        self._length = length
        self._round_keys = [np.uint64(digest(seed, round_) % 2**64) for round_ in range(_ROUNDS)]
        self._page_start = 0
        self._page: NDArray[np.int64] = np.empty(0, np.int64)
        self._tables: list[NDArray[np.uint64]] = []  # each round's hash of every half, if they are few
        if length <= _SORTED_UP_TO:
            hashes = _mix(_mix(np.arange(length, dtype=np.uint64) + self._round_keys[0]) ^ self._round_keys[1])
            self._page = np.argsort(hashes)
        elif (halves := 1 << -(-(length - 1).bit_length() // 2)) <= _PAGE:
            self._tables = [_mix(np.arange(halves, dtype=np.uint64) + key) for key in self._round_keys]

    def slice(self, start: int, stop: int) -> list[int]:
        """The values at positions `start` to `stop`."""
        if start < self._page_start or stop > self._page_start + len(self._page):
            self._page_start = start
            self._page = self._values(np.arange(start, min(self._length, max(stop, start + _PAGE))))
        found: list[int] = self._page[start - self._page_start : stop - self._page_start].tolist()
        return found

    def at(self, positions: NDArray[np.int64]) -> list[int]:
        found: list[int] = self._values(positions).tolist()
        return found

    def whole(self) -> NDArray[np.int64]:
        return self._values(np.arange(self._length))

    def _values(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._length <= _SORTED_UP_TO:
            return self._page[positions]
        # The network permutes the next power of two; applying it again leads back into the range.
        values = self._feistel(positions.astype(np.uint64))
        outside = np.flatnonzero(values >= self._length)
        while outside.size:
            values[outside] = self._feistel(values[outside])
            outside = outside[values[outside] >= self._length]
        return values.view(np.int64)

    def _feistel(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = (self._length - 1).bit_length()
        left_bits, right_bits = bits // 2, bits - bits // 2
        left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
        for at, round_key in enumerate(self._round_keys):
            mixed = self._tables[at].take(right.view(np.int64)) if self._tables else _mix(right + round_key)
            left, right = right, (left ^ mixed) & np.uint64((1 << left_bits) - 1)
            left_bits, right_bits = right_bits, left_bits
        joined: NDArray[np.uint64] = (left << np.uint64(right_bits)) | right
        return joined


# Which of a source's samples an epoch has, after `split` and `shuffle(weights=)`. Saved states depend on it.


class Fold(NamedTuple):
    """One result of `split`: of all samples in a random order, those from the fraction `low` up to `high`."""

    seed: int
    low: float
    high: float


def show_folds(folds: Sequence[Fold]) -> str:
    return "".join(f", split from {low:.9g} to {high:.9g} with seed {seed}" for seed, low, high in folds)


def in_folds(folds: Sequence[Fold], file: object, numbers: Indices) -> NDArray[np.int64]:
    """Those of a file's record numbers that all `folds` hold, for when it is not known how many there are."""
    kept = array_of(numbers)
    for depth, (seed, low, high) in enumerate(folds):
        drawn = uniform_at(digest("split", seed, depth, file), kept)
        kept = kept[(low <= drawn) & (drawn < high)]
    return kept


@dataclass(frozen=True, eq=False)
class Selection:
    """For an indexed source of `total` samples. It turns the `count` slots of an epoch into indices."""

    total: int
    folds: tuple[Fold, ...] = ()  # each of the one before
    weights: NDArray[np.float64] | None = field(default=None, repr=False)  # for all `total` samples

    @cached_property
    def _subsets(self) -> list[tuple[Permutation, range]]:
        subsets, count = [], self.total
        for depth, (seed, low, high) in enumerate(self.folds):
            positions = range(round(low * count), round(high * count))
            subsets.append((Permutation(count, digest("split", seed, depth)), positions))
            count = len(positions)
        return subsets

    @property
    def count(self) -> int:
        return len(self._subsets[-1][1]) if self.folds else self.total

    @cached_property
    def cumulative(self) -> NDArray[np.float64]:
        assert self.weights is not None
        return np.cumsum(self.weights[self._in_source(np.arange(self.count))] if self.folds else self.weights)

    @cached_property
    def signature(self) -> str:
        weights = None if self.weights is None else hashlib.blake2b(self.weights.data, digest_size=4).hexdigest()
        return show_folds(self.folds) + f", drawn by weights {weights}" * bool(weights)

    def indices(self, slots: Sequence[int], key: int) -> list[int]:
        """`key` seeds the draws by weight."""
        positions = np.asarray(slots, np.int64)
        if self.weights is not None:
            positions = np.searchsorted(self.cumulative, uniform_at(key, positions) * self.cumulative[-1])
        found: list[int] = self._in_source(positions).tolist()
        return found

    def _in_source(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        for permutation, kept in reversed(self._subsets):
            positions = permutation._values(positions + kept.start)
        return positions
