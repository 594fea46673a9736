"""Sources that are read from the start to the end: iterables, iterators and queues."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

from aioloader.engine.context import Context, Signal
from aioloader.engine.faults import explained, forget_frames
from aioloader.engine.host import Latest
from aioloader.engine.stream import Chunk, End, Message, Notice, Skip, Stream, Tally
from aioloader.engine.watchdog import TICK
from aioloader.errors import LoaderError, SampleTimeout, StateError
from aioloader.executors.calls import survives_errors
from aioloader.executors.crew import log
from aioloader.order.deal import Deal
from aioloader.stages.base import Length, Site, Stage, holes_in, undelivered
from aioloader.stages.feeds import Feed, LoopFeed, Raised, ThreadFeed
from aioloader.stages.options import Running
from aioloader.stages.queues import QueueFeed
from aioloader.stages.snapshots import SnapshotPositions, ledger_in
from aioloader.stages.strided import Strided
from aioloader.tensors.sizing import mean_size

_REMEDY = "Pass a function that makes a new iterator: source(lambda epoch: ...)"


def _used_up() -> End:
    return End(LoaderError(f"the source is an iterator that is used up, so this epoch would be empty. {_REMEDY}"))


@dataclass(frozen=True, kw_only=True)
class Streamed(Stage):
    data: Any
    running: Running
    declared_live: bool | None = None  # `source(live=)`
    fresh: bool = False  # made by a function for this epoch, so even an iterator is not live

    @property
    def is_queue(self) -> bool:
        return isinstance(self.data, asyncio.Queue)

    @property
    def is_async(self) -> bool:
        return self.is_queue or hasattr(self.data, "__aiter__")

    @property
    def live(self) -> bool:
        if self.declared_live is not None:
            return self.declared_live
        return not self.fresh and (self.is_queue or isinstance(self.data, Iterator | AsyncIterator))

    @property
    def never_replays(self) -> bool:
        return self.is_queue or bool(self.declared_live)

    def check(self) -> None:
        if self.is_queue and self.declared_live is False:
            raise ValueError("a queue cannot be read again, so it cannot have live=False")
        place = self.running.place(is_async=self.is_async)
        if self.running.setup is not None or place not in ("thread", "caller", "background"):
            raise ValueError(
                "an iterable has one reader, so it takes no setup and no executor: open its resources in "
                "its __iter__, and put the heavy work in a map stage"
            )

    def length(self, upstream: Length) -> Length:
        if not isinstance(self.data, Sized) or self.live or self.running.policy.errors != "raise":
            return None
        try:
            return len(self.data)
        except (TypeError, NotImplementedError):
            return None

    def own_length(self, deal: Deal | None) -> Length:
        """A stream is not evened out at its source, but by the ranks' agreement."""
        if deal is not None and deal.even is not None and deal.world > 1:
            return None
        return super().own_length(deal and deal._replace(even=None))

    def signature(self) -> str:
        return "a stream as its source"

    def open(self, site: Site, context: Context, saved: Any) -> Stream:
        reading = partial(_Reading, self, site, context)
        if context.deal is None:
            return undelivered(reading(saved), holes_in(ledger_in(saved)))
        empty = _used_up() if context.continues_live and self.live and not self.is_queue else End()
        return undelivered(Strided(reading, context.deal, saved, empty), holes_in(saved and saved[0]))


class _Spool:
    """A feed, and for a live one what it has given out that has not reached the consumer."""

    def __init__(self, feed: Feed, position: int) -> None:
        self.feed = feed
        self.position = position  # of the first item in `feed.items`
        self.kept: deque[Chunk] = deque()
        self.kept_bytes = 0

    async def close(self) -> None:
        self.feed.stop()
        self.kept.clear()


class _Reading:
    def __init__(self, stage: Streamed, site: Site, context: Context, saved: Any) -> None:
        self.cursor = SnapshotPositions(saved, replays=not stage.never_replays)
        self._stage = stage
        self._key = site.key
        self._context = context
        self._meter = context.meters.stage(site.key, stage.name, "stream")
        self._tally = context.tallies.setdefault(site.key, Tally())
        self._arrived = Signal()
        self._start = start = self.cursor.ledger.low
        self._failure: BaseException | None = None
        self._tries = 0
        self._sighting = (-1, 0.0, False)  # the feed's count, since when, and whether that was reported
        # A queue belongs to its producers' loop, whatever `on` says.
        self._portal = context.loop_for(None if stage.is_queue else stage.running.on) if stage.is_async else None
        self._spool = context.host.resource((site.key, "spool"), self._new_spool) if stage.live else self._new_spool()
        feed = self._spool.feed
        self.cursor.snapshots = feed.snapshots
        if isinstance(feed, LoopFeed) and self._portal is not None:
            feed.move_to(self._portal, own_loop=self._portal is not context.caller)
        if isinstance(feed, QueueFeed):
            feed.blocked_loop = context.blocked_loop
        elif stage.is_async and stage.declared_live is None and not (stage.live or stage.fresh or self._meter.warned):
            context.on_stop.append(self._warn_of_discarded)
        self._busy = feed.busy
        self._trim()
        self._again = deque(chunk.cut(max(0, start - chunk.keys[0]), len(chunk)) for chunk in self._spool.kept)
        first = self._again[0].keys[0] if self._again else self._spool.position
        if not context.continues_live and not first <= start <= self._spool.position:
            if context.inherits:
                raise StateError(f"half-delivered blocks of another world size need the source read again. {_REMEDY}")
            raise StateError("this iterator has already been read elsewhere than the state says: use a new one")

    def _new_spool(self) -> _Spool:
        host, stage, start = self._context.host, self._stage, self._start
        if self._portal is None:
            latest = host.resource((self._key, "reader"), Latest)
            self.cursor.snapshots.previous = latest.value
            feed = ThreadFeed(host, stage.data, start, self.cursor.snapshots, stage.name)
            latest.value = feed.thread
            return _Spool(feed, start)
        kind, own_loop = QueueFeed if stage.is_queue else LoopFeed, self._portal is not self._context.caller
        return _Spool(kind(host, stage.data, start, self.cursor.snapshots, self._portal, own_loop=own_loop), start)

    def _warn_of_discarded(self) -> None:
        discarded = self._spool.feed.count - self.cursor.ledger.low
        # A rank's cursor stops at its own last sample, and a source with a state of its own can go back.
        world = self._context.deal.world if self._context.deal else 1
        if discarded >= world and self.cursor.snapshots.owner is None and not self._meter.warned:
            self._meter.warned = True
            log.warning(
                "leaving the async iterable of stage %r discarded %d items that had been read ahead. If it is one "
                "stream, such as a websocket, they are lost: pass source(..., live=True) to keep them for the next "
                "iteration. If it starts again each time, pass live=False",
                *(self._stage.name, discarded),
            )

    async def pull(self, want: int) -> Message:
        if self._again:
            return self._again.popleft()
        self._trim()
        spool, feed = self._spool, self._spool.feed
        while self._failure is None:
            ended = feed.ended
            if feed.items:
                message = self._take() if type(feed.items[0]) is not Raised else self._raised(feed.items[0])
                if message is not None:
                    return message
            elif ended:
                return self._end()
            else:
                feed.on_item = self._arrived.wake
                feed.ask(spool.position + want)
                if not (feed.items or feed.ended):
                    self._context.watchdog.watch(self)
                    await self._arrived.wait()
        return End(self._failure)

    def _take(self) -> Chunk:
        spool, items = self._spool, self._spool.feed.items
        values = [items.popleft() for _ in range(len(items))]
        if Raised in map(type, values):
            first = [type(value) for value in values].index(Raised)
            items.extendleft(reversed(values[first:]))
            del values[first:]
        positions = range(spool.position, spool.position + len(values))
        spool.position = positions.stop
        self._tries = 0
        self._tally.seen += len(values)
        self._meter.record(len(values), spool.feed.busy - self._busy)
        self._busy = spool.feed.busy
        chunk = Chunk(values, positions, positions, mean_size(values))
        if self._stage.live:
            spool.kept.append(chunk.cut(0, len(chunk)))
            spool.kept_bytes += chunk.nbytes
            self._trim()
        return chunk

    def _trim(self) -> None:
        spool = self._spool
        while spool.kept and spool.kept[0].keys[-1] < self.cursor.ledger.low:
            spool.kept_bytes -= spool.kept.popleft().nbytes
        self._context.budget.report(self, spool.kept_bytes)

    def _raised(self, raised: Raised) -> Message | None:
        spool, policy = self._spool, self._stage.running.policy
        position = spool.position
        error = explained(raised.error, self._stage.name, position)
        if raised.last:
            if policy.errors != "raise" or policy.retries:
                error.add_note("An iterator like this cannot go on after an error, so it is not skipped.")
            return End(error)
        retry = self._tries < policy.retries
        spool.feed.items.popleft()
        spool.position += 1
        if not (retry or policy.skips(error)):
            return End(error, Notice(self.cursor, [position]))
        if retry:
            self._tries += 1
            self._meter.retries += 1
            return Notice(self.cursor, [position])
        self._tries = 0
        self._tally.seen += 1
        self._tally.skipped += 1
        forget_frames(error)
        skip = Skip(position, self._stage.name, error, index=position)
        return Notice(self.cursor, [position], skip, self._meter, self._tally, self._tally.seen)

    def _end(self) -> End:
        spool = self._spool
        if spool.feed.count < self._start:
            return End(StateError(f"the state is at sample {self._start}, but the source has {spool.feed.count}"))
        used_up = spool.position == self._start and (spool.position == 0 or self._context.continues_live)
        once = self._stage.live or (self._stage.declared_live is False and not survives_errors(self._stage.data))
        if used_up and once and not self._stage.is_queue:
            return _used_up()
        return End()

    def inspect(self, cpu_is_idle: bool) -> float | None:
        feed, watchdog = self._spool.feed, self._context.watchdog
        timeout = self._stage.running.policy.timeout
        stall = None if self._stage.live else watchdog.stall
        if feed.on_item is None or not (timeout or stall):
            self._sighting = (-1, 0.0, False)
            return None
        now, (count, since, warned) = feed.clock(), self._sighting
        if count != feed.count:
            self._sighting = (feed.count, now, False)
            watchdog.headway += 1
        elif timeout and now - since >= timeout:
            stack = feed.stack()
            problem = f"sample {count} took more than {timeout:g} s in stage {self._stage.name!r}. It was at:"
            self._failure = SampleTimeout(f"{problem}\n{stack.rstrip()}", count, stack)
            self._arrived.wake()
            return None
        elif stall and now - since >= stall and not warned:
            self._sighting = (count, since, True)
            watchdog.warn(f"stuck in stage {self._stage.name!r}, on sample {count}", feed.stack)
        return TICK

    def close(self) -> None:
        self._context.watchdog.forget(self)
        self._spool.feed.on_item = None
        if not self._stage.live:
            self._spool.feed.stop()
