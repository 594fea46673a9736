"""The errors that aioloader raises itself, and its logger. A user's own exception keeps its type."""

import logging


class LoaderError(Exception):
    """The base class of every error that aioloader raises itself while loading."""


class SampleTimeout(LoaderError, TimeoutError):
    """A call ran past its `timeout`. `sample` identifies the sample, and `stack` is where the call was."""

    def __init__(self, message: str, sample: object = None, stack: str = "") -> None:
        super().__init__(message)
        self.sample = sample
        self.stack = stack


class BatchTimeout(SampleTimeout, RuntimeError):
    """`DataLoader(timeout=)` ran out. It is a RuntimeError, as programs written for torch expect."""


class WorkerDied(LoaderError, RuntimeError):
    """A worker process ended during a call. `sample` identifies the sample. `stack` is its last stack, if known."""

    def __init__(self, message: str, sample: object = None, stack: str = "") -> None:
        super().__init__(message)
        self.sample = sample
        self.stack = stack


class FetchError(LoaderError):
    """A URL or path could not be read. `url` has no query or credentials. `status` is the HTTP status, or None."""

    def __init__(self, message: str, url: str = "", status: int | None = None) -> None:
        super().__init__(message)
        self.url = url
        self.status = status


class FetchTimeout(FetchError, SampleTimeout):
    """The last try at a URL or path ran past `timeout`."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message, url)
        self.sample = url


class NothingMatches(FetchError, FileNotFoundError):
    """A pattern names no file."""


class FormatError(LoaderError, ValueError):
    """A file or a value is truncated, corrupt or not of its format.

    `file` names the file. `offset` (in bytes) or `line` says where in it, when that is known.
    """

    def __init__(self, message: str, file: str = "", offset: int | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.file = file
        self.offset = offset
        self.line = line


class CollateError(LoaderError, RuntimeError):
    """Samples do not fit into one batch. The message names the field and the samples that differ."""


class StateError(LoaderError):
    """A saved state is damaged, or belongs to another loader. The message says what differs."""


class Overloaded(LoaderError):
    """A `Batcher`'s queue is full, so the request was refused without being run. It may be tried again later."""


log = logging.getLogger("aioloader")
