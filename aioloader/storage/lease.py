"""The entries of a cache that last only as long as a run.

Their names begin with a lease's name. Each process that holds the lease has a file in `leases`, and a lock beside it,
which the system lets go of however the process ends. Entries whose lease has no locked file left are removed.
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

LOCK_WAIT = 20.0
LOCK_POLL = 0.002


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
            with _leases_lock(self.root):
                (lock := FileLock(holder.with_suffix(".lock"), thread_local=False)).acquire(0)
                holder.touch()
            atexit.register(_at_exit, weakref.finalize(self, _release, lock, os.getpid()), self.root)
            self._held = True


def prepare(root: Path) -> None:
    """Before a process writes there. A folder that the user has made keeps its mode, so that it can be shared."""
    root.parent.mkdir(0o700, parents=True, exist_ok=True)
    (root / "entries").mkdir(parents=True, exist_ok=True)
    _remove_ended(root)


def _leases_lock(root: Path) -> Any:
    return FileLock(root / "leases.lock").acquire(LOCK_WAIT, LOCK_POLL)


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares its parent's lock.
        lock.release()


def _at_exit(release: Callable[[], object], root: Path) -> None:
    release()
    _remove_ended(root)


def _is_held(holder: Path) -> bool:
    try:
        with FileLock(holder.with_suffix(".lock"), timeout=0):
            return False
    except OSError:  # a timeout, or another user's file
        return True


def _remove_ended(root: Path) -> None:
    with suppress(OSError):
        if not os.listdir(root / "leases"):
            return
        with _leases_lock(root):  # Or another process's test of a lock would look like its holder.
            held = {holder: _is_held(holder) for holder in (root / "leases").iterdir() if not holder.suffix}
        names = {holder: holder.name.partition("-")[0] for holder in held}
        if ended := {*names.values()} - {names[holder] for holder in held if held[holder]}:
            for name in os.listdir(root / "entries"):
                if name.partition("-")[0] in ended:
                    (root / "entries" / name).unlink(missing_ok=True)
            (root / "size").unlink(missing_ok=True)  # The next writer counts again.
        for holder in (holder for holder in held if not held[holder]):  # last, in case this process is killed too
            holder.with_suffix(".lock").unlink(missing_ok=True)
            holder.unlink(missing_ok=True)
