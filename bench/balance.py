"""How long gloo ranks wait for the slowest, with and without `balance`. A step sleeps for its batch's cost."""

import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import aioloader
from bench.qualities import Quality
from bench.workloads import Site

_RANKS, _STEPS, _BATCH, _WINDOW = 4, 256, 2, 64
_MEAN_STEP = 0.03  # seconds


def _idle_share(pipeline: aioloader.Pipeline) -> float:
    """Of all ranks' time, what is not spent in their steps. That includes the loader and the all-reduce."""
    busy, gradient = torch.zeros(1, dtype=torch.float64), torch.zeros(1)
    with aioloader.Loader(pipeline) as loader:
        dist.barrier()
        started = time.perf_counter()
        for batch in loader:
            before = time.perf_counter()
            time.sleep(float(batch.sum()))
            busy += time.perf_counter() - before
            dist.all_reduce(gradient)
        elapsed = time.perf_counter() - started
    dist.all_reduce(busy)
    return 1 - float(busy) / _RANKS / elapsed


def _rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=1), _RANKS, rank)
    lengths = np.random.default_rng(0).lognormal(0, 1, _RANKS * _STEPS * _BATCH).clip(max=16)
    seconds = lengths * _MEAN_STEP / _BATCH / lengths.mean()
    batches = aioloader.source(seconds).shuffle().shard().batch(_BATCH)
    shares = [_idle_share(batches), _idle_share(batches.balance(torch.sum, _WINDOW))]
    if rank == 0:
        np.save(Path(folder) / "shares.npy", shares)
    dist.destroy_process_group()


def balance(server: Site) -> Iterator[Quality]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder,), _RANKS)
        plain, balanced = np.load(Path(folder) / "shares.npy").tolist()
    yield Quality("balance", f"% of {_RANKS} gloo ranks' time that is idle, without balance", 100 * plain, None, None)
    yield Quality("balance", f"the same, with windows of {_WINDOW}", 100 * balanced, None, None)
