"""A `DataLoader`'s iterator. torch's base class draws the seed and the sampler, so the order of draws is its own."""

import itertools
import math
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import anyio
import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe
from torch.utils.data import dataloader as torch_loader

from aioloader.dropin.background import RequestQueue, open_results, pin
from aioloader.dropin.child import DatasetService
from aioloader.dropin.fetcher import STAGE, BatchRequest, BatchResult, Fetcher, FetchOptions
from aioloader.dropin.resume import EpochRecorder
from aioloader.dropin.workers import TorchWorker, timeout_error
from aioloader.engine.faults import FaultPolicy, SkipLimit
from aioloader.engine.run import Settings
from aioloader.engine.stream import Notice, SampleCounts, Skip
from aioloader.engine.watchdog import STALL
from aioloader.epoch import Epoch, LoaderParts, Nothing
from aioloader.errors import LoaderError
from aioloader.observe.meters import Meters
from aioloader.order.cursors import Positions
from aioloader.process.launch import launcher
from aioloader.sources.iterable.resume import is_stateful
from aioloader.state.format import State
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import Arriving, DeviceChoice, current_gpu, to_device

_ASYNC_AHEAD = 64  # samples of an async dataset that are under way in this process
_LOOK_EVERY = 0.05  # seconds between a waiting consumer's looks for a worker to replace
_UNBOUNDED = 1 << 60  # torch's `prefetch_factor` bounds read-ahead


class IteratorStats:
    """Turns what the fetchers report into a `DataLoader`'s stats and skips."""

    def __init__(self, meters: Meters, skipped: deque[Skip], workers: int, *, ordered: bool) -> None:
        self.meters = meters
        self.skipped = skipped
        meters.num_workers = workers
        self.at_once = max(1, workers)  # batches that are made side by side
        self._keeps_order = ordered and workers > 1
        self._began: float | None = None

    @property
    def running_for(self) -> float:
        began = self._began
        return 0.0 if began is None else time.perf_counter() - began

    def begin_epoch(self, delivered: int) -> None:
        self.stop_clock()
        self.skipped.clear()
        self._first = not self.meters.batches
        self._limit = SkipLimit("auto")
        self._counts = SampleCounts()
        self._counts.seen = delivered  # so that a bad end of a resumed epoch is not taken for all of it
        self._began = time.perf_counter()

    def stop_clock(self) -> None:
        self._began, self.meters.elapsed = None, self.meters.elapsed + self.running_for

    def add(self, result: BatchResult) -> LoaderError | None:
        """Returns the error that ends the run, if too much has been skipped."""
        meters, counts = self.meters, self._counts
        dataset = meters.stage(1, STAGE)
        meters.batches += result.has_batch
        dataset.retries += result.retries
        if seconds := result.fetch_seconds:
            if self._keeps_order and dataset.count and dataset.is_straggler(seconds, result.count):
                dataset.straggled(seconds, time.perf_counter(), "a batch")
            dataset.record(result.count, seconds, self.at_once, (), result.began)
            collate = meters.stage(3, "collate")
            collate.record(
                result.has_batch, result.collate_seconds, meters.num_workers or 1, (), result.began + seconds
            )
        # In a batch that kept some samples, the skips are not known to be in a row: none gets the next position.
        counts.seen += result.count and result.count + len(result.skips)
        for index, error in result.skips:
            self.skipped.append(skip := Skip(index, STAGE, error, index=index))
            dataset.skips += 1
            counts.seen += not result.count
            counts.skipped += 1
            if too_many := self._limit.add(Notice(Positions(None), (), skip, dataset, counts, counts.seen)):
                return too_many
        return None

    def end_epoch(self) -> LoaderError | None:
        """The verdict on the whole epoch, given once."""
        self.stop_clock()
        limit, self._limit = self._limit, SkipLimit(None)
        return limit.finish()

    def waited(self, since: float) -> None:
        self.meters.waited(since, time.perf_counter(), first=self._first)
        self._first = False


def _shut(owner: int, stats: IteratorStats, parts: LoaderParts, workers: Sequence[TorchWorker]) -> None:
    if os.getpid() != owner:  # A forked worker inherits the finalizers of its parent's other iterators.
        return
    stats.stop_clock()
    for worker in workers:
        worker.interrupt()
    parts.close()
    for worker in workers:
        worker.close()


class BatchIterator(torch_loader._BaseDataLoaderIter):
    """It keeps a fixed number of requests outstanding, and reads the sampler on the consumer's thread."""

    def __init__(
        self,
        loader: DataLoader[Any],
        policy: FaultPolicy,
        snapshot_every: int | None,
        stats: IteratorStats,
        recorder: EpochRecorder,
    ) -> None:
        progress = recorder.progress
        with recorder.starting():
            super().__init__(loader)
            if progress.number:  # Persistent workers drew their seed in an epoch before the state was saved.
                recorder.undo_start()
            else:
                progress.seed = int(self._base_seed)
            if progress.reopens or progress.number:
                self._reset(loader, first_iter=True)
        self._options = FetchOptions(
            self._dataset,
            self._collate_fn,
            self._auto_collation,
            self._drop_last,
            policy,
            progress.seed,
            loader.batch_size or 1,
            snapshot_every,
        )
        self.stats = stats
        self._in_order = loader.in_order
        self._requests = RequestQueue()
        self._ahead = 0  # requests to keep outstanding; with none, each is made on demand
        self._inline: Fetcher | None = None  # if the consumer's thread calls the dataset
        self._results: Epoch | None = None  # otherwise: the engine's, which lasts as long as the workers
        self._workers: list[TorchWorker] = []
        self._parts = LoaderParts(BufferPool(0))
        self._pid = os.getpid()
        self._shutdown = weakref.finalize(self, _shut, self._pid, stats, self._parts, self._workers)
        self._begin(recorder)

    def _begin(self, recorder: EpochRecorder) -> None:
        progress, count = recorder.progress, max(1, self._num_workers)
        self._recorder, self._epoch = recorder, progress.number
        self.stats.begin_epoch(progress.delivered)
        self._outstanding = [0] * count  # each worker's requests
        self._active = [True] * count
        self._turns = itertools.islice(itertools.cycle(range(count)), progress.turn, None)
        self._num_yielded = progress.delivered
        self._repeatable = False  # Ctrl-C at this moment would lose nothing
        self._interrupted = False  # it came at another
        jumped = recorder.jump()
        self._sampler_iter = recorder.sampling.track(self._sampler_iter) if jumped is None else jumped
        recorder.replay(self._read_sampler)
        self._request(self._ahead)

    def next_epoch(self, loader: DataLoader[Any], recorder: EpochRecorder) -> None:
        """For persistent workers. As with torch, they first finish the requests that they have."""
        with recorder.starting():
            self._reset(loader)
        self._begin(recorder)

    @property
    def closed(self) -> bool:
        return not self._shutdown.alive

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def start(self, loader: DataLoader[Any], device: DeviceChoice, pool: BufferPool, *, async_for: bool) -> None:
        options, recorder, workers = self._options, self._recorder, self._workers
        if self._num_workers:
            self._start_workers(loader)
        elif isinstance(options.dataset, IterDataPipe | MapDataPipe):
            torch.utils.data.graph_settings.apply_sharding(options.dataset, self._world_size, self._rank)
        gpu = device.fix()  # It may start the CUDA driver, which workers forked later could not use.
        self._device = device.fixed
        pool.pinned = self._device == torch.device("cuda", gpu)
        fetcher = None if workers else Fetcher(options, pool)
        if fetcher is not None:
            fetcher.start = recorder.saved_position(0)
            if not (async_for or fetcher.by_sample):
                self._inline = fetcher
                pool.pinned = pool.pinned and gpu == current_gpu()  # Pinning makes a context on this thread's GPU.
                return recorder.begin_iterable(fetcher)
            if options.is_async and options.iterable:
                self._ahead = 1
            elif options.is_async and not is_stateful(options.dataset):  # Its state would be ahead of the position.
                self._ahead = self.stats.at_once = max(2, _ASYNC_AHEAD // options.batch_size)
        results = partial(
            open_results,
            requests=self._requests,
            fetcher=fetcher or workers,
            at_once=max(1, self._ahead),
            ordered=self._in_order or not workers,
            device=self._device,
            pins=self._pin_memory,
            meters=self.stats.meters,
        )
        # The engine passes on results, and knows nothing of their samples, skips or position.
        self._results = self._parts.epoch = self._parts.new_epoch(
            State(options.base_seed, [], 0, 0, False, None),
            results,
            settings=Settings(ahead=max(1, self._ahead), memory=_UNBOUNDED, stall=STALL, live=False),
            meters=Meters(),
            gpu=gpu,
            limit=SkipLimit(None),
            on_skip=self.stats.skipped.append,
        )
        self._request(self._ahead)
        caller = self._parts.portal() if async_for else None
        if caller or not async_for:
            self._results.begin(caller)

    def _start_workers(self, loader: DataLoader[Any]) -> None:
        assert loader.prefetch_factor is not None
        self._ahead = loader.prefetch_factor * self._num_workers
        init = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(torch_loader._sharding_worker_init_fn, init, self._world_size, self._rank)
        launch = launcher(loader.multiprocessing_context or torch.multiprocessing)
        progress, count = self._recorder.progress, self._num_workers
        # Workers that have no saved generators to go on from must not repeat the first draws.
        generation = 0 if progress.positions else progress.number << 32 | progress.delivered
        for number in range(count):
            service = DatasetService(
                self._options, init, number, count, generation, self._recorder.saved_position(number)
            )
            self._workers.append(TorchWorker(launch, service))
            self._workers[-1].start()

    def _read_sampler(self) -> BatchRequest | None:
        index: Any = next(self._sampler_iter, Nothing)
        recorder = self._recorder
        if index is Nothing and recorder.ever_loaded and recorder.sampling.stateful and not recorder.progress.drawn:
            # The sampler has resumed at the end of its last epoch.
            self._sampler_iter = recorder.sampling.track(iter(self._index_sampler))
            index = next(self._sampler_iter, Nothing)
        if index is Nothing:
            return None
        indices = (index if isinstance(index, list) else list(index)) if self._auto_collation else [index]
        as_given = None if index is indices or not self._auto_collation or isinstance(index, Iterator) else index
        return BatchRequest(0, self._epoch, indices, 0, as_given, self._shared_seed)

    def _request(self, count: int) -> None:
        """Gives the next batches of indices to the workers whose turn it is."""
        for _ in range(count):
            if any(self._active) and (request := self._recorder.draw(self._read_sampler)):
                share = math.inf if self._in_order else max(1, self._ahead) // sum(self._active)
                turns = itertools.islice(self._turns, len(self._active))
                free = (each for each in turns if self._active[each] and self._outstanding[each] < share)
                request.worker = next(free, self._active.index(True))
                self._outstanding[request.worker] += 1
                self._requests.put(request)

    def __next__(self) -> Any:
        if (hook := self.stats.meters.before_batch) is not None:
            hook()
        started, batch = self._before_next(), Nothing
        try:
            try:
                while batch is Nothing and (
                    result := self._fetch(self._inline) if self._inline else self._wait(started)
                ):
                    batch = self._accept(result)
            finally:
                self.stats.waited(started)
            if batch is Nothing and self._end_epoch():
                self.close()
        except BaseException as error:
            if self._is_ended_by(error):
                self.close()
            raise
        self._recorder.state_before_batch = None  # Last of all: until here, Ctrl-C would lose the batch.
        if batch is Nothing:
            raise StopIteration
        return batch

    def __aiter__(self) -> "BatchIterator":
        return self

    async def __anext__(self) -> Any:
        if self._inline is not None:
            raise TypeError("this iterator is for `for`: use `async for` or aiter() on the DataLoader itself")
        started, batch = self._before_next(), Nothing
        try:
            try:
                while batch is Nothing and (result := await self._wait_async(started)):
                    batch = self._accept(result)
            finally:
                self.stats.waited(started)
            if batch is Nothing and self._end_epoch():
                await self.aclose()
        except BaseException as error:
            if self._is_ended_by(error):
                await self.aclose()
            raise
        self._recorder.state_before_batch = None
        if batch is Nothing:
            raise StopAsyncIteration
        return batch

    def _before_next(self) -> float:
        """Keeps the state from before this call, and returns the time."""
        if self._interrupted:
            raise LoaderError(
                "this iterator was interrupted in the middle of a batch, and would lose it by going on. To go on from "
                "that batch, call loader.load_state_dict(loader.state_dict()) and iterate over the loader again"
            )
        started, recorder = time.perf_counter(), self._recorder
        if self._inline is not None and recorder.state_before_batch is not None:
            recorder.redraw()
        # A batch that is being made on demand, after a wait that was cancelled, may have changed the dataset.
        if self._ahead or not self._outstanding[0] or recorder.state_before_batch is None:
            recorder.keep_state()
        return started

    def _is_ended_by(self, error: BaseException) -> bool:
        """After the engine's failure the iterator must close, or its next call would record the epoch as finished."""
        self._interrupted = isinstance(error, KeyboardInterrupt | SystemExit) and not self._repeatable
        self._repeatable = False
        return isinstance(error, Exception) and self._results is not None and self._results.over

    def _fetch(self, fetcher: Fetcher) -> BatchResult | None:
        """The next result, made on this thread. None at the end."""
        recorder = self._recorder
        if not (self._active[0] and (request := recorder.draw(self._read_sampler))):
            return None
        self._repeatable = not self._options.iterable
        result = recorder.call(fetcher.load, request)
        self._repeatable = False
        return pin(result) if self._pin_memory else result

    def _wait(self, started: float) -> Any:
        """The engine's next result. None at the end."""
        while results := self._expected():
            results.begin(None)
            if (result := self._poll(results, started)) is not Nothing:
                return result
            until = time.monotonic() + self._longest_wait(started)
            self._repeatable = True
            results.wait(until)
            self._repeatable = False
        return None

    async def _wait_async(self, started: float) -> Any:
        portal = self._parts.portal()
        assert portal is not None
        await anyio.lowlevel.checkpoint()
        while results := self._expected():
            results.begin(portal)
            if (result := self._poll(results, started)) is not Nothing:
                return result
            with anyio.move_on_after(self._longest_wait(started)):
                await results.wait_on(portal)
        return None

    def _expected(self) -> Epoch | None:
        """Where more results are to come, if any are. It replaces dead workers, which only the consumer may do."""
        if self.forked:
            raise LoaderError("this iterator was made before the process forked: call iter() on the DataLoader here")
        if self.closed:
            return None
        for worker in self._workers:
            if worker.needs_process:
                worker.replace_process()
        if not (self._ahead or self._outstanding[0]):
            self._request(1)
        return self._results if any(self._outstanding) else None

    def _longest_wait(self, started: float) -> float:
        return min(self._time_left(started), _LOOK_EVERY) if self._workers else math.inf

    def _time_left(self, started: float) -> float:
        return started + (self._timeout or math.inf) - time.perf_counter()

    def _poll(self, results: Epoch, started: float) -> Any:
        """A result that is ready, `Nothing` if there is still time for one, or None if the engine has stopped."""
        result = results.poll()
        if result is Nothing and results.over:
            return None
        if result is Nothing and self._time_left(started) <= 0:
            raise timeout_error(self._workers, self._timeout)
        return result

    def _accept(self, result: BatchResult) -> Any:
        """The result's batch, or `Nothing` if it has none for this epoch."""
        if not result.fatal:
            self._recorder.commit(result)
            if result.epoch != self._epoch:
                return Nothing
        self._active[result.worker] &= not result.exhausted
        if self._inline is None:
            self._outstanding[result.worker] -= 1
            self._request(bool(self._ahead))
        error = self.stats.add(result) or result.error
        if error is not None:
            if result.fatal or error is not result.error:
                self.close()
            result.error = self._recorder.state_before_batch = None
            try:
                raise error
            finally:
                del error  # Or this frame and the error would keep each other, and the workers, alive.
        if not result.has_batch:
            return Nothing
        self._num_yielded += 1
        if self._IterableDataset_len_called is not None and self._num_yielded > self._IterableDataset_len_called:
            self._warn_of_length()
        if type(result.batch) is Arriving:
            return result.batch.receive()
        return result.batch if self._device is None else to_device(result.batch, self._device)

    def _end_epoch(self) -> bool:
        """Whether the iterator ends with it."""
        if not self.closed:
            self._recorder.progress.finished = True
        if error := self.stats.end_epoch():
            self.close()
            raise error
        return not self._persistent_workers

    def close(self) -> None:
        self._inline = None
        self._shutdown()

    async def aclose(self) -> None:
        if not self.forked:
            await self._parts.aclose()
        self.close()

    def _warn_of_length(self) -> None:
        # It starts with torch's words, so that a filter for that warning still matches.
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._IterableDataset_len_called}, "
            f"but it has given {self._num_yielded} batches."
        )
        if self._num_workers:
            message += " Each worker reads the whole dataset, unless __iter__ divides it by get_worker_info()."
        self._IterableDataset_len_called = None
        warnings.warn(message, stacklevel=4)
