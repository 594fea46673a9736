"""The rules of docs/reference.md, against the stand-in for CUDA. `test_gpu.py` has them on a real device."""

import asyncio
import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch

from aioloader import Batcher, Loader, LoaderError, source, to_device
from aioloader.tensors import device as moving
from aioloader.tensors.device import Transfer
from tests import fake_cuda
from tests.support import load
from tests.tensors.layouts import LAYOUTS, as_dense

cuda = fake_cuda.cuda


def row(n):
    return np.full(4, n)


def rows(count=12):
    return source(range(count)).map(row).batch(2)


def gpu_here(*_):
    return torch.cuda.current_device()


async def gpu_here_async(_):
    return gpu_here()


class GpusOfReader:
    def __iter__(self):
        yield gpu_here()


@pytest.mark.parametrize("name", ["cuda", "auto", "cuda:2"])
def test_construction_leaves_cuda_alone_and_a_later_set_device_counts(cuda, name):
    with Loader(rows(), device=name) as loader:
        repr(loader)
        assert not cuda.driver_started
        assert loader.device == torch.device("cuda", 2 * (name == "cuda:2")) and not cuda.initialised
        torch.cuda.set_device(2)
        assert {batch.device for batch in loader} == {loader.device} == {torch.device("cuda", 2)}
    assert {gpu for _, gpu in cuda.pins} == {2}


@pytest.mark.parametrize(
    ("variables", "current", "expected"),
    [
        ({}, 0, 0),
        ({"LOCAL_RANK": "1", "SLURM_LOCALID": "2"}, 0, 1),
        ({"SLURM_LOCALID": "6"}, 0, 2),
        ({"SLURM_LOCALID": "0"}, 3, 3),
        ({"LOCAL_RANK": "1"}, 3, 3),
    ],
)
def test_auto_prefers_a_chosen_gpu_to_the_launchers(cuda, monkeypatch, variables, current, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    torch.cuda.set_device(current)
    assert load(rows(2), device="auto")[0].device.index == expected
    assert to_device(torch.ones(1), "auto").device.index == expected


def test_the_gpu_that_was_current_at_construction_stands_in_for_gpu_0(cuda):
    with torch.cuda.device(3):
        loader = Loader(rows(2), device="cuda")
    with loader:
        assert [batch.device.index for batch in loader] == [3]


def test_a_gpu_that_the_driver_cannot_use_fails_at_iteration(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert load(rows(2), device="auto")[0].is_cpu
    with Loader(rows(), device="cuda") as loader, pytest.raises(LoaderError, match="is not available"):
        iter(loader)


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize(
    "pipeline",
    [
        source([0]).map(gpu_here),
        source([0]).map(gpu_here_async),
        source([0]).batch(1, collate=gpu_here),
        source(GpusOfReader()),
    ],
    ids=["thread", "background loop", "collate", "iterable"],
)
def test_functions_run_on_the_consumers_gpu_in_each_epoch(cuda, pipeline, device):
    with Loader(pipeline, device=device) as loader:
        for gpu in (2, 3, 0):
            torch.cuda.set_device(gpu)
            assert list(loader) == [gpu]


def test_functions_run_on_the_loaders_gpu_and_the_consumers_is_unchanged(cuda):
    assert load(source([0]).map(lambda _: torch.ones(1).cuda().device.index), device="cuda:1") == [1]
    assert gpu_here() == 0


def test_a_loader_without_a_device_never_touches_cuda(cuda):
    assert len(load(rows())) == 6
    assert not cuda.driver_started


def test_every_epoch_and_loader_shares_one_stream_for_each_gpu(cuda):
    for gpu in (0, 1, 0):
        with Loader(rows(), device=gpu) as loader:
            for _ in range(3):
                assert [batch[0, 0].item() for batch in loader] == [0, 2, 4, 6, 8, 10]
    assert [stream.index for stream in cuda.streams] == [0, 1]
    assert all(copy.stream is cuda.streams[copy.gpu] and copy.non_blocking for copy in cuda.copies)


def test_two_batches_are_copied_ahead_off_the_consumers_thread_while_prefetch_reads_on(cuda):
    read_ahead = threading.Event()
    pipeline = rows(40).map(lambda batch: (batch[0, 0] == 20 and read_ahead.set(), batch)[1])
    with Loader(pipeline, device="cuda", prefetch=12) as loader:
        batches = iter(loader)
        assert read_ahead.wait(30)
        for taken in range(20):
            cuda.wait_for_copies(min(20, taken + 2))
            assert len(cuda.copies) == min(20, taken + 2)
            assert next(batches)[0, 0] == 2 * taken
    assert threading.current_thread() not in {copy.thread for copy in cuda.copies}


def test_batches_that_are_dropped_or_passed_over_give_up_their_places(cuda):
    with Transfer(torch.device("cuda", 0)) as transfer:
        sent = [transfer(torch.tensor([n])) for n in range(8)]
        assert len(cuda.copies) == 2
        del sent[:2]
        sent.append(transfer(torch.tensor([8])))
        assert len(cuda.copies) == 4
        assert sent[3].receive().tolist() == [5]
        assert len(cuda.copies) == 7
        assert sent[2].receive().tolist() == [4]


class Breaks:
    def __init__(self, n):
        self.n = n

    def to(self, device):
        if self.n == 3:
            raise MemoryError("no room")
        return self.n


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_failed_copy_is_raised_in_its_batchs_turn(cuda, device):
    seen = []
    with Loader(source(range(9)).map(Breaks), device=device) as loader, pytest.raises(MemoryError) as caught:
        seen.extend(loader)
    assert seen == [0, 1, 2] and device in caught.value.__notes__[0]


@dataclasses.dataclass
class Fields:
    x: torch.Tensor

    def to(self, device):
        return Fields(self.x.to(device))


class Encoding(collections.UserDict):
    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


def stack(samples):
    return torch.tensor(np.array(samples))


@pytest.mark.parametrize(
    "pipeline",
    [
        rows(),
        source([[1], [2, 3], [4, 5, 6]]).bucket(len, max_tokens=6, pad=7),
        source(range(4)).map(row).batch(2, collate=stack),
        source(range(4)).map(row).batch(2, collate=lambda samples: Fields(stack(samples))),
        source(range(4)).map(row).batch(2, collate=lambda samples: Encoding(x=stack(samples))),
        source(range(4)).batch(2, collate=lambda samples: torch.nn.utils.rnn.pack_sequence([stack(samples)])),
        rows().map(lambda batch: (batch + 1).expand(3, -1, -1)),
        pytest.param(source(range(8)).map(row, on="process", concurrency=1).batch(2), marks=pytest.mark.slow),
    ],
    ids=["batch", "bucket", "collate", "dataclass", "mapping", "pin_memory", "expanded", "process"],
)
def test_every_copy_to_a_gpu_is_from_pinned_memory(cuda, pipeline):
    on_cpu = load(pipeline)
    expected = [tensor.tolist() for tensor in moving.tensors_in(on_cpu)]
    for batches in (load(pipeline, device="cuda:1"), to_device(on_cpu, "cuda:1")):
        assert [tensor.tolist() for tensor in moving.tensors_in(batches)] == expected
    assert {copy.pinned for copy in cuda.copies} == {True}
    assert {gpu for _, gpu in cuda.pins} == {1}


def test_what_is_pinned_already_is_not_pinned_again(cuda):
    padded = source([[1], [2, 3]]).bucket(len, max_tokens=6).map(lambda batch: batch[0].is_pinned())
    assert load(padded, device="cuda") == [True]
    pinned = torch.ones(3).pin_memory()
    assert moving.pin([pinned])[0] is pinned


def to_gpu(batch):
    return batch[1:].to("cuda", non_blocking=True)  # torch finds the block of a slice only by its storage.


@pytest.mark.parametrize(
    "batches",
    [
        rows(80),
        source(range(80)).map(lambda n: torch.full((4,), n)).batch(2),
        source(range(80)).map(lambda n: np.full(100, n)).batch(2),
        source(range(80)).map(lambda n: np.full(5000, n)).batch(2),
        source(range(80)).map(row).bucket(len, max_tokens=8, window=2).map(lambda batch: batch[0]),
    ],
    ids=["arrays", "tensors", "joined", "placed", "bucket"],
)
def test_a_stages_own_non_blocking_copy_reads_its_own_batch(cuda, batches):
    assert len(load(batches.map(to_gpu), device="cuda", prefetch=0)) == 40
    assert [copy.pinned for copy in cuda.copies] == [True] * 40 and cuda.unsafe_copies() == 0


@pytest.mark.slow
def test_batches_from_workers_are_pinned_anew(cuda):
    assert len(load(rows(40), device="cuda", workers=1)) == 20
    assert [copy.pinned for copy in cuda.copies] == [True] * 20 and cuda.unsafe_copies() == 0


async def test_a_batcher_writes_no_pinned_block_twice(cuda):
    async with Batcher(lambda batch: batch[:, 0].tolist(), 1, 0, device="cuda") as batcher:
        assert [await batcher.submit(row(n)) for n in range(20)] == list(range(20))
    assert len(cuda.copies) == 20 and cuda.unsafe_copies() == 0


class Graph:
    """Its memory is behind a handle, so only its own `record_stream` can reach it."""

    def __init__(self, device="cpu"):
        self.device, self.streams = torch.device(device), []

    def to(self, device):
        return Graph(device)

    def record_stream(self, stream):
        self.streams.append(stream)


class Graphs:
    def __init__(self, moved, kept):
        self.moved, self.kept = moved, kept

    def to(self, device):
        return Graphs(self.moved.to(device), self.kept)


def test_objects_on_the_gpu_are_told_of_the_consumers_stream(cuda):
    with torch.cuda.stream(own := torch.cuda.Stream()):
        (batch,) = load(source([{"one": [Graph()], "two": Graphs(Graph(), Graph())}]), device="cuda")
    assert [graph.streams for graph in (batch["one"][0], batch["two"].moved, batch["two"].kept)] == [[own], [own], []]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_consumers_stream_waits_for_the_copy_and_holds_all_its_memory(cuda, layout):
    own = torch.cuda.Stream()
    with torch.cuda.stream(own):
        (batch,) = load(source([layout]).map(lambda name: {"x": LAYOUTS[name]()}), device="cuda")
    assert [event.stream for event in own.waited_for] == [cuda.copies[0].stream]
    assert cuda.is_recorded(batch["x"], own)
    assert as_dense(batch["x"]) == as_dense(LAYOUTS[layout]())


class Mover:
    def to(self, device):
        return threading.current_thread()


def test_other_devices_are_used_on_the_consumers_thread_alone():
    assert load(source([Mover(), Mover()]), device="meta") == [threading.current_thread()] * 2


def test_float64_goes_to_mps_as_float32_with_one_warning(caplog):
    class OnMps(torch.Tensor):
        def to(self, target, non_blocking=False):
            return self.dtype if isinstance(target, torch.device) else super().to(target)

    moving._narrower.cache_clear()
    batch = [torch.ones(1, dtype=dtype).as_subclass(OnMps) for dtype in (torch.float64, torch.int64, torch.float64)]
    assert moving.move(batch, torch.device("mps")) == [torch.float32, torch.int64, torch.float32]
    assert len(caplog.records) == 1 and "MPS has no torch.float64" in caplog.text


@pytest.mark.parametrize("collate", [None, stack])
async def test_a_batcher_takes_the_gpu_of_its_first_caller(cuda, collate):
    def model(batch):
        return [(batch.device.index, gpu_here(), each[0].item()) for each in batch]

    async with Batcher(model, 2, 0, device="cuda", collate=collate) as batcher:
        assert not cuda.driver_started
        torch.cuda.set_device(2)
        assert await asyncio.gather(*(batcher.submit(row(n)) for n in range(9))) == [(2, 2, n) for n in range(9)]
    assert {(copy.pinned, copy.stream) for copy in cuda.copies} == {(True, cuda.streams[0])}
    assert {gpu for _, gpu in cuda.pins} == {2}


async def test_a_batcher_uses_other_devices_on_its_models_thread_alone():
    def model(thread):
        return [thread is threading.current_thread()]

    async with Batcher(model, 1, 0, device="meta", collate=lambda _: Mover()) as batcher:
        assert await batcher.submit(0) is True


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_batch_whose_copy_failed_is_not_counted_as_delivered(cuda, device):
    with Loader(source(range(6)).map(Breaks), device=device) as loader:
        with pytest.raises(MemoryError):
            list(loader)
        state = loader.state_dict()
    with Loader(source(range(6)).map(Breaks)) as resumed:
        resumed.load_state_dict(state)
        assert [each.n for each in resumed] == [3, 4, 5]
