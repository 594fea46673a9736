"""What every executor is, and how its calls are timed."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aioloader.executors.job import Job, Position, Step
from aioloader.executors.thread_group import ThreadGroup


class ExecutorContext(NamedTuple):
    thread_group: ThreadGroup
    post: Callable[[Callable[[Any], None], Any], None]  # from any thread: calls back on the engine's, with an argument
    timeouts: Sequence[float | None] = ()  # of each step
    stall: float | None = None
    sending: Callable[[object], None] = lambda value: None  # on a thread, before other processes get a copy of it

    @property
    def timeout(self) -> float | None:
        return min(filter(None, self.timeouts), default=None)


class Scaling(NamedTuple):
    """Where `concurrency="auto"` starts and how far it goes, and how large a job is."""

    start: int
    floor: int
    ceiling: int
    share_gil: bool = True  # so a second worker does not help with very cheap calls
    job_seconds: float = 0.002
    largest_job: int = 4096
    tick: float = 0.01  # how often the watchdog looks at its jobs
    spare: Callable[[], int] = int  # workers beyond the tuned number, for calls that are known to be only waiting


class CallTimer:
    """How long a worker has been in one call, from looks at intervals. Plain code: time is an argument."""

    def __init__(self) -> None:
        self.since = self.age = 0.0
        self._call: object = self  # which is no call
        self._warned = False

    def see(self, call: object, now: float) -> bool:
        """`call` is anything that tells one call from the next. True if it is another than at the last look."""
        if new := call != self._call:
            self._call, self.since, self._warned = call, now, False
        self.age = now - self.since
        return new

    def exceeds(self, timeout: float | None) -> bool:
        return timeout is not None and self.age >= timeout

    def stalls(self, stall: float | None) -> bool:
        """As `exceeds`, but only once for each call."""
        due = not self._warned and self.exceeds(stall)
        self._warned |= due
        return due


class Executor:
    """Runs jobs somewhere. Every method is called on the engine's thread, and none blocks."""

    queued: int  # how many jobs to submit beyond those that can run, so that no worker waits for the engine
    splits: bool  # a running job's results are visible, and its rest can be taken away
    refill_after = 0  # if set: when so many jobs have ended in one turn of the engine's loop, they are replaced at once
    supervised = False  # another process times its calls, and warns of those that are stuck
    capacity: int | None = None  # what "auto" means now, if the workers know better than a tuner

    def __init__(self, steps: Sequence[Step], context: ExecutorContext) -> None:
        self._steps = steps
        self._context = context

    @staticmethod
    def check_installed() -> None:
        """Raises if a package that it needs is missing."""

    @property
    def one_at_a_time(self) -> bool:
        """Whatever the concurrency."""
        return False

    def scaling(self) -> Scaling:
        raise NotImplementedError

    def submit(self, job: Job) -> None:
        """Fills `job.results` and posts `job.on_done`, unless the job is abandoned first."""
        raise NotImplementedError

    def resize(self, limit: int) -> None:
        """Runs at most this many jobs at once."""

    def running(self) -> Sequence[Job]:
        """The jobs that occupy a worker, those of earlier epochs included."""
        raise NotImplementedError

    def clock(self) -> float:
        """Seconds during which the workers were able to run."""
        return time.monotonic()

    def cpu(self) -> float:
        """CPU seconds used by the process or processes that the workers are in."""
        return time.process_time()

    def blocked(self) -> float:
        """Seconds, since this was last asked, in which the workers' event loop did not answer."""
        return 0.0

    def position(self, job: Job) -> Position:
        return Position(len(job.results), job.step)

    def cut_short(self, job: Job) -> bool:
        """Where jobs do not split: makes one end after its current sample. False if that cannot be done."""
        return False

    def stack(self, job: Job) -> str:
        """Where a running job is now. Where jobs do not split, this is called on a thread, and may block."""
        raise NotImplementedError

    def cancel(self, job: Job) -> None:
        """Abandons a job, as gently as possible."""
        job.abandon()

    def evict(self, job: Job) -> None:
        """Abandons a stuck job and frees its worker."""
        self.cancel(job)

    async def close(self) -> None:
        raise NotImplementedError
