"""Calling a dataset that holds a handle for one sample at a time, from however many threads, sources and loaders."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from aioloader.errors import LoaderError
from aioloader.executors.handles import find_handles, is_database
from aioloader.log import log

_ALONE_FOR = 0.5  # A slow first sample holds up the others no longer than this.
_SHARE = 0.02  # of the time, for looking again
_RELEASE_WAIT = 5.0  # for a call that has timed out to let go of the handle
_MOST_LOCKS = 32


class HandleInUse(LoaderError):
    """No retry or skip can get past it."""


class _Job(Protocol):
    step: int | None
    abandoned: bool


class _Lock:
    def __init__(self, guarded: object) -> None:
        self.guarded = guarded  # kept, so that its id stays its own
        self.lock = threading.Lock()
        self.holder: _Job | None = None


_locks: "weakref.WeakValueDictionary[int, _Lock]" = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()
_first_calls = threading.Lock()  # Two sources may be parts of one dataset, which opens its handle for both.


class HandleGuard:
    """Many datasets open their handle at first use. So the first call runs alone, and results are checked after."""

    def __init__(self, dataset: object, warned: set[str]) -> None:
        self._dataset = dataset
        self._warned = warned  # the kinds of handle that the user has been told of
        self._locks: list[_Lock] = []
        self._bound_to_thread = False
        self._unlocked: set[_Job] = set()  # jobs that are calling it without the locks
        self._shared = self._called = False
        self._began: float | None = None
        self._spent = 0.0

    def __reduce__(self) -> Any:
        return HandleGuard, (self._dataset, self._warned)

    @property
    def alone(self) -> bool:
        """Whether only one thread may call it now."""
        if not self._shared:
            self._began = self._began or time.monotonic()
            self._shared = self._called or time.monotonic() - self._began > _ALONE_FOR
        return self._bound_to_thread or not self._shared

    def look(self) -> bool:
        """Whether it holds a handle."""
        if self._locks or not (handles := find_handles(self._dataset)):
            return bool(self._locks)
        self._bound_to_thread = any(is_database(type(each.value)) for each in handles)
        guarded = {id(each): each for each in [each.dataset for each in handles] + [handles[0].value]}
        guarded |= {id(each.value): each.value for each in handles[:_MOST_LOCKS]}
        with _locks_lock:
            self._locks = [_locks.setdefault(at, _Lock(guarded[at])) for at in sorted(guarded)]
        if (kind := type(handles[0].value).__name__) not in self._warned:
            self._warned.add(kind)
            log.warning(
                "%s holds an open %s, which threads cannot share, so it is called for one sample at a time. To load "
                "in parallel, open one for each thread with setup=, or pass on='process'. If it is safe in threads, "
                "pass concurrency=",
                *(type(self._dataset).__name__, kind),
            )
        return True

    def spoiled(self) -> bool:
        """On the engine's thread, when there are new results. True, once, if they may come from a shared handle."""
        started = time.monotonic()
        if self._locks or not self._shared or self._spent > 0.05 + _SHARE * (started - (self._began or started)):
            return False
        found = self.look()
        self._spent += time.monotonic() - started
        return found

    @contextmanager
    def around(self, job: _Job, calls: Sequence[Callable[[Any], Any]]) -> Iterator[Sequence[Callable[[Any], Any]]]:
        """On a worker's thread: a job's functions, of which the dataset's is the first."""
        with ExitStack() as stack:
            if not (self._shared or self._called):
                if _first_calls.acquire(timeout=_ALONE_FOR):
                    stack.callback(_first_calls.release)
                self.look()
                stack.callback(self._after_first_call)
            self._unlocked.add(job)
            stack.callback(self._unlocked.discard, job)
            if self._locks:
                self._unlocked.discard(job)
                calls = [partial(self._call_locked, job, calls[0]), *calls[1:]]
            yield calls

    def _after_first_call(self) -> None:
        if not self._shared:
            self.look()
        self._called = True

    def _call_locked(self, job: _Job, call: Callable[[Any], Any], index: Any) -> Any:
        job.step, held = None, []  # The wait does not count against its timeout.
        try:
            self._wait(self._none_unlocked, lambda: True)
            for each in self._locks:
                self._wait(partial(each.lock.acquire, timeout=0.1), partial(_is_given_up, each))
                held.append(each)
                each.holder = job
            job.step = 0
            return call(index)
        finally:
            job.step = 0
            for each in held:
                each.holder = None
                each.lock.release()

    def _none_unlocked(self) -> bool:
        if self._unlocked:
            time.sleep(0.001)
        return not self._unlocked

    def _wait(self, attempt: Callable[[], bool], holder_is_given_up: Callable[[], bool]) -> None:
        since = time.monotonic()
        while not attempt():
            if not holder_is_given_up():
                since = time.monotonic()
            elif time.monotonic() - since > _RELEASE_WAIT:
                raise HandleInUse(
                    f"a call of {type(self._dataset).__name__} that was given up is still using its open handle, and "
                    "a thread cannot be killed. Pass on='process', where it would be"
                )


def _is_given_up(lock: _Lock) -> bool:
    return (holder := lock.holder) is not None and holder.abandoned
