"""How large a Parquet row group is once decoded. The footer's sizes are those before dictionaries, runs and deltas."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from aioloader.checks import require
from aioloader.formats.columnar import RangeFile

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

MOST_ROWS = 4096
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
