import asyncio

import pytest

from aioloader import FetchError, SampleTimeout
from aioloader.executors.thread_group import ThreadGroup
from aioloader.observe.meters import Meter
from aioloader.storage.client import Client, retry_delay
from aioloader.storage.connections import rate_limit_reset, retry_after
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import TimedOut, Transient, final

URL = "toy://me:secret@a.test/b?key=secret"


@pytest.fixture
def waits(monkeypatch):
    found, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (found.append(seconds), sleep(0))[1])
    return found


async def run(retries, outcomes):
    async def request(_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    client = Client(FetchSettings(retries=retries), ThreadGroup(), 1, Meter("test"))
    try:
        return await client.call(client.store(URL), URL, request)
    finally:
        await client.close()


async def test_each_failure_waits_longer_and_for_the_servers_pause(waits):
    assert await run(2, [Transient("dropped"), Transient("busy", 429, pause=7), b"body"]) == b"body"
    assert waits == [pytest.approx(0.075, abs=0.025), pytest.approx(7.15, abs=0.05)]


async def test_only_failures_in_a_row_count(waits):
    (further := Transient("dropped")).after_progress = True
    assert await run(1, [Transient("dropped"), further, further, b"body"]) == b"body" and max(waits) <= 0.1
    for retries, failures in ((0, [further]), (1, [further, Transient("dropped")])):
        with pytest.raises(FetchError, match="the last"):
            await run(retries, [*failures, b"too late"])


@pytest.mark.parametrize(
    ("failure", "reason", "waited"),
    [
        (Transient("HTTP 500", 500), "HTTP 500 on try 3, the last", 2),
        (TimedOut("slow"), "slow on try 3, the last", 2),
        (Transient("HTTP 503", 503, pause=301), "HTTP 503 and asks for a pause of 301 s", 0),
        (final(URL, "HTTP 404", 404), "HTTP 404", 0),
    ],
)
async def test_the_final_error_says_why_and_hides_secrets(failure, reason, waited, waits):
    with pytest.raises(FetchError) as raised:
        await run(2, [failure] * 3 + [b"too late"])
    assert str(raised.value) == f"cannot fetch toy://a.test/b: {reason}"
    assert (raised.value.status, len(waits)) == (failure.status, waited)
    assert isinstance(raised.value, SampleTimeout) == isinstance(failure, TimedOut)


@pytest.mark.parametrize(("failures", "most"), [(1, 0.1), (4, 0.8), (5000, 10)])
def test_backoff_doubles_with_jitter_up_to_a_cap(failures, most):
    delays = {retry_delay(URL, Transient("dropped"), failures, 10_000) for _ in range(20)}
    assert len(delays) == 20 and most / 2 <= min(delays) and max(delays) <= most


def test_retry_after_reads_seconds_and_dates():
    assert retry_after("3", 0) == retry_after("Thu, 01 Jan 1970 00:00:13 GMT", 10) == 3
    assert retry_after("-1", 0) == 0
    assert [retry_after(text, 0) for text in (None, "", "soon", "nan")] == [None] * 4


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ('"api";r=0;t=55', 56),
        ('"api"; t=300; r=0', 300),
        ('"pages";r=7;t=200, "api";r=0;t=5, "resolvers";r=0;t=9', 10),
        ('"api";r=10;t=55', None),
        ('"api";r=0', None),
        (f'"api";r=0;t={"9" * 400}', None),
        (None, None),
    ],
)
def test_a_rate_limit_lasts_until_every_used_up_quota_begins_anew(header, seconds):
    assert rate_limit_reset(header) == seconds
