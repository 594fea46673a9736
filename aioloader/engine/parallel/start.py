"""Choosing the workers for a stage's functions."""

import math
import sys
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import cast

from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions, Concurrency
from aioloader.engine.parallel.pool import StagePool
from aioloader.engine.parallel.tuning import CHEAP, ChunkSizer, Tuner
from aioloader.engine.watchdog import TICK
from aioloader.executors import limits
from aioloader.executors.job import Step, Workers
from aioloader.executors.loop import LoopTasks
from aioloader.executors.process.pool import Processes
from aioloader.executors.ray.pool import Actors
from aioloader.executors.thread import Threads
from aioloader.executors.user_executor import UserExecutor
from aioloader.observe.meters import Kind

FIRST_TASKS = 32


def tuner_for(concurrency: Concurrency, start: int, ceiling: int, *, floor: int, cheap: float = CHEAP) -> Tuner:
    if concurrency == "auto":
        return Tuner(start, ceiling, floor=floor, cores=limits.cores(), cheap=cheap)
    return Tuner.at(concurrency)


def _hold_at(tuner: Tuner, level: int) -> None:
    tuner.level = tuner.ceiling = level


def pool_for(context: Context, key: Hashable, steps: Sequence[Step], options: Sequence[CheckedOptions]) -> StagePool:
    """The loader's team for `steps`, which share one place and one concurrency."""
    engine, first = context.engine, options[0]
    place = first.place(is_async=steps[0].is_async)
    portal = context.loop_for(place) if steps[0].is_async else None

    def make() -> StagePool:
        workers: Workers
        sizer, cores, tick = ChunkSizer(), limits.cores(), TICK
        if portal is not None:
            workers = LoopTasks(steps[0], portal, engine.post)
            tuner = tuner_for(first.concurrency, FIRST_TASKS, limits.task_ceiling(), floor=4)
        elif isinstance(place, Executor):
            workers = foreign = UserExecutor(steps, place, engine.thread_group, engine.post)
            size = foreign.size or cores
            tuner = tuner_for(first.concurrency, size, size, floor=size)
            if not foreign.splits and any(each.policy.timeout for each in options):
                sizer = ChunkSizer(largest=1)  # Only then is it known which sample a worker is on.
        elif place == "process":
            workers = Processes(steps, engine.thread_group, engine.post)
            # A round trip to a process costs about ten times one to a thread.
            sizer, tick = ChunkSizer(seconds=0.05), 2.5 * TICK
            tuner = tuner_for(first.concurrency, min(cores, 8), limits.process_ceiling(), floor=min(cores, 8), cheap=0)
        elif place == "ray":
            # An actor takes seconds to start, which would drown a tuner's probes.
            tuner = Tuner.at(1 if first.concurrency == "auto" else first.concurrency)
            deadlines = [each.policy.timeout for each in options] + [context.watchdog.stall]
            patience = min(filter(None, deadlines), default=math.inf)
            follow = partial(_hold_at, tuner) if first.concurrency == "auto" else None
            workers = Actors(steps, engine.thread_group, engine.post, patience, follow)
            sizer, tick = ChunkSizer(seconds=0.05), 2.5 * TICK
        else:
            workers = Threads(steps, engine.thread_group, engine.post)
            sizer = ChunkSizer(seconds=0.004)  # just under the GIL's switch interval
            ceiling = limits.thread_ceiling()
            if any(step.setup for step in steps):
                ceiling = min(ceiling, max(8, cores))  # Each thread holds a resource of its own.
            has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
            tuner = tuner_for(first.concurrency, max(2, min(cores, 4)), ceiling, floor=2, cheap=CHEAP * has_gil)
        kind = cast(Kind, place) if isinstance(place, str) else "executor"
        if portal is not None:
            kind = "caller" if portal is context.caller else "background"
        meters = [context.meters.stage(step.number, step.name, kind) for step in steps]
        for meter in meters:
            meter.fixed = first.concurrency != "auto"
        return StagePool(steps, [each.policy for each in options], meters, workers, tuner, sizer, tick=tick)

    pool = engine.resource(key, make)
    if isinstance(pool.workers, LoopTasks) and pool.workers.portal is not portal:
        engine.discard(key)  # This epoch is on another loop.
        pool = engine.resource(key, make)
    return pool
