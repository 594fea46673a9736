"""Where data may send `fetch`, and where credentials go. Every address here is a loopback server of the test's own."""

import json
import tarfile
import traceback
import zipfile

import pytest

import aioloader
from aioloader import FetchError, Loader, connect, files, mix, read, source
from aioloader.storage import connections
from tests.server import Server
from tests.shards import Files
from tests.support import load

KEY = {"X-Key": "secret"}


@pytest.fixture
def other():
    with Server() as running:
        yield running


@pytest.fixture
def table(tmp_path, server):
    """Writes a table of locations, which `server` serves too. Gives its path and its URL."""
    server.answer = Files(tmp_path)
    (tmp_path / "file").write_text("data")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive, tarfile.open(tmp_path / "set.tar", "w") as tar:
        archive.write(tmp_path / "file", "file")
        tar.add(tmp_path / "file", "file")

    def write(*locations, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps({"url": str(each)}) + "\n" for each in locations))
        return tmp_path / name, f"{server.url}/{name}"

    return write


def fetched(pipeline, **options):
    """The bodies, and the reason for each location that was refused."""
    with Loader(pipeline.fetch(field="url", errors="skip", retries=0, **options)) as loader:
        return [row["url"] for row in loader], [str(skip.error) for skip in loader.skipped]


def test_only_a_local_table_may_name_local_files(table, tmp_path, server):
    file = tmp_path / "file"
    local = [file, file.as_uri(), f"zip://file::{tmp_path}/set.zip", f"tar://file::{tmp_path}/set.tar"]
    path, url = table(*local)
    assert fetched(read(path)) == fetched(read(url), public_only=False) == ([b"data"] * 4, [])
    table(
        *local,
        f" {file.as_uri()}",
        f"local://{file}",
        f"simplecache::{file}",
        f"tar://file::{tmp_path}/set.tar::s3://b/k",
    )
    storage = {"endpoint": server.url, "skip_signature": True, "s3": {"endpoint_url": server.url, "anon": True}}
    bodies, reasons = fetched(read(url, cache=tmp_path / "cache").map(dict), storage=storage)
    assert bodies == [] and len(reasons) == 8 and all("public_only=False" in each for each in reasons)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("form", ["{}/a", " {}/a", "zip://a::{}/a.zip", "tar://a::{}/a.tar", "simplecache::{}/a"])
def test_no_table_may_name_another_private_address(table, other, remote, form):
    bodies, (reason,) = fetched(read(table(form.format(other.url))[remote]))
    assert bodies == [] and "public_only=False" in reason and other.connections == 0


def test_a_table_may_name_its_own_origin_a_bucket_and_a_public_host(table, server, other, monkeypatch):
    _, url = table(f"{server.url}/file", f"zip://file::{server.url}/set.zip", "s3://bucket/file", f"{other.url}/a")
    storage = {"endpoint": server.url, "skip_signature": True}
    assert fetched(read(url), storage=storage)[0] == [b"data"] * 3
    monkeypatch.setattr(connections, "is_public", "127.0.0.1".__eq__)
    assert fetched(read(url), storage=storage) == ([b"data"] * 3 + [b"/a"], [])


def test_each_sample_has_the_reach_of_its_own_table(table, tmp_path, server, other):
    locations = [str(tmp_path / "file"), f"{server.url}/file", f"{other.url}/a"]
    path, url = table(*locations)

    def allowed(pipeline):
        rows = load(pipeline.fetch(field="url", into="body", errors="skip"))
        return sorted(locations.index(row["url"]) for row in rows)

    assert allowed(read([path, url])) == [0, 1]
    assert allowed(mix([read(url), source([{"url": each} for each in locations])], until="last")) == [0, 1, 1, 2]
    assert allowed(read([path, url]).batch(6, collate=list).flat_map(list)) == []
    with aioloader.Writer(str(tmp_path / "rows-{}.msgpack")) as writer:
        for each in locations:
            writer.write({"url": each})
    assert allowed(read(f"{server.url}/rows-0.msgpack", indexed=True).shuffle()) == [1]


def test_a_server_may_name_neither_local_files_nor_private_addresses(tmp_path, other):
    (tmp_path / "file").write_text("data")
    with aioloader.Server(source([{"url": str(tmp_path / "file")}, {"url": other.url}]), port=0, token="t") as served:
        assert fetched(connect(served.address, token="t"))[0] == []
        assert fetched(connect(served.address, token="t"), public_only=False) == ([b"data", b"/"], [])


@pytest.mark.parametrize("proxied", [False, True])
def test_no_redirect_leads_from_a_public_host_to_a_private_one(server, other, proxied, monkeypatch):
    """Only the first address to be judged counts as public."""
    target = f"http://inside.test:{other.port}/a.jsonl"
    server.answer = lambda r: r.reply(body=b'{"n": 1}') if r.path == target else r.reply(302, Location=target)
    other.answer = lambda request: request.reply(body=b'{"n": 1}')
    verdicts = iter(())
    monkeypatch.setattr(connections, "is_public", lambda address: next(verdicts, False))
    storage = {"resolver": lambda host: ["127.0.0.1"], "proxy": server.url if proxied else ""}
    url = f"http://outside.test:{server.port}/a.jsonl"
    for pipeline in (source([url]).fetch(storage=storage), read(url, storage=storage)):
        verdicts = iter([True])
        with pytest.raises(FetchError, match="from a public host to a private address"):
            load(pipeline)
    assert other.connections == 0 and target not in server.counts
    verdicts = iter([True])
    assert load(source([url]).fetch(storage=storage, public_only=False)) == [b'{"n": 1}']
    assert load(read(url, storage=storage | {"private_redirects": True})) == [{"n": 1}]


def keys_at(server):
    return {headers["X-Key"] for _, headers in server.requests}


def test_a_second_origin_for_credentials_raises_before_any_request(server, other):
    urls, storage = [f"{server.url}/a.csv", f"zip://a.csv::{other.url}/a.zip"], {"headers": KEY}
    for start in (read, files, lambda urls, storage: source(urls).shuffle().fetch(storage=storage)):
        with pytest.raises(ValueError, match=r"more than one origin.*for each origin"):
            start(urls, storage=storage)
    assert server.connections == other.connections == 0


def test_a_second_origin_that_a_function_names_is_no_skip(server, other):
    urls = source([*server.urls(2), other.url]).map(str)
    assert load(urls.take(2).fetch(storage={"headers": KEY})) == [b"/0", b"/1"] and keys_at(server) == {"secret"}
    with pytest.raises(ValueError, match="more than one origin"):
        load(urls.fetch(storage={"headers": KEY}, errors="skip"))
    assert other.connections == 0


def test_workers_and_ranks_must_know_the_origin_beforehand(server):
    share = source(server.urls(2)).shard(rank=0, world_size=2)
    assert load(share.fetch(storage={"headers": KEY})) == [b"/0"]
    with pytest.raises(ValueError, match="workers or ranks cannot tell"):
        load(share.map(str).fetch(storage={"headers": KEY}))
    with pytest.raises(ValueError, match="workers or ranks cannot tell"):
        Loader(source(server.urls(2)).map(str).fetch(storage={"headers": KEY}), workers=1)


def test_each_origin_gets_its_own_headers_also_after_a_redirect(server, other):
    server.answer = lambda request: request.reply(302, Location=other.url)
    headers = {server.url.upper() + "/": KEY, "*": {"X-All": "all"}, "Referer": "me"}
    load(source([server.url, other.url]).fetch(storage={"headers": headers}))
    assert (keys_at(server), keys_at(other)) == ({"secret"}, {None})
    assert {(sent["X-All"], sent["Referer"]) for _, sent in server.requests + other.requests} == {("all", "me")}
    for bad in (f"{server.url}/folder", "example.test", "https://*.example.test"):
        with pytest.raises(ValueError, match="an origin without a path"):
            source([]).fetch(storage={"headers": {bad: KEY}})


def test_headers_of_files_stay_with_their_origin(server, other):
    ours = files(server.urls(2), storage={"headers": KEY})
    load(mix([ours.map(str), files(other.urls(1)), source(other.urls(1))], until="last").fetch())
    assert (keys_at(server), keys_at(other)) == ({"secret"}, {None})
    for storage in ({"headers": {"X-Key": "another"}}, {"proxy": ""}):
        with pytest.raises(ValueError, match="different storage options"):
            mix([ours, files(server.urls(2), storage=storage)]).fetch()


@pytest.mark.parametrize("start", ["http://me:a/", "http://me:a?", "http://me:a#", "http:/me:", "me:"])
def test_a_malformed_url_is_shown_without_its_password(start, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"{start}hush@127.0.0.1:{server.port}/a.csv"
    for make in (lambda: source([url]).fetch(), lambda: read(url, format="csv")):
        with pytest.raises(FetchError) as caught:
            load(make())
        assert "hush" not in "".join(traceback.format_exception(caught.value)) + caught.value.url
