"""Making one batch as torch does, in a worker or in this process, with retries and skips for each sample."""

import asyncio
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from aioloader.dropin.orders import BatchRequest, BatchResult, Recipe
from aioloader.dropin.places import Place, note
from aioloader.engine.faults import explained
from aioloader.engine.skips import STREAK
from aioloader.errors import SampleTimeout
from aioloader.executors.calls import survives_errors
from aioloader.executors.job import Draws, Job, Step, current_job
from aioloader.executors.process.status import CALLS, INDEX, STEP, STOP
from aioloader.executors.process.steps import seed_globals
from aioloader.executors.stacks import coroutine_stack
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.permutation import digest
from aioloader.sources.dataset import list_getter
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.placement import BatchBuffer

STAGE = "dataset"
# What a worker's board says in STEP: it is on the sample at INDEX, on several at once, or collating.
SAMPLE, SEVERAL, COLLATE = range(3)
_STEPS = (Step(STAGE, 0, print),)


class _Failed(Exception):
    """Ends a batch whose `BatchResult` has its error."""


class Fetcher:
    """In a worker, `runner` runs an async dataset, and a retry may reseed the global generators."""

    def __init__(
        self, recipe: Recipe, pool: BufferPool, board: "memoryview[int]", runner: asyncio.Runner | None = None
    ) -> None:
        self._recipe = recipe
        self._pool = pool
        self._board = board
        self._runner = runner
        self._waits = recipe.is_async
        self.iterator: Any = None  # None once it has ended
        self.read = 0  # samples of an iterable so far
        self.fingerprint = Fingerprint()
        self._places = recipe.batched and recipe.collate_fn is default_collate

    def restart(self, place: Place) -> None:
        """Begins to iterate over an iterable dataset, from the own states in `place`."""
        self.iterator = place.open(self._recipe.dataset, aiter if self._waits else iter)
        self.read, self.fingerprint = place.read, Fingerprint()

    def load(self, order: BatchRequest, key: int) -> BatchResult:
        """`key` fixes the draws of `rng()`."""
        recipe, loaded, started = self._recipe, BatchResult(order), perf_counter()
        first = key << 32
        job = Job(_STEPS, [], range(first, first + len(order.indices)), Draws(recipe.base_seed, order.epoch), print)
        job.step = 0
        token = current_job.set(job)
        try:
            samples, names = (self._stream if recipe.iterable else self._index)(order, loaded, job)
            fetched, loaded.count = perf_counter(), len(names)
            if names or not (order.indices or recipe.iterable):
                self._publish(0, COLLATE)
                try:
                    loaded.batch = recipe.collate(
                        samples if recipe.batched else samples[0], names, order.number, self._pool
                    )
                    loaded.has_batch = True
                except Exception as error:
                    loaded.error = explained(error, f"in collate_fn, on batch {order.number}", with_frames=False)
            loaded.began, loaded.seconds = started, (fetched - started, perf_counter() - fetched)
        except _Failed:
            pass
        finally:
            current_job.reset(token)
        return loaded

    def _publish(self, index: int, step: int) -> None:
        self._board[INDEX], self._board[STEP] = index, step
        self._board[CALLS] += 1

    def _index(self, order: BatchRequest, loaded: BatchResult, job: Job) -> tuple[Any, list[Any]]:
        dataset, indices = self._recipe.dataset, order.indices
        results: list[Any] = job.results
        get_list = list_getter(dataset) if self._recipe.batched else None
        if self._waits:
            assert self._runner is not None
            results = self._runner.run(self._gather(order, loaded, job))
        elif get_list and not order.singly:
            self._publish(0, SEVERAL)
            try:
                return get_list(indices if order.as_given is None else order.as_given), indices
            except Exception as error:
                if self._recipe.policy.errors == "raise" and not self._recipe.policy.retries:
                    loaded.error = explained(error, f"in stage {STAGE!r}, on samples {indices!r}", with_frames=False)
                    raise _Failed from None
            order.singly = True
            return self._index(order, loaded, job)
        else:
            self._each((lambda index: get_list([index])) if get_list else dataset.__getitem__, order, loaded, job)
        if order.without or loaded.skips:
            kept = [at for at, result in enumerate(results) if result is not _Failed]
            results, indices = [results[at] for at in kept], [indices[at] for at in kept]
        if get_list is None or self._waits:
            return results, indices
        if all(type(result) is list and len(result) == 1 for result in results):
            return [result[0] for result in results], indices
        # It returns whole batches, which only it can join.
        self._publish(0, COLLATE)
        try:
            return get_list(indices), indices
        except Exception as error:
            return self._give_up(error, indices, loaded, may_skip=False), indices

    def _each(self, get: Callable[[Any], Any], order: BatchRequest, loaded: BatchResult, job: Job) -> None:
        board, append = self._board, job.results.append
        troubled = bool(order.without or order.timeouts)
        buffer = BatchBuffer(len(order.indices), self._pool) if self._places and not order.singly else None
        self._publish(0, SAMPLE)
        for at, index in enumerate(order.indices):
            board[INDEX], job.attempt = at, 0
            if board[STOP]:
                raise _Failed
            if troubled and at in order.without:
                append(_Failed)
                continue
            if troubled and at in order.timeouts:
                self._redraw(job, order, at, order.timeouts[at])
            try:
                sample = get(index)
            except Exception as error:
                sample = self._recover(error, get, index, order, at, loaded, job)
            if buffer is not None:
                sample = buffer.place(sample, at)
                buffer = buffer if buffer.used else None  # Small samples are not worth the look.
            append(sample)

    def _redraw(self, job: Job, order: BatchRequest, at: int, attempt: int) -> None:
        job.attempt = attempt
        if self._runner is not None:
            seed_globals(digest(self._recipe.base_seed, order.epoch, order.number, at, attempt))

    def _recover(
        self,
        error: Exception,
        get: Callable[[Any], Any],
        index: Any,
        order: BatchRequest,
        at: int,
        loaded: BatchResult,
        job: Job,
    ) -> Any:
        """The sample from a retry, or `_Failed` in its place if it is skipped."""
        for _ in range(self._recipe.policy.retries - order.tries.get(at, 0)):
            loaded.retries += 1
            job.attempt += 1
            self._publish(at, SAMPLE)
            try:
                return get(index)
            except (StopIteration, StopAsyncIteration) as again:
                if self._recipe.iterable:
                    raise
                error = again
            except Exception as again:
                error = again
        return self._give_up(error, index, loaded)

    def _give_up(self, error: Exception, index: Any, loaded: BatchResult, *, may_skip: bool = True) -> Any:
        where = f"in stage {STAGE!r}, on sample {index!r}"
        policy = self._recipe.policy
        action, noted = policy.decide(error, where, policy.retries, final=not may_skip)
        if action == "skip":
            loaded.skips.append((index, noted))
            return _Failed
        loaded.error = loaded.error or noted
        raise _Failed from None

    def _stream(self, order: BatchRequest, loaded: BatchResult, job: Job) -> tuple[list[Any], list[int]]:
        samples, wanted = job.results, len(order.indices)
        names: list[int] = []
        get: Callable[[Any], Any] = self._next_async if self._waits else next
        buffer = BatchBuffer(wanted, self._pool) if self._places else None
        board, iterator, first = self._board, self.iterator, self.read
        self._publish(self.read, SAMPLE)
        try:
            while len(samples) < wanted and iterator is not None:
                number = board[INDEX] = self.read
                self.read += 1
                if board[STOP]:
                    raise _Failed
                try:
                    sample = get(iterator)
                except (StopIteration, StopAsyncIteration):
                    raise
                except Exception as error:
                    if not survives_errors(iterator):
                        self._give_up(error, number, loaded, may_skip=False)
                    sample = self._recover(error, lambda _: get(iterator), number, order, number, loaded, job)
                    if sample is _Failed and number - (names[-1] if names else first - 1) >= STREAK:
                        raise _Failed from None  # The batch may never fill, and these skips end the run.
                if sample is not _Failed:
                    if number >= self.fingerprint.due:
                        note(self.fingerprint, number, sample)
                    if buffer is not None:
                        sample = buffer.place(sample, len(samples))
                        buffer = buffer if buffer.used else None
                    samples.append(sample)
                    names.append(number)
        except (StopIteration, StopAsyncIteration):
            self.iterator = None
        if not samples or (len(samples) < wanted and self._recipe.drop_last):
            loaded.exhausted = True
            return [], []
        return samples, names

    def _next_async(self, iterator: Any) -> Any:
        async def step() -> Any:
            return await anext(iterator)

        assert self._runner is not None
        return self._runner.run(step())

    async def _gather(self, order: BatchRequest, loaded: BatchResult, job: Job) -> list[Any]:
        places: Iterable[int] = range(len(order.indices))
        calls = (asyncio.ensure_future(self._await(order, at, loaded, job)) for at in places)
        self._publish(0, SEVERAL)
        found = [await call for call in calls] if order.singly else await asyncio.gather(*calls)
        if loaded.error is not None:
            raise _Failed
        return list(found)

    async def _await(self, order: BatchRequest, at: int, loaded: BatchResult, batch_job: Job) -> Any:
        policy, index = self._recipe.policy, order.indices[at]
        if at in order.without or loaded.error is not None:
            return _Failed
        for attempt in range(min(order.tries.get(at, 0), policy.retries), policy.retries + 1):
            loaded.retries += attempt > order.tries.get(at, 0)
            job = Job(_STEPS, [], batch_job.ids[at : at + 1], batch_job.draws, print)
            job.step, job.attempt = 0, attempt
            current_job.set(job)
            self._publish(at, SAMPLE if order.singly else SEVERAL)
            call = asyncio.ensure_future(self._recipe.dataset[index])
            await asyncio.wait([call], timeout=policy.timeout)
            if not call.done():
                assert policy.timeout is not None
                error: Any = timed_out(index, policy.timeout, coroutine_stack(call.get_coro()))
                call.cancel()
            elif (error := call.exception()) is None:
                return call.result()
        try:
            return self._give_up(error, index, loaded)
        except _Failed:
            return _Failed


def timed_out(index: Any, timeout: float, stack: str) -> SampleTimeout:
    return SampleTimeout(f"sample {index!r} took more than {timeout:g} s. It was at:\n{stack.rstrip()}", index, stack)
