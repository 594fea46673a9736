"""The threads of one loader, so that closing can wait for them and name those that stay."""

import ctypes
import platform
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import torch

from aioloader.errors import log
from aioloader.executors.stacks import thread_stack
from aioloader.tensors.device import current_gpu

# Keeping torch's operators on the calling thread, which would otherwise start an OpenMP team of its own.


def _find_setters() -> list[Callable[[int], object]]:
    """Those that torch is linked to. Outside Windows, a lookup also searches a library's dependencies."""
    names = ["libiomp5md.dll", "torch_cpu.dll"] if sys.platform == "win32" else [torch._C.__file__]
    found: list[Callable[[int], object]] = []
    for name in names:
        for symbol in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
            with suppress(OSError, AttributeError):  # a build without OpenMP, or without MKL
                found.append(getattr(ctypes.PyDLL(name), symbol))
    return found


_SETTERS = _find_setters()


def use_one_thread() -> None:
    """For the calling thread alone. `torch.set_num_threads` would also set the count of every later thread."""
    torch.get_num_threads()  # A thread's first call applies the process's setting, which would later undo ours.
    for setter in _SETTERS:
        setter(1)


CALL_GRACE = 1.0  # how long closing waits for a thread that is inside the user's function
EXIT_GRACE = 10.0  # and for one that is leaving a `setup`

_cpu_clocks: dict[int, int] = {}  # of running threads
_ended_cpu = [0.0]


def use_gpu(index: int) -> None:
    """Makes it the calling thread's current CUDA device. Choosing 0 on a new thread leaves CUDA untouched."""
    try:
        if index != current_gpu():
            torch.cuda.set_device(index)
    except RuntimeError as error:  # The thread must go on, or whoever waits for it would hang.
        log.warning("cannot make cuda:%d current in %s: %s", index, threading.current_thread().name, error)


class OwnThread(threading.Thread):
    """A daemon, because a thread cannot be killed and must not block exit.

    It starts on the CUDA device of the thread that made it. Unless `parallel`, torch's operators use it alone.
    """

    def __init__(self, name: str, target: Callable[[], None], *, parallel: bool = False) -> None:
        super().__init__(name=f"aioloader-{name}", target=target, daemon=True)
        self.doing: Callable[[], str] | None = None  # set while it is in a call that may never return
        self.given_up = False
        self.gpu = current_gpu()
        self._parallel = parallel

    def run(self) -> None:
        if not self._parallel:
            use_one_thread()
        use_gpu(self.gpu)
        if hasattr(time, "pthread_getcpuclockid"):
            _cpu_clocks[threading.get_ident()] = time.pthread_getcpuclockid(threading.get_ident())
        try:
            super().run()
        finally:
            if _cpu_clocks.pop(threading.get_ident(), None) is not None:
                _ended_cpu[0] += time.thread_time()


def own_threads_cpu() -> float:
    """The CPU seconds of all of aioloader's threads in this process. It stays 0 where Python cannot tell, off Linux."""
    seconds = _ended_cpu[0]
    for clock in _cpu_clocks.copy().values():
        with suppress(OSError):  # It has just ended, or stayed in the parent of a fork.
            seconds += time.clock_gettime(clock)
    return seconds


class SingleThread:
    """At most one thread, which can be waited for after a Ctrl-C in `start`, and in a forked child.

    After a Ctrl-C nobody knows whether the thread was launched. So it runs only if it gets into `_chosen` before
    another does, or before `close` puts None there.
    """

    def __init__(self) -> None:
        self.ended: Future[None] = Future()
        self._chosen: dict[str, OwnThread | None] = {}  # `setdefault` is atomic, and no interrupt can leave it locked

    @property
    def started(self) -> bool:
        return bool(self._chosen)

    @property
    def forked(self) -> bool:
        """This is a child process, and the thread stayed in the parent."""
        thread = self._chosen.get("thread")
        return thread is not None and not (thread.is_alive() or self.ended.done())

    def start(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            if self._chosen.setdefault("thread", thread) is thread:
                try:
                    target()
                finally:
                    self.ended.set_result(None)

        thread = OwnThread(name, run)
        thread.start()
        self._chosen.setdefault("thread", thread)

    def close(self) -> bool:
        """Lets none start from now on. Whether there is one to wait for."""
        return self._chosen.setdefault("thread", None) is not None and not self.forked

    def join(self) -> None:
        if thread := self._chosen.setdefault("thread", None):
            thread.join()


class ThreadGroup:
    def __init__(self) -> None:
        self.gpu = current_gpu()  # the current CUDA device of its threads
        self._threads: list[OwnThread] = []
        self._lock = threading.Lock()

    def start(self, thread: OwnThread) -> None:
        with self._lock:
            self._threads = [each for each in self._threads if each.is_alive()]
            thread.gpu = self.gpu
            thread.start()
            self._threads.append(thread)

    def join(self) -> None:
        """Waits for threads that have been told to end."""
        started = time.monotonic()
        for thread in self._threads:
            if not thread.given_up:
                thread.join(max(0.0, started + CALL_GRACE - time.monotonic()))
            if thread.doing is None:
                thread.join(max(0.0, started + EXIT_GRACE - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    "thread %s is still %s, and is left behind; it cannot block exit:\n%s",
                    thread.name,
                    doing() if (doing := thread.doing) else "cleaning up",
                    thread_stack(thread.ident),
                )


# Keeping a thread that is stuck in torch from taking the exit code with it.
#
# Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. Through torch's
# C++ frames that calls `std::terminate`, which aborts. Only glibc unwinds in this way.


def _park_stuck_threads() -> None:
    if not any(isinstance(each, OwnThread) for each in threading.enumerate()) or platform.libc_ver()[0] != "glibc":
        return
    # Such a thread now sleeps until the process has gone, as it does from Python 3.14.
    ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE(ctypes.CDLL(None).pause)


def guard_exit() -> None:
    """Call it before any loader is made: finalizers run last first, so this then follows the closing of them all."""
    weakref.finalize(OwnThread, _park_stuck_threads)
