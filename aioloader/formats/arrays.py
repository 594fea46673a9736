"""`read(arrays=True)`: lists of numbers as NumPy arrays, so that they batch with a row for each sample."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.formats.base import Item
from aioloader.tensors.table import Table

_EXACT_UP_TO = 2**53


def with_arrays(items: Sequence[Item]) -> Sequence[Item]:
    """For records whose file does not state their types."""
    if type(items) is Table:
        columns = items.columns.items()
        return Table({name: list(map(as_arrays, each)) if type(each) is list else each for name, each in columns})
    return list(map(as_arrays, items))


def as_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: as_arrays(item) for key, item in value.items()}
    if type(value) is not list:
        return value
    first: Any = value
    while type(first) is list and first:
        first = first[0]
    if type(first) in (int, float, bool):
        with suppress(ValueError):  # ragged
            array = np.array(value)
            if array.dtype.kind in "biu" or (array.dtype.kind == "f" and not _is_rounded(array, value)):
                return array
    return list(map(as_arrays, value))


def _is_rounded(array: NDArray[Any], value: list[Any]) -> bool:
    large = np.abs(array) >= _EXACT_UP_TO
    return bool(large.any()) and array[large].tolist() != np.array(value, object)[large].tolist()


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
