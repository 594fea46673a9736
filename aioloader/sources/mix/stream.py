"""A running mix."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, End, Message
from aioloader.order.cursors import Cursor
from aioloader.order.identity import MIXED, pass_of
from aioloader.order.schedules import Schedule
from aioloader.sources.mix.epochs import NoSamples
from aioloader.sources.mix.inputs import LivePulls, MixInput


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
