"""A Parquet file of a Delta table, read as the table's log says: by its schema, and without its deleted rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aioloader.formats.base import Item, Options
from aioloader.formats.cache import BlockCache
from aioloader.formats.deletion_vectors import deleted_rows
from aioloader.formats.parquet import ParquetReader
from aioloader.formats.reader import ByteSource


class DeltaFile(NamedTuple):
    """What the log says of it."""

    schema: Any  # pyarrow's, with the table's names
    stored: Any  # the same, with the names that the files use
    partition: dict[str, Any]
    vector: bytes = b""  # of its deleted rows
    deleted: int = 0  # how many those are


class DeltaReader(ParquetReader):
    """Bookmarks count the deleted rows too, and record numbers do not."""

    int96_unit = "us"  # Spark's timestamps, some of which do not fit into nanoseconds

    def __init__(self, logged: DeltaFile, file: ByteSource, options: Options) -> None:
        self._logged = logged
        super().__init__(file, options)
        self._deleted = np.empty(0, np.int64)
        if logged.vector:
            with self._explained("its deletion vector", None):
                self._deleted = deleted_rows(logged.vector, logged.deleted, self._firsts[-1])
        self._kept_before = self._deleted - np.arange(len(self._deleted))

    def _choose_columns(self, stored: Any) -> list[str]:
        logged, names = self._logged, set(stored.names)
        self._use_schema(logged.schema.with_metadata(stored.metadata or {}))
        any_case = {name.lower(): name for name in names}
        self._sources = {}  # for each wanted column, its stored field and its name in this file, if it is there
        for name in self._columns or self.fields:
            field = logged.stored.field(logged.schema.get_field_index(name))
            own = field.name if field.name in names else any_case.get(field.name.lower())
            self._sources[name] = field, None if name in logged.partition else own
        return [own for _, own in self._sources.values() if own is not None]

    def cut(self, parts: int, low: int, high: int) -> int | None:
        row = super().cut(parts, low, high)
        return row and row - int(np.searchsorted(self._deleted, row))

    def index(self) -> range:
        return range(self._firsts[-1] - len(self._deleted))

    def record(self, number: int, index: range, cache: BlockCache) -> Item:
        return super().record(number + int(np.searchsorted(self._kept_before, number, "right")), index, cache)

    def _records_from(self, first: int, batch: Any, part: str) -> Sequence[Item]:
        low, high = np.searchsorted(self._deleted, [first, first + len(batch)])
        with self._explained(part, None):
            batch = self._arrow.table({name: self._column(name, batch) for name in self._sources})
            if low < high:
                kept = np.ones(len(batch), bool)
                kept[self._deleted[low:high] - first] = False
                batch = batch.filter(kept)
        return self.records(batch, part)

    def _column(self, name: str, batch: Any) -> Any:
        """A cast widens numbers, and gives a struct the fields that were added after this file was written."""
        (field, own), kind = self._sources[name], self._schema.field(name).type
        if own is None:
            return self._arrow.repeat(self._arrow.scalar(self._logged.partition.get(name), kind), len(batch))
        column = batch.column(own)
        chunks = getattr(column, "chunks", [column])
        return self._arrow.chunked_array([chunk.cast(field.type).view(kind) for chunk in chunks], kind)
