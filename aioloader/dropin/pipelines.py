"""The engine's pipelines for a `DataLoader` that does not call its dataset on the consumer's thread.

Whole batches are made by a `Fetcher`, in a worker process or on a thread. Without workers, a dataset that is async
or has a timeout is called sample by sample, by the engine's own stages.

Each sync stage says on="thread": as under torch, it draws from this process's generators and must not be moved.
"""

from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader.dropin.batches import STAGE, BatchRequest, BatchResult, FetchOptions
from aioloader.dropin.resumable import ResumableFetcher
from aioloader.dropin.stages import InWorkers, Regroup, RequestQueue, RequestSource
from aioloader.dropin.tracked import Tracked
from aioloader.dropin.workers import TorchWorker
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stream import Chunk
from aioloader.errors import StateError
from aioloader.order.identity import name_of
from aioloader.pipeline import Pipeline
from aioloader.sources.source import source
from aioloader.stages.batch import Batch
from aioloader.stages.device import open_transfer
from aioloader.stages.map import Map
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import Transfer

Results = Pipeline[BatchResult]


def in_workers(requests: RequestQueue, workers: Sequence[TorchWorker], at_once: int) -> Results:
    stage = InWorkers(name=STAGE, workers=workers, at_once=at_once)
    return Pipeline((RequestSource(name="sampler", requests=requests), stage))


def in_thread(requests: RequestQueue, fetcher: ResumableFetcher) -> Results:
    sampler: Pipeline[BatchRequest] = Pipeline((RequestSource(name="sampler", requests=requests),))
    return sampler.map(fetcher.load, on="thread", concurrency=1, name=STAGE)


def indexed_samples(requests: RequestQueue, options: FetchOptions, pool: BufferPool) -> Results:
    def collate(group: tuple[BatchResult, Chunk]) -> BatchResult:
        result, samples = group
        if result.skips and not samples:
            return result
        return options.collate(result, samples.values, list(map(name_of, samples.ids)), pool)

    opened: deque[BatchRequest] = deque()
    run = (
        CheckedOptions(policy=options.policy)
        if options.is_async
        else CheckedOptions("thread", 1, policy=options.policy)
    )
    stages = (
        RequestSource(name="sampler", requests=requests, opened=opened),
        Map(name=STAGE, fn=options.dataset.__getitem__, options=run, torch_draws=not options.is_async),
        Regroup(name="", opened=opened),
    )
    return Pipeline(stages).map(collate, on="thread", concurrency=1, name="collate")


def iterable_samples(data: Any, options: FetchOptions, pool: BufferPool) -> Results:
    """`data` is the dataset, or a `Tracked` one. It needs no requests."""

    def collate(samples: list[Any]) -> BatchResult:
        result = BatchResult(BatchRequest(0, 0, []))
        if isinstance(data, Tracked):
            samples, result.position = [sample for sample, _ in samples], samples[-1][1]
            if isinstance(result.position, StateError):
                raise StateError(*result.position.args)  # A new one: the engine keeps the other, and so its frames.
        return options.collate(result, samples, range(len(samples)), pool)

    # As with torch, each epoch iterates anew, so what was read ahead is no loss to warn of.
    live = None if data is options.dataset and isinstance(data, Iterator | AsyncIterator) else False
    samples = source(data, live=live, on=None if options.is_async else "thread", name=STAGE, **vars(options.policy))
    size, drop_last = options.batch_size, options.drop_last
    return samples._then(
        Batch(name="collate", size=size, drop_last=drop_last, collate=collate, max_wait=None, in_threads=True)
    )


def pin(result: BatchResult) -> BatchResult:
    result.batch = pin_memory(result.batch)  # type: ignore[no-untyped-call]
    return result


def _send(result: BatchResult, transfer: Transfer) -> BatchResult:
    if result.has_batch:
        result.batch = transfer(result.batch)
    return result


def with_transfer(results: Results, device: torch.device | None, *, pins: bool) -> Results:
    if device is not None and device.type == "cuda":  # It pins too. The consumer copies to any other device.
        return results.map(_send, setup=partial(open_transfer, device), on="thread", concurrency=1, name="device")
    return results.map(pin, on="thread", concurrency=1, name="pin_memory") if pins else results
