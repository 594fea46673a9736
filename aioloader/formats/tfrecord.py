"""TFRecord files of tf.Example. Numbers are little-endian, and checksums are CRC-32C, masked.

record = the length of the Example (8 bytes), its checksum (4), the Example, its checksum (4)
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache, cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from aioloader.checks import require
from aioloader.errors import FormatError
from aioloader.formats.base import HEAD_BYTES, Item, Limits, Mark, Options, actual_kind
from aioloader.formats.compression import ZLIB_MAGIC, codec_of
from aioloader.formats.reader import ByteSource
from aioloader.formats.streaming import SizedParser, StreamingReader

_HEAD = struct.Struct("<QI")
_FRAMING = _HEAD.size + 4
_BAD_LENGTH = "the file is corrupt: the checksum of a record's length is wrong"

# The same bytes as TensorFlow's example.proto. Its map is a list here, since a map's order differs between runs.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type { name: "Bytes" field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats" field { name: "values" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "values" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""

# How many records at the start of a file show which features are single values.
_LOOKED_AT, _LOOKED_AT_BYTES = 100, 1 << 20
_MOST_FEATURES = 100_000
_COUNTED_FROM = 1 << 20  # bytes of a record
_LIST_TYPES = (list, tuple, np.array, np.asarray, torch.tensor, torch.as_tensor)
_SINGLE_TYPES = (int, float, bool, str, bytes)


@cache
def _checksummer() -> Callable[[bytes | memoryview], int]:
    crc32c = require("google_crc32c", "tfrecord", "Reading TFRecord").value

    def masked(data: bytes | memoryview) -> int:
        crc: int = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return masked


def codec_of_tfrecord(head: bytes) -> str | None:
    """The length of a plain file's first record can equal a compression's magic number."""
    codec = "zlib" if ZLIB_MAGIC.match(head) else codec_of(head)
    if codec and len(head) >= _HEAD.size and _checksummer()(head[:8]) == _HEAD.unpack_from(head)[1]:
        return None
    return codec


def _protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "tfrecord", "Reading TFRecord")


def _fields(message: memoryview, depth: int) -> Iterator[bool]:
    """One for each field down to that depth, before protobuf spends a hundred bytes on each. A feature has four."""
    at = 0
    while at < len(message):
        if message[at] & 0x87 != 2:
            raise ValueError("it has a field that an Example does not have")
        length, is_name = 0, depth == 2 and message[at] >> 3 == 1
        for shift, byte in enumerate(message[at + 1 : at + 11]):
            length, at = length | (byte & 127) << 7 * shift, at + 1
            if byte < 128:
                break
        yield True
        if depth > 1 and not is_name:
            yield from _fields(message[at + 1 : at + 1 + length], depth - 1)
        at += 1 + length


class ExampleReader:
    def __init__(self) -> None:
        pool = _protobuf("descriptor_pool").DescriptorPool()  # its own, so that it cannot clash with TensorFlow's
        pool.Add(_protobuf("text_format").Parse(_SCHEMA, _protobuf("descriptor_pb2").FileDescriptorProto()))
        self._example = _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))
        self._unknown_in = _protobuf("unknown_fields").UnknownFieldSet
        self._error = _protobuf("message").DecodeError

    def features(self, data: memoryview) -> dict[str, tuple[str | None, Any]]:
        """The kind and the values of each. protobuf passes over fields that it does not know, and this does not."""
        if len(data) > _COUNTED_FROM and next(islice(_fields(data, 4), 4 * _MOST_FEATURES + 1, None), None):
            raise ValueError(f"it has over {_MOST_FEATURES:,} features")
        try:
            example = self._example.FromString(data)
        except (self._error, UnicodeError):
            raise ValueError("protobuf cannot parse it as one") from None
        unknown_in, listed = self._unknown_in, example.features
        features, checked = {}, [example, listed]
        for entry in listed.entries[:]:  # quicker than its iterator
            feature = entry.feature
            kind = feature.WhichOneof("kind")
            held = getattr(feature, kind or "bytes")
            checked += entry, feature, held
            features[entry.name] = kind, held.values
        if any(map(unknown_in, checked)):
            if len(unknown := unknown_in(example)) == 1 and unknown[0].field_number == 2:
                raise ValueError("it seems to be a SequenceExample")
            raise ValueError("it has a field that an Example does not have")
        return features


_example_reader = cache(ExampleReader)


class TfRecordParser(SizedParser):
    """A mark's context lists the features that have exactly one value wherever the first records have them.

    One value of such a feature is given as it is, and all else as a list, unless the options say which a feature is.
    After those names comes a name and a kind for each feature of numbers, since an empty feature need not state one.
    """

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._checksum = _checksummer()
        self._features = _example_reader().features
        self._is_single: dict[str, bool] = {}
        self._needed = 0
        self._problem: str | None = None

    def _parse(self, data: bytes, at: int, final: bool) -> int:
        if self._context is None and (needed := self._look_ahead(data, final)):
            return needed
        for example, length in self._examples(data, at):
            self._give(self._record(example), length)
        return self._fail(self._problem) if self._problem else self._needed

    def _examples(self, data: bytes, at: int) -> Iterator[tuple[memoryview | None, int]]:
        """Each Example, or None if it is corrupt, and its record's length. Then sets `_needed` or `_problem`."""
        view, checksum, limit = memoryview(data), self._checksum, self.options.limits.max_record_bytes
        while (stop := at + _HEAD.size) <= len(data):
            length, expected = _HEAD.unpack_from(data, at)
            if checksum(data[at : at + 8]) != expected:
                self._problem = _BAD_LENGTH
                break
            if length > limit:
                self._problem = self.options.limits.too_large(f"the record claims {length:,} bytes,")
                break
            if (stop := at + _FRAMING + length) > len(data):
                break
            example = view[at + _HEAD.size : stop - 4]
            intact = checksum(example) == int.from_bytes(data[stop - 4 : stop], "little")
            yield example if intact else None, stop - at
            at = stop
        self._needed = stop

    def _look_ahead(self, data: bytes, final: bool) -> int:
        """Sets the context, or returns how many bytes that needs."""
        examples, size = [], 0
        for example, length in islice(self._examples(data, 0), _LOOKED_AT):
            examples.append(example)
            if (size := size + length) >= _LOOKED_AT_BYTES:
                break
        if not (final or self._problem or len(examples) == _LOOKED_AT or size >= _LOOKED_AT_BYTES):
            return self._needed
        if self._problem == _BAD_LENGTH and not examples:
            if len(data) < HEAD_BYTES and not final:
                return HEAD_BYTES
            what = actual_kind(data)
            self._fail(f"this is not TFRecord but {what}" if what else f"this is not TFRecord, or {self._problem}")
            return 1
        single: dict[str, bool] = {}
        kinds: dict[str, str] = {}
        for example in filter(None, examples):
            with suppress(ValueError):
                for name, (kind, values) in self._features(example).items():
                    if kind not in (None, "bytes"):
                        kinds.setdefault(name, str(kind))
                    single[name] = single.get(name, True) and len(values) == 1
        self._context = [*sorted(filter(single.get, single)), *map(list, sorted(kinds.items()))]
        return 0

    def _record(self, example: memoryview | None) -> Item:
        if example is None:
            return self._bad("the record is corrupt: its checksum is wrong", offset=self._offset)
        try:
            features = self._features(example)
        except ValueError as error:
            return self._bad(
                f"the record is not a tf.Example, the only kind that is read: {error}", offset=self._offset
            )
        record: dict[str, Any] = {}
        for name in self.options.columns or features:
            if name not in features:
                return self._bad(f"there is no column {name!r}, only {sorted(features)!s:.500}", offset=self._offset)
            kind, values = features[name]
            if (single := self._is_single.get(name)) is None:
                single = self._is_single[name] = self._choose_form(name)
            if single and len(values) == 1:
                record[name] = np.float32(values[0]) if kind == "float32" else values[0]
            elif single and self.options.types.get(name) in _SINGLE_TYPES:
                problem = f"feature {name!r} has {len(values)} values, but types= asks for one"
                return self._bad(f"{problem}. If it is a list, pass types={{{name!r}: list}}", offset=self._offset)
            else:
                kind = kind or self._kinds.get(name, "bytes")
                record[name] = values[:] if kind == "bytes" else np.asarray(values, kind)
        return self._typed(record) if self.options.types else record

    @cached_property
    def _singles(self) -> frozenset[str]:
        return frozenset(each for each in self._context if type(each) is str)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return dict(each for each in self._context if type(each) is not str)

    def _choose_form(self, name: str) -> bool:
        """Whether the feature is a single value."""
        kind, shared = self.options.types.get(name), self.options.single_features
        if kind in (*_LIST_TYPES, *_SINGLE_TYPES):
            return kind in _SINGLE_TYPES
        return name in (self._singles if shared is None else shared)


def value_counts(file: ByteSource, limits: Limits, records: int, size: int) -> set[tuple[str, int]]:
    """The numbers of values that each feature has in a file's first `records`, or its first `size` bytes."""

    class Counts(TfRecordParser):
        def _parse(self, data: bytes, at: int, final: bool) -> int:
            for example, length in islice(self._examples(data, at), records):
                self._give((example, length), length)
            return self._fail(self._problem) if self._problem else self._needed

    found: set[tuple[str, int]] = set()
    runs = StreamingReader(Counts, file, Options(limits=limits), codec_of=codec_of_tfrecord).scan(None)
    with closing(runs), suppress(FormatError):  # A bad file or record is reported when its turn comes.
        for example, length in islice((item for run in runs for item in run.items), records):
            with suppress(ValueError):
                features = _example_reader().features(example) if example else {}
                found.update((name, len(values)) for name, (_, values) in features.items())
            if (size := size - length) <= 0:
                break
    return found
