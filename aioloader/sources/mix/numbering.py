"""The last stage of each source of a mix that may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage, Stage
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.order.cursors import unpack
from aioloader.order.flushing import Flushed
from aioloader.order.ledger import Ledger
from aioloader.order.mixed import Numbered


@dataclass(frozen=True, kw_only=True)
class Numbering(Stage):
    """It lets a state say exactly which of that source's items were delivered."""

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _NumberedItems(planned.open_upstream(context, unpack(saved)[1]), saved)


class _NumberedItems(Wrapper):
    def __init__(self, upstream: Stream, saved: Any) -> None:
        own = unpack(saved)[0]
        self._numbered = Numbered(upstream.cursor, own, Flushed.of(saved))
        super().__init__(upstream, self._numbered)
        self._finished = Ledger(unpack(own)[1])
        self._read_before = Ledger(unpack(Flushed.of(saved).own)[1]).high
        self._next = self._numbered.start
        self._due: list[int] = []  # numbers that no item will carry

    async def pull(self, want: int) -> Message:
        if self._due:
            due, self._due = self._due, []
            return Notice(self.cursor, due)
        message = await self._upstream.pull(want)
        if isinstance(message, Notice) and message.skip is not None and self._next < self._read_before:
            # Earlier skips are not read again, so this sample had a number the first time, and keeps it.
            self._due += self._number([Numbered.NO_KEY])
        if not isinstance(message, Chunk):
            return message
        numbers = self._number(message.keys)
        chunk = Chunk(message.values, message.ids, numbers, message.size)
        if numbers.start >= self._read_before:
            return chunk
        self._due = [number for number in numbers if number in self._finished]
        new = chunk.pick([at for at, number in enumerate(numbers) if number not in self._finished])
        return new or await self.pull(want)

    def _number(self, keys: Sequence[Any]) -> range:
        self._numbered.note(keys)
        self._next += len(keys)
        return range(self._next - len(keys), self._next)
