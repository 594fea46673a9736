"""`pack`: documents of tokens, end to end in rows of one length."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import Any, ClassVar

from aioloader.engine.context import Context
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.order.cursors import unpack
from aioloader.order.flushing import Divided, parts_of_all
from aioloader.order.identity import CHILD, PARTS, Identity, Parts, saved_name
from aioloader.order.ledger import Ledger
from aioloader.order.rows import PackedRow, Rows, RowsDump
from aioloader.tensors.packed import Document, RowMaker


@dataclass(frozen=True, kw_only=True)
class Pack(Stage):
    row_length: int
    eos: int | None
    rows: RowMaker

    needs_order: ClassVar[bool] = True
    joins_items: ClassVar[bool] = True
    cuts_items: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def signature(self) -> str:
        return f"pack({self.row_length}, eos={self.eos})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def carried(self, flushed: Sequence[Any]) -> Any:
        return list(RowsDump(gone=parts_of_all(RowsDump(*own or ()).gone for own in flushed)))

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        packing = _Packing(self, planned, context, planned.open_upstream(context, before), saved)
        return undelivered(packing, holes_in(RowsDump(*own or ()).finished))


def row_identity(first: Identity, used: int, members: Sequence[Identity]) -> Identity:
    return (PARTS, (CHILD, first, used), Parts(members, are_rows=False))


def row_size(row: dict[Any, Any]) -> int:
    return sum(int(tensor.nbytes) for tensor in row.values()) + 400


@dataclass(slots=True)
class _Unpacked:
    """A document, and the runs of its tokens that are in no row yet."""

    document: Document
    identity: Identity
    whole: Divided
    left: list[range]


class _Packing(Wrapper):
    def __init__(self, stage: Pack, planned: PlannedStage, context: Context, upstream: Stream, saved: Any) -> None:
        own = unpack(saved)[0]
        self._rows = Rows(upstream.cursor, own, planned.flushed(saved))
        super().__init__(upstream, self._rows)
        finished, self._rest, gone = RowsDump(*own or ())
        self._gone = dict(gone or {})
        self._named = planned.changeable  # every document needs a name, and not only the half-used
        self._stage = stage
        self._context = context
        self._meter = context.meters.stage(planned.key, stage.name)
        self._number, self._high = Ledger(finished).low, Ledger(finished).high
        self._documents: deque[_Unpacked] = deque()
        self._tokens = 0  # unused, in `_documents`
        self._seen = (0, 0)  # documents and their tokens so far
        self._end: End | None = None

    async def pull(self, want: int) -> Message:
        # Rows that overtook this one before a resume are settled with it, so they must be made again first.
        length, least = self._stage.row_length, max(1, self._high - self._number)
        want = max(want, least)
        while self._tokens < least * length and self._end is None:
            documents, tokens = self._seen
            message = await self._upstream.pull(max(1, (want * length - self._tokens) * documents // max(1, tokens)))
            if isinstance(message, Notice):
                return message
            if isinstance(message, Chunk):
                self._add(message)
            else:
                self._end = message
        count = min(want, self._tokens // length)
        if 0 < count < least and self._end is not None and self._end.error is None:
            count = -(-self._tokens // length)
        if not count and self._end is not None:
            if self._end.error is not None or not self._documents:
                return self._end
            if not self._tokens:  # Only empty documents are left.
                empty, self._documents = self._documents, deque()
                return Notice(self._upstream.cursor, [each.whole.key for each in empty])
        started = perf_counter()
        ids, rows = zip(*(self._row() for _ in range(count or 1)), strict=True)
        self._meter.record(len(rows), perf_counter() - started)
        self._context.budget.report(self, 8 * self._tokens)
        self._number += len(rows)
        return Chunk(list(rows), ids, range(self._number - len(rows), self._number), row_size(rows[0]))

    def close(self) -> None:
        self._context.budget.report(self, 0)
        super().close()

    def _add(self, chunk: Chunk) -> None:
        before, started = self._tokens, perf_counter()
        for value, identity, key in zip(chunk.values, chunk.ids, chunk.keys, strict=True):
            try:
                document = Document.of(value, self._stage.eos)
            except Exception as error:
                self._end = End(explained(error, in_stage(self._stage.name, identity)))
                return
            name = saved_name(identity) if self._named or self._rest else ""
            left = self._unused(name, len(document))
            self._documents.append(_Unpacked(document, identity, Divided(name, key, len(document)), left))
            self._tokens += sum(map(len, left))
        self._seen = (self._seen[0] + len(chunk), self._seen[1] + self._tokens - before)
        self._meter.record(0, perf_counter() - started)
        self._context.watchdog.headway += 1

    def _unused(self, name: str, size: int) -> list[range]:
        # A fault may have taken the half-used document away, and the next must not lose its start.
        used = min(self._rest[1], size) if self._rest and self._rest[0] == name else 0
        self._rest = None
        if name not in self._gone:
            return [range(used, size)]
        gone = Ledger(self._gone[name])
        runs = [list(run) for is_gone, run in groupby(range(used, size), gone.__contains__) if not is_gone]
        return [range(run[0], run[-1] + 1) for run in runs] or [range(size, size)]

    def _row(self) -> tuple[Identity, dict[str, Any]]:
        room, documents = self._stage.row_length, self._documents
        first, used = documents[0].identity, documents[0].left[0].start
        members, parts, pieces, whole = [], [], [], []
        half = None
        while documents and room:
            half = each = documents[0]
            run, each.left[0] = each.left[0][:room], each.left[0][room:]
            parts.append(each.document if len(run) == each.whole.size else each.document[run.start : run.stop])
            pieces.append((each.whole, run))
            if run:
                members.append(each.identity)
            room -= len(run)
            if not each.left[0]:
                del each.left[0]
            if not each.left:
                whole.append(documents.popleft().whole)
                half = None
        self._tokens -= self._stage.row_length - room
        rest = (saved_name(half.identity), half.left[0].start) if half else None
        self._rows.note(PackedRow(pieces, whole, [half.whole.key] if half else [], rest))
        return row_identity(first, used, members), self._stage.rows.row(parts)
