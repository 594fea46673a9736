"""`pack`: documents of tokens in rows of one length, cut or whole."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import Any, ClassVar, Literal, NamedTuple

from aioloader.engine.blocks import DividingReader, GroupReader, in_random_order
from aioloader.engine.context import Context
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Chunk, End, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.order.cursors import Cursor, unpack
from aioloader.order.flushing import Divided, Flushed, PartsConsumed, parts_of_all, with_flushed
from aioloader.order.identity import CHILD, PARTS, Identity, Parts, describe, saved_name
from aioloader.order.ledger import Ledger
from aioloader.tensors.packed import Document, RowMaker, agree_on_fields

# The cursor of `pack`. See `order.cursors` for what a cursor is.


class PackedRow(NamedTuple):
    pieces: list[tuple[Divided, range]]  # of documents
    whole: list[Divided]  # the documents that end in it
    open: list[Any]  # the key of the one that goes on in the next row, if one does
    rest: tuple[str, int] | None  # that one's name, and how many of its tokens are used


class RowsDump(NamedTuple):
    """The own part of the dump of `Rows`."""

    finished: Sequence[int] | None = None  # a ledger's dump, of rows
    rest: tuple[str, int] | None = None  # of the last row that is finished in order
    gone: Mapping[str, Any] | None = None  # for each document, a ledger's dump of the tokens delivered before a flush


class Rows:
    """A key is a row's number."""

    def __init__(self, upstream: Cursor, saved: Any, flushed: Flushed | None = None) -> None:
        finished, self._rest, gone = RowsDump(*saved or ())
        self._upstream = upstream
        self._ledger = Ledger(finished)
        self._first = self._ledger.low
        self._rows: deque[PackedRow] = deque()  # from `_first` on
        self._open: list[Any] = []
        self._gone = dict(gone or {})
        self._consumed = None if flushed is None else PartsConsumed(upstream, RowsDump(*flushed.own or ()).gone)

    def note(self, row: PackedRow) -> None:
        self._rows.append(row)

    def settle(self, keys: Sequence[int]) -> None:
        self.consume(keys)
        self._ledger.add(keys)
        whole: list[Divided] = []
        while self._first < self._ledger.low and self._rows:  # A source's error may come before they are all remade.
            _, ended, self._open, self._rest = self._rows.popleft()
            whole += ended
            self._first += 1
        if self._consumed is not None:
            for document in whole:
                self._consumed.finish(document)
                self._gone.pop(document.name, None)
        if whole:
            self._upstream.settle([document.key for document in whole])

    def touch(self, keys: Sequence[int]) -> None:
        rows = list(self._rows.copy())[: max(0, max(keys, default=-1) + 1 - self._first)]
        touched = [key for row in rows for key in (*(each.key for each in row.whole), *row.open)]
        self._upstream.touch(touched + self._open)

    def consume(self, keys: Sequence[int]) -> None:
        if self._consumed is not None:
            for key in keys:
                for document, tokens in self._rows[key - self._first].pieces:
                    self._consumed.add(document, tokens)

    def dump(self) -> Any:
        self.touch([self._ledger.high - 1])
        finished, before = self._ledger.dump(), self._upstream.dump()
        own: Any = [finished, self._rest, dict(self._gone)] if self._gone else finished and [finished, self._rest]
        dump = [own, before] if own or before else None
        return dump if self._consumed is None else with_flushed(dump, list(RowsDump(gone=self._consumed.dump())))


# `pack`: documents of tokens, end to end in rows of one length.


@dataclass(frozen=True, kw_only=True)
class Pack(Stage):
    row_length: int
    eos: int | None
    rows: RowMaker

    traits: ClassVar[Traits] = Traits(joins_items=True, cuts_items=True, needs_order=True, holds_blocks=True)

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
        self._context.watchdog.progress += 1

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


# `pack(whole=True)`: rows of whole documents, by best fit within each window.

TooLong = Literal["error", "truncate", "split"]


def default_window(row_length: int) -> int:
    """A window's last row is half empty on average, so a longer row needs more documents."""
    return min(max(row_length, 1000), 16_000)


def fitting_document(row_length: int, eos: int | None, too_long: TooLong, sample: Any) -> Document:
    """For the `map` that goes before the stage."""
    document = Document.of(sample, eos, whole=True)
    if len(document) <= row_length:
        return document
    if too_long == "error":
        raise ValueError(
            f"the document has {len(document):,} tokens{' with its eos' * (eos is not None)}, more than a row of "
            f"{row_length:,}: filter such documents, or pass too_long='truncate' or too_long='split' to pack()"
        )
    return document[:row_length]


def fitting_pieces(row_length: int, eos: int | None, sample: Any) -> list[Document]:
    """For the `flat_map` that goes there instead, with too_long="split"."""
    document = Document.of(sample, eos, whole=True)
    if 0 < len(document) <= row_length:
        return [document]
    return [document[start : start + row_length] for start in range(0, len(document), row_length)]


def best_fit(items: Sequence[Sized], capacity: int) -> list[list[int]]:
    """Groups of positions. From the longest item down, each goes to the fullest group that has room for it."""
    lengths = list(map(len, items))
    groups: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each group's, with its number, in order
    for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        found = bisect_left(rooms, (lengths[at], 0))
        if found == len(rooms):
            room, group = capacity, len(groups)
            groups.append([])
        else:
            room, group = rooms.pop(found)
        groups[group].append(at)
        insort(rooms, (room - lengths[at], group))
    return groups


@dataclass(frozen=True, kw_only=True)
class PackWhole(Stage):
    row_length: int
    eos: int | None
    window: int
    rows: RowMaker

    traits: ClassVar[Traits] = Traits(joins_items=True, needs_order=True, holds_blocks=True)

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def signature(self) -> str:
        return f"pack({self.row_length}, eos={self.eos}, whole=True, window={self.window})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        def divide(block: Chunk) -> list[list[int]]:
            agree_on_fields(block.values, lambda at: describe(block.ids[at]))
            return in_random_order(best_fit(block.values, self.row_length), block, planned, context)

        return _Fitting(self, planned, context, DividingReader(planned, context, saved, self.window, divide))


class _Fitting(Wrapper):
    def __init__(self, stage: PackWhole, planned: PlannedStage, context: Context, groups: GroupReader) -> None:
        super().__init__(groups, groups.cursor)
        self._stage = stage
        self._meter = context.meters.stage(planned.key, stage.name)
        self._empty: list[Any] = []  # the keys of groups without a token

    async def pull(self, want: int) -> Message:
        while not self._empty:
            message = await self._upstream.pull(want)
            if not isinstance(message, Chunk):
                return message
            self._empty = [group.keys for group in message.values if not any(group.values)]
            if groups := [group for group in message.values if any(group.values)]:
                members = [[group.ids[at] for at, each in enumerate(group.values) if each] for group in groups]
                started, ids, rows = perf_counter(), [row_identity(each[0], 0, each) for each in members], []
                for group in groups:
                    try:
                        rows.append(self._stage.rows.row(group.values))
                    except ValueError as error:
                        where = f"{in_stage(self._stage.name, group.ids[0])} and the rest of its row"
                        return End(explained(error, where))
                self._meter.record(len(rows), perf_counter() - started)
                return Chunk(rows, ids, [group.keys for group in groups], sum(map(row_size, rows)) // len(rows))
        empty, self._empty = self._empty, []
        return Notice(self.cursor, empty)
