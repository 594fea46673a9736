"""From a Hugging Face dataset of JPEGs in Parquet to batches of decoded images, beside `datasets` streaming."""

import io
import os
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Setting, Site

_FILES, _PER_FILE, _SIDE, _BATCH, _ROUNDS = 8, 192, 224, 32, 3

Epoch = Callable[[], Iterable[dict[str, Any]]]


def _datasets_module(folder: Path) -> Any:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder.parent / "huggingface"))
    import datasets

    datasets.disable_progress_bars()
    return datasets


def _write(folder: Path) -> None:
    datasets, random = _datasets_module(folder), np.random.default_rng(0)
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    for file in range(_FILES):
        images = []
        for _ in range(_PER_FILE):
            coarse = Image.fromarray(random.integers(0, 256, (_SIDE // 8, _SIDE // 8, 3), np.uint8))
            coarse.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            images.append({"bytes": jpeg.getvalue(), "path": None})
        columns = {"image": images, "label": list(range(file * _PER_FILE, (file + 1) * _PER_FILE))}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"train-{file:05}-of-{_FILES:05}.parquet")


def _ours(folder: Path, workers: int) -> Epoch:
    rows = aioloader.read(folder)
    images = (rows.shard(lanes=workers) if workers else rows).map(aioloader.decode)
    loader = aioloader.Loader(images.batch(_BATCH), workers=workers)
    return lambda: loader


def _collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    pixels = [torch.from_numpy(np.asarray(row["image"])).permute(2, 0, 1) for row in rows]
    labels = torch.tensor([row["label"] for row in rows])
    return {"image": torch.utils.data.default_collate(pixels), "label": labels}


def _datasets(folder: Path, num_workers: int = 0, format: str | None = None, num_threads: int = 0) -> Epoch:
    files = str(folder / "*.parquet")
    rows = _datasets_module(folder).load_dataset("parquet", data_files=files, split="train", streaming=True)
    rows = rows.decode(num_threads=num_threads) if num_threads else rows
    loader = torch.utils.data.DataLoader(
        rows.with_format(format) if format else rows,
        _BATCH,
        collate_fn=None if format else _collate,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
    )
    return lambda: loader


_CONTENDERS: list[tuple[Callable[..., Epoch], list[Setting]]] = [
    (_ours, [{"workers": count} for count in (0, 2)]),
    (_datasets, [*({"num_workers": n} for n in (0, 2, 4)), {"num_workers": 2, "format": "torch"}, {"num_threads": 2}]),
]


def _rate(contender: Callable[..., Epoch], folder: Path, setting: Setting) -> tuple[float, int]:
    """Images a second, and a checksum of the epoch before."""
    epoch, checksum = contender(folder, **setting), 0
    for batch in epoch():
        checksum += int((batch["image"][:, :, -1].sum((1, 2)) * (batch["label"] + 1)).sum())
    started = time.perf_counter()
    return sum(len(batch["label"]) for batch in epoch()) / (time.perf_counter() - started), checksum


def parquet_images(site: Site) -> list[Quality]:
    (folder := site.folder / "parquet-images").mkdir()
    isolated(_write, folder)
    best = [(each, max(tried, key=partial(isolated, _rate, each, folder))) for each, tried in _CONTENDERS]
    rounds = [[isolated(_rate, each, folder, setting) for each, setting in best] for _ in range(_ROUNDS)]
    if len({checksum for each in rounds for _, checksum in each}) > 1:
        raise AssertionError("the contenders delivered different images")
    ours, theirs = (statistics.median(rate for rate, _ in each) for each in zip(*rounds, strict=True))
    our_setting, their_setting = (", ".join(f"{key}={value}" for key, value in each.items()) for _, each in best)
    measure = f"{ours:,.0f} decoded JPEGs of {_SIDE} by {_SIDE} a second ({our_setting}), "
    measure += f"over the {theirs:,.0f} of `datasets` streaming ({their_setting})"
    return [Quality("parquet images", measure, ours / theirs, 1.5, None, at_least=True)]
