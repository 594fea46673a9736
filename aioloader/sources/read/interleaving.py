"""The stream of `read`: several open files take turns, in an order that timing has no part in."""

import sys
from collections import deque

from aioloader.engine.context import Context, WatchedSignal
from aioloader.engine.faults import FaultPolicy, in_stage
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, End, Message, merge, skip_notice
from aioloader.errors import StateError
from aioloader.executors.stacks import thread_stack
from aioloader.order.columns import interleaved
from aioloader.order.interleave import Interleaved, InterleavedSpan, RecordRange, range_at, share_of
from aioloader.sources.read.reader import FileReader, ReadAhead, RecordChunk

_LEAST_TAKEN = 256
_TABLE_ROWS = 4096


class _OpenFile:
    def __init__(self, reader: FileReader) -> None:
        self.number = reader.number
        self.reader = reader
        self.record_range: RecordRange = range_at(reader.part.start)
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


class Interleaving:
    def __init__(
        self, planned: PlannedStage, context: Context, readers: ReadAhead, cursor: Interleaved, policy: FaultPolicy
    ) -> None:
        self.cursor = cursor
        self._name = planned.stage.name
        self._budget = context.budget
        self._readers = readers
        self._policy = policy
        self._stop = cursor.horizon if context.spec is not None and context.spec.finishing else sys.maxsize
        self._meter = readers.meter
        self._counts = context.counts(planned.key)
        self._position = cursor.ledger.low
        self._files: deque[_OpenFile] = deque()
        self._started = False
        self._arrived = WatchedSignal(context.watchdog, self._stuck)

    async def pull(self, want: int) -> Message:
        if self._position >= self._stop:
            return End()
        if not self._started:
            self._started = True
            self._files.extend(map(_OpenFile, self._readers.begin(self.cursor.open_files(self._position))))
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
        message = self._gather(want, chunk.size) if chunk.error is None else self._failed(chunk, chunk.error)
        self._readers.look_ahead()
        readers = [*(file.reader for file in self._files), *self._readers.ahead]
        self._budget.report(self, sum([reader.made - reader.taken for reader in readers]))
        return message

    def close(self) -> None:
        self._budget.report(self, 0)
        for file in self._files:
            file.reader.stop()
        self._readers.close()

    def _stuck(self) -> tuple[str, str]:
        reader = self._files[0].reader
        doing = (thread := reader.thread) and thread.doing  # It may be at a file before this one.
        what = doing() if doing else f"reading {reader.file.name}"
        return f"stuck in stage {self._name!r}, {what}", thread_stack(thread.ident if thread else None)

    def _gather(self, want: int, size: int) -> Chunk:
        if room := self._readers.room:
            want = max(want, _LEAST_TAKEN, min(_TABLE_ROWS, room // max(1, size)) if self._readers.tables else 0)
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
            if following := self._readers.after(reader):
                files.appendleft(_OpenFile(following))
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
        self.cursor.note(InterleavedSpan(start, self._position, marks, self._readers.opened))
        shares, ids = [], []
        nbytes, seconds = 0, 0.0
        for turn, file in zip(range(count), files, strict=False):
            chunk, at, share = file.chunk, file.at, share_of(count, turn, width)
            assert chunk is not None
            shares.append(chunk.values[at : at + share])
            ids.append(chunk.ids[at : at + share])
            nbytes += share * chunk.size
            seconds += chunk.seconds * share / len(chunk.values)
            file.advance(share)
        files.rotate(-(count % width))
        self._meter.record(count, seconds)
        return Chunk(interleaved(shares), interleaved(ids), range(start, self._position), nbytes // count)

    def _failed(self, chunk: RecordChunk, error: Exception) -> Message:
        identity = chunk.ids[0]
        final = isinstance(error, StateError | ImportError)
        action, noted = self._policy.decide(error, in_stage(self._name, identity), final=final)
        if action != "skip":
            return End(noted)
        return self._counts.skip(skip_notice(self.cursor, self._interleave(1).keys, identity, self._meter, noted))
