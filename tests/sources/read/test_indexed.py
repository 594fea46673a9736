"""`read(indexed=True)`, sidecars, and the commands `index` and `peek`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from aioloader import FormatError, Loader, Writer, files, read
from aioloader.cli.main import main
from tests.resume import check_resume
from tests.shards import FORMATS, number, numbers, write_shards
from tests.support import load

GOLDEN = Path(__file__).parent.parent.parent / "golden"


def indexed_shards(folder, format, counts, padding=0):
    pattern = str(folder / write_shards(folder, format, counts, padding))
    assert main(["index", pattern]) == 0
    return pattern


@pytest.mark.parametrize("format", FORMATS)
def test_indexed_records_are_the_streamed_ones_with_a_length_and_a_full_shuffle(format, tmp_path, capsys):
    pattern = indexed_shards(tmp_path, format, [30, 1, 19])
    assert f"part-002.{format}: 19 records" in capsys.readouterr().out
    assert bool(list(tmp_path.glob("*.aioidx"))) == (format not in ("parquet", "msgpack"))
    assert load(read(pattern, indexed=True)) == load(read(pattern))
    assert len(Loader(read(pattern, indexed=True).batch(8))) == 7
    shuffled = check_resume(lambda c: read(pattern, indexed=True).shuffle().map(number, concurrency=c), cuts=[7, 33])
    in_first = [n for n in shuffled if n < 30]
    assert sorted(shuffled) == list(range(50)) and in_first != sorted(in_first)


def test_a_sidecar_changes_nothing_unless_it_is_asked_for(tmp_path):
    write_shards(tmp_path, "tar", [5, 5])

    def everything():
        return [load(each) for each in (read(tmp_path).shuffle(), read(tmp_path / "*"), files(tmp_path))]

    before = everything()
    with pytest.raises(FormatError, match="has no index: run `aioloader index`"):
        read(tmp_path, indexed=True)
    assert main(["index", str(tmp_path)]) == 0
    assert everything() == before
    (tmp_path / "part-000.tar.aioidx").write_text("rubbish")
    assert everything() == before


def test_a_stale_sidecar_is_detected_and_a_copy_is_not_stale(tmp_path):
    pattern = indexed_shards(tmp_path / "a", "jsonl", [9], padding=20_000)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert numbers(load(read(tmp_path / "b", indexed=True))) == list(range(9))
    path = tmp_path / "a" / "part-000.jsonl"
    data = path.read_bytes()
    moved = data.replace(b'"n": "3"', b'"n":"3"').replace(b'"n": "5"', b'"n":  "5"')
    for changed in (data + b"{}\n", data.replace(b'"0"', b'"7"'), moved):
        path.write_bytes(changed)
        os.utime(path, (1, 1))
        with pytest.raises(FormatError, match="stale"):
            read(pattern, indexed=True)


def test_a_damaged_or_newer_sidecar_is_refused(tmp_path):
    pattern = indexed_shards(tmp_path, "csv", [9])
    sidecar = tmp_path / "part-000.csv.aioidx"
    data = sidecar.read_bytes()
    for length in range(len(data)):
        sidecar.write_bytes(data[:length])
        with pytest.raises(FormatError, match="damaged"):
            read(pattern, indexed=True)
    sidecar.write_bytes(data.replace(b"index 1", b"index 2"))
    with pytest.raises(FormatError, match="format 2, newer"):
        read(pattern, indexed=True)


def test_the_golden_sidecar_opens():
    assert load(read(GOLDEN / "index_v1.csv", indexed=True)) == [{"a": "1", "b": "x\ny"}, {"a": "2", "b": "é"}]


def test_a_bad_record_keeps_its_index_and_can_be_skipped(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"n": 0}\n{"n": \n\n{"n": 2}')
    assert main(["index", str(tmp_path)]) == 0 and "3 records (1 of them bad)" in capsys.readouterr().out
    with Loader(read(tmp_path, indexed=True, errors="skip")) as loader:
        assert numbers(loader) == [0, 2] and loader.skipped[0].index == 1


def test_a_compressed_file_cannot_be_indexed(tmp_path, capsys):
    write_shards(tmp_path, "jsonl.gz", [3])
    assert main(["index", str(tmp_path)]) == 1 and "compressed" in capsys.readouterr().err
    with pytest.raises(FormatError, match="compressed"):
        read(tmp_path, indexed=True)


def test_peek_prints_json_lines_with_bulk_summarised(tmp_path, capsys):
    with Writer(str(tmp_path / "{}.msgpack")) as writer:
        for n in range(12):
            writer.write({"n": n, "b": bytes(99), "t": torch.zeros(2, 3), "a": (np.ones(4, "u1"), float("nan"), "é")})
    assert main(["peek", str(tmp_path)]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert numbers(lines) == list(range(10))
    assert lines[0] == {
        "n": 0,
        "b": "<99 bytes>",
        "t": "<tensor float32 [2, 3]>",
        "a": ["<array uint8 [4]>", "nan", "é"],
    }
    assert main(["peek", str(tmp_path), "-n", "2"]) == 0 and len(capsys.readouterr().out.splitlines()) == 2


def test_peek_reports_a_fault_in_one_line(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"n": 0}\n{"n"\n')
    assert main(["peek", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert printed.out == '{"n": 0}\n' and "a.jsonl, line 2" in printed.err and printed.err.count("\n") == 1
    assert main(["peek", str(tmp_path / "*.csv")]) == 1 and "no files match" in capsys.readouterr().err
