"""The pipeline that turns a `DataLoader`'s orders into batches, for each way of running one."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader.dropin.fetcher import STAGE
from aioloader.dropin.lanes import TorchWorker
from aioloader.dropin.orders import BatchRequest, BatchResult, Recipe
from aioloader.dropin.places import AsyncPlaced, Place, SyncPlaced
from aioloader.dropin.reader import Reader
from aioloader.dropin.stages import FromOrders, InLanes, Orders, Regroup
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stream import Chunk
from aioloader.errors import StateError
from aioloader.loader import Loader
from aioloader.observe.meters import Meters
from aioloader.order.identity import name_of
from aioloader.pipeline import Pipeline
from aioloader.sources.source import source
from aioloader.stages.device import open_transfer
from aioloader.stages.map import Map
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import Transfer

_UNBOUNDED = 1 << 60  # torch's `prefetch_factor` bounds read-ahead


def in_workers(orders: Orders, lanes: Sequence[TorchWorker], outstanding: int) -> Pipeline[BatchResult]:
    return Pipeline(
        (FromOrders(name="sampler", orders=orders), InLanes(name=STAGE, lanes=lanes, outstanding=outstanding))
    )


def in_a_thread(orders: Orders, reader: Reader, place: Place | None) -> Pipeline[BatchResult]:
    started = False

    def load(order: BatchRequest) -> BatchResult:
        nonlocal started
        if not started:
            started = True
            reader.restart(order.epoch, place)
        return reader.load(order)

    return Pipeline((FromOrders(name="sampler", orders=orders),)).map(load, concurrency=1, name=STAGE)


def sample_by_sample(orders: Orders, recipe: Recipe, pool: BufferPool) -> Pipeline[BatchResult]:
    """In this process, for a dataset that is async or has a timeout: the engine makes each call."""
    opened: deque[BatchRequest] = deque()
    options = CheckedOptions(concurrency="auto" if recipe.is_async else 1, policy=recipe.policy)
    fetching = Map(name=STAGE, fn=recipe.dataset.__getitem__, options=options)
    stages = (
        FromOrders(name="sampler", orders=orders, opened=opened),
        fetching,
        Regroup(name="", opened=opened),
    )
    return Pipeline(stages).map(partial(_collate_group, recipe, pool), concurrency=1, name="collate")


def streamed(recipe: Recipe, pool: BufferPool, start: Place | None, *, placed: bool) -> Pipeline[BatchResult]:
    """As `sample_by_sample`, for an iterable dataset. It needs no orders. `placed`: each batch tells its place."""
    policy, dataset, size = recipe.policy, recipe.dataset, recipe.batch_size
    if placed:
        kind = AsyncPlaced if recipe.is_async else SyncPlaced
        dataset = kind(dataset, size, start, recipe.snapshot_every, strict=recipe.strict)

    def collate(samples: list[Any]) -> BatchResult:
        loaded = BatchResult(BatchRequest(0, 0, []))
        if placed:
            samples, loaded.place = [sample for sample, _ in samples], samples[-1][1]
            if isinstance(loaded.place, StateError):
                raise StateError(*loaded.place.args)  # A new one: the engine keeps the other, and so its frames.
        return _collate_group(recipe, pool, (loaded, 0, Chunk(samples, range(len(samples)), (), 0)))

    data = source(dataset, timeout=policy.timeout, retries=policy.retries, errors=policy.errors, name=STAGE)
    return data.batch(size, drop_last=recipe.drop_last, collate=collate)


def _collate_group(recipe: Recipe, pool: BufferPool, members: tuple[BatchResult, int, Chunk]) -> BatchResult:
    loaded, number, group = members
    if group or not loaded.skips:
        samples = group.values if recipe.batched else group.values[0]
        loaded.batch = recipe.collate(samples, list(map(name_of, group.ids)), number, pool)
        loaded.has_batch, loaded.count = True, len(group)
    return loaded


def pin(loaded: BatchResult) -> BatchResult:
    loaded.batch = pin_memory(loaded.batch)  # type: ignore[no-untyped-call]
    return loaded


def send(loaded: BatchResult, transfer: Transfer) -> BatchResult:
    if loaded.has_batch:
        loaded.batch = transfer(loaded.batch)
    return loaded


class EngineLoader(Loader[BatchResult]):
    """A loader that counts into its `DataLoader`'s meters."""

    def __init__(
        self,
        pipeline: Pipeline[BatchResult],
        meters: Meters,
        *,
        pins: bool,
        device: torch.device | None,
        on_skip: Callable[[Any], object],
        **options: Any,
    ) -> None:
        if device is not None and device.type == "cuda":  # It pins too. The consumer copies to any other device.
            pipeline = pipeline.map(send, setup=partial(open_transfer, device), concurrency=1, name="device")
        elif pins:
            pipeline = pipeline.map(pin, concurrency=1, name="pin_memory")
        super().__init__(pipeline, memory=_UNBOUNDED, on_skip=on_skip, **options)
        self._meters = meters
