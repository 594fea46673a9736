"""Marks for the tests of what only some operating systems have."""

import ctypes
import sys

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
needs_trio = pytest.mark.skipif(WINE, reason="trio cannot start under Wine, which lacks a socket call")
raises_in_torch = pytest.mark.skipif(WINE, reason="an error in torch's C++ code corrupts the heap under Wine")
needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows has no POSIX signals")
needs_rlimit = pytest.mark.skipif(WINDOWS, reason="Windows has no resource limits to lower")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers from a fresh interpreter")
# Every worker is a new interpreter on Windows, which is the point of some slow tests and makes other tests slow.
_UNMARKED = pytest.mark.skipif(False, reason="")
slow_on_windows = pytest.mark.slow if WINDOWS else _UNMARKED
slow_elsewhere = _UNMARKED if WINDOWS else pytest.mark.slow


def shows_line(fault):
    """Whether a fault of `tests.faulty` leaves a stack. On Windows, a worker needs the GIL to give one when asked."""
    return fault != "killed" and not (WINDOWS and fault == "c loop")
