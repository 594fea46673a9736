"""How far one copy of a dataset has been read: a worker's, or this process's."""

from dataclasses import dataclass, field, replace
from typing import Any

from aioloader.errors import StateError
from aioloader.executors.generators import GeneratorStates, from_text, to_text
from aioloader.order.fingerprint import Fingerprint
from aioloader.sources.iterable.resume import UNSAVED, from_base64, own_state, to_base64

_REPLAYED = "the iterable dataset"
_REMEDY = "Give it the same data and a fixed seed, or state_dict and load_state_dict methods."
_COUNTS = ("epoch", "read", "since", "made", "reached")


@dataclass(frozen=True)
class DatasetPosition:
    """To get here: set `draws`, load the states, and make batches `since` to `made` of an iterable again."""

    epoch: int
    draws: GeneratorStates = field(default_factory=dict)  # those of a worker's global generators that it has used
    state: bytes | None = None  # the dataset's own
    read: int = 0  # samples before batch `since`
    since: int = 0
    made: int = 0  # finding the end counts as one
    iterator_state: bytes | None = None
    opening: GeneratorStates = field(default_factory=dict)  # with an iterator's state: `draws` before it was made
    reached: int = 0  # samples before batch `made`
    fingerprint: dict[str, Any] = field(default_factory=dict)  # of those samples
    unsaved: bool = False  # an iterable's own state could not be taken, so this position must not be saved

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.iterator_state)

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_COUNTS, "fingerprint")} | {
            "draws": to_text(self.draws),
            "opening": to_text(self.opening),
            "state": to_base64(self.state),
            "iterator_state": to_base64(self.iterator_state),
        }

    @classmethod
    def parse(cls, saved: Any) -> "DatasetPosition":
        counts: dict[str, Any] = {name: int(saved[name]) for name in _COUNTS}
        return cls(
            **counts,
            draws=from_text(saved["draws"]),
            opening=from_text(saved["opening"]),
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


def is_due(made: int, every: int | None) -> bool:
    """Whether to take the own states after that many batches. The first holds what earlier epochs have left."""
    return made == 1 or bool(every and (made - 1) % every == 0)


def add_sample(fingerprint: Fingerprint, number: int, sample: Any) -> None:
    """Samples that were due before it have been skipped."""
    while fingerprint.due <= number:
        fingerprint.add(sample if fingerprint.due == number else None)
