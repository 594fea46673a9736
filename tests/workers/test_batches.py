"""`workers=` changes where a pipeline runs, and nothing that the consumer sees."""

import gc
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, Server, connect, files, read, source
from aioloader.process import worker
from tests.faulty import Images, global_draws
from tests.lanes import Run, build, pipelines
from tests.resume import samples_in, through_json
from tests.shards import Files, number, write_shards
from tests.support import Numbers, Stream, examples, load

pytestmark = pytest.mark.usefixtures("warm_workers")
FEW = settings(max_examples=examples(6))


def resumed_on(counts, pipeline, steps, **options):
    """One epoch, `steps` items at each number of workers, and the rest at the last. Also each state on the way."""
    found, states = [], []
    for at, workers in enumerate(counts):
        with Loader(pipeline, workers=workers, seed=3, max_skipped=None, **options) as loader:
            if states:
                loader.load_state_dict(states[-1])
            loader.set_epoch(0)
            found += islice(loader, steps if at < len(counts) - 1 else None)
            states.append(through_json(loader))
    return found, states


@FEW
@given(pipelines, st.sampled_from([{}, {"lanes": 4}]), st.permutations([0, 1, 3]), st.integers(1, 6))
def test_a_random_pipeline_gives_the_same_batches_and_states_on_any_workers(pipeline, shard, counts, steps):
    made = build(*pipeline, **shard)
    assert resumed_on(counts, made, steps) == resumed_on([0, 0, 0], made, steps)


@FEW
@given(
    pipelines,
    st.lists(st.tuples(st.sampled_from([1, 2]), st.integers(1, 3), st.integers(0, 3)), min_size=2, max_size=2),
)
def test_the_global_sequence_survives_changes_of_both_workers_and_world_size(pipeline, links):
    run = Run(*pipeline, lanes=4)
    for link in links:
        run.go(*link)
    run.finish(1, workers=2)


SPLITS = {
    "batches": lambda data: source(data).shuffle(),
    "lanes": lambda data: source(data).shuffle().shard(lanes=3),
    "coordinator": lambda data: source(data).shuffle(window=7),
}


@pytest.mark.parametrize("split", ["batches", "lanes", pytest.param("coordinator", marks=pytest.mark.slow)])
def test_functions_have_the_global_draws_of_a_process_and_workers_last_across_epochs(split):
    def pipeline(**options):
        return (
            SPLITS[split](range(40)).map(lambda n: (os.getpid(), n, global_draws()), **options).batch(3, collate=list)
        )

    def without_pids(batches):
        return [[sample[1:] for sample in batch] for batch in batches]

    with Loader(pipeline(on="process")) as expected, Loader(pipeline(), workers=3) as loader:
        epochs = [list(loader) for _ in range(3)]
        assert list(map(without_pids, epochs)) == [without_pids(expected) for _ in range(3)]
    pids = {sample[0] for epoch in epochs for batch in epoch for sample in batch}
    assert os.getpid() not in pids and (len(pids) <= 3 if split == "coordinator" else len(pids) == 3)


@pytest.mark.parametrize(
    "split",
    ["batches", pytest.param("lanes", marks=pytest.mark.slow), pytest.param("coordinator", marks=pytest.mark.slow)],
)
def test_unordered_gives_each_sample_once_across_resumes(split):
    pipeline = SPLITS[split](Numbers(100)).batch(3, collate=list)
    assert samples_in(resumed_on([3, 0, 2], pipeline, 5, ordered=False)[0]) == samples_in(range(100))


@pytest.mark.parametrize("even", [pytest.param("pad", marks=pytest.mark.slow), "drop"])
def test_ranks_without_lanes_are_evened_and_change_their_world_size(even):
    def pipeline(rank, world):
        return source(Numbers(47)).shuffle().shard(rank=rank, world_size=world, even=even).batch(4, drop_last=True)

    def run(workers):
        state, found = {}, []
        for rank in range(2):
            with Loader(pipeline(rank, 2), workers=workers * rank) as loader:
                found += [batch.tolist() for batch in loader]
                found += [loader.stats().padded, loader.stats().dropped]
                found += [batch.tolist() for batch in islice(loader, 2)]
                state |= loader.state_dict()
        with Loader(pipeline(1, 3), workers=workers) as loader:
            loader.load_state_dict(state)
            return found + [batch.tolist() for _ in range(2) for batch in loader]

    assert run(2) == run(0)


async def test_async_for_with_remote_files_a_device_and_no_read_ahead(tmp_path, server):
    name = write_shards(tmp_path, "tar", [20] * 4)
    server.answer = Files(tmp_path)
    pipelines = [
        read(f"{server.url}/{name}").shard(lanes=4).map(number).batch(5),
        files(f"{server.url}/{name}").fetch().map(len).batch(1),
    ]
    for pipeline in pipelines:
        async with Loader(pipeline, workers=2, device="cpu", prefetch=0) as loader:
            assert [batch.tolist() async for batch in loader] == [batch.tolist() for batch in load(pipeline)]


def test_indexed_files_are_read_in_workers(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "msgpack", [20, 9]), indexed=True).shuffle().map(number)
    assert load(records, workers=2) == load(records)


def test_large_batches_are_the_consumers_own_and_outlive_the_workers():
    with Loader(source(Images(200)).batch(4), workers=2, memory="32MiB") as loader:
        kept = [batch for at, batch in enumerate(loader) if at % 10 == 0]
        assert loader.stats().peak_bytes <= 32 << 20
    gc.collect()
    assert len(kept) == 5 and all(torch.equal(images[:, 2, -1, -1].long(), labels) for images, labels in kept)


class Growing(Numbers):
    def set_epoch(self, epoch):
        self.offset = 100 * epoch

    def __getitem__(self, index):
        return self.offset + index


def test_workers_are_told_the_epoch_and_start_again_for_a_new_length():
    data = Growing(3)
    with Loader(source(data), workers=2) as loader:
        assert (list(loader), list(loader)) == ([0, 1, 2], [100, 101, 102])
        data.length = 4
        assert list(loader) == [200, 201, 202, 203]


def test_a_setup_is_entered_once_in_each_worker_and_left(tmp_path):
    @contextmanager
    def resource():
        yield os.getpid()
        (tmp_path / str(os.getpid())).touch()

    with Loader(source(range(8)).map(lambda n, pid: pid, setup=resource), workers=2) as loader:
        pids = {*loader, *loader}
    assert {int(path.name) for path in tmp_path.iterdir()} == pids and len(pids) == 2


def test_threads_that_are_asked_for_run_side_by_side_in_a_worker():
    @contextmanager
    def barrier(made=[]):  # noqa: B006
        made.append(threading.Barrier(3))
        yield made[0]

    met = source(range(6)).map(lambda n, barrier: barrier.wait(20), setup=barrier, on="thread", concurrency=3)
    assert sorted(load(met.take(3), workers=1)) == [0, 1, 2]


@pytest.mark.parametrize("split", ["batches", "coordinator"])
def test_stats_skips_and_the_timeline_come_from_the_workers(split, tmp_path):
    def half(n):
        return n // (n != 5 or split == "batches")

    errors = "raise" if split == "batches" else "skip"
    with Loader(source(range(20)).map(half, errors=errors).batch(4), workers=2) as loader:
        with loader.trace(tmp_path / "trace.json"):
            assert len(list(loader)) == 5
        stats = loader.stats()
    assert (stats["half"].count, stats["batch"].count, stats.batches) == (20, 5, 5)
    skips = [(skip.index, skip.stage, type(skip.error)) for skip in loader.skipped]
    assert skips == [(5, "half", ZeroDivisionError)] * (errors == "skip") and stats.skips == len(skips)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["args"]["items"] for event in events if event["name"] == "half") == 20


def test_too_many_skips_end_the_epoch():
    with pytest.raises(LoaderError, match="all 40 samples were skipped"):
        load(source(range(40)).shard(lanes=8).map(lambda n: n // 0, errors="skip"), workers=2)


def test_a_workers_warning_is_logged_here_once(tmp_path, caplog):
    records = read(tmp_path / write_shards(tmp_path, "tar", [20])).shard(lanes=2)
    assert len(load(records, workers=2)) == 20
    assert ["cannot be cut" in record.message for record in caplog.records] == [True]


def test_a_server_runs_its_pipeline_in_workers():
    pipeline = source(range(12)).map(lambda n: (n, os.getpid())).batch(3)
    with Server(pipeline, port=0, workers=2) as server:
        batches = load(connect(server.address))
    assert torch.cat([numbers for numbers, _ in batches]).tolist() == list(range(12))
    assert len({pid for _, pids in batches for pid in pids.tolist()} - {os.getpid()}) == 2


def test_bad_use_fails_when_the_loader_is_made():
    async def waits(n):
        return n

    lock = threading.Lock()
    with ThreadPoolExecutor(1) as executor:
        for pipeline, kind, words in [
            (source(iter([1])), ValueError, "live source.*workers=0"),
            (source(Stream(1), live=True), ValueError, "live source"),
            (source([1]).map(waits, on="caller"), ValueError, "'waits' has on='caller'.*leave on= out"),
            (source([1]).map(str, on=executor), ValueError, "executor of its own"),
            (source([1]).map(lambda n: lock.locked()), LoaderError, "the variable lock.*setup="),
            (connect("tcp://127.0.0.1:1"), ValueError, "workers= to the Server"),
        ]:
            with pytest.raises(kind, match=words):
                Loader(pipeline, workers=1)
    with pytest.raises(ValueError, match="live source"):
        Server(source(iter([1])), workers=1)
    for workers in (-1, "many", 1.5):
        with pytest.raises((TypeError, ValueError), match="workers"):
            Loader(source([1]), workers=workers)


def test_a_result_that_cannot_be_sent_back_is_an_error_in_its_place():
    with Loader(source(range(5)).map(lambda n: threading.Lock() if n == 3 else n), workers=1) as loader:
        batches = iter(loader)
        assert list(islice(batches, 3)) == [0, 1, 2]
        with pytest.raises(LoaderError, match=r"lock.*back from a worker"):
            next(batches)


@pytest.mark.parametrize(("cores", "ranks", "count"), [(16, "1", 15), (16, "4", 3), (2, "2", 1), (200, "1", 32)])
def test_auto_is_this_ranks_cores_less_one(monkeypatch, cores, ranks, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr("aioloader.executors.limits.cpu_quota", lambda: 1000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    with Loader(source([1]), workers="auto") as loader:
        assert loader._plan.stages[-1].count == count


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_workers_that_are_new_interpreters_give_the_same_batches(split, monkeypatch):
    monkeypatch.setattr(worker, "USES_FORK_SERVER", False)
    table = np.arange(1 << 20)
    pipeline = SPLITS[split](range(40)).map(lambda n: np.full(1 << 14, table[n])).batch(3)
    assert [each.tolist() for each in load(pipeline, workers=2)] == [each.tolist() for each in load(pipeline)]


def meet(folder, count, sample):
    """It returns only once `count` processes have been in it."""
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(folder)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    if sample % 100 == 99:
        raise ValueError("one in a hundred")
    return sample


@pytest.mark.parametrize(("lanes", "workers"), [(None, 2), pytest.param(2, 4, marks=pytest.mark.slow)])
def test_every_worker_calls_the_function_when_samples_may_be_skipped(tmp_path, lanes, workers):
    samples = source(range(400)).shard(lanes=lanes).map(partial(meet, tmp_path, workers), errors="skip")
    with Loader(samples.batch(8), workers=workers) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == [n for n in range(400) if n % 100 != 99]
    assert len(os.listdir(tmp_path)) == workers


LATE = {
    "random": lambda: random.random(),
    "gauss": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.randn(),
    "torch": lambda: torch.rand(1).item(),
    "the seed": lambda: torch.initial_seed(),
}


@pytest.mark.parametrize("draw", LATE)
def test_a_quick_function_that_draws_only_late_is_seeded_and_sees_its_sample_unchanged(draw):
    def change(sample, first):
        sample["visits"] += 1
        value = LATE[draw]() if sample["n"] in (first, 9000, 9001) else None
        return sample["visits"], value

    def results(first):
        samples = source([{"n": n, "visits": 0} for n in range(10_000)])
        with Loader(samples.map(partial(change, first=first)).batch(500, collate=list), workers=1) as loader:
            return [result for batch in loader for result in batch][1:]

    late = results(None)
    assert late == results(0) and {visits for visits, _ in late} == {1} and late[8999] != late[9000]
