"""An asyncio streaming data loader for PyTorch: `async for batch in loader`."""

from typing import TYPE_CHECKING

from aioloader.batcher.batcher import Batcher, BatcherStats
from aioloader.engine.stream import Skip
from aioloader.errors import (
    CollateError,
    FetchError,
    FormatError,
    LoaderError,
    Overloaded,
    SampleTimeout,
    StateError,
    WorkerDied,
)
from aioloader.executors.job import rng
from aioloader.loader import Loader
from aioloader.media.decode import decode
from aioloader.observe.stats import SourceStats, StageStats, Stats
from aioloader.pipeline import Pipeline
from aioloader.service.client import connect
from aioloader.service.server import Server
from aioloader.sources.mix.stage import mix
from aioloader.sources.origins import Origin
from aioloader.sources.read.read import files, read
from aioloader.sources.source import source
from aioloader.sources.tokens import tokens
from aioloader.tensors.codec import dumps, loads
from aioloader.tensors.collate import collate
from aioloader.tensors.device import to_device
from aioloader.tensors.packed import collate_packed
from aioloader.writer.writer import Writer

if TYPE_CHECKING:
    from aioloader.dropin.dataloader import DataLoader
else:

    def __getattr__(name):
        # It needs private names of torch. If one of them moves, the rest of the package still works.
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from aioloader.dropin.dataloader import DataLoader

        return DataLoader


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Batcher",
    "BatcherStats",
    "CollateError",
    "DataLoader",
    "FetchError",
    "FormatError",
    "Loader",
    "LoaderError",
    "Origin",
    "Overloaded",
    "Pipeline",
    "SampleTimeout",
    "Server",
    "Skip",
    "SourceStats",
    "StageStats",
    "StateError",
    "Stats",
    "WorkerDied",
    "Writer",
    "collate",
    "collate_packed",
    "connect",
    "decode",
    "dumps",
    "files",
    "loads",
    "mix",
    "read",
    "rng",
    "source",
    "to_device",
    "tokens",
]
