"""What several test files share."""

import os
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import aioloader
from tests import warm

PROFILE = os.environ.get("HYPOTHESIS_PROFILE", "quick")
PATIENCE = 20


def load(pipeline, **options):
    """One epoch as a list."""
    with aioloader.Loader(pipeline, **options) as loader:
        return list(loader)


def until_error(batches):
    """What arrives before the error, and the error."""
    found = []
    try:
        for batch in batches:
            found.append(batch)
    except Exception as error:
        return found, error
    raise AssertionError("no error was raised")


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def examples(full):
    """How many examples a property gets, given how many it has in `make test-all`."""
    return max(2, full * {"quick": 20, "full": 100, "long": 3000}[PROFILE] // 100)


def eventually(condition, timeout=PATIENCE):
    """For a state that has no event to wait on."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def settled(measure, quiet=0.25):
    """The value of `measure` once it has stopped changing: the only way to see that nothing more happens."""
    value = measure()
    while True:
        time.sleep(quiet)
        value, before = measure(), value
        if value == before:
            return value


def start_python(*arguments, fresh=False, nested=False, **options):
    """Starts `python *arguments`, and gives a `subprocess.Popen` with text pipes for stdout and stderr.

    `options` are Popen's. On Linux the program is forked with torch imported: see `tests.warm.Popen`, also for
    `nested`. Pass `fresh=True` where the test is about what happens while Python or torch starts.
    """
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(command, **options) if fresh else warm.Popen(command, nested=nested, **options)


def run_python(*arguments, timeout=90, **options):
    """Runs `start_python` to its end, and gives a `subprocess.CompletedProcess`."""
    with start_python(*arguments, **options) as process:
        try:
            printed = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def _script(folder, code):
    (folder / "script.py").write_text(textwrap.dedent(code), encoding="utf-8")
    return folder / "script.py"


def start_script(folder, code, *arguments, **options):
    """`start_python` for `code` as a script in `folder`, for a test that signals it, kills it or talks to it."""
    return start_python(_script(folder, code), *arguments, cwd=folder, **options)


def run_script(folder, code, *arguments, **options):
    """`run_python` for `code` as a script in `folder`."""
    return run_python(_script(folder, code), *arguments, cwd=folder, **options)


def children():
    """This process's children, apart from the server that forks scripts."""
    return {child for child in psutil.Process().children() if child.pid != warm.server_pid}


def need_model(name):
    """Skips the test where Hugging Face cannot be reached, unless that is to be a failure."""
    code = f"import huggingface_hub; huggingface_hub.hf_hub_download({name!r}, 'config.json')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        (pytest.fail if os.environ.get("AIOLOADER_REQUIRE_SERVERS") else pytest.skip)(f"cannot download {name}")


class Gauge:
    """How many calls are inside it at once."""

    def __init__(self):
        self.now = self.peak = 0
        self._lock = threading.RLock()  # A finalizer may leave on a thread that is just entering.

    def __enter__(self):
        with self._lock:
            self.now += 1
            self.peak = max(self.peak, self.now)

    def __exit__(self, *_):
        with self._lock:
            self.now -= 1


class Numbers:
    """A dataset of its own indices."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class AsyncNumbers(Numbers):
    async def __getitem__(self, index):
        return index


class ListedNumbers(Numbers):
    def __getitems__(self, indices):
        return list(indices)


class Stream:
    """An iterable without a length, which can be read again."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from range(self.length)


class AsyncStream:
    def __init__(self, length):
        self.length = length

    async def __aiter__(self):
        for number in range(self.length):
            yield number
