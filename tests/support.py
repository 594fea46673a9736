"""What several test files share."""

import os
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import aioloader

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


def run_script(folder, code, *arguments, timeout=90):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=folder)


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
