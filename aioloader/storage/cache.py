"""A folder of downloads, or of the results of stages, that any number of processes share.

An entry is a line of JSON, then the bytes. It gets its name only once it is whole and on the disk, so whatever
happens to a writer, a named entry is good. A pack of results (`stages/cache/packs.py`) counts as one entry.
Unfinished files count towards the size and age like entries. An entry that nothing could check in a later run belongs
to a `Lease`, and no other lease's cache evicts it. No process waits for another, which may be suspended.
"""

import atexit
import hashlib
import json
import math
import os
import secrets
import struct
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from aioloader.errors import log
from aioloader.storage.store import Info

_CHANGE = struct.Struct("<q")
_APPEND = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_USEFUL = 1 / 16  # of the lookups
_REMEMBERED = 1 << 16
_LONGEST_HEAD = 4096
_SCAN_SHARE = 100  # Reading the whole folder may take one part in this many of the time.


class Lease:
    """Owns the entries that last for one run, whose names begin with its own. A copy in another process has that name.

    From the first `hold` until it is freed, a process has a file in `leases` and a lock beside it, which the system
    lets go of however the process ends. Entries whose lease has no locked file left are removed.
    """

    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root = root
        self.name = name or secrets.token_hex(8)
        self._lock = threading.Lock()
        self._held = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.root, self.name)

    def hold(self) -> None:
        with self._lock:
            if self._held:
                return
            prepare(self.root)
            holder = self.root / "leases" / f"{self.name}-{secrets.token_hex(8)}"
            (lock := FileLock(holder.with_suffix(".lock"), thread_local=False)).acquire(0)
            holder.touch()  # Only now does anyone else try the lock.
            atexit.register(_at_exit, weakref.finalize(self, _release, lock, os.getpid()), self.root)
            self._held = True


def prepare(root: Path) -> None:
    """Before a process writes there. A folder that the user has made keeps its mode, so that it can be shared."""
    root.parent.mkdir(0o700, parents=True, exist_ok=True)
    (root / "entries").mkdir(parents=True, exist_ok=True)
    _remove_ended(root)


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares its parent's lock.
        lock.release()


def _at_exit(release: Callable[[], object], root: Path) -> None:
    release()
    _remove_ended(root)


def _remove_ended(root: Path) -> None:
    with suppress(OSError):
        # Another process's try at a lock looks like its holder, so whoever gets a lock leaves a mark for the others.
        for holder in (holder for holder in (root / "leases").iterdir() if not holder.suffix):
            with suppress(OSError), FileLock(holder.with_suffix(".lock"), timeout=0):
                holder.with_suffix(".ended").touch()
        files = list((root / "leases").iterdir())
        marked = {file.stem for file in files if file.suffix == ".ended"}
        held = {file.name.partition("-")[0] for file in files if not file.suffix and file.name not in marked}
        if ended := {name.partition("-")[0] for name in marked} - held:
            for name in os.listdir(root / "entries"):
                if name.partition("-")[0] in ended:
                    (root / "entries" / name).unlink(missing_ok=True)
            (root / "sizes").unlink(missing_ok=True)  # The next writer counts again.
        for name in (name for name in marked if name.partition("-")[0] in ended):  # last, in case of a kill here too
            for suffix in ("", ".lock", ".ended"):
                (root / "leases" / f"{name}{suffix}").unlink(missing_ok=True)


class SizeLog:
    """How many bytes a cache holds. A change that overlaps a recount makes the count too high, and never too low.

    The file is a random id, and then changes to the count, in 8 bytes each. Processes only append to it, and each adds
    up what is new to it. A recount replaces the file, and ends with its correction and a zero.
    It is for one thread at a time.
    """

    def __init__(self, path: Path) -> None:
        self.total: int | None = None  # as it was last read. None if the file is missing or damaged
        self._path = path
        self._id = b""
        self._offset = 0
        self._recounted = False

    def read(self) -> int | None:
        return self._append(())

    def add(self, size: int) -> int | None:
        """After a file has grown, so that a recount sees either that or this."""
        return self._append((size,) if size else ())

    def subtract(self, size: int) -> None:
        """What was deleted since the last read, unless a recount may have missed it and so have taken it off too."""
        if size and self._recounted:
            self._append((-size,), self._id)

    def recount(self, count: Callable[[], int]) -> int:
        """Meanwhile the others go on from the count so far."""
        so_far = self.read()
        so_far = (count() if so_far is None else so_far) or 1  # A zero would end the recount.
        draft = self._path.with_suffix(f".{(name := secrets.token_bytes(8)).hex()}")
        try:
            draft.write_bytes(name + _CHANGE.pack(so_far))
            with suppress(PermissionError):  # Windows replaces no file that is open.
                draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        found = count()
        self._append((found - so_far, 0), name)
        return found

    def _append(self, changes: tuple[int, ...], only_to: bytes | None = None) -> int | None:
        total, self.total = self.total, None
        with suppress(FileNotFoundError), open(os.open(self._path, _APPEND), "r+b", 0) as file:
            if (name := file.read(8)) != self._id or total is None:
                self._id, self._offset, self._recounted, total = name, 8, False, 0
            if changes and only_to in (None, name):
                file.write(b"".join(map(_CHANGE.pack, changes)))
            file.seek(self._offset)
            if len(name) == 8 and not len(data := file.read()) % 8:
                new = np.frombuffer(data, "<i8").tolist()
                self._offset += len(data)
                self._recounted |= 0 in new
                self.total = total if (total := total + sum(new)) >= 0 else None
        return self.total


class EvictionPolicy:
    """Which entries a full cache may give up for a new one. Times are those of files, in nanoseconds.

    Each epoch needs every entry once, so the one that has waited longest is due soonest, and evicting the least
    recently used would lose most hits. So an entry stays unless there is a sign that nobody reads it.
    """

    def __init__(self, started: int) -> None:
        self.started = started
        self._lookups = self._inherited_hits = 0
        self._refusals: OrderedDict[int, tuple[int, int]] = OrderedDict()  # the last two times for each key

    def looked_up(self) -> None:
        self._lookups += 1

    def hit(self, last_used: int) -> None:
        self._inherited_hits += last_used < self.started

    def expect_hits(self) -> None:
        """The first few misses then do not show that the entries are of other data."""
        self._inherited_hits += 4

    def refused(self, key: str, now: int) -> None:
        self._refusals[hash(key)] = (self._refusals.pop(hash(key), (0, 0))[1], now)
        if len(self._refusals) > _REMEMBERED:
            self._refusals.popitem(last=False)

    def unused_since(self, key: str) -> int:
        """An entry that was last used before this time may make room for `key`."""
        # A whole epoch lies between one read of a key and its next but one.
        epoch_ago = self._refusals.get(hash(key), (0, 0))[0]
        of_other_data = self._inherited_hits <= _USEFUL * self._lookups
        return max(epoch_ago, self.started if of_other_data else 0)


class Cached(NamedTuple):
    """An open entry. It stays readable if it is evicted meanwhile."""

    file: BinaryIO
    start: int
    length: int
    info: Info


class Cache:
    """Its methods block. None raises for a fault of the disk: then there is just no entry."""

    def __init__(self, lease: Lease, limit: int, *, warns_when_full: bool = False) -> None:
        self.limit = limit
        self.root = lease.root
        self.lease = lease
        self._prepared = False
        self.entries = str(self.root / "entries")
        self._sizes = SizeLog(self.root / "sizes")
        self._warns_when_full = warns_when_full
        self._warned = False
        self._lock = threading.Lock()
        self.eviction = EvictionPolicy(time.time_ns())
        self._by_age: deque[tuple[int, str]] = deque()  # as the last scan found the entries
        self._scanned = self._next_scan = 0
        self._too_large: float = math.inf  # what the last write found no room for

    def find(self, key: str) -> Cached | None:
        self.eviction.looked_up()
        for lasts in (True, False):
            path, file = self.path(key, lasts), None
            try:
                file = open(path, "rb")  # noqa: SIM115
                head = json.loads(file.readline(_LONGEST_HEAD).decode())
                status = os.fstat(file.fileno())
                if status.st_size == file.tell() + head["length"] and (head["version"] or not lasts):
                    self.eviction.hit(status.st_mtime_ns)
                    touch(path)
                    return Cached(file, file.tell(), head["length"], Info(head["size"], head["version"]))
            except (OSError, ValueError, LookupError, TypeError):
                pass
            if file is not None:
                file.close()
        return None

    def remove(self, path: str) -> None:
        with self._lock, suppress(OSError):
            self._sizes.read()
            self._sizes.subtract(_delete(path))
            self._too_large = math.inf

    def get(self, key: str, most: int | None) -> tuple[bytes, Info] | None:
        if entry := self.find(key):
            with entry.file, suppress(OSError):
                return (entry.file.read(), entry.info) if most is None or entry.length <= most else None
        return None

    def put(self, key: str, info: Info, data: bytes) -> None:
        writer = CacheWriter(self, key, info, len(data))
        writer.write(data)
        writer.publish()

    def path(self, key: str, lasts: bool) -> str:
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:40]
        return f"{self.entries}{os.sep}{name}" if lasts else f"{self.entries}{os.sep}{self.lease.name}-{name}"

    def prepare(self, lasts: bool) -> None:
        """For an entry of that kind. Raises OSError."""
        if not (self._prepared and os.path.isdir(self.entries)):
            prepare(self.root)
            self._prepared = True
        if not lasts:
            self.lease.hold()

    def refuses(self, key: str, size: int) -> bool:
        """Whether it is known to have no room. That spares each miss of a full cache the making of a file."""
        if size < self._too_large or any(os.path.exists(self.path(key, lasts)) for lasts in (True, False)):
            return False
        with self._lock:
            oldest, now = self._by_age[0][0] if self._by_age else self._scanned, time.time_ns()
            if refused := now < self._next_scan and oldest >= self.eviction.unused_since(key):
                self.eviction.refused(key, now)
        return refused

    def grow(self, key: str, file: BinaryIO, size: int) -> bool:
        """Gives an unfinished file `size` bytes, for others to count. False if no room can be made for that."""
        with self._lock:
            more, used = size - os.fstat(file.fileno()).st_size, self._sizes.read()
            if used is None or used + more > self.limit:
                self._make_room(key, more, file.name)
            if fits := self._total() + more <= self.limit:
                file.truncate(size)
                self._sizes.add(more)
                if not (fits := self._total() <= self.limit):  # Another process took the room first.
                    self._sizes.subtract(more)
            self._too_large = math.inf if fits else size
            if not fits:
                self.eviction.refused(key, time.time_ns())
        if not fits and self._warns_when_full:
            self.warn(f"it has reached its size of {self.limit:,} bytes: raise size= to keep every sample")
        return fits

    def _total(self) -> int:
        return self._sizes.total or 0

    def _make_room(self, key: str, more: int, own: str) -> None:
        """Deletes what `EvictionPolicy` allows, and whatever a recount finds to be over the limit."""
        cutoff, by_age, excess = self.eviction.unused_since(key), self._by_age, 0
        if self._sizes.total is None or time.time_ns() >= self._next_scan or (not by_age and cutoff > self._scanned):
            excess = self._sizes.recount(lambda: self._scan(own)) - self.limit
        needed = self._total() + more - self.limit
        freed = sum(_delete(self.path(key, lasts)) for lasts in (True, False))  # It is outdated, or it would be a hit.
        while by_age and (freed < excess or (freed < needed and by_age[0][0] < cutoff)):
            last_used, path = by_age.popleft()
            with suppress(OSError):
                if path != own and (freed < excess or os.stat(path).st_mtime_ns == last_used):
                    freed += _delete(path)
        self._sizes.subtract(freed)

    def _scan(self, own: str) -> int:
        """The true size of the entries. It deletes what writers left unfinished before this one began."""
        self._scanned, found, used = time.time_ns(), [], 0
        paths = [self.entries + os.sep + name for name in os.listdir(self.entries)]
        listed = set(paths)
        for path in paths:
            try:
                status = os.stat(path)
            except OSError:  # Its writer may just have given it its name.
                if (named := path.rsplit(".", 2)[0]) not in listed and path.endswith(".part"):
                    paths.append(named)
                continue
            left = path.endswith(".part") and status.st_mtime_ns < self.eviction.started
            if not (left and status.st_size and path != own and _delete(path)):
                if os.path.basename(path).rpartition("-")[0] in ("", self.lease.name):
                    found.append((status.st_mtime_ns, path))
                used += status.st_size
        self._by_age.clear()
        self._by_age.extend(sorted(found))
        self._next_scan = self._scanned + _SCAN_SHARE * (time.time_ns() - self._scanned)
        return used

    def warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("a file is not kept in the cache %s: %s", self.root.parent, problem)


def touch(path: str) -> None:
    """Marks an entry as used."""
    with suppress(OSError):  # Another user's entry can still be read.
        os.utime(path)


def _delete(path: str) -> int:
    """Returns the bytes that it has freed."""
    try:
        size = os.stat(path).st_size
        os.unlink(path)
    except OSError:
        return 0
    return size


class CacheWriter:
    """An entry being written."""

    def __init__(self, cache: Cache, key: str, info: Info, length: int | None) -> None:
        self._cache = cache
        self._key = key
        lasts = bool(info.version)  # An equal size proves nothing.
        self._path = path = cache.path(key, lasts)
        self._info = info
        self._written = self._room = 0
        self._file: BinaryIO | None = None
        self._start = len(self._head())
        if self._start > _LONGEST_HEAD:
            cache.warn("the version that its server gives is too long")
            return
        if cache.refuses(key, self._start + (length or 0)):
            return
        try:
            cache.prepare(lasts)
            if not lasts:
                _delete(cache.path(key, True))  # It is outdated, and would be found first.
            self._file = open(f"{path}.{secrets.token_hex(6)}.part", "xb")  # noqa: SIM115
            self._file.seek(self._start)
            self._reserve(length or 0, length or 0)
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
            raise OSError(f"it is larger than the whole cache, of {self._cache.limit:,} bytes")
        self._room = min(wanted, self._cache.limit - self._start)
        if not self._cache.grow(self._key, self._file, self._start + self._room):
            self.discard()

    def write(self, piece: bytes) -> None:
        if self._file is not None:
            try:
                self._written += len(piece)
                if self._written > self._room:
                    self._reserve(self._written, self._written * 5 // 4)
                if self.alive:
                    self._file.write(piece)
            except OSError as error:
                self._give_up(error)

    def publish(self) -> None:
        if self._file is not None:
            try:
                if self._written < self._room:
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
