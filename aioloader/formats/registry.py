"""Which format a name stands for, and which parser reads it."""

import re

from aioloader.formats.base import Parser
from aioloader.formats.compression import SUFFIXES
from aioloader.formats.csv import CsvParser, TsvParser
from aioloader.formats.jsonl import JsonlParser
from aioloader.formats.records import MsgpackParser
from aioloader.formats.tar import TarParser

PARQUET = "parquet"  # It is read by ranges and not from the start, so it has no parser.
PARSERS: dict[str, type[Parser]] = {
    "tar": TarParser,
    "jsonl": JsonlParser,
    "csv": CsvParser,
    "tsv": TsvParser,
    "msgpack": MsgpackParser,
}
FORMATS = (*PARSERS, PARQUET)
_ALIASES = {"tgz": "tar", "txz": "tar", "tbz2": "tar", "tzst": "tar", "ndjson": "jsonl", "json": "jsonl"} | {
    "tab": "tsv",
    "mpk": "msgpack",
    "pq": PARQUET,
    "parq": PARQUET,
}


def extension_of(name: str) -> str:
    """In lower case, and without a compression's own."""
    parts = re.split(r"[/\\]", name)[-1].lower().split(".")[1:]
    while parts and parts[-1] in SUFFIXES:
        parts.pop()
    return parts[-1] if parts else ""


def format_named(word: str) -> str | None:
    """From an extension, or from what a user gave as `format=`, such as "CSV" or "jsonl.gz"."""
    extension = extension_of(f".{word}")
    found = _ALIASES.get(extension, extension)
    return found if found in FORMATS else None
