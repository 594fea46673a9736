"""Writing records to numbered shards, exactly once across restarts."""

import contextlib
import hashlib
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NoReturn, Self

from aioloader.checks import parse_bytes
from aioloader.errors import FetchError, StateError, log
from aioloader.sources.read.read import storage_settings
from aioloader.state.format import decode, ranks_in
from aioloader.tensors.codec import dumps, loads
from aioloader.writer.batches import BatchLayout
from aioloader.writer.folder import CommitRecord, ShardFolder, ShardPattern
from aioloader.writer.parquet import ParquetEncoder
from aioloader.writer.places import LARGEST_IN_BUCKET
from aioloader.writer.shards import EncodedRecord, Encoder, JsonlEncoder, RecordsEncoder, TarEncoder

_DIGEST_BYTES = 12
_TIMEOUT = 300.0  # Nothing is heard while a bucket copies a shard.


class Replay:
    """Records that were published beyond the last state, which a run that resumes from that state makes again.

    Each digest is either awaited (published, and not made again yet) or seen since the last commit.
    """

    def __init__(self, digests: bytes) -> None:
        self.awaited = Counter(digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES))
        self._seen = bytearray()

    def see(self, identity: bytes, *, resuming: bool) -> bool:
        """Whether the record is published already."""
        digest = hashlib.sha256(identity).digest()[:_DIGEST_BYTES]
        self._seen += digest
        if not resuming or digest not in self.awaited:
            return False
        self.awaited[digest] -= 1
        if not self.awaited[digest]:
            del self.awaited[digest]
        return True

    def commit(self) -> None:
        self._seen.clear()

    def dump(self) -> bytes:
        return b"".join(self.awaited.elements()) + self._seen


_ENCODERS: dict[str, Callable[[], Encoder]] = {
    ".msgpack": RecordsEncoder,
    ".tar": TarEncoder,
    ".parquet": ParquetEncoder,
    ".jsonl": JsonlEncoder,
}


class Writer:
    """Writes records to shards such as "out-{:05d}.msgpack" (or .tar, .parquet, .jsonl), which appear when complete.

    Once the pattern has a commit, full shards wait for the next commit or for `close`. Before that they appear
    at once, but *loose*: if their writer does not finish, the next one to read `state` replaces them.
    A shard ends at `max_bytes`, or after `max_records` records. The pattern may be a bucket's URL, with `storage`
    as for `read`.

    If the pattern has shards, it raises `FileExistsError` unless it resumes from `state`, or `append` is true.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_bytes: int | str = "256MiB",
        max_records: int | None = None,
        append: bool = False,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        names = ShardPattern(pattern)
        extension = os.path.splitext(names.name(0))[1].lower()
        if extension not in _ENCODERS:
            raise ValueError(f"Writer writes {', '.join(_ENCODERS)}, not {extension or names.name(0)!r}")
        if max_records is not None and (type(max_records) is not int or max_records < 1):
            raise ValueError(f"max_records must be a positive integer, not {max_records!r}")
        self._max_bytes = parse_bytes("max_bytes", max_bytes)
        if names.in_bucket and self._max_bytes > LARGEST_IN_BUCKET:
            raise ValueError(f"in a bucket, max_bytes can be at most 4GiB, not {max_bytes!r}")
        self._max_records = max_records
        self._layout = BatchLayout()
        self._encoder = _ENCODERS[extension]()
        self._folder = ShardFolder(names, storage_settings([], storage, _TIMEOUT))
        journal = self._folder.journal
        self._state = journal.state
        self._records = journal.records
        self._inherited = journal.loose
        self._loose: list[tuple[int, int]] = []
        self._replay = Replay(journal.beyond)
        self._append = append
        self._resuming = self._added = self._committed = self._closed = False
        self._file: BinaryIO | None = None
        self._in_shard = 0
        self._mutex = threading.Lock()
        with self._or_shut():
            existing = [] if append else self._folder.numbers()
        self._earlier = min(existing, default=None)  # a shard that this run might write again
        self._finished = journal.finished
        if journal.state is None:
            if any(all(not start <= number < stop for start, stop in journal.loose) for number in existing):
                self._refuse("left no commit to resume from")
        elif journal.next_number and not (existing or append):
            self._shut()
            raise StateError(
                f"the shards that {self._folder.journal_path} counts are gone. To start afresh, delete it too. "
                "If you have moved them, pass append=True"
            )

    @property
    def state(self) -> Any:
        """What the last `commit` was given, in this run or an earlier one. None before the first."""
        self._resuming = True
        return None if self._state is None else loads(self._state, max_depth=1024)

    def write(self, record: Any) -> None:
        """Adds a copy of the record. One that cannot be encoded raises, and changes nothing."""
        with self._mutex:
            self._check_writable()
            self._write([self._encoder.encode(record, self._records)])

    def write_batch(self, batch: Any) -> None:
        """Adds a copy of each row of a loader's batch or an Arrow table. If one cannot be encoded, none is added."""
        with self._mutex:
            self._check_writable()
            self._write(self._encoder.encode_batch(self._layout.columns(batch), self._records))

    def commit(self, state: Any) -> None:
        """Publishes the records so far and `state`, both or neither. It ends the current shard."""
        encoded = dumps(state)
        with self._mutex, self._or_shut():
            self._check_open()
            self._check_replay()
            self._end_shard()
            self._state, self._committed = encoded, True
            self._withdraw_inherited()
            self._replay.commit()
            if self._added or not self._resuming:
                self._replay.awaited.clear()
            self._publish(final=True)

    def close(self) -> None:
        """Publishes the rest. The state stays that of the last commit."""
        with self._mutex:
            if self._closed:
                return
            with self._or_shut():
                self._check_replay()
                self._end_shard()
                finished = self._committed and _ends_epoch(self.state)
                if self._folder.has_staged or self._loose or finished:
                    self._publish(final=True, finished=finished)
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
        if self._earlier is not None and not self._resuming:
            self._refuse("is not resumed here from writer.state")

    def _check_writable(self) -> None:
        self._check_open()
        if self._finished and self._earlier is not None:
            self._refuse("was closed at the end of its loader's epoch, which the next epoch would repeat")

    def _refuse(self, problem: str) -> NoReturn:
        self._shut()
        raise FileExistsError(
            f"{self._folder.shard(self._earlier or 0)} exists already, and the run that wrote it {problem}. To add "
            f"shards, pass append=True. To start afresh, delete the shards and {self._folder.journal_path}"
        )

    def _check_replay(self) -> None:
        if self._resuming and self._added and self._replay.awaited and not self._append:
            raise StateError(
                f"an earlier Writer published records after its last commit in {self._folder.journal_path}, and this "
                "run makes other ones in their place, so samples would appear twice. To keep both, pass append=True"
            )

    def _write(self, rows: list[EncodedRecord]) -> None:
        try:
            for row in rows:
                if self._state is None or not self._replay.see(self._encoder.identity(row), resuming=self._resuming):
                    for piece in self._encoder.cut(row, self._room):
                        self._add(piece)
                else:
                    self._records += row.rows  # The rest of a batch has its made-up keys already.
        except BaseException:
            self._shut()
            raise

    def _room(self) -> tuple[int, float]:
        """The bytes and the records that the shard still takes."""
        used = 0 if self._file is None else self._encoder.size()
        return self._max_bytes - used, (self._max_records or math.inf) - self._in_shard

    def _add(self, row: EncodedRecord) -> None:
        encoder = self._encoder
        if self._file is not None and (encoder.size() + row.size > self._max_bytes or not encoder.accepts(row)):
            self._rotate()
        if self._file is None:
            self._file = self._folder.begin_shard()
            encoder.begin(self._file)
        encoder.add(row)
        self._added = True
        self._records += row.rows
        self._in_shard += row.rows
        if self._in_shard == self._max_records or encoder.size() >= self._max_bytes:
            self._rotate()

    def _rotate(self) -> None:
        self._end_shard()
        if self._state is None:
            self._publish(final=False)

    def _end_shard(self) -> None:
        if self._file is not None:
            self._encoder.end()
            self._folder.end_shard(self._file)
            self._file, self._in_shard = None, 0

    def _withdraw_inherited(self) -> None:
        if self._inherited:
            count = sum(stop - start for start, stop in self._inherited)
            log.info("Replacing %d shards that were never committed to %s", count, self._folder.journal_path)
            self._folder.withdraw(self._inherited)
            self._inherited = []

    def _publish(self, *, final: bool, finished: bool = False) -> None:
        if self._resuming:
            self._withdraw_inherited()
        numbers = self._folder.reserve()
        if final:
            self._inherited, self._loose = [], []
        else:
            for number in numbers:
                start = self._loose.pop()[0] if self._loose and self._loose[-1][1] == number else number
                self._loose.append((start, number + 1))
        loose, beyond = self._inherited + self._loose, self._replay.dump()
        self._folder.publish(
            CommitRecord(
                records=self._records,
                state=self._state,
                arriving=numbers,
                loose=loose,
                beyond=beyond,
                finished=finished,
            )
        )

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
        with contextlib.suppress(OSError, FetchError):  # the next writer clears up what this one cannot
            self._folder.close()


def _ends_epoch(state: Any) -> bool:
    """Whether it is, or holds, the state of a loader whose next iteration starts a new epoch."""
    with contextlib.suppress(StateError):
        return all(decode(state, rank).finished for rank in ranks_in(state))
    inner = state.values() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else ()
    return any(_ends_epoch(each) for each in inner if isinstance(each, Mapping))
