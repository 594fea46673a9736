"""The members of zip archives, local and remote."""

import io
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys
import traceback
import tracemalloc
import zipfile
import zlib
from contextlib import closing

import fsspec
import inflate64
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader import FetchError, FormatError, Loader, StateError, files, read, source
from aioloader.cli.main import main
from aioloader.storage.addresses import inner_name, links_of, redact
from aioloader.storage.file import File, temporary_access
from aioloader.storage.listing import Found, digest_of_names, find, short_names, sidecar_of
from aioloader.storage.settings import FetchSettings
from aioloader.storage.zip_format import TAIL, MemberUnpacker, ZipDirectory, ZipProblem
from tests.resume import check_resume
from tests.shards import Files, number, numbers, write_shards
from tests.storage.test_stores import upload
from tests.support import load

DEFLATE64 = 9
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, DEFLATE64, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
TREE = ["train/ant/1.jpg", "train/ant/deep/2.png", "train/bee/logo@2x.jpg", "train/LICENSE", "val/ant/3.jpg", "top.txt"]
CLUTTER = ["__MACOSX/train/ant/._1.jpg", "train/ant/.DS_Store", "train/.cache/4.jpg", "train/bee/Thumbs.db"]


def zipped(members, method=zipfile.ZIP_DEFLATED, comment=b""):
    if method == DEFLATE64:
        return zipped_in_deflate64(members)
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.comment = comment
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def zipped_in_deflate64(members):
    """zipfile stores the packed bytes, and writes its directory from the entries as they are at the end."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            packer = inflate64.Deflater()
            archive.writestr(name, packer.deflate(data) + packer.flush())
            entry = archive.getinfo(name)
            entry.compress_type, entry.file_size, entry.CRC = DEFLATE64, len(data), zlib.crc32(data)
    return file.getvalue()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def patched(data, offset, layout, *values, entry=0):
    """With a field of an entry in its directory changed."""
    changed, at = bytearray(data), -1
    for _ in range(entry + 1):
        at = data.index(b"PK\1\2", at + 1)
    struct.pack_into(layout, changed, at + offset, *values)
    return bytes(changed)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    return lambda data, name="set.zip": (tmp_path / name).write_bytes(data)


@pytest.fixture
def tree(write):
    write(zipped({"train/": "", "train/ant/": ""} | {name: name for name in TREE + CLUTTER}))


def contents(pattern, **options):
    listed = files(pattern, **options)
    return dict(zip(map(inner_name, load(listed)), load(listed.fetch()), strict=True))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", sorted(TREE)),
        ("/", sorted(TREE)),
        ("val", ["val/ant/3.jpg"]),
        ("train/ant/", TREE[:2]),
        ("train/LICENSE", ["train/LICENSE"]),
        ("*.txt", ["top.txt"]),
        ("**/*.jpg", [TREE[0], TREE[2], TREE[4]]),
        ("{val,train}/ant/*.{jpg,gif}", [TREE[0], TREE[4]]),
    ],
)
def test_a_pattern_names_members(pattern, expected, tree):
    assert load(files(f"zip://{pattern}::set.zip", split="all").fetch()) == [name.encode() for name in expected]


def test_folders_give_labels(tree):
    labelled = files("zip://train::set.zip", labels="folder")
    assert labelled.classes == ["ant", "bee"]
    assert load(labelled.fetch(field=0)) == [(name.encode(), int("bee" in name)) for name in TREE[:3]]
    check_resume(lambda c: labelled.shuffle().fetch(field=0, concurrency=c), cuts=[1])
    with temporary_access(FetchSettings()) as access:
        assert find(access, ["zip://val::set.zip"]) == [Found("zip://val/ant/3.jpg::set.zip", 13, "ant/3.jpg")]
        for top in ("zip://::set.zip", "zip::set.zip"):
            assert [found.below for found in find(access, [top])] == sorted(TREE)


@pytest.mark.parametrize("pattern", ["none::set.zip", "*.gif::set.zip", "tra::set.zip", "::none.zip", "a::none*.zip"])
def test_a_pattern_that_matches_nothing_is_an_error(pattern, tree):
    with pytest.raises(FileNotFoundError, match="no files match"):
        files(f"zip://{pattern}")


def test_the_archive_may_be_a_pattern_too(write):
    for n in range(3):
        write(zipped({"a": f"a{n}", "b": f"b{n}"}), f"part-{n}.zip")
    write(zipped({"a": "odd"}), "odd[1]{2,3}.zip")
    for archives in ("part-*.zip", "part-{0..2}.zip"):
        assert load(files(f"zip://*::{archives}").fetch()) == [b"a0", b"b0", b"a1", b"b1", b"a2", b"b2"]
        assert load(files(f"zip://b::{archives}").fetch()) == [b"b0", b"b1", b"b2"]
    assert load(files("zip://::odd[1]{2,3}.zip").fetch()) == [b"odd"]
    with pytest.raises(FileNotFoundError, match=r"part-7\.zip"):
        files("zip://*::part-{0,7}.zip")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_whole_and_by_ranges(method, write):
    members = {"empty": b"", "small": b"x", "zeros": bytes(1_000_000), "noise": noise(600_000)}
    write(zipped(members, method))
    assert contents("zip://::set.zip") == members
    with temporary_access(FetchSettings()) as access:
        for name, data in members.items():
            with closing(File(access, f"zip://{name}::set.zip")) as file:
                assert b"".join(file.pieces(len(data) // 2)) == data[len(data) // 2 :]
                for start, stop in [(0, 1), (300_000, 300_010), (5, 550_000), (599_990, 2_000_000)]:
                    assert file.range(start, stop) == data[start:stop]


def test_deflate64_has_longer_matches_than_deflate_and_keeps_none_of_its_input(write):
    members = {"a": bytes(5_000_000), "b": noise(4_000_000)}
    write(data := zipped(members, DEFLATE64))
    assert len(data) < 4_003_000 and contents("zip://::set.zip") == members
    tracemalloc.start()
    try:
        assert unpacked(data, 100_000) == members
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()


def test_deflate64_names_its_extra_and_is_not_skipped(write, monkeypatch):
    write(zipped({"a.csv": b"n\n1\n"}, DEFLATE64))
    assert load(read("set.zip")) == [{"n": "1"}]
    monkeypatch.setitem(sys.modules, "inflate64", None)
    for load_it in (lambda: read("set.zip", errors="skip"), lambda: files("zip://::set.zip").fetch(errors="skip")):
        with pytest.raises(ImportError, match=r"aioloader\[zip\]"):
            load(load_it())


def test_zip64_a_comment_and_a_program_in_front(write, monkeypatch):
    members = {f"{n}.txt": b"%d" % n * 50 for n in range(5)}
    write(b"#!/bin/sh\n" + zipped(members, comment=b"PK\5\6" + bytes(30)))
    assert contents("zip://::set.zip") == members
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    write(data := zipped(members))
    assert b"PK\6\6" in data and contents("zip://::set.zip") == members


@pytest.mark.skipif(not shutil.which("zip"), reason="needs Info-ZIP")
@pytest.mark.parametrize("flags", [[], ["-fz"], ["-fd"], ["-0"], ["-Z", "bzip2"]])
def test_archives_of_the_zip_program(flags, tmp_path):
    members = {"in/a.txt": b"a" * 5000, "in/b.bin": noise(3000)}
    (tmp_path / "in").mkdir()
    for name, data in members.items():
        (tmp_path / name).write_bytes(data)
    subprocess.run(["zip", "-qr", *flags, "set.zip", "in"], check=True)
    assert contents("zip://::set.zip") == members


def test_odd_names(write):
    plain = zipped({"win|ant|1": "1", "/abs//./2": "2", "../up/3": "3", "std::vector?a=b#c": "4", "caf__": "5"})
    write(plain.replace(b"win|ant|1", b"win\\ant\\1").replace(b"caf__", "café".encode()))
    expected = {"win/ant/1": b"1", "abs/2": b"2", "up/3": b"3", "std::vector?a=b#c": b"4", "café": b"5"}
    assert contents("zip://::set.zip") == expected
    write(zipped({"____/1": "1"}).replace(b"____", "表示".encode("cp932")))  # Its second byte is a backslash.
    assert contents("zip://::set.zip", storage={"zip": {"encoding": "cp932"}}) == {"表示/1": b"1"}
    assert list(contents("zip://::set.zip", storage={"zip": {"encoding": "cp437"}}).values()) == [b"1"]
    with pytest.raises(FetchError, match="'encoding'"):
        files("zip://::set.zip")
    entry = zipfile.ZipInfo("__")
    entry.extra = struct.pack("<HHBI", 0x7075, 8, 1, zlib.crc32(b"\xb1\xed")) + "表".encode()
    write(zipped({entry: "1"}).replace(b"__", b"\xb1\xed"))
    assert contents("zip://::set.zip") == {"表": b"1"}
    write(zipped({"a::tar": "1"}))
    with pytest.raises(FetchError, match="chained URL"):
        files("zip://::set.zip")


def test_different_members_of_one_name_are_an_error_if_they_are_asked_for(write):
    members = {"a.1": "old", "a.2": "new", "b.1": "same", "b.2": "same"}
    write(zipped(members).replace(b"a.2", b"a.1").replace(b"b.2", b"b.1"))
    assert list(contents("zip://b*::set.zip").values()) == [b"same"]
    with pytest.raises(FetchError, match=r"a\.1.*several different members"):
        files("zip://::set.zip")
    with pytest.raises(FetchError, match="several different members"):
        load(source(["zip://a.1::set.zip"]).fetch())


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("format", ["jsonl", "parquet", "tar"])
def test_records_are_streamed_resumed_and_sharded(format, method, tmp_path, write):
    write_shards(tmp_path, format, [40, 3], padding=100)
    write(zipped({f"in/{path.name}": path.read_bytes() for path in tmp_path.glob("part*")}, method))
    records = read(f"zip://in/*.{format}::set.zip")
    assert numbers(load(records)) == list(range(43))
    check_resume(lambda _: records.shuffle().map(number), cuts=[20], epochs=1)
    shares = [numbers(load(records.shard(rank=rank, world_size=2, even=None))) for rank in range(2)]
    assert all(shares) and sorted(shares[0] + shares[1]) == list(range(43))
    if format != "parquet":
        assert main(["index", "zip://in::set.zip"]) == 0
    assert sorted(numbers(load(read("zip://in::set.zip", indexed=True).shuffle()))) == list(range(43))


@pytest.mark.slow
def test_workers_read_and_fetch(tmp_path, write, warm_workers):
    write_shards(tmp_path, "parquet", [40, 40])
    members = {path.name: path.read_bytes() for path in sorted(tmp_path.glob("part*"))}
    write(zipped(members))
    assert sorted(numbers(load(read("zip://::set.zip").shard(lanes=2), workers=2))) == list(range(80))
    assert load(files("zip://::set.zip").fetch(), workers=2) == list(members.values())


def test_a_state_fits_a_copy_elsewhere_but_no_other_content(tmp_path, write):
    (tmp_path / "copy").mkdir()
    members = {"a.csv": "n\n1\n2\n3\n", "b.csv": "n\n4\n"}
    write(zipped(members))
    write(zipped(members, zipfile.ZIP_STORED), "copy/set.zip")
    write(zipped(members | {"a.csv": "n\n7\n8\n9\n"}), "other.zip")
    with Loader(read("zip://*.csv::set.zip")) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with Loader(read(f"zip://*.csv::{tmp_path / 'copy/set.zip'}")) as loader:
        loader.load_state_dict(state)
        assert [row["n"] for row in loader] == ["2", "3", "4"]
    with Loader(read("zip://*.csv::other.zip")) as loader, pytest.raises(StateError, match="has changed"):
        loader.load_state_dict(state)
        list(loader)


def test_names_are_those_of_the_members():
    here, there = ([Found(f"zip://{n}/x.csv::{at}") for n in "ab"] for at in ("s.zip", "https://u:p@h/d/s.zip?k=1"))
    assert digest_of_names(here) == digest_of_names(there) != digest_of_names(here[:1])
    assert short_names(here) == short_names(there) == ["a/x.csv", "b/x.csv"]
    assert short_names([Found(f"zip://x::/d/{n}.zip") for n in "ab"]) == ["a.zip/x", "b.zip/x"]
    assert len({sidecar_of(found.location) for found in here}) == 2
    assert sidecar_of(there[0].location).endswith(".aioidx?k=1")


@pytest.mark.parametrize(
    ("location", "shown", "name"),
    [
        ("zip://a@2x.png::https://u:secret@h/s.zip?k=secret", "zip://a@2x.png::https://h/s.zip", "a@2x.png"),
        ("zip://a?b=c::simplecache::ftp://u:secret@[::1]/s", "zip://a?b=c::simplecache::ftp://[::1]/s", "a?b=c"),
        ("zip://a::b:: https://h/s?k=x::secret", "zip://a::b:: https://h/s", "a::b"),
        ("simplecache::https://h/a.csv?secret", "simplecache::https://h/a.csv", "https://h/a.csv"),
        ("mine::ftp://u:x::secret@h/a", "mine::ftp://h/a", "ftp://h/a"),
        ("https://h/a?k=secret::zip://secret", "https://h/a", "https://h/a"),
        ("gzip://::a.csv.gz", "gzip://::a.csv.gz", "a.csv.gz"),
        ("s3://b/std::vector.txt", "s3://b/std::vector.txt", "s3://b/std::vector.txt"),
        ("std::vector.txt", "std::vector.txt", "std::vector.txt"),
    ],
)
def test_a_chain_is_shown_without_secrets(location, shown, name):
    assert redact(location) == shown and inner_name(shown) == name
    assert "::".join(links_of(location)) == location


def test_errors_show_no_secret_and_public_only_allows_no_chain(server, tmp_path, tree, write):
    server.answer = Files(tmp_path)
    write(b"junk", "junk.zip")
    for archive in ("none.zip", "junk.zip", "set.zip"):
        url = f"zip://none::http://me:hush@127.0.0.1:{server.port}/{archive}?key=hush"
        with pytest.raises(FetchError, match=archive) as caught:
            load(source([url]).fetch())
        assert "hush" not in "".join(traceback.format_exception(caught.value)) + caught.value.url
    server.requests.clear()
    for url in ("zip://top.txt::set.zip", f"zip://top.txt::{server.url}/set.zip", f"simplecache::{server.url}/set.zip"):
        with pytest.raises(FetchError, match="public_only"):
            load(source([url]).fetch(public_only=True))
    assert not server.requests


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_remote_member_takes_one_request_and_only_its_own_bytes(method, server, tmp_path, write):
    wanted = {f"train/{n % 3}/{n}.bin": noise(500, n) for n in range(40)}
    write(zipped(wanted | {"large": noise(1_000_000)} | {f"other/{n:090}": "" for n in range(700)}, method))
    served = server.answer = Files(tmp_path)
    listed = files(f"zip://train::{server.url}/set.zip?k=1", labels="folder")
    server.requests.clear()
    served.sent.clear()
    fetched = load(listed.fetch(field=0, concurrency=16, hedge=False))
    assert fetched == [(wanted[name], int(name[6])) for name in sorted(wanted)]
    assert len(server.requests) == len(wanted) + 3  # its size, its end, and the rest of its directory
    assert sum(length for *_, length in served.sent) < 150_000


@pytest.mark.parametrize(
    "method",
    [
        each if each in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2) else pytest.param(each, marks=pytest.mark.slow)
        for each in METHODS
    ],
)
def test_a_connection_that_always_drops_loses_no_progress(method, server, tmp_path, write):
    data = noise(300_000)
    write(zipped({"a": data}, method))
    server.answer = Files(tmp_path, fault=lambda request: 60_000 if request.command == "GET" else None)
    with temporary_access(FetchSettings(retries=2)) as access:
        assert b"".join(File(access, f"zip://a::{server.url}/set.zip").pieces()) == data
    assert sum(length for *_, length in server.answer.sent) < 2 * len(data)


def test_an_archive_without_ranges_is_copied_once(server, tmp_path, write, caplog):
    members = {str(n): noise(20_000, n) for n in range(8)}
    write(inner := zipped(members))
    write(zipped({"inner.zip": inner}), "outer.zip")
    server.answer = Files(tmp_path, ranges=False)
    for archive in (f"{server.url}/set.zip", "zip://inner.zip::outer.zip"):
        assert load(source([f"zip://{name}::{archive}" for name in members]).fetch()) == list(members.values())
    assert len(server.answer.sent) == 2 and "temporary file" in caplog.text


def test_an_archive_in_a_file_system_of_fsspecs(tree, tmp_path):
    fsspec.filesystem("memory").pipe_file("/zips/set.zip", (tmp_path / "set.zip").read_bytes())
    for archive in ("memory://zips/set.zip", "simplecache::memory://zips/*.zip", (tmp_path / "set.zip").as_uri()):
        assert contents(f"zip://::{archive}", split="all") == {name: name.encode() for name in TREE}
    assert load(files("zip://top.txt", storage={"fo": "set.zip"}).fetch()) == [b"top.txt"]
    with pytest.raises(FetchError, match="names no archive"):
        files("zip://top.txt")


@pytest.mark.slow
def test_an_archive_in_a_bucket(s3, tmp_path):
    write_shards(tmp_path, "parquet", [30, 3])
    members = {path.name: path.read_bytes() for path in tmp_path.glob("part*")}
    upload(s3, {"zips/set.zip": zipped(members | {"noise": noise(200_000)}, zipfile.ZIP_STORED)})
    assert contents("zip://part*::s3://data/zips/*.zip", storage=s3) == members
    assert numbers(load(read("zip://*.parquet::s3://data/zips/set.zip", storage=s3))) == list(range(33))


@pytest.mark.parametrize("remote", [False, True])
def test_an_archive_that_changes_is_an_error(remote, server, tmp_path, write):
    server.answer = Files(tmp_path)
    write(zipped({"a": "1", "b": "2"}))
    archive = f"{server.url}/set.zip" if remote else "set.zip"
    with temporary_access(FetchSettings()) as access:
        assert File(access, f"zip://a::{archive}").range(0, 1) == b"1"
        write(zipped({"a": "3", "b": "4"}))
        os.utime("set.zip", (1, 1))
        with pytest.raises(FetchError, match="changed while"):
            File(access, f"zip://b::{archive}").range(0, 1)


PAIR = zipped({"a.csv": "n\n" + "1\n" * 100, "b.csv": "n\n2\n"})
PLAIN = zipped({"a.csv": "n\n1\n"}, zipfile.ZIP_STORED)
HOLDS_ANOTHER = zipped({"inner.zip": PLAIN}, zipfile.ZIP_STORED)
BAD = {
    "is encrypted": patched(PAIR, 8, "<H", 1),
    "PPMd": patched(PAIR, 10, "<H", 98),
    "CRC is wrong": PLAIN.replace(b"n\n1\n", b"n\n7\n"),
    "no zip archive": PAIR[:-30],
    "truncated or damaged": HOLDS_ANOTHER[: HOLDS_ANOTHER.rindex(b"PK\1\2")],
    "members overlap": patched(PAIR, 42, "<I", 0, entry=1),
    "lies outside": patched(PAIR, 20, "<I", 1 << 30),
    "like a zip bomb": patched(PAIR, 24, "<I", 1 << 29),
    "shorter than": patched(PAIR, 24, "<I", 5000),
    "1 members of 2": patched(PAIR, 32, "<H", 51),
    "header does not match": PAIR.replace(b"a.csv", b"c.csv", 1),
    "symbolic link": patched(patched(PAIR, 5, "B", 3), 38, "<I", 0o120777 << 16),
    "split archive": PAIR[:-18] + b"\1" + PAIR[-17:],
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_archive_is_refused_with_its_reason(words, write):
    write(BAD[words])
    with pytest.raises(FetchError, match=words):
        load(source(["zip://a.csv::set.zip"]).fetch())
    with pytest.raises(FormatError, match=words) as caught:
        load(read("zip://a.csv::set.zip"))
    assert "set.zip" in pickle.loads(pickle.dumps(caught.value)).file


def test_a_bad_member_can_be_skipped(write):
    write(BAD["is encrypted"])
    assert load(files("zip://::set.zip").fetch(errors="skip")) == [b"n\n2\n"]
    assert load(read("zip://::set.zip", errors="skip")) == [{"n": "2"}]


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_bomb_takes_little_memory(method, write):
    write(honest := zipped({"a": bytes(60_000_000 if method == DEFLATE64 else 20_000_000)}, method))
    write(patched(honest, 24, "<I", 1000), "lying.zip")
    load(source(["set.zip"]).fetch())
    tracemalloc.start()
    try:
        for archive, words in (("set.zip", "max_bytes"), ("lying.zip", "CRC is wrong")):
            with pytest.raises(FetchError, match=words):
                load(source([f"zip://a::{archive}"]).fetch(max_bytes=100_000))
        assert tracemalloc.get_traced_memory()[1] < (50_000_000 if method == DEFLATE64 else 10_000_000)
    finally:
        tracemalloc.stop()


def unpacked(data, step):
    directory = ZipDirectory(data[-TAIL:], len(data), None)
    directory.parse(data[directory.start : directory.stop])
    found = {}
    for name, _ in directory.sizes(""):
        (member := directory.member(name)).check_readable()
        unpacker, found[name] = MemberUnpacker(member), b""
        while unpacker.position < member.size:
            if unpacker.needs_input:
                unpacker.feed(data[unpacker.offset : min(unpacker.offset + step, member.stop)])
            found[name] += unpacker.take()
    return found


@given(
    st.dictionaries(st.text("abé表", min_size=1, max_size=5), st.binary(max_size=40).map(lambda b: b * 9), max_size=4),
    st.sampled_from(METHODS),
    st.integers(1, 200),
)
def test_members_do_not_depend_on_how_the_bytes_are_cut(members, method, step):
    assert unpacked(zipped(members, method), step) == members


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_damaged_archive_is_right_or_refused(method, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    members = {"a/1.txt": b"one " * 30, "é.bin": noise(40)}
    whole, chance = zipped(members, method), random.Random(method)
    for at in range(len(whole)):
        changes = (bytes([whole[at] ^ 1]), b"\0" * 4, b"\xff" * 8, chance.randbytes(2))
        for data in (whole[:at], *(whole[:at] + change + whole[at + len(change) :] for change in changes)):
            try:
                assert unpacked(data, 64) == members
            except ZipProblem:
                continue
