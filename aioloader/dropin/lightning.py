"""Lightning loads a state into any loader that can take one, but counts an epoch's batches by itself.

It never reads an epoch to its end, so a state cannot tell that the epoch is over, and it gives rank 0's
state to every rank. It passes the loader nothing else, so its loop is looked up among the callers.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from aioloader.dropin.saved import SavedState
from aioloader.errors import StateError


def restoring_loop() -> Any:
    """Lightning's fit loop, if that is what is loading a state."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_load_combined_loader_states":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def warn_afresh(error: StateError) -> None:
    warnings.warn(f"the DataLoader starts its epoch afresh, because {error}", stacklevel=2)


def in_step_with(loop: Any, parse: Callable[[], SavedState]) -> SavedState | None:
    """What to load, so that the next iteration has every batch that Lightning will ask for."""
    if loop.trainer.world_size > 1:
        return None
    try:
        saved = parse()
    except StateError as error:
        warn_afresh(error)
        return None
    saved.optional = True
    batches = loop.epoch_loop.batch_progress
    if saved.progress and (batches.is_last_batch or batches.current.ready != saved.progress.delivered):
        saved.progress.finished = True
    return saved
