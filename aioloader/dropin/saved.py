"""A `DataLoader`'s state, and its stored form."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from aioloader.dropin.batches import BatchRequest
from aioloader.dropin.progress import EpochProgress
from aioloader.dropin.sampling import Sampling
from aioloader.errors import StateError
from aioloader.executors.generators import drawing_from, encoded, from_text, to_text
from aioloader.sources.iterable.resume import from_base64, to_base64
from aioloader.state.format import State
from aioloader.state.migrate import migrate_dataloader
from aioloader.tensors.codec import dumps, loads

VERSION = 2


@dataclass
class SavedState:
    progress: EpochProgress | None  # None before the first epoch
    generators: dict[str, Any]  # each as bytes, or as `peek` gives it
    sampler_epochs: dict[str, int]  # for the iteration that follows
    samplers: dict[str, bytes] = field(default_factory=dict)  # their own states, and their iterators'
    # Drawn from the samplers and not delivered. None if their states alone cannot continue the epoch.
    pending: list[BatchRequest] | None = None
    dataset: bytes | None = None  # the own state of this process's copy

    def check_workers(self, count: int) -> None:
        progress = self.progress
        if progress is None or progress.workers == count or (progress.finished and not progress.persistent):
            return  # Workers that end with their epoch take their copies of the dataset with them.
        if any(each.state not in (None, self.dataset) for each in progress.positions.values()):
            raise StateError(
                f"each of {progress.workers} workers saved the state of its own copy of the dataset, and "
                f"num_workers={count} would drop those: pass num_workers={progress.workers}"
            )

    def encode(self, signature: list[str], rank: int) -> dict[str, str]:
        return State(0, signature, 0, 0, False, self._dump()).encode(rank)

    def _dump(self) -> dict[str, Any]:
        try:
            pending = None if self.pending is None else dumps([(o.number, o.start, o.indices) for o in self.pending])
        except TypeError:
            pending = None
        return {
            "version": VERSION,
            "progress": self.progress and self.progress.dump(),
            "generators": to_text(encoded(self.generators)),
            "sampler_epochs": self.sampler_epochs,
            "samplers": to_text(self.samplers),
            "pending": to_base64(pending),
            "dataset": to_base64(self.dataset),
        }

    @classmethod
    def parse(cls, state: State, loader: DataLoader[Any]) -> "SavedState":
        state.check_fits(0, Sampling(loader).signature(loader))
        try:
            cursor = migrate_dataloader(state.cursor)
            if cursor["version"] != VERSION:
                raise StateError(f"the DataLoader's state has version {cursor['version']}: upgrade aioloader")
            progress = None if cursor["progress"] is None else EpochProgress.parse(cursor["progress"])
            saved = cls(progress, from_text(cursor["generators"]), dict(cursor["sampler_epochs"]))
            saved.samplers = from_text(cursor["samplers"])
            saved.dataset = from_base64(cursor["dataset"])
            if progress and (pending := from_base64(cursor["pending"])):
                saved.pending = [
                    BatchRequest(number, progress.number, indices, start=start)
                    for number, start, indices in loads(pending)
                ]
            with drawing_from(dict(saved.generators)):
                return saved
        except StateError:
            raise
        except Exception as error:
            raise StateError(f"the state is damaged: {error!r}") from error
