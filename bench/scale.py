"""Memory and time as the lanes, the sources and the window grow."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_MEMORY = 256 << 20


def _write(folder: Path, extension: str, count: int) -> None:
    """Links to one file of 8 MB, whose row groups have 2 MB if it is Parquet."""
    import pyarrow.parquet

    folder.mkdir()
    random = np.random.default_rng(0)
    rows = [{"text": random.bytes(500).hex()} for _ in range(8000)]
    if extension == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "0.parquet", row_group_size=2000)
    else:
        (folder / "0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for number in range(1, count):
        os.link(folder / f"0.{extension}", folder / f"{number}.{extension}")


def _resident(folder: Path, lanes: int, sources: int) -> float:
    """The growth in MiB, until the read-ahead of a slow consumer is full."""
    list(aioloader.Loader(aioloader.read(folder).take(1)))
    parts = [aioloader.read(folder).shuffle(window=8) for _ in range(sources)]
    process = psutil.Process()
    before = process.memory_info().rss
    with aioloader.Loader(aioloader.mix(parts).shard(lanes=lanes).batch(8), memory=_MEMORY) as loader:
        for _ in itertools.islice(batches := iter(loader), 300):
            time.sleep(0.005)
        time.sleep(1)
        assert next(batches)
        return (process.memory_info().rss - before) / 2**20


def resident(site: Site) -> Iterator[Quality]:
    _write(tables := site.folder / "many-tables", "parquet", 512)
    _write(texts := site.folder / "many-texts", "jsonl", 8)
    for lanes in (8, 64):
        growth = isolated(_resident, tables, lanes, 1)
        yield Quality("resident", f"MiB with {lanes} lanes of 8 open Parquet files, memory=256MiB", growth, None, None)
    for sources in (10, 100):
        growth = isolated(_resident, texts, 1, sources)
        yield Quality("resident", f"MiB with {sources} sources of 8 open JSONL files, memory=256MiB", growth, 512, None)


def _lanes_cpu(lanes: int) -> float:
    samples = aioloader.source(range(100_000)).shard(lanes=lanes).map(lambda _: np.ones(1 << 20, np.uint8))
    with aioloader.Loader(samples.batch(2), memory="32MiB") as loader:
        started = time.process_time()
        for _ in itertools.islice(loader, 1280):
            pass
        return time.process_time() - started


def _window_cpu(named: bool) -> float:
    parts = [aioloader.source(range(10**6)) for _ in range(2)]
    mixed = aioloader.mix(dict(zip("ab", parts, strict=True)) if named else parts)
    with aioloader.Loader(mixed.shuffle(window=100_000).batch(32), workers=1) as loader:
        next(batches := iter(loader))
        (worker,) = [worker for server in psutil.Process().children() for worker in server.children()]
        before = sum(worker.cpu_times()[:2])
        for _ in itertools.islice(batches, 3000):
            pass
        return sum(worker.cpu_times()[:2]) - before


def costs(site: Site) -> Iterator[Quality]:
    lanes = statistics.median(isolated(_lanes_cpu, 640) / isolated(_lanes_cpu, 64) for _ in range(3))
    yield Quality("growth", "CPU for a batch with 640 lanes over 64, when `memory` is full", lanes, 2, None)
    named = statistics.median(isolated(_window_cpu, True) / isolated(_window_cpu, False) for _ in range(3))
    yield Quality("growth", "a worker's CPU after a window of 100,000, with a named mix over a list", named, 4, None)
