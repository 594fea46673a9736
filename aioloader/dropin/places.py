"""Where one reader of a dataset is: a worker, or this process."""

import base64
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from aioloader.dropin.generators import Snapshot, from_text, to_text
from aioloader.errors import StateError
from aioloader.executors.calls import survives_errors
from aioloader.log import log
from aioloader.order.fingerprint import Fingerprint
from aioloader.order.stateful import forget_loaded_state, has_exact_state, is_hugging_face
from aioloader.tensors.codec import dumps, loads

UNSAVED = b""  # in place of a state that could not be taken
_REPLAYED = "the iterable dataset"
_REMEDY = "Give it the same data and a fixed seed, or state_dict and load_state_dict methods."
_COUNTS = ("epoch", "read", "since", "made", "reached")


def own_state(value: Any) -> bytes | None:
    """None if it has none. A failure gives `UNSAVED`, because it must not stop a run that never saves."""
    if not has_exact_state(value):
        return None
    with suppress(Exception):
        return dumps(value.state_dict())
    return UNSAVED


def load_if_different(value: Any, state: bytes | None) -> None:
    """Some objects take any loaded state for the middle of an epoch, so they are not given one without need."""
    if state and own_state(value) != state:
        _load(value, state)


def _load(value: Any, state: bytes) -> None:
    if not hasattr(value, "load_state_dict"):
        raise StateError(f"the state holds an object's own state, but this {type(value).__name__} cannot load one")
    value.load_state_dict(loads(state))


def state_to_text(state: bytes | None) -> str | None:
    return base64.b64encode(state).decode() if state else None


def state_from_text(text: str | None) -> bytes | None:
    return base64.b64decode(text, validate=True) if text else None


@dataclass(frozen=True)
class Place:
    """To get here: set `draws`, load the states, and make batches `since` to `made` of an iterable again."""

    epoch: int
    draws: Snapshot = field(default_factory=dict)  # those of a worker's global generators that it has used
    state: bytes | None = None  # the dataset's own
    read: int = 0  # samples before batch `since`
    since: int = 0
    made: int = 0  # finding the end counts as one
    iterator_state: bytes | None = None
    opening: Snapshot = field(default_factory=dict)  # with an iterator's state: `draws` before it was made
    reached: int = 0  # samples before batch `made`
    fingerprint: dict[str, Any] = field(default_factory=dict)  # of those samples

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.iterator_state)

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_COUNTS, "fingerprint")} | {
            "draws": to_text(self.draws),
            "opening": to_text(self.opening),
            "state": state_to_text(self.state),
            "iterator_state": state_to_text(self.iterator_state),
        }

    @classmethod
    def parse(cls, saved: Any) -> "Place":
        if isinstance(saved, list):  # version 1
            saved = cls(0).dump() | dict(zip(("epoch", "draws", "state", "read", "since", "made"), saved, strict=True))
        counts: dict[str, Any] = {name: int(saved[name]) for name in _COUNTS}
        return cls(
            **counts,
            draws=from_text(saved["draws"]),
            opening=from_text(saved["opening"]),
            state=state_from_text(saved["state"]),
            iterator_state=state_from_text(saved["iterator_state"]),
            fingerprint=dict(saved["fingerprint"]),
        )

    def usable_for(self, dataset: Any) -> "Place":
        """Version 1 kept a shuffled Hugging Face dataset's state, which lacks rows."""
        inexact = self.state and is_hugging_face(dataset) and not has_exact_state(dataset)
        return Place(self.epoch, made=self.made) if inexact else self

    def load_into(self, dataset: Any) -> None:
        if self.state:
            _load(dataset, self.state)

    def open(self, dataset: Any, iterate: Callable[[Any], Any]) -> Any:
        """An iterator that stands at batch `since`."""
        self.load_into(dataset)
        iterator = iterate(dataset)
        # An `__iter__` that returns `self` may have rewound it.
        if state := self.state if iterator is dataset else self.iterator_state:
            _load(iterator, state)
        if not (self.state and is_hugging_face(dataset)):
            return iterator
        try:
            first = list(islice(iterator, 1))
        finally:
            forget_loaded_state(dataset)
        return (sample for part in (first, iterator) for sample in part)

    def with_states(self, dataset: Any, iterator: Any) -> "Place | None":
        """This place, to be reached through the own states as they are now. None if replaying must do."""
        state = own_state(dataset)
        iterator_state = state if iterator is dataset else own_state(iterator)
        if UNSAVED in (state, iterator_state) or not (state or iterator_state):
            return None
        return Place(self.epoch, {}, state, self.reached, self.made, self.made, iterator_state, {}, self.reached)

    def check_replay(self, fingerprint: Fingerprint, ended_at: int | None, *, strict: bool) -> None:
        try:
            if ended_at is not None and ended_at < self.reached:
                raise StateError(f"{_REPLAYED} ends before the place where the state was saved. {_REMEDY}")
            fingerprint.check(self.fingerprint, _REPLAYED, _REMEDY)
        except StateError as error:
            if strict:
                raise
            log.warning("%s", error)


def is_due(made: int, every: int | None) -> bool:
    """Whether to take the own states after that many batches. The first holds what earlier epochs have left."""
    return made == 1 or bool(every and (made - 1) % every == 0)


class Placed:
    """An iterable for the engine, which reads ahead of batches. It gives `(sample, place)`.

    After a replay that differs it gives `(None, error)`: raised here, the error could be skipped as a bad sample.
    """

    def __init__(self, dataset: Any, size: int, start: Place | None, every: int | None, *, strict: bool) -> None:
        self._dataset = dataset
        self._size = size
        self._every = every
        self._strict = strict
        self._start = (start or Place(0)).usable_for(dataset)
        self._begins_anew = self._start.epoch != 0
        self._place = Place(0) if self._begins_anew else self._start
        self._count = self._place.made * size
        self._replays = (self._start.made - self._start.since) * size
        self._iterator: Any = None
        self._refusal: StateError | None = None
        self._fingerprint = Fingerprint()
        self._read = self._start.read

    def _replayed(self, sample: Any) -> None:
        """`self` stands for the end."""
        self._replays = 0 if sample is self else self._replays - 1
        if sample is not self:
            note(self._fingerprint, self._read - 1, sample)
        if not (self._replays or self._begins_anew):
            try:
                self._start.check_replay(self._fingerprint, self._read if sample is self else None, strict=self._strict)
            except StateError as error:
                self._refusal = error

    def _begin_anew(self, iterator: Any) -> None:
        self._iterator, self._begins_anew, self._fingerprint, self._read = iterator, False, Fingerprint(), 0

    def _tag(self, sample: Any) -> tuple[Any, Place]:
        self._count += 1
        whole, rest = divmod(self._count, self._size)
        if self._read > self._fingerprint.due:
            note(self._fingerprint, self._read - 1, sample)
            if not self._place.has_state:
                self._place = replace(self._place, fingerprint=self._fingerprint.dump(self._read))
        if not rest or self._place.made == whole:
            self._place = replace(self._place, made=whole + bool(rest), reached=self._read)
        if not rest and is_due(whole, self._every):
            self._place = self._place.with_states(self._dataset, self._iterator) or self._place
        return sample, self._place


def note(fingerprint: Fingerprint, position: int, sample: Any) -> None:
    while fingerprint.due <= position:
        fingerprint.add(sample if fingerprint.due == position else None)


class SyncPlaced(Placed):
    def __iter__(self) -> Iterator[Any]:
        self._iterator = self._start.open(self._dataset, iter)
        samples = _Samples(self)
        return samples if survives_errors(self._iterator) else (sample for sample in samples)

    def step(self) -> Any:
        while self._replays:
            self._read += 1
            try:
                sample = next(self._iterator, self)
            except Exception:  # It was reported the first time.
                continue
            self._replayed(sample)
        if self._begins_anew:
            self._begin_anew(iter(self._dataset))
        if self._refusal:
            return None, self._refusal
        self._read += 1
        return self._tag(next(self._iterator))


class AsyncPlaced(Placed):
    def __aiter__(self) -> AsyncIterator[Any]:
        self._iterator = self._start.open(self._dataset, aiter)
        samples = _AsyncSamples(self)
        return samples if survives_errors(self._iterator) else (sample async for sample in samples)

    async def step(self) -> Any:
        while self._replays:
            self._read += 1
            try:
                sample = await anext(self._iterator, self)
            except Exception:
                continue
            self._replayed(sample)
        if self._begins_anew:
            self._begin_anew(aiter(self._dataset))
        if self._refusal:
            return None, self._refusal
        self._read += 1
        return self._tag(await anext(self._iterator))


# Apart from their iterables, because the engine takes a source that is an iterator for a live stream.
@dataclass
class _Samples(Iterator[Any]):
    source: SyncPlaced

    def __next__(self) -> Any:
        return self.source.step()


@dataclass
class _AsyncSamples(AsyncIterator[Any]):
    source: AsyncPlaced

    async def __anext__(self) -> Any:
        return await self.source.step()
