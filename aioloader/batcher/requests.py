"""The requests that wait for an answer, and when they become a batch."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import anyio

from aioloader.errors import LoaderError, Overloaded
from aioloader.executors.portals import Portal


@dataclass(eq=False, slots=True)
class Request:
    sample: Any
    portal: Portal
    answered: anyio.Event = field(default_factory=anyio.Event)
    arrived: float = field(default_factory=time.monotonic)
    row: Any = None
    error: BaseException | None = None


class Requests:
    """Shared by the callers' loops and the batcher's threads.

    A request is open from `add` until it is answered or withdrawn, and only an open one can be answered.
    At most two batches are out: one that runs, and a full one that is made ready behind it.
    """

    def __init__(self, max_size: int, max_wait: float, max_queue: int) -> None:
        self._full = min(max_size, max_queue)
        self._max_wait = max_wait
        self._max_queue = max_queue
        self._changed = threading.Condition()
        self._queue: dict[Request, None] = {}  # ordered, and any one can leave at once
        self._open: set[Request] = set()
        self._batches_out = 0
        self._closed = False

    def add(self, request: Request) -> None:
        with self._changed:
            if self._closed:
                raise LoaderError("this Batcher is closed and takes no more samples")
            if len(self._queue) >= self._max_queue:
                raise Overloaded(
                    f"{len(self._queue)} samples are waiting already, which is max_queue. "
                    "Try again later, or raise max_queue if callers can wait longer."
                )
            self._queue[request] = None
            self._open.add(request)
            if len(self._queue) in (1, self._full):
                self._changed.notify()

    def withdraw(self, request: Request) -> None:
        with self._changed:
            self._queue.pop(request, None)
            self._open.discard(request)

    def still_open(self, requests: Iterable[Request]) -> list[Request]:
        with self._changed:
            return [request for request in requests if request in self._open]

    def take(self) -> list[Request]:
        """Waits for the next batch, for which `batch_done` is then owed. Empty once closed and drained."""
        with self._changed:
            while self._queue or not self._closed:
                if (delay := self._delay()) <= 0:
                    batch = list(itertools.islice(self._queue, self._full))
                    for request in batch:
                        del self._queue[request]
                    self._batches_out += 1
                    return batch
                self._changed.wait(min(delay, threading.TIMEOUT_MAX))
            return []

    def _delay(self) -> float:
        if self._queue and self._batches_out < 2 and (len(self._queue) >= self._full or self._closed):
            return 0
        # A partial batch could not start before the running one ends, so until then it goes on filling.
        if not self._queue or self._batches_out:
            return float("inf")
        return next(iter(self._queue)).arrived + self._max_wait - time.monotonic()

    def batch_done(self) -> None:
        with self._changed:
            self._batches_out -= 1
            self._changed.notify()

    def answer(self, requests: list[Request], rows: list[Any]) -> None:
        self._settle((request, row, None) for request, row in zip(requests, rows, strict=True))

    def fail(self, requests: list[Request], error: Callable[[], BaseException]) -> None:
        """Each gets an error of its own, because raising one writes that caller's traceback into it."""
        self._settle((request, None, error()) for request in requests)

    def _settle(self, answers: Iterable[tuple[Request, Any, BaseException | None]]) -> None:
        by_loop: dict[object, list[Request]] = {}
        with self._changed:
            for request, row, error in answers:
                if request in self._open:
                    self._open.remove(request)
                    request.row, request.error = row, error
                    by_loop.setdefault(request.portal.loop, []).append(request)
        for requests in by_loop.values():
            requests[0].portal.call(functools.partial(_wake, requests))

    def close(self) -> None:
        """Takes no more, and lets what is queued go without waiting for `max_wait`."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def abandon(self, reason: str) -> None:
        """Closes, and fails every open request."""
        with self._changed:
            self.close()
            self._queue.clear()
            left = list(self._open)
        self.fail(left, lambda: LoaderError(reason))


def _wake(requests: list[Request]) -> None:
    for request in requests:
        request.answered.set()
