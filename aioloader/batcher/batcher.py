"""`Batcher`: many callers' single samples become one call of a model."""

import atexit
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import anyio
import torch

from aioloader.batcher.requests import Request, Requests
from aioloader.batcher.runner import Runner, shape_of
from aioloader.checks import function, seconds, whole
from aioloader.engine.thread import Closing
from aioloader.errors import LoaderError, log
from aioloader.executors.portals import portal_to, running_loop, until_done
from aioloader.executors.thread_group import CALL_GRACE, OwnThread, SingleThread
from aioloader.observe.stats import numbers_in
from aioloader.tensors.device import DeviceChoice

STALL = 30.0  # a call that takes this long is logged, and again after each further period
DRAIN_GRACE = 5.0  # how long `aclose` waits for any one call
_TICK = 0.05

_running: "weakref.WeakSet[BatcherThreads]" = weakref.WeakSet()


class BatcherThreads:
    """A thread that starts the two workers, logs one that is stuck in the user's code, and outlives them."""

    def __init__(self, requests: Requests, runner: Runner) -> None:
        self.thread = SingleThread()
        self._requests = requests
        self._runner = runner
        self._stop: SimpleQueue[None] = SimpleQueue()
        self._starting = threading.Lock()
        self._gpu: int | None = None

    def start(self) -> None:
        """Not before the first request, so that a server can make its batcher and then fork."""
        with self._starting:
            if not self.thread.started:
                if self._gpu is None:
                    self._gpu = self._runner.choose_device()
                _running.add(self)
                self.thread.start("batcher", partial(self._supervise, self._gpu))
            elif self.thread.forked:
                raise LoaderError(
                    "this Batcher was used before the process forked, and its threads stayed in the parent. "
                    "Make one in each process."
                )

    def dropped(self) -> None:
        """Takes no lock, because a finalizer can run on a thread that holds any of them."""
        self._stop.put(None)

    def drain(self) -> bool:
        """Whether there is a thread to wait for."""
        self._requests.close()
        self._stop.put(None)
        with self._starting:
            return self.thread.close()

    def abandon(self, reason: str = "the Batcher was closed before this sample had its result") -> None:
        self._requests.abandon(reason)
        self._runner.abandoned = True
        self.drain()

    def _supervise(self, gpu: int) -> None:
        """It starts the workers, because no Ctrl-C comes between two steps of this thread."""
        # There is one model thread, and a model on the CPU needs all of torch's threads.
        run = OwnThread("batcher-run", self._runner.run, parallel=True)
        workers = [OwnThread("batcher-collate", self._runner.collate_batches), run]
        try:
            for worker in workers:
                worker.gpu = gpu
                worker.start()
        except RuntimeError as error:
            return self.abandon(f"the Batcher cannot start its threads: {error}")
        while not self._told_to_stop():
            self._warn_of_stalls()
        self._requests.close()
        self._wait_for_drain(workers)
        self._leave(workers)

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

    def _wait_for_drain(self, workers: list[OwnThread]) -> None:
        began = time.monotonic()
        for worker in workers:
            while worker.is_alive() and not self._runner.abandoned:
                worker.join(_TICK)
                for call in self._runner.calls.copy().values():
                    if time.monotonic() - max(began, call.started) > DRAIN_GRACE:
                        self.abandon(f"the Batcher was closed, and waited {DRAIN_GRACE:g} s in vain for {call.what}")

    def _leave(self, workers: list[OwnThread]) -> None:
        deadline = time.monotonic() + CALL_GRACE
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))
        for call in self._runner.calls.copy().values():
            problem = "a Batcher's thread is still in %s, and is left behind; it cannot block exit:\n%s"
            log.warning(problem, call.what, call.stack())


@atexit.register
def _end_all() -> None:
    """A daemon thread that is inside torch while the interpreter ends aborts the process."""
    left = [threads for threads in _running if not threads.thread.forked]
    for threads in left:
        threads.abandon()
    for threads in left:
        threads.thread.join()


@dataclass(frozen=True)
class BatcherStats:
    """A `Batcher`'s totals so far.

    `fn` was called with `batches` batches of `mean_size` samples, and `sizes` counts those of each size. The waits are
    percentiles of the seconds from `submit` until a sample's batch starts. Of the requests, `answered` got a row,
    `failures` an error, `overloaded` were refused, `cancelled` were withdrawn, and `queued` wait for a batch now.
    """

    batches: int
    mean_size: float
    sizes: dict[int, int]
    wait_p50: float
    wait_p90: float
    wait_p99: float
    queued: int
    answered: int = 0
    failures: int = 0
    overloaded: int = 0
    cancelled: int = 0

    def scalars(self) -> dict[str, float]:
        """All but `sizes`, by name, for TensorBoard or W&B."""
        return numbers_in(self)


class Batcher(Closing):
    """Gathers concurrent `submit` calls into batches for `fn`, and gives each caller its own row of the result.

    A batch starts when it has `max_size` samples, or when the oldest has waited `max_wait` seconds and `fn` is
    free. `collate` makes it from a list of samples, and it is copied to `device`. A sync `fn` runs in a thread
    under `torch.inference_mode`, an async one on the callers' loop; either gets one batch at a time.
    At most `max_queue` samples wait for a batch.

    By default a batch has samples of one shape and type: arrays and tensors are stacked, a tuple or dict is collated
    field by field, and a list of numbers is refused. Your own `collate` gets samples of any shape, and `collate=list`
    gives them to `fn` as they are. A tensor, array or list that `fn` returns has one entry for each sample, so return
    several outputs as a tuple or a dict.
    """

    def __init__(
        self,
        fn: Callable[[Any], Any],
        max_size: int,
        max_wait: float | None,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        device: str | int | torch.device | None = None,
        max_queue: int = 4096,
    ) -> None:
        wait = seconds("max_wait", max_wait, zero=True)
        self._requests = Requests(
            whole("max_size", max_size), math.inf if wait is None else wait, whole("max_queue", max_queue)
        )
        self._stacks = collate is None
        self._runner = Runner(
            self._requests,
            function("fn", fn),
            None if collate is None else function("collate", collate),
            DeviceChoice(device),
        )
        self._threads = BatcherThreads(self._requests, self._runner)
        weakref.finalize(self, self._threads.dropped).atexit = False

    async def submit(self, sample: Any) -> Any:
        """This sample's row of `fn(batch)`, on the CPU, or the error that the sample causes when it is alone.

        Raises `Overloaded` at once if the queue is full. Cancelling withdraws the sample and disturbs nobody.
        """
        request = Request(sample, portal_to(running_loop()), shape_of(sample) if self._stacks else None)
        try:
            self._requests.add(request)
            self._threads.start()
            await request.answered.wait()
        except BaseException:
            self._requests.withdraw(request)
            raise
        if request.error is None:
            return request.row
        try:
            raise request.error
        finally:
            request.error = None  # The traceback holds this frame, which would make a cycle.

    def stats(self) -> BatcherStats:
        """The sizes of the batches, the waits and the failures so far."""
        sizes = dict(sorted(dict(self._runner.sizes).items()))
        batches = sum(sizes.values())
        mean = sum(size * count for size, count in sizes.items()) / max(1, batches)
        p50, p90, p99 = map(self._runner.waits.percentile, (0.5, 0.9, 0.99))
        return BatcherStats(batches, mean, sizes, p50, p90, p99, self._requests.queued, **dict(self._requests.counts))

    async def aclose(self) -> None:
        """Takes no more samples and finishes those that it has.

        If one call takes five more seconds, or this is cancelled, the callers that are left get a `LoaderError`.
        """
        running, ended = self._threads.drain(), self._threads.thread.ended
        try:
            if running:
                await until_done(ended)
        finally:
            self._threads.abandon()
            if running:
                with anyio.CancelScope(shield=True):
                    await until_done(ended)
            self._threads.thread.join()

    def close(self) -> None:
        """Fails every waiting caller at once, since finishing their samples could need the loop that this blocks."""
        self._threads.abandon()
        self._threads.thread.join()
