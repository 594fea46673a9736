"""The bound on read-ahead, in bytes."""

import re
from collections.abc import Callable

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)
}


def parse_bytes(option: str, value: object) -> int:
    """A positive size from a number of bytes or from text such as "512MiB"."""
    size = 0.0
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?|)b?", value.strip().lower())):
        size = float(match[1]) * _UNITS[match[2]]
    if not 1 <= size < 2**63:
        raise ValueError(f"{option} must be a positive number of bytes or a size like '512MiB', not {value!r}")
    return int(size)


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
            waiting, self._waiting = self._waiting, {}
            for wake in waiting:
                wake()

    def when_freed(self, wake: Callable[[], None]) -> None:
        """Calls `wake` once, the next time that anything is given back. It must only schedule work."""
        self._waiting[wake] = None
