"""Listings, credentials and settings of buckets, against servers on loopback that play each store."""

import base64
import json
import multiprocessing
import ssl
import sys
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest
import trustme

from aioloader import DataLoader, FetchError, Loader, files, mix, read, source
from tests.server import Server
from tests.support import load

KEYS = {"access_key_id": "given", "secret_access_key": "secret"}
MODIFIED = {"ETag": '"1"', "Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
AZURE_KEY = base64.b64encode(b"key").decode()


@pytest.fixture(autouse=True)
def aws_config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def play_bucket(server, objects, page=1000, fails=lambda: False):
    """Answers as S3 does for a bucket `b`, and gives the `storage` that reaches it."""

    def answer(request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if fails():
            return request.reply(503)
        if "list-type" not in query:
            key = unquote(url.path).removeprefix("/b/")
            return request.reply(body=objects[key], **MODIFIED) if key in objects else request.reply(404)
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = [key for key in sorted(objects) if key.startswith(query.get("prefix", "")) and key > after]
        listed = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[:page]
        )
        if len(keys) > page:
            listed += f"<NextContinuationToken>{escape(keys[page - 1])}</NextContinuationToken>"
        return request.reply(body=f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    server.answer = answer
    return {"endpoint": server.url, **KEYS}


def keys_in(pipeline):
    return [url.removeprefix("s3://b/") for url in load(pipeline)]


def fetched(url="s3://b/a", **options):
    return load(source([url]).fetch(hedge=False, **options))


def last_sent(server, header="Authorization"):
    return server.requests[-1][1].get(header)


@pytest.mark.parametrize(
    ("page", "count", "odd"),
    [
        (1000, 12_000, {}),
        pytest.param(3, 90, {}, marks=pytest.mark.slow),
        pytest.param(3, 90, {"t/0//": b""}, marks=pytest.mark.slow),
    ],
)
def test_a_listing_goes_on_after_each_failed_page(server, page, count, odd):
    objects = {f"t/{n:05} #?é%41~": b"x" for n in range(count)}
    storage = play_bucket(server, objects | odd, page, fails=lambda: len(server.requests) % 4 == 0)
    assert keys_in(files("s3://b/t/", storage=storage)) == sorted(objects)
    assert len(server.requests) < 2 * count // page + 10


def test_a_listing_goes_on_after_a_page_that_never_comes(server):
    storage = play_bucket(server, {f"t/{n:04}.jsonl": b"x" for n in range(1500)})
    answer = server.answer
    server.answer = lambda request: server.closing.wait() if "continuation" in request.path else answer(request)
    assert "1,499 more" in repr(read("s3://b/t/", storage=storage, timeout=1))


def test_a_listing_that_gets_no_further_gives_up(server):
    objects = {f"t/{n:04}.jsonl": b"x" for n in range(1500)}
    storage = play_bucket(server, objects, fails=lambda: len(server.requests) > 1)
    with pytest.raises(FetchError, match="HTTP 503 on try 3"):
        read("s3://b/t/", storage=storage, retries=2)


def test_markers_of_folders_are_no_samples_but_empty_files_are(server):
    real = {"t/cat/a.txt": b"x", "t/cat/empty": b"", "t/cat/empty.txt": b""}
    markers = dict.fromkeys(["t/", "t/cat/", "t/cat/v1.0/", "t/dog/", "t/eel/", "t/eel/young/", "u/"], b"")
    storage = play_bucket(server, real | markers, page=2, fails=lambda: len(server.requests) % 7 == 0)
    assert keys_in(files("s3://b/t/", storage=storage)) == sorted(real)
    assert keys_in(files("s3://b/", storage=storage)) == sorted(real)
    with pytest.raises(FetchError, match="no files match"):
        files("s3://b/u/", storage=storage)


@pytest.mark.parametrize(
    "odd",
    ["t/b//c", pytest.param("t/b/../c", marks=pytest.mark.slow), pytest.param("t/b/c\td", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("anonymous", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_key_that_cannot_be_read_is_an_error_if_the_pattern_takes_it(server, odd, anonymous):
    real = {"t/a": b"x", "t/b/-": b"x", "t/b/d": b"", "t/z": b"x"}
    storage = play_bucket(server, real | {odd: b"x", "t/e/": b""}, page=3)
    storage = {"endpoint": server.url, "skip_signature": True} if anonymous else storage
    for pattern in ("t/", "t/b/c*", "t/**/c*"):
        with pytest.raises(FetchError, match="Rename it") as caught:
            files(f"s3://b/{pattern}", storage=storage)
        assert caught.value.url == f"s3://b/{odd}"
    assert keys_in(files("s3://b/t/**/[!c]", storage=storage)) == sorted(real)
    assert last_sent(server) is None if anonymous else "Credential=given/" in last_sent(server)


def test_another_store_names_the_key_that_it_cannot_list(server):
    play_bucket(server, {"t/b//c": b"x"})
    with pytest.raises(FetchError, match=r"t/b//c.*Rename it"):
        files("gs://b/t/", storage={"base_url": server.url, "skip_signature": True})


@pytest.mark.parametrize("token", [None, "own"])
@pytest.mark.parametrize("prefix", ["", "aws_"])
def test_given_keys_get_nothing_from_the_environment(server, monkeypatch, token, prefix):
    storage = play_bucket(server, {"a": b"x"}) | ({"session_token": token} if token else {})
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "ambient")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{server.url}/ambient")
    assert fetched(storage={prefix + key: value for key, value in storage.items()}) == [b"x"]
    assert "Credential=given/" in last_sent(server) and last_sent(server, "x-amz-security-token") == token


@pytest.mark.parametrize("part", ["access_key_id", "secret_access_key", "session_token"])
def test_part_of_a_key_is_not_completed_from_the_environment(server, monkeypatch, part):
    for name in KEYS:
        monkeypatch.setenv(f"AWS_{name.upper()}", "ambient")
    with pytest.raises(FetchError, match="part of an AWS key"):
        fetched(storage={"endpoint": server.url, part: "given"})
    assert not server.requests


@pytest.mark.parametrize(
    ("given", "variable", "value", "sent"),
    [
        ({"sas_key": "sig=given"}, "AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY, ""),
        ({"azure_storage_sas_token": "sig=given"}, "AZURE_STORAGE_TOKEN", "ambient", ""),
        ({"account_key": AZURE_KEY}, "AZURE_STORAGE_TOKEN", "ambient", "SharedKey"),
    ],
)
def test_azure_uses_the_given_credentials_and_not_the_environments(server, monkeypatch, given, variable, value, sent):
    play_bucket(server, {"a": b"x"})
    monkeypatch.setenv(variable, value)
    assert fetched("az://b/a", storage={"endpoint": server.url, "account_name": "me", **given}) == [b"x"]
    assert (last_sent(server) or "").partition(" ")[0] == sent
    assert sent or "sig=given" in server.requests[-1][0]


def test_google_uses_the_given_credentials_or_names_their_rival(server, monkeypatch):
    play_bucket(server, {"a": b"x"})
    account = {"gcs_base_url": server.url, "disable_oauth": True}
    account = json.dumps(account | dict.fromkeys(["client_email", "private_key", "private_key_id"], ""))
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", account)
    assert fetched("gs://b/a", storage={"base_url": server.url, "bearer_token": "given"}) == [b"x"]
    assert last_sent(server) == "Bearer given"
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "ambient")
    with pytest.raises(FetchError, match=r"service_account_key, but GOOGLE_BEARER_TOKEN .* unset it"):
        fetched("gs://b/a", storage={"base_url": server.url, "service_account_key": account})
    assert len(server.requests) == 1


def test_a_failed_lookup_of_credentials_is_tried_again(server, tmp_path, aws_config):
    play_bucket(server, {"a": b"x"})
    (program := tmp_path / "keys.py").write_text(
        "import os, sys\n"
        "if not os.path.exists(ran := __file__ + '.ran'):\n"
        "    sys.exit(os.mkdir(ran) or 'not yet')\n"
        f"print({json.dumps({'Version': 1, 'AccessKeyId': 'program', 'SecretAccessKey': 's'})!r})"
    )
    aws_config.write_text(f'[default]\ncredential_process = "{sys.executable}" "{program}"\n')
    assert fetched(storage={"endpoint": server.url}) == [b"x"]
    assert "Credential=program/" in last_sent(server)


def test_a_failed_renewal_by_a_provider_is_tried_again(server):
    play_bucket(server, {"a": b"x"})
    calls = []

    def provider():
        calls.append(None)
        if len(calls) == 2:
            raise ConnectionError("the token service is down")
        return {**KEYS, "token": None, "expires_at": datetime.now(UTC) - timedelta(minutes=1)}

    storage = {"endpoint": server.url, "credential_provider": provider}
    assert load(source(["s3://b/a"] * 3).fetch(storage=storage, concurrency=1, hedge=False)) == [b"x"] * 3
    assert len(calls) == 4
    calls[:] = [None]
    with pytest.raises(FetchError, match=r"getting credentials failed \(ConnectionError: the token service is down"):
        fetched(storage=storage, retries=0)


def test_a_failed_renewal_of_a_role_is_tried_again(server):
    play_bucket(server, {"a": b"x"})
    role = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t", "Expiration": "2020-01-01T00:00:00Z"}

    def answer(request):
        if request.path.endswith("/token") and request.number == 2:
            return request.drop()
        return request.reply(body=json.dumps(role).encode() if request.path.endswith("/name") else b"name")

    with Server() as roles:
        roles.answer = answer
        roles.RequestHandlerClass = type("Put", (base := roles.RequestHandlerClass,), {"do_PUT": base.do_GET})
        storage = {"endpoint": server.url, "metadata_endpoint": roles.url}
        assert load(source(["s3://b/a"] * 2).fetch(storage=storage, concurrency=1, hedge=False)) == [b"x"] * 2
        assert roles.counts["/latest/api/token"] >= 3


def test_a_profiles_services_section_names_the_endpoint(server, aws_config):
    play_bucket(server, {"a": b"x"})
    profile = "[profile work]\naws_access_key_id = profile\naws_secret_access_key = s\nservices = local\n"
    profile += f"endpoint_url = {server.url}/general\n"
    aws_config.write_text(f"{profile}[services local]\ns3 =\n  endpoint_url = {server.url}\n")
    assert fetched(storage={"profile": "work"}) == [b"x"]
    assert "Credential=profile/" in last_sent(server)
    aws_config.write_text(profile)
    with pytest.raises(FetchError, match=r"\[services local\]"):
        fetched(storage={"profile": "work"})


def test_keys_in_the_environment_get_the_config_files_region(server, aws_config, monkeypatch):
    play_bucket(server, {"a": b"x"})
    aws_config.write_text("[default]\nregion = eu-north-1\naws_access_key_id = profile\naws_secret_access_key = s\n")
    for name in KEYS:
        monkeypatch.setenv(f"AWS_{name.upper()}", "ambient")

    def scope(**storage):
        assert fetched(storage={"endpoint": server.url, **storage}) == [b"x"]
        return last_sent(server).partition("Credential=")[2].split("/")[:3:2]

    assert scope() == ["ambient", "eu-north-1"]
    assert scope(region="auto") == ["ambient", "auto"]
    monkeypatch.setenv("AWS_PROFILE", "missing")
    assert scope() == ["ambient", "us-east-1"]
    monkeypatch.setenv("AWS_DEFAULT_REGION", "sa-east-1")
    assert scope() == ["ambient", "sa-east-1"]


def test_the_ca_bundle_is_trusted(tmp_path, monkeypatch, aws_config):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(bundle := tmp_path / "ca.pem")
    with Server(tls) as server:
        storage = play_bucket(server, {"a": b"x"})
        with pytest.raises(FetchError):
            fetched(storage=storage, retries=0)
        aws_config.write_text(f"[profile work]\nca_bundle = {bundle}\n")
        assert fetched(storage=storage | {"profile": "work"}) == [b"x"]
        monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        assert fetched(storage=storage) == [b"x"]
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "none.pem"))
        with pytest.raises(FetchError, match=r"AWS_CA_BUNDLE.*none\.pem"):
            fetched(storage=storage)


class Fetching:
    def __init__(self, storage):
        self.storage = storage

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return fetched(storage=self.storage)[0]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
def test_a_forked_child_is_told_that_the_fork_is_the_cause(server):
    data = Fetching(play_bucket(server, {"a": b"x"}))
    assert data[0] == b"x"
    with pytest.raises(FetchError, match=r"was forked .* 'spawn'"):
        list(DataLoader(data, None, num_workers=1, multiprocessing_context="fork"))
    assert list(DataLoader([1, 2], None, num_workers=1, multiprocessing_context="fork")) == [1, 2]


@pytest.mark.slow
def test_worker_processes_use_a_bucket_after_their_parent_has(server, warm_workers):
    storage = play_bucket(server, {"a": b"x"})
    with Loader(files("s3://b/", storage=storage).fetch(), workers=1) as loader:
        assert list(loader) == [b"x"]
    assert load(source(Fetching(storage), on="process", concurrency=1)) == [b"x"]
    assert list(DataLoader(Fetching(storage), None, num_workers=1, multiprocessing_context="spawn")) == [b"x"]


def test_fetch_after_a_mix_inherits_storage(server, tmp_path):
    storage = play_bucket(server, {"t/a": b"a", "u/b": b"b"})
    (tmp_path / "c").write_bytes(b"c")
    one, two = (files(f"s3://b/{name}/", storage=storage) for name in "tu")
    mixed = mix({"inner": mix([one, files(tmp_path / "c")], until="last"), "two": two}, until="last").fetch()
    assert mixed._stages[-1].settings.store_options == storage  # before any request, which would go elsewhere
    assert sorted(load(mixed)) == [b"a", b"b", b"c"]


@pytest.mark.parametrize("bits", [-15, 15, 9, 31])
@pytest.mark.parametrize("level", [0, 6])
def test_deflate_is_undone_with_any_wrapper_or_none(server, bits, level):
    body = zlib.compress(plain := bytes(range(256)) * 300, level, bits)
    server.answer = lambda request: request.reply(body=body, Content_Encoding="deflate")
    assert fetched(server.url) == [plain]
    with pytest.raises(FetchError, match="max_bytes"):
        fetched(server.url, max_bytes=len(plain) - 1)
    body = body[:-5]
    with pytest.raises(FetchError, match="cut short"):
        fetched(server.url, retries=0)
