"""Records held by column. A dict for each row costs more than parsing the row did, and `batch` would only undo it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An array is of int64, float64 or bool, and stands for the Python values that `tolist` gives.
Column: TypeAlias = list[Any] | NDArray[Any]


def _listed(column: Column) -> list[Any]:
    values: list[Any] = column if isinstance(column, list) else column.tolist()
    return values


class Table(Sequence[Any]):
    """It reads as a sequence of dicts. It has at least one column, and all are equally long."""

    __slots__ = ("columns",)

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = zip(*map(_listed, self.columns.values()), strict=True)
        return map(dict, map(zip, repeat(list(self.columns)), rows))

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            return Table({name: column[at] for name, column in self.columns.items()})
        return {name: each[at] if isinstance(each, list) else each.item(at) for name, each in self.columns.items()}

    def _layout(self) -> list[tuple[str, Any]]:
        return [(name, getattr(column, "dtype", np.dtype(object))) for name, column in self.columns.items()]


def picked(rows: Sequence[Any], indices: list[int]) -> Any:
    if type(rows) is Table:
        return Table({name: picked(each, indices) for name, each in rows.columns.items()})  # type: ignore[arg-type]
    return rows[indices] if isinstance(rows, np.ndarray) else [rows[at] for at in indices]


def joined(parts: Sequence[Any]) -> Any:
    """One part after another: a table if all are tables of one layout, and otherwise a list."""
    if not _alike(parts):
        return list(chain.from_iterable(parts))
    return Table({name: _end_to_end(columns) for name, columns in _by_name(parts)})


def interleaved(parts: Sequence[Any]) -> Any:
    """As `joined`, but the parts take turns. None is longer than one before it, or two shorter than the first."""
    if len(parts) == 1:
        return parts[0]
    if not _alike(parts):
        return _in_turns(list(map(list, parts)))
    return Table({name: _in_turns(columns) for name, columns in _by_name(parts)})


def _alike(parts: Sequence[Any]) -> bool:
    if type(parts[0]) is not Table:
        return False
    layout = parts[0]._layout()
    return all(type(part) is Table and part._layout() == layout for part in parts[1:])


def _by_name(tables: Sequence[Table]) -> Iterable[tuple[str, list[Column]]]:
    return ((name, [table.columns[name] for table in tables]) for name in tables[0].columns)


def _end_to_end(columns: list[Any]) -> Column:
    return list(chain.from_iterable(columns)) if isinstance(columns[0], list) else np.concatenate(columns)


def _in_turns(columns: list[Any]) -> Column:
    count = sum(map(len, columns))
    whole: Column = [None] * count if isinstance(columns[0], list) else np.empty(count, columns[0].dtype)
    for turn, column in enumerate(columns):
        whole[turn :: len(columns)] = column
    return whole
