"""The pipelines that start from files: `files` and `read`."""

import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from aioloader import checks
from aioloader.checks import parse_bytes
from aioloader.engine.faults import Errors
from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import Listing
from aioloader.formats.base import Limits, Options
from aioloader.formats.filters import RowFilter
from aioloader.pipeline import Pipeline
from aioloader.sources.dataset import ListSource
from aioloader.sources.read.collection import Collection
from aioloader.sources.read.folders import check_folders_only, is_sample, of_one_split
from aioloader.sources.read.indexed import IndexedFiles, load_indexes
from aioloader.sources.read.labels import ClassFolders
from aioloader.sources.read.streamed import StreamedFiles
from aioloader.storage.file import temporary_access
from aioloader.storage.listing import Pattern, digest_of_names, find, names_in
from aioloader.storage.settings import CACHE_SIZE, FetchSettings, Folder
from aioloader.storage.store import goes_to_fsspec

TIMEOUT = 15.0
RETRIES = 8


def files(
    pattern: Pattern,
    *,
    labels: Literal["folder"] | None = None,
    classes: Iterable[str] | None = None,
    split: str | None = None,
    config: str | None = None,
    storage: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Pipeline[Any]:
    """The paths or URLs in a folder, glob, `{000..099}` range or list, sorted. They are listed now, once.

    With `labels="folder"` each sample is `(path, class index)`, and the pipeline has `.classes`. `classes` names
    them beforehand, so that every split has the same labels. `split`, `config` and `storage` are as for `read`.
    """
    if labels not in (None, "folder"):
        raise ValueError(f"labels must be 'folder' or None, not {labels!r}")
    if classes is not None and not labels:
        raise ValueError("classes= names the folders for labels='folder': pass that too")
    names = names_in(pattern)
    settings = storage_settings(names, storage)
    with temporary_access(settings) as access:
        folders = ClassFolders(access, split, config, classes) if labels else None
        found = find(
            access, names, folders.pick if folders else partial(of_one_split, access, split, config, is_sample)
        )
        check_folders_only(found, split, config)
        samples: list[Any] = [file.location for file in found]
        if folders:
            numbers, classes = folders.labelled(found, names)
            samples = list(zip(samples, numbers, strict=True))
    listing = Listing(digest_of_names(found), None if classes is None else list(classes), dict(storage or {}))
    return Pipeline((ListSource(name=name or "files", data=samples, listing=listing),))


def read(
    pattern: Pattern,
    *,
    format: str | None = None,
    split: str | None = None,
    config: str | None = None,
    columns: Iterable[str] | None = None,
    types: Mapping[str, Callable[[Any], Any]] | None = None,
    filters: Any = None,
    indexed: bool = False,
    errors: Errors = "raise",
    storage: Mapping[str, Any] | None = None,
    cache: Folder | None = None,
    cache_size: int | str = CACHE_SIZE,
    skip_rows: int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    arrays: bool = False,
    timeout: float | None = TIMEOUT,
    retries: int = RETRIES,
    max_record_bytes: int | str = Limits.max_record_bytes,
    max_depth: int = Limits.max_depth,
    max_ratio: int = Limits.max_ratio,
    name: str | None = None,
) -> Pipeline[Any]:
    """The records, as dicts, of tar, JSON, CSV, Parquet, Arrow, MDS, TFRecord or msgpack files, listed now, once.

    Args:
        pattern: A path, URL, folder, glob, `{000..099}` range, or a list of these.
        format: The format's name, if the files' extensions do not tell it.
        split, config: The part of a folder that has several, as a Hugging Face dataset does. `split="all"` joins them.
        columns, types: The fields to keep, and a function that converts each, as in `{"label": int}`.
        filters: Selects rows of Parquet, Arrow and Delta tables, and Hive partitions, as for pyarrow's `read_table`:
            an expression, or triples such as `[("year", ">=", 2020)]`. What cannot match is not read.
        indexed: Gives a length and a full shuffle. Files with no index of their own need `aioloader index` first.
        errors: "raise", "skip", or a function that is given the error of a bad record or file and decides.
        storage: A bucket's "endpoint", "region", "access_key_id" and "secret_access_key" (default: the usual
            environment variables and profiles), or "headers" for HTTP.
        cache, cache_size: A folder that keeps remote files, and its size.
        skip_rows, delimiter: For text files: the rows above the header, and the delimiter, if detection is wrong.
        encoding: Of text files that are not UTF-8 and have no byte-order mark.
        header: Whether a CSV file's first row has the names. By default it has, and one that looks like data raises.
            With False, the columns are `column_1` and so on.
        arrays: Lists of numbers become NumPy arrays, which batch with a row for each sample.
        timeout, retries: The seconds that a connection may be silent, and how many failures in a row are retried.
        max_record_bytes, max_depth, max_ratio: Limits on a record's size and nesting, and on decompression.
        name: The stage's name in messages and statistics.
    """
    names, options = names_in(pattern), CheckedOptions.of({"errors": errors})
    settings = storage_settings(names, storage, timeout, retries)
    settings = settings.with_cache(cache, parse_bytes("cache_size", cache_size))
    limits = Limits(
        parse_bytes("max_record_bytes", max_record_bytes),
        checks.whole("max_depth", max_depth),
        checks.whole("max_ratio", max_ratio),
    )
    how = record_options(columns, types, skip_rows, delimiter, encoding, limits)
    how = replace(how, header=None if header is None else bool(header), arrays=bool(arrays))
    row_filter = None if filters is None else RowFilter.of(filters)
    collection = Collection.of(names, format, how, settings, split, config)
    collection = collection.filtered(row_filter) if row_filter else collection
    if indexed and collection.options.filter is not None:
        raise ValueError("with indexed=True, filters= can name only partitions: leave out indexed=, or use filter()")
    if indexed:
        indexes = load_indexes(collection)
        return Pipeline((IndexedFiles(name=name or "read", collection=collection, indexes=indexes, options=options),))
    return Pipeline((StreamedFiles(name=name or "read", collection=collection, policy=options.policy),))


def storage_settings(
    names: list[str], storage: Mapping[str, Any] | None, timeout: float | None = TIMEOUT, retries: int = RETRIES
) -> FetchSettings:
    settings = FetchSettings(checks.seconds("timeout", timeout), checks.whole("retries", retries, least=0))
    return settings.with_storage(storage, any_key=any(map(goes_to_fsspec, names)))


def record_options(
    columns: Iterable[str] | None,
    types: Mapping[str, Callable[[Any], Any]] | None,
    skip_rows: int | None,
    delimiter: str | None,
    encoding: str | None,
    limits: Limits,
) -> Options:
    wanted = None if columns is None else (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
    if wanted is not None and not (wanted and all(isinstance(column, str) for column in wanted)):
        raise ValueError(f"columns must be a list of one or more names, not {columns!r}")
    if not isinstance(types, Mapping | None):
        raise TypeError(f"types must be a dict such as {{'label': int}}, not {types!r}")
    unwanted = set(types or ()) - set(wanted) if wanted else set()
    for column, kind in (types or {}).items():
        checks.function(f"types[{column!r}]", kind)
        if column in unwanted:
            raise ValueError(f"types names the column {column!r}, which columns leaves out")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ';' or '\\t', not {delimiter!r}")
    if encoding is not None:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is unknown") from None
    rows = None if skip_rows is None else checks.whole("skip_rows", skip_rows, least=0)
    return Options(wanted, dict(types or {}), rows, delimiter, encoding, limits)
