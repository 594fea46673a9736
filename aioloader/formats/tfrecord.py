"""TFRecord files of tf.Example. Numbers are little-endian, and checksums are CRC-32C, masked.

    record  = the length of the Example (8 bytes), its checksum (4), the Example, its checksum (4)
    Example = {1: {1: repeated {1: name, 2: {1 (bytes), 2 (floats) or 3 (integers): {1: repeated value}}}}}

The protobuf is parsed here. That is faster than the library, and an unknown field, which the library passes over,
shows that a record is something else.
"""

import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader.extras import require
from aioloader.formats.base import Item, Mark, Options
from aioloader.formats.compression import ZLIB_MAGIC, codec_of
from aioloader.formats.sized import SizedParser
from aioloader.formats.sniff import HEAD_BYTES, impostor
from aioloader.log import log

# Its kind, and then a list of bytes, or the numbers as one packed list.
_Feature: TypeAlias = tuple[int, Any]

_HEAD = struct.Struct("<QI")
_FRAMING = _HEAD.size + 4
_FIRST, _SECOND = 0x0A, 0x12  # the tags of fields 1 and 2, where a length follows
_BYTES, _FLOATS, _INTEGERS = 0x0A, 0x12, 0x1A
_VARINT, _FIXED = 0x08, 0x0D  # the tags of a number that is not packed
_VALUE_TAGS = {_BYTES: (_FIRST,), _FLOATS: (_FIRST, _FIXED), _INTEGERS: (_FIRST, _VARINT)}
_LONGEST_VARINT = 10
_NOT_LAST = bytes(range(128, 256))
_FLOAT = np.dtype("<f4")

# How many records at the start of a file show which features are single values. Saved states rely on both.
_LOOKED_AT, _LOOKED_AT_BYTES = 100, 1 << 20
_LIST_TYPES = (list, tuple, np.array, np.asarray, torch.tensor, torch.as_tensor)
_SINGLE_TYPES = (int, float, bool, str, bytes)
_LIST_ALWAYS_ALLOWED = 1 << 26

# The tags, lengths and name before a short feature's values recur in most records: its name, kind and whole size.
_known_heads: dict[bytes, tuple[str, int, int]] = {}
_MOST_HEADS = 4096
# For the options of each `read`: whether a feature was a single value, and in which file. None after a warning.
_forms_met: dict[int, dict[str, tuple[bool, str] | None]] = {}


def _checksummer() -> Callable[[bytes], int]:
    crc32c = require("google_crc32c", "tfrecord", "Reading TFRecord").value

    def masked(data: bytes) -> int:
        crc: int = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return masked


def codec_of_tfrecord(head: bytes) -> str | None:
    """The length of a plain file's first record can equal a compression's magic number."""
    codec = "zlib" if ZLIB_MAGIC.match(head) else codec_of(head)
    if codec and len(head) >= _HEAD.size and _checksummer()(head[:8]) == _HEAD.unpack_from(head)[1]:
        return None
    return codec


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it stops."""
    value = shift = 0
    for byte in data[at : at + _LONGEST_VARINT]:
        at += 1
        if byte < 128:
            return value | byte << shift, at
        value |= (byte & 127) << shift
        shift += 7
    raise ValueError("a number in it has no end")


def _fields(data: bytes, at: int, stop: int, tags: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The tag of each field of a message, and the bounds of its value."""
    found = []
    while at < stop:
        tag = data[at]
        if tag not in tags:
            raise ValueError("it has a field that an Example does not have")
        if tag == _VARINT:
            start, at = at + 1, _varint(data, at + 1)[1]
        elif tag == _FIXED:
            start, at = at + 1, at + 5
        else:
            size, start = _varint(data, at + 1)
            at = start + size
        found.append((tag, start, at))
    if at > stop:
        raise ValueError("a field in it is longer than what holds it")
    return found


def _features(data: bytes) -> dict[str, _Feature]:
    features: dict[str, _Feature] = {}
    for tag, at, stop in _fields(data, 0, len(data), (_FIRST, _SECOND)):
        if tag == _SECOND:
            raise ValueError("it seems to be a SequenceExample")
        while at < stop:
            head = data[at : at + data[at + 3] + 10] if at + 3 < stop else b""
            if (known := _known_heads.get(head)) and at + known[2] <= stop:
                name, kind, size = known
                values = data[at + len(head) : at + size]
                features[name] = kind, [values] if kind == _BYTES else values
                at += size
            else:
                at = _add_feature(features, data, at, stop, head)
    return features


def _add_feature(features: dict[str, _Feature], data: bytes, at: int, limit: int, head: bytes) -> int:
    """Returns where it stops. As in any protobuf, a list that comes again goes on, and anything else is replaced."""
    size, start = _varint(data, at + 1)
    if data[at] != _FIRST or (stop := start + size) > limit:
        raise ValueError("its features are not a map")
    name, kind = "", _BYTES
    values: list[tuple[int, int, int]] = []
    for tag, low, high in _fields(data, start, stop, (_FIRST, _SECOND)):
        if tag == _FIRST:
            name = data[low:high].decode()
            continue
        for listed, first, last in _fields(data, low, high, (_BYTES, _FLOATS, _INTEGERS)):
            if listed != kind:
                kind, values = listed, []
            values += _fields(data, first, last, _VALUE_TAGS[kind])
    if values == [(_FIRST, at + len(head), stop)]:
        if len(_known_heads) >= _MOST_HEADS:
            _known_heads.clear()
        _known_heads[head] = name, kind, stop - at
    parts = [data[low:high] for _, low, high in values]
    if kind != _BYTES and len(parts) > 1:
        for part in parts:
            _check_whole(kind, part)
    features[name] = kind, parts if kind == _BYTES else b"".join(parts)
    return stop


def _check_whole(kind: int, packed: bytes) -> None:
    if len(packed) % 4 if kind == _FLOATS else packed[-1:] >= b"\x80":
        raise ValueError("a number in it has no end")


def _count(kind: int, values: Any) -> int:
    return len(values.translate(None, _NOT_LAST)) if kind == _INTEGERS else len(values) // (4 if kind == _FLOATS else 1)


def _unpacked(lists: list[bytes]) -> list[NDArray[np.int64] | None]:
    """Packed lists of integers, all at once since NumPy's calls cost more than a list. None for a corrupt one."""
    data = np.frombuffer(b"".join([*lists, bytes(_LONGEST_VARINT)]), np.uint8)
    bounds = np.flatnonzero(np.concatenate([[True], data[:-_LONGEST_VARINT] < 128]))
    starts = bounds[:-1]
    # Four bytes at a time. `word - 1` finds the first that ends a number, and the rest belong to the next.
    words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    numbers = np.zeros(0, np.uint64)
    chosen: Any = slice(None)
    for step in range(3):
        word = words[4 * step :][starts[chosen]]
        ends = ~word & 0x80808080
        word &= ends ^ (ends - 1)
        bits = (word & 0x7F | word >> 1 & 0x3F80 | word >> 2 & 0x1FC000 | word >> 3 & 0xFE00000).astype(np.uint64)
        if not step:
            numbers, chosen = bits, np.flatnonzero(ends == 0)
        else:
            numbers[chosen] |= bits << np.uint64(28 * step)
            chosen = chosen[ends & (0x8080 if step == 2 else 0x80808080) == 0]
        if not len(chosen):
            break
    cuts = bounds.searchsorted([0, *accumulate(map(len, lists))])
    # Each gets memory of its own, so that a sample that is kept does not keep its neighbours.
    memory = numbers.data
    arrays: list[Any] = [np.frombuffer(bytearray(memory[low:high]), np.int64) for low, high in pairwise(cuts.tolist())]
    for corrupt in set(cuts.searchsorted(chosen, "right").tolist()):
        arrays[corrupt - 1] = None
    return arrays


class _Unfit(Exception):
    """A record is an Example, but not one that the options allow."""


class TfRecordParser(SizedParser):
    """A mark's context lists the features that have exactly one value wherever the first records have them.

    In all of the file those are single values, and the others are lists, unless `types` says which a feature is.
    """

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._checksum = _checksummer()
        self._is_single: dict[str, bool] = {}
        self._needed = 0
        self._problem: str | None = None

    def _parse(self, data: bytes, final: bool) -> int:
        if self._context is None and (needed := self._look_ahead(data, final)):
            return needed
        records: list[tuple[dict[str, Any] | str, int]] = []
        packed: list[tuple[dict[str, Any], str, int]] = []
        for example, length in self._examples(data):
            records.append((self._record(example, packed, len(records)), length))
        arrays = _unpacked([record[name] for record, name, _ in packed]) if packed else []
        for (record, name, number), array in zip(packed, arrays, strict=True):
            record[name] = array
            if array is None:
                records[number] = _not_an_example("a number in it has no end"), records[number][1]
        for item, length in records:
            self._give(self._item(item), length)
        return self._fail(self._problem) if self._problem else self._needed

    def _examples(self, data: bytes) -> Iterator[tuple[bytes | None, int]]:
        """Each Example, or None if it is corrupt, and its record's length. Then sets `_needed` or `_problem`."""
        at, checksum, limit = 0, self._checksum, self.options.limits.max_record_bytes
        while (stop := at + _HEAD.size) <= len(data):
            length, expected = _HEAD.unpack_from(data, at)
            if checksum(data[at : at + 8]) != expected:
                self._problem = "the file is corrupt: the checksum of a record's length is wrong"
                break
            if length > limit:
                self._problem = f"the record {self._too_large(length)}"
                break
            if (stop := at + _FRAMING + length) > len(data):
                break
            example = data[at + _HEAD.size : stop - 4]
            intact = checksum(example) == int.from_bytes(data[stop - 4 : stop], "little")
            yield example if intact else None, stop - at
            at = stop
        self._needed = stop

    def _look_ahead(self, data: bytes, final: bool) -> int:
        """Sets the context, or returns how many bytes that needs."""
        examples, size = [], 0
        for example, length in islice(self._examples(data), _LOOKED_AT):
            examples.append(example)
            if (size := size + length) >= _LOOKED_AT_BYTES:
                break
        if not (final or self._problem or len(examples) == _LOOKED_AT or size >= _LOOKED_AT_BYTES):
            return self._needed
        if self._problem and not examples and "checksum" in self._problem:
            if len(data) < HEAD_BYTES and not final:
                return HEAD_BYTES
            what = impostor(data)
            self._fail(f"this is not TFRecord but {what}" if what else f"this is not TFRecord, or {self._problem}")
            return 1
        single: dict[str, bool] = {}
        for example in filter(None, examples):
            with suppress(ValueError):
                for name, feature in _features(example).items():
                    single[name] = single.get(name, True) and _count(*feature) == 1
        self._context = sorted(filter(single.get, single))
        return 0

    def _record(self, example: bytes | None, packed: list[Any], number: int) -> dict[str, Any] | str:
        """Or what is wrong with it. Its lists of integers are still packed, and are noted in `packed`."""
        if example is None:
            return "the record is corrupt: its checksum is wrong"
        record: dict[str, Any] = {}
        try:
            features = _features(example)
            for name in self.options.columns or features:
                if name not in features:
                    return f"there is no column {name!r}, only {sorted(features)!s:.500}"
                kind, values = features[name]
                if (single := self._is_single.get(name)) is None:
                    single = self._is_single[name] = self._choose_form(name)
                if single:
                    record[name] = self._single(name, kind, values)
                elif kind == _BYTES:
                    record[name] = values
                elif kind == _FLOATS:
                    _check_whole(kind, values)
                    record[name] = np.frombuffer(bytearray(values), _FLOAT)
                else:
                    self._check_integers(name, values)
                    record[name] = values
                    packed.append((record, name, number))
        except ValueError as error:
            return _not_an_example("a name in it is not text" if isinstance(error, UnicodeError) else str(error))
        except _Unfit as error:
            return str(error)
        return record

    def _item(self, record: dict[str, Any] | str) -> Item:
        if isinstance(record, str):
            return self._bad(record, offset=self._offset)
        return self._typed(record) if self.options.types else record

    def _single(self, name: str, kind: int, values: Any) -> Any:
        if kind == _INTEGERS and values:
            if len(values) == 1 and values[0] < 128:
                return values[0]
            value, stop = _varint(values, 0)
            if stop == len(values):
                return (value + (1 << 63)) % (1 << 64) - (1 << 63)
        elif kind == _BYTES and len(values) == 1:
            return values[0]
        elif kind == _FLOATS and len(values) == 4:
            return np.frombuffer(values, _FLOAT)[0]
        if kind != _BYTES:
            _check_whole(kind, values)
        why = (
            "types= asks for one"
            if self.options.types.get(name) in _SINGLE_TYPES
            else "the file's first records have one"
        )
        problem = f"feature {name!r} has {_count(kind, values)} values, but {why}"
        raise _Unfit(f"{problem}. If it is a list, pass types={{{name!r}: list}}, or np.array in place of list")

    def _check_integers(self, name: str, values: bytes) -> None:
        _check_whole(_INTEGERS, values)
        if 8 * len(values) > _LIST_ALWAYS_ALLOWED:
            size = 8 * _count(_INTEGERS, values)
            if size > max(self.options.limits.max_record_bytes, _LIST_ALWAYS_ALLOWED):
                raise _Unfit(f"feature {name!r} {self._too_large(size)}")

    def _choose_form(self, name: str) -> bool:
        """Whether the feature is a single value. It warns if another file of the same `read` chose otherwise."""
        kind = self.options.types.get(name)
        if kind is not None and kind in (*_LIST_TYPES, *_SINGLE_TYPES):
            return kind in _SINGLE_TYPES
        single = name in self._context
        if (met := _forms_met.get(id(self.options))) is None:
            met = _forms_met.setdefault(id(self.options), {})
            weakref.finalize(self.options, _forms_met.pop, id(self.options), None)
        other = met.setdefault(name, (single, self.name)) if len(met) < _MOST_HEADS else met.get(name)
        if other is not None and other[0] != single:
            met[name] = None
            log.warning(
                "feature %r is a single value in %s but a list in %s. Pass types={%r: list}, or np.array in place of "
                "list, to make it a list in every file",
                *(name, *((self.name, other[1]) if single else (other[1], self.name)), name),
            )
        return single


def _not_an_example(reason: str) -> str:
    return f"the record is not a tf.Example, and no other kind can be read: {reason}"
