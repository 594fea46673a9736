"""Long-lived worker threads for sync functions."""

import opcode
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from types import FunctionType
from typing import cast

from aioloader.errors import LoaderError
from aioloader.executors import calls, limits
from aioloader.executors.base import Executor, ExecutorContext, Scaling
from aioloader.executors.job import Failure, FinalError, Job, Step, next_wanted, whereabouts
from aioloader.executors.stacks import thread_stack
from aioloader.executors.thread_group import OwnThread, use_gpu

# One call at a time of a user's dataset, from however many threads, sources and loaders.

_RETURN_WAIT = 5.0  # for a call that has timed out

_changed = threading.Condition()
_in_use: dict[OwnThread, frozenset[int]] = {}  # the ids of the datasets that each thread is calling


def datasets_in(dataset: object) -> list[object]:
    """A dataset, and those that it wraps, as a `Subset` or a `ConcatDataset` does."""
    found = {id(dataset): dataset}
    for each in (waiting := [dataset]):
        for value in list(getattr(each, "__dict__", {}).values()):
            several = type(value) in (list, tuple, dict)
            for part in takewhile(
                _is_dataset, (value.values() if type(value) is dict else value) if several else [value]
            ):
                if id(part) not in found:
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())


def _is_dataset(value: object) -> bool:
    return isinstance(getattr(type(value), "__getitem__", None), FunctionType) and not isinstance(value, Mapping)


@contextmanager
def turn(job: Job, parts: frozenset[int]) -> Iterator[None]:
    """On a worker's thread. The wait does not count against a call's timeout, because the job has not begun."""
    thread, since = cast(OwnThread, threading.current_thread()), time.monotonic()
    with _changed:
        while not job.abandoned and (others := [each for each, ids in _in_use.items() if not parts.isdisjoint(ids)]):
            if not any(other.given_up for other in others):
                since = time.monotonic()
            elif time.monotonic() - since > _RETURN_WAIT:
                raise FinalError(
                    "a call of this dataset has timed out and is still running. A thread cannot be killed, and a "
                    "second call beside it could give wrong samples. Pass on='process', where the call would be ended, "
                    "or concurrency=8 if the dataset is safe in threads"
                )
            _changed.wait(0.1)
        _in_use[thread] = parts
    try:
        yield
    finally:
        with _changed:
            del _in_use[thread]
            _changed.notify_all()


# Finding out whether a stage's workers hold the GIL. Only Linux has the counter for it.

_NAP = 0.0005
_COMPUTES = 0.0005  # CPU seconds in one job, below which its function only waits
_EARLY_PROBES = 32
# No code releases the GIL at these instructions: a thread that stands at one has had it taken away.
_INTERRUPTED = {code for name, code in opcode.opmap.items() if "JUMP_BACKWARD" in name or name == "RESUME"}


class GilProbe:
    """Now and then a worker naps between two jobs, and sees whether it must wait for the GIL, and why.

    The nap blocks its thread once, and any more is a wait for the GIL: waiting for a core is not blocking.
    On a busy machine even a brief holder may lose its core and cause such a wait. So it counts only if the
    others turn out not to be inside calls that may have released the GIL, or have computed for long meanwhile.
    """

    def __init__(self) -> None:
        self._next = 0.0
        self._count = 0

    def due(self, now: float, cpu: float) -> bool:
        if now < self._next or cpu < _COMPUTES:
            return False
        self._count += 1
        self._next = now + (0.05 if self._count < _EARLY_PROBES else 1.0)
        return True

    def taken(self, mid_job: Callable[[], Collection[int | None]]) -> bool | None:
        """`mid_job` gives the threads that are in the stage's function. None where the system does not say."""
        if sys.platform != "linux":
            return None
        import resource

        before = _stops(mid_job())
        blocks, cpu = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, time.process_time()
        time.sleep(_NAP)
        if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - blocks < 2:
            return False
        turns = (time.process_time() - cpu) / sys.getswitchinterval()
        stops = before | _stops(mid_job())
        return turns > 2 or (not stops.isdisjoint(_INTERRUPTED) if stops else turns > 0.5)


def _stops(threads: Collection[int | None]) -> set[int]:
    """The instructions that those threads stand at."""
    return {frame.f_code.co_code[frame.f_lasti] for thread, frame in sys._current_frames().items() if thread in threads}


STUCK_LIMIT = 32  # threads of one stage that may be stuck past their timeout at once


class _Worker(OwnThread):
    def __init__(self, name: str, work: Callable[["_Worker"], None]) -> None:
        super().__init__(name, lambda: work(threading.current_thread()))  # type: ignore[arg-type]
        self.inbox: SimpleQueue[Job | None] = SimpleQueue()


class Threads(Executor):
    queued = 1
    splits = True

    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        super().__init__(steps, context)
        self._thread_group = context.thread_group
        self._lock = threading.Lock()
        self._limit = 1
        self._queue: deque[Job] = deque()
        self._running: dict[_Worker, Job] = {}
        self._idle: list[_Worker] = []
        self._stuck: list[_Worker] = []
        self._closed = False
        self._gil = GilProbe()
        self._datasets = None if steps[0].dataset is None else frozenset(map(id, datasets_in(steps[0].dataset)))

    @property
    def one_at_a_time(self) -> bool:
        return self._datasets is not None

    def scaling(self) -> Scaling:
        cores, ceiling = limits.cores(), limits.thread_ceiling()
        if any(step.setup for step in self._steps):
            ceiling = min(ceiling, max(8, cores))  # Each thread holds a resource of its own.
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        # A job is just under the GIL's switch interval.
        return Scaling(max(2, min(cores, 4)), 2, ceiling, share_gil=has_gil, job_seconds=0.004)

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        self._dispatch()

    def resize(self, limit: int) -> None:
        self._limit = limit
        self._dispatch()

    def running(self) -> Sequence[Job]:
        with self._lock:
            return list(self._running.values())

    def stack(self, job: Job) -> str:
        return thread_stack(job.handle.ident) if job.handle else ""

    def evict(self, job: Job) -> None:
        job.abandon()
        with self._lock:
            worker = job.handle
            if self._running.get(worker) is job:
                del self._running[worker]
                worker.given_up = True
                self._stuck = [each for each in self._stuck if each.is_alive()] + [worker]
        if len(self._stuck) > STUCK_LIMIT:
            raise LoaderError(
                f"stage {self._steps[job.step or 0].name!r} has more than {STUCK_LIMIT} threads stuck past their "
                "timeout, and a thread cannot be killed. Give the blocking call a timeout of its own, or run the stage "
                "with on='process'."
            )
        self._dispatch()

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.clear()
            for worker in self._idle:
                worker.inbox.put(None)

    def _dispatch(self) -> None:
        with self._lock:
            while len(self._running) < self._limit and (job := next_wanted(self._queue)):
                if self._idle:
                    worker = self._idle.pop()
                else:
                    worker = _Worker(self._steps[-1].name, self._work)
                    self._thread_group.start(worker)
                job.handle, self._running[worker] = worker, job
                worker.inbox.put(job)

    def _open(self, stack: ExitStack) -> Callable[[Job], None]:
        """On a new worker's thread: what it does with each job."""
        return partial(self._call, calls.enter(self._steps, stack))

    def _call(self, functions: calls.Calls, job: Job) -> None:
        before = time.thread_time()
        try:
            with turn(job, self._datasets) if self._datasets and self.one_at_a_time else nullcontext():
                calls.run(job, functions)
        except FinalError as error:
            job.fail(Failure(0, error, fatal=True))
        job.cpu = time.thread_time() - before
        if len(self._running) > 1 and self._calls_plainly() and self._gil.due(job.began, job.cpu):
            job.gil_taken = self._gil.taken(self._mid_job)

    def _calls_plainly(self) -> bool:
        """Whether only the functions themselves decide when their threads give up the GIL."""
        return True

    def _mid_job(self) -> list[int | None]:
        return [worker.ident for worker, job in self._running.copy().items() if job.began and not job.seconds]

    def _describe(self, job: Job) -> str:
        return whereabouts(job, self.position(job))

    def _work(self, worker: _Worker) -> None:
        stack, run = ExitStack(), None
        try:
            while job := worker.inbox.get():
                worker.doing = partial(self._describe, job)
                if worker.gpu != self._thread_group.gpu:  # Only then, so that a `setup` may choose another.
                    worker.gpu = self._thread_group.gpu
                    use_gpu(worker.gpu)
                try:
                    run = run or self._open(stack)
                except BaseException as error:
                    job.fail(calls.setup_failure(error))
                else:
                    run(job)
                worker.doing = None
                self._finish(worker, job)
                job = None  # An idle worker must not keep a batch's memory out of the pool.
        finally:
            calls.leave(self._steps, stack)

    def _finish(self, worker: _Worker, job: Job) -> None:
        with self._lock:
            self._running.pop(worker, None)
            if worker.given_up or self._closed:
                worker.inbox.put(None)
            elif len(self._running) < self._limit and (following := next_wanted(self._queue)):
                following.handle, self._running[worker] = worker, following
                worker.inbox.put(following)
            else:
                self._idle.append(worker)
        if not job.abandoned:
            self._context.post(job.on_done, job)
