"""A `DataLoader`'s workers. Each request names its worker, because torch's batches depend on who makes them."""

import dataclasses
import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue

from aioloader.dropin.child import DatasetService
from aioloader.dropin.fetcher import COLLATE, SAMPLE, SEVERAL, STAGE, BatchRequest, BatchResult
from aioloader.engine.faults import timed_out
from aioloader.errors import BatchTimeout, LoaderError
from aioloader.executors import pickling
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.job import Job, Position, Step
from aioloader.executors.thread import Threads
from aioloader.process.launch import Launch, interrupts_deferred
from aioloader.process.status import CurrentCall
from aioloader.process.supervisor import CLOSING_GRACE, LOOK_EVERY, Death, Worker, WorkerSupervisor
from aioloader.process.worker import WorkerProcess

# A worker times an async dataset's calls itself. It is killed only when its loop is stuck for this much longer.
_LOOP_SLACK = 0.5


class TorchWorker(WorkerSupervisor):
    """One worker process, and those that replace it. A thread of the engine drives it.

    Only the consumer starts one. Forked from another thread, it could inherit a lock that the training step holds.
    """

    between_calls = "between two batches"

    def __init__(self, launch: Launch, service: DatasetService) -> None:
        super().__init__()
        self._start_process = launch
        self._service = service
        self._options = service.options
        self._policy = service.options.policy
        self._position = service.position
        self._request: BatchRequest | None = None
        self._replaced: SimpleQueue[Exception | None] = SimpleQueue()
        self.look_every = min(LOOK_EVERY, max(0.002, (self._policy.timeout or math.inf) / 20))
        self.busy_since: float | None = None
        self.needs_process = False

    def start(self) -> None:
        with interrupts_deferred():  # or Ctrl-C could be lost in the finalizer of a pipe
            self.worker = WorkerProcess(self._start_process, self._service)

    def replace_process(self) -> None:
        """On the consumer's thread, when `needs_process` is set. A failure is raised in its batch's turn."""
        failure = None
        try:
            if self.worker is None:
                self.start()
        except Exception as error:
            error.add_note(f"raised while worker {self._service.number} was being replaced")
            failure = error
        self.needs_process = False
        self._replaced.put(failure)
        if self.stopped:  # Another thread has closed the loader meanwhile.
            self.close()

    def interrupt(self) -> None:
        """From any thread: no more requests, and the current one ends with its current sample."""
        self.stop(CLOSING_GRACE)
        self._replaced.put(None)

    def whereabouts(self) -> tuple[object, str]:
        """The sample that the worker is on, and that in words."""
        call, request = self.call(), self._request
        if call is None or request is None:
            return None, f"the start of worker {self._service.number}"
        return self._name(request, call.sample, call.step)

    def _name(self, request: BatchRequest, at: int, step: int) -> tuple[object, str]:
        if self._options.iterable:
            what = f"sample {at}" if step == SAMPLE else "the collate_fn" if step == COLLATE else "the __iter__"
            return at, f"{what} of worker {self._service.number}'s iterable"
        if step == SAMPLE:
            index = request.indices[min(at, len(request.indices) - 1)]
            return index, f"sample {index!r}"
        return request.indices, f"{'the collate_fn of ' * (step == COLLATE)}samples {request.indices!r}"

    def load(self, request: BatchRequest) -> BatchResult:
        """Makes one batch, with as many processes as that takes."""
        self._request, self.busy_since, earlier = request, time.monotonic(), BatchResult(request)
        try:
            while not self.stopped and earlier.error is None:
                if self.prepare() is not None:
                    continue
                result: BatchResult | Death = self.ask(pickling.pack_samples(request))
                if isinstance(result, BatchResult):
                    self._position = result.position or self._position
                    result.skips += earlier.skips
                    result.retries += earlier.retries
                    return result
                self._after_death(request, result, earlier)
        except Exception as error:
            earlier.error, earlier.fatal = error, True
        finally:
            self._request = self.busy_since = None
        earlier.error = earlier.error or LoaderError("the loader was closed")
        return earlier

    def _launch(self) -> Worker:
        # The dataset's own state goes on, but not the draws, which may be what killed the last worker.
        position = self._position
        if position and not self._options.iterable:  # An iterable's worker is replaced only before its first batch.
            position = dataclasses.replace(position, draws={})
        self._service = dataclasses.replace(self._service, generation=self._service.generation + 1, position=position)
        self.needs_process = True
        if failure := self._replaced.get():
            raise failure
        if self.worker is None:
            raise LoaderError("the loader was closed")
        return self.worker

    def _timeout(self, call: CurrentCall) -> float | None:
        timeout, options = self._policy.timeout, self._options
        if timeout is None or call.step == COLLATE:
            return None
        if options.is_async:
            return timeout if options.iterable else timeout + _LOOP_SLACK
        # One call of `__getitems__` has the time of all its samples.
        return timeout * len(self._request.indices) if call.step == SEVERAL and self._request else timeout

    def _after_death(self, request: BatchRequest, death: Death, outcome: BatchResult) -> None:
        """Amends the request for the next process, or gives `outcome` its error."""
        if death.call is None:
            if self._options.iterable:  # Its position is lost with its worker, so a replacement would repeat samples.
                raise death.error(self.between_calls)
            return
        at, step = death.call.sample, death.call.step
        sample, where = self._name(request, at, step)
        error: Exception = death.error(f"on {where}", sample)
        if death.timed_out:
            error = timed_out(f"sample {sample!r}", self._policy.timeout or 0, None, sample, death.stack)
        if self._options.iterable:
            error.add_note("A worker's place in an IterableDataset is lost with it, so the epoch cannot go on.")
            raise error
        if step == SEVERAL and not request.singly:
            request.singly = True  # to find out which of them it is
            return
        at = at if step == SAMPLE else -1
        tries = request.tries.get(at, 0)
        blamed = {at} if step == SAMPLE else set(range(len(request.indices))) - request.skipped
        action, noted = self._policy.decide(error, f"in stage {STAGE!r}, on {where}", tries)
        # Where no one sample is to blame, the whole batch is not given up for a single death.
        if action == "retry" or (action == "skip" and step != SAMPLE and not tries):
            outcome.retries += 1
            request.tries[at] = tries + 1
            if death.timed_out:
                request.timeouts[at] = tries + 1
        elif action == "raise" or not blamed:
            outcome.error = noted
        else:
            request.skipped |= blamed
            request.singly |= step != SAMPLE  # `__getitems__` would be asked for them all again
            outcome.skips += [(request.indices[each], noted) for each in sorted(blamed)]


def timeout_error(workers: Sequence[TorchWorker], timeout: float) -> BatchTimeout:
    """For torch's `timeout`. It names the worker that has been busy for longest."""
    message = f"DataLoader timed out after {timeout} seconds"
    if not (busy := [worker for worker in workers if worker.busy_since is not None]):
        return BatchTimeout(message)
    worker = min(busy, key=lambda worker: worker.busy_since or 0)
    (sample, where), stack = worker.whereabouts(), worker.stack()
    return BatchTimeout(f"{message}, waiting for {where}. It was at:\n{stack.rstrip()}", sample, stack)


class TorchWorkers(Executor):
    """Runs each request on the thread of the worker that it names."""

    queued = 0
    splits = False

    def __init__(self, steps: Sequence[Step], context: ExecutorContext, workers: Sequence[TorchWorker]) -> None:
        self._workers = workers
        # As a thread's `setup`, a worker is closed on that thread, at the same time as the others.
        own_steps = {worker: dataclasses.replace(steps[0], setup=partial(closing, worker)) for worker in workers}
        self._threads = {worker: Threads([step], context) for worker, step in own_steps.items()}
        self._worker_of: dict[Job, TorchWorker] = {}

    def scaling(self) -> Scaling:
        return Scaling(1, 1, 1, largest_job=1, tick=1.0)

    def submit(self, job: Job) -> None:
        self._threads[self._workers[job.values[0].worker]].submit(job)

    def running(self) -> Sequence[Job]:
        # A worker that waits for the consumer is not stuck.
        working = [worker for worker in self._workers if not worker.needs_process]
        self._worker_of = {job: worker for worker in working for job in self._threads[worker].running()}
        return list(self._worker_of)

    def position(self, job: Job) -> Position:
        return Position(0, 0, self._worker_of[job].whereabouts()[1])

    def stack(self, job: Job) -> str:
        return self._worker_of[job].stack()

    async def close(self) -> None:
        for worker, thread in self._threads.items():
            worker.interrupt()
            await thread.close()
