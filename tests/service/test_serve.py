"""`aioloader serve` and its clients as processes, which are killed."""

import contextlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from aioloader import Loader, LoaderError, connect, dumps
from aioloader.cli.main import main
from tests.service.pipelines import numbered
from tests.service.test_service import ids, serving
from tests.support import load, start_python

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(*arguments):
    with start_python(*arguments, cwd=ROOT, stdin=subprocess.PIPE) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def serve(*options):
    return started("-m", "aioloader", "serve", "tests.service.pipelines:made", *options)


def test_a_killed_server_is_restarted_and_sigterm_drains(tmp_path):
    (tmp_path / "token").write_text("a-secret\n")
    options = ["--token-file", tmp_path / "token", "--drain", "60"]
    with serve("--port", "0", *options) as (first, address):
        assert re.fullmatch(r"tcp://127\.0\.0\.1:\d+", address)
        alone, member = (Loader(connect(address, job=job, token="a-secret", timeout=90)) for job in (None, "j"))
        batches, shared = iter(alone), iter(member)
        found = list(islice(batches, 30))
        next(shared)
        first.kill()
    with alone, member, serve("--port", address.rpartition(":")[2], *options) as (second, _):
        found += islice(batches, 30)
        with pytest.raises(LoaderError, match="has restarted"):
            list(shared)
        second.terminate()
        assert dumps([*found, *batches]) == dumps(load(numbered))
        printed, logged = second.communicate(timeout=30)
    assert (printed, logged, second.returncode) == ("", "", 0)


def test_a_killed_clients_unacknowledged_batches_go_to_the_rest_of_its_job():
    victim = """
import sys, aioloader
batches = iter(aioloader.Loader(aioloader.connect(sys.argv[1], job="j")))
finished = [next(batches) for _ in range(3)]
next(batches)
print(*(n for batch in finished for n in batch["n"].tolist()), flush=True)
input()
"""
    with (
        serving(limits={"reconnect": 0.2}) as server,
        started("-c", victim, server.address) as (process, line),
        ThreadPoolExecutor(2) as pool,
    ):
        others = pool.map(lambda _: ids(load(connect(server.address, job="j"))), range(2))
        process.kill()
        rest, finished = [n for each in others for n in each], set(map(int, line.split()))
    assert len(rest) == len(set(rest)) and set(rest) | finished == set(range(400)) and len(finished) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tests.service.pipelines:numbered", "--host", "0.0.0.0"], "needs a token"),
        (["tests.service.pipelines:none"], "no attribute 'none'"),
        (["tests.service.pipelines:np"], "takes a Pipeline"),
        (["nomodule:name"], "No module named"),
        (["a:b", "--token-file", "none"], "cannot read none"),
    ],
)
def test_a_server_that_cannot_start_says_why_in_one_line(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["serve", *arguments]) == 1
    assert message in (printed := capsys.readouterr().err) and printed.count("\n") == 1
