"""What Parquet and Arrow files share: a schema, and batches of columns that become records."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FormatError, LoaderError
from aioloader.extras import require
from aioloader.formats.arrays import as_arrays, column_as_arrays, has_axes
from aioloader.formats.base import Item, Options
from aioloader.formats.fields import convert
from aioloader.formats.images import media_columns
from aioloader.formats.json_cells import Parse, json_parser
from aioloader.formats.reader import ByteSource, FormatReader
from aioloader.formats.shared_values import shares_values, value_bytes
from aioloader.tensors.table import Table

ANY_RATIO_UP_TO = 64 << 20  # at once
_ANY_TOTAL_UP_TO = 256 << 20
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
_WIDENED = dict.fromkeys(_INTEGERS, "int64") | {"float": "float64", "double": "float64", "bool": "bool"}


class RemotePath(str):
    """The path in a Hugging Face struct without bytes, from a table that is not on this machine."""

    __slots__ = ()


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
        self._columns = None if options.columns is None else list(options.columns)
        self._most_decoded = max(_ANY_TOTAL_UP_TO, options.limits.max_ratio * file.size())
        self._decoded = 0.0  # bytes, in this scan or for this block of records

    def _use_schema(self, schema: Any) -> None:
        self._schema = schema
        with self._explained("its schema", None):
            self.fields = names = schema.names
        for column in {*(self._columns or ()), *self.options.types} - {*names}:
            raise self._bad(f"it has no column {column!r}; it has {', '.join(map(repr, names))}", None)
        fields = [field for field in schema if field.name in (self._columns or names)]
        self._shapes = {field.name: shape for field in fields if (shape := self._shape_from_ray(field))}
        self._as_arrays = {field.name for field in fields if self.options.arrays or has_axes(field.type)}
        origin = self.file.location.rpartition("::")[2]
        is_remote = "://" in origin and not origin.startswith("file://")
        self._with_paths = {field.name for field in fields if is_remote and "path: " in str(field.type)}
        self._features: dict[str, Any] = {}  # as Hugging Face's `datasets` keeps them
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            self._features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        self._media = media_columns(self._features)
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
        found = {}
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            for name, feature in self._features.items():
                while isinstance(feature, list) or isinstance(feature.get("feature"), dict):  # a label for each token
                    feature = feature[0] if isinstance(feature, list) else feature["feature"]
                if feature.get("_type") == "ClassLabel" and name in (self._columns or self.fields):
                    found[name] = list(feature["names"])
        return found

    def records(self, batch: Any, part: str) -> Sequence[Item]:
        with self._explained(part, None):
            batch = batch if self._columns is None else batch.select(self._columns)
            names = batch.schema.names
            columns = dict(zip(names, map(self._values, names, batch.columns), strict=True))
            for name, shape in self._shapes.items():
                columns[name] = [each if each is None else np.reshape(each, shape) for each in columns[name]]
            for name in self._with_paths:
                _mark_paths(columns[name])
            columns |= {name: typed(columns[name]) for name, typed in self._media.items() if name in columns}
        if not (columns and self._types):
            return Table(columns) if columns else []
        found: list[Item] = list(Table(columns))
        for at, record in enumerate(found):
            if problem := convert(record, self._types, cells=False):
                found[at] = self._bad(f"in {part}, {problem}", None)
        return found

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
        if (wide := _WIDENED.get(str(kind))) and not column.null_count:
            return column.to_numpy(zero_copy_only=False).astype(wide, copy=False)
        if kinds.is_string(kind) or kinds.is_binary(kind):
            return column.to_numpy(zero_copy_only=False).tolist()
        if name in self._as_arrays or name in self._shapes:
            return [value for chunk in getattr(column, "chunks", [column]) for value in column_as_arrays(chunk)]
        return column.to_pylist()

    def _bad(self, problem: str, offset: int | None) -> FormatError:
        where = "" if offset is None else f", offset {offset}"
        return FormatError(f"{self.file.name}{where}: {problem}", self.file.name, offset)

    @contextmanager
    def _explained(self, part: str, offset: int | None) -> Iterator[None]:
        try:
            yield
        except LoaderError:
            raise
        except (self._arrow.ArrowException, OSError, ValueError, OverflowError, IndexError) as error:
            raise self._bad(f"{part} cannot be read: {str(error).strip()}", offset) from error


def _mark_paths(value: Any) -> None:
    if type(value) is dict and value.get("bytes", b"") is None and type(value.get("path")) is str:
        value["path"] = RemotePath(value["path"])
    for inner in value.values() if type(value) is dict else value if type(value) in (list, tuple) else ():
        _mark_paths(inner)
