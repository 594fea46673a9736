"""`pack(whole=True)`: rows of whole documents, by best fit within each window."""

from bisect import bisect_left, insort
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar, Literal

from aioloader.engine.blocks import GroupReader
from aioloader.engine.context import Context
from aioloader.engine.stage import ENDLESS, Length, PlannedStage, Stage
from aioloader.engine.stream import Chunk, Message, Notice, Stream
from aioloader.engine.wrappers import Wrapper
from aioloader.stages.pack import row_identity, row_size
from aioloader.tensors.packed import Document, RowMaker

TooLong = Literal["error", "truncate", "split"]


def default_window(row_length: int) -> int:
    """A window's last row is half empty on average, so a longer row needs more documents."""
    return min(max(row_length, 1000), 16_000)


def fitting_document(row_length: int, eos: int | None, too_long: TooLong, sample: Any) -> Document:
    """For the `map` that goes before the stage."""
    document = Document.of(sample, eos)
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
    document = Document.of(sample, eos)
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

    needs_order: ClassVar[bool] = True
    joins_items: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        return upstream if upstream in (0, ENDLESS) else None

    def signature(self) -> str:
        return f"pack({self.row_length}, eos={self.eos}, whole=True, window={self.window})"

    def layers(self, planned: PlannedStage) -> int:
        return 1

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        groups = GroupReader(planned, context, saved, self.window, lambda block: best_fit(block, self.row_length))
        return _Fitting(self, planned, context, groups)


class _Fitting(Wrapper):
    def __init__(self, stage: PackWhole, planned: PlannedStage, context: Context, groups: GroupReader) -> None:
        super().__init__(groups.blocks, groups.cursor)
        self._stage = stage
        self._groups = groups
        self._meter = context.meters.stage(planned.key, stage.name)
        self._empty: list[Any] = []  # the keys of groups without a token

    async def pull(self, want: int) -> Message:
        while not self._empty:
            groups = await self._groups.take(want)
            if not isinstance(groups, list):
                return groups
            self._empty = [group.keys for group in groups if not any(group.values)]
            if groups := [group for group in groups if any(group.values)]:
                started = perf_counter()
                rows = [self._stage.rows.row(group.values) for group in groups]
                self._meter.record(len(rows), perf_counter() - started)
                members = [[group.ids[at] for at, each in enumerate(group.values) if each] for group in groups]
                ids = [row_identity(each[0], 0, each) for each in members]
                return Chunk(rows, ids, [group.keys for group in groups], row_size(rows[0]))
        empty, self._empty = self._empty, []
        return Notice(self.cursor, empty)
