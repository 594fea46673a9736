"""A dataset of the user's own class is called for one sample at a time."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from aioloader import Loader, LoaderError, mix, source
from aioloader.executors import thread
from tests.support import PATIENCE, Gauge, Numbers, load, until_error


class OnePage(Numbers):
    """Holds one page of ten rows, and pauses where another call would do harm."""

    page = rows = None

    def __getitem__(self, index):
        if self.page != (page := index // 10):
            self.page = page
            time.sleep(0.001)
            self.rows = range(10 * page, 10 * page + 10)
        time.sleep(0.0002)
        return self.rows[index % 10]


@pytest.mark.parametrize("options", [{}, {"on": "thread"}, {"concurrency": 1}, {"errors": "skip", "timeout": 30}])
def test_a_dataset_that_remembers_gives_the_right_rows(options, caplog):
    assert load(source(OnePage(120), **options).map(abs)) == list(range(120))
    assert load(source(lambda epoch: OnePage(120), **options)) == list(range(120))
    assert not caplog.text


def test_parts_of_one_dataset_take_turns_across_sources_and_loaders():
    whole = OnePage(120)
    first, second = Subset(whole, range(60)), ConcatDataset([Subset(whole, range(60, 120)), [120]])
    assert sorted(load(mix([source(first), source(second)]))) == list(range(121))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(load, [source(first), source(second)])) == [list(range(60)), list(range(60, 121))]


def test_two_wrappers_of_one_dataset_take_turns():
    class Half(Numbers):
        def __init__(self, whole, start):
            self.length, self.whole, self.start = 60, whole, start

        def __getitem__(self, index):
            return self.whole[self.start + index]

    whole = OnePage(120)
    assert sorted(load(mix([source(Half(whole, 0)), source(Half(whole, 60))]))) == list(range(120))


def test_a_connection_opened_at_first_use_stays_on_its_thread():
    class Squares(Numbers):
        database = None

        def __getitem__(self, index):
            self.database = self.database or sqlite3.connect(":memory:")
            return self.database.execute("select ? * ?", (index, index)).fetchone()[0]

    with Loader(source(Squares(300))) as loader:
        assert list(loader) == list(loader) == [index**2 for index in range(300)]


@pytest.mark.parametrize("where", ["a chosen concurrency", "the next stage"])
def test_threads_still_run_together(where):
    meeting = threading.Barrier(2, timeout=PATIENCE)

    def meet(index):
        meeting.wait()
        return index

    class Meets(Numbers):
        __getitem__ = staticmethod(meet)

    pipeline = source(Meets(2), concurrency=2) if where == "a chosen concurrency" else source(Numbers(2)).map(meet)
    assert load(pipeline) == [0, 1]


def test_an_array_does_not_wait_for_a_call_that_is_stuck_in_another_loader(gate):
    rows, inside = np.arange(4), threading.Event()

    def stuck(row):
        inside.set()
        gate.wait()

    with Loader(source(rows).map(stuck)) as other:
        batches = iter(other)
        assert inside.wait(PATIENCE) and load(source(rows)) == [0, 1, 2, 3]
        gate.set()
        assert len(list(batches)) == 4


def test_no_call_begins_beside_one_that_has_timed_out(gate, monkeypatch):
    gauge = Gauge()

    class Sticks(Numbers):
        def __getitem__(self, index):
            with gauge:
                return gate.wait() if index == 1 else index

    pipeline = source(Sticks(4), timeout=0.05, errors="skip")
    with monkeypatch.context() as patched, Loader(pipeline, on_skip=id) as loader:
        patched.setattr(thread, "_RETURN_WAIT", 0.1)
        found, error = until_error(loader)
        assert found == [0] and isinstance(error, LoaderError) and "on='process'" in str(error)
        gate.set()
    gate.clear()
    assert load(pipeline, on_skip=lambda skip: gate.set()) == [0, 2, 3] and gauge.peak == 1


@pytest.mark.parametrize("options", [{}, {"timeout": PATIENCE}], ids=["plain", "with a timeout"])
def test_a_concurrency_of_one_calls_each_sample_once_and_in_order(options):
    calls, gauge = [], Gauge()

    def uneven(n):
        with gauge:
            calls.append(n)
            time.sleep(0.03 if n % 61 == 40 else 0)
        return n

    assert load(source(range(400)).map(uneven, concurrency=1, **options)) == list(range(400))
    assert calls == list(range(400)) and gauge.peak == 1
