"""A new format is one class and one entry in the registry."""

from functools import partial

import pytest

from aioloader import read
from aioloader.cli.main import main
from aioloader.formats.base import Mark, Parser
from aioloader.formats.reader import BlockCache, FormatReader, ParsedRecords
from aioloader.formats.registry import FORMATS, Format, extension_of, format_named
from aioloader.formats.streaming import StreamingReader
from tests.resume import check_resume
from tests.support import load


class ByteParser(Parser):
    """Each byte is a record."""

    def __init__(self, name, options, mark=None):
        super().__init__(name, options, mark)
        self.offset = mark.offset if mark else 0

    def feed(self, data):
        if self.starts is not None:
            self.starts += range(self.offset, self.offset + len(data))
        self.offset += len(data)
        return [{"n": byte} for byte in data]

    def finish(self, *, whole=True):
        return []

    def mark(self):
        return Mark(self.offset)


class ByteReader(FormatReader):
    """The same records, found by their numbers."""

    def index(self):
        return range(self.file.size())

    def record(self, number, index, cache):
        return {"n": self.file.range(number, number + 1)[0]}

    def scan(self, bookmark):
        for start in range(bookmark or 0, self.file.size(), 4):
            data = self.file.range(start, start + 4)
            yield ParsedRecords([{"n": byte} for byte in data], start, (start, start + len(data)))


@pytest.fixture(params=[partial(StreamingReader, ByteParser), ByteReader], ids=["streaming", "random access"])
def folder(request, monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, "toy", Format(request.param, ("bytes",)))
    (tmp_path / "a.toy").write_bytes(bytes(range(20)))
    (tmp_path / "b.bytes").write_bytes(bytes(range(20, 30)))
    return tmp_path


def number(record):
    return record["n"]


@pytest.mark.parametrize("indexed", [False, True])
def test_a_new_format_is_read_sharded_and_resumed(folder, indexed):
    assert main(["index", str(folder)]) == 0
    records = read(folder, indexed=indexed)
    assert load(records.map(number)) == list(range(30))
    ranks = [load(records.shard(rank=rank, world_size=2, even=None).map(number)) for rank in range(2)]
    assert all(ranks) and sorted(ranks[0] + ranks[1]) == list(range(30))
    assert sorted(check_resume(lambda _: records.shuffle().map(number), cuts=[7, 23], epochs=1)) == list(range(30))


def test_the_commands_know_a_new_format(folder, capsys):
    assert main(["peek", str(folder), "-n", "2"]) == main(["index", str(folder), "--format", "toy"]) == 0
    first, second, indexed, _ = capsys.readouterr().out.splitlines()
    assert [first, second] == ['{"n": 0}', '{"n": 1}'] and "a.toy: 20 records" in indexed
    assert (folder / "a.toy.aioidx").exists() == (FORMATS["toy"].open is not ByteReader)


def test_the_cache_drops_the_block_that_was_used_longest_ago():
    cache, loaded = BlockCache(20), []
    for key in "abacab":
        assert cache.get(key, lambda key=key: (loaded.append(key) or key, 10)) == key
    assert loaded == list("abcb")


@pytest.mark.parametrize(
    ("name", "extension", "format"),
    [
        ("a/b.c/part.0.JSONL", "jsonl", "jsonl"),
        ("a.tar.gz.zst", "tar", "tar"),
        ("C:\\a.csv\\b.pq", "pq", "parquet"),
        ("shard.00000.mds.br", "mds", "mds"),
        ("a.tfrecords-00001-of-00002.gz", "tfrecords", "tfrecord"),
        ("a.csv.br", "br", None),
        ("a.csv/b", "", None),
        ("a.csv\\b", "", None),
        ("csv.gz", "", None),
        ("gz", "", None),
        ("a.", "", None),
    ],
)
def test_a_name_tells_its_format(name, extension, format):
    assert extension_of(name) == extension and format_named(extension) == format


@pytest.mark.parametrize("word", ["csv", "CSV", ".csv", "csv.gz"])
def test_a_format_may_be_written_as_an_extension(word):
    assert format_named(word) == "csv"
