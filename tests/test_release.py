"""Programs, seeds and states of earlier releases still work. tests/release.py has the cases."""

import json
from functools import partial
from itertools import islice

import pytest

from aioloader import LoaderError, mix, source
from tests import release


def golden(name):
    return json.loads((release.GOLDEN / f"{name}.json").read_text())


LOADERS, WORLDS, SAVED = golden("loaders"), golden("worlds"), release.read_compressed("states_3")
FORMAT_4 = release.read_compressed("states_4")
STATES = {name: release.deflated({key: rest}) for name, (key, *rest) in release.read_compressed("states").items()}
CASES = [pytest.param(name, marks=[pytest.mark.slow] * ("processes" in name)) for name in LOADERS]


def in_fours(make):
    return [partial(release.loader_of, lambda: make().map(release.draw).batch(4))]


# The programs that now raise, after their steps in CHANGELOG.md.
UPGRADED = {
    "nested mix, repeated": in_fours(lambda: release.nested(until="first").take(9).repeat(2)),
    "mix, repeated": [
        release.in_pairs(lambda: mix([release.short(100), release.numbers()], [2, 1], until="first").repeat(2))
    ],
    "late shuffle": [release.in_pairs(lambda: release.windows(release.numbers().shuffle()))],
    "split of arrays": [
        release.in_pairs(lambda: source(release.arrays).split([0.8, 0.2], key=lambda sample: sample)[0])
    ],
}
# What gives 8ce0c0a's batches in every epoch, where a default has changed. None if only a saved epoch does.
AS_BEFORE = {
    **UPGRADED,
    "nested mix": in_fours(lambda: release.nested(until="first")),
    "mix": in_fours(lambda: release.mixed(until="first")),
    "mix, window": in_fours(lambda: release.mixed(until="first").shuffle(window=5)),
    "shard, padded": in_fours(lambda: release.numbers().shuffle().shard(rank=2, world_size=3, even="pad").repeat(2)),
    **dict.fromkeys([f"read {each}, shuffled" for each in release.FORMATS] + ["batch of parquet"]),
}


def rest_of(make, state):
    with make() as loader:
        release.seed_globally(release.SEED + 1)
        loader.load_state_dict(state)
        return release.epoch_of(loader)


def test_every_case_is_recorded():
    assert (list(LOADERS), list(WORLDS)) == (list(release.LOADERS), list(release.SHARDED))
    assert list(SAVED) == list(release.SAVED)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("processes" in name)) for name in SAVED]
)
def test_a_state_of_format_3_resumes_with_the_samples_that_remained(name):
    state = release.deflated(SAVED[name]["state"])
    makers = UPGRADED.get(name, release.SAVED[name])
    assert [rest_of(make, state) for make in makers] == SAVED[name]["rests"]


@pytest.mark.parametrize("name", FORMAT_4)
def test_a_state_of_format_4_resumes_with_the_samples_that_remained(name):
    state = release.deflated(FORMAT_4[name]["state"])
    assert [rest_of(make, state) for make in UPGRADED.get(name, release.SAVED[name])] == FORMAT_4[name]["rests"]


@pytest.mark.parametrize("name", UPGRADED)
def test_a_program_that_needs_an_upgrade_step_says_so(name):
    with pytest.raises((ValueError, LoaderError), match=r"until=|write it before|key="):
        rest_of(release.SAVED[name][0], release.deflated(SAVED[name]["state"]))


def test_an_old_epoch_ends_under_its_defaults_also_after_another_resume_and_the_next_has_the_new_ones():
    (make,), case = release.SAVED["mix without weights"], SAVED["mix without weights"]
    with make() as first, make() as second:
        first.load_state_dict(release.deflated(case["state"]))
        head = release.epoch_of(islice(first, 1))
        second.load_state_dict(first.state_dict())
        assert head + release.epoch_of(second) == case["rests"][0]
        assert sum(map(len, second)) == 8 + release.COUNT


@pytest.mark.parametrize("name", ["list", "iterable"])
def test_a_state_from_without_shard_resumes_with_the_shard_that_a_trainer_asks_for(name):
    def make():
        return release.SAMPLES[name]().shard(rank=0, world_size=1).map(release.draw).batch(4)

    assert [rest_of(partial(release.loader_of, make), release.deflated(SAVED[name]["state"]))] == SAVED[name]["rests"]


def test_a_padded_state_resumes_after_the_choice_of_even():
    makers, case = release.on_three_ranks(release.PADDED["filtered"], even=None), SAVED["three ranks, filtered"]
    assert [rest_of(make, release.deflated(case["state"])) for make in makers] == case["rests"]


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_released_batches_and_a_released_state_those_after_it(name):
    make, case = release.LOADERS[name], LOADERS[name]
    first, *later = case["epochs"]
    assert rest_of(UPGRADED.get(name, [make])[0], STATES[name]) == case.get("resumed", [first[2:]])[0]
    for same in AS_BEFORE.get(name, [make]) or ():
        assert release.two_epochs(same) == case["epochs"]
        assert release.two_epochs(same, STATES[name]) == case.get("resumed", [first[2:], *later])


@pytest.mark.parametrize("name", WORLDS)
def test_ranks_get_the_released_parts_and_resume_in_a_world_of_any_size(name):
    case, epochs = WORLDS[name], 1 if name in ("tar", "parquet") else 2  # Their later epochs now have a window.

    def ranks(world_size, state=None):
        return [each[:epochs] for each in release.world_of(name, world_size, state)]

    assert epochs == 1 or ranks(2) == case["epochs"]
    assert ranks(2, case["state"]) == [[first[1:], second][:epochs] for first, second in case["epochs"]]
    assert ranks(3, case["state"]) == [each[:epochs] for each in case["three ranks"]]
