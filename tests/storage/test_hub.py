import asyncio
import base64
import io
import json
import subprocess
import sys
import time
import zlib
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants, hf_hub_download

from aioloader import FetchError, Loader, StateError, files, read, source
from aioloader.executors.thread_group import ThreadGroup
from aioloader.observe.meters import Meter
from aioloader.storage import client
from aioloader.storage import hub as hub_http
from aioloader.storage.addresses import hub_path, unpinned
from aioloader.storage.settings import FetchSettings
from aioloader.storage.store import STORES
from tests.hub import TOKEN, serving
from tests.resume import check_resume, through_json

NAME = "datasets/org/name"
URL = f"hf://{NAME}"
SHA = "a1" * 20


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as running:
        yield running


def lines(*numbers):
    return "".join(json.dumps({"n": n}) + "\n" for n in numbers)


def shards(count, path="data/{:03d}.jsonl"):
    return {path.format(n): lines(2 * n, 2 * n + 1) for n in range(count)}


def everything(pipeline, **options):
    with Loader(pipeline, **options) as loader:
        return list(loader)


def numbers(pattern=URL, **options):
    return [row["n"] for row in everything(read(pattern, **options))]


def failing(kind, nth, status, **headers):
    """Answers those requests of a kind whose numbers, from 1, are in `nth`."""
    seen = []

    def fault(asked, request):
        seen.extend([request] * (asked == kind))
        if asked == kind and len(seen) in nth:
            request.reply(status, **headers)
            return True
        return False

    return fault


def test_huggingface_hub_itself_reads_the_stand_in(hub, tmp_path):
    hub.add(NAME, {"README.md": "hello", **shards(5)}, "private")
    hub.page = 2
    system = HfFileSystem(endpoint=hub.url, token=TOKEN)
    assert system.glob(f"{NAME}/**/*.jsonl") == [f"{NAME}/{path}" for path in shards(5)]
    assert system.cat_file(f"{NAME}/data/001.jsonl", 9, 18).decode() == lines(3)
    for path, text in (("README.md", "hello"), ("data/000.jsonl", lines(0, 1))):
        where = {"repo_type": "dataset", "endpoint": hub.url, "token": TOKEN, "local_dir": tmp_path / "copy"}
        hf_hub_download("org/name", path, **where)
        assert (tmp_path / "copy" / path).read_text() == text
    with pytest.raises(FileNotFoundError):
        HfFileSystem(endpoint=hub.url, token=False).ls(NAME)


def test_300_files_take_two_api_calls_and_a_second_source_one_more(hub):
    hub.add(NAME, {".gitattributes": "", **shards(300)})
    assert numbers() == list(range(600))
    assert hub.calls == {"revision": 1, "tree": 1, "resolve": 300, "signed": 300}
    assert len(everything(files(f"{URL}/data/*.jsonl").fetch())) == 300
    assert hub.api_calls == 3


def test_files_that_are_named_in_many_folders_take_few_listings(hub):
    hub.add(NAME, shards(40, "all/{:02d}/part.jsonl") | shards(3, "other/{}.jsonl"))
    assert numbers(URL + "/all/{00..39}/part.jsonl") == list(range(80))
    assert hub.api_calls <= 6
    assert not any(path.partition("?")[0].endswith(hub.repos[NAME].refs["main"]) for path, _ in hub.origin.requests)


def test_one_small_column_of_a_large_parquet_file_costs_only_its_own_bytes(hub):
    blobs, file = np.random.default_rng(0).bytes(20 << 20), io.BytesIO()
    table = pa.table({"n": range(2048), "blob": [blobs[n * 10240 : (n + 1) * 10240] for n in range(2048)]})
    pq.write_table(table, file, row_group_size=128)
    hub.add(NAME, {"data/train-00000-of-00001.parquet": file.getvalue()})
    assert numbers(columns=["n"]) == list(range(2048))
    assert hub.sent < 400_000
    assert hub.calls["signed"] >= 16 and hub.calls["resolve"] <= 2 and hub.api_calls == 2


def test_a_signed_url_that_has_expired_is_replaced_without_using_a_retry(hub):
    file = io.BytesIO()
    pq.write_table(pa.table({"n": range(8)}), file, row_group_size=2)
    hub.add(NAME, {"a.parquet": file.getvalue()})
    with Loader(read(URL, retries=0)) as loader:
        first, hub.signature = list(loader), 1
        assert list(loader) == first == [{"n": n} for n in range(8)]
    assert any("signed1" in path for path, _ in hub.cdn.requests)


def test_a_new_signature_that_is_refused_is_tried_again_and_never_shown(hub):
    hub.add(NAME, shards(1))
    hub.fault = failing("signed", {1}, 403)
    assert numbers() == [0, 1]
    hub.fault = failing("signed", range(9), 403)
    with pytest.raises(FetchError, match=r"redirects to http://127.0.0.1:.*HTTP 403") as raised:
        numbers(retries=1)
    assert "Signature" not in str(raised.value)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (f"{URL}/", [0, 1]),
        (f"{URL}/data", [0]),
        (f"{URL}/data/a b#%2F@é.jsonl", [0]),
        (f"{URL}/**/*.jsonl", [0, 1]),
        (f"{URL}@v1", [2]),
        (f"{URL}@feature%2Fx/*.jsonl", [3]),
        (f"{URL}@refs/pr/7/pr.jsonl", [4]),
        (f"{URL}@refs/convert/parquet", [5]),
        (f"{URL}@refs%2Fconvert%2Fparquet/default", [5]),
        (f"{URL}@~parquet/default/**", [5]),
        (URL + "@{v1,refs/pr/7}/*.jsonl", [4, 2]),
        ("hf://org/name", [6]),
        ("hf://models/org/name@main/m.jsonl", [6]),
        ("hf://spaces/org/name", [7]),
        (["hf://org/name", "hf://spaces/org/name"], [6, 7]),
    ],
)
def test_every_spelling_of_a_repo_and_a_revision(hub, pattern, expected):
    repo = hub.add(NAME, {"data/a b#%2F@é.jsonl": lines(0), "data2/b.jsonl": lines(1), "data/empty.jsonl": ""})
    repo.commit({"v.jsonl": lines(2)}, "v1")
    repo.commit({"x.jsonl": lines(3)}, "feature/x")
    repo.commit({"pr.jsonl": lines(4)}, "refs/pr/7")
    repo.commit({"default/c.jsonl": lines(5)}, "refs/convert/parquet")
    hub.add("models/org/name", {"m.jsonl": lines(6)})
    hub.add("spaces/org/name", {"s.jsonl": lines(7)})
    assert numbers(pattern) == expected


def test_a_split_and_a_config_are_chosen_with_one_listing(hub):
    card = "---\nconfigs:\n- {config_name: en, data_dir: en, default: true}\n- {config_name: fr, data_dir: fr}\n---\n"
    data = {"en/train.jsonl": lines(0), "en/test.jsonl": lines(1), "fr/train.jsonl": lines(2)}
    hub.add(NAME, {"README.md": card, **data})
    assert numbers(split="test") == [1]
    assert numbers(split="train", config="fr") == [2]
    assert numbers(split="all") == [1, 0, 2]
    with pytest.raises(ValueError, match="has no split 'dev'"):
        read(URL, split="dev")
    assert hub.calls["tree"] == 1


def test_a_commit_is_left_out_of_a_name_or_put_back_as_it_was_written():
    pinned = hub_path(f"{URL}@~parquet/a/*").at(SHA)
    assert pinned == f"{URL}@{SHA}/a/*"
    assert unpinned(pinned) == unpinned(pinned, URL) == f"{URL}/a/*"
    assert unpinned(pinned, f"{URL}@refs/pr/1/a") == f"{URL}@refs/pr/1/a/*"
    assert unpinned(f"zip://b::{pinned}", f"zip://*::{URL}@v1/a/*") == f"zip://b::{URL}@v1/a/*"
    assert unpinned(f"s3://org/name@{SHA}/a") == f"s3://org/name@{SHA}/a"


def test_a_pipeline_reads_the_commit_of_when_it_was_made_also_in_workers(hub, warm_workers):
    repo = hub.add(NAME, shards(4), "private")
    first, pipeline = repo.refs["main"], read(URL, storage={"token": TOKEN})
    repo.commit({"data/003.jsonl": lines(99)})
    batches = everything(pipeline.shard(lanes=2).batch(2), workers=2)
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(8))
    assert hub.calls["revision"] == 1 and hub.calls["tree"] <= 4
    assert numbers(storage={"token": TOKEN})[-1] == 99
    assert numbers(f"{URL}@{first}", storage={"token": TOKEN})[-1] == 7


def test_fetch_pins_a_branch_once_and_lists_nothing(hub):
    hub.add(NAME, shards(20), "private")
    urls = source([f"{URL}/{path}" for path in shards(20)])
    assert everything(urls.fetch(storage={"token": TOKEN})) == [text.encode() for text in shards(20).values()]
    assert hub.api_calls == 1


def test_it_resumes_from_every_position(hub):
    hub.add(NAME, shards(3))
    check_resume(lambda _: read(URL).shuffle().batch(2, collate=list))


@pytest.mark.parametrize("saved_by", ["this store", "fsspec"])
def test_a_state_fits_a_later_commit_unless_that_changes_an_open_file(hub, monkeypatch, saved_by):
    repo = hub.add(NAME, {"a.jsonl": lines(*range(5)), "b.jsonl": lines(5)})
    with monkeypatch.context() as patch:
        if saved_by == "fsspec":
            patch.delitem(STORES, "hf")
        with Loader(read(URL)) as loader:
            assert len(list(islice(loader, 2))) == 2
            state = through_json(loader)

    def resumed():
        with Loader(read(URL)) as loader:
            loader.load_state_dict(state)
            return [row["n"] for row in loader]

    repo.commit({"README.md": "new"})
    assert resumed() == [2, 3, 4, 5]
    repo.commit({"a.jsonl": lines(*range(4, -1, -1))})
    with pytest.raises(StateError, match="has changed"):
        resumed()


@pytest.mark.parametrize(
    "pattern",
    [
        URL,
        pytest.param(f"{URL}/*.jsonl", marks=pytest.mark.slow),
        pytest.param(f"{URL}/a.jsonl", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("other", ["datasets/org/other", f"{NAME}@v1"])
def test_a_new_commit_changes_no_order_state_or_split(hub, pattern, other):
    repo = hub.add(NAME, {"a.jsonl": lines(*range(20))})
    repo.refs["v1"] = repo.refs["main"]
    hub.add("datasets/org/other", {"a.jsonl": lines(*range(20, 40))})
    patterns = [f"hf://{other}", pattern]

    def seen():
        return everything(read(patterns)), everything(read(patterns).split([0.5, 0.5])[0])

    before = seen()
    with Loader(read(patterns)) as loader:
        assert len(list(islice(loader, 3))) == 3
        state = through_json(loader)
    for n in range(4):
        repo.commit({".gitattributes": str(n)})
        assert repo.refs["main"] in everything(files(patterns))[0] and seen() == before
        with Loader(read(patterns)) as loader:
            loader.load_state_dict(state)
            assert list(loader) == before[0][3:]


@pytest.mark.parametrize("use", ["read", "fetch"])
def test_the_cache_outlives_a_commit_and_drops_what_it_changed(hub, tmp_path, use):
    def run():
        if use == "read":
            return numbers(cache=tmp_path / "cache")
        bodies = everything(files(URL).fetch(cache=tmp_path / "cache"))
        return [json.loads(line)["n"] for body in bodies for line in body.splitlines()]

    repo = hub.add(NAME, shards(3))
    assert run() == list(range(6))
    repo.commit({"data/002.jsonl": lines(8, 9)})
    hub.calls.clear()
    assert run() == [0, 1, 2, 3, 8, 9]
    assert hub.calls["resolve"] == 1


def test_an_index_is_written_to_the_branch_and_read_from_it(hub, warm_workers):
    repo = hub.add(NAME, {})
    repo.commit(shards(2), "work")
    subprocess.run([sys.executable, "-m", "aioloader", "index", f"{URL}@work/data"], check=True, capture_output=True)
    assert sorted(numbers(f"{URL}@work", indexed=True)) == [0, 1, 2, 3]


@pytest.mark.parametrize("given", ["flat", "by scheme", "environment", "saved"])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path, given):
    hub.add(NAME, {"README.md": "", **shards(2)}, "private")
    own = {"token": TOKEN, "endpoint": f"{hub.url}/"}
    storage = {"flat": own, "by scheme": {"hf": own, "token": "a bucket's"}}.get(given, {})
    if storage:
        monkeypatch.setenv("HF_ENDPOINT", hub.cdn.url)
    monkeypatch.setenv("HF_TOKEN", {"environment": TOKEN, "saved": ""}.get(given, "hf_other"))
    (tmp_path / "token").write_text(f"{TOKEN}\n" if given == "saved" else "hf_other")
    with Loader(read(URL, storage={**storage, "headers": {"X-Key": "for another site"}})) as loader:
        assert len(list(islice(loader, 3))) == 3
        [state] = loader.state_dict().values()
    assert TOKEN.encode() not in zlib.decompress(base64.b64decode(state[2:]))
    assert {headers["Authorization"] for _, headers in hub.origin.requests} == {f"Bearer {TOKEN}"}
    assert {headers["Authorization"] for _, headers in hub.cdn.requests} == {None}
    assert not any(headers["X-Key"] for _, headers in hub.origin.requests)


def test_a_listing_that_a_token_got_is_not_given_to_a_stranger(hub):
    pinned = f"{URL}@{hub.add(NAME, shards(1), 'private').refs['main']}"
    assert numbers(pinned, storage={"token": TOKEN}) == [0, 1]
    with pytest.raises(FetchError, match="private"):
        files(pinned)


@pytest.mark.parametrize(
    ("access", "pattern", "token", "message"),
    [
        ("private", URL, None, "no such repo, or it is private and it needs a token: .*HF_TOKEN"),
        ("private", URL, "hf_wrongSecret", "private and the token that was sent has no access"),
        ("gated", URL, False, "gated, and it needs a token"),
        ("gated", URL, "hf_wrongSecret", "gated, and the token .* Ask for access"),
        ("public", URL, "wrongSecret", "the token is not valid"),
        ("public", URL, "hf_Secret\r\nX: y", "line break"),
        ("public", URL, True, "there is no token"),
        ("public", "hf://org/name", None, "no such repo.*begins with hf://datasets/"),
        ("public", f"{URL}@nope", None, "no such branch, tag or commit"),
        ("public", f"{URL}@{SHA}/data", None, "no such branch, tag or commit"),
        ("public", f"{URL}/nope", None, "no files match"),
        ("public", URL + "/data/{000..001}.jsonl", None, "001.jsonl: there is no such file"),
        ("public", "hf://datasets/name", None, "write hf://datasets/ORG/NAME"),
        ("public", "hf://datasets/org/*/a.jsonl", None, "names no repo"),
    ],
)
def test_what_cannot_be_read_says_why(hub, access, pattern, token, message):
    hub.add(NAME, shards(1), access)
    with pytest.raises(FetchError, match=message) as raised:
        numbers(pattern, storage={"token": token})
    assert "Secret" not in str(raised.value)


def test_offline_mode_asks_nothing(hub, monkeypatch):
    for patch in (lambda p: p.setenv("HF_HUB_OFFLINE", "1"), lambda p: p.setattr(constants, "HF_HUB_OFFLINE", True)):
        with monkeypatch.context() as context, pytest.raises(FetchError, match="HF_HUB_OFFLINE is set"):
            patch(context)
            read(URL)
    assert not hub.origin.requests


@pytest.mark.parametrize("kind", ["revision", "tree"])
@pytest.mark.parametrize("body", [b"<html>", b"[1]", b'{"sha": "../x"}', b"null"])
def test_an_endpoint_that_is_no_hub_is_named(hub, kind, body):
    hub.add(NAME, shards(1))
    hub.fault = failing(kind, {1}, 200, body=body)
    with pytest.raises(FetchError, match="not that of a Hub"):
        read(URL)


def test_public_only_refuses_the_hub(hub):
    with pytest.raises(FetchError, match="public_only"):
        everything(source([f"{URL}/a"]).fetch(public_only=True))
    assert not hub.origin.requests


def test_a_listing_goes_on_from_the_page_that_failed_and_never_ends_short(hub):
    repo = hub.add(NAME, shards(11))
    hub.page, hub.fault = 2, failing("tree", {3, 6}, 503)
    assert numbers() == list(range(22))
    assert hub.calls["tree"] == 6 + 2
    repo.commit({})
    hub.fault = failing("tree", {2}, 404)
    with pytest.raises(FetchError, match="HTTP 404"):
        read(URL)


@pytest.mark.parametrize(("use", "kind"), [("read", "tree"), ("read", "resolve"), ("fetch", "resolve")])
def test_the_rate_limit_is_waited_for_outside_the_timeout_with_one_line(hub, caplog, monkeypatch, use, kind):
    """The wait is of 5 minutes, on a clock that jumps when it is slept on."""
    hub.add(NAME, shards(1))
    hub.fault = failing(
        kind, {1}, 429, RateLimit='"api";r=0;t=300', RateLimit_Policy='"fixed window";"api";q=500;w=300'
    )
    waits = jumping_clock(monkeypatch)
    pipeline = read(URL, retries=1) if use == "read" else files(URL).fetch(retries=1)
    assert len(everything(pipeline)) == (2 if use == "read" else 1)
    assert len(waits) == 1 and 300 <= waits[0] < 301
    [line] = [message for message in caplog.messages if "rate limit" in message]
    assert "waiting 300 s" in line and "HF_TOKEN" in line


def jumping_clock(monkeypatch):
    sleep, waits = asyncio.sleep, []

    async def jump(seconds, result=None):
        if seconds < 100:
            return await sleep(seconds, result)
        return waits.append(seconds)

    def now():
        return time.monotonic() + sum(waits)

    monkeypatch.setattr(asyncio, "sleep", jump)
    monkeypatch.setattr(client, "monotonic", now)
    monkeypatch.setattr(hub_http, "monotonic", now)
    return waits


async def test_those_who_meet_the_rate_limit_together_ask_once_and_log_once(hub, caplog):
    hub.add(NAME, shards(5))
    hub.fault = failing("tree", range(9), 429, RateLimit='"api";r=0;t=250')
    threads = ThreadGroup()
    made = client.Client(FetchSettings(retries=1), threads, 8, Meter("test"))
    tries = [made.store(URL).stat(f"{URL}/{path}") for path in shards(5)]
    failures = await asyncio.gather(*tries, return_exceptions=True)
    await made.close()
    threads.join()
    assert all(failure.status == 429 and 0 < failure.pause <= 251 for failure in failures)
    assert hub.calls["tree"] == len(caplog.messages) == 1


@pytest.mark.parametrize("storage", [{"revision": "v1"}, {"hf": {"revision": "v1"}}])
def test_a_revision_in_storage_is_refused(hub, storage):
    with pytest.raises(ValueError, match="@REVISION"):
        read(URL, storage=storage)
    assert not hub.origin.requests


def test_a_wait_of_over_five_minutes_is_an_error(hub):
    hub.add(NAME, shards(1))
    hub.fault = failing("revision", {1}, 429, RateLimit='"api";r=0;t=900')
    with pytest.raises(FetchError, match="rate limit is used up and asks for a pause of 900 s"):
        read(URL)
