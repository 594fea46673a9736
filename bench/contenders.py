"""Each loader on a workload, and the settings to try it at. A contender is a function that gives one epoch."""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

import aioloader
from bench import streams
from bench.workloads import Epochs, Setting, Site, Workload, download


class Remote:
    def __init__(self, work: Workload, server: Site) -> None:
        self.urls, self.decode = work.urls(server), work.decode

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, index: int) -> Any:
        return self.decode(download(self.urls[index]))


class Transformed:
    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.get, self.length, self.transform = dataset.__getitem__, len(dataset), transform

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.get(index))


def dataset_for(work: Workload, server: Site) -> Any:
    if work.dataset and work.transform:
        return Transformed(work.dataset(work.length), work.transform)
    return work.dataset(work.length) if work.dataset else Remote(work, server)


def _samples(work: Workload, **run: Any) -> aioloader.Pipeline[Any]:
    """As a function of the index, which threads may call at once. A dataset would get one call at a time."""
    assert work.dataset is not None
    return aioloader.source(range(work.length)).map(work.dataset(work.length).__getitem__, **run)


def pipeline_for(work: Workload, server: Site, connections: Any = "auto", **run: Any) -> aioloader.Pipeline[Any]:
    if work.format:
        return streams.pipeline_for(work, server, connections, **run)
    if work.dataset and work.transform:
        guards: Any = {"errors": "skip", "timeout": 30} if work.guarded else {}
        return _samples(work, **run).shuffle().map(work.transform, **guards, **run).batch(work.batch)
    if work.dataset:
        return _samples(work, **{"on": work.on, **run}).batch(work.batch)
    fetched = aioloader.source(work.urls(server)).fetch(field=0, concurrency=connections)
    return fetched.map(work.decode, **run).batch(work.batch)


def ours(work: Workload, server: Site, prefetch: int | None = None, **tuning: Any) -> Epochs:
    loader: Any
    if work.workers is None:
        options: Any = ({"prefetch": prefetch} if prefetch else {}) | ({"workers": 2} if work.lanes else {})
        loader = aioloader.Loader(pipeline_for(work, server, **tuning), **options)
    else:
        loader = aioloader.DataLoader(dataset_for(work, server), work.batch, num_workers=work.workers)
    return lambda: streams.pairs(loader) if work.format in streams.TABLES else loader


def dataloader(work: Workload, server: Site, workers: int, in_order: bool = True) -> Epochs:
    persistent = workers > 0 and work.workers is None
    loader = torch.utils.data.DataLoader(
        dataset_for(work, server),
        work.batch,
        shuffle=work.transform is not None,
        num_workers=workers,
        persistent_workers=persistent,
        in_order=in_order,
    )
    return lambda: loader


def nodes(
    work: Workload,
    server: Site,
    threads: int,
    in_order: bool = True,
    whole_batches: bool = False,
    method: Any = "thread",
) -> Epochs:
    from torchdata import nodes

    data = dataset_for(work, server)
    node: Any = nodes.IterableWrapper(work.indices())
    if whole_batches:
        node = nodes.ParallelMapper(
            nodes.Batcher(node, work.batch, drop_last=False), _batch_of(data), threads, method=method
        )
    else:
        node = nodes.ParallelMapper(node, data.__getitem__, threads, in_order=in_order, max_concurrent=None)
        node = nodes.Prefetcher(nodes.Mapper(nodes.Batcher(node, work.batch, drop_last=False), default_collate), 4)
    loader = nodes.Loader(node)
    return lambda: loader


def _batch_of(data: Any) -> Callable[[list[int]], Any]:
    return partial(_make_batch, data)


def _make_batch(data: Any, indices: list[int]) -> Any:
    return default_collate([data[index] for index in indices])


def spdl(work: Workload, server: Site, concurrency: int, how: str = "threads", in_order: bool = True) -> Epochs:
    from spdl.pipeline import PipelineBuilder

    data, order = dataset_for(work, server), "input" if in_order else "completion"

    indices = work.indices()
    pool = ProcessPoolExecutor(concurrency) if how == "processes" else None

    def epoch() -> Iterable[Any]:
        builder: Any = PipelineBuilder()
        client, threads = _AsyncClient(work.length), concurrency + 1
        if how in ("whole batches", "processes"):
            starts = range(0, work.length, work.batch)
            builder.add_source([indices[start : start + work.batch] for start in starts])
            at_once = 2 * concurrency if pool else concurrency
            builder.pipe(_batch_of(data), concurrency=at_once, executor=pool, output_order=order)
        elif how == "threads":
            builder.add_source(indices).pipe(data.__getitem__, concurrency=concurrency, output_order=order)
            builder.aggregate(work.batch).pipe(default_collate)
        else:
            threads = 3
            builder.add_source(data.urls).pipe(client.download, concurrency=concurrency, output_order=order)
            builder.aggregate(work.batch)
            builder.pipe(
                lambda group: default_collate(list(map(work.decode, group))),
                concurrency=2,
                output_order=order,
            )
        pipeline = builder.add_sink(4).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return epoch


class _AsyncClient:
    """SPDL stops its loop with the last item, so the last download closes the session."""

    def __init__(self, downloads: int) -> None:
        self.left = downloads
        self.session: Any = None

    async def download(self, sample: tuple[str, int]) -> tuple[bytes, int]:
        import aiohttp

        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with self.session.get(sample[0]) as response:
            body = await response.read()
        self.left -= 1
        if not self.left:
            await self.session.close()
        return body, sample[1]


def webdataset(work: Workload, server: Site, workers: int) -> Epochs:
    import webdataset as wds

    data = dataset_for(work, server)
    stages = (partial(iter, work.indices()), wds.split_by_worker, wds.map(data.__getitem__))
    pipeline = wds.DataPipeline(*stages, wds.batched(work.batch, collation_fn=default_collate))
    loader = wds.WebLoader(pipeline, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    return lambda: loader


HAND_TUNED = "hand-tuned"
PEERS: dict[str, Callable[..., Epochs]] = {
    "DataLoader": dataloader,
    "torchdata.nodes": nodes,
    "SPDL": spdl,
    "WebDataset": webdataset,
}


def contenders(work: Workload) -> dict[str, Callable[..., Epochs]]:
    peers = {name: streams.CONTENDERS[name] for name in work.peers} if work.format else PEERS
    return {"aioloader": ours, HAND_TUNED: ours, **peers}


def _by_hand(work: Workload) -> list[Setting]:
    """What a user who tuned aioloader would try, keeping the order. A drop-in's arguments are given."""
    if work.workers is not None or work.lanes or "datasets" in work.peers:
        return []
    if work.format in streams.TABLES:
        return [{"prefetch": count} for count in (2, 16, 64)]
    if work.on == "process":
        return [{"concurrency": count} for count in (2, 3, 4)] + [{"concurrency": 2, "prefetch": 16}]
    places: list[Setting] = [{"concurrency": count} for count in (1, 2, 4)] + [{"on": "process"}, {"prefetch": 16}]
    if work.dataset or work.format == "tar":
        return places
    if work.path.endswith(".jpg"):
        return [{"connections": 32, **place} for place in places[1:]] + [{"connections": 16, "concurrency": 2}]
    counts = (8, 32, 128) if work.format else (128, 180, 240)
    return [{"connections": count} for count in counts] + [{"connections": counts[-1], "prefetch": 16}]


def settings(name: str, work: Workload) -> list[Setting]:
    """What to try a contender at. Peers may give up order where that helps them; aioloader keeps it."""
    if name in ("aioloader", HAND_TUNED):
        return _by_hand(work) if name == HAND_TUNED else [{}]
    if work.format:
        return streams.SETTINGS[name]
    if work.workers is not None:
        return [{"workers": work.workers}] if name == "DataLoader" else []
    if work.on == "process":
        return {
            "DataLoader": [{"workers": count} for count in (2, 3, 4)],
            "torchdata.nodes": [{"threads": count, "whole_batches": True, "method": "process"} for count in (2, 3)],
            "SPDL": [{"concurrency": count, "how": "processes"} for count in (2, 4)],
            "WebDataset": [{"workers": count} for count in (2, 4)],
        }[name]
    if work.dataset:
        return {
            "DataLoader": [{"workers": count} for count in (0, 1, 2, 4)],
            "torchdata.nodes": [{"threads": count, "whole_batches": True} for count in (1, 2, 4)] + [{"threads": 2}],
            "SPDL": [{"concurrency": count, "how": "whole batches"} for count in (1, 2, 4)],
            "WebDataset": [{"workers": count} for count in (0, 2)],
        }[name]
    levels = (16, 32, 64) if work.path.endswith(".jpg") else (64, 128, 250)
    return {
        "DataLoader": [{"workers": 8, "in_order": False}],
        "torchdata.nodes": [{"threads": count, "in_order": False} for count in levels] + [{"threads": levels[1]}],
        "SPDL": [{"concurrency": n, "how": how, "in_order": False} for n in levels for how in ("threads", "aiohttp")],
        "WebDataset": [{"workers": 8}],
    }[name]
