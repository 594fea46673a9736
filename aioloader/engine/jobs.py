"""A parallel map's jobs, from their start to the place where their results wait in order."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from aioloader.engine.context import Context
from aioloader.engine.faults import in_stage, timed_out
from aioloader.engine.pool import StagePool
from aioloader.engine.stream import Chunk, End, Message, Notice, SampleCounts, merge, skip_notice
from aioloader.engine.watchdog import TICK
from aioloader.executors.base import CallTimer
from aioloader.executors.calls import WrongList
from aioloader.executors.job import Dropped, Failure, FinalError, Job, Redo, ResultHook, whereabouts
from aioloader.observe.meters import STRAGGLING
from aioloader.order.columns import Columns, Nullable
from aioloader.order.cursors import Cursor
from aioloader.order.identity import describe, name_of

# Putting finished work back in order.

T = TypeVar("T")


class Reorder(Generic[T]):
    """Releases items in position order, whatever order they arrive in.

    An item covers `length` positions. Everything below `next_position` has been released; nothing else has.
    """

    def __init__(self) -> None:
        self.next_position = 0
        self._waiting: dict[int, tuple[int, T]] = {}

    def add(self, position: int, length: int, item: T) -> list[tuple[int, T]]:
        """Takes one item and returns those that are now due, each with its position."""
        self._waiting[position] = (length, item)
        due = []
        while entry := self._waiting.pop(self.next_position, None):
            due.append((self.next_position, entry[1]))
            self.next_position += entry[0]
        return due


# Where a parallel map's finished work waits for its reader.


@dataclass(frozen=True)
class _Gone:
    """In the place of something that was released ahead of its turn."""


class OutputQueue:
    """Turns the outcomes for input positions into messages: in position order, or as they come.

    Notices from upstream keep their place between the positions, and the end comes after everything.
    """

    def __init__(self, counts: SampleCounts, *, ordered: bool) -> None:
        self.ready: deque[Message] = deque()
        self.count = 0  # items and notices in `ready`
        self.nbytes = 0  # in `ready`, or waiting for their turn
        self.ended = False
        self._counts = counts
        self.ordered = ordered
        self._reorder: Reorder[Message | _Gone] = Reorder()
        self._notices: deque[tuple[int, Notice]] = deque()
        self._end: tuple[int, End] | None = None

    @property
    def oldest(self) -> int:
        """The first position without an outcome."""
        return self._reorder.next_position

    @property
    def notices_held(self) -> int:
        return len(self._notices)

    def held_up_by(self, position: int) -> bool:
        """Whether the reader has nothing, while later results wait for this position."""
        return self.ordered and not self.ready and self.nbytes > 0 and position == self.oldest

    def put(self, position: int, outcome: Message) -> None:
        """A chunk covers as many positions as it has items; a skip or an error covers one."""
        length = 1
        if type(outcome) is Chunk:
            length = len(outcome.ids)
            self.nbytes += outcome.size * length
        if not self.ordered:
            self._release(outcome)
        for start, due in self._reorder.add(position, length, outcome if self.ordered else _Gone()):
            if not isinstance(due, _Gone):
                self._release_at(start, due)
        if self._notices or self._end:
            self._catch_up(self.oldest)

    def pass_on(self, position: int, message: Notice | End) -> None:
        """A message from upstream, which came just before the input at `position`."""
        if isinstance(message, End):
            self._end = (position, message)
        else:
            self._notices.append((position if self.ordered else 0, message))
        self._catch_up(self.oldest)

    def take(self) -> Message:
        """The next message, with neighbouring chunks joined."""
        message = self.ready[0]
        if isinstance(message, End):
            return message
        self.ready.popleft()
        if isinstance(message, Notice):
            self.count -= 1
            return message
        parts = [message]
        # To join columns would copy them.
        while type(message.values) is list and self.ready and type(following := self.ready[0]) is Chunk:
            parts.append(following)
            self.ready.popleft()
        for part in parts:
            self.count -= len(part.ids)
            self.nbytes -= part.nbytes
        return message if len(parts) == 1 else merge(parts)

    def discard(self) -> None:
        self.ready.clear()
        self._reorder = Reorder()

    def _release_at(self, start: int, outcome: Message) -> None:
        while self._notices:
            self._catch_up(start)
            before = self._notices[0][0] - start if self._notices else 0
            if not isinstance(outcome, Chunk) or not 0 < before < len(outcome):
                break
            self._release(outcome.cut(0, before))
            start, outcome = start + before, outcome.cut(before, len(outcome))
        self._release(outcome)

    def _catch_up(self, position: int) -> None:
        while self._notices and self._notices[0][0] <= position:
            self._append(self._notices.popleft()[1], 1)
        if self._end and self._end[0] <= position:
            self._release(self._end[1])

    def _release(self, outcome: Message) -> None:
        counts = self._counts
        if isinstance(outcome, Chunk):
            counts.seen += len(outcome.ids)
            self._append(outcome, len(outcome.ids))
        elif isinstance(outcome, Notice):
            self._append(counts.skip(outcome), 1)
        else:
            self._append(outcome, 0)
            self.ended = True

    def _append(self, message: Message, count: int) -> None:
        if not self.ended:
            self.ready.append(message)
            self.count += count


# A parallel map's jobs: starting them, reading their results, and dealing with the failed.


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


class Filtered(Nullable):
    """A filter's results, still in columns."""

    __slots__ = ()
    missing = Dropped


def _is_final(failure: Failure) -> bool:
    """No retry, skip or smaller list can get past it."""
    return failure.fatal or isinstance(failure.error, WrongList | FinalError)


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
        job = Job(pool.steps, list(work.chunk.values), work.chunk.ids, self._context.draws, self._done)
        job.attempt, job.hook, job.timed = work.attempt, work.hook, pool.times_each_call(len(work.chunk))
        job.epoch, job.waiters, work.level = self._context.epoch, self._context.waiters, pool.tuner.level
        self.jobs[job] = work
        pool.executor.submit(job)

    def close(self) -> None:
        for job in self.jobs:
            self._pool.executor.cancel(job)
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
            pool.tuner.observe(work.level, calls, job.seconds, time.monotonic(), pool.executor.cpu)

    def _redo_singly(self, job: Job, work: Work) -> bool:
        """Splits a list that failed, or one that used `rng()` although its members depend on timing."""
        step, count = job.steps[0], len(work.chunk.ids)
        if not step.list_size or count == 1:
            return False
        first = job.results[0]
        if type(first) is Failure and _is_final(first):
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
            values: Sequence[object] = job.results[start:stop]
            chunk = work.chunk
            self.count -= stop - start
            size = self._pool.weigh(values)
            if isinstance(chunk.values, Columns) and self._pool.steps[-1].kind == "filter":
                kept = np.array([value is not Dropped for value in values])
                values, size = Filtered.of(chunk.values[start:stop], kept), chunk.size
            self._output.put(work.position + start, Chunk(values, chunk.ids[start:stop], chunk.keys[start:stop], size))

    def failed(self, work: Work, failure: Failure) -> None:
        pool, identity = self._pool, work.chunk.ids[0]
        policy, meter = pool.policies[failure.step], pool.meters[failure.step]
        action, error = policy.decide(
            failure.error, in_stage(meter.name, identity), work.tries, final=_is_final(failure)
        )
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


# Looking at a parallel map's running jobs: timeouts, stall warnings, and taking work away from a slow job.


class _JobTimer(CallTimer):
    def __init__(self, first_seen: float) -> None:
        super().__init__()
        self.first_seen = first_seen
        self.expired = False  # its stack is being fetched, and then it is timed out


class SlowJobs:
    def __init__(self, context: Context, pool: StagePool, running: RunningJobs, changed: Callable[[], None]) -> None:
        self.overdue = 0  # jobs in a call that is far slower than usual
        timeouts = [policy.timeout / 20 for policy in pool.policies if policy.timeout and not pool.executor.supervised]
        self.tick = max(0.002, min([pool.scaling.tick, *timeouts]))
        self._context = context
        self._pool = pool
        self._running = running
        self._changed = changed
        self._timers: dict[Job, _JobTimer] = {}

    def close(self) -> None:
        self._timers = {}  # A finished job must not keep its samples alive.
        self._context.watchdog.forget(self)

    def inspect(self, cpu_is_idle: bool) -> float | None:
        executor = self._pool.executor
        now = executor.clock()
        self._pool.meters[0].loop_blocked += executor.blocked()
        jobs = [job for job in executor.running() if job.abandoned or job in self._running.jobs]  # not other lanes'
        self._timers = {job: self._timers.get(job) or _JobTimer(now) for job in jobs}
        self.overdue = sum(self._look(job, timer, now, cpu_is_idle) for job, timer in self._timers.items())
        self._changed()
        if not self._running.jobs:
            self.close()
        return self.tick if self._running.jobs else None

    def _look(self, job: Job, timer: _JobTimer, now: float, cpu_is_idle: bool) -> bool:
        """Acts on one job, and says whether it is overdue."""
        if timer.expired:
            return False
        pool, call = self._pool, self._pool.executor.position(job)
        timer.see(call, now)
        if timer.stalls(self._context.watchdog.stall) and not pool.executor.supervised:
            self._with_stack(job, partial(self._warn, f"stuck {whereabouts(job, call)}"))
        if call.step is None or not (job.abandoned or call.sample < len(job.values)):
            return False
        timeout = None if pool.executor.supervised else pool.policies[call.step].timeout
        # A dataset's `__getitems__` has the time of all its samples.
        if timeout and timer.exceeds(timeout * (1 if job.steps[0].fixed_lists else len(job.ids))):
            timer.expired = True
            self._with_stack(job, partial(self._time_out, job, call.sample, call.step, timeout))
            return False
        usual = pool.sizer.cost and pool.sizer.cost * (pool.list_size or 1)
        if pool.executor.splits:
            if now - timer.first_seen >= TICK / 2:
                self._split(job)
            return timer.age >= TICK / 2 and (timer.age >= 8 * usual if usual else cpu_is_idle)
        if overdue := bool(usual and timer.age >= max(STRAGGLING, 8 * usual)):
            self._isolate(job, call.sample)
        return overdue

    def _with_stack(self, job: Job, then: Callable[[str], None]) -> None:
        """A worker outside this process may take half a second to give its stack, so a thread waits for that."""
        executor = self._pool.executor
        if executor.splits:
            return then(executor.stack(job))

        async def fetch() -> None:
            then(await self._context.in_thread(partial(executor.stack, job), "waiting for a worker's stack"))
            self._changed()

        self._context.spawn(fetch())

    def _warn(self, problem: str, stack: str) -> None:
        self._context.watchdog.warn(problem, lambda: stack)

    def _split(self, job: Job) -> None:
        """Passes on what a slow job has finished, and takes away what it has not begun."""
        finished = len(job.results)
        work = self._running.jobs.get(job)
        if work is None or job.steps[0].list_size:
            return
        count = len(work.chunk.ids)
        if self._pool.serial:  # The rest is taken back when the job has ended, so that no sample runs twice.
            del job.values[finished + 1 :]
        elif finished + 1 < count:
            # If the worker has just moved on, its extra result is ignored and that sample runs twice.
            del job.values[finished + 1 :]
            self._share_out(work, finished + 1, count)
            work.chunk = work.chunk.cut(0, finished + 1)
        self._running.read(job, work, min(finished, count))

    def _isolate(self, job: Job, index: int) -> None:
        """Leaves a job only its slow sample. What it has finished is out of sight, so that is done again."""
        work = self._running.jobs.get(job)
        if work is None or job.steps[0].list_size or len(work.chunk) - work.read == 1 or self._pool.serial:
            return
        if self._pool.executor.cut_short(job):
            self._share_out(work, 0, index)
            self._share_out(work, index + 1, len(work.chunk))
            work.chunk, work.read = work.chunk.cut(0, index + 1), index

    def _share_out(self, work: Work, start: int, stop: int) -> None:
        step = max(1, -(-(stop - start) // max(4, self._pool.tuner.level)))
        self._running.again.extend(work.part(at, min(at + step, stop)) for at in range(start, stop, step))

    def _time_out(self, job: Job, index: int, step: int, timeout: float, stack: str) -> None:
        self._pool.executor.evict(job)
        work = self._running.jobs.pop(job, None)
        if work is None:
            return
        count = len(work.chunk.ids)
        if index >= count:  # It was cut short as it moved on, and this sample is another job's now.
            self._share_out(work, work.read, count)
            return
        if job.steps[0].list_size and count > 1:
            self._running.again.extend(work.part(at, at + 1) for at in range(count))
            return
        meter, identity = self._pool.meters[step], work.chunk.ids[index]
        meter.record(1, timeout, work.level)
        error = timed_out(describe(identity), timeout, meter.name, name_of(identity), stack)
        if self._pool.executor.splits:
            self._running.read(job, work, index)
        else:
            self._share_out(work, work.read, index)
        self._share_out(work, index + 1, count)
        self._running.failed(work.part(index, index + 1), Failure(step, error))
