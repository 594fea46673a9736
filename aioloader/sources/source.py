"""`source`: telling what kind of data was given, and the function that gives data for each epoch."""

import asyncio
import dataclasses
import os
import sys
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar, Unpack, overload

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from aioloader.checks import is_async, name_for
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions, RunOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.source import Source, show_source
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.engine.thread import Latest
from aioloader.errors import LoaderError
from aioloader.executors.job import Step
from aioloader.order.cursors import Positions
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.sharding import ShardSpec
from aioloader.pipeline import NEEDS_WINDOW, Pipeline
from aioloader.sources.dataset import DatasetSource, ListSource
from aioloader.sources.frames import FrameSource, is_frame
from aioloader.sources.indexed import Indices
from aioloader.sources.iterable.resume import is_iterator
from aioloader.sources.iterable.source import IterableSource, reshard_iterable

T = TypeVar("T", covariant=True)


class _ByIndex(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class _HasColumns(Protocol):
    """A DataFrame, whose samples are not what its own indexing or iteration gives."""

    @property
    def columns(self) -> object: ...


class _Options(RunOptions, total=False):
    live: bool | None
    name: str | None


_Stream: TypeAlias = Iterable[T] | AsyncIterable[T] | asyncio.Queue[T]


@overload
def source(data: _HasColumns, **options: Unpack[_Options]) -> Pipeline[Any]: ...
@overload
def source(data: _ByIndex[Coroutine[Any, Any, T]], **options: Unpack[_Options]) -> Pipeline[T]: ...
@overload
def source(data: _ByIndex[T], **options: Unpack[_Options]) -> Pipeline[T]: ...
@overload
def source(data: Dataset[T] | _Stream[T], **options: Unpack[_Options]) -> Pipeline[T]: ...
@overload
def source(
    data: Callable[[int], Sequence[T] | Iterator[T] | AsyncIterable[T]], **options: Unpack[_Options]
) -> Pipeline[T]: ...
@overload
def source(data: Any, **options: Unpack[_Options]) -> Pipeline[Any]: ...
def source(data: Any, *, live: bool | None = None, name: str | None = None, **run: Unpack[RunOptions]) -> Pipeline[Any]:
    """Starts a pipeline from a dataset, a DataFrame, an `asyncio.Queue`, an iterable (sync or async),
    or a function that takes the epoch and returns one of these.

    `live=True` is for one stream that is never rewound or replayed, such as a websocket: a new iteration goes on
    with what was read ahead, and a resume discards nothing. `live=False` says that the iterable starts again each
    time. By default, queues and iterators go on and other iterables start again.
    """
    if not isinstance(live, bool | None):
        raise TypeError(f"live must be True, False or None, not {live!r}")
    stage = _source_for(data, name, CheckedOptions.of(run))
    if isinstance(stage, IterableSource):
        stage = dataclasses.replace(stage, declared_live=live)
        stage.check()
    elif live:
        raise ValueError(
            f"live=True is for one stream, such as a websocket or an iterator, not a {type(data).__name__}"
        )
    return Pipeline((stage,))


def _source_for(data: Any, name: str | None, options: CheckedOptions) -> Source:
    if isinstance(data, Pipeline):
        raise TypeError("source() takes samples, and this is a Pipeline already: pass it to Loader as it is")
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(
            f"source() takes samples, and {data!r} would be read letter by letter. "
            "For the records in files use aioloader.read(...); for whole files, aioloader.files(...).fetch()"
        )
    if not isinstance(data, IterableDataset):
        if is_frame(data):
            return FrameSource.of(data, name or "source", options)
        if type(data) in (list, tuple, range) and options.setup is None:
            options.executor(is_async=False)
            return ListSource(name=name or "source", data=data)
        if hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__"):
            if isinstance(data, Mapping) and data and 0 not in data:
                raise TypeError("source() reads by index 0, 1, 2...: for a dict, pass list(data.items())")
            indexed = DatasetSource.of(data, name or "source", options)
            options.executor(is_async=is_async(indexed.fn))
            return dataclasses.replace(indexed, takes_turns=not (is_async(indexed.fn) or _only_stores(data)))
    if isinstance(data, asyncio.Queue | Iterable) or hasattr(type(data), "__aiter__"):
        return IterableSource(name=name or "source", data=data, options=options)
    if callable(data):
        return PerEpoch(name=name or getattr(data, "__name__", "source"), make=data, options=options)
    raise TypeError(
        f"source() cannot read a {type(data).__name__}: give it something with __len__ and __getitem__, an "
        "iterable, an async iterable, an asyncio.Queue, or a function from the epoch to one of these"
    )


def _only_stores(data: Any) -> bool:
    """Whether it is a list, an array or a table, whose reading changes nothing."""
    getter = type(data).__getitem__
    if getter is Subset.__getitem__:
        return _only_stores(data.dataset)
    if getter is ConcatDataset.__getitem__:
        return all(map(_only_stores, data.datasets))
    table = getattr(sys.modules.get("datasets"), "Dataset", list)  # It is slow to import, so it is only looked up.
    kinds = (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, TensorDataset, table)
    return any(getter is kind.__getitem__ for kind in kinds)


@dataclass(frozen=True, kw_only=True)
class PerEpoch(Source):
    make: Callable[[int], Any]
    options: CheckedOptions
    permutes: bool = False
    must_permute: bool = False

    @property
    def contents(self) -> Sequence[object]:
        return name_for(self.make, None), getattr(self.make, "args", ())

    def signature(self) -> str:
        return f"a {'shuffled ' * self.permutes}function as its source"

    def show(self) -> str:
        return show_source(self.name, ["epoch", *self.options.show()], self.permutes)

    @property
    def shuffles(self) -> bool:
        return self.permutes

    def shuffled(self, *, must: bool) -> "PerEpoch":
        return dataclasses.replace(self, permutes=True, must_permute=self.must_permute or must)

    def in_worker(self) -> Self:
        self.options.check_movable(self.name)
        return super().in_worker()

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return reshard_iterable(dumps)  # which is right for a dataset too

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Deferred(self, planned, context, saved)

    def resolve(self, epoch: int, data: Any) -> Source:
        source = _source_for(data, self.name, self.options)
        if isinstance(source, PerEpoch):
            raise TypeError("a source's function must return data, not another function")
        source.set_epoch(epoch)
        if isinstance(source, IterableSource):
            source.check()
            if self.must_permute:
                raise ValueError(NEEDS_WINDOW)
            return dataclasses.replace(source, fresh=True)
        return (source.shuffled(must=False) if self.permutes else None) or source


def _make(stage: PerEpoch, epoch: int) -> Source:
    return stage.resolve(epoch, stage.make(epoch))


async def _make_async(stage: PerEpoch, epoch: int) -> Source:
    data = stage.make(epoch)
    return stage.resolve(epoch, data if hasattr(data, "__aiter__") else await data)


class _Epoch(Indices):
    """The one input of the call that makes the data."""

    def __init__(self, epoch: int) -> None:
        super().__init__(epoch + 1, None, epoch, Positions(None))


class _Deferred:
    """Calls the function as any other user code is called, then reads what it returned."""

    def __init__(self, stage: PerEpoch, planned: PlannedStage, context: Context, saved: Any) -> None:
        self._planned = planned
        self._context = context
        self._saved = saved
        self._opened: Stream | None = None
        self._suspect = False  # it is last epoch's iterator, and has given nothing yet
        waits = is_async(stage.make)
        step = Step(f"{stage.name}(epoch)", -1, partial(_make_async if waits else _make, stage), is_async=waits)
        on = stage.options.on if waits and stage.options.on == "background" else None
        pool = pool_for(context, (planned.key, "function"), [step], [CheckedOptions(on, 1)])
        self._stream: Stream = ParallelMap(context, _Epoch(context.data_epoch), pool, ordered=True)

    @property
    def cursor(self) -> "_Deferred":
        return self

    def settle(self, keys: Any) -> None:
        self._stream.cursor.settle(keys)

    def touch(self, keys: Any) -> None:
        self._stream.cursor.touch(keys)

    def dump(self) -> Any:
        return self._saved if self._opened is None else self._opened.cursor.dump()

    async def pull(self, want: int) -> Message:
        if self._opened is None:
            source = await (self._source_of_lane() if self._context.lanes else self._source())
            self._stream.close()
            if not isinstance(source, Source):
                return source
            planned = dataclasses.replace(self._planned, stage=source)
            self._stream = self._opened = planned.open(self._context, self._saved)
        message = await self._opened.pull(want)
        if self._suspect and isinstance(message, End) and not message.error:
            return End(LoaderError("the source's function returned a used-up iterator: make a new one"))
        self._suspect = False
        return message

    def close(self) -> None:
        self._stream.close()

    async def _source(self) -> Source | Message:
        made = await self._stream.pull(1)
        if not isinstance(made, Chunk):
            return made
        context = self._context
        source: Source = await context.in_thread(made.values[0].measured, "in the source's __len__")
        data, latest = source.data, context.engine.resource((self._planned.key, "data"), Latest)
        if latest.value is not data:
            context.engine.discard(self._planned.key)  # the workers of the previous epoch's data
        elif is_iterator(data) and context.lanes:
            return End(LoaderError("the source's function gave two lanes the same iterator: make a new one each time"))
        self._suspect = latest.value is data and is_iterator(data) and self._saved is None and not context.resharded
        latest.value = data
        if isinstance(source, ListSource):
            context.compare_first(self._planned.draws_by, source.name, Fingerprint.of(source.data), is_list=True)
        return source

    async def _source_of_lane(self) -> Source | Message:
        """Lanes share an epoch's dataset and its workers. Each needs an iterable of its own."""
        context = self._context
        shared = context.engine.resource((self._planned.key, "lanes"), _SharedByLanes)
        async with shared.lock:
            if shared.value is not None and shared.value[0] == context.data_epoch:
                found: Source = shared.value[1]
                return found
            source = await self._source()
            if isinstance(source, Source) and not isinstance(source, IterableSource):
                shared.value = (context.data_epoch, source)
            return source


class _SharedByLanes(Latest):
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
