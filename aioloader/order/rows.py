"""The cursor of `pack`. See `cursors` for what a cursor is."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aioloader.order.cursors import Cursor
from aioloader.order.flushing import Divided, Flushed, PartsConsumed, with_flushed
from aioloader.order.ledger import Ledger


class PackedRow(NamedTuple):
    pieces: list[tuple[Divided, range]]  # of documents
    whole: list[Divided]  # the documents that end in it
    open: list[Any]  # the key of the one that goes on in the next row, if one does
    rest: tuple[str, int] | None  # that one's name, and how many of its tokens are used


class RowsDump(NamedTuple):
    """The own part of the dump of `Rows`."""

    finished: Sequence[int] | None = None  # a ledger's dump, of rows
    rest: tuple[str, int] | None = None  # of the last row that is finished in order
    gone: Mapping[str, Any] | None = None  # for each document, a ledger's dump of the tokens delivered before a flush


class Rows:
    """A key is a row's number."""

    def __init__(self, upstream: Cursor, saved: Any, flushed: Flushed | None = None) -> None:
        finished, self._rest, gone = RowsDump(*saved or ())
        self._upstream = upstream
        self._ledger = Ledger(finished)
        self._first = self._ledger.low
        self._rows: deque[PackedRow] = deque()  # from `_first` on
        self._open: list[Any] = []
        self._gone = dict(gone or {})
        self._consumed = None if flushed is None else PartsConsumed(upstream, RowsDump(*flushed.own or ()).gone)

    def note(self, row: PackedRow) -> None:
        self._rows.append(row)

    def settle(self, keys: Sequence[int]) -> None:
        self.consume(keys)
        self._ledger.add(keys)
        whole: list[Divided] = []
        while self._first < self._ledger.low and self._rows:  # A source's error may come before they are all remade.
            _, ended, self._open, self._rest = self._rows.popleft()
            whole += ended
            self._first += 1
        if self._consumed is not None:
            for document in whole:
                self._consumed.finish(document)
                self._gone.pop(document.name, None)
        if whole:
            self._upstream.settle([document.key for document in whole])

    def touch(self, keys: Sequence[int]) -> None:
        rows = list(self._rows.copy())[: max(0, max(keys, default=-1) + 1 - self._first)]
        touched = [key for row in rows for key in (*(each.key for each in row.whole), *row.open)]
        self._upstream.touch(touched + self._open)

    def consume(self, keys: Sequence[int]) -> None:
        if self._consumed is not None:
            for key in keys:
                for document, tokens in self._rows[key - self._first].pieces:
                    self._consumed.add(document, tokens)

    def dump(self) -> Any:
        self.touch([self._ledger.high - 1])
        finished, before = self._ledger.dump(), self._upstream.dump()
        own: Any = [finished, self._rest, dict(self._gone)] if self._gone else finished and [finished, self._rest]
        dump = [own, before] if own or before else None
        return dump if self._consumed is None else with_flushed(dump, list(RowsDump(gone=self._consumed.dump())))
