import json
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FormatError, Writer, dumps
from aioloader.formats import records as frames
from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.records import MsgpackParser

GOLDEN = Path(__file__).parents[1] / "golden/records_v1.msgpack"
GOLDEN_RECORDS = [
    {"text": "é", "bytes": b"\0", "list": [None, True, 1.5], (1, 2): -(2**70), 3: 1j},
    {"tensor": torch.tensor([[1, 2]], dtype=torch.bfloat16), "empty": torch.empty(0, 2)},
    {"array": np.array([1, 2], ">i2"), "scalar": np.float32(3), "rows": np.ones(1, [("a", "u1", (2,)), ("b", "U1")])},
]
RECORDS = st.lists(st.dictionaries(st.text(max_size=3), st.integers() | st.binary(max_size=40), max_size=3), max_size=5)
THREE = [{"n": n} for n in range(3)]


def record_file(records):
    data, starts = frames.HEADER, []
    for body in map(dumps, records):
        starts.append(len(data))
        data += frames.frame_head(frames.RECORD, body, len(data)) + body
    return data + frames.end_frame(starts, len(data))


def plain_file(records):
    return b"".join(map(dumps, records))


FILES = st.sampled_from([record_file, plain_file])


def parse(data, step=1 << 30, mark=None, whole=True, **options):
    parser = MsgpackParser("f", Options(**options), mark)
    items = [item for at in range(0, len(data), step) for item in parser.feed(data[at : at + step])]
    return [str(item) if isinstance(item, FormatError) else item for item in items + parser.finish(whole=whole)]


def index(data):
    return MsgpackParser.stored_starts(lambda start, stop: data[start:stop], len(data), "f")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]


def test_the_golden_file_is_read_and_written(tmp_path):
    assert repr(parse(GOLDEN.read_bytes())) == repr(GOLDEN_RECORDS)
    with Writer(tmp_path / "{}.msgpack") as writer:
        for record in GOLDEN_RECORDS:
            writer.write(record)
    assert (tmp_path / "0.msgpack").read_bytes() == GOLDEN.read_bytes()


@given(RECORDS, FILES, st.integers(1, 50), st.integers(0, 999), st.integers(1, 100))
def test_the_items_do_not_depend_on_the_cuts(records, make, step, at, limit):
    data = make(records)
    assert parse(data, step) == records
    damaged, limits = data and flipped(data, at % len(data)), Limits(max_record_bytes=limit)
    assert repr(parse(damaged, step, limits=limits)) == repr(parse(damaged, limits=limits))


@given(RECORDS, FILES, st.integers(1, 30))
def test_a_parser_resumes_at_every_mark(records, make, step):
    data, parser, seen = make(records), MsgpackParser("f", Options()), []
    for at in range(0, len(data) + 1, step):
        seen += parser.feed(data[at : at + step])
        mark = Mark(*json.loads(json.dumps(parser.mark())))
        assert seen + parse(data[mark.offset :], mark=mark) == records


@given(RECORDS, FILES)
def test_the_starts_bound_each_record(records, make):
    data, parser = make(records), MsgpackParser("f", Options())
    parser.starts = []
    assert parser.feed(data) + parser.finish() == records
    starts, context = [*parser.starts, parser.mark().offset], parser.mark().context
    stored = index(data)
    assert stored is None if make is plain_file else (stored[0].tolist(), stored[1]) == (starts, context)
    for record, start, stop in zip(records, starts, starts[1:], strict=False):
        assert parse(data[start:stop], mark=Mark(start, None, context), whole=False) == [record]


@given(RECORDS, FILES)
def test_truncation_gives_a_prefix_and_then_an_error(records, make):
    data = make(records)
    boundaries = {len(plain_file(records[:n])) for n in range(len(records))} if make is plain_file else ()
    for cut in range(1, len(data)):
        items = parse(data[:cut])
        if cut not in boundaries:
            assert "truncated" in items.pop()
        assert items == records[: len(items)]


def test_damage_to_any_byte_is_noticed():
    data = record_file(THREE)
    for at in range(len(data)):
        items = parse(flipped(data, at))
        assert sum(isinstance(item, str) for item in items) == 1
        assert all(item in THREE for item in items if not isinstance(item, str))


def test_parsing_goes_on_after_a_bad_checksum():
    data = record_file(THREE)
    _, second, third, _ = index(data)[0].tolist()
    error = f"f, offset {second}: the record is corrupt: its checksum is wrong"
    assert parse(flipped(data, third - 1)) == [THREE[0], error, THREE[2]]
    assert "corrupt" in parse(data[:second] + data[third:])[1]
    assert "after the end mark" in parse(data + data)[3]


def test_a_damaged_index_is_an_error():
    data = record_file(THREE)
    damaged = [flipped(data, at) for at in range(int(index(data)[0][-1]), len(data))]
    for bad in damaged + [data[:cut] for cut in range(1, len(data))]:
        with pytest.raises(FormatError, match=r"damaged|truncated"):
            index(bad)


def test_a_newer_version_says_to_upgrade():
    data = frames.MAGIC + b"\2\0\0\0" + record_file(THREE)[12:]
    assert "version 2" in parse(data)[0]
    with pytest.raises(FormatError, match="upgrade"):
        index(data)


@pytest.mark.parametrize("step", [1, 1000])
def test_an_error_page_is_called_what_it_is(step):
    (error,) = parse(b"\n<!DOCTYPE html><html>" + b"Not found " * 50, step)
    assert "HTML" in error
    assert parse(b"".join(map(msgpack.packb, range(300))), step) == list(range(300))


@pytest.mark.parametrize("make", [record_file, plain_file])
def test_columns_select_and_types_convert(make):
    data = make([{"a": "1", "b": 2}, {"b": 3}, {"a": "x"}, [1], {"a": 4.0}])
    first, missing, unconverted, no_map, last = parse(data, columns=("a",), types={"a": int})
    assert repr([first, last]) == "[{'a': 1}, {'a': 4}]"
    assert "no column 'a'" in missing and "'x'" in unconverted and "not a map" in no_map


@pytest.mark.parametrize("make", [record_file, plain_file])
def test_a_limit_names_its_option(make):
    data = make([[[[1]]], bytes(98)])
    assert parse(data, limits=Limits(max_record_bytes=100, max_depth=3)) == [[[[1]]], bytes(98)]
    deep, large = parse(data, limits=Limits(max_record_bytes=99, max_depth=2))
    assert "max_depth=" in deep and "max_record_bytes=" in large


@pytest.mark.parametrize("make", [record_file, plain_file])
def test_a_large_record_in_many_pieces_takes_linear_time(make):
    record = {"blob": bytes(16 << 20), "numbers": [1] * (2 << 20)}
    data, began = make([record]), time.process_time()
    assert parse(data, 512) == [record]
    assert time.process_time() - began < 5
