"""`shard(lanes=)` in one process. `tests/workers` has the same with workers."""

import json
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, SampleTimeout, StateError, mix, rng, source
from tests.lanes import SOURCES, STAGES, Run, build, interleaved, pipelines
from tests.resume import check_resume
from tests.support import Gauge, Numbers, Stream, examples, load, settled, until_error


def lanes_of(count, data=range(20), **options):
    return source(data).shard(lanes=count, **options)


def test_a_rank_gives_a_batch_from_each_of_its_lanes_in_turn_until_that_ends():
    whole = load(lanes_of(4, range(18)).batch(2, collate=list))
    assert whole == [[0, 4], [1, 5], [2, 6], [3, 7], [8, 12], [9, 13], [10, 14], [11, 15], [16], [17]]
    for rank in range(2):
        assert load(lanes_of(4, range(18), rank=rank, world_size=2).batch(2, collate=list)) == whole[rank::2]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["dataset", "iterable", "mix"])
def test_a_lane_gives_what_a_rank_would(name, stage):
    def ranked(**options):
        return build(name, [stage], **options)

    lanes = [load(ranked(rank=rank, world_size=3, even=None), seed=3) for rank in range(3)]
    assert load(ranked(lanes=3), seed=3) == interleaved(lanes)


@pytest.mark.parametrize("ordered", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_resumes(name, ordered):
    check_resume(lambda _: build(name, ["skip", "batch"], lanes=3), ordered=ordered, cuts=[0, 1, 4, -1])


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_resumes(stage):
    check_resume(lambda _: build("dataset", [stage], lanes=3), cuts=[1, 2, 5, -2])


@settings(max_examples=examples(25))
@given(pipelines, st.lists(st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(0, 3)), min_size=1, max_size=3))
def test_the_global_sequence_is_the_same_over_any_chain_of_world_sizes(pipeline, links):
    run = Run(*pipeline, lanes=6)
    for world, steps in links:
        run.go(world, steps)
    run.finish(links[0][0])


def test_no_token_is_dropped_where_a_lane_ends():
    documents = [[number] * (1 + number % 7) for number in range(1, 60)]
    rows = load(lanes_of(8, documents).pack(16))
    tokens = [token for row in rows for token in row["input_ids"][row["attention_mask"] == 1].tolist()]
    assert sorted(tokens) == [token for document in documents for token in document]


@pytest.mark.parametrize(("even", "steps"), [("pad", [6, 6]), ("drop", [5, 5]), (None, [6, 5])])
def test_ranks_are_evened_without_a_word_where_the_lengths_are_known(even, steps, caplog):
    for rank in range(2):
        with Loader(lanes_of(4, range(19), rank=rank, world_size=2, even=even).batch(2, collate=list)) as loader:
            assert len(loader) == len(list(loader)) == steps[rank]
            stats = loader.stats()
            assert stats.padded_batches - stats.dropped_batches == steps[rank] - [6, 5][rank]
    assert not caplog.records


@pytest.mark.parametrize("even", ["pad", "drop"])
def test_ranks_still_end_together_after_a_change_of_world_size(even):
    def loader(rank, world, state=None):
        made = Loader(lanes_of(6, range(50), rank=rank, world_size=world, even=even).batch(2, collate=list))
        if state:
            made.load_state_dict(state)
        return made

    with loader(0, 1) as first:
        seen = [sample for batch in islice(first, 5) for sample in batch]
        state = first.state_dict()
    rests = []
    for rank in range(3):
        with loader(rank, 3, state) as resumed:
            rests.append(list(resumed))
    assert [len(rest) for rest in rests] == [7] * 3
    assert sorted(seen + [sample for rest in rests for batch in rest for sample in batch]) == list(range(50))


def test_lanes_share_a_stages_threads():
    gauge = Gauge()

    def call(sample):
        with gauge:
            return sample

    assert sorted(load(lanes_of(64, range(2000)).map(call, concurrency=2))) == list(range(2000))
    assert gauge.peak <= 2


def test_lanes_share_the_memory():
    made = []

    def large(sample):
        made.append(sample)
        return bytes(1 << 20)

    with Loader(lanes_of(64, range(2000)).map(large).batch(2, collate=list), memory="16MiB") as loader:
        batches = iter(loader)
        assert len(list(islice(batches, 70))) == 70
        assert settled(lambda: len(made)) - 140 <= 24


def test_a_timeout_in_one_lane_is_that_lanes_own(gate):
    def call(sample):
        return gate.wait() if sample == 9 else sample

    with Loader(lanes_of(4).map(call, timeout=0.1, errors="skip")) as loader:
        assert sorted(loader) == [number for number in range(20) if number != 9]
        assert [(skip.index, type(skip.error)) for skip in loader.skipped] == [(9, SampleTimeout)]
        gate.set()


def test_unordered_lanes_go_past_one_that_is_slow(gate):
    with Loader(
        lanes_of(4).map(lambda n: gate.wait() and n if n % 4 == 0 else n, concurrency=8), ordered=False
    ) as loader:
        batches = iter(loader)
        assert sorted(islice(batches, 15)) == [number for number in range(20) if number % 4]
        gate.set()
        assert sorted(batches) == [0, 4, 8, 12, 16]


def test_a_fraction_of_skips_is_of_all_lanes():
    pipeline = lanes_of(10, range(2000)).map(lambda n: n // (n % 20 > 0), errors="skip")
    assert len(load(pipeline, max_skipped=0.06)) == 1900
    with Loader(pipeline, max_skipped=0.04) as loader:
        assert "more than max_skipped" in str(until_error(loader)[1])


class Reshuffled:
    """It counts its own epochs, as many do."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(sorted(range(12), key=lambda number: number * (4 * self.epoch + 1) % 13))


def test_each_lane_has_its_own_copy_of_an_iterable():
    with Loader(lanes_of(3, Reshuffled())) as loader:
        first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_a_function_is_called_once_for_a_dataset_and_must_make_a_new_iterator():
    calls = []
    assert load(lanes_of(4, lambda epoch: calls.append(epoch) or Numbers(9))) == list(range(9))
    assert calls == [0]
    once = iter(range(9))
    with pytest.raises(LoaderError, match="same iterator"):
        load(lanes_of(2, lambda epoch: once))


def test_an_empty_lane_of_an_endless_pipeline_repeats_the_whole_source():
    assert load_some(lanes_of(4, range(3)).repeat(), 12) == [0, 1, 2, 0, 0, 1, 2, 1, 0, 1, 2, 2]


def load_some(pipeline, count):
    with Loader(pipeline) as loader:
        return list(islice(loader, count))


def test_bad_use_fails_at_the_call(monkeypatch):
    with pytest.raises(ValueError, match=r"3 does not divide lanes=8.*such as 24"):
        lanes_of(8, rank=0, world_size=3)
    with pytest.raises(ValueError, match="lanes"):
        lanes_of(0)
    with pytest.raises(ValueError, match=r"live source.*lambda epoch"):
        lanes_of(2, iter(range(3)))
    with pytest.raises(ValueError, match="sharded alike"):
        mix([lanes_of(2), lanes_of(4)])
    later = lanes_of(8, Stream(3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="does not divide"):
        Loader(later)


@pytest.mark.parametrize("other", [8, None])
def test_a_state_with_other_lanes_is_refused(other):
    with pytest.raises(StateError, match=r"lanes=4.*keep lanes="):
        Loader(lanes_of(other)).load_state_dict(Loader(lanes_of(4)).state_dict())


def golden_pipeline(rank, world):
    shuffled = source(range(40)).shuffle().shard(lanes=4, rank=rank, world_size=world).shuffle(window=3)
    return shuffled.map(lambda n: [n, int(rng().integers(100))]).batch(2, collate=list)


def test_a_stored_state_of_lanes_opens():
    golden = json.loads((Path(__file__).parents[1] / "golden/state_lanes.json").read_text())
    with Loader(golden_pipeline(0, 1), seed=5) as loader:
        loader.load_state_dict(golden["state"])
        assert list(loader) == golden["rest"]


def test_each_lane_gets_its_copy_of_a_hugging_face_iterable():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(num_shards=4)
    assert [row["n"] for row in load(source(rows).shard(lanes=4))] == list(range(24))
