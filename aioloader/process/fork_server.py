"""On Linux, a pipeline's workers are forked from a fresh, single-threaded interpreter.

It imports torch once, so a replacement starts in milliseconds, and it never imports the user's script, so
that needs no `__main__` guard. multiprocessing's fork server does import it.
"""

import importlib
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from aioloader.errors import LoaderError
from aioloader.process import launch
from aioloader.process.child import receive_descriptor, send_descriptor, serve
from aioloader.process.launch import StartTimer
from aioloader.process.memory import anonymous_file

_NUMBER = struct.Struct("q")
_BOOT = (
    "import pickle, sys; requests, setting = map(int, sys.argv[1:]); "
    "sys.path[:] = pickle.load(file := open(setting, 'rb')).pop('path'); file.close(); "
    "from aioloader.process.fork_server import run; run(requests)"
)
_LOOK_EVERY = 0.02


def run(descriptor: int) -> None:
    """For each request: fork a worker, write its pid to the request's pipe, and later its exit code."""
    parent, requests = os.getppid(), Connection(descriptor)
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
                setting, channel, report = (receive_descriptor(requests) for _ in range(3))
                if (pid := os.fork()) == 0:
                    signal.set_wakeup_fd(-1)
                    for descriptor in (requests.fileno(), woken, wake, report, *reports.values()):
                        os.close(descriptor)
                    _work(channel, parent, setting)
                os.close(setting)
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


def _work(channel: int, parent: int, descriptor: int) -> None:
    code, leave = 1, os._exit
    try:
        with open(descriptor, "rb") as file:
            setting = pickle.load(file)
        os.chdir(setting["folder"])
        for name in os.environ.keys() - setting["environment"].keys():
            del os.environ[name]
        os.environ.update(setting["environment"])
        sys.path[:], sys.argv[:] = setting["path"], setting["argv"]
        importlib.invalidate_caches()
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


@contextmanager
def _setting() -> Iterator[int]:
    """This process's folder, environment and paths, in a file: a connection would block if its reader were stopped."""
    with open(anonymous_file(), "w+b") as file:
        pickle.dump({"folder": os.getcwd(), "environment": dict(os.environ), "path": sys.path, "argv": sys.argv}, file)
        file.seek(0)
        yield file.fileno()


class ForkServer:
    """It runs for as long as anybody is inside `with`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: Any = None
        self._late: subprocess.Popen[bytes] | None = None  # the last that was killed for taking too long
        self._users = 0

    def __enter__(self) -> "ForkServer":
        with self._lock:
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop()

    def _stop(self) -> None:
        if self._process is not None:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def launch(self, unwanted: threading.Event) -> launch.Launched:
        timer = StartTimer()
        with ExitStack() as if_failed:
            with self._lock, launch.starting, ExitStack() as sent:
                if self._process is None or self._process.poll() is not None:
                    self._stop()
                    self._start()
                fork_server = self._process
                assert fork_server is not None
                ours, theirs = Pipe()
                if_failed.enter_context(ours), sent.enter_context(theirs)
                reports, report = os.pipe()
                if_failed.callback(os.close, reports), sent.callback(os.close, report)
                with suppress(ConnectionError):  # If it has just died, that shows as this worker's death.
                    for descriptor in (sent.enter_context(_setting()), theirs.fileno(), report):
                        send_descriptor(self._requests, descriptor, fork_server.pid)
            if not timer.wait(lambda timeout: unwanted.is_set() or wait([reports], timeout), _LOOK_EVERY):
                self._late = fork_server
                fork_server.kill()
            if self._late is fork_server:  # Every start that waited for it fails, or each would wait as long again.
                raise timer.error("the interpreter that workers are forked from was stopped, or still importing torch")
            if unwanted.is_set():  # A worker that is forked all the same finds its connection closed, and ends.
                raise LoaderError("the loader was closed while a worker was starting")
            if_failed.pop_all()
        return launch.Launched(_Forked(reports, fork_server), ours, b"")

    def _start(self) -> None:
        requests, theirs = Pipe()
        with theirs, ExitStack() as if_failed:
            if_failed.enter_context(requests)
            with _setting() as setting:
                # In a group of its own, where the terminal's Ctrl-C does not reach it or its workers.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), str(setting)],
                    pass_fds=[theirs.fileno(), setting],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._requests = requests
            if_failed.pop_all()


@cache
def fork_server_of(pid: int) -> ForkServer:
    """All of a process's loaders and stages share one, so torch is imported once."""
    return ForkServer()
