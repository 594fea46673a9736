"""A stage's workers, and the tuning of their number and their jobs."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import cast

from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.executors import limits
from aioloader.executors.base import Executor, ExecutorContext
from aioloader.executors.global_draws import WatchedThreads
from aioloader.executors.job import Failure, Job, Step
from aioloader.executors.loop import LoopTasks
from aioloader.executors.registry import EXECUTORS, StartExecutor
from aioloader.executors.thread import Threads
from aioloader.executors.user_executor import UserExecutor
from aioloader.observe.meters import Kind, Meter
from aioloader.order.identity import Identity, describe
from aioloader.tensors.samples import mean_size

# How many samples go in a job, and how many jobs run at once. Plain code: time is an argument.

# Below this many seconds a call is all interpreter: a second worker would only fight for the GIL.
CHEAP = 20e-6
_LARGEST_JOB = 4096
_WINDOW = 0.025


class ChunkSizer:
    """Aims at jobs of `seconds`. It grows by steps, and shrinks at once."""

    def __init__(self, largest: int = _LARGEST_JOB, seconds: float = 0.002) -> None:
        self._seconds = seconds
        self.size = 1
        self.cost: float | None = None  # the usual seconds for one sample
        self._largest = largest

    def observe(self, count: int, seconds: float) -> None:
        cost = max(seconds / count, 1e-8)
        # One slow sample moves the estimate by a bounded factor.
        self.cost = cost if self.cost is None else 0.7 * min(self.cost, 8 * cost) + 0.3 * min(cost, 8 * self.cost)
        self.size = max(1, min(int(self._seconds / self.cost), max(self.size, 4 * count), self._largest))


class Tuner:
    """Climbs to the level past which more concurrency buys no more throughput.

    It doubles the level while that pays, then holds it and probes ever more rarely: up when work had to
    wait for a worker and a core is free, down when none is, or calls are waiting for each other.
    `level` is always between 1 and `ceiling`.
    """

    def __init__(
        self, start: int, ceiling: int, *, floor: int = 1, cores: float = math.inf, cheap: float = CHEAP
    ) -> None:
        self._cheap = cheap
        self.level = min(start, ceiling)
        self.ceiling = ceiling
        self.fixed = False
        self._floor = min(floor, ceiling)
        self._cores = cores  # how many the work could keep busy
        self._latencies: list[float] = []
        self._count = 0
        self._opened: tuple[float, float] | None = None  # the wall and CPU clocks as this window began
        self._closes = 0.0
        self._pressed = False
        self._best = math.inf
        self._before: tuple[int, float] | None = None  # the level and throughput that a probe competes with
        self._climbing = True
        self._rest, self._next_rest = 0, 2
        self._downwards = True

    @classmethod
    def at(cls, level: int) -> "Tuner":
        tuner = cls(level, level)
        tuner.fixed = True
        return tuner

    def press(self) -> None:
        """Work that the reader was waiting for had to wait for a worker."""
        self._pressed = True

    def pause(self) -> None:
        """The work has run out, so the open window says nothing about the level."""
        self._opened = None

    def observe(self, level: int, count: int, seconds: float, now: float, cpu: Callable[[], float]) -> None:
        """A job of `count` calls, started at `level`, took `seconds`. `cpu` reads the process's CPU clock."""
        if self.fixed:
            return
        if self._opened is None:
            if level == self.level:
                self._opened, self._closes = (now, cpu()), now + max(_WINDOW, 1.9 * seconds)
                self._latencies, self._count, self._pressed = [], 0, False
            return
        self._latencies.append(seconds / count)
        self._count += count
        if now >= self._closes and len(self._latencies) >= max(4, self.level):
            elapsed = now - self._opened[0]
            self._decide(self._count / elapsed, median(self._latencies), (cpu() - self._opened[1]) / elapsed)
            self._opened = None

    def _decide(self, throughput: float, latency: float, cores_used: float) -> None:
        self._best = min(self._best * 1.02, latency)
        if latency < self._cheap:
            self.level, self._before, self._climbing = 1, None, True
            return
        if self._before is not None:
            (old_level, old_throughput), self._before = self._before, None
            ratio = self.level / old_level
            # More workers must return a quarter of what they promise; fewer may cost that much.
            if throughput / old_throughput < 1 + (ratio - 1) / 4:
                self.level, self._downwards = old_level, ratio > 1
                # A climb that stops while calls are as quick as ever may have met only noise.
                self._climbing &= ratio > 1 and latency < 1.2 * self._best
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, 32)
                return
        busy = cores_used >= max(0.6, self._cores - 0.7)  # less than a whole core is left
        if self.level < self._floor:
            self.level = self._floor
        elif self._rest:
            self._rest -= 1
        elif self._downwards and self.level > self._floor and (busy or latency > 2 * self._best):
            self._probe(max(self._floor, self.level * 2 // 3), throughput)
        elif self._pressed and self.level < self.ceiling and not busy:
            step = self.level if self._climbing else max(1, self.level // 2)
            self._probe(min(self.ceiling, self.level + step), throughput)
        else:
            self._downwards = True

    def _probe(self, level: int, throughput: float) -> None:
        self._before, self.level = (self.level, throughput), level


# The workers of one stage, or of several fused ones, and what has been learnt about their work.

# What a result is assumed to weigh until one has been seen.
UNSEEN_SIZE = 4 << 20
_TIMED_UP_TO = 64


class StagePool:
    """It lasts across epochs, so a later epoch starts tuned."""

    def __init__(
        self, steps: Sequence[Step], options: Sequence[CheckedOptions], meters: Sequence[Meter], executor: Executor
    ) -> None:
        self.steps = steps
        self.policies = [each.policy for each in options]
        self.meters = meters
        self.executor = executor
        self.scaling = scaling = executor.scaling()
        self.sizer = ChunkSizer(scaling.largest_job, scaling.job_seconds)
        self.result_size: int | None = None
        self.drew = False  # a call has used `rng()`, or was seen to draw from another generator
        self.list_size = steps[0].list_size
        self._shares = [1.0] + [0.0] * (len(steps) - 1)  # of the time, in the latest job that timed each call
        concurrency = "auto" if executor.supervised else options[0].concurrency
        self._follows = concurrency == "auto" and executor.capacity is not None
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
            tuner.level = tuner.ceiling = self.executor.capacity or 1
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
        return (self.tuner.fixed and self.tuner.level == 1) or self.executor.one_at_a_time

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
        await self.executor.close()


def pool_for(
    context: Context,
    key: Hashable,
    steps: Sequence[Step],
    options: Sequence[CheckedOptions],
    start: StartExecutor | None = None,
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
        workers = start(steps, ExecutorContext(engine.thread_group, engine.post, timeouts, stall, sending))
        meters = [
            context.meters.stage(step.number, step.name, "worker" if workers.supervised else cast(Kind, kind))
            for step in steps
        ]
        return StagePool(steps, options, meters, workers)

    if portal is not None and cast(LoopTasks, engine.resource(key, make).executor).portal is not portal:
        engine.discard(key)  # This epoch is on another loop.
    return engine.resource(key, make)
