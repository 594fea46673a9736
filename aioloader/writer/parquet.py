"""Records as Parquet.

pyarrow would find a misfit only when a whole row group is converted, and drops unknown keys without a word. So
each record's *kind* is worked out as it comes: None (not known yet), the name of an Arrow type, an Arrow type,
a list of one kind, or a dict of kinds. The schema only ever widens.
"""

import contextlib
import datetime
import decimal
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch

from aioloader.checks import require
from aioloader.writer.shards import EncodedRecord, Encoder, fields_of

GROUP_BYTES = 16 << 20
GROUP_ROWS = 65_536
_MAX_DEPTH = 32  # readers refuse a schema of more than 100 levels, and a list takes two

_SMALL = "small"  # an int64 that a float64 holds exactly
_EXACT_INTEGERS = frozenset({_SMALL, "int8", "int16", "int32", "uint8", "uint16", "uint32"})
_WIDENINGS = (
    (_EXACT_INTEGERS, _SMALL),
    (_EXACT_INTEGERS | {"int64"}, "int64"),
    (_EXACT_INTEGERS | {"float32", "float64"}, "float64"),
)


class ParquetEncoder(Encoder):
    def __init__(self) -> None:
        self._arrow = require("pyarrow", "tables", "Writing Parquet")
        self._parquet = require("pyarrow.parquet", "tables", "Writing Parquet")
        self._kind: Any = None
        self._writer: Any = None
        self._rows: list[Any] = []
        self._held = 0

    def encode(self, record: Any, number: int) -> EncodedRecord:
        plain, kind, size = self._examine(fields_of(record), ())
        kind = _merge(self._kind, kind, ())
        if kind != self._kind:
            self._type(kind, ())
        return EncodedRecord((plain, kind), size)

    def identity(self, row: EncodedRecord) -> bytes:
        return repr(row.content[0]).encode()

    def begin(self, file: BinaryIO) -> None:
        super().begin(file)
        self._writer = None

    def accepts(self, row: EncodedRecord) -> bool:
        kind = row.content[1]
        return self._writer is None or kind == self._kind or self._type(kind, ()) == self._type(self._kind, ())

    def add(self, row: EncodedRecord) -> None:
        plain, self._kind = row.content
        self._rows.append(plain)
        self._held += row.size
        if self._held >= GROUP_BYTES or len(self._rows) >= GROUP_ROWS:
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
        table = self._arrow.Table.from_pylist(self._rows, self._arrow.schema(list(self._type(self._kind, ()))))
        if self._writer is None:
            self._writer = self._parquet.ParquetWriter(self.file, table.schema)
        self._writer.write_table(table)
        self._rows, self._held = [], 0

    def _examine(self, value: Any, path: tuple[str, ...]) -> tuple[Any, Any, int]:
        """A plain copy of the value, its kind, and roughly its size."""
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
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"{_name(path[:1])} is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, Mapping):
            plain, kinds, total = {}, {}, 1
            for key, item in value.items():
                if not isinstance(key, str):
                    raise TypeError(f"{_name(path)} has the key {key!r}, and Parquet takes only text")
                plain[key], kinds[key], size = self._examine(item, (*path, key))
                total += size
            return plain, kinds, total
        if isinstance(value, list | tuple):
            items, kind, total, inner = [], None, 4, (*path, "[]")
            for item in value:
                copy, own, size = self._examine(item, inner)
                items.append(copy)
                kind = _merge(kind, own, inner)
                total += size
            return items, [kind], total
        if isinstance(value, torch.Tensor):
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy(force=True)
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
                return value.tolist(), _array_kind(value), 4 + value.nbytes
            if value.dtype.kind in "SUO":
                return self._examine(value.tolist(), path)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
            wanted = self._arrow.decimal128(38, 18) if isinstance(value, decimal.Decimal) else None
            return value, self._arrow.scalar(value, wanted).type, 16
        name = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{_name(path)} holds a value of type {name}, which Parquet cannot: write .msgpack instead")

    def _type(self, kind: Any, path: tuple[str, ...]) -> Any:
        if isinstance(kind, dict):
            if not kind:
                raise ValueError(f"{_name(path)} is an empty dict, which Parquet cannot hold")
            return self._arrow.struct([(key, self._type(each, (*path, key))) for key, each in kind.items()])
        if isinstance(kind, list):
            return self._arrow.list_(self._type(kind[0], (*path, "[]")))
        if kind is None or isinstance(kind, str):
            return self._arrow.type_for_alias(_show(kind))
        return kind


def _array_kind(array: Any) -> Any:
    kind: Any = "float32" if array.dtype.name == "float16" else array.dtype.name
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
        "This record was not written"
    )


def _show(kind: Any) -> str:
    if isinstance(kind, dict | list):
        return f"a {type(kind).__name__}"
    return "null" if kind is None else "int64" if str(kind) == _SMALL else str(kind)


def _name(path: tuple[str, ...]) -> str:
    return f"column {'.'.join(path).replace('.[]', '[]')!r}" if path else "the record"
