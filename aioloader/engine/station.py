"""A stage that runs functions concurrently: one result for each input, within the memory budget."""

import asyncio
import math
from time import perf_counter

from aioloader.engine.context import Context, Signal
from aioloader.engine.outlet import Outlet
from aioloader.engine.shifts import Shifts, Work
from aioloader.engine.stream import Backlog, Chunk, End, Message, Stream, Tally
from aioloader.engine.team import UNSEEN_SIZE, Team
from aioloader.tensors.placement import PLACED_FROM, Seating
from aioloader.tensors.stacking import Stacker

# No sample starts further than this past the oldest unfinished one, which bounds a saved state.
MAX_DISTANCE = 1 << 16
_LINGER = 0.002


class Station:
    """Input is pulled for one of two reasons: the reader needs it, or there is room to read ahead."""

    def __init__(
        self,
        context: Context,
        upstream: Stream,
        team: Team,
        *,
        ordered: bool,
        live: bool = False,
        reads_ahead: bool = True,
        seating: Seating | None = None,
        stacker: Stacker | None = None,
    ) -> None:
        self.cursor = upstream.cursor
        self._context = context
        self._upstream = upstream
        self._team = team
        self._live = live
        self._reads_ahead = reads_ahead and context.reads_ahead
        self._seating = seating
        self._outlet = Outlet(context.tallies.setdefault(team.steps[0].number, Tally()), ordered=ordered)
        self._shifts = Shifts(context, team, self._outlet, upstream.cursor, self._advance_soon, stacker)
        self._stacker = stacker
        self._backlog = Backlog()
        self._input_size = 0
        self._started = 0  # the position of the next input to start
        self._exhausted = False
        self._closed = False
        self._advancing = False
        self._linger_until: float | None = None
        self._limit = 0
        self._want = 0  # of a reader that is waiting now
        self._last_want = 0
        self._reader = Signal()
        self._hunger = Signal()
        self._pump: asyncio.Task[None] | None = None

    async def pull(self, want: int) -> Message:
        self._last_want = want
        if self._pump is None:
            self._pump = self._context.spawn(self._feed())
        while not self._outlet.ready:
            self._want = want
            self._advance()
            await self._reader.wait()
        self._want = 0
        message = self._outlet.take()
        self._advance()
        return message

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._pump is not None:
                self._pump.cancel()
            self._shifts.close()
            self._upstream.close()
            self._context.budget.report(self, 0)

    async def _feed(self) -> None:
        while not self._exhausted or self._backlog.count:
            appetite = self._appetite()
            if appetite <= 0 or self._exhausted:
                await self._hunger.wait()
                continue
            starved_at = None if self._shifts.jobs else perf_counter()
            message = await self._upstream.pull(appetite)
            if starved_at is not None:
                self._team.meters[0].waiting += perf_counter() - starved_at
            if isinstance(message, Chunk):
                self._input_size = message.size
                self._backlog.add(message)
            else:
                self._exhausted = isinstance(message, End)
                self._outlet.pass_on(self._started + self._backlog.count, message)
            del message  # While this task waits, it must not keep samples alive.
            self._advance()

    def _item_size(self) -> int:
        result = self._team.result_size
        return max(1, self._input_size, UNSEEN_SIZE if result is None else result)

    def _job_size(self) -> int:
        team = self._team
        size = team.list_size or max(1, min(team.sizer.size, self._context.budget.limit // 16 // self._item_size()))
        rows = self._whole_batch()
        return max(1, size // rows) * rows if rows else size

    def _whole_batch(self) -> int:
        """The batch size, if a job should be whole batches: a worker can stack only what it has made itself."""
        team = self._team
        if self._stacker is not None and 2 * team.sizer.size >= self._stacker.size:
            return (
                self._stacker.size if self._stacker.size * self._item_size() <= self._context.budget.limit // 16 else 0
            )
        if self._seating is None or team.workers.splits or (team.result_size or 0) < PLACED_FROM:
            return 0
        return self._seating.size if self._seating.size * self._item_size() <= self._context.budget.limit // 4 else 0

    def _places(self) -> int:
        tuner = self._team.tuner
        if self._team.serial:
            return 1
        if tuner.fixed:
            return tuner.level
        return min(tuner.ceiling, tuner.level + self._shifts.overdue) + self._team.spare()

    def _allowance(self, unstarted: int) -> int:
        """How many more inputs may be taken on, beyond `unstarted` that are already here."""
        outlet = self._outlet
        in_hand = self._started + unstarted - outlet.oldest
        if outlet.ended or outlet.notices_held > MAX_DISTANCE:
            return 0
        allowed = self._want - outlet.count - (in_hand if outlet.ordered else self._shifts.count + unstarted)
        if self._reads_ahead and outlet.count < max(self._last_want, self._limit * self._job_size()):
            budget = self._context.budget
            affordable = budget.room // self._item_size() - unstarted
            if self._team.result_size is None:
                affordable -= self._shifts.count  # Only what has been weighed is reported to the budget.
            if affordable < self._job_size():
                budget.when_freed(self._hunger.wake)
            allowed = max(allowed, affordable)
        return min(allowed, MAX_DISTANCE - in_hand)

    def _appetite(self) -> int:
        if self._backlog.count:
            self._advance()
        waiting, list_size = self._backlog.count, self._team.list_size
        # One job more than there are places for, so that it shows when places are what is short.
        useful = (self._limit + self._team.workers.queued + 1 - len(self._shifts.jobs)) * self._job_size()
        appetite = min(self._allowance(waiting), useful - waiting)
        if list_size and not self._live and (appetite > 0 or (waiting % list_size and self._allowance(0) > 0)):
            appetite = max(appetite, 0)
            appetite += -(waiting + appetite) % list_size
        return appetite

    def _advance_soon(self) -> None:
        """Jobs that finish in one turn of the loop share one look at what to do next."""
        if not self._advancing:
            self._advancing = True
            self._context.host.loop.call_soon(self._advance_now)

    def _advance_now(self) -> None:
        self._advancing = False
        try:
            self._advance()
        except Exception as error:
            self._context.fail(error)

    def _lingers(self, count: int) -> bool:
        """Whether to hold back a part-filled job for a moment: each job costs two hand-overs of the GIL."""
        if self._exhausted or self._live or count >= self._want - self._outlet.count - self._shifts.count > 0:
            return False
        now = perf_counter()
        if self._linger_until is None:
            self._linger_until = now + _LINGER
            self._context.host.loop.call_later(_LINGER + 0.001, self._advance_soon)
        return now < self._linger_until

    def _advance(self) -> None:
        """Starts what can be started, and wakes whoever can go on."""
        if self._closed:
            return
        team, shifts, backlog = self._team, self._shifts, self._backlog
        limit = self._places()
        if limit != self._limit:
            self._limit = limit
            team.workers.resize(limit)
        # A job that waited in the workers' queue would overtake what is taken back from the one before it.
        free = limit + (0 if team.serial else team.workers.queued) - len(shifts.jobs)
        self._report()
        while free > 0 and shifts.again and shifts.restart(self._job_size(), self._horizon()):
            free -= 1
        short_of_places = False
        if backlog.count and not (shifts.again and team.serial):
            allowed, size = self._allowance(0), self._job_size()
            while free > 0 and allowed > 0 and backlog.count:
                count = min(size, backlog.count) if team.list_size else min(size, backlog.count, allowed)
                if count < (team.list_size or 0) and not (self._exhausted or self._live):
                    break
                if rows := self._whole_batch():
                    begun = (self._started - shifts.skipped) % rows
                    count = min(count, size - begun)
                    if self._stacker is not None and not self._exhausted and begun + count > rows:
                        count -= (begun + count) % rows
                if count == backlog.count < size and self._lingers(count):
                    break
                self._start(count)
                allowed -= count
                free -= 1
            short_of_places = free <= 0 and allowed > 0 and backlog.count > 0
            self._report()
        if self._want and (short_of_places or len(shifts.jobs) > limit):
            team.tuner.press()
        if self._outlet.ready:
            self._reader.wake()
        self._hunger.wake()

    def _horizon(self) -> float:
        """Work that was taken back starts again only below this position: its samples may have grown."""
        budget, outlet, shifts = self._context.budget, self._outlet, self._shifts
        if budget.used <= budget.limit or (self._want and not outlet.ordered and len(shifts.jobs) <= shifts.overdue):
            return math.inf
        budget.when_freed(self._advance_soon)
        return outlet.oldest + self._want

    def _start(self, count: int) -> None:
        seats = self._linger_until = None
        if self._seating is not None and (self._team.result_size or PLACED_FROM) >= PLACED_FROM:
            seats = self._seating.seats(self._started - self._shifts.skipped, count)
        work = Work(self._started, self._backlog.take(count), seats)
        self._started += count
        self._shifts.add(work)

    def _report(self) -> None:
        in_flight = self._shifts.count * max(self._input_size, self._team.result_size or 0)
        self._context.budget.report(self, self._backlog.nbytes + in_flight + self._outlet.nbytes)
