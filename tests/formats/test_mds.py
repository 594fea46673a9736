"""MDS shards, from mosaicml-streaming's own writer: see tests/golden/mds/make.py."""

import io
import json
import pickle
import shutil
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from aioloader import FormatError, decode, read
from aioloader.cli.main import main
from aioloader.formats.base import Limits
from aioloader.formats.declared import ImageBytes
from aioloader.formats.mds import MdsParser
from tests.formats.parsing import check_protocol, in_memory, is_error, only_error, parse
from tests.golden.mds.make import described, picture
from tests.resume import check_resume
from tests.shards import Files
from tests.support import load

GOLDEN = Path(__file__).parents[1] / "golden" / "mds"
SMALL = (GOLDEN / "small" / "shard.00002.mds").read_bytes()
EVERY_ENCODING = (GOLDEN / "plain" / "shard.00000.mds").read_bytes()


def shards(name, **options):
    return read(GOLDEN / name / "shard.*", **options)


def number(sample):
    return sample["id"]


def stored(data):
    return MdsParser.stored_starts(in_memory(data).range, len(data), "file")


def shard_of(encoding, values, size=None, **changes):
    """One column of raw bytes, which the writer would refuse or take long over."""
    config = {"format": "mds", "version": 2, "column_names": ["x"], "column_encodings": [encoding]}
    config = json.dumps(config | {"column_sizes": [size]} | changes).encode()
    samples = [value if size else struct.pack("<I", len(value)) + value for value in values]
    bounds = accumulate(map(len, samples), initial=4 * len(values) + 8 + len(config))
    return struct.pack(f"<{len(values) + 2}I", len(values), *bounds) + config + b"".join(samples)


def opened(value):
    if isinstance(value, list):
        return list(map(opened, value))
    return Image.open(io.BytesIO(value)) if isinstance(value, ImageBytes) else value


@pytest.mark.parametrize(("name", "indexed"), [("plain", False), ("plain", True), ("zstd", False)])
def test_every_encoding_gives_what_its_own_reader_gives(name, indexed):
    expected = list(map(json.loads, (GOLDEN / "expected.txt").read_text().splitlines()))
    samples = load(shards(name, indexed=indexed))
    for sample, theirs in zip(samples, expected, strict=True):
        assert repr(pickle.loads(sample.pop("pickle"))) == theirs.pop("pickle")
        ours = {key: described(opened(value)) for key, value in sample.items()}
        for lossy in ("photo", "photos", "jpeg_array", "jpegarray"):  # the pixels depend on the build of libjpeg
            for each in (ours, theirs):
                each[lossy] = each[lossy][:4] if lossy == "photo" else [image[:4] for image in each[lossy]]
        assert ours == theirs
        assert sample["tokens"].flags.writeable


def test_samples_batch_with_their_own_dtypes():
    first, _ = load(shards("plain", columns=["matrix", "id", "float16", "photo"]).batch(6))
    assert list(first) == ["matrix", "id", "float16", "photo"] and first["id"].tolist() == list(range(6))
    assert (first["matrix"].shape, first["float16"].dtype) == ((6, 2, 3), torch.float16)
    assert [photo[:2] for photo in first["photo"]] == [b"\xff\xd8"] * 6


def test_decode_takes_the_images_whatever_their_columns_are_called():
    samples = load(read(GOLDEN / "plain").map(decode))
    assert list(map(number, samples)) == list(range(12))
    for n, sample in enumerate(samples):
        assert np.array_equal(sample["drawing"].permute(1, 2, 0), picture(n))
        assert [each.permute(1, 2, 0).tolist() for each in sample["drawings"]] == [
            np.asarray(picture(k)).tolist() for k in range(n % 3)
        ]
        assert sample["photo"].shape == sample["jpeg_array"][0].shape == (3, 4, 6)
        assert sample["bytes"] == bytes(range(n)) and type(sample["pickle"]) is bytes


@pytest.mark.parametrize("pattern", ["", "shard.*"])
def test_a_shard_that_is_there_both_plain_and_compressed_is_read_once(tmp_path, pattern, caplog):
    for shard in [*GOLDEN.glob("zstd/shard.*"), GOLDEN / "plain/shard.00000.mds"]:
        shutil.copy(shard, tmp_path)
    assert load(read(tmp_path / pattern).map(number)) == list(range(12)) and not caplog.text
    shutil.copy(GOLDEN / "plain/shard.00001.mds", tmp_path)
    assert load(read(tmp_path / pattern, indexed=True).map(number)) == list(range(12))


def test_types_convert_and_lose_nothing():
    types = {"id": str, "tokens": list, "bytes": str, "float32": int}
    sample = parse(MdsParser, EVERY_ENCODING, columns=tuple(types), types=types)[1]
    assert repr(sample) == repr({"id": "1", "tokens": [0, 1], "bytes": "\0", "float32": 101})
    assert "whole" in only_error(MdsParser, shard_of("float32", [struct.pack("<f", 1.5)], 4), types={"x": int})
    assert "UTF-8" in only_error(MdsParser, shard_of("bytes", [b"\xff"]), types={"x": str})


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("option", [{"columns": ["label"]}, {"types": {"label": int}}])
def test_a_missing_column_is_named_with_those_there_are(option, indexed):
    with pytest.raises(FormatError, match=r"no column 'label', only \['id', 'matrix', 'text'\]"):
        load(shards("small", indexed=indexed, **option))


@pytest.mark.parametrize("name", ["gz", "bz2"])
def test_compressed_shards_stream_but_have_no_index(name):
    assert load(shards(name).map(number)) == [0, 1, 2]
    with pytest.raises(FormatError, match="is compressed"):
        shards(name, indexed=True)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("name", "codec"), [("br", "brotli"), ("snappy", "snappy")])
def test_other_compressions_are_refused_by_name(name, codec, indexed):
    with pytest.raises(FormatError, match=f"{codec} compression is not supported"):
        load(shards(name, indexed=indexed))


def test_a_count_that_looks_like_gzip_is_a_count(tmp_path):
    data = shard_of("uint8", [b"\7"] * 0x088B1F, 1)
    assert data.startswith(b"\x1f\x8b\x08")
    (tmp_path / "a.mds").write_bytes(data)
    for indexed in (False, True):
        assert load(read(tmp_path / "a.mds", indexed=indexed).take(1)) == [{"x": 7}]


@pytest.mark.parametrize("indexed", [False, True])
def test_ranks_share_the_samples_and_resume(indexed):
    samples = shards("small", indexed=indexed)
    ranks = [load(samples.shard(rank=rank, world_size=2, even=None).map(number)) for rank in range(2)]
    assert all(ranks) and sorted(ranks[0] + ranks[1]) == list(range(40))
    assert sorted(check_resume(lambda _: samples.shuffle().map(number), cuts=[7, 33], epochs=1)) == list(range(40))


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_a_resume_needs_no_header(name):
    found = check_resume(lambda _: shards(name).map(number), cuts=[4, 9], epochs=1, memory="64KB")
    assert found == list(range(12))


def test_lanes_cut_a_shard_by_its_index(caplog):
    samples = read(GOLDEN / "small" / "shard.00000.mds")
    everything = load(samples.map(number))
    found = check_resume(lambda _: samples.shard(lanes=4).map(number), cuts=[6], epochs=1)
    assert found != everything and sorted(found) == everything
    assert "cannot be cut" not in caplog.text


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_are_read_over_http(server, indexed):
    server.answer = Files(GOLDEN / "small")
    assert load(read(server.url + "/shard.{00000..00002}.mds", indexed=indexed).map(number)) == list(range(40))


def test_the_commands_know_mds(capsys):
    path = str(GOLDEN / "small" / "shard.00000.mds")
    assert main(["peek", path, "-n", "1"]) == main(["index", path]) == 0
    peeked, indexed = capsys.readouterr().out.splitlines()
    assert json.loads(peeked) == {"id": 0, "matrix": "<array float32 [2, 3]>", "text": ""}
    assert "needs no sidecar" in indexed


@pytest.mark.parametrize("size", [1, 7, 500])
def test_the_protocol(size):
    assert [sample["id"] for sample in check_protocol(MdsParser, SMALL, size)] == [38, 39]
    assert check_protocol(MdsParser, shard_of("int", [], 8), size) == []


def test_every_truncation_is_noticed():
    bounds, _ = stored(SMALL)
    for size in range(len(SMALL)):
        *samples, error = parse(MdsParser, SMALL[:size])
        assert len(samples) == sum(bounds[1:] <= size) and "truncated" in str(error)
        assert ("between two samples" in str(error)) == (size in bounds)
        with pytest.raises(FormatError, match="truncated"):
            stored(SMALL[:size])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (SMALL + SMALL, "after the last sample"),
        (bytes(range(256)), "not an MDS shard"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (struct.pack("<2I", 2**29, 2**31 + 100), "max_record_bytes"),
        (shard_of("int", [], 8, version=3), "version 3"),
        (shard_of("int", [], -8), "description of its columns"),
        (shard_of("future", [b""]), "unknown encoding 'future'"),
        (shard_of("bytes", [b"abcde", b"f"]).replace(b"\5\0\0\0a", b"\1\0\0\0a"), "do not fit its offsets"),
        (shard_of("bytes", [b"abcde"]).replace(b"\5\0\0\0a", b"\5\0\0\7a"), "after the shard's end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_why(data, words):
    assert words in str(parse(MdsParser, data)[-1])


@pytest.mark.parametrize(
    ("encoding", "bad", "good"),
    [
        ("str", b"\xff", b"a"),
        ("json", b"[" * 201 + b"]" * 201, b"[" * 200 + b"]" * 199 + b", []]"),
        ("json", b"[" * 100_000, b'"' + b"[" * 300 + b'"'),
        ("str_decimal", b"one", b"1"),
        ("ndarray:uint8", b"\x0b" + struct.pack("<2Q", 2**40, 2**40), b"\4\1\7"),
        ("pil", struct.pack("<3I", 2**15, 2**15, 1) + b"L", struct.pack("<3I", 1, 1, 1) + b"L\0"),
        ("list[png]", struct.pack("<2I", 0, 2**32 - 1), bytes(8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reading_goes_on_after_a_bad_value(encoding, bad, good):
    error, sample = parse(MdsParser, shard_of(encoding, [bad, good]))
    assert "column 'x' cannot be decoded" in str(error) and list(sample) == ["x"]


def test_a_sample_over_the_limit_is_refused_before_it_is_read():
    data = shard_of("bytes", [bytes(5000)])[:-4000]
    assert "max_record_bytes" in only_error(MdsParser, data, limits=Limits(max_record_bytes=1000))


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 255)), min_size=1, max_size=6), st.integers(50, 3000))
def test_damage_gives_errors_and_never_raises(changes, size):
    data = bytearray(EVERY_ENCODING)
    for at, byte in changes:
        data[at] = byte
    whole, cut = parse(MdsParser, bytes(data)), parse(MdsParser, bytes(data), size)
    assert [str(item) if is_error(item) else list(item) for item in whole] == [
        str(item) if is_error(item) else list(item) for item in cut
    ]
    assert len(whole) == int(np.frombuffer(EVERY_ENCODING, "<u4", 1)[0]) or is_error(whole[-1])


@given(
    st.sampled_from(["ndarray", "ndarray:int16", "pil", "list[pil]", "jpeg_array", "json", "int", "int8"]), st.binary()
)
def test_any_bytes_give_a_value_or_an_error(encoding, value):
    (item,) = parse(MdsParser, shard_of(encoding, [value]))
    assert is_error(item) or list(item) == ["x"]
