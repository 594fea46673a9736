"""A server under Ctrl-C as it starts and stops, and in a forked child. The leak check finds what they leave."""

import os
import threading
from itertools import count

import pytest

from aioloader import Server, source
from tests.engine.test_interruptions import CtrlC, at_every_call
from tests.support import run_script


def numbers():
    return source(range(4)).batch(2, collate=list)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aioloader")]


def test_ctrl_c_at_any_point_of_starting_and_closing_leaves_a_server_that_closes():
    for at in count():
        server, ctrl_c = Server(numbers, port=0), CtrlC(at)
        try:
            with at_every_call(ctrl_c), server:
                pass
        except KeyboardInterrupt:
            server.close()
        assert not our_threads()
        if ctrl_c.left >= 0:
            break
    assert at > 10


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.parametrize("how", ["with", "async with"])
async def test_ctrl_c_inside_the_start_of_its_thread_leaves_nothing_listening(how, launched, interrupt_start):
    server, threads = Server(numbers, port=0), interrupt_start(launched)
    with pytest.raises(KeyboardInterrupt):
        server.__enter__() if how == "with" else await server.__aenter__()
    for thread in threads:
        thread.join(20)
    assert not our_threads()


def test_a_loop_that_cannot_be_made_is_an_error_and_no_hang(monkeypatch):
    def new_loop():
        raise OSError("too many open files")

    monkeypatch.setattr("aioloader.service.server.new_loop", new_loop)
    with pytest.raises(OSError, match="too many"), Server(numbers, port=0):
        pass


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_closes_at_once_and_neither_stops_the_server_nor_keeps_its_port(tmp_path):
    code = """
        import asyncio, os, signal, socket, sys
        from aioloader import Loader, Server, connect, source

        ours, theirs = socket.socketpair()
        with Server(source(range(4)).batch(2, collate=list), port=0, drain=0) as server:
            if not os.fork():
                signal.alarm(20)
                server.close()
                asyncio.run(server.aclose())
                theirs.send(b"1")
                theirs.recv(1)
                os._exit(0)
            theirs.close()
            assert ours.recv(1), "the child hung"
            with Loader(connect(server.address)) as loader:
                assert list(loader) == [[0, 1], [2, 3]]
        if sys.platform == "linux":
            socket.create_server(("127.0.0.1", int(server.address.rpartition(":")[2]))).close()
        ours.send(b"1")
        os.wait()
    """
    done = run_script(tmp_path, code)
    assert done.returncode == 0, done.stderr
