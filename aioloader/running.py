"""What a loader holds while it runs, and how an epoch starts. None of it refers to the loader."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from aioloader.engine.context import Context
from aioloader.engine.plan import Plan
from aioloader.engine.run import Run
from aioloader.engine.stage import ENDLESS
from aioloader.engine.stream import Stream
from aioloader.engine.thread import EngineThread
from aioloader.executors.portals import Portal, running_loop
from aioloader.executors.thread_group import use_gpu
from aioloader.iteration import Epoch
from aioloader.observe.progress import ProgressBar
from aioloader.order.state import State
from aioloader.tensors.buffers import BufferPool

T = TypeVar("T")


class PreparedEpoch(NamedTuple):
    epoch: Epoch
    plan: Callable[[], Plan]
    bar: ProgressBar | None


class LoaderParts:
    """What must be closed. Nothing here refers to the loader, so dropping the loader closes it."""

    def __init__(self, buffers: BufferPool) -> None:
        self.buffers = buffers
        self.engine: EngineThread | None = None
        self.epoch: Epoch | None = None
        self.peeked: PreparedEpoch | None = None
        self.closed = False

    @property
    def running(self) -> Epoch | None:
        return None if self.epoch is None or self.epoch.over else self.epoch

    def has_peeked(self, start: State, caller: Portal | None) -> bool:
        epoch = self.peeked and self.peeked.epoch
        return epoch is not None and epoch.is_sound and epoch.start == start and epoch.suits(caller)

    def drop_peeked(self) -> None:
        peeked, self.peeked = self.peeked, None
        if peeked is not None:
            peeked.epoch.stop()

    def begin_close(self) -> None:
        self.closed = True
        if self.engine is not None and self.engine.forked:
            return
        if self.epoch is not None:
            self.epoch.stop()
        self.drop_peeked()
        if self.engine is not None:
            self.engine.begin_close()

    def close(self) -> None:
        self.begin_close()
        if self.engine is not None:
            self.engine.close()
        self.buffers.close()


def once(make: Callable[[], T]) -> Callable[[], T]:
    lock, cached = threading.RLock(), cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get


def start_run(run: Run, gpu: int, context: Callable[..., Context], open_stream: Any, caller: Portal | None) -> None:
    engine = run.engine
    if gpu != engine.thread_group.gpu:
        engine.thread_group.gpu = gpu
        engine.post(use_gpu, gpu)
        if engine.started:
            engine.post(lambda _: engine.background().call(partial(use_gpu, gpu)))
    engine.start()
    run.start(partial(context, caller=caller, blocked_loop=None if caller else running_loop()), open_stream)


async def open_plan(plan: Callable[[], Plan], saved: Any, bar: ProgressBar | None, context: Context) -> Stream:
    def measure() -> Plan:
        measured = plan()
        if bar is not None and (length := measured.without_skips().length()) is not None and length != ENDLESS:
            bar.set_total(int(length), exact=measured.length() is not None)
        return measured

    return (await context.in_thread(measure, "in the source's __len__")).last.open(context, saved)
