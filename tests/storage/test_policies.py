import fnmatch
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import source
from aioloader.storage.addresses import is_public, redact, target_of
from aioloader.storage.client import Host
from aioloader.storage.connections import KEEP_ALIVE, ConnectionPool
from aioloader.storage.http import redirected
from tests.server import Server
from tests.support import load


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "255.255.255.255",
        "192.0.0.192",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "ff02::1",
        "fec0::1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "2001::1",
        "2130706433",
        "name",
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"])
def test_public_addresses(address):
    assert is_public(address)


def test_redact():
    assert redact("https://me:p@ss@host:1/a@b?sig=1#x") == "https://host:1/a@b"
    assert redact("/data/what?.jpg") == "/data/what?.jpg"
    for plain in (
        "http://localhost:80/a@2x.png",
        "http://nas:80/v@1.0/a@2x.png",
        "http://[::1]:80/a@b",
        "C:/a@b/c",
        "at:1@2.png",
    ):
        assert redact(plain) == plain


@given(
    st.sampled_from(["http://", "HTTPS://", "sftp://", "zip://a::http://", "http:/", "http//"]),
    st.text("a1/?#:%", max_size=5),
    st.text("a1/?#:%", max_size=3),
)
def test_a_password_is_hidden_whatever_is_in_it(start, before, after):
    assert "hush" not in redact(f"{start}me:{before}hush{after}@files.test/a?mail=x@y&key=hush")


@given(st.lists(st.booleans(), max_size=400))
def test_hedges_never_pass_five_percent(slow):
    pace, hedges = Host(None), 0
    for requests, is_slow in enumerate([False] * 10 + slow, 1):
        pace.requested()
        while is_slow and pace.should_hedge(10.0, 0, 0.0):
            pace.hedged()
            hedges += 1
        pace.succeeded(0.02, 1000)
        assert hedges <= 0.05 * requests
    assert hedges or not any(slow[10:])


def test_a_large_body_is_given_time_in_proportion():
    pace = Host(None)
    for _ in range(100):
        pace.requested()
        pace.succeeded(0.1, 10**5)
    assert [pace.should_hedge(*case, 0.0) for case in ((0.2, 0), (0.4, 0), (0.4, 10**7))] == [
        False,
        True,
        False,
    ]


def test_one_burst_of_refusals_cuts_the_window_once_and_it_recovers():
    pace = Host(50)
    pace.active = 40
    for _ in range(30):
        pace.throttled(started=0.0, now=1.0, pause=None)
    assert pace.window == 28
    for _ in range(2000):
        pace.succeeded(0.01, 1)
    assert pace.window == 50


class FakeConnection:
    def __init__(self, route):
        self.route, self.closed = route, False

    def close(self):
        assert not self.closed
        self.closed = True


@given(st.lists(st.sampled_from(["a", "b", "c", "give", "drop"]), max_size=60), st.integers(1, 5))
def test_the_pool_lends_only_a_routes_own_open_connections_and_keeps_its_bound(steps, most):
    pool, made, lent = ConnectionPool(most), [], []
    for now, step in enumerate(steps):
        if step in "abc":
            if (each := pool.take(step)) is None:
                made.append(each := FakeConnection(step))
            assert each.route == step and not each.closed and each not in lent
            lent.append(each)
        elif lent:
            each = lent.pop(0)
            each.closed = step == "drop"
            pool.give(each.route, None if each.closed else each, now)
        assert sum(not each.closed for each in made) <= max(most, len(lent))
    pool.close()
    assert [each for each in made if not each.closed] == [each for each in made if each in lent]


def test_an_idle_connection_is_reused_until_it_expires():
    pool, old, new = ConnectionPool(4), FakeConnection("a"), FakeConnection("a")
    assert pool.take("a") is pool.take("a") is None
    pool.give("a", old, 0)
    pool.give("a", new, 10)
    assert pool.expire(KEEP_ALIVE) == 10 and old.closed
    assert pool.take("a") is new and pool.expire(100) is None


@pytest.mark.parametrize(
    ("header", "origin", "path"),
    [
        ("/c d?e=%2F#f", "http://u:p@host:81", "/c%20d?e=%2F"),
        ("c", "http://u:p@host:81", "/a/c"),
        ("?y", "http://u:p@host:81", "/a/b?y"),
        ("//other/c", "http://other", "/c"),
        ("//bücher.test/c", "http://xn--bcher-kva.test", "/c"),
        ("HTTPS://other?x", "https://other", "/?x"),
    ],
)
def test_a_redirect_is_read_against_the_url_that_gave_it(header, origin, path):
    target = redirected(target_of("http://u:p@host:81/a/b?x"), header)
    assert (str(target.origin.url), target.path) == (origin, path)


@pytest.mark.parametrize(("exception", "direct"), [("127.*.1", True), ("127.0.0.1:*", True), ("*.local", False)])
def test_the_systems_proxy_comes_with_the_systems_exceptions(exception, direct, server, monkeypatch):
    """The two functions stand in for the settings of macOS or Windows."""
    with Server() as proxy:
        monkeypatch.setattr(urllib.request, "getproxies", lambda: {"http": proxy.url})
        monkeypatch.setattr(urllib.request, "proxy_bypass", lambda host: fnmatch.fnmatch(host, exception))
        load(source(server.urls(1)).fetch())
        assert (len(server.requests), len(proxy.requests)) == ((1, 0) if direct else (0, 1))
        load(source(server.urls(1)).fetch(storage={"proxy": proxy.url}))
        assert len(proxy.requests) == (1 if direct else 2)
