"""What a batch is made from, and what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset, IterableDataset, default_collate

from aioloader.checks import is_async
from aioloader.dropin.places import Place
from aioloader.engine.faults import FaultPolicy
from aioloader.errors import CollateError
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator
from aioloader.tensors.moving import tensors_in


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
    lane: int = 0
    as_given: Any = None  # the indices, if the batch sampler's own object is not a list
    shared_seed: int | None = None  # torch's, for a DataPipe
    start: int = 0  # how many samples the epoch has before it
    # What earlier tries, whose worker is gone, have found out. Samples are counted by place in `indices`.
    tries: dict[int, int] = field(default_factory=dict)
    timeouts: dict[int, int] = field(default_factory=dict)
    without: set[int] = field(default_factory=set)
    singly: bool = False


class BatchResult:
    """What became of an order. An error is data here, because torch's iterator can go on after one."""

    def __init__(self, order: BatchRequest) -> None:
        self.epoch = order.epoch
        self.number = order.number
        self.lane = order.lane
        self.place: Place | None = None  # of its reader, afterwards
        self.batch: Any = None
        self.has_batch = False
        self.exhausted = False  # the worker's iterable has ended
        self.error: Any = None
        self.fatal = False
        self.skips: list[tuple[Any, Any]] = []  # each sample's index, and its error
        self.retries = 0
        self.count = 0
        self.began = 0.0  # by `perf_counter`, which the processes of one machine share
        self.seconds = (0.0, 0.0)  # in the dataset, and collating


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    policy: FaultPolicy
    base_seed: int
    batch_size: int
    snapshot_every: int | None  # batches between two of an iterable's own states
    strict: bool  # a replay that differs is an error, and not a warning

    @property
    def iterable(self) -> bool:
        return is_iterable(self.dataset)

    @property
    def is_async(self) -> bool:
        if self.iterable:
            return hasattr(self.dataset, "__aiter__")
        return is_async(self.dataset.__getitem__) if hasattr(self.dataset, "__getitem__") else False

    def collate(self, samples: Any, names: Sequence[Any], number: int, pool: BufferPool) -> Any:
        if self.collate_fn is not default_collate or not isinstance(samples, list | tuple):
            return self.collate_fn(samples)
        try:
            return Collator(pool, lambda at: f"sample {names[at]!r}", f" (batch {number})").batch(samples)
        except RuntimeError:
            refuse_nested(samples)
            raise


def refuse_nested(samples: Sequence[Any]) -> None:
    if any(tensor.is_nested for tensor in tensors_in(samples)):
        raise CollateError("nested tensors cannot be stacked by default: pass a collate_fn that joins them") from None
