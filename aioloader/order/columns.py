"""Sequences that are held by column, and the three ways to rearrange any sequence without an object for each row."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An array of one dimension stands for the Python values that `tolist` gives.
Column: TypeAlias = Sequence[Any] | NDArray[Any]
Indices: TypeAlias = Sequence[int] | NDArray[np.int64]


def values_of(column: Column) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column


def value_at(column: Column, at: int) -> Any:
    return column.item(at) if isinstance(column, np.ndarray) and column.ndim == 1 else column[at]


def repeated(value: object, count: int) -> NDArray[np.object_]:
    column = np.empty(count, object)
    column.fill(value)
    return column


def array_of(numbers: Indices) -> NDArray[np.int64]:
    return np.arange(numbers.start, numbers.stop) if type(numbers) is range else np.asarray(numbers, np.int64)


class Columns(Sequence[Any]):
    """At least one column, all equally long. It reads as a sequence of tuples, unless a subclass says otherwise."""

    __slots__ = ("_length", "columns")

    def __init__(self, columns: dict[Any, Any]) -> None:
        self.columns = columns
        self._length = len(next(iter(columns.values())))

    def row(self, at: int) -> Any:
        return tuple(value_at(column, at) for column in self.columns.values())

    def __iter__(self) -> Iterator[Any]:
        return zip(*map(values_of, self.columns.values()), strict=True)

    def like(self, columns: dict[str, Any]) -> Self:
        return type(self)(columns)

    def layout(self) -> object:
        """Only parts that agree in it are put together by column."""
        return tuple(self.columns)

    def together(self, parts: Sequence[Self], combine: Callable[[Sequence[Any]], Any]) -> Self:
        return self.like({name: combine([part.columns[name] for part in parts]) for name in self.columns})

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            return self.like({name: column[at] for name, column in self.columns.items()})
        return self.row(at)


class Nullable(Columns):
    """Values of which some stand for `missing`. Floats are NaN there."""

    __slots__ = ()
    missing: Any = None

    @classmethod
    def of(cls, values: Column, valid: NDArray[np.bool_]) -> Self:
        return cls({"values": values, "valid": valid})

    @property
    def values(self) -> Any:
        return self.columns["values"]

    @property
    def valid(self) -> Any:
        return self.columns["valid"]

    def row(self, at: int) -> Any:
        return value_at(self.values, at) if self.valid[at] else self.missing

    def __iter__(self) -> Iterator[Any]:
        return (value if valid else self.missing for value, valid in super().__iter__())


class Runs(Columns):
    """Each is `size` consecutive items of `base`, and they may overlap. A subclass says what it makes of them."""

    __slots__ = ("base", "size")

    def __init__(self, base: Any, size: int, starts: NDArray[np.int64]) -> None:
        super().__init__({"starts": starts})
        self.base, self.size = base, size

    @property
    def starts(self) -> Any:
        return self.columns["starts"]

    def run(self, at: int) -> Any:
        return self.base[(start := self.starts.item(at)) : start + self.size]

    def over(self, base: Any) -> Self:
        return type(self)(base, self.size, self.starts)

    def __iter__(self) -> Iterator[Any]:
        return map(self.row, range(len(self)))

    def like(self, columns: dict[str, Any]) -> Self:
        return type(self)(self.base, self.size, columns["starts"])

    def together(self, parts: Sequence[Self], combine: Callable[[Sequence[Any]], Any]) -> Self:
        if all(part.base is self.base for part in parts):
            return super().together(parts, combine)
        parts = [part.trimmed() for part in parts]
        firsts = accumulate((len(part.base) for part in parts), initial=0)
        starts = combine([part.starts + first for part, first in zip(parts, firsts, strict=False)])
        return type(self)(joined([part.base for part in parts]), self.size, starts)

    def trimmed(self) -> Self:
        """With little more of `base` than it uses."""
        low, high = (int(self.starts.min()), int(self.starts.max()) + self.size) if len(self) else (0, 0)
        if high - low <= (used := len(self) * self.size):
            return type(self)(self.base[low:high], self.size, self.starts - low)
        base = picked(self.base, np.add.outer(self.starts, np.arange(self.size)).ravel())
        return type(self)(base, self.size, np.arange(0, used, self.size))

    def __reduce__(self) -> tuple[Any, ...]:
        trimmed = self.trimmed()
        return type(self), (trimmed.base, self.size, trimmed.starts)


def picked(rows: Any, indices: Indices) -> Any:
    if isinstance(rows, Columns):
        indices = array_of(indices)
        return rows.like({name: picked(each, indices) for name, each in rows.columns.items()})
    if not isinstance(rows, np.ndarray):
        return list(map(rows.__getitem__, values_of(indices)))
    by_field = rows.ndim == 2 and rows.strides[0] < rows.strides[1]
    return rows.T.take(indices, 1, mode="wrap").T if by_field else rows.take(indices, 0)


def joined(parts: Sequence[Any]) -> Any:
    """One part after another. Parts that are not of one kind give a list. Consecutive ranges stay one range."""
    if (alike := _alike(parts)) is None:
        return list(chain.from_iterable(map(values_of, parts)))
    if isinstance(first := alike[0], Columns):
        return first.together(alike, joined) if len(alike) > 1 else first
    if type(first) is range:
        adjacent = all(one.stop == two.start for one, two in pairwise(parts))
        return range(first.start, parts[-1].stop) if adjacent else list(chain.from_iterable(parts))
    return np.concatenate(parts)


def interleaved(parts: Sequence[Any]) -> Any:
    """As `joined`, but the parts take turns. None is longer than one before it, or two shorter than the first."""
    if len(parts) == 1:
        return parts[0]
    first, count = alike[0] if (alike := _alike(parts)) else None, sum(map(len, parts))
    if alike and isinstance(first, Columns):
        return first.together(alike, interleaved)
    is_array = isinstance(first, np.ndarray)
    whole: Any = np.empty_like(parts[0], shape=(count, *parts[0].shape[1:])) if is_array else [None] * count
    for turn, part in enumerate(parts):
        whole[turn :: len(parts)] = part if is_array else values_of(part)
    return whole


def _alike(parts: Sequence[Any]) -> Sequence[Any] | None:
    """The parts, if they are of one kind that is not a list."""
    kinds = set(map(type, parts))
    if len(kinds) > 1 and Nullable in kinds:
        row = next(part.valid.shape[1:] for part in parts if type(part) is Nullable)
        return [
            part if type(part) is Nullable else Nullable.of(part, np.ones((len(part), *row), bool)) for part in parts
        ]
    kind = kinds.pop() if len(kinds) == 1 else list
    if kind is np.ndarray:
        return parts if len({(part.dtype, part.shape[1:]) for part in parts}) == 1 else None
    is_alike = kind is range or (issubclass(kind, Columns) and len({part.layout() for part in parts}) == 1)
    return parts if is_alike else None
