"""Bytes, a path, a Hugging Face struct or a URL, as a file that a decoder can seek in."""

import io
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from aioloader.errors import FormatError, LoaderError
from aioloader.executors.job import current_job
from aioloader.formats.declared import RemotePath
from aioloader.media.containers import SeekableFile
from aioloader.order.identity import PARTS, RECORD, Identity
from aioloader.sources.read.read import storage_settings
from aioloader.storage.addresses import redact
from aioloader.storage.file import File, temporary_access
from aioloader.storage.local import cannot_read, local_path
from aioloader.storage.reach import Reach

MediaInput = bytes | bytearray | memoryview | str | os.PathLike[str] | Mapping[str, Any]

_BLOCK = 1 << 18
_MOST_AT_ONCE = 32  # blocks
_MOST_KEPT = 128


class RemoteBlocks:
    """Answers a decoder's many small reads from a few large ranges. They grow while it reads straight on."""

    def __init__(self, file: File) -> None:
        self._file = file
        # Reading first saves a request: the answer tells the size.
        self._blocks = OrderedDict({0: file.range(0, _BLOCK)})
        self.size = file.size()
        self._next, self._count = 1, 1

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        numbers = range(start // _BLOCK, -(-stop // _BLOCK)) if start < stop else ()
        return b"".join(self._block(n)[max(0, start - n * _BLOCK) : stop - n * _BLOCK] for n in numbers)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            self._count = min(2 * self._count, _MOST_AT_ONCE) if number == self._next else 1
            self._next = next(
                (n for n in range(number, number + self._count) if n in self._blocks), number + self._count
            )
            data = self._file.range(number * _BLOCK, min(self._next * _BLOCK, self.size))
            for n in range(self._next - number):
                self._blocks[number + n] = data[n * _BLOCK : (n + 1) * _BLOCK]
            while len(self._blocks) > _MOST_KEPT:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(number)
        return self._blocks[number]


class DecoderFile(SeekableFile):
    """The decoders call this from C, which would lose an exception. So it keeps the first, and then reads nothing."""

    failure: BaseException | None = None

    def read(self, size: int, /) -> bytes:
        try:
            return super().read(size) if self.failure is None else b""
        except BaseException as error:
            self.failure = error
            return b""


@contextmanager
def open_media(
    data: MediaInput, kind: str, storage: Mapping[str, Any] | None, timeout: float | None, retries: int
) -> Iterator[SeekableFile]:
    """What the block raises becomes a FormatError that names the file, unless reading it failed."""
    content, name = _content(data)
    with ExitStack() as stack:
        if isinstance(content, bytes):
            file = DecoderFile(lambda start, stop: content[start:stop], len(content))
        elif (path := local_path(content)) is not None:
            file = _local(stack, path)
        else:
            access = stack.enter_context(temporary_access(storage_settings([content], storage, timeout, retries)))
            blocks = RemoteBlocks(stack.enter_context(closing(File(access, content))))
            file = DecoderFile(blocks.read, blocks.size)
        try:
            yield file
        except (ImportError, LoaderError):
            if file.failure is None:
                raise
        except Exception as error:  # the decoders' libraries raise errors of every type for bad data
            if type(error) is MemoryError:  # FFmpeg's subclass is its answer to an absurd size in the file.
                raise
            if file.failure is None:
                what = name or f"a {kind} of {len(content):,} bytes"
                reason = getattr(error, "strerror", None) or getattr(error, "error_string", None) or error
                raise FormatError(f"{what}: {reason}", name) from error
        if file.failure is not None:
            raise file.failure


def _content(data: MediaInput) -> tuple[bytes | str, str]:
    """The bytes or where they are, and a name for messages."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data), ""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data), redact(os.fspath(data))
    if not (isinstance(data, Mapping) and "bytes" in data):
        raise TypeError(f"data must be bytes, a path, a URL or a dict of 'bytes' and 'path', not {type(data).__name__}")
    path = data.get("path") or ""
    if data["bytes"] is not None:
        return bytes(data["bytes"]), redact(path)
    try:
        return path_of_struct(data), path
    except ValueError as error:
        raise FormatError(f"{redact(path)!r}: {error}", redact(path)) from None


def _local(stack: ExitStack, path: str) -> DecoderFile:
    def read(start: int, stop: int) -> bytes:
        try:
            file.seek(start)
            return file.read(stop - start)
        except OSError as error:
            raise cannot_read(path, error) from error

    try:
        file = stack.enter_context(io.BufferedReader(io.FileIO(path)))
        return DecoderFile(read, file.seek(0, os.SEEK_END))
    except (OSError, ValueError) as error:
        raise cannot_read(path, error) from error


def bytes_of_struct(struct: Mapping[str, Any]) -> bytes:
    """Hugging Face's `datasets` keeps a file as its bytes, or as only a path."""
    if struct["bytes"] is not None:
        return bytes(struct["bytes"])
    return Path(path_of_struct(struct)).read_bytes()


def path_of_struct(struct: Mapping[str, Any]) -> str:
    """For one without bytes. A dataset must not decide which of the user's files or hosts are read."""
    path: str = struct.get("path") or ""
    if type(path) is RemotePath or _sample_is_remote():
        raise ValueError("it has no bytes, and a remote table may not name a local file: to read it, pass its 'path'")
    if not os.path.isfile(path):
        raise ValueError("it has no bytes, and its path is not a file on this machine: to fetch it, pass its 'path'")
    return path


def _sample_is_remote() -> bool:
    """Whether a stage is being called on what `read` has streamed from a file that is not on this machine."""
    if (job := current_job.get()) is None or job.step is None:
        return False
    at = len(job.results)
    return any(map(_is_remote, job.ids if job.steps[job.step].list_size else job.ids[at : at + 1]))


def _is_remote(identity: Identity) -> bool:
    if isinstance(identity, int):
        return False
    tag, inner, detail = identity
    if tag == RECORD:
        return not Reach.of_table(detail[1]).local
    return any(map(_is_remote, detail if tag == PARTS else (inner,)))
