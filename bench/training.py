"""What a loader takes from the trainer's process, and how its rate grows with its workers."""

import ctypes
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import aioloader
from bench import streams
from bench.contenders import pipeline_for
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import JPEGS, WORKLOADS, Epochs, Site, decode_member

_CALLS_A_STEP = 30_000
_STEPS = 40
_ROUNDS = 3
_HELD_MICROSECONDS = 2000
_usleep = ctypes.PyDLL(None).usleep


class Photos:
    """A random resized crop to 224 and a flip, as uint8."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return JPEGS

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = Image.open(io.BytesIO((self.folder / f"{index}.jpg").read_bytes()))
        side, left, top, flip = np.random.random(4)
        side = image.height * (0.3 + 0.7 * side)
        left, top = left * (image.width - side), top * (image.height - side)
        image = image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip < 0.5 else image), index


def _our_photos(batch: int, workers: int, site: Site) -> Epochs:
    loader = aioloader.Loader(aioloader.source(Photos(site.folder)).shuffle().batch(batch), workers=workers)
    return lambda: loader


def _torchs_photos(batch: int, workers: int, site: Site) -> Epochs:
    loader = torch.utils.data.DataLoader(Photos(site.folder), batch, True, num_workers=workers, persistent_workers=True)
    return lambda: loader


def _medians(measure: Callable[..., float], site: Site, *contenders: Any) -> list[float]:
    rounds = [[isolated(measure, contender, site) for contender in contenders] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _step_loss(contender: Callable[[Site], Epochs], site: Site) -> float:
    """Wall time over the thread's own. The wait for each batch is counted in with its step."""
    torch.set_num_threads(1)
    batches, tensor = iter(contender(site)()), torch.zeros(1)
    next(batches)
    time.sleep(1)  # until read-ahead is full
    wall, own = time.perf_counter(), time.thread_time()
    for _ in itertools.islice(batches, _STEPS):
        for _ in range(_CALLS_A_STEP):
            tensor.add_(1)
    return (time.perf_counter() - wall) / (time.thread_time() - own) - 1


def step(site: Site) -> Iterator[Quality]:
    contenders = [partial(_our_photos, 16, 1), partial(_our_photos, 16, 0), partial(_torchs_photos, 16, 1)]
    ours, threads, torchs = (100 * loss for loss in _medians(_step_loss, site, *contenders))
    yield Quality("step", "% that a launch-bound step loses, with `workers=1`", ours, 2, 1)
    yield Quality("step", "the same with `workers=0`", threads, None, None)
    yield Quality("step", "the same with torch's `DataLoader` and 1 worker", torchs, None, None)


def _cpu_a_sample(contender: Callable[[Site], Epochs], site: Site) -> float:
    epochs = contender(site)
    _count(epochs())
    before = time.process_time()
    count = _count(epochs()) + _count(epochs())
    return (time.process_time() - before) / count


def _count(batches: Iterable[Any]) -> int:
    return sum(len(batch[1]) for batch in batches)


def _our_shards(site: Site) -> Epochs:
    loader = aioloader.Loader(pipeline_for(WORKLOADS["shards"], site), workers=2)
    return lambda: loader


def trainer_cpu(site: Site) -> Iterator[Quality]:
    for name, peer, contenders in (
        ("tar", "WebDataset", [_our_shards, partial(streams.webdataset, WORKLOADS["tar"], workers=2)]),
        ("imagenet", "`DataLoader`", [partial(_our_photos, 32, 2), partial(_torchs_photos, 32, 2)]),
    ):
        ours, theirs = _medians(_cpu_a_sample, site, *contenders)
        measure = f"a sample's {1e6 * ours:.1f} µs on {name}, over the {1e6 * theirs:.1f} µs of {peer}"
        yield Quality("trainer CPU", measure, ours / theirs, 0.5, 0.2)


def _hold_gil(sample: Any) -> Any:
    """It stands in for work on a core that the machine lacks."""
    _usleep(_HELD_MICROSECONDS)
    return sample


def _rate_with(contender: tuple[str, int], site: Site) -> float:
    workload, workers = contender
    if workload == "tar":
        samples = aioloader.read(streams.shards_of(WORKLOADS["tar"], site)).shard(lanes=16).map(decode_member)
    else:
        samples = aioloader.source(WORKLOADS["tiny"].dataset(100_000)).shuffle()
    with aioloader.Loader(samples.map(_hold_gil).batch(32), workers=workers) as loader:
        batches = iter(loader)
        _count(itertools.islice(batches, 64))
        started = time.perf_counter()
        return _count(itertools.islice(batches, 64 * workers)) / (time.perf_counter() - started)


def _busy(every: int, index: int) -> tuple[int, int]:
    """It holds the GIL for a millisecond of CPU time."""
    until = time.thread_time() + 0.001
    while time.thread_time() < until:
        pass
    if every and index % every == every - 1:
        raise ValueError("a bad sample")
    return index, index


def _rate_skipping(contender: tuple[Any, int, int | None], site: Site) -> float:
    errors, every, lanes = contender
    samples = aioloader.source(range(4000)).shuffle().shard(lanes=lanes).map(partial(_busy, every), errors=errors)
    with aioloader.Loader(samples.batch(32), workers=2, on_skip=lambda skip: None) as loader:
        _count(itertools.islice(loader, 8))
        started = time.perf_counter()
        _count(loader)
        return 4000 / (time.perf_counter() - started)


def skipping(site: Site) -> Iterator[Quality]:
    ways = {
        'the rate of 2 workers with `errors="skip"`, over that without': ("skip", 0, None),
        "the same when 1% of the samples fail": ("skip", 100, None),
        "the same with 4 lanes": ("skip", 100, 4),
    }
    plain, *rates = _medians(_rate_skipping, site, ("raise", 0, None), *ways.values())
    for words, rate in zip(ways, rates, strict=True):
        yield Quality("skipping", words, rate / plain, 0.95, 1, at_least=True)


def scaling(site: Site) -> Iterator[Quality]:
    for workload, words in (("tar", "tar with lanes"), ("dataset", "a dataset")):
        one, eight = _medians(_rate_with, site, (workload, 1), (workload, 8))
        yield Quality("scaling", f"the rate of 8 workers over 1, on {words}", eight / one, 7, 7.7, at_least=True)
