"""Which objects can be resumed through their own `state_dict` and `load_state_dict`."""

import sys
from typing import Any


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def is_hugging_face(value: object) -> bool:
    """Whether it is an `IterableDataset` of `datasets`, which is slow to import and so is only looked up."""
    return isinstance(value, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def has_exact_state(value: object) -> bool:
    """It has a state of its own, and loading that state neither loses nor repeats a sample."""
    return is_stateful(value) and not (is_hugging_face(value) and _shuffles(vars(value).get("_ex_iterable")))


def _shuffles(step: Any) -> bool:
    # The rows in a shuffle buffer are not in the state. The other steps that hold rows go back to before them.
    if type(step).__name__ == "BufferShuffledExamplesIterable":
        return True
    inputs = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    return any(map(_shuffles, inputs))


def forget_loaded_state(value: object) -> None:
    """Makes the next `iter(value)` start from the beginning, after `value.load_state_dict(...)`.

    A Hugging Face dataset applies a loaded state to every later iteration, and reads it only at an iteration's
    first `next()`. So call this at any time after that `next()`, and before the next epoch's. It does nothing
    to other objects.
    """
    if is_hugging_face(value):
        vars(value)["_starting_state_dict"] = None
