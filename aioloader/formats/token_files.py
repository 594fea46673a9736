"""Where the token ids lie in a file, and what type they have: bare arrays, .npy, llm.c and Megatron."""

import io
import math
import struct
from typing import Any, NamedTuple, NoReturn

import numpy as np

from aioloader.formats.base import error_in
from aioloader.formats.reader import ByteSource

_HEAD = 1 << 14  # NumPy refuses a longer header
_NPY = b"\x93NUMPY"
_LLMC_HEADER = 1024
_LLMC_TYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLMC_VERSIONS = (1, 7)
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    start: int  # in bytes
    tokens: int


def layout_of(file: ByteSource, index: ByteSource | None, dtype: np.dtype[Any] | None) -> TokenLayout:
    """It accounts for every byte of the file. `index` is the .idx beside it, and `dtype` what the user gave."""
    head, size = file.range(0, min(_HEAD, file.size())), file.size()
    if index is not None:
        told_by, layout = index.name, _megatron(index)
    elif head.startswith(_NPY):
        told_by, layout = "its .npy header", _npy(file, head)
    elif head[:4] in _LLMC_TYPES:
        told_by, layout = "its llm.c header", _llmc(file, head)
    elif dtype is None:
        _fail(
            file,
            "it has no header, and no Megatron .idx beside it, so the type of its tokens cannot be known. "
            "Pass the one that it was written with, such as dtype='uint16' or dtype='uint32'",
        )
    elif size % dtype.itemsize:
        _fail(file, f"its {size:,} bytes are no whole number of {dtype.name}: it is cut short, or of another dtype")
    else:
        return TokenLayout(dtype, 0, size // dtype.itemsize)
    if dtype is not None and dtype.name != layout.dtype.name:
        _fail(file, f"{told_by} says {layout.dtype.name}, but dtype={dtype.name!r} was given: leave dtype out")
    if size != (expected := layout.start + layout.tokens * layout.dtype.itemsize):
        _fail(
            file,
            f"{told_by} says {layout.tokens:,} tokens of {layout.dtype.name}, which take {expected:,} bytes, but it "
            f"has {size:,}: {'it is cut short' if size < expected else 'the rest is unaccounted for'}",
        )
    return layout


def _npy(file: ByteSource, head: bytes) -> TokenLayout:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        major, _ = npy.read_magic(stream)
        # Version 3 differs from 2 only in the encoding of the names of fields.
        read = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}[major]
        shape, fortran_order, dtype = read(stream)
    except Exception:  # It is a Python literal, whose parser has errors of many kinds.
        _fail(file, "its .npy header is damaged or cut short")
    if dtype.kind not in "iu":
        _fail(file, f"it holds {dtype.name}, and token ids are integers")
    if not all(0 <= length < 1 << 63 for length in shape) or len(shape) > 64:
        _fail(file, "its .npy header has an impossible shape")
    if fortran_order and sum(length > 1 for length in shape) > 1:
        _fail(file, "its rows are stored in Fortran order: save np.ascontiguousarray(array) instead")
    return TokenLayout(dtype, stream.tell(), math.prod(shape))


def _llmc(file: ByteSource, head: bytes) -> TokenLayout:
    if len(head) < _LLMC_HEADER:
        _fail(file, "its llm.c header is cut short")
    version, count = struct.unpack_from("<II", head, 4)
    if version not in _LLMC_VERSIONS:
        _fail(file, f"its llm.c header has the unknown version {version}")
    return TokenLayout(np.dtype(_LLMC_TYPES[head[:4]]), _LLMC_HEADER, count)


def _megatron(index: ByteSource) -> TokenLayout:
    """Its sequences lie end to end, so the last one tells the size."""
    size, start = index.size(), _MEGATRON_HEADER.size
    head = index.range(0, min(start, size))
    if not _MEGATRON.startswith(head[: len(_MEGATRON)]):
        _fail(index, "it is no Megatron index. If the .bin beside it is a bare array, move it away and pass dtype=")
    if len(head) < start:
        _fail(index, "its header is cut short")
    _, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(head)
    if version != 1:
        _fail(index, f"it has the unknown version {version}")
    if code not in _MEGATRON_TYPES:
        _fail(index, f"its dtype code is {code}, which is no integer's")
    # A multimodal one has a further byte for each sequence.
    if size - (start + 12 * sequences + 8 * boundaries) not in (0, sequences):
        _fail(index, f"its {size:,} bytes do not fit its {sequences:,} sequences: it is damaged or cut short")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    if not sequences:
        return TokenLayout(dtype, 0, 0)
    length, offset = (
        int.from_bytes(index.range(stop - width, stop), "little", signed=True)
        for stop, width in ((start + 4 * sequences, 4), (start + 12 * sequences, 8))
    )
    if length < 0 or offset < 0 or offset % dtype.itemsize:
        _fail(index, "its last sequence has an impossible place")
    return TokenLayout(dtype, 0, offset // dtype.itemsize + length)


def _fail(file: ByteSource, reason: str) -> NoReturn:
    raise error_in(file.name, reason) from None
