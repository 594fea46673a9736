"""On Linux, a pipeline's workers are forked from a fresh, single-threaded interpreter, which outlives its loaders.

It imports torch and the pipeline's libraries once, so a worker starts in milliseconds, and it never imports the user's
script, so that needs no `__main__` guard. multiprocessing's fork server does import it.
"""

import importlib
import os
import pickle
import re
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from aioloader.errors import LoaderError
from aioloader.executors.generators import seed_globals
from aioloader.process import launch
from aioloader.process.child import serve
from aioloader.process.launch import StartTimer
from aioloader.process.libraries import import_forkably, libraries_behind
from aioloader.process.memory import anonymous_file

_NUMBER = struct.Struct("q")
_BOOT = (
    "import pickle, sys; setting = pickle.load(file := open(int(sys.argv[1]), 'rb')); file.close(); "
    "sys.path[:] = setting['path']; from aioloader.process.fork_server import run; run(setting)"
)
_LOOK_EVERY = 0.02
Setting = dict[str, Any]


def run(first: Setting) -> None:
    """For each request: import its libraries, or fork a worker and write its pid and then its exit code to a pipe."""
    own, clients, watched = first["descriptors"]
    requests = _channel(own)
    reports: dict[int, tuple[int, int]] = first.setdefault("reports", {})  # a worker's pipe, and who asked for it
    refused: set[str] = first.setdefault("refused", set())

    def reap(*_: object) -> None:
        """Also as a signal handler, so that a loader which closes need not wait for another's imports."""
        for pid in list(reports):
            with suppress(ChildProcessError):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    _report(report := reports.pop(pid)[0], os.waitstatus_to_exitcode(ended[1]))
                    os.close(report)
                    for helper in [each for each, (_, parent) in reports.copy().items() if parent == pid]:
                        with suppress(ProcessLookupError):
                            os.kill(helper, signal.SIGKILL)

    def preload(setting: Setting) -> None:
        with suppress(OSError):  # The worker says that its folder is gone.
            _adopt(setting)
        for name in setting["libraries"]:
            if (library := name.partition(".")[0]) not in refused and not import_forkably(name):
                refused.add(library)
                _start_again(first | setting | {"parent": first["parent"]})

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, reap)
    with suppress(ImportError):  # Each worker's engine would import it.
        importlib.import_module("uvloop")
    preload(first)
    while os.getppid() == first["parent"]:
        reap()
        ready = wait([requests, woken], 0.5)
        if woken in ready:
            os.read(woken, 4096)
        if requests not in ready:
            continue
        sent, *ends = socket.recv_fds(requests, 1, 3)[1]
        with open(sent, "rb") as file:
            setting = pickle.load(file)
        if not ends:
            preload(setting)
            continue
        channel, report = ends
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for each in (requests.detach(), watched, woken, wake, report, *(pipe for pipe, _ in reports.values())):
                os.close(each)
            _work(channel, clients, setting)
        os.close(channel)
        _report(report, pid)
        reports[pid] = (report, setting["parent"])
    os._exit(0)  # The kernel ends the workers.


def _start_again(setting: Setting) -> NoReturn:
    """The only way to undo an import. The process stays the same, so it keeps its workers and its waiting requests."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with _in_file(setting) as file:
        for descriptor in (file, *setting["descriptors"], *(pipe for pipe, _ in setting["reports"].values())):
            os.set_inheritable(descriptor, True)
        os.execve(sys.executable, _command(file), setting["environment"])


def _command(setting: int) -> list[str]:
    return [sys.executable, "-P", "-c", _BOOT, str(setting)]


def _channel(descriptor: int) -> socket.socket:
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)  # whatever the default timeout
    return channel


def _report(descriptor: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(descriptor, _NUMBER.pack(number))


def _adopt(setting: Setting) -> None:
    for name in os.environ.keys() - setting["environment"].keys():
        del os.environ[name]
    os.environ.update(setting["environment"])
    sys.path[:], sys.argv[:] = setting["path"], setting["argv"]
    importlib.invalidate_caches()
    os.chdir(setting["folder"])


def _work(channel: int, requests: int, setting: Setting) -> None:
    code, leave = 1, os._exit
    try:
        os.set_inheritable(channel, False)
        os.set_inheritable(requests, False)
        _adopt(setting)
        seed_globals(secrets.randbits(128))  # for what the user's modules draw as they are imported
        _kept.append(ForkServer(_channel(requests)).__enter__())  # for this worker's own helpers
        serve(Connection(channel), setting["parent"], True, None)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        leave(code)


class _Parent:
    """Stands for the server's process in one of its workers, which never outlives it."""

    returncode = -signal.SIGTERM

    def poll(self) -> None: ...

    def kill(self) -> None: ...

    def wait(self) -> int:
        return self.returncode


_Process: TypeAlias = "subprocess.Popen[bytes] | _Parent"


class _Forked:
    """Its first report is its pid, which takes until the fork server has started."""

    def __init__(self, reports: int, fork_server: _Process) -> None:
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


def _setting() -> Setting:
    paths = {"folder": os.getcwd(), "path": sys.path, "argv": sys.argv}
    return {"parent": os.getpid(), "environment": dict(os.environ), **paths}


@contextmanager
def _in_file(setting: Setting) -> Iterator[int]:
    """A connection would block if its reader were stopped."""
    with open(anonymous_file(), "w+b") as file:
        pickle.dump(setting, file)
        file.seek(0)
        yield file.fileno()


def _inherited() -> list[object]:
    """What a process gets from this one only as it starts. Any variable counts: a library may read it on import."""
    found: list[object] = [dict(os.environ), os.getpriority(os.PRIO_PROCESS, 0)]
    for stream in (1, 2):
        with suppress(OSError):
            found.append(os.fstat(stream)[1:3])  # its inode and device
    with suppress(OSError):
        found += re.findall(rb"\n(?:Umask|Uid|Gid|Groups|Cpus_allowed):.*", Path("/proc/self/status").read_bytes())
        found.append(Path("/proc/self/limits").read_bytes())
    return found


class ForkServer:
    """It runs for as long as anybody is inside `with`."""

    def __init__(self, parents: socket.socket | None = None) -> None:
        """With the socket of the server that this process was forked from, it is that one."""
        self.inherited = _inherited()
        self._lock = threading.Lock()
        self._ends = ExitStack()  # ours, of its socket and its pipe
        self._process: _Process | None = _Parent() if parents else None
        self._requests: Any = parents and self._ends.enter_context(parents)
        self._libraries: set[str] = set()
        self._late: _Process | None = None  # the last that was killed for taking too long
        self._users: list[None] = []  # No lock: the garbage collector may close a loader on a thread that holds it.
        _servers.add(self)

    def __enter__(self) -> "ForkServer":
        self._users.append(None)
        return self

    def __exit__(self, *_: object) -> None:
        self._users.pop()
        if not self._users:
            with self._lock:
                self._stop()

    def _stop(self) -> None:
        if self._process is not None:
            self._ends.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def disown(self) -> None:
        """In a forked child, which must neither end its parent's server nor keep it running."""
        self._lock, process, self._process = threading.Lock(), self._process, None
        self._ends.close()
        if process is not None:
            process.returncode = 0  # or it warns that it still runs

    def preload(self, libraries: set[str]) -> None:
        """Starts it if need be, and waits neither for that nor for the imports."""
        with self._lock, launch.starting:
            running, news = self._process, libraries - self._libraries
            self._libraries |= news
            if self._running() is running and news:
                self._send(self._preloading())

    def _preloading(self) -> Setting:
        return _setting() | {"libraries": sorted(self._libraries)}

    def _send(self, setting: Setting, *ends: int) -> None:
        """In one piece, since the workers share the socket."""
        with (
            suppress(ConnectionError),
            _in_file(setting) as file,
        ):  # If it has just died, that shows as a worker's death.
            socket.send_fds(self._requests, [b"\1"], [file, *ends])

    def launch(self, unwanted: threading.Event) -> launch.Launched:
        timer = StartTimer()
        with ExitStack() as if_failed:
            with self._lock, launch.starting, ExitStack() as sent:
                fork_server = self._running()
                ours, theirs = Pipe()
                if_failed.enter_context(ours), sent.enter_context(theirs)
                reports, report = os.pipe()
                if_failed.callback(os.close, reports), sent.callback(os.close, report)
                self._send(_setting(), theirs.fileno(), report)
            if not timer.wait(lambda timeout: unwanted.is_set() or wait([reports], timeout), _LOOK_EVERY):
                self._late = fork_server
                fork_server.kill()
            if self._late is fork_server:  # Every start that waited for it fails, or each would wait as long again.
                names = ", ".join(sorted({"torch", *(name.partition(".")[0] for name in self._libraries)}))
                raise timer.error(f"the interpreter that workers are forked from was stopped, or importing {names}")
            if unwanted.is_set():  # A worker that is forked all the same finds its connection closed, and ends.
                raise LoaderError("the loader was closed while a worker was starting")
            if_failed.pop_all()
        return launch.Launched(_Forked(reports, fork_server), ours, b"")

    def _running(self) -> _Process:
        if self._process is not None and self._process.poll() is None:
            return self._process
        self._stop()
        self.inherited = _inherited()
        with launch.interrupts_deferred(), ExitStack() as kept, ExitStack() as sent:
            ours, theirs = socket.socketpair()
            self._requests, _ = kept.enter_context(ours), sent.enter_context(theirs)
            ours.setblocking(True)
            watched, held = os.pipe()
            kept.callback(os.close, held), sent.callback(os.close, watched)
            descriptors = (theirs.fileno(), ours.fileno(), watched)
            setting = sent.enter_context(_in_file(self._preloading() | {"descriptors": descriptors}))
            # In a group of its own, where the terminal's Ctrl-C does not reach it or its workers.
            self._process = subprocess.Popen(
                _command(setting),
                pass_fds=[setting, *descriptors],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._ends = kept.pop_all()
            _kill_on_close(watched, self._process.pid)
        return self._process


def _kill_on_close(pipe: int, pid: int) -> None:
    """The kernel kills the process once the pipe's other end is closed, even in the middle of an import.

    The signal for a parent's death would come when the thread that started it ends.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # It also looks for its parent between requests.
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


_servers: "weakref.WeakSet[ForkServer]" = weakref.WeakSet()
_kept: list[ForkServer] = []  # the one that new loaders use, if any
_choosing = threading.Lock()


@contextmanager
def fork_server_for(modules: Iterable[str]) -> Iterator[ForkServer]:
    """The process's server, which begins to import the libraries that these modules need.

    One that has become outdated is replaced, and ends when its last user leaves.
    """
    with ExitStack() as using:
        with _choosing:
            if not _kept or _kept[0].inherited != _inherited():
                release_fork_server()
                _kept.append(ForkServer().__enter__())
            server = using.enter_context(_kept[0])
        server.preload(libraries_behind(modules))
        yield server


def release_fork_server() -> None:
    while _kept:
        _kept.pop().__exit__()


def _after_fork() -> None:
    _choosing._at_fork_reinit()  # type: ignore[attr-defined]
    _kept.clear()
    for server in _servers:
        server.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
weakref.finalize(ForkServer, release_fork_server)  # Finalizers run last first, so this follows every loader's.
