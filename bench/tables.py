"""What Parquet, Arrow and TFRecord files cost in resident memory, and how time grows with Arrow's dictionaries."""

import gzip
import os
import statistics
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_OPEN = 8  # the files that a shuffled lane reads at a time
_LANES = (8, 64)
_GROUP_ROWS = (2_000, 32_000)  # of 1 kB each
_BATCHES = (200, 2_000)


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _write_parquet(folder: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    random = np.random.default_rng(0)
    table = pa.table({"text": [random.bytes(500).hex() for _ in range(2 * rows)]})
    pq.write_table(table, folder / "0.parquet", row_group_size=rows)
    for number in range(1, _OPEN * max(_LANES)):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")


def _megabytes_a_file(folder: Path, lanes: int) -> float:
    list(aioloader.Loader(aioloader.read(folder / "0.parquet").take(1)))
    before = _resident()
    with aioloader.Loader(
        aioloader.read(folder).shard(lanes=lanes).shuffle(window=8).batch(8), memory="32MiB"
    ) as loader:
        most = max(_resident() for _ in islice(loader, 25 * lanes))
    return (most - before) / 2**20 / (_OPEN * lanes)


def _write_dictionaries(path: Path, batches: int, adds: bool) -> None:
    import pyarrow as pa

    words = pa.array([f"{number:070}" for number in range(100 * batches)])
    schema = pa.schema({"word": pa.dictionary(pa.int32(), pa.string())})
    with pa.ipc.new_stream(str(path), schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)) as writer:
        for at in range(0, len(words), 100):
            first = 0 if adds else at
            column = pa.DictionaryArray.from_arrays(
                np.arange(at, at + 100, dtype="i4") - first, words[first : at + 100]
            )
            writer.write_batch(pa.record_batch([column], schema=schema))


def _growth(few: Path, many: Path, indexed: bool) -> float:
    def seconds(path: Path) -> float:
        started, rows = time.process_time(), aioloader.read(path, indexed=indexed)
        list(aioloader.Loader(rows.batch(100)))
        return time.process_time() - started

    seconds(few)
    return seconds(many) / statistics.median(seconds(few) for _ in range(3))


def _write_expanding(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tfrecord import TFRecordWriter

    folder.mkdir()
    words = pa.DictionaryArray.from_arrays(np.zeros(25_000, np.int8), ["x" * 200_000])
    table = pa.table({"a": pa.ListArray.from_arrays([0, *[len(words)] * 10], words)})
    pq.write_table(table, folder / "a.parquet", compression="zstd", store_schema=False)
    with pa.ipc.new_stream(str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    example = b"\n\x80\xad\xe2\x04" + b"\n\0" * 5_000_000  # so many features, in 10,000,000 bytes
    parts = [part + TFRecordWriter.masked_crc(part) for part in (struct.pack("<Q", len(example)), example)]
    (folder / "a.tfrecord").write_bytes(gzip.compress(b"".join(parts)))


def _megabytes_to_refuse(path: Path) -> float:
    before = _resident()
    with suppress(aioloader.FormatError):
        list(aioloader.Loader(aioloader.read(path)))
        raise AssertionError(f"{path.name} was not refused")
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return (int(peak.split()[1]) * 1024 - before) / 2**20


def tables(site: Site) -> Iterator[Quality]:
    for rows in _GROUP_ROWS:
        isolated(_write_parquet, folder := site.folder / f"groups of {rows}", rows)
        for lanes in _LANES:
            measure = f"MiB resident for each open Parquet file, with row groups of {rows // 1000} MB, in {lanes} lanes"
            yield Quality("tables", measure, isolated(_megabytes_a_file, folder, lanes), 9, 4)
    for adds in (False, True):
        paths = [site.folder / f"{batches} {adds}.arrow" for batches in _BATCHES]
        for path, batches in zip(paths, _BATCHES, strict=True):
            isolated(_write_dictionaries, path, batches, adds)
        for indexed in (False, True):
            measure = f"times the CPU for ten times the Arrow batches, each {'extending' if adds else 'replacing'} "
            measure += f"a dictionary ({'indexed' if indexed else 'streamed'})"
            yield Quality("tables", measure, isolated(_growth, *paths, indexed), 20, 12)
    isolated(_write_expanding, folder := site.folder / "expanding")
    for path in sorted(folder.iterdir()):
        measure = f"MiB to refuse a {path.suffix} file of {path.stat().st_size // 1000} kB that expands"
        yield Quality("tables", measure, isolated(_megabytes_to_refuse, path), 200, None)
