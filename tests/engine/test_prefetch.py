"""A number for `prefetch` bounds every call, and `take` ends them."""

import asyncio
import json
from functools import partial
from itertools import islice

import pytest

from aioloader import Loader, mix, read, source
from tests.support import eventually, settled


def noted(path, sample):
    with open(path, "a") as file:
        file.write(".")
    return sample


async def awaited(path, sample):
    await asyncio.sleep(0)
    return noted(path, sample)


def calls_in(path):
    return path.stat().st_size if path.exists() else 0


def counting(epoch):
    return iter(range(10**9))


def records(path):
    path.with_suffix(".jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(2000)))
    return read(path.with_suffix(".jsonl"))


PIPELINES = {
    "async": lambda path: source(range(10**6)).map(partial(awaited, path)),
    "sync": lambda path: source(range(10**6)).shuffle().map(partial(noted, path)),
    "chained": lambda path: source(counting).map(partial(awaited, path)).map(int).map(str, concurrency=2),
    "lanes": lambda path: source(range(10**6)).shard(lanes=4).map(partial(noted, path)),
    "mixed": lambda path: mix([source(range(10**6)).map(partial(awaited, path))] * 2),
    "files": lambda path: records(path).map(partial(noted, path)),
}


def check_bound(path, pipeline, prefetch, size, **options):
    with Loader(pipeline, prefetch=prefetch, **options) as loader:
        batches = iter(loader)
        for used in (1, 6):
            list(islice(batches, 1 if used == 1 else 5))
            most = (used + prefetch) * size
            assert eventually(lambda most=most: calls_in(path) >= most)
            assert settled(partial(calls_in, path)) == most


@pytest.mark.parametrize(("name", "prefetch"), [*zip(PIPELINES, [1, 3, 2, 5, 1, 0], strict=True)])
def test_no_call_is_more_than_so_many_batches_ahead(tmp_path, name, prefetch):
    check_bound(tmp_path / "calls", PIPELINES[name](tmp_path / "calls").batch(4), prefetch, 4, device="cpu")


def test_without_batches_it_counts_samples(tmp_path):
    check_bound(tmp_path / "calls", PIPELINES["async"](tmp_path / "calls"), 2, 1)


@pytest.mark.parametrize(("name", "prefetch"), [("sync", 3), ("lanes", 1), ("files", 2), ("async", 0)])
def test_workers_keep_to_it_too(tmp_path, name, prefetch, warm_workers):
    check_bound(tmp_path / "calls", PIPELINES[name](tmp_path / "calls").batch(4), prefetch, 4, workers=2)


async def test_all_that_the_bound_allows_runs_at_once():
    everyone = asyncio.Barrier(16)

    async def meet(n):
        if n >= 8:
            await everyone.wait()
        return n

    pipeline = source(range(24)).map(meet, concurrency=16).map(abs, concurrency=1).batch(8)
    async with Loader(pipeline, prefetch=2) as loader:
        assert len([batch async for batch in loader]) == 3


@pytest.mark.parametrize("ordered", [True, False])
async def test_the_bound_moves_on_while_a_batch_is_awaited(ordered):
    first_begun, last_begun = asyncio.Event(), asyncio.Event()

    async def call(n):
        if n in (0, 1, 8, 9):  # They end only once the furthest call that the bound then allows has begun.
            await (first_begun if n < 8 else last_begun).wait()
        if n in (5, 13):
            (first_begun if n < 8 else last_begun).set()
        return n

    pipeline = source(range(20)).map(call, concurrency=8).map(abs, concurrency=1).batch(2, collate=list)
    async with Loader(pipeline, prefetch=3, ordered=ordered, device="cpu") as loader:
        assert sorted([n async for batch in loader for n in batch]) == list(range(20))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["async", "chained", "files"])
def test_take_makes_no_call_beyond_its_count(tmp_path, name, workers, warm_workers):
    samples = PIPELINES[name](path := tmp_path / "calls")
    with Loader(samples.take(700), workers=workers) as loader:
        assert len(list(loader)) == calls_in(path) == 700
    with Loader(samples.batch(8).take(5), workers=workers) as first, Loader(first.pipeline) as resumed:
        list(islice(first, 5))
        assert calls_in(path) == 740
        resumed.load_state_dict(first.state_dict())
        assert (list(resumed), calls_in(path)) == ([], 740)


def test_take_makes_up_for_what_is_skipped(tmp_path):
    samples = PIPELINES["async"](path := tmp_path / "calls").map(lambda n: n // (n % 5), errors="skip")
    assert (len(list(Loader(samples.take(40), on_skip=lambda skip: None))), calls_in(path)) == (40, 50)


def test_take_ends_the_calls_before_batches_that_may_be_short(tmp_path):
    batches = PIPELINES["async"](path := tmp_path / "calls").batch(8, max_wait=60).take(50)
    with Loader(batches) as loader:
        first = next(taken := iter(loader))
        assert settled(partial(calls_in, path)) <= 400
        assert len([first, *taken]) == 50
    assert calls_in(path) == 400
