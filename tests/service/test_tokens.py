"""Who may connect, and what the other side learns."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from aioloader import Loader, LoaderError, connect, source
from aioloader.service.protocol import Decoder, frame
from tests.service.test_service import dial, greet, last_words, serving
from tests.support import load

ONE = source([1])


def test_a_default_server_serves_its_owner_alone(home, tmp_path, monkeypatch):
    with serving(ONE) as server:
        assert load(connect(server.address)) == [1]
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("USERPROFILE", str(tmp_path))
        with pytest.raises(LoaderError, match=r"needs a token.*token="):
            load(connect(server.address))
        with serving(ONE), pytest.raises(LoaderError, match="token is wrong"):
            load(connect(server.address))
        assert load(connect(server.address, token=(home / ".aioloader/token").read_text())) == [1]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_the_token_file_is_private_and_outlasts_a_server(home):
    file, tokens = home / ".aioloader/token", set()
    for _ in range(2):
        with serving(ONE):
            tokens.add(file.read_text())
    assert len(tokens) == 1 and file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    with pytest.raises(LoaderError, match=r"other users .* delete it"), serving(ONE):
        pass


def test_a_home_that_cannot_hold_a_token_asks_for_one(home):
    (home / ".aioloader").touch()
    with pytest.raises(LoaderError, match="AIOLOADER_TOKEN"), serving(ONE):
        pass


def test_a_client_with_a_token_refuses_a_server_without_it(home):
    with serving(ONE, insecure=True) as server:
        assert load(connect(server.address)) == [1] and not list(home.iterdir())
        with pytest.raises(LoaderError, match="may not be your server"):
            load(connect(server.address, token="secret"))


def frames_from(peer):
    decoder = Decoder(4096)
    while count := peer.recv_into(decoder.space):
        yield from (each for each in decoder.advance(count) if each.kind != "ping")


@pytest.mark.parametrize(("then", "message"), [("welcome", "may not be your server"), ("end", "out of turn")])
def test_another_listener_learns_no_token_is_not_believed_and_cannot_use_the_proof(then, message):
    def listen():
        with listener.accept()[0] as peer, contextlib.closing(frames_from(peer)) as frames:
            heard = [next(frames)]
            greet(peer, frame("challenge", nonce=bytes(32)))
            heard.append(next(frames))
            peer.sendall(frame(then, proof=heard[1].fields["proof"]).encode()[0])
            return [*heard, *frames]

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        pipeline = connect(f"127.0.0.1:{listener.getsockname()[1]}", token="secret")
        with pytest.raises(LoaderError, match=message), Loader(pipeline) as loader:
            next(iter(loader))  # `list` would also ask for the length, on a connection of its own.
    assert [each.kind for each in listening.result()] == ["hello", "proof"]
    assert "secret" not in repr(listening.result())
    with serving(ONE, token="secret") as server:
        greet(peer := dial(server), *listening.result())
        assert b"token is wrong" in last_words(peer)
