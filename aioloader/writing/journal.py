"""The commit record: the hidden file that says which shards of a pattern count, and with which state."""

import zlib
from dataclasses import asdict, dataclass, field

from aioloader.errors import FormatError, StateError
from aioloader.tensors.codec import dumps, loads

VERSION = 2  # It adds `finished`.


@dataclass(frozen=True)
class CommitRecord:
    next_number: int = 0
    records: int = 0  # how many the pattern has had, for making up keys
    state: bytes | None = None  # encoded. None before the first commit
    arriving: list[int] = field(default_factory=list)  # the number that each staged shard is to take
    loose: list[tuple[int, int]] = field(default_factory=list)  # ranges of shards with no commit or close after them
    beyond: bytes = b""  # digests of the records that a close published after the state
    finished: bool = False  # its writer was closed with a state at the end of a loader's epoch

    def encode(self) -> bytes:
        body = dumps(asdict(self))
        return dumps({"version": VERSION, "checksum": zlib.crc32(body), "body": body})

    @classmethod
    def decode(cls, data: bytes, name: str) -> "CommitRecord":
        try:
            match loads(data):
                case {"version": int(version)} if version > VERSION:
                    raise StateError(f"{name} is of version {version}, and this aioloader reads {VERSION}: upgrade it")
                case {"checksum": checksum, "body": bytes(body)} if checksum == zlib.crc32(body):
                    return cls(**loads(body))
        except (FormatError, TypeError):
            pass
        raise StateError(f"the commit record {name} is damaged. To start afresh, delete it and its shards")
