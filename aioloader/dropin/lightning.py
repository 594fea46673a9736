"""A `DataLoader`'s resume under Lightning, without `ResumeLoader`."""

import warnings
from collections.abc import Callable
from typing import Any

from aioloader.dropin.saved import SavedState
from aioloader.errors import StateError
from aioloader.fit_loop import USE_THE_CALLBACK
from aioloader.log import log


def warn_afresh(error: StateError) -> None:
    warnings.warn(f"the DataLoader starts its epoch afresh, because {error}", stacklevel=2)


def in_step_with(loop: Any, parse: Callable[[], SavedState]) -> SavedState | None:
    """What to load, so that the next iteration has every batch that Lightning will ask for."""
    if loop.trainer.world_size > 1:
        log.warning("the DataLoader starts its epoch afresh: Lightning kept only rank 0's state. %s", USE_THE_CALLBACK)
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
        if not batches.is_last_batch:
            log.warning("the DataLoader starts its epoch afresh: Lightning had read ahead of it. %s", USE_THE_CALLBACK)
    return saved
