"""The time limits on a worker's start."""

import os
from collections.abc import Callable

from aioloader.errors import WorkerDied

LOOK_EVERY = 0.25
_VARIABLE = "AIOLOADER_START_TIMEOUT"
_WITH_USER_CODE = 1800.0  # Imports, `setup` and `worker_init_fn` may download and load a model.
_BARE_FORK = 30.0  # Until it says hello a fork has nothing to do, so silence means a deadlock.


class StartTimer:
    """Counts only the time spent waiting, so that a job which is suspended and continued is not late."""

    def __init__(self, *, bare_fork: bool = False) -> None:
        text = os.environ.get(_VARIABLE)
        try:
            self.limit = float(text) if text else _BARE_FORK if bare_fork else _WITH_USER_CODE
        except ValueError:
            self.limit = 0.0
        if not self.limit > 0:
            raise ValueError(f"{_VARIABLE} must be a positive number of seconds or 'inf', not {text!r}")

    def wait(self, poll: Callable[[float], object], every: float = LOOK_EVERY) -> bool:
        """Calls `poll` with a timeout until it returns something true. False if the limit comes first."""
        left = self.limit
        while left > 0:
            if poll(min(left, every)):
                return True
            left -= every
        return False

    def error(self, cause: str, stack: str = "") -> WorkerDied:
        where = f" It was at:\n{stack.rstrip()}" if stack else ""
        return WorkerDied(
            f"a worker process did not start within {self.limit:g} seconds, and was killed: {cause}. "
            f"If it only needs longer, set the environment variable {_VARIABLE} to more seconds.{where}",
            None,
            stack,
        )
