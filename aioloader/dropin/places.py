"""Where one reader of a dataset is: a worker, or this process."""

import base64
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aioloader.dropin.generators import Snapshot, from_text, to_text
from aioloader.executors.calls import survives_errors
from aioloader.tensors.codec import dumps, loads


@dataclass(frozen=True)
class Place:
    """To get here: set `draws`, load `state`, and make batches `since` to `made` of an iterable again."""

    epoch: int
    draws: Snapshot = field(default_factory=dict)  # those of a worker's global generators that it has used
    state: bytes | None = None  # the dataset's own
    read: int = 0  # samples before batch `since`
    since: int = 0
    made: int = 0  # finding the end counts as one

    def dump(self) -> list[Any]:
        state = self.state and base64.b64encode(self.state).decode()
        return [self.epoch, to_text(self.draws), state, self.read, self.since, self.made]

    @classmethod
    def parse(cls, saved: list[Any]) -> "Place":
        epoch, draws, state, read, since, made = saved
        return cls(int(epoch), from_text(draws), state and base64.b64decode(state), int(read), int(since), int(made))

    def load_into(self, dataset: Any) -> None:
        if self.state is not None:
            dataset.load_state_dict(loads(self.state))


def is_stateful(dataset: object) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def own_state(dataset: Any) -> bytes | None:
    """None if it cannot be had: that must not stop a run that never saves, and replaying gets there too."""
    with suppress(Exception):
        return dumps(dataset.state_dict())
    return None


class Placed:
    """An iterable with a state, for the engine, which reads ahead of batches. It gives `(sample, place)`."""

    def __init__(self, dataset: Any, size: int, start: Place | None, epoch: int) -> None:
        self._dataset = dataset
        self._size = size
        self._start = start or Place(epoch)
        self._begins_anew = self._start.epoch != epoch
        self._place = Place(epoch) if self._begins_anew else self._start
        self._count = self._place.made * size
        self._replays = (self._start.made - self._start.since) * size

    def _tag(self, sample: Any) -> tuple[Any, Place]:
        self._count += 1
        made, rest = divmod(self._count, self._size)
        if not rest and (state := own_state(self._dataset)) is not None:
            self._place = Place(self._place.epoch, state=state, since=made, made=made)
        elif (made := made + bool(rest)) != self._place.made:
            self._place = replace(self._place, made=made)
        return sample, self._place


class SyncPlaced(Placed):
    def __iter__(self) -> Iterator[Any]:
        self._start.load_into(self._dataset)
        self._iterator = iter(self._dataset)
        samples = _Samples(self)
        return samples if survives_errors(self._iterator) else (sample for sample in samples)

    def step(self) -> Any:
        while self._replays:
            with suppress(Exception):  # It was reported the first time.
                self._replays = 0 if next(self._iterator, self) is self else self._replays - 1
        if self._begins_anew:
            self._iterator, self._begins_anew = iter(self._dataset), False
        return self._tag(next(self._iterator))


class AsyncPlaced(Placed):
    def __aiter__(self) -> AsyncIterator[Any]:
        self._start.load_into(self._dataset)
        self._iterator = aiter(self._dataset)
        samples = _AsyncSamples(self)
        return samples if survives_errors(self._iterator) else (sample async for sample in samples)

    async def step(self) -> Any:
        while self._replays:
            with suppress(Exception):
                self._replays = 0 if await anext(self._iterator, self) is self else self._replays - 1
        if self._begins_anew:
            self._iterator, self._begins_anew = aiter(self._dataset), False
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
