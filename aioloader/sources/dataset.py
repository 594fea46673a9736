"""Sources that have a length and are read by index."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from aioloader.checks import attributes_of
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Chunk, End, Message, Stream, merge
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.errors import LoaderError
from aioloader.executors.job import Step
from aioloader.observe.meters import Meter, Meters
from aioloader.order.cursors import Positions
from aioloader.order.identity import DRAW, Identity, index_of
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import Fold, Permutation, Selection, digest
from aioloader.order.sharding import ShardCursor, ShardDump, ShardPositions, ShardSpec, Stride
from aioloader.pipeline import Listing
from aioloader.sources.base import Permutable, forward_epoch, show_source
from aioloader.stages.map import Map
from aioloader.storage.addresses import redact
from aioloader.tensors.samples import mean_size

_LARGEST_PULL = 1 << 14
_PAGE = 2048
_COLUMNS = (list, tuple, range, np.ndarray, torch.Tensor)
_LIST_WITHOUT_BATCH = 64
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

    indexed: ClassVar[bool] = True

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

    def remaining(self, planned: PlannedStage, saved: Any, spec: ShardSpec) -> int | None:
        if self.length(None) is None:
            return None
        finished, horizon, earlier, _ = ShardDump.of(saved)
        return (horizon if spec.finishing else ShardPositions(spec, self.count, earlier).count) - Ledger(finished).count

    def open_indices(self, context: Context, saved: Any) -> Stream:
        slots = open_indices(self.count, self.permuted, context, saved)
        return slots if self.selection is None else _Selected(slots, self.selection, digest("weights", *context.draws))


@dataclass(frozen=True, kw_only=True)
class ListSource(Indexed):
    """A list, tuple or range: indexing one cannot block or fail, so it needs no worker."""

    data: Sequence[Any]
    listing: Listing | None = field(default=None, repr=False)

    @property
    def total(self) -> int:
        return len(self.data)

    @property
    def contents(self) -> Sequence[object]:
        return list(islice(self.data, 16))

    def orders(self) -> dict[str, Any]:
        return {"": self.data}

    def length(self, upstream: Length) -> Length:
        return self.count

    def signature(self) -> str:
        files = "" if self.listing is None else f" (file list {self.listing.fingerprint})"
        return self._signature("samples") + files

    def locate(self, identity: Identity) -> tuple[str | None, int]:
        index = index_of(identity)
        if self.listing is None:
            return None, index
        return redact(self.data[index] if self.listing.classes is None else self.data[index][0]), index

    def show(self) -> str:
        return show_source(self.name, [type(self.data).__name__], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Lookup(self.open_indices(context, saved), self.data, context.meters.stage(planned.key, self.name))


class _Lookup:
    def __init__(self, indices: Stream, data: Sequence[Any], meter: Meter) -> None:
        self.cursor = indices.cursor
        self.close = indices.close
        self._indices = indices
        self._data = data
        self._meter = meter

    async def pull(self, want: int) -> Message:
        message = await self._indices.pull(want)
        if isinstance(message, Chunk):
            started = perf_counter()
            message.values = list(map(self._data.__getitem__, message.values))
            message.size = mean_size(message.values)
            self._meter.record(len(message), perf_counter() - started)
        return message


@dataclass(frozen=True, kw_only=True)
class DatasetSource(Indexed, Map):
    """A dataset: a `map` of its `__getitem__` over the indices, so it fuses with the stages after it."""

    data: Any
    size: int | None = None  # once it has been measured
    takes_turns: bool = False  # threads must not call it at once
    per_call: int | None = None  # the indices for one `__getitems__`, if not a batch's

    @classmethod
    def of(cls, data: Any, name: str, options: CheckedOptions) -> "DatasetSource":
        return cls(name=name, data=data, fn=list_getter(data) or data.__getitem__, options=options)

    @property
    def total(self) -> int:
        return len(self.data) if self.size is None else self.size

    @property
    def contents(self) -> Sequence[object]:
        return type(self.data).__name__, getattr(self.data, "_fingerprint", None), self.data  # as `datasets` has

    def orders(self) -> dict[str, Any]:
        return _orders_of(self.data, self.total)

    def measured(self) -> "DatasetSource":
        return dataclasses.replace(self, size=len(self.data))

    def length(self, upstream: Length) -> Length:
        return super().length(self.count)

    def signature(self) -> str:
        return self._signature("samples")

    def show(self) -> str:
        return show_source(self.name, [type(self.data).__name__, *self.options.show()], self.permuted)

    def set_epoch(self, epoch: int) -> None:
        forward_epoch(self.data, epoch)

    @property
    def _alone(self) -> bool:
        """One thread calls it, in order."""
        return self.takes_turns and self.options.on in (None, "thread") and self.options.concurrency in ("auto", 1)

    @property
    def fusable(self) -> bool:
        return super().fusable and list_getter(self.data) is None and not self._alone

    def step(self, planned: PlannedStage) -> Step:
        set_epoch = getattr(self.data, "set_epoch", None)
        step = super().step(planned)
        step = dataclasses.replace(step, set_epoch=set_epoch if callable(set_epoch) else None)
        step = dataclasses.replace(step, dataset=self.data if self._alone else None)
        if list_getter(self.data) is None:
            return step
        list_size = self.per_call or planned.batch_size or _LIST_WITHOUT_BATCH
        return dataclasses.replace(step, list_size=list_size, fixed_lists=False)

    def open_input(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return self.open_indices(context, saved)


def list_getter(data: Any) -> Callable[..., Any] | None:
    inner = data
    # A Subset always has `__getitems__`, but it is only a loop unless its dataset has one too.
    while isinstance(inner, Subset) and type(inner).__getitems__ is Subset.__getitems__:
        inner = inner.dataset
    found: Callable[..., Any] | None = data.__getitems__ if callable(getattr(inner, "__getitems__", None)) else None
    return found


def _orders_of(data: Any, length: int) -> dict[str, Any]:
    """What decides a dataset's order, as far as it shows without a call: the columns that are as long as it is."""
    if type(data) in _COLUMNS:
        return {"": data}
    fields: dict[Any, Any] = attributes_of(data)
    if isinstance(data, TensorDataset):
        fields = dict(enumerate(data.tensors))
    elif hasattr(fields.get("_indices"), "column"):  # Hugging Face's, after `shuffle` or `select`
        return {"": fields["_indices"].column(0).to_numpy()}
    orders = {
        f"{at}/{name}": each
        for at, part in enumerate(_parts(data))
        for name, each in _orders_of(part, len(part)).items()
    }
    columns = [each for each in fields.values() if type(each) in _COLUMNS and getattr(each, "shape", None) != ()]
    columns = [each for each in columns if len(each) == length]
    return orders | ({"": _ZippedColumns(columns)} if columns else {})


def _parts(data: Any) -> list[Any]:
    return data.datasets if isinstance(data, ConcatDataset) else [data.dataset] if isinstance(data, Subset) else []


class _ZippedColumns:
    def __init__(self, columns: list[Any]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, at: int) -> tuple[Any, ...]:
        return tuple(column[at] for column in self._columns)
