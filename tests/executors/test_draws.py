"""Draws from the global generators, and from generators that a function holds."""

import asyncio
import os
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch

from aioloader import Loader, LoaderError, SampleTimeout, source
from aioloader.executors.generators import GLOBALS, capture
from tests.support import Numbers, load

pytestmark = pytest.mark.usefixtures("warm_workers")


def noise(sample):
    return sample, torch.rand(()).item(), np.random.rand(), random.random()


class Noisy(Numbers):
    __getitem__ = staticmethod(noise)


class NoisyLists(Numbers):
    def __getitems__(self, indices):
        return list(map(noise, indices))


def two_noises(sample):
    yield noise(sample)
    yield noise(sample)


DRAWING = {
    "map": lambda: source(range(40)).map(noise),
    "dataset": lambda: source(Noisy(40)).shuffle(),
    "__getitems__": lambda: source(NoisyLists(40)).batch(4, collate=list),
    "filter": lambda: source(range(40)).filter(lambda _: random.random() < 0.5),
    "generator": lambda: source(range(40)).flat_map(two_noises),
    "lists": lambda: source(range(40)).map(lambda some: list(map(noise, some)), batch_size=3),
    "collate": lambda: source(range(40)).batch(4, collate=noise),
    "bucket's collate": lambda: source(range(40)).bucket(lambda _: 1, 4, collate=noise),
    "some samples": lambda: source(range(40)).map(lambda n: noise(n) if n > 30 else n),
}
QUICK = ("dataset", "lists", "some samples")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in DRAWING]
)
def test_a_stage_that_draws_gives_the_batches_of_workers_and_says_so_once(kind, caplog):
    make = DRAWING[kind]
    before = capture(GLOBALS)
    with Loader(make(), seed=3) as ours, Loader(make(), seed=3, workers=1) as theirs:
        epochs = [list(ours), list(ours)]
        assert epochs == [list(theirs), list(theirs)] and epochs[0] != epochs[1]
    assert caplog.text.count("now runs in seeded processes") == 1
    assert capture(GLOBALS) == before


def test_draws_repeat_after_a_resume():
    pipeline = source(range(60)).shuffle(window=8).map(noise).batch(4, collate=list)
    with Loader(pipeline) as first, Loader(pipeline) as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert list(second) == list(batches)


def test_a_dataset_that_opens_its_file_at_first_use_moves_without_it():
    class Lazy(Numbers):
        def __getitem__(self, index):
            if not hasattr(self, "database"):
                self.database = sqlite3.connect(":memory:", check_same_thread=False)
            return noise(self.database.execute("select ?", (index,)).fetchone())

    assert load(source(Lazy(20))) == load(source(Lazy(20)), workers=1)


def test_a_function_that_draws_late_moves_although_the_step_draws_too():
    pipeline = source(range(80)).map(lambda n: time.sleep(0.002) or (noise(n) if n >= 60 else n)).batch(4, collate=list)
    with Loader(pipeline) as loader:
        found = [(batch, [random.random() for _ in range(50_000)])[0] for batch in loader]
    assert found == load(pipeline, workers=1)


def test_only_the_function_that_draws_moves_and_the_source_keeps_its_samples():
    rows, seen = [{"x": np.zeros(2)} for _ in range(20)], []

    def in_place(row):
        row["x"] += np.random.rand()
        row["pid"] = os.getpid()
        return row

    found = load(source(rows).map(lambda row: seen.append(os.getpid()) or row).map(in_place))
    assert set(seen) == {os.getpid()} and os.getpid() not in {row["pid"] for row in found}
    assert [(list(row), row["x"].tolist()) for row in rows] == [(["x"], [0, 0])] * 20


@pytest.mark.parametrize("held", [None, threading.Lock()], ids=["picklable", "not picklable"])
async def test_a_function_does_not_move_because_another_task_draws(held, caplog):
    drawn = []

    async def draw():
        while True:
            drawn.append(random.random())
            await asyncio.sleep(0)

    def slow(sample):
        time.sleep(0.01)
        return os.getpid(), held is None

    task = asyncio.create_task(draw())
    async with Loader(source(range(6)).map(slow)) as loader:
        found = {pid async for pid, _ in loader}
    task.cancel()
    assert found == {os.getpid()} and not caplog.text and len(set(drawn)) == len(drawn)


def test_a_function_that_draws_and_cannot_be_sent_raises_unless_threads_are_chosen():
    lock = threading.Lock()

    def locked(sample):
        with lock:
            return random.random()

    with pytest.raises(LoaderError, match=r"global generator.*on='thread'.*variable lock"):
        load(source(range(8)).map(locked, errors="skip"))
    assert len(load(source(range(8)).map(locked, on="thread"))) == 8


def test_a_moved_function_is_skipped_retried_and_timed_out_as_in_any_process():
    def unlucky(sample):
        drawn = random.random()
        if sample == 3:
            time.sleep(60)
        if sample == 5:
            os._exit(1)
        return 1 // (sample != 7) * drawn

    with Loader(source(range(10)).map(unlucky, errors="skip", timeout=0.5), on_skip=id) as loader:
        assert len(list(loader)) == 7
        errors = [type(skip.error).__name__ for skip in loader.skipped]
    assert errors == [SampleTimeout.__name__, "WorkerDied", "ZeroDivisionError"]


class HoldsGenerators(Numbers):
    def __init__(self):
        super().__init__(24)
        self.new, self.old, self.plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.torch = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        return self.new.random(), self.old.rand(), self.plain.random(), torch.rand((), generator=self.torch).item()


def test_generators_that_a_dataset_holds_are_seeded_for_each_call():
    with Loader(source(HoldsGenerators()), workers=2) as loader:
        first, second = list(loader), list(loader)
    assert len({value for sample in first + second for value in sample}) == 2 * 24 * 4
    assert load(source(HoldsGenerators(), on="process", concurrency=1)) == first


class Resizes(Numbers):
    size, file = 64, None

    def __init__(self):
        super().__init__(2)
        self.file, self.labels, self.names = None, np.zeros(1 << 20), ["a"] * 60_000

    def __getitem__(self, index):
        return os.getpid(), self.size, self.labels[12345], self.names[12345]

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("where", ["workers", "process"])
def test_processes_get_the_dataset_again_only_when_it_has_changed(where):
    dataset = Resizes()
    pipeline = source(dataset, on="process", concurrency=1) if where == "process" else source(dataset)
    with Loader(pipeline.split([1.0])[0].shuffle(), workers=int(where == "workers")) as loader:
        first = set(loader)
        with open(__file__, "rb") as dataset.file:  # as a call in this process would open it
            assert set(loader) == first
        dataset.file, dataset.size = None, 128
        assert {sample[1:] for sample in loader} == {(128, 0, "a")}
        dataset.labels[12345] = 7
        assert {sample[1:] for sample in loader} == {(128, 7, "a")}
        dataset.names[12345] = "b"
        assert {sample[1:] for sample in loader} == {(128, 7, "b")}
