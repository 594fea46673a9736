"""Datasets that cannot be called from several threads, or out of order."""

import contextlib
import functools
import io
import logging
import sqlite3
import tarfile
import threading
import time
import zipfile

import numpy as np
import pytest
import torch

from aioloader import Loader, mix, source
from aioloader.executors.handles import find_handles
from tests.support import PATIENCE, Gauge, Numbers, load, until_error


class Bytes(Numbers):
    """Its samples from `opens_at` on come from a file, which is opened then."""

    def __init__(self, opens_at):
        super().__init__(120)
        self.opens_at, self.files = opens_at or 0, {}
        if opens_at is None:
            self.files["data"] = io.BytesIO(bytes(range(120)))

    def __getitem__(self, index):
        if index < self.opens_at:
            time.sleep(0.001)
            return index
        file = self.files.setdefault("data", io.BytesIO(bytes(range(120))))
        file.seek(index)
        time.sleep(0.001)  # a slow disk, which lets another thread seek
        return file.read(1)[0]


@pytest.mark.parametrize("opens_at", [None, 0, 40], ids=["open", "at first use", "in mid-epoch"])
def test_a_dataset_with_a_handle_gives_the_right_samples_and_one_warning(opens_at, caplog):
    dataset = torch.utils.data.Subset(Bytes(opens_at), range(120))
    with Loader(source(lambda epoch: dataset).map(int)) as loader:
        assert list(loader) == list(loader) == list(range(120))
    (warning,) = caplog.messages
    assert all(word in warning for word in ("BytesIO", "setup=", "on='process'"))


def test_a_connection_opened_at_first_use_stays_on_its_thread():
    class Rows(Numbers):
        database = None

        def __getitem__(self, index):
            self.database = self.database or sqlite3.connect(":memory:")
            time.sleep(0.001)
            return self.database.execute("select ?", (index,)).fetchone()[0]

    assert load(source(Rows(50))) == list(range(50))


@pytest.mark.parametrize("opens_at", [None, 0, 1000], ids=["open", "at first use", "no handle"])
def test_what_is_safe_still_runs_in_several_threads(opens_at):
    together = threading.Barrier(2)
    assert load(
        source(Bytes(opens_at)).map(lambda n: n + 0 * (n in (1, 2) and together.wait(PATIENCE))).take(5)
    ) == list(range(5))

    class Meets(Numbers):
        def __getitem__(self, index):
            return index and together.wait(PATIENCE) * 0 + index

    assert load(source(Meets(3))) == [0, 1, 2]


def test_a_chosen_concurrency_is_left_alone(caplog):
    assert len(load(source(Bytes(None), concurrency=1))) == 120 and not caplog.text


OPENED = {}


def opened():
    return OPENED["file"]


@pytest.mark.parametrize("opens_at", [None, 0], ids=["open", "at first use"])
def test_parts_of_one_dataset_take_turns_across_sources_and_loaders(opens_at):
    def halves():
        dataset = Bytes(opens_at)
        return [source(torch.utils.data.Subset(dataset, range(start, start + 60))) for start in (0, 60)]

    assert sorted(load(mix(halves(), until="last"))) == list(range(120))
    train, validation = halves()
    assert list(zip(Loader(train), Loader(validation), strict=True)) == [(n, n + 60) for n in range(60)]


def test_a_call_that_timed_out_keeps_the_handle_and_is_named_if_it_never_ends(gate, monkeypatch):
    class Stuck(Bytes):
        def __getitem__(self, index):
            return gate.wait() if index == 3 else super().__getitem__(index)

    monkeypatch.setattr("aioloader.executors.guard._RELEASE_WAIT", 0.2)
    with Loader(source(Stuck(None), timeout=0.3, errors="skip"), on_skip=id) as loader:
        found, error = until_error(loader)
        gate.set()
    assert found == [0, 1, 2] and "on='process'" in str(error)


def test_the_kinds_of_handle_are_found_wherever_they_are_held(tmp_path):
    h5py = pytest.importorskip("h5py")

    class Slotted:
        __slots__ = ("inner",)

    with contextlib.ExitStack() as stack:
        (tmp_path / "text").touch()
        handles = [
            stack.enter_context(open(tmp_path / "text")),
            stack.enter_context(tarfile.open(tmp_path / "a.tar", "w")),
            stack.enter_context(zipfile.ZipFile(tmp_path / "a.zip", "w")),
            stack.enter_context(h5py.File(tmp_path / "a.h5", "w")).create_dataset("x", data=[1]),
            stack.enter_context(contextlib.closing(sqlite3.connect(":memory:"))),
            type("VideoReader", (), {})(),
        ]
        for handle in handles:
            slotted = Slotted()
            slotted.inner = {"shards": [None] * 900 + [handle] + [None] * 900}
            closure = type("Closure", (), {"__getitem__": (lambda held: lambda self, index: held)(handle)})()
            many = torch.utils.data.ConcatDataset([Numbers(1) for _ in range(300)])
            many.datasets[150].file = handle
            opener = functools.lru_cache(lambda: handle)  # noqa: B023
            cached = type("Cached", (), {"open": staticmethod(opener), "__getitem__": lambda self, _: self.open()})()
            opener()
            OPENED["file"] = handle
            helped = type("Helped", (), {"__getitem__": lambda self, index: opened()})()
            for dataset in (slotted, closure, many, cached, helped):
                assert handle in [each.value for each in find_handles(dataset)], dataset
            OPENED.clear()


def test_logs_arrays_and_handles_for_each_thread_are_no_reason(tmp_path):
    dataset = Numbers(1)
    with open(tmp_path / "log", "w") as dataset.log:
        dataset.logger, dataset.local = logging.getLogger(), threading.local()
        dataset.local.file = io.BytesIO()
        dataset.rows = np.memmap(tmp_path / "rows", mode="w+", shape=4)
        dataset.paths = [(str(n), n) for n in range(100_000)]
        dataset.buffers = [io.BytesIO(b"sample") for _ in range(100)]
        assert find_handles(dataset) == []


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
