"""`on="ray"`: each thread of a pool drives one actor, as it would a worker process."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from aioloader.executors.job import Step
from aioloader.executors.process.pool import RemoteWorkers, StartWorker
from aioloader.executors.ray import connection
from aioloader.executors.ray.cluster import Cluster, node_cpus, share_of
from aioloader.executors.ray.remote import RemoteActor
from aioloader.executors.workers import WorkerContext

_RECOUNT_EVERY = 5.0


class Actors(RemoteWorkers):
    check_installed = staticmethod(connection.check_installed)
    capacity = 1  # An actor takes seconds to start, which would drown a tuner's probes: it follows the cluster's CPUs.

    def __init__(self, steps: Sequence[Step], context: WorkerContext) -> None:
        super().__init__(steps, context)
        self._stack_after = min(filter(None, (context.timeout, context.stall)), default=math.inf)
        self._counted = -math.inf
        self._cluster = Cluster()

    async def close(self) -> None:
        await super().close()
        self._cluster.closing.set()

    def _starter(self, stack: ExitStack) -> StartWorker:
        stack.enter_context(self._cluster)
        return partial(RemoteActor, self._cluster, self._stack_after, self._recount)

    def _recount(self) -> None:
        if time.monotonic() >= self._counted + _RECOUNT_EVERY:
            self._counted = time.monotonic()
            self.capacity = share_of(sum(node_cpus().values()))
