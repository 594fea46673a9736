"""A parallel map's jobs: starting them, reading their results, and dealing with the failed."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from aioloader.engine.context import Context
from aioloader.engine.faults import in_stage
from aioloader.engine.parallel.output import OutputQueue
from aioloader.engine.parallel.pool import StagePool
from aioloader.engine.stream import Chunk, End, Notice, skip_notice
from aioloader.executors.calls import WrongList
from aioloader.executors.job import Failure, FinalError, Job, Redo, ResultHook
from aioloader.observe.meters import STRAGGLING
from aioloader.order.cursors import Cursor


@dataclass(slots=True)
class Work:
    """Consecutive inputs that have no outcome yet."""

    position: int
    chunk: Chunk
    hook: ResultHook | None = None
    attempt: int = 0  # keys the random draws
    tries: int = 0
    level: int = 0
    read: int = 0  # how many of its job's results have been passed on

    def part(self, start: int, stop: int) -> "Work":
        hook = None if self.hook is None else self.hook.part(start, stop)
        return Work(self.position + start, self.chunk.cut(start, stop), hook, self.attempt, self.tries)


class RunningJobs:
    """Every input position that is started here gets exactly one outcome in the output queue."""

    def __init__(
        self,
        context: Context,
        pool: StagePool,
        output: OutputQueue,
        cursor: Cursor,
        changed: Callable[[], None],
    ) -> None:
        self.jobs: dict[Job, Work] = {}
        self.again: deque[Work] = deque()  # to be started before any new input
        self.count = 0  # samples in `jobs` and `again`
        self.skipped = 0
        self._context = context
        self._pool = pool
        self._output = output
        self._cursor = cursor
        self._changed = changed

    def add(self, work: Work) -> None:
        self.count += len(work.chunk.ids)
        self._start(work)

    def restart(self, size: int, below: float) -> bool:
        """Starts up to `size` samples of the work that was taken back, if some lies `below` a position."""
        at, work = min(enumerate(self.again), key=lambda pair: pair[1].position)
        if work.position >= below:
            return False
        if len(work.chunk) > size and not self._pool.steps[0].list_size:
            work, self.again[at] = work.part(0, size), work.part(size, len(work.chunk))
        else:
            del self.again[at]
        self._start(work)
        return True

    def _start(self, work: Work) -> None:
        pool = self._pool
        job = Job(pool.steps, work.chunk.values.copy(), work.chunk.ids, self._context.draws, self._done)
        job.attempt, job.hook, job.timed = work.attempt, work.hook, pool.times_each_call(len(work.chunk))
        job.epoch, job.waiters, work.level = self._context.epoch, self._context.waiters, pool.tuner.level
        self.jobs[job] = work
        pool.workers.submit(job)

    def close(self) -> None:
        for job in self.jobs:
            self._pool.workers.cancel(job)
        self.jobs.clear()
        self.again.clear()
        self._pool.tuner.pause()

    def _done(self, job: Job) -> None:
        try:
            if (work := self.jobs.pop(job, None)) is None:
                return self._changed()
            count = len(work.chunk.ids)
            if (finished := len(job.results)) < count:  # It was told to stop early.
                self.again.append(work.part(finished, count))
                count = finished
            self._measure(job, work, count)
            if not self._redo_singly(job, work):
                self.read(job, work, count)
            self._changed()
        except Exception as error:
            self._context.fail(error)

    def _measure(self, job: Job, work: Work, count: int) -> None:
        pool = self._pool
        pool.record(job, count, work.level)
        if job.seconds >= STRAGGLING and work.read < count and self._output.held_up_by(work.position + work.read):
            pool.record_delay(job, count, work.chunk.ids[work.read])
        if job.seconds:
            pool.sizer.observe(count, job.seconds)
            calls = 1 if pool.list_size else count
            pool.tuner.observe(work.level, calls, job.seconds, time.monotonic(), pool.workers.cpu)

    def _redo_singly(self, job: Job, work: Work) -> bool:
        """Splits a list that failed, or one that used `rng()` although its members depend on timing."""
        step, count = job.steps[0], len(work.chunk.ids)
        if not step.list_size or count == 1:
            return False
        first = job.results[0]
        if type(first) is Failure and (first.fatal or isinstance(first.error, WrongList | FinalError)):
            return False
        if type(first) is Failure and first.same_draws and work.tries < self._pool.policies[0].retries:
            # Its worker died. Only the whole list has the same draws.
            work.tries += 1
            self._pool.meters[0].retries += 1
            self.again.append(work)
            return True
        if job.drew and not step.fixed_lists:
            self._pool.list_size = 1
        elif type(first) is not Failure:
            return False
        self._pool.meters[0].count -= count if job.seconds else 0
        work.tries = 0
        self.again.extend(work.part(at, at + 1) for at in range(count))
        return True

    def read(self, job: Job, work: Work, stop: int) -> None:
        """Passes on the results up to `stop`."""
        start, work.read = work.read, stop
        self._pool.drew |= job.drew
        if job.irregular:
            for at in range(start, stop):
                result = job.results[at]
                if result is Redo or type(result) is Failure:
                    self._succeeded(job, work, start, at)
                    start = at + 1
                    if isinstance(result, Failure):
                        self.failed(work.part(at, start), result)
                    else:
                        self.again.append(work.part(at, start))
        self._succeeded(job, work, start, stop)

    def _succeeded(self, job: Job, work: Work, start: int, stop: int) -> None:
        if start < stop:
            values, chunk = job.results[start:stop], work.chunk
            self.count -= stop - start
            size = self._pool.weigh(values)
            self._output.put(work.position + start, Chunk(values, chunk.ids[start:stop], chunk.keys[start:stop], size))

    def failed(self, work: Work, failure: Failure) -> None:
        pool, identity = self._pool, work.chunk.ids[0]
        policy, meter = pool.policies[failure.step], pool.meters[failure.step]
        final = failure.fatal or isinstance(failure.error, WrongList | FinalError)
        action, error = policy.decide(failure.error, in_stage(meter.name, identity), work.tries, final=final)
        if action == "retry":
            work.tries += 1
            work.attempt += not failure.same_draws
            meter.retries += 1
            self.again.append(work)
            return
        self.count -= 1
        if action == "skip":
            self.skipped += 1
            self._output.put(work.position, skip_notice(self._cursor, work.chunk.keys, identity, meter, error))
        else:
            culprit = None if failure.fatal else Notice(self._cursor, work.chunk.keys)
            self._output.put(work.position, End(error, culprit))
