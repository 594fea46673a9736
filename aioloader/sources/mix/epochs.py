"""The epochs of one source of a mix. The mix's epoch may end in the middle of one, and the next goes on there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.passes import InPasses, reshard_passes
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Chunk, End, Message, Stream
from aioloader.errors import StateError
from aioloader.order.cursors import Pass, Passes, unpack
from aioloader.order.identity import PASS
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardSpec


class NoSamples(End):
    """The end of a source that has nothing for this rank or lane. It does not end the mix."""


@dataclass(frozen=True, kw_only=True)
class OwnEpochs(Stage):
    """Its dump is [[the pass that the mix's epoch began in, the pass that has given items since], the passes]."""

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
