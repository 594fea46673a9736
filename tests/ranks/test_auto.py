"""`shard()` on its defaults: equal steps, and each sample once."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, mix, source
from aioloader.order.sharding import BatchSizes
from tests.resume import check_resume
from tests.support import Numbers, Stream, examples, load


def ranks(build, world, **options):
    return [load(build({"rank": rank, "world_size": world}), **options) for rank in range(world)]


def samples(by_rank):
    return sorted(int(sample) for batches in by_rank for batch in batches for sample in batch)


@given(st.integers(1, 9), st.integers(1, 80), st.integers(0, 12))
def test_the_sizes_fill_the_steps_and_follow_from_what_is_left(size, left, more):
    sizes = BatchSizes(size, left, left + more)
    if sizes.possible:
        cut = list(islice(sizes.each(), sizes.steps))
        assert sum(cut[:-1]) < left <= sum(cut) and all(1 <= each <= size for each in cut)
        rest = BatchSizes(size, left - cut[0], max(0, left + more - size))
        assert [min(each, rest.left) for each in islice(rest.each(), len(cut) - 1)][:-1] == cut[1:-1]


def test_the_last_batches_share_the_rest():
    sizes = [list(map(len, each)) for each in ranks(lambda shard: source(range(25)).shard(**shard).batch(4), 2)]
    assert sizes == [[4, 4, 4, 1], [4, 4, 2, 2]]


@settings(max_examples=examples(40))
@given(st.integers(24, 400), st.sampled_from([2, 3, 6]), st.integers(2, 9), st.sampled_from([None, 6]), st.booleans())
def test_ranks_take_equal_steps_and_get_each_sample_once(count, world, size, lanes, windowed):
    def build(shard):
        sharded = source(Numbers(count)).shard(lanes=lanes, **shard)
        return (sharded.shuffle(window=5) if windowed else sharded).map(abs).batch(size)

    found = ranks(build, world)
    assert samples(found) == list(range(count))
    assert set(map(len, found)) == {len(Loader(build({"rank": 0, "world_size": world})))}


@pytest.mark.parametrize("ordered", [True, False])
def test_a_rank_with_smaller_last_batches_resumes_anywhere(ordered):
    def build(concurrency):
        share = source(range(25)).shuffle().shard(rank=1, world_size=2)
        return share.map(abs, concurrency=concurrency).batch(4, collate=list).map(list, concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) == 4


def test_lanes_keep_their_last_batches_on_another_world_size():
    def loader(rank, world):
        return Loader(source(range(17)).shuffle().shard(lanes=2, rank=rank, world_size=world).batch(4))

    seen, state = [], {}
    for rank in range(2):
        with loader(rank, 2) as old:
            seen.append(list(islice(old, 1)))
            state |= old.state_dict()
    with loader(0, 1) as new:
        new.load_state_dict(state)
        assert samples([*seen, list(new)]) == list(range(17))


@pytest.mark.parametrize("lanes", [None, 2])
def test_workers_cut_the_same_last_batches(lanes, warm_workers):
    pipeline = source(Numbers(41)).shuffle().shard(rank=1, world_size=2, lanes=lanes).batch(4, collate=list)
    with Loader(pipeline) as here, Loader(pipeline, workers=2) as there:
        whole = list(here)
        assert list(map(len, whole)) == [4, 4, 4, 4, 2, 2] and list(islice(there, 5)) == whole[:5]
        here.load_state_dict(state := there.state_dict())
        there.load_state_dict(state)
        assert list(here) == list(there) == whole[5:]


@settings(max_examples=examples(25))
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(3, 5)), min_size=2, max_size=3), st.booleans())
def test_another_world_size_keeps_both_promises(legs, windowed):
    state, seen = None, []
    for at, (world, size) in enumerate(legs):
        merged, taken = {}, []
        for rank in range(world):
            share = source(Numbers(301)).shard(rank=rank, world_size=world)
            same_world = at and world == legs[at - 1][0]
            with Loader((share.shuffle(window=7) if windowed else share).batch(size if same_world else 4)) as loader:
                if state:
                    loader.load_state_dict(state)
                taken.append(list(islice(loader, 3 if at < len(legs) - 1 else None)))
                merged |= loader.state_dict()
        assert len(set(map(len, taken))) == 1
        state, seen = merged, seen + taken
    assert samples(seen) == list(range(301))


def test_drop_last_repeats_nothing():
    found = ranks(lambda shard: source(range(15)).shard(**shard).batch(4, drop_last=True), 2)
    assert samples(found) == list(range(8)) and len(found[0]) == 1


@pytest.mark.parametrize("then", [lambda share: share, lambda share: share.batch(1)], ids=["samples", "batches of 1"])
def test_where_both_cannot_hold_a_shuffled_pipeline_pads_and_any_other_raises(then):
    found = ranks(lambda shard: then(source(range(5)).shuffle().shard(**shard)), 2)
    assert list(map(len, found)) == [3, 3] and {int(each) for own in found for each in own} == set(range(5))
    with pytest.raises(ValueError, match="even=None"):
        ranks(lambda shard: then(source(range(5)).shard(**shard)), 2)


@pytest.mark.parametrize("even", ["auto", "pad", "drop"])
def test_ranks_that_can_neither_count_nor_agree_raise(even):
    with pytest.raises(ValueError, match="even=None"):
        ranks(lambda shard: source(Stream(9)).shard(even=even, **shard).shuffle(window=2).batch(2), 2)
    assert len(load(source(Stream(9)).shard(even=even, rank=0, world_size=1).batch(2))) == 5


@pytest.mark.parametrize("few", [range(1000, 1003), Stream(3)], ids=["list", "iterable"])
@pytest.mark.parametrize("options", [{}, {"weights": [1, 4]}, {"weights": [1, 4], "until": "first"}])
def test_no_lane_ends_because_its_share_of_a_repeated_source_is_empty(few, options):
    def build(concurrency):
        return mix([source(few).map(lambda n: -1).repeat(), source(range(48))], **options).shard(lanes=8)

    counts = Counter(check_resume(build, cuts=[1, 9, 30], epochs=1))
    assert counts.pop(-1) > 3 and counts == Counter(range(48))


def test_a_rank_with_an_empty_share_repeats_the_whole_source():
    assert load(source([7, 8]).shard(rank=2, world_size=3).repeat().take(5)) == [7, 8, 7, 8, 7]
    with pytest.raises(LoaderError, match="would never end"):
        load(source([]).shard(lanes=2).repeat())
