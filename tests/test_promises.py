"""The seven promises, in their order."""

import asyncio
import gc
import logging
import math
import random
import signal
import sysconfig
import threading
import time
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch

from aioloader import Loader, SampleTimeout, rng, source
from tests.support import PATIENCE, Gauge, Numbers, eventually, load, run_script, settled, start_python


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aioloader")]


@dataclass
class Pair:
    input: torch.Tensor
    target: torch.Tensor

    def to(self, device):
        return Pair(self.input.to(device), self.target.to(device))


class Pairs(Numbers):
    def __getitem__(self, index):
        return Pair(torch.full((3, 64, 64), float(index)), torch.full((1, 64, 64), -float(index)))


@pytest.mark.parametrize("size", [pytest.param(4, marks=pytest.mark.slow), 7])
async def test_each_sample_comes_once_in_each_of_200_unordered_epochs(size):
    async with Loader(source(Pairs(30), concurrency=4).batch(size), ordered=False, device="auto") as loader:
        for _ in range(200):
            batches = [batch async for batch in loader]
            assert len(batches) == len(loader) == math.ceil(30 / size)
            inputs, targets = torch.cat([b.input for b in batches]), torch.cat([b.target for b in batches])
            assert inputs.device == loader.device and inputs.shape == (30, 3, 64, 64)
            assert sorted(inputs[:, 2, 63, 63].tolist()) == list(range(30))
            assert torch.equal(inputs[:, :1], -targets)


def test_every_sample_is_delivered_or_reported():
    reported = []
    pipeline = source(range(5000)).shuffle().map(lambda n: n // (n % 10 != 3), errors="skip").batch(32)
    delivered = torch.cat(load(pipeline, on_skip=lambda skip: reported.append(skip.sample))).tolist()
    assert sorted(reported) == list(range(3, 5000, 10))
    assert sorted(delivered + reported) == list(range(5000))


@pytest.mark.parametrize("kind", ["thread", "async", "iterable"])
def test_a_stall_is_logged_with_its_stage_sample_and_stack(kind, gate, caplog, monkeypatch):
    def stuck(n):
        if n == 7:
            gate.wait(PATIENCE)  # the stuck line
        return n

    async def stuck_async(n):
        while n == 7 and not gate.is_set():
            await asyncio.sleep(0.01)  # the stuck line
        return n

    class Iterable:
        def __iter__(self):
            return map(stuck, range(10))

    pipeline = source(range(10)).map(stuck_async if kind == "async" else stuck, name="decode")
    if kind == "iterable":
        pipeline = source(Iterable(), name="decode")
    # A busy machine may stall on an earlier sample too.
    monkeypatch.setattr(
        caplog.handler, "filters", [lambda record: "sample 7" in record.getMessage() and not gate.set()]
    )
    assert load(pipeline, stall_warning=0.2) == list(range(10))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert all(part in record.message for part in ("'decode'", "sample 7", "the stuck line"))


def test_a_filter_that_drops_an_endless_stream_is_logged(gate, caplog):
    caplog.handler.addFilter(lambda record: gate.set() or True)
    assert len(load(source(range(10**12)).filter(lambda n: gate.is_set()).take(1), stall_warning=0.2)) == 1
    assert "filter may be dropping everything" in caplog.text


def test_a_call_that_stalls_just_after_the_general_warning_is_still_named(gate, caplog, monkeypatch):
    def keep(n):
        return gate.wait(PATIENCE if n else 0.85) and n

    monkeypatch.setattr(
        caplog.handler, "filters", [lambda record: "on sample 1" in record.getMessage() and not gate.set()]
    )
    assert load(source(range(2)).filter(keep, concurrency=1), stall_warning=1) == [1]


async def test_an_idle_queue_and_a_slow_consumer_are_no_stall(caplog):
    queue = asyncio.Queue()
    asyncio.get_running_loop().call_later(0.8, lambda: [queue.put_nowait(n) for n in range(2)])
    async with Loader(source(queue).map(abs).take(2), stall_warning=0.4) as loader:
        async for _ in loader:
            time.sleep(0.7)
    assert not caplog.records


def test_kept_batches_outlive_the_loader_and_a_source_of_views():
    class Views:
        def __init__(self):
            self.buffer = bytearray(np.arange(60_000, dtype=np.float32).tobytes())

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return np.frombuffer(self.buffer, np.float32, 60, 240 * index)

    data = Views()
    kept = load(source(data).batch(1)) + load(source(data).batch(64))
    np.frombuffer(data.buffer, np.uint8)[:] = 255
    del data
    gc.collect()
    assert torch.equal(torch.cat(kept).flatten(), torch.arange(60_000.0).repeat(2))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_view_of_a_large_batch_never_changes_while_buffers_are_reused(ordered):
    def image(n):
        return {"image": np.full((200, 100), n // (n % 41 != 5), np.float32), "n": n}

    with Loader(source(range(600)).map(image, errors="skip").batch(8), ordered=ordered) as loader:
        kept = [(b["image"][:, 3].numpy(), b["n"]) for at, b in enumerate(loader) if at % 3 == 0]
        assert all(torch.equal(batch["image"][:, -1, -1].long(), batch["n"]) for batch in loader)
    assert all((view == numbers.numpy()[:, None]).all() for view, numbers in kept)


def test_a_thread_that_comes_back_after_its_timeout_cannot_write_into_a_batch(gate):
    def image(n):
        if n == 20:
            gate.wait(PATIENCE)
        return np.full((200, 100), n, np.float32)

    with Loader(source(range(40)).map(image, timeout=0.2, errors="skip").batch(4)) as loader:
        batches = list(loader)
        gate.set()
    assert eventually(lambda: not our_threads())
    assert torch.cat(batches)[:, 0, 0].tolist() == [n for n in range(40) if n != 20]


def test_the_same_seed_gives_the_same_batches_whatever_the_concurrency():
    def jitter(n):
        time.sleep(random.random() / 2000)
        return n, rng().random(), rng().random()

    def epochs(concurrency, **options):
        pipeline = source(Numbers(100)).shuffle(window=16).map(jitter, concurrency=concurrency).batch(8, collate=list)
        with Loader(pipeline, **options) as loader:
            return list(loader), list(loader)

    first, second = epochs(1)
    assert (first, second) == epochs(8) == epochs("auto", memory=1) == epochs(3, prefetch=0)
    assert epochs(1, seed=1)[0] not in (first, second)
    assert len({draw for batch in first + second for sample in batch for draw in sample[1:]}) == 400


def test_the_users_own_generators_are_left_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    load(source(Numbers(50)).shuffle(window=9).map(lambda n: rng().random()).batch(4))
    assert states() == before


@pytest.mark.parametrize("kind", ["thread", "async", "iterable", "flat_map"])
def test_read_ahead_is_bounded_in_bytes(kind):
    made = []

    def megabyte(n):
        made.append(n)
        return bytes(2**20)

    async def megabyte_async(n):
        return megabyte(n)

    pipeline = {
        "thread": source(range(10**6)).map(megabyte),
        "async": source(range(10**6)).map(megabyte_async),
        "iterable": source(map(megabyte, range(10**6))),
        "flat_map": source(range(10**6)).flat_map(lambda n: [megabyte(n), megabyte(n)]),
    }[kind]
    with Loader(pipeline.batch(4), memory="32MiB", prefetch=1000) as loader:
        batches = iter(loader)
        for taken in (4, 404):
            # A live source keeps what it has read until delivery, so each sample counts twice.
            least = taken - 4 + (8 if kind == "iterable" else 16)
            assert eventually(lambda least=least: len(made) >= least)
            assert settled(lambda: len(made)) - (taken - 4) <= 32 + 3 * 4
            list(islice(batches, 100))
        assert 16 * 2**20 < loader.stats().peak_bytes < (64 if kind == "iterable" else 48) * 2**20


def test_read_ahead_behind_a_stuck_sample_is_bounded_too(gate):
    made = []
    pipeline = source(range(10**6)).map(lambda n: (made.append(n), n == 5 and gate.wait(), bytes(2**20))[2])
    with Loader(pipeline.batch(4), memory="32MiB") as loader:
        batches = iter(loader)
        next(batches)
        assert settled(lambda: len(made)) <= 4 + 32 + 4
        gate.set()


def test_a_batch_larger_than_memory_still_comes():
    assert [len(b) for b in load(source(range(20)).map(lambda n: bytes(2**20)).batch(8), memory=100)] == [
        8,
        8,
        4,
    ]


def test_a_window_larger_than_memory_warns_once(caplog):
    with Loader(source(range(40)).map(lambda n: bytes(10_000)).shuffle(window=10), memory=50_000) as loader:
        assert len(list(loader) + list(loader)) == 80
    assert ["window=10" in record.message for record in caplog.records] == [True]


async def test_loading_overlaps_a_step_that_blocks_the_loop():
    loaded = [threading.Event() for _ in range(41)]
    loaded[40].set()

    def slow(n):
        time.sleep(0.01)
        loaded[n].set()
        return n

    async with Loader(source(range(40)).map(slow, concurrency=1).batch(4), prefetch=1) as loader:
        async for batch in loader:
            time.sleep(0.05)
            # The loop has not run since this batch came, yet the whole of the next one gets loaded.
            assert loaded[min(40, int(batch[-1]) + 4)].wait(PATIENCE)


async def test_only_the_users_async_code_runs_on_their_loop():
    seen = {}

    def spy(name):
        return lambda value: (seen.setdefault(name, threading.get_ident()), value)[1]

    async def on_caller(n):
        return spy("caller")(n)

    async def in_background(n):
        return spy("background")(n)

    pipeline = source(range(4)).map(spy("sync")).map(on_caller).map(in_background, on="background")
    async with Loader(pipeline.batch(2, collate=spy("collate"))) as loader:
        assert [batch async for batch in loader] == [[0, 1], [2, 3]]
    assert {name for name, thread in seen.items() if thread == threading.get_ident()} == {"caller"}


async def test_a_blocked_loop_does_not_count_against_an_async_timeout():
    async def short(n):
        for _ in range(3):
            await asyncio.sleep(60 if n == 5 else 0.01 * n)
        return n

    seen = []
    async with Loader(source(range(6)).map(short, timeout=0.4)) as loader:
        with pytest.raises(SampleTimeout, match="sample 5"):
            async for n in loader:
                seen.append(n)
                time.sleep(0.6 if n < 2 else 0)
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("leaving", ["aclose", "close", "drop"])
@pytest.mark.parametrize("how", ["break", "raise", "cancel"])
async def test_leaving_cleans_up(server, how, leaving):
    async def endless(body):
        await asyncio.sleep(0 if body == b"/0" else 60)
        return body

    async def train(loader):
        async for _ in loader:
            if how == "break":
                break
            if how == "raise":
                raise KeyError
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    loader = Loader(source(server.urls(500)).fetch().map(bytes).map(endless).batch(1))
    task = asyncio.create_task(train(loader))
    await asyncio.wait([task])
    assert task.cancelled() if how == "cancel" else (task.exception() is None) == (how == "break")
    del task
    if leaving == "aclose":
        await loader.aclose()
        assert asyncio.all_tasks() == {asyncio.current_task()}
    elif leaving == "close":
        loader.close()
    else:
        del loader
        await asyncio.sleep(0)
        gc.collect()
    assert not our_threads()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        assert not (await asyncio.wait(others, timeout=PATIENCE))[1]
    assert eventually(lambda: not server.open)


def test_a_thread_that_is_left_behind_is_named(gate, caplog):
    entered = threading.Event()
    with Loader(source([0]).map(lambda n: (entered.set(), gate.wait()), name="decode")) as loader:
        batches = iter(loader)
        entered.wait(PATIENCE)
    assert list(batches) == []
    assert "in stage 'decode', on sample 0" in caplog.text and "gate.wait()" in caplog.text


STUCK = """
import asyncio, sys, threading, time
import aioloader

def stuck(n):
    if n == 3:
        threading.Event().wait()
    return n

loader = aioloader.Loader(aioloader.source(range(10**6)).map(stuck))
"""


def test_a_program_whose_loop_body_raises_exits_without_close(tmp_path):
    # The earliest handler runs last. What follows it is the unloading of torch, which takes long on a busy machine.
    code = "import atexit, time; atexit.register(lambda: print(time.time(), flush=True))" + STUCK
    done = run_script(tmp_path, code + "for n in loader:\n    print(time.time())\n    raise KeyError('mine')")
    raised, left = map(float, done.stdout.split())
    assert left - raised < 4  # 2 s, and room
    assert done.returncode == 1 and "KeyError: 'mine'" in done.stderr


@pytest.mark.parametrize(
    "loop",
    [
        "for n in loader:\n    print(n, flush=True)",
        "async def main():\n    async for n in loader:\n        print(n, flush=True)\nasyncio.run(main())",
    ],
)
def test_ctrl_c_ends_a_wait(loop):
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK + loop
    with start_python("-c", code) as child:
        assert [child.stdout.readline() for _ in range(3)] == ["0\n", "1\n", "2\n"]
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=PATIENCE)[1]
    assert errors.splitlines().count("KeyboardInterrupt") == 1 and child.returncode == -signal.SIGINT


def test_break_on_a_remote_stream_prints_nothing(server, tmp_path):
    code = """
        import asyncio, sys, warnings
        import aioloader
        warnings.simplefilter("default")

        async def slow(body):
            await asyncio.sleep(0.001)
            return body

        async def main():
            urls = [f"{sys.argv[1]}/{n}" for n in range(5000)]
            async for batch in aioloader.Loader(aioloader.source(urls).fetch().map(slow).batch(8)):
                print(len(batch))
                break
        asyncio.run(main())
    """
    done = run_script(tmp_path, code, server.url)
    assert (done.stdout, done.stderr, done.returncode) == ("8\n", "", 0)


class Heavy:
    """A megabyte that counts how many of it are alive."""

    nbytes = 2**20

    def __init__(self, gauge):
        self.gauge = gauge
        gauge.__enter__()

    def __del__(self):
        self.gauge.__exit__()


def test_a_live_source_does_not_hold_what_a_filter_dropped():
    gauge = Gauge()
    assert load(source(Heavy(gauge) for _ in range(2000)).filter(lambda _: False), memory="8MiB") == []
    assert gauge.peak < 200


def test_a_live_source_does_not_pile_up_dropped_samples_during_a_step():
    gauge = Gauge()
    samples = source(Heavy(gauge) if n else n for n in range(2000))
    with Loader(samples.filter(lambda sample: sample == 0), memory="8MiB") as loader:
        batches = iter(loader)
        assert next(batches) == 0 and settled(lambda: gauge.peak) < 200
        assert list(batches) == []


def test_skips_do_not_hold_their_samples():
    gauge = Gauge()

    def parse(sample):
        raise ValueError

    def decode(n):
        try:
            parse(Heavy(gauge))
        except ValueError as error:
            raise KeyError(n) from error

    with Loader(source(range(9)).map(decode, errors="skip")) as loader:
        assert list(loader) == [] and len(loader.skipped) == 9
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            gc.collect()  # There, what an idle thread made is freed when it next runs, or by a collection.
        assert gauge.now == 0


def test_read_ahead_stops_when_samples_suddenly_grow():
    gauge = Gauge()

    def read(n):
        return n if n < 20_000 else (time.sleep(0.001), Heavy(gauge))[1]

    with Loader(source(range(10**6)).map(read).batch(10, collate=len), memory="16MiB") as loader:
        batches = iter(loader)
        list(islice(batches, 2000))
        assert settled(lambda: gauge.peak) < 300
