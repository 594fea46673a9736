"""What release 559f3ad stored goes on exactly after its upgrade step. tests/upgrades_data.py recorded it."""

import json
import shutil

import pytest

from aioloader import Loader, StateError, read
from tests.support import load
from tests.upgrades_data import CASES, GOLDEN, job, shown, write_files

RECORDED = json.loads((GOLDEN / "states.json").read_text())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("upgrades"))
        write_files()
    return shutil.copytree(GOLDEN / "sidecars", folder / "short", dirs_exist_ok=True).parent


@pytest.fixture(autouse=True)
def among_the_files(written, monkeypatch):
    monkeypatch.chdir(written)


def resumed(name, **step):
    with Loader(CASES[name].make(**step), seed=7) as loader:
        loader.load_state_dict(RECORDED[name]["state"])
        return shown(list(loader))


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_with_the_samples_that_remained(name):
    assert resumed(name, **CASES[name].step) == RECORDED[name]["rest"]


def test_a_state_that_counted_rows_without_the_cards_options_is_refused():
    with pytest.raises(StateError, match="README"):
        resumed("a card's column names")


def test_a_released_sidecar_does_not_hide_that_a_row_is_lost():
    with pytest.raises(ValueError, match="header=False"):
        read("short/headerless.csv", indexed=True)


def test_a_released_commit_record_resumes(tmp_path):
    job(shutil.copytree(GOLDEN / "committed", tmp_path / "out"), 11)
    assert load(read(tmp_path / "out")) == [{"n": n} for n in range(11)]


def test_released_shards_without_a_commit_are_added_to_only_on_request(tmp_path):
    folder = shutil.copytree(GOLDEN / "uncommitted", tmp_path / "out")
    with pytest.raises(FileExistsError, match="append=True"):
        job(folder, 2)
    job(folder, 2, append=True)
    assert [row["n"] for row in load(read(folder))] == [0, 1, 2, 0, 1]
