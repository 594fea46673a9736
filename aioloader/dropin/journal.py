"""Recording an epoch of a `DataLoader` as it goes, and bringing a new one to the same point."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum
from typing import Any

from aioloader.dropin.generators import Generators, Snapshot, capture, drawing_from, peek, restore
from aioloader.dropin.orders import BatchRequest, BatchResult
from aioloader.dropin.places import Place, own_state
from aioloader.dropin.progress import Progress, fingerprint
from aioloader.dropin.reader import Reader
from aioloader.dropin.sampling import Sampling
from aioloader.dropin.saved import Saved
from aioloader.errors import StateError
from aioloader.loader import Loader
from aioloader.order.stateful import has_exact_state, is_hugging_face, is_stateful
from aioloader.tensors.codec import dumps

_AS_THEY_ARE = nullcontext()
_LARGE = 1 << 16  # bytes of own states, beyond which they are too slow to take before every batch


class Method(Enum):
    """How the samplers get back to a saved position. Only replaying can be checked, so it is tried first."""

    REPLAY = "read them again"
    REWIND = "load their states from the epoch's start, and read them again"
    JUMP = "load their latest states"


def dataset_state(dataset: Any) -> bytes | None:
    """Of a dataset that no epoch is reading. A Hugging Face one starts from the beginning, whatever it says."""
    return None if is_hugging_face(dataset) else own_state(dataset)


def _indices(orders: Iterable[BatchRequest]) -> bytes:
    return dumps([order.indices for order in orders])


class Journal:
    """The process's global generators are only ever borrowed: after each call they are as the user left them.

    `private` stands in for those that the user has not restored. `loaded` is given for the first epoch after
    loading, and `method` if that goes on with `progress`.
    """

    def __init__(
        self,
        sampling: Sampling,
        dataset: Any,
        progress: Progress,
        private: Snapshot,
        loaded: Saved | None,
        method: Method | None,
    ) -> None:
        self.progress = progress
        self.sampling = sampling
        self.resumes = method is not None
        self.strict = not (loaded and loaded.optional)
        self.held: Saved | None = None  # the state before a call that is under way, or was interrupted
        self._restores = loaded is not None
        self._method = method
        self._saved = loaded if loaded and method else Saved(None, {}, {})
        self._private = private
        self._dataset = dataset
        self._dataset_changes = not (progress.workers or sampling.iterable) and has_exact_state(dataset)
        self._dataset_opening = dataset_state(dataset) if sampling.iterable and not progress.workers else None
        self._large = False
        self._holds = 0
        self._in_use: Generators = {}
        self._pending: deque[BatchRequest] = deque()  # drawn before the state was saved, and not delivered
        self._open: dict[int, tuple[BatchRequest, int]] = {}  # each with its mark, taken before a dataset can change it
        self._engine: Loader[BatchResult] | None = None

    def hold(self) -> None:
        """Keeps the state as it is now, for a signal handler or after Ctrl-C, until `held` is cleared."""
        generators, count = self._in_use, self._holds
        self._holds += 1
        if not count & (count - 1):
            # Reading NumPy's takes longer than a small batch, so those that nothing draws from are seldom looked at.
            generators, opening = self.sampling.generators, self.progress.opening
            now = capture(generators)
            self._in_use = {name: each for name, each in generators.items() if now[name] != opening.get(name)}
        self.held = self._now(generators, states=not self._large)

    def _now(self, generators: Generators, *, states: bool) -> Saved:
        sampling = self.sampling
        saved = Saved(self.progress.copy(), peek(generators) | self._private, {})
        if states and (sampling.stateful or self._dataset_changes):
            saved.samplers = sampling.states()
            saved.dataset = own_state(self._dataset) if self._dataset_changes else None
            if sampling.can_jump(saved.samplers):
                saved.pending = [order for order, _ in self._open.values()]
            self._large = sum(map(len, [*saved.samplers.values(), saved.dataset or b""])) > _LARGE
        return saved

    def state(self) -> Saved:
        saved = replace(self.held or self._now({}, states=True))
        saved.generators = peek(self.sampling.generators) | saved.generators
        assert saved.progress is not None
        saved.progress = progress = saved.progress.copy()
        if self._engine is not None:
            progress.stream = self._engine.state_dict()
        if progress.workers or not self.sampling.iterable:
            saved.dataset = saved.dataset or dataset_state(self._dataset)
        elif not (progress.finished or any(place.has_state for place in progress.places.values())):
            saved.dataset = self._dataset_opening or None
        return saved

    def drawing(self) -> AbstractContextManager[None]:
        return drawing_from(self._private) if self._private else _AS_THEY_ARE

    @contextmanager
    def _as_at(self, snapshot: Snapshot) -> Iterator[None]:
        restore(self.sampling.own, snapshot)
        try:
            with drawing_from(dict(snapshot)):
                yield
        finally:
            restore(self.sampling.own, self._saved.generators)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around torch's start of an epoch."""
        progress = self.progress
        with self._as_at(progress.opening) if self.resumes else self.drawing():
            if self._method is Method.REWIND:
                self.sampling.load(progress.samplers)
            progress.opening = capture(self.sampling.generators)
            progress.sampler_epochs = self.sampling.epochs()
            progress.samplers = progress.samplers if self._method is Method.JUMP else self.sampling.states()
            yield

    def reopen(self) -> None:
        """Within `opening`: undoes what has been drawn there."""
        self.sampling.load(self.progress.samplers)
        restore(self.sampling.generators, self.progress.opening)
        self.sampling.set_epochs(self.progress.sampler_epochs)

    def restart(self, reader: Reader) -> None:
        """Starts an iterable that is read on this thread, and may shuffle with the global generators."""
        if self.sampling.iterable:
            progress = self.progress
            with self._as_at(progress.first) if self.resumes and progress.first else self.drawing():
                progress.first = capture(self.sampling.generators)
                reader.restart(progress.number, self.start_of(0))
            if reader.place.has_state:
                progress.places = progress.places | {0: reader.place}

    def start_of(self, lane: int) -> Place | None:
        """Where a new reader starts. Nowhere, if the dataset has got there by itself."""
        if self.progress.stream is not None:
            raise StateError(
                "the state was saved with no workers and a sample_timeout or an async dataset: resume it with the same"
            )
        return self.progress.places.get(lane) if self._restores else None

    def engine_resumes(self) -> bool:
        """Whether an engine that reads the iterable by itself can keep the position too."""
        # An engine would set the dataset's epoch to its own.
        ours = is_stateful(self._dataset) or hasattr(self._dataset, "set_epoch")
        return self.progress.stream is not None or not (ours or self.start_of(0))

    def follow(self, engine: Loader[BatchResult]) -> None:
        """Leaves the position to an engine that reads an iterable by itself."""
        if self.progress.stream is not None:
            engine.load_state_dict(self.progress.stream)
        self._engine = engine

    def jump(self) -> Iterator[Any] | None:
        """The sampler's iterator, if it is to be put at its place and not read again."""
        if self._method is not Method.JUMP:
            return None
        self._pending.extend(replace(order, indices=list(order.indices)) for order in self._saved.pending or ())
        self._open = {order.number: (order, fingerprint(order.number, order.indices)) for order in self._pending}
        with self._as_at(self.progress.first):
            return self.sampling.jump(self._saved.samplers)

    def replay(self, read: Callable[[], BatchRequest | None]) -> None:
        """Reads the sampler as far as it had been read, and keeps what was not delivered."""
        progress, states = self.progress, self._saved.samplers
        if self._method in (None, Method.JUMP) or self.sampling.iterable:
            return
        drawn, progress.drawn, progress.samples, checksum = progress.drawn, 0, 0, 0
        with self._as_at(progress.first):
            while progress.drawn < drawn and (order := self._count(read())):
                if progress.has_delivered(order.number):
                    checksum += self._open.pop(order.number)[1]
                else:
                    self._pending.append(order)
            longer = progress.drained and read() is not None
            differs = not states.items() <= self.sampling.states().items()
        # The checksum has only each batch's first index, which a small random sampler can repeat by chance.
        pending = self._saved.pending
        same = pending is None or _indices(pending) == _indices(self._pending)
        if longer or not same or progress.drawn != drawn or checksum != progress.checksum:
            raise StateError(
                "the sampler did not repeat the order that it gave before the state was saved. Give it the same "
                "seed and data, and a generator of its own if it draws all through the epoch"
            )
        if differs and self._method is Method.REPLAY:
            raise StateError("the sampler's own state is not the one that was saved")
        if differs:  # The training loop has changed it.
            self.sampling.load(states)

    def draw(self, read: Callable[[], BatchRequest | None]) -> BatchRequest | None:
        if self._pending:
            return self._pending.popleft()
        progress = self.progress
        if self.sampling.iterable:
            return self._count(read())
        if progress.drained:
            return None
        with self.drawing():
            if not progress.drawn:
                progress.first = capture(self.sampling.generators)
            return self._count(read())

    def redraw(self) -> None:
        """After Ctrl-C in a dataset on this thread: the batch that it was making comes next."""
        self._pending = deque(order for order, _ in self._open.values())

    def _count(self, order: BatchRequest | None) -> BatchRequest | None:
        if order is None:
            self.progress.drained = True
            return None
        progress = self.progress
        order.number, order.start = progress.drawn, progress.samples
        if not self.sampling.iterable:
            self._open[order.number] = order, fingerprint(order.number, order.indices)
        progress.drawn, progress.samples = order.number + 1, order.start + len(order.indices)
        return order

    def commit(self, loaded: BatchResult) -> None:
        progress, number = self.progress, loaded.number
        places = progress.places if loaded.place is None else progress.places | {loaded.lane: loaded.place}
        opened = self._open.pop(number, None) if loaded.epoch == progress.number else None
        # No call is made from here on, so Ctrl-C cannot come between these.
        progress.places = places
        if loaded.epoch == progress.number:
            progress.turn = loaded.lane + 1
            progress.delivered += loaded.has_batch
        if opened is not None:
            progress.checksum += opened[1]
            progress.edges ^= {number, number + 1}

    def finish(self, *, unseen: bool) -> None:
        """`unseen`: the engine found the iterable's end, so no place has counted that."""
        if unseen and (place := self.progress.places.get(0)):
            self.progress.places = {0: replace(place, made=place.made + 1)}
        self.progress.finished = True
