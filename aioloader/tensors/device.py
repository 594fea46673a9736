"""Moving batches to a device ahead of the consumer."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import torch

from aioloader.tensors.choice import resolve_device as resolve_device
from aioloader.tensors.sizing import attributes, size_of


def to_device(batch: Any, device: str | int | torch.device) -> Any:
    """`batch` with every tensor on `device`, in containers of the same types.

    It looks into mappings, lists, tuples and dataclasses, and calls `.to(device)` on whatever has it.
    """
    target = resolve_device(device)
    return _move(batch, target, lambda tensor: tensor.to(target))


def _move(value: Any, device: torch.device, send: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return send(value)
    if callable(getattr(type(value), "to", None)):
        moved = value.to(device)
        return value if moved is None else moved
    if isinstance(value, Mapping):
        fields = {key: _move(item, device, send) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return fields
        clone = copy.copy(value)
        clone.update(fields)
        return clone
    if isinstance(value, list | tuple):
        items = [_move(item, device, send) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(twin):
            if hasattr(twin, field.name):
                object.__setattr__(twin, field.name, _move(getattr(twin, field.name), device, send))
        return twin
    return value


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor that `value` holds, in containers or in attributes."""
    seen = set() if seen is None else seen
    if isinstance(value, str | bytes | int | float | type) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        inside = list(value.values())
    elif isinstance(value, list | tuple | set | deque):
        inside = list(value)
    else:
        inside = [] if type(value).__module__ == "builtins" else list(attributes(value))
    for item in inside:
        yield from tensors_in(item, seen)


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class CopiesInFlight:
    """Keeps each host batch alive, and so out of the pool, until the copy that reads it has finished."""

    def __init__(self, limit: int = 2) -> None:
        self._limit = limit
        self._copies: deque[tuple[Event, object]] = deque()

    def hold(self, event: Event, source: object) -> None:
        self._copies.append((event, source))
        self.release(keep=self._limit)

    def release(self, keep: int) -> None:
        """Lets go of finished copies, and waits until no more than `keep` are left."""
        while self._copies and (len(self._copies) > keep or self._copies[0][0].query()):
            self._copies[0][0].synchronize()
            self._copies.popleft()


class Arriving:
    """A batch whose copy to a GPU may still be running."""

    def __init__(self, batch: Any, event: "torch.cuda.Event", device: torch.device) -> None:
        self._batch = batch
        self._event = event
        self._device = device
        self._tensors = [tensor for tensor in tensors_in(batch) if tensor.device == device]

    @property
    def nbytes(self) -> int:
        return size_of(self._batch)

    def receive(self) -> Any:
        """Call on the consumer's thread: its current stream waits for the copy, and the thread does not."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._event)
        for tensor in self._tensors:
            # The memory belongs to the side stream, which would reuse it while this stream still reads.
            if tensor.layout is torch.strided:
                tensor.record_stream(stream)
        return self._batch


class Transfer:
    """Copies batches to one device, one call at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._in_flight = CopiesInFlight()

    def __call__(self, batch: Any) -> Any:
        if self._device.type != "cuda":
            return _move(batch, self._device, lambda tensor: tensor.to(self._device))
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        # Listed first, because a custom `.to` may replace the tensors inside the batch.
        sources = list(tensors_in(batch))
        if any(tensor.is_cuda for tensor in sources):
            # A stage made these on the default stream, which may not have finished them.
            self._stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = _move(batch, self._device, lambda tensor: tensor.to(self._device, non_blocking=True))
            event = self._stream.record_event()
        self._in_flight.hold(event, sources)
        return Arriving(moved, event, self._device)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *_: object) -> None:
        self._in_flight.release(keep=0)
