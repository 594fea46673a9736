"""The user's lists and datasets as sources."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from aioloader.checks import attributes_of
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import has_set_epoch, show_source
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Chunk, Message, Stream
from aioloader.executors.job import Step
from aioloader.observe.meters import Meter
from aioloader.order.identity import Identity, index_of
from aioloader.sources.indexed import Indexed
from aioloader.stages.map import Map
from aioloader.storage.addresses import redact
from aioloader.tensors.samples import mean_size

_COLUMNS = (list, tuple, range, np.ndarray, torch.Tensor)
_LIST_WITHOUT_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class ListSource(Indexed):
    """A list, tuple or range: indexing one cannot block or fail, so it needs no worker."""

    data: Sequence[Any]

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
        files = "" if self.listing is None else f" (file list {self.listing.digest})"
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
        self._are_indices = type(data) is range and data == range(len(data))  # Indexing a range is slow.
        self._meter = meter

    async def pull(self, want: int) -> Message:
        message = await self._indices.pull(want)
        if isinstance(message, Chunk):
            started = perf_counter()
            if not self._are_indices:
                message.values = list(map(self._data.__getitem__, message.values))
            message.size = mean_size(message.values)
            self._meter.record(len(message), perf_counter() - started)
        return message


@dataclass(frozen=True, kw_only=True)
class DatasetSource(Indexed, Map):
    """A dataset: a `map` of its `__getitem__` over the indices, so it fuses with the stages after it."""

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
        return Map.length(self, self.count)

    def signature(self) -> str:
        return self._signature("samples")

    def show(self) -> str:
        return show_source(self.name, [type(self.data).__name__, *self.options.show()], self.permuted)

    @property
    def _alone(self) -> bool:
        """One thread calls it, in order."""
        return self.takes_turns and self.options.on in (None, "thread") and self.options.concurrency in ("auto", 1)

    @property
    def fusable(self) -> bool:
        return super().fusable and list_getter(self.data) is None and not self._alone

    def step(self, planned: PlannedStage) -> Step:
        set_epoch = self.data.set_epoch if has_set_epoch(self.data) else None
        step = dataclasses.replace(
            super().step(planned), set_epoch=set_epoch, dataset=self.data if self._alone else None
        )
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
