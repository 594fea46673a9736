"""`split` and `shuffle(weights=)`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import Loader, StateError, mix, read, rng, source
from aioloader.cli.main import main
from tests.resume import check_resume
from tests.support import Numbers, Stream, load

N = 200


@pytest.fixture
def folder(tmp_path):
    for part in range(2):
        (tmp_path / f"data/{part}").mkdir(parents=True)
        (tmp_path / f"data/{part}/rows.jsonl").write_text(
            "".join(f"{n}\n" for n in range(part * 100, part * 100 + 100))
        )
    assert not main(["index", str(tmp_path / "data/*/rows.jsonl")])
    return tmp_path / "data"


SOURCES = {
    "list": lambda _: source(range(N)),
    "dataset": lambda _: source(Numbers(N)),
    "iterable": lambda _: source(Stream(N)),
    "function": lambda _: source(lambda epoch: range(N)[:: -1 if epoch else 1]),
    "files": lambda folder: read(folder / "*/rows.jsonl"),
    "indexed files": lambda folder: read(folder / "*/rows.jsonl", indexed=True),
    "mix": lambda _: mix({"a": source(range(50)), "b": source(range(50, N))}, until="last"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_parts_are_disjoint_whole_and_the_same_in_every_epoch_seed_and_lane(name, folder):
    parts = SOURCES[name](folder).split([0.8, 0.2])
    found = [sorted(load(part)) for part in parts]
    assert sorted(found[0] + found[1]) == list(range(N)) and 20 < len(found[1]) < 60
    with Loader(parts[1].shuffle(window=7), seed=9) as loader:
        assert [sorted(loader), sorted(loader)] == [found[1]] * 2
    assert sorted(load(parts[1].shard(lanes=4))) == found[1]
    assert sorted(load(SOURCES[name](folder).shuffle(window=7).split([0.8, 0.2])[1])) == found[1]
    assert sorted(load(SOURCES[name](folder).split([0.8, 0.2], seed=1)[1])) != found[1]
    inner = [load(each) for each in parts[0].split([0.5, 0.5])]
    assert sorted(inner[0] + inner[1]) == found[0] and min(map(len, inner)) > 50


@pytest.mark.parametrize("name", SOURCES)
def test_a_part_resumes_and_refuses_the_state_of_another(name, folder):
    _, part = parts = SOURCES[name](folder).split([0.9, 0.1])
    check_resume(lambda _: part.shuffle(window=3).batch(4, collate=list), cuts=[1, 2, -1])
    with pytest.raises(StateError):
        Loader(parts[0]).load_state_dict(Loader(part).state_dict())


@given(st.integers(0, 60), st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any))
def test_the_sizes_of_an_indexed_sources_parts_are_exact(count, shares):
    fractions = [share / sum(shares) for share in shares]
    parts = source(range(count)).split(fractions)
    found = list(map(load, parts))
    assert sorted(each for part in found for each in part) == list(range(count))
    assert [len(Loader(part)) for part in parts] == list(map(len, found))
    assert all(abs(len(part) - count * fraction) <= 1 for part, fraction in zip(found, fractions, strict=True))


def test_files_split_alike_after_a_move_and_differently_from_each_other(folder):
    before = sorted(load(read(folder / "*/rows.jsonl").split([0.5, 0.5])[0]))
    moved = shutil.copytree(folder, folder.with_name("elsewhere"))
    assert sorted(load(read(moved / "*/rows.jsonl").split([0.5, 0.5])[0])) == before
    assert [n for n in before if n < 100] != [n - 100 for n in before if n >= 100]


def test_a_file_splits_alike_when_others_are_added(folder):
    before = load(read(folder / "0/*.jsonl").split([0.5, 0.5])[0])
    (folder / "1/rows.jsonl").rename(folder / "1/more.jsonl")
    assert [n for n in load(read(folder / "*/*.jsonl").split([0.5, 0.5])[0]) if n < 100] == before


def test_equal_keys_and_equal_samples_go_to_the_same_part():
    kinds = (int, float, np.int32, torch.tensor)
    parts = [load(source(range(40)).split([0.5, 0.5], key=kind)[0]) for kind in kinds]
    assert parts == [parts[0]] * 4
    rows = [row for n in range(40) for row in ({"a": n, "b": 1}, {"b": 1, "a": n})]
    assert set(Counter(row["a"] for row in load(source(lambda _: rows).split([0.5, 0.5])[0])).values()) == {2}


def test_samples_with_one_key_stay_together():
    parts = source(range(N)).map(lambda n: {"patient": n % 20}).split([0.5, 0.5], key=lambda row: row["patient"])
    first, second = (Counter(row["patient"] for row in load(part)) for part in parts)
    assert first and second and {*first.values(), *second.values()} == {10} and len(first | second) == 20


def test_a_split_that_cannot_be_right_is_refused():
    with pytest.raises(ValueError, match="add up to 1"):
        source(range(9)).split([8, 1])
    with pytest.raises(ValueError, match="write split"):
        source(range(9)).take(5).split([0.5, 0.5])
    with pytest.raises(ValueError, match="read only once"):
        source(iter(range(9))).split([0.5, 0.5])


def test_weights_draw_with_replacement_and_anew_in_each_epoch():
    weights = [0, 1, 3] * 1000
    with Loader(source(range(3000)).shuffle(weights=weights).map(lambda n: (n, rng().random()))) as loader:
        first, second = list(loader), list(loader)
        assert len(loader) == len(first) == 3000 and first != second
    kinds = Counter(n % 3 for n, _ in first)
    assert kinds[0] == 0 and 650 < kinds[1] < 850 and len(set(first)) == 3000


def test_weights_stay_within_a_part_and_resume():
    _, part = source(Numbers(40)).split([0.5, 0.5])
    drawn = check_resume(lambda _: part.shuffle(weights=[n % 2 for n in range(40)]))
    assert len(drawn) == 20 and set(drawn) <= {n for n in load(part) if n % 2}
    state = json.loads(json.dumps(Loader(part.shuffle(weights=[1] * 40)).state_dict()))
    with pytest.raises(StateError):
        Loader(part.shuffle(weights=range(40))).load_state_dict(state)


@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        (range(3), [1, 1], "2 weights, but the source has 3"),
        (range(2), [1, -1], "none of them negative"),
        (range(2), [0, 0], "weight of 0"),
        (Stream(2), [1, 1], "needs a source with an index"),
    ],
)
def test_bad_weights_are_refused(data, weights, message):
    with pytest.raises(ValueError, match=message):
        source(data).shuffle(weights=weights)
