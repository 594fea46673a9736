"""Resuming a Hugging Face `IterableDataset`."""

import json
import pathlib

import datasets
import pytest

from aioloader import DataLoader, dumps
from aioloader.sources.iterable.resume import has_exact_state, open_iterator

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/dataloader_hugging_face_v1.json"


def rows(count=24):
    return datasets.Dataset.from_dict({"x": list(range(count))}).to_iterable_dataset(4)


STEPS = {
    "plain": lambda data: data,
    "batched_map": lambda data: data.map(lambda row: {"x": row["x"] * 2}, batched=True, batch_size=5),
    "filter": lambda data: data.filter(lambda row: row["x"] % 3),
    "skip_and_take": lambda data: data.skip(2).take(7),
    "interleave": lambda data: datasets.interleave_datasets([data, rows(5)], [0.5, 0.5], seed=0),
    "shuffle": lambda data: data.shuffle(0, buffer_size=4),
    "shuffle_then_map": lambda data: data.shuffle(0, buffer_size=4).map(dict),
    "shuffle_within": lambda data: datasets.concatenate_datasets([rows(4), data.shuffle(0, buffer_size=4)]),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_state_is_called_exact_if_it_restores_every_position(step):
    data = STEPS[step](rows(12))
    whole, states = zip(*((row, data.state_dict()) for row in data), strict=True)
    restored = []
    for done, state in enumerate(states, 1):
        restored.append(tuple(open_iterator(data, iter, dumps(state), None)) == whole[done:])
    assert has_exact_state(data) == all(restored)
    assert tuple(data) == whole


def epochs(loader, numbers):
    found = []
    for number in numbers:
        if number is not None:
            loader.dataset.set_epoch(number)
        found.append([batch["x"].tolist() for batch in loader])
    return found


ONE_ORDER, SET_EPOCH = (None, None, None), (3, 4, 5)
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def case(step, numbers, options):
    slow = "num_workers" in options and (step, numbers, options) != ("plain", SET_EPOCH, PERSISTENT)
    return pytest.param(step, numbers, options, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("step", "numbers", "options"),
    [
        case(step, numbers, options)
        for step in ("plain", "shuffle")
        for numbers in (ONE_ORDER, SET_EPOCH)
        for options in ({}, {"sample_timeout": 30}, {"num_workers": 2}, PERSISTENT)
    ],
    ids=str,
)
def test_it_resumes_exactly_and_later_epochs_are_whole(step, numbers, options):
    with DataLoader(STEPS[step](rows()), 5, **options) as loader:
        loader.dataset.set_epoch(numbers[0] or 0)
        batches = iter(loader)
        seen = [next(batches)["x"].tolist() for _ in range(3)]
        within, rest = loader.state_dict(), [batch["x"].tolist() for batch in batches]
        between, later = loader.state_dict(), epochs(loader, numbers[1:])
    for epoch in (seen + rest, *later):
        assert sorted(row for batch in epoch for row in batch) == list(range(24))
    with DataLoader(STEPS[step](rows()), 5, **options) as loader:
        loader.load_state_dict(within)
        assert epochs(loader, (None, *numbers[1:])) == [rest, *later]
        loader.load_state_dict(between)
        assert epochs(loader, numbers[1:]) == later


@pytest.mark.parametrize("golden", json.loads(GOLDEN.read_text()), ids=lambda each: f"{each['step']}-{each['workers']}")
def test_a_state_of_version_1_resumes_exactly(golden):
    with DataLoader(STEPS[golden["step"]](rows()), 5, num_workers=golden["workers"]) as loader:
        (whole,) = epochs(loader, [None])
        loader.load_state_dict(golden["state"])
        assert epochs(loader, [None, None]) == [whole[2:], whole]
