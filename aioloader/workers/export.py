"""The last stage of each lane in a worker. It turns messages into entries, with the dump that each leads to."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.order.ledger import packs_dumps
from aioloader.workers.messages import LaneEntry


class LatestDump:
    """The cursor of a lane that runs elsewhere. A key is the pickled dump after that item."""

    def __init__(self, saved: Any) -> None:
        self._saved = saved
        self._latest: bytes | None = None

    def settle(self, keys: Sequence[bytes | None]) -> None:
        self._latest = keys[-1] if keys else self._latest

    def touch(self, keys: Sequence[Any]) -> None:
        """Its worker has done that before each dump."""

    def dump(self) -> Any:
        return self._saved if self._latest is None else pickle.loads(self._latest)


@dataclass(frozen=True, kw_only=True)
class Export(Stage):
    traits: ClassVar[Traits] = Traits(spans_ranks=True)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        return _Exporting(planned.open_upstream(context, saved), context)


class _Exporting(Wrapper):
    """It settles each item at once. With a stride it settles none: the loader then has the cursor."""

    def __init__(self, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, LatestDump(None))
        self._lane = context.lane if context.stride is None else context.stride.worker
        self._settles = context.stride is None
        self._ended = False

    async def pull(self, want: int) -> Message:
        message = End() if self._ended else await self._upstream.pull(want)
        if isinstance(message, Chunk):
            cursor, size = self._upstream.cursor, message.size
            entries = [
                LaneEntry(
                    "item", self._lane, value, self._dump_after(cursor, message.keys[at : at + 1]), identity, size
                )
                for at, (value, identity) in enumerate(zip(message.values, message.ids, strict=True))
            ]
            return Chunk(entries, message.ids, [None] * len(entries), size)
        if isinstance(message, Notice):
            return self._notice(
                LaneEntry("notice", self._lane, message, self._dump_after(message.cursor, message.keys))
            )
        if self._ended or message.error is not None:
            return message
        self._ended = True
        return self._notice(LaneEntry("end", self._lane))

    def _dump_after(self, cursor: Any, keys: Sequence[Any]) -> bytes | None:
        if not self._settles:
            return None
        cursor.settle(keys)
        packs_dumps.set(True)
        return pickle.dumps(self._upstream.cursor.dump())

    def _notice(self, entry: LaneEntry) -> Notice:
        """So that it takes no turn among the lanes."""
        return Notice(LatestDump(None), [entry])
