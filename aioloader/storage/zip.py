"""The members of a zip archive as a store: `zip://member::archive`. The archive is read by ranges, wherever it is."""

import asyncio
import codecs
import copy
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import BinaryIO

from aioloader.errors import FetchError, FormatError, log
from aioloader.storage.addresses import ZIP, first_link, redact
from aioloader.storage.client import Client, Try
from aioloader.storage.local import on_disk, one_piece
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import (
    PIECE,
    Body,
    Download,
    Entry,
    Info,
    Store,
    Transient,
    check_size,
    final,
    read_all,
)
from aioloader.storage.zip_format import (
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

_MOST_PAUSED = 32
_SMALL = 1 << 15  # Inflating so much takes less time than handing it to a thread.
_REPEATED = "the archive has several different members of this name: unpack it and keep the right one"
_UNDECODED = (
    "the archive does not say how this name is encoded. Pass the code page of the machine that made it, such as "
    "storage={'zip': {'encoding': 'cp437'}} for Western Europe and America, or 'cp932' for Japan"
)


class BadArchive(FetchError, FormatError):
    """An archive or a member is damaged, hostile, or of a kind that cannot be read."""


def _bad_archive(location: str, problem: ZipProblem) -> BadArchive:
    error = BadArchive(f"{redact(location)} {problem}", redact(location))
    error.file = error.url
    return error


class ZipStore(Store):
    """An archive's directory is read once, and all that is read of the archive later must be of the same version."""

    def __init__(self, client: Client, settings: FetchSettings) -> None:
        super().__init__(client, settings)
        self._client = client
        self._options = {**settings.store_options, **settings.store_options.get(ZIP, {})}
        self._archives: dict[str, _Archive] = {}
        # Members whose reader has disconnected. Without these, each lost connection would start one from its top.
        self._paused: dict[str, MemberUnpacker] = {}
        if encoding := self._options.get("encoding"):
            try:
                codecs.lookup(encoding)
            except LookupError:
                raise ValueError(f"storage['zip']['encoding']={encoding!r} is unknown") from None

    def host(self, location: str) -> str | None:
        archive = self._split(location)[1]
        return self._store_of(archive).host(archive)

    async def stat(self, location: str, known: Info | None = None) -> Info:
        return _info((await self._member(location))[1])

    async def get(self, location: str, on_length: Callable[[int], None]) -> tuple[bytes, Info]:
        archive, member = await self._member(location)
        check_size(location, member.size, self.settings.max_bytes)
        _check_readable(location, member)
        on_length(member.packed_size)
        with closing(_MemberReader(location, archive, MemberUnpacker(member), resumes=False)) as reader:
            return await read_all(location, reader.read), _info(member)

    async def open(self, location: str, start: int, stop: int | None) -> Body:
        archive, member = await self._member(location)
        _check_readable(location, member)
        stop = member.size if stop is None else min(stop, member.size)
        if start >= stop:
            return Body(_info(member), start)
        unpacker = self._paused.get(location)
        if unpacker and (unpacker.position == start or (unpacker.position < start and member.method != STORED)):
            del self._paused[location]
        elif member.method == STORED and stop - start < member.size:
            try:
                offset = await archive.data_offset(member)
            except ZipProblem as problem:
                raise _bad_archive(location, problem) from None
            download = archive.range(offset + start, offset + stop)
            return Body(_info(member), start, download.read, download.close)
        else:
            # To its reader this is a server that ignores ranges, of whose file it makes a copy if it wants many.
            unpacker = MemberUnpacker(member)
        reader = _MemberReader(location, archive, unpacker, resumes=True)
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

    async def close(self) -> None:
        archives, self._archives, self._paused = self._archives, {}, {}
        for archive in archives.values():
            archive.close()
        await asyncio.gather(*(archive.loading for archive in archives.values()), return_exceptions=True)

    def _store_of(self, archive: str) -> Store:
        return self._client.store(archive, self.settings.public_only)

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
            archive = _Archive(self._client, location, self._store_of(location), self._options.get("encoding"))
            self._archives[location] = archive
        if not archive.loading.done():
            archive.on_progress = on_progress or archive.on_progress
            await asyncio.wait([archive.loading])  # It goes on when this try runs out of time.
        if (error := archive.loading.result()) is not None:
            if self._archives.get(location) is archive and not isinstance(error, BadArchive):
                self._archives.pop(location).close()
            raise copy.copy(error) from error.__cause__  # Each sample adds its own notes to its error.
        return archive


def _check_readable(location: str, member: ZipMember) -> None:
    try:
        member.check_readable()
    except ZipProblem as problem:
        raise _bad_archive(location, problem) from None


def _info(member: ZipMember) -> Info:
    return Info(member.size, f"{member.crc:08x}")


class _Archive:
    """One version of an archive. `loading` reads its directory, and gives the error if that fails."""

    directory: ZipDirectory
    _info: Info

    def __init__(self, client: Client, location: str, store: Store, encoding: str | None) -> None:
        self._client = client
        self.blocking = store.blocking
        self.on_progress: Callable[[], None] = lambda: None
        self._location = location
        self._store = store
        self._copy: BinaryIO | None = None  # temporary, if its store cannot give ranges
        self._lock = threading.Lock()
        self._data_offsets: dict[int, int] = {}
        self.loading = asyncio.create_task(self._load(encoding))

    def close(self) -> None:
        self.loading.cancel()
        if self._copy is not None:
            with suppress(OSError):
                self._copy.close()

    def range(self, start: int, stop: int | None) -> Download:
        open_body = self._store.open if self._copy is None else self._open_copy
        return Download(open_body, self._location, start, stop, self._info)

    async def data_offset(self, member: ZipMember) -> int:
        if member.offset not in self._data_offsets:
            with closing(self.range(member.offset, member.offset + member.header_size)) as download:
                self._data_offsets[member.offset] = member.data_offset(await read_all(self._location, download.read))
        return self._data_offsets[member.offset]

    async def _load(self, encoding: str | None) -> Exception | None:
        """It serves many callers, so its requests have their own timeout and retries."""
        try:
            tail = await self._tail()
            size = self._info.size or 0
            directory, tail_start = ZipDirectory(tail, size, encoding), size - len(tail)
            # A truncated archive may end with a zip file that is stored in it.
            if directory.shift and await self._read(self.range(0, len(MEMBER_MAGIC))) == MEMBER_MAGIC:
                raise ZipProblem("is truncated or damaged: its directory is not where it should be")
            data = await self._read(self.range(directory.start, max(directory.start, tail_start)))
            data += tail[max(0, directory.start - tail_start) : directory.stop - tail_start]
            await self.blocking.run(partial(directory.parse, data), f"reading {redact(self._location)}")
        except ZipProblem as problem:
            return _bad_archive(self._location, problem)
        except Exception as error:
            return error
        self.directory = directory
        return None

    async def _tail(self) -> bytes:
        store, location = self._store, self._location
        self._info = await self._client.call(store, location, lambda _: store.stat(location))
        if (size := self._info.size) is not None:
            tail = await self._read(download := self.range(max(0, size - TAIL), size))
            if not download.ignores_ranges:
                return tail
        size = await self._make_copy()
        return await self._read(self.range(max(0, size - TAIL), size))

    async def _read(self, download: Download) -> bytes:
        with closing(download):
            return await read_all(self._location, partial(self._next_piece, download))

    async def _next_piece(self, download: Download) -> bytes:
        def progressed(attempt: Try) -> None:
            attempt.progressed()
            self.on_progress()

        self.on_progress()
        call = self._client.call
        return await call(self._store, self._location, lambda attempt: download.read(partial(progressed, attempt)))

    async def _make_copy(self) -> int:
        log.warning("%s cannot be read by ranges, so all of it is copied to a temporary file", redact(self._location))
        size, shown = 0, redact(self._location)
        with closing(self.range(0, None)) as download:
            file = self._copy = await on_disk(self.blocking, shown, tempfile.TemporaryFile)
            while piece := await self._next_piece(download):
                check_size(self._location, size := size + len(piece), self._store.settings.max_bytes)
                await on_disk(self.blocking, shown, partial(file.write, piece))
        self._info = Info(size, "copy")
        return size

    async def _open_copy(self, location: str, start: int, stop: int | None) -> Body:
        def read() -> bytes:
            assert self._copy is not None and stop is not None
            with self._lock:
                self._copy.seek(start)
                return self._copy.read(min(PIECE, stop - start))

        return one_piece(self._info, start, await on_disk(self.blocking, redact(location), read))


class _MemberReader:
    def __init__(self, location: str, archive: _Archive, unpacker: MemberUnpacker, *, resumes: bool) -> None:
        self.unpacker = unpacker
        self.intact = True  # the unpacker has not failed, and all that it has given was passed on
        self._location = location
        self._resumes = resumes  # After a failure, the next try goes on with this unpacker.
        self._blocking = archive.blocking
        self._source = archive.range(unpacker.offset, unpacker.member.stop)

    async def read(self) -> bytes:
        unpacker, member, piece = self.unpacker, self.unpacker.member, b""
        began_at = unpacker.offset
        while not piece and unpacker.position < member.size:
            try:
                packed = await self._source.read() if unpacker.needs_input else None
            except Transient as failure:
                # bzip2 gives nothing until it has a whole block, so the caller sees no progress by itself.
                failure.after_progress = self._resumes and unpacker.offset != began_at
                raise
            self.intact = False
            try:
                if packed is not None:
                    unpacker.feed(packed)
                if member.method == STORED or (member.method == DEFLATE and member.size <= _SMALL):
                    piece = unpacker.take()
                else:
                    piece = await self._blocking.run(unpacker.take, f"unpacking {redact(self._location)}")
            except ZipProblem as problem:
                raise _bad_archive(self._location, problem) from None
            self.intact = True
        return piece

    def close(self) -> None:
        self._source.close()
