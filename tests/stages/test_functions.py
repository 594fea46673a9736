"""map, filter and flat_map: where they run, and what happens when they fail."""

import asyncio
import contextlib
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aioloader import Loader, LoaderError, SampleTimeout, rng, source
from aioloader.executors.thread import STUCK_LIMIT
from tests.support import PATIENCE, Gauge, Numbers, eventually, load, notes, until_error


class Mine(Exception):
    pass


def failing(error, kind="thread"):
    def decode(n):
        if n == 21:
            raise error
        return n

    async def decode_async(n):
        return decode(n)

    return source(Numbers(99)).map(decode if kind == "thread" else decode_async, name="decode")


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_the_users_error_keeps_its_type_and_follows_the_whole_batches_before_it(kind):
    with Loader(failing(Mine("bad"), kind).batch(4, collate=list)) as loader:
        batches, error = until_error(loader)
    assert batches == [list(range(at, at + 4)) for at in range(0, 20, 4)]
    assert type(error) is Mine
    assert all(part in notes(error) for part in ("'decode'", "sample 21", "raise error"))


@pytest.mark.parametrize("kind", ["thread", "async"])
@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_an_exception_that_would_end_the_loop_in_silence_is_an_error(error, kind):
    async with Loader(failing(error, kind)) as loader:
        with pytest.raises((LoaderError, RuntimeError)) as raised:
            [n async for n in loader]
    assert "stage 'decode', on sample 21" in notes(raised.value)


def test_system_exit_is_never_skipped():
    with pytest.raises(SystemExit):
        load(source([1]).map(exit, errors="skip"))


def test_an_error_past_take_is_not_raised():
    assert load(failing(Mine()).take(21)) == list(range(21))


def test_an_errors_function_chooses():
    def read(n):
        raise [KeyError, Mine][n]

    with Loader(source(range(2)).map(read, errors=lambda e: "skip" if type(e) is KeyError else "raise")) as loader:
        assert type(until_error(loader)[1]) is Mine
        assert [(skip.sample, skip.stage, type(skip.error)) for skip in loader.skipped] == [(0, "read", KeyError)]
    with pytest.raises(ValueError, match="must return 'raise' or 'skip'"):
        load(source([0]).map(read, errors=lambda e: True))


def test_a_retry_gets_fresh_draws_and_does_not_rerun_the_stage_before():
    draws = []

    def crop(record):
        draws.append(rng().random())
        if len(draws) < 3:
            raise Mine
        return record

    assert load(source([[1]]).map(list).map(lambda record: [record.pop()]).map(crop, retries=2)) == [[1]]
    assert len(set(draws)) == 3


@pytest.mark.parametrize(
    ("limit", "count", "bad", "passes"),
    [
        ("auto", 20_000, lambda n: n % 10 == 0, True),
        ("auto", 3, lambda n: n > 0, True),
        ("auto", 50, lambda n: True, False),
        ("auto", 10**9, lambda n: n > 5000, False),
        (3, 30, lambda n: n % 10 == 0, True),
        (2, 30, lambda n: n % 10 == 0, False),
        (0.1, 30, lambda n: n < 3, True),
        (0.1, 30, lambda n: n < 4, False),
        (0.1, 10**9, lambda n: n % 5 == 0, False),
        (None, 2000, lambda n: True, True),
    ],
)
def test_max_skipped(limit, count, bad, passes):
    pipeline = source(range(count)).map(lambda n: 1 // (not bad(n)), errors="skip")
    with Loader(pipeline, max_skipped=limit) as loader:
        if passes:
            assert len(list(loader)) + loader.stats().skips == count
            assert len(loader.skipped) == min(1000, loader.stats().skips)
        else:
            error = until_error(loader)[1]
            assert "max_skipped" in str(error) and type(error.__cause__) is ZeroDivisionError


@pytest.mark.parametrize("kind", ["thread", "one thread", "async", "pool"])
def test_a_timeout_names_the_sample_and_its_line_and_spares_the_others(kind, gate):
    def read(n):
        if n == 700:
            gate.wait(PATIENCE)  # the stuck line
        return n

    async def read_async(n):
        if n == 700:
            await asyncio.Event().wait()  # the stuck line
        return n

    with ThreadPoolExecutor(2) as pool:
        options = {"one thread": {"concurrency": 1}, "pool": {"on": pool}}.get(kind, {})
        pipeline = source(Numbers(1000)).map(
            read_async if kind == "async" else read, timeout=0.5, errors="skip", **options
        )
        with Loader(pipeline) as loader:
            assert list(loader) == [n for n in range(1000) if n != 700]
            gate.set()
    (skip,) = loader.skipped
    assert isinstance(skip.error, SampleTimeout) and isinstance(skip.error, TimeoutError)
    assert skip.error.sample == 700 and "the stuck line" in skip.error.stack


def test_a_timeout_counts_from_the_samples_own_call_and_not_its_setup():
    @contextlib.contextmanager
    def slow_setup():
        time.sleep(0.7)
        yield

    assert (
        len(load(source(range(12)).map(lambda n, _: time.sleep(0.06), timeout=0.6, concurrency=1, setup=slow_setup)))
        == 12
    )


def test_stuck_threads_are_replaced_only_up_to_a_limit(gate):
    with Loader(source(range(99)).map(lambda n: gate.wait(), timeout=0.02, errors="skip", concurrency=8)) as loader:
        error = until_error(loader)[1]
        gate.set()
    assert f"more than {STUCK_LIMIT} threads stuck" in str(error)


def test_a_thread_stuck_in_an_abandoned_epoch_does_not_hang_the_next(gate):
    calls = []

    def read(n):
        calls.append(n)
        return (len(calls) == 2 and gate.wait(), n)[1]

    with Loader(source(range(5)).map(read, concurrency=1, timeout=0.3)) as loader:
        abandoned = iter(loader)
        next(abandoned)
        assert eventually(lambda: len(calls) == 2)
        del abandoned
        assert list(loader) == list(range(5))
        gate.set()


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_a_fixed_concurrency_is_reached_and_never_passed(kind):
    gauge, barrier, async_barrier = Gauge(), threading.Barrier(5), asyncio.Barrier(5)

    def meet(n):
        with gauge:
            barrier.wait(PATIENCE) if n < 5 else time.sleep(0.002)

    async def meet_async(n):
        with gauge:
            await (async_barrier.wait() if n < 5 else asyncio.sleep(0.002))

    load(source(range(200)).map(meet if kind == "thread" else meet_async, concurrency=5).batch(2, collate=list))
    assert gauge.peak == 5


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_auto_concurrency_grows_for_calls_that_wait(kind):
    gauge = Gauge()

    def wait(n):
        with gauge:
            time.sleep(0.02)

    async def wait_async(n):
        with gauge:
            await asyncio.sleep(0.02)

    least = 8 if kind == "thread" else 48
    with Loader(source(range(10**9)).map(wait if kind == "thread" else wait_async).batch(8, collate=list)) as loader:
        batches = iter(loader)
        assert eventually(lambda: next(batches) and gauge.peak >= least, timeout=3 * PATIENCE)


@pytest.mark.parametrize("manager", ["sync", "async"])
def test_setup_is_entered_once_for_each_thread_and_left_on_it(manager):
    entered, left = [], []

    @contextlib.contextmanager
    def handle():
        entered.append(threading.get_ident())
        yield threading.get_ident()
        left.append(threading.get_ident())

    @contextlib.asynccontextmanager
    async def handle_async():
        with handle() as owner:
            yield owner

    setup = handle if manager == "sync" else handle_async
    with Loader(
        source(range(99)).map(lambda n, owner: owner == threading.get_ident(), setup=setup, concurrency=3)
    ) as loader:
        assert all(list(loader) + list(loader)) and not left
    assert sorted(left) == sorted(set(entered)) and 1 <= len(entered) <= 3


@pytest.mark.parametrize("on", ["caller", "background"])
async def test_an_async_setup_is_entered_once_and_left_by_aclose(on):
    events = []

    @contextlib.asynccontextmanager
    async def pool():
        events.append("enter")
        yield 10
        await asyncio.sleep(0.01)
        events.append("leave")

    async def add(n, ten):
        return n + ten

    async with Loader(source(range(3)).map(add, setup=pool, on=on)) as loader:
        assert [n for _ in range(2) async for n in loader] == [10, 11, 12] * 2
    assert events == ["enter", "leave"]


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_a_failing_setup_is_not_skipped(kind):
    async def use(n, resource):
        return n

    with pytest.raises(ZeroDivisionError) as raised:
        load(source(range(9)).map(max if kind == "thread" else use, setup=lambda: 1 / 0, errors="skip"))
    assert "setup" in notes(raised.value)


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_a_failed_list_is_retried_singly(kind):
    sizes = []

    def tokenize(samples):
        sizes.append(len(samples))
        return [n // (n != 5) for n in samples]

    async def tokenize_async(samples):
        return tokenize(samples)

    with Loader(
        source(range(10)).map(tokenize if kind == "thread" else tokenize_async, batch_size=4, errors="skip")
    ) as loader:
        assert list(loader) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert sorted(sizes) == [1, 1, 1, 1, 2, 4, 4] and loader.skipped[0].sample == 5


def test_a_list_of_the_wrong_length_is_an_error():
    with pytest.raises(ValueError, match="returned 1 for 4"):
        load(source(range(8)).map(lambda samples: samples[:1], batch_size=4, errors="skip"))


def test_flat_map_takes_lists_generators_and_their_async_forms():
    def generator(n):
        yield from range(n)

    async def coroutine(n):
        return range(n)

    async def async_generator(n):
        for child in range(n):
            yield child

    for fn in (range, generator, coroutine, async_generator):
        assert load(source([2, 0, 3]).flat_map(fn)) == [0, 1, 0, 1, 2]
    with pytest.raises(TypeError, match="returned dict"):
        load(source([1]).flat_map(lambda n: {"a": n}))


def test_a_lambda_that_returns_a_coroutine_is_told_so():
    with pytest.raises(TypeError, match="async def"):
        load(source([0]).map(lambda n: asyncio.sleep(n)))


def test_rng_outside_a_stage_says_so():
    with pytest.raises(LoaderError, match="inside a stage"):
        rng()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_process_pool_gives_the_same_draws_errors_and_timeouts(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")

    def build(on):
        def work(n, offset):
            time.sleep(1.5 * (n == 30))
            return n // (n != 7) + offset, rng().random()

        return source(range(40)).map(work, on=on, errors="skip", timeout=0.7, setup=lambda: contextlib.nullcontext(1))

    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        while len({future.result() for future in [pool.submit(_warm) for _ in range(2)]}) < 2:
            pass
        with Loader(build(pool)) as loader:
            assert list(loader) == load(build("thread"))
    assert [type(skip.error) for skip in loader.skipped] == [ZeroDivisionError, SampleTimeout]
    assert "n // (n != 7)" in notes(loader.skipped[0].error)


def _warm():
    time.sleep(0.1)
    return multiprocessing.current_process().pid


def test_an_executor_that_was_shut_down_is_an_error():
    with ThreadPoolExecutor(1) as pool:
        pass
    with pytest.raises(RuntimeError, match="shutdown"):
        load(source([1]).map(abs, on=pool))


def test_small_batches_need_no_thread_of_their_own():
    with Loader(source(range(5000)).map(lambda n: (n, np.float32(n))).batch(50)) as loader:
        assert torch.cat([floats for _, floats in loader]).tolist() == list(range(5000))
        assert "aioloader-batch" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("size", [2, 7, 256])
def test_batches_that_a_worker_stacks_itself_are_the_same_batches(size):
    pause = threading.Event()

    def sample(n):
        if n % 4999 == 0:
            pause.wait(0.03)  # so that the rest of its job is taken away in mid-batch
        return {"n": n, "pair": (float(n), str(n))}

    batches = load(source(range(20_003)).map(sample).batch(size))
    assert [batch["n"].tolist() for batch in batches] == [
        list(range(at, min(at + size, 20_003))) for at in range(0, 20_003, size)
    ]
    assert [text for batch in batches for text in batch["pair"][1]] == list(map(str, range(20_003)))
    with Loader(source(range(20_003)).map(lambda n: [n] * (1 + (n == 15_001))).batch(size)) as loader:
        found, error = until_error(loader)
    assert len(found) == 15_001 // size and "sample 15001" in str(error)
