"""Schemes and chained URLs that go through fsspec, and folders that refuse to be asked about."""

import gzip
import traceback
from contextlib import closing

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from aioloader import FetchError, FormatError, files, read, source
from aioloader.cli.main import main
from aioloader.storage.file import File, temporary_access
from aioloader.storage.settings import FetchSettings
from tests.resume import check_resume
from tests.shards import compress, number, numbers, tar_of, write_shards
from tests.support import load

MEMORY = MemoryFileSystem()


class FarFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.before("range", (start, end))
        return MEMORY.cat_file(self.path, start, end)


class FarFileSystem(AbstractFileSystem):
    """The files in memory, behind requests as in a bucket. `before` is told of each."""

    protocol, root_marker, cachable = "far", "/", False

    def before(self, kind, what):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return MEMORY._strip_protocol(path.removeprefix("far://"))

    def ls(self, path, detail=True):
        self.before("ls", self._strip_protocol(path))
        return MEMORY.ls(self._strip_protocol(path), detail)

    def info(self, path):
        self.before("info", self._strip_protocol(path))
        return MEMORY.info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **options):
        return FarFile(self, path, mode, size=self.info(path)["size"])


@pytest.fixture(autouse=True)
def far(monkeypatch, tmp_path):
    fsspec.register_implementation("far", FarFileSystem, clobber=True)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.chdir(tmp_path)
    return lambda before: monkeypatch.setattr(FarFileSystem, "before", before)


@pytest.fixture
def shards(tmp_path):
    write_shards(tmp_path, "jsonl", [10, 10, 10])
    found = {f"{n}/part.jsonl": path.read_bytes() for n, path in enumerate(sorted(tmp_path.iterdir()))}
    MEMORY.pipe({f"/in/{name}": data for name, data in found.items()})
    return found


def test_members_of_a_tar(shards, tmp_path):
    MEMORY.pipe_file("/a.tar", data := tar_of([(f"top/{name}", data) for name, data in shards.items()]))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(data))
    for archive in ("memory://a.tar", "a.tar.gz", "memory://*.tar"):
        assert numbers(load(read(f"tar://top/1/part.jsonl::{archive}"))) == list(range(10, 20))
        for pattern in ("", "top", "top/*/*.jsonl", "top/{0..2}/part.jsonl"):
            assert load(files(f"tar://{pattern}::{archive}").fetch(concurrency=3)) == list(shards.values())
    assert files("tar://top::memory://a.tar", labels="folder").classes == ["0", "1", "2"]
    check_resume(lambda _: read("tar://::memory://a.tar").shuffle().map(number), cuts=[15], epochs=1)
    MEMORY.pipe_file("/dot.tar", tar_of([(f"./{name}", data) for name, data in shards.items()]))
    assert files("tar://::memory://dot.tar", labels="folder").classes == ["0", "1", "2"]
    assert numbers(load(read("tar://*/*.jsonl::memory://dot.tar"))) == list(range(30))
    for nothing in ("tar://none::memory://a.tar", "tar://top::memory://none.tar"):
        with pytest.raises(FileNotFoundError, match="no files match"):
            files(nothing)
    with pytest.raises(FetchError, match="ReadError"):
        files("tar://::memory://in/0/part.jsonl")


@pytest.mark.parametrize("cache", ["simplecache", "simplecache://", "filecache"])
def test_each_scheme_gets_its_own_options(cache, shards, far, tmp_path):
    seen = []
    far(lambda system, *_: seen.append(system.storage_options))
    storage = {cache.removesuffix("://"): {"cache_storage": str(tmp_path / "kept")}, "far": {"key": "k"}}
    for pattern in ("in", "in/*/*.jsonl"):
        assert numbers(load(read(f"{cache}::far://{pattern}", storage=storage))) == list(range(30))
    assert load(files(f"{cache}::far://in", storage=storage).fetch()) == list(shards.values())
    assert seen and all(options == {"key": "k"} for options in seen)
    assert set(shards.values()) <= {path.read_bytes() for path in (tmp_path / "kept").iterdir()}


@pytest.mark.parametrize("cache", ["filecache", "blockcache"])
def test_a_file_behind_a_cache_needs_no_listing(cache, shards, far, tmp_path):
    asked = []
    far(lambda _, kind, what: asked.append(kind))
    storage = {cache: {"cache_storage": str(tmp_path / "kept")}}
    assert numbers(load(read(f"{cache}::far://in/0/part.jsonl", storage=storage))) == list(range(10))
    assert "range" in asked and "ls" not in asked


def test_a_file_behind_a_cache_keeps_an_index(shards, tmp_path):
    storage = {"simplecache": {"cache_storage": str(tmp_path / "kept")}}
    assert main(["index", "memory://in"]) == 0
    assert numbers(load(read("simplecache::memory://in", storage=storage, indexed=True))) == list(range(30))


@pytest.mark.parametrize(("scheme", "suffix"), [("gzip", "gz"), ("bz2", "bz2"), ("xz", "xz"), ("zstd", "zst")])
def test_a_compression_is_a_link(scheme, suffix, shards, tmp_path):
    plain, name = b"".join(shards.values()), f"all.jsonl.{suffix}"
    (tmp_path / name).write_bytes(packed := compress(suffix, plain))
    MEMORY.pipe({f"/z/{name}": packed, "/cut": packed[:-9]})
    for url in (f"://::{name}", f"::*.{suffix}", f"://all.jsonl::{name}", "://::memory://z", f"::memory://z/{name}"):
        assert load(files(scheme + url).fetch()) == [plain]
        assert numbers(load(read(scheme + url))) == list(range(30))
    check_resume(lambda _: read(f"{scheme}://::{name}").map(number), cuts=[15], epochs=1)
    with pytest.raises(FetchError, match="max_bytes"):
        load(source([f"{scheme}://::{name}"]).fetch(max_bytes=len(plain) - 1))
    with pytest.raises(FormatError, match="truncated"):
        load(source([f"{scheme}://::memory://cut"]).fetch())


def test_fsspecs_own_error_shows_no_secret(far):
    def refuse(*_):
        raise ValueError(f"cannot open far://me:{secret}@host/a.tar?key={secret}")

    far(refuse)
    secret = "hush"
    with pytest.raises(FetchError, match=r"cannot open far://host/a\.tar") as caught:
        files(f"tar://x::far://me:{secret}@host/a.tar")
    assert secret not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("error", [PermissionError, OSError, FileNotFoundError])
def test_a_folder_that_cannot_be_listed_is_an_error(error, shards, far):
    def refuse(_, kind, what):
        if (kind, what) == ("ls", "/in/1"):
            raise error("refused")

    far(refuse)
    with pytest.raises(FetchError, match=r"refused|is gone"):
        read("far://in", retries=1)


def test_a_listing_goes_on_after_a_failure(shards, far):
    asked = []

    def fail_at_first(_, kind, what):
        asked.extend([what] * (kind == "ls"))
        if kind == "ls" and what != "/in" and asked.count(what) == 1:
            raise OSError("dropped")

    far(fail_at_first)
    assert load(files("far://in")) == [f"far://in/{name}" for name in shards]
    assert len(asked) == 7


def test_ranges_are_exact(far):
    MEMORY.pipe_file("/large", data := bytes(range(256)) * 30_000)
    asked = []
    far(lambda _, kind, what: kind == "range" and asked.append(what))
    with temporary_access(FetchSettings()) as access, closing(File(access, "far://large")) as file:
        assert file.range(1000, 3000) == data[1000:3000] and asked == [(1000, 3000)]
        asked.clear()
        assert b"".join(file.pieces()) == data
    assert sum(min(stop, len(data)) - start for start, stop in asked) == len(data)


def test_a_slow_link_gets_requests_that_end_within_the_timeout(far, gate):
    MEMORY.pipe_file("/large", data := bytes(range(256)) * 1500)
    far(lambda _, kind, what: kind == "range" and what[1] - what[0] > 100_000 and gate.wait())
    with temporary_access(FetchSettings(timeout=0.2, retries=50)) as access:
        try:
            assert b"".join(File(access, "far://large").pieces()) == data
        finally:
            gate.set()


def test_a_folder_whose_own_name_is_forbidden(server):
    modified = "<LastModified>2024-01-01T00:00:00Z</LastModified>"
    entry = f"<Contents><Key>train/a.jsonl</Key><Size>9</Size>{modified}</Contents>"

    def answer(request):
        if "list-type" not in request.path:
            return request.reply(403)
        request.reply(body=f"<ListBucketResult>{entry * ('prefix=train' in request.path)}</ListBucketResult>".encode())

    server.answer = answer
    storage = {"endpoint": server.url, "skip_signature": True}
    assert load(files("s3://b/train", storage=storage)) == ["s3://b/train/a.jsonl"]
    with pytest.raises(FetchError, match=r"s3://b/val\.jsonl: HTTP 403"):
        files("s3://b/val.jsonl", storage=storage)
