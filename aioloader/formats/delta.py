"""A Parquet file of a Delta table, read as the table's log says: by its schema, and without its deleted rows."""

import base64
import io
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.formats.base import Item, Options
from aioloader.formats.filters import Bounds
from aioloader.formats.parquet import ParquetReader
from aioloader.formats.reader import BlockCache, ByteSource

# `deltalake` can decode deletion vectors too, but a damaged one makes it abort the process.
#
# vector = a magic number (4 bytes), a count (8), and so many pairs of a row number's upper half (4) and a Roaring
# bitmap

_MAGIC = 1681511377
_WITHOUT_RUNS, _WITH_RUNS = 12346, 12347
_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)


def from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))


def deleted_rows(vector: bytes, count: int, rows: int) -> NDArray[np.int64]:
    """In order. Raises ValueError unless they are `count` of the file's `rows`."""
    stream, parts, last = io.BytesIO(vector), [np.empty(0, np.int64)], -1
    if _number(stream, 4) != _MAGIC:
        raise ValueError("its magic number is wrong")
    for _ in range(_number(stream, 8)):
        upper = _number(stream, 4) << 32
        for first, marked in _containers(stream):
            if not last < upper + first < rows:
                raise ValueError("it names rows that the file does not have")
            last = upper + first
            parts.append(last + np.flatnonzero(marked))
    found = np.concatenate(parts)
    if len(found) != count or (count and found[-1] >= rows):
        raise ValueError(f"it does not name {count:,} of the file's {rows:,} rows")
    return found


def _containers(stream: io.BytesIO) -> Iterator[tuple[int, NDArray[Any]]]:
    """For each 65,536 numbers of a Roaring bitmap, the first of them and a flag for each."""
    cookie, count = _number(stream, 2), _number(stream, 2) + 1
    if cookie not in (_WITHOUT_RUNS, _WITH_RUNS):
        raise ValueError("it holds no Roaring bitmap")
    count = count if cookie == _WITH_RUNS else _number(stream, 4)
    has_runs = _number(stream, (count + 7) // 8) if cookie == _WITH_RUNS else 0
    described = _shorts(stream, 2 * count).reshape(-1, 2).tolist()
    if cookie == _WITHOUT_RUNS or count >= 4:
        _shorts(stream, 2 * count)  # offsets
    for at, (key, less_one) in enumerate(described):
        marked = np.zeros(1 << 16, np.uint8)
        if has_runs >> at & 1:
            for start, more in _shorts(stream, 2 * _number(stream, 2)).reshape(-1, 2).tolist():
                marked[start : start + more + 1] = 1
        elif less_one < 4096:
            marked[_shorts(stream, less_one + 1)] = 1
        else:
            marked = np.unpackbits(_shorts(stream, 4096).view(np.uint8), bitorder="little")
        yield key << 16, marked


def _exactly(stream: io.BytesIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("it is cut short")
    return data


def _number(stream: io.BytesIO, size: int) -> int:
    return int.from_bytes(_exactly(stream, size), "little")


def _shorts(stream: io.BytesIO, count: int) -> NDArray[np.uint16]:
    return np.frombuffer(_exactly(stream, 2 * count), "<u2")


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
        for name in self._needed or self.fields:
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

    def _count(self, first: int, stop: int) -> int:
        return stop - first - int(np.diff(np.searchsorted(self._deleted, [first, stop]))[0])

    def _stored_name(self, name: str) -> Any:
        return self._sources[name][1] if name in self._sources else None

    def _known(self, bounds: dict[str, Bounds]) -> dict[str, Any]:
        renamed = {name: bounds[own] for name, (_, own) in self._sources.items() if own in bounds}
        return super()._known(renamed) | self._logged.partition

    def _as_logged(self, first: int, batch: Any, part: str) -> Any:
        low, high = np.searchsorted(self._deleted, [first, first + len(batch)])
        with self._explained(part, None):
            batch = self._arrow.table({name: self._column(name, batch) for name in self._sources})
            if low < high:
                kept = np.ones(len(batch), bool)
                kept[self._deleted[low:high] - first] = False
                batch = batch.filter(kept)
        return batch

    def _column(self, name: str, batch: Any) -> Any:
        """A cast widens numbers, and gives a struct the fields that were added after this file was written."""
        (field, own), kind = self._sources[name], self.schema.field(name).type
        if own is None:
            return self._arrow.repeat(self._arrow.scalar(self._logged.partition.get(name), kind), len(batch))
        column = batch.column(own)
        chunks = getattr(column, "chunks", [column])
        return self._arrow.chunked_array([chunk.cast(field.type).view(kind) for chunk in chunks], kind)
