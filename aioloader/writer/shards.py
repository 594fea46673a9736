"""How records become the bytes of a shard."""

import re
import tarfile
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

from aioloader.formats import records
from aioloader.media.decode import encode_field, encode_json
from aioloader.tensors.codec import dumps
from aioloader.writer.batches import rows_of


class EncodedRecord(NamedTuple):
    content: Any
    size: int  # what it adds to a shard
    rows: int = 1  # more for a batch that stays in columns


class Encoder:
    """Writes one shard after another. Only encoding may refuse a record, and it changes nothing."""

    def encode(self, record: Any, number: int) -> EncodedRecord:
        """`number` is how many records the pattern has had."""
        raise NotImplementedError

    def encode_batch(self, columns: Any, number: int) -> list[EncodedRecord]:
        return [self.encode(record, at) for at, record in enumerate(rows_of(columns), number)]

    def cut(self, row: EncodedRecord, room: Callable[[], tuple[int, float]]) -> Iterable[EncodedRecord]:
        """Pieces, each of one row or within the bytes and rows that `room` gives once those before it are added."""
        return (row,)

    def identity(self, row: EncodedRecord) -> bytes:
        """The same for equal records."""
        return bytes(row.content)

    def begin(self, file: BinaryIO) -> None:
        self.file = file

    def accepts(self, row: EncodedRecord) -> bool:
        """False when the row needs a new shard."""
        return True

    def add(self, row: EncodedRecord) -> None:
        self.file.write(row.content)

    def size(self) -> int:
        """Of the shard, if it ended now."""
        return self.file.tell()

    def end(self) -> None:
        pass

    def abandon(self) -> None:
        pass


def fields_of(record: Any) -> Mapping[Any, Any]:
    if not isinstance(record, Mapping):
        raise TypeError(f"a record of this format is a dict, not {type(record).__name__}")
    return record


class JsonlEncoder(Encoder):
    def encode(self, record: Any, number: int) -> EncodedRecord:
        line = encode_json(fields_of(record)) + b"\n"
        return EncodedRecord(line, len(line))


class RecordsEncoder(Encoder):
    def encode(self, record: Any, number: int) -> EncodedRecord:
        body = dumps(record)
        return EncodedRecord(body, records.FRAME_BYTES + len(body) + 8)

    def begin(self, file: BinaryIO) -> None:
        super().begin(file)
        self._starts = array("Q")
        self._offset = file.write(records.HEADER)

    def add(self, row: EncodedRecord) -> None:
        self._starts.append(self._offset)
        self._offset += self.file.write(records.frame_head(records.RECORD, row.content, self._offset))
        self._offset += self.file.write(row.content)

    def size(self) -> int:
        return self._offset + records.FRAME_BYTES + 8 * (len(self._starts) + 1)

    def end(self) -> None:
        self.file.write(records.end_frame(self._starts, self._offset))


class TarEncoder(Encoder):
    _END = bytes(2 * tarfile.BLOCKSIZE)
    _ORIGIN = ("__key__", "__url__", "__local_path__")
    # Readers split at the first dot of the base name, and take a leading __name__ for metadata.
    _KEY = re.compile(r"(?!__[^/]*__(/|$))((?!\.\./)[^/\0\n]+/)*[^./\0\n]+")
    _FIELD = re.compile(r"(?!__)(?!.*__$)[^/\0\n]+")

    def __init__(self) -> None:
        self._keys: set[str] = set()

    def encode(self, record: Any, number: int) -> EncodedRecord:
        given = fields_of(record).get("__key__")
        key = self._made_up(number) if given is None else self._checked(given)
        fields: dict[str, bytes] = {}
        for field, value in record.items():
            if field in self._ORIGIN:
                continue
            if not isinstance(field, str) or not self._FIELD.fullmatch(field):
                raise ValueError(f"{field!r} cannot be a field of a tar record: use an extension, like 'seg.png'")
            if field.lower() in fields:
                raise ValueError(f"two fields are called {field.lower()!r}: readers ignore letter case")
            try:
                fields[field.lower()] = encode_field(field.lower(), value)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"field {field!r}: {error}") from error
        if not fields:
            raise ValueError("a tar record needs at least one field")
        pieces = []
        for field, data in fields.items():
            member = tarfile.TarInfo(f"{key}.{field}")
            member.size = len(data)
            pieces += [member.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
        return EncodedRecord((key, pieces, (given is not None and key, fields)), sum(map(len, pieces)))

    def encode_batch(self, columns: Any, number: int) -> list[EncodedRecord]:
        rows: list[EncodedRecord] = []
        try:
            for at, record in enumerate(rows_of(columns), number):
                rows.append(self.encode(record, at))
                self._keys.add(rows[-1].content[0])  # so that no later row of the batch has it
        finally:
            self._keys.difference_update(row.content[0] for row in rows)
        return rows

    def identity(self, row: EncodedRecord) -> bytes:
        return dumps(row.content[2])

    def add(self, row: EncodedRecord) -> None:
        key, pieces, _ = row.content
        self._keys.add(key)
        self.file.writelines(pieces)

    def size(self) -> int:
        return self.file.tell() + len(self._END)

    def end(self) -> None:
        self.file.write(self._END)
        self._keys.clear()

    def _made_up(self, number: int) -> str:
        key = f"{number:09d}"
        while key in self._keys:
            key += "_"
        return key

    def _checked(self, given: Any) -> str:
        given = given.tolist() if hasattr(given, "tolist") else given
        key = str(given) if type(given) is int else given
        if not isinstance(key, str) or not self._KEY.fullmatch(key):
            raise ValueError(f"__key__ must be a relative path with no dot in its last part, not {given!r}")
        if key in self._keys:
            raise ValueError(f"__key__ {key!r} is in this shard already, and readers would merge the two records")
        return key
