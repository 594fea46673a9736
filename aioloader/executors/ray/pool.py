"""`on="ray"`: each thread of a pool drives one actor, as it would a worker process."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from aioloader.executors.crew import Crew
from aioloader.executors.job import Step
from aioloader.executors.process.pool import Driven, Hire
from aioloader.executors.ray.cluster import Cluster, node_cpus, share_of
from aioloader.executors.ray.remote import RemoteActor
from aioloader.executors.threads import Post

_RECOUNT_EVERY = 5.0


class Actors(Driven):
    """`follow` is told, on the engine's thread, how many actors the cluster has CPUs for."""

    def __init__(
        self, steps: Sequence[Step], crew: Crew, post: Post, patience: float, follow: Callable[[int], None] | None
    ) -> None:
        super().__init__(steps, crew, post)
        self._follow = follow
        self._patience = patience
        self._counted = -math.inf
        self._cluster = Cluster()

    async def close(self) -> None:
        await super().close()
        self._cluster.closing.set()

    def _hiring(self, stack: ExitStack) -> Hire:
        stack.enter_context(self._cluster)
        return partial(RemoteActor, self._cluster, self._patience, self._recount)

    def _recount(self) -> None:
        if self._follow is not None and time.monotonic() >= self._counted + _RECOUNT_EVERY:
            self._counted = time.monotonic()
            self._post(self._follow, share_of(sum(node_cpus().values())))
