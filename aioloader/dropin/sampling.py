"""What a `DataLoader`'s order depends on: its samplers, their generators and their epochs."""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _get_distributed_settings

from aioloader.dropin.generators import GLOBALS, KINDS
from aioloader.dropin.orders import is_iterable


class Sampling:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.iterable = is_iterable(loader.dataset)
        self._samplers: dict[str, Any] = {}
        self._find("sampler", loader._index_sampler)
        found = {"generator": loader.generator} | {
            f"{path}.{name}": value
            for path, sampler in self._samplers.items()
            for name, value in getattr(sampler, "__dict__", {}).items()
        }
        self.own = {
            name: value
            for name, value in found.items()
            if isinstance(value, KINDS)
            and value is not torch.default_generator
            and not isinstance(value, random.SystemRandom)
        }
        self.generators = {**GLOBALS, **self.own}

    def _find(self, path: str, sampler: Any) -> None:
        if sampler is not None and not any(sampler is known for known in self._samplers.values()):
            self._samplers[path] = sampler
            for name in ("batch_sampler", "sampler"):
                self._find(f"{path}.{name}", getattr(sampler, "__dict__", {}).get(name))

    def epochs(self) -> dict[str, int]:
        found = {path: getattr(sampler, "epoch", None) for path, sampler in self._samplers.items()}
        return {path: epoch for path, epoch in found.items() if isinstance(epoch, int)}

    def set_epochs(self, epochs: Mapping[str, int]) -> None:
        for path, sampler in self._samplers.items():
            if path in epochs and getattr(sampler, "epoch", None) != epochs[path]:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epochs[path])
                else:
                    sampler.epoch = epochs[path]

    def signature(self, loader: DataLoader[Any]) -> list[str]:
        """What a state must share with the loader that takes it."""
        samplers = list(self._samplers.values())
        world_size = _get_distributed_settings()[0]  # type: ignore[no-untyped-call]
        shares = [
            f"a sampler for rank {each.rank} of {each.num_replicas}"
            for each in samplers
            if hasattr(each, "rank") and hasattr(each, "num_replicas")
        ]
        data = "a dataset without a length"
        if self.iterable:
            data = f"an iterable dataset with num_workers={loader.num_workers}"
        else:
            with suppress(TypeError, NotImplementedError):
                data = f"a dataset of length {len(loader.dataset)}"  # type: ignore[arg-type]
        batching = loader.batch_sampler
        return [
            "a DataLoader",
            data,
            f"batch_size={getattr(batching, 'batch_size', None)}",
            f"drop_last={getattr(batching, 'drop_last', False)}",
            f"world size {world_size}",
            " of ".join(type(each).__name__ for each in samplers),
            *shares,
            *(f"a random generator in {name}" for name in sorted(self.own)),
        ]
