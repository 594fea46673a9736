"""Rows of token ids by their numbers: from a memory map if the file is local, and by ranges if it is not."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioloader.errors import FetchError, FormatError
from aioloader.executors import limits
from aioloader.executors.process.memory import anonymous_file, map_file
from aioloader.formats.token_files import TokenLayout
from aioloader.storage.access import Access
from aioloader.storage.addresses import redact
from aioloader.storage.file import File, local_path
from aioloader.storage.local import cannot_read
from aioloader.storage.store import Info, changed
from aioloader.tensors.buffers import BufferPool

_MOST_PARTS = 1024  # of one system call

if sys.platform != "win32":  # `os.pwritev` needs an object for each row, which costs more than a short row's copy.
    _pwritev = ctypes.CDLL(None).pwritev
    _pwritev.restype = ctypes.c_ssize_t
    _pwritev.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)


class TokenFile(NamedTuple):
    location: str
    info: Info
    layout: TokenLayout


def first_rows(files: Sequence[TokenFile], row_length: int) -> list[int]:
    """The number of each file's first row, and then the total."""
    return [0, *accumulate(file.layout.tokens // row_length for file in files)]


class _Copier:
    """Has the kernel copy from a map, many rows in a call. To touch a page that its file has lost would kill us."""

    def __init__(self, size: int) -> None:
        self.size = size
        if sys.platform != "win32":
            self._descriptor = anonymous_file(size)
            weakref.finalize(self, os.close, self._descriptor)
            self._memory = map_file(self._descriptor, size)

    def rows(self, table: NDArray[Any], numbers: list[int]) -> NDArray[Any] | None:
        """They are valid until the next call. None if a page could not be read."""
        if sys.platform == "win32":  # A mapped file cannot be cut short there.
            return table[numbers]
        width, size = table.strides[0], 0
        parts = np.full((len(numbers), 2), width, np.int64)  # each a `struct iovec`: an address and a length
        parts[:, 0] *= numbers
        parts[:, 0] += table.ctypes.data
        for at in range(0, len(parts), _MOST_PARTS):
            some = parts[at : at + _MOST_PARTS]
            size += _pwritev(self._descriptor, some.ctypes.data, len(some), size)
            if size != (at + len(some)) * width:
                return None
        return self._memory[:size].view(table.dtype).reshape(len(numbers), -1)


class _MappedTokens:
    def __init__(self, access: Access, file: TokenFile, path: str, row_length: int) -> None:
        self._name, self._size = redact(file.location), file.info.size
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise cannot_read(path, error) from error
        try:
            self._modified = os.fstat(self._file.fileno()).st_mtime_ns
            self._check()
            with closing(File(access, file.location, file.info)) as again:
                again.stat()  # which raises if its content is another
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except BaseException:
            self._file.close()
            raise
        dtype, start, tokens = file.layout
        self._rows = np.frombuffer(mapped, dtype, tokens - tokens % row_length, start).reshape(-1, row_length)

    def rows(self, numbers: list[int], copier: _Copier) -> NDArray[Any]:
        rows = copier.rows(self._rows, numbers)
        self._check()
        if rows is None:
            raise FetchError(f"cannot read {self._name}: its disk has failed, or memory has run out", self._name)
        return rows

    def _check(self) -> None:
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._size, self._modified):
            how = "was cut short" if status.st_size < (self._size or 0) else "changed"
            raise FormatError(f"{self._name} {how} after tokens() had opened it: build the pipeline again", self._name)

    def close(self) -> None:
        del self._rows  # and with it the map
        self._file.close()


class _RemoteTokens:
    def __init__(self, access: Access, file: TokenFile, row_length: int) -> None:
        self._file = File(access, file.location, file.info)
        self._dtype, self._start, _ = file.layout
        self._width = row_length * self._dtype.itemsize

    def rows(self, numbers: list[int], copier: _Copier) -> NDArray[Any]:
        """One request for each run of consecutive rows."""
        cuts = [0, *(at for at in range(1, len(numbers)) if numbers[at] != numbers[at - 1] + 1), len(numbers)]
        data = b"".join(
            self._file.range(self._start + numbers[a] * self._width, self._start + (numbers[b - 1] + 1) * self._width)
            for a, b in pairwise(cuts)
        )
        if len(data) != len(numbers) * self._width:
            raise changed(self._file.location)
        return np.frombuffer(data, self._dtype).reshape(len(numbers), -1)

    def close(self) -> None:
        self._file.close()


class TokenRows:
    """A dataset for many threads. Open files last from one epoch to the next, and one in use is never closed."""

    def __init__(self, access: Access, files: Sequence[TokenFile], row_length: int, spare: int) -> None:
        self._blocks = BufferPool(spare)
        self._access = access
        self._files = files
        self._row_length = row_length
        self._firsts = first_rows(files, row_length)
        self._most_open = min(1024, limits.descriptor_limit() // 8)  # A map holds a second descriptor.
        self._lock = threading.Lock()
        self._open: OrderedDict[int, _MappedTokens | _RemoteTokens] = OrderedDict()
        self._copiers: list[_Copier] = []  # that no thread is using
        self._users = [0] * len(files)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples([index])[0]

    def _samples(self, indices: list[int]) -> list[dict[str, Any]]:
        firsts = self._firsts
        places: dict[int, list[int]] = defaultdict(list)
        if (last := bisect_right(firsts, max(indices)) - 1) == bisect_right(firsts, min(indices)) - 1:
            places[last] = list(range(len(indices)))
        else:
            for at, index in enumerate(indices):
                places[bisect_right(firsts, index) - 1].append(at)
        shape, dtype = (len(indices), self._row_length), np.dtype(np.int64)
        pooled = self._blocks.wants(len(indices) * self._row_length * dtype.itemsize)
        block = self._blocks.array(shape, dtype) if pooled else np.empty(shape, dtype)
        with self._lock:
            copier = self._copiers.pop() if self._copiers else None
        copier = copier if copier and copier.size >= block.nbytes else _Copier(block.nbytes)
        for number, own in places.items():
            rows = self._rows(number, [indices[at] - firsts[number] for at in own], copier)
            block[own if len(places) > 1 else slice(None)] = rows
        with self._lock:
            self._copiers.append(copier)
            self._trim()
        return [{"input_ids": row} for row in block]

    def _rows(self, number: int, rows: list[int], copier: _Copier) -> NDArray[Any]:
        with self._lock:
            if number not in self._open:
                self._open[number] = self._opened(self._files[number])
            opened = self._open[number]
            self._open.move_to_end(number)
            self._users[number] += 1
        try:
            return opened.rows(rows, copier)
        finally:
            with self._lock:
                self._users[number] -= 1
                self._trim()

    def _opened(self, file: TokenFile) -> _MappedTokens | _RemoteTokens:
        if (path := local_path(file.location)) is None:
            return _RemoteTokens(self._access, file, self._row_length)
        return _MappedTokens(self._access, file, path, self._row_length)

    def _trim(self) -> None:
        del self._copiers[self._most_open :]
        if (too_many := len(self._open) - self._most_open) > 0:
            for number in [number for number in self._open if not self._users[number]][:too_many]:
                self._open.pop(number).close()

    async def close(self) -> None:
        self._access.interrupt()
        self._blocks.close()
        self._most_open = 0
        if self._lock.acquire(blocking=False):  # A thread that has it may be stuck on a disk, and trims afterwards.
            try:
                self._trim()
            finally:
                self._lock.release()


class ListedTokenRows(TokenRows):
    """Reads many rows in one call."""

    __getitems__ = TokenRows._samples
