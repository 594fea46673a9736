"""Sources that have a length and are read by index: which indices an epoch has, for each rank and worker."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aioloader.engine.context import Context
from aioloader.engine.source import Permutable
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, End, Message, Stream, merge
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.errors import LoaderError
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Positions
from aioloader.order.identity import DRAW, Identity
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import Fold, Permutation, Selection, digest
from aioloader.order.sharding import ShardCursor, ShardDump, ShardPositions, ShardSpec, Stride

_LARGEST_PULL = 1 << 14
_PAGE = 2048
_shared_permutation = lru_cache(4)(Permutation)  # among lanes


class Indices:
    """The epoch's indices in order."""

    def __init__(self, length: int, key: int | None, start: int, cursor: Positions) -> None:
        self.cursor = cursor
        self._length = length
        self._permutation = None if key is None else Permutation(length, key)
        self._position = start

    async def pull(self, want: int) -> Message:
        start, stop = self._position, min(self._length, self._position + min(want, _LARGEST_PULL))
        if start >= stop:
            return End()
        self._position = stop
        indices = range(start, stop) if self._permutation is None else self._permutation.slice(start, stop)
        return Chunk(list(indices), indices, range(start, stop), 0)

    def close(self) -> None:
        pass


class _ShardIndices:
    """One rank's indices."""

    def __init__(self, length: int, key: int | None, spec: ShardSpec, meters: Meters, saved: Any) -> None:
        self.cursor = ShardCursor(saved)
        self._positions = ShardPositions(spec, length, self.cursor.earlier)
        self._permutation = None if key is None else _shared_permutation(length, key)
        self._meters = meters
        self._next = self.cursor.ledger.low
        self._stop = self.cursor.horizon if spec.finishing else self._positions.count
        self._dropped = 0 if spec.finishing else max(0, self._positions.own - self._positions.count)
        self._page: list[int] = []  # the indices from `_next` on

    async def pull(self, want: int) -> Message:
        start = self._next
        if start >= self._stop:
            self._meters.evened("dropped", self._dropped)
            self._dropped = 0
            return End()
        if not self._page:
            positions = self._positions.positions(start, min(self._stop, start + max(min(want, _LARGEST_PULL), _PAGE)))
            self._page = positions.tolist() if self._permutation is None else self._permutation.at(positions)
        indices, self._page = self._page[:want], self._page[want:]
        self._next += len(indices)
        self._meters.evened("padded", max(0, self._next - max(start, self._positions.own)))
        return Chunk(indices.copy(), indices, range(start, self._next), 0)

    def close(self) -> None:
        pass


class _EveryNth(Wrapper):
    """One worker's blocks of the indices."""

    def __init__(self, indices: Stream, stride: Stride) -> None:
        super().__init__(indices, indices.cursor)
        self._stride = stride
        self._sizes = stride.sizes.each()
        self._others = sum(islice(self._sizes, stride.first))  # how many come before its next own
        self._own = next(self._sizes)

    async def pull(self, want: int) -> Message:
        taken: list[Chunk] = []
        while want > 0:
            message = await self._upstream.pull(self._others or min(want, self._own))
            if not isinstance(message, Chunk):
                return merge(taken) if taken else message
            if self._others:
                self._others -= len(message)
                continue
            taken.append(message)
            want, self._own = want - len(message), self._own - len(message)
            if not self._own:
                self._others, self._own = sum(islice(self._sizes, self._stride.workers - 1)), next(self._sizes)
        return merge(taken)


def open_indices(length: int, permuted: bool, context: Context, saved: Any) -> Stream:
    if context.stride is not None:
        return _EveryNth(
            open_indices(length, permuted, dataclasses.replace(context, stride=None), saved), context.stride
        )
    key = digest("source", *context.draws) if permuted else None
    if context.spec is not None:
        return undelivered(
            _ShardIndices(length, key, context.spec, context.meters, saved), holes_in(ShardDump.of(saved).finished)
        )
    return undelivered(Indices(length, key, Ledger(saved).low, Positions(saved)), holes_in(saved))


class _Selected(Wrapper):
    """Turns an epoch's slots into indices."""

    def __init__(self, slots: Stream, selection: Selection, key: int) -> None:
        super().__init__(slots, slots.cursor)
        self._selection = selection
        self._key = key

    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        if not isinstance(message, Chunk):
            return message
        indices = self._selection.indices(message.values, self._key)
        ids: Sequence[Identity] = indices.copy()
        if self._selection.weights is not None:  # A sample that is drawn twice is augmented in two ways.
            ids = [(DRAW, index, slot) for index, slot in zip(indices, message.values, strict=True)]
        return Chunk(indices, ids, message.keys, 0)


@dataclass(frozen=True, kw_only=True)
class Indexed(Permutable):
    """A source with a `total` of samples, any of which can be read."""

    selection: Selection | None = None

    @property
    def total(self) -> int:
        raise NotImplementedError

    @property
    def count(self) -> int:
        """In an epoch."""
        if self.selection is not None and self.selection.total != (total := self.total):
            raise LoaderError(
                f"the source had {self.selection.total:,} samples when split() or shuffle(weights=) was called, and "
                f"has {total:,} now. Their choice of samples depends on that number: build the pipeline again"
            )
        return self.total if self.selection is None else self.selection.count

    def split(self, fold: Fold) -> Self:
        selection = self.selection or Selection(self.total)
        return self._selecting(dataclasses.replace(selection, folds=(*selection.folds, fold)))

    def weighted(self, weights: NDArray[np.float64]) -> Self:
        selection = self.selection or Selection(self.total)
        if len(weights) != selection.total:
            whole = ", as it was before split()" * bool(selection.folds)
            raise ValueError(
                f"there are {len(weights):,} weights, but the source has {selection.total:,} samples{whole}"
            )
        return self._selecting(dataclasses.replace(selection, weights=weights))

    def _selecting(self, selection: Selection) -> Self:
        if selection.weights is not None and selection.count and not selection.cumulative[-1]:
            raise ValueError("every sample has a weight of 0, so none can be drawn")
        return dataclasses.replace(self, selection=selection)

    def _signature(self, unit: str) -> str:
        selected = "" if self.selection is None else self.selection.signature
        return f"a {'shuffled ' * self.permuted}source of {self.total} {unit}{selected}"

    @property
    def shuffles(self) -> bool:
        return self.permuted or (self.selection is not None and self.selection.weights is not None)

    @property
    def keeps_neighbours(self) -> bool:
        return not self.permuted and self.selection is None

    def remaining(self, planned: PlannedStage, saved: Any, spec: ShardSpec) -> int | None:
        if self.length(None) is None:
            return None
        finished, horizon, earlier, _ = ShardDump.of(saved)
        return (horizon if spec.finishing else ShardPositions(spec, self.count, earlier).count) - Ledger(finished).count

    def open_indices(self, context: Context, saved: Any) -> Stream:
        """A stream with the keys and the cursor that `open` would give, which reads no sample."""
        slots = open_indices(self.count, self.permuted, context, saved)
        return slots if self.selection is None else _Selected(slots, self.selection, digest("weights", *context.draws))
