"""`Batcher`: many callers' single samples become one call of a model."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import anyio
import torch

from aioloader.batching.requests import Request, Requests
from aioloader.batching.runner import Runner
from aioloader.batching.supervisor import Supervisor
from aioloader.checks import function, seconds, whole
from aioloader.closing import Closing
from aioloader.executors.portals import portal_to, running_loop, until_done
from aioloader.tensors.choice import DeviceChoice


class Batcher(Closing):
    """Gathers concurrent `submit` calls into batches for `fn`, and gives each caller its own row of the result.

    A batch starts when it has `max_size` samples, or when the oldest has waited `max_wait` seconds and `fn` is
    free. `collate` makes it from a list of samples, and it is copied to `device`. A sync `fn` runs in a thread
    under `torch.inference_mode`, an async one on the callers' loop; either gets one batch at a time.
    At most `max_queue` samples wait for a batch.

    By default arrays and tensors are stacked, a tuple or dict is collated field by field, and a list of numbers is
    refused; `collate=list` gives `fn` the samples as they are. A tensor, array or list that `fn` returns has one
    entry for each sample, so return several outputs as a tuple or a dict.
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
        runner = Runner(
            self._requests,
            function("fn", fn),
            None if collate is None else function("collate", collate),
            DeviceChoice(device),
        )
        self._supervisor = Supervisor(self._requests, runner)
        weakref.finalize(self, self._supervisor.dropped).atexit = False

    async def submit(self, sample: Any) -> Any:
        """This sample's row of `fn(batch)`, on the CPU, or the error that the sample causes when it is alone.

        Raises `Overloaded` at once if the queue is full. Cancelling withdraws the sample and disturbs nobody.
        """
        request = Request(sample, portal_to(running_loop()))
        try:
            self._requests.add(request)
            self._supervisor.start()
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

    async def aclose(self) -> None:
        """Takes no more samples and finishes those that it has.

        If one call takes five more seconds, or this is cancelled, the callers that are left get a `LoaderError`.
        """
        running, ended = self._supervisor.drain(), self._supervisor.thread.ended
        try:
            if running:
                await until_done(ended)
        finally:
            self._supervisor.abandon()
            if running:
                with anyio.CancelScope(shield=True):
                    await until_done(ended)
            self._supervisor.thread.join()

    def close(self) -> None:
        """Fails every waiting caller at once, since finishing their samples could need the loop that this blocks."""
        self._supervisor.abandon()
        self._supervisor.thread.join()
