"""What each name for `on=` stands for."""

from aioloader.executors.process.pool import Processes
from aioloader.executors.ray.pool import Actors
from aioloader.executors.thread import Threads
from aioloader.executors.workers import Workers

EXECUTORS: dict[str, type[Workers]] = {
    "thread": Threads,
    "process": Processes,
    "ray": Actors,
}
