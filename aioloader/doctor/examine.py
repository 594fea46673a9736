"""Running the trials in a child, so that a crash or a hang in one is a finding and not the end."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from aioloader.doctor.environment import Check, facts
from aioloader.doctor.trials import REMEDIES
from aioloader.executors.process.child import STACK_SIGNAL
from aioloader.executors.process.status import format_dump
from aioloader.executors.process.worker import ending

_START = 120.0  # importing torch from a cold network disk
_BOOT = "import os, sys; from aioloader.doctor.trials import main; main(*sys.argv[1:]); os._exit(0)"


def examine(target: str | None, timeout: float) -> Iterator[Check]:
    yield from facts()
    yield from _tried("", max(timeout, 30.0))
    if target:
        yield from _tried(target, timeout)


def _tried(target: str, timeout: float) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        reports, stacks, output = (Path(folder, name) for name in ("reports", "stacks", "output"))
        reports.touch()
        stacks.touch()
        with output.open("w") as printed:
            command = [sys.executable, "-c", _BOOT, str(reports), str(stacks), target]
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=printed, stderr=printed, start_new_session=True
            )
        try:
            step, read, deadline = "start", 0, time.monotonic() + _START
            while True:
                code = child.poll()
                lines = reports.read_text().split("\n")[read:-1]
                read += len(lines)
                for name, status, detail in map(json.loads, lines):
                    step, deadline = name if status == "begun" else "", time.monotonic() + timeout
                    if status != "begun":
                        yield Check(name, status, detail, "" if status == "ok" else REMEDIES[name])
                if code is not None or time.monotonic() > deadline:
                    break
                time.sleep(0.02)
            if step:
                if code is None:
                    _ask_for_stacks(child)
                how = f"no answer within {timeout:g} s" if code is None else f"the process {ending(code)}"
                where = _users_stack(stacks.read_text(errors="replace")) or output.read_text(errors="replace")[-2000:]
                yield Check(
                    step, "FAULT", f"{how}\n{where}".rstrip(), REMEDIES.get(step, REMEDIES["load with 0 workers"])
                )
        finally:
            _kill_all(child)


def _ask_for_stacks(child: "subprocess.Popen[bytes]") -> None:
    if STACK_SIGNAL is not None:
        child.send_signal(STACK_SIGNAL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.5)


def _users_stack(dump: str) -> str:
    """Of all the threads in a dump, the one that crashed, else those that are inside the user's code."""
    threads = re.split(r"^(?=Thread |Current thread )", dump, flags=re.MULTILINE)
    stacks = [format_dump(thread) for thread in threads]
    library = os.path.dirname(os.__file__)
    theirs = [stack for stack in stacks if stack and not stack.startswith(f'  File "{library}{os.sep}threading')]
    return "".join(stack for stack in theirs if "aioloader" + os.sep not in stack) or "".join(theirs)


def _kill_all(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
    child.wait()
