"""TFRecord files of tf.Example. Numbers are little-endian, and checksums are CRC-32C, masked.

record = the length of the Example (8 bytes), its checksum (4), the Example, its checksum (4)
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from aioloader.extras import require
from aioloader.formats.base import Item, Mark, Options
from aioloader.formats.compression import ZLIB_MAGIC, codec_of
from aioloader.formats.sized import SizedParser
from aioloader.formats.sniff import HEAD_BYTES, impostor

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


class ExampleReader:
    def __init__(self) -> None:
        pool = _protobuf("descriptor_pool").DescriptorPool()  # its own, so that it cannot clash with TensorFlow's
        pool.Add(_protobuf("text_format").Parse(_SCHEMA, _protobuf("descriptor_pb2").FileDescriptorProto()))
        self._example = _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))
        self._unknown_in = _protobuf("unknown_fields").UnknownFieldSet
        self._error = _protobuf("message").DecodeError

    def features(self, data: memoryview) -> dict[str, tuple[str, Any]]:
        """The kind and the values of each. protobuf passes over fields that it does not know, and this does not."""
        try:
            example = self._example.FromString(data)
        except (self._error, UnicodeError):
            raise ValueError("protobuf cannot parse it as one") from None
        unknown_in, listed = self._unknown_in, example.features
        features, checked = {}, [example, listed]
        for entry in listed.entries[:]:  # quicker than its iterator
            feature = entry.feature
            kind = feature.WhichOneof("kind") or "bytes"
            held = getattr(feature, kind)
            checked += entry, feature, held
            features[entry.name] = kind, held.values
        if any(map(unknown_in, checked)):
            if [field.field_number for field in unknown_in(example)] == [2]:
                raise ValueError("it seems to be a SequenceExample")
            raise ValueError("it has a field that an Example does not have")
        return features


_example_reader = cache(ExampleReader)


class TfRecordParser(SizedParser):
    """A mark's context lists the features that have exactly one value wherever the first records have them.

    In all of the file those are single values, and the others are lists, unless the options say which a feature is.
    """

    def __init__(self, name: str, options: Options, mark: Mark | None = None) -> None:
        super().__init__(name, options, mark)
        self._checksum = _checksummer()
        self._features = _example_reader().features
        self._is_single: dict[str, bool] = {}
        self._needed = 0
        self._problem: str | None = None

    def _parse(self, data: bytes, final: bool) -> int:
        if self._context is None and (needed := self._look_ahead(data, final)):
            return needed
        for example, length in self._examples(data):
            self._give(self._record(example), length)
        return self._fail(self._problem) if self._problem else self._needed

    def _examples(self, data: bytes) -> Iterator[tuple[memoryview | None, int]]:
        """Each Example, or None if it is corrupt, and its record's length. Then sets `_needed` or `_problem`."""
        at, view, checksum, limit = 0, memoryview(data), self._checksum, self.options.limits.max_record_bytes
        while (stop := at + _HEAD.size) <= len(data):
            length, expected = _HEAD.unpack_from(data, at)
            if checksum(data[at : at + 8]) != expected:
                self._problem = _BAD_LENGTH
                break
            if length > limit:
                self._problem = f"the record {self._too_large(length)}"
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
        for example, length in islice(self._examples(data), _LOOKED_AT):
            examples.append(example)
            if (size := size + length) >= _LOOKED_AT_BYTES:
                break
        if not (final or self._problem or len(examples) == _LOOKED_AT or size >= _LOOKED_AT_BYTES):
            return self._needed
        if self._problem == _BAD_LENGTH and not examples:
            if len(data) < HEAD_BYTES and not final:
                return HEAD_BYTES
            what = impostor(data)
            self._fail(f"this is not TFRecord but {what}" if what else f"this is not TFRecord, or {self._problem}")
            return 1
        single: dict[str, bool] = {}
        for example in filter(None, examples):
            with suppress(ValueError):
                for name, (_, values) in self._features(example).items():
                    single[name] = single.get(name, True) and len(values) == 1
        self._context = sorted(filter(single.get, single))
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
            if not single:
                record[name] = values[:] if kind == "bytes" else np.asarray(values, kind)
            elif len(values) == 1:
                record[name] = np.float32(values[0]) if kind == "float32" else values[0]
            else:
                return self._not_single(name, len(values))
        return self._typed(record) if self.options.types else record

    def _not_single(self, name: str, count: int) -> Item:
        asked = self.options.types.get(name) in _SINGLE_TYPES
        why = "types= asks for one" if asked else "the first file's first records have one"
        remedy = f"If it is a list, pass types={{{name!r}: list}}, or np.array in place of list"
        return self._bad(f"feature {name!r} has {count} values, but {why}. {remedy}", offset=self._offset)

    def _choose_form(self, name: str) -> bool:
        """Whether the feature is a single value."""
        kind, shared = self.options.types.get(name), self.options.single_features
        if kind in (*_LIST_TYPES, *_SINGLE_TYPES):
            return kind in _SINGLE_TYPES
        return name in (self._context if shared is None else shared)
