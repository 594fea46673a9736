"""The batcher's threads: starting them, speaking up for one that is stuck, and ending them."""

import atexit
import contextlib
import threading
import time
import weakref
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from aioloader.batching.requests import Requests
from aioloader.batching.runner import Runner
from aioloader.errors import LoaderError
from aioloader.executors.thread_group import CALL_GRACE, OwnThread
from aioloader.log import log

STALL = 30.0  # a call that takes this long is logged, and again after each further period
DRAIN_GRACE = 5.0  # how long `aclose` waits for any one call
_TICK = 0.05

_running: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


class Supervisor:
    """Its own thread outlives the two workers, since either of them can be stuck in the user's code."""

    def __init__(self, requests: Requests, runner: Runner) -> None:
        self.ended: Future[None] = Future()
        self._requests = requests
        self._runner = runner
        # There is one model thread, and a model on the CPU needs all of torch's threads.
        self._workers = [OwnThread("batcher-collate", runner.form), OwnThread("batcher-run", runner.run, parallel=True)]
        self._thread = OwnThread("batcher", self._supervise)
        self._stop: SimpleQueue[None] = SimpleQueue()
        self._starting = threading.Lock()
        self._started = False

    def start(self) -> None:
        """Not before the first request, so that a server can make its batcher and then fork."""
        with self._starting:
            if not self._started:
                gpu = self._runner.choose_device()
                self._started = True
                for thread in self._workers:
                    thread.gpu = gpu
                for thread in (*self._workers, self._thread):
                    thread.start()
                _running.add(self)
            elif not (self._thread.is_alive() or self.ended.done()):
                raise LoaderError(
                    "this Batcher was used before the process forked, and its threads stayed in the parent. "
                    "Make one in each process."
                )

    def dropped(self) -> None:
        """Takes no lock, because a finalizer can run on a thread that holds any of them."""
        self._stop.put(None)

    def drain(self) -> None:
        self._requests.close()
        self._stop.put(None)
        with self._starting:
            self._started = True
            if not (self._thread.is_alive() or self.ended.done()):  # never started, or left behind by a fork
                self.ended.set_result(None)

    def abandon(self, reason: str = "the Batcher was closed before this sample had its result") -> None:
        self._requests.abandon(reason)
        self._runner.abandoned = True
        self.drain()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        try:
            while not self._told_to_stop():
                self._warn_of_stalls()
            self._requests.close()
            self._wait_for_drain()
            self._leave()
        finally:
            self.ended.set_result(None)

    def _told_to_stop(self) -> bool:
        with contextlib.suppress(Empty):
            self._stop.get(timeout=STALL / 10)
            return True
        return False

    def _warn_of_stalls(self) -> None:
        for call in self._runner.calls.copy().values():
            if (taken := time.monotonic() - call.started) >= STALL * (call.warnings + 1):
                call.warnings += 1
                log.warning("a Batcher has waited %.0f s for %s:\n%s", taken, call.what, call.stack())

    def _wait_for_drain(self) -> None:
        began = time.monotonic()
        for worker in self._workers:
            while worker.is_alive() and not self._runner.abandoned:
                worker.join(_TICK)
                for call in self._runner.calls.copy().values():
                    if time.monotonic() - max(began, call.started) > DRAIN_GRACE:
                        self.abandon(f"the Batcher was closed, and waited {DRAIN_GRACE:g} s in vain for {call.what}")

    def _leave(self) -> None:
        deadline = time.monotonic() + CALL_GRACE
        for worker in self._workers:
            worker.join(max(0.0, deadline - time.monotonic()))
        for call in self._runner.calls.copy().values():
            log.warning(
                "a Batcher's thread is still in %s, and is left behind; it cannot block exit:\n%s",
                call.what,
                call.stack(),
            )


@atexit.register
def _end_all() -> None:
    """A daemon thread that is inside torch while the interpreter ends aborts the process."""
    left = [supervisor for supervisor in _running if supervisor._thread.is_alive()]
    for supervisor in left:
        supervisor.abandon()
    for supervisor in left:
        supervisor.join()
