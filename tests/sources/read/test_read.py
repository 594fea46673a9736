"""`read` on local files: formats, order, bad files and resume."""

import gzip
import io
import os
import shutil
import sysconfig
import threading
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import FetchError, FormatError, Loader, StateError, read, rng
from tests.cases import slow_but
from tests.resume import check_resume
from tests.shards import FORMATS, encode, number, numbers, rows, write_shards
from tests.support import examples, load, notes, settled, until_error

PUBLIC = Path(__file__).parents[4] / "shared" / "public"


@pytest.mark.parametrize("extension", [*FORMATS, "CSV", "tar.gz", "jsonl.zst", "csv.bz2", "JSONL.XZ", "msgpack.gz"])
def test_files_are_read_one_after_another(extension, tmp_path):
    pattern = write_shards(tmp_path, extension, [5, 700, 1, 9], padding=400)
    records = load(read(tmp_path / pattern))
    assert numbers(records) == list(range(715))
    assert records[3]["text"] in (text := rows([3], 400)[0]["text"], text.encode())


def test_the_format_can_be_given_and_an_unknown_one_is_refused(tmp_path):
    (tmp_path / "data.bin").write_bytes(gzip.compress(b'{"n": 1}\n'))
    assert load(read(tmp_path / "data.bin", format="JSONL")) == [{"n": 1}]
    with pytest.raises(ValueError, match=r"data\.bin does not tell its format: pass format="):
        read(tmp_path / "data.bin")
    with pytest.raises(ValueError, match="format='xlsx' is unknown"):
        read(tmp_path / "data.bin", format="xlsx")


def test_a_folder_is_its_data_files(tmp_path):
    write_shards(tmp_path, "tar", [2, 2])
    for name in ("README.md", "sizes.json", "_SUCCESS", "._part-000.tar"):
        (tmp_path / name).write_text("{}")
    assert numbers(load(read(tmp_path))) == numbers(load(read(tmp_path.as_uri()))) == [0, 1, 2, 3]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "msgpack"])
def test_columns_and_types(format, tmp_path):
    pattern = tmp_path / write_shards(tmp_path, format, [3])
    assert load(read(pattern, columns=["n"], types={"n": int})) == [{"n": 0}, {"n": 1}, {"n": 2}]
    with pytest.raises(FormatError, match="'m'"):
        load(read(pattern, columns=["m"]))
    with pytest.raises(FormatError, match="'text'"):
        load(read(pattern, types={"text": int}))


@pytest.mark.parametrize(
    "options",
    [{"columns": []}, {"types": {"a": "int"}}, {"delimiter": ";;"}, {"encoding": "x"}, {"storage": {"header": {}}}],
)
def test_a_bad_option_is_refused_at_the_call(options, tmp_path):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        read(tmp_path / write_shards(tmp_path, "csv", [1]), **options)


def test_shuffled_files_take_turns_in_an_order_that_memory_has_no_part_in(tmp_path):
    pipeline = read(tmp_path / write_shards(tmp_path, "jsonl", [60] * 12, padding=3000)).shuffle(window=1).map(number)
    with Loader(pipeline) as loader:
        first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(720)) and first != second
    assert len({n // 60 for n in first[:8]}) == 8 and [n + 1 for n in first[:8]] == first[8:16]
    assert load(pipeline, memory=1) == load(pipeline, prefetch=0) == first


def test_a_record_has_the_same_draws_in_any_order_and_an_error_names_it(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "tar", [4, 4]))
    drawn = records.map(lambda record: (number(record), rng().random()))
    assert sorted(load(drawn.shuffle())) == load(drawn) and len({draw for _, draw in load(drawn)}) == 8
    _, error = until_error(Loader(records.map(lambda record: 1 / (number(record) - 6))))
    assert f"record 2 of {tmp_path / 'part-001.tar'} (6)" in notes(error)


@pytest.mark.parametrize("extension", slow_but([*FORMATS, "tar.gz", "csv.zst"], "csv", "parquet", "tar.gz"))
def test_read_resumes_at_every_cut(extension, tmp_path):
    pattern = tmp_path / write_shards(tmp_path, extension, [4, 1, 7], padding=40_000)
    assert check_resume(lambda c: read(pattern).map(number, concurrency=c)) == list(range(12))


@pytest.mark.slow
@settings(max_examples=examples(33))
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.booleans(), st.integers(1, 7), st.integers(0, 99))
def test_any_interleaved_files_with_bad_records_resume(tmp_path_factory, counts, ordered, window, cut):
    test_interleaved_files_with_bad_records_resume(tmp_path_factory.mktemp("shards"), counts, ordered, window, cut)


@pytest.mark.parametrize(("counts", "ordered", "window", "cut"), [([5, 0, 9, 1], True, 1, 2), ([9] * 9, False, 4, 7)])
def test_interleaved_files_with_bad_records_resume(tmp_path, counts, ordered, window, cut):
    folder = tmp_path / "shards"
    pattern = folder / write_shards(folder, "jsonl", counts)
    for path in folder.iterdir():
        path.write_text(path.read_text().replace('3", "text"', '3" "text"'))
    (folder / "part-000.jsonl").write_bytes(gzip.compress((folder / "part-000.jsonl").read_bytes() + b"{")[:-4])

    def build(concurrency):
        records = read(pattern, errors="skip").shuffle(window=window if window > 1 else None)
        return records.map(number, concurrency=concurrency).batch(3, collate=list)

    whole = check_resume(build, ordered=ordered, cuts=[cut], epochs=1, max_skipped=None)
    assert sorted(n for batch in whole for n in batch) == [n for n in range(sum(counts)) if n % 10 != 3]


def test_a_state_fits_a_copy_of_the_files_but_not_other_files(tmp_path):
    write_shards(tmp_path / "a", "jsonl", [5, 5])
    with Loader(read(tmp_path / "a")) as loader:
        next(iter(loader))
        state = loader.state_dict()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)

    def resumed():
        with Loader(read(tmp_path / "b", errors="skip")) as loader:
            loader.load_state_dict(state)
            return numbers(loader)

    assert resumed() == list(range(1, 10))
    write_shards(tmp_path / "b", "jsonl", [6, 5])
    with pytest.raises(StateError, match=r"part-000\.jsonl has changed since the state was saved"):
        resumed()
    (tmp_path / "b" / "part-001.jsonl").rename(tmp_path / "b" / "part-002.jsonl")
    with pytest.raises(StateError, match="file list"):
        resumed()


@pytest.mark.parametrize("extension", ["tar", "msgpack", "mpk", "jsonl.gz", "csv.gz", "parquet"])
def test_a_truncated_file_raises_after_its_good_records_or_is_skipped(extension, tmp_path):
    pattern = tmp_path / write_shards(tmp_path, extension, [40, 40, 40], padding=300)
    bad = tmp_path / f"part-001.{extension}"
    bad.write_bytes(bad.read_bytes()[: bad.stat().st_size // 2 + 7])
    found, error = until_error(Loader(read(pattern)))
    assert type(error) is FormatError and error.file == str(bad) and (error.offset or error.line)
    assert numbers(found) == list(range(len(found))) and (40 if extension == "parquet" else 55) <= len(found) < 80
    with Loader(read(pattern, errors="skip")) as loader:
        assert numbers(loader) == [*range(len(found)), *range(80, 120)]
        assert loader.stats().skips == 1 and str(bad) in str(loader.skipped[0].error)


@pytest.mark.parametrize("extension", [*FORMATS, "tar.gz"])
def test_an_error_page_is_called_what_it_is(extension, tmp_path):
    (tmp_path / f"a.{extension}").write_text("<!DOCTYPE html>\n<html><body>Not found</body></html>\n")
    with pytest.raises(FormatError, match="HTML"):
        load(read(tmp_path))


def test_a_missing_file_of_a_range_raises_in_its_place_or_is_skipped(tmp_path):
    pattern = tmp_path / write_shards(tmp_path, "csv", [2, 2, 2])
    (tmp_path / "part-001.csv").unlink()
    found, error = until_error(Loader(read(pattern)))
    assert numbers(found) == [0, 1] and isinstance(error, FetchError) and "part-001.csv" in str(error)
    assert numbers(load(read(pattern, errors="skip"))) == [0, 1, 4, 5]


def test_a_corrupt_row_group_is_skipped_alone(tmp_path):
    data = bytearray(encode("parquet", rows(range(9), 50), tmp_path))
    start = pyarrow.parquet.read_metadata(io.BytesIO(data)).row_group(1).column(0).dictionary_page_offset
    data[start : start + 20] = b"\xff" * 20
    (tmp_path / "a.parquet").write_bytes(data)
    with pytest.raises(FormatError, match=f"offset {start}: row group 1"):
        load(read(tmp_path))
    assert check_resume(lambda _: read(tmp_path, errors="skip").map(number)) == [0, 1, 2, 6, 7, 8]


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public test files are absent")
def test_the_public_parquet_files():
    paths = sorted(PUBLIC.glob("parquet-testing/*.parquet"))
    assert len(paths) == 6
    for path in paths:
        expected = repr(pyarrow.parquet.read_table(path).to_pylist())  # as text, because NaN equals nothing
        assert repr(load(read(path))) == repr(load(read(path, indexed=True))) == expected


def peak_while_reading(pipeline):
    tracemalloc.start()
    try:
        with Loader(pipeline.map(number), memory="8MiB") as loader:
            batches = iter(loader)
            next(batches)
            settled(lambda: tracemalloc.get_traced_memory()[1] // 2**20)
            count = 1 + sum(1 for _ in batches)
        return count, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("window", "held"), [(1, 0), (None, 32)])
def test_memory_is_level_over_a_hundred_shards(tmp_path, window, held):
    (tmp_path / "0.tar").write_bytes(encode("tar", rows(range(100), 5000), tmp_path))
    for at in range(1, 100):
        os.link(tmp_path / "0.tar", tmp_path / f"{at}.tar")
    count, peak = peak_while_reading(read(tmp_path).shuffle(window=window))
    # A free-threaded interpreter allocates about 1 MiB of its own for each thread, and frees later.
    assert count == 10_000 and peak / 2**20 < held + (40 if sysconfig.get_config_var("Py_GIL_DISABLED") else 24)


@pytest.mark.slow
def test_memory_follows_the_row_group_and_not_the_file(tmp_path):
    table = pyarrow.Table.from_pylist(rows(range(8000), 5000))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    del table
    allocated = pyarrow.system_memory_pool().bytes_allocated
    with Loader(read(tmp_path), memory="8MiB") as loader:
        assert 0 < max(allocated() for _ in loader) < 4 * 2**20
    count, peak = peak_while_reading(read(tmp_path))
    assert count == 8000 and peak < 24 * 2**20 < (tmp_path / "a.parquet").stat().st_size / 2


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes among its files")
def test_a_stuck_file_is_named(tmp_path, caplog):
    os.mkfifo(tmp_path / "a.jsonl")
    warned = threading.Event()
    caplog.handler.addFilter(lambda record: warned.set() or True)
    writer = threading.Thread(target=lambda: warned.wait(20) and (tmp_path / "a.jsonl").write_text('{"n": 1}'))
    writer.start()
    assert load(read(tmp_path / "a.jsonl"), stall_warning=0.2) == [{"n": 1}]
    writer.join()
    assert "no progress" in caplog.text and "a.jsonl" in caplog.text


def test_a_folder_gives_one_format_and_none_of_its_bookkeeping(tmp_path):
    for folder in ("year=1", "_temporary/0", "_delta_log"):
        write_shards(tmp_path / folder, "jsonl", [2])
    assert numbers(load(read(tmp_path))) == [0, 1]
    (tmp_path / "more.json").write_text('{"n": 7}')
    assert numbers(load(read(tmp_path, format="jsonl"))) == [7, 0, 1]
    write_shards(tmp_path, "csv", [1])
    with pytest.raises(ValueError, match="mixes formats"):
        read(tmp_path)
    with pytest.raises(FetchError, match=r"no files match .*year=2"):
        read(tmp_path / "year={1..2}/*.jsonl")


def test_a_local_file_that_is_rewritten_at_the_same_size_is_never_spliced(tmp_path):
    path = tmp_path / "part-000.jsonl"
    write_shards(tmp_path, "jsonl", [3000], padding=500)
    with Loader(read(path), prefetch=0) as loader:
        records = iter(loader)
        next(records)
        state = loader.state_dict()
        path.write_bytes(path.read_bytes().replace(b"a", b"b"))
        found, error = until_error(records)
        assert "changed while" in str(error) and found == rows(range(1, len(found) + 1), 500)
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="has changed"):
            list(loader)


@pytest.mark.parametrize("memory", slow_but(["256MB", "2MB"], "256MB"))
def test_tiny_files_among_large_empty_and_missing_ones_keep_their_order_and_resume(tmp_path, memory, monkeypatch):
    monkeypatch.setattr("aioloader.sources.read.reader._QUICK_DISK", 60)
    counts = [3000 if at % 70 == 40 else at % 3 for at in range(200)]
    pattern = tmp_path / write_shards(tmp_path, "jsonl", counts, padding=50)
    (tmp_path / "part-150.jsonl").unlink()
    pipeline = read(pattern, errors="skip").map(number).batch(500, collate=list)
    found = check_resume(lambda _: pipeline, cuts=[1, 7], epochs=1, memory=memory)
    assert [n for batch in found for n in batch] == list(range(sum(counts)))
