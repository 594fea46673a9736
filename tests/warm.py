"""Starting Python without waiting for `import torch`.

On Linux, one single-threaded server imports torch and forks for each command. The fork becomes a real child of the
process that asked for it, so waiting, signals and the leak check work as they do for any other child.
"""

import atexit
import compileall
import contextlib
import ctypes
import gc
import importlib.machinery
import inspect
import multiprocessing.process
import os
import pickle
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

_PRELOAD = ["torch", "numpy.random", "aiohttp", "anyio", "cloudpickle", "filelock", "msgpack"]
_PIPES = ["p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"]
_PR_SET_CHILD_SUBREAPER = 36
_PACKAGE = Path(__file__).parents[1] / "aioloader"
_FORK_SERVER = "aioloader.process.fork_server"
_execute_child = subprocess.Popen._execute_child
_lock = threading.Lock()
_address = None
server_pid = None


def _python_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith("PYTHON") and name != "PYTHONPATH"}


_SETTINGS = _python_settings(os.environ)
_OWNER = os.getpid()


class Popen(subprocess.Popen):
    """`subprocess.Popen`, but `[sys.executable, ...]` with a script, `-c` or `-m` starts with torch imported.

    The program has its own folder, arguments, environment, streams and random seeds, imports aioloader itself, and
    exits as an interpreter does. All programs share one hash seed, and of the variables that torch reads on import
    only OMP_NUM_THREADS has an effect. Any other command, or a changed PYTHON* setting, starts in the usual way.

    With `nested=True`, the interpreters that the program starts through `subprocess` are forked too.
    """

    def __init__(self, *arguments, nested=False, **options):
        self._nested = nested
        super().__init__(*arguments, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(_execute_child).bind(self, *arguments).arguments
        environment = dict(os.environ if given["env"] is None else given["env"])
        if not _can_fork(given["args"], environment) or given["shell"] or given["preexec_fn"]:
            return _execute_child(self, *arguments)
        streams = [given["p2cread"], given["c2pwrite"], given["errwrite"]]
        descriptors = {number: number if end == -1 else end for number, end in enumerate(streams)}
        descriptors |= {number: number for number in given["pass_fds"]}
        request = {
            "arguments": [os.fspath(argument) for argument in given["args"][1:]],
            "folder": os.path.abspath(given["cwd"] or "."),
            "environment": environment,
            "numbers": list(descriptors),
            "new_session": given["start_new_session"],
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "nested": getattr(self, "_nested", False),
        }
        with _lock:
            self.pid = _ask(request, list(descriptors.values()), _is_fork_server(request))
        self._child_created = True
        self._close_pipe_fds(*(given[name] for name in _PIPES))


def _can_fork(command, environment):
    if sys.platform != "linux" or os.getpid() != _OWNER or _python_settings(environment) != _SETTINGS:
        return False
    if not isinstance(command, list | tuple) or command[0] != sys.executable:
        return False
    first = next((str(argument) for argument in command[1:] if argument != "-P"), "-")
    return first in ("-c", "-m") or not first.startswith("-")


def _is_fork_server(request):
    """Nearly every test with workers starts one, so a second server has imported this tree's aioloader for them."""
    found = _FORK_SERVER + " import run" in str(request["arguments"]) and importlib.machinery.PathFinder.find_spec(
        "aioloader"
    )
    return found and found.origin == str(_PACKAGE / "__init__.py")


def _listen():
    global _address
    _address = os.path.join(tempfile.mkdtemp(prefix="warm"), "socket")
    return socket.create_server(_address, family=socket.AF_UNIX)


def _start_server():
    global server_pid
    with _listen() as listener:
        code = "__import__('warm').main()"
        command = [sys.executable, "-Pc", code, str(listener.fileno())]
        environment = {**os.environ, "PYTHONPATH": os.path.dirname(__file__)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        server = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], process_group=0, **pipes)
    server.stdin.close()
    with server.stdout, server.stderr:
        assert server.stdout.readline(), server.stderr.read().decode()
    server_pid = server.pid
    atexit.register(lambda: os.getpid() == _OWNER and (server.terminate(), server.wait()))


def _ask(request, descriptors, is_fork_server):
    if server_pid is None:
        _start_server()
    prctl = ctypes.CDLL(None).prctl
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as replies:
        server.connect(f"{_address}2" if is_fork_server and os.path.exists(f"{_address}2") else _address)
        # The server forks twice, and Linux gives the orphan to the nearest ancestor that asks for orphans.
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(server, [b"."], descriptors)
            server.sendall(pickle.dumps(request | {"group": os.getpgrp()}))
            return int(replies.read())
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def main():
    del sys.path[0]  # the folder of this file
    for name in _PRELOAD:
        importlib.import_module(name)
    compileall.compile_dir(_PACKAGE, quiet=2)  # even where imports cache nothing
    gc.freeze()  # or each program's exit would walk through torch
    owner, listener = os.getppid(), socket.socket(fileno=int(sys.argv[1]))
    second = socket.create_server(f"{listener.getsockname()}2", family=socket.AF_UNIX)
    if os.fork():
        print("ready", flush=True)
    else:
        listener, second = second, listener
        sys.path.insert(0, str(_PACKAGE.parent))
        importlib.import_module(_FORK_SERVER)
        del sys.path[0]
    second.close()
    _run(**_serve(listener, owner))


def _serve(listener, owner):
    """Returns only in a fork, with the request that it is to run."""
    parent, folder = os.getppid(), os.path.dirname(listener.getsockname())

    def leave(*_):
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    listener.settimeout(0.5)
    while os.getppid() == parent:
        with contextlib.suppress(TimeoutError, EOFError), listener.accept()[0] as client, client.makefile("rb") as sent:
            descriptors = socket.recv_fds(client, 1, 64)[1]
            request = pickle.load(sent)
            if (middle := os.fork()) == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                listener.close()
                _become_a_child_of(owner, client, request.pop("new_session"), request.pop("group"))
                return request | {"descriptors": descriptors}
            os.waitpid(middle, 0)
            for descriptor in descriptors:
                os.close(descriptor)
    leave()


def _become_a_child_of(owner, client, new_session, group):
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    with contextlib.suppress(OSError):
        os.setsid() if new_session else os.setpgid(0, group)
        while os.getppid() == middle:
            time.sleep(0.001)
        if os.getppid() == owner:
            return client.sendall(b"%d" % os.getpid())
    os._exit(1)


def _run(arguments, folder, environment, numbers, descriptors, blocked, nested):
    import fcntl

    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers + descriptors) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for number, descriptor in zip(numbers, spare, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if nested and (request := _fork_own_server(numbers)):
        return _run(**request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = folder, None
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    _run_main(arguments, [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(":") if each])


def _fork_own_server(numbers):
    """Only an ancestor can adopt a fork, so a program that starts others needs a server below it."""
    global server_pid, _OWNER
    _OWNER, listener = os.getpid(), _listen()
    if server_pid := os.fork():
        listener.close()
        subprocess.Popen._execute_child = Popen._execute_child
        return None
    os.setpgid(0, 0)
    with open(os.devnull, "r+b") as nothing:  # or whoever reads the program's output would wait for the server too
        for number in numbers:
            os.dup2(nothing.fileno(), number) if number < 3 else os.close(number)
    return _serve(listener, _OWNER)


def _run_main(arguments, path):
    safe = arguments[0] == "-P"
    first, *rest = arguments[safe:]
    start = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))
    sys.path[:0] = path if safe else [start, *path]
    names = vars(sys.modules["__main__"])
    if first == "-m":
        sys.argv[:] = [first, *rest[1:]]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), names)
    else:
        sys.argv[:], names["__file__"] = [first, *rest], os.path.abspath(first)
        exec(compile(Path(first).read_bytes(), names["__file__"], "exec"), names)
