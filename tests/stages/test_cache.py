"""`cache()`."""

import asyncio
import gc
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from collections import namedtuple
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, LoaderError, dumps, files, mix, read, rng, source, tokens
from tests.resume import check_resume
from tests.shards import Files, write_shards
from tests.support import Numbers, examples, load, run_script, start_python, start_script

GOLDEN = Path(__file__).parent.parent / "golden"
FIVE = source(range(5))


def stored(folder):
    return sorted(folder.glob("*/entries/*"))


def entries(folder):
    """The file, the start and the length of each, from the tables of the packs."""
    found = []
    for path in stored(folder):
        table = path.read_bytes()[: 32 * int(path.suffixes[-2][1:])]
        found += [(path, start, length) for _, _, length, start, _ in struct.iter_unpack("<QQQII", table) if length]
    return found


def overwrite(path, start, data):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


def damage(entry):
    overwrite(*entry[:2], b"\xff")


class Counting:
    def __init__(self, length):
        self.length, self.reads = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return {"x": torch.full((2,), index), "n": index}


def test_a_hit_runs_no_dataset_function_or_setup_in_any_order(tmp_path):
    calls, dataset = [], Counting(60)

    def setup():
        calls.append("setup")
        return nullcontext()

    def slow(sample, _):
        calls.append(sample["n"])
        return sample

    async def later(sample):
        calls.append("async")
        return sample["n"], sample["x"].numpy()

    def epochs(seed):
        pipeline = source(dataset, concurrency=1).shuffle().map(slow, setup=setup).map(later)
        with Loader(pipeline.cache(tmp_path, version="1").batch(60), seed=seed) as loader:
            return [batch for _ in range(2) for batch in loader]

    batches = epochs(0)
    assert dataset.reads == calls.count("async") == 60
    before = len(calls)
    batches += epochs(1)
    assert dataset.reads == 60 and len(calls) == before
    assert len({tuple(n.tolist()) for n, _ in batches}) == 4
    assert all(torch.equal(x[:, 1], n) and sorted(n.tolist()) == list(range(60)) for n, x in batches)


STEPS = {
    "map": lambda p, note: p.map(lambda n: note(n) + 1),
    "list": lambda p, note: p.map(lambda some: [note(n) * 2 for n in some], batch_size=4),
    "serial": lambda p, note: p.map(lambda n: note(n) + 2, concurrency=1),
    "filter": lambda p, note: p.filter(lambda n: note(n) % 3),
    "flat_map": lambda p, note: p.flat_map(lambda n: range(n, n + note(n) % 4)),
    "window": lambda p, note: p.shuffle(window=5),
    "repeat": lambda p, note: p.repeat(2),
}


@settings(max_examples=examples(40), deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=4), st.randoms(use_true_random=False), st.sampled_from([0, 2]))
def test_batches_are_the_same_with_no_some_or_all_entries(tmp_path_factory, steps, chance, prefetch):
    folder, calls = tmp_path_factory.mktemp("cache"), []
    pipeline = source(range(24)).shuffle().map(abs)
    for step in steps:
        pipeline = STEPS[step](pipeline, lambda n: calls.append(n) or n)
    cached = pipeline.cache(folder).map(lambda n: (n, int(rng().integers(1000)))).batch(5, collate=list)
    first = load(cached, seed=3)
    assert [n for batch in first for n, _ in batch] == load(pipeline, seed=3)
    calls.clear()
    assert load(cached, seed=3) == first and not calls
    for entry in entries(folder):
        if chance.random() < 0.3:
            damage(entry)
    assert load(cached, seed=3, prefetch=prefetch) == first


def test_hits_that_wait_behind_a_miss_are_delivered_without_prefetch(tmp_path):
    pipeline = source(range(40)).filter(lambda n: n % 3).shuffle(window=5).map(list, batch_size=4).cache(tmp_path)
    first = load(pipeline, seed=1, prefetch=0)
    for step in (2, 3, 5):
        for entry in entries(tmp_path)[::step]:
            damage(entry)
        assert load(pipeline, seed=1, prefetch=0) == first


@pytest.mark.parametrize(
    "steps",
    [
        ["filter", "window", "flat_map"],
        pytest.param(["map"], marks=pytest.mark.slow),
        pytest.param(["list", "map"], marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("size", "ordered"), [(900, True), (900, False), pytest.param("1MB", True, marks=pytest.mark.slow)]
)
def test_it_resumes(tmp_path, steps, size, ordered):
    def build(concurrency):
        pipeline = source(Numbers(16), concurrency=concurrency).shuffle()
        for step in steps:
            pipeline = STEPS[step](pipeline, abs)
        return pipeline.cache(tmp_path, size=size).batch(3, collate=list)

    check_resume(build, ordered=ordered, cuts=range(4))


def test_a_stream_in_another_order_gets_each_samples_own_result(tmp_path):
    calls = []

    def in_any_order(epoch):
        yield from (Path(str(n)) for n in np.random.default_rng(epoch).permutation(30))

    pipeline = source(in_any_order).map(lambda path: calls.append(path) or int(path.name)).cache(tmp_path)
    with Loader(pipeline) as loader:
        for epoch in range(3):
            assert list(loader) == np.random.default_rng(epoch).permutation(30).tolist()
    assert len(calls) == 30


@pytest.mark.parametrize("kind", ["streamed", "indexed", "tokens", "mix", "split", "twice"])
def test_every_kind_of_source(kind, tmp_path):
    calls = []
    rows = tmp_path / write_shards(tmp_path, "parquet", [10, 10])
    np.arange(40, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    start = {
        "streamed": lambda: read(rows).shard(lanes=2),
        "indexed": lambda: read(rows, indexed=True).shuffle(),
        "tokens": lambda: tokens(tmp_path / "ids.bin", 2, dtype="uint16"),
        "mix": lambda: mix([source(range(10)), source(range(10, 20))], [1, 1], until="last"),
        "split": lambda: source(lambda epoch: iter(range(20))),
        "twice": lambda: source(Numbers(20)).cache(tmp_path / "first"),
    }[kind]()
    cached = start.map(lambda sample: calls.append(1) or str(sample)).cache(tmp_path / "cache")
    parts = cached.split([0.5, 0.5]) if kind == "split" else [cached]
    for _ in range(2):
        assert sorted(text for part in parts for text in load(part)) == sorted(map(str, load(start)))
    assert len(calls) == 20


def test_a_hit_downloads_nothing_and_origins_still_name_the_file(server, tmp_path):
    server.answer = Files(tmp_path)
    url = f"{server.url}/{write_shards(tmp_path, 'jsonl', [1, 1])}"
    with Loader(files(url).fetch(hedge=False).map(json.loads).cache(tmp_path / "cache").batch(2)) as loader:
        for _ in range(2):
            for batch in loader:
                assert batch["n"] == ["0", "1"] and loader.origins()[1].file.endswith("part-001.jsonl")
    assert len(server.answer.sent) == 2


def test_a_partly_kept_async_stage_keeps_to_its_concurrency(tmp_path):
    running = [0, 0]

    async def one_at_a_time(n):
        running[0] += 1
        running[1] = max(running)
        await asyncio.sleep(0)
        running[0] -= 1
        return n

    with Loader(source(range(60)).shuffle().map(one_at_a_time, concurrency=1).cache(tmp_path, size=2500)) as loader:
        assert sorted(loader) == sorted(loader) == list(range(60)) and running == [0, 1]


def test_room_for_half_of_the_data_gives_half_of_the_hits(tmp_path):
    calls, made = [], []
    pipeline = source(range(200)).shuffle().map(lambda n: calls.append(n) or bytes(1000)).cache(tmp_path, size=109_000)
    for seed in range(2):
        with Loader(pipeline, seed=seed) as loader:
            for _ in range(3):
                calls.clear()
                assert len(list(loader)) == 200
                made.append(len(calls))
    assert made[0] == 200 and all(98 <= count <= 112 for count in made[1:]), made
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= 109_000


def test_two_calls_that_share_a_folder_never_serve_each_other(tmp_path):
    calls, labels = [], [0] * 5
    train, valid = (FIVE.map(lambda n, by=by: calls.append(n) or n * by).cache(tmp_path) for by in (2, 3))
    for _ in range(2):
        assert (load(train), load(valid)) == ([0, 2, 4, 6, 8], [0, 3, 6, 9, 12]) and len(calls) == 10
    for labels[1] in range(3):
        assert load(FIVE.map(labels.__getitem__).cache(tmp_path)) == labels


def test_a_full_folder_gives_up_no_entry_of_another_live_call(tmp_path):
    calls = []
    first, second = (FIVE.map(lambda n: calls.append(n) or bytes(1000)).cache(tmp_path, size=5600) for _ in range(2))
    assert load(first) == load(second) == load(first) and len(calls) == 10
    del first
    gc.collect()
    assert load(second) == load(second) and len(calls) == 15


def test_a_version_keeps_entries_until_it_changes(tmp_path):
    def results(by, version):
        return load(source([1]).map(lambda n: n * by).cache(tmp_path, version=version))

    assert [results(2, "a"), results(3, None), results(3, "a"), results(3, "b")] == [[2], [3], [2], [3]]
    with pytest.raises(TypeError, match="version must be"):
        results(2, "")


def test_one_version_tells_datasets_of_other_lengths_and_other_chains_apart(tmp_path):
    pairs = source(Numbers(6)).split([0.5, 0.5], key=int)
    for pipeline in (source(Numbers(4)), source(Counting(5)), *pairs, FIVE.flat_map(range), FIVE.filter(bool)):
        assert dumps(load(pipeline.cache(tmp_path, version="1"))) == dumps(load(pipeline))


NAMING = {
    "itself": lambda names: source(names).fetch(),
    "a tuple": lambda names: source([(0, name) for name in names]).fetch(field=1).map(lambda pair: pair[1]),
    "a dict": lambda names: source([{"a": name} for name in names]).fetch(field="a").map(lambda row: row["a"]),
    "a second fetch": lambda names: (
        source([[names[0], name] for name in names]).fetch(field=0).fetch(field=1).map(lambda pair: pair[1])
    ),
    "a function": lambda names: source(Numbers(2)).map(names.__getitem__).fetch(),
    "children": lambda names: source([0]).flat_map(lambda _: names).fetch().flat_map(lambda body: body.split()),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("naming", NAMING.values(), ids=NAMING)
def test_an_entry_is_made_again_when_its_fetched_file_has_changed(naming, remote, server, tmp_path):
    calls, server.answer = [], Files(tmp_path)
    names = [f"{server.url if remote else tmp_path}/{name}" for name in "ab"]
    (tmp_path / "a").write_text("same")

    def run():
        made = naming(names).filter(lambda body: calls.append(body) or body != b"bad")
        return load(made.cache(tmp_path / "cache", version="1"))

    for time, text in enumerate([b"old", b"bad", b"new"]):
        (tmp_path / "b").write_bytes(text)
        os.utime(tmp_path / "b", (time, time))
        expected = [b"same"] if text == b"bad" else [b"same", text]
        assert run() == expected
        calls.clear()
        assert run() == expected and not calls
    (tmp_path / "b").unlink()
    with pytest.raises(LoaderError, match=r"404|No such file"):
        run()


def test_a_file_that_a_function_opens_counts_if_the_sample_is_its_path(tmp_path):
    for text in ("old", "newer"):
        (tmp_path / "a.txt").write_text(text)
        pipeline = files(tmp_path / "*.txt").map(lambda path: Path(path).read_text())
        assert load(pipeline.cache(tmp_path / "cache", version="1")) == [text]


@pytest.mark.parametrize("kind", ["read", "remote read", "tokens"])
def test_records_by_index_are_made_again_when_their_file_has_changed(kind, server, tmp_path):
    server.answer, calls = Files(tmp_path), []

    def write(name, middle):
        """Of one size, and with the same ends."""
        numbers = np.array([0] * 5000 + [middle] + [0] * 4999, np.uint16)
        (tmp_path / name).unlink(missing_ok=True)
        if kind == "tokens":
            numbers.tofile(tmp_path / name)
        else:
            pq.write_table(pa.table({"input_ids": [numbers.tobytes()]}), tmp_path / name, compression="none")
        os.utime(tmp_path / name, (middle, middle))

    def run():
        names = [f"{server.url if kind == 'remote read' else tmp_path}/{name}" for name in "ab"]
        rows = (
            tokens(names, 10_000, dtype="uint16") if kind == "tokens" else read(names, format="parquet", indexed=True)
        )
        largest = rows.map(lambda row: calls.append(1) or int(max(row["input_ids"])))
        return load(largest.cache(tmp_path / "cache", version="1"))

    write("a", 1)
    for middle in (2, 3):
        write("b", middle)
        assert run() == run() == [1, middle] and len(calls) == middle


@pytest.mark.parametrize(("how", "downloads"), [("signed", 1), ("signed by a function", 2), ("no version", 2)])
def test_no_secret_is_stored_and_what_cannot_be_checked_lasts_one_run(how, downloads, server, tmp_path):
    (tmp_path / "a").write_text("data")
    server.answer = Files(tmp_path, versions=how != "no version")
    url = f"http://me:sesame@127.0.0.1:{server.port}/a?key=sesame"
    urls = source([0]).map(lambda _, url=url: url) if "function" in how else source([url])
    for _ in range(2):
        pipeline = urls.fetch(storage={"headers": {"X-Key": "sesame"}}).cache(tmp_path / "cache", version="sesame")
        assert load(pipeline) == load(pipeline) == [b"data"]
    assert len(server.answer.sent) == downloads
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file())


class ByEpoch(Counting):
    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_dataset_that_is_told_the_epoch_is_refused(tmp_path):
    with pytest.raises(ValueError, match="set_epoch"):
        source(ByEpoch(5)).cache(tmp_path)


def draw(n):
    return ["drawn", int(rng().integers(1000))] if n == 7 else ["fixed"]


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize(
    ("kind", "on", "workers"),
    [
        ("map", "thread", 0),
        ("flat_map", None, 0),
        pytest.param("map", "process", 0, marks=pytest.mark.slow),
        pytest.param("map", None, 1, marks=pytest.mark.slow),
    ],
)
def test_a_cached_draw_raises_and_is_never_written(kind, on, workers, tmp_path):
    pipeline = getattr(source(range(20)), kind)(draw, on=on, errors="skip").cache(tmp_path, version="1")
    with pytest.raises(LoaderError, match=r"'draw' draws random numbers.*after cache\(\)"):
        load(pipeline, workers=workers)
    assert not any(b"drawn" in path.read_bytes() for path in stored(tmp_path))


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, _):
        return f"drawn {self.generator.random()}"


@pytest.mark.parametrize(
    ("on", "workers"),
    [
        (None, 0),
        pytest.param("thread", 0, marks=pytest.mark.slow),
        pytest.param("process", 0, marks=pytest.mark.slow),
        (None, 1),
    ],
)
@pytest.mark.parametrize("draws", [lambda _: f"drawn {np.random.rand()}", Jitter()], ids=["global", "its own"])
def test_a_cached_draw_from_any_generator_raises(draws, on, workers, tmp_path, warm_workers):
    with pytest.raises(LoaderError, match="draws random numbers"):
        load(source(range(20)).map(draws, on=on).cache(tmp_path, version="1"), workers=workers)
    assert not any(b"drawn" in path.read_bytes() for path in stored(tmp_path))


def test_what_cannot_be_kept_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(ValueError, match=r"'batch' puts together.*map\(fn, batch_size=\)"):
        FIVE.batch(2).map(abs).cache(tmp_path)
    with pytest.raises(ValueError, match="none comes before it"):
        FIVE.cache(tmp_path)
    with pytest.raises(TypeError, match="must be a local folder"):
        FIVE.map(abs).cache("s3://bucket/cache")
    with pytest.raises(TypeError, match="cannot encode a value of type set"):
        load(FIVE.map(lambda n: {n}).cache(tmp_path))


def test_a_miss_gives_the_types_of_a_hit_and_later_changes_reach_no_entry(tmp_path):
    def doubled(pair):
        pair[0][:] *= 2
        return type(pair), pair[0].tolist()

    pipeline = source([1]).map(lambda n: namedtuple("Pair", "x y")(np.array([n]), n)).cache(tmp_path).map(doubled)
    assert load(pipeline) == load(pipeline) == [(tuple, [2])]


def test_a_skip_is_tried_again_and_a_damaged_entry_is_made_again(tmp_path):
    calls = []
    pipeline = FIVE.map(lambda n: calls.append(n) or [12 // n] * 50, errors="skip").cache(tmp_path)
    first = load(pipeline)
    (path, start, length), *_ = found = entries(tmp_path)
    overwrite(path, start + length - 1, b"\x07")
    os.truncate(path, sum(found[-1][1:]) - 1)
    calls.clear()
    assert load(pipeline) == first and len(calls) == 3 and 0 in calls


@settings(max_examples=examples(25), deadline=None, derandomize=True)
@given(st.floats(0, 1), st.binary(max_size=80), st.booleans())
def test_no_damage_to_a_pack_gives_a_wrong_result_or_lasts(tmp_path_factory, where, noise, in_table):
    folder, calls = tmp_path_factory.mktemp("cache"), []
    pipeline = source(range(8)).map(lambda n: calls.append(n) or np.full(40, n)).cache(folder, version="1")
    first = dumps(load(pipeline))
    path, start, length = entries(folder)[-1]
    at = int(where * 8 * 32 if in_table else start + length - where * 3000)
    overwrite(path, at, noise) if noise else os.truncate(path, at)
    assert dumps(load(pipeline)) == first
    calls.clear()
    assert dumps(load(pipeline)) == first and not calls


def test_many_entries_take_few_files(tmp_path):
    calls = []
    pipeline = source(range(1500)).shuffle().map(lambda n: calls.append(n) or -n).cache(tmp_path)
    for seed in range(2):
        assert sorted(load(pipeline, seed=seed)) == list(range(-1499, 1))
    assert len(calls) == 1500 and len(stored(tmp_path)) < 10


def test_arrays_of_every_layout_come_back_writable_and_hold_little_but_their_own_memory(tmp_path):
    sample = {
        "large": np.arange(5000.0),
        "odd": [np.arange(3, dtype=np.uint8), np.zeros((0, 2)), np.array(1j), np.zeros(2, "i2,f8"), np.float32(2)],
        "tensors": (torch.arange(6).view(2, 3).T, torch.tensor(1, dtype=torch.bfloat16), torch.zeros(0), b"data"),
    }
    pipeline = source([0]).map(lambda _: sample).cache(tmp_path)
    for _ in range(3):
        (found,) = load(pipeline)
        assert dumps(found) == dumps(sample) and all(each.flags.aligned for each in found["odd"])
        assert found["odd"][0].base.nbytes == 3
        found["large"][:] = found["tensors"][0][:] = 0


def test_the_memory_of_a_hit_is_reused_only_once_nothing_views_it(tmp_path):
    pipeline = source(range(60)).map(lambda n: torch.full((40_000,), n)).cache(tmp_path)
    with Loader(pipeline.map(lambda row: row[5:].numpy()), prefetch=0) as loader:
        held = [row for _ in range(3) for row in loader if row[0] % 2]
    assert [np.unique(row).tolist() for row in held] == [[n] for n in range(1, 60, 2)] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs the count of bytes read")
def test_a_hit_reads_only_its_own_entry(tmp_path):
    def cached(numbers):
        return source(numbers).map(lambda n: bytes([n]) * 200_000).cache(tmp_path, version="1")

    load(cached(iter(range(30))))
    before = psutil.Process().io_counters().read_chars
    assert load(cached(iter([7]))) == [b"\7" * 200_000]
    assert 200_000 < psutil.Process().io_counters().read_chars - before < 300_000


def test_what_is_made_again_beside_a_skipped_child_is_not_stored_again(tmp_path):
    pipeline = source([3]).flat_map(range).map(lambda n: 2 // n, errors="skip").cache(tmp_path)
    assert load(pipeline) == load(pipeline) == [2, 1] and len(entries(tmp_path)) == 3


def test_a_full_cache_replaces_the_entries_of_changed_files(tmp_path):
    calls, names = [], [str(tmp_path / str(n)) for n in range(100)]
    rows = source([{"a": name} for name in names]).fetch(field="a").map(lambda row: calls.append(1) or row["a"])
    pipeline = rows.cache(tmp_path / "cache", version="1", size=125_000)
    for time, text in enumerate([b"a" * 1000, b"b" * 1000]):
        for name in names:
            Path(name).write_bytes(text)
            os.utime(name, (time, time))
        for _ in range(3):
            calls.clear()
            assert load(pipeline) == [text] * 100
        assert len(calls) < 10


def test_a_full_cache_gives_way_to_a_new_version(tmp_path):
    calls = []
    for version in "12":
        pipeline = source(range(90)).map(lambda n: calls.append(n) or bytes(1000))
        for _ in range(2):
            load(pipeline.cache(tmp_path, version=version, size=110_000))
        for path in stored(tmp_path):
            os.utime(path, (0, 0))
    assert len(calls) == 180 and sum(path.stat().st_size for path in stored(tmp_path)) <= 110_000


SCRIPT = """
import os, signal, sys
import numpy as np
import aioloader

def features(n):
    if n == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    os.write(1, b"made ")
    return np.full(int(os.environ.get("LENGTH", 1000)), n)

if __name__ == "__main__":
    folder, rank, ranks, workers = sys.argv[1], *map(int, sys.argv[2:])
    rows = aioloader.source(range(300)).shard(rank=rank, world_size=ranks).map(features, concurrency=2)
    rows = rows.cache(folder, version=os.environ.get("VERSION", "1") or None)
    with aioloader.Loader(rows.batch(10), workers=workers, prefetch=0) as loader:
        print(sum(int(batch[:, -1].sum()) for batch in loader))
"""


KILLED = """
import os, signal, sys, threading
import numpy as np
import aioloader

def features(n):
    return np.full(1 + n % 7 * 400, n)

def fill(seed, lines=-1):  # It is killed after that many lines of writing.
    def count(frame, event, _):
        nonlocal lines
        if (lines := lines - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    def enter(frame, event, _):
        ours = frame.f_code.co_filename.endswith(("packs.py", os.path.join("storage", "cache.py")))
        return count if ours and (frame.f_code.co_name == "put" or frame.f_back.f_trace) else None

    threading.settrace(enter)
    rows = aioloader.source(range(400)).shuffle().map(features).cache(sys.argv[1], version="1", size=sys.argv[2])
    with aioloader.Loader(rows, seed=seed) as loader:
        assert all(np.array_equal(row, features(row[0])) for row in loader)
        return loader.stats()["features"].count

for turn in range(0, 36, 3):
    for seed in range(turn, turn + 3):
        if not os.fork():
            fill(seed, 20 + 29 * seed)
            os._exit(0)
    assert [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(3)] == [-signal.SIGKILL] * 3
print(fill(0), fill(1))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("size", [10**9, 10**6])
def test_writers_that_are_killed_at_any_line_leave_a_good_cache(size, tmp_path):
    made, again = map(int, run_script(tmp_path, KILLED, tmp_path / "cache", f"{size}B").stdout.split())
    assert made < 360 and (again == 0 if size == 10**9 else 250 < again < 370)
    assert sum(path.stat().st_size for path in stored(tmp_path / "cache")) <= size


def test_a_kill_loses_only_unfinished_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("KILL_AT", "200")
    with start_script(tmp_path, SCRIPT, tmp_path / "cache", 0, 1, 0) as child:
        child.communicate(timeout=90)
    assert child.returncode == -signal.SIGKILL and (kept := len(entries(tmp_path / "cache"))) >= 190
    monkeypatch.delenv("KILL_AT")
    assert run_script(tmp_path, SCRIPT, tmp_path / "cache", 0, 1, 0).stdout == "made " * (300 - kept) + "44850\n"


@pytest.mark.slow
def test_entries_of_ended_runs_are_removed_and_those_of_live_ones_stay(tmp_path, monkeypatch):
    calls, folder = [], tmp_path / "cache"
    live = FIVE.map(lambda n: calls.append(n) or n).cache(folder)
    load(live)
    monkeypatch.setenv("VERSION", "")
    monkeypatch.setenv("KILL_AT", "200")
    with start_script(tmp_path, SCRIPT, folder, 0, 1, 0) as child:
        child.communicate(timeout=90)
    assert child.returncode == -signal.SIGKILL and len(entries(folder)) > 190
    monkeypatch.delenv("KILL_AT")
    assert run_script(tmp_path, SCRIPT, folder, 0, 1, 0).stdout == "made " * 300 + "44850\n"
    assert len(entries(folder)) == 5 and load(live) == list(range(5)) and len(calls) == 5


def noted(file, n):
    with open(file, "a") as calls:
        calls.write(".")
    return n


@pytest.mark.usefixtures("warm_workers")
def test_workers_share_a_runs_entries_with_later_loaders(tmp_path):
    pipeline = (
        source(range(40)).shuffle().map(partial(noted, tmp_path / "calls")).cache(tmp_path).batch(4, collate=list)
    )
    for seed, workers in enumerate((2, 0)):
        with Loader(pipeline, workers=workers, seed=seed) as loader:
            assert sorted(n for _ in range(2) for batch in loader for n in batch) == sorted([*range(40)] * 2)
    assert len((tmp_path / "calls").read_text()) == 40


RANKS = """
import json, sys, torch, torch.distributed as dist
from aioloader import Loader, source

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

class Scaled:
    def __init__(self, by):
        self.by = torch.tensor(by)
    def __len__(self):
        return 20
    def __getitem__(self, n):
        return n, int(self.by)

def share(by):
    return source(Scaled(by)).shuffle().shard().map(lambda pair: pair, name="made").cache(f"{folder}/cache")

pipelines = {by: share(by) for by in ((2, 3), (3, 2))[rank]} | {10 + rank: share(10 + rank)}
made = []
for by in sorted(pipelines):
    with Loader(pipelines[by]) as loader:
        for epoch in range(3):
            assert {found for _, found in loader} == {by}
            dist.barrier()
        made.append(loader.stats()["made"].count)
print(json.dumps(made))
dist.destroy_process_group()
"""


def test_ranks_share_the_entries_of_equal_pipelines_in_whatever_order_they_build_them(tmp_path):
    ranks = [start_python("-c", RANKS, tmp_path, rank) for rank in range(2)]
    made = [json.loads(child.communicate(timeout=90)[0]) for child in ranks]
    assert [counts[:2] for counts in made] == [[10, 10]] * 2 and all(counts[2] > 10 for counts in made)
    assert not stored(tmp_path / "cache")


@pytest.mark.slow
def test_ranks_fill_one_folder_for_any_other_world(tmp_path):
    ranks = []
    for rank in range(3):
        (own := tmp_path / str(rank)).mkdir()
        ranks.append(start_script(own, SCRIPT, tmp_path / "cache", rank, 3, 0, stderr=subprocess.STDOUT))
    assert sum(int(child.communicate(timeout=90)[0].replace("made ", "")) for child in ranks) == 44850
    assert run_script(tmp_path, SCRIPT, tmp_path / "cache", 0, 1, 2).stdout == "44850\n"


def test_a_full_disk_costs_one_warning_and_no_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("LENGTH", "20000")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    done = run_script(tmp_path, limit + SCRIPT, tmp_path / "cache", 0, 1, 0)
    assert done.stdout == "made " * 300 + "44850\n" and done.stderr.count("not kept in the cache") == 1
    assert not list(tmp_path.glob("cache/*/entries/*"))


def golden(folder, version):
    return source(range(4)).filter(bool).flat_map(range).map(str).cache(folder, version=version)


def calls_made(pipeline, expected):
    with Loader(pipeline) as loader:
        assert list(loader) == expected
        return sum(stage.count for stage in loader.stats().stages if stage.name in ("bool", "range", "str", "fetch"))


@pytest.mark.parametrize("name", ["cached_stages_v1", "cached_stages_v2", "cached_stages_v3"])
def test_the_golden_folders_open(name, tmp_path):
    folder = shutil.copytree(GOLDEN / name, tmp_path / "cache")
    before = {path: path.read_bytes() for path in stored(folder)}
    if name.endswith("v1"):
        with pytest.raises(ValueError, match=r"earlier aioloader.*version="):
            golden(folder, None)
    made = [calls_made(golden(folder, version), list("001012")) for version in ("1", "2", None, "1")]
    assert [bool(count) for count in made] == [False, True, True, False]
    assert {path: path.read_bytes() for path in before} == before


def test_the_golden_arrays_open(tmp_path):
    folder = shutil.copytree(GOLDEN / "cached_stages_v3", tmp_path / "cache")
    found = load(source([3]).map(str).cache(folder, version="arrays"))
    assert dumps(found) == dumps([(np.arange(3, dtype="<i2"), torch.ones(3))])


def test_adoption_removes_stored_arguments_and_sees_later_changes_of_local_files(tmp_path, monkeypatch):
    """Written by source([{"path": "a.txt"}]).fetch(field="path").map(lambda row, login="me:sesame": row)."""
    folder = shutil.copytree(GOLDEN / "cached_fetch_v1", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("old")
    description = folder / "aioloader-cache-1/pipeline.json"
    assert "sesame" in description.read_text()
    pipeline = source([{"path": "a.txt"}]).fetch(field="path").map(dict).cache(folder, version="1")
    assert calls_made(pipeline, [{"path": b"old"}]) == 0 and "sesame" not in description.read_text()
    Path("a.txt").write_text("new")
    os.utime("a.txt", (description.stat().st_mtime + 1,) * 2)
    assert [calls_made(pipeline, [{"path": b"new"}]) for _ in range(2)] == [1, 0]
