"""Recording an epoch of a `DataLoader` as it goes, and bringing a new one to the same point."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

from aioloader.dropin.batches import BatchRequest, BatchResult
from aioloader.dropin.positions import DatasetPosition
from aioloader.dropin.progress import EpochProgress, fingerprint
from aioloader.dropin.resumable import ResumableFetcher
from aioloader.dropin.sampling import Sampling
from aioloader.dropin.saved import SavedState
from aioloader.errors import StateError
from aioloader.executors.generators import Generators, GeneratorStates, capture, drawing_from, peek, restore
from aioloader.loader import Loader
from aioloader.sources.iterable.resume import has_exact_state, is_hugging_face, is_stateful, own_state
from aioloader.tensors.codec import dumps

T = TypeVar("T")

_LARGE = 1 << 16  # bytes of own states, beyond which they are too slow to take before every batch


class ResumeMethod(Enum):
    """How the samplers get back to a saved position. Only replaying can be checked, so it is tried first."""

    REPLAY = "read them again"
    REWIND = "load their states from the epoch's start, and read them again"
    JUMP = "load their latest states"


def dataset_state(dataset: Any) -> bytes | None:
    """Of a dataset that no epoch is reading. A Hugging Face one starts from the beginning, whatever it says."""
    return None if is_hugging_face(dataset) else own_state(dataset)


def _indices(requests: Iterable[BatchRequest]) -> bytes:
    return dumps([request.indices for request in requests])


class EpochRecorder:
    """The process's global generators are only ever borrowed: after each call they are as the user left them.

    `private` stands in for those that the user has not restored. `loaded` is given for the first epoch after
    loading, and `method` if that goes on with `progress`.
    """

    def __init__(
        self,
        sampling: Sampling,
        dataset: Any,
        progress: EpochProgress,
        private: GeneratorStates,
        loaded: SavedState | None,
        method: ResumeMethod | None,
        ever_loaded: bool,
    ) -> None:
        self.progress = progress
        self.sampling = sampling
        self.ever_loaded = ever_loaded  # this DataLoader has been given a state
        self.resumes = method is not None
        self.before_call: SavedState | None = None  # the state before a call that is under way, or was interrupted
        self._restores = loaded is not None
        self._method = method
        self._saved = loaded if loaded and method else SavedState(None, {}, {})
        self._private = private
        self._dataset = dataset
        self._dataset_changes = not (progress.workers or sampling.iterable) and has_exact_state(dataset)
        self._dataset_opening = dataset_state(dataset) if sampling.iterable and not progress.workers else None
        self._large = False
        self._calls = 0
        self._in_use: Generators = {}
        self._pending: deque[BatchRequest] = deque()  # drawn before the state was saved, and not delivered
        self._open: dict[int, tuple[BatchRequest, int]] = {}  # with its checksum, from before the dataset had it
        self._engine: Loader[BatchResult] | None = None

    def keep_state(self) -> None:
        """Keeps the state as it is now, for a signal handler or after Ctrl-C, until `before_call` is cleared."""
        generators, count = self._in_use, self._calls
        self._calls += 1
        if not count & (count - 1):
            # Reading NumPy's takes longer than a small batch, so those that nothing draws from are seldom looked at.
            generators, opening = self.sampling.generators, self.progress.opening
            now = capture(generators)
            self._in_use = {name: each for name, each in generators.items() if now[name] != opening.get(name)}
        self.before_call = self._now(generators, states=not self._large)

    def _now(self, generators: Generators, *, states: bool) -> SavedState:
        sampling = self.sampling
        saved = SavedState(self.progress.copy(), peek(generators) | self._private, {})
        if states and (sampling.stateful or self._dataset_changes):
            saved.samplers = sampling.states()
            saved.dataset = own_state(self._dataset) if self._dataset_changes else None
            if sampling.can_jump(saved.samplers):
                saved.pending = [request for request, _ in self._open.values()]
            self._large = sum(map(len, [*saved.samplers.values(), saved.dataset or b""])) > _LARGE
        return saved

    def state(self) -> SavedState:
        saved = replace(self.before_call or self._now({}, states=True))
        saved.generators = peek(self.sampling.generators) | saved.generators
        assert saved.progress is not None
        saved.progress = progress = saved.progress.copy()
        if self._engine is not None:
            progress.stream = self._engine.state_dict()
        if progress.workers or not self.sampling.iterable:
            saved.dataset = saved.dataset or dataset_state(self._dataset)
        elif not (progress.finished or any(position.has_state for position in progress.positions.values())):
            saved.dataset = self._dataset_opening or None
        return saved

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a sampler or a dataset, which may draw from the global generators."""
        if not self._private:
            return function(*arguments)
        with drawing_from(self._private):
            return function(*arguments)

    @contextmanager
    def _as_at(self, snapshot: GeneratorStates) -> Iterator[None]:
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
        with self._as_at(progress.opening) if self.resumes else drawing_from(self._private):
            if self._method is ResumeMethod.REWIND:
                self.sampling.load(progress.samplers)
            progress.opening = capture(self.sampling.generators)
            progress.sampler_epochs = self.sampling.epochs()
            progress.samplers = progress.samplers if self._method is ResumeMethod.JUMP else self.sampling.states()
            yield

    def reopen(self) -> None:
        """Within `opening`: undoes what has been drawn there."""
        self.sampling.load(self.progress.samplers)
        restore(self.sampling.generators, self.progress.opening)
        self.sampling.set_epochs(self.progress.sampler_epochs)

    def begin_iterable(self, fetcher: ResumableFetcher) -> None:
        """Starts an iterable that is read on this thread, and may shuffle with the global generators."""
        if self.sampling.iterable:
            progress = self.progress
            with self._as_at(progress.first) if self.resumes and progress.first else drawing_from(self._private):
                progress.first = capture(self.sampling.generators)
                fetcher.begin(progress.number)
            if fetcher.position.has_state:
                progress.positions = progress.positions | {0: fetcher.position}

    def start_of(self, worker: int) -> DatasetPosition | None:
        """Where a new fetcher starts. Nowhere, if the dataset has got there by itself."""
        if self.progress.stream is not None:
            raise StateError(
                "the state was saved with no workers and a sample_timeout or an async dataset: resume it with the same"
            )
        return self.progress.positions.get(worker) if self._restores else None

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
        """The sampler's iterator, if it is to be put at its position and not read again."""
        if self._method is not ResumeMethod.JUMP:
            return None
        self._pending.extend(replace(request, indices=list(request.indices)) for request in self._saved.pending or ())
        self._open = {
            request.number: (request, fingerprint(request.number, request.indices)) for request in self._pending
        }
        with self._as_at(self.progress.first):
            return self.sampling.jump(self._saved.samplers)

    def replay(self, read: Callable[[], BatchRequest | None]) -> None:
        """Reads the sampler as far as it had been read, and keeps what was not delivered."""
        progress, states = self.progress, self._saved.samplers
        if self._method in (None, ResumeMethod.JUMP) or self.sampling.iterable:
            return
        drawn, progress.drawn, progress.samples, checksum = progress.drawn, 0, 0, 0
        with self._as_at(progress.first):
            while progress.drawn < drawn and (request := self._count(read())):
                if progress.has_delivered(request.number):
                    checksum += self._open.pop(request.number)[1]
                else:
                    self._pending.append(request)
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
        if differs and self._method is ResumeMethod.REPLAY:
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
        if not progress.drawn:
            progress.first = self.call(capture, self.sampling.generators)
        return self._count(self.call(read))

    def redraw(self) -> None:
        """After Ctrl-C in a dataset on this thread: the batch that it was making comes next."""
        self._pending = deque(request for request, _ in self._open.values())

    def _count(self, request: BatchRequest | None) -> BatchRequest | None:
        if request is None:
            self.progress.drained = True
            return None
        progress = self.progress
        request.number, request.start = progress.drawn, progress.samples
        if not self.sampling.iterable:
            self._open[request.number] = request, fingerprint(request.number, request.indices)
        progress.drawn, progress.samples = request.number + 1, request.start + len(request.indices)
        return request

    def commit(self, result: BatchResult) -> None:
        progress, number = self.progress, result.number
        positions = (
            progress.positions if result.position is None else progress.positions | {result.worker: result.position}
        )
        opened = self._open.pop(number, None) if result.epoch == progress.number else None
        # No call is made from here on, so Ctrl-C cannot come between these.
        progress.positions = positions
        if result.epoch == progress.number:
            progress.turn = result.worker + 1
            progress.delivered += result.has_batch
        if opened is not None:
            progress.checksum += opened[1]
            progress.edges ^= {number, number + 1}

    def finish(self, *, unseen: bool) -> None:
        """`unseen`: the engine found the iterable's end, so no position has counted that."""
        if unseen and (position := self.progress.positions.get(0)):
            self.progress.positions = {0: replace(position, made=position.made + 1)}
        self.progress.finished = True
