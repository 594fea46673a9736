"""`Loader.set_weights`."""

import asyncio
import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, StateError, mix, source
from tests.sources.test_named_mix import AFTER, BASES, EVERY_TOKEN, joined, mixed, stages, tokens_of

EVEN = dict.fromkeys(BASES, 1)
weightings = st.fixed_dictionaries(dict.fromkeys(BASES, st.integers(0, 3))).filter(lambda each: any(each.values()))
changes = st.lists(st.tuples(st.integers(0, 4), weightings), min_size=1, max_size=3)
CHANGES = [(2, {"a": 0, "b": 3, "c": 1, "d": 0}), (0, {"a": 1, "b": 3, "c": 1, "d": 0}), (3, {**EVEN, "d": 3})]


def loader_of(after, weights=EVEN, lanes=None, by=None, **options):
    pipeline = mixed(weights, by=by).shard(lanes=lanes) if lanes else mixed(weights, by=by)
    for stage in after:
        pipeline = AFTER[stage](pipeline)
    return Loader(pipeline, seed=3, on_skip=lambda _: None, **options)


def run(changes, after, *, resumes=None, **options):
    """An epoch with each change so many batches after the one before. A new loader may take over `resumes` it."""
    found, loader = [], loader_of(after, **options)
    batches = iter(loader)

    def resumed(weights=EVEN):
        with loader:
            state = json.loads(json.dumps(loader.state_dict()))
        new = loader_of(after, weights, **options)
        new.load_state_dict(state)
        return new, iter(new)

    try:
        for steps, weights in [*changes, (1, EVEN)]:
            if len(taken := list(islice(batches, steps))) < steps:
                return None  # The epoch has ended without some sources.
            found += taken
            if resumes in ("before", "instead of"):
                loader, batches = resumed(weights if resumes == "instead of" else EVEN)
            if resumes != "instead of":
                loader.set_weights(weights)
            if resumes == "after":
                loader, batches = resumed()
        return found + list(batches)
    finally:
        loader.close()


@pytest.mark.slow
@given(
    changes,
    stages,
    st.sampled_from([None, 2]),
    st.sampled_from([None, len]),
    st.sampled_from(["before", "instead of", "after"]),
)
def test_any_changes_give_every_token_once_and_as_across_resumes(changes, after, lanes, by, resumes):
    found = run(changes, after, lanes=lanes, by=by)
    assume(found is not None)
    assert sorted(joined(found)) == EVERY_TOKEN
    assert run(changes, after, lanes=lanes, by=by, resumes=resumes, prefetch=0) == found


@pytest.mark.parametrize(
    ("after", "lanes", "by", "resumes"),
    [
        (["window", "pack", "window"], None, None, "before"),
        (["window", "bucket"], 2, len, "after"),
        (["flat_map", "whole"], None, len, "instead of"),
    ],
)
def test_every_token_comes_once_and_as_across_resumes(after, lanes, by, resumes):
    found = run(CHANGES, after, lanes=lanes, by=by)
    assert sorted(joined(found)) == EVERY_TOKEN
    assert run(CHANGES, after, lanes=lanes, by=by, resumes=resumes, prefetch=0) == found


@pytest.mark.slow
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_give_the_same_batches(lanes):
    assert run(CHANGES, ["window", "pack"], lanes=lanes, workers=2) == run(CHANGES, ["window", "pack"], lanes=lanes)


def letters(weights=None, size=1000, **options):
    weights = weights or {"a": 1, "b": 0}
    return mix({name: source([f"{name}{n}" for n in range(size)]) for name in weights}, weights, **options)


def kinds(samples):
    return "".join(sample[0] for sample in samples)


def with_pid(sample):
    return sample, os.getpid()


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize(
    "options", [{"workers": 2}, pytest.param({"on": "process", "concurrency": 1}, marks=pytest.mark.slow)], ids=str
)
def test_no_worker_starts_again(options):
    workers, pids = options.pop("workers", 0), []
    with Loader(letters().shard(lanes=2).map(with_pid, **options).batch(2, collate=list), workers=workers) as loader:
        batches = iter(loader)
        for name in "abab":
            loader.set_weights({"a": 0, "b": 0, name: 1})
            samples, seen = zip(*joined(islice(batches, 2)), strict=True)
            assert kinds(samples) == name * 4
            pids.append(set(seen))
    assert all(each == pids[0] for each in pids) and os.getpid() not in pids[0]


async def test_it_holds_from_the_next_batch_of_an_async_loop():
    async def same(sample):
        return sample

    found = []
    async with Loader(letters(size=6, until="last").map(same).shuffle(window=4).batch(2, collate=list)) as loader:
        async for batch in loader:
            found += batch
            loader.set_weights({"a": 0, "b": 1})
            assert [each.source for each in loader.origins()] == list(kinds(batch))
    assert kinds(found) == "aabbbbbb" and len(set(found)) == 8


async def test_a_task_that_is_waiting_goes_on_and_a_queue_loses_nothing():
    queues = {"a": asyncio.Queue(), "b": asyncio.Queue()}
    for number in range(4):
        queues["b"].put_nowait(number)
    async with Loader(mix({name: source(each) for name, each in queues.items()}, {"a": 1, "b": 0})) as loader:
        samples = aiter(loader)
        for number in range(4):
            waiting = asyncio.ensure_future(anext(samples))
            await asyncio.sleep(0)
            loader.set_weights({"a": 0, "b": 1})
            assert await waiting == number
            loader.set_weights({"a": 1, "b": 0})
            samples = aiter(loader) if number == 1 else samples


@pytest.mark.parametrize("until", ["auto", "last"])
@pytest.mark.parametrize("stop", [0, 3, None], ids=["before the first", "after a break", "after the end"])
def test_between_epochs(until, stop):
    pipeline = letters(size=8, until=until).shuffle(window=4)
    with Loader(pipeline) as loader, Loader(pipeline) as resumed:
        if stop != 0:
            assert set(kinds(islice(loader, stop))) == {"a"}
        assert loader.peek()[0] == "a"
        loader.set_weights({"a": 0, "b": 1})
        resumed.load_state_dict(loader.state_dict())
        epochs = [list(loader), list(loader)]
        assert [sorted(each) for each in epochs] == [[f"b{n}" for n in range(8)]] * 2
        rest = list(resumed)  # After a break, the state is from within the epoch that was left.
        assert kinds(rest) == "b" * 8 if stop == 3 else rest == epochs[0]


def test_the_length_follows_the_weights():
    with Loader(letters(size=8, until="last")) as loader:
        assert len(loader) == 8
        loader.set_weights({"a": 1, "b": 1})
        assert len(loader) == len(list(loader)) == 16


@pytest.mark.parametrize("lanes", [None, 2])
def test_the_weights_outlast_a_change_of_world_size(lanes):
    def loader(rank, world):
        return Loader(
            letters(size=12, until="last").shard(rank=rank, world_size=world, even=None, lanes=lanes).shuffle(window=4)
        )

    found, state = [], {}
    for rank in (0, 1):
        with loader(rank, 2) as old:
            samples = iter(old)
            found += islice(samples, 2)
            old.set_weights({"a": 1, "b": 1 + rank})
            found += islice(samples, 2)
            state |= old.state_dict()
    with loader(0, 1) as new:
        new.load_state_dict(state)
        assert sorted(found + list(new)) == sorted(f"{name}{n}" for name in "ab" for n in range(12))


@pytest.mark.parametrize("lanes", [None, 6])
@pytest.mark.parametrize("step", [1, 4])
def test_ranks_of_a_known_length_keep_it_and_repeat_nothing(lanes, step):
    def on(rank, sets):
        def loader(weights):
            samples = letters(weights, size=31, until="last").shard(rank=rank, world_size=3, lanes=lanes)
            return Loader(samples.shuffle(window=5).batch(4, collate=list))

        with loader({"a": 1, "b": 1}) as first, loader({"a": 1, "b": 5}) as second:
            found = list(islice(batches := iter(first), step))
            second.load_state_dict(first.state_dict())
            first.set_weights({"a": 1, "b": 5})
            found += batches if sets else second
            assert len(found) == len(first)
            return found

    ranks = [on(rank, True) for rank in range(3)]
    assert len(set(map(len, ranks))) == 1 and ranks[2] == on(2, False)
    assert sorted(joined(joined(ranks))) == sorted(f"{name}{n}" for name in "ab" for n in range(31))


def test_a_program_whose_own_weights_have_changed_overrules_the_state(caplog):
    with Loader(letters({"a": 1, "b": 1})) as loader:
        samples = iter(loader)
        loader.set_weights({"a": 0, "b": 1})
        assert list(islice(samples, 2)) == ["b0", "b1"]
        state = loader.state_dict()
    with Loader(letters({"a": 2, "b": 2})) as same, Loader(letters({"a": 1, "b": 0})) as other:
        same.load_state_dict(state)
        assert list(islice(same, 2)) == ["b2", "b3"] and caplog.messages == []
        other.load_state_dict(state)
        assert list(islice(other, 2)) == ["a0", "a1"] and "'a' goes from 0 to 1" in caplog.messages[0]
        same.load_state_dict(Loader(letters({"a": 1, "b": 1})).state_dict())
        assert set(kinds(islice(same, 20))) == {"a", "b"}


REFUSED = {
    "a name": (letters(), {"a": 1}, ValueError, "give each a weight"),
    "zeros": (letters(), {"a": 0, "b": 0}, ValueError, "not all zero"),
    "nan": (letters(), {"a": 1, "b": float("nan")}, ValueError, "none negative"),
    "a list": (letters(), [1, 1], TypeError, r"a dict with a weight for each of \['a', 'b'\]"),
    "no names": (mix([source(range(4)), source(range(5))]), {0: 1, 1: 1}, TypeError, "mix by name"),
    "no mix": (source(range(4)), {"a": 1}, TypeError, "mix by name"),
    "stages": (letters().batch(3, collate=list).flat_map(list), {"a": 1, "b": 1}, StateError, "cuts up"),
    "ranks": (letters(until="last").shard(rank=0, world_size=2), {"a": 1, "b": 1}, ValueError, "even=None"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_changes_nothing(case):
    pipeline, weights, error, message = REFUSED[case]
    with Loader(pipeline) as loader, Loader(pipeline) as plain:
        samples = iter(loader)
        first, state = next(samples), loader.state_dict()
        with pytest.raises(error, match=message):
            loader.set_weights(weights)
        assert loader.state_dict() == state and [first, *samples] == list(plain)


@pytest.mark.parametrize("by", [None, len])
@pytest.mark.parametrize("window", [pytest.param(1, marks=pytest.mark.slow), 16])
def test_the_shares_hold_and_no_sample_waits_for_ever_with_a_change_at_every_step(by, window):
    found = []
    with Loader(letters({"a": 1, "b": 1}, by=by).shuffle(window=window), prefetch=0) as loader:
        for step, sample in enumerate(islice(loader, 150)):
            found.append(sample)
            loader.set_weights({"a": 1, "b": 3 + step % 2 / 100})
    with Loader(letters({"a": 0, "b": 1}).shuffle(window=1)) as alone:
        assert 25 < Counter(kinds(found))["a"] < 55 and set(islice(alone, 20)) <= set(found)


def test_max_skipped_judges_the_whole_epoch():
    def checked(sample):
        return sample if int(sample[1:]) % 10 else 1 / 0

    pipeline = letters(size=300, until="last").map(checked, errors="skip")
    with Loader(pipeline, max_skipped=0.15, prefetch=0) as loader:
        for step, _ in enumerate(loader):
            if step == 260:
                loader.set_weights({"a": 0, "b": 1})
            elif step == 265:
                loader.set_weights({"a": 1, "b": 0})
    with Loader(pipeline, max_skipped=3) as loader, pytest.raises(LoaderError, match="4 samples were skipped"):
        for step, _ in enumerate(loader):
            loader.set_weights({"a": 1, "b": step % 2})


def golden_pipeline():
    return mixed(EVEN, by=len).shuffle(window=3).pack(6).map(tokens_of)


def test_a_stored_state_with_set_weights_opens():
    golden = json.loads((Path(__file__).parents[1] / "golden/state_set_weights.json").read_text())
    with Loader(golden_pipeline(), seed=5, on_skip=lambda _: None) as loader:
        loader.load_state_dict(golden["state"])
        assert list(loader) == golden["rest"]
    assert sorted(golden["before"] + joined(golden["rest"])) == EVERY_TOKEN
