"""The last stage of a sharded pipeline: all ranks take the same number of steps.

Pass 0 is the rank's own data. To pad, it starts again, and if it has nothing, it takes the next rank's. So padding
is made like any batch, and resumes like one.
"""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from aioloader.engine.context import Context, WatchedSignal
from aioloader.engine.passes import InPasses, dump_of_pass, dump_of_passes
from aioloader.engine.plan import CHOOSE_EVEN
from aioloader.engine.source import is_shuffled, lane_lengths
from aioloader.engine.stage import ENDLESS, PlannedStage, Stage, Traits
from aioloader.engine.stream import Backlog, Chunk, End, Message, Notice, Stream
from aioloader.errors import LoaderError, StateError
from aioloader.executors.thread_group import OwnThread
from aioloader.order.cursors import Counted, unpack
from aioloader.order.lanes import hand_over, steps_of
from aioloader.order.sharding import DONE, Even, ShardSpec
from aioloader.ranks.peers import Peers

_COUNTING = 5.0  # the seconds that a rank goes on for, only to count what it drops
_DOES_NOT_DIVIDE = f"what is left of the epoch does not divide among the ranks. {CHOOSE_EVEN}"


@dataclass(frozen=True, kw_only=True)
class EvenRanks(Stage):
    batched: bool
    even: Even | Literal["auto"]

    traits: ClassVar[Traits] = Traits(spans_ranks=True)

    def signature(self) -> str:
        return f"shard(even={self.even!r})"

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        if context.continues_live:
            saved = [None, unpack(saved)[1]]
        return _Evening(self, planned, context, saved)

    def renewed(self, planned: PlannedStage, saved: Any) -> Any:
        assert planned.upstream is not None
        return [None, dump_of_passes({0: planned.upstream.renewed(_own(saved))})]

    def remaining(self, planned: PlannedStage, saved: Any, spec: ShardSpec) -> int | None:
        assert planned.upstream is not None
        return 0 if _own(saved) == DONE else planned.upstream.remaining(_own(saved), spec)

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        steps = max((unpack(dump)[0] or 0 for dump in dumps if dump != DONE), default=0)
        own = list(map(_own, dumps))
        if lengths := _finite_lanes(planned):  # The count goes on from where it will end at a whole epoch's.
            owned = hand_over(own, len(lengths), spec.world)
            left = steps_of(lengths, spec, owned)
            uneven = left != steps_of(lengths, spec._replace(even="drop"), owned)
            if uneven and spec.even == "pad" and self.even == "auto" and not is_shuffled(planned.stages):
                raise StateError(_DOES_NOT_DIVIDE)
            steps = max(0, int(steps_of(lengths, spec) - left))
        return [steps, dump_of_passes({0: planned.reshard_upstream(own, spec)})]


def _finite_lanes(planned: PlannedStage) -> list[float] | None:
    lengths = lane_lengths(planned.stages)
    return lengths if lengths and ENDLESS not in lengths else None


def _own(saved: Any) -> Any:
    return DONE if saved == DONE else dump_of_pass(unpack(saved)[1], 0)


class _Padding(InPasses):
    def __init__(self, planned: PlannedStage, context: Context, saved: Any) -> None:
        super().__init__(saved, kept=0 if planned.live or planned.continues else None)
        self._planned = planned
        self._context = context

    def open_pass(self, number: int, saved: Any) -> Stream | End:
        context, spec = self._context, self._context.spec
        assert spec is not None
        if self.empty > spec.world + 1:
            return End(LoaderError("this rank must pad, but finds no sample to repeat: use shard(even='drop')"))
        if number:
            context = replace(context, spec=spec._replace(rank=(spec.rank + number - 1) % spec.world), sample_counts={})
        return self._planned.open_upstream(context, saved)


class _Evening:
    def __init__(self, stage: EvenRanks, planned: PlannedStage, context: Context, saved: Any) -> None:
        steps, passes = unpack(saved)
        assert context.spec is not None
        self._passes = _Padding(planned, context, passes)
        self.cursor = Counted(self._passes.cursor, steps or 0)
        self._stage = stage
        self._context = context
        self._live = planned.live
        self._given: int = steps or 0
        self._held = Backlog()  # made, but not yet agreed on
        self._surplus = Backlog()  # padding that is not yet known to be needed
        self._spare: Chunk | None = None  # a live source cannot start again, so its first item is kept
        self._changed = WatchedSignal(context.watchdog, self._stuck)
        self._peers: Peers | None = None
        self._may_repeat = stage.even != "auto" or is_shuffled(planned.stages)
        self._pads = context.spec.even == "pad"
        counts = context.spec.even and context.spec.world > 1 and not context.remixed
        lengths = _finite_lanes(planned) if counts else None
        self._steps = None if lengths is None else int(steps_of(lengths, context.spec))
        if context.rendezvous is not None and context.spec.even is not None:
            self._peers = Peers(context.rendezvous, context.spec.even, self._given, self._wake)
            context.engine.thread_group.start(OwnThread("ranks", self._peers.run))

    async def pull(self, want: int) -> Message:
        peers = self._peers
        if self._steps is not None:
            return await self._pull_until(self._steps, want)
        if peers is None:
            return End() if self._passes.number else await self._passes.pull(want)
        while True:
            if self._passes.number and not peers.own.ended:
                peers.report(self._given + self._held.count, ended=True)
            over, (sure, last) = peers.over, peers.verdict
            if self._held.count and (self._pads or sure > self._given):
                agreed = self._held.count if self._pads else min(self._held.count, sure - self._given)
                return self._give(self._held.take(agreed))
            if last and sure <= self._given and over:
                await self._count_dropped()
                return End()
            if not (self._held.count or self._passes.number or last):
                message = await self._passes.pull(want)
                if not isinstance(message, Chunk):
                    return message
                self._hold(message, peers)
            elif sure > self._given:
                return await self._pad(min(want, sure - self._given))
            elif over:
                return End(peers.error)
            else:
                await self._wait(peers)

    async def _pull_until(self, steps: int, want: int) -> Message:
        """Lanes of a known length tell every rank the last step."""
        left = steps - self._given
        if self._passes.number:
            return await self._pad(min(want, left)) if left > 0 else End()
        if left <= 0 and not self._pads:
            await self._count_dropped()
            return End()
        message = await self._passes.pull(want)
        if isinstance(message, Chunk) and len(message) > left:
            self._held.add(message)
            message = self._held.take(left)
        return self._give(message) if isinstance(message, Chunk) else message

    def close(self) -> None:
        self._passes.close()
        if self._peers is not None:
            self._peers.stop()

    def _stuck(self) -> tuple[str, str]:
        assert self._peers is not None
        return f"waiting for rank {', '.join(map(str, self._peers.awaited))} to say if it has another batch", ""

    def _wake(self) -> None:
        self._context.engine.post(self._changed.wake)

    async def _wait(self, peers: Peers) -> None:
        peers.waiting = True
        await self._changed.wait()
        peers.waiting = False

    def _hold(self, chunk: Chunk, peers: Peers) -> None:
        if self._live and self._pads and self._spare is None:
            self._spare = copy.deepcopy(Chunk(chunk.values[:1], chunk.ids[:1], [(None, None)], chunk.size))
        self._held.add(chunk)
        peers.report(self._given + self._held.count)

    def _give(self, chunk: Chunk) -> Chunk:
        self._given += len(chunk)
        return chunk

    async def _pad(self, count: int) -> Message:
        if not self._may_repeat:
            return End(LoaderError(_DOES_NOT_DIVIDE))
        if self._live:
            if self._spare is None:
                return End(LoaderError("this rank must pad, but its iterator gave it nothing: use shard(even='drop')"))
            message: Message = copy.deepcopy(self._spare)
        elif self._surplus.count:
            message = self._surplus.take(self._surplus.count)
        else:
            message = await self._passes.pull(count)
        if isinstance(message, Notice):
            return Notice(message.cursor, message.keys)  # That skip has been reported once already.
        if isinstance(message, Chunk):
            if len(message) > count:
                self._surplus.add(message)
                message = self._surplus.take(count)
            self._context.meters.evened("padded", len(message), batches=self._stage.batched)
            return self._give(message)
        return message

    async def _count_dropped(self) -> None:
        dropped, deadline = self._held.count, time.monotonic() + _COUNTING
        self._held = Backlog()
        while not (self._passes.number or self._live) and time.monotonic() < deadline:
            message = await self._passes.pull(1)
            if isinstance(message, End):
                break
            dropped += len(message) if isinstance(message, Chunk) else 0
        self._context.meters.evened("dropped", dropped, batches=self._stage.batched)
