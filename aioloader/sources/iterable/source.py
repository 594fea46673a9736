"""Sources that are read from the start to the end: iterables, iterators and queues."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from aioloader.engine.context import Context, Signal
from aioloader.engine.every_nth import EveryNth
from aioloader.engine.faults import in_stage, timed_out
from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import Source, forward_epoch, show_source
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream, skip_notice
from aioloader.engine.thread import Latest
from aioloader.engine.watchdog import TICK
from aioloader.engine.wrappers import holes_in, undelivered
from aioloader.errors import LoaderError, StateError
from aioloader.executors.base import CallTimer
from aioloader.executors.calls import survives_errors
from aioloader.executors.generators import OwnGlobals
from aioloader.order.fingerprint import FIRST
from aioloader.order.ledger import Ledger
from aioloader.order.permutation import digest
from aioloader.order.sharding import DONE, ShardCursor, ShardDump, ShardSpec
from aioloader.sources.iterable.readers import IterableReader, LoopReader, QueueReader, Raised, ThreadReader
from aioloader.sources.iterable.resume import SnapshotPositions, copy_of, earliest, is_iterator, ledger_in
from aioloader.tensors.samples import mean_size


def reshard_iterable(dumps: Sequence[Any]) -> Any:
    return ShardCursor.reshard(dumps, earliest([ShardDump.of(dump).stream for dump in dumps if dump != DONE]))


def _next_position(saved: Any) -> int:
    return Ledger(ledger_in(saved)).low


_SAMPLES_TO_COMPARE = 4  # samples, to see that a stream has started again
_REMEDY = "Pass a function that makes a new iterator: source(lambda epoch: ...)"


def _used_up() -> End:
    return End(LoaderError(f"the source is an iterator that is used up, so this epoch would be empty. {_REMEDY}"))


@dataclass(frozen=True, kw_only=True)
class IterableSource(Source):
    options: CheckedOptions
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
        return not self.fresh and (self.is_queue or is_iterator(self.data))

    @property
    def never_replays(self) -> bool:
        return self.is_queue or bool(self.declared_live)

    @property
    def contents(self) -> Sequence[object]:
        return type(self.data).__name__, self.data

    def longest_wait(self) -> float:
        """A plain iterator is waited for, so that a seed fixes the order."""
        if self.is_queue and self.data.qsize():
            return math.inf
        return 0 if self.never_replays else 1 if self.is_async else math.inf

    def check(self) -> None:
        if self.is_queue and self.declared_live is False:
            raise ValueError("a queue cannot be read again, so it cannot have live=False")
        executor = self.options.executor(is_async=self.is_async)
        if self.options.setup is not None or executor not in ("thread", "caller", "background"):
            raise ValueError(
                "an iterable has one reader, so it takes no setup and no executor: open its resources in "
                "its __iter__, and put the heavy work in a map stage"
            )

    def length(self, upstream: Length) -> Length:
        if not isinstance(self.data, Sized) or self.live or self.options.policy.errors != "raise":
            return None
        try:
            return len(self.data)
        except (TypeError, NotImplementedError):
            return None

    def own_length(self, spec: ShardSpec | None) -> Length:
        """A stream is not evened out at its source, but by the ranks' agreement."""
        if spec is not None and spec.even is not None and spec.world > 1:
            return None
        return super().own_length(spec and spec._replace(even=None))

    def without_skips(self) -> Self:
        return replace(self, options=self.options.without_skips())

    def signature(self) -> str:
        return "a stream as its source"

    def show(self) -> str:
        return show_source(self.name, [type(self.data).__name__, *self.options.show()])

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        return reshard_iterable(dumps)

    def in_worker(self) -> Self:
        if self.live:
            raise ValueError(
                "a live source, such as a queue or an iterator, cannot move to a worker process: pass workers=0, and "
                "on='process' for the heavy stages. Or pass a function that makes it there: source(lambda epoch: ...)"
            )
        self.options.check_movable(self.name)
        return super().in_worker()

    def _for_lane(self, planned: PlannedStage, context: Context) -> "IterableSource":
        """A lane reads a copy of its own, as a rank does, since iterating may change the object."""
        if not context.lanes or type(self.data).__module__ == "builtins" or (self.fresh and is_iterator(self.data)):
            if context.own_epoch is not None and not self.fresh:
                forward_epoch(self.data, context.own_epoch)
            return self
        latest = context.engine.resource((planned.key, "copy", context.lane), Latest)
        if latest.value is None or latest.value[0] is not self.data:
            try:
                latest.value = (self.data, copy_of(self.data))
            except Exception as error:
                problem = f"each lane needs its own copy of the iterable, which cannot be made ({error})"
                raise LoaderError(f"{problem}. {_REMEDY}") from error
        forward_epoch(latest.value[1], context.data_epoch)
        return replace(self, data=latest.value[1])

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        reading = partial(_IterableStream, self._for_lane(planned, context), planned, context)
        if context.spec is None:
            return undelivered(reading(saved), holes_in(ledger_in(saved)))
        empty = _used_up() if context.continues_live and self.live and not self.is_queue else End()
        return undelivered(
            EveryNth(reading, context.spec, saved, _next_position, empty), holes_in(ShardDump.of(saved).finished)
        )


class _LiveBuffer:
    """A reader, and for a live one what it has given out that has not reached the consumer."""

    def __init__(self, reader: IterableReader, position: int) -> None:
        self.reader = reader
        self.position = position  # of the first item in `reader.items`
        self.kept: deque[Chunk] = deque()
        self.kept_bytes = 0

    async def close(self) -> None:
        self.reader.stop()
        self.kept.clear()


class _IterableStream:
    def __init__(self, stage: IterableSource, planned: PlannedStage, context: Context, saved: Any) -> None:
        self.cursor = SnapshotPositions(saved, stage.data, replays=not stage.never_replays)
        self._stage = stage
        self._key = planned.key
        self._draw_key = planned.draws_by
        self._compared = context.spec is None or context.spec.world == 1
        self._left_early: tuple[Any, int] | None = None  # the first samples of an iteration that was left, and how many
        self._context = context
        self._meter = context.meters.stage(planned.key, stage.name, "stream")
        self._counts = context.counts(planned.key)
        self._arrived = Signal()
        self._start = start = self.cursor.ledger.low
        self._failure: BaseException | None = None
        self._tries = 0
        self._timer = CallTimer()
        # A queue belongs to its producers' loop, whatever `on` says.
        self._portal = context.loop_for(None if stage.is_queue else stage.options.on) if stage.is_async else None
        self._buffer = (
            context.engine.resource((planned.key, "buffer"), self._new_buffer) if stage.live else self._new_buffer()
        )
        reader = self._buffer.reader
        self.cursor.snapshots = reader.snapshots
        if isinstance(reader, LoopReader) and self._portal is not None:
            reader.move_to(self._portal, own_loop=self._portal is not context.caller)
        if isinstance(reader, QueueReader):
            reader.blocked_loop = context.blocked_loop
        elif stage.is_async and stage.declared_live is None and not stage.live:
            left = context.engine.resource((planned.key, "left", context.lane), Latest)
            data, found = left.value or (None, None)
            self._left_early = found if data is stage.data and not hasattr(data, "set_epoch") else None
            context.on_stop.append(partial(self._note_discarded, left))
        self._busy = reader.busy
        self._trim()
        self._undelivered = deque(chunk.cut(max(0, start - chunk.keys[0]), len(chunk)) for chunk in self._buffer.kept)
        first = self._undelivered[0].keys[0] if self._undelivered else self._buffer.position
        if not context.continues_live and not first <= start <= self._buffer.position:
            if context.resharded:
                raise StateError(f"half-delivered blocks of another world size need the source read again. {_REMEDY}")
            raise StateError("this iterator has already been read elsewhere than the state says: use a new one")

    def _new_buffer(self) -> _LiveBuffer:
        engine, stage, start = self._context.engine, self._stage, self._start
        if self._portal is None:
            latest = engine.resource((self._key, "reader", self._context.lane), Latest)
            self.cursor.snapshots.previous = latest.value
            reader = ThreadReader(
                engine, stage.data, start, self.cursor.snapshots, stage.name, self._global_generators()
            )
            latest.value = reader.thread
            return _LiveBuffer(reader, start)
        kind, own_loop = QueueReader if stage.is_queue else LoopReader, self._portal is not self._context.caller
        return _LiveBuffer(
            kind(engine, stage.data, start, self.cursor.snapshots, self._portal, own_loop=own_loop), start
        )

    def _global_generators(self) -> AbstractContextManager[None]:
        """In a worker, seeding each call must not disturb an iterable's draws. Every lane's copy draws the same."""
        lock, draws = self._context.generators, self._context.draws
        if lock is None or self._stage.options.on == "thread":
            return nullcontext()
        return OwnGlobals(lock, digest("iterable", *draws, self._draw_key))

    def _note_discarded(self, left: Latest) -> None:
        count, snapshots = self._buffer.reader.count, self.cursor.snapshots
        # A rank's cursor stops at its own last sample, and a source with a state of its own can go back.
        world = self._context.spec.world if self._context.spec else 1
        lost = count - self.cursor.ledger.low >= world and snapshots.owner is None
        found = self._left_early or (
            (snapshots.fingerprint.dump(FIRST), min(count, _SAMPLES_TO_COMPARE)) if lost else None
        )
        left.value = self._stage.data, found

    def _check_first_samples(self, *, ended: bool) -> None:
        count, found = self._buffer.reader.count, self.cursor.snapshots.fingerprint
        if self._left_early is not None and (ended or count >= self._left_early[1]):
            (before, least), self._left_early = self._left_early, None
            if count < least or not found.matches(before):
                raise LoaderError(
                    f"the async iterable of stage {self._stage.name!r} did not start again with the same samples, so "
                    "what was read ahead when the last iteration was left may be lost. For one stream, such as a "
                    "websocket, write source(stream, live=True), which keeps that. If it starts again, pass live=False"
                )
        if not self._compared and (ended or count >= FIRST):
            self._compared = True
            if found.due >= 0:
                self._context.compare_first(self._draw_key, self._stage.name, found, is_list=False)

    async def pull(self, want: int) -> Message:
        if self._undelivered:
            return self._undelivered.popleft()
        self._trim()
        buffer, reader = self._buffer, self._buffer.reader
        while self._failure is None:
            ended = reader.ended
            try:
                self._check_first_samples(ended=ended and not (reader.items and type(reader.items[-1]) is Raised))
            except LoaderError as error:
                return End(error)
            if reader.items:
                message = self._take() if type(reader.items[0]) is not Raised else self._raised(reader.items[0])
                if message is not None:
                    return message
            elif ended:
                return self._end()
            else:
                reader.on_item = self._arrived.wake
                reader.ask(buffer.position + want)
                if not (reader.items or reader.ended):
                    self._context.watchdog.watch(self)
                    await self._arrived.wait()
        return End(self._failure)

    def _take(self) -> Chunk:
        buffer, items = self._buffer, self._buffer.reader.items
        values = [items.popleft() for _ in range(len(items))]
        if Raised in map(type, values):
            first = [type(value) for value in values].index(Raised)
            items.extendleft(reversed(values[first:]))
            del values[first:]
        positions = range(buffer.position, buffer.position + len(values))
        buffer.position = positions.stop
        self._tries = 0
        self._counts.seen += len(values)
        self._meter.record(len(values), buffer.reader.busy - self._busy)
        self._busy = buffer.reader.busy
        chunk = Chunk(values, positions, positions, mean_size(values))
        if self._stage.live:
            buffer.kept.append(chunk.cut(0, len(chunk)))
            buffer.kept_bytes += chunk.nbytes
            self._trim()
        return chunk

    def _trim(self) -> None:
        buffer = self._buffer
        while buffer.kept and buffer.kept[0].keys[-1] < self.cursor.ledger.low:
            buffer.kept_bytes -= buffer.kept.popleft().nbytes
        self._context.budget.report(self, buffer.kept_bytes)

    def _raised(self, raised: Raised) -> Message | None:
        buffer, policy = self._buffer, self._stage.options.policy
        position = buffer.position
        where = in_stage(self._stage.name, position)
        action, error = policy.decide(raised.error, where, self._tries, final=raised.last)
        if raised.last:
            if policy.errors != "raise" or policy.retries:
                error.add_note("An iterator like this cannot go on after an error, so it is not skipped.")
            return End(error)
        buffer.reader.items.popleft()
        buffer.position += 1
        self._tries = self._tries + 1 if action == "retry" else 0
        self._meter.retries += action == "retry"
        if action == "skip":
            return self._counts.skip(skip_notice(self.cursor, [position], position, self._meter, error))
        return Notice(self.cursor, [position]) if action == "retry" else End(error, Notice(self.cursor, [position]))

    def _end(self) -> End:
        buffer = self._buffer
        if buffer.reader.count < self._start:
            return End(StateError(f"the state is at sample {self._start}, but the source has {buffer.reader.count}"))
        used_up = buffer.position == self._start and (buffer.position == 0 or self._context.continues_live)
        once = self._stage.live or (self._stage.declared_live is False and not survives_errors(self._stage.data))
        if used_up and once and not self._stage.is_queue:
            return _used_up()
        return End()

    def inspect(self, cpu_is_idle: bool) -> float | None:
        reader, watchdog = self._buffer.reader, self._context.watchdog
        timeout = self._stage.options.policy.timeout
        stall = None if self._stage.live else watchdog.stall
        if reader.on_item is None or not (timeout or stall):
            self._timer = CallTimer()
            return None
        watchdog.progress += self._timer.see(count := reader.count, reader.clock())
        if timeout and self._timer.exceeds(timeout):
            self._failure = timed_out(f"sample {count}", timeout, self._stage.name, count, reader.stack())
            self._arrived.wake()
            return None
        if self._timer.stalls(stall):
            watchdog.warn(f"stuck in stage {self._stage.name!r}, on sample {count}", reader.stack)
        return TICK

    def close(self) -> None:
        self._context.watchdog.forget(self)
        self._buffer.reader.on_item = None
        if not self._stage.live:
            self._buffer.reader.stop()
