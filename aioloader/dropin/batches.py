"""What a batch is made from, and what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from aioloader import checks
from aioloader.dropin.positions import DatasetPosition
from aioloader.engine.faults import FaultPolicy
from aioloader.errors import CollateError
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator

STAGE = "dataset"


def only_async_iterable(dataset: object) -> bool:
    """It has `__aiter__` and no indices. torch does not know such a dataset: an IterableDataset needs `__iter__`."""
    indexed = getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    return hasattr(dataset, "__aiter__") and not indexed


def is_iterable(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or only_async_iterable(dataset)


@dataclass
class BatchRequest:
    """One batch to make. For an iterable dataset only the number of indices matters."""

    number: int
    epoch: int
    indices: list[Any]
    worker: int = 0
    as_given: Any = None  # the indices, if the batch sampler's own object is not a list
    shared_seed: int | None = None  # torch's, for a DataPipe
    start: int = 0  # how many samples the epoch has before it
    # What earlier tries, whose worker is gone, have found out. A sample is known by its offset in `indices`.
    tries: dict[int, int] = field(default_factory=dict)
    timeouts: dict[int, int] = field(default_factory=dict)
    skipped: frozenset[int] = frozenset()
    singly: bool = False


class BatchResult:
    """What became of a request. An error is data here, because torch's iterator can go on after one."""

    position: DatasetPosition | None = None  # after this batch
    batch: Any = None
    has_batch = False
    exhausted = False  # the worker's iterable has ended
    error: Any = None
    fatal = False
    retries = 0
    count = 0
    began = 0.0  # by `perf_counter`, which the processes of one machine share
    fetch_seconds = 0.0
    collate_seconds = 0.0

    def __init__(self, request: BatchRequest) -> None:
        self.epoch = request.epoch
        self.number = request.number
        self.worker = request.worker
        self.skips: list[tuple[Any, Any]] = []  # each sample's index, and its error


class TorchCollator(Collator):
    """Its errors give remedies that a `DataLoader` has."""

    option, option_of, in_map, by_filter = "collate_fn=", "the DataLoader", "in the dataset", "in a collate_fn"

    def _surplus(self, path: str, position: int) -> None:
        self._fail(
            f"field {path} is in {self._describe(position)} but not in {self._describe(0)}",
            "Give every sample the same keys in the dataset. To leave the field out of such a batch, as torch does, "
            "pass collate_fn=lambda samples: torch.utils.data.default_collate(samples).",
        )

    def _long_list(self, path: str) -> None:
        """A program that was written for torch expects it."""

    def _check_kinds(self, values: Sequence[Any], path: str, kinds: tuple[type, ...]) -> None:
        if any(getattr(value, "is_nested", False) for value in values):
            message = "nested tensors cannot be stacked by default: pass a collate_fn that joins them"
            raise CollateError(message) from None
        super()._check_kinds(values, path, kinds)


@dataclass(frozen=True)
class FetchOptions:
    """What is the same for all the batches of an iterator."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    policy: FaultPolicy
    base_seed: int
    batch_size: int
    snapshot_every: int | None  # batches between two of an iterable's own states

    @cached_property
    def iterable(self) -> bool:
        return is_iterable(self.dataset)

    @cached_property
    def is_async(self) -> bool:
        if self.iterable:
            return hasattr(self.dataset, "__aiter__")
        return hasattr(self.dataset, "__getitem__") and checks.is_async(self.dataset.__getitem__)

    def collate(self, result: BatchResult, samples: Any, names: Sequence[Any], pool: BufferPool) -> BatchResult:
        """Gives `result` its batch."""
        samples = samples if self.batched else samples[0]
        if self.collate_fn is default_collate and isinstance(samples, list | tuple):
            collator = TorchCollator(pool, lambda at: f"sample {names[at]!r}", f" (batch {result.number})")
            result.batch = collator.batch(samples)
        else:
            result.batch = self.collate_fn(samples)
        result.has_batch, result.count = True, len(names)
        return result
