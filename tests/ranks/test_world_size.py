"""Going on with another world size, again and again."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, mix, read, source
from tests.resume import through_json
from tests.shards import number, write_shards
from tests.support import AsyncStream, ListedNumbers, Numbers, Stream, load
from tests.test_reference import reference, stage
from tests.test_resume import AsyncCounting, Counting

GOLDEN = Path(__file__).parent.parent / "golden"


def run_worlds(build, legs, **options):
    """Each leg is a world size and the batches that each of its ranks takes. Returns each leg's, by rank."""
    state, found = None, []
    for leg, (world, steps) in enumerate(legs):
        merged = {}
        found.append([])
        for rank in range(world):
            with Loader(build({"rank": rank, "world_size": world, "even": None}, leg), seed=5, **options) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                    loader.set_epoch(0)
                found[-1].append(list(islice(loader, steps)))
                merged |= through_json(loader)
        state = merged
    return found


def samples(legs):
    return [sample for leg in legs for own in leg for batch in own for sample in batch]


LEGS = [(4, 3), (3, 2), (5, None)]


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("kind", ["indexable", "stream", "tar", "jsonl.gz", "parquet", "one file"])
def test_four_ranks_then_three_then_five_with_other_batch_sizes(kind, window, tmp_path):
    if kind in ("indexable", "stream"):
        data = source(Numbers(500)).shuffle() if kind == "indexable" else source(Stream(500))
    else:
        counts = [500] if kind == "one file" else [140, 20, 75, 5, 60] + [20] * 10
        data = read(tmp_path / write_shards(tmp_path, kind.replace("one file", "csv"), counts, padding=500)).shuffle(
            window=1
        )

    def build(shard, leg):
        sharded = data.shard(**shard).map(lambda sample: sample if type(sample) is int else number(sample))
        return (sharded.shuffle(window=window) if window else sharded).batch(7 - leg, collate=list)

    legs = run_worlds(build, LEGS)
    assert sorted(samples(legs)) == list(range(500))
    assert all(len(batch) == 5 for own in legs[2] for batch in own[:-1])
    assert min(map(len, legs[2])) >= max(map(len, legs[2])) / 3  # Inherited windows are not shared out.


@pytest.mark.slow
def test_what_is_unread_is_split_evenly_and_stacked_batches_are_right():
    legs = run_worlds(
        lambda shard, leg: source(Numbers(30_000)).shard(**shard).shuffle(window=100).map(abs).batch(64), LEGS
    )
    assert sorted(map(int, samples(legs))) == list(range(30_000))
    assert max(map(len, legs[2])) - min(map(len, legs[2])) <= 3


@pytest.mark.parametrize("ordered", [True, False])
def test_half_used_documents_of_a_mix_lose_and_repeat_no_token(ordered, tmp_path):
    def tokens(n):
        return [1000 * n + at + 1 for at in range(n * 7 % 45)]

    pattern = tmp_path / write_shards(tmp_path, "jsonl", [50, 30, 20])

    def build(shard, leg):
        documents = mix([read(pattern).map(number), source(range(100, 160))], [3, 1], until="last")
        return documents.shard(**shard).shuffle(window=6).map(tokens).pack(16).map(dict).batch(4 - leg)

    batches = [batch for leg in run_worlds(build, LEGS, ordered=ordered) for own in leg for batch in own]
    found = [token for batch in batches for token in batch["input_ids"][batch["attention_mask"] == 1].tolist()]
    assert sorted(found) == [token for n in range(160) for token in tokens(n)]


def test_a_finished_epoch_is_followed_by_a_whole_one_on_any_world_size():
    def loader(rank, world):
        return Loader(source(range(30)).shuffle().shard(rank=rank, world_size=world))

    state = {}
    for rank in range(3):
        with loader(rank, 3) as old:
            list(old)
            state |= old.state_dict()
    with loader(1, 2) as resumed, loader(1, 2) as fresh:
        resumed.load_state_dict(state)
        fresh.set_epoch(1)
        assert list(resumed) == list(fresh)


KINDS = ["map", "async", "list", "filter", "flat_map", "skip", "repeat", "window", "window", "bucket", "regroup"]


def random_stage(pipeline, kind, k):
    if kind == "bucket":
        return pipeline.bucket(lambda n: n % 5, 4 + k, window=3 * k, collate=list).flat_map(list)
    if kind == "regroup":
        return pipeline.batch(k, collate=list).flat_map(list)
    return stage(kind, k)[0](pipeline, "auto")


PIPELINES_AND_WORLDS = st.tuples(
    st.lists(st.sampled_from([range, Numbers, ListedNumbers, Stream, AsyncStream, "files"]), min_size=1, max_size=2),
    st.integers(1, 50),
    st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 5)), max_size=4),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3),
    st.integers(1, 4),
    st.booleans(),
)


@pytest.mark.parametrize("share", [0.2, pytest.param(2, marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_random_pipeline_gives_each_sample_once_over_any_worlds(tmp_path_factory, share):
    @settings(max_examples=int(share * settings.default.max_examples))
    @given(PIPELINES_AND_WORLDS)
    def check(drawn):
        check_each_sample_comes_once(tmp_path_factory.mktemp("shards"), *drawn)

    check()


def check_each_sample_comes_once(folder, makers, length, chosen, legs, last, ordered):
    pattern = folder / write_shards(folder, "jsonl", [length // 2, length // 5, length - length // 2 - length // 5])

    def build(shard, leg):
        starts = [read(pattern) if make == "files" else source(make(length)) for make in makers]
        starts = [start.shard(**shard).map(lambda n: n if type(n) is int else number(n)) for start in starts]
        pipeline = starts[0] if len(starts) == 1 else mix([starts[0], starts[1].shuffle(window=3)], until="last")
        for kind, k in chosen:
            pipeline = random_stage(pipeline, kind, k)
        return pipeline.batch(1 + (leg + length) % 3, collate=list)

    expected = reference(length, [pair for pair in chosen if pair[0] not in ("window", "bucket", "regroup")])
    found = samples(run_worlds(build, [*legs, (last, None)], ordered=ordered, max_skipped=None))
    assert Counter(found) == Counter(expected * len(makers))


def golden_pipeline(rank, world):
    rows = read(GOLDEN / "rows_{0..2}.jsonl").map(lambda row: row["tokens"])
    documents = mix([rows, source(range(100, 130)).map(lambda n: [n] * (n % 4))], [2, 1], until="last")
    sharded = documents.shard(rank=rank, world_size=world, even=None).shuffle(window=4)
    return sharded.pack(5, eos=0).bucket(lambda row: 5, 10, window=3).map(lambda batch: batch["input_ids"].tolist())


@pytest.mark.parametrize("world", [2, 3])
def test_the_golden_state_of_format_2_still_opens(world):
    golden = json.loads((GOLDEN / "state_v2.json").read_text())
    for rank in range(world):
        with Loader(golden_pipeline(rank, world), seed=5) as loader:
            loader.load_state_dict(golden["state"])
            assert list(loader) == golden[f"rest on {world}"][rank]
    assert load(golden_pipeline(0, 4), seed=5)[:2] == golden["start"]


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("kind", [Counting, AsyncCounting])
def test_an_iterable_with_its_own_state_changes_world_size(kind, steps):
    def build(shard, leg):
        return source(kind(300)).shard(**shard).shuffle(window=4).batch(1, collate=list)

    assert sorted(samples(run_worlds(build, [(2, steps), (3, 2), (2, None)]))) == list(range(300))
