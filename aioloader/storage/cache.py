"""A folder of downloaded files that any number of processes share.

An entry is a line of JSON, then the bytes. It gets its name only once it is whole and on the disk, so whatever
happens to a writer, a named entry is good. Unfinished files count towards the size and age like entries.
"""

import hashlib
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from aioloader.log import log
from aioloader.storage.store import Info

_FORMAT = "aioloader-cache-1"  # the subfolder, so that nothing else in the user's folder is ever deleted
_LONGEST_HEAD = 4096
_LOCK_WAIT = 20.0
_EMPTY_TO = 0.9  # Making room reads the whole folder, so it makes some to spare.


class Cached(NamedTuple):
    """An open entry. It stays readable if it is evicted meanwhile."""

    file: BinaryIO
    start: int
    length: int
    info: Info


class Cache:
    """Its methods block. None raises for a fault of the disk: then there is just no entry."""

    def __init__(self, folder: str, limit: int) -> None:
        self.limit = limit
        self._root = Path(folder, _FORMAT)
        self._entries = self._root / "entries"
        self._warned = False

    def find(self, key: str) -> Cached | None:
        path, file = self.path(key), None
        try:
            file = path.open("rb")
            head = json.loads(file.readline(_LONGEST_HEAD))
            if os.fstat(file.fileno()).st_size == file.tell() + head["length"]:
                with suppress(OSError):  # Another user's entry can still be read.
                    os.utime(path)
                return Cached(file, file.tell(), head["length"], Info(head["size"], head["version"]))
        except (OSError, ValueError, LookupError, TypeError):
            pass
        if file is not None:
            file.close()
        return None

    def get(self, key: str, most: int | None) -> tuple[bytes, Info] | None:
        if entry := self.find(key):
            with entry.file, suppress(OSError):
                return (entry.file.read(), entry.info) if most is None or entry.length <= most else None
        return None

    def put(self, key: str, info: Info, data: bytes) -> None:
        writer = CacheWriter(self, key, info, len(data))
        writer.write(data)
        writer.publish()

    def path(self, key: str) -> Path:
        return self._entries / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:40]

    def grow(self, file: BinaryIO, size: int) -> None:
        """Makes room for an unfinished file to have `size` bytes, and gives it that size for others to count."""
        with FileLock(self._root / "lock", timeout=_LOCK_WAIT):
            counter, more = self._root / "size", size - os.fstat(file.fileno()).st_size
            used = self.limit
            with suppress(OSError, ValueError):
                used = int(counter.read_text())
            if used + more > self.limit:
                used = self._evict(more, keep=file.name)
            # Counted first, so that a kill in between leaves the count too high and never too low.
            counter.write_text(str(used + more))
            file.truncate(size)

    def _evict(self, more: int, keep: str) -> int:
        found = []
        with os.scandir(self._entries) as entries:
            for entry in entries:
                with suppress(OSError):
                    found.append(((status := entry.stat()).st_mtime_ns, status.st_size, entry.path))
        used = sum(size for _, size, _ in found)
        spare = 0 if len(found) < 100 else self.limit * (1 - _EMPTY_TO)
        target = self.limit - more - spare if used + more > self.limit else used
        for _, size, path in sorted(found):
            if used <= target:
                break
            if path != keep:
                with suppress(OSError):
                    os.unlink(path)
                    used -= size
        return used

    def warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("a file is not kept in the cache %s: %s", self._root.parent, problem)


class CacheWriter:
    """An entry being written."""

    def __init__(self, cache: Cache, key: str, info: Info, length: int | None) -> None:
        self._cache = cache
        self._path = path = cache.path(key)
        self._info = info
        self._written = self._room = 0
        self._file: BinaryIO | None = None
        self._start = len(self._head())
        if info == Info(None, None) or self._start > _LONGEST_HEAD:
            cache.warn("its server gives neither a version nor a size to check it by")
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(f"{path}.{secrets.token_hex(6)}.part", "xb")  # noqa: SIM115
            self._reserve(length or 0, length or 0)
            self._file.seek(self._start)
        except OSError as error:
            self._give_up(error)

    @property
    def alive(self) -> bool:
        return self._file is not None

    def _head(self) -> bytes:
        size, version = map(json.dumps, self._info)
        return f'{{"size": {size}, "version": {version}, "length": {self._written:20}}}\n'.encode()

    def _reserve(self, needed: int, wanted: int) -> None:
        assert self._file is not None
        if self._start + needed > self._cache.limit:
            raise OSError(f"it is larger than cache_size={self._cache.limit:,}")
        self._room = min(wanted, self._cache.limit - self._start)
        self._cache.grow(self._file, self._start + self._room)

    def write(self, piece: bytes) -> None:
        if self._file is not None:
            try:
                self._written += len(piece)
                if self._written > self._room:
                    self._reserve(self._written, self._written * 5 // 4)
                self._file.write(piece)
            except OSError as error:
                self._give_up(error)

    def publish(self) -> None:
        if self._file is not None:
            try:
                self._file.truncate(self._start + self._written)
                self._file.seek(0)
                self._file.write(self._head())
                self._file.flush()
                os.fsync(self._file.fileno())
                self._file.close()
                with suppress(FileNotFoundError):  # It was evicted meanwhile.
                    os.replace(self._file.name, self._path)
                self._file = None
            except OSError as error:
                self._give_up(error)

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(file.name)

    def _give_up(self, error: OSError) -> None:
        self._cache.warn(error.strerror or str(error))
        self.discard()
