"""The entries of a cache that last only as long as a run.

Their names begin with a lease's name. Each process that holds the lease has a file in `leases`, and a lock beside it,
which the system lets go of however the process ends. Entries whose lease has no locked file left are removed.
A lock is only ever tried, and never waited for.
"""

import atexit
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock


class Lease:
    """It is held from the first `hold` until it is freed. A copy in another process has the same name."""

    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root = root
        self.name = name or secrets.token_hex(8)
        self._lock = threading.Lock()
        self._held = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.root, self.name)

    def hold(self) -> None:
        with self._lock:
            if self._held:
                return
            prepare(self.root)
            holder = self.root / "leases" / f"{self.name}-{secrets.token_hex(8)}"
            (lock := FileLock(holder.with_suffix(".lock"), thread_local=False)).acquire(0)
            holder.touch()  # Only now does anyone else try the lock.
            atexit.register(_at_exit, weakref.finalize(self, _release, lock, os.getpid()), self.root)
            self._held = True


def prepare(root: Path) -> None:
    """Before a process writes there. A folder that the user has made keeps its mode, so that it can be shared."""
    root.parent.mkdir(0o700, parents=True, exist_ok=True)
    (root / "entries").mkdir(parents=True, exist_ok=True)
    _remove_ended(root)


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares its parent's lock.
        lock.release()


def _at_exit(release: Callable[[], object], root: Path) -> None:
    release()
    _remove_ended(root)


def _remove_ended(root: Path) -> None:
    with suppress(OSError):
        # Another process's try at a lock looks like its holder, so whoever gets a lock leaves a mark for the others.
        for holder in (holder for holder in (root / "leases").iterdir() if not holder.suffix):
            with suppress(OSError), FileLock(holder.with_suffix(".lock"), timeout=0):
                holder.with_suffix(".ended").touch()
        files = list((root / "leases").iterdir())
        marked = {file.stem for file in files if file.suffix == ".ended"}
        held = {file.name.partition("-")[0] for file in files if not file.suffix and file.name not in marked}
        if ended := {name.partition("-")[0] for name in marked} - held:
            for name in os.listdir(root / "entries"):
                if name.partition("-")[0] in ended:
                    (root / "entries" / name).unlink(missing_ok=True)
            (root / "sizes").unlink(missing_ok=True)  # The next writer counts again.
        for name in (name for name in marked if name.partition("-")[0] in ended):  # last, in case of a kill here too
            for suffix in ("", ".lock", ".ended"):
                (root / "leases" / f"{name}{suffix}").unlink(missing_ok=True)
