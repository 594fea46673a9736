"""Finding the columns of a batch, and its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from aioloader.formats.columnar import column_as_arrays


class TupleColumns(tuple[Any, ...]):
    """A column for each position of its rows."""


@dataclass(frozen=True)
class JaggedRows:
    values: torch.Tensor
    offsets: Any

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets))


class BatchLayout:
    """A list of tensors has one for each row, or else, as `collate` makes from tuples, one for each position.

    The lengths tell which. Where they fit both, the field is what it was in earlier batches.
    """

    def __init__(self) -> None:
        self._by_position: dict[str, bool] = {}

    def columns(self, batch: Any) -> Any:
        """Dicts and `TupleColumns` of tensors on the CPU, arrays, `JaggedRows` and lists, all of one length."""
        if is_arrow(batch) and hasattr(batch, "columns"):
            if len(set(batch.column_names)) < batch.num_columns:
                raise ValueError(f"two columns of the table have one name: {batch.column_names}")
            batch = dict(zip(batch.column_names, batch.columns, strict=True))
        elif (isinstance(batch, tuple) and not _is_text(batch)) or (
            isinstance(batch, list) and any(isinstance(each, torch.Tensor) for each in batch)
        ):
            batch = TupleColumns(batch)
        (first, fitting), *others = found = list(self._lengths(batch, "batch"))
        for path, lengths in others:
            if not fitting & lengths:
                raise ValueError(f"{first} has {min(fitting)} rows, but {path} has {min(lengths)}")
            first, fitting = path if len(fitting) > 1 else first, fitting & lengths
        if len(fitting) > 1:
            raise _ambiguous(found[0][0])
        return self._column(batch, "batch", *fitting)

    def _lengths(self, value: Any, path: str) -> Iterator[tuple[str, set[int]]]:
        """For each column, the numbers of rows that it may have."""
        if isinstance(value, Mapping | TupleColumns) and len(value):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._lengths(each, f"{path}[{key!r}]")
        elif isinstance(value, list | tuple):
            yield path, set(self._readings(value, path).values())
        elif isinstance(value, torch.Tensor) and value.dim():
            yield path, {value.size(0)}
        elif (isinstance(value, np.ndarray) and value.ndim) or (is_arrow(value) and hasattr(value, "null_count")):
            yield path, {len(value)}
        else:
            raise TypeError(
                f"{path} is a {type(value).__name__} without rows: a column is a tensor, an array or a list with a "
                "value for each row, or a dict of columns"
            )

    def _readings(self, value: Any, path: str) -> dict[bool, int]:
        """The number of rows if it is by position, and if it is not."""
        if _is_text(value) or (rows := _collated_rows(value)) is None:
            return {False: len(value)}
        both, earlier = {False: len(value), True: rows}, self._by_position.get(path)
        return both if earlier is None else {earlier: both[earlier]}

    def _column(self, value: Any, path: str, rows: int) -> Any:
        if isinstance(value, Mapping):
            return {key: self._column(each, f"{path}[{key!r}]", rows) for key, each in value.items()}
        if isinstance(value, list | tuple) and not isinstance(value, TupleColumns):
            fitting = [by_position for by_position, count in self._readings(value, path).items() if count == rows]
            if rows > 1:
                if len(fitting) > 1:
                    raise _ambiguous(path)
                self._by_position[path] = fitting[0]
            if not fitting[0]:
                return list(value)
        if isinstance(value, list | tuple):
            return TupleColumns(self._column(each, f"{path}[{at}]", rows) for at, each in enumerate(value))
        if not isinstance(value, torch.Tensor):
            as_list = isinstance(value, np.ndarray) and (value.dtype.kind in "SU" or np.ma.isMaskedArray(value))
            return value.tolist() if as_list else value
        if value.is_meta or value.is_quantized or value.layout not in (torch.strided, torch.jagged):
            raise TypeError(f"{path} is a sparse, quantized or meta tensor: make it a plain one first")
        if not value.is_nested:
            return value.detach().cpu()
        jagged: Any = value
        if value.layout is torch.jagged and jagged.lengths() is None and isinstance(value.shape[1], torch.SymInt):
            return JaggedRows(value.values().detach().cpu(), jagged.offsets().long().numpy(force=True))
        return list(value.unbind())


def rows_of(column: Any) -> list[Any]:
    if isinstance(column, dict):
        return [dict(zip(column, row, strict=True)) for row in zip(*map(rows_of, column.values()), strict=True)]
    if isinstance(column, TupleColumns):
        return list(zip(*map(rows_of, column), strict=True))
    if is_arrow(column):
        return [row for chunk in getattr(column, "chunks", [column]) for row in column_as_arrays(chunk)]
    return list(column)


def is_arrow(value: Any) -> bool:
    return type(value).__module__ == "pyarrow.lib"


def _is_text(values: Any) -> bool:
    return bool(values) and all(isinstance(each, str | bytes | None) for each in values)


def _collated_rows(value: Any, text: type = tuple) -> int | None:
    """How many samples `collate` would have made it from. It gives texts in a tuple, or for a dict in a list."""
    if isinstance(value, torch.Tensor):
        return value.size(0) if value.dim() else None
    if not isinstance(value, Mapping | list | tuple):
        return None
    if isinstance(value, text) and _is_text(value):
        return len(value)
    items, inner = (value.values(), list) if isinstance(value, Mapping) else (value, tuple)
    counts = (_collated_rows(each, inner) for each in items)
    first = next(counts, None)
    return first if first and all(count == first for count in counts) else None


def _ambiguous(path: str) -> ValueError:
    return ValueError(
        f"{path} may have an item for each row, or a column for each position of a tuple. For rows, pass a stacked or "
        "nested tensor, or call write() for each. For positions, pass a dict, or stack them with dim=1"
    )
