"""The parent's handle on one worker process, and the launcher of those that are not a `DataLoader`'s."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from aioloader.errors import LoaderError, log
from aioloader.executors import pickling
from aioloader.executors.thread_group import EXIT_GRACE
from aioloader.process.child import STACK_SIGNAL, Service, receive_descriptor, send_descriptor
from aioloader.process.fork_server import ForkServer, fork_server_for
from aioloader.process.launch import (
    UNGUARDED,
    Launch,
    Launched,
    StartTimer,
    discard,
    interrupts_deferred,
    is_importing_main,
    launcher,
)
from aioloader.process.memory import SharedViews, anonymous_file
from aioloader.process.shared_pickle import SharedPickle
from aioloader.process.status import (
    STACKS_ASKED,
    STATUS_BYTES,
    current_call,
    format_dump,
    is_of_own_thread,
    leave_call,
    open_status,
    read_dump,
)
from aioloader.process.supervisor import CLOSING_GRACE, Death, Died, Launcher, Look

USES_FORK_SERVER = sys.platform == "linux"
_STACK_WAIT = 0.5
# A worker that was killed from outside is worth starting again; one that fails by itself is not.
_KILLS_IN_A_ROW = 20
_OUTSIDE = (-getattr(signal, "SIGKILL", signal.SIGTERM), -signal.SIGTERM)
_WINDOWS_CRASHES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow", 0xC0000409: "abort()"}
_FORK_STUCK = (
    "it was forked while another thread held a lock, most likely, and waits for that lock. "
    "Pass multiprocessing_context='spawn' or 'forkserver'"
)
_IMPORT_STUCK = (
    "it was still importing. A new interpreter imports the main script, "
    "so put what is slow or waits there under `if __name__ == '__main__':`"
)
_SETUP_STUCK = "setup=, worker_init_fn or unpickling did not return. Give what it waits for a timeout of its own"
_UNGUARDED = "Workers import this script when they start: put its work under `if __name__ == '__main__':`"
_warned: set[str] = set()


def ending(code: int) -> str:
    if code >= 0xC0000000:
        return f"crashed with {_WINDOWS_CRASHES.get(code, 'a Windows exception')} (0x{code:08X})"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (often the out-of-memory killer)" if name == "SIGKILL" else "")


def _release(owner: int, launched: Launched, descriptors: list[int]) -> None:
    # A forked child inherits the finalizers of its parent's workers.
    if os.getpid() == owner and not launched.connection.closed:
        discard(launched.process, launched.connection)
        while descriptors:
            os.close(descriptors.pop())


class WorkerProcess:
    """A `Worker` on this machine."""

    def __init__(self, launch: Launch, service: Service | SharedPickle) -> None:
        self.ready = False
        self._shared = service if isinstance(service, SharedPickle) else None
        self._views = SharedViews()
        self._lock = threading.Lock()  # keeps `kill` and `stack` off what has been closed
        self._closed = False
        self._dumps_read = 0
        descriptors: list[int] = []
        launched = launch(service if isinstance(service, Service) else None)
        try:
            with interrupts_deferred():
                self._process, self._connection, self._packed = launched
                self.pid = self._process.pid
                launched = launched._replace(packed=b"")
                # Ctrl-C may also come between this constructor's return and its caller's keeping the result.
                self._release = weakref.finalize(self, _release, os.getpid(), launched, descriptors)
                self._release.atexit = False
                descriptors.append(anonymous_file())
                descriptors.append(anonymous_file(STATUS_BYTES))
                self._dumps, status = descriptors
                self.status = open_status(status)
                leave_call(self.status)
                with suppress(OSError):  # If it is dead already, `begin` finds that.
                    send_descriptor(self._connection, status, self.pid)
                    send_descriptor(self._connection, self._dumps, self.pid)
                os.close(descriptors.pop())
        except BaseException:
            _release(os.getpid(), launched, descriptors)
            raise

    def begin(self, look: Look) -> None:
        packed, shared = pickling.pack(self._shared) if self._shared else self._packed, self._shared
        self._packed, self._shared = b"", None
        try:
            self._await_start(StartTimer(bare_fork=not packed), _IMPORT_STUCK if packed else _FORK_STUCK, look)
            self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None

        def await_setup() -> None:
            if shared is not None:
                send_descriptor(self._connection, shared.descriptor, self.pid)
            self._await_start(StartTimer(), _SETUP_STUCK, look)

        if (error := self._exchange(packed, await_setup)) is not None:
            error.add_note("raised while a worker process was starting")
            raise error
        self.ready = True

    def _await_start(self, timer: StartTimer, cause: str, look: Look) -> None:
        if not timer.wait(partial(self._has_answered, look)):
            stack = self.stack()
            self.kill()
            raise timer.error(cause, stack)

    def ask(self, packed: bytes, look: Look, every: float) -> Any:
        def wait() -> None:
            while not self._has_answered(look, every):
                pass

        return self._exchange(packed + pickle.dumps(self._views.freed()), wait)

    def _has_answered(self, look: Look, timeout: float) -> bool:
        if self._connection.poll(timeout):
            return True
        if self._process.wait(0) is not None:
            raise EOFError
        look()
        return False

    def _exchange(self, packed: bytes, wait: Callable[[], None]) -> Any:
        try:
            self._connection.send_bytes(packed)
            wait()
            reply, warnings = pickle.loads(self._connection.recv_bytes())
            descriptors = [receive_descriptor(self._connection) for _ in reply.new]
        except (EOFError, OSError):
            raise self._death() from None
        for (number, size), descriptor in zip(reply.new, descriptors, strict=True):
            self._views.attach(number, size, descriptor)
        for warning in set(warnings) - _warned:
            _warned.add(warning)
            log.warning("%s", warning)
        try:
            return self._views.unwrap(reply)
        except Exception as error:
            raise LoaderError(f"what a worker process returned cannot be unpickled here: {error!r}") from error

    def _death(self) -> Died:
        code = self._process.wait(5.0)
        if code is None:  # It lives, but has closed its connection.
            self.kill()
            code = self._process.wait(EXIT_GRACE)
        with self._lock:
            dump = read_dump(self._dumps, self._dumps_read)
        code = _OUTSIDE[0] if code is None else code
        restarts, advice = _KILLS_IN_A_ROW if code in _OUTSIDE else 0, _UNGUARDED if code == UNGUARDED else ""
        what = f"a worker process {ending(code)}"
        return Died(Death(what, format_dump(dump), restarts, advice, is_of_own_thread(dump)))

    def stack(self) -> str:
        """Where the worker is now. faulthandler answers from the signal itself, so the GIL is not needed."""
        with self._lock, suppress(ProcessLookupError):
            if self._closed or not self.pid:
                return ""
            start = size = os.fstat(self._dumps).st_size
            if STACK_SIGNAL is None:
                self.status[STACKS_ASKED] += 1
            else:
                os.kill(self.pid, STACK_SIGNAL)
            deadline = time.monotonic() + _STACK_WAIT
            while time.monotonic() < deadline:
                time.sleep(0.005)
                size, before = os.fstat(self._dumps).st_size, size
                if start < size == before:
                    break
            self._dumps_read = size
            return format_dump(read_dump(self._dumps, start))
        return ""

    def kill(self) -> None:
        with self._lock:
            if not self._closed:
                self._process.kill()

    def close(self) -> None:
        if self._closed:
            return
        with suppress(OSError):
            self._connection.send_bytes(b"")
        try:
            # A worker that runs the engine may be in a call between requests, or enter one just now.
            if self.ready and self._process.wait(CLOSING_GRACE) is None and current_call(self.status) is None:
                self._process.wait(EXIT_GRACE / 2)
        finally:
            with self._lock:
                self._closed = True
            self._release()
        self._views = SharedViews()


class ProcessLauncher(Launcher):
    """On Linux its workers come from the fork server. Elsewhere they are new interpreters."""

    _server: ForkServer

    def launch(self) -> WorkerProcess:
        service = self.packed()
        if USES_FORK_SERVER:
            return WorkerProcess(lambda _: self._server.launch(self.closing), service)
        return WorkerProcess(launcher(multiprocessing.get_context("spawn")), service)

    def _pack(self) -> SharedPickle:
        packed = self.service.packed(SharedPickle)
        if USES_FORK_SERVER:
            self._server = self._shared.enter_context(fork_server_for(packed.modules))
        return packed


def prepare_for_workers(modules: Iterable[str] = ()) -> None:
    """Lets the fork server start, and import the libraries of these modules, while the caller goes on."""
    if USES_FORK_SERVER and not is_importing_main():
        with suppress(OSError), fork_server_for(modules):  # The first worker's start raises it again.
            pass
