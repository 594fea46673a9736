"""Any record of a collection by its number."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from aioloader.errors import FormatError
from aioloader.executors import limits
from aioloader.formats.cache import BlockCache
from aioloader.formats.reader import FormatReader
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.sidecar import read_sidecar
from aioloader.sources.files.threads import for_each
from aioloader.storage.access import Access, temporary_access
from aioloader.storage.file import File
from aioloader.storage.store import Info


class FileIndex(NamedTuple):
    info: Info
    records: Sized


def load_indexes(collection: Collection) -> list[FileIndex]:
    def load(number: int) -> FileIndex:
        with closing(File(access, collection.files[number].location)) as file:
            if (index := collection.reader(number, file).index()) is None:
                index = read_sidecar(access, file, collection.formats[number], collection.options)
            return FileIndex(file.stat(), index)

    # Without the cache, which would fetch whole files for the sake of their ends.
    with temporary_access(collection.settings.without_cache()) as access:
        return for_each(load, range(len(collection.files)))


@dataclass
class _SharedFile:
    file: File
    users: int = 0
    reader: FormatReader | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class RecordDataset:
    """A dataset for many threads. Open files, and `room` bytes of decoded blocks, last from one epoch to the next."""

    def __init__(self, access: Access, collection: Collection, indexes: Sequence[FileIndex], room: int) -> None:
        self._access = access
        self._collection = collection
        self._indexes = indexes
        self._firsts = [0, *accumulate(len(each.records) for each in indexes)]
        self._most_open = min(1024, limits.descriptor_limit() // 4)
        self._cache = BlockCache(room)
        self._lock = threading.Lock()
        self._open: OrderedDict[int, _SharedFile] = OrderedDict()

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self._firsts, index) - 1
        info, records = self._indexes[number]
        with self._lock:
            if number not in self._open:
                self._open[number] = _SharedFile(File(self._access, self._collection.files[number].location, info))
            shared = self._open[number]
            self._open.move_to_end(number)
            shared.users += 1
        try:
            with shared.lock:
                reader = shared.reader = shared.reader or self._collection.reader(number, shared.file)
            item = reader.record(index - self._firsts[number], records, self._cache)
        finally:
            with self._lock:
                shared.users -= 1
                self._trim()
        if isinstance(item, FormatError):
            raise item
        return self._collection.finished(number, reader, [item])[0]

    async def close(self) -> None:
        self._access.interrupt()
        with self._lock:
            self._most_open, self._cache = 0, BlockCache(0)
            self._trim()

    def _trim(self) -> None:
        if (too_many := len(self._open) - self._most_open) > 0:
            for number in [number for number, each in self._open.items() if not each.users][:too_many]:
                self._open.pop(number).file.close()
