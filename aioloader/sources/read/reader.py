"""Reading and parsing each file in a thread, a bounded distance ahead."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, pairwise
from operator import itemgetter
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage
from aioloader.engine.thread import Latest
from aioloader.errors import FormatError, StateError, log
from aioloader.executors.limits import descriptor_limit
from aioloader.executors.thread_group import OwnThread
from aioloader.formats.reader import FormatReader, ParsedRecords
from aioloader.order.columns import array_of, picked, repeated
from aioloader.order.identity import LABEL, RECORD, Identity, Tagged
from aioloader.order.interleave import ENDED, FilePart, OpenFiles, RecordRange, range_at
from aioloader.order.permutation import Fold, digest, in_folds
from aioloader.sources.read.collection import Collection
from aioloader.storage.file import CONNECTIONS, File, Interrupted
from aioloader.storage.store import PIECE
from aioloader.tensors.table import Table, row_size

_FEW_RECORDS = 64
_LEAST_PIECE = 1 << 14
_MOST_AHEAD = 4 << 20  # bytes, for each file
_FILES_AHEAD = 3
_SMALL_FILES_AHEAD = 15
# One thread reads so many tiny files. With a thread for each, handing over the GIL took four times the CPU.
_TINY_FILES_AHEAD = 128
_QUICK_DISK = 0.001  # seconds for the quickest of the latest files. On a slower one, threads gain by waiting together.
_MANY_OPEN = 600
_FILES_A_LANE = 8  # With so many, the files that two lanes share add little to the reading.


class RecordChunk(NamedTuple):
    """Good records, or one error."""

    values: Sequence[Any]
    ids: Sequence[Identity]
    size: int
    seconds: float
    record_range: RecordRange
    error: Exception | None = None


class OpenFileLimit:
    """Most readers keep their file open. Those beyond that number take turns, and close theirs while they wait."""

    def __init__(self) -> None:
        self.kept = threading.Semaphore(min(CONNECTIONS * 3 // 4, descriptor_limit() // 4))
        self.turns = threading.Semaphore(max(1, min(CONNECTIONS // 8, descriptor_limit() // 16)))

    async def close(self) -> None:
        pass


class ReadAhead:
    """Makes the readers of one stream in order, starts some before their turn, and holds what they share."""

    def __init__(
        self,
        planned: PlannedStage,
        context: Context,
        collection: Collection,
        parts: Sequence[FilePart],
        width: int,
        folds: Sequence[Fold],
    ) -> None:
        """`width` files are open at a time. `folds`, of `split`, go by the records' numbers in the whole file."""
        self.engine, self.collection, self.folds = context.engine, collection, folds
        self.meter = context.meters.stage(planned.key, planned.stage.name, "read")
        self.access = collection.access(planned, context, self.meter)
        self.open_files = context.engine.resource("open files", OpenFileLimit)
        self.lanes = context.spec.world if context.spec and context.lanes else 0  # of all ranks
        self.tables = planned.tables and collection.has_tables
        self.opened = width = min(len(parts), width)  # how many files have had a turn, once it has begun
        self.ahead: deque[FileReader] = deque()
        self._parts = parts
        self._streams = max(1, context.lanes) * context.sources
        share = context.budget.limit // 4 // self._streams // (width + _FILES_AHEAD)
        self.room = min(_MOST_AHEAD, share) * context.reads_ahead  # the bytes that each file may read ahead
        # Tables are quicker in larger pieces, but their decoders hold about ten pieces for each open file.
        largest = max(PIECE, min(4 * PIECE, share // 16)) if self.tables else PIECE
        self.piece = max(_LEAST_PIECE, min(largest, share))  # the bytes that it reads at a time
        self._files_ahead = _FILES_AHEAD
        self._tiny = False  # whether the file that ended last was, and on a quick disk
        self._latest_seconds: deque[float] = deque(maxlen=16)
        warned = context.engine.resource("many open files", Latest)  # once for all the sources of a mix
        if width * self._streams > _MANY_OPEN and not warned.value:
            warned.value = True
            log.warning(
                "%d lanes or sources each read %d files at a time, and each has a thread and a buffer, whatever "
                "memory= says. Lower shuffle(files=), or spread the lanes over more workers",
                *(self._streams, width),
            )

    def begin(self, saved: OpenFiles | None) -> list["FileReader"]:
        """The files that are open at a saved position, or else the first ones."""
        files, self.opened = saved or ([(at, self._parts[at].start) for at in range(self.opened)], self.opened)
        return [FileReader(self, at, self._parts[at]._replace(start=start)) for at, start in files]

    def after(self, ended: "FileReader") -> "FileReader | None":
        """The file that takes the place of one that has ended."""
        self._files_ahead = _SMALL_FILES_AHEAD if ended.made < self.room // 4 else _FILES_AHEAD
        self._latest_seconds.append(ended.seconds)
        is_quick = ended.file.path is not None and min(self._latest_seconds) < _QUICK_DISK
        self._tiny = is_quick and ended.made < self.room // _TINY_FILES_AHEAD
        if (at := self.opened) >= len(self._parts):
            return None
        self.opened += 1
        return self.ahead.popleft() if self.ahead else FileReader(self, at, self._parts[at])

    def look_ahead(self) -> None:
        ahead, parts = self.ahead, self._parts
        near = -(-self._files_ahead // self._streams) if self.room else 0
        wanted, group = (_TINY_FILES_AHEAD, _TINY_FILES_AHEAD) if self._tiny else (near, 1)
        while len(ahead) + group <= wanted and (first := self.opened + len(ahead)) < len(parts):
            added = [FileReader(self, at, parts[at]) for at in range(first, min(first + group, len(parts)))]
            added[0].start(added[1:])
            ahead.extend(added)
        for reader in () if self._tiny else islice(ahead, near):
            reader.start()

    def warn_of_uncut(self, name: str) -> None:
        if not self.meter.warned and len(self.collection.files) < _FILES_A_LANE * self.lanes:
            self.meter.warned = True
            log.warning(
                "%s cannot be cut%s, so several lanes each read all of it. Use many more files than lanes, or a "
                "multiple of them in equal sizes, or read(indexed=True)%s",
                name,
                " after split()" if self.folds else "",
                "" if self.folds else ", or plain JSONL, msgpack or Parquet with row groups",
            )

    def close(self) -> None:
        while self.ahead:
            self.ahead.pop().stop()
        self.access.interrupt()


class FileReader:
    """Its thread only appends to `chunks` and adds to `made`; the engine only pops, and adds to `taken`."""

    def __init__(self, shared: ReadAhead, number: int, part: FilePart) -> None:
        self.number = number  # in the epoch's order
        self.part = part
        self._shared = shared
        self._start = start = part.start
        self.chunks: deque[RecordChunk] = deque()
        self.ended = start.record == ENDED
        self.made = self.taken = 0  # bytes
        self.seconds = 0.0  # from its opening to its end
        self.on_chunk: Callable[[Any], None] | None = None  # posted once, when there is something new
        self.file = File(shared.access, shared.collection.files[part.file].location, piece=shared.piece)
        self.thread: OwnThread | None = None  # the one that reads it, or will once it has read the files before it
        self._key_field: str | None = None
        self._named: tuple[Any, ...] = (part.file, self.file.name)
        self._record = start.marked  # the number of the next item that is parsed
        self._room = shared.room
        self._space: threading.Event | None = None
        self._group: list[FileReader] = []  # that its thread reads, for as long as the engine is not told of them
        self._stopped = False
        self._clock = 0.0

    def start(self, followers: Sequence["FileReader"] = ()) -> None:
        """Its thread goes on to the `followers` for as long as the files are small. The rest need a `start` then."""
        if self.thread is None and not self.ended:
            group = [self, *(reader for reader in followers if not reader.ended)]
            thread = OwnThread("read", partial(self._read_in_turn, group))
            for reader in group:
                reader.thread, reader._group = thread, group if len(group) > 1 else []
            self._shared.engine.thread_group.start(thread)

    def _read_in_turn(self, group: list["FileReader"]) -> None:
        made = 0
        for reader in group:  # `_end_group` empties it.
            reader._run()
            if (made := made + reader.made) > self._room:
                break
        reader._end_group()

    def _end_group(self) -> None:
        """Gives up the files after this one, and wakes the engine: to do so for each tiny file costs more than it."""
        group = self._group.copy()
        self._group.clear()
        for reader in group[group.index(self) + 1 :] if group else ():
            reader.thread = None
        for reader in group:
            reader._notify()

    def pop(self) -> None:
        chunk = self.chunks.popleft()
        self.taken += chunk.size * len(chunk.values)
        if self._space is not None and self.made - self.taken <= self._room // 2:
            self._space.set()

    def stop(self) -> None:
        self._stopped = True
        if self._space is not None:
            self._space.set()
        self.chunks.clear()

    def _run(self) -> None:
        thread = self.thread
        assert thread is not None
        if self._stopped:
            return
        thread.doing = lambda: f"reading {self.file.name}"
        limit, collection, number = self._shared.open_files, self._shared.collection, self.part.file
        slots = limit.kept if limit.kept.acquire(blocking=False) else limit.turns
        if slots is limit.turns:
            slots.acquire()
        opened = perf_counter()
        try:
            with closing(self.file):
                reader = collection.reader(number, self.file, tables=self._shared.tables)
                self._key_field = reader.key_field
                self._cut(reader)
                with closing(reader.scan(self._start.bookmark)) as runs:
                    for run in runs:
                        self._add(run._replace(items=collection.finished(number, reader, run.items)))
                        if len(run.items) < _FEW_RECORDS:  # Each piece costs a hand-over to the engine.
                            self.file.enlarge_pieces(self._room // 2)
                        del run
                        self._wait_for_space(None if slots is limit.kept else slots)
                        if self._stopped:
                            return
            self._check()
        except Interrupted:
            return
        except Exception as error:
            self._fail(error)
        finally:
            slots.release()
            self.seconds, self.ended, thread.doing = perf_counter() - opened, True, None
            self._notify()

    def _cut(self, reader: FormatReader) -> None:
        """In a lane, reads only its own part of a shared file, and numbers the records from that part's start."""
        if not self._shared.lanes or not self.part.strides:
            return
        (stride,) = self.part.strides
        if self._shared.folds or (offset := reader.cut(*stride)) is None:
            return self._shared.engine.post(self._shared.warn_of_uncut, self.file.name)
        self.part = self.part._replace(strides=())
        if stride[1]:
            name = f"{self.file.name}, counted from {reader.cut_unit} {offset}"
            self._named = ((self.part.file, offset), name, *stride[:2])

    def _wait_for_space(self, turns: threading.Semaphore | None) -> None:
        if self.made - self.taken <= self._room:
            return
        self._space = space = threading.Event()
        if self.made - self.taken <= self._room or self._stopped:
            return
        self._end_group()
        if turns is not None:
            self.file.suspend()
            turns.release()
        space.wait()
        if turns is not None:
            turns.acquire()

    def _fail(self, error: Exception) -> None:
        number = max(self._record, self._start.record)
        try:
            self._check()
        except StateError as cause:
            error = cause
        record_range = range_at(self._start)._replace(numbers=[number, ENDED])
        self._put(RecordChunk([None], [(RECORD, number, self._named)], 0, 0.0, record_range, error))

    def _check(self) -> Any:
        """What tells this content from another. An offset that was saved means nothing in another."""
        if self.file.info is None:
            return self._start.check
        size, version = self.file.info
        check = [size, version and digest(version) % 2**32]
        if any(
            None not in (now, saved) and now != saved
            for now, saved in zip(check, self._start.check or (), strict=False)
        ):
            raise StateError(f"{self.file.name} has changed since the state was saved")
        return check

    def _add(self, run: ParsedRecords) -> None:
        first, items, check = self._record, run.items, self._check()
        self._record += (count := len(items) if run.matches is None else len(run.matches))
        read = range(first, self._record) if run.matches is None else first + np.flatnonzero(run.matches)
        numbers = self.part.keep(read[bisect_left(read, self._start.record) :])
        if self._shared.folds:
            numbers = in_folds(self._shared.folds, self._shared.collection.names[self.part.file], numbers)
        if len(numbers) and len(numbers) == len(read) - (passed := bisect_left(read, numbers[0])):
            values = items[passed:]
        else:
            values = picked(items, array_of(read).searchsorted(numbers))
        cuts = [0, len(values)]
        if type(values) is Table:
            values = values if self._shared.tables else values.dicts()
        elif FormatError in map(type, values):
            bad = [at for at, value in enumerate(values) if type(value) is FormatError]
            cuts = sorted({*cuts, *bad, *(at + 1 for at in bad)})
        low, high = run.extent
        for start, stop in pairwise(cuts):
            if start < stop:
                after, some = int(numbers[stop - 1]) + 1, numbers[start:stop]
                own = range(some.start, after + 1) if type(some) is range else np.append(some, after)
                begins, ends = (low + (high - low) * (int(number) - first) // count for number in (own[0], own[-1]))
                self._put(self._chunk(values[start:stop], RecordRange(own, run.bookmark, first, (begins, ends), check)))

    def _chunk(self, values: Sequence[Any], record_range: RecordRange) -> RecordChunk:
        error = values[0] if type(values[0]) is FormatError else None
        ids = Tagged.of(RECORD, array_of(record_range.numbers[:-1]), repeated(self._named, len(values)))
        if self._key_field and error is None:
            ids = Tagged.of(LABEL, ids, list(map(itemgetter(self._key_field), values)))
        before, self._clock = self._clock, thread_time()
        return RecordChunk(values, ids, row_size(values), self._clock - before, record_range, error)

    def _put(self, chunk: RecordChunk) -> None:
        self.made += chunk.size * len(chunk.values)
        self.chunks.append(chunk)
        self._notify()

    def _notify(self) -> None:
        # Cleared only if set: without a GIL, the engine can set it between this read and a write.
        if (callback := self.on_chunk) is not None and not self._group:
            self.on_chunk = None
            self._shared.engine.post(callback)
