"""One call at a time of a user's dataset, from however many threads, sources and loaders."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from types import FunctionType
from typing import cast

from aioloader.executors.job import FinalError, Job
from aioloader.executors.thread_group import OwnThread

_RETURN_WAIT = 5.0  # for a call that has timed out

_changed = threading.Condition()
_in_use: dict[OwnThread, frozenset[int]] = {}  # the ids of the datasets that each thread is calling


def datasets_in(dataset: object) -> list[object]:
    """A dataset, and those that it wraps, as a `Subset` or a `ConcatDataset` does."""
    found = {id(dataset): dataset}
    for each in (waiting := [dataset]):
        for value in list(getattr(each, "__dict__", {}).values()):
            several = type(value) in (list, tuple, dict)
            for part in takewhile(
                _is_dataset, (value.values() if type(value) is dict else value) if several else [value]
            ):
                if id(part) not in found:
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())


def _is_dataset(value: object) -> bool:
    return isinstance(getattr(type(value), "__getitem__", None), FunctionType) and not isinstance(value, Mapping)


@contextmanager
def turn(job: Job, parts: frozenset[int]) -> Iterator[None]:
    """On a worker's thread. The wait does not count against a call's timeout, because the job has not begun."""
    thread, since = cast(OwnThread, threading.current_thread()), time.monotonic()
    with _changed:
        while not job.abandoned and (others := [each for each, ids in _in_use.items() if not parts.isdisjoint(ids)]):
            if not any(other.given_up for other in others):
                since = time.monotonic()
            elif time.monotonic() - since > _RETURN_WAIT:
                raise FinalError(
                    "a call of this dataset has timed out and is still running. A thread cannot be killed, and a "
                    "second call beside it could give wrong samples. Pass on='process', where the call would be ended, "
                    "or concurrency=8 if the dataset is safe in threads"
                )
            _changed.wait(0.1)
        _in_use[thread] = parts
    try:
        yield
    finally:
        with _changed:
            del _in_use[thread]
            _changed.notify_all()
