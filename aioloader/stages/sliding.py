"""`sliding`: each run of so many consecutive samples becomes one sample."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aioloader.engine.context import Context
from aioloader.engine.every_nth import EveryNth
from aioloader.engine.faults import explained, in_stage
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.source import Source, source_of
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage, Traits
from aioloader.engine.stream import Backlog, Chunk, End, Message, Stream
from aioloader.engine.wrappers import Wrapper, holes_in, undelivered
from aioloader.errors import log
from aioloader.executors.job import Step
from aioloader.order.columns import Runs
from aioloader.order.cursors import Cursor, unpack
from aioloader.order.identity import CHILD, PARTS, PASS, RECORD, Identity, Parts
from aioloader.order.ledger import Ledger
from aioloader.order.sharding import DONE, ShardCursor, ShardDump, ShardSpec
from aioloader.tensors.table import Table, Windows

_MANY_IN_VAIN = 100_000  # samples that gave no window, of a source that may never end


def check_order(stages: Sequence[Stage]) -> None:
    """Raises unless the samples that reach each `sliding` are still beside their neighbours."""
    source = source_of(stages)
    culprit = None if source.keeps_neighbours else "mix()" if source.pipelines else "shuffle() or split()"
    for stage in stages[1:]:
        if isinstance(stage, Sliding) and (source.changeable or source.continues):
            raise ValueError(
                "sliding() needs the samples in their stored order, which a mix with names or weights may leave in "
                "the middle of a series. Write sliding(), and the stages before it, in each pipeline of the mix"
            )
        if isinstance(stage, Sliding) and culprit:
            raise ValueError(
                f"sliding() needs the samples in their stored order, which {culprit} changes. Write mix() and "
                "shuffle(window=) after sliding(), and split by whole series, with split(key=) or read(filters=)"
            )
        culprit = "shuffle() or split()" if stage.traits.scatters else None if stage.traits.cuts_items else culprit


@dataclass(frozen=True, kw_only=True)
class Sliding(Stage):
    size: int
    step: int
    key: Any  # a field, a function or None
    one_series: bool  # nothing can end a series before the samples end

    traits: ClassVar[Traits] = Traits(
        joins_items=True, needs_order=True, holds_blocks=True, shards=True, columns="takes"
    )

    def length(self, upstream: Length) -> Length:
        if upstream is None or upstream in (0, ENDLESS):
            return upstream
        return max(0, (upstream - self.size) // self.step + 1) if self.one_series else None

    def signature(self) -> str:
        key = "" if self.key is None else ", by a key" if callable(self.key) else f", key={self.key!r}"
        return f"sliding({self.size}, step={self.step}{key})"

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        streams = [ShardDump.of(dump).stream for dump in dumps if dump != DONE]
        return ShardCursor.reshard(dumps, min(streams, key=_next_window, default=None))

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        """A rank cannot take a share of the samples, which would cut windows. It takes whole files, or windows."""
        spec = context.spec
        if spec is None or (context.lanes and source_of(planned.stages).streamed_files >= spec.world):
            stream = self._open_all(planned, replace(context, whole_files=True), saved)
        else:
            whole = partial(self._open_all, planned, replace(context, spec=None))
            stream = undelivered(EveryNth(whole, spec, saved, _next_window), holes_in(ShardDump.of(saved).finished))
        if planned.tables:
            return stream
        pool = pool_for(context, planned.key, [Step(self.name, planned.key, _collated)], [CheckedOptions()])
        return ParallelMap(context, _Uncollated(stream, stream.cursor), pool, ordered=planned.ordered)

    def _open_all(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        own, before = unpack(saved)
        context = replace(context, keep_places=lambda: False)  # Its cursor never reaches the end of its input.
        sliding = _Sliding(self, planned, context, planned.open_upstream(context, before), own)
        return undelivered(sliding, unpack(own)[1])


def _next_window(saved: Any) -> int:
    return Ledger(unpack(unpack(saved)[0])[1]).low


def _collated(window: tuple[Windows, int]) -> Any:
    return window[0].row(window[1])


class _Uncollated(Wrapper):
    async def pull(self, want: int) -> Message:
        message = await self._upstream.pull(want)
        if isinstance(message, Chunk):
            message.values = [(message.values, at) for at in range(len(message))]
        return message


class _WindowIds(Runs):
    __slots__ = ()

    def row(self, at: int) -> Identity:
        members = self.run(at)
        return PARTS, members[0], Parts(members, are_rows=False)


class WindowCursor:
    """A key is a window's number. The input is settled up to the start of the last window that is delivered in order.

    So a resume makes that window again, and knows its number. Its own part is [that number, a ledger's dump].
    """

    def __init__(self, upstream: Cursor, saved: Any) -> None:
        first, finished = unpack(saved)
        self.first: int = first or 0
        self._upstream = upstream
        self._ledger = Ledger(finished)
        self._settled = 0  # inputs
        self._inputs: deque[Sequence[Any]] = deque()  # the keys of those after them
        self._starts: deque[tuple[int, NDArray[np.int64]]] = deque()  # a window's number, and where it and others begin

    def note(self, inputs: Sequence[Any], number: int, starts: NDArray[np.int64]) -> None:
        self._inputs.append(inputs)
        if len(starts):
            self._starts.append((number, starts))

    def settle(self, keys: Sequence[int]) -> None:
        self._ledger.add(keys)
        while self._starts and (number := self._starts[0][0]) < self._ledger.low:
            starts = self._starts[0][1]
            self.first = min(self._ledger.low, number + len(starts)) - 1
            while (count := int(starts[self.first - number]) - self._settled) > 0:
                taken, self._inputs[0] = self._inputs[0][:count], self._inputs[0][count:]
                if not self._inputs[0]:
                    self._inputs.popleft()
                self._settled += len(taken)
                self._upstream.settle(taken)
            if self.first < number + len(starts) - 1:
                break
            self._starts.popleft()

    def touch(self, keys: Sequence[int]) -> None:
        """What comes before it is never divided anew, so it needs no horizon."""

    def dump(self) -> Any:
        finished, before = self._ledger.dump(), self._upstream.dump()
        return [finished and [self.first, finished], before] if finished or before else None


class _Sliding(Wrapper):
    def __init__(self, stage: Sliding, planned: PlannedStage, context: Context, upstream: Stream, saved: Any) -> None:
        self._windows = WindowCursor(upstream.cursor, saved)
        super().__init__(upstream, self._windows)
        self._stage = stage
        self._context = context
        self._source = source_of(planned.stages)
        self._meter = context.meters.stage(planned.key, stage.name)
        self._number = self._windows.first  # of the next window
        self._held = Backlog()  # the latest inputs, which the next windows may begin with
        self._read = 0  # inputs
        self._in_series = 0  # of them, since the last change of file or key
        self._file: object = None  # of the last one
        self._key: NDArray[Any] | None = None  # its key, alone
        self._files_recur = any(each.traits.scatters for each in planned.stages)

    async def pull(self, want: int) -> Message:
        size, step, held = self._stage.size, self._stage.step, self._held
        while True:
            due = size - self._in_series if self._in_series < size else step - (self._in_series - size) % step
            chunk = await self._upstream.pull(due + (want - 1) * step)
            ended = isinstance(chunk, End) and chunk.error is None and self._context.spec is None
            if not self._number and self._read > (0 if ended else size + _MANY_IN_VAIN):
                self._warn_of_none()
            if not isinstance(chunk, Chunk):
                return chunk
            started, keys = perf_counter(), await self._keys(chunk)
            if isinstance(keys, End):
                return keys
            ends = self._ends(chunk.ids, keys)
            self._windows.note(chunk.keys, self._number, ends + (self._read - size + 1))
            starts = ends + (held.count - size + 1)
            self._read += len(chunk)
            self._context.watchdog.progress += 1
            held.add(chunk)
            if len(ends):
                break
            if held.count >= size:
                held.take(held.count - size + 1)
        inputs = held.take(held.count)
        if size > 1:
            held.add(inputs.cut(len(inputs) - size + 1, len(inputs)))
        self._number += len(ends)
        self._meter.record(len(ends), perf_counter() - started)
        values, ids = Windows(inputs.values, size, starts), _WindowIds(inputs.ids, size, starts)
        return Chunk(values, ids, range(self._number - len(ends), self._number), inputs.nbytes // len(ends))

    def _warn_of_none(self) -> None:
        if not (self._meter.warned or self._meter.count):
            self._meter.warned = True
            log.warning(
                "sliding(%d) has made no window of %d samples, because each series is shorter. A series ends with its "
                "file, and wherever key= changes, so sort the rows by that key first",
                *(self._stage.size, self._read),
            )

    async def _keys(self, chunk: Chunk) -> Any:
        """An array with each sample's key, or else the end."""
        key, values = self._stage.key, chunk.values
        if key is None:
            return np.zeros(len(chunk), bool)
        if type(values) is Table and not callable(key) and key in values.names:
            if type(column := values.fields[key]) is np.ndarray and column.ndim == 1:
                return column
            values = Table({key: column})
        found: list[Any] = []

        def find(key_of: Callable[[Any], Any]) -> Exception | None:
            try:
                for sample in values:
                    found.append(key_of(sample))
            except Exception as error:
                return error if callable(key) else LookupError(f"the sample has no field {key!r}, which key= names")
            return None

        in_thread = partial(self._context.in_thread, partial(find, key), "in the key of sliding()")
        if (error := await in_thread() if callable(key) else find(itemgetter(key))) is not None:
            return End(explained(error, in_stage(self._stage.name, chunk.ids[len(found)])))
        return np.fromiter((each.tolist() if hasattr(each, "tolist") else each for each in found), object, len(found))

    def _ends(self, ids: Sequence[Identity], keys: NDArray[Any]) -> NDArray[np.int64]:
        """The positions among these inputs at which a window ends."""
        file_of = partial(_file_of, self._source)
        begins = np.append(self._key is None or _differ(self._key, keys[:1]), _differ(keys[:-1], keys[1:]))
        begins[0] |= self._file != file_of(ids[0])
        if self._files_recur:
            begins[1:] |= np.array([one != two for one, two in pairwise(map(file_of, ids))], bool)
        else:
            begins[_changes(lambda at: file_of(ids[at]), 0, len(ids) - 1)] = True
        positions = np.arange(len(ids))
        counts = positions + 1 - np.maximum.accumulate(np.where(begins, positions, -self._in_series))
        self._in_series, self._file, self._key = int(counts[-1]), file_of(ids[-1]), keys[-1:].copy()
        return np.flatnonzero((counts >= self._stage.size) & ((counts - self._stage.size) % self._stage.step == 0))


def _differ(one: NDArray[Any], two: NDArray[Any]) -> Any:
    """NaN is a key like any other, as None is."""
    return (one != two) & ((one == one) | (two == two))


def _file_of(source: Source, identity: Identity) -> object:
    """With the passes of `repeat`. A listed file that is one sample has none."""
    passes: list[int] = []
    divided = False
    while not isinstance(identity, int):
        tag, identity, detail = identity
        if tag == RECORD:
            return passes, detail[0]
        passes += [detail] * (tag == PASS)
        divided |= tag == CHILD
    return passes, source.locate(identity)[0] if divided or source.listing is None else None


def _changes(value: Callable[[int], object], first: int, last: int) -> list[int]:
    """The positions whose value differs from the one before. No value comes back once another has come."""
    if first == last or value(first) == value(last):
        return []
    middle = (first + last) // 2
    return [last] if middle == first else _changes(value, first, middle) + _changes(value, middle, last)
