"""How much time the loader's threads take from the consumer's step, mostly by holding the GIL."""

import threading
import time
from collections.abc import Callable

_WINDOW = 0.05
_COMPUTES = 0.2  # of its time. A step that uses less only waits, and so loses nothing.


class StepMeter:
    """A step has lost at most the time in which it did not run, and at most the CPU time of the loader's threads."""

    def __init__(self) -> None:
        self.seconds = self.lost = 0.0
        self.due = 0.0  # by `perf_counter`
        self._before: tuple[int, tuple[float, ...]] | None = None

    def pause(self) -> None:
        self._before, self.due = None, 0.0

    def read(self, waited: float, loader_cpu: Callable[[], float]) -> None:
        """On the consumer's thread. `waited` is its total time in waiting for batches."""
        now, thread = time.perf_counter(), threading.get_ident()
        clocks = (now - waited, time.process_time(), loader_cpu())
        if self._before is not None and self._before[0] == thread:
            self.add(*(after - before for after, before in zip(clocks, self._before[1], strict=True)))
        self._before, self.due = (thread, clocks), now + _WINDOW

    def add(self, stepping: float, process_cpu: float, loader_cpu: float) -> None:
        self.seconds += stepping
        if (own := process_cpu - loader_cpu) >= _COMPUTES * stepping:
            self.lost += max(0.0, min(stepping - own, loader_cpu))
