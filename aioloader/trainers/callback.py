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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from aioloader.errors import StateError
from aioloader.executors.generators import GLOBALS, encoded, from_text, peek, restore, to_text
from aioloader.iteration import before_use
from aioloader.loader import Loader
from aioloader.observe.meters import Meters
from aioloader.order.state import ranks_in
from aioloader.ranks.world import Shard, is_distributed
from aioloader.sources.iterable.stateful import is_stateful
from aioloader.trainers import checkpoint as stored
from aioloader.trainers.checkpoint import Moment, States
from aioloader.trainers.sharding import check_divided, shard_of

# Lightning can rebuild only those subclasses of torch's loader that exist when it asks for its loaders. The import
# needs private names of torch, whose loss must not stop every trainer.
with suppress(ImportError, AttributeError):
    import aioloader.dropin.dataloader  # noqa: F401

_Snapshot = Callable[[], dict[str, str] | None]


@dataclass
class _Point:
    """After some batches of the epoch. A field is None for as long as nothing has moved on from there."""

    states: list[_Snapshot] | None = None
    generators: dict[str, Any] | None = None


class LoaderCallback:
    _lightning_version: str

    def __init__(self, *, restart_epoch: bool = False) -> None:
        self._restart_epoch = restart_epoch
        self._loaders: list[Any] = []  # the training loaders that have a state, if one of them is ours
        self._evaluated: set[weakref.ref[Loader[Any]]] = set()  # A `WeakSet` would not pickle for ddp_spawn.
        self._outer_hook: Callable[[Any], None] | None = None
        self._epoch = 0
        self._after: dict[int, _Point] = {}  # by the number of batches of this epoch
        self._before_fetch: dict[int, _Snapshot] = {}  # by `id` of the loader
        self._reads_ahead = False
        self._validated = True
        self._to_load: tuple[Moment, list[Any]] | None = None  # with the states that Lightning took
        self._resumed: Moment | None = None  # until training starts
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

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._outer_hook is not None:
            before_use.set(self._outer_hook)
        for loader in filter(None, (each() for each in self._evaluated)):
            loader._evaluates = False
        self._evaluated.clear()
        self._stop_reloading(trainer)
        self._forget_loaders()
        self._outer_hook, self._to_load, self._resumed, self._epoch_is_over = None, None, None, False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning calls no `teardown` after this."""
        if isinstance(exception, StateError) and self._resumed:
            exception.args = (f"{str(exception).rstrip('.')}. {stored.RESTART}",)
            # After an error in `iter()`, closing it would raise another in place of this one.
            trainer.fit_loop._data_fetcher = None
        self.teardown(trainer, pl_module, trainer.state.fn)

    def _before_use(self, trainer: Any, loader: Any) -> None:
        if isinstance(loader, Loader) and (shard := shard_of(loader)) and shard.even == Shard().even:
            loader._evaluates = trainer.evaluating or trainer.sanity_checking or trainer.predicting
            self._evaluated.add(weakref.ref(loader))
        if self._to_load and trainer.training and any(loader is each for each in _training_loaders(trainer)):
            if trainer.fit_loop.is_resuming:
                (moment, theirs), self._to_load = self._to_load, None
                self._resume(trainer, moment, theirs)
            else:
                self._reload_once(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop_reloading(trainer)
        self._watch(trainer)
        moment, self._to_load, self._resumed = self._resumed, None, None
        if not self._loaders:
            return
        loop = trainer.fit_loop
        if moment is None:
            progress = loop.epoch_loop.batch_progress
            if loop.is_resuming and loop.restarting and progress.current.ready and not progress.is_last_batch:
                raise StateError(
                    f"this checkpoint is from within an epoch, and from another kind of loader. {stored.RESTART}"
                )
            self._epoch, self._after, self._validated = trainer.current_epoch, {0: _Point([], {})}, True
            return
        if moment.epoch - moment.reloaded < trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch = moment.reloaded  # Lightning would count from the resume.
        if moment.batches:  # A batch that Lightning reads ahead has been made with the generators from before the step.
            restore(GLOBALS, from_text(_own_generators(trainer, moment)))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch(trainer)
        self._epoch_is_over = False
        if not self._loaders or trainer.current_epoch == self._epoch:
            return
        self._epoch = trainer.current_epoch
        self._after = {0: _Point(self._after[max(self._after)].states if self._after else [], peek(GLOBALS))}
        if trainer.fit_loop._last_train_dl_reload_epoch == self._epoch:
            for loader in self._loaders:
                _keep_count(loader, self._epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, *_: Any) -> None:
        if self._loaders:
            done = _batches_done(trainer)
            stepped = done - done % trainer.accumulate_grad_batches
            self._after = {count: point for count, point in self._after.items() if count in (stepped, done)}
            ahead = [self._before_fetch.get(id(each)) or _snapshot(each) for each in self._loaders * self._reads_ahead]
            self._after[done + 1], self._validated = _Point(ahead or None), False

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loaders and not trainer.sanity_checking:
            self._validated = True
            self._after.setdefault(_batches_done(trainer), _Point()).generators = None

    def on_train_epoch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._loaders:
            point = self._after.setdefault(_batches_done(trainer), _Point())
            point.states, point.generators = _states_at(point, self._loaders), None

    def _before_batch(self, trainer: Any, loader: Any) -> None:
        if self._epoch_is_over:
            raise StopIteration
        point = self._after.setdefault(_batches_done(trainer), _Point())
        if point.generators is None:
            point.states, point.generators = _states_at(point, self._loaders), peek(GLOBALS)
        if self._reads_ahead:
            self._before_fetch[id(loader)] = _snapshot(loader)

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
            loader._meters.before_batch = partial(self._before_batch, trainer, loader)

    def _forget_loaders(self) -> None:
        for loader in filter(_is_ours, self._loaders):
            loader._meters.before_batch = None
        self._loaders, self._before_fetch = [], {}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not (self._after and (loaders := _training_loaders(trainer))):
            return
        loop = checkpoint["loops"]["fit_loop"]
        progress = loop["epoch_loop.batch_progress"]
        # Until an epoch's first batch, the count is still that of the epoch before.
        done = 0 if self._after.keys() == {0} else progress["current"]["processed"]
        in_step = progress["current"]["ready"] > progress["current"]["processed"]
        last = bool(done) and not in_step and (progress["is_last_batch"] or done >= trainer.num_training_batches)
        stopped = trainer.should_stop or trainer.global_step == trainer.max_steps
        ended = loop["epoch_progress"]["total"]["processed"] > self._epoch and (last or not stopped)
        # Lightning does not save accumulated gradients, so the batches since the latest step are read again.
        batches = done if last or ended else done - done % trainer.accumulate_grad_batches
        point = self._after.get(batches, _Point())
        generators = peek(GLOBALS) if point.generators is None else point.generators
        ranks = _gathered(([state() for state in _states_at(point, loaders)], to_text(encoded(generators))))
        moment = Moment(
            *((self._epoch + 1, 0, False) if ended else (self._epoch, batches, last)),
            validated=self._validated or in_step or batches < done,
            reloaded=int(max(0, trainer.fit_loop._last_train_dl_reload_epoch)),
            states=[_merged(list(states)) for states in zip(*(states for states, _ in ranks), strict=True)],
            generators=[generators for _, generators in ranks],
        )
        checkpoint[stored.KEY] = {"version": stored.VERSION, **moment._asdict()}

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
            moment = stored.read_moment(checkpoint, trainer, restart=self._restart_epoch)
            stored.set_progress(loop, moment)
            self._to_load = moment, theirs
            if _training_loaders(trainer):
                self._reload_once(trainer)
        loop["state_dict"].pop("combined_loader", None)

    def _reload_once(self, trainer: Any) -> None:
        """`estimated_stepping_batches` sets up the data before the loops are restored, so it must be set up again."""
        if self._reload_every is None:
            self._reload_every, trainer.reload_dataloaders_every_n_epochs = (
                trainer.reload_dataloaders_every_n_epochs,
                -1,
            )

    def _stop_reloading(self, trainer: Any) -> None:
        if self._reload_every is not None:
            trainer.reload_dataloaders_every_n_epochs, self._reload_every = self._reload_every, None

    def _resume(self, trainer: Any, moment: Moment, theirs: list[Any]) -> None:
        """Lightning has its loaders, and is about to begin their iterations."""
        self._stop_reloading(trainer)
        self._forget_loaders()
        self._loaders = loaders = _training_loaders(trainer)
        self._resumed, self._epoch, self._validated = moment, moment.epoch, moment.validated
        if moment.states and list(map(_is_ours, loaders)) != list(map(bool, moment.states)):
            raise StateError("the checkpoint is from other training loaders than these")
        generators = _own_generators(trainer, moment)
        self._after = {moment.batches: _Point([partial(_same, each) for each in moment.states], from_text(generators))}
        if moment.within_epoch and generators:
            generators, *_ = [*stored.dataloader_generators(moment.states, trainer.global_rank), generators]
        reloads = 0 < trainer.reload_dataloaders_every_n_epochs <= moment.epoch - moment.reloaded
        for at, loader in enumerate(loaders):
            if not moment.states:
                _keep_count(loader, moment.epoch)
            elif state := moment.states[at]:
                state = stored.continued(state, generators, moment)
                _load(loader, state, moment, trainer.world_size, reloads=reloads)
            else:
                loader.load_state_dict(theirs[at])
        restore(GLOBALS, from_text(generators))
        for loader in filter(_is_ours, loaders):
            batching = getattr(loader, "batch_sampler", None)
            for sampler in (getattr(loader, "sampler", None), getattr(batching, "sampler", None)):
                if sampler is not None and hasattr(sampler, "set_epoch"):  # Lightning does that only afterwards.
                    sampler.set_epoch(moment.epoch)
            if reloads:
                _keep_count(loader, moment.epoch)
                if not isinstance(loader, Loader):
                    iter(loader)  # After a reload Lightning begins two iterations, and each draws a seed.
            loader._meters.before_batch = partial(self._before_batch, trainer, loader)
        self._epoch_is_over = moment.last


def _load(loader: Any, state: dict[str, str], moment: Moment, world: int, *, reloads: bool) -> None:
    """Between epochs the loader may be another than the one that was saved, unless the next epoch needs the state."""
    saved = stored.first_rank(state)
    needed = not reloads and (moment.within_epoch or stored.outlasts_epoch(saved))
    try:
        if needed or len(ranks_in(state)) == world:
            return loader.load_state_dict(state)  # type: ignore[no-any-return]
    except StateError:
        if needed:
            raise
    if isinstance(loader, Loader):
        loader.set_epoch(saved.epoch + (not moment.last))


def _is_ours(loader: object) -> bool:
    return isinstance(getattr(loader, "_meters", None), Meters)


def _training_loaders(trainer: Any) -> list[Any]:
    """Those whose states Lightning saves. None at all, unless one is ours."""
    loaders = getattr(getattr(trainer.fit_loop, "_combined_loader", None), "flattened", ())
    return list(filter(is_stateful, loaders)) if any(map(_is_ours, loaders)) else []


def _batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def _own_generators(trainer: Any, moment: Moment) -> dict[str, str]:
    return moment.generators[trainer.global_rank] if len(moment.generators) == trainer.world_size else {}


def _same(state: dict[str, str] | None) -> dict[str, str] | None:
    return state


def _raise(error: StateError) -> None:
    raise error


def _snapshot(loader: Any) -> _Snapshot:
    """Most never go into a checkpoint, so a state that cannot be saved must not stop the run yet."""
    if not _is_ours(loader):
        return partial(_same, None)
    try:
        return partial(_same, loader.state_dict()) if isinstance(loader, Loader) else loader._snapshot()
    except StateError as error:
        return partial(_raise, error)


def _states_at(point: _Point, loaders: list[Any]) -> list[_Snapshot]:
    return list(map(_snapshot, loaders)) if point.states is None else point.states


def _keep_count(loader: object, epoch: int) -> None:
    """For one that may be new. Lightning's check of the first one used up epoch 0."""
    if isinstance(loader, Loader):
        loader.set_epoch(epoch + 1)


def _gathered(own: Any) -> list[Any]:
    if not is_distributed():
        return [own]
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    return ranks


def _merged(states: States) -> dict[str, str] | None:
    return {key: value for state in states for key, value in (state or {}).items()} or None
