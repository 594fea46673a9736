"""`shard` with ranks that do not talk to each other."""

from collections import Counter
from fractions import Fraction
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, StateError, files, mix, read, rng, source
from aioloader.cli.main import main
from aioloader.order.interleave import FilePart, split_parts
from aioloader.order.sharding import ShardPositions, ShardSpec
from tests.resume import check_resume
from tests.shards import Files, number, write_shards
from tests.support import AsyncStream, Numbers, Stream, load

SOURCES = [range, Numbers, Stream, AsyncStream, lambda n: lambda epoch: Numbers(n)]


def parts(pipeline, world, then=lambda pipeline: pipeline, **options):
    return [load(then(pipeline.shard(rank=rank, world_size=world, **options))) for rank in range(world)]


@pytest.mark.parametrize("make", SOURCES)
@pytest.mark.parametrize("length", [0, 2, 23])
def test_without_evening_each_sample_goes_to_exactly_one_rank(make, length):
    assert parts(source(make(length)), 4, even=None) == [list(range(rank, length, 4)) for rank in range(4)]


@pytest.mark.parametrize(("even", "length", "each"), [("pad", 10, 3), ("drop", 10, 2), ("pad", 1, 1), ("drop", 3, 0)])
def test_a_known_length_is_evened_out_and_counted(even, length, each):
    found, padded, dropped = [], 0, 0
    for rank in range(4):
        with Loader(source(range(length)).shuffle().shard(rank=rank, world_size=4, even=even)) as loader:
            found += (own := list(loader))
            assert len(own) == len(loader) == each
            padded, dropped = padded + loader.stats().padded, dropped + loader.stats().dropped
    assert len(found) - len(set(found)) == padded and length - len(set(found)) == dropped
    assert (padded, dropped) == (max(0, 4 * each - length), max(0, length - 4 * each))


def test_the_split_follows_the_permutation_is_new_each_epoch_and_reads_nothing_else():
    asked = []
    data = type("Spy", (Numbers,), {"__getitem__": lambda _, at: asked.append(at) or at})(40)
    whole = load(source(range(40)).shuffle())
    for pipeline in (
        source(data).shuffle().shard(rank=1, world_size=4),
        source(data).shard(rank=1, world_size=4).shuffle(),
    ):
        asked.clear()
        with Loader(pipeline) as loader:
            assert list(loader) == whole[1::4] and sorted(asked) == sorted(whole[1::4])
            assert set(loader) != set(whole[1::4])


def test_draws_do_not_depend_on_the_rank():
    def draw(pipeline):
        return pipeline.map(lambda n: (n, rng().random()))

    assert sorted(chain(*parts(source(range(12)), 3, draw))) == load(draw(source(range(12))))


def test_the_rank_comes_from_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with Loader(source(range(9)).shard()) as loader:
        assert list(loader) == [2, 5, 8] and list(loader.state_dict()) == ["aioloader_rank_2"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.map(str).shard(), "write it before 'str'"),
        (lambda data: data.shard().shard(), "already"),
        (lambda data: data.shard(rank=2, world_size=2), "below world_size"),
        (lambda data: data.shard(rank=0), "both"),
        (lambda data: data.shard(even=True), "even must"),
        (lambda data: mix([data, data.shard()]), "sharded alike"),
    ],
)
def test_bad_use_is_refused_at_the_call(build, message):
    with pytest.raises(ValueError, match=message):
        build(source(range(4)))


@pytest.mark.parametrize("counts", [[60], [30, 30], [200, 3, 3, 3, 3, 3], [12] * 5, [9] * 40])
@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet"])
def test_every_rank_gets_its_part_of_the_files(counts, extension, tmp_path):
    records = read(tmp_path / write_shards(tmp_path, extension, counts, padding=2000)).shuffle()
    found = parts(records, 3, lambda pipeline: pipeline.map(number), even=None)
    assert sorted(chain(*found)) == list(range(sum(counts)))
    assert all(0.8 < len(own) * 3 / sum(counts) < 1.2 for own in found)


def test_a_rank_downloads_only_its_own_files_and_others_next_epoch(server, tmp_path):
    url = f"{server.url}/{write_shards(tmp_path, 'tar', [5] * 12)}"
    served, hands = Files(tmp_path), []
    server.answer = served
    with Loader(read(url).shuffle().shard(rank=1, world_size=3, even=None)) as loader:
        for _ in range(2):
            served.sent.clear()
            hands.append({number(record) // 5 for record in loader})
            assert len(hands[-1]) == len(served.sent) == 4
    assert hands[0] != hands[1]


def test_listed_and_indexed_files_are_split_by_index(tmp_path):
    write_shards(tmp_path, "csv", [4, 3, 2])
    assert main(["index", str(tmp_path)]) == 0
    assert parts(read(tmp_path, indexed=True), 2, lambda each: each.map(number), even="pad") == [
        [0, 2, 4, 6, 8],
        [1, 3, 5, 7, 0],
    ]
    assert [len(own) for own in parts(files(tmp_path), 2, even=None)] == [2, 1]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("make", [*SOURCES, "files"])
def test_a_sharded_source_resumes_at_every_cut(make, ordered, tmp_path):
    data = read(tmp_path / write_shards(tmp_path, "csv", [9, 20, 3])) if make == "files" else source(make(32))

    def build(concurrency):
        sharded = data.shard(rank=1, world_size=3, even=None).shuffle(window=4)
        return sharded.map(lambda sample: (str(sample), rng().random()), concurrency=concurrency)

    assert len(check_resume(build, ordered=ordered)) in (10, 11, 12)


def test_a_state_of_another_rank_or_of_too_few_is_refused():
    def loader(rank, world, **options):
        return Loader(source(range(20)).shard(rank=rank, world_size=world, **options))

    states = [loader(rank, 3).state_dict() for rank in range(3)]
    later = loader(2, 3)
    later.set_epoch(4)
    for target, state, message in [
        (loader(0, 3), states[1], "saved by rank 1, but this is rank 0"),
        (loader(0, 2), states[0] | states[2], "world size of 3.* rank 1 is missing"),
        (loader(0, 2), states[0] | states[1] | later.state_dict(), "epochs"),
        (loader(0, 3, even=None), loader(0, 3, even="pad").state_dict(), "even='pad'"),
        (Loader(source(range(20))), states[0], "shard"),
    ]:
        with pytest.raises(StateError, match=message):
            target.load_state_dict(state)


@given(st.integers(0, 60), st.lists(st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=5), max_size=3))
def test_a_ranks_positions_are_a_stride_of_what_earlier_world_sizes_left(length, earlier):
    left = list(range(length))
    for horizons in earlier:
        world = len(horizons)
        left = [
            n for at, n in enumerate(left) if horizons[at % world] is not None and at // world >= horizons[at % world]
        ]
    hand = ShardPositions(ShardSpec(1, 2), length, earlier)
    assert hand.positions(0, hand.count).tolist() == left[1::2]


@given(st.lists(st.integers(1, 10**6) | st.integers(1, 9), min_size=1, max_size=30), st.integers(1, 70))
def test_pieces_cover_each_record_once_and_weigh_about_the_same(sizes, world):
    hands = split_parts([FilePart(file, Fraction(size)) for file, size in enumerate(sizes)], world)
    kept = Counter((piece.file, record) for hand in hands for piece in hand for record in piece.keep(range(150)))
    assert len(kept) == kept.total() == 150 * len(sizes)
    assert all(0.89 < sum(piece.weight for piece in hand) * world / sum(sizes) < 1.11 for hand in hands)


@pytest.mark.parametrize("world", [1, 2])
def test_a_sharded_iterator_goes_on_and_is_then_used_up(world):
    with Loader(source(iter(range(6))).shard(rank=0, world_size=world, even=None)) as loader:
        assert [next(iter(loader)), *loader] == list(range(0, 6, world))
        with pytest.raises(LoaderError, match="used up"):
            list(loader)
