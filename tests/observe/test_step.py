"""What the loader takes from the step, and the advice about workers and lanes."""

import time
from itertools import islice

import pytest
import torch

from aioloader import Loader, source
from aioloader.observe.meters import Meters, StepMeter, WorkerLayout
from aioloader.observe.stats import diagnose
from tests.systems import needs_linux


@pytest.mark.parametrize(
    ("process_cpu", "loader_cpu", "lost"),
    [(1.1, 0.4, 0.3), (0.6, 0.1, 0.1), (1.9, 0.9, 0), (0.9, 0.8, 0)],
    ids=["it waited for the GIL", "it also waited for a GPU", "it ran beside the loader", "it slept"],
)
def test_a_step_loses_no_more_than_it_stood_still_and_the_loader_ran(process_cpu, loader_cpu, lost):
    meter = StepMeter()
    meter.add(1.0, process_cpu, loader_cpu)
    assert (meter.seconds, meter.lost) == (1.0, pytest.approx(lost))


def hold_the_gil(sample):
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    return sample


@needs_linux
@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize("workers", [0, 1])
def test_workers_are_advised_when_threads_take_from_a_real_step(workers):
    tensor = torch.zeros(1)
    with Loader(source(range(100)).map(hold_the_gil).batch(1), workers=workers) as loader:
        for _ in islice(loader, 15 if workers else None):
            end = time.thread_time() + 0.04
            while time.thread_time() < end:
                tensor.add_(1)
            if 'workers="auto"' in (stats := loader.stats()).advice and stats.step_lost > 0.1 * stats.step_time:
                break
    assert (stats.step_lost > 0.1 * stats.step_time) == ('workers="auto"' in stats.advice) == (not workers)


@pytest.mark.parametrize(
    ("layout", "cause", "words"),
    [
        (WorkerLayout(4, 1, "coordinator"), "lanes", "Add shard(lanes=)"),
        (WorkerLayout(4, 2, "lanes"), "lanes", "4 busy workers have only 2 lanes"),
        (WorkerLayout(4, 4, "lanes"), "workers", "Raise workers="),
    ],
)
def test_busy_workers_are_told_what_would_help(layout, cause, words):
    meters = Meters()
    meters.stage(0, "read", "read").record(100, 9.0)
    meters.workers, meters.worker_cpu, meters.consumer_wait, meters.batches = layout, 9.5, 8.0, 10
    found = diagnose(meters, 10.0)
    assert found[0] == cause and words in found[1]
