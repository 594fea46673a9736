"""One call at a time of a user's dataset, from however many threads, sources and loaders."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from torch.utils.data import ConcatDataset, StackDataset, Subset

from aioloader.executors.job import FinalError, Job
from aioloader.executors.thread_group import OwnThread

_RETURN_WAIT = 5.0  # for a call that has timed out

_changed = threading.Condition()
_in_use: dict[OwnThread, frozenset[int]] = {}  # the ids of the datasets that each thread is calling


def parts_of(dataset: object) -> frozenset[int]:
    """The ids of a dataset and of those that torch's wrappers have inside."""
    inside: list[object] = []
    if isinstance(dataset, Subset):
        inside = [dataset.dataset]
    elif isinstance(dataset, ConcatDataset | StackDataset):
        inside = list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return frozenset([id(dataset)]).union(*map(parts_of, inside))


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
