import math
import random

import pytest

from aioloader.checks import parse_bytes
from aioloader.engine.pool import ChunkSizer, Tuner
from aioloader.executors import limits


def simulate(tuner, latency, capacity, cores_used=0.0, seconds=30.0, start=0.0):
    """The levels that a tuner goes through on a server that does `capacity` calls at once and queues the rest."""
    noise, now, levels = random.Random(0), start, []
    while now < start + seconds:
        took = latency * max(1, tuner.level / capacity) * noise.uniform(0.9, 1.1)
        now += took / tuner.level
        tuner.press()
        tuner.observe(tuner.level, 1, took, now, lambda now=now: cores_used * now)
        levels.append(tuner.level)
    return sorted(levels[len(levels) // 2 :])


@pytest.mark.parametrize("capacity", [2, 10, 100])
def test_the_tuner_settles_near_the_capacity(capacity):
    levels = simulate(Tuner(4, 256), 0.02, capacity)
    assert 0.75 * capacity <= levels[len(levels) // 2] <= 2 * capacity


def test_the_tuner_comes_down_when_the_capacity_does():
    tuner = Tuner(4, 256)
    simulate(tuner, 0.02, 100, seconds=5)
    levels = simulate(tuner, 0.02, 8, seconds=100, start=5)
    assert levels[len(levels) // 2] <= 24


def test_the_tuner_respects_its_ceiling_busy_cores_and_a_fixed_level():
    assert max(simulate(Tuner(4, 24), 0.02, 1000, seconds=5)) == 24
    assert max(simulate(Tuner(2, 24, cores=2), 0.02, 1000, cores_used=1.9)) == 2
    assert set(simulate(Tuner.at(5), 0.02, 1000)) == {5}


def test_a_function_that_is_all_interpreter_gets_one_worker():
    assert set(simulate(Tuner(4, 24), 2e-6, 1, seconds=0.2)) == {1}


@pytest.mark.parametrize(("cost", "size"), [(1e-7, 4096), (1e-5, 200), (0.1, 1)])
def test_a_chunk_is_about_two_milliseconds_of_work(cost, size):
    sizer = ChunkSizer()
    for _ in range(20):
        sizer.observe(sizer.size, sizer.size * cost)
    assert sizer.size == pytest.approx(size, abs=1)


@pytest.mark.parametrize(
    ("files", "membership", "quota"),
    [
        ({"cpu.max": "max 100000"}, "0::/", math.inf),
        ({"cpu.max": "250000 100000"}, "0::/", 2.5),
        ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, "0::/a/b", 1),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "3:cpu,cpuacct:/x", 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", math.inf),
    ],
)
def test_cpu_quota(tmp_path, files, membership, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.cpu_quota(tmp_path, tmp_path / "membership") == quota


def test_ranks_on_one_machine_share_the_ceilings(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    assert (limits.cores(), limits.thread_ceiling()) == (1, 16)
    assert limits.task_ceiling() <= 128


def test_sizes():
    assert [parse_bytes("memory", size) for size in (5, 2e3, "512MiB", "1.5 GB", "7b")] == [
        5,
        2000,
        2**29,
        15 * 10**8,
        7,
    ]
