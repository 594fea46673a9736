"""This process's connection to Ray, which is the user's if there is one, and placing actors on its nodes."""

import atexit
import importlib.util
import random
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from aioloader.checks import require
from aioloader.errors import LoaderError
from aioloader.executors.limits import ranks_in_cluster
from aioloader.executors.ray import monitor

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


def start(kind: type, node: str, *, soft: bool) -> Any:
    with connection.calling() as ray:
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=soft)
        return _remote_class(ray, kind).options(scheduling_strategy=strategy).remote()


def kill(actor: Any) -> None:
    """Returns once Ray knows it to be dead."""
    with suppress(Exception), connection.calling() as ray:  # Without Ray, it is dead already.
        ray.kill(actor)
        ray.wait([actor.__ray_ready__.remote()], timeout=_KILL_WAIT)
