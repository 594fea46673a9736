"""The measurements that have a bound in place of a peer: first batch, overlap, loop lag and memory."""

import asyncio
import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

import aioloader
from bench.contenders import contenders, pipeline_for, settings
from bench.race import isolated
from bench.workloads import SHARDS, WORKLOADS, Site, decode_member

_BUDGET = 256 * 2**20


class Quality(NamedTuple):
    name: str
    measure: str
    value: float
    target: float | None  # to stay under, unless `at_least`
    stretch: float | None
    at_least: bool = False

    def meets(self, bound: float | None) -> bool:
        return bound is not None and (self.value >= bound if self.at_least else self.value < bound)


def _waiting_share(server: Site) -> float:
    async def run() -> float:
        async with aioloader.Loader(pipeline_for(dataclasses.replace(WORKLOADS["jpeg"], batch=8), server)) as loader:
            batches = aiter(loader)
            await anext(batches)
            stepping, started = 0.0, time.perf_counter()
            while True:
                before = time.perf_counter()
                time.sleep(0.05)
                stepping += time.perf_counter() - before
                if await anext(batches, None) is None:
                    return 1 - stepping / (time.perf_counter() - started)

    return asyncio.run(run())


def overlap(server: Site) -> Iterator[Quality]:
    share = isolated(_waiting_share, server)
    yield Quality("overlap", "% of the time that a 50 ms step waits", 100 * share, 3, 1)


def _lag(workload: str, server: Site) -> float:
    lags = []

    async def tick() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - before - 0.001)

    async def run() -> None:
        async with aioloader.Loader(pipeline_for(WORKLOADS[workload], server)) as loader:
            ticker = asyncio.create_task(tick())
            for _ in range(3):
                async for _ in loader:
                    pass
            ticker.cancel()

    asyncio.run(run())
    return sorted(lags)[len(lags) * 99 // 100] / sys.getswitchinterval()


def loop_lag(server: Site) -> Iterator[Quality]:
    for workload in ("remote", "jpeg"):
        yield Quality(
            "loop lag",
            f"p99 during {workload}, in GIL switch intervals",
            isolated(_lag, workload, server),
            3,
            1,
        )


def _growth(scale: int, server: Site) -> float:
    """The peak growth of resident memory. `prefetch` is out of the way, so that `memory` is what binds."""
    large = WORKLOADS["large"]
    pipeline = pipeline_for(dataclasses.replace(large, length=scale * large.length), server)
    process = psutil.Process()
    peak = before = process.memory_info().rss
    with aioloader.Loader(pipeline, memory=_BUDGET, prefetch=1000) as loader:
        batches = iter(loader)
        for stall in itertools.chain([2.0], itertools.repeat(0.0)):
            if (batch := next(batches, None)) is None:
                break
            time.sleep(stall)
            peak = max(peak, process.memory_info().rss)
            del batch
    return float(peak - before)


def memory(server: Site) -> Iterator[Quality]:
    once, tenfold = isolated(_growth, 1, server), isolated(_growth, 10, server)
    yield Quality("memory", "growth with a stalled consumer, in budgets of 256 MiB", once / _BUDGET, 1.5, 1.2)
    yield Quality("memory", "% more with ten times the samples", 100 * (tenfold / once - 1), 10, None)


def _first_batch(workload: str, contender: str) -> list[float]:
    work = WORKLOADS[workload]
    (setting,) = settings(contender, work)
    epochs, times = contenders(work)[contender](work, "", **setting), []
    for _ in range(8):
        started = time.perf_counter()
        batches = iter(epochs())
        next(batches)
        times.append(time.perf_counter() - started)
        for _ in itertools.islice(batches, 8):
            pass
        del batches
    return times[1:]


def first_batch(server: Site) -> Iterator[Quality]:
    for workload in [name for name, work in WORKLOADS.items() if work.workers is not None]:
        times: dict[str, list[float]] = {"aioloader": [], "DataLoader": []}
        for contender in [*times] * 3:
            times[contender] += isolated(_first_batch, workload, contender)
        ours, torchs = map(statistics.median, times.values())
        measure = f"time to a later epoch's first batch, over torch's {1e3 * torchs:.1f} ms"
        yield Quality(workload, measure, ours / torchs, round(1 / 0.95, 2), None)


def _stream_cost(scale: int, server: Site) -> tuple[float, float]:
    """The peak resident memory, and the seconds, of a second epoch."""
    urls = [f"{server.url}/now/{number:02}.tar" for number in range(SHARDS)] * scale
    process, peak = psutil.Process(), 0
    with aioloader.Loader(aioloader.read(urls).map(decode_member).batch(256)) as loader:
        for _ in itertools.islice(loader, 100):
            pass
        started = time.perf_counter()
        for _ in loader:
            peak = max(peak, process.memory_info().rss)
    return peak, time.perf_counter() - started


def growth(server: Site) -> Iterator[Quality]:
    runs = [(isolated(_stream_cost, 1, server), isolated(_stream_cost, 10, server)) for _ in range(3)]
    memory, seconds = (statistics.median(tenfold[at] / once[at] for once, tenfold in runs) for at in (0, 1))
    yield Quality("growth", "% more resident memory with ten times the tar shards", 100 * (memory - 1), 10, None)
    yield Quality("growth", "time with ten times the tar shards, over ten times the time", seconds / 10, 1.2, None)


QUALITIES = {"growth": growth, "first-batch": first_batch, "overlap": overlap, "loop-lag": loop_lag, "memory": memory}
