"""What a `DataLoader`'s state holds, and its stored form."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from aioloader.errors import StateError
from aioloader.executors.generators import GeneratorStates, drawing_from, encoded, from_text, to_text
from aioloader.order.fingerprint import Fingerprint
from aioloader.sources.iterable.resume import UNSAVED, from_base64, own_state, to_base64
from aioloader.state.format import State
from aioloader.state.migrate import migrate_dataloader
from aioloader.tensors.codec import dumps, loads

VERSION = 3

_REPLAYED = "the iterable dataset"
_REMEDY = "Give it the same data and a fixed seed, or state_dict and load_state_dict methods."
_POSITION_COUNTS = ("epoch", "read", "since", "made", "reached")
_COUNTS = ("number", "seed", "workers", "drawn", "checksum", "delivered", "turn")
_FLAGS = ("persistent", "drained", "finished", "reopens")


@dataclass(frozen=True)
class DatasetPosition:
    """How far one copy of a dataset has been read: a worker's, or this process's.

    To get here: set `draws`, load the states, and make batches `since` to `made` of an iterable again.
    """

    epoch: int
    draws: GeneratorStates = field(default_factory=dict)  # those of a worker's global generators that it has used
    state: bytes | None = None  # the dataset's own
    read: int = 0  # samples before batch `since`
    since: int = 0
    made: int = 0  # finding the end counts as one
    iterator_state: bytes | None = None
    draws_before_iter: GeneratorStates = field(default_factory=dict)  # kept only beside an iterator's state
    reached: int = 0  # samples before batch `made`
    fingerprint: dict[str, Any] = field(default_factory=dict)  # of those samples
    unsaved: bool = False  # an iterable's own state could not be taken, so this position must not be saved

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.iterator_state)

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_POSITION_COUNTS, "fingerprint")} | {
            "draws": to_text(self.draws),
            "opening": to_text(self.draws_before_iter),
            "state": to_base64(self.state),
            "iterator_state": to_base64(self.iterator_state),
        }

    @classmethod
    def parse(cls, saved: Any) -> "DatasetPosition":
        counts: dict[str, Any] = {name: int(saved[name]) for name in _POSITION_COUNTS}
        return cls(
            **counts,
            draws=from_text(saved["draws"]),
            draws_before_iter=from_text(saved["opening"]),
            state=from_base64(saved["state"]),
            iterator_state=from_base64(saved["iterator_state"]),
            fingerprint=dict(saved["fingerprint"]),
        )

    def with_states(self, dataset: Any, iterator: Any) -> "DatasetPosition | None":
        """This position, to be reached through the own states as they are now. None if there are none."""
        state = own_state(dataset)
        iterator_state = state if iterator is dataset else own_state(iterator)
        if UNSAVED in (state, iterator_state):  # Before its first batch, it may not have made what its state is from.
            return replace(self, unsaved=True) if self.made else None
        if not (state or iterator_state):
            return None
        return DatasetPosition(
            self.epoch, {}, state, self.reached, self.made, self.made, iterator_state, {}, self.reached
        )

    def check_replay(self, fingerprint: Fingerprint, ended_at: int | None) -> None:
        if ended_at is not None and ended_at < self.reached:
            raise StateError(f"{_REPLAYED} ends before the place where the state was saved. {_REMEDY}")
        fingerprint.check(self.fingerprint, _REPLAYED, _REMEDY)


@dataclass
class EpochProgress:
    """`gap_edges`, `checksum` and `positions` count only what the consumer has received.

    A field is replaced and never changed in place, so a shallow copy stays as it was.
    """

    workers: int
    persistent: bool
    reopens: bool  # torch calls `iter` on the sampler twice, as it does for workers
    number: int = 0  # among the epochs of the same persistent workers
    seed: int = 0  # torch's base seed
    sampler_epochs: dict[str, int] = field(default_factory=dict)
    samplers: dict[str, bytes] = field(default_factory=dict)  # their own states before the iterator was made
    generators_at_start: GeneratorStates = field(default_factory=dict)  # before the iterator was made
    generators_at_read: GeneratorStates = field(default_factory=dict)  # before the sampler was first read
    drawn: int = 0  # batches of indices, read-ahead included
    drained: bool = False  # the sampler has ended
    gap_edges: frozenset[int] = frozenset({0})  # where each run of batches that are not delivered starts and stops
    checksum: int = 0
    delivered: int = 0
    turn: int = 0  # the worker whose batch is next
    positions: dict[int, DatasetPosition] = field(default_factory=dict)
    finished: bool = False

    def copy(self) -> "EpochProgress":
        copy = object.__new__(EpochProgress)  # several times as quick as `replace`, and this runs for each batch
        copy.__dict__ = self.__dict__.copy()
        return copy

    def has_delivered(self, number: int) -> bool:
        return sum(edge <= number for edge in self.gap_edges) % 2 == 0

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_COUNTS, *_FLAGS, "sampler_epochs")} | {
            "ledger": [stop - start for start, stop in pairwise([0, *sorted(self.gap_edges)])],
            "samplers": to_text(self.samplers),
            "places": [[worker, position.dump()] for worker, position in sorted(self.positions.items())],
            "opening": to_text(self.generators_at_start),
            "first": to_text(self.generators_at_read),
        }

    @classmethod
    def parse(cls, saved: dict[str, Any]) -> "EpochProgress":
        plain: dict[str, Any] = {name: int(saved[name]) for name in _COUNTS}
        plain |= {name: bool(saved[name]) for name in _FLAGS}
        return cls(
            **plain,
            sampler_epochs=dict(saved["sampler_epochs"]),
            gap_edges=frozenset(accumulate(map(int, saved["ledger"] or [0]))),
            samplers=from_text(saved["samplers"]),
            positions={int(worker): DatasetPosition.parse(position) for worker, position in saved["places"]},
            generators_at_start=from_text(saved["opening"]),
            generators_at_read=from_text(saved["first"]),
        )


@dataclass
class SavedState:
    progress: EpochProgress | None  # None before the first epoch
    generators: dict[str, Any]  # each as bytes, or as `peek` gives it
    sampler_epochs: dict[str, int]  # for the iteration that follows
    samplers: dict[str, bytes] = field(default_factory=dict)  # their own states, and their iterators'
    # Each batch's number and indices, if drawn and not delivered. None if the states cannot continue the epoch.
    pending: list[tuple[int, list[Any]]] | None = None
    dataset: bytes | None = None  # the own state of this process's copy

    def check_workers(self, count: int) -> None:
        progress = self.progress
        if progress is None or progress.workers == count or (progress.finished and not progress.persistent):
            return  # Workers that end with their epoch take their copies of the dataset with them.
        if any(each.state not in (None, self.dataset) for each in progress.positions.values()):
            raise StateError(
                f"each of {progress.workers} workers saved the state of its own copy of the dataset, and "
                f"num_workers={count} would drop those: pass num_workers={progress.workers}"
            )

    def encode(self, signature: list[str], rank: int) -> dict[str, str]:
        return State(0, signature, 0, 0, False, self._dump()).encode(rank)

    def _dump(self) -> dict[str, Any]:
        try:
            pending = None if self.pending is None else dumps(self.pending)
        except TypeError:
            pending = None
        return {
            "version": VERSION,
            "progress": self.progress and self.progress.dump(),
            "generators": to_text(encoded(self.generators)),
            "sampler_epochs": self.sampler_epochs,
            "samplers": to_text(self.samplers),
            "pending": to_base64(pending),
            "dataset": to_base64(self.dataset),
        }

    @classmethod
    def parse(cls, state: State, signature: list[str]) -> "SavedState":
        state.check_fits(0, signature)
        try:
            cursor = migrate_dataloader(state.cursor)
            if cursor["version"] != VERSION:
                raise StateError(f"the DataLoader's state has version {cursor['version']}: upgrade aioloader")
            progress = None if cursor["progress"] is None else EpochProgress.parse(cursor["progress"])
            saved = cls(progress, from_text(cursor["generators"]), dict(cursor["sampler_epochs"]))
            saved.samplers = from_text(cursor["samplers"])
            saved.dataset = from_base64(cursor["dataset"])
            if progress and (pending := from_base64(cursor["pending"])):
                saved.pending = [(number, indices) for number, indices in loads(pending)]
            with drawing_from(dict(saved.generators)):  # It raises if they are damaged.
                return saved
        except StateError:
            raise
        except Exception as error:
            raise StateError(f"the state is damaged: {error!r}") from error
