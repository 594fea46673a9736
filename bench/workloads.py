"""The work. Every contender gets the same per-sample functions, and every batch is `[data, indices]`."""

import csv
import http.client
import io
import json
import os
import tarfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

BLOBS = 12_000
JPEGS = 1_280
SHARDS = 16
PER_SHARD = 5_000
ROWS = 200_000
OBJECTS = 4_000

Epochs = Callable[[], Iterable[Any]]
Setting = dict[str, Any]

_connections = threading.local()


def download(sample: tuple[str, int]) -> tuple[bytes, int]:
    """The quickest blocking client there is: the standard library's, with a kept connection for each thread."""
    url = urlsplit(sample[0])
    if getattr(_connections, "owner", None) != os.getpid():
        _connections.owner, _connections.http = os.getpid(), http.client.HTTPConnection(url.netloc)
    try:
        _connections.http.request("GET", url.path)
        response = _connections.http.getresponse()
    except ConnectionError:  # The server closed it while other contenders ran.
        _connections.http.close()
        _connections.http.request("GET", url.path)
        response = _connections.http.getresponse()
    return response.read(), sample[1]


class Site(NamedTuple):
    """Where the data is."""

    url: str
    folder: Path
    storage: dict[str, Any]


class Tiny:
    def __init__(self, length: int) -> None:
        self.rows = np.random.default_rng(0).random((length, 32), np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.rows[index], index


def relabel(sample: tuple[Any, int]) -> tuple[Any, int]:
    return sample[0], sample[1] + 1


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


def decode_member(record: dict[str, Any]) -> tuple[Any, int]:
    return np.frombuffer(bytearray(record["bin"]), np.uint8), int(record["cls"])


@dataclass(frozen=True)
class Workload:
    """Either a dataset, or files on the server and what to do with each one's `(bytes, index)`."""

    length: int
    batch: int
    target: float | None  # times the best peer
    stretch: float | None
    dataset: Callable[[int], Any] | None = None
    transform: Callable[[Any], Any] | None = None  # applied to the dataset's samples, in a shuffled order
    guarded: bool = False  # ours has errors="skip" and a timeout on the transform, which peers go without
    path: str = ""
    decode: Callable[[tuple[bytes, int]], Any] = as_array
    on: str = "thread"
    workers: int | None = None  # through `aioloader.DataLoader`, against torch's with the same arguments
    lanes: int | None = None  # ours has these, and `workers=2`
    steady: bool = True  # part of an epoch shows the rate of a whole one
    format: str = ""  # files of records, or "s3", against `peers`
    peers: tuple[str, ...] = ()

    def indices(self) -> Sequence[int]:
        """For peers without a sampler. It is drawn once, so they do not pay for it in an epoch."""
        return np.random.default_rng(0).permutation(self.length).tolist() if self.transform else range(self.length)

    def urls(self, server: Site) -> list[tuple[str, int]]:
        return [(server.url + self.path.format(index), index) for index in range(self.length)]


WORKLOADS = {
    "tiny": Workload(200_000, 256, 3, 5, dataset=Tiny),
    "tiny-map": Workload(200_000, 256, 2, 4, dataset=Tiny, transform=relabel),
    "tiny-skip": Workload(200_000, 256, 1.5, 3, dataset=Tiny, transform=relabel, guarded=True),
    "large": Workload(4_096, 64, 5, 9, dataset=Large),
    "python": Workload(4_000, 32, 1, 1.1, dataset=PurePython, on="process"),
    "remote": Workload(BLOBS, 64, 2.5, 3.5, path="/slow/{}.bin"),
    "jpeg": Workload(JPEGS, 32, 1.2, 1.5, path="/slow/{}.jpg", decode=decode_jpeg),
    "tail": Workload(6_400, 64, 3, 5, path="/tail/{}.bin", steady=False),
    "tar": Workload(SHARDS * PER_SHARD, 256, 1.5, 2, format="tar", peers=("SPDL", "WebDataset", "DataLoader")),
    "shards": Workload(
        SHARDS * PER_SHARD, 256, 1.5, 3, lanes=4, format="tar", peers=("SPDL", "WebDataset", "DataLoader")
    ),
    **{
        f"{format}-{name}": Workload(ROWS, 256, target, stretch, format=format, peers=(peer,))
        for format in ("jsonl", "csv", "parquet")
        for name, peer, target, stretch in (
            ("bare", "bare loop", 0.7, 1),
            ("datasets", "datasets", 1.5, 2),
        )
    },
    "s3": Workload(OBJECTS, 64, None, None, format="s3", peers=("bare obstore",)),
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
    _write_records(folder, random)


def _write_records(folder: Path, random: np.random.Generator) -> None:
    import pyarrow.parquet

    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:02}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for index in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
                for field, data in (("bin", random.bytes(1024)), ("cls", b"%d" % index)):
                    member = tarfile.TarInfo(f"{index:06}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    rows = [{"id": n, "score": n % 1000 / 8, "text": random.bytes(50).hex(" ", 4)} for n in range(ROWS)]
    (folder / "00.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "00.parquet", row_group_size=20_000)
    with (folder / "00.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
