"""An iterable dataset that tells its position with each sample, for the engine, which reads ahead of batches."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aioloader.dropin.batches import FetchOptions
from aioloader.dropin.positions import DatasetPosition, add_sample, is_due
from aioloader.errors import StateError
from aioloader.executors.calls import survives_errors
from aioloader.order.fingerprint import Fingerprint
from aioloader.sources.iterable.resume import open_iterator

_END = object()


class Tracked:
    """It gives `(sample, position)`.

    After a replay that differs it gives `(None, error)`: raised here, the error could be skipped as a bad sample.
    """

    def __init__(self, options: FetchOptions, start: DatasetPosition | None) -> None:
        self._options = options
        self._start = start = start or DatasetPosition(0)
        self._begins_anew = start.epoch != 0
        self._position = DatasetPosition(0) if self._begins_anew else start
        self._count = self._position.made * options.batch_size
        self._to_replay = (start.made - start.since) * options.batch_size
        self._refusal: tuple[None, StateError] | None = None
        self._fingerprint = Fingerprint()
        self._read = start.read

    def _open(self, iterate: Callable[[Any], Any]) -> bool:
        """Whether the iterator can go on after an error."""
        self._iterator = open_iterator(self._options.dataset, iterate, self._start.state, self._start.iterator_state)
        return survives_errors(self._iterator)

    def _replayed(self, sample: Any) -> None:
        self._to_replay = 0 if sample is _END else self._to_replay - 1
        if sample is not _END:
            add_sample(self._fingerprint, self._read - 1, sample)
        if not (self._to_replay or self._begins_anew):
            ended_at = self._read if sample is _END else None
            try:
                self._start.check_replay(self._fingerprint, ended_at)
            except StateError as error:
                self._refusal = None, error

    def _for_next(self, iterate: Callable[[Any], Any]) -> Any:
        """The iterator to take the next sample from. After a replay of the epoch before, that is a new one."""
        if self._begins_anew:
            self._iterator = iterate(self._options.dataset)
            self._begins_anew, self._fingerprint, self._read = False, Fingerprint(), 0
        self._read += 1
        return self._iterator

    def _with_position(self, sample: Any) -> tuple[Any, DatasetPosition]:
        self._count += 1
        whole, rest = divmod(self._count, self._options.batch_size)
        if self._read > self._fingerprint.due:
            add_sample(self._fingerprint, self._read - 1, sample)
            if not self._position.has_state:
                self._position = replace(self._position, fingerprint=self._fingerprint.dump(self._read))
        if not rest or self._position.made == whole:
            self._position = replace(self._position, made=whole + bool(rest), reached=self._read)
        if not rest and is_due(whole, self._options.snapshot_every):
            self._position = self._position.with_states(self._options.dataset, self._iterator) or self._position
        return sample, self._position


class SyncTracked(Tracked):
    def __iter__(self) -> Iterator[Any]:
        samples = iter(self._next, _END)
        return samples if self._open(iter) else (sample for sample in samples)

    def _next(self) -> Any:
        while self._to_replay:
            self._read += 1
            with suppress(Exception):  # It was reported the first time.
                self._replayed(next(self._iterator, _END))
        return self._refusal or self._with_position(next(self._for_next(iter)))


class AsyncTracked(Tracked):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self if self._open(aiter) else self._until_error()

    async def _until_error(self) -> AsyncIterator[Any]:
        while (sample := await anext(self, _END)) is not _END:
            yield sample

    async def __anext__(self) -> Any:
        while self._to_replay:
            self._read += 1
            with suppress(Exception):
                self._replayed(await anext(self._iterator, _END))
        return self._refusal or self._with_position(await anext(self._for_next(aiter)))
