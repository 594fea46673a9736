"""Recording where a `DataLoader` is, and bringing a new iteration to the same point."""

import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from aioloader.dropin.fetcher import BatchRequest, BatchResult, Fetcher
from aioloader.dropin.sampling import Sampling
from aioloader.dropin.state import DatasetPosition, EpochProgress, SavedState
from aioloader.errors import StateError
from aioloader.executors.generators import GLOBALS, Generators, GeneratorStates, capture, drawing_from, peek, restore
from aioloader.sources.iterable.resume import UNSAVED, has_exact_state, is_hugging_face, load_if_different, own_state
from aioloader.tensors.codec import dumps

T = TypeVar("T")

_LARGE = 1 << 16  # bytes of own states, beyond which they are too slow to take before every batch
_PRIME = 2**61 - 1


class ResumeMethod(Enum):
    """How the samplers get back to a saved position. Only replaying can be checked, so it is tried first."""

    REPLAY = "read them again"
    REWIND = "load their states from the epoch's start, and read them again"
    JUMP = "load their latest states"


def _idle_state(dataset: Any) -> bytes | None:
    """Of a dataset that no epoch is reading. A Hugging Face one starts from the beginning, whatever it says."""
    return None if is_hugging_face(dataset) else own_state(dataset)


def _checksum(request: BatchRequest) -> int:
    """Of one batch. Sums of these do not depend on the order of delivery."""
    number, indices = request.number, request.indices
    value = _number_for(indices[0]) if indices else 0
    mixed = (value * 0x9E3779B97F4A7C15 + number * 0xBF58476D1CE4E5B9 + len(indices)) % _PRIME
    return mixed * mixed * mixed % _PRIME


def _number_for(index: Any) -> int:
    if type(index) is int:
        return index
    if isinstance(index, str):
        return zlib.crc32(index.encode(errors="replace"))
    if isinstance(index, tuple | list):
        return _number_for(index[0]) if index else 0
    try:
        return operator.index(index)
    except TypeError:
        return 0  # Its hash or repr may differ from one process to the next.


class EpochRecorder:
    """The process's global generators are only ever borrowed: after each call they are as the user left them.

    `private_globals` stands in for those that the user has not restored. `loaded` is given for the first epoch
    after loading, and `method` if that goes on with `progress`.
    """

    def __init__(
        self,
        sampling: Sampling,
        dataset: Any,
        progress: EpochProgress,
        private_globals: GeneratorStates,
        loaded: SavedState | None,
        method: ResumeMethod | None,
        ever_loaded: bool,
    ) -> None:
        self.progress = progress
        self.sampling = sampling
        self.ever_loaded = ever_loaded  # this DataLoader has been given a state
        self.resumes = method is not None
        self.state_before_batch: SavedState | None = None  # while one is being fetched, or after Ctrl-C in that
        self._restores = loaded is not None
        self._method = method
        self._saved = loaded if loaded and method else SavedState(None, {}, {})
        self._private_globals = private_globals
        self._dataset = dataset
        self._dataset_changes = not (progress.workers or sampling.iterable) and has_exact_state(dataset)
        self._dataset_at_start = _idle_state(dataset) if sampling.iterable and not progress.workers else None
        self._large_states = False
        self._batches_asked = 0
        self._generators_in_use: Generators = {}
        self._pending: deque[BatchRequest] = deque()  # drawn before the state was saved, and not delivered
        self._undelivered: dict[int, tuple[BatchRequest, int]] = {}  # with checksums from before any fetch

    def keep_state(self) -> None:
        """Keeps the state as it is now, for a signal handler or after Ctrl-C, until the batch is delivered."""
        generators, count = self._generators_in_use, self._batches_asked
        self._batches_asked += 1
        if not count & (count - 1):
            # Reading NumPy's takes longer than a small batch, so those that nothing draws from are seldom looked at.
            generators, opening = self.sampling.generators, self.progress.generators_at_start
            now = capture(generators)
            self._generators_in_use = {
                name: each for name, each in generators.items() if now[name] != opening.get(name)
            }
        self.state_before_batch = self._now(generators, states=not self._large_states)

    def _now(self, generators: Generators, *, states: bool) -> SavedState:
        sampling = self.sampling
        saved = SavedState(self.progress.copy(), peek(generators) | self._private_globals, {})
        if states and (sampling.stateful or self._dataset_changes):
            saved.samplers = sampling.states()
            saved.dataset = own_state(self._dataset) if self._dataset_changes else None
            if sampling.can_jump(saved.samplers):
                saved.pending = [(number, request.indices) for number, (request, _) in self._undelivered.items()]
            self._large_states = sum(map(len, [*saved.samplers.values(), saved.dataset or b""])) > _LARGE
        return saved

    def state(self) -> SavedState:
        saved = replace(self.state_before_batch or self._now({}, states=True))
        saved.generators = peek(self.sampling.generators) | saved.generators
        assert saved.progress is not None
        saved.progress = progress = saved.progress.copy()
        if progress.workers or not self.sampling.iterable:
            saved.dataset = saved.dataset or _idle_state(self._dataset)
        elif not (progress.finished or any(position.has_state for position in progress.positions.values())):
            saved.dataset = self._dataset_at_start or None
        return saved

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a sampler or a dataset, which may draw from the global generators."""
        if not self._private_globals:
            return function(*arguments)
        with drawing_from(self._private_globals):
            return function(*arguments)

    @contextmanager
    def _as_at(self, snapshot: GeneratorStates) -> Iterator[None]:
        restore(self.sampling.own_generators, snapshot)
        try:
            with drawing_from(dict(snapshot)):
                yield
        finally:
            restore(self.sampling.own_generators, self._saved.generators)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around torch's start of an epoch."""
        progress = self.progress
        with self._as_at(progress.generators_at_start) if self.resumes else drawing_from(self._private_globals):
            if self._method is ResumeMethod.REWIND:
                self.sampling.load(progress.samplers)
            progress.generators_at_start = capture(self.sampling.generators)
            progress.sampler_epochs = self.sampling.epochs()
            progress.samplers = progress.samplers if self._method is ResumeMethod.JUMP else self.sampling.states()
            yield

    def undo_start(self) -> None:
        """Within `starting`: undoes what has been drawn there."""
        self.sampling.load(self.progress.samplers)
        restore(self.sampling.generators, self.progress.generators_at_start)
        self.sampling.set_epochs(self.progress.sampler_epochs)

    def begin_iterable(self, fetcher: Fetcher) -> None:
        """Starts an iterable that is read on this thread, and may shuffle with the global generators."""
        if self.sampling.iterable:
            progress = self.progress
            with (
                self._as_at(progress.generators_at_read)
                if self.resumes and progress.generators_at_read
                else drawing_from(self._private_globals)
            ):
                progress.generators_at_read = capture(self.sampling.generators)
                fetcher.begin(progress.number)
            if fetcher.position.has_state:
                progress.positions = progress.positions | {0: fetcher.position}

    def saved_position(self, worker: int) -> DatasetPosition | None:
        """Where a new fetcher starts. Nowhere, if the dataset has got there by itself."""
        return self.progress.positions.get(worker) if self._restores else None

    def jump(self) -> Iterator[Any] | None:
        """The sampler's iterator, if it is to be put at its position and not read again."""
        if self._method is not ResumeMethod.JUMP:
            return None
        for number, indices in self._saved.pending or ():
            self._pending.append(request := BatchRequest(number, self.progress.number, list(indices)))
            self._undelivered[number] = request, _checksum(request)
        with self._as_at(self.progress.generators_at_read):
            return self.sampling.jump(self._saved.samplers)

    def replay(self, read: Callable[[], BatchRequest | None]) -> None:
        """Reads the sampler as far as it had been read, and keeps what was not delivered."""
        progress, states = self.progress, self._saved.samplers
        if self._method in (None, ResumeMethod.JUMP) or self.sampling.iterable:
            return
        drawn, progress.drawn, checksum = progress.drawn, 0, 0
        with self._as_at(progress.generators_at_read):
            while progress.drawn < drawn and (request := self._count(read())):
                if progress.has_delivered(request.number):
                    checksum += self._undelivered.pop(request.number)[1]
                else:
                    self._pending.append(request)
            longer = progress.drained and read() is not None
            differs = not states.items() <= self.sampling.states().items()
        # The checksum has only each batch's first index, which a small random sampler can repeat by chance.
        pending = self._saved.pending
        same = pending is None or dumps(pending) == dumps([(each.number, each.indices) for each in self._pending])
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
            progress.generators_at_read = self.call(capture, self.sampling.generators)
        return self._count(self.call(read))

    def redraw(self) -> None:
        """After Ctrl-C in a dataset on this thread: the batch that it was making comes next."""
        self._pending = deque(request for request, _ in self._undelivered.values())

    def _count(self, request: BatchRequest | None) -> BatchRequest | None:
        if request is None:
            self.progress.drained = True
            return None
        progress = self.progress
        request.number = progress.drawn
        if not self.sampling.iterable:
            self._undelivered[request.number] = request, _checksum(request)
        progress.drawn += 1
        return request

    def commit(self, result: BatchResult) -> None:
        progress, number = self.progress, result.number
        positions = (
            progress.positions if result.position is None else progress.positions | {result.worker: result.position}
        )
        opened = self._undelivered.pop(number, None) if result.epoch == progress.number else None
        # No call is made from here on, so Ctrl-C cannot come between these.
        progress.positions = positions
        if result.epoch == progress.number:
            progress.turn = result.worker + 1
            progress.delivered += result.has_batch
        if opened is not None:
            progress.checksum += opened[1]
            progress.gap_edges ^= {number, number + 1}


class Checkpointer:
    """The state from one epoch to the next. It holds no iterator, so dropping one still ends its workers."""

    def __init__(self) -> None:
        self._recorder: EpochRecorder | None = None
        self._loaded: SavedState | None = None
        self._before_start: SavedState | None = None  # the state before the iteration that is starting
        self._private_globals: GeneratorStates = {}
        self._user_seed = 0
        self._ever_loaded = False

    def save(self, loader: DataLoader[Any]) -> SavedState:
        sampling = Sampling(loader)
        saved = self._before_start or self._now(loader, sampling)
        positions = saved.progress.positions.values() if saved.progress else ()
        if UNSAVED in saved.samplers.values():
            raise _unsaved("sampler")
        if any(each.unsaved or each.state == UNSAVED for each in positions) or (
            saved.dataset == UNSAVED and not (sampling.iterable or positions)
        ):
            raise _unsaved("dataset")
        return saved

    def _now(self, loader: DataLoader[Any], sampling: Sampling) -> SavedState:
        epochs = sampling.epochs()
        if (saved := self._loaded) is not None:
            if saved.progress and epochs != saved.sampler_epochs:
                saved = replace(saved, progress=replace(saved.progress, finished=True))
        elif self._recorder is not None:
            saved = self._recorder.state()
        else:
            generators = capture(sampling.generators) | self._private_globals
            saved = SavedState(None, generators, epochs, sampling.states(), dataset=_idle_state(loader.dataset))
        return replace(saved, sampler_epochs=epochs)

    def load(self, loader: DataLoader[Any], saved: SavedState) -> None:
        sampling, progress = Sampling(loader), saved.progress
        if progress is not None and not progress.finished:
            saved.sampler_epochs = progress.sampler_epochs
        elif progress is None or progress.drained:  # A state from mid-epoch would cut the next one short.
            sampling.load(saved.samplers)
        load_if_different(loader.dataset, saved.dataset)
        saved.sampler_epochs = sampling.epochs() | saved.sampler_epochs
        sampling.set_epochs(saved.sampler_epochs)
        restore(sampling.own_generators, saved.generators)
        self._loaded, self._recorder, self._before_start, self._ever_loaded = saved, None, None, True

    @contextmanager
    def starting(self, loader: DataLoader[Any]) -> Iterator[None]:
        """Around an iteration's start. Meanwhile, and if it is interrupted, the state is the one from before."""
        sampling, loaded, recorder = Sampling(loader), self._loaded, self._recorder
        self._before_start = before = self._before_start or self._now(loader, sampling)
        try:
            yield
        except StateError:
            self._before_start = None
            raise
        except BaseException:
            self._loaded, self._recorder = loaded, recorder
            sampling.set_epochs(before.sampler_epochs)
            if loaded is None and recorder is not None:
                recorder.state_before_batch = before
            self._before_start = None if loaded or recorder else before
            raise
        self._before_start = None

    def begin(self, loader: DataLoader[Any], start: Callable[[EpochRecorder], T], *, same_workers: bool) -> T:
        """Calls `start` with the new epoch's recorder, and with another while it cannot reach a loaded position."""
        sampling, loaded, self._loaded = Sampling(loader), self._loaded, None
        latest = self._recorder.progress if self._recorder and (same_workers or not loader.num_workers) else None
        if loaded is not None:
            latest, self._user_seed = loaded.progress, torch.initial_seed()
            self._private_globals = {
                name: loaded.generators[name]
                for name, state in capture(GLOBALS).items()
                if loaded.generators.get(name, state) != state
            }
        elif self._private_globals and torch.initial_seed() != self._user_seed:
            self._private_globals = {}  # The user seeds each epoch, and did so in the run that was saved.
        if latest is not None and latest.delivered:
            # Swapping takes time with each batch, so generators that nothing has drawn from are left out.
            self._private_globals = {
                name: state
                for name, state in self._private_globals.items()
                if state != latest.generators_at_start.get(name)
            }
        if latest is not None and latest.workers != loader.num_workers:
            latest = replace(latest, positions={}, workers=loader.num_workers)

        def attempt(progress: EpochProgress, method: ResumeMethod | None) -> T:
            self._recorder = EpochRecorder(
                Sampling(loader), loader.dataset, progress, self._private_globals, loaded, method, self._ever_loaded
            )
            return start(self._recorder)

        if not (loaded and latest and not latest.finished and sampling.epochs() == loaded.sampler_epochs):
            return attempt(_following(latest, loader), None)
        methods = [ResumeMethod.REPLAY]
        if latest.samplers or loaded.samplers:
            methods.append(ResumeMethod.REWIND)
        # States that reading has not changed tell no position, so a jump to them would repeat the epoch.
        if loaded.pending is not None and (latest.drained or loaded.samplers != latest.samplers):
            methods.append(ResumeMethod.JUMP)
        for method in methods[:-1]:
            try:
                return attempt(latest.copy(), method)
            except StateError:
                sampling.set_epochs(loaded.sampler_epochs)
        return attempt(latest.copy(), methods[-1])


def _unsaved(what: str) -> StateError:
    return StateError(
        f"the {what}'s own state cannot be saved: its state_dict() failed, or gave something other than numbers, text, "
        "bytes, lists, tuples, dicts, arrays and tensors. Return only those, such as a list in place of a set"
    )


def _following(latest: EpochProgress | None, loader: DataLoader[Any]) -> EpochProgress:
    progress = EpochProgress(loader.num_workers, loader.persistent_workers, loader.num_workers > 0)
    if latest is not None and latest.persistent and progress.persistent:
        progress.number, progress.seed, progress.positions = latest.number + 1, latest.seed, dict(latest.positions)
    elif latest is not None and not loader.num_workers:
        # The dataset in this process outlives its epoch too.
        progress.positions = {
            worker: replace(position, epoch=-1)
            for worker, position in latest.positions.items()
            if position.has_state or position.unsaved
        }
    return progress
