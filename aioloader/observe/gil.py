"""Finding out whether a stage's other workers hold the GIL."""

import sys
import time

_NAP = 0.0005
_COMPUTES = 0.0005  # CPU seconds in one job, below which its function only waits
_EARLY_PROBES = 32

if sys.platform == "linux":
    import resource

    def _blocks() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

else:

    def _blocks() -> int:
        return 0


class GilProbe:
    """A worker naps between two jobs, and counts how often its thread blocks.

    The nap is once. Any more is a wait for the GIL: waiting for a core is not blocking, so a busy machine
    does not add to the count, as it would to any time. Only Linux counts this for each thread.
    """

    def __init__(self) -> None:
        self._next = 0.0
        self._count = 0

    def due(self, now: float, cpu: float) -> bool:
        if now < self._next or cpu < _COMPUTES:
            return False
        self._count += 1
        self._next = now + (0.05 if self._count < _EARLY_PROBES else 0.5)
        return True

    def taken(self) -> bool | None:
        """None where the system does not say."""
        if not (before := _blocks()):
            return None
        started = time.perf_counter()
        time.sleep(_NAP)
        # Code that is about to release the GIL anyway keeps a thread waiting only briefly.
        return _blocks() - before > 1 and time.perf_counter() - started > 3 * _NAP
