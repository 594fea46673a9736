"""torch's `DataLoader`, with `async for` and workers that cannot hang or crash the job."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import ChainDataset, Dataset, Sampler

from aioloader import checks
from aioloader.dropin.fetcher import only_async_iterable
from aioloader.dropin.iterator import BatchIterator, IteratorStats
from aioloader.dropin.resume import Checkpointer
from aioloader.dropin.sampling import Sampling
from aioloader.dropin.state import SavedState
from aioloader.engine import options
from aioloader.engine.faults import SKIPS_KEPT, Errors, FaultPolicy
from aioloader.engine.stream import Skip
from aioloader.engine.thread import Closing
from aioloader.engine.watchdog import STALL
from aioloader.epoch import before_use
from aioloader.observe.meters import Meters
from aioloader.observe.stats import Stats, snapshot
from aioloader.pipeline import Pipeline
from aioloader.ranks.world import Shard, own_rank
from aioloader.state.format import decode
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import DeviceChoice

T = TypeVar("T", covariant=True)

_IDLE_BYTES = 1 << 30


class DataLoader(torch.utils.data.DataLoader[T], Closing):
    """Takes the arguments of `torch.utils.data.DataLoader` and gives its batches, to `for` or `async for`.

    The dataset may also have an `async def __getitem__`, or an `__aiter__`. These arguments are new:

    - `device`: each batch is moved there.
    - `sample_timeout`: the seconds that one sample may take before its worker is killed and replaced.
    - `retries`: how often a sample is tried again after a timeout, a worker's death or an exception.
    - `errors`: what follows the last try: "raise", "skip", or a function of the error that returns one of them.
    - `snapshot_every_n_steps`: the batches between two calls of an iterable dataset's `state_dict`.
    """

    # The arguments are spelt out, and kept under their own names, because Lightning rebuilds a loader from them.
    def __init__(
        self,
        dataset: Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: str | int | torch.device | None = None,
        sample_timeout: float | None = None,
        retries: int = 0,
        errors: Errors = "raise",
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        if isinstance(dataset, Pipeline):
            raise TypeError("DataLoader takes a dataset: pass a Pipeline to aioloader.Loader")
        super().__init__(
            ChainDataset([]) if only_async_iterable(dataset) else dataset,  # any IterableDataset, for its checks
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if only_async_iterable(dataset):
            vars(self)["dataset"] = dataset
        self.in_order = in_order  # set here, because torch before 2.6 has no such argument
        self.device = device
        self.sample_timeout = sample_timeout
        self.retries = retries
        self.errors = errors
        self.snapshot_every_n_steps = snapshot_every_n_steps
        checks.whole("snapshot_every_n_steps", snapshot_every_n_steps or 0, least=0)
        self._policy()
        self._start_afresh()

    def __iter__(self) -> BatchIterator:
        return self._epoch(async_for=False)

    def __aiter__(self) -> BatchIterator:
        return self._epoch(async_for=True)

    @property
    def device(self) -> torch.device | None:
        """Where the latest iteration's batches go. Before the first, where they would go if it began now."""
        return self._device.fixed or self._device.resolve()

    @device.setter
    def device(self, name: str | int | torch.device | None) -> None:
        self._device = DeviceChoice(name)
        vars(self)["device"] = name  # Lightning reads it there, and each rank must resolve it for itself.

    @property
    def skipped(self) -> list[Skip]:
        """The latest epoch's latest thousand skips."""
        return list(self._skipped)

    def stats(self) -> Stats:
        """Counts and times for all epochs so far, and what limits the rate."""
        iterator = self._latest() if self._latest else None
        return snapshot(self._meters, 0.0 if iterator is None else iterator.stats.running_for)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Records a timeline inside the `with` block, and writes it to `path` as JSON that Perfetto opens."""
        return self._meters.tap.writing(path)

    def state_dict(self, all_ranks: bool = False) -> dict[str, str]:
        """The position after the last batch that was delivered. Read-ahead is not in it.

        With `all_ranks`, which every rank must then ask for, it has the positions of them all.
        """
        own = self._snapshot()()
        return Shard().gather(own, STALL) if all_ranks else own

    def _snapshot(self) -> Callable[[], dict[str, str]]:
        """Takes the position now. Most of the time goes into encoding it, which is left to the call."""
        return partial(self._checkpointer.save(self).encode, Sampling(self).signature(self), own_rank())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from `state`, and ends the current one."""
        saved = SavedState.parse(decode(state, own_rank()), Sampling(self).signature(self))
        saved.check_workers(self.num_workers)
        if self._latest and (iterator := self._latest()) is not None:
            iterator.close()
        self._checkpointer.load(self, saved)

    def close(self) -> None:
        """Ends persistent workers now. Others end with their iterator, and all with the loader."""
        kept, self._iterator = self._iterator, None
        if isinstance(kept, BatchIterator):
            kept.close()

    async def aclose(self) -> None:
        """As `close`, without blocking the loop."""
        if isinstance(self._iterator, BatchIterator):
            await self._iterator.aclose()
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts without workers, counts, buffers or a position."""
        return vars(self) | dict.fromkeys(("_iterator", "_latest", "_meters", "_skipped", "_checkpointer", "_pool"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.device = state["device"]
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._meters = Meters()
        self._skipped: deque[Skip] = deque(maxlen=SKIPS_KEPT)
        self._checkpointer = Checkpointer()
        self._latest: weakref.ref[BatchIterator] | None = None
        self._pool = BufferPool(_IDLE_BYTES)

    def _policy(self) -> FaultPolicy:
        timeout = checks.seconds("sample_timeout", self.sample_timeout)
        return FaultPolicy(timeout, checks.whole("retries", self.retries, least=0), options.check_errors(self.errors))

    def _new_iterator(self) -> BatchIterator:
        stats = IteratorStats(self._meters, self._skipped, self.num_workers, ordered=self.in_order)
        make = partial(BatchIterator, self, self._policy(), self.snapshot_every_n_steps, stats)
        return self._checkpointer.begin(self, make, same_workers=False)

    def _epoch(self, *, async_for: bool) -> BatchIterator:
        before_use.get()(self)
        with self._checkpointer.starting(self):
            kept = self._iterator
            if isinstance(kept, BatchIterator) and not (kept.closed or kept.forked):
                kept.next_epoch(self, self._checkpointer.begin(self, lambda recorder: recorder, same_workers=True))
                return kept
            if self.timeout and not self.num_workers:
                raise ValueError("timeout= needs num_workers > 0; sample_timeout= works without workers")
            iterator = self._new_iterator()
            self._latest = weakref.ref(iterator)
            try:
                iterator.start(self, self._device, self._pool, async_for=async_for)
            except BaseException:
                iterator.close()
                raise
            self._iterator = iterator if self.persistent_workers else None
            return iterator
