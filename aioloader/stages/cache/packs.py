"""Many entries in one file, so that none needs a file of its own.

A pack is a table of slots, and then the entries. Only the process that made it writes to it: first an entry, then the
slot that says where that is. So nobody takes a lock or waits, on NFS too, which rules out SQLite and LMDB. Slots and
entries have checksums, so whatever a kill or a crash has left unfinished is a miss. Each process gathers the slots in
an `Index` of its own. To `storage/cache.py` a pack is one entry, which counts, ages and is removed as a whole.
"""

import os
import re
import secrets
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from aioloader.storage.cache import Cache, touch
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.codec import Bytes

Buffer: TypeAlias = NDArray[np.uint8]

_BYTE = np.dtype(np.uint8)
_SLOT = struct.Struct("<QQQII")
# In a file, `pack` is the slot's checksum.
_SLOTS = np.dtype([("key", "<u8"), ("time", "<u8"), ("length", "<u8"), ("start", "<u4"), ("pack", "<u4")])
_CHECKSUM = struct.Struct("<Q")  # It follows each entry.
_PRIME = 2**32 - 5
_LARGEST_PACK = 256 << 20
_FEWEST_PACKS = 32  # in a full cache, so that an eviction loses little
_FEWEST_SLOTS, _MOST_SLOTS = 64, 1 << 16
_MOST_SPARE = 1 << 20  # bytes that a pack reserves ahead
_MOST_IDLE = 32 << 20  # bytes of memory that wait for the next hits
_TOUCH_SECONDS = 1  # To mark a pack as used is a write, and on NFS a request.
_REFRESH_SHARE = 50  # Looking for what others have written may take one part in this many of the time.


class Slot(NamedTuple):
    key: int
    time: int  # Of several entries for a key, the latest counts.
    length: int
    start: int
    pack: int


def _slot_checksum(key: Any, written: Any, length: Any, start: Any) -> Any:
    """Of numbers or of arrays. It is never zero, as that of an unused slot is."""
    return (key ^ written ^ length ^ start) % _PRIME + 1


def _hashes(name: str) -> tuple[int, int]:
    """The key, and the seed of the entry's checksum, which tells two names with one key apart."""
    return divmod(xxh3_128_intdigest(name.encode()), 1 << 64)


class Index:
    """The latest slot for each key. Most are in a sorted array, where they take a fifth of what they do in a dict."""

    def __init__(self) -> None:
        self._recent: dict[int, Slot] = {}
        self._sorted = np.empty(0, _SLOTS)
        self._keys = np.empty(0, np.uint64)

    def get(self, key: int) -> Slot | None:
        if (slot := self._recent.get(key)) or not len(self._keys):
            return slot
        slot = Slot(*self._sorted.item(int(self._keys.searchsorted(np.uint64(key), "right")) - 1))
        return slot if slot.key == key else None

    def add(self, slots: NDArray[Any]) -> None:
        if len(self._recent) + len(slots) <= max(1024, len(self._sorted) // 8):
            for slot in map(Slot._make, slots.tolist()):
                self._recent[slot.key] = max(slot, self.get(slot.key) or slot)
        else:
            slots = np.concatenate([self._sorted, np.array([*self._recent.values()], _SLOTS), slots])
            self._sorted = slots[np.lexsort((slots["time"], slots["key"]))]
            self._keys, self._recent = self._sorted["key"].copy(), {}


@dataclass
class _Pack:
    path: str
    made: int
    slots: int
    number: int = -1
    used: int = 0  # slots, as far as this process knows
    outdated: int = 0  # how often it has made one of the entries again
    next_touch: float = 0
    end: int = 0  # of the last entry, in an own pack
    size: int = 0

    def new_slots(self) -> NDArray[Any]:
        found = [np.empty(0, _SLOTS)]
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self.used * _SLOT.size)
            while self.used < self.slots:
                data = file.read(min(self.slots - self.used, 128 << len(found)) * _SLOT.size)
                slots = np.frombuffer(data, _SLOTS, len(data) // _SLOT.size)
                good = slots["pack"] == _slot_checksum(slots["key"], slots["time"], slots["length"], slots["start"])
                found.append(slots[good])
                found[-1]["pack"] = self.number
                self.used += int(good.nonzero()[0].max(initial=-1)) + 1
                if not good[-1:].any():
                    break
        return np.concatenate(found)


class Packs:
    """The entries with one prefix. Its methods block. None raises for a fault of the disk: then there is no entry."""

    def __init__(self, cache: Cache, prefix: str) -> None:
        self.beside_files = False  # The folder also has entries of version 2, each in a file.
        self._cache = cache
        self._prefix = prefix
        self._writer = secrets.token_hex(8)
        self._of_others = re.compile(rf"(?:{cache.lease.name}-)?{prefix}\.(?!{self._writer})\w+\.(\d+)\.(\d+)\.pack3")
        self._reading = threading.Lock()  # for the index and the list of packs
        self._index = Index()
        self._packs: list[_Pack] = []
        self._others: dict[str, _Pack] = {}  # by name
        self._next_refresh: float | None = None
        self._writing = threading.Lock()
        self._open: dict[bool, _Pack] = {}  # by whether its entries last
        self._count = self._bytes = 0  # of what was written
        self._mostly_outdated: set[str] = set()
        self._buffers = BufferPool(_MOST_IDLE)

    def expire(self) -> None:
        """Before an epoch, whose first lookup then sees all that others have written."""
        self._next_refresh = None

    def close(self) -> None:
        self._buffers.close()

    def get(self, name: str) -> Buffer | None:
        """In memory of its own."""
        key, seed = _hashes(name)
        self._cache.eviction.looked_up()
        with self._reading:
            slot, due = self._index.get(key), self._next_refresh
            if due is None:
                for pack in self._packs:
                    pack.next_touch = 0  # An epoch may be shorter than the wait.
            if due is None or (slot is None and time.monotonic() >= due):
                self._refresh()
                slot = self._index.get(key)
        return None if slot is None else self._read(slot, seed)

    def _read(self, slot: Slot, seed: int) -> Buffer | None:
        pack, size = self._packs[slot.pack], slot.length + _CHECKSUM.size
        data = self._buffers.array((size,), _BYTE) if self._buffers.wants(size) else np.empty(size, _BYTE)
        try:
            with open(pack.path, "rb", 0) as file:
                file.seek(slot.start)
                rest = data.data
                while rest and (count := file.readinto(rest)):
                    rest = rest[count:]
        except OSError:
            return None
        entry = data[: slot.length]
        if rest or _CHECKSUM.unpack_from(data.data, slot.length)[0] != xxh3_64_intdigest(entry.data, seed):
            return None
        self._cache.eviction.hit(pack.made)
        if (now := time.monotonic()) >= pack.next_touch:
            pack.next_touch = now + _TOUCH_SECONDS
            touch(pack.path)
        return entry

    def _refresh(self) -> None:
        began, names, first = time.monotonic(), [], not self._packs
        with suppress(OSError):
            names = os.listdir(self._cache.entries)
        self.beside_files = any(map(str.isalnum, names))
        for name in names:
            if name not in self._others and (match := self._of_others.fullmatch(name)):
                self._others[name] = _Pack(os.path.join(self._cache.entries, name), int(match[1]), int(match[2]))
                self._number(self._others[name])
        if first and any(pack.made < self._cache.eviction.started for pack in self._packs):
            self._cache.eviction.expect_hits()
        if unread := [pack.new_slots() for pack in map(self._others.get, names) if pack and pack.used < pack.slots]:
            self._index.add(np.concatenate(unread))
        self._next_refresh = began + _REFRESH_SHARE * (time.monotonic() - began)

    def _number(self, pack: _Pack) -> None:
        pack.number = len(self._packs)
        self._packs.append(pack)

    def put(self, name: str, entry: Buffer, lasts: bool) -> None:
        key, seed = _hashes(name)
        with self._reading:
            old = self._index.get(key)
        if old and (kept := self._read(old, seed)) is not None and np.array_equal(kept, entry):
            return  # The siblings of a skipped child are made again in every epoch.
        pieces = entry.data, _CHECKSUM.pack(xxh3_64_intdigest(entry.data, seed))
        written = max(time.time_ns(), old.time + 1 if old else 0)  # Another machine's clock may be ahead.
        try:
            with self._writing:
                if old:
                    # Its other entries keep the pack in use. It may go once it has cost as much as making those again.
                    (pack := self._packs[old.pack]).outdated += 1
                    if 2 * pack.outdated >= pack.used:
                        self._mostly_outdated.add(pack.path)
                slot = Slot(key, written, len(entry), 0, 0)
                while not self._write(name, slot, pieces, lasts) and self._mostly_outdated:
                    self._cache.remove(self._mostly_outdated.pop())
        except OSError as error:
            self._cache.warn(error.strerror or str(error))

    def _write(self, name: str, slot: Slot, pieces: Iterable[Bytes], lasts: bool) -> bool:
        """False if there is no room. A pack that has failed is not written to again."""
        length, largest = slot.length + _CHECKSUM.size, min(_LARGEST_PACK, self._cache.limit // _FEWEST_PACKS)
        pack = self._open.pop(lasts, None)
        if pack and pack.used < pack.slots and pack.end + length <= largest:
            with suppress(FileNotFoundError):  # It was evicted.
                return self._append(pack, name, slot, pieces, lasts)
        if _SLOT.size + length > self._cache.limit:
            raise OSError(f"it is larger than the whole cache, of {self._cache.limit:,} bytes")
        usual = _SLOT.size + max(length, self._bytes // (self._count or 1))
        slots = max(1, min(largest // usual, max(_FEWEST_SLOTS, self._count), _MOST_SLOTS))
        if self._cache.refuses(name, slots * _SLOT.size + length):
            return False
        self._cache.prepare(lasts)
        owner, made = "" if lasts else f"{self._cache.lease.name}-", time.time_ns()
        file = f"{owner}{self._prefix}.{self._writer}{self._count:x}.{made}.{slots}.pack3"
        pack = _Pack(os.path.join(self._cache.entries, file), made, slots, end=slots * _SLOT.size)
        try:
            return self._append(pack, name, slot, pieces, lasts)
        finally:
            if not pack.used:
                with suppress(OSError):
                    os.unlink(pack.path)

    def _append(self, pack: _Pack, name: str, slot: Slot, pieces: Iterable[Bytes], lasts: bool) -> bool:
        slot, end = slot._replace(start=pack.end), pack.end + slot.length + _CHECKSUM.size
        with open(pack.path, "r+b" if pack.used else "xb") as file:  # Closing it shows it to other machines.
            if end > pack.size:
                pack.size = end + min(pack.size // 8, _MOST_SPARE)
                if not self._cache.grow(name, file, pack.size):
                    file.truncate(pack.end)
                    return False
            file.seek(slot.start)
            file.writelines(pieces)
            file.seek(pack.used * _SLOT.size)
            file.write(_SLOT.pack(*slot[:4], _slot_checksum(*slot[:4])))
        with self._reading:
            if not pack.used:
                self._number(pack)
            self._index.add(np.array([slot._replace(pack=pack.number)], _SLOTS))
        self._count, self._bytes = self._count + 1, self._bytes + end - pack.end
        self._open[lasts], pack.used, pack.end = pack, pack.used + 1, end
        return True
