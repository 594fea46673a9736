"""On its default settings a loader gives the right samples, or says what to choose."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from aioloader import Loader, LoaderError, StateError, mix, read, source
from tests.resume import check_resume
from tests.shards import number, write_shards
from tests.support import AsyncStream, Numbers, load


@dataclass(slots=True)
class Frame:
    pixels: np.ndarray


class Holder:
    def __init__(self, pixels):
        self.pixels = pixels

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index]


BUFFERS = {
    "array": (lambda: np.zeros(1), lambda buffer: buffer),
    "tensor": (lambda: torch.zeros(1), lambda buffer: buffer),
    "bytearray": (lambda: bytearray(1), lambda buffer: buffer),
    "list": (lambda: [0], lambda buffer: buffer),
    "dict": (lambda: {0: 0}, lambda buffer: buffer),
    "nested": (lambda: ({"x": [np.zeros(1)]},), lambda sample: sample[0]["x"][0]),
    "dataclass of a list": (lambda: Frame([0]), lambda frame: frame.pixels),
    "deque": (lambda: deque([0]), lambda buffer: buffer),
    "masked": (lambda: np.ma.zeros(1), lambda buffer: buffer),
    "object": (lambda: Holder(np.zeros(1)), lambda holder: holder.pixels),
    "dataclass": (lambda: Frame(np.zeros(1)), lambda frame: frame.pixels),
}


@pytest.mark.parametrize(("make", "inside"), BUFFERS.values(), ids=BUFFERS)
def test_each_sample_of_an_iterable_is_what_was_yielded(make, inside):
    def refilling(epoch):
        sample = make()
        for value in range(30):
            inside(sample)[0] = value
            yield sample

    async def awaiting(epoch):
        for sample in refilling(epoch):
            yield sample

    for stream in (refilling, awaiting):
        assert [int(inside(sample)[0]) for sample in load(source(stream))] == list(range(30))
        assert [int(inside(sample)[0]) for sample in load(source([0]).flat_map(stream))] == list(range(30))


def test_an_async_stream_that_was_left_raises_unless_it_starts_again():
    class Socket:
        messages = iter(range(1000))

        async def __aiter__(self):
            for message in self.messages:
                yield message

    with Loader(source(Socket())) as stream, Loader(source(AsyncStream(1000))) as stored:
        for loader in (stream, stored):
            assert list(islice(loader, 2)) == [0, 1]
        assert list(stored) == list(range(1000))
        with pytest.raises(LoaderError, match="live=True"):
            list(stream)


def resumed(before, after, taken=5):
    with Loader(before) as first, Loader(after) as second:
        seen = list(islice(first, taken))
        second.load_state_dict(first.state_dict())
        return seen + list(second)


LISTS = {
    "list": source,
    "array": lambda items: source(np.array(items)),
    "subset": lambda items: source(Subset(Numbers(100), items)),
    "paths": lambda items: source([Path(str(item)) for item in items]).map(lambda path: int(path.name)),
    "own class": lambda items: source(Holder(items)),
    "tensors": lambda items: source(TensorDataset(torch.tensor(items))).map(lambda row: int(row[0])),
    "joined subsets": lambda items: source(ConcatDataset([Subset(Numbers(100), items)])),
    "function": lambda items: source(lambda epoch: items),
    "mix": lambda items: mix({"a": source(items)}),
}


@pytest.mark.parametrize("make", LISTS.values(), ids=LISTS)
def test_a_list_in_another_order_is_not_resumed_by_position(make):
    items = list(range(100))
    assert resumed(make(items), make(items)) == items
    with pytest.raises(StateError, match="order"):
        resumed(make(items), make(random.Random(0).sample(items, 100)))


def test_a_list_of_paths_that_have_moved_resumes():
    old, new = ([f"{root}/{n}.jpg" for n in range(9)] for root in ("old", "new"))
    assert resumed(source(old), source(new)) == old[:5] + new[5:]


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_of_an_iterable_that_shuffles_itself_raise(workers, warm_workers):
    def shuffled(seed):
        return source(lambda epoch: iter(random.Random(seed).sample(range(50), 50))).shard(lanes=2)

    assert sorted(load(shuffled(1), workers=workers)) == list(range(50))
    with pytest.raises(LoaderError, match="another order"):
        load(shuffled(None), workers=workers)


def test_a_stored_source_keeps_its_place_beside_a_live_one_or_the_resume_raises():
    def both(first):
        return mix({"stored": source(range(50)), "live": source(iter(range(first, first + 900)), live=True)})

    found = resumed(both(1000), both(5000), 30)
    assert [n for n in found if n < 1000] == list(range(50)) and 5000 in found
    with pytest.raises(StateError, match="live"):
        resumed(both(1000).shuffle(window=7), both(5000).shuffle(window=7), 30)


def test_split_of_an_iterable_of_arrays_asks_for_a_key():
    rows = source(lambda epoch: ({"id": n, "x": np.random.default_rng().random(2)} for n in range(40)))
    with pytest.raises(LoaderError, match="key="):
        load(rows.split([0.5, 0.5])[0])
    parts = rows.split([0.5, 0.5], key=lambda row: row["id"])
    assert sorted(row["id"] for part in parts for row in load(part)) == list(range(40))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "tar"])
def test_shuffle_after_read_shuffles_the_records_and_resumes(kind, tmp_path):
    records = read(tmp_path / write_shards(tmp_path, kind, [60])).shuffle()
    found = check_resume(lambda concurrency: records.map(number, concurrency=concurrency), cuts=[1, 30])
    assert sorted(found) == list(range(60)) and found != sorted(found)
    assert [int(n) for batch in load(records.batch(7, collate=list), seed=7) for n in map(number, batch)] == found
    assert load(records.shuffle(window=1).map(number)) == list(range(60))


def test_the_default_window_is_bounded_in_bytes(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "tar", [96], padding=1 << 20)).shuffle()
    found = load(records.map(number))
    assert found != sorted(found) and max(abs(at - n) for at, n in enumerate(found)) < 40
    assert load(records.map(number), memory="1MiB", prefetch=0) == found


def test_a_late_window_changes_nothing_before_it_but_the_order_of_the_files(tmp_path):
    files = read(tmp_path / write_shards(tmp_path, "jsonl", [10] * 6)).map(number)
    in_order = [list(range(start, start + 10)) for start in range(0, 60, 10)]
    for samples in (source(range(60)), files, mix([source(range(60))])):
        found = load(samples.batch(10, collate=list).shuffle(window=6))
        assert sorted(found) == in_order != found
        for late in (samples.batch(10), mix([samples.batch(10)])):
            with pytest.raises(ValueError, match="write it before 'batch'"):
                late.shuffle()
    assert load(files.batch(10, collate=list).shuffle(window=1)) != in_order


def test_a_function_that_must_see_every_sample_cannot_have_lanes_in_several_workers():
    with pytest.raises(ValueError, match="leave out lanes="):
        Loader(source(range(8)).shard(lanes=2).map(abs, concurrency=1), workers=2)
