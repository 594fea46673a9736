"""Making one batch as torch does, with retries and skips for each sample, and telling the dataset's position.

One `Fetcher` serves wherever the batch is made: on the consumer's thread, on another, on an event loop, or in a
worker. So that sync and async datasets share the code, it is written as coroutines, which suspend only for an async
dataset.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import perf_counter
from typing import Any, TypeVar, cast

import anyio
from torch.utils.data import Dataset, IterableDataset, default_collate

from aioloader import checks
from aioloader.dropin.state import DatasetPosition
from aioloader.engine.faults import STREAK, FaultPolicy, explained, timed_out
from aioloader.errors import CollateError, LoaderError
from aioloader.executors.calls import survives_errors
from aioloader.executors.generators import GLOBALS, GeneratorStates, changed_since, restore, seed_globals
from aioloader.executors.job import Draws, Job, Step, current_job
from aioloader.executors.portals import portal_to, running_loop, task_stack
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.permutation import digest
from aioloader.process.status import CALLS, INDEX, STEP, STOP
from aioloader.sources.dataset import list_getter
from aioloader.sources.iterable.resume import is_stateful, load_own_state, open_iterator, own_state
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator
from aioloader.tensors.placement import BatchBuffer
from aioloader.tensors.samples import own_copy

T = TypeVar("T")

STAGE = "dataset"

# What a fetcher's status says in STEP: it is on the sample at INDEX, on several at once, or collating.
SAMPLE, SEVERAL, COLLATE = range(3)

_TURN = 0.002  # how long an async iterator that never suspends may keep its loop
_SLICES = 10  # of an async call's timeout. However long the loop is blocked, that uses up only one.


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
    # What earlier tries, whose worker or thread is gone, have found out. A sample is known by its offset in `indices`.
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
    so_far: list[Any] | None = None  # if a list, the samples are put there, and those that it has are not loaded again
    uncollated: tuple[Any, Sequence[Any]] | None = None  # the samples, and what to call them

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


class _Skipped:
    """The class itself stands for a sample that was skipped."""


class _BatchEnded(Exception):
    """The batch will not be made. Its `BatchResult` says why, unless the fetcher was stopped."""


class Fetcher:
    """A worker gives `status`, to tell where it is, and `runner`, which runs an async dataset.

    In a worker, the global generators are part of the position. In the user's process they are not ours.
    """

    worker = 0
    seeded: GeneratorStates | None = None  # a worker's global generators, as it began
    start: DatasetPosition | None = None  # for its first epoch
    epoch: int | None = None
    position = DatasetPosition(0)

    def __init__(
        self,
        options: FetchOptions,
        pool: BufferPool,
        status: "memoryview[int] | None" = None,
        runner: asyncio.Runner | None = None,
    ) -> None:
        self.options = options
        self.status = status or memoryview(bytearray(64)).cast("q")
        # With no process to kill, a call may be left behind. So each is for one sample, and shares no buffer.
        self.by_sample = runner is None and bool(options.is_async or options.policy.timeout)
        self.iterator: Any = None  # None once it has ended
        self.awaiting: dict[object, Any] = {}  # the index of each coroutine that is under way
        self._pool = pool
        self._runner = runner
        self._read = 0  # samples of an iterable so far
        self._fingerprint = Fingerprint()
        self._draws_before_iter: GeneratorStates = {}
        self._turn_ends = 0.0
        self._stacks_early = options.batched and options.collate_fn is default_collate and not self.by_sample
        self._unused_buffers = 0  # batches since one had samples large enough for a buffer
        takes_lists = options.batched and not (options.iterable or options.is_async or self.by_sample)
        self._get_list = list_getter(options.dataset) if takes_lists else None
        self._steps = (Step(STAGE, 0, self._item, torch_draws=not options.is_async),)

    def begin(self, epoch: int) -> None:
        _without_loop(self._begin, epoch)

    def load(self, request: BatchRequest, result: BatchResult | None = None) -> BatchResult:
        """Makes one batch on this thread. `result` is given if another thread must see how far it has come."""
        return _without_loop(self.load_async, request, result or BatchResult(request))

    async def load_async(self, request: BatchRequest, result: BatchResult) -> BatchResult:
        """On the user's event loop, it leaves `collate` to be called on a thread."""
        if request.epoch != self.epoch:
            await self._begin(request.epoch)
        if self.options.iterable:
            return await self._advance(request, result)
        await self._fetch(request, result, request.number)
        if self.seeded is not None:
            result.position = DatasetPosition(request.epoch, self._draws(), own_state(self.options.dataset))
        return result

    def collate(self, result: BatchResult) -> None:
        """Gives `result` its batch, or the error."""
        if result.uncollated is None:
            return
        (samples, names), result.uncollated, started = result.uncollated, None, perf_counter()
        options = self.options
        try:
            samples = samples if options.batched else samples[0]
            if options.collate_fn is default_collate and isinstance(samples, list | tuple):
                collator = TorchCollator(self._pool, lambda at: f"sample {names[at]!r}", f" (batch {result.number})")
                result.batch = collator.batch(samples)
            else:
                result.batch = options.collate_fn(samples)
            result.has_batch = True
        except Exception as error:
            result.error = explained(error, f"in collate_fn, on batch {result.number}", with_frames=False)
        result.collate_seconds = perf_counter() - started

    def after_timeout(
        self, request: BatchRequest, stuck: BatchResult, at: int, error: Exception
    ) -> tuple["Fetcher", BatchResult]:
        """A fetcher and a result with which another thread goes on, since this one's is stuck in sample `at`."""
        assert stuck.so_far is not None
        result, tries = BatchResult(request), request.tries.get(at, 0)
        result.so_far, result.began, result.retries = stuck.so_far[:at], stuck.began, stuck.retries
        result.skips = stuck.skips[: sum(sample is _Skipped for sample in result.so_far)]
        with suppress(_BatchEnded):
            if self._should_retry(error, request.indices[at], tries, result):
                request.tries[at] = request.timeouts[at] = tries + 1
            else:
                result.so_far.append(_Skipped)
        return Fetcher(self.options, self._pool), result

    def stop(self) -> None:
        """From any thread: the current batch ends with its current sample."""
        self.status[STOP] = 1

    def close(self) -> None:
        """On the thread that has read the iterator, to which it may be bound."""
        self.iterator = None

    # An iterable's position.

    def _draws(self) -> GeneratorStates:
        return {} if self.seeded is None else changed_since(self.seeded)

    async def _begin(self, epoch: int) -> None:
        """Begins an epoch, from `start` if that is in it, or after `start` if that is in an earlier one."""
        options, start, self.start, self.epoch = self.options, self.start, None, epoch
        if not options.iterable:
            if start is not None:
                restore(GLOBALS, start.draws)
                load_own_state(options.dataset, start.state)
            return
        if getattr(options.dataset, "ag_frame", True) is None:
            raise LoaderError(
                "the dataset is an async generator that is used up, so this epoch would be empty. Pass an object whose "
                "__aiter__ makes a new one"
            )
        if start is not None:
            await self._replay(start)
            if start.epoch == epoch:
                return start.check_replay(self._fingerprint, self._read if self.iterator is None else None)
        self._draws_before_iter = self._draws()
        self._open(DatasetPosition(epoch, self._draws_before_iter))
        # A generator has not started, so the dataset's state may still be that of its last epoch.
        if is_stateful(self.iterator):
            self._take_states()

    def _open(self, position: DatasetPosition) -> None:
        iterate = aiter if self.options.is_async else iter
        self.iterator = open_iterator(self.options.dataset, iterate, position.state, position.iterator_state)
        self.position, self._read, self._fingerprint = position, position.read, Fingerprint()

    async def _replay(self, start: DatasetPosition) -> None:
        # An iterator may have shuffled as it was made, with a state that tells only how far it has come since.
        self._draws_before_iter = start.draws_before_iter if start.iterator_state else start.draws
        restore(GLOBALS, self._draws_before_iter)
        self._open(replace(start, made=start.since))
        if start.iterator_state:
            restore(GLOBALS, start.draws)
        for _ in range(start.made - start.since):
            request = BatchRequest(0, max(0, start.epoch), [None] * self.options.batch_size, self.worker)
            await self._advance(request, BatchResult(request))

    def _take_states(self) -> None:
        if found := self.position.with_states(self.options.dataset, self.iterator):
            self.position = replace(
                found, draws=self._draws(), draws_before_iter=self._draws_before_iter if found.iterator_state else {}
            )

    async def _advance(self, request: BatchRequest, result: BatchResult) -> BatchResult:
        before, due, every = self.position, self._fingerprint.due, self.options.snapshot_every
        # A request's number depends on when other workers ended, so it cannot key the draws.
        await self._fetch(request, result, self.worker << 32 | before.made)
        grew = self._fingerprint.due != due and not before.has_state
        fingerprint = self._fingerprint.dump(self._read) if grew else before.fingerprint
        self.position = replace(before, made=before.made + 1, reached=self._read, fingerprint=fingerprint)
        stateful = before.has_state or is_stateful(self.options.dataset) or is_stateful(self.iterator)
        # The first state holds what earlier epochs have left. Once it has ended, its state may be the next epoch's.
        if stateful and self.iterator is not None and (before.made % every if every else before.made) == 0:
            self._take_states()
        result.position = self.position
        return result

    # The samples of one batch.

    async def _fetch(self, request: BatchRequest, result: BatchResult, key: int) -> None:
        """`key` fixes the draws of `rng()`."""
        options, result.began = self.options, result.began or perf_counter()
        ids = range(key << 32, (key << 32) + len(request.indices))
        job = Job(self._steps, request.indices, ids, Draws(options.base_seed, request.epoch))
        job.step = 0
        if result.so_far is not None and not options.iterable:
            job.results = result.so_far
        token = current_job.set(job)
        try:
            if options.iterable or options.is_async:
                reading = (self._iterate if options.iterable else self._gather)(request, result, job)
                samples, names = self._runner.run(reading) if self._runner and options.is_async else await reading
            else:
                samples, names = self._index(request, result, job)
            result.count, result.fetch_seconds = len(names), perf_counter() - result.began
            if names or not (request.indices or options.iterable):
                self._publish(0, COLLATE)
                result.uncollated = samples, names
                if self._runner or not options.is_async:
                    self.collate(result)
        except _BatchEnded:
            pass
        finally:
            current_job.reset(token)

    def _publish(self, index: int, step: int) -> None:
        status = self.status
        status[INDEX], status[STEP] = index, step
        status[CALLS] += 1

    def _new_buffer(self, size: int) -> BatchBuffer | None:
        """Looking for large arrays is slow beside a batch of small ones, so then only every 16th batch does."""
        self._unused_buffers += 1
        return BatchBuffer(size, self._pool) if self._stacks_early and self._unused_buffers % 16 == 1 else None

    def _should_retry(
        self, error: Exception, index: Any, tries: int, result: BatchResult, *, final: bool = False
    ) -> bool:
        """Records the policy's decision in `result`. False for a skip."""
        where = f"in stage {STAGE!r}, on sample {index!r}"
        action, noted = self.options.policy.decide(error, where, tries, final=final)
        if action == "raise":
            result.error = result.error or noted
            raise _BatchEnded from None
        if action == "skip":
            result.skips.append((index, noted))
        result.retries += action == "retry"
        return action == "retry"

    def _index(self, request: BatchRequest, result: BatchResult, job: Job) -> tuple[Any, list[Any]]:
        policy, indices, get_list = self.options.policy, request.indices, self._get_list
        if get_list is None:
            self._each(self.options.dataset.__getitem__, request, result, job)
            if self.by_sample or request.skipped or result.skips:  # `so_far` must not reach `collate_fn`.
                return _not_skipped(job.results, indices)
            return job.results, indices
        if not request.singly:
            self._publish(0, SEVERAL)
            try:
                return get_list(indices if request.as_given is None else request.as_given), indices
            except Exception as error:
                if policy.errors == "raise" and not policy.retries:
                    result.error = explained(error, f"in stage {STAGE!r}, on samples {indices!r}", with_frames=False)
                    raise _BatchEnded from None
            request.singly = True  # to find out which of them it is
        self._each(lambda index: get_list([index]), request, result, job)
        samples, indices = _not_skipped(job.results, indices)
        if all(type(each) is list and len(each) == 1 for each in samples):
            return [each[0] for each in samples], indices
        # It returns whole batches, which only it can join.
        self._publish(0, COLLATE)
        try:
            return get_list(indices), indices
        except Exception as error:
            result.error = explained(error, f"in stage {STAGE!r}, on sample {indices!r}")
            raise _BatchEnded from None

    def _each(self, get: Callable[[Any], Any], request: BatchRequest, result: BatchResult, job: Job) -> None:
        status, append, first = self.status, job.results.append, len(job.results)
        tried_before = bool(request.skipped or request.timeouts)
        buffer = None if request.singly else self._new_buffer(len(request.indices))
        self._publish(first, SAMPLE)
        for at, index in enumerate(request.indices[first:], first):
            status[INDEX], job.attempt = at, 0
            if status[STOP]:
                raise _BatchEnded
            if tried_before and at in request.skipped:
                append(_Skipped)
                continue
            if tried_before and at in request.timeouts:  # The same draws might loop for ever again.
                job.attempt = request.timeouts[at]
                if self.seeded is not None:
                    seed_globals(digest(self.options.base_seed, request.epoch, request.number, at, job.attempt))
            try:
                sample = get(index)
            except Exception as error:
                sample = self._recover(get, error, request, at, result, job)
            if buffer is not None:
                sample = buffer.place(sample, at)
                buffer = buffer if buffer.used else None
            append(sample)
        if buffer is not None:
            self._unused_buffers = 0

    def _recover(
        self, get: Callable[[Any], Any], error: Exception, request: BatchRequest, at: int, result: BatchResult, job: Job
    ) -> Any:
        """The sample from a retry, or `_Skipped`."""
        index, tries = request.indices[at], request.tries
        while not self.status[STOP]:
            if not self._should_retry(error, index, tries.get(at, 0), result):
                return _Skipped
            tries[at] = tries.get(at, 0) + 1
            job.attempt += 1
            self._publish(at, SAMPLE)
            try:
                return get(index)
            except Exception as again:
                error = again
        raise _BatchEnded from None

    async def _iterate(self, request: BatchRequest, result: BatchResult, job: Job) -> tuple[list[Any], list[Any]]:
        current_job.set(job)  # A worker's `runner` has a context of its own.
        samples, wanted, is_async = job.results, len(request.indices), self.options.is_async
        names: list[int] = []
        buffer = self._new_buffer(wanted)
        status, iterator, fingerprint, first, tries = self.status, self.iterator, self._fingerprint, self._read, 0
        self._publish(first, SAMPLE)
        while len(samples) < wanted and iterator is not None:
            number = status[INDEX] = self._read
            self._read += 1
            if status[STOP]:
                raise _BatchEnded
            try:
                sample = await self._next_of(iterator) if is_async else next(iterator)
            except (StopIteration, StopAsyncIteration):
                iterator = self.iterator = None
            except Exception as error:
                retry = self._should_retry(error, number, tries, result, final=not survives_errors(iterator))
                tries = tries + 1 if retry else 0
                if retry:
                    self._read, job.attempt = number, job.attempt + 1
                    self._publish(number, SAMPLE)
                elif number - (names[-1] if names else first - 1) >= STREAK:
                    raise _BatchEnded from None  # The batch may never fill, and these skips end the run.
            else:
                while fingerprint.due <= number:  # Those that were due before it have been skipped.
                    fingerprint.add(sample if fingerprint.due == number else None)
                if buffer is not None:
                    sample = buffer.place(sample, len(samples))
                    buffer = buffer if buffer.used else None
                samples.append(sample)
                names.append(number)
                tries = 0
        if buffer is not None:
            self._unused_buffers = 0
        result.exhausted = not samples or (len(samples) < wanted and self.options.drop_last)
        return ([], []) if result.exhausted else (samples, names)

    async def _next_of(self, iterator: Any) -> Any:
        if perf_counter() > self._turn_ends:
            await anyio.lowlevel.checkpoint()
            self._turn_ends = perf_counter() + _TURN
        return own_copy(await anext(iterator))  # It may fill the same buffer again.

    async def _gather(self, request: BatchRequest, result: BatchResult, batch_job: Job) -> tuple[list[Any], list[Any]]:
        indices, policy, samples = request.indices, self.options.policy, dict.fromkeys(request.skipped, _Skipped)

        async def load(at: int) -> None:
            index, tries = indices[at], request.tries.get(at, 0)
            with suppress(_BatchEnded):  # The other calls must end before the batch does.
                while result.error is None and at not in samples:
                    job = Job(self._steps, [index], batch_job.ids[at : at + 1], batch_job.draws)
                    job.step, job.attempt = 0, min(tries, policy.retries)
                    current_job.set(job)
                    self._publish(at, SAMPLE if request.singly else SEVERAL)
                    try:
                        samples[at] = await (
                            self._timed(index, policy.timeout) if policy.timeout else self._item(index)
                        )
                    except Exception as error:
                        if not self._should_retry(error, index, tries, result):
                            samples[at] = _Skipped
                        tries += 1

        self._publish(0, SEVERAL)
        for together in [[at] for at in range(len(indices))] if request.singly else [range(len(indices))]:
            async with anyio.create_task_group() as tasks:
                for at in together:
                    tasks.start_soon(load, at)
        if result.error is None and len(samples) < len(indices):  # A task group hides a call's own cancellation.
            result.error = explained(asyncio.CancelledError(), f"in stage {STAGE!r}, on samples {indices!r}")
        if result.error is not None:
            raise _BatchEnded
        return _not_skipped([samples[at] for at in range(len(indices))], indices)

    async def _item(self, index: Any) -> Any:
        self.awaiting[call := self.options.dataset[index]] = index
        try:
            return await call
        finally:
            del self.awaiting[call]

    async def _timed(self, index: Any, timeout: float) -> Any:
        """In a task of its own, because a cancel scope would also cancel what the call awaits as it cleans up."""
        sample, failure, ended = None, None, anyio.Event()

        async def call() -> None:
            nonlocal sample
            sample = await self._item(index)

        def exited(error: BaseException | None) -> None:
            nonlocal failure
            failure = error
            ended.set()

        task = portal_to(self._runner.get_loop() if self._runner else running_loop()).spawn(call, exited)
        try:
            for _ in range(_SLICES):
                with anyio.move_on_after(timeout / _SLICES):
                    await ended.wait()
                if failure is not None:
                    raise failure
                if ended.is_set():
                    return sample
            raise timed_out(f"sample {index!r}", timeout, None, index, task_stack(task))
        finally:
            task.cancel()


def _without_loop(function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
    try:
        function(*arguments).send(None)
    except StopIteration as returned:
        return cast(T, returned.value)
    raise AssertionError("only a dataset on an event loop may suspend")


def _not_skipped(samples: list[Any], indices: list[Any]) -> tuple[list[Any], list[Any]]:
    kept = [at for at, sample in enumerate(samples) if sample is not _Skipped]
    return [samples[at] for at in kept], [indices[at] for at in kept]
