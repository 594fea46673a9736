"""The hooks of `ResumeLoader`.

Lightning saves the state of any loader that has one, but counts an epoch's batches by itself. It never reads a sized
epoch to its end, reads any other one batch ahead, and gives rank 0's state to every rank. So the callback saves the
states itself, and tells Lightning's loops where to go on.

Every trainer has this callback, whatever its loaders and its version. For other loaders it must do nothing.
"""

import inspect
import math
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from aioloader.epoch import before_use
from aioloader.errors import StateError
from aioloader.executors import limits
from aioloader.executors.generators import GLOBALS, encoded, from_text, peek, restore, to_text
from aioloader.loader import Loader
from aioloader.observe.meters import Meters
from aioloader.ranks.world import Shard, is_distributed
from aioloader.sources.iterable.resume import is_stateful
from aioloader.state.format import ranks_in
from aioloader.trainers import checkpoint as stored
from aioloader.trainers.checkpoint import ResumePoint, States, snapshot
from aioloader.trainers.sharding import check_divided, shard_of

# Lightning can rebuild only those subclasses of torch's loader that exist when it asks for its loaders. The import
# needs private names of torch, whose loss must not stop every trainer.
with suppress(ImportError, AttributeError):
    import aioloader.dropin.dataloader  # noqa: F401


class _Position(NamedTuple):
    """Of the loaders, and of Lightning's iterator that combines them."""

    states: Sequence[Callable[[], dict[str, str] | None]] = ()
    fetched: int = 0
    cycled: Sequence[bool] = ()


@dataclass
class _Progress:
    """After some batches of the epoch. A field is None for as long as nothing has moved on from there."""

    position: _Position | None = None
    generators: dict[str, Any] | None = None
    weights: Sequence[Any] = ()  # taken with the generators, since a hook may set them after the position is taken


class LoaderCallback:
    _lightning_version: str

    def __init__(self, *, restart_epoch: bool = False) -> None:
        self._restart_epoch = restart_epoch
        self._loaders: list[Any] = []  # the training loaders that have a state, if one of them is ours
        self._evaluated: set[weakref.ref[Loader[Any]]] = set()  # A `WeakSet` would not pickle for ddp_spawn.
        self._outer_hook: Callable[[Any], None] | None = None
        self._epoch = 0
        self._after: dict[int, _Progress] = {}  # by the number of batches of this epoch
        self._before_fetch: tuple[Any, _Position] | None = None  # with the iterator, if Lightning reads ahead
        self._for_combined_iterator: ResumePoint | None = None  # until that iterator has been told of the resume
        self._reads_ahead = False
        self._validated = True
        self._to_load: tuple[ResumePoint, list[Any]] | None = None  # with the states that Lightning took
        self._resumed: ResumePoint | None = None  # until training starts
        self._epoch_is_over = False  # but Lightning has yet to validate and to call its hooks
        self._reload_every: int | None = None  # the trainer's own, while that is changed

    @property
    def _supported(self) -> bool:
        """The loops' counts are private, and change between versions."""
        return [2, 6] <= list(map(int, re.findall(r"\d+", self._lightning_version))) < [3]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        first, *others = [each for each in trainer.callbacks if isinstance(each, LoaderCallback)]
        if others:  # One that the user has passed comes before the entry point's.
            trainer.callbacks = [each for each in trainer.callbacks if each not in others]
        if self is first:
            self._outer_hook = before_use.get()
            before_use.set(partial(self._before_use, trainer))
            self._after = {} if stage == "fit" else self._after
            limits.told_by_trainer = trainer.num_devices if trainer.world_size > 1 else None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._outer_hook is not None:
            before_use.set(self._outer_hook)
        for loader in filter(None, (each() for each in self._evaluated)):
            loader._evaluates = False
        self._evaluated.clear()
        limits.told_by_trainer = None
        self._stop_reloading(trainer)
        self._forget_loaders()
        self._outer_hook, self._to_load, self._resumed, self._epoch_is_over = None, None, None, False
        self._for_combined_iterator = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning calls no `teardown` after this."""
        if isinstance(exception, StateError) and self._resumed:
            exception.args = (f"{str(exception).rstrip('.')}. {stored.RESTART}",)
            # After an error in `iter()`, closing it would raise another in place of this one.
            trainer.fit_loop._data_fetcher = None
        self.teardown(trainer, pl_module, trainer.state.fn)

    def _before_use(self, trainer: Any, loader: Any) -> None:
        given = getattr(getattr(getattr(trainer, "_active_loop", None), "_combined_loader", None), "flattened", ())
        if isinstance(loader, Loader) and any(each is loader.pipeline for each in given):
            trainer.fit_loop._data_fetcher = None  # Closing it would raise another error in place of this one.
            raise ValueError("a Pipeline has no state to resume, and no check of its ranks: pass Loader(pipeline)")
        if isinstance(loader, Loader) and (shard := shard_of(loader)) and shard.even == Shard().even:
            loader._evaluates = trainer.evaluating or trainer.sanity_checking or trainer.predicting
            self._evaluated.add(weakref.ref(loader))
        if self._to_load and trainer.training and any(loader is each for each in _training_loaders(trainer)):
            if trainer.fit_loop.is_resuming:
                (resume, theirs), self._to_load = self._to_load, None
                self._resume(trainer, resume, theirs)
            else:
                self._reload_once(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop_reloading(trainer)
        self._watch(trainer)
        resume, self._to_load, self._resumed = self._resumed, None, None
        if not self._loaders:
            return
        loop = trainer.fit_loop
        if resume is None:
            progress = loop.epoch_loop.batch_progress
            if loop.is_resuming and loop.restarting and progress.current.ready and not progress.is_last_batch:
                raise StateError(
                    f"this checkpoint is from within an epoch, and from another kind of loader. {stored.RESTART}"
                )
            self._epoch, self._after, self._validated = trainer.current_epoch, {0: _Progress(_Position(), {})}, True
            return
        self._resume_combined_iterator(trainer)
        loop._data_fetcher.fetched += resume.fetched - resume.batches  # It adds the steps, which may each take several.
        if _reloads(trainer, resume):  # After a reload Lightning begins two iterations, and each may draw.
            self._continue_reloaded()
            iter(loop._data_fetcher)
        elif trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch = resume.reloaded  # Lightning would count from the resume.
        generators = _own_generators(trainer, resume)
        _set_weights(self._loaders, resume)
        for loader, state in zip(self._loaders, resume.states, strict=False):
            if isinstance(loader, Loader) and loader._parts.epoch and resume.within_epoch:
                loader._parts.epoch.holds_loaded = False  # Another loader may end the epoch before this one is read.
            elif state and resume.last and not isinstance(loader, Loader):  # Its next epoch has begun too early.
                ended = stored.continued(state, generators, finished=True)
                _load(loader, ended, resume, trainer.world_size, reloads=False)
        if resume.batches:  # A batch that Lightning reads ahead has been made with the generators from before the step.
            restore(GLOBALS, from_text(generators))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch(trainer)
        self._epoch_is_over = False
        if not self._loaders or trainer.current_epoch == self._epoch:
            return
        self._epoch = trainer.current_epoch
        self._after = {
            0: _Progress(
                self._after[max(self._after)].position if self._after else _Position(), peek(GLOBALS), _weights(trainer)
            )
        }
        if trainer.fit_loop._last_train_dl_reload_epoch == self._epoch:
            self._continue_reloaded()

    def _continue_reloaded(self) -> None:
        """Lightning has asked for its loaders again, so they may be new. Each goes on from the one before it."""
        before = (self._after[0].position or _Position()).states
        for at, loader in enumerate(self._loaders):
            if isinstance(loader, Loader):
                _continue_from(loader, before[at] if at < len(before) else partial(_same, None), self._epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, *_: Any) -> None:
        if self._loaders:
            done = _batches_done(trainer)
            stepped = done - done % trainer.accumulate_grad_batches
            self._after = {count: point for count, point in self._after.items() if count in (stepped, done)}
            ahead = None if trainer.is_last_batch else self._before_fetch
            self._after[done + 1], self._validated = _Progress(ahead and ahead[1]), False

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loaders and not trainer.sanity_checking:
            self._validated = True
            self._after.setdefault(_batches_done(trainer), _Progress()).generators = None

    def on_train_epoch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._loaders:
            self._after.pop((done := _batches_done(trainer)) + 1, None)
            point = self._after.setdefault(done, _Progress())
            if not (self._epoch_is_over or _is_stopped(trainer)):  # A step may have read on, and met the epoch's end.
                point.position = None
            point.position, point.generators = _position_at(point, trainer), None

    def _before_batch(self, trainer: Any) -> None:
        self._resume_combined_iterator(trainer)
        if self._epoch_is_over:
            raise StopIteration
        point = self._after.setdefault(_batches_done(trainer), _Progress())
        if point.generators is None:
            point.position, point.generators = _position_at(point, trainer), peek(GLOBALS)
            point.weights = _weights(trainer)
        combined, before = trainer.fit_loop._combined_loader._iterator, self._before_fetch
        if self._reads_ahead and not (before and before[0] is combined and before[1].fetched == combined._idx):
            self._before_fetch = combined, _position_at(_Progress(), trainer)

    def _resume_combined_iterator(self, trainer: Any) -> None:
        """Lightning's iterator exists only after the loaders have begun, and may be read before the next hook."""
        resume, self._for_combined_iterator = self._for_combined_iterator, None
        if resume is not None and resume.batches:
            combined = trainer.fit_loop._combined_loader._iterator
            combined._idx, count = resume.fetched, len(combined.iterables)
            combined._consumed = [True] * count if resume.last else list(resume.cycled) or [False] * count

    def _watch(self, trainer: Any) -> None:
        self._forget_loaders()
        loaders = _training_loaders(trainer)
        for loader in loaders:
            if isinstance(loader, Loader):
                check_divided(loader, (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1))
        if self._supported and loaders:
            takes_iterator = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
            self._loaders, self._reads_ahead = loaders, trainer.num_training_batches == math.inf and not takes_iterator
        for loader in filter(_is_ours, self._loaders):
            loader._meters.before_batch = partial(self._before_batch, trainer)

    def _forget_loaders(self) -> None:
        for loader in filter(_is_ours, self._loaders):
            loader._meters.before_batch = None
        self._loaders, self._before_fetch = [], None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not (self._after and _training_loaders(trainer)):
            return
        loop = checkpoint["loops"]["fit_loop"]
        progress = loop["epoch_loop.batch_progress"]
        # Until an epoch's first batch, the count is still that of the epoch before.
        done = 0 if self._after.keys() == {0} else progress["current"]["processed"]
        in_step = progress["current"]["ready"] > progress["current"]["processed"]
        last = bool(done) and not in_step and (progress["is_last_batch"] or done >= trainer.num_training_batches)
        ended = loop["epoch_progress"]["total"]["processed"] > self._epoch and (last or not _is_stopped(trainer))
        # Lightning does not save accumulated gradients, so the batches since the latest step are read again.
        batches = done if last or ended else done - done % trainer.accumulate_grad_batches
        point = self._after.get(batches, _Progress())
        generators = peek(GLOBALS) if point.generators is None else point.generators
        position = _position_at(point, trainer)
        gathered = _gathered(([state() for state in position.states], to_text(encoded(generators))))
        resume = ResumePoint(
            *((self._epoch + 1, 0, False) if ended else (self._epoch, batches, last)),
            validated=self._validated or in_step or batches < done,
            reloaded=int(max(0, trainer.fit_loop._last_train_dl_reload_epoch)),
            states=[_merged(list(states)) for states in zip(*(states for states, _ in gathered), strict=True)],
            generators=[generators for _, generators in gathered],
            fetched=0 if ended or not batches else position.fetched,
            cycled=[] if ended or not batches else list(position.cycled),
            weights=_weights(trainer) if point.generators is None else list(point.weights),
        )
        checkpoint[stored.KEY] = {"version": stored.VERSION, **resume._asdict()}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        theirs = stored.saved_states(checkpoint)
        if trainer.state.fn != "fit" or not (self._restart_epoch or any(map(stored.is_our_state, theirs))):
            return
        if not self._supported:
            raise StateError(
                f"a loader cannot resume under Lightning {self._lightning_version}: install a version from 2.6 on and "
                "below 3, or load the weights with load_from_checkpoint() and call fit() without ckpt_path"
            )
        loop = checkpoint["loops"]["fit_loop"]
        if loop["epoch_progress"]["total"]["ready"]:  # The tuner saves a checkpoint before training has begun.
            resume = stored.read_resume_point(checkpoint, trainer, restart=self._restart_epoch)
            stored.set_progress(loop, resume)
            self._to_load = resume, theirs
            if _training_loaders(trainer):
                self._reload_once(trainer)
        loop["state_dict"].pop("combined_loader", None)

    def _reload_once(self, trainer: Any) -> None:
        """`estimated_stepping_batches` sets up the data before the loops are restored, so it must be set up again."""
        if self._reload_every is None:
            self._reload_every = trainer.reload_dataloaders_every_n_epochs
            trainer.reload_dataloaders_every_n_epochs = -1

    def _stop_reloading(self, trainer: Any) -> None:
        if self._reload_every is not None:
            trainer.reload_dataloaders_every_n_epochs, self._reload_every = self._reload_every, None

    def _resume(self, trainer: Any, resume: ResumePoint, theirs: list[Any]) -> None:
        """Lightning has its loaders, and is about to begin their iterations."""
        self._stop_reloading(trainer)
        self._forget_loaders()
        self._loaders = loaders = _training_loaders(trainer)
        self._resumed, self._epoch, self._validated = resume, resume.epoch, resume.validated
        if resume.states and list(map(_is_ours, loaders)) != list(map(bool, resume.states)):
            raise StateError("the checkpoint is from other training loaders than these")
        generators = _own_generators(trainer, resume)
        position = _Position([partial(_same, each) for each in resume.states], resume.fetched, resume.cycled)
        self._after, self._for_combined_iterator = (
            {resume.batches: _Progress(position, from_text(generators), resume.weights)},
            resume,
        )
        if resume.within_epoch and generators:
            generators, *_ = [*stored.dataloader_generators(resume.states, trainer.global_rank), generators]
        reloads = _reloads(trainer, resume)
        is_new = reloads and trainer.fit_loop._data_source.is_module()
        for at, loader in enumerate(loaders):
            if not resume.states:
                _set_next_epoch(loader, resume.epoch)
            elif state := resume.states[at]:
                state = stored.continued(state, generators, finished=not resume.within_epoch, new_workers=is_new)
                _load(loader, state, resume, trainer.world_size, reloads=reloads)
            else:
                loader.load_state_dict(theirs[at])
        if not resume.within_epoch:  # Within one, Lightning first reads ahead, as it had done before they were set.
            _set_weights(loaders, resume)
        restore(GLOBALS, from_text(generators))
        for loader in filter(_is_ours, loaders):
            batching = getattr(loader, "batch_sampler", None)
            for sampler in (getattr(loader, "sampler", None), getattr(batching, "sampler", None)):
                if sampler is not None and hasattr(sampler, "set_epoch"):  # Lightning does that only afterwards.
                    sampler.set_epoch(resume.epoch)
            loader._meters.before_batch = partial(self._before_batch, trainer)
        self._epoch_is_over = resume.last


def _weights(trainer: Any) -> list[Any]:
    positions = [each._position if isinstance(each, Loader) else None for each in _training_loaders(trainer)]
    return [each and each.weights and [each.plan.source.weights, each.weights] for each in positions]


def _set_weights(loaders: list[Any], resume: ResumePoint) -> None:
    for loader, weights in zip(loaders, resume.weights, strict=False):
        if weights and isinstance(loader, Loader) and loader._plan.source.weights == weights[0]:
            loader.set_weights(weights[1])


def _load(loader: Any, state: dict[str, str], resume: ResumePoint, world: int, *, reloads: bool) -> None:
    """Between epochs the loader may be another than the one that was saved, unless the next epoch needs the state."""
    if reloads and isinstance(loader, Loader) and not loader._live:  # `_continue_from` is still to come.
        return None
    saved = stored.first_rank(state)
    needed = not reloads and (resume.within_epoch or stored.outlasts_epoch(saved))
    try:
        if needed or len(ranks_in(state)) == world:
            return loader.load_state_dict(state)  # type: ignore[no-any-return]
    except StateError:
        if needed:
            raise
    if isinstance(loader, Loader):
        loader.set_epoch(saved.epoch + (not resume.last))


def _reloads(trainer: Any, resume: ResumePoint) -> bool:
    return bool(0 < trainer.reload_dataloaders_every_n_epochs <= resume.epoch - resume.reloaded)


def _continue_from(loader: Loader[Any], before: Callable[[], dict[str, str] | None], epoch: int) -> None:
    """It gets the next number of an epoch, and a weighted mix the places in its sources, if those are the same."""
    continues, epoch = loader._plan.source.continues and not loader._live, epoch + 1
    with suppress(StateError):
        if state := before():
            epoch = max(epoch, stored.first_rank(state).epoch + 1)
            if continues:
                weights = loader._position.weights  # A hook may have set them since that state.
                loader.load_state_dict(stored.continued(state, {}, finished=True))
                return loader.set_weights(weights) if weights else None
    loader.set_epoch(epoch)
    if continues:  # It would go on from the batch that Lightning has read ahead and dropped.
        iter(loader)
        loader.set_epoch(epoch)
    return None


def _is_ours(loader: object) -> bool:
    return isinstance(getattr(loader, "_meters", None), Meters)


def _training_loaders(trainer: Any) -> list[Any]:
    """Those whose states Lightning saves. None at all, unless one is ours."""
    loaders = getattr(getattr(trainer.fit_loop, "_combined_loader", None), "flattened", ())
    return list(filter(is_stateful, loaders)) if any(map(_is_ours, loaders)) else []


def _batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def _is_stopped(trainer: Any) -> bool:
    return bool(trainer.should_stop or trainer.global_step == trainer.max_steps)


def _own_generators(trainer: Any, resume: ResumePoint) -> dict[str, str]:
    return resume.generators[trainer.global_rank] if len(resume.generators) == trainer.world_size else {}


def _same(state: dict[str, str] | None) -> dict[str, str] | None:
    return state


def _position_at(point: _Progress, trainer: Any) -> _Position:
    if point.position is not None:
        return point.position
    states = [snapshot(each) if _is_ours(each) else partial(_same, None) for each in _training_loaders(trainer)]
    combined = trainer.fit_loop._combined_loader._iterator
    return _Position(states, getattr(combined, "_idx", 0), list(getattr(combined, "_consumed", ())))


def _set_next_epoch(loader: object, epoch: int) -> None:
    """For one that may be new. Lightning's check of the first one used up epoch 0."""
    if isinstance(loader, Loader):
        loader.set_epoch(epoch + 1)


def _gathered(own: Any) -> list[Any]:
    if not is_distributed():
        return [own]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def _merged(states: States) -> dict[str, str] | None:
    return {key: value for state in states for key, value in (state or {}).items()} or None
