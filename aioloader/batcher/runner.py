"""Collating a batch, calling the user's function, and finding the sample that made either fail."""

import contextlib
import copy
import dataclasses
import inspect
import sysconfig
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from aioloader.batcher.requests import Request, Requests
from aioloader.checks import name_for
from aioloader.errors import LoaderError
from aioloader.executors.portals import Portal, Task
from aioloader.executors.stacks import coroutine_stack, thread_stack
from aioloader.observe.meters import Latencies
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.collate import Collator, own_collate
from aioloader.tensors.device import Arriving, DeviceChoice, Transfer


class StrictCollator(Collator):
    """No caller's sample may change what another's becomes, so dtypes that differ split the batch."""

    def _field(self, values: Sequence[Any], path: str) -> Any:
        self._check_equal([(type(value), getattr(value, "dtype", None)) for value in values], path, "type")
        return super()._field(values, path)

    def _sequence(self, values: Sequence[Any], path: str) -> Any:
        """As in torch, it would become a tensor for each position, which `fn` could take for the callers' rows."""
        if type(first := values[0]) is list and first and all(type(item) in (int, float) for item in first):
            what = f"field {path}" if path else "the sample"
            self._fail(
                f"{what} is a list of numbers, which may be one vector or several fields",
                "Submit an array or a tensor for a vector and a tuple for fields, or pass collate= to the Batcher.",
            )
        return super()._sequence(values, path)


def shape_of(sample: Any) -> object:
    """It is equal for samples that `StrictCollator` can put together."""
    kind = type(sample)
    with suppress(Exception):  # `collate` says what is wrong with such a sample.
        if isinstance(sample, _PLAIN) or own_collate(sample):
            return kind
        if isinstance(sample, torch.Tensor | np.ndarray):
            return kind, sample.dtype, sample.shape
        if isinstance(sample, Sequence):
            return kind, *map(shape_of, sample)
        if fields := _fields(sample):
            return kind, frozenset((key, shape_of(value)) for key, value in fields.items())
    return kind


def _halves(requests: list[Request]) -> list[list[Request]]:
    """Equal shapes stay together if they can, for a `collate` of the user's that does not pad."""
    by_shape: dict[object, list[Request]] = {}
    for request in requests:
        by_shape.setdefault(shape_of(request.sample), []).append(request)
    parts = list(by_shape.values()) if len(by_shape) > 1 else [[request] for request in requests]
    middle = len(parts) // 2
    return [[request for part in half for request in part] for half in (parts[:middle], parts[middle:])]


# Splitting a batch's result into one row for each caller. A row is on the CPU and owns its memory.

_PLAIN = (str, bytes, int, float, type(None))


def split(result: Any, count: int) -> list[Any]:
    """Tensors, arrays and lists hold rows; tuples, mappings and dataclasses hold fields.

    The type alone decides. Were lengths to decide, a result's meaning would change with the load.
    """
    if isinstance(result, _PLAIN):
        raise LoaderError(f"the result is {result!r:.40}, which has no rows. Return one row for each sample.")
    return _split(result, count, "result")


def _split(value: Any, count: int, path: str) -> list[Any]:
    if isinstance(value, _PLAIN):
        return [value] * count
    if isinstance(value, torch.Tensor | np.ndarray):
        _check(_row_count(value), count, path)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            # One call, because each call into torch lets go of the GIL and a busy loop is slow to return it.
            return list(torch.ops.aten.unbind_copy(value.detach().cpu()))
        return [_cpu_copy(row) for row in (value.unbind() if isinstance(value, torch.Tensor) else value)]
    # `collate` leaves a column of strings as a tuple, and such a tuple has no field with rows in it.
    if isinstance(value, list) or (type(value) is tuple and value and all(isinstance(v, _PLAIN) for v in value)):
        _check(len(value), count, path, " A list holds rows: return several outputs as a tuple or a dict.")
        return [_cpu_copy(row) for row in value]
    if (fields := _fields(value)) is None:
        raise LoaderError(
            f"{path} is a {type(value).__name__}, which cannot be split into rows. "
            "Return only tensors, arrays and lists, or tuples, dicts and dataclasses of them."
        )
    columns = {key: _split(field, count, f"{path}[{key!r}]") for key, field in fields.items()}
    return [_rebuilt_as(value, {key: column[at] for key, column in columns.items()}) for at in range(count)]


def _row_count(value: Any) -> int | None:
    if not value.ndim:
        return None
    return value.size(0) if isinstance(value, torch.Tensor) else len(value)  # a nested tensor has no len()


def _check(found: int | None, count: int, path: str, hint: str = "") -> None:
    if found != count:
        has = "is a single number" if found is None else f"has length {found}"
        raise LoaderError(f"{path} {has} for a batch of {count}. Return one row for each sample.{hint}")


def _cpu_copy(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if isinstance(value, list):
        return [_cpu_copy(item) for item in value]
    if (fields := _fields(value)) is None:
        return value
    return _rebuilt_as(value, {key: _cpu_copy(field) for key, field in fields.items()})


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return None


def _rebuilt_as(model: Any, fields: dict[Any, Any]) -> Any:
    """`fields` in a container of `model`'s type, or in a plain one if that type cannot be made from them."""
    kind = type(model)
    if kind is dict:
        return fields
    if isinstance(model, tuple):
        with suppress(TypeError):
            row = getattr(kind, "_make", kind)(fields.values())
            if len(row) == len(fields):
                return row
        return tuple(fields.values())
    if isinstance(model, Mapping):
        # Not a copy, which could keep the whole batch in an attribute or share an inner dict between rows.
        with suppress(Exception):
            row = kind(**fields) if dataclasses.is_dataclass(model) else kind(fields)
            if len(row) == len(fields) and all(row[key] is field for key, field in fields.items()):
                return row
        return fields
    # Not the constructor: `__post_init__` checks are written for a batch.
    row = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(row, name, value)
    return row


# Collating a batch, calling the user's function, and finding the sample that made either fail.

_LOOP_CHECK = 0.1  # a loop that is closed under a task tells nobody
# Free-threaded Python leaves an object to be freed by the thread that made it, which must run to do so.
_IDLE_WAKE = 0.5 if sysconfig.get_config_var("Py_GIL_DISABLED") else None


@dataclass(eq=False)
class Call:
    """A call into the user's code, which may never return."""

    what: str
    thread: int = field(default_factory=threading.get_ident)
    started: float = field(default_factory=time.monotonic)
    awaited: object = None
    warnings: int = 0

    def stack(self) -> str:
        return coroutine_stack(self.awaited) or thread_stack(self.thread)


@dataclass
class _Batch:
    requests: list[Request]
    inputs: Any = None
    error: BaseException | None = None


class Runner:
    """`collate_batches` and `run` each take a thread, and end when `requests` is closed and drained."""

    def __init__(
        self,
        requests: Requests,
        fn: Callable[[Any], Any],
        collate: Callable[[list[Any]], Any] | None,
        device: DeviceChoice,
    ) -> None:
        self.calls: dict[int, Call] = {}  # by thread
        self.abandoned = False
        self.sizes: Counter[int] = Counter()  # of the batches that `fn` got
        self.waits = Latencies()
        self._requests = requests
        self._fn = fn
        self._name = name_for(fn, None)
        self._device = device
        self._stacks = collate is None
        self._collate = StrictCollator(None).batch if collate is None else collate
        self._transfer: Transfer | None = None
        self._collating = threading.Lock()  # retries collate on the other thread, and tokenizers are not thread-safe
        self._ready: SimpleQueue[_Batch | None] = SimpleQueue()

    def choose_device(self) -> int:
        """On the first caller's thread, before `collate_batches` and `run`. Returns the GPU for their threads."""
        gpu = self._device.fix()
        if (device := self._device.fixed) is not None:
            self._transfer = Transfer(device)
            if device.type == "cuda" and self._stacks:
                self._collate = StrictCollator(BufferPool(0, pinned=True)).batch
        return gpu

    def collate_batches(self) -> None:
        while requests := self._requests.take():
            self._ready.put(self._prepare(requests))
            del requests  # or an idle batcher would keep its last samples and rows alive
        self._ready.put(None)

    def run(self) -> None:
        with self._transfer or contextlib.nullcontext():
            while batch := self._next():
                now = time.monotonic()
                for waited in [now - request.arrived for request in batch.requests]:
                    self.waits.add(waited)
                self._serve(batch)
                del batch
                self._requests.batch_done()

    def _next(self) -> _Batch | None:
        while True:
            with contextlib.suppress(Empty):
                return self._ready.get(timeout=_IDLE_WAKE)

    def _prepare(self, requests: list[Request]) -> _Batch:
        try:
            with self._collating, self._calling("collate", requests):
                inputs = self._collate([request.sample for request in requests])
                return _Batch(requests, inputs if self._transfer is None else self._transfer(inputs))
        except BaseException as error:
            return _Batch(requests, error=_deliverable(error, "collate"))

    def _serve(self, batch: _Batch) -> None:
        """A batch that fails is tried in halves: only a sample that fails alone is known to be at fault."""
        if batch.error is None:
            batch.error = self._attempt(batch)
        if (error := batch.error) is None:
            return
        requests, batch.inputs, batch.error = batch.requests, None, None
        if len(requests) == 1:
            self._requests.fail(requests, [error].pop)
            return
        del error  # Its frames hold the batch's memory, and the failure may have been a lack of that.
        for half in _halves(requests):
            if waiting := self._requests.still_open(half):
                self._serve(self._prepare(waiting))

    def _attempt(self, batch: _Batch) -> BaseException | None:
        if not (waiting := self._requests.still_open(batch.requests)):
            return None
        self.sizes[len(batch.requests)] += 1
        with self._calling(self._name, batch.requests) as call:
            try:
                inputs = batch.inputs.receive() if isinstance(batch.inputs, Arriving) else batch.inputs
                with torch.inference_mode():
                    result = self._fn(inputs)
                if inspect.isawaitable(result):
                    call.awaited = result
                    result = self._await(result, waiting[0].portal)
            except BaseException as error:
                return _deliverable(error, self._name)
            self._deliver(batch.requests, result)
        return None

    def _deliver(self, requests: list[Request], result: Any) -> None:
        try:
            rows = split(result, len(requests))
        except BaseException as error:
            # No halving: at some smaller size a wrong length could match by chance, and mix up the callers' rows.
            problem = f"cannot give each caller its row of what {self._name} returned: {error}"
            self._requests.fail(requests, lambda: LoaderError(problem))
        else:
            self._requests.answer(requests, rows)

    def _await(self, awaitable: Awaitable[Any], portal: Portal) -> Any:
        ended: Future[BaseException | None] = Future()
        results: list[Any] = []
        tasks: list[Task] = []

        async def work() -> None:
            results.append(await awaitable)

        def exited(error: BaseException | None) -> None:
            if inspect.iscoroutine(awaitable):
                awaitable.close()  # It may have been cancelled before it began.
            ended.set_result(error)

        reachable = portal.call(lambda: tasks.append(portal.spawn(work, exited)))
        while reachable and not self.abandoned:
            if wait([ended], _LOOP_CHECK).done:
                if (error := ended.result()) is not None:
                    raise error
                return results.pop()
            reachable = portal.call(lambda: None)
        if not portal.call(lambda: tasks[0].cancel()) and not tasks and inspect.iscoroutine(awaitable):
            awaitable.close()
        raise LoaderError(f"the event loop that ran {self._name} was closed")

    @contextlib.contextmanager
    def _calling(self, name: str, requests: list[Request]) -> Iterator[Call]:
        call = Call(f"{name}, on a batch of {len(requests)}")
        self.calls[call.thread] = call
        try:
            yield call
        finally:
            del self.calls[call.thread]


def _deliverable(error: BaseException, name: str) -> BaseException:
    """Raised in a caller as they are, these would end its loop, or pass for its own cancellation or end."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        cause, error = error, RuntimeError(f"{name} raised {error!r}")
        error.__cause__ = cause
    note = f"raised in a Batcher by {name}, with this sample alone in its batch"
    with contextlib.suppress(AttributeError, TypeError):  # a frozen exception
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    return error
