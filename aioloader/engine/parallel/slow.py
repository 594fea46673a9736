"""Looking at a parallel map's running jobs: timeouts, stall warnings, and taking work away from a slow job."""

from collections.abc import Callable
from functools import partial

from aioloader.engine.context import Context
from aioloader.engine.faults import timed_out
from aioloader.engine.parallel.jobs import RunningJobs, Work
from aioloader.engine.parallel.pool import StagePool
from aioloader.engine.watchdog import TICK, CallTimer
from aioloader.executors.job import Failure, Job, whereabouts
from aioloader.observe.meters import STRAGGLING
from aioloader.order.identity import describe, name_of


class _JobTimer(CallTimer):
    def __init__(self, first_seen: float) -> None:
        super().__init__()
        self.first_seen = first_seen
        self.expired = False  # its stack is being fetched, and then it is timed out


class SlowJobs:
    def __init__(self, context: Context, pool: StagePool, running: RunningJobs, changed: Callable[[], None]) -> None:
        self.overdue = 0  # jobs in a call that is far slower than usual
        timeouts = [policy.timeout / 20 for policy in pool.policies if policy.timeout and not pool.workers.supervised]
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
        workers = self._pool.workers
        now = workers.clock()
        self._pool.meters[0].loop_blocked += workers.blocked()
        jobs = [job for job in workers.running() if job.abandoned or job in self._running.jobs]  # not other lanes'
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
        pool, call = self._pool, self._pool.workers.position(job)
        timer.see(call, now)
        if timer.stalls(self._context.watchdog.stall) and not pool.workers.supervised:
            self._with_stack(job, partial(self._warn, f"stuck {whereabouts(job, call)}"))
        if call.step is None or not (job.abandoned or call.sample < len(job.values)):
            return False
        timeout = None if pool.workers.supervised else pool.policies[call.step].timeout
        # A dataset's `__getitems__` has the time of all its samples.
        if timeout and timer.exceeds(timeout * (1 if job.steps[0].fixed_lists else len(job.ids))):
            timer.expired = True
            self._with_stack(job, partial(self._time_out, job, call.sample, call.step, timeout))
            return False
        usual = pool.sizer.cost and pool.sizer.cost * (pool.list_size or 1)
        if pool.workers.splits:
            if now - timer.first_seen >= TICK / 2:
                self._split(job)
            return timer.age >= TICK / 2 and (timer.age >= 8 * usual if usual else cpu_is_idle)
        if overdue := bool(usual and timer.age >= max(STRAGGLING, 8 * usual)):
            self._isolate(job, call.sample)
        return overdue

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
        if self._pool.workers.curtail(job):
            self._share_out(work, 0, index)
            self._share_out(work, index + 1, len(work.chunk))
            work.chunk, work.read = work.chunk.cut(0, index + 1), index

    def _share_out(self, work: Work, start: int, stop: int) -> None:
        step = max(1, -(-(stop - start) // max(4, self._pool.tuner.level)))
        self._running.again.extend(work.part(at, min(at + step, stop)) for at in range(start, stop, step))

    def _time_out(self, job: Job, index: int, step: int, timeout: float, stack: str) -> None:
        self._pool.workers.evict(job)
        work = self._running.jobs.pop(job, None)
        if work is None:
            return
        count = len(work.chunk.ids)
        if index >= count:  # It was curtailed as it moved on, and this sample is another job's now.
            self._share_out(work, work.read, count)
            return
        if job.steps[0].list_size and count > 1:
            self._running.again.extend(work.part(at, at + 1) for at in range(count))
            return
        meter, identity = self._pool.meters[step], work.chunk.ids[index]
        meter.record(1, timeout, work.level)
        error = timed_out(describe(identity), timeout, meter.name, name_of(identity), stack)
        if self._pool.workers.splits:
            self._running.read(job, work, index)
        else:
            self._share_out(work, work.read, index)
        self._share_out(work, index + 1, count)
        self._running.failed(work.part(index, index + 1), Failure(step, error))
