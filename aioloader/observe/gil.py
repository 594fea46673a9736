"""Finding out whether a stage's workers hold the GIL. Only Linux has the counters for it."""

import contextlib
import ctypes
import sys
import threading
import time

_NAP = 0.0005
_COMPUTES = 0.0005  # CPU seconds in one job, below which its function only waits
_EARLY_PROBES = 32


class GilProbe:
    """Now and then a worker naps twice between two jobs, to see whether the others need the GIL and keep it.

    In the first nap it keeps the GIL: workers that compute outside it go on, and the rest stand still. In the
    second it lets go, and counts how often its thread blocks. The nap is once, and any more is a wait for the GIL.
    Waiting for a core is not blocking, so a busy machine does not add to that count, as it would to a time.
    """

    def __init__(self) -> None:
        self._next = 0.0
        self._count = 0
        self._clocks: list[int] = []

    def enrol(self) -> None:
        """On each worker's own thread."""
        if sys.platform == "linux":
            self._clocks.append(time.pthread_getcpuclockid(threading.get_ident()))

    def due(self, now: float, cpu: float) -> bool:
        if now < self._next or cpu < _COMPUTES or not self._clocks:
            return False
        self._count += 1
        self._next = now + (0.05 if self._count < _EARLY_PROBES else 1.0)
        return True

    def taken(self) -> bool:
        if sys.platform != "linux":
            return False
        import resource

        usleep = ctypes.PyDLL(None).usleep  # A call through PyDLL does not release the GIL.
        before = self._others_cpu()
        usleep(round(2 * _NAP * 1e6))
        if self._others_cpu() - before > _NAP / 4:
            return False
        blocks, started = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, time.perf_counter()
        time.sleep(_NAP)
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - blocks
        # Code that is about to release the GIL anyway keeps a thread waiting only briefly.
        return blocks > 1 and time.perf_counter() - started > 4 * _NAP

    def _others_cpu(self) -> float:
        total = -time.thread_time()
        if sys.platform == "linux":
            for clock in self._clocks:
                with contextlib.suppress(OSError):  # Its thread has ended.
                    total += time.clock_gettime(clock)
        return total
