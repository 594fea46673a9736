"""Each diagnosis on a pipeline built to have that fault, and gone once its advice is followed.

A verdict compares shares of the run, which a busy machine changes. So each pipeline waits for events or scales its
times to what it has measured, and the thresholds are tested on counters that are written by hand.
"""

import asyncio
import hashlib
import itertools
import subprocess
import sys
import threading
import time

import pytest

from aioloader import DataLoader, Loader, Server, connect, read, source
from aioloader.observe.meters import Meters
from aioloader.observe.stats import diagnose
from tests.support import PATIENCE, Gauge, Numbers, eventually

BLOCK = bytes(1 << 20)
needs_probe = pytest.mark.skipif(
    sys.platform != "linux" or not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs Linux and a GIL"
)


def in_python(n):
    return sum(at * at for at in range(40_000))


def outside_the_gil(n):
    return len(hashlib.sha256(BLOCK).digest())


def sleep(n):
    time.sleep(0.02)
    return n


def run(pipeline, batches=None, **options):
    with Loader(pipeline, **options) as loader:
        list(itertools.islice(loader, batches))
        return loader.stats()


def with_a_long_step(loader, batches, ready):
    """The stats if the first step lasts until `ready()`, and the last one dwarfs the waits that are left."""
    next(batches)
    start_up = loader.stats().consumer_wait
    assert eventually(ready), "nothing was loaded during the step"
    next(batches)
    time.sleep(0.01 + 25 * (loader.stats().consumer_wait - start_up))
    return loader.stats()


def loaded_ahead(pipeline, stage, count, **options):
    with Loader(pipeline, **options) as loader:
        return with_a_long_step(loader, iter(loader), lambda: loader.stats()[stage].count >= count)


@pytest.mark.slow
@needs_probe
def test_python_code_is_sent_to_processes(warm_workers):
    # The probe samples the scheduler, so a busy machine may need more than one try.
    tries = (run(source(range(10**6)).map(in_python).batch(8), 20 * n, ordered=False) for n in range(1, 12))
    stats = next(stats for stats in tries if stats.cause == "gil")
    assert "'in_python'" in stats.advice and 'on="process"' in stats.advice
    assert str(stats).endswith(f"bottleneck: in_python\n{stats.advice}")
    assert run(source(range(80)).map(in_python, on="process", concurrency=2).batch(8)).cause != "gil"


@pytest.mark.slow
def test_computing_on_a_busy_machine_is_not_taken_for_the_gil():
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        stats = run(source(range(1200)).map(outside_the_gil).batch(8))
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert stats.bottleneck == "outside_the_gil" and stats.cause != "gil"


def test_a_sleeping_function_needs_concurrency_and_not_processes():
    stats = run(source(range(48)).map(sleep, concurrency=2).batch(8), ordered=False)
    assert stats.cause == "concurrency" and "Raise its concurrency=" in stats.advice
    assert run(source(range(200)).map(sleep).batch(8)).cause not in ("concurrency", "gil")


def test_a_loader_that_keeps_up_is_not_blamed():
    stats = loaded_ahead(source(range(10_000)).map(sleep).batch(2), "sleep", 4)
    assert stats.cause == "keeps_up" and "not the bottleneck" in stats.advice


def test_a_throttling_store_is_asked_for_less(server):
    gauge = Gauge()

    def answer(request):
        with gauge:
            refused = gauge.now > 3
            time.sleep(0.01)
        request.reply(429 if refused else 200)

    server.answer = lambda request: request.reply(429 if request.number == 1 else 200)
    stats = run(source(server.urls(6)).fetch(retries=30, hedge=False).batch(6))
    assert stats.cause == "throttled" and "per_host=" in stats.advice
    server.answer = answer
    stats = run(source(server.urls(60)).fetch(per_host=3, hedge=False))
    assert stats.cause != "throttled" and stats["fetch"].throttled == 0


def test_a_throttled_read_is_told_to_cache(server, tmp_path):
    def answer(request):
        refused = request.command == "GET" and request.number % 2
        request.reply(503 if refused else 200, b'{"a": 1}\n', ETag='"1"')

    server.answer = answer
    urls = [f"{url}.jsonl" for url in server.urls(6)]
    stats = run(read(urls))
    assert stats.cause == "throttled" and "cache=" in stats.advice
    run(read(urls, cache=tmp_path))
    assert run(read(urls, cache=tmp_path)).cause != "throttled"


def test_a_straggler_is_named_and_overtaken():
    def advised(ordered):
        began, overtaken = time.monotonic(), threading.Event()

        def load(n):
            if n == 10:
                assert overtaken.wait(PATIENCE)
                time.sleep(0.3 + time.monotonic() - began)  # most of the run, however slow the rest was
            elif n == 11:
                overtaken.set()
            time.sleep(0.002)
            return n

        return run(source(range(24)).map(load, concurrency=4).batch(4), ordered=ordered)

    stats = advised(ordered=True)
    assert stats.cause == "straggler" and "ordered=False" in stats.advice and "sample 10 " in stats.advice
    assert advised(ordered=False).cause != "straggler"


async def query(n):
    for _ in range(10):
        await asyncio.sleep(0.003)
    return n


async def train(pipeline, step):
    async with Loader(pipeline, prefetch=1) as loader:
        async for _ in loader:
            await step()
        return loader.stats()


@pytest.mark.slow
async def test_a_blocked_loop_is_told_to_use_the_background():
    async def blocking():
        time.sleep(0.1)

    def pipeline(on):
        return source(range(24)).map(query, on=on, concurrency=4).batch(4)

    stats = await train(pipeline("caller"), blocking)
    assert stats.cause == "blocked_loop" and "'query'" in stats.advice and 'on="background"' in stats.advice
    assert (await train(pipeline("background"), blocking)).cause != "blocked_loop"
    # A loop that loses its core for long is late too, so one run without that is enough.
    for _ in range(5):
        if (cause := (await train(pipeline("caller"), lambda: asyncio.sleep(0.1))).cause) != "blocked_loop":
            break
    assert cause != "blocked_loop"


def test_an_async_function_that_blocks_is_told_to_be_plain():
    async def blocks(n):
        time.sleep(0.1)

    stats = run(source(range(8)).map(blocks, concurrency=2))
    assert stats.cause == "blocking_call" and "plain def" in stats.advice
    assert run(source(range(12)).map(lambda n: time.sleep(0.1))).cause != "blocking_call"


def timed(n):
    began = time.perf_counter()
    time.sleep(0.03)
    return time.perf_counter() - began


def test_idle_stages_are_told_to_read_further_ahead():
    pipeline = source(range(4)).map(timed, concurrency=1)
    with Loader(pipeline, prefetch=0) as loader:
        for seconds in loader:
            time.sleep(8 * seconds)  # so that the shares do not depend on the machine
        stats = loader.stats()
    assert stats.cause == "idle" and "raise memory= and any prefetch=" in stats.advice
    assert loaded_ahead(pipeline, "timed", 4, prefetch=4).cause == "keeps_up"


def test_workers_that_start_anew_in_each_epoch_are_told_to_persist():
    def slow_to_start(**options):
        return DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: time.sleep(0.3), **options)

    with slow_to_start() as loader:
        list(itertools.chain(loader, loader, loader))
        stats = loader.stats()
    assert stats.cause == "idle" and "persistent_workers=True" in stats.advice
    with slow_to_start(persistent_workers=True) as loader:
        waits = []
        for _ in itertools.chain.from_iterable([loader] * 10):
            waits.append(loader.stats().consumer_wait)
            if len(waits) > 2 and loader.stats().cause == "keeps_up":
                break
            time.sleep(min(0.5, 50 * (waits[-1] - waits[0])))  # too short to hide a start in each epoch
        assert loader.stats().cause == "keeps_up"


def test_a_slow_server_is_named_and_its_own_profile_has_the_cure():
    def slow(concurrency):
        return source(range(6)).map(lambda n: time.sleep(0.15), concurrency=concurrency)

    with Server(slow(1), port=0, drain=0) as server:
        stats = run(connect(server.address))
    assert stats.cause == "server" and "'connect'" in stats.advice and "server's own pipeline" in stats.advice
    assert "Raise its concurrency=" in run(slow(1), batches=3).advice
    with Server(slow(6), port=0, drain=0) as server:
        assert loaded_ahead(connect(server.address), "connect", 2).cause == "keeps_up"


class Uneven(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.began = time.monotonic()

    def __getitem__(self, index):
        time.sleep(0.3 + time.monotonic() - self.began if index == 6 else 0.002)
        return index


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "num_workers=2"), ({"num_workers": 2}, "in_order=False"), ({"num_workers": 2, "in_order": False}, "Raise")],
)
def test_a_dataloader_is_advised_in_its_own_arguments(options, words):
    loader = DataLoader(Uneven(16), batch_size=2, **options)
    list(loader)
    assert words in loader.stats().advice


@pytest.mark.parametrize(
    ("kind", "load", "words"),
    [("read", 9, "more files"), ("connect", 0, "server"), ("collate", 9, "collate="), ("stream", 9, "map stage")],
)
def test_a_stage_that_cannot_move_is_not_sent_to_processes(kind, load, words):
    meters = Meters()
    meters.consumer_wait = 9
    meter = meters.stage(0, "stage", kind)
    meter.record(100, load)
    meter.gil_probes = meter.gil_taken = 50
    advice = diagnose(meters, 10)[1]
    assert words in advice and "process" not in advice


@pytest.mark.parametrize(
    ("kind", "counters", "waited", "cause"),
    [
        ("thread", {}, 0.4, "keeps_up"),
        ("thread", {}, 0.6, "slow_stage"),
        ("thread", {"fixed": True}, 5, "concurrency"),
        ("thread", {"gil_probes": 10, "gil_taken": 5}, 5, "gil"),
        ("thread", {"gil_probes": 10, "gil_taken": 3}, 5, "slow_stage"),
        ("thread", {"gil_probes": 7, "gil_taken": 7}, 5, "slow_stage"),
        ("process", {"gil_probes": 10, "gil_taken": 10}, 5, "slow_stage"),
        ("thread", {"held_up": 2.1}, 5, "straggler"),
        ("thread", {"held_up": 1.9}, 5, "slow_stage"),
        ("fetch", {"throttled": 3}, 5, "throttled"),
        ("fetch", {"throttled": 2}, 5, "slow_stage"),
        ("caller", {"loop_blocked": 2.1}, 5, "blocked_loop"),
        ("caller", {"loop_blocked": 1.9}, 5, "slow_stage"),
        ("caller", {"loop_blocked": 7}, 9, "blocking_call"),
        ("background", {"loop_blocked": 5}, 5, "slow_stage"),
        ("thread", {"load": 1.9}, 5, "idle"),
        ("connect", {"load": 1.9}, 5, "server"),
    ],
    ids=str,
)
def test_the_verdict_on_ten_seconds_changes_at_each_threshold(kind, counters, waited, cause):
    meters = Meters()
    meters.consumer_wait = waited
    meter = meters.stage(0, "stage", kind)
    meter.record(100, 9)
    vars(meter).update(counters)
    assert diagnose(meters, 10)[0] == cause
