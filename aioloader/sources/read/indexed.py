"""`read(indexed=True)`: files as a dataset."""

import codecs
import dataclasses
import json
import os
import threading
import zlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from aioloader.engine.context import Context
from aioloader.engine.faults import FaultPolicy
from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import show_source
from aioloader.engine.stage import Length, PlannedStage, Traits
from aioloader.engine.stream import Stream
from aioloader.errors import FetchError, FormatError
from aioloader.executors import limits
from aioloader.formats.base import Options
from aioloader.formats.reader import BlockCache, FormatReader
from aioloader.formats.registry import FORMATS
from aioloader.formats.streaming import Offsets, StaleIndex, StreamingReader, stale
from aioloader.order.identity import Identity, index_of
from aioloader.sources.dataset import DatasetSource
from aioloader.sources.indexed import Indexed
from aioloader.sources.read.collection import Collection
from aioloader.storage.addresses import redact
from aioloader.storage.file import Access, File, for_each, temporary_access
from aioloader.storage.listing import sidecar_of
from aioloader.storage.local import local_path
from aioloader.storage.store import Info

# The sidecar that says where each record of a file begins, if the file has no index of its own.
#
# Format 1 is the line `aioloader index 1`, a line of JSON, and zlib of the records' lengths as little-endian uint64.

VERSION = 1
_MAGIC = b"aioloader index "
_ENDS = 1 << 16
_FIRST_ROWS_BYTES = 1 << 14
_WHOLE_UP_TO = 32 << 20


def write_sidecar(access: Access, file: File, format: str, reader: FormatReader) -> tuple[int, int]:
    """Returns how many records there are, and how many of them are bad."""
    assert isinstance(reader, StreamingReader)
    offsets, bad = reader.find_offsets()
    head = _describe(file, format, reader.options) | {"count": len(offsets), "first": int(offsets.bounds[0])}
    head |= {"context": offsets.context, "version": _version(file), "ends": _ends(file), "whole": _whole(file)}
    lengths = zlib.compress(np.diff(offsets.bounds).tobytes())
    _publish(access, sidecar_of(file.location), b"%s%d\n%s\n%s" % (_MAGIC, VERSION, json.dumps(head).encode(), lengths))
    return len(offsets), bad


def read_sidecar(access: Access, file: File, format: str, options: Options) -> Offsets:
    with closing(File(access, sidecar_of(file.location))) as sidecar:
        try:
            data = b"".join(sidecar.pieces())
        except FetchError as error:
            if error.status != 404 and not isinstance(error.__cause__, FileNotFoundError):
                raise
            if isinstance(reader := FORMATS[format].open(file, options), StreamingReader):
                reader.check_seekable()
            raise FormatError(f"{file.name} has no index: run `aioloader index` on it first", file.name) from None
    head, index = _decode(data, sidecar.name)
    if head["encoding"] is None and options.encoding is not None:
        # Lines have the same bounds in both, and only Windows-1252 was ever read without being named.
        fits = codecs.lookup(options.encoding).name in ("cp1252", (index.context or {}).get("encoding") or "utf-8")
        head["encoding"] = options.encoding if fits else None
    for key, ours in _describe(file, format, options).items():
        if key != "size" and ours is not None and head.get(key) != ours:
            how = "so" if key != "header" else "without --no-header" if ours else "with --no-header"
            raise FormatError(f"{sidecar.name} was not made with {key}={ours!r}: run `aioloader index` again {how}")
    if head["size"] != file.size():
        raise stale(file.name)
    if head["version"] != _version(file):  # So it is in a copy, which is as good as the original.
        whole = head.get("whole") and _whole(file)
        if head["ends"] != _ends(file) or (whole and whole != head["whole"]):
            raise stale(file.name)
    if options.header is None and format in ("csv", "tsv"):  # It raises if the first row may be a record.
        stated = {key: head[key] for key in ("skip_rows", "delimiter", "encoding")}
        with closing(File(access, file.location, file.info, piece=_FIRST_ROWS_BYTES)) as start:
            reader = FORMATS[format].open(start, Options(**stated, limits=options.limits))
            assert isinstance(reader, StreamingReader)
            reader.context()
    return index


def _decode(data: bytes, name: str) -> tuple[dict[str, Any], Offsets]:
    try:
        magic, line, body = data.split(b"\n", 2)
        version = int(magic.removeprefix(_MAGIC))
        if version <= VERSION:
            head = json.loads(line)
            inflater = zlib.decompressobj()
            lengths = np.frombuffer(inflater.decompress(body, 8 * min(head["count"], head["size"]) + 1), "<u8")
            bounds = np.cumsum(np.insert(lengths, 0, head["first"]), dtype=np.uint64)
            if not inflater.eof or len(lengths) != head["count"] or bounds[-1] != head["size"]:
                raise ValueError("its length is wrong")
            unstated = dict.fromkeys(("version", "ends", "skip_rows", "delimiter", "encoding")) | {"header": True}
            return unstated | head, Offsets(bounds, head["context"], from_sidecar=True)
    except (ValueError, LookupError, TypeError, OverflowError, zlib.error) as error:
        raise FormatError(f"{name} is damaged ({error}): run `aioloader index` again", name) from error
    raise FormatError(f"{name} has format {version}, newer than format {VERSION}: upgrade aioloader", name)


def _describe(file: File, format: str, options: Options) -> dict[str, Any]:
    text = {"skip_rows": options.skip_rows, "delimiter": options.delimiter, "encoding": options.encoding}
    header = options.header is not False if format in ("csv", "tsv") else None
    return {"format": format, "size": file.size(), "header": header} | text


def _version(file: File) -> str | None:
    path = local_path(file.location)
    return file.stat().version or "none" if path is None else str(os.stat(path).st_mtime_ns)


def _ends(file: File) -> int:
    size = file.size()
    return zlib.crc32(file.range(max(0, size - _ENDS), size), zlib.crc32(file.range(0, min(size, _ENDS))))


def _whole(file: File) -> int | None:
    """The checksum of all of it, where that takes no time."""
    if local_path(file.location) is None or file.size() > _WHOLE_UP_TO:
        return None
    return reduce(lambda checksum, piece: zlib.crc32(piece, checksum), file.pieces(), 0)


def _publish(access: Access, location: str, data: bytes) -> None:
    path = local_path(location)
    if path is None:
        return access.put(location, data)
    unfinished = os.path.join(os.path.dirname(path), f".{os.getpid()}.{os.path.basename(path)}")
    try:
        with open(unfinished, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    except OSError as error:
        raise FetchError(f"cannot write {path}: {error.strerror}", path) from error


# Any record of a collection by its number.

T = TypeVar("T")
R = TypeVar("R")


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
class _SharedFile(Generic[T]):
    opened: T | None = None
    users: int = 0
    opening: threading.Lock = field(default_factory=threading.Lock)
    stack: ExitStack = field(default_factory=ExitStack)


class SharedFiles(Generic[T]):
    """Opens files as threads need them, and keeps the `most` latest open. One in use is never closed."""

    def __init__(self, open_file: Callable[[int], AbstractContextManager[T]], most: int) -> None:
        self._open_file = open_file
        self._most = min(1024, most)
        self._lock = threading.Lock()
        self._files: OrderedDict[int, _SharedFile[T]] = OrderedDict()

    def call(self, number: int, use: Callable[[T], R]) -> R:
        with self._lock:
            if (file := self._files.get(number)) is None:
                file = self._files[number] = _SharedFile()
            self._files.move_to_end(number)
            file.users += 1
        try:
            with file.opening:
                if file.opened is None:
                    file.opened = file.stack.enter_context(self._open_file(number))
            return use(file.opened)
        finally:
            with self._lock:
                file.users -= 1
                self._trim()

    def close(self) -> None:
        with self._lock:
            self._most = 0
            self._trim()

    def _trim(self) -> None:
        if (too_many := len(self._files) - self._most) > 0:
            for number in [number for number, each in self._files.items() if not each.users][:too_many]:
                self._files.pop(number).stack.close()


@dataclass(frozen=True, kw_only=True)
class NumberedFiles(Indexed):
    """A source whose samples are numbered through one file after another."""

    collection: Collection
    indexes: Sequence[FileIndex]

    traits: ClassVar[Traits] = Traits(calls_function=True)
    has_files: ClassVar[bool] = True

    @cached_property
    def firsts(self) -> list[int]:
        """The number of each file's first sample, and then the total."""
        return [0, *accumulate(len(each.records) for each in self.indexes)]

    @property
    def total(self) -> int:
        return self.firsts[-1]

    def versions(self) -> Sequence[tuple[str, Info]]:
        return [(file.location, each.info) for file, each in zip(self.collection.files, self.indexes, strict=True)]

    def locate(self, identity: Identity) -> tuple[str, int]:
        number = bisect_right(self.firsts, index := index_of(identity)) - 1
        return redact(self.collection.files[number].location), index - self.firsts[number]

    def _signature(self, unit: str) -> str:
        return f"{super()._signature(unit)} (file list {self.collection.list_digest})"

    def _as_source(self, dataset: Any, options: CheckedOptions) -> DatasetSource:
        options = dataclasses.replace(options, on="thread")  # in a worker too: it mostly waits for storage
        source = DatasetSource.of(dataset, self.name, options)
        return dataclasses.replace(source, permuted=self.permuted, selection=self.selection)


class RecordDataset:
    """A dataset for many threads. Open files, and `room` bytes of decoded blocks, last from one epoch to the next."""

    def __init__(self, access: Access, source: NumberedFiles, room: int, tables: bool = False) -> None:
        self._access = access
        self._source = source
        self._cache = BlockCache(room)
        self._readers = SharedFiles(partial(_reader, access, source, tables), limits.descriptor_limit() // 4)

    def __len__(self) -> int:
        return self._source.total

    def __getitem__(self, index: int) -> Any:
        source = self._source
        number = bisect_right(source.firsts, index) - 1

        def record(reader: FormatReader) -> Any:
            item = reader.record(index - source.firsts[number], source.indexes[number].records, self._cache)
            if isinstance(item, FormatError):
                raise item
            return source.collection.finished(number, reader, [item])[0]

        return self._readers.call(number, record)

    async def close(self) -> None:
        self._access.interrupt()
        self._cache = BlockCache(0)
        self._readers.close()


@contextmanager
def _reader(access: Access, source: NumberedFiles, tables: bool, number: int) -> Iterator[FormatReader]:
    with closing(File(access, source.collection.files[number].location, source.indexes[number].info)) as file:
        yield source.collection.reader(number, file, tables=tables)


@dataclass(frozen=True, kw_only=True)
class IndexedFiles(NumberedFiles):
    options: CheckedOptions

    untrusted: ClassVar[bool] = True

    def length(self, upstream: Length) -> Length:
        return self.count if self.options.policy.errors == "raise" else None

    def without_skips(self) -> Self:
        return dataclasses.replace(self, options=self.options.without_skips())

    def signature(self) -> str:
        return self._signature("records")

    @property
    def classes(self) -> Mapping[str, list[str]]:
        return self.collection.classes

    def show(self) -> str:
        return show_source(self.name, [self.collection.show(), *self.options.show()], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        access = self.collection.access(planned, context, context.meters.stage(planned.key, self.name, "indexed"))
        tables = planned.tables and self.collection.has_tables
        dataset = partial(RecordDataset, access, self, context.budget.limit // 2, tables)
        options = self.options
        if options.policy.errors != "raise":
            options = CheckedOptions(policy=FaultPolicy(errors=partial(_unless_stale, options.policy)))
        source = self._as_source(context.engine.resource((planned.key, "records"), dataset), options)
        return dataclasses.replace(planned, stage=source, collation=None if tables else planned.collation).open(
            context, saved
        )


def _unless_stale(policy: FaultPolicy, error: Exception) -> str:
    return "raise" if isinstance(error, StaleIndex) else policy.errors(error) if callable(policy.errors) else "skip"
