"""From MDS shards and TFRecord files to batches, in samples a second, beside each format's own reader."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, DataLoader

import aioloader
from bench.mosaic import import_streaming
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_FILES, _BATCH, _ROUNDS = 8, 64, 2
_SECONDS = 0.5  # whole epochs are timed until this has passed
_PER_FILE = {"tokens": 1024, "images": 256}
_ABOUT = {"tokens": "rows of 512 tokens", "images": "undecoded images of 30 kB"}

Epoch = Callable[[], Iterable[dict[str, Any]]]


def _samples(kind: str, file: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(file)
    for number in range(file * _PER_FILE[kind], (file + 1) * _PER_FILE[kind]):
        if kind == "tokens":
            yield {"id": number, "input_ids": random.integers(0, 50_000, 512)}
        else:
            yield {"id": number, "label": number % 1000, "image": random.bytes(random.integers(20_000, 40_000))}


def _write_mds(folder: Path, kind: str) -> None:
    columns = {"input_ids": "ndarray:int32"} if kind == "tokens" else {"label": "int", "image": "bytes"}
    with import_streaming().MDSWriter(out=str(folder), columns={"id": "int", **columns}, size_limit="8mb") as writer:
        for file in range(_FILES):
            for sample in _samples(kind, file):
                writer.write(sample | ({"input_ids": sample["input_ids"].astype(np.int32)} if kind == "tokens" else {}))


def _write_tfrecord(folder: Path, kind: str) -> None:
    from tfrecord import TFRecordWriter
    from tfrecord.tools.tfrecord2idx import create_index

    folder.mkdir()
    for file in range(_FILES):
        writer = TFRecordWriter(path := str(folder / f"{file}.tfrecord"))
        for sample in _samples(kind, file):
            writer.write({name: (value, "byte" if name == "image" else "int") for name, value in sample.items()})
        writer.close()
        create_index(path, f"{path}.index")


def _ours(pattern: Path, workers: int) -> Epoch:
    samples = aioloader.read(pattern)
    loader = aioloader.Loader((samples.shard(lanes=workers) if workers else samples).batch(_BATCH), workers=workers)
    return lambda: loader


def _torch_loader(dataset: Any, workers: int) -> Epoch:
    loader = DataLoader(dataset, _BATCH, num_workers=workers, persistent_workers=workers > 0)
    return lambda: loader


def _streaming_dataset(pattern: Path, workers: int) -> Epoch:
    dataset = import_streaming().StreamingDataset(local=str(pattern.parent), batch_size=_BATCH)
    return _torch_loader(dataset, workers)


def _local_dataset(pattern: Path, workers: int) -> Epoch:
    """It reads only a local folder of plain shards, and neither shards by rank nor resumes."""
    return _torch_loader(import_streaming().LocalDataset(str(pattern.parent)), workers)


def _tfrecord_dataset(pattern: Path, workers: int) -> Epoch:
    """Its index divides each file among the workers. It verifies no checksum."""
    from tfrecord.torch.dataset import TFRecordDataset

    paths = sorted(pattern.parent.glob(pattern.name))
    files = [TFRecordDataset(str(path), f"{path}.index" if workers else None) for path in paths]
    return _torch_loader(ChainDataset(files), workers)


def _rate(contender: Callable[[Path, int], Epoch], pattern: Path, count: int, workers: int) -> float:
    epoch = contender(pattern, workers)
    if sorted(number for batch in epoch() for number in batch["id"].flatten().tolist()) != list(range(count)):
        raise AssertionError(f"{contender.__name__} did not give each sample once")
    samples, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _SECONDS:
        samples += sum(len(batch["id"]) for batch in epoch())
    return samples / seconds


def _rates(contender: Callable[[Path, int], Epoch], folder: Path, workers: int) -> list[float]:
    """One process measures both kinds of sample, since starting it takes longer than they do."""
    patterns = {kind: folder / kind / f"*.{folder.name}" for kind in _ABOUT}
    return [_rate(contender, pattern, _FILES * _PER_FILE[kind], workers) for kind, pattern in patterns.items()]


def _write_all(write: Callable[[Path, str], None], folder: Path) -> None:
    folder.mkdir()
    for kind in _ABOUT:
        write(folder / kind, kind)


def _race(site: Site, format: str, write: Callable[[Path, str], None], peers: dict[str, Any]) -> list[Quality]:
    isolated(_write_all, write, folder := site.folder / format)
    contenders = {"aioloader": _ours, **peers}
    rounds: dict[tuple[str, int], list[Any]] = {(name, workers): [] for name in contenders for workers in (0, 2)}
    for _ in range(_ROUNDS):
        for (name, workers), found in rounds.items():
            found.append(isolated(_rates, contenders[name], folder, workers))

    def best(name: str, kind: int) -> tuple[float, int]:
        return max((statistics.median(each[kind] for each in rounds[name, workers]), workers) for workers in (0, 2))

    qualities = []
    for kind, about in enumerate(_ABOUT.values()):
        ours, our_workers = best("aioloader", kind)
        for name in peers:
            rate, workers = best(name, kind)
            measure = f"{ours:,.0f} {about} a second (workers={our_workers}), "
            measure += f"over the {rate:,.0f} of {name} (num_workers={workers})"
            qualities.append(
                Quality(format, measure, ours / rate, 1 if format == "tfrecord" else 1.5, None, at_least=True)
            )
    return qualities


def mds(site: Site) -> list[Quality]:
    return _race(site, "mds", _write_mds, {"`StreamingDataset`": _streaming_dataset, "`LocalDataset`": _local_dataset})


def tfrecord(site: Site) -> list[Quality]:
    return _race(site, "tfrecord", _write_tfrecord, {"`TFRecordDataset`": _tfrecord_dataset})
