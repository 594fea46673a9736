"""Writing a model's results to Parquet, against a plain pyarrow loop."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_BATCH, _BATCHES, _WIDTH, _ROUNDS = 8_192, 8, 384, 5
Batches = list[dict[str, torch.Tensor]]


def _ours(folder: Path, batches: Batches, *, resumable: bool = False) -> None:
    with aioloader.Writer(folder / "{}.parquet") as writer:
        if resumable:  # From the first commit on, it keeps a digest of each batch.
            writer.commit(0)
        for batch in batches:
            writer.write_batch(batch)


def _plain(folder: Path, batches: Batches, *, dictionary: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), _WIDTH)})
    with (folder / "0.parquet").open("wb") as file:
        with pq.ParquetWriter(file, schema, use_dictionary=dictionary) as writer:
            for batch in batches:
                vectors = pa.FixedSizeListArray.from_arrays(batch["vector"].numpy().reshape(-1), _WIDTH)
                writer.write_table(pa.table([batch["id"].numpy(), vectors], schema=schema))
        file.flush()
        os.fsync(file.fileno())


_WAYS: dict[str, Callable[[Path, Batches], None]] = {
    "before any commit": _ours,
    "after a commit": lambda *given: _ours(*given, resumable=True),
    "use_dictionary=True": lambda *given: _plain(*given, dictionary=True),
    "use_dictionary=False": lambda *given: _plain(*given, dictionary=False),
}


def _rates(parent: Path) -> dict[str, list[float]]:
    """Rows a second. The ways take turns, and the first round, which is not counted, checks what they wrote."""
    import pyarrow.parquet as pq

    ids, vectors = torch.arange(_BATCH * _BATCHES), torch.randn(_BATCH * _BATCHES, _WIDTH)
    batches = [{"id": each, "vector": vectors[each]} for each in ids.split(_BATCH)]
    rates: dict[str, list[float]] = {way: [] for way in _WAYS}
    for counted in range(1 + _ROUNDS):
        for way, write in _WAYS.items():
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                started = time.perf_counter()
                write(Path(folder), batches)
                if counted:
                    rates[way].append(len(ids) / (time.perf_counter() - started))
                    continue
                found, stored = (column.combine_chunks() for column in pq.read_table(folder).columns)
                if not (np.array_equal(found, ids) and np.array_equal(stored.flatten(), vectors.reshape(-1))):
                    raise AssertionError(f"other rows were written {way}")
    return rates


def written(site: Site) -> list[Quality]:
    rates = isolated(_rates, site.folder)
    medians = {way: statistics.median(each) for way, each in rates.items()}
    *ours, with_dictionary, without = _WAYS
    best = max(with_dictionary, without, key=medians.__getitem__)

    def described(way: str) -> str:
        return f"{way} {medians[way]:,.0f} ({min(rates[way]):,.0f} to {max(rates[way]):,.0f})"

    def quality(way: str) -> Quality:
        measure = f"rows of an id and {_WIDTH} floats written a second, over a plain pyarrow loop's: `write_batch` "
        measure += f"{described(way)}, pyarrow with {described(best)}"
        return Quality("written", measure, medians[way] / medians[best], 0.8, 1, at_least=True)

    return list(map(quality, ours))
