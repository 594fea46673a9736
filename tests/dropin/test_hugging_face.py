"""Resuming a Hugging Face `IterableDataset`."""

import datasets
import pytest

from aioloader.order.stateful import forget_loaded_state, has_exact_state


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
        data.load_state_dict(state)
        restored.append(tuple(data) == whole[done:])
    assert has_exact_state(data) == all(restored)
    forget_loaded_state(data)
    assert tuple(data) == whole
