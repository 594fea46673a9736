"""`DataLoader(device=)`, against the stand-in for CUDA."""

import pickle
import threading

import pytest
import torch

from aioloader import DataLoader
from tests import fake_cuda
from tests.support import eventually

cuda = fake_cuda.cuda
MODES = [{}, {"num_workers": 2}, {"sample_timeout": 30}]
SAMPLES = [torch.full((3,), number) for number in range(12)]


def firsts(loader):
    return [int(row[0]) for batch in loader for row in batch]


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("collate_fn", [None, torch.stack])
def test_every_copy_is_from_pinned_memory_and_epochs_share_a_stream(cuda, options, collate_fn):
    loader = DataLoader(SAMPLES, 4, device="cuda:1", collate_fn=collate_fn, **options)
    for _ in range(3):
        assert firsts(loader) == list(range(12))
    assert [(copy.gpu, copy.pinned) for copy in cuda.copies] == [(1, True)] * 9
    assert {gpu for _, gpu in cuda.pins} == {1} and len(cuda.streams) == bool(options)


@pytest.mark.parametrize("options", MODES, ids=str)
def test_each_batch_is_pinned_once_in_a_block_of_its_own(cuda, options):
    assert firsts(DataLoader(SAMPLES, 1, device="cuda", **options)) == list(range(12))
    assert len(cuda.pins) == 12 and cuda.unsafe_copies() == 0


@pytest.mark.parametrize("samples", [SAMPLES, [each.numpy() for each in SAMPLES]], ids=["tensors", "arrays"])
def test_pinned_blocks_are_on_the_cpu_under_another_default_device(cuda, samples):
    batches = iter(DataLoader(samples, 2, device="cuda"))
    with torch.device("meta"):
        found = list(batches)
    assert firsts(found) == list(range(12)) and {copy.pinned for copy in cuda.copies} == {True}


class CurrentGpus:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(torch.cuda.current_device())


@pytest.mark.parametrize("options", [{}, {"sample_timeout": 30}], ids=str)
async def test_the_loaders_threads_use_its_gpu_and_no_other(cuda, options):
    assert [batch.tolist() async for batch in DataLoader(CurrentGpus(), 2, device="cuda:1", **options)] == [[1, 1]]
    assert {gpu for _, gpu in cuda.pins} == {1} and torch.cuda.current_device() == 0


def test_only_two_of_the_batches_that_are_read_ahead_are_on_the_gpu(cuda):
    batches = iter(DataLoader(SAMPLES, 1, num_workers=2, prefetch_factor=4, device="cuda"))
    assert eventually(lambda: len(cuda.pins) == 8)
    assert len(cuda.copies) == 2
    batch = next(batches)
    cuda.wait_for_copies(3)
    assert eventually(lambda: len(cuda.pins) == 9)
    assert len(cuda.copies) == 3 and cuda.is_recorded(batch, cuda.defaults[0])


def test_batches_that_persistent_workers_made_for_an_earlier_epoch_hold_up_no_copy(cuda):
    with DataLoader(SAMPLES, 1, num_workers=1, persistent_workers=True, device="cuda") as loader:
        next(iter(loader))
        assert firsts(loader) == list(range(12))


@pytest.mark.parametrize("name", ["cuda", "auto"])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_the_gpu_is_the_one_that_is_current_as_the_iteration_starts(cuda, name, options):
    loader = DataLoader(SAMPLES, 6, device=name, **options)
    assert not cuda.driver_started
    assert vars(loader)["device"] == name  # what Lightning rebuilds it from
    loader = pickle.loads(pickle.dumps(loader))
    torch.cuda.set_device(2)
    assert {batch.device for batch in loader} == {loader.device} == {torch.device("cuda:2")}


class Witness:
    def __init__(self, samples):
        self.moved_on = None

    def to(self, device):
        self.moved_on = threading.current_thread()


@pytest.mark.parametrize("options", MODES, ids=str)
async def test_another_kind_of_device_is_touched_only_by_the_consumers_thread(options):
    loader = DataLoader(range(4), 2, collate_fn=Witness, device="meta", **options)
    batches = list(loader) + [batch async for batch in loader]
    assert [batch.moved_on for batch in batches] == [threading.current_thread()] * 4
