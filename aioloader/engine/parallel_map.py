"""A stage that runs functions concurrently: one result for each input, within the memory budget."""

import asyncio
import math
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from aioloader.engine.context import Context, Signal
from aioloader.engine.jobs import OutputQueue, RunningJobs, SlowJobs, Work
from aioloader.engine.pool import UNSEEN_SIZE, StagePool
from aioloader.engine.stream import Backlog, Chunk, End, Message, Stream
from aioloader.executors.job import ResultHook

# No sample starts further than this past the oldest unfinished one, which bounds a saved state.
MAX_DISTANCE = 1 << 16
_FILL_WAIT = 0.002


class Grouping(Protocol):
    """What follows the stage takes its results in groups, and has work for a worker that makes them."""

    def group_size(self, job_size: int, result_size: int, item_size: int, memory: int) -> int:
        """Jobs are cut at multiples of this, unless it is 0."""

    def hook(self, position: int, count: int, result_size: int | None) -> ResultHook | None:
        """For the job whose results will be the `count` from `position` on."""


class Bypass(NamedTuple):
    """An input that becomes its own result, without a call."""

    payload: Any


def open_map(context: Context, upstream: Stream, pool: StagePool, **options: Any) -> Stream:
    """A `ParallelMap`, inside whatever a later stage has put around it. That may give it inputs that `Bypass` it."""
    around = context.around.get(pool.steps[0].number)

    def run(inputs: Stream) -> Stream:
        return ParallelMap(context, inputs, pool, bypassed=around is not None, **options)

    return run(upstream) if around is None else around(upstream, pool, run)


class ParallelMap:
    """Input is pulled for one of two reasons: the reader needs it, or there is room to read ahead."""

    def __init__(
        self,
        context: Context,
        upstream: Stream,
        pool: StagePool,
        *,
        ordered: bool,
        live: bool = False,
        reads_ahead: bool = True,
        grouping: Grouping | None = None,
        bypassed: bool = False,
    ) -> None:
        self.cursor = upstream.cursor
        self._context = context
        self._upstream = upstream
        self._pool = pool
        self._live = live
        self._reads_ahead = reads_ahead and bool(context.calls_ahead or context.within_bound)
        self._grouping = grouping
        self._bypassed = bypassed
        self._output = OutputQueue(context.counts(pool.steps[0].number), ordered=ordered)
        self._running = RunningJobs(context, pool, self._output, upstream.cursor, self._job_ended)
        self._slow = SlowJobs(context, pool, self._running, self._advance_soon)
        self._backlog = Backlog()
        self._input_size = 0
        self._started = 0  # the position of the next input to start
        self._exhausted = False
        self._closed = False
        self._advancing = False
        self._ended = 0  # jobs, since the last look at what to do next
        self._fill_until: float | None = None
        self._limit = 0
        self._want = 0  # of a reader that is waiting now
        self._last_want = 0
        self._reader = Signal()
        self._room_for_input = Signal()
        self._input_task: asyncio.Task[None] | None = None
        self._group = 0  # jobs are cut at multiples of it
        self._update_sizes()

    async def pull(self, want: int) -> Message:
        self._last_want = want
        if self._input_task is None and not self._closed:
            self._input_task = self._context.spawn(self._read_input())
        while not self._output.ready:
            self._want = want
            self._advance()
            if not self._output.ready:  # Inputs that bypass the calls are ready at once.
                await self._reader.wait()
        self._want = 0
        message = self._output.take()
        self._advance()
        return message

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._input_task is not None:
                self._input_task.cancel()
            self._input_task, self._backlog = None, Backlog()
            self._output.discard()  # This is in reference cycles, so only a full collection would free them.
            self._running.close()
            self._slow.close()
            self._upstream.close()
            self._context.budget.report(self, 0)

    async def _read_input(self) -> None:
        while not self._exhausted or self._backlog.count:
            wanted = self._input_wanted()
            if wanted <= 0 or self._exhausted:
                await self._room_for_input.wait()
                continue
            starved_at = None if self._running.jobs else perf_counter()
            message = await self._upstream.pull(wanted)
            if starved_at is not None:
                self._pool.meters[0].waiting += perf_counter() - starved_at
            if isinstance(message, Chunk):
                self._input_size = message.size
                self._backlog.add(message)
            else:
                self._exhausted = isinstance(message, End)
                self._output.pass_on(self._started + self._backlog.count, message)
            del message  # While this task waits, it must not keep samples alive.
            self._advance()

    def _update_sizes(self) -> None:
        pool, memory = self._pool, self._context.budget.limit
        self._item_size = max(1, self._input_size, UNSEEN_SIZE if pool.result_size is None else pool.result_size)
        size = pool.list_size or max(1, min(pool.sizer.size, memory // 16 // self._item_size))
        if self._grouping is not None:
            self._group = self._grouping.group_size(pool.sizer.size, pool.result_size or 0, self._item_size, memory)
        self._job_size = max(1, size // self._group) * self._group if self._group else size

    def _allowance(self, unstarted: int) -> int:
        """How many more inputs may be taken on, beyond `unstarted` that are already here."""
        output = self._output
        unfinished = self._started + unstarted - output.oldest
        if output.ended or output.notices_held > MAX_DISTANCE:
            return 0
        allowed = self._want - output.count - (unfinished if output.ordered else self._running.count + unstarted)
        if self._reads_ahead and output.count < max(self._last_want, self._limit * self._job_size):
            budget, bound = self._context.budget, self._context.within_bound
            affordable = budget.room // self._item_size - unstarted
            if self._pool.result_size is None:
                affordable -= self._running.count  # Only what has been weighed is reported to the budget.
            if bound or affordable < self._job_size:  # The bound moves when a batch is taken, which frees its bytes.
                budget.when_freed(self._room_for_input.wake)
            most = bound() if bound else self._context.calls_ahead
            needed = most - (self._started + unstarted - self._running.skipped)
            allowed = max(allowed, int(min(affordable, needed)))
        return min(allowed, MAX_DISTANCE - unfinished)

    def _input_wanted(self) -> int:
        if self._backlog.count:
            self._advance()
        waiting, list_size, executor = self._backlog.count, self._pool.list_size, self._pool.executor
        # One job more than there are workers for, so that it shows when workers are what is short.
        jobs = self._limit + executor.queued + 1 - len(self._running.jobs)
        if executor.refill_after:  # Every running job may end before more input can come.
            jobs += self._limit
        wanted = self._allowance(waiting)
        if self._context.calls_ahead:  # Otherwise the stages before it work only on what it asks for.
            wanted = min(wanted, jobs * self._job_size - waiting)
        if list_size and not self._live and (wanted > 0 or (waiting % list_size and self._allowance(0) > 0)):
            wanted = max(wanted, 0)
            wanted += -(waiting + wanted) % list_size
        return wanted

    def _job_ended(self) -> None:
        """Answers come in bursts. Hundreds of jobs made at once would set off the garbage collector."""
        self._ended += 1
        if self._ended == self._pool.executor.refill_after:
            self._advance()
        else:
            self._advance_soon()

    def _advance_soon(self) -> None:
        """Jobs that finish in one turn of the loop share one look at what to do next."""
        if not self._advancing:
            self._advancing = True
            self._context.engine.loop.call_soon(self._advance_now)

    def _advance_now(self) -> None:
        self._advancing = False
        try:
            self._advance()
        except Exception as error:
            self._context.fail(error)

    def _waits_to_fill(self, count: int) -> bool:
        """Whether to hold back a part-filled job for a moment: each job costs two hand-overs of the GIL."""
        if self._exhausted or self._live or count >= self._want - self._output.count - self._running.count > 0:
            return False
        now = perf_counter()
        if self._fill_until is None:
            self._fill_until = now + _FILL_WAIT
            self._context.engine.loop.call_later(_FILL_WAIT + 0.001, self._advance_soon)
        return now < self._fill_until

    def _advance(self) -> None:
        """Starts what can be started, and wakes whoever can go on."""
        if self._closed:
            return
        pool, running, backlog = self._pool, self._running, self._backlog
        self._ended = 0
        self._update_sizes()
        limit = pool.limit(self._slow.overdue)
        if limit != self._limit:
            self._limit = limit
            pool.executor.resize(limit)
        # A job that waited in the workers' queue would overtake what is taken back from the one before it.
        free = limit + (0 if pool.serial else pool.executor.queued) - len(running.jobs)
        self._report()
        while free > 0 and running.again and running.restart(self._job_size, self._restart_limit()):
            free -= 1
        short_of_workers = False
        if backlog.count and not (running.again and pool.serial):
            allowed, size = self._allowance(0), self._job_size
            while free > 0 and allowed > 0 and backlog.count:
                count = min(size, backlog.count) if pool.list_size else min(size, backlog.count, allowed)
                bypasses, alike = backlog.leading(Bypass, max(count, allowed)) if self._bypassed else (False, count)
                if bypasses:
                    self._output.put(self._started, backlog.take(alike))
                    self._started += alike
                    allowed -= alike
                    continue
                if alike < count:
                    count = alike
                elif count < (pool.list_size or 0) and not (self._exhausted or self._live):
                    break
                if group := self._group:
                    begun = (self._started - running.skipped) % group
                    count = min(count, size - begun)
                    if pool.executor.splits and not self._exhausted and begun + count > group:
                        count -= (begun + count) % group
                if count == backlog.count < size and self._waits_to_fill(count):
                    break
                self._start(count)
                allowed -= count
                free -= 1
            short_of_workers = free <= 0 and allowed > 0 and backlog.count > 0
            self._report()
        if running.jobs:
            self._context.watchdog.watch(self._slow, self._slow.tick)
        if self._want and (short_of_workers or len(running.jobs) > limit):
            pool.tuner.press()
        if self._output.ready:
            self._reader.wake()
        self._room_for_input.wake()

    def _restart_limit(self) -> float:
        """Work that was taken back starts again only below this position: its samples may have grown."""
        budget, output, running = self._context.budget, self._output, self._running
        if budget.used <= budget.limit or (
            self._want and not output.ordered and len(running.jobs) <= self._slow.overdue
        ):
            return math.inf
        budget.when_freed(self._advance_soon)
        return output.oldest + self._want

    def _start(self, count: int) -> None:
        self._fill_until, position = None, self._started - self._running.skipped
        hook = None if self._grouping is None else self._grouping.hook(position, count, self._pool.result_size)
        work = Work(self._started, self._backlog.take(count), hook)
        self._started += count
        self._running.add(work)

    def _report(self) -> None:
        in_flight = self._running.count * max(self._input_size, self._pool.result_size or 0)
        self._context.budget.report(self, self._backlog.nbytes + in_flight + self._output.nbytes)
