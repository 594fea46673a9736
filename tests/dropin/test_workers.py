"""Starting, replacing and ending a `DataLoader`'s workers."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import weakref

import pytest
import torch
from torch.utils.data import IterableDataset

from aioloader import DataLoader, LoaderError, WorkerDied
from tests.support import Numbers, eventually, notes, until_error

fork_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def die():
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


class Deadly(Numbers):
    """Sample 2 kills its worker, once `go` is set."""

    def __init__(self, go, lock=None):
        super().__init__(6)
        self.go, self.lock = go, lock

    def __getitem__(self, index):
        if self.lock is not None and self.lock.locked():
            raise AssertionError("this worker was forked in mid-step")
        if index == 2 and self.go.wait(60):
            die()
        return index


@fork_only
@pytest.mark.parametrize("consumer", ["for", "async for"])
async def test_a_replacement_is_not_forked_during_the_training_step(consumer):
    data = Deadly(multiprocessing.Event(), threading.Lock())
    loader = DataLoader(data, None, num_workers=1, errors="skip", multiprocessing_context="fork")
    batches = iter(loader) if consumer == "for" else aiter(loader)
    seen = [next(batches) if consumer == "for" else await anext(batches)]
    with data.lock:
        data.go.set()
        assert eventually(lambda: batches._workers[0].needs_process)
    seen += list(batches) if consumer == "for" else [batch async for batch in batches]
    assert seen == [0, 1, 3, 4, 5]


def test_a_replacement_that_cannot_start_is_an_error_in_its_batchs_turn(monkeypatch):
    def refuse(process):
        raise OSError("no more processes")

    data = Deadly(multiprocessing.Event())
    batches = iter(DataLoader(data, None, num_workers=1, errors="skip"))
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
    data.go.set()
    seen, error = until_error(batches)
    assert seen == [0, 1] and str(error) == "no more processes" and "worker 0 was being replaced" in notes(error)


def test_closing_ends_a_thread_that_waits_for_a_replacement():
    data = Deadly(multiprocessing.Event())
    before = set(threading.enumerate())
    batches = iter(DataLoader(data, None, num_workers=1, errors="skip", prefetch_factor=4))
    data.go.set()
    assert eventually(lambda: batches._workers[0].needs_process)
    batches.close()
    assert eventually(lambda: set(threading.enumerate()) <= before)


class Killer:
    """Kills the worker that collates sample 4, or that pickles its batch, so many times."""

    def __init__(self, folder, when, times):
        self.folder, self.when, self.times = folder, when, times

    def strike(self):
        if len(list(self.folder.iterdir())) < self.times:
            (self.folder / str(os.getpid())).touch()
            die()

    def __call__(self, samples):
        if 4 in samples and self.when == "collate":
            self.strike()
        return Reply(self, samples) if 4 in samples else samples


class Reply:
    def __init__(self, killer, samples):
        self.killer, self.samples = killer, samples

    def __reduce__(self):
        self.killer.strike()
        return list, (self.samples,)


class Listed(Numbers):
    def __getitems__(self, indices):
        return list(indices)


@pytest.mark.parametrize("when", ["collate", "reply"])
@pytest.mark.parametrize(("options", "times"), [({"errors": "skip"}, 1), ({"retries": 2}, 2)])
def test_a_batch_is_made_again_after_a_death_that_follows_its_last_sample(tmp_path, when, options, times):
    loader = DataLoader(range(8), 2, num_workers=1, collate_fn=Killer(tmp_path, when, times), **options)
    assert list(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (loader.skipped, loader.stats()["dataset"].retries) == ([], times)


@pytest.mark.parametrize(("when", "kind"), [("collate", Numbers), ("reply", Listed)])
def test_a_batch_that_always_kills_its_worker_is_skipped_and_reported(tmp_path, when, kind):
    loader = DataLoader(kind(8), 2, num_workers=1, collate_fn=Killer(tmp_path, when, 99), errors="skip")
    assert list(loader) == [[0, 1], [2, 3], [6, 7]]
    assert [(skip.sample, type(skip.error)) for skip in loader.skipped] == [(4, WorkerDied), (5, WorkerDied)]


def test_a_death_in_collate_raises_by_default(tmp_path):
    with pytest.raises(WorkerDied, match=r"collate_fn of samples \[4, 5\]"):
        list(DataLoader(range(8), 2, num_workers=1, collate_fn=Killer(tmp_path, "collate", 1)))


@fork_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("options", [{"num_workers": 1, "persistent_workers": True}, {"sample_timeout": 30}])
def test_a_forked_child_cannot_use_the_iterator_but_can_make_its_own(options):
    with DataLoader(range(9), None, **options) as loader:
        batches = iter(loader)
        next(batches)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                with pytest.raises(LoaderError, match="before the process forked"):
                    next(batches)
                assert list(loader) == list(range(9))
                loader.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert list(batches) == list(range(1, 9))


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("options", [{}, {"sample_timeout": 30}])
def test_a_skip_from_an_iterable_keeps_no_local_variable_alive(options, retries):
    buffers = weakref.WeakSet()

    class Flawed(IterableDataset):
        def __iter__(self):
            return map(self.read, range(8))

        def read(self, number):
            buffers.add(buffer := Numbers(number))
            return len(buffer) // (number not in (3, 4))

    loader = DataLoader(Flawed(), 8, collate_fn=list, errors="skip", retries=retries, **options)
    assert list(loader) == [[0, 1, 2, 5, 6, 7]] and loader.skipped
    gc.collect()
    assert not buffers


def test_a_worker_that_does_not_start_in_time_is_one_clear_error(monkeypatch):
    monkeypatch.setenv("AIOLOADER_START_TIMEOUT", "1")
    loader = DataLoader(range(4), num_workers=1, worker_init_fn=never_returns, errors="skip", retries=3)
    with pytest.raises(WorkerDied, match=r"did not start within 1 seconds.*AIOLOADER_START_TIMEOUT"):
        list(loader)


def never_returns(worker):
    threading.Event().wait()


def test_an_epoch_that_an_error_has_ended_is_not_saved_as_finished():
    first, second = (DataLoader(data, None, sampler=range(4), sample_timeout=30) for data in ([0, 1], range(4)))
    first.dataset.extend([None, None])
    first.collate_fn = int
    batches = iter(first)
    assert type(until_error(batches)[1]) is TypeError and list(batches) == []
    second.load_state_dict(first.state_dict())
    assert list(second) == [2, 3]


class OneSlow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.03 if index % 9 == 4 else 0.0005)
        return torch.rand(()).item()


def test_a_sample_timeout_does_not_change_torchs_augmentations():
    def draws(kind, **options):
        torch.manual_seed(0)
        return [list(kind(OneSlow(64), 32, shuffle=True, collate_fn=list, **options)) for _ in range(3)]

    assert draws(DataLoader, sample_timeout=30) == draws(torch.utils.data.DataLoader)
