"""Workers that crash beside a call, are stopped, or cannot be started."""

import asyncio
import ctypes
import os
import signal
import threading

import numpy as np
import psutil
import pytest
import torch

from aioloader import Loader, WorkerDied, source
from tests.support import children, eventually, load, run_script
from tests.systems import needs_linux

pytestmark = [needs_linux, pytest.mark.usefixtures("warm_workers")]


def workers():
    return [worker for server in children() for worker in server.children(recursive=True)]


@pytest.mark.parametrize("crash", [lambda: os._exit(9), lambda: ctypes.string_at(0)], ids=["exit", "segfault"])
@pytest.mark.parametrize("where", ["async", "thread"])
def test_a_crash_beside_a_call_is_not_charged_to_that_call(where, crash, tmp_path):
    inside = tmp_path / "inside"

    def crashes(n):
        if n == 1 and eventually(inside.exists):
            crash()
        return n

    async def crashes_async(n):
        while n == 1 and not inside.exists():
            await asyncio.sleep(0.005)
        return crashes(n)

    def healthy(n):
        inside.touch()
        threading.Event().wait()

    first = source(range(2)).map(crashes_async) if where == "async" else source(range(2)).map(crashes, on="thread")
    with Loader(first.map(healthy, errors="skip"), workers=1) as loader:
        with pytest.raises(WorkerDied, match="outside any sync function"):
            list(loader)
        assert not loader.skipped


def test_close_ends_a_worker_that_is_stopped_between_a_reply_and_its_memory(tmp_path):
    def stops_when_it_sends(_):
        from aioloader.process import child

        child.send_descriptor = lambda *_: ((tmp_path / "stopped").touch(), os.kill(os.getpid(), signal.SIGSTOP))
        return np.zeros(1 << 16)

    with Loader(source([0]).map(stops_when_it_sends), workers=1) as loader:
        batches = iter(loader)
        assert eventually((tmp_path / "stopped").exists) and batches
        (worker,) = workers()
    assert not psutil.wait_procs([worker], timeout=5)[1]


def test_a_stopped_worker_is_named(caplog):
    with Loader(source(range(100)).batch(2), workers=1, prefetch=0, stall_warning=0.2) as loader:
        batches = iter(loader)
        next(batches)
        (worker,) = workers()
        worker.suspend()
        named = f"worker process {worker.pid} does not answer"
        (waker := threading.Thread(target=lambda: (eventually(lambda: named in caplog.text), worker.resume()))).start()
        assert len(list(batches)) == 49 and named in caplog.text
        waker.join()


def test_all_loaders_and_stages_fork_from_one_interpreter():
    pipeline = source(range(8)).map(abs, on="process", concurrency=1).map(abs, on="process", concurrency=1)
    with Loader(pipeline) as one, Loader(source(range(8)), workers=1) as two:
        assert list(one) == list(two) and len(workers()) == 3
        assert len({worker.ppid() for worker in workers()}) == 1


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.bfloat16])
@pytest.mark.parametrize("options", [{"workers": 1}, {}], ids=["workers", "process"])
def test_empty_tensors_and_rare_dtypes_travel_both_ways(dtype, options):
    tensors = [torch.zeros(shape, dtype=dtype) for shape in [(2,), (0,), (3, 0)]]
    found = load(source(tensors).map(torch.clone, on="process", concurrency=1), **options)
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, dtype) for each in tensors]


def test_a_loader_that_fails_for_lack_of_descriptors_leaves_none_open(tmp_path):
    code = """
        import gc, os, resource, aioloader
        from aioloader.process.fork_server import release_fork_server

        def attempt():
            with aioloader.Loader(aioloader.source([1]).map(abs), workers=1) as loader:
                return list(loader)

        attempt()
        release_fork_server()
        limits, before, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), set(os.listdir("/proc/self/fd")), []
        for spare in range(len(before) - 1, len(before) + 40):
            resource.setrlimit(resource.RLIMIT_NOFILE, (spare, limits[1]))
            try:
                outcomes.append(attempt())
                break
            except Exception:
                outcomes.append(None)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                gc.collect()
                release_fork_server()
                assert set(os.listdir("/proc/self/fd")) == before, spare - len(before)
        print(outcomes[0], outcomes[-1])
    """
    done = run_script(tmp_path, code, nested=True)
    assert done.stdout == "None [1]\n", done.stderr
