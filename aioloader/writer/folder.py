"""The files of one pattern, changed so that a kill at any instant leaves them as before or as after.

Shards are staged under hidden names. Replacing the journal is the one step that counts: it lists the staged
shards, which are renamed afterwards, by this writer or else by the next. Staged files that it does not list
are rubbish.
"""

import os
import re
import string
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import filelock

from aioloader.errors import FormatError, LoaderError, StateError
from aioloader.storage.addresses import scheme_of
from aioloader.tensors.codec import dumps, loads

VERSION = 2  # It adds `finished`.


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
        if scheme_of(text):
            raise ValueError(
                f"Writer takes a local path, not a {text.partition(':')[0]}:// URL: upload the shards after"
            )
        path = Path(text).expanduser().absolute()
        self.folder, self._template = path.parent, path.name
        try:
            parts = list(string.Formatter().parse(path.name))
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
    def __init__(self, pattern: ShardPattern) -> None:
        self._pattern = pattern
        # Named after the first shard, so that two spellings of one pattern meet at the same lock.
        self._prefix = f".{pattern.name(0)}."
        self.journal_path = self._hidden("commit")
        pattern.folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._hidden("lock"), thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise LoaderError(
                f"another Writer is writing {self.shard(0)} and the shards after it: give each rank its own pattern"
            ) from None
        try:
            self.journal = self._read_journal()
            self._finish_publishing()
            self._drop_staged()
            self._next = self._first_free(self.journal.next_number)
        except BaseException:
            self._lock.release()
            raise

    def staged(self, position: int) -> Path:
        return self._hidden(f"{position}.part")

    def numbers(self) -> list[int]:
        found = map(self._pattern.number, os.listdir(self._pattern.folder))
        return [number for number in found if number is not None]

    def reserve(self, count: int) -> list[int]:
        numbers: list[int] = []
        while len(numbers) < count:
            if not os.path.lexists(self.shard(self._next)):
                numbers.append(self._next)
            self._next += 1
        return numbers

    def publish(self, journal: CommitRecord) -> None:
        self._sync()  # the staged names must outlast a power cut if the journal does
        self._write_journal(replace(journal, next_number=self._next))
        self._finish_publishing()

    def withdraw(self, ranges: list[tuple[int, int]]) -> None:
        """Deletes loose shards, and frees their numbers if no shard comes after them."""
        for start, stop in ranges:
            for number in range(start, stop):
                self.shard(number).unlink(missing_ok=True)
        self._next = self._first_free(ranges[0][0])

    def close(self) -> None:
        try:
            # After a failure in mid-publish, only the journal on disk knows whether the staged shards count.
            if not self._read_journal().arriving:
                self._drop_staged()
        finally:
            self._lock.release()

    def _hidden(self, suffix: str) -> Path:
        return self._pattern.folder / (self._prefix + suffix)

    def shard(self, number: int) -> Path:
        return self._pattern.folder / self._pattern.name(number)

    def _first_free(self, at_least: int) -> int:
        return max(at_least, max(self.numbers(), default=-1) + 1)

    def _read_journal(self) -> CommitRecord:
        try:
            return CommitRecord.decode(self.journal_path.read_bytes(), str(self.journal_path))
        except FileNotFoundError:
            return CommitRecord()

    def _write_journal(self, journal: CommitRecord) -> None:
        draft = self._hidden("draft")
        with draft.open("wb") as file:
            file.write(journal.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.journal_path)
        self._sync()
        self.journal = journal

    def _finish_publishing(self) -> None:
        if not self.journal.arriving:
            return
        for position, number in enumerate(self.journal.arriving):
            if self.staged(position).exists():
                if os.path.lexists(self.shard(number)):
                    raise StateError(f"{self.shard(number)} is in the way of a committed shard: move it away")
                self.staged(position).rename(self.shard(number))
        self._sync()
        # The staged names are about to be used again, for shards that do not count yet.
        self._write_journal(replace(self.journal, arriving=[]))

    def _drop_staged(self) -> None:
        rubbish = re.compile(re.escape(self._prefix) + r"(\d+\.part|draft)")
        for name in filter(rubbish.fullmatch, os.listdir(self._pattern.folder)):
            (self._pattern.folder / name).unlink()

    def _sync(self) -> None:
        if os.name == "posix":
            descriptor = os.open(self._pattern.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
