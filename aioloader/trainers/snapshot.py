"""A loader's state as it is now, for a checkpoint that may come later."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aioloader.errors import StateError
from aioloader.loader import Loader

Snapshot = Callable[[], dict[str, str]]


def snapshot(loader: Any) -> Snapshot:
    """Most never go into a checkpoint, so a state that cannot be saved must not stop the run yet."""
    try:
        return loader.state_dict().copy if isinstance(loader, Loader) else loader._snapshot()
    except StateError as error:
        return partial(_raise, error)


def _raise(error: StateError) -> dict[str, str]:
    raise error
