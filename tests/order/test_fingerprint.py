"""What counts as an iterable repeating itself."""

import json
import random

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
    "label": lambda n: (torch.rand(3), torch.tensor(n % 10)),
    "id beside a constant": lambda n: {"split": "train", "id": n, "angle": random.randrange(360)},
}
WITHOUT = {
    "number": lambda n: n + random.random(),
    "image": lambda n: torch.rand(3, random.randint(4, 8), dtype=torch.bfloat16),
    "rotation": lambda n: (np.random.rand(4), random.randrange(4)),
    "text": lambda n: f"sample {n} with noise {random.random()}",
    "masked tokens": lambda n: [random.choice([0, token]) for token in range(n, n + 8)],
}


@pytest.mark.parametrize("make", WITH_A_KEY.values(), ids=WITH_A_KEY)
def test_a_key_tells_the_same_order_from_another(make, caplog):
    compare([make(n) for n in range(50)], [make(n) for n in range(50)])
    assert not caplog.text
    with pytest.raises(StateError, match=r"did not repeat.*Seed it"):
        compare([make(n) for n in range(50)], [make(n) for n in reversed(range(50))])


@pytest.mark.parametrize("make", WITHOUT.values(), ids=WITHOUT)
def test_samples_that_are_all_augmentation_get_a_warning_and_no_error(make, caplog):
    compare([make(n) for n in range(50)], [make(n) for n in range(50)])
    assert "an id or a label" in caplog.text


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
