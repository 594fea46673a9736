"""What every parser is: plain code that is fed a file's bytes, cut anywhere, and gives back its records."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from aioloader.errors import FormatError
from aioloader.formats.filters import RowFilter

# A record, or in its place the error that says why it could not be read.
Item: TypeAlias = Any


@dataclass(frozen=True)
class Limits:
    max_record_bytes: int = 1 << 30
    max_depth: int = 200  # of nested lists and maps
    max_ratio: int = 10_000  # decompressed bytes for each compressed one

    def too_large(self, what: str) -> str:
        """`what` is such as "the record is" or "the header claims 9 bytes,"."""
        return f"{what} over the limit of {self.max_record_bytes:,} bytes: raise max_record_bytes= if that is right"


@dataclass(frozen=True)
class Options:
    """The options of `read` that say what a file's records are."""

    columns: tuple[str, ...] | None = None
    types: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    skip_rows: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    limits: Limits = field(default_factory=Limits)
    header: bool | None = None  # None: there is one, unless it looks like a record
    names: tuple[str, ...] | None = None  # of the columns, where there is no header
    single_features: frozenset[str] | None = None  # of TFRecord files. None: each file decides
    arrays: bool = False
    tables: bool = False  # whether records will stay in columns, so that it pays to parse them by column
    roomy: bool = False  # and whether `memory` has room for large pieces of each open file
    filter: RowFilter | None = None


class Mark(NamedTuple):
    """A position between two records. It is JSON data, and part of the formats of state and of indexes."""

    offset: int = 0
    line: int | None = None  # how many lines come before it, where the format has lines and that is known
    context: Any = None  # what was learnt at the start of the file. It never changes after the first item


def error_in(name: str, problem: str, offset: int | None = None, line: int | None = None) -> FormatError:
    where = f", line {line}" if line is not None else "" if offset is None else f", offset {offset}"
    return FormatError(f"{name}{where}: {problem}", name, offset, line)


class Parser:
    """The items do not depend on how the bytes are cut. One made at a mark gives exactly the items after it.

    `feed` and `finish` never raise for bad input. An error that they cannot go on after is their last item,
    and sets `broken`.
    """

    key_field: str | None = None  # the field that names a record in messages
    stores_index = False  # it has `stored_starts`

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        """`name` is the file as messages show it. The first byte to be fed is the one at `mark.offset`."""
        self.name = name
        self.options = options
        self.broken = False
        self.starts: list[int] | None = None  # when it is a list, the offset of each item is appended to it

    def feed(self, data: bytes) -> Sequence[Item]:
        """The items that `data` completes."""
        raise NotImplementedError

    def finish(self, *, whole: bool = True) -> Sequence[Item]:
        """The last items. `whole`: the file ends here; otherwise only a range does, just before a record."""
        raise NotImplementedError

    def mark(self) -> Mark:
        """Where the next item begins. It takes constant time."""
        raise NotImplementedError

    @property
    def cuts_at_newlines(self) -> bool:
        """Whether a record can begin after any newline byte. It is asked again once it has given an item."""
        return False

    @staticmethod
    def stored_starts(read_range: Callable[[int, int], bytes], size: int, name: str) -> tuple[Any, Any] | None:
        """If the file holds its own index: the n + 1 offsets that bound its n records, and their marks' context."""
        return None

    def _bad(self, problem: str, *, offset: int | None = None, line: int | None = None) -> FormatError:
        return error_in(self.name, problem, offset, line)

    def _break(self, problem: str, *, offset: int | None = None, line: int | None = None) -> FormatError:
        self.broken = True
        return self._bad(problem, offset=offset, line=line)


HEAD_BYTES = 256

_DOWNLOAD = "probably an error page that was saved in its place"
_SIGNS = [
    (rb"\s*(?i:<!doctype html|<(?:html|head|body)[\s>])", f"an HTML page, {_DOWNLOAD}"),
    (rb"\s*(?:<\?xml|<Error>)", f"an XML document, {_DOWNLOAD}"),
    (rb"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
    (rb"PK(?:\x03\x04|\x05\x06)", "a zip archive (or an .xlsx workbook): unpack or export it first"),
    (rb"\xd0\xcf\x11\xe0", "an .xls workbook or another Office document: export it first"),
    (rb"PAR1\x15", 'a Parquet file: pass format="parquet"'),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY", "compressed data: decompress it first"),
]
_JSON = (rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:', f"JSON, {_DOWNLOAD}")


def actual_kind(head: bytes, *, json: bool = True) -> str | None:
    """What a file that begins with `head` really is, if it is a usual mistake. `json`: JSON counts as one."""
    head = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf")
    signs = [*_SIGNS, _JSON] if json else _SIGNS
    return next((what for sign, what in signs if re.match(sign, head)), None)
