"""Which of a source's samples an epoch has, after `split` and `shuffle(weights=)`. Saved states depend on it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.order.permutation import Permutation, digest, uniform_at


class Fold(NamedTuple):
    """One result of `split`: of all samples in a random order, those from the fraction `low` up to `high`."""

    seed: int
    low: float
    high: float


def show_folds(folds: Sequence[Fold]) -> str:
    return "".join(f", split from {low:.9g} to {high:.9g} with seed {seed}" for seed, low, high in folds)


def in_folds(folds: Sequence[Fold], file: object, numbers: Sequence[int]) -> list[int]:
    """Those of a file's record numbers that all `folds` hold, for when it is not known how many there are."""
    kept = np.asarray(numbers, np.int64)
    for depth, (seed, low, high) in enumerate(folds):
        drawn = uniform_at(digest("split", seed, depth, file), kept)
        kept = kept[(low <= drawn) & (drawn < high)]
    found: list[int] = kept.tolist()
    return found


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
            positions = np.array(permutation.at(positions + kept.start), np.int64)
        return positions
