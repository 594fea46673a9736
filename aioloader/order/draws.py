"""Which of several weighted sources each draw goes to. Saved states depend on it."""

from collections.abc import Sequence

import numpy as np

from aioloader.order.permutation import uniform


class Draw:
    """Each draw is a race that a source wins in proportion to its weight. One that has ended does not run,
    which leaves the others' order as it was: so it does not matter when an end is found out."""

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._weights = np.array(weights, np.float64)
        self._seed = seed

    @property
    def running(self) -> bool:
        return bool(self._weights.any())

    def retire(self, source: int) -> None:
        self._weights[source] = 0

    def winners(self, start: int, stop: int) -> list[int]:
        width, running = len(self._weights), np.flatnonzero(self._weights)
        times = -np.log(uniform(self._seed, start * width, stop * width).reshape(-1, width)[:, running])
        found: list[int] = running[np.argmin(times / self._weights[running], axis=1)].tolist()
        return found
