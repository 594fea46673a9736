"""What the actors of one stage share: their spread over the nodes, a monitor on each, and the packed functions."""

import atexit
import importlib.util
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from aioloader.checks import require
from aioloader.errors import LoaderError, log
from aioloader.executors import pickling
from aioloader.executors.limits import ranks_in_cluster
from aioloader.executors.ray import monitor
from aioloader.executors.ray.actor import StageActor

# This process's connection to Ray: the user's if there is one, and otherwise `ray.init()`.

_EXIT_WAIT = 2.0


def _import_ray() -> Any:
    return require("ray", "ray", 'on="ray"')


def check_installed() -> None:
    """Without the import, which is slow."""
    with suppress(ImportError, ValueError):
        if importlib.util.find_spec("ray") is not None:
            return
    _import_ray()


class Connection:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._requests: SimpleQueue[Future[None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._initialize, name="ray-init", daemon=True)
        self._attempt: Future[None] | None = None
        self._ray: Any = None
        self._callers = 0
        self._exiting = False

    def open(self) -> "Future[None]":
        """Done once Ray can be used."""
        ray = _import_ray()
        with self._changed:
            if self._ray is None:
                self._ray = ray
                atexit.register(self._exit)  # It is later than Ray's own, so it runs first.
            if self._attempt is None or self._attempt.done():
                self._attempt = Future()
                if self._exiting or ray.is_initialized():
                    self._attempt.set_result(None)
                else:
                    if self._thread.ident is None:
                        self._thread.start()
                    self._requests.put(self._attempt)
            return self._attempt

    def _initialize(self) -> None:
        # This thread never ends: on Linux a local Ray dies with the thread that started it.
        while True:
            attempt = self._requests.get()
            try:
                self._ray.init(ignore_reinit_error=True)
            except BaseException as error:
                error.add_note('raised by ray.init(), for on="ray"')
                attempt.set_exception(error)
            else:
                attempt.set_result(None)

    @contextmanager
    def calling(self) -> Iterator[Any]:
        """Gives the `ray` module. A call after its shutdown would start a new cluster, and one during it can crash."""
        with self._changed:
            if self._exiting or self._ray is None or not self._ray.is_initialized():
                raise LoaderError("Ray was shut down while a loader was using it: close the loader first")
            self._callers += 1
        try:
            yield self._ray
        finally:
            with self._changed:
                self._callers -= 1
                self._changed.notify_all()

    def _exit(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._callers, _EXIT_WAIT)


connection = Connection()


# What the actors of one stage share: their spread over the nodes, a monitor on each, and the packed functions.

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
