"""The rules of docs/reference.md on real devices. Plain functions, so they run without pytest-asyncio."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from aioloader import Batcher, Loader, source, to_device
from aioloader.tensors.device import pin
from tests.support import load
from tests.tensors.layouts import LAYOUTS, as_dense

gpu = pytest.mark.gpu
MIB = 2**20


def megabyte(n):
    return np.full(MIB, n, np.uint8)


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    yield 1
    torch.cuda.set_device(0)


@gpu
def test_reserved_memory_does_not_grow_with_epochs_or_loaders():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(20):
        with Loader(source(range(64)).map(megabyte).batch(16), device="cuda") as loader:
            assert sum(map(len, loader)) == sum(map(len, loader)) == 64
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() - before <= 10 * 16 * MIB


@gpu
def test_read_ahead_waits_on_the_host():
    read_ahead = threading.Event()
    batches = source(range(160)).map(megabyte).batch(4)
    pipeline = batches.map(lambda batch: (batch[0, 0] == 60 and read_ahead.set(), batch)[1])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with Loader(pipeline, device="cuda", prefetch=16) as loader:
        batches = iter(loader)
        assert read_ahead.wait(30)
        assert [next(batches)[0, 0].item() for _ in range(40)] == list(range(0, 160, 4))
    assert torch.cuda.max_memory_allocated() - before < 4 * 4 * MIB  # two ahead, and the one in use


@gpu
def test_padded_and_expanded_batches_are_pinned():
    padded = source([[1], [2, 3]]).bucket(len, max_tokens=6).map(lambda batch: batch[0].is_pinned())
    assert load(padded, device="cuda") == [True]
    expanded = torch.arange(3).expand(2, 3)
    assert pin({"x": expanded})["x"].is_pinned()
    assert to_device(expanded, "cuda").tolist() == [[0, 1, 2]] * 2


@gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_is_overwritten_while_a_slow_step_reads_it(layout):
    def make(n):
        return LAYOUTS[layout](), torch.full((16,), -1.0 - n)

    seen = []
    with Loader(source(range(32)).map(make), device="cuda") as loader:
        for tensor, _ in loader:
            torch.cuda._sleep(20_000_000)
            seen.append(tensor.clone())
    assert all(each.is_cuda and as_dense(each.cpu()) == as_dense(make(0)[0]) for each in seen)


@gpu
@pytest.mark.parametrize("name", ["cuda", "auto"])
def test_batches_and_functions_follow_a_later_set_device(second_gpu, name, monkeypatch):
    monkeypatch.setenv("SLURM_LOCALID", "0")
    with Loader(source([0]).map(lambda _: (torch.ones(1), torch.cuda.current_device())), device=name) as loader:
        torch.cuda.set_device(second_gpu)
        assert [(tensor.device.index, current) for tensor, current in loader] == [(second_gpu, second_gpu)]


@gpu
def test_a_batcher_follows_a_later_set_device(second_gpu):
    async def ask():
        async with Batcher(lambda x: [(x.device.index, torch.cuda.current_device())], 1, 0, device="cuda") as batcher:
            torch.cuda.set_device(second_gpu)
            return await batcher.submit(torch.ones(1))

    assert asyncio.run(ask()) == (second_gpu, second_gpu)


@gpu
def test_a_thread_local_graph_capture_survives_a_running_loader():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with Loader(source(range(64)).map(megabyte).batch(4), device="cuda") as loader:
        batches = iter(loader)
        next(batches)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            total += 1
        for _ in batches:
            graph.replay()
    assert total.item() == 15


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
def test_python_floats_reach_mps():
    batches = load(source([0.5, 1.5]).batch(2), device="mps")
    assert [(each.device.type, each.dtype, each.tolist()) for each in batches] == [("mps", torch.float32, [0.5, 1.5])]
