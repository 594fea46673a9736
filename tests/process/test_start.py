"""A worker's start: its time limits, Ctrl-C in the middle of it, and what differs between systems."""

import contextlib
import errno
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest

from aioloader import DataLoader, LoaderError, WorkerDied, source
from aioloader.process import launch, worker
from aioloader.process.child import receive_descriptor, send_descriptor
from aioloader.process.executor import StepService
from aioloader.process.launch import StartTimer, launcher
from aioloader.process.memory import anonymous_file, map_file
from aioloader.process.worker import WorkerProcess, ending
from tests.faulty import go_wrong
from tests.support import PATIENCE, children, eventually, load, run_script
from tests.systems import needs_fork, needs_linux

pytestmark = pytest.mark.usefixtures("warm_workers")


def hang(started, *_):
    started.touch()
    go_wrong("wait")


@pytest.fixture
def expire_when(monkeypatch):
    """Makes a start's time run out once a condition holds, however long this machine takes to get there."""
    wait = StartTimer.wait

    def arrange(condition):
        def wait_until(timer, poll, *_):
            while not condition():
                if poll(0.01):
                    return True
            timer.limit = 0.1
            return wait(timer, poll)

        monkeypatch.setattr(StartTimer, "wait", wait_until)

    return arrange


@pytest.mark.parametrize("kind", ["setup", "worker_init_fn"])
def test_a_preparation_that_never_returns_is_killed_and_named_with_its_line(kind, expire_when, tmp_path):
    prepare = partial(hang, tmp_path / "started")
    expire_when((tmp_path / "started").exists)
    with pytest.raises(WorkerDied, match=rf"did not start within 0\.1 seconds.*{kind}.*_START_TIMEOUT") as raised:
        if kind == "setup":
            load(source(range(9)).map(max, on="process", concurrency=1, setup=prepare, errors="skip", retries=9))
        else:
            list(DataLoader(range(9), num_workers=1, worker_init_fn=prepare, errors="skip", retries=9))
    assert "the faulty line" in raised.value.stack and "the faulty line" in str(raised.value)
    del raised


@needs_fork
def test_a_fork_that_inherits_a_held_lock_has_the_short_limit(monkeypatch):
    monkeypatch.setattr(launch, "_BARE_FORK", 0.5)
    holding, done = threading.Event(), threading.Event()

    def hold():
        with np.random.get_bit_generator().lock:
            holding.set()
            done.wait()

    (holder := threading.Thread(target=hold)).start()
    holding.wait()
    worker = WorkerProcess(launcher(multiprocessing.get_context("fork")), StepService([]))
    done.set()
    holder.join()
    with contextlib.closing(worker), pytest.raises(WorkerDied, match=r"0\.5 seconds.*held a lock.*'spawn'"):
        worker.begin(bool)


@needs_fork
def test_the_short_limit_of_a_fork_does_not_cover_worker_init_fn(monkeypatch):
    limits, wait = [], StartTimer.wait
    monkeypatch.setattr(StartTimer, "wait", lambda timer, poll: limits.append(timer.limit) or wait(timer, poll))
    assert list(DataLoader([7], num_workers=1, multiprocessing_context="fork")) == [7] and limits == [30, 1800]


@pytest.mark.slow
def test_a_new_interpreter_that_hangs_in_the_script_is_killed_however_large_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOLOADER_START_TIMEOUT", "0.3")
    code = """
        import time
        if __name__ != "__main__":
            time.sleep(600)
        import aioloader
        list(aioloader.DataLoader(bytes(10**7), num_workers=1, multiprocessing_context="spawn"))
    """
    last = run_script(tmp_path, code).stderr.splitlines()[-1]
    assert "WorkerDied" in last and "within 0.3 seconds" in last and "if __name__ == '__main__':" in last


@needs_linux
def test_an_interpreter_that_never_gets_to_fork_is_killed(tmp_path, monkeypatch):
    (tmp_path / "aioloader.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AIOLOADER_START_TIMEOUT", "0.3")
    with pytest.raises(WorkerDied, match=r"within 0\.3 seconds.*forked from"):
        load(source(range(99)).map(abs, on="process", concurrency=3))


def test_the_limit_is_set_by_a_variable(monkeypatch):
    monkeypatch.setenv("AIOLOADER_START_TIMEOUT", "inf")
    assert StartTimer().limit == StartTimer(bare_fork=True).limit == math.inf
    monkeypatch.setenv("AIOLOADER_START_TIMEOUT", "0.625")
    waits = []
    assert not StartTimer().wait(waits.append) and waits == [0.25, 0.25, 0.125]
    for text in ("soon", "0", "-1", "nan"):
        monkeypatch.setenv("AIOLOADER_START_TIMEOUT", text)
        with pytest.raises(ValueError, match=f"AIOLOADER_START_TIMEOUT must be .* not '{text}'"):
            StartTimer()


def press_ctrl_c():
    """As when another thread takes the signal: this thread's mask does not keep the handler from running."""
    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)


def run_out_of_descriptors():
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "error"),
    [
        (multiprocessing, "Pipe", press_ctrl_c, KeyboardInterrupt),
        (multiprocessing.Process, "_Popen", press_ctrl_c, KeyboardInterrupt),
        (worker, "anonymous_file", press_ctrl_c, KeyboardInterrupt),
        (worker, "send_descriptor", press_ctrl_c, KeyboardInterrupt),
        (worker, "open_status", run_out_of_descriptors, OSError),
    ],
)
def test_a_start_that_is_cut_short_leaves_no_worker_or_descriptor(owner, name, fault, error, monkeypatch):
    original, kept = getattr(owner, name), []

    def step(*arguments):
        kept.append(result := original(*arguments))  # so that no garbage collection does our cleaning
        if len(kept) == 1:
            fault()
        return result

    monkeypatch.setattr(owner, name, staticmethod(step) if isinstance(owner, type) else step)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error) as raised:
            WorkerProcess(launcher(multiprocessing), StepService([]))
        assert not multiprocessing.active_children() and raised.traceback
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert name != "Pipe" or all(end.closed for end in kept[0])
        assert name != "_Popen" or kept[0].poll() is not None
    finally:
        signal.signal(signal.SIGINT, handler)
        kept.clear()
        del raised


def test_a_dataset_that_cannot_be_sent_leaves_no_half_started_worker(capfd):
    before = children()
    with pytest.raises(LoaderError, match="cannot pickle"):
        list(DataLoader([threading.Lock()], num_workers=1, multiprocessing_context="spawn"))
    assert children() == before and not capfd.readouterr().err


def test_a_worker_that_nobody_kept_is_ended():
    before = children()
    WorkerProcess(launcher(multiprocessing), StepService([]))
    assert eventually(lambda: children() == before, PATIENCE) and not multiprocessing.active_children()


def test_a_descriptor_arrives_fit_to_map_and_is_not_inherited():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, open(anonymous_file(8), "rb") as sent:
        send_descriptor(ours, sent.fileno(), os.getpid())
        with open(receive_descriptor(theirs), "rb") as received:
            map_file(received.fileno(), 8)[:] = 7
            assert sent.read() == bytes([7] * 8) and not os.get_inheritable(received.fileno())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no Unix sockets to send descriptors over")
def test_a_descriptor_is_sent_again_while_the_buffer_is_full_as_on_macos(monkeypatch):
    refusals, send = [errno.EPIPE, None, errno.EMSGSIZE, errno.EMSGSIZE], socket.send_fds

    def refuse(*arguments):
        if code := refusals.pop():
            raise OSError(code, os.strerror(code))
        send(*arguments)

    monkeypatch.setattr(socket, "send_fds", refuse)
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, open(anonymous_file(8), "rb") as sent:
        send_descriptor(ours, sent.fileno(), os.getpid())
        with open(receive_descriptor(theirs), "rb") as received:
            assert os.path.sameopenfile(sent.fileno(), received.fileno()) and not theirs.poll()
        with pytest.raises(BrokenPipeError):
            send_descriptor(ours, sent.fileno(), os.getpid())


def test_a_crash_on_windows_is_named():
    assert ending(0xC0000005) == "crashed with an access violation (0xC0000005)"
    assert ending(0xC0000374) == "crashed with a Windows exception (0xC0000374)"
