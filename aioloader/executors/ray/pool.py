"""`on="ray"`: each thread of a pool drives one actor, as it would a worker process."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from aioloader.executors.job import Step
from aioloader.executors.process.pool import RemoteWorkers, StartWorker
from aioloader.executors.ray.cluster import Cluster, node_cpus, share_of
from aioloader.executors.ray.remote import RemoteActor
from aioloader.executors.thread import Post
from aioloader.executors.thread_group import ThreadGroup

_RECOUNT_EVERY = 5.0


class Actors(RemoteWorkers):
    """`follow` is told, on the engine's thread, how many actors the cluster has CPUs for."""

    def __init__(
        self,
        steps: Sequence[Step],
        thread_group: ThreadGroup,
        post: Post,
        patience: float,
        follow: Callable[[int], None] | None,
    ) -> None:
        super().__init__(steps, thread_group, post)
        self._follow = follow
        self._patience = patience
        self._counted = -math.inf
        self._cluster = Cluster()

    async def close(self) -> None:
        await super().close()
        self._cluster.closing.set()

    def _starter(self, stack: ExitStack) -> StartWorker:
        stack.enter_context(self._cluster)
        return partial(RemoteActor, self._cluster, self._patience, self._recount)

    def _recount(self) -> None:
        if self._follow is not None and time.monotonic() >= self._counted + _RECOUNT_EVERY:
            self._counted = time.monotonic()
            self._post(self._follow, share_of(sum(node_cpus().values())))
