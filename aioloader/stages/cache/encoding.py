"""An entry's bytes: the length of a head, the head, and the data of its arrays and tensors.

The head is what `dumps` writes, with a reference in the place of each of those. So they need not be copied out.
"""

import struct
from typing import Any

import msgpack
import numpy as np
import torch

from aioloader.stages.cache.packs import Buffer
from aioloader.tensors import codec

_LENGTH = struct.Struct("<Q")
_CODE, _REFERENCE = 97, b"data"  # the codec's own type of ext value
_ALIGNMENT = 16


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def encode(value: Any) -> Buffer:
    pieces: list[tuple[int, memoryview]] = []

    def end() -> int:
        return pieces[-1][0] + len(pieces[-1][1]) if pieces else 0

    def simplify(part: Any) -> Any:
        if not codec.is_one_block(part):
            return codec.simplify(part)
        raw = codec.describe_array(part) if isinstance(part, np.ndarray) else codec.describe_tensor(part)
        pieces.append((start := _aligned(end()), raw.data))
        reference = isinstance(part, torch.Tensor), raw.dtype, raw.shape, start, end()
        return msgpack.ExtType(_CODE, _REFERENCE + msgpack.packb(reference))

    head = msgpack.packb(value, default=simplify, strict_types=True)
    head = _LENGTH.pack(len(head)) + head
    base = _aligned(len(head)) if pieces else len(head)
    entry = np.zeros(base + end(), np.uint8)  # The gaps must not show what the memory held before.
    entry.data[: len(head)] = head
    for start, data in pieces:
        entry.data[base + start : base + start + len(data)] = data
    return entry


def decode(entry: Buffer) -> Any:
    """The value takes over the memory of `entry`."""
    head_end = _LENGTH.size + _LENGTH.unpack_from(entry.data)[0]

    def resolve(code: int, data: bytes) -> Any:
        if code != _CODE or not data.startswith(_REFERENCE):
            return codec.plain_ext(code, data)
        is_tensor, dtype, shape, start, end = msgpack.unpackb(data[len(_REFERENCE) :])
        part = entry[_aligned(head_end) :][start:end]
        if 2 * len(part) < len(entry):  # Whoever keeps only this part would keep all of that memory.
            part = part.copy()
        return codec.view_tensor(dtype, shape, part) if is_tensor else codec.view_array(dtype, shape, part)

    return codec.unpack(entry.data[_LENGTH.size : head_end], head_end, codec.MAX_DEPTH, resolve)
