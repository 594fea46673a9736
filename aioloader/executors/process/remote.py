"""The parent's handle on one worker process. One thread drives it; any thread may look at it or kill it."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aioloader.errors import LoaderError
from aioloader.executors import shipping
from aioloader.executors.crew import EXIT_GRACE, log
from aioloader.executors.process.channel import receive_descriptor, send_descriptor
from aioloader.executors.process.child import STACK_SIGNAL, Service
from aioloader.executors.process.launch import UNGUARDED, Launch
from aioloader.executors.process.memory import Borrower, anonymous_file
from aioloader.executors.process.status import BOARD_BYTES, NOWHERE, STEP, STOP, open_board, read_dump

_LOOK_EVERY = 0.25
_STACK_WAIT = 0.5
# A worker that was killed from outside is worth starting again; one that fails by itself is not.
_KILLS_IN_A_ROW = 20
_OUTSIDE = (-getattr(signal, "SIGKILL", signal.SIGTERM), -signal.SIGTERM)
_warned: set[str] = set()


class Died(Exception):
    def __init__(self, code: int, stack: str) -> None:
        super().__init__(code, stack)
        self.code = code
        self.stack = stack
        self.restarts = _KILLS_IN_A_ROW if code in _OUTSIDE else 0  # how many such deaths in a row are forgiven

    def message(self, where: str) -> str:
        if self.code == UNGUARDED:
            return "workers import this script when they start: put its work under `if __name__ == '__main__':`"
        stack = f" It was at:\n{self.stack.rstrip()}" if self.stack else ""
        return f"a worker process {ending(self.code)} {where}.{stack}"


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (often the out-of-memory killer)" if code == _OUTSIDE[0] else "")


class Lives:
    """Counts the deaths that no sample is to blame for, so that they cannot go on for ever."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def worked(self) -> None:
        self._in_a_row = 0

    def may_restart(self, death: Died) -> bool:
        self._in_a_row += 1
        return self._in_a_row <= death.restarts


class Remote:
    def __init__(self, launch: Launch, service: Service, explain: Callable[[Exception], Exception]) -> None:
        self._process, self._connection, self._packed = launch(service, explain)
        self.pid = self._process.pid
        self.ready = False
        self._borrower = Borrower()
        self._lock = threading.Lock()  # keeps `kill` and `stack` off what has been closed
        self._closed = False
        self._dumps = anonymous_file()
        self._dumps_read = 0
        board = anonymous_file(BOARD_BYTES)
        self.board = open_board(board)
        self.board[STEP] = NOWHERE
        with suppress(OSError):  # If it is dead already, `begin` finds that.
            send_descriptor(self._connection, board, self.pid)
            send_descriptor(self._connection, self._dumps, self.pid)
        os.close(board)

    def begin(self, look: Callable[[], object] = bool) -> None:
        """Waits until the worker can take requests. Raises Died, or whatever its preparation raised."""
        packed, self._packed = self._packed, b""
        if (error := self._exchange(packed, look, _LOOK_EVERY)) is not None:
            error.add_note("raised while a worker process was starting")
            raise error
        self.ready = True

    def pack(self, request: object) -> bytes:
        freed = self._borrower.freed()
        try:
            return shipping.pack((freed, request))
        except Exception:
            self._borrower.refree(freed)
            raise

    def ask(self, packed: bytes, look: Callable[[], object] = bool, every: float = _LOOK_EVERY) -> Any:
        """The reply to a packed request. `look` is called while it takes. Raises Died."""
        self.board[STEP], self.board[STOP] = NOWHERE, 0
        return self._exchange(packed, look, every)

    def _exchange(self, packed: bytes, look: Callable[[], object], every: float) -> Any:
        try:
            self._connection.send_bytes(packed)
            while not self._connection.poll(every):
                if self._process.wait(0) is not None:
                    raise EOFError
                look()
            parcel, warnings = pickle.loads(self._connection.recv_bytes())
            descriptors = [receive_descriptor(self._connection) for _ in parcel.new]
        except (EOFError, OSError):
            raise self._death() from None
        for (number, size), descriptor in zip(parcel.new, descriptors, strict=True):
            self._borrower.attach(number, size, descriptor)
        for warning in set(warnings) - _warned:
            _warned.add(warning)
            log.warning("%s", warning)
        try:
            return self._borrower.unwrap(parcel)
        except Exception as error:
            raise LoaderError(f"what a worker process returned cannot be unpickled here: {error!r}") from error

    def _death(self) -> Died:
        code = self._process.wait(5.0)
        if code is None:  # It lives, but has closed its connection.
            self.kill()
            code = self._process.wait(EXIT_GRACE)
        with self._lock:
            stack = read_dump(self._dumps, self._dumps_read)
        return Died(_OUTSIDE[0] if code is None else code, stack)

    def stack(self) -> str:
        """Where the worker is now. faulthandler answers from the signal itself, so the GIL is not needed."""
        with self._lock, suppress(ProcessLookupError):
            if self._closed or not self.pid or STACK_SIGNAL is None:
                return ""
            start = size = os.fstat(self._dumps).st_size
            os.kill(self.pid, STACK_SIGNAL)
            deadline = time.monotonic() + _STACK_WAIT
            while time.monotonic() < deadline:
                time.sleep(0.005)
                size, before = os.fstat(self._dumps).st_size, size
                if start < size == before:
                    break
            self._dumps_read = size
            return read_dump(self._dumps, start)
        return ""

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
        if self._process.wait(EXIT_GRACE / 2 if self.ready else 0) is None:
            self.kill()
            self._process.wait(EXIT_GRACE / 2)
        with self._lock:
            self._closed = True
            self._process.close()
            self._connection.close()
            os.close(self._dumps)
        self._borrower = Borrower()
