"""Sending a file descriptor over a multiprocessing connection."""

import os
import sys
from multiprocessing import reduction
from typing import Any


def send_descriptor(connection: Any, descriptor: int, pid: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.get_osfhandle(descriptor)
    reduction.send_handle(connection, descriptor, pid)


def receive_descriptor(connection: Any) -> int:
    handle: int = reduction.recv_handle(connection)
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(handle, os.O_RDWR)
    os.set_inheritable(handle, False)
    return handle
