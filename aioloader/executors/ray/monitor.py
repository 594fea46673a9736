"""A small actor on each node that reads the status pages and stacks of a stage's actors there.

It answers for one that is dead, or stuck with the GIL. It is sent by value and imports nothing of ours, so
that it starts without torch.
"""

import mmap
import os
import time
from contextlib import suppress

_STACK_WAIT = 0.1


class ActorMonitor:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[memoryview[int], int]] = {}

    def watch(self, pid: int, status_path: str, dumps_path: str) -> None:
        """Takes the files' names away, so that nothing is left however the two actors end."""
        with open(status_path, "r+b") as file:
            status = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._watched[pid] = status, os.open(dumps_path, os.O_RDWR)
        for path in (status_path, dumps_path):
            with suppress(PermissionError):  # Windows keeps the name of an open file.
                os.unlink(path)

    def forget(self, pid: int) -> None:
        if watched := self._watched.pop(pid, None):
            os.close(watched[1])

    def look(self, pid: int, slots: int, raised: int | None, signal: int | None) -> tuple[list[int], str]:
        """The first `slots` of the page, and what was dumped since a stack was last asked for.

        Before that, it sets the slot `raised`, and asks for a stack with `signal`.
        """
        status, dumps = self._watched[pid]
        if raised is not None:
            status[raised] = 1
        if signal is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal)
                size, deadline = 0, time.monotonic() + _STACK_WAIT
                while time.monotonic() < deadline:
                    time.sleep(0.002)
                    size, before = os.fstat(dumps).st_size, size
                    if 0 < size == before:
                        break
        os.lseek(dumps, 0, os.SEEK_SET)
        # A crash's stack must outlast the routine looks that come before Ray reports the death.
        if (dumped := os.read(dumps, 1 << 20)) and signal is not None:
            os.ftruncate(dumps, 0)
        return status[:slots].tolist(), dumped.decode(errors="replace")
