"""The parent's handle on one worker process. One thread drives it; any thread may look at it or kill it."""

import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aioloader.errors import LoaderError, log
from aioloader.executors import pickling
from aioloader.executors.thread_group import EXIT_GRACE
from aioloader.process.child import STACK_SIGNAL, Service, receive_descriptor, send_descriptor
from aioloader.process.launch import LOOK_EVERY, UNGUARDED, Launch, Launched, StartTimer, discard, interrupts_deferred
from aioloader.process.memory import SharedViews, anonymous_file
from aioloader.process.parcel import Parcel
from aioloader.process.status import (
    BOARD_BYTES,
    NOWHERE,
    STACKS_ASKED,
    STEP,
    STOP,
    format_dump,
    is_of_own_thread,
    open_board,
    read_dump,
)

_STACK_WAIT = 0.5
# A worker that was killed from outside is worth starting again; one that fails by itself is not.
_KILLS_IN_A_ROW = 20
FORGIVEN_KILLS = 2  # under `workers=`: such kills in one call, before its sample is blamed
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
_warned: set[str] = set()


class Died(Exception):
    def __init__(self, code: int, stack: str, *, beside_calls: bool = False) -> None:
        """`beside_calls`: it died on another thread than the one whose calls the board shows."""
        super().__init__(code, stack)
        self.code = code
        self.stack = stack
        self.beside_calls = beside_calls
        self.restarts = _KILLS_IN_A_ROW if code in _OUTSIDE else 0  # how many such deaths in a row are forgiven

    def message(self, where: str) -> str:
        if self.code == UNGUARDED:
            return "workers import this script when they start: put its work under `if __name__ == '__main__':`"
        return death_message(ending(self.code), where, self.stack)


def death_message(how: str, where: str, stack: str) -> str:
    return f"a worker process {how} {where}." + (f" It was at:\n{stack.rstrip()}" if stack else "")


def ending(code: int) -> str:
    if code >= 0xC0000000:
        return f"crashed with {_WINDOWS_CRASHES.get(code, 'a Windows exception')} (0x{code:08X})"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (often the out-of-memory killer)" if name == "SIGKILL" else "")


class RestartLimit:
    """Counts the deaths that no sample is to blame for, so that they cannot go on for ever."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def worked(self) -> None:
        self._in_a_row = 0

    def may_restart(self, death: Died) -> bool:
        self._in_a_row += 1
        return self._in_a_row <= death.restarts


def _release(owner: int, launched: Launched, descriptors: list[int]) -> None:
    # A forked child inherits the finalizers of its parent's workers.
    if os.getpid() == owner and not launched.connection.closed:
        discard(launched.process, launched.connection)
        while descriptors:
            os.close(descriptors.pop())


class WorkerProcess:
    def __init__(self, launch: Launch, service: Service | Parcel, explain: Callable[[Exception], Exception]) -> None:
        self.ready = False
        self._parcel = service if isinstance(service, Parcel) else None
        self._views = SharedViews()
        self._lock = threading.Lock()  # keeps `kill` and `stack` off what has been closed
        self._closed = False
        self._dumps_read = 0
        descriptors: list[int] = []
        launched = launch(service, explain)
        try:
            with interrupts_deferred():
                self._process, self._connection, self._packed = launched
                self.pid = self._process.pid
                launched = launched._replace(packed=b"")
                # Ctrl-C may also come between this constructor's return and its caller's keeping the result.
                self._release = weakref.finalize(self, _release, os.getpid(), launched, descriptors)
                self._release.atexit = False
                descriptors.append(anonymous_file())
                descriptors.append(anonymous_file(BOARD_BYTES))
                self._dumps, board = descriptors
                self.board = open_board(board)
                self.board[STEP] = NOWHERE
                with suppress(OSError):  # If it is dead already, `begin` finds that.
                    send_descriptor(self._connection, board, self.pid)
                    send_descriptor(self._connection, self._dumps, self.pid)
                os.close(descriptors.pop())
        except BaseException:
            _release(os.getpid(), launched, descriptors)
            raise

    def begin(self, look: Callable[[], object] = bool) -> None:
        """Waits until the worker can take requests.

        Raises Died, WorkerDied if it took too long and was killed, or whatever its preparation raised.
        """
        packed, self._packed = self._packed, b""
        try:
            self._await_start(StartTimer(bare_fork=not packed), _IMPORT_STUCK if packed else _FORK_STUCK, look)
            self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None

        def await_setup() -> None:
            parcel, self._parcel = self._parcel, None
            if parcel is not None:
                send_descriptor(self._connection, parcel.descriptor, self.pid)
            self._await_start(StartTimer(), _SETUP_STUCK, look)

        if (error := self._exchange(packed, await_setup)) is not None:
            error.add_note("raised while a worker process was starting")
            raise error
        self.ready = True

    def _await_start(self, timer: StartTimer, cause: str, look: Callable[[], object]) -> None:
        if not timer.wait(partial(self._has_answered, look)):
            stack = self.stack()
            self.kill()
            raise timer.error(cause, stack)

    def pack(self, request: object) -> bytes:
        freed = self._views.freed()
        try:
            return pickling.pack_samples((freed, request))
        except Exception:
            self._views.refree(freed)
            raise

    def ask(self, packed: bytes, look: Callable[[], object] = bool, every: float = LOOK_EVERY) -> Any:
        """The reply to a packed request. `look` is called while it takes. Raises Died."""
        self.board[STEP], self.board[STOP] = NOWHERE, 0

        def wait() -> None:
            while not self._has_answered(look, every):
                pass

        return self._exchange(packed, wait)

    def _has_answered(self, look: Callable[[], object], timeout: float) -> bool:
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
        return Died(_OUTSIDE[0] if code is None else code, format_dump(dump), beside_calls=is_of_own_thread(dump))

    def stack(self) -> str:
        """Where the worker is now. faulthandler answers from the signal itself, so the GIL is not needed."""
        with self._lock, suppress(ProcessLookupError):
            if self._closed or not self.pid:
                return ""
            start = size = os.fstat(self._dumps).st_size
            if STACK_SIGNAL is None:
                self.board[STACKS_ASKED] += 1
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

    @property
    def alive(self) -> bool:
        return self._process.wait(0) is None

    def kill(self) -> None:
        with self._lock:
            if not self._closed:
                self._process.kill()

    def close(self) -> None:
        """Lets an idle worker leave its `setup`, and kills any other."""
        if self._closed:
            return
        with suppress(OSError):
            self._connection.send_bytes(b"")
        try:
            self._process.wait(EXIT_GRACE / 2 if self.ready else 0)
        finally:
            with self._lock:
                self._closed = True
            self._release()
        self._views = SharedViews()
