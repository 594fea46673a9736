"""Moving batches to a device ahead of the consumer."""

import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from aioloader.tensors.choice import resolve_device
from aioloader.tensors.moving import memory_on, move, pin, tensors_in
from aioloader.tensors.sizing import size_of

COPIED_AHEAD = 2

# torch caches freed GPU memory for the stream that allocated it, so each new stream would reserve its own.
_streams: dict[torch.device, "torch.cuda.Stream"] = {}


def to_device(batch: Any, device: str | int | torch.device) -> Any:
    """`batch` with every tensor on `device`, in containers of the same types.

    It looks into mappings, lists, tuples and dataclasses, and calls `.to(device)` on whatever has it.
    `device` is a `torch.device`, a GPU's number, a name such as "cuda:1", or "auto": this rank's GPU, or the CPU.
    """
    target = resolve_device(device)
    if target.type == "cuda":
        with torch.cuda.device(target):  # Pinning makes a CUDA context on the current device.
            batch = pin(batch)
    return move(batch, target)


class CopiesInFlight:
    """Keeps each batch alive until the copy that reads it has finished: torch protects only blocks that it pinned."""

    def __init__(self, limit: int = 2) -> None:
        self._limit = limit
        self._copies: deque[tuple[torch.cuda.Event, object]] = deque()

    def hold(self, event: "torch.cuda.Event", source: object) -> None:
        self._copies.append((event, source))
        self.release(keep=self._limit)

    def release(self, keep: int) -> None:
        """Lets go of finished copies, and waits until no more than `keep` are left."""
        while self._copies and (len(self._copies) > keep or self._copies[0][0].query()):  # type: ignore[no-untyped-call]
            self._copies[0][0].synchronize()
            self._copies.popleft()


class Arriving:
    """A batch on its way to a device. Its copy may be finished, running, or not yet begun."""

    def __init__(self, batch: Any, transfer: "Transfer") -> None:
        self.nbytes = size_of(batch)
        self._batch = batch
        self._transfer = transfer
        self._lock = threading.Lock()
        self._event: torch.cuda.Event | None = None
        self._parts: list[Any] = []
        self._error: BaseException | None = None

    def begin_copy(self) -> None:
        """From any thread, any number of times. A failure is kept for `receive`, which is this batch's turn."""
        with self._lock:
            if self._event is None and self._error is None:
                try:
                    self._batch, self._parts, self._event = self._transfer.copy(self._batch)
                except BaseException as error:
                    self._error = error

    def receive(self) -> Any:
        """The batch on its device. Call it once, on the consumer's thread.

        With CUDA, that thread's current stream waits for the copy, and the thread does not.
        """
        device = self._transfer.device
        try:
            if device.type != "cuda":
                return move(self._batch, device)  # MPS crashes when two threads use it.
            self.begin_copy()
            self._transfer.received(self)
            if self._error is not None:
                raise self._error
        except Exception as error:
            self._error = None  # Its traceback holds this frame, which would make a cycle.
            with suppress(AttributeError, TypeError):  # a frozen exception
                error.add_note(f"raised by the copy of a batch to {device}")
            raise
        assert self._event is not None
        stream = torch.cuda.current_stream(device)
        stream.wait_event(self._event)
        for part in self._parts:
            # The memory belongs to the side stream, which would reuse it while this stream still reads.
            part.record_stream(stream)
        return self._batch


class Transfer:
    """Takes batches to one resolved device. Call it on each batch in turn, and `receive()` each result in that order.

    For CUDA, a call pins what is not pinned yet. The oldest `COPIED_AHEAD` batches that have not been received are
    copied on the device's one side stream; the others wait in pinned memory, so a call never waits for the consumer.
    When a batch is received, the copy that is then due is handed to `submit`. By default that runs it on the spot.
    For any other device, the whole copy happens in `receive()`.

    A batch that is dropped or passed over no longer counts. Leaving the `with` block waits for running copies.
    """

    def __init__(self, device: torch.device, submit: Callable[[Callable[[], None]], object] = operator.call) -> None:
        self.device = device
        self._submit = submit
        self._unreceived: list[weakref.ref[Arriving]] = []
        self._queue_lock = threading.Lock()
        self._in_flight = CopiesInFlight()
        self._copy_lock = threading.Lock()

    def __call__(self, batch: Any) -> Arriving:
        if self.device.type != "cuda":
            return Arriving(batch, self)
        with torch.cuda.device(self.device):
            arriving = Arriving(pin(batch), self)
        with self._queue_lock:
            self._unreceived.append(weakref.ref(arriving))
        self._copy_ahead()
        return arriving

    def received(self, arriving: Arriving) -> None:
        with self._queue_lock:
            if (own := weakref.ref(arriving)) in self._unreceived:
                del self._unreceived[: self._unreceived.index(own) + 1]
            more = bool(self._unreceived)
        if more:
            self._submit(self._copy_ahead)

    def _copy_ahead(self) -> None:
        with self._queue_lock:
            self._unreceived = [each for each in self._unreceived if each() is not None]
            due = self._unreceived[:COPIED_AHEAD]
        for each in due:
            if arriving := each():
                arriving.begin_copy()

    def copy(self, batch: Any) -> tuple[Any, list[Any], "torch.cuda.Event"]:
        """Starts a copy to CUDA. Gives the new batch, the memory that it has there, and the event of its end."""
        device = self.device
        # Listed first, because a custom `.to` may replace the tensors inside the batch.
        sources = list(tensors_in(batch))
        with self._copy_lock, torch.cuda.device(device):
            if device not in _streams:
                _streams.setdefault(device, torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
            stream = _streams[device]
            if any(tensor.is_cuda for tensor in sources):
                # A stage made these on the default stream, which may not have finished them.
                stream.wait_stream(torch.cuda.default_stream(device))
            try:
                with torch.cuda.stream(stream):
                    moved = move(batch, device, non_blocking=True)
            finally:  # Even after a failure, the fields before it are being read.
                self._in_flight.hold(event := stream.record_event(), sources)
        return moved, list(memory_on(device, moved)), event

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._copy_lock:
            self._in_flight.release(keep=0)
