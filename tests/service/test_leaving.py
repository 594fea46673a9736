"""A member of a job whose connection fails just as it leaves."""

import contextlib
import socket
import threading
from itertools import islice

import pytest

from aioloader import Loader, Server, connect, source


class Relay:
    """Leads to a server. Once `broken`, it passes on nothing from its first client, and cuts it off when it speaks."""

    def __init__(self, server):
        self.broken = False
        self._port = int(server.address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._threads = [], []
        self._start(self._accept)

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments))
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._start(self._copy, near, far, not self._sockets)
                self._start(self._copy, far, near, False)
                self._sockets += [near, far]

    def _copy(self, origin, target, may_break):
        with contextlib.suppress(OSError):
            while (data := origin.recv(1 << 16)) and not (may_break and self.broken):
                target.sendall(data)
        for each in (origin, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()


@pytest.mark.parametrize("steps", [3, 10], ids=["in mid-epoch", "at its end"])
def test_acknowledgements_that_went_into_a_cut_connection_are_sent_again(steps):
    with Server(source(range(10)), port=0) as server, contextlib.closing(Relay(server)) as relay:
        with Loader(connect(relay.address, job="job")) as leaver:
            batches = iter(leaver)
            seen = list(islice(batches, steps))
            relay.broken = True
        with Loader(connect(server.address, job="job")) as other:
            assert sorted(seen + list(other)) == list(range(10))
