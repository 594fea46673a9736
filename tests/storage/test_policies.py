import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader.storage.addresses import is_public, redact
from aioloader.storage.connections import KeptConnections
from aioloader.storage.pacing import HostPace, backoff, retry_after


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


def test_backoff_doubles_with_jitter_up_to_a_cap():
    jitter = random.Random(0)
    for retry, most in ((0, 0.1), (3, 0.8), (5000, 10)):
        delays = {backoff(retry, jitter) for _ in range(20)}
        assert len(delays) == 20 and most / 2 <= min(delays) and max(delays) <= most


def test_retry_after_reads_seconds_and_dates():
    assert retry_after("3", 0) == retry_after("Thu, 01 Jan 1970 00:00:13 GMT", 10) == 3
    assert retry_after("-1", 0) == 0
    assert [retry_after(text, 0) for text in (None, "", "soon", "nan")] == [None] * 4


@given(st.lists(st.booleans(), max_size=400))
def test_hedges_never_pass_five_percent(slow):
    pace, hedges = HostPace(None), 0
    for requests, is_slow in enumerate([False] * 10 + slow, 1):
        pace.requested()
        while is_slow and pace.should_hedge(10.0, 0, 0.0):
            pace.hedged()
            hedges += 1
        pace.succeeded(0.02, 1000)
        assert hedges <= 0.05 * requests
    assert hedges or not any(slow[10:])


def test_a_large_body_is_given_time_in_proportion():
    pace = HostPace(None)
    for _ in range(100):
        pace.requested()
        pace.succeeded(0.1, 10**5)
    assert [pace.should_hedge(*case, 0.0) for case in ((0.2, 0), (0.4, 0), (0.4, 10**7))] == [
        False,
        True,
        False,
    ]


def test_one_burst_of_refusals_cuts_the_window_once_and_it_recovers():
    pace = HostPace(50)
    pace.active = 40
    for _ in range(30):
        pace.throttled(started=0.0, now=1.0, pause=None)
    assert pace.window == 28
    for _ in range(2000):
        pace.succeeded(0.01, 1)
    assert pace.window == 50


def test_rights_to_keep_connections_are_bounded_and_expire():
    kept = KeptConnections(4)
    assert [kept.acquire(host, 0, seen_before=False) for host in "abc"] == [True, True, False]
    assert [kept.acquire("c", 0, seen_before=True) for _ in range(3)] == [True, True, False]
    kept.release("a", 1)
    assert not kept.acquire("d", 2, seen_before=True)
    assert kept.acquire("d", 100, seen_before=True)
