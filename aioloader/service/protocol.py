"""The wire format, without I/O. docs/reference.md describes the messages.

Each side first sends `PREAMBLE`. A frame is then a 4-byte big-endian length, a msgpack map of that length, and
the raw buffers whose sizes the map lists under "buffers". Nothing is pickled: the receiver builds only data, and errors
that it knows.
"""

import builtins
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

import aioloader.errors as errors
from aioloader.errors import FormatError, LoaderError
from aioloader.tensors import codec
from aioloader.tensors.codec import describe_array, describe_tensor, loads, simplify, view_array, view_tensor

VERSION = 2
_MAGIC = b"AIOLOAD"
PREAMBLE = _MAGIC + bytes([VERSION])

HELLO_BYTES = 4096  # for a peer that has not proved that it has the token
REQUEST_BYTES = 1 << 24
BATCH_BYTES = (1 << 32) - 1
PING = 2.0
_APART = 98  # an ext value whose data says which buffer a tensor or an array is in
_DETAILS = ("sample", "stack", "url", "status", "file", "offset", "line")


class ProtocolError(LoaderError):
    """The peer does not speak this protocol."""


class Frame(NamedTuple):
    fields: dict[str, Any]
    buffers: Sequence[Any] = ()

    @property
    def kind(self) -> str:
        kind: str = self.fields["type"]
        return kind

    @property
    def nbytes(self) -> int:
        return len(self.fields.get("value", b"")) + sum(map(len, self.buffers))

    def get(self, name: str, kind: Any) -> Any:
        value = self.fields.get(name)
        if not isinstance(value, kind):
            raise ProtocolError(f"a {self.kind!r} message has a bad {name!r}")
        return value

    def encode(self) -> list[Any]:
        """The pieces to send. The buffers are not copied."""
        sizes = {"buffers": list(map(len, self.buffers))} if self.buffers else {}
        head = msgpack.packb(self.fields | sizes, default=simplify, unicode_errors="backslashreplace")
        check_size(len(head) + sum(map(len, self.buffers)))
        return [len(head).to_bytes(4) + head, *self.buffers]


def check_size(nbytes: int) -> None:
    if nbytes > BATCH_BYTES:
        raise ProtocolError("a batch of 4 GiB or more cannot be served")


def frame(kind: str, **fields: Any) -> Frame:
    return Frame({"type": kind, **fields})


class Decoder:
    """It names the very memory that the next bytes belong in. Nothing is allocated beyond `limit` for a frame."""

    def __init__(self, limit: int, allocate: Callable[[int], Any] | None = None) -> None:
        self.limit = limit
        self._allocate = allocate
        self._done: list[Frame] = []
        self._steps = self._read()
        self.space = next(self._steps)

    def advance(self, count: int) -> list[Frame]:
        """`count` bytes were put at the start of `space`. Returns the frame that this completes, if any."""
        self.space = self.space[count:]
        while not self.space:
            self.space = next(self._steps)
        done, self._done = self._done, []
        return done

    def _read(self) -> Generator[memoryview, None, None]:
        for expected in _MAGIC:  # byte by byte, so that garbage is refused at its first
            yield memoryview(found := bytearray(1))
            if found[0] != expected:
                raise ProtocolError("it does not speak aioloader's protocol (or only one side uses TLS)")
        yield memoryview(found := bytearray(1))
        if found[0] != VERSION:
            raise ProtocolError(
                f"one side speaks version {found[0]} of the protocol, and the other {VERSION}: "
                "give the server and its clients the same aioloader"
            )
        while True:
            yield from self._frame()

    def _frame(self) -> Generator[memoryview, None, None]:
        yield memoryview(prefix := bytearray(4))
        length = self._within(int.from_bytes(prefix))
        yield memoryview(head := bytearray(length))
        try:
            fields = loads(head, max_depth=16)
        except FormatError as error:
            raise ProtocolError(f"a frame is not valid: {error}") from None
        if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
            raise ProtocolError("a frame is not a map with a type")
        sizes, buffers = fields.pop("buffers", []), []
        if not isinstance(sizes, list) or not all(type(size) is int and size >= 0 for size in sizes):
            raise ProtocolError("a frame's buffers are not a list of sizes")
        self._within(length + sum(sizes))
        for size in sizes:
            if self._allocate is None:
                raise ProtocolError("only a server sends buffers")
            buffers.append(self._allocate(size))
            yield memoryview(buffers[-1])
        self._done.append(Frame(fields, buffers))

    def _within(self, size: int) -> int:
        if size > self.limit:
            raise ProtocolError(f"a frame of {size:,} bytes is over the limit of {self.limit:,}")
        return size


def pack(value: Any) -> tuple[bytes, list[memoryview]]:
    buffers: list[memoryview] = []

    def simplify(item: Any) -> Any:
        if not codec.is_one_block(item):
            return codec.simplify(item)
        raw = describe_tensor(item) if isinstance(item, torch.Tensor) else describe_array(item)
        buffers.append(raw.data)
        return msgpack.ExtType(_APART, msgpack.packb([torch.is_tensor(item), raw.dtype, raw.shape, len(buffers) - 1]))

    return msgpack.packb(value, default=simplify, strict_types=True), buffers


def unpack(data: bytes, buffers: Sequence[NDArray[np.uint8]]) -> Any:
    """Its tensors and arrays are views of `buffers`."""

    def build(code: int, description: bytes) -> Any:
        if code != _APART:
            return codec.plain_ext(code, description)
        is_tensor, dtype, shape, number = codec.loads(description)
        return (view_tensor if is_tensor else view_array)(dtype, shape, buffers[number])

    return codec.unpack(data, len(data), codec.MAX_DEPTH, build)


def describe_error(error: BaseException) -> dict[str, Any]:
    kinds = [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__]
    details = {name: getattr(error, name, None) for name in _DETAILS} if isinstance(error, errors.LoaderError) else {}
    causes = traceback.format_exception_only(error.__cause__) if error.__cause__ else []
    return {
        "kinds": kinds,
        "message": str(error),
        "notes": [*map(str, getattr(error, "__notes__", ())), *(f"caused by {line.strip()}" for line in causes[:1])],
        "details": {name: value for name, value in details.items() if isinstance(value, str | int)},
    }


def build_error(description: dict[str, Any]) -> Exception:
    """Of its own type if that is a built-in one or ours; else of the nearest such, with its own type's name."""
    (_, own), message = description["kinds"][0], description["message"]
    error: Exception = errors.LoaderError(f"{own}: {message}")
    for module, name in description["kinds"]:
        kind = getattr({"builtins": builtins, errors.__name__: errors}.get(module), name, None)
        known = isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception
        if known and kind is not None and not issubclass(kind, StopIteration | StopAsyncIteration):
            with suppress(TypeError):  # It takes more than a message.
                error = kind(message if name == own else f"{own}: {message}")
                break
    vars(error).update({name: value for name, value in description["details"].items() if name in _DETAILS})
    for note in description["notes"]:
        error.add_note(note)
    return error
