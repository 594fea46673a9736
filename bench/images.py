"""From a folder of JPEGs to batches of random crops, beside torchvision, TurboLoader, DALI on the CPU and SPDL."""

import itertools
import statistics
import tarfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import aioloader
from aioloader.media import load_image
from aioloader.media.parts import CropOptions
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Setting, Site

_SIDE, _BATCH, _CLASSES, _ROUNDS = 224, 32, 8, 3

Epoch = Callable[[], Iterable[Any]]


class ImageFolder(NamedTuple):
    name: str
    width: int
    height: int
    count: int
    distinct: int  # The other files are copies.
    grain: float
    target: float  # over torchvision
    stretch: float


_IMAGENET = ImageFolder("imagenet", 500, 375, 512, 128, 0, 1.3, 1.8)
# An enlarged photograph is smoother than a camera's, and decodes sooner. Grain brings it to 1.5 bits a pixel.
_PHOTOS = ImageFolder("photos", 2_000, 1_500, 128, 8, 3, 1.9, 2.4)


def _write(folder: Path, images: ImageFolder) -> None:
    from sklearn.datasets import load_sample_images

    photographs, random = [Image.fromarray(each) for each in load_sample_images().images], np.random.default_rng(0)
    paths = [folder / str(index * _CLASSES // images.count) / f"{index}.jpg" for index in range(images.count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= images.distinct:
            path.write_bytes(paths[index % images.distinct].read_bytes())
            continue
        left, top = int(random.integers(140)), int(random.integers(52))
        part = photographs[index % 2].crop((left, top, left + 500, top + 375))
        pixels = np.asarray(part.resize((images.width, images.height), Image.Resampling.BICUBIC))
        grain = images.grain * random.standard_normal((images.height, images.width, 1), np.float32)
        Image.fromarray((pixels + grain).round().clip(0, 255).astype(np.uint8)).save(path, quality=90)


def _samples(folder: Path) -> list[tuple[str, int]]:
    return [(str(path), int(path.parent.name)) for path in sorted(folder.glob("*/*.jpg"))]


def _load(sample: tuple[str, int]) -> tuple[torch.Tensor, int]:
    return load_image(sample[0], size=_SIDE, crop="random", flip=True), sample[1]


def _ours(folder: Path, workers: int) -> Epoch:
    images = aioloader.files(folder, labels="folder").shuffle().map(_load)
    loader = aioloader.Loader(images.batch(_BATCH), workers=workers)
    return lambda: loader


class TorchvisionImages(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path) -> None:
        from torchvision import io
        from torchvision.transforms import v2

        self.samples, self.read, self.decode = _samples(folder), io.read_file, io.decode_jpeg
        self.transform = v2.Compose([v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        return self.transform(self.decode(self.read(path), "RGB")), label


def _torchvision(folder: Path, num_workers: int) -> Epoch:
    images = TorchvisionImages(folder)
    loader = torch.utils.data.DataLoader(images, _BATCH, True, num_workers=num_workers, persistent_workers=True)
    return lambda: loader


def _turboloader(folder: Path, prefetch_batches: int, pin_memory: bool) -> Epoch:
    """It reads only tar files, gives only float32, and has a thread for each core. `pin_memory` reuses its buffers."""
    import turboloader

    samples, archive = _samples(folder), folder.with_suffix(".tar")
    with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as file:
        for index, (path, _) in enumerate(samples):
            file.add(path, f"{index:06}.jpg")
    labels, epochs = torch.tensor([label for _, label in samples]), itertools.count()
    loader = turboloader.DataLoader(
        str(archive), _BATCH, shuffle=True, image_size=_SIDE, output_format="pytorch", train_aug=True, antialias=True,
        prefetch_batches=prefetch_batches, pin_memory=pin_memory,
    )  # fmt: skip

    def epoch() -> Iterable[Any]:
        loader.set_epoch(next(epochs))
        return ((torch.as_tensor(images), labels[about["indices"]]) for images, about in loader)

    return epoch


def _dali(folder: Path, num_threads: int) -> Epoch:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=_BATCH, num_threads=num_threads, device_id=None)
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=_BATCH)
        crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
        resized = fn.resize(crops, size=[_SIDE, _SIDE])
        return fn.transpose(fn.flip(resized, horizontal=fn.random.coin_flip()), perm=[2, 0, 1]), labels

    pipeline, batches = graph(), len(_samples(folder)) // _BATCH
    pipeline.build()
    return lambda: ([torch.from_numpy(each.as_array()) for each in pipeline.run()] for _ in range(batches))


def _spdl(folder: Path, concurrency: int) -> Epoch:
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    samples, options, random = _samples(folder), CropOptions(_SIDE, "random", flip=True), np.random.default_rng(0)
    try:
        spdl.io.demux_image(samples[0][0])
    except RuntimeError:
        raise ImportError("it needs the system's FFmpeg") from None

    def decode(sample: tuple[str, int]) -> tuple[Any, int]:
        packets = spdl.io.demux_image(sample[0])
        crop = options.choose(packets.width, packets.height)
        filters = f"crop={crop.right - crop.left}:{crop.bottom - crop.top}:{crop.left}:{crop.top},"
        filters += f"scale={_SIDE}:{_SIDE}:flags=bilinear,{'hflip,' * crop.flip}format=pix_fmts=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=filters), sample[1]

    def collate(decoded: list[tuple[Any, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = spdl.io.to_torch(spdl.io.convert_frames([frame for frame, _ in decoded]))
        return pixels.permute(0, 3, 1, 2), torch.tensor([label for _, label in decoded])

    def epoch() -> Iterable[Any]:
        builder: Any = PipelineBuilder().add_source([samples[index] for index in random.permutation(len(samples))])
        builder.pipe(decode, concurrency=concurrency).aggregate(_BATCH).pipe(collate)
        pipeline = builder.add_sink(4).build(num_threads=concurrency + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


_CONTENDERS: dict[str, tuple[Callable[..., Epoch], list[Setting]]] = {
    "aioloader": (_ours, [{"workers": count} for count in (0, 2)]),
    "torchvision": (_torchvision, [{"num_workers": count} for count in (2, 4)]),
    "TurboLoader": (_turboloader, [{"prefetch_batches": ahead, "pin_memory": True} for ahead in (0, 2)]),
    "DALI": (_dali, [{"num_threads": count} for count in (2, 4)]),
    "SPDL": (_spdl, [{"concurrency": count} for count in (2, 4)]),
}


def _rate(name: str, folder: Path, setting: Setting, epochs: int = 1) -> float:
    """Images a second, after an epoch that is checked and not timed."""
    epoch, count = _CONTENDERS[name][0](folder, **setting), 0
    dtype = torch.float32 if name == "TurboLoader" else torch.uint8
    for images, labels in epoch():
        if images.shape != (_BATCH, 3, _SIDE, _SIDE) or images.dtype != dtype:
            raise AssertionError(f"{name} delivered {images.dtype} of shape {images.shape}")
        count += len(labels)
    if count != len(_samples(folder)):
        raise AssertionError(f"{name} delivered {count} images")
    started = time.perf_counter()
    return sum(len(labels) for _ in range(epochs) for _, labels in epoch()) / (time.perf_counter() - started)


def _trial(name: str, folder: Path) -> tuple[list[float], Setting] | str:
    """The rate at the best setting and that setting, or why it cannot run."""
    try:
        tried = [([_rate(name, folder, setting)], setting) for setting in _CONTENDERS[name][1]]
    except ImportError as error:
        return str(error)
    return max(tried, key=lambda each: each[0])


def _race(site: Site, images: ImageFolder) -> list[Quality]:
    folder = site.folder / images.name
    isolated(_write, folder, images)
    trials = {name: isolated(_trial, name, folder) for name in _CONTENDERS}
    if isinstance(trials["torchvision"], str):
        raise SystemExit(f"{images.name} is measured against torchvision: {trials['torchvision']}")
    best = {name: trial for name, trial in trials.items() if not isinstance(trial, str)}
    finalists = ["aioloader", "torchvision", *sorted(list(best)[2:], key=lambda name: best[name][0])[-1:]]
    rounds = [{name: isolated(_rate, name, folder, best[name][1], 2) for name in finalists} for _ in range(_ROUNDS)]
    best |= {name: ([each[name] for each in rounds], best[name][1]) for name in finalists}

    def described(name: str) -> str:
        if name not in best:
            return f"{name} left out ({trials[name]})"
        rates, setting = best[name]
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}" if name in finalists else "one trial"
        options = ", ".join(f"{key}={value}" for key, value in setting.items())
        return f"{name} {statistics.median(rates):,.0f} ({spread}; {options})"

    ours, torchvision, *others = (statistics.median(rates) for rates, _ in best.values())
    crops = f"random crops a second from {images.width} by {images.height}"
    measure = f"{crops}, over torchvision's: {described('aioloader')}, {described('torchvision')}"
    of_others = f"the same, over the best peer's: {', '.join(map(described, list(_CONTENDERS)[2:]))}"
    return [
        Quality(images.name, measure, ours / torchvision, images.target, images.stretch, at_least=True),
        Quality(f"{images.name} peers", of_others, ours / max([torchvision, *others]), 1, None, at_least=True),
    ]


def imagenet(site: Site) -> list[Quality]:
    return _race(site, _IMAGENET)


def photos(site: Site) -> list[Quality]:
    return _race(site, _PHOTOS)
