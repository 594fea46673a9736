"""The work. Every contender gets the same per-sample functions, and every batch is `[data, indices]`."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

BLOBS = 12_000
JPEGS = 1_280


class Tiny:
    def __init__(self, length: int) -> None:
        self.rows = np.random.default_rng(0).random((length, 32), np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.rows[index], index


class Large:
    def __init__(self, length: int) -> None:
        self.length = length
        self.image = np.random.default_rng(0).random((3, 224, 224), np.float32)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.image * np.float32(index), index


class PurePython:
    """About 0.8 ms of bytecode for each sample."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        total = index
        for step in range(11_000):
            total = (total * 31 + step) % 65521
        return np.array([total]), index


def as_array(sample: tuple[bytes, int]) -> tuple[Any, int]:
    return np.frombuffer(bytearray(sample[0]), np.uint8), sample[1]


def decode_jpeg(sample: tuple[bytes, int]) -> tuple[Any, int]:
    image = Image.open(io.BytesIO(sample[0])).resize((224, 224), Image.Resampling.BILINEAR)
    return np.array(image), sample[1]


@dataclass(frozen=True)
class Workload:
    """Either a dataset, or files on the server and what to do with each one's `(bytes, index)`."""

    length: int
    batch: int
    target: float  # times the best peer
    stretch: float
    dataset: Callable[[int], Any] | None = None
    path: str = ""
    decode: Callable[[tuple[bytes, int]], Any] = as_array
    on: str = "thread"
    workers: int | None = None  # through `aioloader.DataLoader`, against torch's with the same arguments
    steady: bool = True  # part of an epoch shows the rate of a whole one

    def urls(self, server: str) -> list[tuple[str, int]]:
        return [(server + self.path.format(index), index) for index in range(self.length)]


WORKLOADS = {
    "tiny": Workload(200_000, 256, 2, 4, dataset=Tiny),
    "large": Workload(4_096, 64, 4, 7, dataset=Large),
    "python": Workload(4_000, 32, 0.95, 1.05, dataset=PurePython, on="process"),
    "remote": Workload(BLOBS, 64, 1.6, 3, path="/slow/{}.bin"),
    "jpeg": Workload(JPEGS, 32, 1.3, 1.5, path="/slow/{}.jpg", decode=decode_jpeg),
    "tail": Workload(6_400, 64, 2.5, 4, path="/tail/{}.bin", steady=False),
    "drop-in-tiny-0": Workload(200_000, 256, 0.95, 4, dataset=Tiny, workers=0),
    "drop-in-tiny-2": Workload(200_000, 256, 2, 4, dataset=Tiny, workers=2),
    "drop-in-large-0": Workload(4_096, 64, 0.95, 4, dataset=Large, workers=0),
    "drop-in-large-2": Workload(4_096, 64, 2, 4, dataset=Large, workers=2),
}


def write_files(folder: Path) -> None:
    """Random blobs of 4 KiB, and 500x375 crops of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for index in range(BLOBS):
        (folder / f"{index}.bin").write_bytes(random.bytes(4096))
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for index in range(JPEGS):
        left, top = int(random.integers(140)), int(random.integers(52))
        photographs[index % 2].crop((left, top, left + 500, top + 375)).save(folder / f"{index}.jpg", quality=90)
