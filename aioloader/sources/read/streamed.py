"""`read` as a stream: which files, or parts of files, an epoch has on this rank, and in which order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from aioloader.engine.blocks import BlockReader, finished_in
from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.source import Permutable, show_source
from aioloader.engine.stage import PlannedStage
from aioloader.engine.stream import Chunk, Stream
from aioloader.engine.wrappers import holes_in, undelivered
from aioloader.errors import StateError
from aioloader.order.columns import Indices
from aioloader.order.cursors import unpack
from aioloader.order.identity import Identity
from aioloader.order.interleave import FilePart, Interleaved, parts_by_lane, parts_of, whole_files_by_lane
from aioloader.order.permutation import Fold, Permutation, digest, show_folds
from aioloader.order.sharding import DONE, ShardSpec
from aioloader.sources.read.collection import Collection
from aioloader.sources.read.interleaving import Interleaving
from aioloader.sources.read.reader import ReadAhead
from aioloader.storage.addresses import redact

SHUFFLED_WIDTH = 8  # how many files take turns by default, which is part of the state format
# So is the window of a `shuffle` that is given none: its records, and its bytes in all lanes together. In a mix it has
# a fixed share of those, so that a source's order does not change when another is added.
_WINDOW, _WINDOW_BYTES, _LEAST_WINDOW_BYTES, _MIXED_SHARE = 10_000, 32 << 20, 1 << 20, 8


@dataclass(frozen=True, kw_only=True)
class StreamedFiles(Permutable):
    collection: Collection
    policy: FaultPolicy
    width: int = SHUFFLED_WIDTH
    folds: tuple[Fold, ...] = ()
    interleaves: bool = False  # files take turns, and not only come in another order
    has_window: bool = False  # because `shuffle` was given none

    has_files: ClassVar[bool] = True
    untrusted: ClassVar[bool] = True

    @property
    def classes(self) -> Mapping[str, list[str]]:
        return self.collection.classes

    def signature(self) -> str:
        count, names = len(self.collection.files), self.collection.list_digest
        width = f", {self.at_a_time} at a time," * (self.permuted and self.at_a_time != SHUFFLED_WIDTH)
        files = f"{count} {'shuffled ' * self.permuted}files{width}{' with a window' * self.has_window}"
        return f"{files} as its source (file list {names})" + show_folds(self.folds)

    @property
    def at_a_time(self) -> int:
        return self.width if self.interleaves else 1

    @property
    def keeps_neighbours(self) -> bool:
        return not (self.interleaves or self.folds)

    @property
    def streamed_files(self) -> int:
        return len(self.collection.files)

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

        def arrange(start: int, block: Chunk) -> Indices:
            return Permutation(len(block), digest("records", *context.draws, start)).whole()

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
                raise StateError(
                    "the files' sizes have changed since the state was saved, and they decide which rank reads what"
                )
            cursor.size = sum(sizes)
            if context.whole_files:
                parts = whole_files_by_lane(order, sizes, spec.world)[spec.rank]
            elif context.lanes:
                parts = parts_by_lane(tuple(order), tuple(sizes), spec.world)[spec.rank]
            else:
                parts = parts_of(order, sizes, cursor.saved.earlier, spec.rank, spec.world)
        readers = ReadAhead(planned, context, self.collection, parts, self.at_a_time, self.folds)
        return undelivered(Interleaving(planned, context, readers, cursor, self.policy), holes_in(cursor.saved.ledger))

    def reshard(self, planned: PlannedStage, dumps: Sequence[Any], spec: ShardSpec) -> Any:
        if not self.has_window:
            return Interleaved.reshard(dumps)
        return [None, Interleaved.reshard([DONE if dump == DONE else unpack(dump)[1] for dump in dumps])]
