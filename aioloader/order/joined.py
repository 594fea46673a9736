"""The cursors of `mix` and `pack`. See `cursors` for what a cursor is."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioloader.order.cursors import Cursor
from aioloader.order.ledger import Ledger


class MixedDump(NamedTuple):
    finished: Sequence[int] | None  # a ledger's dump, of draws
    sources: list[Any]  # each one's dump


class Mixed:
    """A key is (draw, source, that source's key)."""

    def __init__(self, sources: Sequence[Cursor], finished: Sequence[int] | None) -> None:
        self._sources = sources
        self._ledger = Ledger(finished)

    def _by_source(self, keys: Sequence[tuple[int, int, Any]]) -> Iterator[tuple[Cursor, list[Any]]]:
        found: dict[int, list[Any]] = {}
        for _, source, key in keys:
            found.setdefault(source, []).append(key)
        return ((self._sources[source], inner) for source, inner in found.items())

    def settle(self, keys: Sequence[tuple[int, int, Any]]) -> None:
        self._ledger.add([draw for draw, _, _ in keys])
        for cursor, inner in self._by_source(keys):
            cursor.settle(inner)

    def touch(self, keys: Sequence[tuple[int, int, Any]]) -> None:
        for cursor, inner in self._by_source(keys):
            cursor.touch(inner)

    def dump(self) -> Any:
        dumps = [source.dump() for source in self._sources]
        return list(MixedDump(self._ledger.dump(), dumps)) if any(dumps) else None


class PackedRow(NamedTuple):
    whole: list[Any]  # the keys of the documents that end in it
    open: list[Any]  # and of the one that goes on in the next row, if one does
    rest: tuple[str, int] | None  # that one's name, and how many of its tokens are used


class RowsDump(NamedTuple):
    """The own part of the dump of `Rows`."""

    finished: Sequence[int] | None = None  # a ledger's dump, of rows
    rest: tuple[str, int] | None = None  # of the last row that is finished in order


class Rows:
    """A key is a row's number."""

    def __init__(self, upstream: Cursor, saved: Any) -> None:
        finished, self._rest = RowsDump(*saved or ())
        self._upstream = upstream
        self._ledger = Ledger(finished)
        self._first = self._ledger.low
        self._rows: deque[PackedRow] = deque()  # from `_first` on
        self._open: list[Any] = []

    def note(self, row: PackedRow) -> None:
        self._rows.append(row)

    def settle(self, keys: Sequence[int]) -> None:
        self._ledger.add(keys)
        whole: list[Any] = []
        while self._first < self._ledger.low:
            ended, self._open, self._rest = self._rows.popleft()
            whole += ended
            self._first += 1
        if whole:
            self._upstream.settle(whole)

    def touch(self, keys: Sequence[int]) -> None:
        rows = list(self._rows.copy())[: max(0, max(keys, default=-1) + 1 - self._first)]
        self._upstream.touch([key for row in rows for key in (*row.whole, *row.open)] + self._open)

    def dump(self) -> Any:
        self.touch([self._ledger.high - 1])
        finished, before = self._ledger.dump(), self._upstream.dump()
        return [finished and list(RowsDump(finished, self._rest)), before] if finished or before else None
