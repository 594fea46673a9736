"""What workers share of the data that they are sent."""

import copy
import os
import pickle
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import source
from aioloader.process.memory import SharedList
from aioloader.process.shared_pickle import SharedPickle
from tests.support import load
from tests.systems import needs_linux


def sent(value):
    shared = SharedPickle(value)
    return pickle.loads(pickle.dumps(shared)).unpack(os.dup(shared.descriptor))


@given(st.lists(st.text() | st.tuples(st.integers(), st.binary()), max_size=50), st.integers(-60, 60), st.slices(60))
def test_a_shared_list_acts_as_the_list(items, index, part):
    shared = SharedList.of(items)
    assert isinstance(shared, list) and len(shared) == len(items) and list(shared) == items
    assert shared[part] == items[part]
    if -len(items) <= index < len(items):
        assert shared[index] == items[index]
    else:
        with pytest.raises(IndexError):
            shared[index]
    assert list(pickle.loads(pickle.dumps(shared))) == copy.copy(shared) == items
    for each in (shared, items):
        random.Random(1).shuffle(each)
        each.append("last")
    assert shared == items and shared + items == items + items and pickle.loads(pickle.dumps(shared)) == items


def test_long_lists_of_values_are_shared_and_others_stay_lists():
    paths, rows = [(Path(str(n)), n) for n in range(50_000)], [{"n": n} for n in range(50_000)]
    first, again, mutable, nested = sent((paths, paths, rows, [(rows[0],)] * 50_000))
    assert first is again and type(first) is SharedList and first[-1] == paths[-1]
    assert type(mutable) is type(nested) is list and mutable == rows


def test_large_arrays_are_equal_and_a_workers_writes_are_its_own():
    array = np.arange(1 << 20).reshape(1024, -1)
    values = [array, array.T, array[::2, ::2], torch.from_numpy(array)[1:], np.arange(3)]
    shared = SharedPickle(values)
    first, second = (shared.unpack(os.dup(shared.descriptor)) for _ in range(2))
    first[0][0, 0] = -1
    assert all(type(one) is type(two) and np.array_equal(one, two) for one, two in zip(values, second, strict=True))


def test_a_mapped_file_is_mapped_again(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1 << 20).reshape(1024, -1))
    view = np.load(tmp_path / "a.npy", mmap_mode="r")[100:, ::-3]
    shared = SharedPickle(view)
    assert os.fstat(shared.descriptor).st_size < 4096 and np.array_equal(sent(view), view)


class Paths:
    def __init__(self, count):
        self.paths = [f"/data/train/{n:040}.jpg" for n in range(count)]  # over 100 bytes each
        self.table = np.ones(100 * count, np.uint8)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        """The worker's private memory, once it has read everything."""
        assert 100 * sum(map(len, self.paths)) == 56 * self.table.sum()
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


@needs_linux
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, 2),
        pytest.param({"errors": "skip"}, 2, marks=pytest.mark.slow),
        pytest.param({"on": "process"}, 0, marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_has_read_all_of_a_dataset_holds_no_copy(options, workers):
    small, large = (max(load(source(Paths(count), **options), workers=workers)) for count in (1, 500_000))
    assert large - small < 20 << 20


def test_views_take_the_room_of_what_they_view():
    rows, line = torch.arange(200_000).reshape(400, -1), np.arange(200_000)
    values = [*rows, rows.T[3:, ::2], rows.bfloat16()[1], rows.view(torch.uint8)[2, 3:], line, torch.zeros(0)]
    windows = np.lib.stride_tricks.sliding_window_view(line, 512)
    shared = SharedPickle([values, windows])
    assert os.fstat(shared.descriptor).st_size < 4 * line.nbytes
    found, same_windows = sent([values, windows])
    assert all(one.dtype == two.dtype and one.tolist() == two.tolist() for one, two in zip(values, found, strict=True))
    assert np.array_equal(windows[::997], same_windows[::997])


def test_a_samples_long_list_and_a_list_of_local_tuples_stay_lists():
    Local = namedtuple("Local", "n")
    tokens = list(range(50_000))
    found = sent({"samples": [{"ids": tokens}, (tokens.copy(), 1)], "local": [Local(1)] * 50_000})
    assert type(found["samples"][0]["ids"]) is type(found["samples"][1][0]) is type(found["local"]) is list
