"""The contenders on files of records, and on small objects in S3."""

import asyncio
import csv
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import default_collate

import aioloader
from bench import s3
from bench.workloads import SHARDS, Epochs, Setting, Site, Workload, as_array, decode_member, download

TABLES = ("jsonl", "csv", "parquet")
_TYPES = {"id": int, "score": float}


def shards_of(work: Workload, site: Site) -> list[str]:
    root = f"{site.url}/now" if work.format == "tar" else site.folder
    return [f"{root}/{number:02}.{work.format}" for number in range(SHARDS if work.format == "tar" else 1)]


def pairs(batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Batches of a table, as the race takes them."""
    for batch in batches:
        assert len(batch["text"]) == len(batch["id"])
        yield torch.as_tensor(batch["score"], dtype=torch.float64)[:, None], torch.as_tensor(batch["id"])


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while group := list(islice(items, size)):
        yield group


def pipeline_for(work: Workload, site: Site, connections: Any, **run: Any) -> aioloader.Pipeline[Any]:
    if work.format == "tar":
        records = aioloader.read(shards_of(work, site))
        return (records.shard(lanes=work.lanes) if work.lanes else records).map(decode_member, **run).batch(work.batch)
    if work.format == "s3":
        keys = [(f"s3://data/{index}.bin", index) for index in range(work.length)]
        fetched = aioloader.source(keys).fetch(field=0, concurrency=connections, storage=site.storage)
        return fetched.map(as_array, **run).batch(work.batch)
    return aioloader.read(shards_of(work, site), types=_TYPES if work.format == "csv" else None).batch(work.batch)


def _samples(members: Iterable[tuple[str, bytes]]) -> Iterator[Any]:
    record: dict[str, Any] = {}
    for name, data in members:
        key, _, field = name.partition(".")
        if record and record["__key__"] != key:
            yield decode_member(record)
            record = {}
        record["__key__"], record[field] = key, data
    yield decode_member(record)


def _shard_samples(url: str) -> Iterator[Any]:
    """With SPDL's own tar parser, which is written in C++."""
    from spdl.io import iter_tarfile

    return _samples(iter_tarfile(download((url, 0))[0]))


def spdl(work: Workload, site: Site, concurrency: int, whole_batches: bool) -> Epochs:
    from spdl.pipeline import PipelineBuilder

    def batches(url: str) -> Iterator[Any]:
        yield from map(default_collate, _groups(_shard_samples(url), work.batch))

    def epoch() -> Iterable[Any]:
        builder: Any = PipelineBuilder().add_source(shards_of(work, site))
        if whole_batches:
            builder.pipe(batches, concurrency=concurrency)
        else:
            builder.pipe(lambda url: list(_shard_samples(url)), concurrency=concurrency).disaggregate()
            builder.aggregate(work.batch).pipe(default_collate)
        pipeline = builder.add_sink(4).build(num_threads=concurrency + 1)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return epoch


def webdataset(work: Workload, site: Site, workers: int) -> Epochs:
    import webdataset as wds

    data = wds.WebDataset(shards_of(work, site), shardshuffle=False).map(decode_member)
    data = data.batched(work.batch, collation_fn=default_collate)
    loader = wds.WebLoader(data, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    return lambda: loader


class _Tars(torch.utils.data.IterableDataset):
    def __init__(self, urls: list[str]) -> None:
        self.urls = urls

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        for url in self.urls[worker.id :: worker.num_workers] if worker else self.urls:
            with tarfile.open(fileobj=io.BytesIO(download((url, 0))[0])) as archive:
                yield from _samples((member.name, archive.extractfile(member).read()) for member in archive)


def dataloader(work: Workload, site: Site, workers: int) -> Epochs:
    data = _Tars(shards_of(work, site))
    loader = torch.utils.data.DataLoader(data, work.batch, num_workers=workers, persistent_workers=workers > 0)
    return lambda: loader


def bare_loop(work: Workload, site: Site) -> Epochs:
    """Each row parsed to a dict, and the rows gathered into columns."""
    (path,) = shards_of(work, site)

    def rows() -> Iterator[dict[str, Any]]:
        if work.format == "parquet":
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
                yield from batch.to_pylist()
            return
        with open(path, newline="") as file:
            if work.format == "jsonl":
                yield from map(json.loads, file)
                return
            for row in csv.DictReader(file):
                row["id"], row["score"] = int(row["id"]), float(row["score"])
                yield row

    return lambda: pairs(
        {key: [row[key] for row in group] for key in group[0]} for group in _groups(rows(), work.batch)
    )


def datasets(work: Workload, site: Site, how: str) -> Epochs:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{site.folder}/huggingface")
    import datasets

    builder = "json" if work.format == "jsonl" else work.format
    data = datasets.load_dataset(builder, data_files=shards_of(work, site), split="train", streaming=True)
    if how == "DataLoader":
        return lambda: pairs(torch.utils.data.DataLoader(data, work.batch))
    return lambda: pairs(data.with_format({"lists": None}.get(how, how)).iter(work.batch))


def bare_obstore(work: Workload, site: Site, concurrency: int) -> Epochs:
    """Every object of the epoch first, in any order and with no bound on memory, then the batches."""
    import uvloop

    store = s3.bucket(site.storage)

    async def get_all() -> list[tuple[bytes, int]]:
        indices, found = iter(range(work.length)), []

        async def get() -> None:
            for index in indices:
                found.append((await (await store.get_async(f"{index}.bin")).bytes_async(), index))

        await asyncio.gather(*(get() for _ in range(concurrency)))
        return found

    def epoch() -> Iterator[Any]:
        yield default_collate(list(map(as_array, uvloop.run(get_all()))))

    return epoch


CONTENDERS: dict[str, Callable[..., Epochs]] = {
    "SPDL": spdl,
    "WebDataset": webdataset,
    "DataLoader": dataloader,
    "bare loop": bare_loop,
    "datasets": datasets,
    "bare obstore": bare_obstore,
}
SETTINGS: dict[str, list[Setting]] = {
    "SPDL": [{"concurrency": count, "whole_batches": whole} for count in (1, 2, 4) for whole in (True, False)],
    "WebDataset": [{"workers": count} for count in (0, 2, 4)],
    "DataLoader": [{"workers": count} for count in (2, 4)],
    "bare loop": [{}],
    "datasets": [{"how": how} for how in ("lists", "numpy", "DataLoader")],
    "bare obstore": [{"concurrency": count} for count in (8, 32, 128)],
}
