"""The files that one `read` names, and how they are to be read."""

import os
import re
import zlib
from collections.abc import Container, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, cast
from urllib.parse import unquote

import numpy as np

from aioloader.engine.context import Context
from aioloader.engine.stage import PlannedStage
from aioloader.errors import FetchError, FormatError
from aioloader.formats.base import Item, Limits, Options
from aioloader.formats.columnar import ColumnarReader
from aioloader.formats.delta import DeltaFile, DeltaReader
from aioloader.formats.fields import convert, with_arrays
from aioloader.formats.filters import RowFilter
from aioloader.formats.reader import FormatReader
from aioloader.formats.registry import FORMATS, format_named
from aioloader.formats.tfrecord import value_counts
from aioloader.observe.meters import Meter
from aioloader.order.columns import Column
from aioloader.order.permutation import digest
from aioloader.sources.read.folders import DataFinder, extension, is_missing
from aioloader.storage.addresses import redact
from aioloader.storage.file import Access, File, Network, for_each, temporary_access
from aioloader.storage.listing import Found, digest_of_names, path_shown, short_names
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import PIECE
from aioloader.tensors.table import Block, Record, Table

_LEAST_STEP = 1 << 16
_SURVEYED_FILES, _SURVEYED_RECORDS, _SURVEYED_BYTES = 16, 2000, 16 << 20
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch


def partitions_of(files: Sequence[Found], names: list[str], options: Options) -> dict[int, dict[str, Any]]:
    """Hive's folders, such as `year=2020`, as the columns of each file below them, by its number.

    A folder that every pattern names, such as `runs/lr=0.1/`, only says where the dataset is, unless it is asked for.
    """
    if not any("=" in file.location for file in files):
        return {}
    written = set.intersection(*({*path_shown(name).split("/")} for name in names))
    asked = {*(options.columns or ()), *options.types}
    found = {}
    for number, file in enumerate(files):
        if pairs := _pairs(file, written, asked):
            found[number] = pairs
    # As text, `zip=01234` keeps its zero.
    texts = {key for pairs in found.values() for key, text in pairs.items() if text and not _INTEGER(text)}
    for number, pairs in found.items():
        for key in pairs.keys() - texts - options.types.keys():
            pairs[key] = int(pairs[key]) if pairs[key] else None
        if problem := convert(pairs, options.types, cells=True):
            raise ValueError(f"in the folders of {path_shown(files[number].location)}, {problem}")
    return found


def _pairs(file: Found, written: set[str], asked: Container[str]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    below = None if file.below is None else file.below.split("/")[:-1]
    for folder in [*path_shown(file.location).split("/")[: -1 - len(below or ())], *(below or ())]:
        key, sign, text = map(unquote, folder.partition("="))
        if key and sign and (key in asked or folder in (below or ()) or folder not in written):
            pairs[key] = None if text == _NULL else text
    return pairs


def with_partition(items: Sequence[Item], partition: dict[str, Any], columns: Sequence[str] | None) -> Sequence[Item]:
    """A record's own field wins over its folder's."""

    def joined(own: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
        fields = own | {key: value for key, value in added.items() if key not in own}
        return fields if columns is None else {key: fields[key] for key in fields if key in columns or key[:2] == "__"}

    if type(items) is Table:
        names = joined(dict.fromkeys(items.names), partition)
        held = {key: each for key, each in items.columns.items() if key in names or type(key) is Block}
        added = {key: _constant(names[key], len(items)) for key in partition if key in names and key not in items.names}
        return Table(held | added, [*names])
    return [
        Record.of(joined(item, partition), item.dtypes)
        if type(item) is Record
        else joined(item, partition)
        if type(item) is dict
        else item
        for item in items
    ]


def _constant(value: Any, count: int) -> Column:
    return np.full(count, value) if type(value) is int and abs(value) < 2**63 else [value] * count


@dataclass(frozen=True, eq=False)
class Collection:
    files: Sequence[Found]
    formats: Sequence[str]
    options: Options
    settings: FetchSettings
    partitions: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    renumbered: bool = False  # whether a README's options decide which line is the first record
    logged: Mapping[int, DeltaFile] = field(default_factory=dict)  # the files of Delta tables
    described: "Collection | None" = None  # before `filters=` left files out
    selection: str = ""  # tells those filters from others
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
            files = (finder := DataFinder(access, chosen, split, config, options.limits)).find(names)
        logged = {at: entry[1] for at, file in enumerate(files) if (entry := finder.logged.get(file.location))}
        formats = ["parquet" if at in logged else chosen or _format_of(file.location) for at, file in enumerate(files)]
        card = {name: value for name, value in finder.card_options().items() if getattr(options, name) is None}
        if options.header:
            card.pop("names", None)
        options = replace(options, **card)
        if options.skip_rows and {*formats}.isdisjoint(("csv", "tsv", "jsonl")):
            raise ValueError(f"skip_rows= counts lines of text, and {formats[0]} has none: leave it out")
        if examples := [file for file, kind in zip(files, formats, strict=True) if kind == "tfrecord"]:
            with temporary_access(settings.without_cache()) as access:
                options = replace(options, single_features=_single_features(access, examples, options.limits))
        renumbered = card.get("header") is False or bool(card.get("skip_rows"))
        # A table's log has its partitions, so only the folders above it count.
        places = [finder.logged[file.location][0] if at in logged else file for at, file in enumerate(files)]
        return cls(files, formats, options, settings, partitions_of(places, names, options), renumbered, logged)

    def filtered(self, given: RowFilter) -> "Collection":
        """Without the files that cannot match. Its options have the filter only if rows must be looked at too."""
        row_filter = given.with_folders([self._known(number) for number in range(len(self.files))])
        of_folders = row_filter.of_folders()
        left = self._matching(of_folders, of_folders.schema()) if of_folders else self
        if other := {*self.formats} - {"parquet", "arrow"}:
            if of_folders is not row_filter or len(self.partitions) < len(self.files):
                raise ValueError(
                    f"filters= is for Parquet, Arrow and Delta tables. Of {min(other)} files it can name only Hive "
                    "partitions, such as year=2020/: use filter() for the records' own fields"
                )
        elif of_folders is not row_filter or any(
            not {*row_filter.folders.names} <= {*left._known(at)} for at in range(len(left.files))
        ):
            # Any file tells whether the filter fits, and one that is left out may be damaged.
            if (stored := (left if left.files else self)._stored_schema()) is not None:
                left = left._matching(row_filter, row_filter.schema(stored))
            left = replace(left, options=replace(self.options, filter=row_filter))
        return replace(left, described=self, selection=f" with the filters {digest(given.text()) % 2**32:08x}")

    def _known(self, number: int) -> dict[str, Any]:
        """The columns that have one value for a whole file."""
        return self.partitions.get(number, {}) | (self.logged[number].partition if number in self.logged else {})

    def _matching(self, row_filter: RowFilter, schema: Any) -> "Collection":
        matches = row_filter.may_match(schema, list(map(self._known, range(len(self.files)))))
        kept = list(compress(range(len(self.files)), matches))
        return replace(
            self,
            files=[self.files[at] for at in kept],
            formats=[self.formats[at] for at in kept],
            partitions={new: self.partitions[at] for new, at in enumerate(kept) if at in self.partitions},
            logged={new: self.logged[at] for new, at in enumerate(kept) if at in self.logged},
        )

    def _stored_schema(self) -> Any:
        with temporary_access(self.settings.without_cache()) as access:
            for number, found in enumerate(self.files[:_SURVEYED_FILES]):
                with suppress(FormatError, FetchError), closing(File(access, found.location)) as file:
                    return cast(ColumnarReader, self._open(number, file, Options(limits=self.options.limits))).schema
        return None

    def access(self, planned: PlannedStage, context: Context, meter: Meter) -> Access:
        """For one stream. Its connections last as long as the loader."""
        engine = context.engine
        network = partial(Network, self.settings, engine.thread_group, lambda: engine.loop, meter)
        return Access(engine.resource((planned.key, "network"), network))

    def reader(self, number: int, file: File, *, tables: bool = False) -> FormatReader:
        """Its items go through `finished`."""
        open_with = partial(self._open, number, file)
        options = self._options_for_tables if tables else self.options
        if number not in self.partitions:
            return open_with(options)
        if options.filter is not None:
            options = replace(options, filter=replace(options.filter, constants=self.partitions[number]))
        added = self.partitions[number].keys() & {*(options.columns or ()), *options.types}
        reader = open_with(_without(options, added))
        return open_with(_without(options, added - own)) if (own := added & {*reader.fields}) else reader

    def _open(self, number: int, file: File, options: Options) -> FormatReader:
        logged = self.logged.get(number)
        options = replace(options, roomy=True) if options.tables and file._piece > 2 * PIECE else options
        reader = DeltaReader(logged, file, options) if logged else FORMATS[self.formats[number]].open(file, options)
        # Each step costs much for each column, which shows once no dict is made for a row.
        reader.step = min(reader.step * (4 if options.roomy else 1), max(_LEAST_STEP, 4 * file._piece))
        return reader

    def finished(self, number: int, reader: FormatReader, items: Sequence[Item]) -> Sequence[Item]:
        if self.options.arrays and not reader.makes_arrays:
            items = with_arrays(items)
        partition = self.partitions.get(number)
        items = with_partition(items, partition, self.options.columns) if partition else items
        if type(items) is Table or not (reader.options.tables and FORMATS[self.formats[number]].is_table):
            return items
        return [Record.of(item, self._declared) if type(item) is dict else item for item in items]

    @cached_property
    def has_tables(self) -> bool:
        return any(FORMATS[format].is_table for format in {*self.formats})

    @cached_property
    def _declared(self) -> dict[str, Any]:
        return {name: np.dtype(float) for name, kind in self.options.types.items() if kind is float}

    @cached_property
    def _options_for_tables(self) -> Options:
        return replace(self.options, tables=True)

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """As the first file has them."""
        if not self.files and self.described:
            return self.described.classes
        with (
            temporary_access(self.settings.without_cache()) as access,
            closing(File(access, self.files[0].location)) as file,
        ):
            return self.reader(0, file).classes()

    @cached_property
    def names(self) -> list[str]:
        """They decide a `split`, so they are the same under any filters."""
        files = (self.described or self).files
        names = dict(zip((file.location for file in files), short_names(files), strict=True))
        return [names[file.location] for file in self.files]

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
        if not self.files:
            return "no file"
        return redact(self.files[0].location) + f" and {len(self.files) - 1:,} more" * (len(self.files) > 1)

    @cached_property
    def list_digest(self) -> str:
        vectors = [(at, zlib.crc32(each.vector)) for at, each in self.logged.items() if each.vector]
        deleted = f" with the deleted rows {digest(*vectors) % 2**32:08x}" * bool(vectors)
        return (
            digest_of_names(self.files)
            + " with the README's header or skip_rows" * self.renumbered
            + deleted
            + self.selection
        )

    @cached_property
    def sizes(self) -> list[int]:
        """Every rank must get the same answer, so a store that fails is an error. Only a missing file counts as 0."""

        def size(number: int) -> int | None:
            found = self.files[number]
            try:
                with closing(File(access, found.location)) as file:
                    return file.stat().size if found.size is None else found.size
            except FetchError as error:
                if is_missing(error):
                    return 0
                raise

        with temporary_access(self.settings.without_cache()) as access:
            sizes = for_each(size, range(len(self.files)))
        usual = max(filter(None, sizes), default=1)
        return [usual if size is None else size for size in sizes]


def _single_features(access: Access, files: list[Found], limits: Limits) -> frozenset[str] | None:
    """The starts of some TFRecord files decide for all, so that every rank gives a feature the same form."""
    count = min(len(files), _SURVEYED_FILES)

    def counts(found: Found) -> set[tuple[str, int]]:
        try:
            with closing(File(access, found.location)) as file:
                if file.path is None or os.path.isfile(file.path):  # A pipe can be read only once.
                    return value_counts(file, limits, _SURVEYED_RECORDS // count, _SURVEYED_BYTES // count)
        except FetchError as error:  # A missing file is reported when its turn comes.
            if not is_missing(error):
                raise
        return set()

    seen = set().union(*for_each(counts, (files[at * len(files) // count] for at in range(count))))
    return frozenset({name for name, _ in seen} - {name for name, values in seen if values != 1}) if seen else None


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
