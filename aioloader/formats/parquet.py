"""Parquet through pyarrow: one row group at a time, and only the bytes of the columns that are wanted."""

import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Options, actual_kind
from aioloader.formats.columnar import ANY_RATIO_UP_TO, ColumnarReader, RangeFile, shares_values
from aioloader.formats.parquet_sizes import CAUTIOUS_ROWS, MOST_ROWS, sizes_of, span_of
from aioloader.formats.reader import BlockCache, ByteSource, ParsedRecords

_GAP = 4096  # Columns that lie this close are read in one request.
_FIRST_ROWS = 1024
_READING = {"pre_buffer": False, "page_checksum_verification": True, "arrow_extensions_enabled": True}
_BUFFER = 1 << 14  # for each column, when a row group is read page by page
_WINDOW_STEPS = 16  # A request takes so many steps of a large remote column.
_DECODER_BYTES = 4 << 20  # about what pyarrow holds for a column of text: its dictionary and a page


class ParquetReader(ColumnarReader):
    """A bookmark is a row group and a row in it. Only `record` is for several threads."""

    int96_unit = "ns"

    def __init__(self, file: ByteSource, options: Options) -> None:
        super().__init__(file, options, "Parquet")
        self._ranges, size = RangeFile(file), file.size()
        self._lock = threading.Lock()
        try:
            with self._explained("its footer", max(0, size - 8)):
                self._parquet = self._open()
                self._groups = [self._parquet.metadata.row_group(at) for at in range(self._parquet.num_row_groups)]
                described = self._parquet.schema_arrow
        except FormatError as error:
            head = file.range(0, min(size, HEAD_BYTES))
            if head.startswith((b"PAR1", b"PARE")):
                if file.range(max(4, size - 4), size) == head[:4]:  # It is whole, and pyarrow says what else is wrong.
                    raise self._bad(f"pyarrow refuses it: {str(error.__cause__).strip()}", error.offset) from error
                raise self._bad("it is cut short, or its footer is damaged", error.offset) from error
            what = actual_kind(head) or ("something else" if head else "empty")
            raise self._bad(f"it is not a Parquet file: it is {what}", 0) from error
        self._rows: range | None = None  # once it is cut
        self._widest = 0  # the most bytes that a batch has had for each row
        self.counts: list[int] = [group.num_rows for group in self._groups]
        self._firsts = [0, *accumulate(self.counts)]
        if self._firsts[-1] < self._parquet.metadata.num_rows or min(self.counts, default=0) < 0:
            raise self._bad("its footer is damaged: its row groups do not add up to its rows", max(0, size - 8))
        stored = self._choose_columns(described)
        schema, wanted = self._parquet.metadata.schema, set(stored or ())
        leaves = {at: schema.column(at) for at in range(len(schema))}
        self._leaves = {at: leaf for at, leaf in leaves.items() if stored is None or _is_within(leaf.path, wanted)}
        self._shares_values = any(shares_values(field.type) for field in described)
        with self._explained("its footer", max(0, size - 8)):
            for group, count in zip(self._groups, self.counts, strict=True):
                values = group.column(0).num_values if leaves else 0
                if values != count and not (0 < count < values and leaves[0].max_repetition_level):
                    raise ValueError(f"a row group claims {count:,} rows, but {values:,} values")

    def _open(self, **options: Any) -> Any:
        # pyarrow's own allocator takes several huge pages for each thread, and each open file has a thread.
        pool = self._arrow.system_memory_pool()
        reader = require("pyarrow.parquet", "tables", "reading Parquet").ParquetReader(pool)
        reader.open(self._ranges, coerce_int96_timestamp_unit=self.int96_unit, **_READING, **options)
        return reader

    def _choose_columns(self, stored: Any) -> list[str] | None:
        """From the file's schema, the columns to decode. None stands for all."""
        self._use_schema(stored)
        return self._columns

    def _records_from(self, first: int, batch: Any, part: str) -> Sequence[Item]:
        """`first` is the number of the batch's first row in the file."""
        return self.records(batch, part)

    @cached_property
    def _by_pages(self) -> Any:
        return self._open(metadata=self._parquet.metadata, buffer_size=_BUFFER)

    def cut(self, parts: int, low: int, high: int) -> int | None:
        """A cut moves to the end of a row group if that is near. Otherwise two readers share the group."""
        if len(self.counts) < 2:
            return None

        def row_at(part: int) -> int:
            row = self._firsts[-1] * part // parts
            nearest = min(self._firsts, key=lambda first: abs(first - row))
            return nearest if abs(nearest - row) * 4 * parts <= self._firsts[-1] else row

        self._rows = range(row_at(low), row_at(high))
        return self._rows.start

    def scan(self, bookmark: Any) -> Generator[ParsedRecords, None, None]:
        rows = self._rows
        first_group = 0 if rows is None else bisect_right(self._firsts, rows.start) - 1
        first_group, first_row = bookmark or (first_group, rows.start - self._firsts[first_group] if rows else 0)
        for group in range(first_group, len(self.counts)):
            (start, stop), count, row = self.extent(group), max(1, self.counts[group]), 0
            last_row = sys.maxsize if rows is None else rows.stop - self._firsts[group]
            if rows is not None and (not rows or last_row <= 0):
                return
            try:
                for batch in self.batches(group):
                    if row >= last_row:
                        break
                    if row + len(batch) > last_row:
                        batch = batch.slice(0, last_row - row)
                    if group == first_group and row < first_row:  # A bookmark need not lie between two batches.
                        passed = min(first_row - row, len(batch))
                        batch, row = batch.slice(passed), row + passed
                    if len(batch):
                        low, high = (start + (stop - start) * at // count for at in (row, row + len(batch)))
                        first, part = self._firsts[group] + row, f"row group {group}"
                        yield ParsedRecords(self._records_from(first, batch, part), [group, row], (low, high))
                    row += len(batch)
            except FormatError as error:
                yield ParsedRecords([error], [group, row], (stop, stop))

    def index(self) -> range:
        return range(self._firsts[-1])

    def record(self, number: int, index: range, cache: BlockCache) -> Item:
        group = bisect_right(self._firsts, number) - 1
        with self._lock:
            batches, firsts = cache.get((self.file.location, group), lambda: self._whole_group(group, cache.room))
        at = bisect_right(firsts, number) - 1
        return self._records_from(number, batches[at].slice(number - firsts[at], 1), f"row group {group}")[0]

    def extent(self, group: int) -> tuple[int, int]:
        """Where the wanted columns of a row group begin and end."""
        spans = [span_of(chunk) for chunk in self._chunks(group)] or [(0, 0)]
        return min(spans)[0], max(spans)[1]

    def batches(self, group: int) -> Iterator[Any]:
        """They aim at `step` bytes when decoded."""
        offset, count, limit = self.extent(group)[0], max(1, self.counts[group]), self.options.limits.max_record_bytes
        with self._explained(f"row group {group}", offset):
            chunks = self._chunks(group)
            stored = sum(chunk.total_uncompressed_size for chunk in chunks)
            self._check_rows(group, stored)
            self._check_ratio(group, stored)
            try:
                parquet = self._fetch(chunks)
                sizes = sizes_of(self._ranges, self._parquet.metadata, group, self._leaves, limit, self._most_decoded)
                self._check_rows(group, sizes.least)
                self._check_total(sizes.least, offset)
                # Within those bounds, how large the rows are shows only once some are read.
                most = MOST_ROWS if self._widest else _FIRST_ROWS
                row_bytes = max(1, max(stored, sizes.least) // count, self._widest)
                rows = max(1, min(most, sizes.rows, self.step // row_bytes))
                step = min(rows, CAUTIOUS_ROWS) if sizes.uneven else rows
                pieces = parquet.iter_batches(step, [group], list(self._leaves), use_threads=False)
                pieces = self._counted(pieces if step == rows else self._gathered(pieces, rows // step), group)
                if count * row_bytes <= _DECODER_BYTES and sizes.rows >= count and not sizes.uneven:
                    pieces = self._decoded_at_once(pieces)
                yield from pieces
            finally:
                self._ranges.held, self._ranges.streamed = [], {}

    def _decoded_at_once(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Decoded, a small row group takes less than its bytes and their decoder do."""
        ready: deque[Any] = deque()
        try:
            ready.extend(batches)
        finally:  # What lies before an error comes first.
            self._ranges.held = []
            while ready:
                yield ready.popleft()

    def _fetch(self, chunks: list[Any]) -> Any:
        """Gives what decodes them. Small ones are held whole, and large ones are read as they are decoded."""
        window = 0 if self.file.path else _WINDOW_STEPS * self.step
        spans = list(map(span_of, chunks))
        large = {span for span in spans if span[1] - span[0] > 2 * max(window, self.step)}
        small = _joined([span for span in spans if span not in large])
        self._ranges.held = [(start, self.file.range(start, stop)) for start, stop in small]
        self._ranges.streamed, self._ranges.window = dict.fromkeys(large if window else (), (0, b"")), window
        return self._by_pages if large else self._parquet

    def _counted(self, batches: Iterable[Any], group: int) -> Iterable[Any]:
        rows, offset = 0, self.extent(group)[0]
        for batch in batches:
            size = batch.get_total_buffer_size()
            self._widest = max(self._widest, size // max(1, len(batch)))
            self._count_decoded(self._row_bytes(batch).sum() if self._shares_values else size, offset)
            rows += len(batch)
            yield batch
        if rows != self.counts[group]:
            raise ValueError(f"it has {rows:,} rows, but the footer says {self.counts[group]:,}")

    def _whole_group(self, group: int, room: int) -> tuple[Any, int]:
        """Its batches with their first rows' numbers, and their size. Over `room` bytes, `max_ratio` applies to it."""
        found, size, self._decoded = [], 0, 0
        for batch in self.batches(group):
            found.append(batch)
            if (size := size + batch.nbytes) > room:
                self._check_ratio(group, size)
        return (found, list(accumulate(map(len, found), initial=self._firsts[group]))), size

    def _gathered(self, pieces: Iterable[Any], most: int) -> Iterator[Any]:
        """Groups up to `most` small batches without a copy, because each costs time in every later step."""
        pieces = iter(pieces)
        for first in pieces:
            parts, size = [first], first.get_total_buffer_size()
            while len(parts) < most and size < self.step and (piece := next(pieces, None)) is not None:
                parts.append(piece)
                size += piece.get_total_buffer_size()
            yield self._arrow.Table.from_batches(parts)

    def _chunks(self, group: int) -> list[Any]:
        return list(map(self._groups[group].column, self._leaves))

    def _check_rows(self, group: int, size: int) -> None:
        if size > (limit := self.options.limits.max_record_bytes) * max(1, self.counts[group]):
            problem = f"row group {group} has rows over max_record_bytes={limit:,}: raise it if that is right"
            raise self._bad(problem, self.extent(group)[0])

    def _check_ratio(self, group: int, size: int) -> None:
        ratio = self.options.limits.max_ratio
        if size > ANY_RATIO_UP_TO and size > ratio * sum(chunk.total_compressed_size for chunk in self._chunks(group)):
            problem = f"row group {group} expands by more than max_ratio={ratio:,}: raise it if that is right"
            raise self._bad(problem, self.extent(group)[0])


def _is_within(path: str, columns: set[str]) -> bool:
    return not columns.isdisjoint(accumulate(path.split("."), "{}.{}".format))


def _joined(held: list[tuple[int, int]]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(held):
        if spans and start <= spans[-1][1] + _GAP:
            spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
        else:
            spans.append((start, stop))
    return spans
