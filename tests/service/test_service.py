"""An embedded server and its clients, over real sockets."""

import asyncio
import contextlib
import dataclasses
import random
import socket
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
import torch
import trio
import trustme

from aioloader import Loader, LoaderError, Server, StateError, connect, dumps, source
from aioloader.service.protocol import PREAMBLE, frame
from tests.resume import check_resume
from tests.service.pipelines import numbered
from tests.support import eventually, load, notes, settled, until_error


@contextlib.contextmanager
def serving(pipeline=numbered, limits=None, **options):
    server = Server(pipeline, port=0, drain=0, **options)
    server.limits = dataclasses.replace(server.limits, **(limits or {}))
    with server:
        yield server


def ids(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def dial(server):
    return socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2])), timeout=20)


def greet(peer, *frames):
    peer.sendall(PREAMBLE + b"".join(piece for each in frames for piece in each.encode()))


def last_words(peer):
    with peer:
        return b"".join(iter(lambda: peer.recv(4096), b""))


@pytest.mark.parametrize("kind", ["tcp", "unix", "tls"])
def test_a_client_gets_the_epochs_that_a_local_loader_would(kind, tmp_path):
    theirs, ours = {"unix": tmp_path / "s"} if kind == "unix" else {}, {}
    if kind == "tls":
        authority, theirs["ssl"] = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(theirs["ssl"])
        authority.configure_trust(ours.setdefault("ssl", ssl.create_default_context()))
    with serving(**theirs) as server, Loader(numbered, seed=3) as local:
        assert server.address.startswith(f"{kind}://")
        with Loader(connect(server.address, **ours), seed=3) as remote:
            for steps in (None, 5, None):
                assert dumps(list(islice(remote, steps))) == dumps(list(islice(local, steps)))
        if kind == "tls":
            with pytest.raises(LoaderError, match="certificate"):
                load(connect(server.address))
    assert not (tmp_path / "s").exists()


def test_large_batches_are_the_clients_own():
    with serving(source(range(40)).map(lambda n: np.full(100_000, n, np.float32)).batch(2)) as server:
        batches = load(connect(server.address))
    assert torch.equal(torch.cat(batches), torch.arange(40.0)[:, None].expand(40, 100_000))


@pytest.mark.parametrize("library", [asyncio, trio])
def test_embedded_the_pipelines_async_code_runs_on_the_embedders_loop(library):
    async def where(n):
        await library.sleep(0)
        return threading.get_ident()

    async def main():
        async with Server(source(range(3)).map(where), port=0) as server, Loader(connect(server.address)) as loader:
            return [each async for each in loader]

    assert (asyncio.run(main()) if library is asyncio else trio.run(main)) == [threading.get_ident()] * 3


@pytest.mark.parametrize("ordered", [True, False])
def test_connect_resumes_at_every_cut(ordered):
    skipping = source(range(14)).shuffle(window=4).map(lambda n: n + 0 // (n % 5), errors="skip")
    with serving(skipping) as server:
        whole = check_resume(lambda c: connect(server.address).map(abs, concurrency=c), ordered=ordered)
        assert sorted(whole) == [n for n in range(14) if n % 5]
        with Loader(connect(server.address)) as loader:
            next(iter(loader))
            state = loader.state_dict()
    with (
        serving() as other,
        Loader(connect(other.address)) as loader,
        pytest.raises(StateError, match="another pipeline"),
    ):
        loader.load_state_dict(state)
        list(loader)


@pytest.mark.parametrize("job", [None, "j"])
def test_an_error_reaches_the_client_with_its_stage_and_sample(job):
    with serving(source(range(9)).map(lambda n: n // (n - 5), name="divide").batch(2)) as server:
        with Loader(connect(server.address, job=job)) as loader:
            found, error = until_error(loader)
        assert len(found) == 2 and type(error) is ZeroDivisionError
        assert "stage 'divide', on sample 5" in notes(error) and server.address in notes(error)
    with serving(source([object()])) as server, pytest.raises(TypeError, match="cannot encode a value of type object"):
        load(connect(server.address, job=job))


@pytest.mark.parametrize("then", [lambda each: each, lambda each: each.shuffle(window=7)], ids=["plain", "window"])
def test_three_clients_split_each_epoch_exactly(then):
    together = threading.Barrier(3)

    def client(address):
        with Loader(then(connect(address, job="j"))) as loader:
            epochs = []
            for _ in range(2):
                together.wait(20)
                epochs.append(ids(loader))
            return epochs

    with serving() as server, ThreadPoolExecutor(3) as pool:
        clients = list(pool.map(client, [server.address] * 3))
        for epoch in range(2):
            assert sorted(n for each in clients for n in each[epoch]) == list(range(400))
        assert all(each[0] + each[1] for each in clients)
        assert load(connect(server.address, job="j")) == []
        assert sorted(ids(load(connect(server.address, job="other")))) == list(range(400))


def test_what_a_leaving_client_had_read_ahead_goes_to_the_next():
    with serving() as server:
        found = ids(load(connect(server.address, job="j").take(7)))
        with Loader(connect(server.address, job="j")) as loader:
            found += ids(islice(loader, 5))
        assert sorted(found + ids(load(connect(server.address, job="j")))) == list(range(400))


def test_an_idle_member_holds_up_the_end_only_so_long_and_loses_nothing(caplog):
    with (
        serving(limits={"stragglers": 0.3}) as server,
        Loader(connect(server.address, job="j")) as idle,
    ):
        batches = iter(idle)
        found = ids([next(batches)]) + ids(load(connect(server.address, job="j")))
        assert "still hold" in caplog.text and sorted(found + ids(batches)) == list(range(400))


def test_the_clients_of_a_live_source_share_it():
    with serving(source(count())) as server:
        first, second = (load(connect(server.address).take(5)) for _ in range(2))
    assert not set(first) & set(second) and first == list(range(5))


@contextlib.contextmanager
def cutting_proxy(server):
    """It cuts each connection after a random number of bytes in one direction."""
    dice, threads = random.Random(0), []

    def carry(source, sink, left):
        with contextlib.suppress(OSError):
            while left and (data := source.recv(min(left, 65536))):
                sink.sendall(data)
                left -= len(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def relay(client, up, down):
        with client, dial(server) as behind:
            (other := threading.Thread(target=carry, args=(client, behind, up))).start()
            carry(behind, client, down)
            other.join()

    def accept():
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                threads.append(
                    threading.Thread(target=relay, args=(client, dice.randrange(3000), dice.randrange(400_000)))
                )
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (acceptor := threading.Thread(target=accept)).start()
        try:
            yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for thread in [acceptor, *threads]:
                thread.join()


@pytest.mark.parametrize("job", [pytest.param(None, marks=pytest.mark.slow), "j"])
def test_connections_cut_at_random_bytes_lose_and_repeat_nothing(job):
    def client(address):
        with Loader(connect(address, job=job)) as loader:
            return list(loader), loader.stats()["connect"].retries

    with serving() as server, cutting_proxy(server) as address, ThreadPoolExecutor(2) as pool:
        (first, retries), (second, more) = pool.map(client, [address] * 2)
    assert retries + more > 10
    if job:
        assert sorted(ids(first + second)) == list(range(400))
    else:
        assert dumps(first) == dumps(second) == dumps(load(numbered))


@pytest.mark.parametrize("job", [pytest.param(None, marks=pytest.mark.slow), "j"])
def test_a_client_that_never_reads_bounds_memory_and_stalls_nobody(job):
    made = []
    large = source(range(300)).map(lambda n: made.append(n) or np.full(1 << 20, n % 256, np.uint8))
    with serving(large.batch(1), memory="16MiB", insecure=True) as server, dial(server) as deaf:
        start = frame("start", seed=0, epoch=0, received=0, credit=10**9, done=[])
        greet(deaf, frame("hello", nonce=b"", client="deaf", job=job), start)
        assert eventually(lambda: made) and settled(lambda: len(made)) < 60
        assert sum(1 for _ in Loader(connect(server.address, job="other"))) == 300


def test_a_token_is_needed_when_there_is_one_and_is_never_shown(monkeypatch, caplog):
    with serving(token="right-secret") as server:
        for token, message in (("wrong-secret", "token is wrong"), (None, "token is wrong|needs a token")):
            with pytest.raises(LoaderError, match=message) as caught:
                load(pipeline := connect(server.address, token=token))
            assert "secret" not in f"{caught.value} {pipeline!r} {server!r} {caplog.text}"
        monkeypatch.setenv("AIOLOADER_TOKEN", "right-secret")
        assert len(load(connect(server.address))) == 100
    monkeypatch.delenv("AIOLOADER_TOKEN")
    for host in ("0.0.0.0", "", "::", "example.invalid"):
        with pytest.raises(ValueError, match="needs a token"):
            Server(numbered, host=host)
    assert "no address yet" in repr(Server(numbered, host="0.0.0.0", insecure=True))


def test_bad_peers_are_refused_and_disturb_nobody():
    with serving(max_clients=2, limits={"hello": 0.3}) as server, Loader(connect(server.address)) as loader:
        batches = iter(loader)
        found, hello = [next(batches)], frame("hello", nonce=b"", client="a").encode()[0]
        for data, words in [
            (b"GET / HTTP/1.1\r\n\r\n", b"does not speak"),
            (PREAMBLE + b"\xff\xff\xff\xff", b"over the limit of 4,096"),
            (PREAMBLE + b"\0\0\0\1\xc1", b"not valid"),
            (PREAMBLE + frame("start").encode()[0], b"must be hello"),
            (PREAMBLE + frame("hello", client=1).encode()[0], b"bad 'client'"),
            (PREAMBLE + hello + frame("start").encode()[0], b"must be proof"),
            (PREAMBLE + hello, b"no hello came"),
            (b"", b"no hello came"),
        ]:
            (peer := dial(server)).sendall(data)
            assert words in last_words(peer)
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(dial(server))
            with Loader(connect(server.address)) as second:
                next(kept := iter(second))
                with pytest.raises(LoaderError, match="limit of 2 clients"):
                    load(connect(server.address))
                assert len(list(kept)) == 99
        assert dumps([*found, *batches]) == dumps(load(numbered))


def test_a_server_that_is_absent_silent_or_something_else_is_an_error(server, monkeypatch):
    monkeypatch.setattr("aioloader.service.connection.PING", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(LoaderError, match="it was silent"):
            load(connect(address, timeout=0.2))
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(LoaderError, match=f"cannot reach {address}"):
            load(connect(address, timeout=0.2))
    for bad in ("http://a:1", "tcp://a", 7700):
        with pytest.raises(ValueError, match="an address looks like"):
            connect(bad)
    with pytest.raises(ValueError, match="job="):
        connect(address).shard()
    with pytest.raises(LoaderError, match="cannot listen"), Server(numbered, port=server.port):
        pass


def test_metrics_and_health():
    with serving(metrics_port=0) as server:
        load(connect(server.address))
        with urllib.request.urlopen(f"{server.metrics_address}/metrics") as page:
            text = page.read().decode()
        with urllib.request.urlopen(f"{server.metrics_address}/health") as page:
            assert page.read() == b"ok\n"
    assert "aioloader_batches_sent_total 100.0" in text and "aioloader_epochs_total 1.0" in text


def test_batches_that_wait_for_a_slow_consumer_at_the_end_stay_its_own():
    with serving(source(range(10))) as server, Loader(connect(server.address, job="j"), prefetch=20) as slow:
        batches = iter(slow)
        first = next(batches)
        assert eventually(lambda: slow.stats()["connect"].count >= 10)
        assert settled(lambda: slow.stats()["connect"].count) == 10
        assert [first, *batches] == list(range(10)) and load(connect(server.address, job="j")) == []


def test_a_client_that_breaks_out_of_epochs_leaves_them_to_a_slower_one():
    with serving(source(range(20))) as server:
        hasty, slow = (Loader(connect(server.address, job="j")) for _ in range(2))
        with hasty, slow:
            assert [next(iter(hasty)) for _ in range(3)] == [0, 0, 0]
            assert [sorted(slow) for _ in range(3)] == [list(range(1, 20))] * 3


def test_a_stuck_server_is_named_at_the_client_whatever_the_seed(gate, caplog):
    caplog.handler.addFilter(lambda record: "waiting for the server" not in record.getMessage() or not gate.set())
    with serving(source([1]).map(lambda n: gate.wait(20))) as server:
        assert load(connect(server.address), stall_warning=0.2, seed=2**70) == [True]


def test_a_unix_socket_is_replaced_only_once_nobody_has_it(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
        other.bind(str(path))
        with pytest.raises(LoaderError, match="cannot listen"), serving(unix=path):
            pass
    with serving(source([1]), unix=path) as server:
        assert load(connect(server.address)) == [1]
