"""`tokens`: files of token ids as an indexed source of rows."""

import dataclasses
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import DTypeLike

from aioloader import checks
from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.stage import Length, PlannedStage
from aioloader.engine.stream import Stream
from aioloader.errors import FetchError
from aioloader.formats.base import Options
from aioloader.formats.token_files import layout_of
from aioloader.order.identity import Identity, index_of
from aioloader.pipeline import Pipeline
from aioloader.sources.base import show_source
from aioloader.sources.dataset import DatasetSource, Indexed
from aioloader.sources.files.collection import Collection
from aioloader.sources.files.folders import check_folders_only, of_one_split
from aioloader.sources.files.read import RETRIES, TIMEOUT, storage_settings
from aioloader.sources.files.shard_names import check_shards
from aioloader.sources.files.streamed import network_for
from aioloader.sources.files.threads import for_each
from aioloader.sources.token_rows import ListedTokenRows, TokenFile, TokenRows, first_rows
from aioloader.storage.access import Access, temporary_access
from aioloader.storage.addresses import redact
from aioloader.storage.file import File, local_path
from aioloader.storage.listing import Found, Pattern, find, names_in, path_shown
from aioloader.storage.settings import CACHE_SIZE, Folder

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
    source = TokenSource(name=name or "tokens", collection=collection, files=files, row_length=row_length)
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
                # To those who may not list it, a bucket answers 403 for a key that is not there.
                absent = error.status in (403, 404) or isinstance(error.__cause__, FileNotFoundError)
                if beside in listed or not absent:
                    raise
                index = None
        layout = layout_of(file, index, dtype)
        return TokenFile(location, file.stat(), layout)


@dataclass(frozen=True, kw_only=True)
class TokenSource(Indexed):
    collection: Collection
    files: Sequence[TokenFile]
    row_length: int

    calls_function: ClassVar[bool] = True

    @cached_property
    def _firsts(self) -> list[int]:
        return first_rows(self.files, self.row_length)

    @cached_property
    def _is_local(self) -> bool:
        return all(local_path(file.location) is not None for file in self.files)

    @property
    def total(self) -> int:
        return self._firsts[-1]

    def length(self, upstream: Length) -> Length:
        return self.count

    def signature(self) -> str:
        return f"{self._signature(f'rows of {self.row_length} tokens')} (file list {self.collection.fingerprint})"

    def locate(self, identity: Identity) -> tuple[str, int]:
        number = bisect_right(self._firsts, index := index_of(identity)) - 1
        return redact(self.files[number].location), index - self._firsts[number]

    def show(self) -> str:
        return show_source(self.name, [self.collection.show(), str(self.row_length)], self.permuted)

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        network = network_for(planned, context, self.collection, context.meters.stage(planned.key, self.name))
        # Scattered remote rows need a request each, and only separate calls run at once.
        scattered = self.permuted or self.selection is not None or context.spec is not None
        kind = TokenRows if scattered and not self._is_local else ListedTokenRows
        call_bytes = min(_LIST_BYTES, context.budget.limit // 16)
        rows = context.engine.resource(
            (planned.key, "rows"), lambda: kind(Access(network), self.files, self.row_length, 4 * call_bytes)
        )
        source = DatasetSource.of(rows, self.name, CheckedOptions(on="thread"))  # in a worker too
        list_size = max(1, call_bytes // (8 * self.row_length + 512))
        source = dataclasses.replace(source, permuted=self.permuted, selection=self.selection, per_call=list_size)
        return dataclasses.replace(planned, stage=source).open(context, saved)
