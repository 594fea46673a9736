"""The formats, and which of them a name stands for."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from aioloader.formats.arrow import ArrowReader
from aioloader.formats.base import Options
from aioloader.formats.compression import SUFFIXES
from aioloader.formats.csv import CsvParser, TsvParser
from aioloader.formats.jsonl import JsonlParser
from aioloader.formats.mds import MdsParser, codec_of_mds
from aioloader.formats.parquet import ParquetReader
from aioloader.formats.reader import ByteSource, FormatReader
from aioloader.formats.records import MsgpackParser
from aioloader.formats.streaming import StreamingReader
from aioloader.formats.tar import TarParser
from aioloader.formats.tfrecord import TfRecordParser, codec_of_tfrecord


class Format(NamedTuple):
    open: Callable[[ByteSource, Options], FormatReader]
    aliases: tuple[str, ...] = ()  # its extensions, besides its name
    is_table: bool = False  # its batches have the types of a table's


FORMATS = {
    "tar": Format(partial(StreamingReader, TarParser), ("tgz", "txz", "tbz2", "tzst")),
    "jsonl": Format(partial(StreamingReader, JsonlParser), ("ndjson", "json"), is_table=True),
    "csv": Format(partial(StreamingReader, CsvParser), is_table=True),
    "tsv": Format(partial(StreamingReader, TsvParser), ("tab",), is_table=True),
    "msgpack": Format(partial(StreamingReader, MsgpackParser), ("mpk",)),
    "parquet": Format(ParquetReader, ("pq", "parq"), is_table=True),
    "arrow": Format(ArrowReader, ("feather", "ipc", "arrows"), is_table=True),
    "mds": Format(partial(StreamingReader, MdsParser, codec_of=codec_of_mds)),
    "tfrecord": Format(partial(StreamingReader, TfRecordParser, codec_of=codec_of_tfrecord), ("tfrecords", "tfrec")),
}

# What may follow these two extensions: a compression that only they use, or the number of a shard.
_TAILS = re.compile(r"(?:(\.mds)\.(?:br|snappy)|(\.tfrec(?:ords?)?)(?:-\d+-of-\d+|\.(?:gz|gzip|zlib|zz))+)(?=\.|$)")


def extension_of(name: str) -> str:
    """In lower case, and without a compression's own."""
    name = name.rpartition("/")[2].rpartition("\\")[2].lower()
    if ".mds." in name or ".tfrec" in name:
        name = _TAILS.sub(lambda found: found[1] or found[2], name)
    name, dot, extension = name.rpartition(".")
    while dot and extension in SUFFIXES:
        name, dot, extension = name.rpartition(".")
    return extension if dot else ""


def format_named(word: str) -> str | None:
    """From an extension, or from what a user gave as `format=`, such as "CSV" or "jsonl.gz"."""
    extension = word if word in FORMATS else extension_of(f".{word}")
    if extension in FORMATS:
        return extension
    return next((name for name, format in FORMATS.items() if extension in format.aliases), None)
