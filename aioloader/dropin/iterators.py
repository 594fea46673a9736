"""A `DataLoader`'s iterator. torch's base class draws the seed and the sampler, so the order of draws is its own."""

import itertools
import math
import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data import dataloader as torch_loader

from aioloader.dropin import engines
from aioloader.dropin.fetcher import Fetcher
from aioloader.dropin.journal import Journal
from aioloader.dropin.lanes import TorchWorker
from aioloader.dropin.orders import BatchRequest, BatchResult, Recipe
from aioloader.dropin.reader import Reader
from aioloader.dropin.stages import Orders
from aioloader.dropin.tally import EpochTally
from aioloader.dropin.worker import DatasetService
from aioloader.errors import BatchTimeout, LoaderError
from aioloader.executors.process.launch import launcher
from aioloader.iteration import Iteration, Nothing
from aioloader.loader import Loader
from aioloader.observe.meters import Meters
from aioloader.tensors.choice import current_gpu
from aioloader.tensors.device import Arriving, to_device

if TYPE_CHECKING:
    from aioloader.dropin.dataloader import DataLoader

_ASYNC_AHEAD = 64  # samples of an async dataset that are under way in this process
_LOOK_EVERY = 0.05  # seconds between a waiting consumer's looks for a worker to replace


def _shut(owner: int, loaders: list[Loader[BatchResult]], lanes: Sequence[TorchWorker]) -> None:
    if os.getpid() != owner:  # A forked worker inherits the finalizers of its parent's other iterators.
        return
    for lane in lanes:
        lane.interrupt()
    for loader in loaders:
        loader.close()
    for lane in lanes:
        lane.close()


def _next_by(results: Iteration[BatchResult], deadline: float) -> Any:
    """`Nothing` after the deadline, and None at the end."""
    try:
        return results.next_by(deadline)
    except StopIteration:
        return None


class BatchIterator(torch_loader._BaseDataLoaderIter):
    """It keeps a fixed number of orders outstanding, and reads the sampler on the consumer's thread."""

    def __init__(self, loader: "DataLoader[Any]", journal: Journal) -> None:
        progress = journal.progress
        with journal.opening():
            super().__init__(loader)
            if progress.number:  # Persistent workers drew their seed in an epoch before the state was saved.
                journal.reopen()
            else:
                progress.seed = int(self._base_seed)
            if progress.reopens or progress.number:
                super()._reset(loader, first_iter=True)
        self._recipe = Recipe(
            self._dataset,
            self._collate_fn,
            self._auto_collation,
            self._drop_last,
            loader._policy(),
            progress.seed,
            loader.batch_size or 1,
            loader.snapshot_every_n_steps,
            journal.strict,
        )
        self._device: torch.device | None = None
        self._has_loaded = loader._history.has_loaded
        self._in_order = loader.in_order
        self._pool = loader._pool
        self._record = loader._record
        self._orders = Orders()
        self._ahead = 0  # orders to keep outstanding; with none, each is made on demand
        self._inline: Reader | None = None
        self._results: Iteration[BatchResult] | None = None
        self._streams = False  # the engine reads the dataset to its end, without orders
        self._lanes: list[TorchWorker] = []
        self._loaders: list[Loader[BatchResult]] = []
        self._pid = os.getpid()
        self._shutdown = weakref.finalize(self, _shut, self._pid, self._loaders, self._lanes)
        self._begin(journal)

    def _begin(self, journal: Journal) -> None:
        progress, lanes = journal.progress, max(1, self._num_workers)
        self._journal, self._epoch = journal, progress.number
        self._tally = EpochTally(self._record, self._num_workers, progress.delivered, ordered=self._in_order)
        self._load: Counter[int] = Counter()  # outstanding orders in each lane
        self._active = [True] * lanes
        self._turns = itertools.islice(itertools.cycle(range(lanes)), progress.turn, None)
        self._num_yielded = progress.delivered
        jumped = journal.jump()
        self._sampler_iter = journal.sampling.watch(self._sampler_iter) if jumped is None else jumped
        journal.replay(self._read_sampler)

    @property
    def closed(self) -> bool:
        return not self._shutdown.alive

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def start(self, loader: "DataLoader[Any]", *, waits: bool) -> None:
        """`waits`: the consumer is async, so the dataset must not run on its thread."""
        recipe = self._recipe
        if isinstance(recipe.dataset, IterDataPipe | MapDataPipe) and not self._num_workers:
            torch.utils.data.graph_settings.apply_sharding(recipe.dataset, self._world_size, self._rank)
        if self._num_workers:
            self._start_workers(loader)
        gpu = loader._device.fix()  # It may start the CUDA driver, which workers forked later could not use.
        self._device = loader._device.fixed
        # A block is pinned through the current GPU, where it must not make a context for nothing.
        self._pool.pinned = self._device == torch.device("cuda", gpu) and gpu == current_gpu()
        if self._num_workers:
            pipeline = engines.in_workers(self._orders, self._lanes, self._ahead)
        elif recipe.is_async or recipe.policy.timeout:
            self._streams = recipe.iterable
            self._ahead = max(2, _ASYNC_AHEAD // recipe.batch_size) if recipe.is_async and not self._streams else 0
            if self._streams:
                placed = not self._journal.engine_resumes()
                start = self._journal.start_of(0) if placed else None
                pipeline = engines.streamed(recipe, self._pool, start, placed=placed)
            else:
                pipeline = engines.sample_by_sample(self._orders, recipe, self._pool)
        else:
            reader = Reader(Fetcher(recipe, self._pool, memoryview(bytearray(64)).cast("q")), recipe)
            if not waits:
                self._inline = reader
                self._journal.restart(reader)
                return
            pipeline = engines.in_a_thread(self._orders, reader, self._journal.start_of(0))
        measures = not self._num_workers and (recipe.is_async or recipe.policy.timeout)
        meters = self._record.meters
        # A thread that calls the dataset reports its own times, which must not be traced twice.
        tap = meters.tap if measures or self._num_workers else None
        engine = engines.EngineLoader(
            pipeline,
            Meters(meters.stages if measures else None, tap),
            pins=self._pin_memory,
            device=self._device,
            on_skip=self._record.skipped.append,
            seed=recipe.base_seed,
            ordered=self._in_order or not self._num_workers,
            prefetch=max(1, self._ahead) if recipe.is_async or not self._streams else 0,
        )
        self._loaders.append(engine)
        if self._streams and not placed:
            self._journal.follow(engine)
        self._top_up()
        self._results = engine.__aiter__() if waits else iter(engine)

    def _start_workers(self, loader: "DataLoader[Any]") -> None:
        assert loader.prefetch_factor is not None
        self._ahead = loader.prefetch_factor * self._num_workers
        init = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(torch_loader._sharding_worker_init_fn, init, self._world_size, self._rank)
        launch = launcher(loader.multiprocessing_context or torch.multiprocessing)
        progress, count = self._journal.progress, self._num_workers
        # Workers that have no saved generators to go on from must not repeat the first draws.
        generation = 0 if progress.places else progress.number << 32 | progress.delivered
        for number in range(count):
            service = DatasetService(self._recipe, init, number, count, generation, self._journal.start_of(number))
            self._lanes.append(TorchWorker(launch, service))
            self._lanes[-1].start()

    def _reset(self, loader: "DataLoader[Any]", first_iter: bool = False) -> None:
        """The next epoch of persistent workers. As with torch, they first finish the orders that they have."""
        journal = loader._history.begin(loader, lambda journal: journal, same_workers=True)
        with journal.opening():
            super()._reset(loader, first_iter)
        self._begin(journal)
        self._top_up()

    def _top_up(self) -> None:
        for _ in range(self._ahead):
            self._order()

    def _read_sampler(self) -> BatchRequest | None:
        index: Any = next(self._sampler_iter, Nothing)
        sampling = self._journal.sampling
        if index is Nothing and self._has_loaded and sampling.stateful and not self._journal.progress.drawn:
            # The sampler has resumed at the end of its last epoch.
            self._sampler_iter = sampling.watch(iter(self._index_sampler))
            index = next(self._sampler_iter, Nothing)
        if index is Nothing:
            return None
        indices = (index if isinstance(index, list) else list(index)) if self._auto_collation else [index]
        as_given = None if index is indices or not self._auto_collation or isinstance(index, Iterator) else index
        return BatchRequest(0, self._epoch, indices, 0, as_given, self._shared_seed)

    def _next_order(self) -> BatchRequest | None:
        if not any(self._active) or not (order := self._journal.draw(self._read_sampler)):
            return None
        share = max(1, self._ahead) // sum(self._active)
        for lane in itertools.islice(self._turns, len(self._active)):
            if self._active[lane] and (self._in_order or not self._lanes or self._load[lane] < share):
                break
        else:
            lane = self._active.index(True)
        order.lane = lane
        return order

    def _order(self) -> None:
        if order := self._next_order():
            self._load[order.lane] += 1
            self._orders.put(order)

    def _expects_more(self) -> bool:
        if self.forked:
            raise LoaderError("this iterator was made before the process forked: call iter() on the DataLoader here")
        if not (self.closed or self._streams or self._ahead or self._load.total()):
            self._order()
        return not self.closed and (self._streams or self._load.total() > 0)

    def _next_look(self, deadline: float) -> float:
        """Replaces the workers that have died. Returns when a wait for a batch must end, to do so again."""
        for lane in self._lanes:
            if lane.wants_worker:
                lane.replace_worker()
        return min(deadline, time.monotonic() + _LOOK_EVERY) if self._lanes else deadline

    def _hold(self) -> None:
        if self._journal.held is not None and self._inline is not None:
            self._journal.redraw()
        # A batch that is being made on demand, after a wait that was cancelled, may have changed the dataset.
        if self._ahead or not self._load.get(0) or self._journal.held is None:
            self._journal.hold()

    def __next__(self) -> Any:
        started = time.perf_counter()
        self._hold()
        try:
            batch = self._next(time.monotonic() + (self._timeout or math.inf))
        except Exception:
            if self._engine_failed():
                self.close()
            raise
        finally:
            self._tally.waited(started)
        if batch is Nothing and self._ends():
            self._shutdown()
        self._journal.held = None  # Last of all: until here, Ctrl-C would lose the batch.
        if batch is Nothing:
            raise StopIteration
        return batch

    def _next(self, deadline: float) -> Any:
        while self._inline is not None and (order := self._next_order()):
            with self._journal.drawing():
                loaded = self._inline.load(order)
            if (batch := self._accept(engines.pin(loaded) if self._pin_memory else loaded)) is not Nothing:
                return batch
        while self._results is not None and self._expects_more():
            if (loaded := _next_by(self._results, self._next_look(deadline))) is None:
                break
            if (batch := self._receive(loaded, deadline)) is not Nothing:
                return batch
        return Nothing

    def __aiter__(self) -> "BatchIterator":
        return self

    async def __anext__(self) -> Any:
        if self._inline is not None:
            raise TypeError("this iterator is for `for`: use `async for` or aiter() on the DataLoader itself")
        started = time.perf_counter()
        self._hold()
        try:
            batch = await self._anext(time.monotonic() + (self._timeout or math.inf))
        except Exception:
            if self._engine_failed():
                await self.aclose()
            raise
        finally:
            self._tally.waited(started)
        if batch is Nothing and self._ends():
            await self.aclose()
        self._journal.held = None
        if batch is Nothing:
            raise StopAsyncIteration
        return batch

    async def _anext(self, deadline: float) -> Any:
        while self._results is not None and self._expects_more():
            loaded: Any = Nothing
            with anyio.move_on_after(self._next_look(deadline) - time.monotonic()):
                loaded = await anext(self._results, None)
            if loaded is Nothing:  # On a busy loop, the time can run out before it has looked at all.
                loaded = _next_by(self._results, 0)
            if loaded is None:
                break
            if (batch := self._receive(loaded, deadline)) is not Nothing:
                return batch
        return Nothing

    def _engine_failed(self) -> bool:
        """Then the iterator must close, or its next call would record the epoch as finished."""
        return self._results is not None and self._results._epoch.over

    def _ends(self) -> bool:
        if not self.closed:
            self._journal.finish(unseen=self._streams)
        if error := self._tally.finish():
            self.close()
            raise error
        return not self._persistent_workers

    def close(self) -> None:
        self._inline = None
        self._shutdown()

    async def aclose(self) -> None:
        for loader in () if self.forked else self._loaders:
            await loader.aclose()
        self.close()

    def _receive(self, loaded: Any, deadline: float) -> Any:
        if loaded is Nothing:
            if time.monotonic() < deadline:
                return Nothing
            raise self._timeout_error()
        if loaded.epoch != self._epoch and not loaded.fatal:
            self._journal.commit(loaded)
            return Nothing
        self._load[loaded.lane] -= 1
        return self._accept(loaded)

    def _accept(self, loaded: BatchResult) -> Any:
        if not loaded.fatal:
            self._journal.commit(loaded)
        self._active[loaded.lane] &= not loaded.exhausted
        if self._ahead:
            self._order()
        error = self._tally.add(loaded) or loaded.error
        if error is not None:
            if loaded.fatal or error is not loaded.error:
                self.close()
            loaded.error = self._journal.held = None
            try:
                raise error
            finally:
                del error  # Or this frame and the error would keep each other, and the workers, alive.
        if not loaded.has_batch:
            return Nothing
        self._num_yielded += 1
        if self._IterableDataset_len_called is not None and self._num_yielded > self._IterableDataset_len_called:
            self._warn_of_length()
        if type(loaded.batch) is Arriving:
            return loaded.batch.receive()
        return loaded.batch if self._device is None else to_device(loaded.batch, self._device)

    def _warn_of_length(self) -> None:
        # It starts with torch's words, so that a filter for that warning still matches.
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._IterableDataset_len_called}, "
            f"but it has given {self._num_yielded} batches."
        )
        if self._num_workers:
            message += " Each worker reads the whole dataset, unless __iter__ divides it by get_worker_info()."
        self._IterableDataset_len_called = None
        warnings.warn(message, stacklevel=5 if self._inline else 6)

    def _timeout_error(self) -> BatchTimeout:
        busy = [lane for lane in self._lanes if lane.busy_since is not None]
        message = f"DataLoader timed out after {self._timeout} seconds"
        if not busy:
            return BatchTimeout(message)
        lane = min(busy, key=lambda lane: lane.busy_since or 0)
        (sample, where), remote = lane.whereabouts(), lane.remote
        stack = remote.stack() if remote else ""
        return BatchTimeout(f"{message}, waiting for {where}. It was at:\n{stack.rstrip()}", sample, stack)
