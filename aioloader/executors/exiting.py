"""Keeping a thread that is stuck in torch from taking the exit code with it.

Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. Through torch's
C++ frames that calls `std::terminate`, which aborts. Only glibc unwinds in this way.
"""

import ctypes
import platform
import threading
import weakref

from aioloader.executors.thread_group import OwnThread


def _park_stuck_threads() -> None:
    if not any(isinstance(each, OwnThread) for each in threading.enumerate()) or platform.libc_ver()[0] != "glibc":
        return
    # Such a thread now sleeps until the process has gone, as it does from Python 3.14.
    ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE(ctypes.CDLL(None).pause)


def guard_exit() -> None:
    """Call it before any loader is made: finalizers run last first, so this then follows the closing of them all."""
    weakref.finalize(OwnThread, _park_stuck_threads)
