"""A leak check around every test, and the loopback servers."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import psutil
import pytest
import torch

import aioloader
import bench.nginx
import bench.s3
from aioloader.process.fork_server import release_fork_server
from bench.servers import Missing
from tests import warm
from tests.server import Server
from tests.support import PROFILE, children, eventually

with contextlib.suppress(ImportError):  # The tests that run on Windows need no hypothesis.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=20,
        suppress_health_check=list(HealthCheck),
    )
    settings.register_profile("full", settings.get_profile("quick"), max_examples=100)
    settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
    settings.load_profile(PROFILE)
    if settings().derandomize:
        from hypothesis.internal.conjecture import providers

        # Or it draws constants from the modules imported so far, and the examples depend on which tests ran before.
        providers.is_local_module_file = lambda path: False


os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that is made.


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the scripts that the tests interrupt."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def _start_obstore():
    """Its runtime keeps descriptors too. No test may find this machine's own credentials, or look for them."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    with contextlib.suppress(ImportError):  # The GPU tests need none of the extras.
        from obstore.store import MemoryStore

        async def put():
            await MemoryStore().put_async("a", b"")

        asyncio.run(put())
        MemoryStore().put("a", b"")


@pytest.fixture(scope="session", autouse=True)
def warmed_up():
    """The first event loop and the first use of a GPU open descriptors that stay for the process's life."""
    with aioloader.Loader(aioloader.source([1]).batch(1), device="auto") as loader:
        list(loader)
    if sys.platform != "win32":
        resource_tracker.ensure_running()
    if multiprocessing.get_all_start_methods()[0] == "forkserver":  # the default from Python 3.14
        # Or each worker imports them anew, with the module of its test.
        forkserver.set_forkserver_preload(["aioloader.dropin.dataloader", "hypothesis", "pytest", "tests.support"])
        (first := multiprocessing.Process()).start()  # It waits for those imports, so that no test does.
        first.join()
        first.close()
    _start_obstore()
    gc.freeze()  # so that each test's collection need not walk through torch


def _descriptors():
    """Windows counts locks and finished threads among its handles, so they are not counted there."""
    return 0 if sys.platform == "win32" else psutil.Process().num_fds()


@pytest.fixture(autouse=True)
def leak_check(monkeypatch):
    """No test may leave a thread, a descriptor, a child process or a task of ours behind."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    threads, descriptors, processes = set(threading.enumerate()), _descriptors(), children()
    portals = []
    portal_to = aioloader.epoch.portal_to
    monkeypatch.setattr(aioloader.epoch, "portal_to", lambda loop: portals.append(portal_to(loop)) or portals[-1])
    yield

    def leaks():
        gc.collect()
        release_fork_server()  # It stays, as a leak, if anything still uses it.
        if stores := sys.modules.get("obstore.store"):
            stores.MemoryStore()  # On a busy machine, its threads may have let go of a connection only after closing.
        return [
            *(set(threading.enumerate()) - threads),
            *["a descriptor"] * (_descriptors() - descriptors),
            *(children() - processes),
            *(
                task
                for portal in portals
                for task in portal.tasks
                if not (isinstance(task, asyncio.Task) and task.done())
            ),
        ]

    assert eventually(lambda: not leaks(), timeout=5), leaks()
    gc.freeze()  # so that later collections need not walk through what this test imported


@pytest.fixture
def warm_workers(monkeypatch):
    """The interpreters that aioloader starts through `subprocess` have torch imported already: see `tests.warm`."""
    monkeypatch.setattr(subprocess.Popen, "_execute_child", warm.Popen._execute_child)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def gate():
    """An event that stuck functions wait on. It opens when the test ends, so that their threads can."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def interrupt_start(monkeypatch):
    """Ctrl-C comes inside the next `Thread.start`, before or after the launch. Gives a list of what was launched."""

    def interrupt(launched):
        start, threads = threading.Thread.start, []

        def interrupted(thread):
            monkeypatch.setattr(threading.Thread, "start", start)
            if launched:
                start(thread)
                threads.append(thread)
            raise KeyboardInterrupt

        monkeypatch.setattr(threading.Thread, "start", interrupted)
        return threads

    return interrupt


def _started(serving):
    try:
        with serving as address:
            yield address
    except Missing as missing:
        if os.environ.get("AIOLOADER_REQUIRE_SERVERS"):
            raise
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The `storage=` of a real S3 server."""
    yield from _started(bench.s3.serving(tmp_path_factory.mktemp("s3")))


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    """A folder, and the URL that nginx serves it at."""
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "data").mkdir()
    for url in _started(bench.nginx.serving(folder, delays=False)):
        yield folder / "data", f"{url}/now"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A home folder of the test's own, for a server's token. Downloaded models stay in the real one."""
    monkeypatch.delenv("AIOLOADER_TOKEN", raising=False)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
    folder = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    return folder
