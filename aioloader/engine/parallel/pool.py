"""The workers of one stage, or of several fused ones, and what has been learnt about their work."""

from collections.abc import Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import cast

from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel.tuning import CHEAP, ChunkSizer, Tuner
from aioloader.executors import limits
from aioloader.executors.global_draws import WatchedThreads
from aioloader.executors.job import Failure, Job, Step
from aioloader.executors.loop import LoopTasks
from aioloader.executors.registry import EXECUTORS, StartWorkers
from aioloader.executors.thread import Threads
from aioloader.executors.user_executor import UserExecutor
from aioloader.executors.workers import WorkerContext, Workers
from aioloader.observe.meters import Kind, Meter
from aioloader.order.identity import Identity, describe
from aioloader.tensors.sizing import mean_size

# What a result is assumed to weigh until one has been seen.
UNSEEN_SIZE = 4 << 20
_TIMED_UP_TO = 64


class StagePool:
    """It lasts across epochs, so a later epoch starts tuned."""

    def __init__(
        self, steps: Sequence[Step], options: Sequence[CheckedOptions], meters: Sequence[Meter], workers: Workers
    ) -> None:
        self.steps = steps
        self.policies = [each.policy for each in options]
        self.meters = meters
        self.workers = workers
        self.scaling = scaling = workers.scaling()
        self.sizer = ChunkSizer(scaling.largest_job, scaling.job_seconds)
        self.result_size: int | None = None
        self.drew = False  # a call has used `rng()`, or was seen to draw from another generator
        self.list_size = steps[0].list_size
        self._shares = [1.0] + [0.0] * (len(steps) - 1)  # of the time, in the latest job that timed each call
        concurrency = "auto" if workers.supervised else options[0].concurrency
        self._follows = concurrency == "auto" and workers.capacity is not None
        if concurrency != "auto" or self._follows:
            self.tuner = Tuner.at(1 if concurrency == "auto" else concurrency)
        else:
            cheap = CHEAP * scaling.share_gil
            self.tuner = Tuner(scaling.start, scaling.ceiling, floor=scaling.floor, cores=limits.cores(), cheap=cheap)
        for meter in meters:
            meter.fixed = concurrency != "auto"

    def limit(self, overdue: int) -> int:
        """How many jobs may run at once, while `overdue` of them are far slower than usual."""
        tuner = self.tuner
        if self._follows:
            tuner.level = tuner.ceiling = self.workers.capacity or 1
        if self.serial:
            return 1
        return tuner.level if tuner.fixed else min(tuner.ceiling, tuner.level + overdue) + self.scaling.spare()

    def times_each_call(self, count: int) -> bool:
        """That is too slow for cheap samples, but fused stages need a few small jobs of it to learn their shares."""
        cost = self.sizer.cost
        return cost is None or cost >= CHEAP or (len(self.steps) > 1 and count <= _TIMED_UP_TO)

    @property
    def serial(self) -> bool:
        """Its function gets one sample at a time, in order."""
        return (self.tuner.fixed and self.tuner.level == 1) or self.workers.one_at_a_time

    def weigh(self, results: Sequence[object]) -> int:
        """The mean size of `results`. The estimate for those to come rises at once and falls slowly."""
        size = mean_size(results)
        known = self.result_size
        self.result_size = size if known is None or size > known else (7 * known + size) // 8
        return size

    def record(self, job: Job, count: int, level: int) -> None:
        """Counts a finished job. Fused stages share it by their time, as if one had run after the other."""
        began, timings = job.began or perf_counter() - job.seconds, job.timings
        if timings and (total := sum(spent := list(map(sum, timings)))):
            self._shares = [seconds / total for seconds in spent]
        for step, meter in enumerate(self.meters if timings or job.seconds else ()):
            each = timings[step] if timings else ()
            seconds = sum(each) if timings else job.seconds * self._shares[step]
            meter.record(len(each) if timings else count, seconds, level, each, began)
            began += seconds
            if job.irregular and meter is not self.meters[-1]:
                count -= sum(type(result) is Failure and result.step == step for result in job.results)
        busiest = self.meters[self._shares.index(max(self._shares))]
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


def pool_for(
    context: Context,
    key: Hashable,
    steps: Sequence[Step],
    options: Sequence[CheckedOptions],
    start: StartWorkers | None = None,
) -> StagePool:
    """The loader's pool for `steps`, which share an executor and a concurrency. `start` makes other workers."""
    engine, executor = context.engine, options[0].executor(is_async=steps[0].is_async)
    kind, portal = executor if isinstance(executor, str) else "executor", None
    if start is None and steps[0].is_async:
        portal = context.loop_for(executor)
        kind, start = "caller" if portal is context.caller else "background", partial(LoopTasks, portal=portal)
    elif start is None:
        start = EXECUTORS[executor] if isinstance(executor, str) else partial(UserExecutor, executor=executor)
        if start is Threads and any(step.watched for step in steps):
            asked = options[0].concurrency
            start = partial(WatchedThreads, concurrency=None if asked == "auto" else asked)
        start = context.executors.get(options[0].on, start)

    def make() -> StagePool:
        timeouts = [each.policy.timeout for each in options]
        stall, sending = context.watchdog.stall, partial(engine.copies.sending, key)
        workers = start(steps, WorkerContext(engine.thread_group, engine.post, timeouts, stall, sending))
        meters = [
            context.meters.stage(step.number, step.name, "worker" if workers.supervised else cast(Kind, kind))
            for step in steps
        ]
        return StagePool(steps, options, meters, workers)

    if portal is not None and cast(LoopTasks, engine.resource(key, make).workers).portal is not portal:
        engine.discard(key)  # This epoch is on another loop.
    return engine.resource(key, make)
