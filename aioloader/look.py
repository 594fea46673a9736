"""A loop over a pipeline itself: one epoch, on a loader that ends with it."""

import threading
from functools import partial
from typing import Any, Generic, Self, TypeVar

from torch.utils.data import get_worker_info

from aioloader.engine.source import is_live
from aioloader.errors import LoaderError
from aioloader.executors.job import current_job
from aioloader.executors.thread_group import OwnThread
from aioloader.loader import Loader

T = TypeVar("T")


class Look(Generic[T]):
    """Nothing else refers to its loader, so dropping it closes that."""

    def __init__(self, pipeline: Any, *, is_async: bool) -> None:
        if current_job.get() or get_worker_info() or isinstance(threading.current_thread(), OwnThread):
            raise TypeError(
                "a Pipeline cannot be iterated inside a loader, whose epoch and workers it would not follow: "
                "pass it to aioloader.Loader as it is, or join several with mix()"
            )
        if (live := is_live(pipeline._stages)) and pipeline._next_look:
            raise LoaderError(
                "an earlier loop has read from this pipeline's queue or iterator, and cannot hand on what it held. "
                "To loop more than once, use aioloader.Loader(pipeline), and its peek() for a look"
            )
        loader: Loader[T] = Loader(pipeline, prefetch=0) if live else Loader(pipeline)  # Its read-ahead would be lost.
        if pipeline._next_look:  # Or a training loop would get the same order and draws in each epoch.
            loader._position.loaded, _ = pipeline._next_look()
        self._loader = loader
        self._batches = loader.__aiter__() if is_async else loader.__iter__()
        self._interrupted = False
        pipeline._next_look = partial(loader._position.upcoming, loader._parts.epoch)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._check_whole()
        try:
            return next(self._batches)
        except BaseException as error:  # A traceback keeps this iterator, and a notebook keeps the traceback.
            self._interrupted = not isinstance(error, StopIteration)
            self._loader.close()
            raise

    async def __anext__(self) -> T:
        self._check_whole()
        try:
            return await anext(self._batches)
        except BaseException as error:
            self._interrupted = not isinstance(error, StopAsyncIteration)
            await self._loader.aclose()
            raise

    def _check_whole(self) -> None:
        if self._interrupted:
            raise LoaderError("an error or a cancellation has ended this loop early: use aioloader.Loader(pipeline)")
