"""Taking and loading the state of a user's object that has `state_dict` and `load_state_dict`."""

import base64
import copy
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from aioloader.errors import StateError
from aioloader.tensors.codec import dumps, loads

UNSAVED = b""  # in place of a state that could not be taken

# Hugging Face datasets that we have loaded a state into, which they would apply to every later epoch too.
_loaded: "weakref.WeakSet[object]" = weakref.WeakSet()


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_hugging_face(value: object) -> bool:
    """Whether it is an `IterableDataset` of `datasets`, which is slow to import and so is only looked up."""
    return isinstance(value, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def copy_of(data: Any) -> Any:
    """Copying Hugging Face's cache of file systems adds to it, which breaks the copy, so that part is shared."""
    shared = [value for name, value in vars(data).items() if "hffs_cache" in name] if is_hugging_face(data) else []
    return copy.deepcopy(data, {id(value): value for value in shared})


def has_exact_state(value: object) -> bool:
    """It has a state of its own, and loading that state neither loses nor repeats a sample."""
    return is_stateful(value) and not (is_hugging_face(value) and _shuffles(vars(value).get("_ex_iterable")))


def _shuffles(step: Any) -> bool:
    # The rows in a shuffle buffer are not in the state. The other steps that hold rows go back to before them.
    if type(step).__name__ == "BufferShuffledExamplesIterable":
        return True
    inputs = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    return any(map(_shuffles, inputs))


def own_state(value: Any) -> bytes | None:
    """None if it has none. A failure gives `UNSAVED`, because it must not stop a run that never saves."""
    if not has_exact_state(value):
        return None
    with suppress(Exception):
        return dumps(value.state_dict())
    return UNSAVED


def load_own_state(value: Any, state: bytes | None) -> None:
    if not state:
        return
    if not hasattr(value, "load_state_dict"):
        raise StateError(f"the state holds an object's own state, but this {type(value).__name__} cannot load one")
    value.load_state_dict(loads(state))
    if is_hugging_face(value):
        _loaded.add(value)


def load_if_different(value: Any, state: bytes | None) -> None:
    """Some objects take any loaded state for the middle of an epoch, so they are not given one without need."""
    if state and own_state(value) != state:
        load_own_state(value, state)


def forget_loaded_state(value: object) -> None:
    """Undoes `load_own_state` for later epochs. Hugging Face reads a loaded state at an iterator's first `next()`."""
    if is_hugging_face(value) and value in _loaded:
        _loaded.discard(value)
        vars(value)["_starting_state_dict"] = None


def is_iterator(data: object) -> bool:
    return isinstance(data, Iterator | AsyncIterator)


def begin_loading(data: Any, state: bytes | None) -> Callable[[], None]:
    """Loads `state` before `__iter__`, which may read it. Call the result after `__iter__`.

    In an iterable that is its own iterator, that may rewind it, or only then make what holds its position.
    """
    try:
        load_own_state(data, state)
    except Exception:
        if not is_iterator(data):
            raise
        return partial(load_own_state, data, state)
    return partial(load_if_different, data, state if is_iterator(data) else None)


def open_iterator(data: Any, iterate: Callable[[Any], Any], state: bytes | None, iterator_state: bytes | None) -> Any:
    """An iterator that goes on from the own states. Later ones start from the beginning."""
    finish_loading = begin_loading(data, state)
    iterator = iterate(data)
    finish_loading()
    if iterator is not data:
        load_own_state(iterator, iterator_state)
    if not (state and is_hugging_face(data)):
        return iterator
    try:
        first = list(islice(iterator, 1))
    finally:
        forget_loaded_state(data)
    return (sample for part in (first, iterator) for sample in part)


def to_base64(state: bytes | None) -> str | None:
    return base64.b64encode(state).decode() if state else None


def from_base64(text: str | None) -> bytes | None:
    return base64.b64decode(text, validate=True) if text else None
