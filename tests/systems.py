"""Marks for the tests of what only some operating systems have."""

import sys

import pytest

WINDOWS = sys.platform == "win32"
needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows has no POSIX signals")
needs_rlimit = pytest.mark.skipif(WINDOWS, reason="Windows has no resource limits to lower")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers from a fresh interpreter")
