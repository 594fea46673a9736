"""Sending a file descriptor over a multiprocessing connection.

multiprocessing's own way waits for the receiver to answer, on macOS and from Python 3.14 everywhere. A worker that
is still starting would then hold up its parent, and every worker after it.
"""

import errno
import os
import socket
import sys
import time
from multiprocessing import reduction
from typing import Any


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
