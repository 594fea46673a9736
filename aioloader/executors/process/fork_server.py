"""On Linux, a pipeline's workers are forked from a fresh, single-threaded interpreter.

It imports torch once, so a replacement starts in milliseconds, and it never imports the user's script, so
that needs no `__main__` guard. multiprocessing's fork server does import it, and is one for the whole program.
"""

import os
import select
import signal
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from aioloader.executors import pickling
from aioloader.executors.process import launch
from aioloader.executors.process.channel import receive_descriptor, send_descriptor
from aioloader.executors.process.child import Service, serve
from aioloader.executors.process.parcel import Parcel
from aioloader.executors.process.startup import StartTimer

_NUMBER = struct.Struct("q")
_BOOT = (
    "import sys; from multiprocessing.connection import Connection; requests = Connection(int(sys.argv[1])); "
    "sys.path[:], sys.argv[:] = requests.recv(); "
    "from aioloader.executors.process.fork_server import run; run(requests)"
)


def run(requests: Any) -> None:
    """For each request: fork a worker, write its pid to the request's pipe, and later its exit code."""
    parent = os.getppid()
    reports: dict[int, int] = {}
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            ready = wait([requests, woken], 0.5)
            if woken in ready:
                os.read(woken, 4096)
            while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (report := reports.pop(ended[0], None)) is not None:
                    _report(report, os.waitstatus_to_exitcode(ended[1]))
                    os.close(report)
            if requests in ready:
                folder, environment = requests.recv()
                channel, report = receive_descriptor(requests), receive_descriptor(requests)
                if (pid := os.fork()) == 0:
                    signal.set_wakeup_fd(-1)
                    for descriptor in (requests.fileno(), woken, wake, report, *reports.values()):
                        os.close(descriptor)
                    _work(channel, parent, folder, environment)
                os.close(channel)
                _report(report, pid)
                reports[pid] = report
    for pid in reports:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)  # Unloading torch would keep the loader's `close()` waiting.


def _report(descriptor: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(descriptor, _NUMBER.pack(number))


def _work(channel: int, parent: int, folder: str, environment: dict[str, str]) -> None:
    code, leave = 1, os._exit
    try:
        os.chdir(folder)
        os.environ.update(environment)
        serve(Connection(channel), parent, True, None)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        leave(code)


class _Forked:
    """Its first report is its pid, which takes until the fork server has started."""

    def __init__(self, reports: int, fork_server: "subprocess.Popen[bytes]") -> None:
        self._reports = reports
        self._code: int | None = None
        self.pid = self._read() or 0
        if not self.pid:
            self._code = fork_server.wait()

    def _read(self) -> int | None:
        data = os.read(self._reports, _NUMBER.size)
        return int(_NUMBER.unpack(data)[0]) if data else None

    def wait(self, timeout: float) -> int | None:
        waiting = select.poll()
        waiting.register(self._reports)
        if self._code is None and waiting.poll(1000 * timeout):
            code = self._read()
            self._code = -signal.SIGKILL if code is None else code  # It died with the fork server.
        return self._code

    def kill(self) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._reports)


class ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: Any = None
        self._late: subprocess.Popen[bytes] | None = None  # the last that was killed for taking too long
        self._users = 0
        self._has_forked = self._interrupted = False

    def __enter__(self) -> launch.Launch:
        """It runs for as long as anybody is inside."""
        with self._lock:
            self._users += 1
        return self._launch

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop()

    def interrupt(self) -> None:
        """Ends a start that nobody is waiting for any more, and any that is yet to begin."""
        self._interrupted = True
        if self._process is not None and not self._has_forked:
            self._process.kill()

    def _stop(self) -> None:
        if self._process is not None:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _launch(self, service: Service | Parcel, explain: Callable[[Exception], Exception]) -> launch.Launched:
        try:
            packed = pickling.pack(service)
        except Exception as error:
            raise explain(error) from None
        timer = StartTimer()
        with self._lock, launch.starting:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._start()
            fork_server = self._process
            assert fork_server is not None
            (ours, theirs), (reports, report) = Pipe(), os.pipe()
            with theirs, suppress(ConnectionError):  # If it has just died, that shows as this worker's death.
                self._requests.send((os.getcwd(), dict(os.environ)))
                send_descriptor(self._requests, theirs.fileno(), fork_server.pid)
                send_descriptor(self._requests, report, fork_server.pid)
            os.close(report)
        if not timer.wait(partial(wait, [reports])):
            self._late = fork_server
            fork_server.kill()
        process = _Forked(reports, fork_server)
        if self._late is fork_server:  # Every start that waited for it fails, or each would wait as long again.
            launch.discard(process, ours)
            raise timer.error("the interpreter that workers are forked from was stopped, or still importing torch")
        self._has_forked = True
        return launch.Launched(process, ours, packed)

    def _start(self) -> None:
        self._requests, theirs = Pipe()
        self._has_forked = False
        with theirs:
            # In a group of its own, where the terminal's Ctrl-C does not reach it or its workers.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        if self._interrupted:
            self._process.kill()
        # Only now: a long command line is more than the connection holds without a reader.
        with suppress(ConnectionError):
            self._requests.send((sys.path, sys.argv))
