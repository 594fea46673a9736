"""From a file of token ids to shuffled batches, in tokens a second."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

import aioloader
from bench.qualities import Quality
from bench.race import isolated
from bench.workloads import Site

_ROWS, _ROW = 1 << 15, 1024
_BATCHES = (8, 64)
_ROUNDS, _EPOCHS = 3, 2

Epoch = Callable[[], Iterable[torch.Tensor]]


def _ours(path: Path, batch: int) -> Epoch:
    loader = aioloader.Loader(aioloader.tokens(path, _ROW, "uint16").shuffle().batch(batch))
    return lambda: (each["input_ids"] for each in loader)


def _bare(path: Path, batch: int) -> Epoch:
    """As nanoGPT makes its inputs, but with one map for the whole run, and each row once in an epoch."""
    data, generator = np.memmap(path, np.uint16, "r"), np.random.default_rng(0)

    def epoch() -> Iterator[torch.Tensor]:
        for starts in (generator.permutation(_ROWS) * _ROW).reshape(-1, batch).tolist():
            yield torch.stack([torch.from_numpy(data[at : at + _ROW].astype(np.int64)) for at in starts])

    return epoch


def _rate(contender: Callable[[Path, int], Epoch], path: Path, batch: int) -> float:
    epoch = contender(path, batch)
    if sum(int(each.numpy().sum()) for each in epoch()) != np.fromfile(path, np.uint16).sum(dtype=np.int64):
        raise AssertionError(f"{contender.__name__} gave other tokens than the file holds")
    started = time.perf_counter()
    return sum(each.numel() for _ in range(_EPOCHS) for each in epoch()) / (time.perf_counter() - started)


def tokens(site: Site) -> list[Quality]:
    path = site.folder / "tokens.bin"
    np.random.default_rng(0).integers(50257, size=_ROWS * _ROW, dtype=np.uint16).tofile(path)
    found = []
    for batch in _BATCHES:
        rounds = [[isolated(_rate, each, path, batch) for each in (_ours, _bare)] for _ in range(_ROUNDS)]
        ours, bare = map(statistics.median, zip(*rounds, strict=True))
        measure = f"{ours:,.0f} tokens a second in batches of {batch}, over the {bare:,.0f} of a bare memmap loop"
        found.append(Quality("tokens", measure, ours / bare, 0.8, None, at_least=True))
    return found
