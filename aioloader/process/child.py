"""The life of a worker process: one request at a time, until it is told to stop or its parent is gone."""

import ctypes
import errno
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing import reduction
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from aioloader.executors import pickling
from aioloader.process.memory import Reply, SharedPool
from aioloader.process.shared_pickle import SharedPickle
from aioloader.process.status import STACKS_ASKED, Status, leave_call, open_status, write_dump

# Sending a file descriptor over a multiprocessing connection.
#
# multiprocessing's own way waits for the receiver to answer, on macOS and from Python 3.14 everywhere. A worker that
# is still starting would then hold up its parent, and every worker after it.


def send_descriptor(connection: Any, descriptor: int, pid: int) -> None:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # `reduction.send_handle` grants only writing, which is not enough to map a file.
        access = _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
        connection.send(reduction.DupHandle(msvcrt.get_osfhandle(descriptor), access, pid))
        return
    with _socket_of(connection) as channel:
        while True:
            try:
                socket.send_fds(channel, [b"\1"], [descriptor])
                return
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # macOS says so, in place of waiting, while its buffer is full.
                    raise
            time.sleep(0.001)


def receive_descriptor(connection: Any) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(reduction.recv_handle(connection), os.O_RDWR | os.O_NOINHERIT)
    with _socket_of(connection) as channel:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not message:
        raise EOFError
    if not descriptors:
        raise RuntimeError("a file descriptor did not arrive: too many may be open (see `ulimit -n`)")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def _socket_of(connection: Any) -> socket.socket:
    channel = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    channel.setblocking(True)  # A default timeout would have made the connection itself non-blocking.
    return channel


# By default it is ignored, so it cannot kill a worker that is still starting; nor do job schedulers use it.
STACK_SIGNAL = getattr(signal, "SIGURG", None)
_PR_SET_PDEATHSIG = 1
_NO_CRASH_DIALOG = 0x0003  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
_exit = os._exit
T = TypeVar("T")


class Service:
    """What a worker is for. It is made in the parent, and sent or inherited."""

    def parts(self) -> Mapping[str, object]:
        """What it holds of the user's, by name, for the error if that cannot be pickled."""
        raise NotImplementedError

    def open(self, status: Status, pool: SharedPool, stack: ExitStack) -> Callable[[Any], Any]:
        """Prepares in the worker, and returns the function from a request to its reply."""
        raise NotImplementedError

    def host(self, answer_requests: Callable[[], None]) -> None:
        """On the main thread. Calls what it is given, there or on another thread, and returns after that has."""
        answer_requests()

    def picklable(self, reply: Any) -> Any:
        """What to send in place of a reply that cannot be pickled: errors where its bad parts were."""
        raise NotImplementedError

    def packed(self, pack: Callable[["Service"], T]) -> T:
        try:
            return pack(self)
        except Exception as error:
            raise pickling.unsendable_among(self.parts(), error) from None

    def reply(self, answer: Callable[[Any], Any], request: Any, pack: Callable[[Any], T]) -> T:
        try:
            reply = answer(request)
        except SystemExit as request_to_exit:
            exit_as_asked(request_to_exit)
        try:
            return pack(reply)
        except Exception:
            return pack(pickling.ByValue(self.picklable(reply)))


_dump_descriptor: list[int] = []  # where stacks are written


def exit_as_asked(request: SystemExit) -> NoReturn:
    """`sys.exit()` in a sample ends its worker, not the user's program, and leaves its stack as a crash does."""
    if not isinstance(request.code, int | None):
        print(request.code, file=sys.stderr, flush=True)
    write_dump(_dump_descriptor[0], traceback.extract_tb(request.__traceback__))
    _exit(request.code or 0 if isinstance(request.code, int | None) else 1)


def die_with_parent_thread() -> None:
    """The kernel's way works even while the worker is stuck in C code with the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(connection: Any, parent: int, tied: bool, inherited: Service | None) -> None:
    """`tied`: the thread that started this process lives as long as the process is needed."""
    if tied:
        die_with_parent_thread()
    gc.freeze()  # What a fork inherited is not ours to finalize, nor to touch.
    _take_over_signals()
    threading.Thread(target=_watch, args=(parent, os.getppid()), daemon=True).start()
    warnings: list[str] = []
    pool = SharedPool(warnings.append)

    def send(wrapped: Reply, descriptors: list[int]) -> None:
        if threading.current_thread() is threading.main_thread():  # The page shows that thread's calls.
            leave_call(status)
        connection.send_bytes(pickle.dumps((wrapped, warnings[:1])))
        for descriptor in descriptors:
            send_descriptor(connection, descriptor, parent)
            os.close(descriptor)

    def answer_requests() -> None:
        with suppress(EOFError, ConnectionError):
            while message := connection.recv_bytes():
                request = pickling.unpack_with(unpickler := pickle.Unpickler(io.BytesIO(message)))
                pool.release(unpickler.load())  # The segments that the parent has let go of follow each request.
                del unpickler
                send(*service.reply(answer, request, pool.wrap))
                del request

    with suppress(EOFError, ConnectionError), ExitStack() as stack:
        status = open_status(descriptor := receive_descriptor(connection))
        os.close(descriptor)
        dump_stacks_to(receive_descriptor(connection))
        if STACK_SIGNAL is None:
            threading.Thread(target=_dump_when_asked, args=(status,), daemon=True).start()
        _prepare_libraries()
        connection.send_bytes(b"")  # Hello. On Windows, a large write to a child that has died would never end.
        packed = connection.recv_bytes()
        try:
            service: Any = inherited or pickling.unpack(packed)
            del packed
            if isinstance(service, SharedPickle):
                service = service.unpack(receive_descriptor(connection))
            answer = service.open(status, pool, stack)
        except BaseException as error:
            return send(*pool.wrap(pickling.portable_error(error)))
        send(*pool.wrap(None))
        service.host(answer_requests)


def _prepare_libraries() -> None:
    """Takes the generators' locks without drawing, so that a fork that inherited one held is stuck before hello."""
    torch.set_num_threads(1)
    torch.get_rng_state()
    np.random.random(0)


def _dump_when_asked(status: Status) -> None:
    """For Windows, which has no signal to ask with. Unlike the signal's handler, this needs the GIL."""
    answered, main = 0, threading.main_thread().ident or 0
    while True:
        time.sleep(0.05)
        if answered != (answered := status[STACKS_ASKED]):
            write_dump(_dump_descriptor[0], traceback.extract_stack(sys._current_frames()[main]))


def _take_over_signals() -> None:
    """Ctrl-C reaches the whole process group, and is the parent's to act on."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOG)  # A crashed worker would live until it was answered.
    else:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def dump_stacks_to(descriptor: int) -> None:
    faulthandler.disable()
    faulthandler.enable(descriptor, all_threads=False)
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)
    _dump_descriptor[:] = [descriptor]

    def dump_and_leave(status: int) -> NoReturn:
        faulthandler.dump_traceback(descriptor, all_threads=False)
        _exit(status)

    os._exit = dump_and_leave


def _watch(parent: int, starter: int) -> None:
    if sys.platform == "win32":
        multiprocessing.parent_process().join()
    else:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        # A killed parent keeps its pid until it is reaped, and a fork server outlives it.
        known = multiprocessing.parent_process()
        with suppress(ProcessLookupError):
            while os.getppid() == starter and (known is None or known.is_alive()):
                os.kill(parent, 0)
                time.sleep(0.5)
    _exit(1)
