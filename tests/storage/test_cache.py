"""`cache=`, for `read` and `fetch`."""

import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import Loader, files, read, source
from aioloader.storage.cache import Cache, Lease
from aioloader.storage.store import Info
from tests.shards import Files, numbers, write_shards
from tests.support import eventually, examples, load, run_script, start_python


def cache_in(folder, size):
    return Cache(Lease(folder / "aioloader-cache-1"), size)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/entries/*"))


@pytest.mark.parametrize("kind", [{}, {"versions": False}, {"head": False}], ids=str)
@pytest.mark.parametrize("extension", ["tar", "jsonl.gz", "parquet"])
def test_a_second_epoch_downloads_no_bodies_and_a_changed_file_is_fetched_again(extension, kind, server, tmp_path):
    url = f"{server.url}/{write_shards(tmp_path, extension, [200, 200], padding=1000)}"
    served = server.answer = Files(tmp_path, **kind)
    with Loader(read(url, cache=tmp_path / "cache")) as loader:
        assert numbers(loader) == list(range(400))
        served.sent.clear()
        assert numbers(loader) == list(range(400)) and not served.sent
        write_shards(tmp_path, extension, [200, 100], padding=1000)
        assert numbers(loader) == list(range(300))
    assert {name for name, _, _ in served.sent} == {f"part-001.{extension}"}


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_fetch_caches_too(scheme, server, tmp_path):
    (tmp_path / "a").write_text("old")
    served = server.answer = Files(tmp_path)
    url, storage = (
        f"{server.url if scheme == 'http' else 's3://bucket'}/a",
        {"endpoint": server.url, "skip_signature": True},
    )
    with Loader(source([url]).fetch(cache=tmp_path / "cache", storage=storage)) as loader:
        assert list(loader) == list(loader) == [b"old"] and len(served.sent) == 1
        (tmp_path / "a").write_text("new")
        assert list(loader) == [b"new"]


def test_new_data_replaces_the_least_recently_used_and_nothing_else_is_touched(server, tmp_path):
    for name in "abcd":
        (tmp_path / name).write_text(name * 1000)
    (tmp_path / "huge").write_text("h" * 5000)
    served = server.answer = Files(tmp_path)

    def downloads(name):
        served.sent.clear()
        pipeline = files(f"{server.url}/{name}").fetch(cache=tmp_path, cache_size=3500)
        assert load(pipeline) == [(tmp_path / name).read_bytes()] and size_of(tmp_path) <= 3500
        return len(served.sent)

    assert list(map(downloads, ["a", "b", "c", "a", "d", "huge", "a", "c", "d", "b"])) == [1, 1, 1, 0, 1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("shuffled", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reader", ["fetch", pytest.param("read", marks=pytest.mark.slow)])
def test_a_cache_for_half_of_the_data_gives_half_of_the_reads(reader, shuffled, server, tmp_path):
    url = f"{server.url}/{write_shards(tmp_path, 'jsonl', [1] * 100, padding=2000)}"
    served, options = Files(tmp_path), {"cache": tmp_path / "cache", "cache_size": 50 * 4150}
    server.answer = served
    pipeline = files(url).fetch(**options) if reader == "fetch" else read(url, **options)
    downloads = []
    for seed in range(2):
        with Loader(pipeline.shuffle(window=2) if shuffled else pipeline, seed=seed) as loader:
            for _ in range(3):
                served.sent.clear()
                assert len(list(loader)) == 100 and size_of(tmp_path / "cache") <= 50 * 4150
                downloads.append(len({name for name, _, _ in served.sent}))
    assert downloads[0] == 100 and all(50 <= count <= 58 for count in downloads[1:]), downloads


def test_entries_that_nobody_reads_give_way_after_a_whole_epoch(tmp_path):
    def hits(cache, names):
        missed = [name for name in names if not cache.get(name, None)]
        for name in missed:
            cache.put(name, Info(1000, "1"), bytes(1000))
        return len(names) - len(missed)

    assert hits(cache_in(tmp_path, 4400), "abcd") == 0
    for path in tmp_path.glob("*/entries/*"):
        os.utime(path, (1, 1))
    cache = cache_in(tmp_path, 4400)
    assert [hits(cache, "ab") + hits(cache, "xy") for _ in range(4)] == [2, 2, 2, 4]
    assert hits(cache_in(tmp_path, 2200), "z") == 0 and size_of(tmp_path) <= 2200


def test_a_full_cache_still_takes_what_is_smaller_or_outdated(tmp_path):
    cache = cache_in(tmp_path, 2200)
    for name in "abc":
        cache.put(name, Info(1000, "old"), bytes(1000))
    assert not cache.get("c", None) and not cache.refuses("d", 10) and not cache.refuses("a", 2000)
    cache.put("a", Info(1000, "new"), bytes(1000))
    assert cache.get("a", None)[1].version == "new"


def test_a_stream_that_is_left_or_an_entry_that_is_cut_is_never_served(server, tmp_path):
    url, cache = f"{server.url}/{write_shards(tmp_path, 'jsonl', [2000], padding=2000)}", tmp_path / "cache"
    server.answer = Files(tmp_path)
    assert numbers(load(read(url, cache=cache).take(1), prefetch=0)) == [0] and size_of(cache) == 0
    assert numbers(load(read(url, cache=cache))) == list(range(2000))
    (entry,) = cache.glob("*/entries/*")
    entry.write_bytes(entry.read_bytes()[:-5000])
    assert numbers(load(read(url, cache=cache))) == list(range(2000))


READER = """
import sys, aioloader
pipeline = aioloader.read(sys.argv[1], cache=sys.argv[2], cache_size=int(sys.argv[3])).shuffle(window=10)
with aioloader.Loader(pipeline, seed=int(sys.argv[4])) as loader:
    print(*(sum(int(record["n"]) for record in loader) for epoch in range(3)))
"""


def test_a_kill_in_mid_write_leaves_no_bad_entry(server, tmp_path):
    url, cache = f"{server.url}/{write_shards(tmp_path, 'tar', [300], padding=2000)}", tmp_path / "cache"
    size = (tmp_path / "part-000.tar").stat().st_size
    server.answer = Files(tmp_path, fault=lambda request: size // 2 if request.number == 1 else "stall")
    with start_python("-c", READER, url, cache, size + 500, 0) as child:
        assert eventually(lambda: len(server.requests) == 2 and size_of(cache), timeout=60)
        child.kill()
    server.answer = Files(tmp_path)
    assert numbers(load(read(url, cache=cache, cache_size=size + 500))) == list(range(300))
    assert [path.suffix for path in cache.glob("*/entries/*")] == [""]


@pytest.mark.slow
def test_processes_share_a_cache_that_is_too_small(server, tmp_path):
    url, cache = f"{server.url}/{write_shards(tmp_path, 'jsonl', [50] * 20, padding=500)}", tmp_path / "cache"
    server.answer = Files(tmp_path)
    children = [start_python("-c", READER, url, cache, 600_000, seed, stderr=subprocess.STDOUT) for seed in range(3)]
    assert [child.communicate(timeout=90)[0] for child in children] == ["499500 499500 499500\n"] * 3
    assert 0 < size_of(cache) <= 600_000


SUSPENDED = """
import sys, aioloader

def suspend(event, arguments):
    if event == "fcntl.flock" or (event.startswith(("open", "os.")) and sys.argv[2] in str(arguments[:1])):
        print(event, flush=True)
        sys.stdin.readline()

sys.addaudithook(suspend)
urls = aioloader.source([sys.argv[1]])
pipeline = urls.fetch(cache=sys.argv[2]) if sys.argv[3] == "downloads" else urls.fetch().cache(sys.argv[2])
with aioloader.Loader(pipeline) as loader:
    assert list(loader) == [b"kept"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["downloads", "results"])
def test_a_job_keeps_its_entries_wherever_another_is_suspended(kind, server, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("kept")
    served, cache, stops = Files(tmp_path, versions=False), tmp_path / "cache", 0
    server.answer = served
    with start_python("-c", SUSPENDED, f"{server.url}/b", cache, kind, stdin=subprocess.PIPE) as other:
        for stops, _ in enumerate(other.stdout, 1):
            urls = source([f"{server.url}/a?{stops}"])
            pipeline = urls.fetch(cache=cache) if kind == "downloads" else urls.fetch().cache(cache)
            served.sent.clear()
            assert load(pipeline) == load(pipeline) == [b"kept"] and served.sent.count(("a", 0, 4)) == 1
            del pipeline
            print(file=other.stdin, flush=True)
        assert other.wait() == 0
    assert stops > 20


@settings(max_examples=examples(60), derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(1, 900), st.booleans()), max_size=30))
def test_writers_that_take_turns_keep_within_the_size(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("cache")
    caches = [cache_in(folder, 3000) for _ in range(3)]
    for writer, key, size, restarts in steps:
        if restarts:
            caches[writer] = cache_in(folder, 3000)
        caches[writer].put(str(key), Info(size, "1"), bytes(size))
        assert 0 < size_of(folder) <= 3000


@pytest.mark.parametrize("damage", [b"", b"short", bytes(8) + b"\xff" * 8, bytes(19)])
def test_a_damaged_count_is_made_again(damage, tmp_path):
    for name in "abcd":
        cache_in(tmp_path, 2200).put(name, Info(1000, "1"), bytes(1000))
        assert size_of(tmp_path) <= 2200 and cache_in(tmp_path, 2200).get(name, None)
        (tmp_path / "aioloader-cache-1" / "sizes").write_bytes(damage)


def test_a_full_disk_costs_one_warning_and_no_records(server, tmp_path):
    url, cache = f"{server.url}/{write_shards(tmp_path, 'jsonl', [100] * 2, padding=2000)}", tmp_path / "cache"
    server.answer = Files(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    done = run_script(tmp_path, limit + READER, url, cache, 10**9, 0)
    assert done.stdout == "19900 19900 19900\n" and done.stderr.count("not kept in the cache") == 1
    assert size_of(cache) == 0


def test_the_golden_cache_opens(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "golden" / "cache_v1", tmp_path / "cache")
    assert cache_in(tmp_path / "cache", 1000).get("fetch  http://127.0.0.1/a", None) == (b"kept", Info(4, '"v1"'))


@pytest.mark.parametrize("head", [200, 404])
def test_an_entry_belongs_to_its_headers_and_a_useless_head_is_worked_round(head, server, tmp_path):
    server.answer = lambda request: (
        request.reply(head)
        if request.command == "HEAD"
        else request.reply(body=b'{"n": %d}' % int(request.headers["N"]))
    )
    for n in "121":
        assert load(read(f"{server.url}/a.jsonl", cache=tmp_path, storage={"headers": {"N": n}})) == [{"n": int(n)}]


@pytest.mark.parametrize("reader", ["fetch", "read"])
def test_a_file_without_a_version_is_kept_for_one_run(reader, server, tmp_path):
    def pipeline():
        url, options = f"{server.url}/a.jsonl", {"cache": tmp_path / "cache"}
        return source([url]).fetch(**options).map(json.loads) if reader == "fetch" else read(url, **options)

    served = server.answer = Files(tmp_path, versions=False)
    for n in range(3):
        (tmp_path / "a.jsonl").write_text(json.dumps({"n": n}))
        run = pipeline()
        assert load(run) == load(run) == [{"n": n}] and len(served.sent) == n + 1
        assert len(list(tmp_path.glob("cache/*/entries/*"))) == 1
        del run
        gc.collect()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
@pytest.mark.parametrize("kind", ["downloads", "results"])
def test_a_folder_is_its_owners_alone_unless_it_was_made_beforehand(kind, server, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o775)
    for name, mode in (("new/cache", 0o700), ("shared", 0o775)):
        urls, folder = source(server.urls(1)), tmp_path / name
        load(urls.fetch(cache=folder) if kind == "downloads" else urls.fetch().cache(folder))
        assert folder.stat().st_mode & 0o777 == mode
