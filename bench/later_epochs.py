"""The crops of `imagenet` from a `cache()` of shrunk images, beside torchvision, which decodes them in every epoch."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import aioloader
from aioloader.media import load_image
from bench.images import _BATCH, _CONTENDERS, _IMAGENET, _ROUNDS, _SIDE, _load, _rate, _samples, _write
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_SHRUNK, _WORKERS, _EPOCHS = 256, 2, 4


def _shrink(sample: tuple[str, int]) -> tuple[torch.Tensor, int]:
    return load_image(sample[0], size=_SHRUNK), sample[1]


def _our_rates(folder: Path) -> tuple[float, float]:
    """Images a second in an epoch that fills the cache, and in later ones. Neither includes the workers' start."""

    def rate(loader: aioloader.Loader, epochs: int) -> float:
        started = time.perf_counter()
        shapes = [images.shape for _ in range(epochs) for images, _ in loader]
        if shapes != [(_BATCH, 3, _SIDE, _SIDE)] * (epochs * _IMAGENET.count // _BATCH):
            raise AssertionError(f"aioloader delivered {shapes}")
        return epochs * _IMAGENET.count / (time.perf_counter() - started)

    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        images = aioloader.files(folder, labels="folder").shuffle().map(_shrink).cache(cache).map(_load)
        with aioloader.Loader(images.batch(_BATCH), workers=_WORKERS) as loader:
            rate(loader, 1)
            for path, _ in _samples(folder):
                os.utime(path)  # A changed file is a miss.
            return rate(loader, 1), rate(loader, _EPOCHS)


def later_epochs(site: Site) -> list[Quality]:
    folder = site.folder / "later-epochs"
    isolated(_write, folder, _IMAGENET)
    setting = max(_CONTENDERS["torchvision"][1], key=lambda each: isolated(_rate, "torchvision", folder, each))
    rounds = [
        (*isolated(_our_rates, folder), isolated(_rate, "torchvision", folder, setting, 2)) for _ in range(_ROUNDS)
    ]
    first, later, theirs = zip(*rounds, strict=True)

    def described(rates: tuple[float, ...]) -> str:
        return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"

    def quality(name: str, how: str, ours: tuple[float, ...], target: float | None, stretch: float | None) -> Quality:
        measure = f"random crops a second {how} of images shrunk to {_SHRUNK}, over torchvision's: aioloader with "
        measure += f"workers={_WORKERS} {described(ours)}, torchvision with num_workers={setting['num_workers']} "
        ratio = statistics.median(ours) / statistics.median(theirs)
        return Quality(name, measure + described(theirs), ratio, target, stretch, at_least=True)

    return [
        quality("later-epochs", "from a cache", later, 2.5, 4),
        quality("later-epochs", "in the epoch that fills a cache", first, None, None),
    ]
