"""`read` over a network that fails, by HTTP and by the S3 protocol."""

import random
import threading
from importlib.util import find_spec

import pyarrow.parquet
import pytest

from aioloader import FetchError, Loader, SampleTimeout, read
from aioloader.cli.main import main
from tests.resume import check_resume
from tests.shards import FORMATS, Files, number, numbers, rows, write_shards
from tests.support import eventually, load, run_script, until_error

S3 = pytest.param("s3", marks=pytest.mark.skipif(not find_spec("obstore"), reason="obstore is not installed"))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(params=["http", S3])
def remote(request, server):
    """`read` of the test server's files."""
    storage = {"endpoint": server.url, "skip_signature": True} if request.param == "s3" else None
    root = server.url if request.param == "http" else "s3://bucket"
    return lambda pattern, **options: read(f"{root}/{pattern}", storage=storage, **options)


@pytest.mark.parametrize("extension", ["tar", "parquet", *slow(*sorted({*FORMATS, "tar.gz"} - {"tar", "parquet"}))])
def test_every_format_from_nginx(extension, nginx):
    folder, url = nginx
    pattern = write_shards(folder / "formats", extension, [300, 2, 50], padding=1500)
    remote = f"{url}/formats/{pattern}"
    whole = check_resume(lambda c: read(remote).shuffle().map(number, concurrency=c), cuts=[5, 250], epochs=1)
    assert sorted(whole) == list(range(352))
    if "." not in extension:
        assert main(["index", str(folder / "formats" / pattern)]) == 0
        assert numbers(load(read(remote, indexed=True))) == list(range(352))


@pytest.mark.parametrize("extension", ["tar", *slow("jsonl.gz", "parquet")])
def test_one_request_in_five_fails_and_every_record_comes_once(extension, remote, server, tmp_path):
    pattern, dice = write_shards(tmp_path, extension, [30] * 40, padding=500), random.Random(0)
    server.answer = Files(
        tmp_path, fault=lambda _: dice.choice(["503", "stall", "drop", 100, 9000]) if dice.random() < 0.2 else None
    )
    with Loader(remote(pattern, timeout=0.5)) as loader:
        assert numbers(loader) == list(range(1200))
        assert loader.stats()["read"].retries > 0


def test_a_dropped_connection_resumes_at_its_byte(server, tmp_path):
    pattern = write_shards(tmp_path, "tar", [50], padding=500)
    files = server.answer = Files(tmp_path, fault=lambda _: 30_001)
    assert numbers(load(read(f"{server.url}/{pattern}", retries=1))) == list(range(50))
    assert [start for _, start, _ in files.sent] == list(range(0, (tmp_path / "part-000.tar").stat().st_size, 30_001))


@pytest.mark.parametrize("versions", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_plain_server_is_read_on_and_a_changed_file_is_never_spliced(ranges, versions, remote, server, tmp_path):
    pattern, path = write_shards(tmp_path, "jsonl", [3000], padding=500), tmp_path / "part-000.jsonl"
    change = False

    def fault(request):
        if files.sent and change:
            path.write_bytes(path.read_bytes().replace(b"a", b"b"))
        return None if files.sent else 2_500_000

    files = server.answer = Files(tmp_path, ranges=ranges, versions=versions, fault=fault)
    assert load(remote(pattern)) == rows(range(3000), 500)
    change, files.sent = True, []
    found, error = until_error(Loader(remote(pattern)))
    assert isinstance(error, FetchError) and "changed while it was being read" in str(error)
    assert found == rows(range(len(found)), 500)


@pytest.mark.slow
def test_a_paused_consumer_loses_nothing_when_the_server_hangs_up(remote, server, tmp_path):
    pattern = write_shards(tmp_path, "jsonl", [3000], padding=5000)
    files = Files(tmp_path)
    server.answer = lambda request: (request.connection.settimeout(0.5), files(request))
    with Loader(remote(pattern, timeout=0.4, retries=1), memory="1MiB") as loader:
        records = iter(loader)
        first = next(records)
        assert eventually(lambda: not server.open)
        assert numbers([first, *records]) == list(range(3000))
    assert files.sent[-1][1] > 0


def test_retries_are_bounded_and_the_error_names_the_url_without_its_secrets(server):
    server.answer = lambda request: request.reply(500)
    _, error = until_error(Loader(read(f"{server.url}/a.tar?token=secret", retries=2)))
    assert isinstance(error, FetchError) and error.status == 500 and len(server.requests) == 3
    assert f"{server.url}/a.tar" in str(error) and "secret" not in f"{error}{error.__notes__}"
    server.answer = lambda request: server.closing.wait()
    with pytest.raises(SampleTimeout, match=r"timeout=0\.1"):
        load(read(f"{server.url}/a.tar", retries=0, timeout=0.1))


def test_several_files_are_read_at_once_and_timing_does_not_change_the_order(server, tmp_path):
    pattern, third_asked = write_shards(tmp_path, "csv", [3] * 5), threading.Event()

    def fault(request):
        if "003" in request.path:
            third_asked.set()
        assert "001" not in request.path or third_asked.wait(20)

    server.answer = Files(tmp_path, fault=fault)
    assert numbers(load(read(f"{server.url}/{pattern}", storage={"headers": {"X-Key": "k"}}))) == list(range(15))
    assert [headers["X-Key"] for _, headers in server.requests] == ["k"] * 5


@pytest.mark.parametrize("extension", ["tar", *slow("parquet", "msgpack", "csv", "jsonl.gz")])
def test_a_resume_seeks_or_rereads_one_compressed_file(extension, server, tmp_path):
    url = f"{server.url}/{write_shards(tmp_path, extension, [2000] * 3, padding=3000)}"
    server.answer = Files(tmp_path)
    with Loader(read(url).take(5800)) as first, Loader(read(url).take(5800)) as second:
        for _ in zip(range(5700), first, strict=False):
            pass
        state = first.state_dict()
        first.close()
        files = server.answer = Files(tmp_path)
        second.load_state_dict(state)
        assert numbers(second) == list(range(5700, 5800))
    size = (tmp_path / f"part-002.{extension}").stat().st_size
    assert {name for name, _, _ in files.sent} == {f"part-002.{extension}"}
    assert sum(length for _, _, length in files.sent) <= (size if "." in extension else size / 2)


def test_parquet_downloads_only_the_columns_asked_for(remote, server, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(range(3000), 1000)), tmp_path / "a.parquet", 500)
    files = server.answer = Files(tmp_path)
    assert load(remote("a.parquet", columns=["n"])) == [{"n": str(n)} for n in range(3000)]
    assert sum(length for _, _, length in files.sent) < (tmp_path / "a.parquet").stat().st_size / 20


def test_parquet_from_a_server_without_ranges_or_head_is_downloaded_a_few_times_at_most(server, tmp_path):
    pattern = write_shards(tmp_path, "parquet", [700], padding=500)
    files = server.answer = Files(tmp_path, ranges=False, head=False)
    assert numbers(load(read(f"{server.url}/{pattern}"))) == list(range(700)) and len(files.sent) <= 3


@pytest.mark.parametrize("scheme", ["http", pytest.param("s3", marks=[*S3.marks, pytest.mark.slow])])
def test_leaving_a_remote_stream_says_nothing_even_if_it_is_stalled(scheme, server, tmp_path):
    pattern = write_shards(tmp_path, "tar", [2000] * 3, padding=2000)
    server.answer = Files(tmp_path, fault=lambda request: "stall" if "001" in request.path else None)
    code = """
        import sys, aioloader
        storage = {"endpoint": sys.argv[2], "skip_signature": True} if sys.argv[1].startswith("s3") else None
        loader = aioloader.Loader(aioloader.read(sys.argv[1], storage=storage))
        for epoch in range(2):
            for record in loader:
                print(record["__key__"])
                break
    """
    done = run_script(tmp_path, code, f"{server.url if scheme == 'http' else 's3://bucket'}/{pattern}", server.url)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n0\n", "")
