"""Each worker has a copy of the pipeline, and global generators of its own."""

import gc
import random
import weakref
from itertools import islice

import numpy as np
import pytest

from aioloader import Loader, StateError, source
from tests.faulty import global_draws, go_wrong
from tests.support import eventually, load, notes

pytestmark = pytest.mark.usefixtures("warm_workers")


def test_async_functions_draw_differently_in_each_worker():
    async def draw(_):
        return np.random.rand()

    assert len(set(load(source(range(8)).map(draw), workers=2))) == 8


def test_an_iterable_that_seeds_the_global_generators_keeps_its_order():
    def numbers(epoch):
        np.random.seed(epoch)
        for hundred in range(20):
            yield from (100 * hundred + np.random.permutation(100)).tolist()

    assert load(source(numbers).map(lambda n: (global_draws(), n)[1]), workers=1) == list(numbers(0))


def test_lanes_share_out_an_iterable_that_shuffles_with_the_global_generator():
    def numbers(_):
        yield from random.sample(range(300), 300)

    assert sorted(load(source(numbers).shard(lanes=4).map(int), workers=2)) == list(range(300))


def test_a_death_is_named_when_the_iterable_does_not_repeat_itself():
    def crash(n):
        go_wrong("exit" if next(calls) == 500 else None)
        return n

    calls = iter(range(10**6))
    pipeline = source(lambda _: iter(random.Random().sample(range(999), 999))).map(crash, errors="skip").batch(10)
    with pytest.raises(StateError) as raised:
        load(pipeline, workers=1)
    assert "A worker died" in notes(raised.value)


def test_leaving_frees_the_windows_without_a_collection():
    alive = weakref.WeakValueDictionary()

    def make(n):
        alive[n] = array = np.ones(9)
        return array

    gc.disable()
    try:
        with Loader(source(range(2000)).shard(lanes=8).map(make).shuffle(window=16).batch(4, collate=len)) as loader:
            assert list(islice(loader, 3)) == [4, 4, 4]
            assert eventually(lambda: not alive, 5), len(alive)
    finally:
        gc.enable()
