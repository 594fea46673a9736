"""TFRecord files, from the `tfrecord` package's writer, and Examples as the protobuf library reads them."""

import gzip
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from tfrecord import TFRecordWriter
from tfrecord.example_pb2 import Example

from aioloader import FormatError, read
from aioloader.cli.main import main
from aioloader.formats.base import Limits, Mark, Options
from aioloader.formats.registry import extension_of
from aioloader.formats.tfrecord import TfRecordParser
from tests.formats.parsing import check_protocol, is_error, only_error, parse
from tests.resume import check_resume
from tests.shards import Files
from tests.support import load

example = TFRecordWriter.serialize_tf_example
INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 63).map(lambda bits: 2**bits - 1)
FEATURES = st.dictionaries(
    st.text(max_size=3) | st.just("long" * 40),
    st.tuples(st.lists(INTEGERS), st.just("int"))
    | st.tuples(st.lists(st.floats(width=32, allow_nan=False)), st.just("float"))
    | st.tuples(st.lists(st.binary() | st.just(bytes(200))), st.just("byte")),
    max_size=4,
)


def sample(n):
    return {"id": (n, "int"), "ids": ([*range(n % 3)], "int"), "x": ([n, 0.5], "float"), "name": (b"%d\0" % n, "byte")}


def write(path, samples):
    writer = TFRecordWriter(str(path))
    for each in samples:
        writer.write(each)
    writer.close()
    return path


def framed(*records):
    heads = [struct.pack("<Q", len(record)) for record in records]
    parts = [part for pair in zip(heads, records, strict=True) for part in pair]
    return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)


def field(number, value):
    return bytes([number << 3 | 2, len(value)]) + value


def with_feature(feature):
    return field(1, field(1, field(1, b"x") + field(2, feature)))


def as_lists(*records):
    """With no feature taken for a single value."""
    items = parse(TfRecordParser, framed(*records), mark=Mark(0, None, []))
    return [item if is_error(item) else {name: list(values) for name, values in item.items()} for item in items]


def by_protobuf(record):
    features = Example.FromString(record).features.feature.items()
    return {name: list(getattr(each, each.WhichOneof("kind") or "bytes_list").value) for name, each in features}


def number(record):
    return record["id"]


@pytest.fixture
def folder(tmp_path):
    for shard in range(2):
        write(tmp_path / f"x-train.tfrecord-0000{shard}-of-00002", map(sample, range(20 * shard, 20 * shard + 20)))
    return tmp_path


def test_single_values_and_lists_batch_as_tensorflow_would_give_them(folder):
    assert [record["ids"].tolist() for record in load(read(folder).take(3))] == [[], [0], [0, 1]]
    first = load(read(folder, columns=["x", "name", "id"]).batch(4))[0]
    assert list(first) == ["x", "name", "id"] and list(first["name"]) == [b"0\0", b"1\0", b"2\0", b"3\0"]
    assert first["id"].tolist() == [0, 1, 2, 3] and (first["x"].shape, first["x"].dtype) == ((4, 2), torch.float32)


@given(st.lists(FEATURES, max_size=4))
def test_lists_hold_what_was_written(samples):
    expected = [{name: values for name, (values, _) in each.items()} for each in samples]
    assert as_lists(*map(example, samples)) == expected


@given(INTEGERS, st.floats(width=32, allow_nan=False))
def test_single_values_are_what_was_written(integer, real):
    (record,) = parse(TfRecordParser, framed(example({"i": (integer, "int"), "f": (real, "float")})))
    assert record == {"i": integer, "f": real} and (type(record["i"]), type(record["f"])) == (int, np.float32)


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (field(3, b"\x08\x01\x08\xac\x02" + field(1, b"\x03\x04")), [1, 300, 3, 4]),
        (field(2, b"\x0d" + struct.pack("<f", 0.5) + b"\x0d" + struct.pack("<f", 2)), [0.5, 2]),
        (field(3, b"\x08\x01") + field(3, b"\x08\x02"), [1, 2]),
        (field(3, b"\x08\x01") + field(1, field(1, b"a")), [b"a"]),
        (b"", []),
    ],
)
def test_lists_that_are_not_packed_or_come_in_parts(feature, values):
    record = with_feature(feature)
    assert as_lists(record, record) == [by_protobuf(record)] * 2 == [{"x": values}] * 2


def test_a_list_whose_length_varies_only_late_is_read(tmp_path):
    path = write(tmp_path / "a.tfrecord", [{"ids": ([7] * count, "int")} for count in [1] * 2000 + [2, 0, 1]])
    assert repr([row["ids"] for row in load(read(path))[1999:]]) == repr([7, np.array([7, 7]), np.array([], int), 7])
    assert repr(load(read(path, types={"ids": list}))[1999:2002]) == repr([{"ids": [7]}, {"ids": [7, 7]}, {"ids": []}])
    assert load(read(path, types={"ids": np.array}).batch(4).take(1))[0]["ids"].shape == (4, 1)


@pytest.mark.parametrize(("values", "kind"), [([1, 2], "int"), ([1], "int"), ([0.5, 2], "float"), ([b"a"] * 2, "byte")])
def test_a_feature_with_no_kind_is_empty_in_the_kind_of_the_others(values, kind):
    records = [with_feature(b""), example({"x": (values, kind)}), with_feature(b""), example({"x": ([], kind)})]
    first, _, later, stated = check_protocol(TfRecordParser, framed(*records), 20)
    assert repr(first) == repr(later) == repr(stated)


def test_a_record_may_be_large_but_not_have_countless_features():
    many, large = Example(), example({"image": (bytes(2 << 20), "byte"), "ids": (list(range(300_000)), "int")})
    many.features.feature[""].Clear()
    first, error = parse(TfRecordParser, framed(large, many.SerializeToString() * 200_000))
    assert len(first["ids"]) == 300_000 and "over 100,000 features" in str(error)


@pytest.mark.parametrize(("before", "size"), [(1999, 1), (20, 300_000)])
def test_a_list_has_one_form_although_the_first_records_have_one_value(tmp_path, before, size):
    lists = [[3]] * before + [[7, 9]]
    path = write(tmp_path / "a.tfrecord", [{"image": (bytes(size), "byte"), "ids": (each, "int")} for each in lists])
    assert [(len(row["image"]), row["ids"].tolist()) for row in load(read(path))] == [(size, each) for each in lists]


def test_a_feature_has_one_form_in_all_files_and_on_every_rank(tmp_path):
    for name, counts in [("a", []), ("b", [1]), ("c", [2]), ("d", [1])]:
        write(tmp_path / f"{name}.tfrecord", [{"ids": ([7] * count, "int")} for count in counts])
    assert [record["ids"].tolist() for record in load(read(tmp_path))] == [[7], [7, 7], [7]]
    assert load(read(tmp_path, types={"ids": list})) == [{"ids": [7]}, {"ids": [7, 7]}, {"ids": [7]}]
    (tmp_path / "b.tfrecord").write_bytes(b"damaged")
    shares = (read(tmp_path, errors="skip").shard(rank=rank, world_size=2, even=None) for rank in range(2))
    assert [record["ids"].tolist() for share in shares for record in load(share)] == [[7, 7], [7]]


def test_columns_and_types():
    data = framed(example(sample(1)), example(sample(2)))
    first, second = parse(TfRecordParser, data, columns=("name", "ids"), types={"name": str, "ids": float})
    assert repr(first) == repr({"name": "1\0", "ids": 0.0}) and "2 values, but types= asks for one" in str(second)
    assert "no column 'y', only ['id', 'ids', 'name', 'x']" in str(parse(TfRecordParser, data, columns=("y",))[0])
    assert parse(TfRecordParser, data, types={"name": np.array})[0]["name"].tolist() == [b"1\0"]
    assert "whole" in only_error(TfRecordParser, framed(example({"x": (1.5, "float")})), types={"x": int})


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (TFRecordWriter.serialize_tf_sequence_example({"a": (1, "int")}, {"b": ([[1]], "int")}), "SequenceExample"),
        (b"\xff\xd8\xff\xe0 a JPEG", "cannot parse"),
        (b"\n\nsome text, on its third line", "cannot parse"),
        (b"\x08\x01", "field"),
        (field(1, field(2, b"another message")), "field"),
        (field(1, field(1, field(3, b"x") + field(2, field(1, field(1, b"value"))))), "field"),
        (field(1, field(1, field(1, b"x") + field(2, field(1, field(1, b"value"))) + field(3, b""))), "field"),
        (with_feature(field(1, field(1, b"value")) + field(4, b"")), "field"),
        (with_feature(field(1, field(1, b"value") + field(2, b"lost"))), "field"),
        (with_feature(field(4, b"")), "field"),
        (with_feature(field(2, b"\x08\x01")), "field"),
        (with_feature(field(3, field(1, b"\x01\x80"))), "cannot parse"),
        (with_feature(field(3, field(1, b"\x01" + b"\x80" * 10 + b"\x01"))), "cannot parse"),
        (with_feature(field(2, field(1, b"12345"))), "cannot parse"),
    ],
)
def test_what_is_not_an_example_is_a_bad_record(record, words):
    good = example({"x": ([1, 2], "int")})
    before, error, after = as_lists(good, record, good)
    assert before == after == {"x": [1, 2]} and "not a tf.Example" in str(error) and words in str(error)


@given(FEATURES, st.lists(st.tuples(st.integers(0, 300), st.integers(0, 32) | st.integers(0, 255)), max_size=3))
def test_a_damaged_example_is_refused_or_read_as_protobuf_reads_it(features, changes):
    record = bytearray(good := example(features | sample(5)))
    for at, byte in changes:
        record[at % len(record)] = byte
    _, item = as_lists(good, bytes(record))
    try:
        expected = by_protobuf(bytes(record))
    except DecodeError:
        assert is_error(item)
    else:
        if not is_error(item):
            np.testing.assert_equal(item, expected)


def test_both_checksums_are_verified():
    records = [example(sample(n)) for n in range(3)]
    data, start, stop = framed(*records), len(framed(records[0])), len(framed(*records[:2]))
    for at in range(start, stop):
        items = check_protocol(TfRecordParser, data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :], 50)
        assert list(map(is_error, items)) == [False, True] + [False] * (at >= start + 12)
        assert "checksum" in str(items[1]) and items[1].offset == start


def test_truncation_inside_a_record_is_noticed():
    data = framed(example(sample(2)))
    for size in range(1, len(data)):
        record, error = parse(TfRecordParser, data + data[:size])
        assert record["id"] == 2 and "truncated" in str(error)


@pytest.mark.parametrize("size", [13, 3000])
@pytest.mark.parametrize("count", [0, 3, 110])
def test_the_protocol(size, count):
    data = framed(*(example(sample(n)) for n in range(count)))
    assert list(map(number, check_protocol(TfRecordParser, data, size))) == list(range(count))


def test_little_is_held_back_to_look_at():
    parser = TfRecordParser("file", Options())
    assert len(parser.feed(framed(example({"x": (bytes(600_000), "byte")})) * 2)) == 2


def test_limits_and_files_of_other_kinds():
    limits = Limits(max_record_bytes=1000)
    assert "max_record_bytes" in only_error(TfRecordParser, framed(bytes(5000))[:12], limits=limits)
    assert "HTML" in only_error(TfRecordParser, b"<!DOCTYPE html><html>Not found</html>", size=1)
    assert "not TFRecord" in only_error(TfRecordParser, bytes(1000))


@pytest.mark.parametrize(("codec", "compress"), [("gzip", gzip.compress), ("zlib", zlib.compress)])
def test_compressed_files_stream_and_resume_but_have_no_index(tmp_path, codec, compress, capsys):
    path = write(tmp_path / "a.tfrecord", [sample(n) | {"pad": (bytes(4000), "byte")} for n in range(200)])
    path.write_bytes(data := compress(path.read_bytes()))
    assert check_resume(lambda _: read(path).map(number), cuts=[3, 180], epochs=1) == list(range(200))
    assert main(["index", str(path)]) != 0 and f"compressed ({codec})" in capsys.readouterr().err
    path.write_bytes(data[:-2])
    with pytest.raises(FormatError, match=f"{codec} data is truncated"):
        load(read(path))


@pytest.mark.parametrize("length", [0x0178, 0x9C78, 0x088B1F])
def test_a_length_that_looks_like_a_compression_is_a_length(tmp_path, length):
    padded = (example({"x": (bytes(length - less), "byte")}) for less in range(40))
    (tmp_path / "a.tfrecord").write_bytes(framed(next(each for each in padded if len(each) == length)))
    assert len(load(read(tmp_path))) == 1


@pytest.mark.parametrize(
    "name", ["x.tfrecord-00000-of-01024", "x.tfrecord-0-of-2.gz", "x.tfrecord.gz-0-of-2", "a.b/X.TFRecord.zlib"]
)
def test_the_names_of_shards(name):
    assert (extension_of(name), extension_of(f"{name}.aioidx")) == ("tfrecord", "aioidx")


@pytest.mark.parametrize("indexed", [False, True])
def test_ranks_and_lanes_share_the_records_and_resume(folder, indexed):
    assert main(["index", str(folder)]) == 0
    records = read(folder, indexed=indexed)
    assert repr(load(records)) == repr(load(read(folder)))
    ranks = [load(records.shard(rank=rank, world_size=2, even=None).map(number)) for rank in range(2)]
    assert all(ranks) and sorted(ranks[0] + ranks[1]) == list(range(40))
    found = check_resume(lambda _: records.shuffle().shard(lanes=4).map(number), cuts=[7, 33], epochs=1)
    assert sorted(found) == list(range(40))


@pytest.mark.parametrize("indexed", [False, True])
def test_files_are_read_over_http(folder, server, indexed):
    assert main(["index", str(folder)]) == 0
    server.answer = Files(folder)
    records = read(server.url + "/x-train.tfrecord-{00000..00001}-of-00002", indexed=indexed)
    assert load(records.map(number)) == list(range(40))


@pytest.mark.parametrize("below", ["", "set/1.0.0/"])
@pytest.mark.parametrize("other", ["test", "extra"])
def test_a_tfds_folder_has_splits(folder, tmp_path_factory, below, other):
    root, shard = tmp_path_factory.mktemp("tfds"), min(folder.iterdir())
    (root / below).mkdir(parents=True, exist_ok=True)
    for name in ("dataset_info.json", "features.json"):
        (root / below / name).write_text("{}")
    for split, at, count in (("train", 0, 2), ("train", 1, 2), (other, 0, 1)):
        (root / below / f"dev_set-{split}.tfrecord-{at:05}-of-{count:05}").write_bytes(shard.read_bytes())
    each = len(load(read(shard)))
    assert [len(load(read(root, split=split))) for split in ("train", other)] == [2 * each, each]
    assert len(load(read(root, split="all"))) == 3 * each
    with pytest.raises(ValueError, match=f"has the splits .*{other!r}"):
        read(root)


def test_peek(folder, capsys):
    assert main(["peek", str(folder), "-n", "1"]) == 0
    shown = {"id": 0, "ids": "<array int64 [0]>", "x": "<array float32 [2]>", "name": "<2 bytes>"}
    assert json.loads(capsys.readouterr().out) == shown
