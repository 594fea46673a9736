"""Devices: which one a name means, and the copies to it."""

import copy
import dataclasses
import functools
import operator
import os
import threading
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch

from aioloader.errors import LoaderError, log
from aioloader.tensors.samples import attributes, size_of

# Which device a name means. Nothing here initialises CUDA: a trainer may still fork, or pick its GPU later.


def current_gpu() -> int:
    """The calling thread's current CUDA device. `set_device` initialises CUDA, so until then it is 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]


class DeviceChoice:
    """A `device=` option. Its name is checked at once, and `resolve` says what it means when the work starts."""

    def __init__(self, name: str | int | torch.device | None) -> None:
        self.name = name
        self.fixed: torch.device | None = None  # by `fix`
        self._made_on = current_gpu()
        if name is not None and name != "auto":
            _existing(name, ask_driver=False)

    def resolve(self) -> torch.device | None:
        return None if self.name is None else resolve_device(self.name, self._current())

    def fix(self) -> int:
        """On the consumer's thread, as work starts: sets `fixed`, and returns the GPU for our threads."""
        device = self.fixed = self.resolve()
        return device.index if device is not None and device.type == "cuda" else self._current()

    def _current(self) -> int:
        # Every new thread starts on GPU 0, so 0 is no sign that anybody chose it.
        return current_gpu() or self._made_on


def resolve_device(device: str | int | torch.device, current: int = 0) -> torch.device:
    """The device that a name means on this thread, with its index. Raises if there is no such device."""
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        local = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
        # A launcher may show each rank one GPU only, hence the remainder.
        device = current or current_gpu() or int(local) % torch.cuda.device_count()
    found = _existing(device, ask_driver=True)
    return torch.device("cuda", current or current_gpu()) if found == torch.device("cuda") else found


def _existing(device: str | int | torch.device, *, ask_driver: bool) -> torch.device:
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {device!r}: use 'cuda', 'cuda:1', 'mps', 'cpu' or 'auto'") from None
    if found.type in ("cpu", "meta"):
        return found
    backend = getattr(torch, found.type, None)
    checker = torch.backends.mps if found.type == "mps" else backend  # torch 2.4 has no `torch.mps.is_available`.
    # `cuda.is_available` starts the driver, which a forked child then cannot use. `device_count` does not.
    usable = (found.type == "cuda" and not ask_driver) or (checker and checker.is_available())
    count = backend.device_count() if backend and usable else 0
    if (found.index or 0) >= count:
        raise LoaderError(
            f"device {str(found)!r} is not available: torch {torch.__version__} sees {count} "
            f"{found.type.upper()} devices here; use device='auto' to fall back to the CPU"
        )
    return found


# Finding, pinning and moving the tensors of a nested batch.

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_NARROWER_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def move(value: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        if device.type == "mps" and value.dtype in _NARROWER_ON_MPS:
            value = value.to(_narrower(value.dtype))
        return value.to(device, non_blocking=non_blocking)
    if _has_method(value, "to"):
        moved = value.to(device)
        return value if moved is None else moved
    return _map_fields(value, functools.partial(move, device=device, non_blocking=non_blocking))


@functools.cache  # so that it warns once
def _narrower(dtype: torch.dtype) -> torch.dtype:
    log.warning(
        "MPS has no %s, so such tensors (Python's floats collate to torch.float64) arrive as %s. "
        "Convert them in your own function to silence this",
        dtype,
        _NARROWER_ON_MPS[dtype],
    )
    return _NARROWER_ON_MPS[dtype]


def pin(value: Any) -> Any:
    """`value` with its CPU tensors in pinned memory. Those that are there already are not copied."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return _pin_tensor(value) if value.is_cpu else value
    if _has_method(value, "pin_memory"):
        # It would raise for a tensor that is on a GPU already.
        pinned = value.pin_memory() if all(tensor.is_cpu for tensor in tensors_in(value)) else None
        return value if pinned is None else pinned
    if _has_method(value, "to") and not (isinstance(value, UserDict) or _is_dataclass(value)):
        return value  # It is not known how to rebuild it.
    return _map_fields(value, pin)


def _pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    # torch cannot pin every layout, and pinned memory can run out. The copy is then slower, but still right.
    with suppress(RuntimeError):
        if tensor.is_pinned():
            return tensor
        if type(tensor) is torch.Tensor and _is_plain(tensor):
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory` refuses expanded tensors.
        if type(pinned := tensor.pin_memory()) is type(tensor):
            return pinned
    return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Ordinary tensors that view all the memory of `tensor`. `record_stream` takes no other kind."""
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps others, as a jagged tensor does
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each)]
    if _is_plain(tensor):
        return [tensor]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    parts = [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())]
    if tensor.is_quantized and tensor.qscheme() is not torch.per_tensor_affine:
        parts += [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    return parts


def _has_method(value: Any, name: str) -> bool:
    return callable(getattr(type(value), name, None))


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _map_fields(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type, with `change` applied to what it holds. Anything else is left as it is."""
    if isinstance(value, Mapping):
        fields = {key: change(item) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return fields
        clone = copy.copy(value)
        clone.update(fields)
        return clone
    if isinstance(value, list | tuple):
        items = [change(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_dataclass(value):
        twin = copy.copy(value)
        for field in dataclasses.fields(twin):
            if hasattr(twin, field.name):
                object.__setattr__(twin, field.name, change(getattr(twin, field.name)))
        return twin
    return value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Every tensor that `value` holds, in containers or in attributes."""
    return (each for each in _objects_in(value, set()) if isinstance(each, torch.Tensor))


def memory_on(device: torch.device, value: Any) -> Iterator[Any]:
    """What in `value` has memory on `device`, and a `record_stream` for it. A graph may have more than its tensors."""
    for each in _objects_in(value, set()):
        if isinstance(each, torch.Tensor):
            yield from (part for part in (dense_parts(each) if each.device == device else ()) if part.device == device)
        elif _has_method(each, "record_stream"):
            own = getattr(each, "device", None)
            places = [own] if isinstance(own, torch.device) else [tensor.device for tensor in tensors_in(each)]
            if device in places or not places:
                yield each


def _objects_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | type) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, Mapping):
        inside = list(value.values())
    elif isinstance(value, list | tuple | set | deque):
        inside = list(value)
    else:
        opaque = isinstance(value, torch.Tensor) or type(value).__module__ == "builtins"
        inside = [] if opaque else list(attributes(value))
    for item in inside:
        yield from _objects_in(item, seen)


# Moving batches to a device ahead of the consumer.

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
