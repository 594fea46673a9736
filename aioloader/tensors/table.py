"""Records held by column. A dict for each row costs more than parsing the row did, and `batch` would only undo it."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from aioloader.order.columns import Columns, value_at, values_of


class Table(Columns):
    """It reads as a sequence of dicts. A column is a list, or an array of int64, float64 or bool."""

    __slots__ = ()

    def row(self, at: int) -> dict[str, Any]:
        return {name: value_at(column, at) for name, column in self.columns.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = zip(*map(values_of, self.columns.values()), strict=True)
        return map(dict, map(zip, repeat(list(self.columns)), rows))
