"""The members of a zip archive as a store: `zip://member::archive`. The archive is read by ranges, wherever it is."""

import asyncio
import codecs
import copy
import os
import stat
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import BinaryIO, TypeVar

from aioloader.errors import FetchError, FormatError, log
from aioloader.storage.access import Download
from aioloader.storage.addresses import first_link, redact, scheme_of
from aioloader.storage.local import cannot_read, info_of, path_of
from aioloader.storage.retries import RetryPolicy, unless_silent
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import (
    PIECE,
    BlockingCalls,
    Body,
    Entry,
    Info,
    Store,
    Transient,
    changed,
    check_size,
    final,
)
from aioloader.storage.stores import LOCAL, ZIP
from aioloader.storage.zip_layout import (
    DEFLATE,
    MEMBER_MAGIC,
    STORED,
    TAIL,
    MemberUnpacker,
    ZipDirectory,
    ZipMember,
    ZipProblem,
    member_name,
)

T = TypeVar("T")

_MOST_PAUSED = 32
_SMALL = 1 << 15  # Inflating so much takes less time than handing it to a thread.
_REPEATED = "the archive has several different members of this name: unpack it and keep the right one"
_UNDECODED = (
    "the archive does not say how this name is encoded. Pass the code page of the machine that made it, such as "
    "storage={'zip': {'encoding': 'cp437'}} for Western Europe and America, or 'cp932' for Japan"
)


class BadArchive(FetchError, FormatError):
    """An archive or a member is damaged, hostile, or of a kind that cannot be read."""


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except ZipProblem as problem:
        error = BadArchive(f"{redact(location)} {problem}", redact(location))
        error.file = error.url
        raise error from None


class ZipStore(Store):
    """An archive's directory is read once, and all that is read of the archive later must be of the same version."""

    def __init__(self, settings: FetchSettings, blocking: BlockingCalls, connections: int) -> None:
        super().__init__(settings, blocking, connections)
        self._options = {**settings.store_options, **settings.store_options.get(ZIP, {})}
        self._archives: dict[str, _Archive] = {}
        # Members whose reader has disconnected. Without these, each lost connection would start one from its top.
        self._paused: dict[str, MemberUnpacker] = {}
        if encoding := self._options.get("encoding"):
            try:
                codecs.lookup(encoding)
            except LookupError:
                raise ValueError(f"storage['zip']['encoding']={encoding!r} is unknown") from None

    def host(self, location: str) -> str:
        archive = self._split(location)[1]
        return ZIP if scheme_of(archive) in LOCAL else self.store_of(scheme_of(archive)).host(archive)

    async def stat(self, location: str, known: Info | None = None) -> Info:
        return _info((await self._member(location))[1])

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        archive, member = await self._member(location)
        check_size(location, member.size, self.settings.max_bytes)
        with _explained(location):
            member.check_readable()
        on_length(member.packed_size)
        with closing(_MemberReader(location, archive, MemberUnpacker(member))) as reader:
            return await _all_of(reader.read), _info(member)

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        archive, member = await self._member(location)
        with _explained(location):
            member.check_readable()
        stop = member.size if stop is None else min(stop, member.size)
        if start >= stop:
            return Body(_info(member), start)
        unpacker = self._paused.get(location)
        if unpacker and (unpacker.position == start or (unpacker.position < start and member.method != STORED)):
            del self._paused[location]
        elif member.method == STORED and stop - start < member.size:
            with _explained(location):
                offset = await archive.data_offset(member)
            return archive.range(offset + start, offset + stop)._replace(info=_info(member), start=start)
        else:
            # To its reader this is a server that ignores ranges, of whose file it makes a copy if it wants many.
            unpacker = MemberUnpacker(member)
        reader = _MemberReader(location, archive, unpacker)
        return Body(_info(member), unpacker.position, reader.read, partial(self._pause, location, reader, stop))

    def _pause(self, location: str, reader: "_MemberReader", stop: int) -> None:
        reader.close()
        if reader.intact and reader.unpacker.position < stop:
            self._paused[location] = reader.unpacker
            if len(self._paused) > _MOST_PAUSED:
                del self._paused[next(iter(self._paused))]
        reader.intact = False

    async def list(self, folder: str, on_page: Callable[[], None]) -> list[Entry]:
        name, where = self._split(folder)
        directory = (await self._archive(where, on_page)).directory
        problems = dict.fromkeys(directory.repeated, _REPEATED) | dict.fromkeys(directory.undecoded, _UNDECODED)
        link, prefix = first_link(folder)[0], name and f"{name}/"
        archive = folder[len(link) :]

        def entries() -> list[Entry]:
            found = [
                Entry(link + each[len(prefix) :] + archive, size, problems.get(each))
                for each, size in directory.sizes(prefix)
            ]
            for entry in found:
                if entry.location.count("::") > archive.count("::") and first_link(entry.location)[1] != archive[2:]:
                    raise final(folder, "the name of a member has `::`, and reads as a chained URL: unpack the archive")
            return found

        return await self.blocking.run(entries, f"listing {redact(folder)}")

    async def put(self, location: str, data: bytes) -> None:
        raise final(location, "nothing can be written into a zip archive")

    async def close(self) -> None:
        archives, self._archives, self._paused = self._archives, {}, {}
        for archive in archives.values():
            archive.close()
        await asyncio.gather(*(archive.loading for archive in archives.values()), return_exceptions=True)

    def _split(self, location: str) -> tuple[str, str]:
        link, archive = first_link(location)
        archive = archive or self._options.get("fo", "")
        if not archive or not isinstance(archive, str | os.PathLike):
            raise final(location, "it names no archive: write zip://member::archive.zip")
        return member_name(link.partition("://")[2]), os.fspath(archive).lstrip()

    async def _member(self, location: str) -> tuple["_Archive", ZipMember]:
        name, where = self._split(location)
        archive = await self._archive(where)
        if (member := archive.directory.member(name)) is None:
            raise final(location, "the archive has no such file", 404)
        if name in archive.directory.repeated:
            raise final(location, _REPEATED)
        return archive, member

    async def _archive(self, location: str, on_progress: Callable[[], None] | None = None) -> "_Archive":
        if (archive := self._archives.get(location)) is None:
            scheme = scheme_of(location)
            store = None if scheme in LOCAL else self.store_of(scheme)
            archive = self._archives[location] = _Archive(location, store, self, self._options.get("encoding"))
        if not archive.loading.done():
            archive.on_progress = on_progress or archive.on_progress
            await asyncio.wait([archive.loading])  # It goes on when this try runs out of time.
        if (error := archive.loading.result()) is not None:
            if self._archives.get(location) is archive and not isinstance(error, BadArchive):
                self._archives.pop(location).close()
            raise copy.copy(error) from error.__cause__  # Each sample adds its own notes to its error.
        return archive


def _info(member: ZipMember) -> Info:
    return Info(member.size, f"{member.crc:08x}")


async def _all_of(read: Callable[[], Awaitable[bytes]]) -> bytes:
    pieces = []
    while piece := await read():
        pieces.append(piece)
    return b"".join(pieces)


class _Archive:
    """One version of an archive. `loading` reads its directory, and gives the error if that fails."""

    directory: ZipDirectory

    def __init__(self, location: str, store: Store | None, owner: Store, encoding: str | None) -> None:
        self.blocking = owner.blocking
        self.on_progress: Callable[[], None] = lambda: None
        self._location = location
        self._store = store  # None for the local disk
        self._settings = owner.settings
        self._doing = f"reading {redact(location)}"
        self._info: Info | None = None
        self._copy: BinaryIO | None = None  # temporary, if its store cannot give ranges
        self._lock = threading.Lock()
        self._data_offsets: dict[int, int] = {}
        self.loading = asyncio.create_task(self._load(encoding))

    def close(self) -> None:
        self.loading.cancel()
        if self._copy is not None:
            with suppress(OSError):
                self._copy.close()

    def range(self, start: int, stop: int) -> Body:
        """Each `read` is one try."""
        assert self._info is not None
        if self._store is not None and self._copy is None:
            download = Download(self._location, start, stop, self._info)
            return Body(self._info, start, partial(download.read, self._store, lambda: None), download.close)
        position = start

        async def read() -> bytes:
            nonlocal position
            if position >= stop:
                return b""
            piece = await self._on_disk(partial(self._read_at, position, min(PIECE, stop - position)))
            position += len(piece)
            return piece

        return Body(self._info, start, read)

    async def data_offset(self, member: ZipMember) -> int:
        if member.offset not in self._data_offsets:
            with closing(self.range(member.offset, member.offset + member.header_size)) as body:
                self._data_offsets[member.offset] = member.data_offset(await _all_of(body.read))
        return self._data_offsets[member.offset]

    async def _load(self, encoding: str | None) -> Exception | None:
        try:
            with _explained(self._location):
                tail = await self._tail()
                size = self._size()
                directory = ZipDirectory(tail, size, encoding)
                # A truncated archive may end with a zip file that is stored in it.
                if directory.shift and await self._bytes(0, len(MEMBER_MAGIC)) == MEMBER_MAGIC:
                    raise ZipProblem("is truncated or damaged: its directory is not where it should be")
                tail_start = size - len(tail)
                with closing(self.range(directory.start, max(directory.start, tail_start))) as body:
                    while piece := await self._patiently(lambda _: body.read()):
                        await self.blocking.run(partial(directory.feed, piece), self._doing)
                rest = tail[max(0, directory.start - tail_start) : directory.stop - tail_start]
                await self.blocking.run(partial(directory.feed, rest), self._doing)
                await self.blocking.run(directory.finish, self._doing)
        except Exception as error:
            return error
        self.directory = directory
        return None

    def _size(self) -> int:
        assert self._info is not None
        return self._info.size or 0

    async def _tail(self) -> bytes:
        if (store := self._store) is None:
            self._info = await self._on_disk(lambda: _local_info(self._location, os.stat(self._path())))
        else:
            self._info = await self._patiently(lambda _: store.stat(self._location))
            if (size := self._info.size) is not None:
                with closing(Download(self._location, max(0, size - TAIL), size, self._info)) as download:
                    tail = await _all_of(partial(self._patiently, partial(download.read, store)))
                if not download.ignores_ranges:
                    return tail
            await self._make_copy(store)
        return await self._bytes(max(0, self._size() - TAIL), self._size())

    async def _make_copy(self, store: Store) -> None:
        log.warning("%s cannot be read by ranges, so all of it is copied to a temporary file", redact(self._location))
        file = self._copy = await self._on_disk(tempfile.TemporaryFile)
        size = 0
        with closing(Download(self._location, 0, None, self._info)) as download:
            while piece := await self._patiently(partial(download.read, store)):
                check_size(self._location, size := size + len(piece), self._settings.max_bytes)
                await self._on_disk(partial(file.write, piece))
        self._info = Info(size, None)

    async def _bytes(self, start: int, stop: int) -> bytes:
        with closing(self.range(start, stop)) as body:
            return await _all_of(partial(self._patiently, lambda _: body.read()))

    async def _patiently(self, attempt: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
        """Loading serves many callers, so it has its own timeout and retries, and goes on from the same byte."""

        async def reported(extend: Callable[[], None]) -> T:
            def progressed() -> None:
                extend()
                self.on_progress()

            found = await attempt(progressed)
            self.on_progress()
            return found

        retries = RetryPolicy(self._settings.retries, lambda _, wait: asyncio.sleep(wait))
        return await retries.run(self._location, partial(unless_silent, self._settings.timeout, reported))

    async def _on_disk(self, call: Callable[[], T]) -> T:
        try:
            return await self.blocking.run(call, self._doing)
        except FetchError:
            raise
        except (OSError, ValueError) as error:
            failure = cannot_read(redact(self._location), error)
            failure.status = 404 if isinstance(error, FileNotFoundError) else None
            raise failure from error

    def _path(self) -> str:
        return path_of(self._location) if scheme_of(self._location) else self._location

    def _read_at(self, start: int, length: int) -> bytes:
        if self._copy is not None:
            with self._lock:
                self._copy.seek(start)
                return self._copy.read(length)
        # Opened for each read, so that any number of archives need no more descriptors than there are threads.
        with open(self._path(), "rb") as file:
            file.seek(start)
            piece = file.read(length)
            if len(piece) < length or _local_info(self._location, os.fstat(file.fileno())) != self._info:
                raise changed(self._location)
        return piece


def _local_info(location: str, status: os.stat_result) -> Info:
    if not stat.S_ISREG(status.st_mode):
        raise final(location, "a zip archive must be a regular file, because it is read from its end")
    return info_of(status)


class _MemberReader:
    def __init__(self, location: str, archive: _Archive, unpacker: MemberUnpacker) -> None:
        self.unpacker = unpacker
        self.intact = True  # the unpacker has not failed, and all that it has given was passed on
        self._location = location
        self._blocking = archive.blocking
        self._source = archive.range(unpacker.offset, unpacker.member.stop)

    async def read(self) -> bytes:
        unpacker, member, piece = self.unpacker, self.unpacker.member, b""
        connected_at = unpacker.offset
        while not piece and unpacker.position < member.size:
            try:
                packed = await self._source.read() if unpacker.hungry else None
            except Transient as failure:
                if unpacker.offset == connected_at or failure.status:
                    raise
                # bzip2 gives nothing until it has a whole block, so the caller would count this as no progress.
                connected_at = unpacker.offset
                continue
            self.intact = False
            with _explained(self._location):
                if packed is not None:
                    unpacker.feed(packed)
                if member.method == STORED or (member.method == DEFLATE and member.size <= _SMALL):
                    piece = unpacker.take()
                else:
                    piece = await self._blocking.run(unpacker.take, f"unpacking {redact(self._location)}")
            self.intact = True
        return piece

    def close(self) -> None:
        self._source.close()
