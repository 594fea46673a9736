"""A thread that reads and parses one file, a bounded distance ahead."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from operator import itemgetter
from time import thread_time
from typing import Any, NamedTuple

from aioloader.engine.thread import EngineThread
from aioloader.errors import FormatError, StateError
from aioloader.executors.thread_group import OwnThread
from aioloader.order.identity import LABEL, RECORD, Identity
from aioloader.order.interleave import ENDED, RecordRange
from aioloader.order.permutation import digest
from aioloader.order.pieces import FilePart
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.scan import ParsedRecords, scan
from aioloader.storage.access import Access, Interrupted
from aioloader.storage.file import File
from aioloader.tensors.sizing import mean_size
from aioloader.tensors.table import Table, picked

_key = itemgetter("__key__")


def _identity(file: tuple[int, str], numbers: Sequence[int], keys: list[str] | None, at: int) -> Identity:
    record = (RECORD, numbers[at], file)
    return record if keys is None else (LABEL, record, keys[at])


class RecordChunk(NamedTuple):
    """Good records, or one error."""

    values: Sequence[Any]
    identity: Callable[[int], Identity]  # from a place in `values`
    size: int
    seconds: float
    stretch: RecordRange
    error: Exception | None = None


class FileReader:
    """Its thread only appends to `portions` and adds to `made`; the engine only pops, and adds to `taken`."""

    def __init__(
        self, engine: EngineThread, access: Access, collection: Collection, piece: FilePart, room: int, tables: bool
    ):
        number, place = piece.file, piece.place
        self._keep = piece.keep
        self.portions: deque[RecordChunk] = deque()
        self.ended = place.record == ENDED
        self.made = self.taken = 0  # bytes
        self.on_portion: Callable[[Any], None] | None = None  # posted once, when there is something new
        self.file = File(access, collection.files[number].location)
        self.thread = OwnThread("read", self._run)
        self._engine = engine
        self._format = collection.formats[number]
        self._options = collection.options
        self._named = (number, self.file.name)
        self._place = place
        self._record = place.marked  # the number of the next item that is parsed
        self._room = room
        self._tables = tables  # whether records may stay in columns
        self._space = threading.Event()
        self._stopped = False
        self._clock = 0.0
        if not self.ended:
            engine.thread_group.start(self.thread)

    def pop(self) -> None:
        portion = self.portions.popleft()
        self.taken += portion.size * len(portion.values)
        if self.made - self.taken <= self._room // 2:
            self._space.set()

    def stop(self) -> None:
        self._stopped = True
        self._space.set()
        self.portions.clear()

    def _run(self) -> None:
        self.thread.doing = lambda: f"reading {self.file.name}"
        try:
            with (
                closing(self.file),
                closing(scan(self.file, self._format, self._options, self._place.bookmark)) as runs,
            ):
                for run in runs:
                    self._add(run)
                    del run
                    self._space.clear()
                    if self.made - self.taken > self._room and not self._stopped:
                        self._space.wait()
                    if self._stopped:
                        return
            self._check()
        except Interrupted:
            return
        except Exception as error:
            self._fail(error)
        finally:
            self.ended, self.thread.doing = True, None
            self._notify()

    def _fail(self, error: Exception) -> None:
        number = max(self._record, self._place.record)
        try:
            self._check()
        except StateError as cause:
            error = cause
        stretch = RecordRange([number, ENDED], *self._place[1:3], (self._place.done,) * 2, self._place.check)
        self._put(RecordChunk([None], partial(_identity, self._named, [number], None), 0, 0.0, stretch, error))

    def _check(self) -> Any:
        """What tells this content from another. An offset that was saved means nothing in another."""
        if self.file.info is None:
            return self._place.check
        size, version = self.file.info
        check = [size, version and digest(version) % 2**32]
        if any(None not in pair and pair[0] != pair[1] for pair in zip(check, self._place.check or (), strict=False)):
            raise StateError(f"{self.file.name} has changed since the state was saved")
        return check

    def _add(self, run: ParsedRecords) -> None:
        first, items, check = self._record, run.items, self._check()
        self._record += len(items)
        numbers = self._keep(range(max(first, self._place.record), self._record))
        if type(numbers) is range:
            values = items[len(items) - len(numbers) :]
        else:
            values = picked(items, [at - first for at in numbers])
        cuts = [0, len(values)]
        if type(values) is Table:
            values = values if self._tables else list(values)
        elif FormatError in map(type, values):
            bad = [at for at, value in enumerate(values) if type(value) is FormatError]
            cuts = sorted({*cuts, *bad, *(at + 1 for at in bad)})
        low, high = run.extent
        for start, stop in pairwise(cuts):
            if start < stop:
                after = numbers[stop - 1] + 1
                own = range(numbers[start], after + 1) if type(numbers) is range else [*numbers[start:stop], after]
                begins, ends = (low + (high - low) * (number - first) // len(items) for number in (own[0], own[-1]))
                self._put(
                    self._portion(values[start:stop], RecordRange(own, run.bookmark, first, (begins, ends), check))
                )

    def _portion(self, values: Sequence[Any], stretch: RecordRange) -> RecordChunk:
        error = values[0] if type(values[0]) is FormatError else None
        keys = list(map(_key, values)) if self._format == "tar" and error is None else None
        identity = partial(_identity, self._named, stretch.numbers, keys)
        before, self._clock = self._clock, thread_time()
        return RecordChunk(values, identity, mean_size(values), self._clock - before, stretch, error)

    def _put(self, portion: RecordChunk) -> None:
        self.made += portion.size * len(portion.values)
        self.portions.append(portion)
        self._notify()

    def _notify(self) -> None:
        # Cleared only if set: without a GIL, the engine can set it between this read and a write.
        if (callback := self.on_portion) is not None:
            self.on_portion = None
            self._engine.post(callback)
