"""A table's records, held by column, and the batches that are made of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.order.columns import Column, Columns, Nullable, Runs, value_at, values_of
from aioloader.tensors.buffers import tensor_of
from aioloader.tensors.collate import Collator, field_name, has_custom_types
from aioloader.tensors.jagged import jagged
from aioloader.tensors.samples import mean_size

Dtypes = Mapping[str, np.dtype[Any]]
_FLOAT, _UNSIGNED = np.dtype(np.float64), np.dtype(np.uint64)


class Record(dict[str, Any]):
    """A table's row on its way to a batch, apart from its columns. `dtypes` has those that hold numbers."""

    __slots__ = ("dtypes",)
    dtypes: Dtypes

    @classmethod
    def of(cls, fields: Any, dtypes: Dtypes) -> "Record":
        record = cls(fields)
        record.dtypes = dtypes
        return record


class Table(Columns):
    """It reads as a sequence of `Record`s, whose numbers are Python's own."""

    __slots__ = ()

    @property
    def dtypes(self) -> Dtypes:
        stored = {name: each.values if type(each) is Nullable else each for name, each in self.columns.items()}
        return {name: each.dtype for name, each in stored.items() if type(each) is np.ndarray and each.ndim == 1}

    def layout(self) -> object:
        """Joined with other numbers, these would lose their type."""
        dtypes = self.dtypes.items()
        return *self.columns, *[each for each in dtypes if each[1] == _UNSIGNED or _is_narrow_float(each[1])]

    def row(self, at: int) -> Record:
        return Record.of({name: value_at(column, at) for name, column in self.columns.items()}, self.dtypes)

    def __iter__(self) -> Iterator[Record]:
        return map(Record.of, self._pairs(), repeat(self.dtypes))

    def dicts(self) -> list[dict[str, Any]]:
        return list(map(dict, self._pairs()))

    def _pairs(self) -> Iterator[Any]:
        return map(zip, repeat(list(self.columns)), zip(*map(values_of, self.columns.values()), strict=True))


def _is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype != _FLOAT


def row_size(rows: Column) -> int:
    """About the bytes of one of them, as they are held."""
    if isinstance(rows, np.ndarray):
        return rows.nbytes // max(1, len(rows))
    if isinstance(rows, Runs):
        return rows.size * row_size(rows.base)
    return sum(map(row_size, rows.columns.values())) if isinstance(rows, Columns) else mean_size(rows)


def floats_with_nulls(values: Sequence[Any], dtype: np.dtype[Any] = _FLOAT) -> Column:
    valid = np.array([value is not None for value in values], bool)
    return np.array(values, dtype) if valid.all() else Nullable.of(np.array(values, dtype), valid)


class Windows(Runs):
    """Each is its samples, collated."""

    __slots__ = ()

    def row(self, at: int) -> Any:
        samples = self.run(at)
        return collator_for(samples)(None, "its sample {}".format, " of a window").batch(samples)


def collator_for(samples: Sequence[Any]) -> type[Collator]:
    return TableCollator if isinstance(samples, Columns) or type(samples[0]) is Record else Collator


class TableCollator(Collator):
    """The batch is the same whether its records have stayed in columns or not."""

    def batch(self, samples: Sequence[Any]) -> Any:
        if has_custom_types():
            samples = list(samples)
        return self._field(samples, "") if isinstance(samples, Columns) else super().batch(samples)

    def _field(self, values: Any, path: str) -> Any:
        if type(values) is np.ndarray:
            return self._array(values, _batch_dtype(values))
        if type(values) is Table:
            return {name: self._field(column, f"{path}[{name!r}]") for name, column in values.columns.items()}
        if type(values) is Nullable:
            stored = values.values
            if values.valid.all() or (type(stored) is np.ndarray and stored.dtype.kind == "f" and stored.ndim == 1):
                return self._field(stored, path)
            if type(stored) is np.ndarray:
                self._null(path, int(values.valid.argmin()))
        if type(values) is Windows and type(values.base) is Table:
            return self._windows(values, path)
        return self._listed(list(values) if isinstance(values, Columns) else values, path)

    def _array(self, values: NDArray[Any], dtype: np.dtype[Any]) -> torch.Tensor:
        is_own = values.flags.owndata and values.flags.writeable and values.dtype == dtype
        if is_own or self._pool is None or not self._pool.wants(values.size * dtype.itemsize):
            return torch.from_numpy(values.astype(dtype, copy=not is_own))
        out = self._pool.array(values.shape, dtype)
        out[:] = values
        return tensor_of(out)

    def _listed(self, values: Sequence[Any], path: str) -> Any:
        if type(values[0]) is str:
            return values
        kinds = set(map(type, values))
        if Record in kinds:
            return self._records(values, path) if len(kinds) == 1 else super()._field(list(map(_plain, values)), path)
        if type(None) in kinds and float in kinds and kinds <= {type(None), float, int}:
            values = [np.nan if value is None else value for value in values]
        elif type(None) in kinds and not kinds.isdisjoint((int, bool, np.ndarray)):
            self._null(path, [value is None for value in values].index(True))
        elif kinds == {int} and max(values) >= 2**63:
            with suppress(OverflowError):
                return torch.from_numpy(np.array(values, _UNSIGNED) if min(values) >= 0 else np.array(values, np.int64))
        elif np.ndarray in kinds and kinds <= {np.ndarray, list} and (nested := jagged(values)) is not None:
            return nested
        return super()._field(values, path)

    def _records(self, records: Sequence[Record], path: str) -> Any:
        first, *others = {id(record.dtypes): record.dtypes for record in records}.values()
        names = records[0].keys()
        if has_custom_types() or not names or any(record.keys() != names for record in records):
            return super()._field(list(map(_plain, records)), path)
        batch = {}
        for name in names:
            values: Any = [record[name] for record in records]
            if (dtype := first.get(name)) is not None and all(other.get(name, object) == dtype for other in others):
                if dtype.kind != "f" and None in values:
                    self._null(f"{path}[{name!r}]", values.index(None))
                values = np.array(values, dtype)
            batch[name] = self._field(values, f"{path}[{name!r}]")
        return batch

    def _windows(self, windows: Windows, path: str) -> Any:
        """Numbers are copied once, from the table to the batch."""
        batch = {}
        for name, column in windows.base.columns.items():
            if type(column) is Nullable and type(column.values) is np.ndarray and column.values.dtype.kind == "f":
                column = column.values if column.values.ndim == 1 else column
            if type(column) is np.ndarray:
                batch[name] = self._array(windows.gathered(column), _batch_dtype(column))
            else:
                batch |= self._listed(list(windows.over(Table({name: column}))), path)
        return batch

    def _null(self, path: str, position: int) -> NoReturn:
        self._fail(
            f"{field_name(path)} is null in {self._describe(position)}",
            "Only a float can be NaN: leave such rows out with read(filters=) or filter(), or convert the column, as "
            "with read(types={name: float}).",
        )


def _batch_dtype(column: NDArray[Any]) -> np.dtype[Any]:
    widens = column.ndim == 1 and column.dtype.kind in "iu" and column.dtype != _UNSIGNED
    return np.dtype(np.int64) if widens else column.dtype


def _plain(value: Any) -> Any:
    return dict(value) if type(value) is Record else value
