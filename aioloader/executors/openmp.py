"""Keeping torch's operators on the calling thread, which would otherwise start an OpenMP team of its own."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress

import torch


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
