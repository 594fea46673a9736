"""`num_train_epochs` for a loader without a length: one epoch is counted, and each has that share of the schedule."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aioloader.engine.source import source_of
from aioloader.engine.stage import Stage
from aioloader.errors import log
from aioloader.loader import Loader
from aioloader.pipeline import stages_of
from aioloader.sources.mix.stage import Mix
from aioloader.stages.repeat import Repeat
from aioloader.stages.take import Take

_QUIET = 10.0  # seconds of counting, before a line says so


@dataclass
class EpochSteps:
    """Where training is. An epoch may have more or fewer steps than were counted."""

    counted: int
    epoch: int = 0
    first_step: int = 0  # of that epoch
    ended: bool = False  # at a resume: the loader has met the end of that epoch

    def begin(self, epoch: int, step: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.first_step, self.ended = epoch, step, False

    def last_step(self, epochs: float) -> int:
        """If the epochs from this one on are as long as was counted."""
        return self.first_step + math.ceil(epochs * self.counted) - self.epoch * self.counted

    def in_schedule(self, step: int) -> int:
        """A longer epoch stays at the rate of its last counted step."""
        return self.epoch * self.counted + min(step - self.first_step, self.counted - 1)

    def is_cut(self, step: int, epochs: float) -> bool:
        """Whether `epochs` ends with a fraction of this epoch, and that is done."""
        return self.epoch + 1 > epochs and step >= self.last_step(epochs)


def count_batches(loader: Loader[Any]) -> int:
    """Of the loader's next epoch, which stays the next."""
    if loader._live or _never_ends(stages_of(loader.pipeline)):
        raise ValueError("this loader is endless or live, so its epoch cannot be counted: pass max_steps")
    start, _ = loader._position.upcoming(loader._parts.epoch)
    count, warn_at = start.delivered, time.monotonic() + _QUIET
    try:
        for _ in loader:
            count += 1
            if time.monotonic() > warn_at:
                warn_at = math.inf
                log.warning(
                    "num_train_epochs reads one epoch first, to count its batches. To spare that, pass max_steps"
                )
    finally:
        loader._position.loaded = start
    return count


def _never_ends(stages: Sequence[Stage]) -> bool:
    for stage in reversed(stages):
        if isinstance(stage, Take) or (isinstance(stage, Repeat) and stage.times is None):
            return isinstance(stage, Repeat)
    if not isinstance(source := source_of(stages), Mix):
        return False
    return (any if source.until == "last" else all)(_never_ends(part.stages) for part in source.parts if part.weight)
