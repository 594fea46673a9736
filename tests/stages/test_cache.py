"""`cache()`."""

import asyncio
import ctypes
import json
import random
import shutil
import signal
import subprocess
import threading
from collections import namedtuple
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from aioloader import Loader, files, mix, read, rng, source, tokens
from tests.resume import check_resume
from tests.shards import Files, write_shards
from tests.support import Numbers, load, run_script, start_script

SCALE = 2


def entries(folder):
    return [path for path in folder.glob("*/entries/*") if not path.suffix]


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
        pipeline = source(dataset, concurrency=1).shuffle().map(slow, setup=setup).map(later).cache(tmp_path).batch(60)
        with Loader(pipeline, seed=seed) as loader:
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


@settings(max_examples=40, deadline=None, derandomize=True)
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
    for path in sorted(entries(folder)):
        if chance.random() < 0.3:
            path.unlink()
    assert load(cached, seed=3, prefetch=prefetch) == first


def test_hits_that_wait_behind_a_miss_are_delivered_without_prefetch(tmp_path):
    pipeline = source(range(40)).filter(lambda n: n % 3).shuffle(window=5).map(list, batch_size=4).cache(tmp_path)
    first = load(pipeline, seed=1, prefetch=0)
    for step in (2, 3, 5):
        for path in sorted(entries(tmp_path))[::step]:
            path.unlink()
        assert load(pipeline, seed=1, prefetch=0) == first


@pytest.mark.parametrize("steps", [["map"], ["filter", "window", "flat_map"], ["list", "map"]], ids=str)
@pytest.mark.parametrize(("size", "ordered"), [("1MB", True), (900, True), (900, False)])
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


def test_a_hit_fetches_nothing_and_origins_still_name_the_file(server, tmp_path):
    server.answer = Files(tmp_path)
    url = f"{server.url}/{write_shards(tmp_path, 'jsonl', [1, 1])}"
    with Loader(files(url).fetch(hedge=False).map(json.loads).cache(tmp_path / "cache").batch(2)) as loader:
        for _ in range(2):
            for batch in loader:
                assert batch["n"] == ["0", "1"] and loader.origins()[1].file.endswith("part-001.jsonl")
    assert len(server.requests) == 2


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
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= 109_000


def scaled(n, by=1):
    return n * by


def scaling(by):
    return lambda n: n * by


class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, n):
        return n * self.by[0]


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(1, 1))


def of_tensors(start):
    return source(torch.utils.data.TensorDataset(torch.arange(start, start + 5)))


def relabelling(labels):
    def relabel(sample):
        sample["label"] = labels[sample["name"]]

    return relabel


def using(thing):
    return lambda n: thing.by * n


class Loaded(Numbers):
    def __init__(self, rows):
        super().__init__(5)
        self.load(rows)

    def load(self, rows):
        self._rows = rows

    def row(self, index):
        return self._rows[index]

    def __getitem__(self, index):
        return self.row(index)


def nested(dataset):
    for _ in range(3):
        dataset = Subset(ConcatDataset([dataset]), range(5))
    return dataset


def normalizing(mean):
    model = torch.nn.BatchNorm1d(1).eval()
    model.running_mean.fill_(mean)
    return model


FIVE = source(range(5))
OTHERS = {
    "length": lambda k: source(range(k)).map(scaled),
    "list": lambda k: source([1, k]).map(scaled),
    "dataset": lambda k: of_tensors(k),
    "dataset's length": lambda k: source(Counting(k)),
    "chain": lambda k: FIVE.map(scaled) if k == 2 else FIVE.map(scaled).map(scaled),
    "kind": lambda k: FIVE.map(scaled) if k == 2 else FIVE.filter(scaled),
    "code": lambda k: FIVE.map((lambda n: n + 1) if k == 2 else (lambda n: n + 2)),
    "builtin": lambda k: FIVE.map(abs if k == 2 else str),
    "partial": lambda k: FIVE.map(partial(scaled, by=k)),
    "partial or none": lambda k: FIVE.map(round if k == 2 else partial(round, ndigits=1)),
    "closure": lambda k: FIVE.map(scaling(k)),
    "default": lambda k: FIVE.map(lambda n, by=k: n * by),
    "attribute": lambda k: FIVE.map(Scale([k])),
    "weights": lambda k: FIVE.map(linear(k).forward),
    "buffers": lambda k: FIVE.map(normalizing(k)),
    "table of an assignment": lambda k: FIVE.map(relabelling({"cat": k})),
    "configuration": lambda k: FIVE.map(using(SimpleNamespace(by=k))),
    "set": lambda k: FIVE.map(scaling({1, k})),
    "method of a dict": lambda k: FIVE.map({1: k}.get),
    "enum": lambda k: FIVE.map(scaling(signal.Signals(k))),
    "scalar tensor": lambda k: FIVE.map(scaling(torch.tensor(k))),
    "memoized": lambda k: FIVE.map(lru_cache(scaling(k))),
    "loaded by a method": lambda k: source(Loaded([k])),
    "one label": lambda k: source(Loaded([0] * 501 + [k] + [0] * 400)),
    "deeply nested": lambda k: source(nested(Loaded([k]))),
}


@pytest.mark.parametrize("build", OTHERS.values(), ids=OTHERS)
def test_a_folder_of_another_source_or_chain_is_refused(build, tmp_path):
    build(2).cache(tmp_path)
    build(2).shuffle().cache(tmp_path)
    with pytest.raises(ValueError, match=r"another source or other stages \(.* was .*, and is now .*check=False"):
        build(3).cache(tmp_path)


LIBRARIES = """
import sys
import datasets, pandas, pyarrow, pytest, tokenizers, transformers
from aioloader import Loader, source

def tokenizer(k):
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": k}, unk_token="a"))

def tokenizing(k):
    tokenize = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(k), pad_token="a")
    return lambda text: tokenize(text, padding="max_length", max_length=4, truncation=True)

def over(thing, use):
    return lambda text: use(thing, text)

for number, build in enumerate([
    lambda k: source(datasets.Dataset.from_dict({"n": [1, k]}).with_format("torch")),
    lambda k: source(["b"]).map(tokenizing(k)),
    lambda k: source(["b"]).map(over(tokenizer(k), lambda it, text: it.encode(text).ids)),
    lambda k: source(["b"]).map(over(pandas.DataFrame({"b": [k]}), lambda it, name: it[name].tolist())),
    lambda k: source(["b"]).map(over(pyarrow.table({"b": [k]}), lambda it, name: it[name].to_pylist())),
]):
    folder, pipeline = f"{sys.argv[1]}/{number}", build(1)
    with Loader(pipeline.cache(folder)) as loader:
        assert list(loader)
    pipeline.cache(folder), build(1).cache(folder)
    with pytest.raises(ValueError, match="another source or other stages"):
        build(2).cache(folder)
"""


@pytest.mark.slow
def test_other_tables_and_tokenizers_are_refused(tmp_path):
    assert "the cache" not in run_script(tmp_path, LIBRARIES, tmp_path).stderr


def test_a_secret_is_not_written_to_the_folder(tmp_path):
    FIVE.map(lambda n, api_key="open sesame": n).cache(tmp_path)
    assert "sesame" not in next(tmp_path.glob("*/pipeline.json")).read_text()


class RandomFlip:
    def __call__(self, n):
        return n


class ByEpoch(Counting):
    def set_epoch(self, epoch):
        self.epoch = epoch


VARYING = {
    "RandomFlip": FIVE.map(RandomFlip()),
    "random.random": FIVE.map(lambda n: random.random()),
    "random.rand": FIVE.map(lambda n: np.random.rand(n)),
    "torch.randn": FIVE.map(lambda n: torch.randn(n)),
    "the dataset's set_epoch": source(ByEpoch(5)),
}


@pytest.mark.parametrize("part", VARYING)
def test_what_should_vary_between_epochs_gets_a_warning(part, tmp_path, caplog):
    VARYING[part].cache(tmp_path, version="1")
    FIVE.map(lambda n: random.Random(n).uniform(0, np.random.default_rng(n).normal())).cache(tmp_path / "seeded")
    assert not caplog.text
    VARYING[part].cache(tmp_path)
    assert f"{part} comes before 'cache'" in caplog.text


def test_an_unchecked_folder_is_used_as_it_is(tmp_path):
    assert load(FIVE.map(scaling(2)).cache(tmp_path)) == load(FIVE.map(scaling(3)).cache(tmp_path, version="1"))


def test_indexed_files_that_have_changed_are_refused(tmp_path):
    read(rows := tmp_path / write_shards(tmp_path, "parquet", [5]), indexed=True).cache(tmp_path / "cache")
    write_shards(tmp_path, "parquet", [5], padding=9)
    with pytest.raises(ValueError, match="the source: versions was"):
        read(rows, indexed=True).cache(tmp_path / "cache")


@pytest.mark.parametrize("labels", [None, "folder"])
def test_a_local_file_that_has_changed_is_read_again(labels, tmp_path):
    (folder := tmp_path / "data" / "cat").mkdir(parents=True)
    (folder / "a.txt").write_text("kept")
    for text in ("old", "newer"):
        (folder / "b.txt").write_text(text)
        fetched = files(folder.parent, labels=labels).fetch(field=0 if labels else None)
        pipeline = fetched.cache(tmp_path / "cache")
        assert [sample[0] if labels else sample for sample in load(pipeline)] == [b"kept", text.encode()]


def test_another_global_makes_the_entries_again_and_another_path_does_not(tmp_path, monkeypatch, caplog):
    def build(root):
        return source([1]).map(lambda n: (n * SCALE, str(root))).cache(tmp_path)

    assert load(build(tmp_path / "a")) == [(2, str(tmp_path / "a"))] and not caplog.text
    assert load(build(tmp_path / "b")) == [(2, str(tmp_path / "a"))] and "made with another path" in caplog.text
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert load(build(tmp_path / "a"))[0][0] == 3 and "global SCALE was 2, and is now 3" in caplog.text


def test_counters_are_no_settings(tmp_path, caplog):
    total, by_name, listed = 0, {"calls": 0}, ["start"]

    state, seen, lock = SimpleNamespace(calls=0, listed=[0]), {-1}, threading.Lock()
    shared, each, other = ctypes.c_int(), torch.zeros(5), Counting(5)

    def counted(n):
        nonlocal total
        with lock:
            state.calls += 1
            shared.value += 1
        state.listed.append(other[n])
        seen.add(n)
        each[n] += 1
        total += 1
        by_name["calls"] += 1
        listed.append(n)
        return n

    for _ in range(2):
        assert load(FIVE.map(counted, concurrency=1).cache(tmp_path)) == list(range(5))
    assert total == 5 and not caplog.text


def draw(n):
    return int(rng().integers(1000))


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize(("on", "workers"), [("thread", 0), ("process", 0), (None, 1)])
def test_a_cached_draw_gets_one_warning(on, workers, tmp_path, caplog):
    with Loader(source(range(20)).map(draw, on=on).cache(tmp_path), workers=workers) as loader:
        assert list(loader) == list(loader)
    assert caplog.text.count("'draw' draws from rng()") == 1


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
    cut, flipped, *_ = entries(tmp_path)
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x07")
    calls.clear()
    assert load(pipeline) == first and len(calls) == 3 and 0 in calls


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
    rows = aioloader.source(range(300)).shard(rank=rank, world_size=ranks).map(features, concurrency=2).cache(folder)
    with aioloader.Loader(rows.batch(10), workers=workers, prefetch=0) as loader:
        print(sum(int(batch[:, -1].sum()) for batch in loader))
"""


def test_a_kill_loses_only_unfinished_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("KILL_AT", "200")
    with start_script(tmp_path, SCRIPT, tmp_path / "cache", 0, 1, 0) as child:
        child.communicate(timeout=90)
    assert child.returncode == -signal.SIGKILL and (kept := len(entries(tmp_path / "cache"))) >= 190
    monkeypatch.delenv("KILL_AT")
    assert run_script(tmp_path, SCRIPT, tmp_path / "cache", 0, 1, 0).stdout == "made " * (300 - kept) + "44850\n"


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


def golden(folder):
    return source(range(4)).filter(bool).flat_map(range).map(str).cache(folder)


def test_the_golden_folder_opens(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "golden/cached_stages_v1", tmp_path / "cache")
    before = sorted(entries(tmp_path / "cache"))
    with Loader(golden(tmp_path / "cache")) as loader:
        assert list(loader) == ["0", "0", "1", "0", "1", "2"] and sorted(entries(tmp_path / "cache")) == before
        assert [stage.count for stage in loader.stats().stages if stage.name in ("bool", "range", "str")] == [0, 0, 0]
