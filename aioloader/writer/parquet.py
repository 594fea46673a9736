"""Records as Parquet.

pyarrow would find a misfit only when a whole row group is converted, and drops unknown keys without a word. So
each record's *kind* is worked out as it comes: None (not known yet), the name of an Arrow type, an Arrow type,
a list of one kind, or a dict of kinds. The schema only ever widens.
"""

import contextlib
import datetime
import decimal
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import torch

from aioloader.checks import require
from aioloader.writer.batches import JaggedRows, TupleColumns, is_arrow, rows_of
from aioloader.writer.shards import EncodedRecord, Encoder, fields_of

GROUP_BYTES = 16 << 20
GROUP_ROWS = 65_536
_MAX_DEPTH = 32  # readers refuse a schema of more than 100 levels, and a list takes two

_SMALL = "small"  # an int64 that a float64 holds exactly
_EXACT_INTEGERS = frozenset({_SMALL, "int8", "int16", "int32", "uint8", "uint16", "uint32"})
_WIDENINGS = (
    (_EXACT_INTEGERS, _SMALL),
    (_EXACT_INTEGERS | {"int64"}, "int64"),
    ({"uint8", "uint16", "uint32", "uint64"}, "uint64"),
    ({"float16", "float32"}, "float32"),
    (_EXACT_INTEGERS | {"float16", "float32", "float64"}, "float64"),
)


class ParquetEncoder(Encoder):
    def __init__(self) -> None:
        self._arrow = require("pyarrow", "tables", "Writing Parquet")
        self._parquet = require("pyarrow.parquet", "tables", "Writing Parquet")
        self._compute = require("pyarrow.compute", "tables", "Writing Parquet")
        self._kind: Any = None
        self._writer: Any = None
        self._rows: list[Any] = []  # records, and Arrow arrays of them
        self._held = self._held_rows = 0

    def encode(self, record: Any, number: int) -> EncodedRecord:
        plain, kind, size = self._examine(fields_of(record), ())
        kind = _merge(self._kind, kind, ())
        if kind != self._kind:
            self._type(kind, ())
        return EncodedRecord((plain, kind), size)

    def encode_batch(self, columns: Any, number: int) -> list[EncodedRecord]:
        if not isinstance(columns, dict):
            columns = list(map(fields_of, rows_of(columns)))
        if not len(array := self._array(columns, ())):
            return []
        own, sizes = self._measure(array, ())
        kind = _merge(self._kind, own, ())
        if kind != self._kind:
            self._stored_columns(kind)
        batch = self._arrow.RecordBatch.from_struct_array(array.cast(self._type(own, ())))
        copy = batch.serialize()  # Until here, the arrays are in the caller's memory.
        array = self._arrow.ipc.read_record_batch(copy, batch.schema).to_struct_array()
        before = np.append(0, np.broadcast_to(sizes, len(array)).cumsum())  # the size of the rows before each
        return [EncodedRecord((array, kind, before, copy), int(before[-1]), len(array))]

    def cut(self, row: EncodedRecord, room: Callable[[], tuple[int, float]]) -> Iterator[EncodedRecord]:
        if row.rows == 1:
            yield row
            return
        (array, kind, before, _), start = row.content, 0
        while start < row.rows:
            size, rows = room()
            fitting = before.searchsorted(before[start] + min(size, GROUP_BYTES - self._held), "right") - 1 - start
            stop = start + max(1, int(min(fitting, rows, GROUP_ROWS - self._held_rows)))
            yield EncodedRecord((array[start:stop], kind), int(before[stop] - before[start]), stop - start)
            start = stop

    def identity(self, row: EncodedRecord) -> bytes:
        """That of a whole batch, since one for each row would cost more than writing it."""
        if isinstance(rows := row.content[0], dict):
            return repr(rows).encode()
        return str(rows.type).encode() + hashlib.sha256(row.content[3]).digest()

    def begin(self, file: BinaryIO) -> None:
        super().begin(file)
        self._writer = None

    def accepts(self, row: EncodedRecord) -> bool:
        kind = row.content[1]
        return self._writer is None or kind == self._kind or self._type(kind, ()) == self._type(self._kind, ())

    def add(self, row: EncodedRecord) -> None:
        plain, self._kind = row.content[:2]
        self._rows.append(plain)
        self._held += row.size
        self._held_rows += row.rows
        if self._held >= GROUP_BYTES or self._held_rows >= GROUP_ROWS:
            self._flush()

    def size(self) -> int:
        return self.file.tell() + self._held

    def end(self) -> None:
        if self._rows:
            self._flush()
        self._writer.close()

    def abandon(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(Exception):  # or it would try again, noisily, when it is collected
                self._writer.close()
            self._writer.is_open = False

    def _flush(self) -> None:
        arrow, wanted, arrays = self._arrow, self._type(self._kind, ()), []
        for kind, run in groupby(self._rows, type):
            rows = list(run)
            arrays += [arrow.array(rows, self._type(self._kind, (), storage=True))] if kind is dict else rows
        table = arrow.Table.from_struct_array(arrow.chunked_array([array.cast(wanted) for array in arrays]))
        if self._writer is None:
            # The floats of vectors seldom repeat, and trying a dictionary for them doubles the time.
            floats = ("FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY")
            columns = self._stored_columns(self._kind)
            repeating = [
                each.path for each in columns if not (each.max_repetition_level and each.physical_type in floats)
            ]
            self._writer = self._parquet.ParquetWriter(self.file, table.schema, use_dictionary=repeating)
        self._writer.write_table(table)
        self._rows, self._held, self._held_rows = [], 0, 0

    def _stored_columns(self, kind: Any) -> Any:
        """Raises for a type that Arrow has and Parquet has not."""
        schema, file = self._arrow.schema(list(self._type(kind, ()))), self._arrow.BufferOutputStream()
        try:
            self._parquet.ParquetWriter(file, schema).close()
        except self._arrow.ArrowNotImplementedError as error:
            raise TypeError(f"the batch has a column that Parquet cannot hold: {error}") from None
        return self._parquet.read_metadata(self._arrow.BufferReader(file.getvalue())).schema

    def _array(self, column: Any, path: tuple[str, ...]) -> Any:
        """A column of `BatchLayout` as an Arrow array."""
        arrow = self._arrow
        if is_arrow(column):
            return column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column
        if isinstance(column, dict):
            _check_keys(column, path)
            return arrow.StructArray.from_arrays([self._array(column[key], (*path, key)) for key in column], [*column])
        if isinstance(column, JaggedRows):
            return arrow.LargeListArray.from_arrays(column.offsets, self._array(column.values, (*path, "[]")))
        if isinstance(column, TupleColumns) and _are_alike(column):
            column = torch.stack(column, 1)
        if isinstance(column, torch.Tensor):
            column = _as_numpy(column)
        if type(column) in (np.ndarray, np.memmap) and _is_numeric(column):
            array = arrow.array(np.ascontiguousarray(column, column.dtype.newbyteorder("=")).reshape(-1))
            for axis in range(column.ndim - 1, 0, -1):
                offsets = np.arange(math.prod(column.shape[:axis]) + 1) * column.shape[axis]
                array = arrow.ListArray.from_arrays(arrow.array(offsets, arrow.int32()), array)
            return array
        values = rows_of(column)
        if any(set(map(type, values)) <= {kind, type(None)} for kind in (str, bytes, float, bool)):
            return arrow.array(values)
        plain, (kind,), _ = self._examine(values, path, item=())
        return arrow.array(plain, self._type(kind, path))

    def _measure(self, array: Any, path: tuple[str, ...]) -> tuple[Any, Any]:
        """The kind of an Arrow array's values, and roughly the size of each, or of them all alike."""
        types, given = self._arrow.types, array.type
        _check_depth(path)
        if types.is_list_view(given) or types.is_large_list_view(given):  # pyarrow loses values when it casts them
            raise TypeError(f"{_name(path)} is a list view: make it a plain list first")
        if types.is_dictionary(given):
            return self._measure(array.dictionary_decode(), path)
        if types.is_struct(given):
            found = [
                self._measure(each, (*path, field.name)) for field, each in zip(given, array.flatten(), strict=True)
            ]
            kinds = {field.name: kind for field, (kind, _) in zip(given, found, strict=True)}
            if len(kinds) < len(found):
                raise ValueError(f"{_name(path)} has two fields of one name")
            return kinds, 1 + sum(size for _, size in found)
        if types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given):
            kind, sizes = self._measure(array.flatten(), (*path, "[]"))
            lengths = _lengths(array.value_lengths())
            if isinstance(sizes, int):
                return [kind], 4 + lengths * sizes
            return [kind], 4 + np.diff(np.append(0, sizes.cumsum())[np.append(0, lengths.cumsum())])
        if (name := str(given).removeprefix("large_").removesuffix("_view")) in ("string", "binary"):
            return name, 4 + _lengths(self._compute.binary_length(array.cast(name)))
        if name == "int64" and all(abs(end or 0) <= 2**53 for end in self._compute.min_max(array).as_py().values()):
            return _SMALL, 8
        if types.is_integer(given) or types.is_floating(given):
            return f"float{given.bit_width}" if types.is_floating(given) else name, given.byte_width
        return {"null": None, "bool": name}.get(name, given), 1 + array.nbytes // (len(array) or 1)

    def _examine(self, value: Any, path: tuple[str, ...], item: tuple[str, ...] = ("[]",)) -> tuple[Any, Any, int]:
        """A plain copy of the value, its kind, and roughly its size. `item` is what a list adds to the path."""
        if value is None:
            return None, None, 1
        if isinstance(value, str):
            return str.__str__(value), "string", len(value.encode()) + 4
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value), "binary", len(value) + 4
        if isinstance(value, bool):
            return value, "bool", 1
        if isinstance(value, int):
            if not -(2**63) <= value < 2**63:
                raise ValueError(f"{_name(path)} holds an integer of more than 64 bits")
            return int(value), _SMALL if abs(value) <= 2**53 else "int64", 8
        if isinstance(value, float):
            return float(value), "float64", 8
        _check_depth(path)
        if isinstance(value, Mapping):
            plain, kinds, total = {}, {}, 1
            _check_keys(value, path)
            for key, each in value.items():
                plain[key], kinds[key], size = self._examine(each, (*path, key))
                total += size
            return plain, kinds, total
        if isinstance(value, list | tuple):
            items, kind, total, inner = [], None, 4, (*path, *item)
            for each in value:
                copy, own, size = self._examine(each, inner)
                items.append(copy)
                kind = _merge(kind, own, inner)
                total += size
            return items, [kind], total
        if isinstance(value, torch.Tensor):
            value = _as_numpy(value)
        if isinstance(value, np.ndarray | np.generic):
            if _is_numeric(value):
                return value.tolist(), _array_kind(value), 4 + value.nbytes
            if value.dtype.kind in "SUO":
                return self._examine(value.tolist(), path)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
            wanted = self._arrow.decimal128(38, 18) if isinstance(value, decimal.Decimal) else None
            return value, self._arrow.scalar(value, wanted).type, 16
        name = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{_name(path)} holds a value of type {name}, which Parquet cannot: write .msgpack instead")

    def _type(self, kind: Any, path: tuple[str, ...], storage: bool = False) -> Any:
        """`storage`: without extension types, which pyarrow cannot fill from Python's values."""
        if isinstance(kind, dict):
            if not kind:
                raise ValueError(f"{_name(path)} is an empty dict, which Parquet cannot hold")
            return self._arrow.struct([(key, self._type(each, (*path, key), storage)) for key, each in kind.items()])
        if isinstance(kind, list):
            return self._arrow.list_(self._type(kind[0], (*path, "[]"), storage))
        if kind is None or isinstance(kind, str):
            return self._arrow.type_for_alias(_show(kind))
        return getattr(kind, "storage_type", kind) if storage else kind


def _check_depth(path: tuple[str, ...]) -> None:
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"{_name(path[:1])} is nested more than {_MAX_DEPTH} deep")


def _check_keys(fields: Mapping[Any, Any], path: tuple[str, ...]) -> None:
    for key in fields:
        if not isinstance(key, str):
            raise TypeError(f"{_name(path)} has the key {key!r}, and Parquet takes only text")


def _as_numpy(tensor: torch.Tensor) -> Any:
    """Parquet has no bfloat16 or float8, and float32 holds their values exactly."""
    lacking = tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype is not torch.float16
    return (tensor.float() if lacking else tensor).numpy(force=True)


def _lengths(counts: Any) -> Any:
    return (counts.fill_null(0) if counts.null_count else counts).to_numpy().astype(np.int64)


def _is_numeric(array: Any) -> bool:
    return bool(array.dtype.kind in "biuf" and array.dtype.itemsize <= 8)


def _are_alike(columns: TupleColumns) -> bool:
    return set(map(type, columns)) == {torch.Tensor} and len({(each.dtype, each.shape) for each in columns}) == 1


def _array_kind(array: Any) -> Any:
    kind: Any = array.dtype.name
    if kind == "int64" and array.min(initial=0) >= -(2**53) and array.max(initial=0) <= 2**53:
        kind = _SMALL
    for _ in range(array.ndim):
        kind = [kind]
    return kind


def _merge(known: Any, new: Any, path: tuple[str, ...]) -> Any:
    if known is None or new is None:
        return new if known is None else known
    if type(known) is type(new):
        if known == new:
            return known
        if isinstance(known, list):
            return [_merge(known[0], new[0], (*path, "[]"))]
        if isinstance(known, dict):
            return known | {key: _merge(known.get(key), kind, (*path, key)) for key, kind in new.items()}
        for members, wide in _WIDENINGS:
            if known in members and new in members:
                return wide
    raise ValueError(
        f"{_name(path)} holds {_show(new)} here but {_show(known)} before, and a Parquet column has one type. "
        "Nothing of this call was written"
    )


def _show(kind: Any) -> str:
    if isinstance(kind, dict | list):
        return f"a {type(kind).__name__}"
    return "null" if kind is None else "int64" if str(kind) == _SMALL else str(kind)


def _name(path: tuple[str, ...]) -> str:
    return f"column {'.'.join(path).replace('.[]', '[]')!r}" if path else "the record"
