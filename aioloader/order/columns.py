"""Sequences that are held by column, and the three ways to rearrange any sequence without an object for each row."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An array of one dimension stands for the Python values that `tolist` gives.
Column: TypeAlias = Sequence[Any] | NDArray[Any]
Indices: TypeAlias = Sequence[int] | NDArray[np.int64]


def values_of(column: Column) -> Sequence[Any]:
    return column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column  # type: ignore[return-value]


def value_at(column: Column, at: int) -> Any:
    return column.item(at) if isinstance(column, np.ndarray) and column.ndim == 1 else column[at]


def repeated(value: object, count: int) -> NDArray[np.object_]:
    column = np.empty(count, object)
    column.fill(value)
    return column


class Columns(Sequence[Any]):
    """At least one column, all equally long. A subclass says what a row is, in `row` and `__iter__`."""

    __slots__ = ("_length", "columns")

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns
        self._length = len(next(iter(columns.values())))

    def row(self, at: int) -> Any:
        raise NotImplementedError

    def like(self, columns: dict[str, Column]) -> Self:
        return type(self)(columns)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            return self.like({name: column[at] for name, column in self.columns.items()})
        return self.row(at)


def picked(rows: Any, indices: Indices) -> Any:
    if isinstance(rows, Columns):
        indices = np.asarray(indices, np.int64)
        return rows.like({name: picked(each, indices) for name, each in rows.columns.items()})
    return rows.take(indices, 0) if isinstance(rows, np.ndarray) else list(map(rows.__getitem__, values_of(indices)))


def joined(parts: Sequence[Any]) -> Any:
    """One part after another. Parts that are not of one kind give a list. Consecutive ranges stay one range."""
    if not _alike(parts):
        return list(chain.from_iterable(map(values_of, parts)))
    if isinstance(parts[0], Columns):
        return parts[0].like({name: joined(columns) for name, columns in _by_name(parts)})
    if type(parts[0]) is range:
        adjacent = all(one.stop == two.start for one, two in pairwise(parts))
        return range(parts[0].start, parts[-1].stop) if adjacent else list(chain.from_iterable(parts))
    return np.concatenate(parts)


def interleaved(parts: Sequence[Any]) -> Any:
    """As `joined`, but the parts take turns. None is longer than one before it, or two shorter than the first."""
    first, count = parts[0], sum(map(len, parts))
    if len(parts) == 1:
        return first
    if isinstance(first, Columns) and _alike(parts):
        return first.like({name: interleaved(columns) for name, columns in _by_name(parts)})
    is_array = isinstance(first, np.ndarray) and _alike(parts)
    whole: Any = np.empty((count, *first.shape[1:]), first.dtype) if is_array else [None] * count
    for turn, part in enumerate(parts):
        whole[turn :: len(parts)] = part if is_array else values_of(part)
    return whole


def _alike(parts: Sequence[Any]) -> bool:
    kind = type(parts[0]) if parts else list
    if kind is list or any(type(part) is not kind for part in parts):
        return False
    if kind is np.ndarray:
        return len({(part.dtype, part.shape[1:]) for part in parts}) == 1
    return kind is range or (issubclass(kind, Columns) and len({tuple(part.columns) for part in parts}) == 1)


def _by_name(parts: Sequence[Columns]) -> Iterable[tuple[str, list[Column]]]:
    return ((name, [part.columns[name] for part in parts]) for name in parts[0].columns)
