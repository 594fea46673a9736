"""Making one batch as torch does, in a worker or in this process, with retries and skips for each sample."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from aioloader.dropin.batches import STAGE, BatchRequest, BatchResult, FetchOptions
from aioloader.dropin.positions import add_sample
from aioloader.engine.faults import STREAK, explained, timed_out
from aioloader.executors.calls import survives_errors
from aioloader.executors.generators import seed_globals
from aioloader.executors.job import Draws, Job, Step, current_job
from aioloader.executors.stacks import coroutine_stack
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.permutation import digest
from aioloader.process.status import CALLS, INDEX, STEP, STOP
from aioloader.sources.dataset import list_getter
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.placement import BatchBuffer

# What a worker's status says in STEP: it is on the sample at INDEX, on several at once, or collating.
SAMPLE, SEVERAL, COLLATE = range(3)


class _Skipped:
    """The class itself stands for a sample that was skipped."""


class _BatchEnded(Exception):
    """The batch will not be made. Its `BatchResult` says why, unless the loader is closing."""


class Fetcher:
    """A worker gives `status`, to tell where it is, and `runner`, which runs an async dataset."""

    def __init__(
        self,
        options: FetchOptions,
        pool: BufferPool,
        status: "memoryview[int] | None" = None,
        runner: asyncio.Runner | None = None,
    ) -> None:
        self._options = options
        self._pool = pool
        self._status = status or memoryview(bytearray(64)).cast("q")
        self._runner = runner
        self._iterator: Any = None  # None once it has ended
        self._read = 0  # samples of an iterable so far
        self._fingerprint = Fingerprint()
        self._stacks_early = options.batched and options.collate_fn is default_collate
        self._unused_buffers = 0  # batches since one had samples large enough for a buffer
        self._get_list = list_getter(options.dataset) if options.batched and not options.iterable else None
        self._steps = (Step(STAGE, 0, self._get, torch_draws=not options.is_async),)

    def fetch(self, request: BatchRequest, key: int) -> BatchResult:
        """`key` fixes the draws of `rng()`."""
        options, result, started = self._options, BatchResult(request), perf_counter()
        ids = range(key << 32, (key << 32) + len(request.indices))
        job = Job(self._steps, request.indices, ids, Draws(options.base_seed, request.epoch))
        job.step = 0
        token = current_job.set(job)
        try:
            samples, names = (self._iterate if options.iterable else self._index)(request, result, job)
            fetched, result.count = perf_counter(), len(names)
            if names or not (request.indices or options.iterable):
                self._publish(0, COLLATE)
                try:
                    options.collate(result, samples, names, self._pool)
                except Exception as error:
                    result.error = explained(error, f"in collate_fn, on batch {request.number}", with_frames=False)
            result.began, result.fetch_seconds = started, fetched - started
            result.collate_seconds = perf_counter() - fetched
        except _BatchEnded:
            pass
        finally:
            current_job.reset(token)
        return result

    def _get(self, index: Any) -> Any:
        """One sample. The loops below call the dataset directly where that is the same."""
        if not self._options.iterable:
            return self._get_list([index]) if self._get_list else self._options.dataset[index]
        if self._runner is None or not self._options.is_async:
            return next(self._iterator)
        return self._runner.run(_next_of(self._iterator))

    def _publish(self, index: int, step: int) -> None:
        status = self._status
        status[INDEX], status[STEP] = index, step
        status[CALLS] += 1

    def _new_buffer(self, size: int) -> BatchBuffer | None:
        """Looking for large arrays is slow beside a batch of small ones, so then only every 16th batch does."""
        self._unused_buffers += 1
        return BatchBuffer(size, self._pool) if self._stacks_early and self._unused_buffers % 16 == 1 else None

    def _should_retry(self, error: Exception, index: Any, tries: int, result: BatchResult, final: bool = False) -> bool:
        """Records the policy's decision in `result`. False for a skip."""
        where = f"in stage {STAGE!r}, on sample {index!r}"
        action, noted = self._options.policy.decide(error, where, tries, final=final)
        if action == "raise":
            result.error = result.error or noted
            raise _BatchEnded from None
        if action == "skip":
            result.skips.append((index, noted))
        result.retries += action == "retry"
        return action == "retry"

    def _recover(self, error: Exception, index: Any, at: int, tries: int, result: BatchResult, job: Job) -> Any:
        """The sample from a retry, or `_Skipped`."""
        iterable = self._options.iterable
        while self._should_retry(error, index, tries, result, iterable and not survives_errors(self._iterator)):
            tries += 1
            job.attempt += 1
            self._publish(at, SAMPLE)
            try:
                return self._get(index)
            except Exception as again:
                if iterable and isinstance(again, StopIteration | StopAsyncIteration):
                    raise
                error = again
        return _Skipped

    def _index(self, request: BatchRequest, result: BatchResult, job: Job) -> tuple[Any, list[Any]]:
        options, indices, get_list, samples = self._options, request.indices, self._get_list, job.results
        if self._runner is not None and options.is_async:
            get_list, samples = None, self._runner.run(self._gather(request, result, job))
        else:
            if get_list and not request.singly:
                self._publish(0, SEVERAL)
                try:
                    return get_list(indices if request.as_given is None else request.as_given), indices
                except Exception as error:
                    if options.policy.errors == "raise" and not options.policy.retries:
                        where = f"in stage {STAGE!r}, on samples {indices!r}"
                        result.error = explained(error, where, with_frames=False)
                        raise _BatchEnded from None
                request.singly = True  # to find out which of them it is
            self._each(self._get if get_list else options.dataset.__getitem__, request, result, job)
        if request.skipped or result.skips:
            kept = [at for at, sample in enumerate(samples) if sample is not _Skipped]
            samples, indices = [samples[at] for at in kept], [indices[at] for at in kept]
        if get_list is None:
            return samples, indices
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
        status, append = self._status, job.results.append
        tried_before = bool(request.skipped or request.timeouts)
        buffer = None if request.singly else self._new_buffer(len(request.indices))
        self._publish(0, SAMPLE)
        for at, index in enumerate(request.indices):
            status[INDEX], job.attempt = at, 0
            if status[STOP]:
                raise _BatchEnded
            if tried_before and at in request.skipped:
                append(_Skipped)
                continue
            if tried_before and at in request.timeouts:  # The same draws might loop for ever again.
                job.attempt = request.timeouts[at]
                seed_globals(digest(self._options.base_seed, request.epoch, request.number, at, job.attempt))
            try:
                sample = get(index)
            except Exception as error:
                sample = self._recover(error, index, at, request.tries.get(at, 0), result, job)
            if buffer is not None:
                sample = buffer.place(sample, at)
                buffer = buffer if buffer.used else None
            append(sample)
        if buffer is not None:
            self._unused_buffers = 0

    def _iterate(self, request: BatchRequest, result: BatchResult, job: Job) -> tuple[list[Any], list[int]]:
        samples, wanted = job.results, len(request.indices)
        names: list[int] = []
        get: Callable[[Any], Any] = self._get if self._options.is_async else next
        buffer = self._new_buffer(wanted)
        status, iterator, first = self._status, self._iterator, self._read
        self._publish(first, SAMPLE)
        try:
            while len(samples) < wanted and iterator is not None:
                number = status[INDEX] = self._read
                self._read += 1
                if status[STOP]:
                    raise _BatchEnded
                try:
                    sample = get(iterator)
                except (StopIteration, StopAsyncIteration):
                    raise
                except Exception as error:
                    if (sample := self._recover(error, number, number, 0, result, job)) is _Skipped:
                        if number - (names[-1] if names else first - 1) >= STREAK:
                            raise _BatchEnded from None  # The batch may never fill, and these skips end the run.
                        continue
                if number >= self._fingerprint.due:
                    add_sample(self._fingerprint, number, sample)
                if buffer is not None:
                    sample = buffer.place(sample, len(samples))
                    buffer = buffer if buffer.used else None
                samples.append(sample)
                names.append(number)
        except (StopIteration, StopAsyncIteration):
            self._iterator = None
        if buffer is not None:
            self._unused_buffers = 0
        result.exhausted = not samples or (len(samples) < wanted and self._options.drop_last)
        return ([], []) if result.exhausted else (samples, names)

    async def _gather(self, request: BatchRequest, result: BatchResult, job: Job) -> list[Any]:
        calls = (asyncio.ensure_future(self._await(request, at, result, job)) for at in range(len(request.indices)))
        self._publish(0, SEVERAL)
        samples = [await call for call in calls] if request.singly else await asyncio.gather(*calls)
        if result.error is not None:
            raise _BatchEnded
        return samples

    async def _await(self, request: BatchRequest, at: int, result: BatchResult, batch_job: Job) -> Any:
        timeout, index, tries = self._options.policy.timeout, request.indices[at], request.tries.get(at, 0)
        if at in request.skipped or result.error is not None:
            return _Skipped
        with suppress(_BatchEnded):  # The other calls must end before the batch does.
            while True:
                job = Job(self._steps, [index], batch_job.ids[at : at + 1], batch_job.draws)
                job.step, job.attempt = 0, min(tries, self._options.policy.retries)
                current_job.set(job)
                self._publish(at, SAMPLE if request.singly else SEVERAL)
                call = asyncio.ensure_future(self._options.dataset[index])
                await asyncio.wait([call], timeout=timeout)
                if timeout and not call.done():
                    error: Any = timed_out(f"sample {index!r}", timeout, None, index, coroutine_stack(call.get_coro()))
                    call.cancel()
                elif (error := call.exception()) is None:
                    return call.result()
                if not self._should_retry(error, index, tries, result):
                    break
                tries += 1
        return _Skipped


async def _next_of(iterator: Any) -> Any:
    return await anext(iterator)
