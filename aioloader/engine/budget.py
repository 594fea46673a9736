"""The bound on read-ahead, in bytes."""

from collections.abc import Callable
from itertools import islice

_WOKEN = 8  # at a time, those first that have waited longest. Hundreds of lanes may wait for room that suits one.


class Budget:
    """`used` is the sum of what every holder last reported. Only the engine's thread touches it."""

    def __init__(self, limit: int, on_peak: Callable[[int], None]) -> None:
        self.limit = limit
        self.used = 0
        self._peak = 0
        self._on_peak = on_peak
        self._held: dict[object, int] = {}
        self._waiting: dict[Callable[[], None], None] = {}

    @property
    def room(self) -> int:
        return max(0, self.limit - self.used)

    def report(self, holder: object, nbytes: int) -> None:
        change = nbytes - self._held.pop(holder, 0)
        if nbytes:
            self._held[holder] = nbytes
        self.used += change
        if self.used > self._peak:
            self._peak = self.used
            self._on_peak(self.used)
        elif change < 0 and self._waiting:
            for wake in list(islice(self._waiting, _WOKEN)):
                del self._waiting[wake]
                wake()

    def when_freed(self, wake: Callable[[], None]) -> None:
        """Calls `wake` once, when it is its turn and something is given back. It must only schedule work."""
        self._waiting[wake] = None
