"""Files in lanes, and `shuffle(files=)`."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import Loader, StateError, read, rng, source
from tests.cases import slow_but
from tests.resume import check_resume
from tests.shards import FORMATS, Files, number, numbers, write_shards
from tests.support import load, run_script
from tests.systems import needs_rlimit

CUT = ["jsonl", "msgpack", "parquet"]


@pytest.mark.parametrize("format", slow_but([*FORMATS, "jsonl.gz"], "tar", "jsonl", "msgpack"))
def test_every_format_gives_each_record_once_and_resumes(tmp_path, format, caplog):
    records = read(tmp_path / write_shards(tmp_path, format, [60, 25, 31])).shuffle(window=3).shard(lanes=6)
    pipeline = records.map(lambda row: (number(row), int(rng().integers(10**9)))).batch(4, collate=list)
    found = [pair for batch in check_resume(lambda _: pipeline, cuts=[1, 7, 20, -2]) for pair in batch]
    assert sorted(n for n, _ in found) == list(range(116))
    assert len({draw for _, draw in found}) == 116
    assert ("cannot be cut" in caplog.text) == (format not in CUT)


@pytest.mark.parametrize("format", CUT)
def test_a_file_that_can_be_cut_is_downloaded_once(tmp_path, server, format):
    name = write_shards(tmp_path, format, [7000], padding=200)
    server.answer = Files(tmp_path)
    assert sorted(numbers(load(read(f"{server.url}/{name}").shard(lanes=7)))) == list(range(7000))
    size = (tmp_path / f"part-000.{format}").stat().st_size
    assert sum(length for _, _, length in server.answer.sent) < 1.2 * size


@given(
    st.lists(st.integers(0, 3000), min_size=1, max_size=25),
    st.integers(2, 9),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
    st.integers(0, 2),
)
def test_lines_are_cut_wherever_they_end(tmp_path_factory, lengths, lanes, newline, encoding, ends, above):
    records = [{"n": at, "text": "é" * length} for at, length in enumerate(lengths)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    path = tmp_path_factory.mktemp("lines") / "a.jsonl"
    path.write_bytes(("a title\n" * above + newline.join(lines) + newline * ends).encode(encoding))
    assert sorted(load(read(path, skip_rows=above).shard(lanes=lanes)), key=number) == records


@pytest.mark.parametrize("group", [1, 10, 33, 100])
def test_parquet_lanes_are_balanced_whatever_the_row_groups(tmp_path, group, caplog):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": range(100)}), tmp_path / "a.parquet", row_group_size=group)
    ranks = [load(read(tmp_path).shard(lanes=4, rank=rank, world_size=4, even=None)) for rank in range(4)]
    assert sorted(row["n"] for rank in ranks for row in rank) == list(range(100))
    assert all(15 <= len(rank) <= 35 for rank in ranks)
    assert ("cannot be cut" in caplog.text) == (group == 100)


def test_a_bad_line_in_a_later_part_is_named_by_its_offset(tmp_path):
    good = b'{"n": 1}\n' * 100
    (tmp_path / "a.jsonl").write_bytes(good + b"{oops}\n" + good[:90])
    with Loader(read(tmp_path, errors="skip").shard(lanes=2)) as loader:
        assert len(list(loader)) == 110
        (skip,) = loader.skipped
    assert "offset 900" in str(skip.error) and "counted from byte" in skip.sample


def test_more_files_at_once_mix_shards_that_are_sorted_by_class(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "tar", [200] * 100))

    def classes(**options):
        with Loader(records.shuffle(window=2000, **options).map(number).batch(256)) as loader:
            return sum(len(set((batch // 200).tolist())) for batch in islice(loader, 5)) / 5

    assert classes() < 20
    assert classes(files=100) > 85


def test_the_number_of_files_is_part_of_the_state(tmp_path):
    records = read(tmp_path / write_shards(tmp_path, "jsonl", [5] * 12))
    assert load(records.shuffle(window=2, files=8)) == load(records.shuffle(window=2))
    check_resume(lambda _: records.shuffle(window=2, files=11), cuts=[3, 30])
    state = Loader(records.shuffle(window=2, files=3)).state_dict()
    with pytest.raises(StateError, match="3 at a time"):
        Loader(records.shuffle(window=2)).load_state_dict(state)
    with pytest.raises(ValueError, match="read"):
        source(range(3)).shuffle(files=2)


@needs_rlimit
@pytest.mark.parametrize("where", slow_but(["local", "remote", "cached"], "local"))
def test_many_files_fit_a_small_descriptor_limit_and_the_memory(tmp_path, server, where):
    name = write_shards(tmp_path, "jsonl.gz", [60] * 100, padding=1000)
    server.answer = Files(tmp_path)
    code = """
        import json, resource, sys, aioloader
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        records = aioloader.read(sys.argv[1], cache=sys.argv[2] or None).shuffle(files=100, window=10)
        with aioloader.Loader(records, memory="8MiB") as loader:
            print(json.dumps([[int(row["n"]) for row in loader], loader.stats().peak_bytes]))
    """
    root = tmp_path if where == "local" else server.url
    done = run_script(tmp_path, code, f"{root}/{name}", "cache" * (where == "cached"))
    assert not done.stderr
    found, peak = json.loads(done.stdout)
    assert Counter(found) == Counter(range(6000))
    assert where != "local" or peak < 8 << 20
