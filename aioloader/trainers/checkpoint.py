"""What a Lightning checkpoint says about our loaders, and the counts from which Lightning goes on at that place.

Version 1 of our entry may be from between two optimizer steps. Version 2 is always from after one. A checkpoint
without the entry has only what Lightning saves by itself: its counts, and rank 0's states.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aioloader.errors import StateError
from aioloader.executors.generators import GLOBALS
from aioloader.loader import Loader
from aioloader.state.format import State, decode, ranks_in
from aioloader.state.migrate import migrate_dataloader

VERSION = 2
KEY = "aioloader"
RESTART = (
    "To go on from the checkpoint's weights and optimizer, and read its epoch again from the start, pass "
    "Trainer(callbacks=[ResumeLoader(restart_epoch=True)]) for this one run"
)
_COUNTS = ("ready", "started", "processed", "completed")

States = list[dict[str, str] | None]  # for each loader that Lightning saves: None if it is not one of ours


class ResumePoint(NamedTuple):
    """Where training was."""

    epoch: int
    batches: int  # of that epoch, that have been trained on. With 0, the states are from the end of the one before
    last: bool  # the epoch has no further batch
    validated: bool  # since the latest batch
    reloaded: int  # the epoch in which Lightning last asked for its loaders
    states: States  # of all ranks. Without any, the loaders begin the epoch afresh
    generators: list[dict[str, str]]  # each rank's global ones
    fetched: int  # batches of the epoch. A step that takes the iterator may take several
    cycled: list[bool]  # for each of several loaders, whether it has started again in this epoch
    weights: Sequence[Any] = ()  # for each loader: None, or the program's weights and those that `set_weights` gave

    @property
    def within_epoch(self) -> bool:
        return bool(self.batches) and not self.last


def saved_states(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Those that Lightning has taken, from any kind of loader."""
    return list(checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", ()))


def is_our_state(state: object) -> bool:
    try:
        return bool(ranks_in(state))
    except StateError:
        return False


def read_resume_point(checkpoint: Mapping[str, Any], trainer: Any, *, restart: bool) -> ResumePoint:
    """Raises if training cannot go on exactly from there, unless the epoch is to `restart`."""
    saved = dict(checkpoint.get(KEY, {}))
    if (version := saved.pop("version", 0)) > VERSION:
        raise StateError(f"the checkpoint has version {version} of ResumeLoader's state: upgrade aioloader")
    if saved:
        resume = ResumePoint(**{"fetched": saved["batches"], "cycled": [], **saved})
    else:
        resume = _from_counts(checkpoint, trainer.reload_dataloaders_every_n_epochs)
    if restart:
        resume = resume._replace(states=[], generators=[])
        return resume._replace(batches=0, fetched=0) if resume.within_epoch else resume
    if version < 2 and resume.within_epoch and resume.batches % trainer.accumulate_grad_batches:
        raise _inexact("it is from between two optimizer steps, and Lightning does not save the gradients")
    if not saved:
        _check_states(resume, checkpoint["loops"]["fit_loop"], trainer.world_size)
    return resume


def _inexact(reason: str) -> StateError:
    return StateError(f"the loader cannot resume exactly from this checkpoint, because {reason}. {RESTART}")


def _from_counts(checkpoint: Mapping[str, Any], reload_every: int) -> ResumePoint:
    loop = checkpoint["loops"]["fit_loop"]
    epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    states = [state if is_our_state(state) else None for state in saved_states(checkpoint)]
    ours = [first_rank(state) for state in states if state]
    epoch, batches, last = epochs["processed"], progress["current"]["processed"], progress["is_last_batch"]
    last = last and progress["current"]["ready"] == batches
    if epochs["started"] == epoch:  # Lightning also counts an epoch that `max_steps` has cut short.
        whole = last or not batches or epochs["ready"] > epoch or any(map(_is_finished, ours))
        epoch, batches, last = (epoch, 0, False) if whole else (epoch - 1, batches, False)
    validation = loop["epoch_loop.val_loop.batch_progress"]["total"]
    validated = all(counts["ready"] == counts["completed"] for counts in (progress["total"], validation))
    trained = max(0, epoch - (not batches))
    reloaded = trained - trained % reload_every if reload_every else 0
    return ResumePoint(epoch, batches, last, validated, reloaded, states, dataloader_generators(states, 0), batches, [])


def _check_states(resume: ResumePoint, loop: Mapping[str, Any], world: int) -> None:
    ours = [first_rank(state) for state in resume.states if state]
    if world > 1 and (resume.within_epoch or any(map(outlasts_epoch, ours))):
        raise _inexact("it was saved without ResumeLoader, and has only rank 0's state")
    counts = loop["epoch_loop.batch_progress"]["current"]
    ahead = resume.within_epoch and any(delivered(state) > resume.batches for state in ours)
    if ahead or counts["ready"] > counts["processed"]:
        raise _inexact("it was saved without ResumeLoader, after Lightning had taken a batch that it did not train on")


def first_rank(saved: Mapping[str, str]) -> State:
    state = decode(saved, ranks_in(saved)[0])
    return replace(state, cursor=migrate_dataloader(state.cursor)) if _is_dataloader(state) else state


def _is_dataloader(state: State) -> bool:
    return state.stages[:1] == ["a DataLoader"]


def _progress(state: State) -> Mapping[str, Any]:
    return (state.cursor["progress"] or {}) if _is_dataloader(state) else vars(state)


def delivered(state: State) -> int:
    return int(_progress(state).get("delivered", 0))


def _is_finished(state: State) -> bool:
    return bool(_progress(state).get("finished"))


def outlasts_epoch(state: State) -> bool:
    """Whether the next epoch needs it: a mix goes on from its places, and a dataset or sampler from its own state."""
    if not _is_dataloader(state):
        return bool(state.sources)
    persistent = _progress(state).get("persistent") or not _progress(state).get("workers")
    places = _progress(state).get("places", ()) if persistent else ()
    own = [state.cursor["dataset"], *state.cursor["samplers"].values()]
    return any(own) or any(place["state"] for _, place in places)


def dataloader_generators(states: States, rank: int) -> list[dict[str, str]]:
    """The global generators as the first `DataLoader`, if there is one, had them before its next batch."""
    own = [decode(state, rank) for state in states if state and rank in ranks_in(state)]
    found = [state.cursor["generators"] for state in own if _is_dataloader(state)]
    return [{name: text for name, text in each.items() if name in GLOBALS} for each in found[:1]]


def continued(
    saved: dict[str, str], generators: dict[str, str], *, finished: bool, new_workers: bool = False
) -> dict[str, str]:
    """Every rank's state. Lightning alone knows that an epoch is over.

    The caller restores the global `generators`, so a `DataLoader` must draw from those, and not from its own copy.
    """
    states = dict(saved)
    for rank in ranks_in(saved):
        state = decode(saved, rank)
        if _is_dataloader(state):
            for name in generators:
                state.cursor["generators"].pop(name, None)
            if new_workers and _progress(state).get("persistent"):
                state.cursor["progress"] = None
            elif state.cursor["progress"]:
                state.cursor["progress"]["finished"] = finished
        else:
            state = replace(state, finished=finished)
        states |= state.encode(rank)
    return states


def set_progress(loop: dict[str, Any], resume: ResumePoint) -> None:
    """Lightning tells where to go on from which of its counts differ. These say: at an epoch's start, or within it."""
    epoch, batches, was = resume.epoch, loop["epoch_loop.batch_progress"], loop["epoch_progress"]["current"]
    total, current = batches["total"]["processed"], batches["current"]["processed"]
    again = current - resume.batches if was["started"] > epoch else 0  # batches that are trained on a second time
    epochs = dict(zip(_COUNTS, (epoch + 1, epoch + bool(resume.batches), epoch, epoch), strict=True))
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    if batches["total"]["completed"] < total and not again:  # It counts the logger's steps after the hooks.
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["total"] = dict.fromkeys(_COUNTS, total - again)
    batches["current"], batches["is_last_batch"] = dict.fromkeys(_COUNTS, resume.batches), resume.last
    validation = loop["epoch_loop.val_loop.batch_progress"]
    done, due = validation["total"]["completed"], bool(resume.batches) and not resume.validated
    validation["total"] = dict(zip(_COUNTS, (done + due, done + due, done, done), strict=True))
    validation["current"], validation["is_last_batch"] = dict.fromkeys(_COUNTS, 0), False


# A loader's state as it is now, for a checkpoint that may come later.

Snapshot = Callable[[], dict[str, str]]


def snapshot(loader: Any) -> Snapshot:
    """Most never go into a checkpoint, so a state that cannot be saved must not stop the run yet."""
    try:
        return loader.state_dict().copy if isinstance(loader, Loader) else loader._snapshot()
    except StateError as error:
        return partial(_raise, error)


def _raise(error: StateError) -> dict[str, str]:
    raise error
