"""From making a loader with workers to its first batch and its end, beside torch's."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import aioloader
from bench.images import _IMAGENET, _write
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_BATCH, _WORKERS, _ROUNDS, _LOADERS = 32, 2, 3, 5


def _ours(dataset: Any) -> Any:
    with aioloader.Loader(aioloader.source(dataset).shuffle().batch(_BATCH), workers=_WORKERS) as loader:
        return next(iter(loader))


def _torchs(dataset: Any) -> Any:
    """Dropping the iterator waits for its workers to end."""
    return next(iter(torch.utils.data.DataLoader(dataset, _BATCH, True, num_workers=_WORKERS)))


def _seconds(first_batch: Callable[[Any], Any], folder: Path) -> list[float]:
    """Of the process's first loader, and of each later one."""
    from torchvision import datasets
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    dataset, times = datasets.ImageFolder(folder, transform), []
    for _ in range(1 + _LOADERS):
        started = time.perf_counter()
        images, _labels = first_batch(dataset)
        times.append(time.perf_counter() - started)
        if images.shape != (_BATCH, 3, 224, 224):
            raise AssertionError(f"{first_batch.__name__} delivered a batch of shape {images.shape}")
    return times


def start(site: Site) -> list[Quality]:
    folder = site.folder / "start"
    isolated(_write, folder, _IMAGENET)
    rounds = [[isolated(_seconds, each, folder) for each in (_ours, _torchs)] for _ in range(_ROUNDS)]
    contenders = list(zip(*rounds, strict=True))
    first = [statistics.median(times[0] for times in each) for each in contenders]
    later = [[1000 * seconds for times in each for seconds in times[1:]] for each in contenders]
    ours, torchs = (f"{statistics.median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})" for each in later)
    measure = f"torch's {torchs} from making a loader to its first batch and its end, over our {ours}"
    ratio = statistics.median(later[1]) / statistics.median(later[0])
    once = f"the same for a process's first loader: {first[1]:.2f} s over {first[0]:.2f} s"
    return [
        Quality("start", measure, ratio, 0.5, 1, at_least=True),
        Quality("start", once, first[1] / first[0], None, None),
    ]
