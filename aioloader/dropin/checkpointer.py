"""A `DataLoader`'s state from one epoch to the next: saving it, loading it, and where an iteration starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from aioloader.dropin.progress import EpochProgress
from aioloader.dropin.recorder import EpochRecorder, ResumeMethod, dataset_state
from aioloader.dropin.sampling import Sampling
from aioloader.dropin.saved import SavedState
from aioloader.errors import StateError
from aioloader.executors.generators import GLOBALS, GeneratorStates, capture, restore
from aioloader.sources.iterable.resume import UNSAVED, load_if_different

T = TypeVar("T")


class Checkpointer:
    """It holds no iterator, so dropping one still ends its workers."""

    def __init__(self) -> None:
        self._recorder: EpochRecorder | None = None
        self._loaded: SavedState | None = None
        self._before_start: SavedState | None = None  # the state before the iteration that is starting
        self._private: GeneratorStates = {}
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
            generators = capture(sampling.generators) | self._private
            saved = SavedState(None, generators, epochs, sampling.states(), dataset=dataset_state(loader.dataset))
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
        restore(sampling.own, saved.generators)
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
                recorder.before_call = before
            self._before_start = None if loaded or recorder else before
            raise
        self._before_start = None

    def begin(self, loader: DataLoader[Any], start: Callable[[EpochRecorder], T], *, same_workers: bool) -> T:
        """Calls `start` with the new epoch's recorder, and with another while it cannot reach a loaded position."""
        sampling, loaded, self._loaded = Sampling(loader), self._loaded, None
        latest = self._recorder.progress if self._recorder and (same_workers or not loader.num_workers) else None
        if loaded is not None:
            latest, self._user_seed = loaded.progress, torch.initial_seed()
            self._private = {
                name: loaded.generators[name]
                for name, state in capture(GLOBALS).items()
                if loaded.generators.get(name, state) != state
            }
        elif self._private and torch.initial_seed() != self._user_seed:
            self._private = {}  # The user seeds each epoch, and did so in the run that was saved.
        if latest is not None and latest.delivered:
            # Swapping takes time with each batch, so generators that nothing has drawn from are left out.
            self._private = {name: state for name, state in self._private.items() if state != latest.opening.get(name)}
        if latest is not None and latest.workers != loader.num_workers:
            latest = replace(latest, positions={}, workers=loader.num_workers)

        def attempt(progress: EpochProgress, method: ResumeMethod | None) -> T:
            self._recorder = EpochRecorder(
                Sampling(loader), loader.dataset, progress, self._private, loaded, method, self._ever_loaded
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
