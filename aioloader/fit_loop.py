"""What a loader can tell when Lightning's fit loop calls it.

Lightning loads a state into any loader that can take one, but counts an epoch's batches by itself. It never reads a
sized epoch to its end, reads any other one batch ahead, and gives rank 0's state to every rank. It passes the loader
nothing else, so its loop is looked up among the callers.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

USE_THE_CALLBACK = "For an exact resume, pass Trainer(callbacks=[aioloader.lightning.ResumeLoader()])"

_guiding = ContextVar("guiding", default=False)


class GuidedState(dict[str, str]):
    """What `ResumeLoader` has Lightning pass to `load_state_dict`, since no hook is given the loader in time."""

    def __init__(self, state: dict[str, str], load: Callable[[Any], None]) -> None:
        super().__init__(state)
        self._load = load

    def load_into(self, loader: Any) -> None:
        token = _guiding.set(True)
        try:
            self._load(loader)
        finally:
            _guiding.reset(token)


def _caller(function: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame


def calling_loop(method: str) -> Any:
    """The fit loop, if that method of it is among the callers."""
    owner = frame.f_locals.get("self") if (frame := _caller(method)) else None
    return owner if hasattr(owner, "epoch_loop") else None


def is_probing() -> bool:
    """Lightning begins an iteration only to see that it can, and drops it."""
    return _caller("_check_dataloader_iterable") is not None


def has_state(loop: Any) -> bool:
    return bool(loop.restarting and getattr(loop, "_combined_loader_states_to_load", None))


def restoring_loop() -> Any:
    """The fit loop, if that is loading a state without the callback."""
    return None if _guiding.get() else calling_loop("_load_combined_loader_states")


def has_callback(loop: Any) -> bool:
    return any(getattr(callback, "guides_loaders", False) for callback in loop.trainer.callbacks)
