"""The workload large to a CUDA device: alone, beside a compute kernel, and against torch's `pin_memory`."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import aioloader
from bench.contenders import dataset_for, pipeline_for
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import WORKLOADS, Site

_WORK = WORKLOADS["large"]
_BATCHES = _WORK.length // _WORK.batch


def _seconds(batches: Iterable[Any], step: Callable[[Any], object]) -> float:
    """The median of five epochs, after one to warm up."""
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for batch in batches:
            step(batch)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _ours(site: Site) -> tuple[float, float, float, float]:
    """An epoch of bare pinned copies, of our copies, and of all our work, and what that adds to a longer step."""
    pinned = torch.ones(_WORK.batch, 3, 224, 224).pin_memory()
    target, matrix = torch.empty_like(pinned, device="cuda"), torch.ones(4096, 4096, device="cuda")
    bare = _seconds(range(_BATCHES), lambda _: target.copy_(pinned, non_blocking=True))
    product = _seconds(range(_BATCHES), lambda _: matrix @ matrix)
    with aioloader.Loader(aioloader.source([pinned] * _BATCHES), device="cuda") as loader:
        copies = _seconds(loader, lambda _: None)
    with aioloader.Loader(pipeline_for(_WORK, site), device="cuda") as loader:
        alone = _seconds(loader, lambda _: None)

    def step(_: object) -> None:
        for _ in range(int(2 * alone / product) + 1):
            matrix @ matrix

    # One unbroken stream, because no step can hide the wait for an epoch's first batch.
    with aioloader.Loader(pipeline_for(_WORK, site).repeat(), device="cuda") as loader:
        batches = iter(loader)
        beside = _seconds(range(_BATCHES), lambda _: step(next(batches)))
    return bare, copies, alone, beside - _seconds(range(_BATCHES), step)


def _torchs(site: Site, workers: int) -> float:
    loader = torch.utils.data.DataLoader(
        dataset_for(_WORK, site), _WORK.batch, num_workers=workers, pin_memory=True, persistent_workers=workers > 0
    )
    return _seconds(loader, lambda batch: [each.to("cuda", non_blocking=True) for each in batch])


def gpu(site: Site) -> Iterator[Quality]:
    if not torch.cuda.is_available():
        print("gpu: skipped, as there is no CUDA device", file=sys.stderr)
        return
    bare, copies, alone, added = isolated(_ours, site)
    torchs = min(map(partial(isolated, _torchs, site), (0, 2, 4, 8)))
    yield Quality("gpu", "time to copy ready batches, over bare pinned copies'", copies / bare, round(1 / 0.9, 2), 1.02)
    yield Quality("gpu", "% of the copy that a compute kernel does not hide", 100 * added / bare, 5, 2)
    yield Quality("gpu", "time for large, over DataLoader's with pin_memory", alone / torchs, round(1 / 1.5, 2), None)


if __name__ == "__main__":  # It needs no server and no peer but torch.
    print(*gpu(Site("", Path(), {})), sep="\n")
