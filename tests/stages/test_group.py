"""`group`, `batch(key=)` and `balance`."""

import asyncio
import random
import threading
import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import Loader, mix, rng, source
from tests.ranks.test_world_size import run_worlds, samples
from tests.resume import check_resume
from tests.support import PATIENCE, Stream, load, notes, until_error


def at_random(window):
    order = rng().permutation(len(window))
    return [order[start : start + 3] for start in range(0, len(window), 3)]


def uneven_key(n):
    return n % 3 if n % 11 else "rare"


STAGES = {
    "group": lambda p: p.group(at_random, window=8, collate=list),
    "keyed": lambda p: p.batch(3, key=uneven_key, collate=list),
    "balance": lambda p: p.batch(2, collate=list).balance(sum, window=4),
}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


def unless_seventh(n):
    return n + 0 // (n % 7)


@each_stage
@pytest.mark.parametrize(
    ("window", "ordered"),
    [(None, True), *[pytest.param(*each, marks=pytest.mark.slow) for each in [(4, True), (None, False)]]],
)
def test_it_resumes_with_skips_and_under_a_later_window(stage, window, ordered):
    def build(concurrency):
        batches = stage(source(range(40)).shuffle().map(unless_seventh, errors="skip", concurrency=concurrency))
        return batches.shuffle(window=window) if window else batches

    batches = check_resume(build, ordered=ordered, epochs=1, cuts=None if window else [5], on_skip=id)
    assert sorted(n for batch in batches for n in batch) == [n for n in range(40) if n % 7]


@pytest.mark.slow
@each_stage
@pytest.mark.parametrize("window", [None, 3])
def test_every_sample_comes_once_however_the_world_changes(stage, window):
    def build(shard, leg):
        batches = stage(source(Stream(200)).shard(**shard))
        return batches.shuffle(window=window) if window else batches

    assert sorted(samples(run_worlds(build, [(3, 4), (2, 2), (4, None)]))) == list(range(200))


@pytest.mark.slow
@each_stage
def test_lanes_give_the_same_batches_on_any_world_size(stage):
    def build(shard, leg):
        return stage(source(range(120)).shuffle().shard(lanes=2, **shard))

    ((whole,),), ((one, other), (rest,)) = run_worlds(build, [(1, None)]), run_worlds(build, [(2, 5), (1, None)])
    assert [batch for pair in zip(one, other, strict=True) for batch in pair] + rest == whole


@pytest.mark.slow
@each_stage
@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_give_the_same_batches_and_origins_and_take_the_same_state(stage, lanes):
    pipeline = stage(source(range(60)).shuffle().shard(lanes=lanes))
    with Loader(pipeline, workers=2) as first, Loader(pipeline) as second:
        found = []
        for batch in islice(first, 7):
            assert [origin.index for origin in first.origins()] == batch
            found.append(batch)
        second.load_state_dict(first.state_dict())
        assert found + list(second) == load(pipeline)


@each_stage
def test_origins_name_the_samples_of_the_batch_alone(stage):
    with Loader(stage(mix({"a": source(range(20)), "b": source(range(100, 120))}))) as loader:
        for batch in loader:
            found = [(origin.source, origin.index, origin.row) for origin in loader.origins()]
            assert found == [("ab"[n // 100], n % 100, row) for row, n in enumerate(batch)]


@pytest.mark.parametrize(
    ("build", "where"),
    [
        (
            lambda p, fn: p.group(lambda some: [[fn(n) % 4 for n in some]], 4),
            "'group (choose)', on sample 4 (the first",
        ),
        (lambda p, fn: p.batch(1, key=fn), "'batch (key)', on sample 6"),
        (lambda p, fn: p.batch(2, collate=min).balance(fn, 2), "'balance (cost)', on batch 3 (from sample 6)"),
    ],
)
def test_your_function_runs_off_the_engines_thread_and_its_error_says_where(build, where):
    def fn(n):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return n + 0 // (n - 6)

    with Loader(build(source(range(12)), fn)) as loader:
        before, error = until_error(loader)
    assert before and isinstance(error, ZeroDivisionError) and where in notes(error)


@pytest.mark.parametrize(
    "build", [lambda p, fn: p.group(fn), lambda p, fn: p.batch(2, key=fn), lambda p, fn: p.balance(fn)]
)
def test_an_async_function_is_refused(build):
    with pytest.raises(TypeError, match="must be a plain function"):
        build(source([1]), asyncio.sleep)


def test_groups_come_in_the_order_that_they_were_chosen():
    def choose(window):
        yield torch.arange(1, len(window)).flip(0)
        yield []
        yield np.array([0])

    assert [each.tolist() for each in load(source(range(7)).group(choose, window=4))] == [[3, 2, 1], [0], [6, 5], [4]]


@pytest.mark.parametrize(
    ("choose", "problem"),
    [
        (lambda _: [[0], [2]], "leaves out position 1, which is sample 1"),
        (lambda _: [[0, 1], [2, 1]], "repeats position 1, which is sample 1"),
        (lambda _: [[0, 1, -1]], "from 0 to 2, not -1"),
        (lambda _: [[0, 1, 2, 3]], "from 0 to 2, not 3"),
        (lambda window: [window], "from 0 to 2, not 'c'"),
        (lambda _: [0, 1, 2], "lists of positions"),
        (lambda _: None, "lists of positions"),
        (lambda window: window.sort() or [[0], [1, 2]], "changed the list"),
    ],
)
def test_a_wrong_choice_raises(choose, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        load(source(list("cab")).group(choose))


def test_another_rule_after_a_resume_loses_and_repeats_nothing():
    with Loader(source(range(20)).group(at_random, 8, list)) as first:
        found, state = list(islice(first, 4)), first.state_dict()
    with Loader(source(range(20)).group(lambda window: [range(len(window))], 8, list)) as second:
        second.load_state_dict(state)
        assert sorted(n for batch in [*found, *second] for n in batch) == list(range(20))


@pytest.mark.slow
def test_a_rule_that_draws_from_the_global_generator_repeats():
    def choose(window):
        return [[at] for at in random.sample(range(len(window)), len(window))]

    pipeline = source(range(30)).group(choose, 10, list)
    assert load(pipeline) == load(pipeline) == load(pipeline, workers=1)


@given(st.lists(st.integers(0, 5), max_size=60), st.integers(1, 5), st.booleans())
def test_only_the_last_batch_of_a_key_is_short(keys, size, drop_last):
    rows = [{"key": key, "n": n} for n, key in enumerate(keys)]
    batches = load(source(rows).batch(size, key="key", drop_last=drop_last))
    for key in set(keys):
        own = [n for n, each in enumerate(keys) if each == key]
        wanted = [own[at : at + size] for at in range(0, len(own) - (size - 1) * drop_last, size)]
        assert [batch["n"].tolist() for batch in batches if key in batch["key"]] == wanted


@pytest.mark.slow
def test_a_rare_key_waits_for_more_but_not_for_ever(caplog):
    numbers = source(range(2000)).repeat()
    batches = load(numbers.batch(2, key=lambda n: n in (0, 500, 600), collate=list).take(700))
    assert [batch for batch in batches if {0, 500, 600} & {*batch}] == [[0, 500], [600]]
    assert batches[batches.index([600]) - 1] == [1111, 1112]
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [False, True])
def test_very_many_keys_hold_few_samples_and_still_resume_exactly(drop_last, caplog):
    keys = np.random.default_rng(0).integers(0, 400, 900).tolist()

    def build(concurrency):
        return source(range(900)).batch(2, key=keys.__getitem__, drop_last=drop_last, collate=list)

    batches = check_resume(build, epochs=1, cuts=[60, 110])
    assert set(map(len, batches)) == ({2} if drop_last else {1, 2})
    assert "could not fill a batch" in caplog.text
    if not drop_last:
        assert sorted(n for batch in batches for n in batch) == list(range(900))
        assert all(max(batch) < sum(map(len, batches[: at + 1])) + 130 for at, batch in enumerate(batches))


def test_the_batch_size_may_change_at_a_resume_and_there_is_no_length():
    def loader(size):
        return Loader(source(range(50)).batch(size, key=uneven_key, collate=list))

    with loader(4) as first, loader(3) as second:
        found = list(islice(first, 4))
        second.load_state_dict(first.state_dict())
        assert sorted(n for batch in [*found, *second] for n in batch) == list(range(50))
        with pytest.raises(TypeError, match="decides the number as it runs"):
            len(first)


@pytest.mark.parametrize("key", [torch.tensor, np.array, lambda n: [n, torch.tensor([n])]])
def test_arrays_and_lists_are_keys_by_their_value(key):
    assert load(source([0, 1, 0, 1]).batch(2, key=key, collate=list)) == [[0, 0], [1, 1]]


@pytest.mark.parametrize("key", [float("nan"), {}, (1, {2})])
def test_a_key_that_cannot_be_matched_raises(key):
    with pytest.raises(TypeError, match="hashable and equal to itself"):
        load(source([1]).batch(2, key=lambda _: key))
    with pytest.raises(ValueError, match="key= or max_wait="):
        source([1]).batch(2, key=abs, max_wait=1)


async def test_a_full_batch_does_not_wait_for_more_of_a_live_source():
    queue = asyncio.Queue()
    for n in (0, 1, 2):
        queue.put_nowait(n)
    async with Loader(source(queue).batch(2, key=lambda n: n % 2, collate=list)) as loader:
        assert await asyncio.wait_for(anext(aiter(loader)), PATIENCE) == [0, 2]
        queue.put_nowait(3)
        assert await asyncio.wait_for(anext(aiter(loader)), PATIENCE) == [1, 3]


@pytest.mark.parametrize("lanes", [None, 3])
def test_ranks_meet_their_costly_batches_at_the_same_steps(lanes):
    costs = np.random.default_rng(0).lognormal(size=3 * 40).tolist()

    def build(shard, leg):
        return source(costs).shuffle().shard(lanes=lanes, **shard).batch(2).balance(torch.sum, window=8)

    (ranks,) = run_worlds(build, [(3, None)])
    found = np.array([[float(batch.sum()) for batch in own] for own in ranks])
    orders = [found[:, start : start + 8].argsort().tolist() for start in (0, 8, 16)]
    assert all(one == two == three for one, two, three in orders)
    assert sorted(orders[0][0]) != orders[0][0] != orders[1][0]
    assert Counter(cost for own in ranks for batch in own for cost in batch.tolist()) == Counter(costs)


def test_balance_keeps_the_length_and_the_even_steps_of_an_unshuffled_pipeline():
    found = []
    for rank in range(2):
        with Loader(source(range(17)).shard(rank=rank, world_size=2).batch(4, collate=list).balance(sum)) as loader:
            found += loader
            assert len(loader) == 3 and len(found) == 3 * (rank + 1)
    assert sorted(n for batch in found for n in batch) == list(range(17))


def test_the_next_window_is_made_while_this_one_is_used():
    made = threading.Event()

    def load_one(n):
        time.sleep(0.002)  # so that the window fills a little at a time
        if n == 120:
            made.set()
        return n

    with Loader(source(range(1000)).map(load_one, concurrency=1).batch(1, collate=min).balance(abs)) as loader:
        batches = iter(loader)
        next(batches)
        assert made.wait(PATIENCE)


@pytest.mark.parametrize("cost", [None, "1", float("nan"), torch.ones(2)])
def test_a_cost_must_be_one_number(cost):
    with pytest.raises(TypeError, match="must be one number"):
        load(source([1]).balance(lambda _: cost))


@pytest.mark.slow
@each_stage
def test_new_weights_lose_and_repeat_nothing(stage):
    both = mix({"a": source(range(30)), "b": source(range(30, 60))}, {"a": 1, "b": 1}, until="last")
    found = []
    with Loader(stage(both)) as loader:
        for step, batch in enumerate(loader):
            found += batch
            if step % 5 == 2:
                loader.set_weights({"a": 1, "b": step})
    assert sorted(found) == list(range(60))
