"""The requests that wait for an answer, and when they become a batch."""

import functools
import itertools
import math
import threading
import time
from collections import Counter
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
    shape: object  # only requests with an equal one share a batch
    answered: anyio.Event = field(default_factory=anyio.Event)
    arrived: float = field(default_factory=time.monotonic)
    due: float = math.inf  # from then on it waits for no others
    row: Any = None
    error: BaseException | None = None


class Requests:
    """Shared by the callers' loops and the batcher's threads.

    A request is open from `add` until it is answered or withdrawn, and only an open one can be answered.
    At most two batches are out: one that runs, and a full one that is made ready behind it.
    Once the oldest request is due, no batch is taken before its own, so a rare shape cannot starve.
    """

    def __init__(self, max_size: int, max_wait: float, max_queue: int) -> None:
        self.counts: Counter[str] = Counter()  # by the names in `BatcherStats`
        self._full = min(max_size, max_queue)
        self._max_wait = max_wait
        self._max_queue = max_queue
        self._changed = threading.Condition()
        self._queue: dict[Request, None] = {}  # ordered, and any one can leave at once
        self._by_shape: dict[object, dict[Request, None]] = {}  # the same requests
        self._added = 0  # less those that were withdrawn from the queue
        self._open: set[Request] = set()
        self._batches_out = 0
        self._closed = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    def add(self, request: Request) -> None:
        with self._changed:
            if self._closed:
                raise LoaderError("this Batcher is closed and takes no more samples")
            if len(self._queue) >= self._max_queue:
                self.counts["overloaded"] += 1
                raise Overloaded(
                    f"{len(self._queue)} samples are waiting already, which is max_queue. "
                    "Try again later, or raise max_queue if callers can wait longer."
                )
            request.due = request.arrived + self._max_wait
            alike = self._by_shape.setdefault(request.shape, {})
            self._queue[request] = alike[request] = None
            self._open.add(request)
            self._added += 1
            if self._max_wait == math.inf and not self._added % self._full:
                # No clock would ever start a rare shape, so each batch's worth of requests makes all of them due.
                for each in itertools.takewhile(lambda each: each.due, reversed(self._queue)):
                    each.due = 0
                self._changed.notify()
            elif len(self._queue) in (1, self._max_queue) or len(alike) == self._full:
                self._changed.notify()

    def withdraw(self, request: Request) -> None:
        with self._changed:
            if request in self._queue:
                self._added -= 1
                self._dequeue(request)
            if request in self._open:
                self._open.remove(request)
                self.counts["cancelled"] += 1

    def _dequeue(self, request: Request) -> None:
        alike = self._by_shape[request.shape]
        del self._queue[request], alike[request]
        if not alike:
            del self._by_shape[request.shape]

    def still_open(self, requests: Iterable[Request]) -> list[Request]:
        with self._changed:
            return [request for request in requests if request in self._open]

    def take(self) -> list[Request]:
        """Waits for the next batch, for which `batch_done` is then owed. Empty once closed and drained."""
        with self._changed:
            while self._queue or not self._closed:
                batch, delay = self._next_batch()
                if batch:
                    for request in batch:
                        self._dequeue(request)
                    self._batches_out += 1
                    return batch
                self._changed.wait(min(delay, threading.TIMEOUT_MAX))
            return []

    def _next_batch(self) -> tuple[list[Request], float]:
        """The requests that can go now, or else how long to wait if nothing changes."""
        if not self._queue or self._batches_out == 2:
            return [], math.inf
        oldest = next(iter(self._queue))
        full = next((alike for alike in self._by_shape.values() if len(alike) >= self._full), None)
        cannot_grow = self._closed or len(self._queue) >= self._max_queue
        delay = 0 if cannot_grow else oldest.due - time.monotonic()
        # A partial batch could not start before the running one ends, so until then it goes on filling.
        if self._batches_out and not (full or cannot_grow):
            return [], math.inf
        chosen = self._by_shape[oldest.shape] if delay <= 0 else full or ()
        return list(itertools.islice(chosen, self._full)), delay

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
                    self.counts["answered" if error is None else "failures"] += 1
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
            self._by_shape.clear()
            left = list(self._open)
        self.fail(left, lambda: LoaderError(reason))


def _wake(requests: list[Request]) -> None:
    for request in requests:
        request.answered.set()
