"""A leak check around every test, and the loopback server."""

import asyncio
import gc
import os
import threading
from multiprocessing import resource_tracker

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

import aioloader
from tests.server import Server
from tests.support import eventually

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def warmed_up():
    """The first event loop and the first use of a GPU open descriptors that stay for the process's life."""
    with aioloader.Loader(aioloader.source([1]).batch(1), device="auto") as loader:
        list(loader)
    resource_tracker.ensure_running()
    gc.freeze()  # so that each test's collection need not walk through torch


@pytest.fixture(autouse=True)
def leak_check(monkeypatch):
    """No test may leave a thread, a descriptor, a child process or a task of ours behind."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    process = psutil.Process()
    threads, descriptors, children = set(threading.enumerate()), process.num_fds(), set(process.children())
    portals = []
    portal_to = aioloader.loader.portal_to
    monkeypatch.setattr(aioloader.loader, "portal_to", lambda loop: portals.append(portal_to(loop)) or portals[-1])
    yield

    def leaks():
        gc.collect()
        return [
            *(set(threading.enumerate()) - threads),
            *["a descriptor"] * (process.num_fds() - descriptors),
            *(set(process.children()) - children),
            *(
                task
                for portal in portals
                for task in portal.tasks
                if not (isinstance(task, asyncio.Task) and task.done())
            ),
        ]

    assert eventually(lambda: not leaks(), timeout=5), leaks()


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
