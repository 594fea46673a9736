"""A table's records, held by column, and the batches that are made of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from itertools import chain, repeat
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from aioloader.order.columns import Column, Columns, Nullable, Runs, values_of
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


class Block(tuple[str, ...]):
    """The names of fields of one type. Each call of NumPy lets go of the GIL, so one for all of them is far quicker."""

    __slots__ = ()


class Table(Columns):
    """It reads as a sequence of `Record`s, whose numbers are Python's own.

    A column under a `Block` holds the numbers of all those fields, in an array of Fortran's order.
    """

    __slots__ = ("names",)

    def __init__(self, columns: dict[Any, Any], names: Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.names = tuple(names or columns)

    def like(self, columns: dict[str, Any]) -> Self:
        return type(self)(columns, self.names)

    @property
    def fields(self) -> dict[str, Any]:
        """A column for each name."""
        if self.names == tuple(self.columns):
            return self.columns
        found = dict.fromkeys(self.names)
        for key, column in self.columns.items():
            if type(key) is not Block:
                found[key] = column
            elif type(column) is Nullable:
                found.update(zip(key, map(Nullable.of, column.values.T, column.valid.T), strict=True))
            else:
                found.update(zip(key, column.T, strict=True))
        return found

    def widened(self) -> dict[str, Any]:
        """As `fields`, with the integers of each block made int64 at once."""
        return self.like({key: _widened(x) if type(key) is Block else x for key, x in self.columns.items()}).fields

    @property
    def dtypes(self) -> Dtypes:
        stored = {name: _stored(each) for name, each in self.fields.items()}
        return {name: each.dtype for name, each in stored.items() if type(each) is np.ndarray and each.ndim == 1}

    def layout(self) -> object:
        """Joined with numbers of another type, some would lose their own."""
        dtypes = [(key, getattr(_stored(column), "dtype", _FLOAT)) for key, column in self.columns.items()]
        kept = [
            (key, each) for key, each in dtypes if type(key) is Block or each == _UNSIGNED or _is_narrow_float(each)
        ]
        return self.names, *kept

    def row(self, at: int) -> Record:
        return next(iter(self[at : at + 1 or None]))  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Record]:
        return map(Record.of, self._pairs(), repeat(self.dtypes))

    def dicts(self) -> list[dict[str, Any]]:
        return list(map(dict, self._pairs()))

    def _pairs(self) -> Iterator[Any]:
        return map(zip, repeat(self.names), zip(*map(values_of, self.fields.values()), strict=True))


def _stored(column: Any) -> Any:
    return column.values if type(column) is Nullable else column


def _widened(block: Any) -> Any:
    if type(block) is Nullable:
        return Nullable.of(_widened(block.values), block.valid)
    return block.astype(_batch_dtype(block[:, 0]), copy=False)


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
            return {name: self._field(column, f"{path}[{name!r}]") for name, column in values.widened().items()}
        if type(values) is Nullable:
            if _is_complete(values) or values.valid.all():
                return self._field(values.values, path)
            if type(values.values) is np.ndarray:
                self._null(path, int(values.valid.argmin()))
        if type(values) is Windows and type(values.base) is Table:
            return self._windows(values, path)
        return self._listed(list(values) if isinstance(values, Columns) else values, path)

    def _array(self, values: NDArray[Any], dtype: np.dtype[Any]) -> torch.Tensor:
        if values.flags.owndata and values.flags.writeable and values.dtype == dtype:
            return torch.from_numpy(values)
        if self._pool is not None and self._pool.wants(values.size * dtype.itemsize):
            out = self._pool.array(values.shape, dtype)
            out[:] = values
            return tensor_of(out)
        if values.dtype != dtype:
            return torch.from_numpy(values.astype(dtype, order="C"))
        # NumPy would let go of the GIL for each column, and to get it back takes longer than the copy.
        copy = bytearray(np.ascontiguousarray(values))
        return torch.from_numpy(np.frombuffer(copy, dtype).reshape(values.shape))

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
        batch = dict.fromkeys(windows.base.names)
        for key, column in windows.base.columns.items():
            if _is_complete(column):
                runs = np.moveaxis(sliding_window_view(_stored(column), windows.size, 0), -1, 1)
                for name, own in (
                    zip(key, np.moveaxis(runs, -1, 0), strict=True) if type(key) is Block else [(key, runs)]
                ):
                    batch[name] = self._array(np.ascontiguousarray(own[windows.starts]), _batch_dtype(own[:, 0]))
        if others := [name for name, each in batch.items() if each is None]:
            fields = windows.base.fields
            batch |= {name: self._other_windows(windows.over(fields[name]), f"{path}[{name!r}]") for name in others}
        return batch

    def _other_windows(self, windows: Windows, path: str) -> Any:
        """Of one column that is not just numbers."""
        column = windows.base
        if type(column) is Table:
            return self._windows(windows, path)
        runs = list(map(windows.run, range(len(windows))))
        kinds = set(map(type, chain.from_iterable(runs))) if type(column) is list else {object}
        if kinds == {str} or all(issubclass(kind, date) for kind in kinds):  # To collate these is to transpose them.
            return list(map(tuple if kinds == {str} else list, zip(*runs, strict=True)))
        collators = (TableCollator(None, partial(self._in_window, at), self._where) for at in range(len(runs)))
        return self._listed([each._field(run, path) for each, run in zip(collators, runs, strict=True)], path)

    def _in_window(self, window: int, position: int) -> str:
        return f"sample {position} of the window that begins at {self._describe(window)}"

    def _null(self, path: str, position: int) -> NoReturn:
        self._fail(
            f"{field_name(path)} is null in {self._describe(position)}",
            "Only a float can be NaN: leave such rows out with read(filters=) or filter(), or convert the column, as "
            "with read(types={name: float}).",
        )


def _is_complete(column: Any) -> bool:
    """Whether it is an array, with NaN for any nulls."""
    stored = _stored(column)
    return type(stored) is np.ndarray and (stored is column or stored.dtype.kind == "f" or column.valid.all())


def _batch_dtype(column: NDArray[Any]) -> np.dtype[Any]:
    widens = column.ndim == 1 and column.dtype.kind in "iu" and column.dtype != _UNSIGNED
    return np.dtype(np.int64) if widens else column.dtype


def _plain(value: Any) -> Any:
    return dict(value) if type(value) is Record else value
