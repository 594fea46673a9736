"""Starting a worker with one of multiprocessing's start methods."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction, resource_tracker
from typing import Any, NamedTuple, Protocol

from aioloader.errors import WorkerDied
from aioloader.executors import pickling
from aioloader.executors.thread_group import EXIT_GRACE, OwnThread
from aioloader.process.child import Service, serve
from aioloader.process.supervisor import LOOK_EVERY

UNGUARDED = 87  # the exit code of a child that ran the user's script up to a loader

# Held while a child's end of a pipe is open here. Another child that inherited it would hide this one's death.
starting = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=starting._at_fork_reinit)  # type: ignore[attr-defined]


class Process(Protocol):
    pid: int

    def wait(self, timeout: float) -> int | None:
        """The exit code, negative for a signal; None if it is still running."""

    def kill(self) -> None: ...

    def close(self) -> None: ...


class Launched(NamedTuple):
    process: Process
    connection: Any
    packed: bytes  # the service, unless it was inherited or none was given


Launch = Callable[[Service | None], Launched]
"""Starts a worker, for a service or for one that will follow in shared memory."""


def discard(process: Process, connection: Any) -> None:
    """Kills the worker if it still runs, and closes our handles on it."""
    if process.wait(0) is None:
        process.kill()
        process.wait(EXIT_GRACE / 2)
    process.close()
    connection.close()


def is_importing_main() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def leave_if_importing_main() -> None:
    """In a spawned child, a script without a `__main__` guard gets here. The parent says so."""
    if is_importing_main():
        os._exit(UNGUARDED)


class _Packer:
    """Pickles the service while the process is being pickled, when alone a lock or a queue can be.

    The bytes go later, over our own connection: `start()` would wait for ever on a child that died first.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self.packed = b""
        self.error: Exception | None = None

    def __reduce__(self) -> Any:
        try:
            self.packed = self._service.packed(_pack_for_spawn)
        except Exception as error:
            # Not raised here: on Windows the child exists already. It would be left running, and would read from
            # whichever pipe of ours next has its handle's number.
            self.error = error
        return type(None), ()


def _pack_for_spawn(service: Service) -> bytes:
    if os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or ""):
        # The child imports the script, so its classes go by name and find its globals, as with torch.
        with suppress(Exception):
            return pickling.pack_by_name(bytes(reduction.ForkingPickler.dumps(service)))
    return pickling.pack(service, reduction.ForkingPickler._extra_reducers)  # type: ignore[attr-defined]


class _Started:
    def __init__(self, process: Any) -> None:
        self._process = process
        self.pid: int = process.pid

    def wait(self, timeout: float) -> int | None:
        deadline = time.monotonic() + timeout
        # Not one join: the worker's own children may hold its sentinel, and another thread may be reaping it.
        while (code := self._process.exitcode) is None and time.monotonic() < deadline:
            self._process.join(0.01)
        return code  # type: ignore[no-any-return]

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        # Off multiprocessing's list, its finalizer closes its descriptors. Its own `close` would race
        # with another thread's `active_children()`.
        self._process.join(0)
        del self._process


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect as the block ends, or when it is pressed again.

    A signal mask is not enough: any other thread would take the signal, and Python would still raise on this one.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred: list[Any] = []
    signal.signal(signal.SIGINT, lambda number, frame: handler(number, frame) if deferred else deferred.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(signal.SIGINT, deferred.pop())


@contextmanager
def _interrupts_masked() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore that."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def launcher(context: Any) -> Launch:
    def launch(service: Service | None) -> Launched:
        leave_if_importing_main()
        method = context.get_start_method()
        thread = threading.current_thread()
        tied = thread is threading.main_thread() or isinstance(thread, OwnThread)
        packer = _Packer(service) if service and method != "fork" else None
        if method != "fork" and sys.platform != "win32":
            resource_tracker.ensure_running()  # or starting it would undo the mask
        ours: Any = None
        process: Any = None
        try:
            with starting, interrupts_deferred(), _interrupts_masked():
                ours, theirs = context.Pipe()
                with theirs:
                    arguments = (theirs, os.getpid(), tied, packer or service)
                    process = context.Process(target=serve, args=arguments, name="aioloader-worker", daemon=True)
                    process.start()
            if packer and packer.error is not None:
                raise packer.error
            return Launched(_Started(process), ours, packer.packed if packer else b"")
        except BaseException:
            if process is not None and process.pid:
                discard(_Started(process), ours)
            elif ours is not None:
                ours.close()
            raise

    return launch


_VARIABLE = "AIOLOADER_START_TIMEOUT"
_WITH_USER_CODE = 1800.0  # Imports, `setup` and `worker_init_fn` may download and load a model.
_BARE_FORK = 30.0  # Until it says hello a fork has nothing to do, so silence means a deadlock.


class StartTimer:
    """Counts only the time spent waiting, so that a job which is suspended and continued is not late."""

    def __init__(self, *, bare_fork: bool = False) -> None:
        text = os.environ.get(_VARIABLE)
        try:
            self.limit = float(text) if text else _BARE_FORK if bare_fork else _WITH_USER_CODE
        except ValueError:
            self.limit = 0.0
        if not self.limit > 0:
            raise ValueError(f"{_VARIABLE} must be a positive number of seconds or 'inf', not {text!r}")

    def wait(self, poll: Callable[[float], object], every: float = LOOK_EVERY) -> bool:
        """Calls `poll` with a timeout until it returns something true. False if the limit comes first."""
        left = self.limit
        while left > 0:
            if poll(min(left, every)):
                return True
            left -= every
        return False

    def error(self, cause: str, stack: str = "") -> WorkerDied:
        where = f" It was at:\n{stack.rstrip()}" if stack else ""
        return WorkerDied(
            f"a worker process did not start within {self.limit:g} seconds, and was killed: {cause}. "
            f"If it only needs longer, set the environment variable {_VARIABLE} to more seconds.{where}",
            None,
            stack,
        )
