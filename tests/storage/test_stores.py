"""Buckets on a real S3 server, and other schemes through fsspec."""

import asyncio
from contextlib import closing
from pathlib import Path

import boto3
import fsspec
import pytest

from aioloader import FetchError, Loader, files, read, source, tokens
from aioloader.cli.main import main
from aioloader.executors.thread_group import ThreadGroup
from aioloader.observe.meters import Meter
from aioloader.storage.client import Client
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import NETWORK_PIECE
from bench.s3 import KEYS, bucket
from tests.resume import check_resume
from tests.shards import FORMATS, Files, number, numbers, write_shards
from tests.support import load


def upload(s3, contents, name="data"):
    async def put_all():
        store, keys = bucket(s3, name), list(contents)
        for at in range(0, len(keys), 16):
            await asyncio.gather(*(store.put_async(key, contents[key]) for key in keys[at : at + 16]))

    asyncio.run(put_all())


@pytest.mark.slow
@pytest.mark.parametrize("extension", [*FORMATS, "jsonl.zst"])
def test_every_format_from_s3(extension, s3, tmp_path):
    pattern = write_shards(tmp_path, extension, [200, 3, 20], padding=1500)
    upload(s3, {f"{extension}s/{path.name}": path.read_bytes() for path in tmp_path.glob("part*")})
    root = f"s3://data/{extension}s"
    for each in (f"{root}/{pattern}", f"{root}/part-*", f"{root}/"):
        assert numbers(load(read(each, storage=s3))) == list(range(223))
    check_resume(lambda c: read(f"{root}/", storage=s3).shuffle().map(number, concurrency=c), cuts=[150], epochs=1)
    if "." not in extension:
        assert main(["index", root, *(f"--storage={key}={value}" for key, value in s3.items())]) == 0
        assert numbers(load(read(root, storage=s3, indexed=True))) == list(range(223))


@pytest.mark.slow
def test_a_listing_goes_past_a_thousand_keys_and_has_labels(s3):
    contents = {f"tree/{'cat' if n % 3 else 'dog'}/{n:04} #?é%41.txt": b"%d" % n for n in range(1100)}
    upload(s3, contents | {"tree/cat/._junk": b"x", "tree/README": b"x", "tree2/cat/a.txt": b"x"})
    listed = files("s3://data/tree", labels="folder", storage=s3)
    assert listed.classes == ["cat", "dog"]
    assert load(listed.fetch(field=0)) == [(contents[key], int("dog" in key)) for key in sorted(contents)]
    assert len(Loader(files("s3://data/tree/*/000[0-4]*.txt", storage=s3))) == 5
    assert len(Loader(files("s3://data/tree/**/*.txt", storage=s3))) == 1100
    for nothing in ("s3://data/tre", "s3://data/tree/*.txt", "s3://data/none/a.tar"):
        with pytest.raises(FetchError, match="no files match"):
            files(nothing, storage=s3)


@pytest.mark.slow
def test_an_empty_folder_is_no_sample_and_an_empty_file_is_one(s3):
    upload(s3, {"marked/a/full": b"x", "marked/a/empty": b""})
    login = boto3.Session(*KEYS.values(), region_name="us-east-1")
    with closing(login.client("s3", endpoint_url=s3["endpoint"])) as client:
        for marker in ("marked/", "marked/a/", "marked/b/"):
            client.put_object(Bucket="data", Key=marker)
    assert load(files("s3://data/marked/", storage=s3).fetch()) == [b"", b"x"]


@pytest.mark.slow
def test_credentials_from_the_environment_a_profile_or_none(s3, tmp_path, monkeypatch):
    for name in ("data", "open"):
        upload(s3, {"who.jsonl": b'{"n": 1}'}, name)
    anonymous = {"endpoint": s3["endpoint"], "skip_signature": True}
    assert numbers(load(read("s3://open/who.jsonl", storage=anonymous))) == [1]
    for wrong in (anonymous, s3 | {"secret_access_key": "wrong-secret"}):
        with pytest.raises(FetchError, match=r"s3://data/who\.jsonl: HTTP 403.*credentials") as caught:
            load(read("s3://data/who.jsonl", storage=wrong))
        assert "wrong-secret" not in str(caught.value)
    lines = "".join(f"aws_{key} = {value}\n" for key, value in KEYS.items())
    (tmp_path / "config").write_text(f"[profile work]\nregion = us-east-1\nendpoint_url = {s3['endpoint']}\n{lines}")
    with monkeypatch.context() as environment:
        environment.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        assert numbers(load(read("s3://data/who.jsonl", storage={"profile": "work"}))) == [1]
        environment.setenv("AWS_PROFILE", "work")
        assert numbers(load(read("s3://data/who.jsonl"))) == [1]
    for key, value in {**KEYS, "endpoint_url": s3["endpoint"]}.items():
        monkeypatch.setenv(f"AWS_{key.upper()}", value)
    assert load(source(["s3://data/who.jsonl"]).fetch()) == [b'{"n": 1}']


@pytest.mark.slow
def test_fetch_skips_a_missing_object_and_refuses_a_large_one(s3):
    upload(s3, {"small": b"x", "large": bytes(2000)})
    urls = [f"s3://data/{key}" for key in ("missing", "small", "large")]
    with Loader(source(urls).fetch(storage=s3, errors="skip", max_bytes=1000)) as loader:
        assert list(loader) == [b"x"]
        assert loader.skipped[0].error.status == 404 and "max_bytes" in str(loader.skipped[1].error)


@pytest.mark.slow
def test_tokens_from_s3(s3):
    golden = Path(__file__).parent.parent / "golden"
    upload(s3, {f"tokens/{path.name}": path.read_bytes() for path in golden.glob("megatron.*")})
    upload(s3, {"bare.bin": bytes(range(4))})
    for pattern in ("s3://data/tokens", "s3://data/tokens/*", "s3://data/tokens/megatron.bin"):
        rows = load(tokens(pattern, 25, storage=s3).shuffle())
        assert sorted(token for row in rows for token in row["input_ids"]) == list(range(60_000, 60_100))
    assert load(tokens("s3://data/bare.bin", 4, "uint8", storage=s3))[0]["input_ids"].tolist() == [0, 1, 2, 3]


def length_of(record):
    return len(record["text"])


@pytest.mark.slow
def test_worker_processes_finish_after_the_parent_has_used_s3(s3):
    upload(s3, {"workers.jsonl": b'{"text": "abc"}\n' * 50})
    assert load(read("s3://data/workers.jsonl", storage=s3).map(length_of, on="process", concurrency=2)) == [3] * 50


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_kind_of_bucket_is_tried_again_at_its_own_endpoint(scheme, server, tmp_path):
    write_shards(tmp_path, "jsonl", [3])
    files = Files(tmp_path, fault=lambda _: "503" if len(server.requests) % 2 else None)

    def answer(request):
        request.path = request.path.replace("%2D", "-").replace("%2E", ".")
        reply = request.reply
        request.reply = lambda *given, **more: reply(*given, **more, Last_Modified="Mon, 01 Jan 2024 00:00:00 GMT")
        files(request)
        del request.reply

    server.answer = answer
    own = {"s3": {"endpoint": server.url}, "gs": {"base_url": server.url}}
    storage = own.get(scheme, {"endpoint": server.url, "account_name": "a"}) | {"skip_signature": True}
    url = f"{scheme}://bucket/part-000.jsonl"
    assert numbers(load(read(url, storage=storage))) == [0, 1, 2]
    assert load(source([url]).fetch(storage=storage)) == [(tmp_path / "part-000.jsonl").read_bytes()]


async def test_reading_several_objects_at_once_leaves_the_pieces_large(server):
    server.answer = lambda request: request.reply(
        body=bytes(2 * NETWORK_PIECE), ETag='"1"', Last_Modified="Mon, 01 Jan 2024 00:00:00 GMT"
    )
    settings = FetchSettings().with_storage({"endpoint": server.url, "skip_signature": True})

    async def first_piece():
        with closing(await store.open("s3://bucket/a", 0, None)) as body:
            return await body.read()

    client = Client(settings, ThreadGroup(), 8, Meter("test"))
    store = client.store("s3://bucket")
    await asyncio.gather(*(first_piece() for _ in range(8)))
    piece = await first_piece()
    await client.close()
    assert len(piece) >= NETWORK_PIECE


@pytest.mark.parametrize("extension", ["tar", pytest.param("parquet", marks=pytest.mark.slow)])
def test_any_other_scheme_goes_through_fsspec(extension, tmp_path):
    pattern = write_shards(tmp_path, extension, [300, 3], padding=1000)
    memory = fsspec.filesystem("memory")
    for path in tmp_path.iterdir():
        memory.pipe_file(f"/{extension}/in/{path.name}", path.read_bytes())
        memory.pipe_file(f"/odd-{extension}/#?{path.name}", path.read_bytes())
    assert len(load(read(f"memory://odd-{extension}/"))) == 303
    root = f"memory://{extension}"
    for each in (f"{root}/in/{pattern}", f"{root}/*/*.{extension}", root):
        assert numbers(load(read(each))) == list(range(303))
    check_resume(lambda _: read(root).map(number), cuts=[200], epochs=1)
    assert load(files(root).fetch()) == [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    with pytest.raises(FetchError, match="no files match"):
        read(f"{root}/none.tar")
    with pytest.raises(FetchError, match="nosuch"):
        read("nosuch://a/b.tar")


def test_a_stream_from_the_start_asks_for_a_range(server, tmp_path):
    url, served = f"{server.url}/{write_shards(tmp_path, 'jsonl', [50])}", Files(tmp_path)
    server.answer = lambda request: served(request) if request.headers["Range"] else request.reply(400)
    assert numbers(load(read(url))) == list(range(50))
    assert served.sent == [("part-000.jsonl", 0, (tmp_path / "part-000.jsonl").stat().st_size)]


RANGE_ANSWERS = {
    **{f"refuses with {status}": lambda request, status=status: request.reply(status) for status in (400, 416, 501)},
    "gives a part of an untold whole": lambda request: request.reply(206, b'{"n": 0}\n', Content_Range="bytes 0-8/*"),
    "gives an empty range": lambda request: request.reply(206, Content_Range="bytes 0--1/0"),
}


@pytest.mark.parametrize("count", [0, 50])
@pytest.mark.parametrize("kind", ["serves", "ignores", *RANGE_ANSWERS])
def test_a_stream_is_whole_whatever_the_server_makes_of_a_range(kind, count, server, tmp_path):
    url, served = f"{server.url}/{write_shards(tmp_path, 'jsonl', [count])}", Files(tmp_path, ranges=kind != "ignores")
    server.answer = lambda request: (RANGE_ANSWERS.get(kind, served) if request.headers["Range"] else served)(request)
    assert numbers(load(read(url, retries=0))) == list(range(count))
