"""`tokens`: files of token ids as an indexed source of rows."""

import ctypes
import dataclasses
import mmap
import os
import re
import sys
import weakref
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from aioloader import checks
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.source import show_source
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Stream
from aioloader.errors import FetchError, FormatError
from aioloader.executors import limits
from aioloader.formats.base import Options
from aioloader.formats.token_files import TokenLayout, layout_of
from aioloader.pipeline import Pipeline
from aioloader.process.memory import anonymous_file, map_file
from aioloader.sources.read.collection import Collection
from aioloader.sources.read.folders import check_folders_only, check_shards, is_missing, of_one_split
from aioloader.sources.read.indexed import FileIndex, NumberedFiles, SharedFiles
from aioloader.sources.read.read import RETRIES, TIMEOUT, storage_settings
from aioloader.storage.addresses import redact
from aioloader.storage.file import Access, File, for_each, temporary_access
from aioloader.storage.listing import Found, Pattern, find, names_in, path_shown
from aioloader.storage.local import cannot_read, local_path
from aioloader.storage.settings import CACHE_SIZE, Folder
from aioloader.storage.store import Info, changed
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.table import Table

# Rows of token ids by their numbers: from a memory map if the file is local, and by ranges if it is not.

_MOST_PARTS = 1024  # of one system call

if sys.platform != "win32":  # `os.pwritev` needs an object for each row, which costs more than a short row's copy.
    _pwritev = ctypes.CDLL(None).pwritev
    _pwritev.restype = ctypes.c_ssize_t
    _pwritev.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)


class TokenFile(NamedTuple):
    location: str
    info: Info
    layout: TokenLayout


class _Copier:
    """Has the kernel copy from a map, many rows in a call. To touch a page that its file has lost would kill us."""

    def __init__(self, size: int) -> None:
        self.size = size
        if sys.platform != "win32":
            self._descriptor = anonymous_file(size)
            weakref.finalize(self, os.close, self._descriptor)
            self._memory = map_file(self._descriptor, size)

    def rows(self, table: NDArray[Any], numbers: list[int]) -> NDArray[Any] | None:
        """They are valid until the next call. None if a page could not be read."""
        if sys.platform == "win32":  # A mapped file cannot be cut short there.
            return table[numbers]
        width, size = table.strides[0], 0
        parts = np.full((len(numbers), 2), width, np.int64)  # each a `struct iovec`: an address and a length
        parts[:, 0] *= numbers
        parts[:, 0] += table.ctypes.data
        for at in range(0, len(parts), _MOST_PARTS):
            some = parts[at : at + _MOST_PARTS]
            size += _pwritev(self._descriptor, some.ctypes.data, len(some), size)
            if size != (at + len(some)) * width:
                return None
        return self._memory[:size].view(table.dtype).reshape(len(numbers), -1)


class _MappedTokens:
    def __init__(self, access: Access, file: TokenFile, path: str, row_length: int) -> None:
        self._name, self._size = redact(file.location), file.info.size
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise cannot_read(path, error) from error
        try:
            self._modified = os.fstat(self._file.fileno()).st_mtime_ns
            self._check()
            with closing(File(access, file.location, file.info)) as again:
                again.stat()  # which raises if its content is another
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except BaseException:
            self._file.close()
            raise
        dtype, start, tokens = file.layout
        self._rows = np.frombuffer(mapped, dtype, tokens - tokens % row_length, start).reshape(-1, row_length)

    def rows(self, numbers: list[int], copier: _Copier) -> NDArray[Any]:
        rows = copier.rows(self._rows, numbers)
        self._check()
        if rows is None:
            raise FetchError(f"cannot read {self._name}: its disk has failed, or memory has run out", self._name)
        return rows

    def _check(self) -> None:
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._size, self._modified):
            how = "was cut short" if status.st_size < (self._size or 0) else "changed"
            raise FormatError(f"{self._name} {how} after tokens() had opened it: build the pipeline again", self._name)

    def close(self) -> None:
        del self._rows  # and with it the map
        self._file.close()


class _RemoteTokens:
    def __init__(self, access: Access, file: TokenFile, row_length: int) -> None:
        self._file = File(access, file.location, file.info)
        self._dtype, self._start, _ = file.layout
        self._width = row_length * self._dtype.itemsize

    def rows(self, numbers: list[int], copier: _Copier) -> NDArray[Any]:
        """One request for each run of consecutive rows."""
        cuts = [0, *(at for at in range(1, len(numbers)) if numbers[at] != numbers[at - 1] + 1), len(numbers)]
        data = b"".join(
            self._file.range(self._start + numbers[a] * self._width, self._start + (numbers[b - 1] + 1) * self._width)
            for a, b in pairwise(cuts)
        )
        if len(data) != len(numbers) * self._width:
            raise changed(self._file.location)
        return np.frombuffer(data, self._dtype).reshape(len(numbers), -1)

    def close(self) -> None:
        self._file.close()


def _opened(access: Access, source: "TokenSource", number: int) -> AbstractContextManager[Any]:
    file, row_length = source.files[number], source.row_length
    if (path := local_path(file.location)) is None:
        return closing(_RemoteTokens(access, file, row_length))
    return closing(_MappedTokens(access, file, path, row_length))


class TokenRows:
    """A dataset for many threads. Open files last from one epoch to the next."""

    def __init__(self, access: Access, source: "TokenSource", spare: int) -> None:
        most_open = limits.descriptor_limit() // 8  # A map holds a second descriptor.
        self.in_columns = False  # whether they stay in columns
        self._blocks = BufferPool(spare)
        self._access = access
        self._row_length = source.row_length
        self._firsts = source.firsts
        self._files = SharedFiles(partial(_opened, access, source), most_open)
        self._copiers: deque[_Copier] = deque(maxlen=most_open)  # that no thread is using

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples([index])[0]

    def _samples(self, indices: list[int]) -> Sequence[dict[str, Any]]:
        firsts = self._firsts
        places: dict[int, list[int]] = defaultdict(list)
        if (last := bisect_right(firsts, max(indices)) - 1) == bisect_right(firsts, min(indices)) - 1:
            places[last] = list(range(len(indices)))
        else:
            for at, index in enumerate(indices):
                places[bisect_right(firsts, index) - 1].append(at)
        shape, dtype = (len(indices), self._row_length), np.dtype(np.int64)
        pooled = self._blocks.wants(len(indices) * self._row_length * dtype.itemsize)
        block = self._blocks.array(shape, dtype) if pooled else np.empty(shape, dtype)
        try:
            copier = self._copiers.pop()
        except IndexError:
            copier = None
        copier = copier if copier and copier.size >= block.nbytes else _Copier(block.nbytes)
        for number, own in places.items():
            read = methodcaller("rows", [indices[at] - firsts[number] for at in own], copier)
            block[own if len(places) > 1 else slice(None)] = self._files.call(number, read)
        self._copiers.append(copier)
        table = Table({"input_ids": block})
        return table if self.in_columns else table.dicts()

    async def close(self) -> None:
        self._access.interrupt()
        self._blocks.close()
        self._copiers = deque(maxlen=0)
        self._files.close()


class ListedTokenRows(TokenRows):
    """Reads many rows in one call."""

    __getitems__ = TokenRows._samples


_TOKENS = re.compile(r"\.(bin|npy|ds)$", re.IGNORECASE)
_BESIDE_TOKENS = re.compile(
    r"\.(idx|index|metadata|jsonl?|ya?ml|toml|md|txt|log|py|pkl|csv|tsv)(\.gz|\.zst)?$|/(README|LICENSE)$",
    re.IGNORECASE,
)
_PACKED = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4|zip|tar|npz|pt|pth|safetensors|parquet|arrow|h5)$", re.IGNORECASE)
_BIN = re.compile(r"\.bin(?=$|::|\?)")
_LIST_BYTES = 2 << 20


def tokens(
    pattern: Pattern,
    row_length: int,
    dtype: DTypeLike | torch.dtype | None = None,
    *,
    split: str | None = None,
    storage: Mapping[str, Any] | None = None,
    cache: Folder | None = None,
    cache_size: int | str = CACHE_SIZE,
    timeout: float | None = TIMEOUT,
    retries: int = RETRIES,
    name: str | None = None,
) -> Pipeline[dict[str, Any]]:
    """Files of token ids, cut into rows: each sample is `{"input_ids": row}`, an int64 array of `row_length`.

    Rows do not overlap, and what is left at the end of each file is dropped. The files are listed now, once.

    Args:
        pattern: A path, URL, folder, glob, `{000..099}` range, or a list of these.
        dtype: The type of a bare array's tokens, such as "uint16". `.npy`, llm.c and Megatron files tell their own.
        split: The part of a folder that has several, such as "train" for `train.bin`. "all" joins them.
        storage, cache, cache_size, timeout, retries: For remote files, as in `read`.
        name: The stage's name in messages and statistics.
    """
    names, row_length, given = names_in(pattern), checks.whole("row_length", row_length), _checked_dtype(dtype)
    settings = storage_settings(names, storage, timeout, retries)
    settings = settings.with_cache(cache, checks.parse_bytes("cache_size", cache_size))
    # Without the cache, which would fetch whole files for the sake of their headers.
    with temporary_access(settings.without_cache()) as access:
        listed = find(access, names, partial(of_one_split, access, split, None, _may_hold_tokens))
        check_folders_only(listed, split, None)
        found, known = _token_files(listed), {file.location for file in listed}
        check_shards([path_shown(file.location) for file in found if file.below is not None], "")
        files = for_each(lambda file: _examined(access, file.location, known, given), found)
    collection = Collection(found, (), Options(), settings)
    indexes = [FileIndex(file.info, range(file.layout.tokens // row_length)) for file in files]
    source = TokenSource(
        name=name or "tokens", collection=collection, indexes=indexes, files=files, row_length=row_length
    )
    if not source.total:
        longest = max(file.layout.tokens for file in files)
        raise ValueError(
            f"{collection.show()} has no rows: lower row_length={row_length} to at most {longest:,} tokens"
        )
    return Pipeline((source,))


def _checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        # What `int` means differs between systems.
        found = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
        if found.kind in "iu" and dtype is not int:
            return found
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type with a size, such as 'uint16' or np.uint32, not {dtype!r}")


def _may_hold_tokens(path: str) -> bool:
    return not _BESIDE_TOKENS.search(f"/{path}")


def _token_files(listed: list[Found]) -> list[Found]:
    """Any bytes can be read as a bare array, so only its name shows that a file is something else."""
    names = {file: "/" + path_shown(file.location) for file in listed}
    found = [file for file in listed if _may_hold_tokens(names[file])]
    if not found:
        raise ValueError(
            f"{redact(listed[0].location)} is no file of token ids, by its name. Name the arrays, such as Megatron's "
            ".bin files; for text or records, use read()"
        )
    inside = [file for file in found if file.below is not None]
    if 0 < len(others := [file for file in inside if not _TOKENS.search(names[file])]) < len(inside):
        raise ValueError(
            f"it is unclear whether {redact(others[0].location)} holds tokens, as the folder's .bin, .npy or .ds files "
            "do: name the files with a glob"
        )
    if packed := next((file for file in found if _PACKED.search(names[file])), None):
        raise ValueError(
            f"{redact(packed.location)} is compressed or a container, and tokens() reads plain arrays: "
            "unpack it, or leave it out of the pattern"
        )
    return found


def _examined(access: Access, location: str, listed: set[str], dtype: np.dtype[Any] | None) -> TokenFile:
    with closing(File(access, location)) as file, ExitStack() as stack:
        index = None
        if (beside := _BIN.sub(".idx", location, count=1)) != location:
            index = stack.enter_context(closing(File(access, beside)))
            try:
                index.stat()
            except FetchError as error:
                if beside in listed or not is_missing(error):
                    raise
                index = None
        layout = layout_of(file, index, dtype)
        return TokenFile(location, file.stat(), layout)


@dataclass(frozen=True, kw_only=True)
class TokenSource(NumberedFiles):
    files: Sequence[TokenFile]
    row_length: int

    @cached_property
    def _is_local(self) -> bool:
        return all(local_path(file.location) is not None for file in self.files)

    def length(self, upstream: Length) -> Length:
        return self.count

    def signature(self) -> str:
        return self._signature(f"rows of {self.row_length} tokens")

    def show(self) -> str:
        return show_source(self.name, [self.collection.show(), str(self.row_length)], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        access = self.collection.access(planned, context, context.meters.stage(planned.key, self.name))
        # Scattered remote rows need a request each, and only separate calls run at once.
        scattered = self.permuted or self.selection is not None or context.spec is not None
        kind = TokenRows if scattered and not self._is_local else ListedTokenRows
        call_bytes = min(_LIST_BYTES, context.budget.limit // 16)
        rows = context.engine.resource((planned.key, "rows"), lambda: kind(access, self, 4 * call_bytes))
        rows.in_columns = planned.tables
        list_size = max(1, call_bytes // (8 * self.row_length + 512))
        source = dataclasses.replace(self._as_source(rows, CheckedOptions()), per_call=list_size)
        return dataclasses.replace(planned, stage=source).open(context, saved)
