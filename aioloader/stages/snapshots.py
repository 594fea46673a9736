"""Resuming a user's iterable through its own `state_dict` and `load_state_dict`."""

import base64
import threading
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from aioloader.executors.crew import log
from aioloader.order.cursors import Positions
from aioloader.tensors.codec import dumps, loads

_CHEAP = 200e-6  # seconds for each sample that its state may always cost
_SHARE = 0.1  # beyond that, of the time


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class Snapshots:
    """The iterable is read ahead, so its state is taken after each sample, and kept until a later one is delivered.

    A state that is slow to take is taken less often; a resume then replays the few samples since.
    """

    def __init__(self, saved: Any) -> None:
        self._saved = saved[-1] if saved and isinstance(saved[-1], dict) else None
        self.start: int = self._saved["at"] if self._saved else 0  # where the iterable stands once it is restored
        self.taken: deque[tuple[int, bytes]] = deque()
        self.owner: Any = None
        self.previous: threading.Thread | None = None  # that read the same object, and may be in its last call
        self._first: str | None = self._saved["first"] if self._saved else None  # its state at the epoch's start
        self._credit = 0.1
        self._clock = perf_counter()
        if self._saved:
            self.taken.append((self.start, base64.b64decode(self._saved["own"])))

    def attach(self, candidate: object) -> None:
        """Called with the iterable before it is iterated, and then with its iterator."""
        if self.owner is None and _is_stateful(candidate):
            self.owner = candidate
            if self.previous is not None:
                self.previous.join()
            if self._saved:
                self.owner.load_state_dict(loads(self.taken[0][1]))
            else:
                self.take(0)
                self._first = _text(self.taken[0][1]) if self.taken else None

    def dump(self) -> dict[str, Any]:
        return {"at": self.taken[0][0], "own": _text(self.taken[0][1]), "first": self._first}

    def take(self, position: int) -> None:
        started = perf_counter()
        self._credit = min(0.1, self._credit + _CHEAP + _SHARE * (started - self._clock))
        if self._credit > 0:
            state = self.owner.state_dict()
            try:
                self.taken.append((position, dumps(state)))
            except TypeError as error:
                log.warning("the source's state_dict() cannot be saved, so a resume will replay it: %s", error)
                self.owner = None
        self._clock = perf_counter()
        self._credit -= self._clock - started


class SnapshotPositions(Positions):
    """A dump is the ledger's, and then the latest snapshot at or before its low end."""

    def __init__(self, saved: Any) -> None:
        super().__init__(ledger_in(saved))
        self.snapshots = Snapshots(saved)

    def settle(self, keys: Sequence[int]) -> None:
        self.ledger.add(keys)
        taken = self.snapshots.taken
        while len(taken) > 1 and taken[1][0] <= self.ledger.low:
            taken.popleft()

    def dump(self) -> Any:
        finished, taken = self.ledger.dump(), self.snapshots.taken
        return [*(finished or [0]), self.snapshots.dump()] if taken and taken[0][0] <= self.ledger.low else finished


def earliest(dumps: Sequence[Any]) -> Any:
    """Of several ranks' dumps on one stream, where to start so as to miss nothing that any has left."""
    if all(dumps):
        return min(dumps, key=lambda dump: dump[0], default=None)
    first = next((dump[-1]["first"] for dump in dumps if dump and isinstance(dump[-1], dict)), None)
    return first and [0, {"at": 0, "own": first, "first": first}]


def ledger_in(saved: Any) -> list[int] | None:
    return [each for each in saved if not isinstance(each, dict)] if saved else None
