"""Any record of a collection by its number."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from aioloader.errors import FormatError
from aioloader.formats.base import Item, Mark
from aioloader.formats.parquet import Parquet
from aioloader.formats.registry import PARQUET, PARSERS
from aioloader.sources.files.collection import Collection, for_each
from aioloader.sources.files.sidecar import Index, own_index, read_sidecar, stale
from aioloader.storage.access import Access, temporary_access
from aioloader.storage.file import File
from aioloader.storage.store import Info


class Contents(NamedTuple):
    """What is known of one file before it is read."""

    info: Info
    length: int
    offsets: Index | None  # None for Parquet
    has_sidecar: bool = False


def contents_of(access: Access, collection: Collection, number: int) -> Contents:
    format, options = collection.formats[number], collection.options
    with closing(File(access, collection.files[number].location)) as file:
        if format == PARQUET:
            return Contents(file.stat(), sum(Parquet(file.name, file.range, file.size(), options).counts), None)
        own = own_index(file, format)
        index = read_sidecar(access, file, format, options) if own is None else own
        return Contents(file.stat(), len(index), index, own is None)


def survey(collection: Collection) -> list[Contents]:
    # Without the cache, which would fetch whole files for the sake of their ends.
    with temporary_access(collection.settings.without_cache()) as access:
        return for_each(lambda number: contents_of(access, collection, number), range(len(collection.files)))


class _Open:
    def __init__(self, file: File) -> None:
        self.file = file
        self.users = 0
        self.lock = threading.Lock()
        self.table: Parquet | None = None
        self.firsts: list[int] = []  # the first row of each row group


class RecordDataset:
    """A dataset for many threads. It keeps `most_open` files open, and `room` bytes of decoded row groups."""

    def __init__(
        self, access: Access, collection: Collection, contents: Sequence[Contents], *, most_open: int, room: int
    ) -> None:
        self._access = access
        self._collection = collection
        self._contents = contents
        self._firsts = [0, *accumulate(each.length for each in contents)]
        self._most_open = most_open
        self._room = room
        self._lock = threading.Lock()
        self._open: OrderedDict[int, _Open] = OrderedDict()
        self._groups: OrderedDict[tuple[int, int], tuple[list[Any], list[int], int]] = OrderedDict()
        self._held = 0

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self._firsts, index) - 1
        at, offsets = index - self._firsts[number], self._contents[number].offsets
        with self._using(number) as opened:
            item = self._row(number, opened, at) if offsets is None else self._parse(number, opened.file, offsets, at)
        if isinstance(item, FormatError):
            raise item
        return item

    def close(self) -> None:
        with self._lock:
            self._most_open = 0
            self._groups.clear()
            self._trim()

    @contextmanager
    def _using(self, number: int) -> Iterator[_Open]:
        with self._lock:
            if number not in self._open:
                location = self._collection.files[number].location
                self._open[number] = _Open(File(self._access, location, self._contents[number].info))
            opened = self._open[number]
            self._open.move_to_end(number)
            opened.users += 1
        try:
            yield opened
        finally:
            with self._lock:
                opened.users -= 1
                self._trim()

    def _trim(self) -> None:
        if (too_many := len(self._open) - self._most_open) > 0:
            for number in [number for number, each in self._open.items() if not each.users][:too_many]:
                self._open.pop(number).file.close()

    def _parse(self, number: int, file: File, index: Index, at: int) -> Item:
        start, stop = index.bounds[at : at + 2].tolist()
        kind = PARSERS[self._collection.formats[number]]
        parser = kind(file.name, self._collection.options, Mark(start, None, index.context))
        items = parser.feed(file.range(start, stop))
        if not parser.broken:
            items = [*items, *parser.finish(whole=False)]
        if len(items) == 1:
            return items[0]
        damaged = FormatError(f"{file.name}, offset {start}: its index does not fit its records", file.name, start)
        return stale(file.name) if self._contents[number].has_sidecar else damaged

    def _row(self, number: int, opened: _Open, row: int) -> Item:
        with opened.lock:
            if opened.table is None:
                opened.table = Parquet(
                    opened.file.name, opened.file.range, opened.file.size(), self._collection.options
                )
                opened.firsts = [0, *accumulate(opened.table.counts)]
            group = bisect_right(opened.firsts, row) - 1
            batches, firsts, _ = self._group(number, group, opened.table)
        row -= opened.firsts[group]
        at = bisect_right(firsts, row) - 1
        return opened.table.records(batches[at].slice(row - firsts[at], 1), group)[0]

    def _group(self, number: int, group: int, table: Parquet) -> tuple[list[Any], list[int], int]:
        with self._lock:
            if (number, group) in self._groups:
                self._groups.move_to_end((number, group))
                return self._groups[number, group]
        batches = table.all_batches(group, self._room)
        found = (batches, [0, *accumulate(map(len, batches))], sum(batch.nbytes for batch in batches))
        with self._lock:
            self._groups[number, group] = found
            self._held += found[2]
            while self._held > self._room and len(self._groups) > 1:
                self._held -= self._groups.popitem(last=False)[1][2]
        return found
