"""Finding out whether a stage's workers hold the GIL. Only Linux has the counter for it."""

import opcode
import sys
import time
from collections.abc import Callable, Collection

_NAP = 0.0005
_COMPUTES = 0.0005  # CPU seconds in one job, below which its function only waits
_EARLY_PROBES = 32
# No code releases the GIL at these instructions: a thread that stands at one has had it taken away.
_INTERRUPTED = {code for name, code in opcode.opmap.items() if "JUMP_BACKWARD" in name or name == "RESUME"}


class GilProbe:
    """Now and then a worker naps between two jobs, and sees whether it must wait for the GIL, and why.

    The nap blocks its thread once, and any more is a wait for the GIL: waiting for a core is not blocking.
    On a busy machine even a brief holder may lose its core and cause such a wait. So it counts only if the
    others turn out not to be inside calls that may have released the GIL, or have computed for long meanwhile.
    """

    def __init__(self) -> None:
        self._next = 0.0
        self._count = 0

    def due(self, now: float, cpu: float) -> bool:
        if now < self._next or cpu < _COMPUTES:
            return False
        self._count += 1
        self._next = now + (0.05 if self._count < _EARLY_PROBES else 1.0)
        return True

    def taken(self, mid_job: Callable[[], Collection[int | None]]) -> bool | None:
        """`mid_job` gives the threads that are in the stage's function. None where the system does not say."""
        if sys.platform != "linux":
            return None
        import resource

        before = _stops(mid_job())
        blocks, cpu = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, time.process_time()
        time.sleep(_NAP)
        if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - blocks < 2:
            return False
        turns = (time.process_time() - cpu) / sys.getswitchinterval()
        stops = before | _stops(mid_job())
        return turns > 2 or (not stops.isdisjoint(_INTERRUPTED) if stops else turns > 0.5)


def _stops(threads: Collection[int | None]) -> set[int]:
    """The instructions that those threads stand at."""
    return {frame.f_code.co_code[frame.f_lasti] for thread, frame in sys._current_frames().items() if thread in threads}
