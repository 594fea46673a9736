"""Random clips of 8 frames at 224 from 10 s H.264 files, beside a PyAV seek loop and torchcodec under a DataLoader."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

import aioloader
from aioloader.media import load_video
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Setting, Site

_WIDTH, _HEIGHT, _RATE, _SECONDS = 454, 256, 30, 10  # the size that Kinetics is usually stored at
_FRAMES, _STRIDE, _SIDE = 8, 8, 224
_FILES, _CLIPS, _BATCH, _ROUNDS = 2, 32, 2, 3
_SCALED = _WIDTH * _SIDE // _HEIGHT
_LEFT = round((_SCALED - _SIDE) / 2)

Clip = tuple[str, int]  # a file and the number of the first frame
Epoch = Iterable[torch.Tensor]


def _write(folder: Path) -> None:
    """A pan over a textured scene that an object crosses, with x264's default settings."""
    random = np.random.default_rng(0)
    for file in range(_FILES):
        layers = [random.integers(0, 86, (512 // grain, 1024 // grain, 3), np.uint8) for grain in (64, 16, 4)]
        scene = sum(np.asarray(Image.fromarray(each).resize((1024, 512), Image.Resampling.BICUBIC)) for each in layers)
        with av.open(folder / f"{file}.mp4", "w") as container:
            stream = container.add_stream("libx264", _RATE, width=_WIDTH, height=_HEIGHT, thread_type="FRAME")
            for number in range(_RATE * _SECONDS):
                window = (1.7 * number, 0.6 * number, 1.7 * number + _WIDTH, 0.6 * number + _HEIGHT)
                pixels = np.array(Image.fromarray(scene).resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR, window))
                pixels[80:176, number : number + 96] = scene[:96, -96:]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())


def _clips(folder: Path) -> list[Clip]:
    starts = np.random.default_rng(0).integers(0, _RATE * _SECONDS - _STRIDE * (_FRAMES - 1), _CLIPS)
    return [(str(folder / f"{number % _FILES}.mp4"), int(first)) for number, first in enumerate(starts)]


def _with_load_video(clip: Clip) -> torch.Tensor:
    return load_video(clip[0], _FRAMES, _RATE / _STRIDE, clip[1] / _RATE, _SIDE, "center")


def _with_pyav(clip: Clip) -> torch.Tensor:
    path, first = clip
    pictures, scaler = [], av.video.reformatter.VideoReformatter()
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        ticks = int(Fraction(1, _RATE) / stream.time_base)
        container.seek(first * ticks, stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= (first + _STRIDE * len(pictures)) * ticks:
                picture = scaler.reformat(frame, _SCALED, _SIDE, "rgb24", threads=1).to_ndarray()
                pictures.append(picture[:, _LEFT : _LEFT + _SIDE])
                if len(pictures) == _FRAMES:
                    break
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def _with_torchcodec(clip: Clip) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    path, first = clip
    decoder = VideoDecoder(path, seek_mode="approximate", transforms=[Resize((_SIDE, _SCALED))])
    return decoder.get_frames_in_range(first, first + _STRIDE * (_FRAMES - 1) + 1, _STRIDE).data[
        ..., _LEFT : _LEFT + _SIDE
    ]


class _Clips(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, clips: list[Clip], load: Callable[[Clip], torch.Tensor]) -> None:
        self._clips, self._load = clips, load

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._load(self._clips[index])


def _ours(clips: list[Clip], order: list[int], **setting: Any) -> Epoch:
    numbers = aioloader.source(lambda epoch: list(order))
    return aioloader.Loader(numbers.map(_Clips(clips, _with_load_video).__getitem__, **setting).batch(_BATCH))


def _data_loader(load: Callable[[Clip], torch.Tensor], clips: list[Clip], order: list[int], num_workers: int) -> Epoch:
    load(clips[0])  # Its workers then start with the library loaded.
    dataset = _Clips(clips, load)
    return torch.utils.data.DataLoader(dataset, _BATCH, sampler=order, num_workers=num_workers, persistent_workers=True)


_WORKERS: list[Setting] = [{"num_workers": 2}, {"num_workers": 4}]
_CONTENDERS: dict[str, tuple[Callable[..., Epoch], list[Setting]]] = {
    "aioloader": (_ours, [{"concurrency": 2}, {"concurrency": 4}]),
    "a PyAV seek loop": (partial(_data_loader, _with_pyav), _WORKERS),
    "torchcodec": (partial(_data_loader, _with_torchcodec), _WORKERS),
}


def _rate(name: str, folder: Path, setting: Setting) -> tuple[float, np.ndarray]:
    """Clips a second after a short epoch that starts every worker, and some pixels of each frame."""
    order = list(range(4 * _BATCH))
    list(loader := _CONTENDERS[name][0](_clips(folder), order, **setting))
    order[:] = range(_CLIPS)
    started = time.perf_counter()
    batches = list(loader)
    rate = _CLIPS / (time.perf_counter() - started)
    return rate, torch.cat(batches)[..., ::8, ::8].numpy().astype(np.int16)


def _has_torchcodec(folder: Path) -> bool:
    try:
        importlib.import_module("torchcodec.decoders").VideoDecoder(folder / "0.mp4")
    except (ImportError, OSError, RuntimeError):  # It needs the system's FFmpeg.
        return False
    return True


def clips(site: Site) -> list[Quality]:
    (folder := site.folder / "clips").mkdir()
    isolated(_write, folder)
    names = [name for name in _CONTENDERS if name != "torchcodec" or isolated(_has_torchcodec, folder)]
    best = {name: max(_CONTENDERS[name][1], key=lambda each: isolated(_rate, name, folder, each)[0]) for name in names}
    rounds = [{name: isolated(_rate, name, folder, best[name]) for name in names} for _ in range(_ROUNDS)]
    for name, (_, pixels) in rounds[0].items():
        # Scalers round differently, by a level or two. A frame differs from the next by about 8.
        if np.abs(pixels - rounds[0]["aioloader"][1]).mean((2, 3, 4)).max() > 3:
            raise AssertionError(f"{name} delivered other frames")
    rates = {name: statistics.median(each[name][0] for each in rounds) for name in names}
    settings = {name: ", ".join(f"{key}={value}" for key, value in best[name].items()) for name in names}
    ours = f"{rates['aioloader']:.0f} clips of {_FRAMES} frames at {_SIDE} a second ({settings['aioloader']})"
    return [
        Quality(
            "clips",
            f"{ours}, over the {rates[name]:.0f} of {name} under a DataLoader ({settings[name]})",
            rates["aioloader"] / rates[name],
            1.2,
            2,
            at_least=True,
        )
        for name in names[1:]
    ]
