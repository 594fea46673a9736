import asyncio
import contextlib
import threading
import time
from itertools import islice

import anyio
import numpy as np
import pytest
import torch
import trio

import aioloader
from aioloader import Loader, LoaderError, source
from tests.support import PATIENCE, AsyncNumbers, AsyncStream, Numbers, Stream, load, settled
from tests.systems import needs_trio, raises_in_torch


async def double(n):
    await anyio.sleep(0.001)
    return 2 * n


def run_on_uvloop(main):
    return pytest.importorskip("uvloop", reason="uvloop does not exist for Windows").run(main())


@pytest.mark.parametrize("data", [AsyncNumbers(20), AsyncStream(20)], ids=["dataset", "stream"])
@pytest.mark.parametrize(
    "run",
    [lambda main: asyncio.run(main()), run_on_uvloop, pytest.param(trio.run, marks=needs_trio)],
    ids=["asyncio", "uvloop", "trio"],
)
def test_async_for_runs_under_each_loop_and_again_under_a_new_one(run, data):
    entered = []

    @contextlib.asynccontextmanager
    async def resource():
        async with anyio.create_task_group():
            entered.append(threading.get_ident())
            yield 1

    async def add(n, one):
        return await double(n) + one

    async def main():
        return [batch.tolist() async for batch in loader]

    with Loader(source(data).map(add, setup=resource).batch(10)) as loader:
        assert run(main) == run(main) == [list(range(1, 20, 2)), list(range(21, 40, 2))]
    assert entered == [threading.get_ident()] * 2


@needs_trio
def test_trio_gets_timeouts_errors_and_a_clean_close():
    async def odd(n):
        if n == 1:
            await trio.sleep_forever()
        return 1 // (n - 2)

    async def main():
        async with Loader(source(range(4)).map(odd, timeout=0.1, errors="skip")) as loader:
            return [n async for n in loader], [type(skip.error) for skip in loader.skipped]

    assert trio.run(main) == ([-1, 1], [aioloader.SampleTimeout, ZeroDivisionError])


async def test_plain_for_works_inside_a_running_loop():
    assert load(source(AsyncNumbers(4)).map(double)) == [0, 2, 4, 6]


async def test_a_cancelled_wait_loses_nothing():
    async with Loader(source(range(200)).map(double, concurrency=2).batch(2, collate=list)) as loader:
        batches, seen, cancelled = aiter(loader), [], 0
        while len(seen) < 200:
            with anyio.move_on_after(0.0003) as scope:
                seen += await anext(batches)
            cancelled += scope.cancelled_caught
    assert seen == list(range(0, 400, 2)) and cancelled


async def test_several_tasks_can_share_one_iterator():
    async with Loader(source(range(100)).map(double, concurrency=2)) as loader:
        batches = aiter(loader)

        async def consume():
            return [n async for n in batches]

        parts = await asyncio.gather(consume(), consume(), consume())
    assert sorted(n for part in parts for n in part) == list(range(0, 200, 2))


async def test_a_consumer_that_never_waits_lets_other_tasks_run():
    other = asyncio.create_task(asyncio.sleep(0.01))
    async with Loader(source(range(10**9))) as loader:
        async for _ in loader:
            time.sleep(0.0005)
            if other.done():
                break
    assert other.done()


def test_each_iteration_is_the_next_epoch_and_ends_the_one_before():
    with Loader(source(lambda epoch: [epoch] * 3)) as loader:
        first = iter(loader)
        assert next(first) == 0
        assert list(loader) == [1, 1, 1]
        with pytest.raises(LoaderError, match="new iteration"):
            next(first)
        loader.set_epoch(7)
        assert list(loader) + list(loader) == [7, 7, 7, 8, 8, 8]
    with pytest.raises(LoaderError, match="closed"):
        iter(loader)


@pytest.mark.parametrize(
    ("pipeline", "length"),
    [
        (source(range(10)).batch(4), 3),
        (source(range(10)).batch(4, drop_last=True), 2),
        (source(Numbers(10)).repeat(3).map(abs).batch(4).take(99), 8),
        (source(range(10)).filter(bool).repeat().take(5), 5),
        (source({1, 2, 3}), 3),
        (source([]).batch(2), 0),
    ],
)
def test_len_is_the_number_of_batches(pipeline, length):
    assert len(Loader(pipeline)) == len(load(pipeline)) == length


@pytest.mark.parametrize(
    "pipeline",
    [source(Stream(3)), source([1]).filter(bool), source([1]).repeat(), source([1]).map(abs, errors="skip")],
)
def test_len_is_refused_when_it_could_be_wrong(pipeline):
    with pytest.raises(TypeError, match="no len"):
        len(Loader(pipeline))


@pytest.mark.parametrize("slow", [0, 50, 97])
@pytest.mark.parametrize("concurrency", ["auto", 2])
def test_in_order_a_slow_sample_holds_back_batches_but_not_their_loading(slow, concurrency):
    loaded, others_loaded = set(), threading.Event()

    def read(n):
        if n == slow:
            assert others_loaded.wait(PATIENCE)
        loaded.add(n)
        if len(loaded) == 99:
            others_loaded.set()
        return n

    batches = load(source(range(100)).map(read, concurrency=concurrency).batch(2))
    assert torch.stack(batches).flatten().tolist() == list(range(100))


@pytest.mark.parametrize("slow", [0, 50, 97])
@pytest.mark.parametrize("kind", ["thread", "async"])
def test_unordered_a_slow_sample_holds_back_nothing_even_in_its_chunk(slow, kind, gate):
    armed = []

    def read(n):
        return (n == slow and armed and gate.wait(PATIENCE), n)[1]

    async def read_async(n):
        while n == slow and armed and not gate.is_set():
            await asyncio.sleep(0.001)
        return n

    with Loader(source(range(100)).map(read if kind == "thread" else read_async).batch(2), ordered=False) as loader:
        for _ in range(3):
            list(loader)  # so that chunks have grown
        armed.append(True)
        batches = iter(loader)
        early = torch.cat(list(islice(batches, 49))).tolist()
        assert slow not in early
        gate.set()
        assert sorted(early + next(batches).tolist()) == list(range(100))


def test_prefetch_counts_ready_batches():
    collated = []
    with Loader(source(range(1000)).batch(2, collate=collated.append), prefetch=3) as loader:
        batches = iter(loader)
        next(batches)
        assert settled(lambda: len(collated)) == 1 + 3


@pytest.mark.parametrize("data", [range(99), Numbers(99), Stream(99), AsyncStream(99)])
def test_prefetch_0_reads_nothing_ahead(data):
    read = []
    with Loader(source(data).map(lambda n: read.append(n) or n).filter(lambda n: n % 3).batch(2), prefetch=0) as loader:
        batches = iter(loader)
        assert settled(lambda: len(read), quiet=0.05) == 0
        assert [next(batches).tolist() for _ in range(2)] == [[1, 2], [4, 5]]
        assert settled(lambda: len(read), quiet=0.1) == 6


def test_stats_count_each_stage_and_name_the_bottleneck():
    failed = set()

    def decode(n):
        time.sleep(0.004)
        if n == 3 or (n == 5 and not (5 in failed or failed.add(5))):
            raise ValueError
        return n

    def cheap(n):
        return n

    with Loader(source(Numbers(100)).map(decode, retries=1, errors="skip").map(cheap).batch(10)) as loader:
        assert loader.stats().bottleneck is None
        list(loader)
        stats = loader.stats()
    assert [stage.name for stage in stats.stages] == ["source", "decode", "cheap", "batch"]
    assert (stats["cheap"].count, stats["batch"].count, stats.batches) == (99, 10, 10)
    assert (stats["decode"].retries, stats["decode"].skips, stats.skips) == (2, 1, 1)
    assert 0.0035 < stats["decode"].p50 <= stats["decode"].p99 and stats["decode"].busy > 0.4
    assert 0 < stats.consumer_wait <= stats.elapsed and stats.peak_bytes > 0
    assert stats.bottleneck == "decode" and "bottleneck: decode" in str(stats)


def test_progress_draws_a_bar_on_standard_error(capsys):
    load(source(range(10)).batch(2), progress=True)
    printed = capsys.readouterr()
    assert "5/5" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: source([1]).batch(0), "at least 1"),
        (lambda: source([1]).batch(2.5), "whole number"),
        (lambda: source([1]).batch(2, max_wait=-1), "max_wait"),
        (lambda: source([1]).map(abs, on="gpu"), "use 'thread'"),
        (lambda: source([1]).map(abs, on="caller"), "for async functions"),
        (lambda: source([1]).map(double, on="thread"), "for sync functions"),
        (lambda: source([1]).map(abs, workers=2), "unknown option 'workers'"),
        (lambda: source([1]).map(abs, concurrency=0), "at least 1"),
        (lambda: source([1]).map(abs, errors="ignore"), "'raise', 'skip'"),
        (lambda: source([1]).map(abs, timeout=0), "positive"),
        (lambda: source([1]).map(abs, setup=contextlib.nullcontext()), "without calling it"),
        (lambda: source([1]).map(3), "must be a function"),
        (lambda: source([1]).take(-1), "at least 0"),
        (lambda: source([1]).fetch(into="x"), "needs field="),
        (lambda: source([1]).fetch(storage={"header": {}}), "no option 'header'"),
        (lambda: source([1]).fetch(storage={"headers": {"a": "b\r\nc: d"}}), "line break"),
        (lambda: source("images/*.jpg"), r"aioloader\.read"),
        (lambda: source({"a": 1}), "items"),
        (lambda: source(3), "cannot read a int"),
        (lambda: source(Stream(3)).shuffle(), "window"),
        (lambda: source(iter([1])).repeat(), "only once"),
        (lambda: Loader(np.zeros(3)), "aioloader.source"),
        (lambda: Loader(source([1]), memory="lots"), "512MiB"),
        (lambda: Loader(source([1]), prefetch=-1), "at least 0"),
        (lambda: Loader(source([1]), max_skipped=1.5), "fraction"),
        pytest.param(lambda: Loader(source([1]), device="gpu"), "unknown device", marks=raises_in_torch),
    ],
)
def test_bad_use_fails_at_the_call_and_says_what_to_do(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_repr_shows_the_stages_and_their_options_but_no_secret():
    shards = aioloader.read("http://127.0.0.1:1/{0..2}.tar?key=secret").shuffle(window=9)
    numbers = source(range(5)).map(abs, on="process", errors=print).batch(2)
    assert repr(Loader(aioloader.mix([shards, numbers], [3, 1]).take(4), seed=1)) == (
        "<Loader of <Pipeline mix("
        "0.75 x [read(http://127.0.0.1:1/0.tar and 2 more) -> shuffle() -> shuffle(window=9)], "
        "0.25 x [source(range) -> map(abs, on='process', errors=...) -> batch(2)]"
        ") -> take(4)>, device=None, seed=1>"
    )


@pytest.mark.parametrize(("on_skip", "logged"), [(None, 1), (print, 0)])
def test_the_first_skip_is_logged_unless_on_skip_hears_of_it(caplog, on_skip, logged):
    with Loader(source(range(8)).map(lambda n: n.misspelt, errors="skip"), on_skip=on_skip) as loader:
        assert list(loader) == list(loader) == []
    assert caplog.text.count("has no attribute 'misspelt'") == logged


def test_a_missing_length_names_the_stage_that_hides_it(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}")
    for pipeline, cause in [
        (source(range(8)).map(str).filter(bool, name="sieve").batch(2), "stage 'sieve'"),
        (source(range(8)).repeat().take(9).repeat(name="again"), "stage 'again'"),
        (source(iter(range(8)), name="once").batch(2), "source 'once'"),
        (aioloader.read(tmp_path).batch(2), "indexed=True"),
    ]:
        with pytest.raises(TypeError, match=cause):
            len(Loader(pipeline))


def test_a_pipeline_is_no_source():
    with pytest.raises(TypeError, match="already"):
        source(source(range(3)))


def test_a_dict_of_pipelines_gives_mix_its_weights():
    first, second = source(range(200)), source(range(-200, 0))
    assert list(Loader(aioloader.mix({first: 9, second: 1}))) == list(Loader(aioloader.mix([first, second], [9, 1])))
