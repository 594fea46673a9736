"""What each name for `on=` stands for."""

from collections.abc import Callable, Sequence

from aioloader.executors.base import Executor, ExecutorContext
from aioloader.executors.job import Step
from aioloader.executors.ray.executor import Actors
from aioloader.executors.thread import Threads
from aioloader.process.executor import Processes

StartExecutor = Callable[[Sequence[Step], ExecutorContext], Executor]

EXECUTORS: dict[str, type[Executor]] = {
    "thread": Threads,
    "process": Processes,
    "ray": Actors,
}
