"""The files of one pattern, changed so that a kill at any instant leaves them as before or as after.

Shards are staged under hidden names, none of which is used twice. Replacing the journal is the one step that counts:
it lists the staged shards, which are moved afterwards, by this writer or else by the next. Staged files that it does
not list are rubbish. Without a lock, the first of two writers to replace the journal goes on, and the other raises.
"""

import os
import re
import secrets
import string
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import filelock

from aioloader.errors import FormatError, LoaderError, StateError
from aioloader.storage.addresses import BUCKETS, redact, scheme_of
from aioloader.storage.settings import FetchSettings
from aioloader.tensors.codec import dumps, loads
from aioloader.writer.places import BucketPlace, DiskPlace

VERSION = 3  # 2 adds `finished`, and 3 `tag`.


@dataclass(frozen=True)
class CommitRecord:
    """The hidden file that says which shards of a pattern count, and with which state."""

    next_number: int = 0
    records: int = 0  # how many the pattern has had, for making up keys
    state: bytes | None = None  # encoded. None before the first commit
    arriving: list[int] = field(default_factory=list)  # the number that each staged shard is to take
    loose: list[tuple[int, int]] = field(default_factory=list)  # ranges of shards with no commit or close after them
    beyond: bytes = b""  # digests of the records that a close published after the state
    finished: bool = False  # its writer was closed with a state at the end of a loader's epoch
    tag: str = ""  # in the names of the staged shards. It also makes each record differ from all before it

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


class ShardPattern:
    def __init__(self, pattern: str | os.PathLike[str]) -> None:
        text = os.fspath(pattern)
        self.in_bucket = bool(scheme_of(text))
        if self.in_bucket:
            if scheme_of(text) not in BUCKETS or not re.match(r"\w+://[^/]+/", text):
                raise ValueError(f"Writer takes a local path or a bucket's URL with a file name, not {redact(text)!r}")
            if redact(text) != text and re.search(r"://.*:.*@|\?", text):
                raise ValueError(f"{redact(text)!r} was given with a password or a query: pass them in storage=")
            self._template = text.rpartition("/")[2]
        else:
            path = Path(text).expanduser().absolute()
            text, self._template = str(path), path.name
        self.folder = text.removesuffix(self._template)  # with its closing slash
        try:
            parts = list(string.Formatter().parse(self._template))
            numbers = "".join(re.escape(literal) + r" *(\d+) *" * (hole is not None) for literal, hole, _, _ in parts)
            self._names = re.compile(numbers)
            usable = self._names.groups == 1 and all(self.number(self.name(n)) == n for n in (0, 1234))
        except (ValueError, LookupError, AttributeError, TypeError):
            usable = False
        if not usable:
            raise ValueError(f"the file name needs one place for a number, like 'out-{{:05d}}.msgpack', not {text!r}")

    def name(self, number: int) -> str:
        return self._template.format(number)

    def number(self, name: str) -> int | None:
        match = self._names.fullmatch(name)
        return int(match[1]) if match and self.name(int(match[1])) == name else None


class ShardFolder:
    def __init__(self, pattern: ShardPattern, settings: FetchSettings) -> None:
        self._pattern = pattern
        # Named after the first shard, so that two spellings of one pattern meet at the same lock.
        self._prefix = f".{pattern.name(0)}."
        self._journal_name = f"{self._prefix}commit"
        self.journal_path = pattern.folder + self._journal_name
        self._tag = _new_tag()
        self._staged: list[str] = []  # those that no journal can list
        self._withdrawn_below = 0
        try:
            self._place: BucketPlace | DiskPlace = (
                BucketPlace(pattern.folder, settings) if pattern.in_bucket else DiskPlace(pattern.folder, self._prefix)
            )
        except filelock.Timeout:
            raise self._contested() from None
        try:
            # Listed before the journal is read, so whoever staged them can commit nothing once it is replaced.
            hidden = re.compile(re.escape(self._prefix) + r"((\w+-)?\d+\.part|draft)")
            self._rubbish = list(filter(hidden.fullmatch, self._place.names()))
            self._stored = stored = self._place.read(self._journal_name)
            self.journal = CommitRecord() if stored is None else CommitRecord.decode(stored, self.journal_path)
            self._finish_publishing()
            if self._place.locked:
                self._delete(self._rubbish)
            self._next = self._first_free(self.journal.next_number)
        except BaseException:
            self._place.close()
            raise

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def begin_shard(self) -> BinaryIO:
        self._staged.append(self._staged_name(self._tag, len(self._staged)))
        return self._place.create(self._staged[-1])

    def end_shard(self, file: BinaryIO) -> None:
        self._place.keep(self._staged[-1], file)
        file.close()

    def numbers(self) -> list[int]:
        return [number for number in map(self._pattern.number, self._place.names()) if number is not None]

    def reserve(self) -> list[int]:
        """A number for each staged shard."""
        numbers: list[int] = []
        while len(numbers) < len(self._staged):
            if self._next >= self._withdrawn_below and not self._place.exists(self._pattern.name(self._next)):
                numbers.append(self._next)
            self._next += 1
        return numbers

    def publish(self, journal: CommitRecord) -> None:
        journal = replace(journal, next_number=self._next, tag=self._tag)
        # They may count from here on: a request that has failed can still arrive.
        self._staged, self._tag = [], _new_tag()
        self._write_journal(journal)
        self._finish_publishing()

    def withdraw(self, ranges: list[tuple[int, int]]) -> None:
        """Deletes loose shards. Under a lock, it frees their numbers if no shard comes after them."""
        if not self._place.locked:
            # Another writer may have made them count by now, or be about to delete them too.
            self._write_journal(replace(self.journal, arriving=[], tag=_new_tag()))
            self._withdrawn_below = ranges[-1][1]
        self._delete([self._pattern.name(number) for start, stop in ranges for number in range(start, stop)])
        self._next = self._first_free(ranges[0][0])

    def close(self) -> None:
        try:
            self._delete(self._staged)
        finally:
            self._place.close()

    def shard(self, number: int) -> str:
        return self._pattern.folder + self._pattern.name(number)

    def _staged_name(self, tag: str, position: int) -> str:
        return f"{self._prefix}{tag}{position}.part"

    def _first_free(self, at_least: int) -> int:
        return max(at_least, max(self.numbers(), default=-1) + 1)

    def _contested(self) -> LoaderError:
        return LoaderError(
            f"another Writer is writing {self.shard(0)} and the shards after it: give each rank its own pattern"
        )

    def _write_journal(self, journal: CommitRecord) -> None:
        if not self._place.swap(self._journal_name, self._stored, encoded := journal.encode()):
            raise self._contested()
        self.journal, self._stored = journal, encoded
        self._delete(self._rubbish)

    def _finish_publishing(self) -> None:
        for position, number in enumerate(self.journal.arriving):
            staged = self._staged_name(self.journal.tag, position)
            if self._place.exists(staged) and not self._place.move(staged, self._pattern.name(number)):
                raise StateError(f"{self.shard(number)} is in the way of a committed shard: move it away")

    def _delete(self, names: list[str]) -> None:
        while names:
            self._place.delete(names.pop())


def _new_tag() -> str:
    return f"{secrets.token_hex(8)}-"
