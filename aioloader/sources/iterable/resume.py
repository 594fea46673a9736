"""Resuming a user's iterable: through its own `state_dict` and `load_state_dict`, or else by reading it again."""

import base64
import copy
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from time import perf_counter
from typing import Any

from aioloader.errors import StateError, log
from aioloader.order.cursors import Positions
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.ledger import Ledger
from aioloader.tensors.codec import dumps, loads

UNSAVED = b""  # in place of a state that could not be taken


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_hugging_face(value: object) -> bool:
    """Whether it is an `IterableDataset` of `datasets`, which is slow to import and so is only looked up."""
    return isinstance(value, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def copy_of(data: Any) -> Any:
    """Copying Hugging Face's cache of file systems adds to it, which breaks the copy, so that part is shared."""
    shared = [value for name, value in vars(data).items() if "hffs_cache" in name] if is_hugging_face(data) else []
    return copy.deepcopy(data, {id(value): value for value in shared})


def has_exact_state(value: object) -> bool:
    """It has a state of its own, and loading that state neither loses nor repeats a sample."""
    return is_stateful(value) and not (is_hugging_face(value) and _shuffles(vars(value).get("_ex_iterable")))


def _shuffles(step: Any) -> bool:
    # The rows in a shuffle buffer are not in the state. The other steps that hold rows go back to before them.
    if type(step).__name__ == "BufferShuffledExamplesIterable":
        return True
    inputs = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    return any(map(_shuffles, inputs))


def own_state(value: Any) -> bytes | None:
    """None if it has none. A failure gives `UNSAVED`, because it must not stop a run that never saves."""
    if not has_exact_state(value):
        return None
    with suppress(Exception):
        return dumps(value.state_dict())
    return UNSAVED


def load_own_state(value: Any, state: bytes | None) -> None:
    if not state:
        return
    if not hasattr(value, "load_state_dict"):
        raise StateError(f"the state holds an object's own state, but this {type(value).__name__} cannot load one")
    value.load_state_dict(loads(state))


def load_if_different(value: Any, state: bytes | None) -> None:
    """Some objects take any loaded state for the middle of an epoch, so they are not given one without need."""
    if state and own_state(value) != state:
        load_own_state(value, state)


def is_iterator(data: object) -> bool:
    return isinstance(data, Iterator | AsyncIterator)


def open_iterator(data: Any, iterate: Callable[[Any], Any], state: bytes | None, iterator_state: bytes | None) -> Any:
    """An iterator that goes on from the own states. Later ones start from the beginning.

    `__iter__` may read the state, so that is loaded first. But in an iterable that is its own iterator, `__iter__` may
    rewind it, or only then make what holds its position, so there it is loaded again if need be.
    """
    load_again = load_if_different
    try:
        load_own_state(data, state)
    except Exception:
        if not is_iterator(data):
            raise
        load_again = load_own_state
    iterator = iterate(data)
    if is_iterator(data):
        load_again(data, state)
    if iterator is not data:
        load_own_state(iterator, iterator_state)
    if not (state and is_hugging_face(data)):
        return iterator
    # Hugging Face reads a loaded state at an iterator's first `next()`, and would apply it to every later epoch too.
    try:
        first = list(islice(iterator, 1))
    finally:
        vars(data)["_starting_state_dict"] = None
    return (sample for part in (first, iterator) for sample in part)


def to_base64(state: bytes | None) -> str | None:
    return base64.b64encode(state).decode() if state else None


def from_base64(text: str | None) -> bytes | None:
    return base64.b64decode(text, validate=True) if text else None


# The position of a `source`, which reads ahead sample by sample.

_CHEAP = 200e-6  # seconds for each sample that its state may always cost
_SHARE = 0.1  # beyond that, of the time
_REMEDY = (
    "Seed its order by the epoch, or give it state_dict() and load_state_dict(). If it is a stream that never "
    "repeats, pass source(..., live=True)"
)


class Snapshots:
    """The iterable is read ahead, so its state is taken after each sample, and kept until a later one is delivered.

    A state that is slow to take is taken less often; a resume then replays the few samples since.
    """

    def __init__(self, saved: Any, data: object, *, replays: bool) -> None:
        extra = _extra_in(saved)
        exact = has_exact_state(data) or not is_stateful(data)
        self._saved = extra if "own" in extra and exact else None
        self._replays = replays
        self._expected = extra.get("fingerprint")  # until the replay has been checked
        self.fingerprint = Fingerprint()
        if self._saved or not replays:
            self.fingerprint.due = -1
        self.start: int = self._saved["at"] if self._saved else 0  # where the iterable stands once it is restored
        self.taken: deque[tuple[int, bytes | None]] = deque()
        self.owner: Any = None  # whose states are taken
        self.previous: threading.Thread | None = None  # that read the same object, and may be in its last call
        self._first: str | None = self._saved["first"] if self._saved else None  # its state at the epoch's start
        self._credit = 0.1
        self._clock = perf_counter()
        if not replays:  # A new stream's first item has the next position.
            self.start = Ledger(ledger_in(saved)).low
        if self._saved:
            self.taken.append((self.start, from_base64(self._saved["own"])))

    def open(self, data: Any, iterate: Callable[[Any], Any]) -> Any:
        """The iterator, at `start`. The states are the iterable's if it has any, and otherwise the iterator's."""
        state = self.taken[0][1] if self._saved else None
        # An iterable that is its own iterator may have no state until `__iter__` has run.
        taken_before = self._claim(data) and not (self._saved or is_iterator(data))
        if taken_before:
            self._take_first()
        iterator = open_iterator(data, iterate, state if self.owner is data else None, None)
        if self.owner is None and self._claim(iterator):
            load_own_state(iterator, state)
        if self.owner is not None and not (self._saved or taken_before):
            self._take_first()
        if self._saved and self.start and self.owner is None:
            raise StateError("the state holds the source's own state, but this source has no load_state_dict")
        return iterator

    def _claim(self, candidate: object) -> bool:
        """Makes it the `owner`, if it can be."""
        if not (self._replays and has_exact_state(candidate)):
            return False
        self.owner = candidate
        if self.previous is not None:
            self.previous.join()
        return True

    def _take_first(self) -> None:
        self.take(0)
        self._first = to_base64(self.taken[0][1]) if self.taken else None

    def check_replay(self) -> None:
        if self._expected:
            self.fingerprint.check(self._expected, "the source", _REMEDY)
            self._expected = None

    def dump(self, delivered: int) -> dict[str, Any]:
        """What a resume after so many samples needs, if anything."""
        if self.taken and self.taken[0][0] <= delivered:
            return {"at": self.taken[0][0], "own": to_base64(self.taken[0][1]), "first": self._first}
        fingerprint = self._expected or self.fingerprint.dump(delivered)
        return {"fingerprint": fingerprint} if fingerprint else {}

    def take(self, position: int) -> None:
        started = perf_counter()
        self._credit = min(0.1, self._credit + _CHEAP + _SHARE * (started - self._clock))
        if self._credit > 0:
            state = self.owner.state_dict()
            try:
                self.taken.append((position, dumps(state)))
            except TypeError as error:
                log.warning("the source's state_dict() cannot be saved, so a resume will replay it: %s", error)
                self.owner = None
        self._clock = perf_counter()
        self._credit -= self._clock - started


class SnapshotPositions(Positions):
    """A dump is the ledger's, and then the latest snapshot at or before its low end, or else a fingerprint."""

    def __init__(self, saved: Any, data: object, *, replays: bool) -> None:
        super().__init__(ledger_in(saved))
        self.snapshots = Snapshots(saved, data, replays=replays)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)
        taken = self.snapshots.taken
        while len(taken) > 1 and taken[1][0] <= self.ledger.low:
            taken.popleft()

    def dump(self) -> Any:
        finished, extra = self.ledger.dump(), self.snapshots.dump(self.ledger.low)
        return [*(finished or [0]), extra] if extra else finished


def earliest(dumps: Sequence[Any]) -> Any:
    """Of several ranks' dumps on one stream, where to start so as to miss nothing that any has left."""
    if all(dumps):
        return min(dumps, key=lambda dump: dump[0], default=None)
    first = next((extra["first"] for extra in map(_extra_in, dumps) if "first" in extra), None)
    return first and [0, {"at": 0, "own": first, "first": first}]


def _extra_in(saved: Any) -> dict[str, Any]:
    return saved[-1] if saved and isinstance(saved[-1], dict) else {}


def ledger_in(saved: Any) -> list[int] | None:
    return [each for each in saved if not isinstance(each, dict)] if saved else None
