"""The GPU tests are plain functions, so they run where pytest-asyncio is not installed."""

import collections
import dataclasses
import time

import numpy as np
import pytest
import torch

from aioloader import DataLoader, Loader, LoaderError, collate, source, to_device
from aioloader.tensors.buffers import BufferPool
from aioloader.tensors.device import CopiesInFlight, tensors_in
from aioloader.tensors.placement import RowPlanner
from tests.faulty import Images
from tests.support import load

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Custom:
    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __collate__(cls, samples):
        return cls(collate([sample.tensor for sample in samples]))

    def to(self, device):
        return Custom(self.tensor.to(device))


def nested(n):
    image = np.random.default_rng(n).random((3, 128, 128), np.float32)
    return {
        "image": image,
        "point": Point(n, Record(torch.tensor(n))),
        "custom": Custom(torch.full((9,), n)),
        "name": "a",
    }


def test_nested_and_custom_batches_move_and_keep_their_types():
    pipeline = source(range(2)).map(nested).batch(2)
    for batch in (load(pipeline, device="meta")[0], to_device(load(pipeline)[0], "meta")):
        assert [tensor.device.type for tensor in tensors_in(batch)] == ["meta"] * 4
        assert (type(batch["point"]), type(batch["point"].y), batch["name"]) == (Point, Record, ["a", "a"])


@pytest.mark.parametrize("device", ["cuda:99", "mps:99"])
def test_a_missing_device_fails_at_construction_in_one_line(device):
    with pytest.raises(LoaderError, match=f"^device '{device}' is not available[^\n]*$"):
        Loader(source([1]), device=device)


def test_auto_is_the_gpu_if_there_is_one():
    assert Loader(source([1]), device="auto").device.type == ("cuda" if torch.cuda.is_available() else "cpu")


class Copy:
    """An event that fires when the test says so, or when it is waited for."""

    finished = False

    def query(self):
        return self.finished

    def synchronize(self):
        self.finished = True


def test_a_buffer_is_reused_only_after_its_last_view_and_its_copy():
    pool, in_flight, copy, lent = BufferPool(10**8), CopiesInFlight(), Copy(), []

    def lend():
        lent.append(pool.tensor((1000, 100), torch.float32))
        return lent[-1].data_ptr()

    address = lend()
    view = lent[0][5:, 3].numpy()
    in_flight.hold(copy, lent.pop())
    in_flight.release(keep=2)
    del view
    assert lend() != address
    view = next(tensors_in(in_flight))[7].numpy()
    copy.finished = True
    in_flight.release(keep=2)
    assert lend() != address
    del view
    assert lend() == address


def test_only_a_few_copies_are_in_flight():
    in_flight, copies = CopiesInFlight(limit=2), [Copy() for _ in range(4)]
    for copy in copies:
        in_flight.hold(copy, None)
    assert [copy.finished for copy in copies] == [True, True, False, False]


def test_placed_rows_become_the_batch_without_another_copy():
    seats = RowPlanner(3, BufferPool(0)).slots(0, 3)
    rows = [tray.place(np.full(10_000, index), index) for tray, index in seats]
    assert collate(rows).data_ptr() == rows[0].slab.ctypes.data
    assert collate(rows[::-1])[:, 0].tolist() == [2, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("consumer", ["fast", "slow host", "slow device"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_gpu_batches_equal_cpu_batches_byte_for_byte(consumer, own_stream):
    pipeline, seen = source(range(640)).map(nested).batch(16), []
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with Loader(pipeline, device="cuda") as loader, torch.cuda.stream(stream):
        for batch in loader:
            if consumer == "slow host":
                time.sleep(0.02)
            if consumer == "slow device":
                torch.cuda._sleep(20_000_000)
            # The clones are queued behind the delay, and the batch is dropped before they run.
            seen.append([tensor.clone() for tensor in tensors_in(batch)])
    torch.cuda.synchronize()
    for on_gpu, on_cpu in zip(seen, load(pipeline), strict=True):
        for ours, expected in zip(on_gpu, tensors_in(on_cpu), strict=True):
            assert ours.is_cuda and ours.cpu().numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.gpu
def test_batches_for_a_gpu_are_stacked_into_pinned_memory():
    pipeline = source(range(8)).map(nested).batch(4).map(lambda batch: batch["image"].is_pinned())
    assert load(pipeline, device="cuda") == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_and_cuda(workers):
    assert all(images.is_pinned() for images, _ in DataLoader(Images(8), 2, num_workers=workers, pin_memory=True))
    moved = DataLoader(Images(64), 4, num_workers=workers, pin_memory=True, device="cuda")
    for (ours, _), (expected, _) in zip(moved, DataLoader(Images(64), 4), strict=True):
        assert ours.is_cuda and torch.equal(ours.cpu(), expected)
