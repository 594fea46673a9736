"""The stream of a mix, and those of its sources."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.passes import InPasses, reshard_passes
from aioloader.engine.source import Source
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.errors import StateError, log
from aioloader.observe.meters import Meter
from aioloader.order.cursors import Cursor, Pass, Passes, unpack
from aioloader.order.identity import MIXED, PASS, pass_of
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.sources.mix.cursors import Schedule

# The running sources of a mix.

_TICK = 0.02


@dataclass
class MixInput:
    name: int | str
    weight: float
    stream: Stream
    sources: Sequence[Source]
    ready: deque[tuple[Any, Any, Any, int]] = field(default_factory=deque)  # each item's value, identity, key and size


class LivePulls:
    """Where all sources are live, the turn of one that is idle goes to one that has something."""

    def __init__(self, context: Context, meter: Meter, inputs: Mapping[int, MixInput]) -> None:
        self._context = context
        self._meter = meter
        self._inputs = inputs
        self._pulling: dict[int, asyncio.Task[Message]] = {}  # A pull outlives the wait, so nothing is lost.
        self._idle: set[int] = set()
        self._was_idle: set[int] = set()

    async def pull(self, winner: int, want: int, running: Sequence[int]) -> tuple[int, Message | None]:
        """A source that has something, with its message unless it has items ready."""
        task, waited = self._start(winner, want), 0.0
        while not task.done() and winner not in self._idle:
            await asyncio.wait([task], timeout=_TICK)
            waited += _TICK
            if not task.done() and waited >= self._longest_wait(winner):
                self._give_up_on(winner, waited)
        at = winner
        while at not in self._pulling or not self._pulling[at].done():
            for other in running:
                if not self._inputs[other].ready:
                    self._start(other, want)
            if able := [each for each in running if each not in self._pulling or self._pulling[each].done()]:
                at = winner if winner in able else min(able, key=self._served)
                if at not in self._pulling:
                    return at, None
            else:
                await asyncio.wait(self._pulling.values(), return_when=asyncio.FIRST_COMPLETED)
        self._idle.discard(at)
        return at, self._pulling.pop(at).result()

    def close(self) -> None:
        for task in self._pulling.values():
            task.cancel()
        self._pulling.clear()

    def _start(self, at: int, want: int) -> "asyncio.Task[Message]":
        if at not in self._pulling:
            self._pulling[at] = self._context.spawn(self._inputs[at].stream.pull(want))
        return self._pulling[at]

    def _served(self, at: int) -> float:
        return self._meter.mixed_amounts[self._inputs[at].name] / self._inputs[at].weight

    def _longest_wait(self, at: int) -> float:
        longest_wait = max(source.longest_wait() for source in self._inputs[at].sources)
        return 0 if at in self._was_idle and longest_wait < math.inf else longest_wait

    def _give_up_on(self, at: int, waited: float) -> None:
        self._idle.add(at)
        self._was_idle.add(at)
        if (
            waited > _TICK
            and not self._meter.warned
            and not any(each.never_replays for each in self._inputs[at].sources)
        ):
            self._meter.warned = True
            log.warning(
                "the mix's pipeline %r gave nothing for %.0f s, so the others take its turns while it is idle, and "
                "the order depends on timing. If it is a stream, say so with source(..., live=True). To wait for it, "
                "pass a function that makes it: source(lambda epoch: ...)",
                *(self._inputs[at].name, waited),
            )


# The epochs of one source of a mix. The mix's epoch may end in the middle of one, and the next goes on there.


class NoSamples(End):
    """The end of a source that has nothing for this rank or lane. It does not end the mix."""


@dataclass(frozen=True, kw_only=True)
class OwnEpochs(Stage):
    """Its dump is [[the pass that the mix's epoch began in, the pass that has given items since], the passes]."""

    traits: ClassVar[Traits] = Traits(columns="keeps")

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _InEpochs(planned, context, saved)

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        return [[Ledger(unpack(saved[1])[0]).low, None], saved[1]]

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        owns = [dump[0] for dump in dumps if dump and dump != DONE]
        first = max((first for first, _ in owns), default=0)
        given_in = max((number for _, number in owns if number is not None), default=0 if DONE in dumps else None)
        passes = [DONE if dump == DONE else unpack(dump)[1] for dump in dumps]
        return [[first, given_in], reshard_passes(planned, passes, spec, (given_in or 0) + 1)]


class _EpochsCursor(Passes):
    def __init__(self, saved: Any) -> None:
        own, passes = unpack(saved)
        super().__init__(passes)
        self.first: int = own[0] if own else 0
        self.given_in: int | None = own[1] if own else None

    def settle(self, keys: Sequence[tuple[Pass | None, Any]]) -> None:
        if self.given_in is None:
            self.given_in = next((owner.number for owner, key in keys if owner and key is not None), None)
        super().settle(keys)

    def dump(self) -> Any:
        passes = super().dump()
        return passes and [[self.first, self.given_in], passes]


class _InEpochs(InPasses):
    def __init__(self, planned: PlannedStage, context: Context, saved: Any) -> None:
        super().__init__(unpack(saved)[1])
        self.cursor = self.passes = self._own = _EpochsCursor(saved)
        self._given_in = self._own.given_in
        self._planned = planned
        self._context = context

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        context = self._context
        if context.spec is not None and context.spec.finishing:
            if saved is None and not self.begun:
                return End()
        elif self._given_in is not None:
            if number > self._given_in:
                return End()
        elif number > self._own.first + self._planned.continues:  # The last epoch may have left nothing of the first.
            return NoSamples()
        draws = context.draws._replace(epoch=context.draws.epoch + number)
        own_epoch = draws.epoch if self._planned.continues else context.own_epoch
        return self._planned.open_upstream(replace(context, draws=draws, own_epoch=own_epoch), saved)

    async def pull(self, want: int) -> Message:
        message = await super().pull(want)
        if isinstance(message, Chunk):
            self._given_in = self.number
            if self.number:
                message.ids = [(PASS, identity, self.number) for identity in message.ids]
        elif isinstance(message, End) and isinstance(message.error, StateError) and self._planned.continues:
            message.error.add_note("A mix with weights goes on in each epoch from the last one's places: see until=.")
        return message


# A running mix.


class Mixing:
    def __init__(
        self,
        planned: PlannedStage,
        context: Context,
        inputs: Mapping[int, MixInput],
        schedule: Schedule,
        cursor: Cursor,
        awaited: list[int] | None,
        by: Callable[[Any], Any] | None,
    ) -> None:
        self.cursor = cursor
        self._inputs = inputs
        self._schedule = schedule
        self._by = _length if by is len else by
        self._awaited = awaited
        self._meter = context.meters.stage(planned.key, planned.stage.name)
        self._running = [at for at, each in inputs.items() if each.weight]
        all_live = all(source.live for at in self._running for source in inputs[at].sources)
        self._live = LivePulls(context, self._meter, inputs) if all_live and len(self._running) > 1 else None
        self._end: End | None = None
        # Beside sources that never end, it must end with the others' last item, whichever turns come next.
        self._looks_ahead = awaited is not None and len(awaited) < len(self._running)
        for each in inputs.values():
            self._meter.passes.setdefault(each.name, 0)

    async def pull(self, want: int) -> Message:
        while self._end is None and (at := self._schedule.winner()) is not None:
            message: Message | None = None
            if looks := self._must_look():
                assert self._awaited
                at = self._awaited[0]
            if not self._inputs[at].ready:
                needed = max(1, self._schedule.turns_of(at, want))
                if self._live is None:
                    message = await self._inputs[at].stream.pull(needed)
                else:
                    at, message = await self._live.pull(at, needed, self._running)
            if isinstance(message, Chunk):
                self._add(self._inputs[at], message)
            elif isinstance(message, End):
                self._ended(at, message)
            elif message is not None:
                return message
            if not looks and self._inputs[at].ready and (chunk := self._take(at, want)):
                return chunk
        return self._end or End()

    def close(self) -> None:
        if self._live is not None:
            self._live.close()
        for each in self._inputs.values():
            each.stream.close()

    def _add(self, source: MixInput, chunk: Chunk) -> None:
        source.ready.extend(zip(chunk.values, chunk.ids, chunk.keys, [chunk.size] * len(chunk), strict=True))
        self._meter.passes[source.name] = max(self._meter.passes[source.name], pass_of(chunk.ids[-1]) + 1)

    def _ended(self, at: int, end: End) -> None:
        if end.error is not None or (self._awaited is None and type(end) is not NoSamples):
            self._end = End(end.error, end.culprit)
            return
        self._schedule.retire(at)
        self._running.remove(at)
        if self._awaited is not None and at in self._awaited:
            self._awaited.remove(at)
            self._end = None if self._awaited else End()

    def _must_look(self) -> bool:
        return self._looks_ahead and not any(self._inputs[at].ready for at in self._awaited or ())

    def _take(self, at: int | None, want: int) -> Chunk:
        """The first turn goes to source `at`, which may stand in for an idle one."""
        values: list[Any] = []
        ids, keys, nbytes = [], [], 0
        counts, amounts = self._meter.mixed_counts, self._meter.mixed_amounts
        while at is not None and len(values) < want and (source := self._inputs[at]).ready:
            value, inner, key, size = source.ready.popleft()
            identity = (MIXED, inner, source.name)
            try:
                amount = 1 if self._by is None else _checked(self._by(value))
            except Exception as error:
                self._end = End(explained(error, in_stage(self._meter.name, identity)))
                break
            values.append(value)
            ids.append(identity)
            # An empty item counts a little, or a source of nothing else would take every turn.
            keys.append((self._schedule.take(amount or 1), at, key))
            counts[source.name] += 1
            amounts[source.name] += amount
            nbytes += size
            at = None if self._looks_ahead and self._must_look() else self._schedule.winner()
        self._meter.count += len(values)
        return Chunk(values, ids, keys, nbytes // max(1, len(values)))


def _length(sample: Any) -> int:
    """A dict's own `len` is its number of fields."""
    if not isinstance(sample, Mapping):
        return len(sample)
    if "input_ids" not in sample:
        raise TypeError(
            f"by=len takes a dict's 'input_ids', but this one has the keys {list(sample)!s:.200}: tokenize before "
            "the mix, or pass a function, such as by=lambda sample: len(sample['text'])"
        )
    return len(sample["input_ids"])


def _checked(amount: Any) -> float:
    if not hasattr(amount, "__float__") or not 0 <= float(amount) < math.inf:
        raise TypeError(f"the by= of mix() must return a number, 0 or more, not {amount!r:.80}")
    return float(amount)
