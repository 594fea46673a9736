"""What a `DataLoader`'s order depends on: its samplers, their generators, their epochs and their own states."""

import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data.dataloader import _get_distributed_settings

from aioloader.dropin.fetcher import is_iterable
from aioloader.executors.generators import GLOBALS, KINDS
from aioloader.sources.iterable.resume import is_hugging_face, is_stateful, load_if_different, own_state
from aioloader.tensors.codec import loads

_OUTER, _INNER = "sampler", "sampler.sampler"


class _BatchSamplerView:
    """Stands for torch's `BatchSampler` in its own `__iter__`, which would hide the iterator that it reads."""

    def __init__(self, batch_sampler: BatchSampler, indices: Iterator[Any]) -> None:
        self._batch_sampler = batch_sampler
        self._indices = indices

    @property
    def sampler(self) -> "_BatchSamplerView":
        return self

    def __iter__(self) -> Iterator[Any]:
        return self._indices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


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
        self.own_generators = {
            name: value
            for name, value in found.items()
            if isinstance(value, KINDS)
            and value is not torch.default_generator
            and not isinstance(value, random.SystemRandom)
        }
        self.generators = {**GLOBALS, **self.own_generators}
        # A Hugging Face dataset's order depends on its epoch, and it ignores a state from another.
        self._with_epochs = dict(self._samplers)
        if is_hugging_face(loader.dataset):
            self._with_epochs["dataset"] = loader.dataset
        self._batches = type(self._samplers[_OUTER]) is BatchSampler and not self.iterable
        # Inner ones first, so that an outer one has the last word on them. Iterators join as they are made.
        self.stateful = {path: each for path, each in reversed(self._samplers.items()) if is_stateful(each)}

    def _find(self, path: str, sampler: Any) -> None:
        if sampler is not None and not any(sampler is known for known in self._samplers.values()):
            self._samplers[path] = sampler
            for name in ("batch_sampler", "sampler"):
                self._find(f"{path}.{name}", getattr(sampler, "__dict__", {}).get(name))

    def epochs(self) -> dict[str, int]:
        found = {path: getattr(sampler, "epoch", None) for path, sampler in self._with_epochs.items()}
        return {path: epoch for path, epoch in found.items() if isinstance(epoch, int)}

    def set_epochs(self, epochs: Mapping[str, int]) -> None:
        for path, sampler in self._with_epochs.items():
            if path in epochs and getattr(sampler, "epoch", None) != epochs[path]:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epochs[path])
                else:
                    sampler.epoch = epochs[path]

    def states(self) -> dict[str, bytes]:
        return {path: own_state(each) or b"" for path, each in self.stateful.items()}

    def load(self, states: Mapping[str, bytes]) -> None:
        for path, each in self.stateful.items():
            load_if_different(each, states.get(path))

    def can_jump(self, states: Mapping[str, bytes]) -> bool:
        """Whether the states tell all. Another batch sampler than torch's may hold indices of its own."""
        paths = (_OUTER, _INNER) if self._batches else (_OUTER,)
        return all(states.values()) and any(path in states or f"iter({path})" in states for path in paths)

    def jump(self, states: Mapping[str, bytes]) -> Iterator[Any]:
        """An iterator that goes on from `states`, in the order of calls that torchdata's loader has."""
        for path, sampler in self.stateful.items():
            if path in states and path in self._samplers:
                sampler.load_state_dict(loads(states[path]))
        if self._batches:
            return self._batched(self._track(_INNER, iter(self._samplers[_INNER]), states))
        return self._track(_OUTER, iter(self._samplers[_OUTER]), states)

    def track(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """What to read in place of a new iterator of the outermost sampler, so that `states` has its state."""
        return self._read_batches() if self._batches else self._track(_OUTER, iterator, {})

    def _read_batches(self) -> Iterator[Any]:
        yield from self._batched(self._track(_INNER, iter(self._samplers[_INNER]), {}))

    def _batched(self, indices: Iterator[Any]) -> Iterator[Any]:
        return BatchSampler.__iter__(_BatchSamplerView(self._samplers[_OUTER], indices))  # type: ignore[arg-type]

    def _track(self, path: str, iterator: Iterator[Any], states: Mapping[str, bytes]) -> Iterator[Any]:
        if is_stateful(iterator):
            self.stateful = self.stateful | {(path := f"iter({path})"): iterator}
            if path in states:
                iterator.load_state_dict(loads(states[path]))  # type: ignore[attr-defined]
        return iterator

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
            *(f"a random generator in {name}" for name in sorted(self.own_generators)),
        ]
