"""A wide table, shuffled, filtered and cut into windows, beside a plain pyarrow loop that does the same work."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
import torch

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

GROUP, BATCH, GROUPS = 32_768, 8_192, 16
_SPAN, _SPANS_A_BATCH = 32, 256
_HALF = pyarrow.compute.field("f0") < 0.5
_ROUNDS = 3


def write_table(path: Path, groups: int = GROUPS, width: int = 100) -> Path:
    """Three fifths of its columns are float32, and the others int32."""
    random, floats = np.random.default_rng(0), width * 3 // 5
    columns = {f"f{at}": random.random(GROUP, np.float32) for at in range(floats)}
    columns |= {f"i{at}": random.integers(0, 1000, GROUP, np.int32) for at in range(width - floats)}
    table = pyarrow.table(columns)
    with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
        for _ in range(groups):
            writer.write_table(table, GROUP)
    return path


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "i" else array.dtype))


def plain(way: str, path: Path) -> Iterator[dict[str, torch.Tensor]]:
    file, random = pyarrow.parquet.ParquetFile(path), np.random.default_rng(0)
    for group in range(file.num_row_groups):
        table = file.read_row_group(group)
        table = table.filter(_HALF) if way == "filtered" else table
        table = table.take(random.permutation(len(table))) if way == "shuffled" else table
        columns = {name: table[name].to_numpy() for name in table.column_names}
        if way == "windowed":
            columns = {name: np.lib.stride_tricks.sliding_window_view(each, _SPAN) for name, each in columns.items()}
        size = _SPANS_A_BATCH if way == "windowed" else BATCH
        for start in range(0, len(columns["f0"]), size):
            yield {name: _tensor(each[start : start + size]) for name, each in columns.items()}


def ours(way: str, path: Path) -> Iterable[Any]:
    rows = aioloader.read(path, filters=_HALF if way == "filtered" else None)
    if way == "windowed":
        return aioloader.Loader(rows.sliding(_SPAN).batch(_SPANS_A_BATCH))
    return aioloader.Loader((rows.shuffle(window=GROUP) if way == "shuffled" else rows).batch(BATCH))


def costs(epoch: Callable[[], Iterable[Any]]) -> tuple[float, float]:
    """The seconds, and the CPU's, for a row of the second epoch."""
    for _ in range(2):
        wall, cpu = time.perf_counter(), time.process_time()
        rows = sum(len(batch["f0"]) for batch in epoch())
    return (time.perf_counter() - wall) / rows, (time.process_time() - cpu) / rows


def columns(site: Site) -> Iterator[Quality]:
    wide, short = write_table(site.folder / "wide.parquet"), write_table(site.folder / "short.parquet", 2)
    for way, path, target in (("shuffled", wide, 0.8), ("filtered", wide, 0.8), ("windowed", short, None)):
        rounds = [[isolated(costs, partial(each, way, path)) for each in (ours, plain)] for _ in range(_ROUNDS)]
        (wall, cpu), (plain_wall, plain_cpu) = np.median(rounds, axis=0)
        measure = f"{1 / wall:,.0f} a second, over the {1 / plain_wall:,.0f} of a plain pyarrow loop"
        yield Quality(f"table {way}", measure, plain_wall / wall, target, target and 1.5, at_least=True)
        yield Quality(f"table {way}", "the same for each second of CPU", plain_cpu / cpu, target, None, at_least=True)
    usual = write_table(site.folder / "usual.parquet", 2, 20)
    for words, groups, width in (("rows", 20, 20), ("columns", 2, 200)):
        larger = write_table(site.folder / "larger.parquet", groups, width)
        rounds = [[isolated(costs, partial(ours, "shuffled", each))[1] for each in (larger, usual)] for _ in range(3)]
        growth = statistics.median(one / other for one, other in rounds) * 20 / width
        yield Quality(
            "growth", f"CPU for a table with ten times the {words}, over ten times the CPU", growth, 1.2, None
        )
