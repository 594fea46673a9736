"""`Writer` against a real S3 server. Failures come from a server of the test's own that stands in front of it."""

import contextlib
import http.client
import io
import itertools
import traceback
import uuid

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from aioloader import FetchError, LoaderError, StateError, Writer, read
from bench.s3 import bucket
from tests.server import Request
from tests.support import load, run_script
from tests.systems import needs_fork
from tests.writer.test_writer import FORMATS, write

pytestmark = pytest.mark.slow  # The server takes a quarter of a minute to start.


class Folder:
    def __init__(self, storage, name=""):
        self.storage, self.prefix = storage, f"{uuid.uuid4().hex}{name}/"
        self.url = f"s3://data/{self.prefix}"

    @property
    def store(self):
        """A new one each time, so that none keeps a connection beyond the test."""
        return bucket(self.storage)

    def writer(self, name="{:03d}.parquet", **options):
        return Writer(self.url + name, **{"storage": self.storage} | options)

    def names(self):
        return sorted(each["path"].removeprefix(self.prefix) for each in self.store.list(self.prefix).collect())

    def staged(self):
        return [name for name in self.names() if name.endswith(".part")]

    def ids(self):
        files = [self.store.get(self.prefix + name).bytes() for name in self.names() if not name.startswith(".")]
        return [number for file in files for number in pq.read_table(io.BytesIO(file))["id"].to_pylist()]


@pytest.fixture
def folder(s3):
    return Folder(s3)


@pytest.fixture
def behind(s3, server):
    """Takes `answer(request, forward)`, and gives the `storage` whose requests go to it."""

    class AnyRequest(Request):
        do_PUT = do_POST = do_DELETE = Request.do_GET

    def forward(request, body):
        with contextlib.closing(http.client.HTTPConnection(s3["endpoint"].removeprefix("http://"))) as connection:
            connection.request(request.command, request.path, body, dict(request.headers))
            response = connection.getresponse()
            headers = {name: text for name in ("ETag", "Last-Modified") if (text := response.getheader(name))}
            content, length = response.read(), response.getheader("Content-Length")
        return lambda: request.reply(response.status, content, length, **headers)

    def serve(answer):
        def receive(request):
            body = request.rfile.read(length := int(request.headers.get("Content-Length", 0)))
            if len(body) == length:  # Or the client has given up, and S3 would wait for the rest.
                answer(request, lambda: forward(request, body))

        server.answer, server.RequestHandlerClass = receive, AnyRequest
        return s3 | {"endpoint": server.url}

    return serve


def job(folder, **options):
    with folder.writer(max_records=2, **options) as writer:
        for start in range(writer.state or 0, 9, 3):
            writer.write_batch({"id": torch.arange(start, start + 3)})
            if start == 3:
                writer.commit(6)


@pytest.mark.parametrize("kind", FORMATS)
def test_ranks_write_side_by_side_and_a_second_run_must_resume_or_append(s3, kind):
    folder = Folder(s3, " é%41#+")
    with folder.writer(f"a-{{}}.{kind}") as first, folder.writer(f"b-{{}}.{kind}") as second:
        write(first, [0])
        first.commit(1)
        write(second, [1])
    with pytest.raises(FileExistsError, match=rf"{folder.url[:20]}.*b-0\.{kind} exists already"):
        folder.writer(f"b-{{}}.{kind}")
    with pytest.raises(FileExistsError, match=r"writer\.state"), folder.writer(f"a-{{}}.{kind}") as writer:
        write(writer, [0])
    with folder.writer(f"b-{{}}.{kind}", append=True) as writer:
        write(writer, [2])
    assert [int(row["id"]) for row in load(read(folder.url, storage=s3))] == [0, 1, 2]


def test_only_committed_rows_are_seen_and_an_exception_leaves_nothing_staged(folder):
    with pytest.raises(KeyError), folder.writer(max_records=1) as writer:
        write(writer, [0])
        writer.commit("first")
        write(writer, [1, 2])
        assert folder.ids() == [0] and len(folder.staged()) == 2
        raise KeyError
    with folder.writer() as writer:
        assert writer.state == "first" and folder.names() == [".000.parquet.commit", "000.parquet"]


def test_of_two_writers_the_first_to_commit_goes_on(folder):
    with folder.writer(max_records=1) as old:
        old.commit(0)
        write(old, [0])
        with folder.writer() as onlooker:
            assert onlooker.state == 0
        old.commit(1)
        write(old, [-1])
        with folder.writer() as new:
            write(new, [new.state])
            new.commit(2)
        assert not folder.staged()
        with pytest.raises(LoaderError, match="another Writer"):
            old.commit(2)
    assert folder.ids() == [0, 1]


def test_a_writer_that_was_overtaken_deletes_no_shard(folder):
    with pytest.raises(KeyError), folder.writer(max_records=1) as writer:
        write(writer, [0])
        raise KeyError
    with folder.writer() as late:
        assert late.state is None
        with folder.writer(append=True) as writer:
            write(writer, [1])
        with pytest.raises(LoaderError, match="another Writer"):
            late.commit(0)
    assert folder.ids() == [0, 1]


def test_a_commit_between_reading_the_record_and_replacing_it_is_noticed(folder, behind):
    def answer(request, forward):
        if request.command == "PUT" and request.path.endswith("commit"):
            with folder.writer(append=True) as other:
                other.commit("other")
        forward()()

    for _ in ("no record yet", "a record"):
        with pytest.raises(LoaderError, match="another Writer"), folder.writer(storage=behind(answer)) as writer:
            writer.commit("own")
    with folder.writer() as writer:
        assert writer.state == "other"


def test_a_stop_after_any_change_in_the_bucket_resumes_exactly(s3, behind):
    for allowed in itertools.count(1):
        folder, changes = Folder(s3), []

        def answer(request, forward, changes=changes, allowed=allowed):
            reply = forward() if len(changes) < allowed else None
            changes += [request.path] * (request.command not in ("GET", "HEAD"))
            return reply() if len(changes) < allowed else request.reply(403)

        with contextlib.suppress(FetchError):
            job(folder, storage=behind(answer))
        assert folder.ids() == list(range(len(folder.ids())))
        job(folder)
        assert folder.ids() == list(range(9)) and not folder.staged()
        if len(changes) < allowed:
            break
    assert allowed > 15


@pytest.mark.parametrize("arrives", [False, True])
def test_each_request_may_fail_once_whether_or_not_it_has_arrived(folder, behind, arrives):
    failed = set()

    def answer(request, forward):
        key = request.command, request.path, request.headers.get("If-Match")
        if key in failed:
            return forward()()
        failed.add(key)
        if arrives:
            forward()
        return request.reply(503)

    job(folder, storage=behind(answer))
    assert folder.ids() == list(range(9)) and not folder.staged()


def test_a_large_shard_goes_in_parts_and_a_failed_part_is_sent_again(folder, behind):
    sizes = []

    def answer(request, forward):
        if "partNumber" in request.path:
            sizes.append(int(request.headers["Content-Length"]))
            if len(sizes) == 2:
                return request.reply(500)
        return forward()()

    noise = np.random.default_rng(0).integers(2**62, size=2_500_000)
    with folder.writer(storage=behind(answer)) as writer:
        writer.write_batch({"id": noise})
    assert folder.ids() == noise.tolist() and len(sizes) > 3 and max(sizes) == 8 << 20


def test_an_object_that_is_there_already_is_never_overwritten(folder, behind):
    def answer(request, forward):
        if request.command == "PUT" and request.path.endswith("commit"):
            folder.store.put(f"{folder.prefix}000.parquet", b"theirs")
        forward()()

    with pytest.raises(StateError, match="in the way"), folder.writer(storage=behind(answer)) as writer:
        write(writer, [0])
    assert folder.store.get(f"{folder.prefix}000.parquet").bytes() == b"theirs"
    folder.store.delete(f"{folder.prefix}000.parquet")
    folder.writer(append=True).close()
    assert folder.ids() == [0]


def test_a_refusal_is_explained_and_shows_no_secret(s3):
    secret = uuid.uuid4().hex
    for url, options, message in [
        ("s3://data/x/{}.tar", {"storage": s3 | {"secret_access_key": secret}}, "HTTP 403"),
        ("s3://open/x/{}.tar", {"storage": {"endpoint": s3["endpoint"], "skip_signature": True}}, "cannot write.*403"),
        (f"s3://me:{secret}@data/{{}}.tar", {"storage": s3}, "storage="),
        (f"s3://me:a/{secret}@data/{{}}.tar", {"storage": s3}, "storage="),
        (f"s3://data/{{}}.tar?sig={secret}", {"storage": s3}, "storage="),
        ("s3://data/x/{}.tar", {"storage": s3, "max_bytes": "6GiB"}, "at most 4GiB"),
        ("s3://data/x/{}.tar", {"storage": s3 | {"endpiont": ""}}, "no option"),
    ]:
        with pytest.raises((FetchError, ValueError), match=message) as caught, Writer(url, **options) as writer:
            write(writer, [0])
        assert secret not in "".join(traceback.format_exception(caught.value))


KILLED = """
import os, random, signal, sys, time
import aioloader, pyarrow.compute, pyarrow.parquet, torch

def infer(pattern, started):
    storage = dict(zip(sys.argv[2::2], sys.argv[3::2]))
    pipeline = aioloader.source(range(800)).shuffle().batch(8)
    with aioloader.Writer(pattern, max_records=20, storage=storage) as writer, aioloader.Loader(pipeline) as loader:
        if writer.state is not None:
            loader.load_state_dict(writer.state)
        for step, batch in enumerate(loader):
            writer.write_batch({"id": batch, "vector": torch.ones(8, 4).half()})
            if step == 0:
                os.write(started, b".")
            if step % 6 == 5:
                writer.commit(loader.state_dict())

draws, kills, status = random.Random(0), 0, None
while status != 0:
    waiting, started = os.pipe()
    if not (child := os.fork()):
        infer(sys.argv[1], started)
        os._exit(0)
    os.close(started)
    os.read(waiting, 1)
    os.close(waiting)
    if kills < 20:
        time.sleep(draws.uniform(0, 0.02 * (kills + 1)))
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    kills += status != 0
print(kills)
"""


@needs_fork
def test_batch_inference_killed_at_random_moments_writes_each_row_once(folder, tmp_path):
    done = run_script(tmp_path, KILLED, folder.url + "{:04d}.parquet", *itertools.chain(*folder.storage.items()))
    assert done.returncode == 0 and int(done.stdout) >= 3, done.stderr
    assert sorted(folder.ids()) == list(range(800))
