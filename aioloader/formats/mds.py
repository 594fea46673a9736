"""MosaicML's MDS shards. Numbers are little-endian, and those below have 4 bytes.

shard  = the number of samples, the offset of each and of the end, JSON that describes the columns, the samples
sample = the size of each column whose size varies, then the bytes of every column
"""

import json
import math
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aioloader.checks import require
from aioloader.formats.base import HEAD_BYTES, Item, Mark, Options, actual_kind, error_in
from aioloader.formats.compression import MAGIC_BYTES, codec_of
from aioloader.formats.declared import ImageBytes
from aioloader.formats.streaming import SizedParser
from aioloader.tensors.codec import deeper_than

_Decoder: TypeAlias = Callable[[bytes], Any]

_VERSION = 2
_LARGEST_DESCRIPTION = 1 << 24
_TABLE_ALWAYS_ALLOWED = 1 << 26
_REFUSED = {"br": "brotli", "snappy": "snappy"}  # neither has a magic number
# A dtype's code is its bits, plus 1 if it is signed and 2 if it is a float.
_CODED_DTYPES = {
    8 * size + at: np.dtype(f"<{kind}{size}")
    for size in (1, 2, 4, 8)
    for at, kind in enumerate("ui" if size == 1 else "uif")
}
_DTYPES = {dtype.name: dtype for dtype in _CODED_DTYPES.values()}
_INT = struct.Struct("<q")


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    (value,) = np.frombuffer(data, dtype)
    return value


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> NDArray[Any]:
    """The data begins with whatever the encoding's name leaves out."""
    at = 0
    if dtype is None:
        dtype, at = _CODED_DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    return np.ndarray(shape, dtype, _exactly(data[at:], math.prod(shape) * dtype.itemsize))


def _exactly(data: bytes, size: int) -> bytearray:
    if len(data) != size:
        raise ValueError(f"its shape needs {size:,} bytes, but it has {len(data):,}")
    return bytearray(data)


def _pixels(data: bytes) -> Any:
    pillow = require("PIL.Image", "images", "Reading a pil column")
    width, height, letters = struct.unpack_from("<3I", data)
    pixels = data[12 + letters :]
    if max(width, 1) * max(height, 1) > 8 * len(data):  # Pillow would allocate them first
        raise ValueError(f"it has too few bytes for {width} by {height} pixels")
    return pillow.frombytes(data[12 : 12 + letters].decode(), (width, height), pixels)


def _list(decoder: _Decoder, count_at: int, data: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, count_at)
    sizes = struct.unpack_from(f"<{count}I", data, count_at + 4)
    bounds = list(accumulate(sizes, initial=count_at + 4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError("the sizes of its images do not add up")
    return [decoder(data[start:stop]) for start, stop in pairwise(bounds)]


def _json(max_depth: int, data: bytes) -> Any:
    value = json.loads(data.decode())
    if data.count(b"[") + data.count(b"{") > max_depth and deeper_than(value, max_depth):
        raise ValueError(f"it nests over the limit of {max_depth}: raise max_depth= if that is right")
    return value


_DECODERS: dict[str, _Decoder] = {
    "bytes": bytes,
    "pkl": bytes,
    "str": bytes.decode,
    "int": lambda data: _INT.unpack(data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "jpeg": ImageBytes,
    "png": ImageBytes,
    "pil": _pixels,
    "jpeg_array": partial(_list, ImageBytes, 0),
    "jpegarray": partial(_list, ImageBytes, 0),
    "list[jpeg]": partial(_list, ImageBytes, 4),
    "list[png]": partial(_list, ImageBytes, 4),
    "list[pil]": partial(_list, _pixels, 4),
    **{name: partial(_scalar, dtype) for name, dtype in _DTYPES.items()},
}


def _decoder(encoding: str, max_depth: int) -> _Decoder | None:
    match encoding.split(":"):
        case ["json"]:
            return partial(_json, max_depth)
        case ["ndarray"] | ["ndarray", ""]:
            return partial(_array, None, None)
        case ["ndarray", dtype] if dtype in _DTYPES:
            return partial(_array, _DTYPES[dtype], None)
        case ["ndarray", dtype, shape] if dtype in _DTYPES and all(n.strip().isdecimal() for n in shape.split(",")):
            return partial(_array, _DTYPES[dtype], tuple(map(int, shape.split(","))))
    return _DECODERS.get(encoding)


class _SampleLayout(NamedTuple):
    """A column is bounded by the sum of the fixed sizes before it, and that of so many of the sizes that vary."""

    varying: struct.Struct
    fixed: int  # the bytes that every sample has
    columns: list[tuple[str, _Decoder, int, int, int, int]]  # the two terms of its start, and of its stop


@lru_cache(64)  # With `indexed=True`, each sample has a parser of its own.
def _layout(described: str, wanted: tuple[str, ...] | None, typed: tuple[str, ...], max_depth: int) -> _SampleLayout:
    columns = json.loads(described)
    varying = struct.Struct(f"<{sum(not size for _, _, size in columns)}I")
    found, fixed, count = {}, varying.size, 0
    for name, encoding, size in columns:
        start = fixed, count
        fixed, count = fixed + size, count + (not size)
        found[name] = encoding, (*start, fixed, count)
    if missing := [name for name in (*(wanted or ()), *typed) if name not in found]:
        raise ValueError(f"there is no column {missing[0]!r}, only {list(found)!s:.500}")
    kept = []
    for name in wanted or found:
        encoding, bounds = found[name]
        if (decoder := _decoder(encoding, max_depth)) is None:
            raise ValueError(f"column {name!r} has the unknown encoding {encoding!r:.100}: leave it out with columns=")
        kept.append((name, decoder, *bounds))
    return _SampleLayout(varying, fixed, kept)


def _header_size(head: bytes) -> int | None:
    """None if a shard cannot begin so."""
    if len(head) < 8:
        return None
    count, first = struct.unpack_from("<2I", head)
    return first if 0 < first - 4 * (count + 2) <= _LARGEST_DESCRIPTION else None


def _read_header(header: bytes) -> tuple[NDArray[np.uint32], list[Any]]:
    """The samples' bounds, and the marks' context."""
    count = int.from_bytes(header[:4], "little")
    bounds = np.frombuffer(header, "<u4", count + 1, 4)
    try:
        config = json.loads(header[4 * (count + 2) :])
        kind, version = config["format"], config["version"]
        sizes = [size or 0 for size in config["column_sizes"]]
        columns = list(zip(config["column_names"], config["column_encodings"], sizes, strict=True))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("this is not an MDS shard, or the description of its columns is corrupt") from None
    if (kind, version) != ("mds", _VERSION):
        raise ValueError(
            f"it is version {version!r:.20} of {kind!r:.20}, and aioloader reads version {_VERSION} of MDS"
        )
    if not columns or any(list(map(type, column)) != [str, str, int] or column[2] < 0 for column in columns):
        raise ValueError("the description of its columns is corrupt")
    if (bounds[1:] <= bounds[:-1]).any():
        raise ValueError("the table of its samples' offsets is corrupt")
    return bounds, [int(bounds[-1]), json.dumps(columns, separators=(",", ":"))]


def codec_of_mds(head: bytes) -> str | None:
    """The count of a plain shard's samples can equal a compression's magic number."""
    return None if _header_size(head) else codec_of(head)


class MdsParser(SizedParser):
    """A mark's context is the shard's size, and JSON of each column's name, encoding and size (0 if it varies)."""

    stores_index = True

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._stops: Any = iter(())  # of the samples to come. Without the header, their own sizes must do

    @staticmethod
    def stored_starts(read_range: Callable[[int, int], bytes], size: int, name: str) -> tuple[Any, Any] | None:
        head = read_range(0, min(size, HEAD_BYTES)) if size else b""
        if codec_of_mds(head[:MAGIC_BYTES]):
            return None
        try:
            if (first := _header_size(head)) is None:
                raise ValueError(_not_a_shard(head, name))
            if first > size:
                raise ValueError("the file is truncated in its header")
            bounds, context = _read_header(read_range(0, first))
            if bounds[-1] != size:
                cause = "is truncated" if size < bounds[-1] else "goes on after its last sample"
                raise ValueError(f"the file {cause}: it has {size:,} bytes, and its header says {bounds[-1]:,}")
        except ValueError as error:
            raise error_in(name, str(error), 0) from None
        return bounds.astype(np.uint64), context

    def _parse(self, data: bytes, at: int, final: bool) -> int:
        if self._context is not None:
            return self._parse_samples(data, at)
        if (first := _header_size(data)) is None:
            return self._fail(_not_a_shard(data, self.name)) if final or len(data) >= HEAD_BYTES else HEAD_BYTES
        if first > max(self.options.limits.max_record_bytes, _TABLE_ALWAYS_ALLOWED):
            return self._fail(self.options.limits.too_large(f"the header claims {first:,} bytes,"))
        if len(data) < first:
            return self._fail("the file is truncated in its header") if final else first
        try:
            bounds, self._context = _read_header(data[:first])
        except ValueError as error:
            return self._fail(str(error))
        self._offset, self._stops = first, iter(bounds[1:].astype(np.uint32).data)
        return self._parse_samples(data, first)

    def _parse_samples(self, data: bytes, at: int) -> int:
        (end, described), options = self._context, self.options
        try:
            layout = _layout(described, options.columns, tuple(options.types), options.limits.max_depth)
        except ValueError as error:
            return self._fail(str(error))
        varying, limit = layout.varying, options.limits.max_record_bytes
        while self._offset < end:
            if at + varying.size > len(data):
                return at + varying.size
            sums = [0, *accumulate(varying.unpack_from(data, at))]
            length = layout.fixed + sums[-1]
            if self._offset + length > end:
                return self._fail("the file is corrupt: a sample claims to go on after the shard's end")
            if length > limit:
                return self._fail(options.limits.too_large(f"the sample claims {length:,} bytes,"))
            if at + length > len(data):
                return at + length
            if next(self._stops, None) not in (None, self._offset + length):
                return self._fail("the file is corrupt: the sizes of a sample's columns do not fit its offsets")
            self._give(self._sample(data, at, sums, layout), length)
            at += length
        if at < len(data):
            return self._fail("there is data after the last sample (shards cannot be joined with cat)")
        return at + 1

    def _sample(self, data: bytes, at: int, sums: list[int], layout: _SampleLayout) -> Item:
        sample = {}
        for name, decoder, start, before, stop, through in layout.columns:
            try:
                sample[name] = decoder(data[at + start + sums[before] : at + stop + sums[through]])
            except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
                return self._bad(f"column {name!r} cannot be decoded ({error!s:.200})", offset=self._offset)
        return self._typed(sample) if self.options.types else sample

    def _check_end(self) -> None:
        if self._offset < (end := self._context[0]):
            self._fail(f"the file is truncated between two samples: its header says that it has {end:,} bytes")


def _not_a_shard(head: bytes, name: str) -> str:
    if codec := _REFUSED.get(name.rpartition(".")[2].lower()):
        return f"{codec} compression is not supported: decompress the shards, or write them with compression='zstd'"
    if what := actual_kind(head):
        return f"this is not an MDS shard but {what}"
    return (
        "the file is truncated in its header" if len(head) < 8 else "this is not an MDS shard, or its header is corrupt"
    )
