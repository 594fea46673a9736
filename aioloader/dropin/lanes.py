"""A `DataLoader`'s workers. Each has a lane of its own, because torch's batches depend on who makes them."""

import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue

from aioloader.dropin.fetcher import COLLATE, SAMPLE, SEVERAL, STAGE, timed_out
from aioloader.dropin.orders import BatchRequest, BatchResult
from aioloader.dropin.worker import DatasetService
from aioloader.errors import LoaderError, WorkerDied
from aioloader.executors import pickling
from aioloader.executors.job import Job, Position, Step
from aioloader.executors.process.launch import Launch, interrupts_deferred
from aioloader.executors.process.status import CALLS, INDEX, NOWHERE, STEP, STOP
from aioloader.executors.process.worker import Died, RestartLimit, WorkerProcess
from aioloader.executors.thread import Threads
from aioloader.executors.workers import Scaling, WorkerContext, Workers

# A worker times an async dataset's calls itself. It is killed only when its loop is stuck for this much longer.
_LOOP_SLACK = 0.5
# For a worker to finish its sample as the epoch is left. Killed, it might take a shared lock with it.
_GRACE = 0.6


class TorchWorker:
    """One worker, which its lane's thread drives.

    Only the consumer starts one. Forked from another thread, it could inherit a lock that the training step holds.
    """

    def __init__(self, launch: Launch, service: DatasetService) -> None:
        self._launch = launch
        self._service = service
        self._recipe = service.recipe
        self._policy = service.recipe.policy
        self._slack = _LOOP_SLACK if self._recipe.is_async and not self._recipe.iterable else 0.0
        self._lives = RestartLimit()
        self._place = service.place
        self._order: BatchRequest | None = None
        self._sighting: tuple[object, float] = (None, 0.0)
        self._stuck: tuple[int, int, str] | None = None  # where the worker was when we killed it
        self._kill_at = math.inf
        self._closing = threading.Lock()
        self.busy_since: float | None = None
        self.remote: WorkerProcess | None = None
        self.wants_worker = False
        self._replaced: SimpleQueue[Exception | None] = SimpleQueue()

    def start(self) -> None:
        service, recipe = self._service, self._recipe
        parts = {
            type(recipe.dataset).__name__: recipe.dataset,
            "collate_fn": recipe.collate_fn,
            "worker_init_fn": service.worker_init_fn,
            "errors": recipe.policy.errors,
        }
        with interrupts_deferred():  # or Ctrl-C could be lost in the finalizer of a pipe
            self.remote = WorkerProcess(self._launch, service, lambda error: pickling.unsendable_among(parts, error))

    def replace_worker(self) -> None:
        """On the consumer's thread, when `wants_worker` is set. A failure is raised in its batch's turn."""
        failure = None
        try:
            if self.remote is None:
                self.start()
        except Exception as error:
            error.add_note(f"raised while worker {self._service.number} was being replaced")
            failure = error
        self.wants_worker = False
        self._replaced.put(failure)
        if self._kill_at != math.inf:  # Another thread has closed the loader meanwhile.
            self.close()

    def interrupt(self) -> None:
        """From any thread: no more orders, and the current one ends with its current sample."""
        self._kill_at = min(self._kill_at, time.monotonic() + _GRACE)
        self._replaced.put(None)
        if remote := self.remote:
            remote.board[STOP] = 1

    def close(self) -> None:
        with self._closing:
            remote, self.remote = self.remote, None
        if remote is not None:
            remote.close()

    def whereabouts(self) -> tuple[object, str]:
        """The sample that the worker is on, and that in words."""
        remote, order = self.remote, self._order
        if remote is None or order is None or remote.board[STEP] == NOWHERE:
            return None, f"the start of worker {self._service.number}"
        return self._name(order, remote.board[INDEX], remote.board[STEP])

    def _name(self, order: BatchRequest, at: int, step: int) -> tuple[object, str]:
        if self._recipe.iterable:
            what = f"sample {at}" if step == SAMPLE else "the collate_fn" if step == COLLATE else "the __iter__"
            return at, f"{what} of worker {self._service.number}'s iterable"
        if step == SAMPLE:
            index = order.indices[min(at, len(order.indices) - 1)]
            return index, f"sample {index!r}"
        return order.indices, f"{'the collate_fn of ' * (step == COLLATE)}samples {order.indices!r}"

    def load(self, order: BatchRequest) -> BatchResult:
        """Sees one order through, over as many workers as it takes."""
        self._order, self.busy_since, earlier = order, time.monotonic(), BatchResult(order)
        try:
            while self._kill_at == math.inf and earlier.error is None:
                try:
                    loaded = self._ask(order)
                except Died as died:
                    death = died.with_traceback(None)
                else:
                    loaded.skips += earlier.skips
                    loaded.retries += earlier.retries
                    return loaded
                self._after_death(order, death, earlier)
        except Exception as error:
            earlier.error, earlier.fatal = error, True
        finally:
            self._order = self.busy_since = None
        earlier.error = earlier.error or LoaderError("the loader was closed")
        return earlier

    def _ask(self, order: BatchRequest) -> BatchResult:
        if self.remote is None:
            # The dataset's own state goes on, but not the draws, which may be what killed the last worker.
            place = self._place
            if place and not self._recipe.iterable:  # An iterable's worker is replaced only before its first batch.
                place = dataclasses.replace(place, draws={})
            self._service = dataclasses.replace(self._service, generation=self._service.generation + 1, place=place)
            self.wants_worker = True
            if failure := self._replaced.get():
                raise failure
        if self.remote is None:
            raise LoaderError("the loader was closed")
        if not self.remote.ready:
            self.remote.begin(self._look)
        self._stuck, self._sighting = None, (None, 0.0)
        every = min(0.25, max(0.002, (self._policy.timeout or 5.0) / 20))
        loaded: BatchResult = self.remote.ask(self.remote.pack(order), self._look, every)
        self._lives.worked()
        self._place = loaded.place or self._place
        return loaded

    def _look(self) -> None:
        remote, timeout = self.remote, self._policy.timeout
        assert remote is not None
        if time.monotonic() >= self._kill_at:
            remote.kill()
        call = at, step, _ = remote.board[INDEX], remote.board[STEP], remote.board[CALLS]
        if timeout is None or step not in (SAMPLE, SEVERAL) or self._stuck:
            return
        if step == SEVERAL and self._order is not None and not self._recipe.is_async:
            timeout *= len(self._order.indices)  # one call of `__getitems__`
        if call != self._sighting[0]:
            self._sighting = (call, time.monotonic())
        elif time.monotonic() - self._sighting[1] >= timeout + self._slack:
            self._stuck = (at, step, remote.stack())
            remote.kill()

    def _after_death(self, order: BatchRequest, death: Died, outcome: BatchResult) -> None:
        """Amends the order for the next worker, or gives `outcome` its error."""
        assert self.remote is not None
        stuck, self._stuck = self._stuck, None
        at, step, ready = self.remote.board[INDEX], self.remote.board[STEP], self.remote.ready
        at, step = stuck[:2] if stuck else (at, step)
        self.close()
        if step == NOWHERE:
            # An iterable's place is lost with its worker, so a replacement would repeat samples.
            if not self._lives.may_restart(death) or (ready and self._recipe.iterable):
                raise WorkerDied(
                    death.message("between two batches" if ready else "while it was starting"),
                    None,
                    death.stack,
                )
            return
        sample, where = self._name(order, at, step)
        error: Exception = WorkerDied(death.message(f"on {where}"), sample, death.stack)
        if stuck is not None and self._policy.timeout is not None:
            error = timed_out(sample, self._policy.timeout, stuck[2])
        if self._recipe.iterable:
            error.add_note("A worker's place in an IterableDataset is lost with it, so the epoch cannot go on.")
            raise error
        if step == SEVERAL and not order.singly:
            order.singly = True  # to find out which of them it is
            return
        at = at if step == SAMPLE else -1
        if order.tries.get(at, 0) < self._policy.retries:
            outcome.retries += 1
            order.tries[at] = order.tries.get(at, 0) + 1
            if stuck is not None:
                order.timeouts[at] = order.tries[at]
            return
        blamed = {at} if step == SAMPLE else set(range(len(order.indices))) - order.without
        if (
            not blamed
            or self._policy.decide(error, f"in stage {STAGE!r}, on {where}", self._policy.retries).action != "skip"
        ):
            outcome.error = error
        elif step != SAMPLE and at not in order.tries:
            # No one sample is to blame, so the whole batch is not given up for a single death.
            outcome.retries += 1
            order.tries[at] = 1
        else:
            order.without |= blamed
            order.singly |= step != SAMPLE  # `__getitems__` would be asked for them all again
            outcome.skips += [(order.indices[each], error) for each in sorted(blamed)]


def _load(order: BatchRequest, lane: TorchWorker) -> BatchResult:
    return lane.load(order)


class TorchWorkers(Workers):
    """Sends each order to the lane that it names."""

    queued = 0
    splits = False

    def __init__(self, steps: Sequence[Step], context: WorkerContext, lanes: Sequence[TorchWorker]) -> None:
        self._threads = {
            lane: Threads([Step(STAGE, 0, _load, setup=partial(closing, lane))], context) for lane in lanes
        }
        self._lanes = lanes
        self._lane_of: dict[Job, TorchWorker] = {}

    def scaling(self) -> Scaling:
        return Scaling(1, 1, 1, largest_job=1, tick=1.0)

    def submit(self, job: Job) -> None:
        self._threads[self._lanes[job.values[0].lane]].submit(job)

    def resize(self, limit: int) -> None:
        """There is one worker in each lane."""

    def running(self) -> Sequence[Job]:
        # A lane that waits for the consumer is not stuck.
        working = [lane for lane in self._lanes if not lane.wants_worker]
        self._lane_of = {job: lane for lane in working for job in self._threads[lane].running()}
        return list(self._lane_of)

    def clock(self) -> float:
        return time.monotonic()

    def position(self, job: Job) -> Position:
        return Position(0, 0, self._lane_of[job].whereabouts()[1])

    def stack(self, job: Job) -> str:
        remote = self._lane_of[job].remote
        return remote.stack() if remote else ""

    def cancel(self, job: Job) -> None:
        job.abandon()

    evict = cancel

    async def close(self) -> None:
        for lane, thread in self._threads.items():
            lane.interrupt()
            await thread.close()
