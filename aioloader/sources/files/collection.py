"""The files that one `read` names, and how they are to be read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from aioloader.errors import FetchError, FormatError
from aioloader.formats.arrays import with_arrays
from aioloader.formats.base import Item, Limits, Options
from aioloader.formats.reader import FormatReader
from aioloader.formats.registry import FORMATS, format_named
from aioloader.formats.streaming import StreamingReader
from aioloader.sources.files.folders import DataFinder, extension
from aioloader.sources.files.partitions import partitions_of, with_partition
from aioloader.storage.access import Access, temporary_access
from aioloader.storage.addresses import redact
from aioloader.storage.file import File
from aioloader.storage.listing import Found, fingerprint, short_names
from aioloader.storage.settings import FetchSettings

T = TypeVar("T")

_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Collection:
    files: Sequence[Found]
    formats: Sequence[str]
    options: Options
    settings: FetchSettings
    partitions: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    renumbered: bool = False  # whether a README's options decide which line is the first record
    _counted: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls,
        names: list[str],
        format: str | None,
        options: Options,
        settings: FetchSettings,
        split: str | None = None,
        config: str | None = None,
    ) -> "Collection":
        chosen = None if format is None else format_named(str(format))
        if format is not None and chosen is None:
            raise ValueError(f"format={format!r} is unknown: the formats are {', '.join(FORMATS)}")
        with temporary_access(settings) as access:
            files = (finder := DataFinder(access, chosen, split, config)).find(names)
        formats = [chosen or _format_of(file.location) for file in files]
        card = {name: value for name, value in finder.card_options().items() if getattr(options, name) is None}
        if options.header:
            card.pop("names", None)
        options = replace(options, **card)
        if options.skip_rows and {*formats}.isdisjoint(("csv", "tsv", "jsonl")):
            raise ValueError(f"skip_rows= counts lines of text, and {formats[0]} has none: leave it out")
        if len(examples := [file for file, kind in zip(files, formats, strict=True) if kind == "tfrecord"]) > 1:
            with temporary_access(settings.without_cache()) as access:
                options = replace(options, single_features=_single_features(access, examples, options.limits))
        renumbered = card.get("header") is False or bool(card.get("skip_rows"))
        return cls(files, formats, options, settings, partitions_of(files, names, options), renumbered)

    def reader(self, number: int, file: File, *, tables: bool = False) -> FormatReader:
        """Its items go through `finished`."""
        open_with = partial(FORMATS[self.formats[number]].open, file)
        options = self._options_for_tables if tables else self.options
        if number not in self.partitions:
            return open_with(options)
        added = self.partitions[number].keys() & {*(options.columns or ()), *options.types}
        reader = open_with(_without(options, added))
        return open_with(_without(options, added - own)) if (own := added & {*reader.fields}) else reader

    def finished(self, number: int, reader: FormatReader, items: Sequence[Item]) -> Sequence[Item]:
        if self.options.arrays and not reader.makes_arrays:
            items = with_arrays(items)
        partition = self.partitions.get(number)
        return with_partition(items, partition, self.options.columns) if partition else items

    @cached_property
    def _options_for_tables(self) -> Options:
        return replace(self.options, tables=True)

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """As the first file has them."""
        if not self.formats:  # files of tokens
            return {}
        with (
            temporary_access(self.settings.without_cache()) as access,
            closing(File(access, self.files[0].location)) as file,
        ):
            return self.reader(0, file).classes()

    @cached_property
    def names(self) -> list[str]:
        return short_names(self.files)

    def records_before(self, number: int, offset: int, parts: int, low: int) -> int:
        """How many records of a file come before the cut at `low / parts` of it, which is at `offset`."""
        if (number, offset) not in self._counted:
            with temporary_access(self.settings) as access, closing(File(access, self.files[number].location)) as file:
                reader = self.reader(number, file)
                if reader.cut_unit == "row":
                    return offset
                reader.cut(parts, 0, low)
                self._counted[number, offset] = sum(len(run.items) for run in reader.scan(None))
        return self._counted[number, offset]

    def show(self) -> str:
        return redact(self.files[0].location) + f" and {len(self.files) - 1:,} more" * (len(self.files) > 1)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files) + " with the README's header or skip_rows" * self.renumbered

    @cached_property
    def sizes(self) -> list[int]:
        """Every rank must get the same answer, so a store that fails is an error. Only a missing file counts as 0."""

        def size(number: int) -> int | None:
            found = self.files[number]
            try:
                with closing(File(access, found.location)) as file:
                    return file.stat().size if found.size is None else found.size
            except FetchError as error:
                if _is_missing(error):
                    return 0
                raise

        with temporary_access(self.settings.without_cache()) as access:
            sizes = for_each(size, range(len(self.files)))
        usual = max(filter(None, sizes), default=1)
        return [usual if size is None else size for size in sizes]


def for_each(call: Callable[[int], T], numbers: Iterable[int]) -> list[T]:
    """For calls that mostly wait on storage. Interrupt their `Access` to end those that outlive an error."""
    pool = ThreadPoolExecutor(_AT_ONCE, "aioloader-files")
    try:
        found = list(pool.map(call, numbers))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return found


def _single_features(access: Access, files: list[Found], limits: Limits) -> tuple[str, ...] | None:
    """The first TFRecord file that has records decides for all, so that every rank gives a feature the same form."""
    for found in files:
        try:
            with suppress(FormatError), closing(File(access, found.location)) as file:
                reader = FORMATS["tfrecord"].open(file, Options(limits=limits))
                assert isinstance(reader, StreamingReader)
                if (context := reader.context()) is not None:
                    return tuple(context)
        except FetchError as error:  # A bad or missing file is reported when its turn comes.
            if not _is_missing(error):
                raise
    return None


def _is_missing(error: FetchError) -> bool:
    return error.status in (403, 404) or isinstance(error.__cause__, FileNotFoundError)


def _without(options: Options, fields: set[str]) -> Options:
    if not fields:
        return options
    columns = tuple(column for column in options.columns or () if column not in fields)
    types = {column: kind for column, kind in options.types.items() if column not in fields}
    return replace(options, columns=columns or None, types=types)


def _format_of(location: str) -> str:
    if found := format_named(extension(location)):
        return found
    raise ValueError(
        f"the name of {redact(location)} does not tell its format: pass format=, one of {', '.join(FORMATS)}. "
        "To read whole files, such as images, use files(...).fetch(), and for token ids, tokens()"
    )
