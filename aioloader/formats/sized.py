"""What the parsers of binary records share, where the start of each record says how long it is."""

from typing import Any

import numpy as np

from aioloader.formats.base import Item, Mark, Options, Parser
from aioloader.formats.fields import convert


class SizedParser(Parser):
    """It holds the bytes from `_offset` on, and joins them only once there are as many as `_parse` asked for."""

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._offset, _, self._context = mark or Mark()
        self._items: list[Item] = []
        self._held: list[bytes] = []
        self._missing = 0

    def mark(self) -> Mark:
        return Mark(self._offset, None, self._context)

    def feed(self, data: bytes) -> list[Item]:
        if not self.broken:
            self._held.append(data)
            self._missing -= len(data)
            if self._missing <= 0:
                self._advance(final=False)
        items, self._items = self._items, []
        return items

    def finish(self, *, whole: bool = True) -> list[Item]:
        if not self.broken and (self._context is None or any(self._held)):
            self._advance(final=True)
        if not self.broken and any(self._held):
            self._fail("the file is truncated in the middle of a record")
        if not self.broken and whole:
            self._check_end()
        items, self._items = self._items, []
        return items

    def _parse(self, data: bytes, final: bool) -> int:
        """Gives the whole records in `data`, which begins at `_offset`. Returns how long it had to be for one more."""
        raise NotImplementedError

    def _check_end(self) -> None:
        """The file has ended between two records."""

    def _advance(self, final: bool) -> None:
        data, start = b"".join(self._held), self._offset
        self._held.clear()
        self._missing = self._parse(data, final) - len(data)
        if not self.broken and (rest := data[self._offset - start :]):
            self._held.append(rest)

    def _give(self, item: Item, length: int) -> None:
        self._items.append(item)
        if self.starts is not None:
            self.starts.append(self._offset)
        self._offset += length

    def _fail(self, problem: str) -> int:
        self._give(self._break(problem, offset=self._offset), 0)
        return 0

    def _too_large(self, length: int) -> str:
        limit = self.options.limits.max_record_bytes
        return f"claims {length:,} bytes, over the limit of {limit:,}: raise max_record_bytes= if that is right"

    def _typed(self, record: dict[str, Any]) -> Item:
        """Applies `types` to the record at `_offset`. `str` decodes bytes, and `list` gives Python's own numbers."""
        for column, kind in self.options.types.items():
            value = record.get(column)
            if kind is str and isinstance(value, bytes):
                try:
                    record[column] = value.decode()
                except UnicodeError:
                    return self._bad(f"column {column!r} is not UTF-8 text, so it is not a str", offset=self._offset)
            elif kind in (list, tuple) and isinstance(value, np.ndarray):
                record[column] = value.tolist()
            elif kind in (np.array, np.asarray) and isinstance(value, list) and value and isinstance(value[0], bytes):
                record[column] = np.array(value, object)  # NumPy's own type for bytes drops the zeros at their end
        problem = convert(record, self.options.types, cells=False)
        return self._bad(problem, offset=self._offset) if problem else record
