"""Recording an epoch of a `DataLoader` as it goes, and bringing a new one to the same point."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from aioloader.dropin.generators import Snapshot, capture, drawing_from, restore
from aioloader.dropin.orders import Loaded, Order
from aioloader.dropin.places import Place
from aioloader.dropin.progress import Progress, fingerprint
from aioloader.dropin.reader import Reader
from aioloader.dropin.sampling import Sampling
from aioloader.errors import StateError
from aioloader.loader import Loader

_AS_THEY_ARE = nullcontext()


class Journal:
    """The process's global generators are only ever borrowed: after each call they are as the user left them.

    `private` stands in for those that the user has not restored. `saved` is given to go on with `progress`:
    it is the generators as they were when that was saved. `restores`: it is the first epoch after loading.
    """

    def __init__(
        self, sampling: Sampling, progress: Progress, private: Snapshot, saved: Snapshot | None, *, restores: bool
    ) -> None:
        self._restores = restores
        self.progress = progress
        self.resumes = saved is not None
        self._sampling = sampling
        self._private = private
        self._saved = saved or {}
        self._pending: deque[Order] = deque()  # drawn before the state was saved, and not delivered
        self._marks: dict[int, int] = {}  # taken before a dataset can change its indices
        self._samples = 0
        self._engine: Loader[Loaded] | None = None

    def drawing(self) -> AbstractContextManager[None]:
        return drawing_from(self._private) if self._private else _AS_THEY_ARE

    @contextmanager
    def _as_at(self, snapshot: Snapshot) -> Iterator[None]:
        restore(self._sampling.own, snapshot)
        try:
            with drawing_from(dict(snapshot)):
                yield
        finally:
            restore(self._sampling.own, self._saved)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around torch's start of an epoch."""
        with self._as_at(self.progress.opening) if self.resumes else self.drawing():
            self.progress.opening = capture(self._sampling.generators)
            self.progress.sampler_epochs = self._sampling.epochs()
            yield

    def reopen(self) -> None:
        """Within `opening`: undoes what has been drawn there."""
        restore(self._sampling.generators, self.progress.opening)
        self._sampling.set_epochs(self.progress.sampler_epochs)

    def restart(self, reader: Reader) -> None:
        """Starts an iterable that is read on this thread, and may shuffle with the global generators."""
        if self._sampling.iterable:
            progress = self.progress
            with self._as_at(progress.first) if self.resumes and progress.first else self.drawing():
                progress.first = capture(self._sampling.generators)
                reader.restart(progress.number, self.start_of(0))

    def start_of(self, lane: int) -> Place | None:
        """Where a new reader starts. Nowhere, if the dataset has got there by itself."""
        return self.progress.places.get(lane) if self._restores else None

    def follow(self, engine: Loader[Loaded]) -> None:
        """Leaves the position to an engine that reads an iterable by itself."""
        if self.progress.stream is not None:
            engine.load_state_dict(self.progress.stream)
        self._engine = engine

    def replay(self, read: Callable[[], Order | None]) -> None:
        """Reads the sampler as far as it had been read, and keeps what was not delivered."""
        progress = self.progress
        if not self.resumes or self._sampling.iterable:
            return
        drawn, progress.drawn, checksum = progress.drawn, 0, 0
        with self._as_at(progress.first):
            while progress.drawn < drawn and (order := self._count(read())):
                if order.number in progress.ledger:
                    checksum += self._marks.pop(order.number)
                else:
                    self._pending.append(order)
            longer = progress.drained and read() is not None
        if longer or progress.drawn != drawn or checksum != progress.checksum:
            raise StateError(
                "the sampler did not repeat the order that it gave before the state was saved. Give it the same "
                "seed and data, and a generator of its own if it draws all through the epoch"
            )

    def draw(self, read: Callable[[], Order | None]) -> Order | None:
        if self._pending:
            return self._pending.popleft()
        progress = self.progress
        if self._sampling.iterable:
            return self._count(read())
        if progress.drained:
            return None
        with self.drawing():
            if not progress.drawn:
                progress.first = capture(self._sampling.generators)
            return self._count(read())

    def _count(self, order: Order | None) -> Order | None:
        if order is None:
            self.progress.drained = True
            return None
        order.number, order.start = self.progress.drawn, self._samples
        self.progress.drawn += 1
        self._samples += len(order.indices)
        if not self._sampling.iterable:
            self._marks[order.number] = fingerprint(order.number, order.indices)
        return order

    def commit(self, loaded: Loaded) -> None:
        progress = self.progress
        if loaded.place is not None:
            progress.places[loaded.lane] = loaded.place
        if loaded.epoch == progress.number:
            progress.turn = loaded.lane + 1
            progress.delivered += loaded.has_batch
            if (mark := self._marks.pop(loaded.number, None)) is not None:
                progress.checksum += mark
                progress.ledger.add(range(loaded.number, loaded.number + 1))

    def finish(self, *, unseen: bool) -> None:
        """`unseen`: the engine found the iterable's end, so no place has counted that."""
        if unseen and (place := self.progress.places.get(0)):
            self.progress.places[0] = replace(place, made=place.made + 1)
        self.progress.finished = True

    def dump(self) -> dict[str, Any]:
        if self._engine is not None:
            self.progress.stream = self._engine.state_dict()
        return self.progress.dump()
