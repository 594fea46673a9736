"""The workers of one stage, or of several fused ones, and what has been learnt about their work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from aioloader.engine.faults import FaultPolicy
from aioloader.engine.parallel.tuning import ChunkSizer, Tuner
from aioloader.engine.watchdog import TICK
from aioloader.executors.job import Job, Step, Workers
from aioloader.observe.meters import Meter
from aioloader.order.identity import Identity, describe
from aioloader.tensors.sizing import mean_size

# What a result is assumed to weigh until one has been seen.
UNSEEN_SIZE = 4 << 20


@dataclass
class StagePool:
    """It lasts across epochs, so a later epoch starts tuned."""

    steps: Sequence[Step]
    policies: Sequence[FaultPolicy]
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

    @property
    def serial(self) -> bool:
        """Its function gets one sample at a time, in order."""
        guard = self.steps[0].guard
        return (self.tuner.fixed and self.tuner.level == 1) or (guard is not None and guard.alone)

    def weigh(self, results: Sequence[object]) -> int:
        """The mean size of `results`. The estimate for those to come rises at once and falls slowly."""
        size = mean_size(results)
        known = self.result_size
        self.result_size = size if known is None or size > known else (7 * known + size) // 8
        return size

    def record(self, job: Job, count: int, level: int) -> None:
        """Counts a finished job. Fused stages share it by their time, as if one had run after the other."""
        busiest, most = self.meters[0], 0.0
        if job.timings:
            began = job.began or perf_counter() - job.seconds
            for meter, each in zip(self.meters, job.timings, strict=True):
                seconds = sum(each)
                meter.record(len(each), seconds, level, each, began)
                began += seconds
                if seconds > most:
                    busiest, most = meter, seconds
        elif job.seconds:
            busiest.record(count, job.seconds, level, began=job.began)
        busiest.cpu += job.cpu
        if job.gil_taken is not None:
            busiest.gil_probes += 1
            busiest.gil_taken += job.gil_taken

    def record_delay(self, job: Job, count: int, first: Identity) -> None:
        """Later results have waited for this job. That is a fault only if one call was far slower than usual."""
        meter, seconds = self.meters[0], job.seconds
        if job.timings:
            longest = [max(each, default=0.0) for each in job.timings]
            seconds = max(longest)
            meter = self.meters[longest.index(seconds)]
        if meter.is_straggler(seconds, 1 if job.timings else count):
            meter.straggled(seconds, perf_counter(), describe(first))

    async def close(self) -> None:
        await self.workers.close()
