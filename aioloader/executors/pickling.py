"""Pickling between a loader and its own workers: the user's code on the way out, failures on the way back."""

import dataclasses
import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import torch

from aioloader.errors import LoaderError
from aioloader.executors.generators import is_generator
from aioloader.executors.job import Failure
from aioloader.executors.stacks import raised_at

# In the parent: the classes that were sent, by id. In a worker: the parent's id of each that it received.
_sent: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
received: dict[type, int] = {}
received_generators = False  # in a worker: whether anything that it was sent holds a random generator


def sent_class(token: int) -> type:
    return _sent[token]


def _with_filename(rebuild: Callable[..., types.CodeType], arguments: Any, filename: str) -> types.CodeType:
    return rebuild(*arguments).replace(co_filename=filename)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, reducers: Mapping[type, Callable[[Any], Any]], **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self._classes: list[type] = []
        self._reducers = reducers
        self._met_generator = False

    def pack(self, value: object) -> None:
        """In the form that `unpack` reads."""
        self.dump(value)
        _sent.update({id(each): each for each in self._classes})
        self.dump(([(each, id(each)) for each in self._classes], self._met_generator))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, without which a worker's stack shows no lines.
            return _with_filename, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        if reducer := self._reducers.get(type(value)):
            return reducer(value)
        self._met_generator |= is_generator(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self._classes.append(value)
        return reduced


def pack(value: object, reducers: Mapping[type, Callable[[Any], Any]] | None = None) -> bytes:
    """Pickles anything that cloudpickle can: lambdas, closures, and a notebook's or a script's classes."""
    file = io.BytesIO()
    CodePickler(file, reducers or {}).pack(value)
    return file.getvalue()


def _tensor(array: Any, dtype: torch.dtype | None, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is None else tensor.view(dtype).view(shape)


def is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    return tensor.is_cpu and tensor.layout is torch.strided and not special


def by_elements(tensor: torch.Tensor) -> Any:
    """torch's own way is slow, pickles all that a view is part of, and cannot load some dtypes."""
    if not is_plain(tensor):
        return NotImplemented
    if not tensor.numel():
        return functools.partial(torch.empty, dtype=tensor.dtype, device="cpu"), (tuple(tensor.shape),)
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if tensor.permute(order).is_contiguous():  # channels_last, say, which is worth keeping
            return _permuted, (tensor.permute(order), [order.index(axis) for axis in range(tensor.ndim)])
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    try:
        return _tensor, (tensor.numpy(), None, ())
    except TypeError:  # NumPy has no such dtype
        return _tensor, (tensor.view(-1).view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))


def _permuted(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return tensor.permute(axes)


def pack_samples(value: object) -> bytes:
    return pack(value, {torch.Tensor: by_elements})


def pack_by_name(pickled: bytes) -> bytes:
    """An ordinary pickle, in the form that `unpack` reads."""
    return pickled + pickle.dumps(([], False))


class ByValue:
    """Pickles as its value would with `pack`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return unpack, (pack(self._value),)


def unpack(data: bytes) -> Any:
    return unpack_with(pickle.Unpickler(io.BytesIO(data)))


def unpack_with(unpickler: pickle.Unpickler) -> Any:
    global received_generators
    value, (classes, met_generator) = unpickler.load(), unpickler.load()
    received.update(classes)
    received_generators |= met_generator
    return value


def unsendable(name: str, value: object, error: Exception, to: str = "to a worker process") -> LoaderError:
    """An error that names the part of `value` that cannot be pickled."""
    seen = {id(value)}
    while part := next((each for each in _parts(name, value) if id(each[1]) not in seen and _fails(each[1])), None):
        name, value = part
        seen.add(id(value))
    return LoaderError(
        f"{name} (a {type(value).__name__}) cannot be sent {to}: {error}. Make it inside the worker: "
        "at first use, in setup= or in worker_init_fn."
    )


def unreturnable(name: str, value: object) -> LoaderError | None:
    """In a worker: the error to send in the place of `value`, if that cannot be pickled."""
    try:
        pack(value)
    except Exception as error:
        return unsendable(name, value, error, "back from a worker process")
    return None


def unsendable_among(parts: Mapping[str, object], error: Exception) -> LoaderError:
    name = next((name for name, value in parts.items() if _fails(value)), next(iter(parts)))
    return unsendable(name, parts[name], error)


def _fails(value: object) -> bool:
    try:
        pack(value)
    except Exception:
        return True
    return False


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.MethodType):
        yield type(value.__self__).__name__, value.__self__
    elif isinstance(value, types.FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"the variable {variable}", cell.cell_contents
        for variable in value.__globals__.keys() & set(value.__code__.co_names):
            yield f"the global {variable}", value.__globals__[variable]
        yield f"{name}.__defaults__", value.__defaults__
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{part}", getattr(value, part)) for part in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
    else:
        slots = getattr(type(value), "__slots__", ())
        for attribute in (*getattr(value, "__dict__", ()), *([slots] if isinstance(slots, str) else slots)):
            if attribute not in ("__dict__", "__weakref__"):
                yield f"{name}.{attribute}", getattr(value, attribute, None)
        if not isinstance(value, type):
            yield type(value).__name__, type(value)


class _PicklableError:
    """Pickles as the exception that it holds, even one whose constructor does not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        state = {key: item for key, item in vars(error).items() if not _fails(item)}
        return _rebuild_error, (type(error), (str(error),) if _fails(error.args) else error.args, state)


def _rebuild_error(kind: type[BaseException], arguments: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(state)
    return error


def portable_error(error: BaseException) -> Any:
    """Something that unpickles as `error`, with its traceback as a note."""
    for raised, title in ((error, "worker's traceback"), (error.__cause__, f"caused by {error.__cause__!r}")):
        if raised is not None and raised.__traceback__ is not None:
            error.add_note(f"{title}:\n{raised_at(raised).rstrip()}")
    error.__traceback__ = None
    with suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return LoaderError(f"{type(error).__name__}: {error}") if _fails(type(error)) else _PicklableError(error)


def portable(result: Any) -> Any:
    return dataclasses.replace(result, error=portable_error(result.error)) if type(result) is Failure else result
