"""What each name for `on=` stands for."""

from collections.abc import Callable, Sequence

from aioloader.executors.job import Step
from aioloader.executors.ray.pool import Actors
from aioloader.executors.thread import Threads
from aioloader.executors.workers import WorkerContext, Workers
from aioloader.process.pool import Processes

StartWorkers = Callable[[Sequence[Step], WorkerContext], Workers]

EXECUTORS: dict[str, type[Workers]] = {
    "thread": Threads,
    "process": Processes,
    "ray": Actors,
}
