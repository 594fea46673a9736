"""What the actors of one stage share: their spread over the nodes, a monitor on each, and the packed functions."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from aioloader.errors import LoaderError
from aioloader.executors import pickling
from aioloader.executors.ranks import ranks_in_cluster
from aioloader.executors.ray import monitor
from aioloader.executors.ray.actor import StageActor
from aioloader.executors.ray.connection import connection
from aioloader.log import log

MOST_ACTORS = 256  # for `concurrency="auto"`: each has a thread in the loader's process
_KILL_WAIT = 2.0
_ties = random.SystemRandom()  # The user's global generator is not ours to advance.


def emptiest(cpus: Mapping[str, float], actors: Mapping[str, int]) -> str:
    """The node with the most CPU for each actor once it has one more. Ties are drawn, to spread the ranks."""
    return max(cpus, key=lambda node: (cpus[node] / (actors.get(node, 0) + 1), _ties.random()))


def share_of(cpus: float) -> int:
    """How many actors this rank's stage may have."""
    return max(1, min(int(cpus) // ranks_in_cluster(), MOST_ACTORS))


def node_cpus() -> dict[str, float]:
    with connection.calling() as ray:
        return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}


@cache
def _remote_class(ray: Any, kind: type) -> Any:
    ray.cloudpickle.register_pickle_by_value(monitor)
    # An actor that held a CPU for life would starve later stages, other loaders and the user's own tasks.
    return ray.remote(num_cpus=0)(kind)


def _start(kind: type, node: str, *, soft: bool) -> Any:
    with connection.calling() as ray:
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=soft)
        return _remote_class(ray, kind).options(scheduling_strategy=strategy).remote()


def kill(actor: Any) -> None:
    """Returns once Ray knows it to be dead."""
    with suppress(Exception), connection.calling() as ray:  # Without Ray, it is dead already.
        ray.kill(actor)
        ray.wait([actor.__ray_ready__.remote()], timeout=_KILL_WAIT)


class Cluster:
    """Each thread that drives an actor is inside it, and the last to leave ends the monitors."""

    def __init__(self) -> None:
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self._users = 0
        self._actors: Counter[str] = Counter()
        self._monitors: dict[str, Any] = {}
        self._packed: Any = None
        self._warned = False

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while not self._users and self._monitors:
                kill(self._monitors.popitem()[1])

    def packed(self, service: object, explain: Callable[[Exception], Exception]) -> Any:
        """A reference to the service in the object store, so that a large dataset goes to each node once."""
        with self._lock:
            if self._packed is None:
                try:
                    data = pickling.pack(service)
                except Exception as error:
                    raise explain(error) from None
                with connection.calling() as ray:
                    self._packed = ray.put(data)
            return self._packed

    def start_actor(self) -> tuple[Any, str]:
        """An actor, and the node to `release` after it."""
        cpus = node_cpus()
        if not cpus:
            raise LoaderError("the Ray cluster has no live node")
        with self._lock:
            if not any(cpus.values()) and not self._warned:
                self._warned = True
                log.warning("no node of the Ray cluster has a CPU to offer, so actors run on nodes that have none")
            node = emptiest(cpus, self._actors)
            self._actors[node] += 1
        self.monitor(node)  # so that the two start side by side
        return _start(StageActor, node, soft=True), node

    def release(self, node: str) -> None:
        with self._lock:
            self._actors[node] -= 1

    def monitor(self, node: str) -> Any:
        with self._lock:
            if node not in self._monitors:
                self._monitors[node] = _start(monitor.ActorMonitor, node, soft=False)
            return self._monitors[node]

    def lost(self, dead: Any) -> None:
        with self._lock:
            self._monitors = {node: each for node, each in self._monitors.items() if each is not dead}
