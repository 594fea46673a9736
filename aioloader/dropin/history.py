"""A `DataLoader`'s state from one epoch to the next: saving it, loading it, and where an iteration starts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from aioloader.dropin.generators import GLOBALS, Snapshot, capture, drawing_from, from_text, restore, to_text
from aioloader.dropin.journal import Journal
from aioloader.dropin.progress import Progress
from aioloader.dropin.sampling import Sampling
from aioloader.errors import StateError
from aioloader.order.state import State


@dataclass
class Saved:
    progress: Progress | None  # None before the first epoch
    generators: Snapshot
    sampler_epochs: dict[str, int]  # for the iteration that follows
    optional: bool = False  # the user did not ask for it, so it must not stop their run

    @classmethod
    def parse(cls, state: State, loader: DataLoader[Any]) -> "Saved":
        state.check_fits(0, Sampling(loader).signature(loader))
        try:
            cursor = state.cursor
            progress = None if cursor["progress"] is None else Progress.parse(cursor["progress"])
            saved = cls(progress, from_text(cursor["generators"]), dict(cursor["sampler_epochs"]))
            with drawing_from(dict(saved.generators)):
                return saved
        except Exception as error:
            raise StateError(f"the state is damaged: {error!r}") from error


class History:
    """It holds no iterator, so dropping one still ends its workers."""

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._loaded: Saved | None = None
        self._private: Snapshot = {}
        self._user_seed = 0

    @property
    def optional(self) -> bool:
        return self._loaded is not None and self._loaded.optional

    def save(self, loader: DataLoader[Any]) -> State:
        sampling = Sampling(loader)
        if self._loaded is not None:
            progress = self._loaded.progress.dump() if self._loaded.progress else None
            generators = self._loaded.generators
        else:
            progress = self._journal.dump() if self._journal else None
            generators = capture(sampling.generators) | self._private
        cursor = {"progress": progress, "generators": to_text(generators), "sampler_epochs": sampling.epochs()}
        if self._loaded is not None and progress and sampling.epochs() != self._loaded.sampler_epochs:
            progress["finished"] = True
        return State(0, sampling.signature(loader), 0, 0, False, cursor)

    def load(self, loader: DataLoader[Any], saved: Saved) -> None:
        if saved.progress is not None and not saved.progress.finished:
            saved.sampler_epochs = saved.progress.sampler_epochs
        sampling = Sampling(loader)
        sampling.set_epochs(saved.sampler_epochs)
        restore(sampling.own, saved.generators)
        self._loaded, self._journal = saved, None

    def begin(self, loader: DataLoader[Any], *, same_workers: bool) -> Journal:
        sampling, loaded, self._loaded = Sampling(loader), self._loaded, None
        latest = self._journal.progress if self._journal and (same_workers or not loader.num_workers) else None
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
            latest.places = {}
        if loaded and latest and not latest.finished and sampling.epochs() == loaded.sampler_epochs:
            self._journal = Journal(sampling, latest, self._private, loaded.generators, restores=True)
        else:
            self._journal = Journal(sampling, _following(latest, loader), self._private, None, restores=bool(loaded))
        return self._journal


def _following(latest: Progress | None, loader: DataLoader[Any]) -> Progress:
    progress = Progress(loader.num_workers, loader.persistent_workers)
    if latest is not None and latest.persistent and progress.persistent:
        progress.number, progress.seed, progress.places = latest.number + 1, latest.seed, dict(latest.places)
    elif latest is not None and not loader.num_workers:
        # The dataset in this process outlives its epoch too.
        progress.places = {lane: replace(place, epoch=-1) for lane, place in latest.places.items() if place.state}
    return progress
