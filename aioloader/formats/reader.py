"""What every format is: a reader of one file, in order and by record number."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Sequence, Sized
from typing import Any, NamedTuple, Protocol

from aioloader.formats.base import Item, Options


class BlockCache:
    """The decoded blocks, such as row groups, last used by any thread: up to `room` bytes, and at least one."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._lock = threading.Lock()
        self._blocks: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._held = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._blocks

    def get(self, key: Hashable, load: Callable[[], tuple[Any, int]]) -> Any:
        """`load` gives the block and its size."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key][0]
        block, size = load()
        with self._lock:
            self._held += size * (key not in self._blocks)
            self._blocks[key] = block, size
            while self._held > self.room and len(self._blocks) > 1:
                _, (_, freed) = self._blocks.popitem(last=False)
                self._held -= freed
        return block


class ByteSource(Protocol):
    location: str
    name: str  # as messages show it
    path: str | None  # if it is on a local disk

    def size(self) -> int: ...
    def range(self, start: int, stop: int) -> bytes: ...
    def pieces(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]: ...


class ParsedRecords(NamedTuple):
    """Consecutive items. `bookmark` is JSON data that leads back to the first, and `extent` is about where they are."""

    items: Sequence[Item]
    bookmark: Any
    extent: tuple[int, int]
    matches: Any = None  # under a filter, an array that says for each record that was read whether it is an item


class FormatReader:
    """Its calls may block. A format that is parsed from front to back needs only a `Parser`, for `StreamingReader`."""

    key_field: str | None = None  # the field that names a record in messages
    cut_unit = "byte"  # of what `cut` returns
    fields: Sequence[str] = ()  # the columns, where the file states them before its records
    makes_arrays = False  # it applies `options.arrays` itself
    step = 1 << 20  # about how many bytes it decodes at a time, where the pieces of the file do not decide that

    def __init__(self, file: ByteSource, options: Options) -> None:
        self.file = file
        self.options = options

    def scan(self, bookmark: Any) -> Generator[ParsedRecords, None, None]:
        """From the start if `bookmark` is None. An error that reading can go on after is an item; others are raised."""
        raise NotImplementedError

    def cut(self, parts: int, low: int, high: int) -> int | None:
        """Limits `scan` to the records from about `low / parts` of the file to `high / parts`.

        Returns where they begin, or None if this file cannot be cut. The same fraction must give the same record.
        """
        return None

    def classes(self) -> dict[str, list[str]]:
        """For each column of labels, the names that its numbers stand for."""
        return {}

    def index(self) -> Sized | None:
        """What `record` needs to know, with one entry a record. Only a `StreamingReader` gives None, for a sidecar."""
        raise NotImplementedError

    def record(self, number: int, index: Any, cache: BlockCache) -> Item:
        """Several threads call it at once. `cache` can keep what was decoded for the sake of one record."""
        raise NotImplementedError
