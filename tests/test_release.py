"""Programs, seeds and states of earlier releases still work. tests/release.py has the cases."""

import json

import pytest

from tests import release


def golden(name):
    return json.loads((release.GOLDEN / f"{name}.json").read_text())


LOADERS, WORLDS, SAVED = golden("loaders"), golden("worlds"), release.read_compressed("states_3")
STATES = {name: release.deflated({key: rest}) for name, (key, *rest) in release.read_compressed("states").items()}
CASES = [pytest.param(name, marks=[pytest.mark.slow] * ("processes" in name)) for name in LOADERS]


def test_every_case_is_recorded():
    assert (list(LOADERS), list(WORLDS)) == (list(release.LOADERS), list(release.SHARDED))
    assert list(SAVED) == list(release.SAVED)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("processes" in name)) for name in SAVED]
)
def test_a_state_of_format_3_resumes_with_the_samples_that_remained(name):
    state = release.deflated(SAVED[name]["state"])
    assert [release.two_epochs(make, state)[0] for make in release.SAVED[name]] == SAVED[name]["rests"]


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_released_batches_and_a_released_state_those_after_it(name):
    make, case = release.LOADERS[name], LOADERS[name]
    first, *later = case["epochs"]
    assert release.two_epochs(make) == case["epochs"]
    assert release.two_epochs(make, STATES[name]) == case.get("resumed", [first[2:], *later])


@pytest.mark.parametrize("name", WORLDS)
def test_ranks_get_the_released_parts_and_resume_in_a_world_of_any_size(name):
    case = WORLDS[name]
    assert release.world_of(name, 2) == case["epochs"]
    assert release.world_of(name, 2, case["state"]) == [[first[1:], second] for first, second in case["epochs"]]
    assert release.world_of(name, 3, case["state"]) == case["three ranks"]
