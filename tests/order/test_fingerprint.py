"""What counts as an iterable repeating itself."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aioloader import StateError
from aioloader.order.fingerprint import Fingerprint


def read(samples):
    fingerprint = Fingerprint()
    for position, sample in enumerate(samples):
        if position == fingerprint.due:
            fingerprint.add(sample)
    return fingerprint


def compare(before, after):
    read(after).check(json.loads(json.dumps(read(before).dump(len(before)))), "the source", "Seed it.")


WITH_A_KEY = {
    "index": lambda n: n,
    "numpy index": np.int64,
    "path": lambda n: f"images/{n}.jpg",
    "label": lambda n: {"image": torch.rand(3), "label": torch.tensor(n % 10)},
    "batch of indices": lambda n: [2 * n, 2 * n + 1],
    "id after many fields": lambda n: {**{f"f{at}": random.random() for at in range(20)}, "row_id": n},
    "object": lambda n: SimpleNamespace(number=n + 1),
    "id beside a constant": lambda n: {"split": "train", "id": n, "angle": random.randrange(360)},
}
WITHOUT = {
    "number": lambda n: n + random.random(),
    "image": lambda n: torch.rand(3, random.randint(4, 8), dtype=torch.bfloat16),
    "rotation": lambda n: (np.random.rand(4), random.randrange(4)),
    "text": lambda n: f"sample {n} with noise {random.random()}",
    "masked tokens": lambda n: [random.choice([0, token]) for token in range(n, n + 8)],
    "crop and offset": lambda n: (torch.rand(4), random.randrange(10**6)),
    "sorted by class": lambda n: {"image": torch.rand(3), "label": 0, "angle": random.randrange(360)},
    "text without spaces": lambda n: "".join(random.choices("天地玄黄", k=9)),
}


@pytest.mark.parametrize("make", WITH_A_KEY.values(), ids=WITH_A_KEY)
def test_a_key_tells_the_same_order_from_another(make, caplog):
    compare([make(n) for n in range(50)], [make(n) for n in range(50)])
    assert not caplog.text
    with pytest.raises(StateError, match=r"did not repeat.*Seed it"):
        compare([make(n) for n in range(50)], [make(n) for n in reversed(range(50))])


@pytest.mark.parametrize("make", WITHOUT.values(), ids=WITHOUT)
def test_samples_that_are_all_augmentation_need_an_id(make):
    with pytest.raises(StateError, match="a field named 'id'"):
        compare([make(n) for n in range(50)], [make(n) for n in range(50)])
    compare(*[[{"id": n, "x": make(n)} for n in range(50)] for _ in range(2)])


@pytest.mark.parametrize("make", [lambda n: n + 100, lambda n: f"the text number {n}"], ids=["indices", "texts"])
def test_neither_a_counter_nor_a_shard_vouches_for_other_samples(make):
    for beside in (range(50), "ab" * 25):
        with pytest.raises(StateError):
            compare(*[list(zip(beside, map(make, order), strict=True)) for order in (range(50), range(50, 0, -1))])


def test_a_position_vouches_for_augmented_arrays():
    compare(*[[(n, torch.rand(3)) for n in range(50)] for _ in range(2)])


def test_arrays_that_repeat_need_no_key(caplog):
    compare(*[[(np.full(4, n), random.randrange(1000)) for n in range(50)] for _ in range(2)])
    assert not caplog.text


def test_a_row_inserted_far_into_the_stream_is_noticed_from_a_small_dump():
    with pytest.raises(StateError):
        compare(range(100_000), [*range(60_000), -1, *range(60_000, 99_999)])
    assert len(json.dumps(read(range(100_000)).dump(100_000))) < 500


def test_a_sample_that_failed_in_either_reading_is_not_held_against_it(caplog):
    compare([None, 1, 2, 3], [0, 1, None, 3])
    assert not caplog.text
