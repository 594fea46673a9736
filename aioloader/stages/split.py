"""`split`: a source that knows its samples' positions splits itself, and any other is followed by this filter."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import msgpack
import numpy as np
import torch

from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import source_of
from aioloader.engine.stage import Stage, Traits
from aioloader.executors.job import FinalError
from aioloader.order.permutation import Fold, digest, show_folds
from aioloader.stages.map import Map
from aioloader.stages.sliding import check_order
from aioloader.stages.take import Take
from aioloader.tensors.codec import dumps


def folds_of(fractions: Iterable[float], seed: int) -> list[Fold]:
    shares = list(map(float, fractions)) if isinstance(fractions, Iterable) else []
    if not (all(share >= 0 for share in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(f"split() takes fractions that add up to 1, such as [0.9, 0.1], not {fractions!r}")
    edges = [0.0, *accumulate(shares)]
    return [Fold(seed, low / edges[-1], high / edges[-1]) for low, high in pairwise(edges)]


def split_stages(stages: Sequence[Stage], fold: Fold, key: Callable[[Any], Any] | None = None) -> list[Stage]:
    for stage in stages:
        if isinstance(stage, Take):
            raise ValueError(f"each part would have its own {stage.show()}: write split() before it")
    first, rest = source_of(stages), stages[1:]
    if (split := first.split(fold) if key is None else None) is not None:
        check_order([split, *rest])
        return [split, *rest]
    test = _InFold(fold, sum(isinstance(stage, SplitFilter) for stage in stages), key)
    sift = SplitFilter(
        name="split", fn=test, options=CheckedOptions(), kind="filter", fold=fold, by_key=key is not None
    )
    check_order(made := [first, sift, *rest] if key is None else [*stages, sift])
    return made


@dataclass(frozen=True, kw_only=True)
class SplitFilter(Map):
    fold: Fold
    by_key: bool

    @property
    def traits(self) -> Traits:
        return super().traits._replace(scatters=not self.by_key)

    def signature(self) -> str:
        return "filter" + show_folds([self.fold])

    def fuses_with(self, following: Stage) -> bool:
        return False  # A cache looks samples up between the two.

    def show(self) -> str:
        return f"split({self.fold.low:g} to {self.fold.high:g})"


def _canonical(value: Any) -> Any:
    """The same for values that are equal, such as 7, 7.0 and `np.int64(7)`, or dicts in another order."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and not value.ndim:
        value = value.item()
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer() and abs(value) < 2**63):
        return int(value)
    if isinstance(value, Mapping):
        return [[_canonical(key), _canonical(value[key])] for key in sorted(value, key=str)]
    return list(map(_canonical, value)) if isinstance(value, list | tuple) else value


@dataclass
class _InFold:
    """It goes by content, because an iterable may give its samples in another order each time."""

    fold: Fold
    depth: int
    key: Callable[[Any], Any] | None

    def __call__(self, sample: Any) -> bool:
        content = self._content(_canonical(sample)) if self.key is None else dumps(_canonical(self.key(sample)))
        seed, low, high = self.fold
        return low <= digest("split", seed, self.depth, content) % 2**52 / 2**52 < high

    def _content(self, sample: Any) -> bytes:
        try:
            plain: bytes = msgpack.packb(sample)
        except TypeError as error:
            raise FinalError(
                f"split() tells an iterable's samples apart by content, but these hold more than numbers and text "
                f"({error}), and one that is augmented would change parts. Pass key=, such as split(..., "
                "key=lambda sample: sample['id']), or key=lambda sample: sample if the samples never change"
            ) from None
        return plain
