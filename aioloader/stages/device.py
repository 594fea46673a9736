"""The last stage of a loader that has a device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar

import torch

from aioloader.engine.context import Context
from aioloader.engine.options import CheckedOptions
from aioloader.engine.parallel_map import ParallelMap
from aioloader.engine.pool import pool_for
from aioloader.engine.stage import PlannedStage, Stage, Traits
from aioloader.engine.stream import Stream
from aioloader.executors.job import Step
from aioloader.executors.thread_group import OwnThread
from aioloader.tensors.device import DeviceChoice, Transfer


@contextmanager
def open_transfer(device: torch.device) -> Iterator[Transfer]:
    """A `Transfer` that starts its waiting copies on a thread of its own, so that the consumer does not.

    Use it as the `setup` of a stage with `concurrency=1` whose function calls `transfer(batch)`, and call
    `receive()` on each result on the consumer's thread.
    """
    due: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def copy_when_due() -> None:
        while copy := due.get():
            copy()

    with Transfer(device, due.put) as transfer, ExitStack() as stack:
        if device.type == "cuda":
            thread = OwnThread("device-copy", copy_when_due)
            thread.gpu = device.index
            thread.start()
            stack.callback(thread.join)
            stack.callback(due.put, None)
        yield transfer


@dataclass(frozen=True, kw_only=True)
class ToDevice(Stage):
    """Turns each batch into an `Arriving`, which the consumer must `receive()`. `device` is fixed before `open`."""

    device: DeviceChoice

    traits: ClassVar[Traits] = Traits(one_to_one=True, spans_ranks=True)

    def signatures(self, planned: PlannedStage) -> list[str]:
        return []

    def open(self, planned: PlannedStage, context: Context, saved: Any) -> Stream:
        device = self.device.fixed
        assert device is not None
        # As the worker's `setup`, the transfer waits for its last copies on that worker's thread.
        step = Step(self.name, planned.key, _send, setup=partial(open_transfer, device))
        context.meters.stage(planned.key, self.name, "device")
        pool = pool_for(context, (planned.key, device), [step], [CheckedOptions(concurrency=1)])
        return ParallelMap(context, planned.open_upstream(context, saved), pool, ordered=True, reads_ahead=False)


def _send(batch: Any, transfer: Transfer) -> Any:
    return transfer(batch)
