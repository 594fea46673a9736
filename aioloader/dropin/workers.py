"""A `DataLoader`'s workers. Each request names its worker, because torch's batches depend on who makes them."""

import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue

from aioloader.dropin.child import DatasetService
from aioloader.dropin.fetcher import COLLATE, SAMPLE, SEVERAL, STAGE, BatchRequest, BatchResult
from aioloader.engine.faults import timed_out
from aioloader.errors import BatchTimeout, LoaderError, WorkerDied
from aioloader.executors import pickling
from aioloader.executors.base import CallTimer, Executor, ExecutorContext, Scaling
from aioloader.executors.job import Job, Position, Step
from aioloader.executors.thread import Threads
from aioloader.process.launch import Launch, interrupts_deferred
from aioloader.process.status import CALLS, INDEX, NOWHERE, STEP, STOP
from aioloader.process.worker import Died, RestartLimit, WorkerProcess

# A worker times an async dataset's calls itself. It is killed only when its loop is stuck for this much longer.
_LOOP_SLACK = 0.5
# For a worker to finish its sample as the epoch is left. Killed, it might take a shared lock with it.
_GRACE = 0.6


class TorchWorker:
    """One worker process, and those that replace it. A thread of the engine drives it.

    Only the consumer starts one. Forked from another thread, it could inherit a lock that the training step holds.
    """

    def __init__(self, launch: Launch, service: DatasetService) -> None:
        self._launch = launch
        self._service = service
        self._options = service.options
        self._policy = service.options.policy
        self._slack = _LOOP_SLACK if self._options.is_async and not self._options.iterable else 0.0
        self._restarts = RestartLimit()
        self._position = service.position
        self._request: BatchRequest | None = None
        self._timer = CallTimer()
        self._stuck: tuple[int, int, str] | None = None  # where the worker was when we killed it
        self._kill_at = math.inf
        self._closing = threading.Lock()
        self.busy_since: float | None = None
        self.remote: WorkerProcess | None = None
        self.needs_process = False
        self._replaced: SimpleQueue[Exception | None] = SimpleQueue()

    def start(self) -> None:
        service, options = self._service, self._options
        parts = {
            type(options.dataset).__name__: options.dataset,
            "collate_fn": options.collate_fn,
            "worker_init_fn": service.worker_init_fn,
            "errors": options.policy.errors,
        }
        with interrupts_deferred():  # or Ctrl-C could be lost in the finalizer of a pipe
            self.remote = WorkerProcess(self._launch, service, lambda error: pickling.unsendable_among(parts, error))

    def replace_process(self) -> None:
        """On the consumer's thread, when `needs_process` is set. A failure is raised in its batch's turn."""
        failure = None
        try:
            if self.remote is None:
                self.start()
        except Exception as error:
            error.add_note(f"raised while worker {self._service.number} was being replaced")
            failure = error
        self.needs_process = False
        self._replaced.put(failure)
        if self._kill_at != math.inf:  # Another thread has closed the loader meanwhile.
            self.close()

    def interrupt(self) -> None:
        """From any thread: no more requests, and the current one ends with its current sample."""
        self._kill_at = min(self._kill_at, time.monotonic() + _GRACE)
        self._replaced.put(None)
        if remote := self.remote:
            remote.board[STOP] = 1

    def close(self) -> None:
        with self._closing:
            remote, self.remote = self.remote, None
        if remote is not None:
            remote.close()

    def stack(self) -> str:
        return remote.stack() if (remote := self.remote) else ""

    def whereabouts(self) -> tuple[object, str]:
        """The sample that the worker is on, and that in words."""
        remote, request = self.remote, self._request
        if remote is None or request is None or remote.board[STEP] == NOWHERE:
            return None, f"the start of worker {self._service.number}"
        return self._name(request, remote.board[INDEX], remote.board[STEP])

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
            while self._kill_at == math.inf and earlier.error is None:
                try:
                    result = self._ask(request)
                except Died as died:
                    death = died.with_traceback(None)
                else:
                    result.skips += earlier.skips
                    result.retries += earlier.retries
                    return result
                self._after_death(request, death, earlier)
        except Exception as error:
            earlier.error, earlier.fatal = error, True
        finally:
            self._request = self.busy_since = None
        earlier.error = earlier.error or LoaderError("the loader was closed")
        return earlier

    def _ask(self, request: BatchRequest) -> BatchResult:
        if self.remote is None:
            # The dataset's own state goes on, but not the draws, which may be what killed the last worker.
            position = self._position
            if position and not self._options.iterable:  # An iterable's worker is replaced only before its first batch.
                position = dataclasses.replace(position, draws={})
            self._service = dataclasses.replace(
                self._service, generation=self._service.generation + 1, position=position
            )
            self.needs_process = True
            if failure := self._replaced.get():
                raise failure
        if self.remote is None:
            raise LoaderError("the loader was closed")
        if not self.remote.ready:
            self.remote.begin(self._check_timeout)
        self._stuck, self._timer = None, CallTimer()
        every = min(0.25, max(0.002, (self._policy.timeout or 5.0) / 20))
        result: BatchResult = self.remote.ask(self.remote.pack(request), self._check_timeout, every)
        self._restarts.worked()
        self._position = result.position or self._position
        return result

    def _check_timeout(self) -> None:
        remote, timeout = self.remote, self._policy.timeout
        assert remote is not None
        if time.monotonic() >= self._kill_at:
            remote.kill()
        call = at, step, _ = remote.board[INDEX], remote.board[STEP], remote.board[CALLS]
        if timeout is None or step not in (SAMPLE, SEVERAL) or self._stuck:
            return
        if step == SEVERAL and self._request is not None and not self._options.is_async:
            timeout *= len(self._request.indices)  # one call of `__getitems__`
        self._timer.see(call, time.monotonic())
        if self._timer.exceeds(timeout + self._slack):
            self._stuck = (at, step, remote.stack())
            remote.kill()

    def _after_death(self, request: BatchRequest, death: Died, outcome: BatchResult) -> None:
        """Amends the request for the next process, or gives `outcome` its error."""
        assert self.remote is not None
        stuck, self._stuck = self._stuck, None
        at, step, ready = self.remote.board[INDEX], self.remote.board[STEP], self.remote.ready
        at, step = stuck[:2] if stuck else (at, step)
        self.close()
        if step == NOWHERE:
            # An iterable's position is lost with its worker, so a replacement would repeat samples.
            if not self._restarts.may_restart(death) or (ready and self._options.iterable):
                when = "between two batches" if ready else "while it was starting"
                raise WorkerDied(death.message(when), None, death.stack)
            return
        sample, where = self._name(request, at, step)
        error: Exception = WorkerDied(death.message(f"on {where}"), sample, death.stack)
        if stuck is not None and self._policy.timeout is not None:
            error = timed_out(f"sample {sample!r}", self._policy.timeout, None, sample, stuck[2])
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
            if stuck is not None:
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
