"""`read` as a stream: the records of several files at once, in an order that timing has no part in."""

import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context, WatchedSignal
from aioloader.engine.faults import FaultPolicy, in_stage
from aioloader.engine.source import Permutable, show_source
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, End, Message, Stream, merge, skip_notice
from aioloader.engine.wrappers import holes_in, undelivered
from aioloader.errors import StateError, log
from aioloader.executors.stacks import thread_stack
from aioloader.observe.meters import Meter
from aioloader.order.cursors import unpack
from aioloader.order.identity import DeferredIds, Identity
from aioloader.order.interleave import (
    FilePart,
    FilePosition,
    Interleaved,
    InterleavedSpan,
    OpenFiles,
    RecordRange,
    parts_by_lane,
    parts_of,
    range_at,
    share_of,
)
from aioloader.order.permutation import Fold, Permutation, digest, show_folds
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.sources.read.collection import Collection
from aioloader.sources.read.reader import FileReader, OpenFileLimit, ReadSettings, RecordChunk
from aioloader.storage.addresses import redact
from aioloader.storage.file import Access, Network
from aioloader.storage.store import PIECE
from aioloader.tensors.table import woven

SHUFFLED_WIDTH = 8  # how many files take turns by default, which is part of the state format
# So is the window of a `shuffle` that is given none: its records, and its bytes in all lanes together. In a mix it has
# a fixed share of those, so that a source's order does not change when another is added.
_WINDOW, _WINDOW_BYTES, _LEAST_WINDOW_BYTES, _MIXED_SHARE = 10_000, 32 << 20, 1 << 20, 8
_LEAST_TAKEN = 256
_TABLE_ROWS = 4096
_LEAST_PIECE = 1 << 14
_FILES_AHEAD = 3
_MANY_OPEN = 600
_SMALL_FILES_AHEAD = 15
# One thread reads so many tiny files, since several would spend longer on handing over the GIL than on the files.
_TINY_FILES_AHEAD = 128
_QUICK_DISK = 0.001  # seconds for the quickest of the latest files. On a slower one, threads gain by waiting together.
_FILES_A_LANE = 8  # With so many, the files that two lanes share add little to the reading.
_MOST_AHEAD = 4 << 20  # for each file


@dataclass(frozen=True, kw_only=True)
class StreamedFiles(Permutable):
    collection: Collection
    policy: FaultPolicy
    width: int = SHUFFLED_WIDTH
    folds: tuple[Fold, ...] = ()
    interleaves: bool = False  # files take turns, and not only come in another order
    has_window: bool = False  # because `shuffle` was given none

    untrusted: ClassVar[bool] = True

    @property
    def classes(self) -> Mapping[str, list[str]]:
        return self.collection.classes

    def signature(self) -> str:
        count, names = len(self.collection.files), self.collection.fingerprint
        width = f", {self.at_a_time} at a time," * (self.permuted and self.at_a_time != SHUFFLED_WIDTH)
        files = f"{count} {'shuffled ' * self.permuted}files{width}{' with a window' * self.has_window}"
        return f"{files} as its source (file list {names})" + show_folds(self.folds)

    @property
    def at_a_time(self) -> int:
        return self.width if self.interleaves else 1

    def shuffled(self, *, must: bool) -> "StreamedFiles":
        has_window = must and (self.has_window or not self.interleaves)
        return replace(self, permuted=True, interleaves=True, has_window=has_window)

    def with_shuffled_files(self) -> "StreamedFiles":
        return replace(self, permuted=True)

    def show(self) -> str:
        return show_source(self.name, [self.collection.show()], self.permuted)

    def why_no_length(self) -> str:
        return f"{self.name!r} streams its files; read(indexed=True) counts their records first"

    def interleaved(self, files: int) -> "StreamedFiles":
        return replace(self, width=files)

    def split(self, fold: Fold) -> "StreamedFiles":
        return replace(self, folds=(*self.folds, fold))

    def locate(self, identity: Identity) -> tuple[str, int]:
        assert not isinstance(identity, int)
        _, number, (file, _, *cut) = identity
        if cut:
            file, offset = file
            number += self.collection.records_before(file, offset, *cut)
        return redact(self.collection.files[file].location), number

    def prepare_to_shard(self) -> None:
        _ = self.collection.sizes

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        if not self.has_window:
            return self._open_files(planned, context, saved)
        own, before = unpack(saved)
        lanes = context.spec.world if context.spec and context.lanes else 1

        def arrange(start: int, block: Chunk) -> Sequence[int]:
            return Permutation(len(block), digest("records", *context.draws, start)).slice(0, len(block))

        nbytes = max(_WINDOW_BYTES // lanes // (_MIXED_SHARE if planned.mixed else 1), _LEAST_WINDOW_BYTES)
        records = self._open_files(planned, context, before)
        return undelivered(BlockReader(planned, context, records, _WINDOW, own, arrange, nbytes), finished_in(own))

    def _open_files(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        count = len(self.collection.files)
        order = Permutation(count, digest("files", *context.draws)).slice(0, count) if self.permuted else range(count)
        cursor, spec = Interleaved(saved, sharded=context.spec is not None), context.spec
        if spec is None:
            parts = [FilePart(file) for file in order]
        else:
            sizes = self.collection.sizes
            if cursor.size not in (None, sum(sizes)):
                raise StateError("the files' sizes have changed since the state was saved, and they decide the deal")
            cursor.size = sum(sizes)
            if context.lanes:
                parts = parts_by_lane(tuple(order), tuple(sizes), spec.world)[spec.rank]
            else:
                parts = parts_of(order, sizes, cursor.saved.earlier, spec.rank, spec.world)
        return undelivered(_Interleaving(self, planned, context, parts, cursor), holes_in(cursor.saved.ledger))

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        if not self.has_window:
            return Interleaved.reshard(dumps)
        return [None, Interleaved.reshard([DONE if dump == DONE else unpack(dump)[1] for dump in dumps])]


def network_for(planned: PlannedStage, context: Context, collection: Collection, meter: Meter) -> Network:
    engine = context.engine
    return engine.resource(
        (planned.key, "network"),
        lambda: Network(collection.settings, engine.thread_group, lambda: engine.loop, meter),
    )


def _identity(namers: list[tuple[Callable[[int], Identity], int]], width: int, at: int) -> Identity:
    identity, first = namers[at % width]
    return identity(first + at // width)


class _OpenFile:
    def __init__(self, number: int, reader: FileReader, start: FilePosition) -> None:
        self.number = number
        self.reader = reader
        self.record_range: RecordRange = range_at(start)
        self.at = 0
        self.chunk: RecordChunk | None = None

    def load(self) -> RecordChunk | None:
        """The chunk that its next record is in, if that has been read."""
        if self.chunk is None and self.reader.chunks:
            self.chunk = self.reader.chunks[0]
        return self.chunk

    def mark(self) -> tuple[int, RecordRange, int]:
        if self.chunk is not None and self.record_range is not self.chunk.record_range:
            self.record_range, self.at = self.chunk.record_range, 0
        return self.number, self.record_range, self.at

    @property
    def offset(self) -> int:
        return self.at if self.chunk is not None and self.record_range is self.chunk.record_range else 0

    def advance(self, count: int) -> None:
        assert self.chunk is not None
        self.at += count
        if self.at == len(self.chunk.values):
            self.chunk = None
            self.reader.pop()


class _Interleaving:
    def __init__(
        self,
        stage: StreamedFiles,
        planned: PlannedStage,
        context: Context,
        parts: Sequence[FilePart],
        cursor: Interleaved,
    ) -> None:
        self.cursor = cursor
        self._stage = stage
        self._context = context
        self._parts = parts
        self._stop = cursor.horizon if context.spec is not None and context.spec.finishing else sys.maxsize
        self._meter = context.meters.stage(planned.key, stage.name, "read")
        self._counts = context.counts(planned.key)
        width, self._streams = min(len(parts), stage.at_a_time), max(1, context.lanes) * context.sources
        if width * self._streams > _MANY_OPEN and not self._meter.warned:
            self._meter.warned = True
            log.warning(
                "%d lanes or sources each read %d files at a time, and each has a thread and a buffer, whatever "
                "memory= says. Lower shuffle(files=), or spread the lanes over more workers",
                *(self._streams, width),
            )
        share = min(_MOST_AHEAD, context.budget.limit // 4 // self._streams // (width + _FILES_AHEAD))
        self._room = share * context.reads_ahead
        self._tables = planned.collation is not None and not context.resharded
        self._settings = ReadSettings(
            context.engine,
            Access(network_for(planned, context, stage.collection, self._meter)),
            stage.collection,
            context.engine.resource("open files", OpenFileLimit),
            room=self._room,
            piece=max(_LEAST_PIECE, min(4 * PIECE if self._tables else PIECE, share)),
            tables=self._tables,
            on_uncut=self._warn_of_uncut if context.lanes else None,
            folds=stage.folds,
        )
        self._files_ahead = _FILES_AHEAD
        self._tiny = False  # whether the file that ended last was, and on a quick disk
        self._latest_seconds: deque[float] = deque(maxlen=16)
        self._position = cursor.ledger.low
        first = OpenFiles([(at, parts[at].start) for at in range(width)], width)
        self._initial = cursor.open_files(self._position) or first
        self._opened = self._initial.opened
        self._files: deque[_OpenFile] = deque()
        self._started = False
        self._ahead: deque[_OpenFile] = deque()
        self._arrived = WatchedSignal(context.watchdog, self._stuck)

    async def pull(self, want: int) -> Message:
        if self._position >= self._stop:
            return End()
        if not self._started:
            self._started = True
            self._files.extend(self._open(number, start) for number, start in self._initial.files)
            for file in self._files:
                file.reader.start()
        while not (chunk := self._next_chunk()):
            if not self._files:
                return End()
            reader = self._files[0].reader
            reader.on_chunk = self._arrived.wake
            reader.start()
            if not (reader.chunks or reader.ended):
                await self._arrived.wait()
        message = self._gather(want) if chunk.error is None else self._failed(chunk, chunk.error)
        self._look_ahead()
        return message

    def close(self) -> None:
        self._context.budget.report(self, 0)
        for file in (*self._files, *self._ahead):
            file.reader.stop()
        self._settings.access.interrupt()

    def _stuck(self) -> tuple[str, str]:
        reader = self._files[0].reader
        doing = (thread := reader.thread) and thread.doing  # It may be at a file before this one.
        what = doing() if doing else f"reading {reader.file.name}"
        return f"stuck in stage {self._stage.name!r}, {what}", thread_stack(thread.ident if thread else None)

    def _open(self, number: int, start: FilePosition | None = None) -> _OpenFile:
        part = self._parts[number] if start is None else self._parts[number]._replace(start=start)
        return _OpenFile(number, FileReader(self._settings, part), part.start)

    def _warn_of_uncut(self, name: str) -> None:
        assert self._context.spec is not None
        if not self._meter.warned and len(self._stage.collection.files) < _FILES_A_LANE * self._context.spec.world:
            self._meter.warned = True
            log.warning(
                "%s cannot be cut%s, so several lanes each read all of it. Use many more files than lanes, or a "
                "multiple of them in equal sizes, or read(indexed=True)%s",
                name,
                " after split()" if self._stage.folds else "",
                "" if self._stage.folds else ", or plain JSONL, msgpack or Parquet with row groups",
            )

    def _look_ahead(self) -> None:
        ahead = self._ahead
        near = -(-self._files_ahead // self._streams) if self._room else 0
        wanted, group = (_TINY_FILES_AHEAD, _TINY_FILES_AHEAD) if self._tiny else (near, 1)
        while len(ahead) + group <= wanted and (first := self._opened + len(ahead)) < len(self._parts):
            added = list(map(self._open, range(first, min(first + group, len(self._parts)))))
            added[0].reader.start([file.reader for file in added[1:]])
            ahead.extend(added)
        for file in () if self._tiny else islice(ahead, near):
            file.reader.start()
        readers = [file.reader for file in (*self._files, *ahead)]
        self._context.budget.report(self, sum([reader.made - reader.taken for reader in readers]))

    def _gather(self, want: int) -> Chunk:
        want = max(want, _TABLE_ROWS if self._tables else _LEAST_TAKEN) if self._room else want
        stop, taken = min(self._stop, self._position + min(want, _LEAST_TAKEN)), [self._take(want)]
        while self._position < stop and (chunk := self._next_chunk()) and chunk.error is None:
            taken.append(self._take(stop - self._position))
        self._counts.seen += sum(map(len, taken))
        return taken[0] if len(taken) == 1 else merge(taken)

    def _next_chunk(self) -> RecordChunk | None:
        """The one that has the next record, if it has been read. A file that has ended gives its turn to the next."""
        files = self._files
        while files:
            reader = files[0].reader
            ended = reader.ended
            if (chunk := files[0].load()) or not ended:
                return chunk
            files.popleft()
            self._files_ahead = _SMALL_FILES_AHEAD if reader.made < self._room // 4 else _FILES_AHEAD
            self._latest_seconds.append(reader.seconds)
            is_quick = reader.file.path is not None and min(self._latest_seconds) < _QUICK_DISK
            self._tiny = is_quick and reader.made < self._room // _TINY_FILES_AHEAD
            if self._opened < len(self._parts):
                files.appendleft(self._ahead.popleft() if self._ahead else self._open(self._opened))
                self._opened += 1
        return None

    def _take(self, want: int) -> Chunk:
        """As many records as come before a file has none ready."""
        width, count = len(self._files), min(want, self._stop - self._position)
        for turn, file in enumerate(self._files):
            chunk = file.load()
            ready = 0 if chunk is None or chunk.error is not None else len(chunk.values) - file.offset
            count = min(count, ready * width + turn)
        return self._interleave(count)

    def _interleave(self, count: int) -> Chunk:
        files, width, start = self._files, len(self._files), self._position
        self._position += count
        marks = [
            file.mark() if turn < count else (file.number, file.record_range, file.at)
            for turn, file in enumerate(files)
        ]
        self.cursor.note(InterleavedSpan(start, self._position, marks, self._opened))
        shares, namers = [], []
        nbytes, seconds = 0, 0.0
        for turn, file in zip(range(count), files, strict=False):
            chunk, at, share = file.chunk, file.at, share_of(count, turn, width)
            assert chunk is not None
            shares.append(chunk.values[at : at + share])
            namers.append((chunk.identity, at))
            nbytes += share * chunk.size
            seconds += chunk.seconds * share / len(chunk.values)
            file.advance(share)
        files.rotate(-(count % width))
        self._meter.record(count, seconds)
        ids = DeferredIds([(partial(_identity, namers, width), range(count))])
        return Chunk(woven(shares), ids, range(start, self._position), nbytes // count)

    def _failed(self, chunk: RecordChunk, error: Exception) -> Message:
        identity = chunk.identity(0)
        final = isinstance(error, StateError | ImportError)
        action, noted = self._stage.policy.decide(error, in_stage(self._stage.name, identity), final=final)
        if action != "skip":
            return End(noted)
        return self._counts.skip(skip_notice(self.cursor, self._interleave(1).keys, identity, self._meter, noted))
