"""Programs, seeds and states of release 8ce0c0a still work. tests/release.py has the cases, and recorded them."""

import json

import pytest

from tests import release


def golden(name):
    return json.loads((release.GOLDEN / f"{name}.json").read_text())


LOADERS, WORLDS, STATES = golden("loaders"), golden("worlds"), release.read_states()
CASES = [pytest.param(name, marks=[pytest.mark.slow] * ("processes" in name)) for name in LOADERS]


def test_every_call_is_still_valid_and_means_the_same():
    now = release.calls()
    for name, released in golden("calls").items():
        assert name in now
        if released is not None:
            old = {each[0] for each in released}
            added = [each for each in now[name] if each[0] not in old]
            kept = [each for each in now[name] if each[0] in old]
            assert all(kind == "KEYWORD_ONLY" and default != "required" for _, kind, default in added), name
            assert sorted(kept) == sorted(released), name
            assert [each for each in kept if "POSITIONAL" in each[1]] == [
                each for each in released if "POSITIONAL" in each[1]
            ], name


@pytest.mark.parametrize("what", [release.bases, release.routes])
def test_nothing_is_taken_from_classes_or_routes(what):
    now = what()
    for name, released in golden(what.__name__).items():
        assert set(released) <= set(now[name]), name


def test_every_command_line_is_still_valid_and_means_the_same():
    now, released = release.flags(), golden("flags")
    assert {flag: now.get(flag) for flag in released} == released
    commands = {flag.split()[0] for flag in released}
    assert not [flag for flag in now.keys() - released if flag.split()[0] in commands and now[flag][2]]


def test_every_case_is_recorded():
    assert (list(LOADERS), list(WORLDS)) == (list(release.LOADERS), list(release.SHARDED))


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
