"""Writing records to numbered shards, exactly once across restarts."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Self

from aioloader.checks import parse_bytes
from aioloader.log import log
from aioloader.tensors.codec import dumps, loads
from aioloader.writing.folder import ShardFolder, ShardPattern
from aioloader.writing.journal import CommitRecord
from aioloader.writing.parquet import ParquetEncoder
from aioloader.writing.replay import Replay
from aioloader.writing.shards import EncodedRecord, Encoder, JsonlEncoder, RecordsEncoder, TarEncoder

_ENCODERS: dict[str, Callable[[], Encoder]] = {
    ".msgpack": RecordsEncoder,
    ".tar": TarEncoder,
    ".parquet": ParquetEncoder,
    ".jsonl": JsonlEncoder,
}


class Writer:
    """Writes records to shards such as "out-{:05d}.msgpack" (or .tar, .parquet, .jsonl), which appear when complete.

    Once the pattern has a commit, full shards wait for the next commit or for `close`. Before that they appear
    at once, but *loose*: if their writer does not finish, the next one to read `state` or to commit replaces them.
    A shard ends at `max_bytes`, or after `max_records` records.
    """

    def __init__(
        self, pattern: str | os.PathLike[str], *, max_bytes: int | str = "256MiB", max_records: int | None = None
    ) -> None:
        names = ShardPattern(pattern)
        extension = os.path.splitext(names.name(0))[1].lower()
        if extension not in _ENCODERS:
            raise ValueError(f"Writer writes {', '.join(_ENCODERS)}, not {extension or names.name(0)!r}")
        if max_records is not None and (type(max_records) is not int or max_records < 1):
            raise ValueError(f"max_records must be a positive integer, not {max_records!r}")
        self._max_bytes = parse_bytes("max_bytes", max_bytes)
        self._max_records = max_records
        self._encoder = _ENCODERS[extension]()
        self._folder = ShardFolder(names)
        journal = self._folder.journal
        self._state = journal.state
        self._records = journal.records
        self._inherited = journal.loose
        self._loose: list[tuple[int, int]] = []
        self._replay = Replay(journal.beyond)
        self._resuming = self._diverged = self._closed = False
        self._file: BinaryIO | None = None
        self._in_shard = self._staged = 0
        self._mutex = threading.Lock()
        if journal.state is not None and journal.next_number and not self._folder.numbers():
            log.warning("The shards of %s are gone. To start afresh, delete it too.", self._folder.journal_path)

    @property
    def state(self) -> Any:
        """What the last `commit` was given, in this run or an earlier one. None before the first."""
        self._resuming = True
        return None if self._state is None else loads(self._state, max_depth=1024)

    def write(self, record: Any) -> None:
        """Adds a copy of the record. One that cannot be encoded raises, and changes nothing."""
        with self._mutex:
            self._check_open()
            row = self._encoder.encode(record, self._records)
            try:
                if self._state is None or not self._is_published(row):
                    self._add(row)
            except BaseException:
                self._shut()
                raise

    def commit(self, state: Any) -> None:
        """Publishes the records so far and `state`, both or neither. It ends the current shard."""
        encoded = dumps(state)
        with self._mutex, self._or_shut():
            self._check_open()
            self._end_shard()
            self._state = encoded
            self._withdraw_inherited()
            self._replay.commit()
            if self._diverged or not self._resuming:
                self._replay.awaited.clear()
            self._publish(final=True)

    def close(self) -> None:
        """Publishes the rest. The state stays that of the last commit."""
        with self._mutex:
            if self._closed:
                return
            with self._or_shut():
                self._end_shard()
                if self._staged or self._loose:
                    self._publish(final=True)
            self._shut()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception, what has not been published is dropped, as after a kill."""
        if kind is None:
            self.close()
        else:
            with self._mutex:
                self._shut()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this Writer is closed, or has failed: open a new one and resume from its state")

    def _is_published(self, row: EncodedRecord) -> bool:
        if self._replay.see(self._encoder.identity(row), resuming=self._resuming):
            return True
        if self._resuming and self._replay.awaited and not self._diverged:
            self._diverged = True
            log.warning(
                "An earlier Writer published records after its last commit in %s, and this run makes different "
                "ones, so some samples may appear twice. Commit just before closing.",
                self._folder.journal_path,
            )
        return False

    def _add(self, row: EncodedRecord) -> None:
        encoder = self._encoder
        if self._file is not None and (encoder.size() + row.size > self._max_bytes or not encoder.accepts(row)):
            self._rotate()
        if self._file is None:
            self._file = self._folder.staged(self._staged).open("wb")
            encoder.begin(self._file)
        encoder.add(row)
        self._records += 1
        self._in_shard += 1
        if self._in_shard == self._max_records or encoder.size() >= self._max_bytes:
            self._rotate()

    def _rotate(self) -> None:
        self._end_shard()
        if self._state is None:
            self._publish(final=False)

    def _end_shard(self) -> None:
        if self._file is not None:
            self._encoder.end()
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            self._file, self._in_shard = None, 0
            self._staged += 1

    def _withdraw_inherited(self) -> None:
        if self._inherited:
            count = sum(stop - start for start, stop in self._inherited)
            log.info("Replacing %d shards that were never committed to %s", count, self._folder.journal_path)
            self._folder.withdraw(self._inherited)
            self._inherited = []

    def _publish(self, *, final: bool) -> None:
        if self._resuming:
            self._withdraw_inherited()
        numbers = self._folder.reserve(self._staged)
        if final:
            self._inherited, self._loose = [], []
        else:
            for number in numbers:
                start = self._loose.pop()[0] if self._loose and self._loose[-1][1] == number else number
                self._loose.append((start, number + 1))
        loose, beyond = self._inherited + self._loose, self._replay.dump()
        self._folder.publish(
            CommitRecord(records=self._records, state=self._state, arriving=numbers, loose=loose, beyond=beyond)
        )
        self._staged = 0

    @contextlib.contextmanager
    def _or_shut(self) -> Iterator[None]:
        """A half-written shard must never be published, so any failure ends the writer."""
        try:
            yield
        except BaseException:
            self._shut()
            raise

    def _shut(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._state = self._folder.journal.state
        if self._file is not None:
            self._encoder.abandon()
            with contextlib.suppress(OSError):
                self._file.close()
        with contextlib.suppress(OSError):  # the next writer clears up what this one cannot
            self._folder.close()
