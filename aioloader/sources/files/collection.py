"""The files that one `read` names, and how they are to be read."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from aioloader.errors import FetchError
from aioloader.formats.base import Options
from aioloader.formats.reader import FormatReader
from aioloader.formats.registry import FORMATS, extension_of, format_named
from aioloader.storage.access import temporary_access
from aioloader.storage.addresses import redact
from aioloader.storage.file import File
from aioloader.storage.listing import Found, find, fingerprint, short_names
from aioloader.storage.settings import FetchSettings

T = TypeVar("T")

_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Collection:
    files: Sequence[Found]
    formats: Sequence[str]
    options: Options
    settings: FetchSettings
    _counted: dict[tuple[int, int], int] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, names: list[str], format: str | None, options: Options, settings: FetchSettings) -> "Collection":
        chosen = None if format is None else format_named(str(format))
        if format is not None and chosen is None:
            raise ValueError(f"format={format!r} is unknown: the formats are {', '.join(FORMATS)}")
        with temporary_access(settings) as access:
            files = find(access, names, lambda inside: _data_files(inside, chosen))
        return cls(files, [chosen or _format_of(file.location) for file in files], options, settings)

    def reader(self, number: int, file: File) -> FormatReader:
        return FORMATS[self.formats[number]].open(file, self.options)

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
        return fingerprint(self.files)

    @cached_property
    def sizes(self) -> list[int]:
        """Every rank must get the same answer, so a store that fails is an error. Only a missing file counts as 0."""

        def size(number: int) -> int | None:
            found = self.files[number]
            try:
                with closing(File(access, found.location)) as file:
                    return file.stat().size if found.size is None else found.size
            except FetchError as error:
                if error.status in (403, 404) or isinstance(error.__cause__, FileNotFoundError):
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


def _extension(location: str) -> str:
    return extension_of(redact(location))


def _format_of(location: str) -> str:
    if found := format_named(_extension(location)):
        return found
    raise ValueError(
        f"the name of {redact(location)} does not tell its format: pass format=, one of {', '.join(FORMATS)}. "
        "To read whole files, such as images, use files(...).fetch()"
    )


def _data_files(inside: list[Found], chosen: str | None) -> list[Found]:
    """A folder of shards often also has a README, or a .json that describes them."""
    # Spark and Delta keep unfinished and bookkeeping files under names like these.
    visible = [file for file in inside if "/_" not in f"/{file.below}"]
    formats = {file: format_named(_extension(file.location)) for file in visible}
    if chosen is not None:
        return [file for file in visible if formats[file] == chosen] or visible
    known = [file for file in visible if formats[file] is not None]
    found = [file for file in known if _extension(file.location) != "json"] or known
    if len(kinds := {formats[file]: redact(file.location) for file in found}) > 1:
        raise ValueError(f"the folder mixes formats ({', '.join(kinds.values())}): choose with format= or a glob")
    return found or visible
