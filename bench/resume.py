"""What a resume costs, and how well shuffles mix."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

import aioloader
from aioloader.state.format import decode
from bench.contenders import pipeline_for
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import WORKLOADS, Site

_HUGE = 10**9


def _state_at_90(name: str, pipeline: aioloader.Pipeline[Any]) -> dict[str, str]:
    with aioloader.Loader(pipeline) as loader:
        if name == "huge":  # Too far to walk, so the position is written in.
            batches = _HUGE * 9 // 10 // 256
            return replace(decode(loader.state_dict(), 0), cursor=[batches, [256 * batches]]).encode(0)
        for _ in itertools.islice(loader, WORKLOADS[name].length * 9 // 10 // WORKLOADS[name].batch):
            pass
        return loader.state_dict()


def _first_batches(name: str, server: Site) -> tuple[float, float]:
    """A resumed loader's time to its first batch over a fresh one's, and the most MB that one added."""
    huge = aioloader.source(range(_HUGE)).shuffle().batch(256)
    pipeline = huge if name == "huge" else pipeline_for(WORKLOADS[name], server)
    process = psutil.Process()
    before = process.memory_info().rss
    state, times, growth = _state_at_90(name, pipeline), {False: [], True: []}, 0
    for resumes in [False, True] * 21:
        started = time.perf_counter()
        with aioloader.Loader(pipeline) as loader:
            if resumes:
                loader.load_state_dict(state)
            next(iter(loader))
            times[resumes].append(time.perf_counter() - started)
            growth = max(growth, process.memory_info().rss - before)
    return statistics.median(times[True]) / statistics.median(times[False]), growth / 1e6


def resume(server: Site) -> Iterator[Quality]:
    for name in ("tiny", "tar", "huge"):
        ratio, growth = isolated(_first_batches, name, server)
        what = "10⁹ shuffled indices" if name == "huge" else name
        yield Quality("resume", f"first batch at 90% of {what}, over a fresh start's", ratio, 2, 1.2)
    yield Quality("resume", "MB of memory for 10⁹ shuffled indices", growth, 50, None)


def shuffle_quality() -> str:
    """A table for 100 shards of 500 samples, each shard one class."""
    lines = ["| Shuffle | Classes in a batch of 256 | Correlation of stored neighbours' places |", "|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder:
        with aioloader.Writer(f"{folder}/{{:03d}}.msgpack", max_records=500) as writer:
            for number in range(50_000):
                writer.write(number)
        records = aioloader.read(folder)
        pipelines = {"None": records, "`shuffle(window=1)`": records.shuffle(window=1)}
        pipelines |= {f"`shuffle(window={size:_})`": records.shuffle(window=size) for size in (1000, 10_000, 25_000)}
        pipelines["`shuffle(window=2_000, files=100)`"] = records.shuffle(window=2000, files=100)
        pipelines["`indexed=True`, `shuffle()`"] = aioloader.read(folder, indexed=True).shuffle()
        orders = {name: np.array([*aioloader.Loader(pipeline)]) for name, pipeline in pipelines.items()}
    for name, order in (orders | {"NumPy's permutation": np.random.default_rng(0).permutation(50_000)}).items():
        classes = statistics.mean(len(set(order[at : at + 256] // 500)) for at in range(0, len(order) - 256, 256))
        places = np.argsort(order)
        lines.append(f"| {name} | {classes:.1f} | {np.corrcoef(places[:-1], places[1:])[0, 1]:.2f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(shuffle_quality())
