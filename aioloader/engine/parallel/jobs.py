"""A station's jobs: starting them, reading their results, and dealing with the slow and the failed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from aioloader.engine.context import Context
from aioloader.engine.faults import explained, forget_frames
from aioloader.engine.parallel.output import OutputQueue
from aioloader.engine.parallel.pool import StagePool
from aioloader.engine.parallel.tuning import CHEAP
from aioloader.engine.stream import Chunk, End, Notice, Skip
from aioloader.engine.watchdog import TICK
from aioloader.errors import SampleTimeout
from aioloader.executors.calls import WrongList
from aioloader.executors.guard import HandleInUse
from aioloader.executors.job import Failure, Job, Position, Redo, whereabouts
from aioloader.observe.meters import STRAGGLING
from aioloader.order.cursors import Cursor
from aioloader.order.identity import describe, index_of, name_of
from aioloader.tensors.placement import RowSlot
from aioloader.tensors.stacking import Stacker


@dataclass(slots=True)
class Work:
    """Consecutive inputs that have no outcome yet."""

    position: int
    chunk: Chunk
    seats: Sequence[RowSlot] | None = None
    attempt: int = 0  # keys the random draws
    tries: int = 0
    level: int = 0
    read: int = 0  # how many of its job's results have been passed on

    def part(self, start: int, stop: int) -> "Work":
        seats = self.seats and self.seats[start:stop]
        return Work(self.position + start, self.chunk.cut(start, stop), seats, self.attempt, self.tries)


@dataclass(slots=True)
class _Sighting:
    """What the watchdog last saw of a running job."""

    first_seen: float
    call: Position
    since: float
    warned: bool = False
    expired: bool = False  # its stack is being fetched, and then it is timed out


class RunningJobs:
    """Every input position that is started here gets exactly one outcome in the outlet."""

    def __init__(
        self,
        context: Context,
        pool: StagePool,
        output: OutputQueue,
        cursor: Cursor,
        changed: Callable[[], None],
        stacker: Stacker | None,
    ) -> None:
        self.jobs: dict[Job, Work] = {}
        self.again: deque[Work] = deque()  # to be started before any new input
        self.count = 0  # samples in `jobs` and `again`
        self.overdue = 0
        self.skipped = 0
        self._context = context
        self._pool = pool
        self._output = output
        self._cursor = cursor
        self._changed = changed
        self._stacker = stacker
        self._sightings: dict[Job, _Sighting] = {}
        timeouts = [policy.timeout for policy in pool.policies if policy.timeout]
        self._tick = max(0.002, min([pool.tick] + [timeout / 20 for timeout in timeouts]))

    def add(self, work: Work) -> None:
        self.count += len(work.chunk.ids)
        self._start(work)

    def restart(self, size: int, horizon: float) -> bool:
        """Starts up to `size` samples of the work that was taken back, if some lies below `horizon`."""
        at, work = min(enumerate(self.again), key=lambda pair: pair[1].position)
        if work.position >= horizon:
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
        job.attempt, job.seats = work.attempt, work.seats
        job.timed = pool.sizer.cost is None or pool.sizer.cost >= CHEAP
        if self._stacker is not None:
            job.stacking = (self._stacker, self._stacker.size + -work.position % self._stacker.size)
        work.level = pool.tuner.level
        self.jobs[job] = work
        pool.workers.submit(job)
        self._context.watchdog.watch(self, self._tick)

    def close(self) -> None:
        for job in self.jobs:
            self._pool.workers.cancel(job)
        self.jobs.clear()
        self.again.clear()
        self._sightings.clear()
        self._pool.tuner.pause()
        self._context.watchdog.forget(self)

    def _done(self, job: Job) -> None:
        try:
            self._check_for_handles()
            if (work := self.jobs.pop(job, None)) is None:
                return self._changed()
            count = len(work.chunk.ids)
            if (finished := len(job.results)) < count:  # It was told to stop early.
                self.again.append(work.part(finished, count))
                count = finished
            self._measure(job, work, count)
            if not self._redo_singly(job, work):
                self._read(job, work, count)
            self._changed()
        except Exception as error:
            self._context.fail(error)

    def _check_for_handles(self) -> None:
        """If the dataset has opened one since threads began to share it, what they have made is made again."""
        if (guard := self._pool.steps[0].guard) is not None and guard.spoiled():
            for job, work in self.jobs.items():
                self._pool.workers.cancel(job)
                if work.read < len(work.chunk):
                    self.again.append(work.part(work.read, len(work.chunk)))
            self.jobs.clear()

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
        if type(first) is Failure and (first.fatal or isinstance(first.error, WrongList)):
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

    def _read(self, job: Job, work: Work, stop: int) -> None:
        """Passes on the results up to `stop`."""
        start, work.read = work.read, stop
        if job.irregular:
            for at in range(start, stop):
                result = job.results[at]
                if result is Redo or type(result) is Failure:
                    self._succeeded(job, work, start, at)
                    start = at + 1
                    if isinstance(result, Failure):
                        self._failed(work.part(at, start), result)
                    else:
                        self.again.append(work.part(at, start))
        self._succeeded(job, work, start, stop)

    def _succeeded(self, job: Job, work: Work, start: int, stop: int) -> None:
        if start < stop:
            values, chunk = job.results[start:stop], work.chunk
            self.count -= stop - start
            size = self._pool.weigh(values)
            self._output.put(work.position + start, Chunk(values, chunk.ids[start:stop], chunk.keys[start:stop], size))

    def _failed(self, work: Work, failure: Failure) -> None:
        pool, identity = self._pool, work.chunk.ids[0]
        policy, meter = pool.policies[failure.step], pool.meters[failure.step]
        final = (
            failure.fatal
            or isinstance(failure.error, WrongList | HandleInUse)
            or not isinstance(failure.error, Exception)
        )
        if not final and work.tries < policy.retries:
            work.tries += 1
            work.attempt += not failure.same_draws
            meter.retries += 1
            self.again.append(work)
            return
        self.count -= 1
        error = explained(failure.error, meter.name, identity)
        try:
            skip = not final and policy.skips(error)
        except Exception as policy_error:
            skip, error = False, explained(policy_error, meter.name, identity)
        if skip:
            self.skipped += 1
            forget_frames(error)
            record = Skip(name_of(identity), meter.name, error, index=index_of(identity))
            self._output.put(work.position, Notice(self._cursor, work.chunk.keys, record, meter=meter))
        else:
            self._output.put(
                work.position, End(error, None if failure.fatal else Notice(self._cursor, work.chunk.keys))
            )

    def inspect(self, cpu_is_idle: bool) -> float | None:
        pool, watchdog = self._pool, self._context.watchdog
        now, cost = pool.workers.clock(), pool.sizer.cost
        pool.meters[0].loop_blocked += pool.workers.blocked()
        sightings, overdue = {}, 0
        for job in pool.workers.running():
            call = pool.workers.position(job)
            seen = sightings[job] = self._sightings.get(job) or _Sighting(now, call, now)
            if seen.expired:
                continue
            if seen.call != call:
                seen.call, seen.since, seen.warned = call, now, False
            age = now - seen.since
            if call.step is not None and (job.abandoned or call.sample < len(job.values)):
                timeout = pool.policies[call.step].timeout
                # A dataset's `__getitems__` has the time of all its samples.
                if timeout and age >= timeout * (1 if job.steps[0].fixed_lists else len(job.ids)):
                    seen.expired = True
                    self._with_stack(job, partial(self._time_out, job, call.sample, call.step, timeout))
                    continue
                usual = cost and cost * (pool.list_size or 1)
                if pool.workers.splits:
                    if now - seen.first_seen >= TICK / 2:
                        self._split(job)
                    overdue += age >= TICK / 2 and (age >= 8 * usual if usual else cpu_is_idle)
                elif usual and age >= max(STRAGGLING, 8 * usual):
                    self._isolate(job, call.sample)
                    overdue += 1
            if watchdog.stall and age >= watchdog.stall and not seen.warned:
                seen.warned = True
                self._with_stack(job, partial(self._warn, f"stuck {whereabouts(job, call)}"))
        self._sightings, self.overdue = sightings, overdue
        self._changed()
        return self._tick if self.jobs else None

    def _with_stack(self, job: Job, then: Callable[[str], None]) -> None:
        """A worker outside this process may take half a second to give its stack, so a thread waits for that."""
        workers = self._pool.workers
        if workers.splits:
            return then(workers.stack(job))

        async def fetch() -> None:
            then(await self._context.in_thread(partial(workers.stack, job), "waiting for a worker's stack"))
            self._changed()

        self._context.spawn(fetch())

    def _warn(self, problem: str, stack: str) -> None:
        self._context.watchdog.warn(problem, lambda: stack)

    def _split(self, job: Job) -> None:
        """Passes on what a slow job has finished, and takes away what it has not begun."""
        finished = len(job.results)
        if job in self.jobs and finished > self.jobs[job].read:
            self._check_for_handles()
        work = self.jobs.get(job)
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
        self._read(job, work, min(finished, count))

    def _isolate(self, job: Job, index: int) -> None:
        """Leaves a job only its slow sample. What it has finished is out of sight, so that is done again."""
        work = self.jobs.get(job)
        if work is None or job.steps[0].list_size or len(work.chunk) - work.read == 1 or self._pool.serial:
            return
        if self._pool.workers.curtail(job):
            self._share_out(work, 0, index)
            self._share_out(work, index + 1, len(work.chunk))
            work.chunk, work.read = work.chunk.cut(0, index + 1), index

    def _share_out(self, work: Work, start: int, stop: int) -> None:
        step = max(1, -(-(stop - start) // max(4, self._pool.tuner.level)))
        self.again.extend(work.part(at, min(at + step, stop)) for at in range(start, stop, step))

    def _time_out(self, job: Job, index: int, step: int, timeout: float, stack: str) -> None:
        self._pool.workers.evict(job)
        work = self.jobs.pop(job, None)
        if work is None:
            return
        count = len(work.chunk.ids)
        if index >= count:  # It was curtailed as it moved on, and this sample is another job's now.
            self._share_out(work, work.read, count)
            return
        if job.steps[0].list_size and count > 1:
            self.again.extend(work.part(at, at + 1) for at in range(count))
            return
        meter, identity = self._pool.meters[step], work.chunk.ids[index]
        meter.record(1, timeout, work.level)
        error = SampleTimeout(
            f"{describe(identity)} took more than {timeout:g} s in stage {meter.name!r}. It was at:\n{stack.rstrip()}",
            name_of(identity),
            stack,
        )
        if self._pool.workers.splits:
            self._read(job, work, index)
        else:
            self._share_out(work, work.read, index)
        self._share_out(work, index + 1, count)
        self._failed(work.part(index, index + 1), Failure(step, error))
