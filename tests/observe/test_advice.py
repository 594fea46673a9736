"""Each diagnosis on a pipeline built to have that fault, and gone once its advice is followed."""

import asyncio
import hashlib
import itertools
import subprocess
import sys
import time

import pytest

from aioloader import DataLoader, Loader, Server, connect, read, source
from aioloader.observe.advice import diagnose
from aioloader.observe.meters import Meters
from tests.support import Gauge, Numbers, eventually

BLOCK = bytes(1 << 20)
needs_probe = pytest.mark.skipif(
    sys.platform != "linux" or not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs Linux and a GIL"
)


def in_python(n):
    return sum(at * at for at in range(40_000))


def outside_the_gil(n):
    return len(hashlib.sha256(BLOCK).digest())


def sleep(n):
    time.sleep(0.004)
    return n


def run(pipeline, batches=None, step=0.0, **options):
    with Loader(pipeline, **options) as loader:
        for _ in itertools.islice(loader, batches):
            time.sleep(step)
        return loader.stats()


@needs_probe
def test_python_code_is_sent_to_processes():
    stats = run(source(range(800)).map(in_python).batch(8))
    assert stats.cause == "gil" and "'in_python'" in stats.advice and 'on="process"' in stats.advice
    assert str(stats).endswith(f"bottleneck: in_python\n{stats.advice}")
    assert run(source(range(200)).map(in_python, on="process", concurrency=2).batch(8)).cause != "gil"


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
    stats = run(source(range(200)).map(sleep, concurrency=2).batch(8))
    assert stats.cause == "concurrency" and "Raise its concurrency=" in stats.advice
    assert run(source(range(2000)).map(sleep).batch(8)).cause not in ("concurrency", "gil")


def test_a_loader_that_keeps_up_is_not_blamed():
    stats = run(source(range(10_000)).map(sleep).batch(2), batches=15, step=0.1)
    assert stats.cause == "keeps_up" and "not the bottleneck" in stats.advice


def test_a_throttling_store_is_asked_for_less(server):
    gauge = Gauge()

    def answer(request):
        with gauge:
            refused = gauge.now > 3
            time.sleep(0.01)
        request.reply(429 if refused else 200)

    server.answer = answer
    stats = run(source(server.urls(60)).fetch(retries=30, hedge=False))
    assert stats.cause == "throttled" and "per_host=" in stats.advice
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
    def load(n):
        time.sleep(1.0 if n == 50 else 0.002)
        return n

    pipeline = source(range(120)).map(load, concurrency=4).batch(4)
    stats = run(pipeline)
    assert stats.cause == "straggler" and "ordered=False" in stats.advice and "sample 50 " in stats.advice
    assert run(pipeline, ordered=False).cause != "straggler"


async def query(n):
    for _ in range(10):
        await asyncio.sleep(0.003)
    return n


async def train(pipeline, step):
    async with Loader(pipeline, prefetch=1) as loader:
        async for _ in loader:
            await step()
        return loader.stats()


async def test_a_blocked_loop_is_told_to_use_the_background():
    async def blocking():
        time.sleep(0.1)

    def pipeline(on):
        return source(range(40)).map(query, on=on, concurrency=4).batch(4)

    stats = await train(pipeline("caller"), blocking)
    assert stats.cause == "blocked_loop" and "'query'" in stats.advice and 'on="background"' in stats.advice
    assert (await train(pipeline("background"), blocking)).cause != "blocked_loop"
    assert (await train(pipeline("caller"), lambda: asyncio.sleep(0.1))).cause != "blocked_loop"


def test_an_async_function_that_blocks_is_told_to_be_plain():
    async def blocks(n):
        time.sleep(0.1)

    stats = run(source(range(12)).map(blocks, concurrency=2))
    assert stats.cause == "blocking_call" and "plain def" in stats.advice
    assert run(source(range(12)).map(lambda n: time.sleep(0.1))).cause != "blocking_call"


def timed(n):
    began = time.perf_counter()
    time.sleep(0.03)
    return time.perf_counter() - began


def test_idle_stages_are_told_to_read_further_ahead():
    def advised(prefetch):
        """A step takes eight times as long as its sample did, so the shares do not depend on the machine."""
        with Loader(source(range(6)).map(timed, concurrency=1), prefetch=prefetch) as loader:
            for seconds in loader:
                assert not prefetch or eventually(lambda: loader.stats()["timed"].count == 6)
                time.sleep(8 * seconds)
            return loader.stats()

    stats = advised(prefetch=0)
    assert stats.cause == "idle" and "raise prefetch= and memory=" in stats.advice
    assert advised(prefetch=6).cause == "keeps_up"


def test_workers_that_start_anew_in_each_epoch_are_told_to_persist():
    def advised(**options):
        with DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: time.sleep(0.3), **options) as loader:
            for _ in itertools.chain(loader, loader, loader):
                time.sleep(0.2)
            return loader.stats()

    stats = advised()
    assert stats.cause == "idle" and "persistent_workers=True" in stats.advice
    assert advised(persistent_workers=True).cause == "keeps_up"


def test_a_slow_server_is_named_and_its_own_profile_has_the_cure():
    def served(pipeline):
        with Server(pipeline, port=0, drain=0) as server:
            return run(connect(server.address), step=0.15)

    def slow(concurrency):
        return source(range(6)).map(lambda n: time.sleep(0.3), concurrency=concurrency)

    stats = served(slow(1))
    assert stats.cause == "server" and "'connect'" in stats.advice and "server's own pipeline" in stats.advice
    assert "Raise its concurrency=" in run(slow(1), batches=2).advice
    assert served(slow(6)).cause == "keeps_up"


class Uneven(Numbers):
    def __getitem__(self, index):
        time.sleep(1.0 if index == 20 else 0.002)
        return index


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "num_workers=2"), ({"num_workers": 2}, "in_order=False"), ({"num_workers": 2, "in_order": False}, "Raise")],
)
def test_a_dataloader_is_advised_in_its_own_arguments(options, words):
    loader = DataLoader(Uneven(40), batch_size=2, **options)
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
