"""Parquet through pyarrow: one row group at a time, and only the bytes of the columns that are wanted."""

import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Options, actual_kind
from aioloader.formats.columnar import ANY_RATIO_UP_TO, ColumnarReader, RangeFile, shares_values
from aioloader.formats.filters import Bounds
from aioloader.formats.reader import BlockCache, ByteSource, ParsedRecords

# The headers of a Parquet column's pages, which pyarrow does not show. They are in Thrift's compact protocol.

_DICTIONARY_PAGE = 2
# For each type of page, the field of the header that describes it, and the field of that which gives its encoding.
_DESCRIBED = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}
_DICTIONARY_ENCODINGS = (2, 8)
_HEADER_BYTES = 1 << 14  # with room for statistics
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12
_DEEPEST = 3


class Page(NamedTuple):
    is_dictionary: bool
    uses_dictionary: bool
    size: int  # once decompressed
    values: int


def pages_of(read: Callable[[int, int], bytes | memoryview], start: int, stop: int) -> Iterator[Page]:
    """Of the column chunk from `start` to `stop`. Raises ValueError at a header that it does not understand."""
    while start < stop:
        try:
            header, length = _struct(read(start, min(stop, start + _HEADER_BYTES)), 0, _DEEPEST)
            described, encoding = _DESCRIBED[header[1]]
            size, stored, values = header[2], header[3], header[described][1]
            indices = header[described][encoding] in _DICTIONARY_ENCODINGS
            if min(size, stored, values) < 0:
                raise ValueError("a page has a negative size")
        except (LookupError, TypeError) as error:
            raise ValueError("a page's header is unusual") from error
        is_dictionary = header[1] == _DICTIONARY_PAGE
        yield Page(is_dictionary, indices and not is_dictionary, size, values)
        start += length + stored


def _struct(data: bytes | memoryview, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """Its integers and structs by field number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        (step, kind), at = divmod(data[at], 16), at + 1
        number += step
        if not step or kind not in (*_BOOLEANS, *_INTEGERS, _BINARY, _STRUCT) or not depth:
            raise ValueError("a page's header is unusual")
        if kind == _STRUCT:
            fields[number], at = _struct(data, at, depth - 1)
        elif kind in _INTEGERS:
            zigzag, at = _varint(data, at)
            fields[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif kind == _BINARY:
            at = sum(_varint(data, at))
    return fields, at + 1


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number does not end")


# How large a Parquet row group is once decoded. The footer's sizes are those before dictionaries, runs and deltas.

MOST_ROWS = 8192
CAUTIOUS_ROWS = 32
_MOST_BYTES = 16 << 20  # of a batch, should each value be the longest of its dictionary
_PACKED_RATIO = 64  # the most that bit packing gains; more takes runs
_USUAL_RATIO = 16  # of compression
_LARGE_VALUE = 512
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_DICTIONARIES = frozenset({"PLAIN_DICTIONARY", "RLE_DICTIONARY"})
_DELTAS = frozenset({"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"})


class Sizes(NamedTuple):
    least: int  # bytes of the whole group
    rows: int  # so many are safe to decode at once, unless it is uneven
    uneven: bool  # some rows may be far larger than anything shows, so decode only CAUTIOUS_ROWS at once


def span_of(chunk: Any) -> tuple[int, int]:
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return start, start + chunk.total_compressed_size


def sizes_of(
    file: RangeFile, metadata: Any, group: int, leaves: Mapping[int, Any], row_limit: int, limit: int
) -> Sizes:
    """`leaves` has the schemas of the wanted columns by number. `least` is looked into if it may pass a limit."""
    chunks = metadata.row_group(group)
    least, uneven, rows = 0, False, max(1, chunks.num_rows)
    most: dict[int, int] = {}  # for each dictionary column
    for at, leaf in leaves.items():
        chunk = chunks.column(at)
        count, stored, encodings = chunk.num_values, chunk.total_uncompressed_size, set(chunk.encodings)
        size = count * _WIDTHS.get(leaf.physical_type, leaf.length)
        least += size
        uneven |= _may_bunch(leaf, chunk, size)
        if leaf.physical_type != "BYTE_ARRAY":
            continue
        if "DELTA_BYTE_ARRAY" in encodings:  # Each value may repeat all of the one before it.
            uneven |= count * stored > _MOST_BYTES
        elif encodings & _DICTIONARIES:
            longest, repeats = _dictionary_bounds(file, chunk)
            if repeats * longest <= min(_MOST_BYTES // len(leaves), row_limit):
                continue
            # For documents and images, to read the dictionary twice would cost more than small batches do.
            large = _LARGE_VALUE * count <= stored <= _USUAL_RATIO * chunk.total_compressed_size
            if (large and not leaf.max_repetition_level) or encodings & _DELTAS:
                uneven = True
            else:
                most[at] = count * longest
    if least > (limit := min(limit, row_limit * rows)):
        return Sizes(least, 1, uneven)
    nested = any(leaves[at].max_repetition_level for at in most)
    if sum(most.values()) > min(_MOST_BYTES * (1 if nested else max(1, rows // MOST_ROWS)), limit):
        reader = require("pyarrow.parquet", "tables", "reading Parquet").ParquetReader()
        reader.open(file, metadata=metadata, read_dictionary=list(most), pre_buffer=False)
        for at in most:
            found = (int(lengths.max()) for lengths, _ in _dictionaries(reader, group, at) if len(lengths))
            most[at] = chunks.column(at).num_values * next(found, 0)
            uneven |= _may_bunch(leaves[at], chunks.column(at), most[at])
            if most[at] > limit:
                used = _dictionaries(reader, group, at)
                least += sum(int(lengths[indices.drop_null().to_numpy()].sum()) for lengths, indices in used)
    return Sizes(least, _MOST_BYTES * rows // max(1, sum(most.values())), uneven)


def _may_bunch(leaf: Any, chunk: Any, size: int) -> bool:
    """Whether a few long lists may hold far more than the file does."""
    return bool(leaf.max_repetition_level) and size > max(_MOST_BYTES, _PACKED_RATIO * chunk.total_uncompressed_size)


def _dictionary_bounds(file: RangeFile, chunk: Any) -> tuple[int, int]:
    """At most how long a value of its dictionary is, and how many more values come from it than it has."""
    with suppress(ValueError):
        pages = pages_of(file.view, *span_of(chunk))
        if (dictionary := next(pages, None)) and dictionary.is_dictionary:
            # A writer gives up on a dictionary that grows too large, and the pages after that hold their own values.
            uses = sum(page.values for page in takewhile(lambda page: page.uses_dictionary, pages))
            return max(0, dictionary.size - 4 * dictionary.values), uses - dictionary.values
    return chunk.total_uncompressed_size, chunk.num_values


def _dictionaries(reader: Any, group: int, leaf: int) -> Iterator[tuple[Any, Any]]:
    """For each batch of one column, the lengths of its dictionary's values and the indices into them."""
    compute = require("pyarrow.compute", "tables", "reading Parquet")
    for batch in reader.iter_batches(CAUTIOUS_ROWS, [group], [leaf], use_threads=False):
        array = batch.column(0)
        while (array := getattr(array, "storage", array)).type.num_fields:
            array = array.values if hasattr(array, "values") else array.field(0)
        array = array.dictionary_encode()
        yield compute.binary_length(array.dictionary).to_numpy(), array.indices


# The reader.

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
        self._has_fixed_rows = not any(
            x.physical_type == "BYTE_ARRAY" or x.max_repetition_level for x in self._leaves.values()
        )
        self._shares_values = any(shares_values(field.type) for field in described)
        with self._explained("its footer", max(0, size - 8)):
            for group, count in zip(self._groups, self.counts, strict=True):
                values = group.column(0).num_values if leaves else 0
                if values != count and not (0 < count < values and leaves[0].max_repetition_level):
                    raise ValueError(f"a row group claims {count:,} rows, but {values:,} values")
            unsigned = {field.name for field in described if self._arrow.types.is_uint64(field.type)}
            for number in range(len(self.counts) if unsigned else 0):
                self._past_int64 |= {
                    name for name, each in self._bounds(number, unsigned).items() if each.high >= 2**63
                }

    def _open(self, **options: Any) -> Any:
        reader = require("pyarrow.parquet", "tables", "reading Parquet").ParquetReader(self._pool)
        reader.open(self._ranges, coerce_int96_timestamp_unit=self.int96_unit, **_READING, **options)
        return reader

    def _choose_columns(self, stored: Any) -> list[str] | None:
        """From the file's schema, the columns to decode. None stands for all."""
        self._use_schema(stored)
        return self._needed

    def _as_logged(self, first: int, batch: Any, part: str) -> Any:
        """As its table has it. `first` is the number of the batch's first row in the file."""
        return batch

    def _count(self, first: int, stop: int) -> int:
        """How many of those rows are records."""
        return stop - first

    def _known(self, bounds: dict[str, Bounds]) -> dict[str, Any]:
        """For a filter, from the bounds of a row group's stored columns."""
        assert self.options.filter is not None
        return {
            name: value for name, value in self.options.filter.constants.items() if name not in self.fields
        } | bounds

    def _bounds(self, group: int, names: Container[str]) -> dict[str, Bounds]:
        found = {}
        for at in (at for at, leaf in self._leaves.items() if leaf.path in names and leaf.path == leaf.name):
            with suppress(ValueError, OverflowError, self._arrow.ArrowException):
                if (known := self._groups[group].column(at).statistics) is not None and known.has_min_max:
                    has_nulls = not known.has_null_count or known.null_count > 0
                    found[self._leaves[at].path] = Bounds(known.min, known.max, has_nulls)
        return found

    def _may_match(self) -> list[bool]:
        """For each row group."""
        if self.options.filter is None or self._tested is None:
            return [True] * len(self.counts)
        names = {self._stored_name(name) for name in self._tested.names}
        with self._explained("its footer", None):
            known = [self._known(self._bounds(group, names)) for group in range(len(self.counts))]
            return self.options.filter.may_match(self._tested, known)

    def _stored_name(self, name: str) -> Any:
        return name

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
        may_match = self._may_match()
        for group in range(first_group, len(self.counts)):
            (start, stop), count, row = self.extent(group), max(1, self.counts[group]), 0
            last_row = sys.maxsize if rows is None else rows.stop - self._firsts[group]
            if rows is not None and (not rows or last_row <= 0):
                return
            if not may_match[group]:
                row, first = first_row if group == first_group else 0, self._firsts[group]
                unread = self._count(first + row, first + min(last_row, self.counts[group]))
                yield ParsedRecords([], [group, row], (stop, stop), np.broadcast_to(False, max(0, unread)))
                continue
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
                        yield self.parsed(self._as_logged(first, batch, part), part, [group, row], (low, high))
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
        part = f"row group {group}"
        return self.only_record(self._as_logged(number, batches[at].slice(number - firsts[at], 1), part), part)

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
                most = MOST_ROWS if self._widest or self._has_fixed_rows else _FIRST_ROWS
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
