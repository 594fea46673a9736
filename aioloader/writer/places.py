"""The few operations that a pattern's files need, on a disk and in a bucket."""

import os
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import filelock

from aioloader.errors import FetchError
from aioloader.storage.client import Try
from aioloader.storage.file import temporary_access
from aioloader.storage.settings import FetchSettings

T = TypeVar("T")

LARGEST_IN_BUCKET = 4 << 30  # S3 copies at most 5 GiB in one request, and a shard may end a little late


class DiskPlace:
    """Raises `filelock.Timeout` if another process has the lock."""

    locked = True

    def __init__(self, folder: str, prefix: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._draft = self._folder / f"{prefix}draft"
        self._lock = filelock.FileLock(self._folder / f"{prefix}lock", thread_local=False)
        self._lock.acquire(timeout=0)

    def names(self) -> list[str]:
        return os.listdir(self._folder)

    def exists(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def read(self, name: str) -> bytes | None:
        return (self._folder / name).read_bytes() if self.exists(name) else None

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replaces the file's content in one step, unless another writer has changed it from `old`."""
        self._sync()  # the staged names must outlast a power cut if it does
        with self._draft.open("wb") as file:
            file.write(new)
            self.keep(name, file)
        self._draft.replace(self._folder / name)
        self._sync()
        return True

    def create(self, name: str) -> BinaryIO:
        return (self._folder / name).open("wb")

    def keep(self, name: str, file: BinaryIO) -> None:
        """Makes what was written to a created file outlast this machine's failure."""
        file.flush()
        os.fsync(file.fileno())

    def move(self, name: str, to: str) -> bool:
        """False if another file is in the way."""
        if self.exists(to):
            return False
        (self._folder / name).rename(self._folder / to)
        self._sync()
        return True

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()

    def _sync(self) -> None:
        if os.name == "posix":
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class BucketPlace:
    """A bucket has no lock that a killed process would give up."""

    locked = False

    def __init__(self, folder: str, settings: FetchSettings) -> None:
        self._folder = folder
        stack = ExitStack()
        self._access = stack.enter_context(temporary_access(settings))
        self.close = weakref.finalize(self, stack.close)

    def names(self) -> list[str]:
        return [entry.location.removeprefix(self._folder) for entry in self._access.list(self._folder)]

    def exists(self, name: str) -> bool:
        return self._size(name) is not None

    def read(self, name: str) -> bytes | None:
        with _unless_missing():
            location = self._folder + name
            return self._access.call(location, lambda store, attempt: store.get(location, attempt.expect))[0]
        return None

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        return bool(self._change(name, lambda store, at, _: store.swap(at, old, new)))

    def create(self, name: str) -> BinaryIO:
        return tempfile.TemporaryFile()  # It has no name, so a kill leaves nothing on the disk.

    def keep(self, name: str, file: BinaryIO) -> None:
        if file.tell() > 5 << 30:
            raise ValueError(f"a record makes a shard of {file.tell():,} bytes, which is too large for a bucket")
        self._change(name, lambda store, at, attempt: store.upload(at, file, attempt.progressed))

    def move(self, name: str, to: str) -> bool:
        # A kill between the two requests leaves the copy there already.
        if (size := self._size(to)) and self._size(name) not in (None, size):
            return False
        self._change(to, lambda store, at, _: store.copy(self._folder + name, at))
        self.delete(name)
        return True

    def delete(self, name: str) -> None:
        with _unless_missing():
            self._change(name, lambda store, at, _: store.delete(at))

    def _size(self, name: str) -> int | None:
        with _unless_missing():
            return self._access.stat(self._folder + name).size
        return None

    def _change(self, name: str, request: Callable[[Any, str, Try], Awaitable[T]]) -> T:
        location = self._folder + name
        try:
            return self._access.call(location, lambda store, attempt: request(store, location, attempt))
        except FetchError as error:
            error.args = (str(error).replace("cannot fetch", "cannot write", 1),)
            raise


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except FetchError as error:
        if error.status != 404:
            raise
