import base64
import gzip
import os
import select
import socket
import ssl
import threading
import time
import traceback

import pytest
import trustme

from aioloader import FetchError, Loader, SampleTimeout, source
from aioloader.storage import connections
from tests.server import Server
from tests.support import PATIENCE, Gauge, load, notes, run_script

LOOPBACK = {"resolver": lambda host: ["127.0.0.1"]}


def fetch(location, **options):
    return load(source([location]).fetch(**options))[0]


def failure(location, **options):
    with pytest.raises(FetchError) as raised:
        fetch(location, **options)
    return raised.value


def test_bodies_come_in_order_over_kept_connections(server):
    assert load(source(server.urls(200)).fetch(concurrency=4, hedge=False)) == [b"/%d" % n for n in range(200)]
    assert server.connections <= 8


def test_paths_and_file_urls(tmp_path):
    (path := tmp_path / "a b?.bin").write_bytes(b"data")
    (empty := tmp_path / "empty").touch()
    assert load(source([path, str(path), path.as_uri(), empty]).fetch()) == [b"data"] * 3 + [b""]
    assert "No such file" in str(failure(tmp_path / "gone"))
    assert "max_bytes=3" in str(failure(path, max_bytes=3))
    assert "max_bytes" in str(failure("/dev/zero", max_bytes="1MiB"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_local_read_that_times_out_is_not_tried_again(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Loader(source([pipe]).fetch(timeout=0.05, errors="skip")) as loader:
        assert list(loader) == []
        pipe.write_bytes(b"")  # Lets its thread end.
        assert isinstance(loader.skipped[0].error, SampleTimeout) and loader.stats()["fetch"].retries == 0


def test_field_and_into_leave_the_source_unchanged(server):
    url = f"{server.url}/a"
    record = {"url": url}
    assert fetch(record, field="url") == {"url": b"/a"}
    assert fetch(record, field="url", into="image") == {"url": url, "image": b"/a"}
    assert fetch((url, 7), field=0) == (b"/a", 7)
    assert fetch([url, 7], field=0, into=2) == [url, 7, b"/a"]
    assert record == {"url": url}
    assert "fields ['url']" in str(failure(record, field="link"))
    assert "field=" in str(failure(record))


@pytest.mark.parametrize("location", ["http://", "http://[bad", "http://127.0.0.1:port/", "nosuch://a", None])
def test_what_is_no_url_is_a_fetch_error(location):
    assert failure(location).status is None


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Fb/%7E/../c?sig=a%2Bb+c%3D&x=%7e:/", None),
        ("/a b/é?q=ü#top", "/a%20b/%C3%A9?q=%C3%BC"),
        ("", "/"),
    ],
)
def test_urls_are_sent_as_written_also_after_a_redirect(server, written, sent):
    expected = (sent or written).encode()
    assert fetch(server.url + written) == expected
    server.answer = lambda r: r.reply(302, Location=sent or written) if r.path == "/moved" else r.echo()
    assert fetch(server.url + "/moved") == expected


def test_headers_are_sent_but_not_to_another_origin(server):
    with Server() as other:
        server.answer = lambda r: r.reply(307, Location="/b" if r.path == "/a" else other.url + "/c")
        assert fetch(server.url + "/a", storage={"headers": {"X-Key": "secret", "User-Agent": "me"}}) == b"/c"
    assert [headers["X-Key"] for _, headers in server.requests + other.requests] == ["secret", "secret", None]
    assert other.requests[0][1].get_all("User-Agent") == ["me"]


def test_credentials_in_a_url_become_basic_authentication(server):
    fetch(server.url.replace("://", "://me:p%40ss@"))
    assert server.requests[0][1]["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.mark.parametrize(("target", "message"), [("/a", "more than 10 times"), ("file:///etc/hostname", "no HTTP URL")])
def test_bad_redirects(server, target, message):
    server.answer = lambda request: request.reply(302, Location=target)
    assert message in str(failure(server.url + "/a"))


@pytest.mark.parametrize("status", [403, 404, 206])
def test_a_final_status_fails_at_once_and_hides_secrets(server, status):
    server.answer = lambda request: request.reply(status, b"no")
    error = failure(server.url.replace("://", "://me:" + "hunter2@") + "/a.jpg?token=" + "hunter2")
    assert (error.status, error.url, len(server.requests)) == (status, f"{server.url}/a.jpg", 1)
    assert "hunter2" not in "".join(traceback.format_exception_only(error)) and error.__context__ is None


def cut_short(request):
    request.reply(body=b"half", length=8)
    request.drop()


def raw(data):
    return lambda request: (request.wfile.write(data), request.drop())


FAULTS = {
    **{status: lambda request, status=status: request.reply(status) for status in (408, 429, 500, 503)},
    "dropped": lambda request: request.drop(),
    "short": cut_short,
    "short chunks": raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nha\r\n"),
    "short gzip": lambda request: request.reply(body=gzip.compress(b"body")[:-9], Content_Encoding="gzip"),
    "not http": raw(b"hello\r\n\r\n"),
    "stalled": lambda request: request.server.closing.wait(),
}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(each, marks=pytest.mark.slow) if each in (408, 500, 503, "short chunks") else each
        for each in FAULTS
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_names_the_url(server, fault):
    server.answer = lambda request: (
        request.echo() if request.path == "/a" and request.number > 2 else FAULTS[fault](request)
    )
    timeout = 0.2 if fault == "stalled" else PATIENCE
    assert fetch(server.url + "/a", timeout=timeout) == b"/a"
    error = failure(server.url + "/b", retries=1, timeout=timeout)
    assert f"{server.url}/b" in str(error) and "try 2" in str(error)
    assert isinstance(error, SampleTimeout) == (fault == "stalled")


@pytest.mark.parametrize(
    "answer",
    [
        raw(b"HTTP/1.0 200 OK\r\n\r\nbody"),
        raw(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody"),
        raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nbo\r\n2\r\ndy\r\n0\r\n\r\n"),
        lambda request: request.reply(body=gzip.compress(b"body"), Content_Encoding="gzip"),
    ],
)
def test_every_way_to_frame_a_body(server, answer):
    server.answer = answer
    assert load(source(server.urls(20)).fetch(retries=0, concurrency=1)) == [b"body"] * 20


def test_a_large_body_arrives_whole(server):
    body = bytes(range(256)) * 80_000
    server.answer = lambda request: request.reply(body=body)
    assert load(source(server.urls(3)).fetch(concurrency=1)) == [body] * 3


def test_a_refused_connection_is_retried():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        assert "try 3" in str(failure(f"http://127.0.0.1:{unlistening.getsockname()[1]}/", retries=2))


def test_retry_after_is_honoured(server):
    times = []
    server.answer = lambda r: (
        times.append(time.monotonic()),
        r.reply(429, Retry_After=1) if r.number == 1 else r.echo(),
    )
    assert fetch(server.url + "/a") == b"/a" and times[1] - times[0] >= 1
    server.answer = lambda request: request.reply(503, Retry_After=86400)
    assert "pause of 86400 s" in str(failure(server.url + "/b"))


@pytest.mark.parametrize(
    "answer",
    [
        lambda request: (request.reply(length=10**12), request.server.closing.wait()),
        raw(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(5000)),
        lambda request: request.reply(body=gzip.compress(bytes(10**7)), Content_Encoding="gzip"),
    ],
)
def test_max_bytes_stops_a_body_however_it_is_sent(server, answer):
    server.answer = answer
    assert "max_bytes=4,000" in str(failure(server.url, max_bytes=4000)) and len(server.requests) == 1


@pytest.mark.parametrize("slow_tries", [1, 2])
def test_a_slow_request_is_hedged_and_the_first_answer_wins(server, slow_tries):
    server.answer = lambda r: (
        r.server.closing.wait() if r.path in ("/0", "/150") and r.number <= slow_tries else r.echo()
    )
    with Loader(source(server.urls(300)).fetch(timeout=None, concurrency=8)) as loader:
        assert list(loader) == [b"/%d" % n for n in range(300)]
        assert 2 * slow_tries <= loader.stats()["fetch"].hedges <= 15 and len(server.requests) <= 315


@pytest.mark.parametrize("hedge", [True, False])
def test_hedges_stay_within_their_share(server, hedge):
    server.answer = lambda request: (time.sleep(0.3 * request.path.endswith("7")), request.echo())
    load(source(server.urls(200)).fetch(hedge=hedge))
    assert 200 < len(server.requests) <= 210 if hedge else len(server.requests) == 200


def test_a_throttling_host_is_pressed_less(server):
    gauge = Gauge()

    def answer(request):
        with gauge:
            crowded = gauge.now > 6
            time.sleep(0 if crowded else 0.01)
        request.reply(429) if crowded else request.echo()

    server.answer = answer
    assert len(load(source(server.urls(600)).fetch())) == 600
    assert len(server.requests) < 800


def test_per_host_limits_each_host_and_a_paused_host_holds_up_no_other(server):
    gauges = {name: Gauge() for name in "abc"}

    def answer(request):
        with gauges[name := request.headers["Host"][0]]:
            time.sleep(0.005)
        request.reply(429, Retry_After=100) if name == "a" else request.echo()

    server.answer = answer
    urls = [f"http://{name}.test:{server.port}/{name}" for _ in range(100) for name in "abc"]
    with Loader(source(urls).fetch(per_host=2, storage=LOOPBACK), ordered=False) as loader:
        batches = iter(loader)
        assert sorted(next(batches) for _ in range(200)) == [b"/b"] * 100 + [b"/c"] * 100
    assert max(gauge.peak for gauge in gauges.values()) == 2 and server.counts["/a"] <= 2


@pytest.mark.parametrize("count", [300, pytest.param(4000, marks=pytest.mark.slow)])
def test_many_hosts_fit_a_small_descriptor_limit(server, tmp_path, count):
    code = """
        import resource, sys
        import aioloader
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        urls = [f"http://host{n // 2}.test:{sys.argv[1]}/" for n in range(int(sys.argv[2]))]
        pipeline = aioloader.source(urls).fetch(retries=0, storage={"resolver": lambda host: ["127.0.0.1"]})
        print(len(list(aioloader.Loader(pipeline))))
    """
    done = run_script(tmp_path, code, server.port, count)
    assert (done.stdout, done.stderr) == (f"{count}\n", "")


def test_an_unknown_name_is_not_retried_and_is_skipped_by_its_url():
    asked = []

    def resolver(host):
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    with Loader(source(["http://bücher.test/a?k=1"]).fetch(storage={"resolver": resolver}, errors="skip")) as loader:
        assert list(loader) == []
    assert asked == ["xn--bcher-kva.test"] and loader.skipped[0].sample == "http://bücher.test/a"


def test_stop_iteration_in_a_resolver_is_an_error_and_not_a_wait():
    with pytest.raises(Exception, match=r"StopIteration was raised while looking up a\.test"):
        fetch("http://a.test/", storage={"resolver": lambda host: next(iter(()))}, timeout=5, retries=0)


def test_an_error_in_a_later_stage_names_the_url(server):
    with pytest.raises(ValueError) as raised:
        load(source([server.url + "/a.jpg?k=1"]).fetch().map(int))
    assert f"sample 0 ({server.url}/a.jpg)" in notes(raised.value)


@pytest.fixture
def tls():
    authority, ours = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(ours)
    authority.issue_cert("127.0.0.1").configure_cert(theirs := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    with Server(tls=theirs) as running:
        yield running, ours


def test_https_works_and_a_bad_certificate_is_not_retried(tls):
    server, trusting = tls
    assert "certificate" in str(failure(server.url)) and server.connections == 1
    assert fetch(server.url + "/a", storage={"ssl": trusting}) == b"/a"


def test_proxies_come_from_the_environment_or_from_storage(server, monkeypatch):
    with Server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:pass@"))
        assert fetch(server.url + "/a?b") == f"{server.url}/a?b".encode()
        assert proxy.requests[0][1]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:pass").decode()
        assert fetch(server.url + "/a", storage={"proxy": ""}) == b"/a"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert fetch(server.url + "/a") == b"/a"
        assert fetch(server.url + "/a", storage={"proxy": proxy.url}) == f"{server.url}/a".encode()


def test_https_is_tunnelled_through_a_proxy(server, tls):
    origin, trusting = tls

    def tunnel(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        request.drop()
        with socket.create_connection(("127.0.0.1", origin.port)) as far:
            ends = {far: request.connection, request.connection: far}
            while data := (ready := select.select(list(ends), [], [])[0][0]).recv(65536):
                ends[ready].sendall(data)

    server.answer = tunnel
    assert (
        fetch(origin.url + "/a", storage={"ssl": trusting, "proxy": server.url.replace("://", "://me:pass@")}) == b"/a"
    )
    assert server.requests[0][0] == f"127.0.0.1:{origin.port}" and server.requests[0][1]["Proxy-Authorization"]
    assert origin.requests[0][1]["Proxy-Authorization"] is None


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.1", "inside.test", "[::ffff:127.0.0.1]", "2130706433", "127.1"])
def test_public_only_refuses_a_private_address_however_it_is_written(server, host, proxied):
    storage = {**LOOPBACK, "proxy": server.url if proxied else ""}
    assert "try" not in str(failure(f"http://{host}:{server.port}/", public_only=True, storage=storage))
    assert server.connections == 0


def test_public_only_refuses_paths_and_other_schemes(tmp_path, server):
    (path := tmp_path / "a").touch()
    for location in (path, path.as_uri(), f"ftp://127.0.0.1:{server.port}/a"):
        assert "public_only" in str(failure(location, public_only=True))


@pytest.fixture
def inside(server):
    """Listens on the server's port at a second loopback address."""
    with socket.socket() as listener:
        try:
            listener.bind(("127.0.0.2", server.port))
        except OSError:
            pytest.skip("there is only one loopback address")
        listener.listen()
        yield listener


@pytest.mark.parametrize("target", ["inside.test", "127.0.0.2"])
def test_public_only_holds_across_a_redirect(server, inside, target, monkeypatch):
    """Only the server's own loopback address stands in for a public one."""
    server.answer = lambda request: request.reply(302, Location=f"http://{target}:{server.port}/secret")
    addresses = {"outside.test": ["127.0.0.1"], "inside.test": ["127.0.0.1", "127.0.0.2"]}
    monkeypatch.setattr(connections, "is_public", "127.0.0.1".__eq__)
    error = failure(f"http://outside.test:{server.port}/a", public_only=True, storage={"resolver": addresses.get})
    assert "not at a public address" in str(error)
    assert list(server.counts) == ["/a"] and not select.select([inside], [], [], 0)[0]


def test_a_new_epoch_after_break_has_all_its_connections(server):
    released = threading.Event()
    server.answer = lambda request: (request.path == "/0" or released.wait(PATIENCE), request.echo())
    with Loader(source(server.urls(30)).fetch(concurrency=4, per_host=3)) as loader:
        for _ in range(10):
            assert next(iter(loader)) == b"/0"
        released.set()
        assert len(list(loader)) == 30


def test_connections_to_where_redirects_lead_are_kept_too(server):
    with Server() as other:
        server.answer = lambda request: request.reply(302, Location=other.url + request.path)
        assert len(load(source(server.urls(200)).fetch())) == 200
    assert other.connections < 100


def test_lookups_that_never_answer_do_not_fail_healthy_urls(server, gate):
    def resolver(host):
        return (host.startswith("dead") and gate.wait(), ["127.0.0.1"])[1]

    urls = [f"http://{name}{n}.test:{server.port}/" for name in ("dead", "good") for n in range(40)]
    pipeline = source(urls).fetch(timeout=0.5, retries=0, errors="skip", storage={"resolver": resolver})
    with Loader(pipeline) as loader:
        assert list(loader) == [b"/"] * 40
        gate.set()
