"""What Parquet and Arrow files share: a schema, and batches of columns that become records."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.checks import require
from aioloader.errors import FormatError, LoaderError
from aioloader.formats.base import Item, Options, error_in
from aioloader.formats.declared import Parse, class_names, json_parser, mark_remote_paths, media_marker
from aioloader.formats.fields import as_arrays, convert
from aioloader.formats.filters import without_views
from aioloader.formats.reader import ByteSource, FormatReader, ParsedRecords
from aioloader.order.columns import Nullable
from aioloader.tensors.table import Block, Table, floats_with_nulls

ANY_RATIO_UP_TO = 64 << 20  # at once
_ANY_TOTAL_UP_TO = 10**9  # Sparse masks and repeated prompts reach any ratio.
_LEAST_IN_BLOCK = 4
_REFERENCE = 8.0  # the least that any value takes


def shares_values(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return any(word in str(kind) for word in ("dictionary<", "_view", "run_end_encoded", "dense_union"))


def value_bytes(array: Any) -> NDArray[np.float64]:
    """For each value of a valid array, once it has its own copy of what it shares by a dictionary, a run or a view.

    They are floats, since views of views can pass any integer.
    """
    types = require("pyarrow.types", "tables", "reading a table")
    array = getattr(array, "storage", array)
    kind, first, count = array.type, array.offset, len(array)
    if not count:
        return np.empty(0)
    sizes: Any
    if types.is_dictionary(kind):
        sizes = np.append(value_bytes(array.dictionary), 0)[array.indices.fill_null(0).to_numpy()]
    elif types.is_run_end_encoded(kind):
        sizes = value_bytes(array.values)[array.run_ends.to_numpy().searchsorted(first + np.arange(count), "right")]
    elif types.is_union(kind):
        sizes = max((value_bytes(array.field(at)).max(initial=0) for at in range(kind.num_fields)), default=0)
    elif types.is_struct(kind):
        sizes = sum(value_bytes(array.field(at)) for at in range(kind.num_fields))
    elif kind.num_fields:
        before = np.concatenate([[0], value_bytes(array.values).cumsum()])
        if types.is_fixed_size_list(kind):
            sizes = np.diff(before[(first + np.arange(count + 1)) * kind.list_size])
        elif hasattr(array, "sizes"):
            starts = array.offsets.to_numpy()
            sizes = before.take(starts + array.sizes.to_numpy(), mode="clip") - before.take(starts, mode="clip")
        else:
            sizes = np.diff(before[array.offsets.to_numpy()])
    elif str(kind) in ("string_view", "binary_view"):
        sizes = np.frombuffer(array.buffers()[1], "<i4", 4 * count, 16 * first)[::4]
    elif str(kind).removeprefix("large_") in ("string", "binary"):
        width = 8 if str(kind).startswith("large_") else 4
        sizes = np.diff(np.frombuffer(array.buffers()[1], f"<i{width}", count + 1, width * first))
    else:
        sizes = kind.byte_width if types.is_fixed_size_binary(kind) else 0
    valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(count)
    found: NDArray[np.float64] = _REFERENCE + valid * sizes
    return found


def is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", "").startswith(("arrow.fixed_shape_tensor", "ray.data.arrow_tensor"))


def has_axes(kind: Any) -> bool:
    """Whether it holds tensors that would lose their shape as lists."""
    if is_tensor(kind):
        return len(kind.shape) > 1
    return any(has_axes(kind.field(at).type) for at in range(kind.num_fields))


def column_as_arrays(column: Any) -> list[Any]:
    """The values of an Arrow array. Each array has the file's dtype, and a list with a gap in it stays a list."""
    types, kind = require("pyarrow.types", "tables", "reading a table"), column.type
    if not _has_arrays(types, kind):
        return list(column.to_pylist())
    if column.null_count:
        found = iter(column_as_arrays(column.drop_null()))
        return [next(found) if valid else None for valid in column.is_valid().to_pylist()]
    if is_tensor(kind):
        stored = column.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *kind.shape)
        return [tensor.transpose(getattr(kind, "permutation", None) or range(tensor.ndim)).copy() for tensor in stored]
    if hasattr(column, "storage"):
        return column_as_arrays(column.storage)
    if types.is_struct(kind):
        names, fields = [field.name for field in kind], map(column_as_arrays, column.flatten())
        return [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]
    inner, ends = column.flatten(), np.cumsum(column.value_lengths().to_numpy()).tolist()
    spans = list(map(slice, [0, *ends], ends))
    if not _is_number(types, inner.type):
        items = column_as_arrays(inner)
        return [_stacked(items[span]) for span in spans]
    if inner.null_count:
        rows = (inner[span] for span in spans)
        return [row.to_pylist() if row.null_count else np.array(row) for row in rows]
    # Each row has its own memory, or one that is kept in a shuffle's window would keep all the others.
    numbers = inner.to_numpy(zero_copy_only=False)
    return [numbers[span].copy() for span in spans]


def _numbers(types: Any, column: Any) -> Any:
    """A null is NaN, or else 0."""
    if column.null_count and not types.is_floating(column.type):
        column = column.fill_null(False if types.is_boolean(column.type) else 0)
    return column.to_numpy(zero_copy_only=False)


def _with_nulls(values: Any, column: Any) -> Any:
    return Nullable.of(values, column.is_valid().to_numpy(zero_copy_only=False)) if column.null_count else values


def _matrix(types: Any, column: Any) -> NDArray[Any] | None:
    """What `column_as_arrays` gives, as one array, if those are all of one shape."""
    if column.null_count or not len(column) or not _has_arrays(types, kind := column.type):
        return None
    if is_tensor(kind):
        flat = None if getattr(kind, "permutation", None) else _matrix(types, column.storage)
        return None if flat is None else flat.reshape(len(column), *kind.shape)
    if not hasattr(column, "value_lengths"):
        return None
    lengths, inner = column.value_lengths().to_numpy(), column.flatten()
    if (lengths != lengths[0]).any() or inner.null_count:
        return None
    flat = inner.to_numpy(zero_copy_only=False) if _is_number(types, inner.type) else _matrix(types, inner)
    return None if flat is None else flat.reshape(len(column), lengths[0], *flat.shape[1:])


def _stacked(items: list[Any]) -> Any:
    alike = items and all(type(item) is np.ndarray and item.shape == items[0].shape for item in items)
    return np.array(items) if alike else items


def _is_number(types: Any, kind: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _has_arrays(types: Any, kind: Any) -> bool:
    if is_tensor(kind):
        return True
    kind = getattr(kind, "storage_type", kind)
    if types.is_struct(kind):
        return any(_has_arrays(types, field.type) for field in kind)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(is_list) and (_is_number(types, kind.value_type) or _has_arrays(types, kind.value_type))


class RangeFile(io.RawIOBase):
    """A file for pyarrow. It answers from `held` where it can, and reads each of `streamed` a window at a time."""

    def __init__(self, file: ByteSource) -> None:
        self.held: list[tuple[int, bytes]] = []
        self.streamed: dict[tuple[int, int], tuple[int, bytes]] = {}  # for a span, its latest window
        self.window = 0
        self._file = file
        self._size = file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        return self.view(start, self._position)

    def view(self, start: int, stop: int) -> bytes | memoryview:
        for at, data in chain(self.held, self.streamed.values()):
            if at <= start and stop <= at + len(data):
                return memoryview(data)[start - at : stop - at]
        for low, high in self.streamed:
            if low <= start and stop <= high:
                self.streamed[low, high] = start, b""
                data = self._file.range(start, min(high, max(stop, start + self.window)))
                self.streamed[low, high] = start, data
                return memoryview(data)[: stop - start]
        return self._file.range(start, stop)


class ColumnarReader(FormatReader):
    """A subclass calls `_use_schema` as it opens the file."""

    cut_unit = "row"
    makes_arrays = True

    def __init__(self, file: ByteSource, options: Options, kind: str) -> None:
        super().__init__(file, options)
        self._arrow = require("pyarrow", "tables", f"reading {kind}")
        # pyarrow's own allocator takes several huge pages for each thread, and each open file has a thread. But the
        # system's gives a table's large pieces back, and has to fetch fresh pages for the next.
        self._pool = self._arrow.default_memory_pool() if options.roomy else self._arrow.system_memory_pool()
        self._columns = None if options.columns is None else list(options.columns)
        self._most_decoded = max(_ANY_TOTAL_UP_TO, options.limits.max_ratio * file.size())
        self._past_int64: set[str] = set()  # the columns that are known to hold such numbers
        self._decoded = 0.0  # bytes, in this scan or for this block of records

    def _use_schema(self, schema: Any) -> None:
        self.schema = schema
        with self._explained("its schema", None):
            self.fields = names = schema.names
        for column in {*(self._columns or ()), *self.options.types} - {*names}:
            raise self._bad(f"it has no column {column!r}; it has {', '.join(map(repr, names))}", None)
        self._tested = None  # the schema of the columns that the filter uses
        self._needed = self._columns
        if self.options.filter is not None:
            with self._explained("its schema", None):
                self._tested = self.options.filter.schema(schema)
            self._needed = self._columns and [
                *{name: 0 for name in self._columns + self._tested.names if name in names}
            ]
        fields = [field for field in schema if field.name in (self._columns or names)]
        self._shapes = {field.name: shape for field in fields if (shape := self._shape_from_ray(field))}
        self._as_arrays = {field.name for field in fields if self.options.arrays or has_axes(field.type)}
        origin = self.file.location.rpartition("::")[2]
        is_remote = "://" in origin and not origin.startswith("file://")
        self._with_paths = {field.name for field in fields if is_remote and "path: " in str(field.type)}
        self._features: dict[str, Any] = {}  # as Hugging Face's `datasets` keeps them
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            self._features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        declared = [(field, self._features[field.name]) for field in fields if field.name in self._features]
        self._media = {field.name: mark for field, feature in declared if (mark := media_marker(field.type, feature))}
        parsers = {field.name: json_parser(field.type, self._features.get(field.name)) for field in fields}
        self._types = {name: self._json(parse) for name, parse in parsers.items() if parse} | dict(self.options.types)

    def _json(self, parse: Parse) -> Parse:
        def JSON(text: Any) -> Any:  # Messages show this name.
            return as_arrays(parse(text)) if self.options.arrays else parse(text)

        return JSON

    def _shape_from_ray(self, field: Any) -> list[int] | None:
        """Ray Data stores a tensor as a flat list, with the shape in a type that only Ray registers."""
        metadata = field.metadata or {}
        if not metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
            return None
        try:
            shape = [int(size) for size in json.loads(metadata[b"ARROW:extension:metadata"])]
        except (ValueError, LookupError, TypeError):
            raise self._bad(f"only Ray can tell the shape of {field.name!r}: import ray.data first", None) from None
        return shape if len(shape) > 1 else None

    def classes(self) -> dict[str, list[str]]:
        return {
            name: each for name, each in class_names(self._features).items() if name in (self._columns or self.fields)
        }

    def parsed(self, batch: Any, part: str, bookmark: Any, extent: tuple[int, int]) -> ParsedRecords:
        matches = None
        if self.options.filter is not None:
            with self._explained(part, None):
                matches = self.options.filter.matches(batch, self._tested)
                batch = batch if self._columns is None else batch.select(self._columns)
                batch = batch if matches.all() else without_views(batch).filter(matches)
        return ParsedRecords(self.records(batch, part, self._blocks), bookmark, extent, matches)

    @cached_property
    def _blocks(self) -> list[Block]:
        """Of the columns that need nothing done to them. They follow from the schema, so every piece has the same."""
        kinds, by_type, counts = self._arrow.types, defaultdict(list), Counter(self.fields)
        wanted = {*(self._columns or self.fields)} - self._types.keys()
        for field in self.schema if self.options.tables else ():
            is_number = kinds.is_floating(field.type) or kinds.is_integer(field.type)
            if is_number and field.name in wanted and counts[field.name] == 1:
                by_type[field.type].append(field.name)
        by_type.pop(self._arrow.uint64(), None)
        return [Block(names) for names in by_type.values() if len(names) >= _LEAST_IN_BLOCK]

    def _block(self, batch: Any) -> Any:
        batch = batch.combine_chunks().to_batches()[0] if hasattr(batch, "to_batches") else batch
        columns, valid = batch.columns, None
        if any(column.null_count for column in columns):
            valid = np.stack([column.is_valid().to_numpy(zero_copy_only=False) for column in columns]).T
            batch = self._arrow.record_batch(
                [self._arrow.array(_numbers(self._arrow.types, x)) for x in columns], batch.schema.names
            )
        numbers = batch.to_tensor(row_major=False, memory_pool=self._pool).to_numpy()
        return numbers if valid is None else Nullable.of(numbers, valid)

    def records(self, batch: Any, part: str, blocks: Sequence[Block] = ()) -> Sequence[Item]:
        with self._explained(part, None):
            batch = batch if self._columns is None else batch.select(self._columns)
            names, blocks = batch.schema.names, blocks if len(batch) else ()
            in_blocks = {name for block in blocks for name in block}
            columns: dict[Any, Any] = {block: self._block(batch.select(block)) for block in blocks}
            columns |= {
                name: self._values(name, batch.column(at)) for at, name in enumerate(names) if name not in in_blocks
            }
            names = [*dict.fromkeys(names)]
            for name, shape in self._shapes.items():
                columns[name] = [each if each is None else np.reshape(each, shape) for each in columns[name]]
            for name in self._with_paths:
                mark_remote_paths(columns[name])
            for name, mark in self._media.items():
                columns[name] = [each if each is None else mark(each) for each in columns[name]]
        if not (columns and self._types):
            return Table(columns, names) if columns else []
        typed = Table({name: columns[name] for name in self._types}).dicts()
        problems = {at: problem for at, record in enumerate(typed) if (problem := convert(record, self._types))}
        for name, kind in self._types.items():
            values = [None if at in problems else record[name] for at, record in enumerate(typed)]
            columns[name] = floats_with_nulls(values) if kind is float else values
        if not problems:
            return Table(columns, names)
        return [
            self._bad(f"in {part}, {problems[at]}", None) if at in problems else each
            for at, each in enumerate(self._listed_rows(Table(columns, names)))
        ]

    def only_record(self, batch: Any, part: str) -> Item:
        return self._listed_rows(self.records(batch, part))[0]

    def _listed_rows(self, items: Sequence[Item]) -> list[Item]:
        return items.dicts() if type(items) is Table and not self.options.tables else list(items)

    def _row_bytes(self, batch: Any) -> NDArray[np.float64]:
        """The size of each row as a record, or its share of a column whose values lie side by side."""
        sizes = np.zeros(len(batch))
        for column in batch.columns if len(batch) else ():
            if shares_values(column.type):
                sizes += np.concatenate([value_bytes(chunk) for chunk in getattr(column, "chunks", [column])])
            else:
                sizes += column.get_total_buffer_size() / len(batch)
        return sizes

    def _count_decoded(self, size: float, offset: int) -> None:
        self._decoded += size
        self._check_total(self._decoded, offset)

    def _check_total(self, size: float, offset: int) -> None:
        if not size <= self._most_decoded:
            ratio = self.options.limits.max_ratio
            raise self._bad(f"it expands by more than max_ratio={ratio:,}: raise it if that is right", offset)

    def _values(self, name: str, column: Any) -> Any:
        """The values of `to_pylist`, which makes an Arrow scalar for each value on the way."""
        kinds, kind = self._arrow.types, column.type
        if kinds.is_string(kind) or kinds.is_binary(kind):
            return column.to_numpy(zero_copy_only=False).tolist()
        if kinds.is_dictionary(kind) and _is_number(kinds, kind.value_type):
            return self._values(name, column.cast(kind.value_type))
        if _is_number(kinds, kind):
            values = _numbers(kinds, column)
            if kinds.is_uint64(kind) and name not in self._past_int64:  # Each batch then has the type that it needs.
                values = values.view(np.int64) if values.max(initial=0) < 2**63 else values.tolist()
            return _with_nulls(values, column)
        if self.options.tables and not any(
            name in each for each in (self._shapes, self._with_paths, self._media, self._types)
        ):
            column = column.combine_chunks() if hasattr(column, "chunks") else column
            if kinds.is_struct(kind) and kind.num_fields:
                fields = zip(kind, column.flatten(), strict=True)
                return _with_nulls(Table({field.name: self._values(name, each) for field, each in fields}), column)
            if name in self._as_arrays and (matrix := _matrix(kinds, column)) is not None:
                return matrix
        if name in self._as_arrays or name in self._shapes:
            return [value for chunk in getattr(column, "chunks", [column]) for value in column_as_arrays(chunk)]
        return column.to_pylist()

    def _bad(self, problem: str, offset: int | None) -> FormatError:
        return error_in(self.file.name, problem, offset)

    @contextmanager
    def _explained(self, part: str, offset: int | None) -> Iterator[None]:
        try:
            yield
        except LoaderError:
            raise
        except (self._arrow.ArrowException, OSError, ValueError, OverflowError, IndexError) as error:
            raise self._bad(f"{part} cannot be read: {str(error).strip()}", offset) from error
