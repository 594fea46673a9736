"""Where a mix's epoch ends, and where the next one begins."""

from itertools import count, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, mix, read, rng, source
from tests.resume import check_resume
from tests.shards import number, write_shards
from tests.support import Stream, examples, load


def books(epochs):
    return [sample for epoch in epochs for sample in epoch if sample >= 100]


@pytest.mark.parametrize("named", [False, True])
def test_without_weights_every_sample_comes(named):
    parts = [source(range(3)), source(range(3, 90))]
    pipeline = mix(dict(zip("ab", parts, strict=True)) if named else parts)
    assert sorted(check_resume(lambda _: pipeline, cuts=[0, 5, 50])) == list(range(90)) and len(Loader(pipeline)) == 90


def test_without_weights_it_ends_with_the_last_source_that_has_an_end():
    pipeline = mix([source([-1]).repeat(), source(range(2)), source(range(2, 12))])
    found = check_resume(lambda _: pipeline)
    assert sorted(n for n in found if n >= 0) == list(range(12)) and found[-1] >= 0


@pytest.mark.parametrize("kind", ["list", "iterable", "function", "files"])
def test_with_weights_the_others_go_on_from_their_places(kind, tmp_path):
    data = {
        "list": lambda: source(range(40)),
        "iterable": lambda: source(Stream(40)),
        "function": lambda: source(lambda epoch: range(40)),
        "files": lambda: read(tmp_path / write_shards(tmp_path, "jsonl", [15, 25])).map(number),
    }[kind]()
    with Loader(
        mix({"web": source(range(30)), "books": data.map(lambda n: n + 100)}, {"web": 3, "books": 1})
    ) as loader:
        epochs = [list(loader) for _ in range(12)]
    assert books(epochs) == [100 + at % 40 for at in range(len(books(epochs)))] and len(books(epochs)) > 80
    assert all(0 < len(epoch) == len(set(epoch)) for epoch in epochs)


def test_until_first_starts_every_source_afresh():
    with Loader(mix([source(range(9)), source(range(100, 200))], [1, 1], until="first")) as loader:
        assert books([loader])[0] == books([loader])[0] == 100


def test_each_pass_has_its_own_order_and_draws_and_a_chosen_epoch_starts_afresh():
    pipeline = mix([source(range(20)).shuffle(), source(range(100, 900))], [1, 1]).map(lambda n: n + rng().random())
    with Loader(pipeline) as loader:
        first, second = list(loader), list(loader)
        assert [int(n) for n in first if n < 100] != [int(n) for n in second if n < 100] and not set(first) & set(
            second
        )
        loader.set_epoch(0)
        assert list(loader) == first


def test_a_repeated_mix_reaches_every_sample_and_a_doubtful_one_is_refused():
    weighted = mix([source(range(6)), source(range(100, 130))], [3, 1])
    assert set(books([load(weighted.repeat().take(200))])) == set(range(100, 130))
    with pytest.raises(ValueError, match="until='first'"):
        weighted.repeat(2)
    with pytest.raises(ValueError, match="until='first'"):
        mix([weighted, source([1])])


LATER = {
    "nothing": lambda samples: samples,
    "window": lambda samples: samples.shuffle(window=4),
    "take": lambda samples: samples.take(9),
    "flat_map": lambda samples: samples.flat_map(lambda n: [n] * (n % 3)),
}


def weighted(named, later, **shard):
    parts = {"a": source(range(14)).shuffle(), "b": source(Stream(25)).map(lambda n: n + 100)}
    samples = mix(parts, {"a": 2, "b": 1}) if named else mix(list(parts.values()), [2, 1])
    return LATER[later](samples.shard(even=None, **shard) if shard else samples).batch(2, collate=list)


@settings(max_examples=examples(30))
@given(st.booleans(), st.sampled_from(list(LATER)), st.sampled_from([{}, {"lanes": 2}]), st.integers(1, 7))
def test_any_number_of_resumes_gives_the_epochs_of_an_unbroken_run(named, later, shard, every):
    with Loader(weighted(named, later, **shard)) as loader:
        unbroken = [list(loader) for _ in range(5)]
    state = None
    for whole in unbroken:
        found, ended = [], False
        while not ended:
            with Loader(weighted(named, later, **shard)) as loader:
                if state:
                    loader.load_state_dict(state)
                found += (some := list(islice(loader, every)))
                state, ended = loader.state_dict(), len(some) < every
        assert found == whole


def test_workers_go_on_alike(warm_workers):
    with (
        Loader(weighted(True, "window", lanes=2)) as here,
        Loader(weighted(True, "window", lanes=2), workers=2) as there,
    ):
        assert [list(here) for _ in range(4)] == [list(there) for _ in range(4)]


@pytest.mark.slow
@settings(max_examples=examples(30))
@given(st.booleans(), st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 3, None])), min_size=2, max_size=5))
def test_other_world_sizes_lose_and_repeat_nothing_of_the_source_that_goes_on(named, legs):
    state, seen = None, []
    for world, steps in [*legs, *[(2, None)] * 30]:
        merged = {}
        for rank in range(world):
            parts = {"a": source(range(60)), "b": source(lambda epoch: range(100 + 100 * epoch, 200 + 100 * epoch))}
            samples = mix(parts, {"a": 2, "b": 1}) if named else mix(list(parts.values()), [2, 1])
            with Loader(samples.shard(rank=rank, world_size=world, even=None).batch(2, collate=list)) as loader:
                if state:
                    loader.load_state_dict(state)
                seen += islice(loader, steps)
                merged |= loader.state_dict()
        state = merged
        if len(books(seen)) > 300:
            break
    assert len(books(seen)) == len(set(books(seen))) and set(range(100, 200)) <= set(books(seen))


def test_only_the_ratio_of_the_weights_matters():
    parts = [source(range(9)), source(range(100, 109))]
    assert load(mix(parts, [1e308, 1e308])) == load(mix(parts, [1, 1])) != []


def test_the_files_of_all_sources_together_stay_within_memory(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "jsonl", [300] * 8, padding=1000)).shuffle(window=2)
    with Loader(mix([records] * 12).batch(8, collate=list), memory="4MiB") as loader:
        assert len(list(islice(loader, 100))) == 100 and loader.stats().peak_bytes < 4 << 20


def test_beside_an_iterator_a_stored_source_goes_on_too():
    with Loader(mix([source(count(-(10**6))), source(range(5)), source(range(100, 150))], [1, 1, 1])) as loader:
        found = books([list(loader) for _ in range(15)])
    assert found == [100 + at % 50 for at in range(len(found))] and len(found) > 50
