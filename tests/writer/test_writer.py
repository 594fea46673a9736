import datetime
import decimal
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import webdataset

from aioloader import Loader, LoaderError, StateError, Writer, decode, source
from aioloader.formats.base import Options
from aioloader.formats.records import MsgpackParser
from aioloader.formats.tar import TarParser
from aioloader.writer import parquet
from aioloader.writer.folder import CommitRecord
from tests.support import run_script
from tests.systems import needs_fork

GOLDEN = {version: Path(__file__).parent.parent / f"golden/commit_v{version}.msgpack" for version in (1, 2, 3)}
GOLDEN_JOURNAL = CommitRecord(3, 20, b"\x81\xa1n\x07", [2], [[0, 1]], b"twelve bytes", tag="0123456789abcdef-")
FORMATS = ["msgpack", "tar", "parquet", "jsonl"]


def shards(folder):
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def records_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    parser = (TarParser if path.suffix == ".tar" else MsgpackParser)(path.name, Options())
    return [decode(record) for record in parser.feed(path.read_bytes()) + parser.finish()]


def ids(folder):
    return [record["id"] for path in shards(folder) for record in records_in(path)]


def write(writer, numbers):
    for number in numbers:
        writer.write({"id": number})


@pytest.mark.parametrize("kind", FORMATS)
def test_shards_appear_as_they_complete_and_a_later_writer_appends_only_on_request(kind, tmp_path):
    folder = tmp_path / "new/folder"
    with Writer(folder / f"out-{{:02d}}.{kind}", max_records=2) as writer:
        assert writer.state is None
        write(writer, range(3))
        assert ids(folder) == [0, 1]
    with pytest.raises(FileExistsError, match=rf"out-00\.{kind} exists already.*append=True"):
        Writer(folder / f"out-{{:02d}}.{kind}")
    with Writer(folder / f"out-{{:02d}}.{kind}", append=True) as writer:
        assert writer.state is None
        write(writer, [3])
    assert ids(folder) == [0, 1, 2, 3]
    assert [path.stem for path in shards(folder)] == ["out-00", "out-01", "out-02"]
    with pytest.raises(ValueError, match="closed"):
        write(writer, [4])


@pytest.mark.parametrize("kind", ["msgpack", "tar", "jsonl"])
def test_only_a_single_record_makes_a_shard_larger_than_max_bytes(kind, tmp_path):
    with Writer(tmp_path / f"{{:02d}}.{kind}", max_bytes="8KiB") as writer:
        for number in range(30):
            writer.write({"id": number, "txt": "x" * (9000 if number == 7 else 1000)})
    assert ids(tmp_path) == list(range(30)) and len(shards(tmp_path)) <= 16
    assert [len(records_in(path)) for path in shards(tmp_path) if path.stat().st_size > 8192] == [1]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_record_that_cannot_be_encoded_changes_nothing(kind, tmp_path):
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        write(writer, [0])
        with pytest.raises(TypeError, match="object"):
            writer.write({"id": 9, "json": object()})
        with pytest.raises(TypeError, match="object"):
            writer.commit(object())
        write(writer, [1])
    assert ids(tmp_path) == [0, 1]


@pytest.mark.parametrize("kind", FORMATS)
def test_an_exception_drops_what_follows_the_commit(kind, tmp_path):
    pattern = tmp_path / f"{{}}.{kind}"
    with pytest.raises(KeyError), Writer(pattern, max_records=2) as writer:
        write(writer, [0])
        writer.commit({"n": 1})
        write(writer, range(1, 6))
        raise KeyError
    assert ids(tmp_path) == [0] and not list(tmp_path.glob(".*.part"))
    with Writer(pattern) as writer:
        assert writer.state == {"n": 1}
        write(writer, [1])
    assert [path.stem for path in shards(tmp_path)] == ["0", "1"]


def test_loose_shards_are_replaced_only_by_a_writer_that_resumes(tmp_path):
    for name, resumes, expected in [("a", True, [0, 1, 2]), ("b", False, [0, 1, 0, 1, 2])]:
        pattern = tmp_path / name / "{}.jsonl"
        with pytest.raises(KeyError), Writer(pattern, max_records=2) as writer:
            write(writer, range(3))
            raise KeyError
        with Writer(pattern) as onlooker:
            assert onlooker.state is None
        assert ids(pattern.parent) == [0, 1]
        with pytest.raises(FileExistsError, match="append=True"), Writer(pattern) as writer:
            write(writer, range(3))
        with Writer(pattern, append=not resumes) as writer:
            assert not resumes or writer.state is None
            write(writer, range(3))
        assert ids(pattern.parent) == expected


def job(pattern, stop=11):
    with Writer(pattern, max_records=2) as writer:
        for number in range(writer.state or 0, stop):
            write(writer, [number])
            if number % 4 == 3:
                writer.commit(number + 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_records_closed_after_the_last_commit_are_not_written_again(kind, tmp_path):
    for stop in (6, 6, 7, 11, 11):
        job(tmp_path / f"{{:02d}}.{kind}", stop)
        assert ids(tmp_path) == list(range(stop))


@pytest.mark.parametrize("commits", [False, True])
def test_a_rerun_that_makes_other_records_publishes_them_only_on_request(tmp_path, commits):
    def rerun(**options):
        with Writer(tmp_path / "{}.jsonl", max_records=1, **options) as writer:
            write(writer, [writer.state + 100])
            if commits:
                writer.commit(5)

    job(tmp_path / "{}.jsonl", 5)
    with pytest.raises(StateError, match=r"makes other ones.*append=True"):
        rerun()
    assert ids(tmp_path) == [0, 1, 2, 3, 4]
    rerun(append=True)
    assert ids(tmp_path) == [0, 1, 2, 3, 4, 104]


@pytest.mark.parametrize("act", [lambda writer: write(writer, [0]), lambda writer: writer.commit(0)])
def test_a_rerun_that_does_not_look_at_the_commit_is_refused(tmp_path, act):
    job(tmp_path / "{}.jsonl", 4)
    with pytest.raises(FileExistsError, match=r"writer\.state.*append=True"):
        act(Writer(tmp_path / "{}.jsonl"))
    with Writer(tmp_path / "{}.jsonl") as writer:
        assert writer.state == 4 and ids(tmp_path) == [0, 1, 2, 3]


def test_a_finished_job_does_not_go_on_to_the_next_epoch(tmp_path):
    def infer(stop=None, epoch=None, **options):
        with Writer(tmp_path / "{}.jsonl", **options) as writer, Loader(source(range(4))) as loader:
            if writer.state is not None:
                loader.load_state_dict(writer.state["loader"])
            if epoch is not None:
                loader.set_epoch(epoch)
            write(writer, itertools.islice(loader, stop))
            writer.commit({"loader": loader.state_dict()})

    infer(stop=2)
    infer()
    infer(epoch=0)
    with pytest.raises(FileExistsError, match=r"end of its loader's epoch.*append=True"):
        infer()
    assert ids(tmp_path) == [0, 1, 2, 3]
    infer(append=True)
    assert ids(tmp_path) == [0, 1, 2, 3] * 2


def test_a_commit_whose_shards_are_gone_is_not_resumed(tmp_path):
    job(tmp_path / "{}.jsonl", 4)
    for shard in shards(tmp_path):
        shard.unlink()
    with pytest.raises(StateError, match=r"are gone.*append=True"):
        Writer(tmp_path / "{}.jsonl")
    with Writer(tmp_path / "{}.jsonl", append=True) as writer:
        assert writer.state == 4


def test_a_stop_between_any_two_changes_on_disk_resumes_exactly(tmp_path, monkeypatch):
    """A copy of the folder is what a kill at that moment would leave."""
    numbers = itertools.count()

    def moments(folder):
        copies = []

        def copying(change):
            def call(*arguments, **options):
                copies.append(shutil.copytree(folder, tmp_path / str(next(numbers))))
                return change(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, copying(getattr(os, name)))
            job(folder / "{:02d}.msgpack")
        assert ids(folder) == list(range(11))
        return copies

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    first = moments(tmp_path / "start")
    assert len(first) > 10
    for folder in first:
        for again in moments(folder):
            job(again / "{:02d}.msgpack")
            assert ids(again) == list(range(11))
            assert [int(path.stem) for path in shards(again)] == list(range(6))


def test_a_full_disk_ends_the_writer_and_publishes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with Writer(tmp_path / "{}.msgpack") as writer, monkeypatch.context() as patch:
        write(writer, [0])
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            writer.commit(1)
    assert writer.state is None and not shards(tmp_path)


KILLED = """
import os, random, signal, sys, time
import aioloader

def infer(pattern, started):
    pipeline = aioloader.source(range(600)).shuffle().map(lambda n: {"id": n}).batch(8, collate=list)
    with aioloader.Writer(pattern, max_records=10) as writer, aioloader.Loader(pipeline) as loader:
        if writer.state is not None:
            loader.load_state_dict(writer.state)
        for step, batch in enumerate(loader):
            if step == 0:
                os.write(started, b".")
            time.sleep(0.002)
            for record in batch:
                writer.write(record)
            if step % 3 == 2:
                writer.commit(loader.state_dict())

draws, kills = random.Random(0), 0
for pattern in sys.argv[1:]:
    for attempt in range(13):
        waiting, started = os.pipe()
        if not (child := os.fork()):
            infer(pattern, started)
            os._exit(0)
        os.close(started)
        os.read(waiting, 1)
        os.close(waiting)
        if attempt < 12:
            time.sleep(draws.uniform(0, 0.06))
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        kills += status != 0
print(kills)
"""


@needs_fork
@pytest.mark.slow
def test_batch_inference_killed_at_random_moments_writes_each_result_once(tmp_path):
    done = run_script(tmp_path, KILLED, *(tmp_path / kind / f"{{:04d}}.{kind}" for kind in FORMATS))
    assert done.returncode == 0 and int(done.stdout) >= 8, done.stderr
    for kind in FORMATS:
        assert sorted(ids(tmp_path / kind)) == list(range(600))


def test_one_pattern_has_one_writer_and_patterns_share_a_folder(tmp_path):
    with Writer(tmp_path / "a-{}.jsonl") as first, Writer(tmp_path / "b-{}.jsonl") as second:
        write(first, [0])
        with pytest.raises(LoaderError, match="another Writer"):
            Writer(tmp_path / "a-{0:d}.jsonl")
        Writer(tmp_path / "c-{}.jsonl").close()
        write(second, [1])
    assert ids(tmp_path) == [0, 1]


def test_a_file_that_is_there_already_is_never_overwritten(tmp_path):
    (tmp_path / "3.jsonl").write_text('{"id": 0}')
    with pytest.raises(FileExistsError, match=r"3\.jsonl exists"):
        Writer(tmp_path / "{}.jsonl")
    with Writer(tmp_path / "{}.jsonl", append=True) as writer:
        (tmp_path / "4.jsonl").write_text('{"id": 1}')
        write(writer, [2])
    assert ids(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize(
    ("pattern", "word"),
    [("http://127.0.0.1/{}.tar", "local path"), ("s3://{}.tar", "file name"), ("{}.csv", "writes .msgpack")]
    + [(each, "one place") for each in ("out.tar", "{}-{}.tar", "{}/a.tar", "{rank}.tar", "{000..9}.tar", "{.tar")],
)
def test_a_bad_pattern_is_explained(pattern, word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=word):
        Writer(pattern)
    assert not os.listdir()


@pytest.mark.parametrize("version", GOLDEN)
def test_the_golden_commit_record_is_read_and_written(tmp_path, version):
    assert GOLDEN_JOURNAL.encode() == GOLDEN[3].read_bytes()
    shutil.copy(GOLDEN[version], tmp_path / ".0.jsonl.commit")
    (tmp_path / f".0.jsonl.{GOLDEN_JOURNAL.tag * (version > 2)}0.part").write_text('{"id": 7}')
    with Writer(tmp_path / "{}.jsonl") as writer:
        assert writer.state == {"n": 7} and records_in(tmp_path / "2.jsonl") == [{"id": 7}]


@pytest.mark.parametrize(("old", "new", "word"), [(b"version\3", b"version\4", "upgrade"), (b"tw", b"TW", "damaged")])
def test_a_commit_record_that_cannot_be_trusted_is_an_error(old, new, word, tmp_path):
    (tmp_path / ".0.jsonl.commit").write_bytes(GOLDEN[3].read_bytes().replace(old, new))
    with pytest.raises(StateError, match=word):
        Writer(tmp_path / "{}.jsonl")


def test_tar_fields_are_the_inverse_of_decode_and_webdataset_reads_them(tmp_path):
    pixels = torch.arange(24, dtype=torch.uint8).view(3, 2, 4)
    plain = {"__key__": "é.1/" + "k" * 200, "txt.gz": "é", "cls": 3, "a.json": {"a": [1]}, "mp": (1,), "wav": b"\0"}
    with Writer(tmp_path / "{}.tar") as writer:
        writer.write(plain | {"png": pixels, "npy": torch.ones(2), "npz": {"a": np.ones(1)}, "__url__": "old"})
        writer.write({"cls": torch.tensor(4)})
    first, second = records_in(tmp_path / "0.tar")
    assert torch.equal(first.pop("png"), pixels) and first.pop("npy").tolist() == [1, 1]
    assert first.pop("npz")["a"].tolist() == [1] and first == plain | {"__url__": "0.tar"}
    with (tmp_path / "0.tar").open("rb") as stream:
        members = webdataset.tariterators.tar_file_expander([{"url": "0.tar", "stream": stream}])
        theirs = [(each["__key__"], each["cls"]) for each in webdataset.tariterators.group_by_keys(members)]
    assert theirs == [(plain["__key__"], b"3"), (second["__key__"], b"4")]


@pytest.mark.parametrize(
    "record",
    [{"__key__": key, "id": 1} for key in ("a.b", "", "/a", "../a", "a/", "__meta__/a", "used", 1.5)]
    + [{"a/b": b""}, {"__key__": "empty"}, {"txt": "", "TXT": ""}],
    ids=str,
)
def test_a_tar_record_that_would_be_misread_is_refused(record, tmp_path):
    with Writer(tmp_path / "{}.tar") as writer:
        writer.write({"__key__": "used", "id": 0})
        with pytest.raises(ValueError, match=r"__key__|field"):
            writer.write(record)
    assert ids(tmp_path) == [0]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_tensors_and_arrays_are_copied_into_lists(kind, tmp_path):
    record = {"t": torch.ones(1, 2, dtype=torch.bfloat16), "a": np.arange(2), "s": np.float32(0.5), "l": [1]}
    with Writer(tmp_path / f"{{}}.{kind}") as writer:
        writer.write(record)
        record["a"] += 1
        record["l"].append(2)
    assert records_in(tmp_path / f"0.{kind}") == [{"t": [[1, 1]], "a": [0, 1], "s": 0.5, "l": [1]}]


def test_a_parquet_schema_widens_and_nothing_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 2)
    late = {"day": datetime.date(2020, 1, 2), "price": decimal.Decimal("1.5"), "box": {"x": [np.int8(1), 2.5]}}
    with Writer(tmp_path / "{}.parquet") as writer:
        for record in [{"a": None, "b": 1}, {"a": "x", "b": 0.5}, {"b": 2}, late]:
            writer.write(record)
    assert records_in(tmp_path / "0.parquet") == [{"a": None, "b": 1}, {"a": "x", "b": 0.5}, {"a": None, "b": 2}]
    assert pq.read_metadata(tmp_path / "0.parquet").num_row_groups == 2
    assert records_in(tmp_path / "1.parquet") == [{"a": None, "b": None} | late]


@pytest.mark.parametrize("misfit", [{"id": "x"}, {"id": 0.5}, {"id": True}, {"id": 2**64}, {"b": {}}, {"b": [1, "x"]}])
def test_a_record_that_does_not_fit_the_parquet_schema_is_refused_alone(misfit, tmp_path):
    with Writer(tmp_path / "{}.parquet") as writer:
        write(writer, [2**60 + 1])
        with pytest.raises(ValueError, match=f"column '{next(iter(misfit))}"):
            writer.write(misfit)
        write(writer, [1])
    assert records_in(tmp_path / "0.parquet") == [{"id": 2**60 + 1}, {"id": 1}]
