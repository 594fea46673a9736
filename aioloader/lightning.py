"""`ResumeLoader`: exact checkpoints under Lightning. See `fit_loop` for what Lightning does without it."""

import inspect
import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from aioloader.dropin.dataloader import DataLoader
from aioloader.errors import StateError
from aioloader.executors.generators import GLOBALS, capture, from_text, restore, to_text
from aioloader.extras import require
from aioloader.fit_loop import GuidedState
from aioloader.loader import Loader
from aioloader.log import log
from aioloader.order.state import decode, ranks_in
from aioloader.ranks.world import is_distributed

if not TYPE_CHECKING:
    require("lightning", "lightning", "aioloader.lightning")
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

VERSION = 1
_KEY = "aioloader"
_COUNTS = ("ready", "started", "processed", "completed")

_States = list[dict[str, str] | None]  # for each loader that Lightning saves: None if it is not one of ours


class _Moment(NamedTuple):
    """Where training was, as a checkpoint holds it."""

    epoch: int
    batches: int  # of that epoch, that have been trained on. With 0, the states are from the end of the one before
    last: bool  # the epoch has no further batch
    validated: bool  # since the latest batch
    reloaded: int  # the epoch in which Lightning last asked for its loaders
    states: _States  # of all ranks
    generators: list[dict[str, str]]  # each rank's global ones


class ResumeLoader(Callback):
    """Makes a resumed `fit` give the batches of an unbroken one, from any checkpoint and on any number of ranks.

    It works for a `Loader` and a `DataLoader`. It also restores the global random generators of the CPU, from which a
    `DataLoader` shuffles.
    """

    guides_loaders = True

    def __init__(self) -> None:
        self._loaders: list[Any] = []
        self._epoch = 0
        self._after: dict[int, _States] = {}  # by the number of batches of this epoch
        self._before_fetch: dict[int, dict[str, str]] = {}  # by `id` of the loader
        self._reads_ahead = False
        self._validated = True
        self._resuming: _Moment | None = None
        self._epoch_is_over = False  # but Lightning has yet to validate and to call its hooks
        self._reload_every: int | None = None  # the trainer's own, while that is changed

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        """`estimated_stepping_batches` sets up the data before the loops are restored, so it must be set up again."""
        if self._resuming is not None and trainer.train_dataloader is not None:
            self._reload_every = trainer.reload_dataloaders_every_n_epochs
            trainer.reload_dataloaders_every_n_epochs = -1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch(trainer)
        resuming, self._resuming = self._resuming, None
        self._epoch = resuming.epoch if resuming else trainer.current_epoch
        self._after = {resuming.batches: resuming.states} if resuming else {}
        self._validated = resuming.validated if resuming else True
        every = getattr(trainer, "reload_dataloaders_every_n_epochs", 0)
        if resuming and resuming.epoch - resuming.reloaded < every:  # Lightning would count from the resume.
            trainer.fit_loop._last_train_dl_reload_epoch = resuming.reloaded

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moved_on = trainer.current_epoch != self._epoch
        if moved_on and self._after:
            self._after = {0: self._after[max(self._after)]}
        self._epoch, self._epoch_is_over = trainer.current_epoch, False
        self._watch(trainer)
        if moved_on and trainer.fit_loop._last_train_dl_reload_epoch == self._epoch:
            for loader in self._loaders:
                _keep_count(loader, self._epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._after = {count: states for count, states in self._after.items() if count == batch_idx}
        self._after[batch_idx + 1] = [self._state_of(loader) for loader in self._loaders]
        self._validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resuming, self._epoch_is_over = None, False
        self._forget_loaders()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        progress = loop["epoch_loop.batch_progress"]
        # Until an epoch's first batch, the count is still that of the epoch before.
        batches = 0 if self._after.keys() == {0} else progress["current"]["processed"]
        last = bool(batches) and (progress["is_last_batch"] or batches >= trainer.num_training_batches)
        last = last and progress["current"]["ready"] == batches
        epoch, states = self._epoch, self._after.get(batches)
        if last and loop["epoch_progress"]["total"]["processed"] > epoch:
            epoch, last, batches = epoch + 1, False, 0
        ranks = _gathered((states, to_text(capture(GLOBALS))))
        if states is not None and any(states):
            merged = [_merged([own[at] for own, _ in ranks]) for at in range(len(states))]
            reloaded = int(trainer.fit_loop._last_train_dl_reload_epoch)
            moment = _Moment(
                epoch, batches, last, self._validated, reloaded, merged, [generators for _, generators in ranks]
            )
            checkpoint[_KEY] = {"version": VERSION, **moment._asdict()}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if _KEY not in checkpoint:
            if checkpoint.get("global_step"):
                log.warning("this checkpoint was saved without ResumeLoader, so the loader may not resume exactly")
            return
        saved = dict(checkpoint[_KEY])
        if (version := saved.pop("version")) > VERSION:
            raise StateError(f"the checkpoint has version {version} of ResumeLoader's state: upgrade aioloader")
        self._resuming = moment = _Moment(**saved)
        self._epoch_is_over = moment.last
        if not moment.last and (pending := moment.batches % trainer.accumulate_grad_batches):
            log.warning(
                "this checkpoint is from between two optimizer steps, and Lightning has not saved the gradients of its "
                "last %d batches. They are not read again: resume from one that was saved after an optimizer step",
                pending,
            )
        loop = checkpoint["loops"]["fit_loop"]
        _set_progress(loop, moment)
        loop["state_dict"]["combined_loader"] = [
            theirs if ours is None else GuidedState(ours, partial(self._load, trainer, moment, ours))
            for ours, theirs in zip(moment.states, loop["state_dict"]["combined_loader"], strict=True)
        ]

    def _load(self, trainer: Any, moment: _Moment, state: dict[str, str], loader: Any) -> None:
        """Lightning begins an iteration right after this."""
        if self._reload_every is not None:
            trainer.reload_dataloaders_every_n_epochs, self._reload_every = self._reload_every, None
        generators = moment.generators[trainer.global_rank] if len(moment.generators) == trainer.world_size else {}
        reloads = 0 < trainer.reload_dataloaders_every_n_epochs <= moment.epoch - moment.reloaded
        try:
            loader.load_state_dict(_continued(state, generators, finished=not moment.batches))
        except StateError:
            if not reloads:  # Otherwise it is another loader than the one that was saved.
                raise
        restore(GLOBALS, from_text(generators))
        for sampler in (
            getattr(loader, "sampler", None),
            getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        ):
            if sampler is not None and hasattr(sampler, "set_epoch"):  # Lightning does that only afterwards.
                sampler.set_epoch(moment.epoch)
        if reloads:
            _keep_count(loader, moment.epoch)
            if isinstance(loader, DataLoader):
                iter(loader)  # After a reload Lightning begins two iterations, and each draws a seed.
        self._loaders.append(loader)
        loader._meters.before_batch = partial(self._before_batch, loader)

    def _watch(self, trainer: Trainer) -> None:
        found = trainer.train_dataloader
        loaders = (found if isinstance(found, CombinedLoader) else CombinedLoader(found)).flattened
        loaders = [each for each in loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
        takes_iterator = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        self._forget_loaders()
        self._loaders, self._reads_ahead = loaders, trainer.num_training_batches == math.inf and not takes_iterator
        for loader in filter(_is_ours, loaders):
            loader._meters.before_batch = partial(self._before_batch, loader)

    def _forget_loaders(self) -> None:
        for loader in filter(_is_ours, self._loaders):
            loader._meters.before_batch = None
        self._loaders, self._before_fetch = [], {}

    def _before_batch(self, loader: Any) -> None:
        if self._epoch_is_over:
            raise StopIteration
        if self._reads_ahead:
            self._before_fetch[id(loader)] = loader.state_dict()

    def _state_of(self, loader: Any) -> dict[str, str] | None:
        """After the batch that is about to be trained on."""
        return (self._before_fetch.get(id(loader)) or loader.state_dict()) if _is_ours(loader) else None


def _is_ours(loader: object) -> bool:
    return isinstance(loader, Loader | DataLoader)


def _keep_count(loader: object, epoch: int) -> None:
    """After a reload, which may have made a new one. Lightning's check of the first one used up epoch 0."""
    if isinstance(loader, Loader):
        loader.set_epoch(epoch + 1)


def _gathered(own: Any) -> list[Any]:
    if not is_distributed():
        return [own]
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    return ranks


def _merged(states: _States) -> dict[str, str] | None:
    return {key: value for state in states for key, value in (state or {}).items()} or None


def _continued(saved: dict[str, str], generators: dict[str, str], *, finished: bool) -> dict[str, str]:
    """Every rank's state. Lightning alone knows that an epoch is over, and the step has drawn random numbers since."""
    continued = dict(saved)
    for rank in ranks_in(saved):
        state = decode(saved, rank)
        if state.stages[:1] == ["a DataLoader"]:
            state.cursor["generators"] |= generators
            if finished and state.cursor["progress"]:
                state.cursor["progress"]["finished"] = True
        elif finished:
            state = replace(state, finished=True)
        continued |= state.encode(rank)
    return continued


def _set_progress(loop: dict[str, Any], moment: _Moment) -> None:
    """Lightning tells where to go on from which of its counts differ. These say: at an epoch's start, or within it."""
    epoch, batches = moment.epoch, loop["epoch_loop.batch_progress"]
    epochs = dict(zip(_COUNTS, (epoch + 1, epoch + bool(moment.batches), epoch, epoch), strict=True))
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    if batches["total"]["completed"] < batches["total"]["processed"]:  # It counts the logger's steps after the hooks.
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["total"] = dict.fromkeys(_COUNTS, batches["total"]["processed"])
    batches["current"], batches["is_last_batch"] = dict.fromkeys(_COUNTS, moment.batches), moment.last
    validation = loop["epoch_loop.val_loop.batch_progress"]
    done, due = validation["total"]["completed"], bool(moment.batches) and not moment.validated
    validation["total"] = dict(zip(_COUNTS, (done + due, done + due, done, done), strict=True))
    validation["current"], validation["is_last_batch"] = dict.fromkeys(_COUNTS, 0), False
