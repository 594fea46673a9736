"""The workers of one stage, or of several fused ones, and what has been learnt about their work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aioloader.engine.faults import Policy
from aioloader.engine.tuning import ChunkSizer, Tuner
from aioloader.engine.watchdog import TICK
from aioloader.executors.job import Step, Workers
from aioloader.observe.meters import Meter
from aioloader.tensors.sizing import mean_size

# What a result is assumed to weigh until one has been seen.
UNSEEN_SIZE = 4 << 20


@dataclass
class Team:
    """It lasts across epochs, so a later epoch starts tuned."""

    steps: Sequence[Step]
    policies: Sequence[Policy]
    meters: Sequence[Meter]
    workers: Workers
    tuner: Tuner
    sizer: ChunkSizer = field(default_factory=ChunkSizer)
    result_size: int | None = None
    list_size: int | None = None
    tick: float = TICK  # how often the watchdog looks at its jobs
    spare: Callable[[], int] = int  # places beyond the tuned level, for calls that are known to be only waiting

    def __post_init__(self) -> None:
        self.list_size = self.steps[0].list_size

    def weigh(self, results: Sequence[object]) -> int:
        """The mean size of `results`. The estimate for those to come rises at once and falls slowly."""
        size = mean_size(results)
        known = self.result_size
        self.result_size = size if known is None or size > known else (7 * known + size) // 8
        return size

    async def close(self) -> None:
        await self.workers.close()
