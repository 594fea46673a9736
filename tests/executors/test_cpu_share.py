"""How much of the machine's CPUs a loader takes."""

import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from aioloader import Batcher, source
from aioloader.executors import limits
from tests.support import PATIENCE, load


@pytest.fixture
def six_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(sys.platform != "linux", reason="thread ids differ from psutil's elsewhere")
def test_operators_in_a_function_start_no_threads(six_torch_threads):
    together = threading.Barrier(4, timeout=PATIENCE)

    def started_by_operators(_):
        together.wait()
        before = thread_ids()
        together.wait()
        matrix = torch.ones(512, 512)
        assert (matrix.exp() @ matrix).sum() > 0
        return thread_ids() - before - {thread.native_id for thread in threading.enumerate()}

    assert load(source(range(4)).map(started_by_operators, concurrency=4)) == [set()] * 4


def test_the_programs_own_threads_keep_their_setting(six_torch_threads):
    assert load(source([0]).map(lambda _: torch.get_num_threads())) == [1]
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 6


async def test_a_batchers_model_keeps_all_threads(six_torch_threads):
    def model(in_collate):
        return [(in_collate, torch.get_num_threads())]

    async with Batcher(model, 1, 0, collate=lambda _: torch.get_num_threads()) as batcher:
        assert await batcher.submit(0) == (1, 6)


@pytest.mark.parametrize(
    ("variables", "affinity", "quota", "expected"),
    [
        ({}, 12, math.inf, 12),
        ({"SLURM_NTASKS_PER_NODE": "8"}, 12, math.inf, 12),
        ({"SLURM_NTASKS_PER_NODE": "8"}, 96, math.inf, 12),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_CPUS_ON_NODE": "16"}, 16, math.inf, 4),
        ({"LOCAL_WORLD_SIZE": "4"}, 96, 7.5, 2),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "0"}, 96, math.inf, 24),
        ({"WORLD_SIZE": "32", "LOCAL_RANK": "1", "GPUs": 8}, 96, math.inf, 12),
        ({"WORLD_SIZE": "32", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "GPUs": 8}, 96, math.inf, 48),
    ],
    ids=[
        "alone",
        "bound by srun",
        "not bound",
        "part of a node",
        "quota",
        "Lightning",
        "Lightning on 4 nodes",
        "torchrun",
    ],
)
def test_a_ranks_cores_on_a_machine_with_96(monkeypatch, variables, affinity, quota, expected):
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_ON_NODE", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: variables.get("GPUs", 0))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    assert limits.cores() == expected
