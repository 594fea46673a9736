"""Find what would crash or hang at the first iteration: in this installation, or in your own dataset."""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from aioloader.cli.trials import REMEDIES
from aioloader.executors import limits
from aioloader.executors.portals import new_loop
from aioloader.process.child import STACK_SIGNAL
from aioloader.process.status import format_dump
from aioloader.process.worker import ending

# The facts about an installation that explain most crashes at the first iteration.


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "FAULT"]
    detail: str
    remedy: str = ""


def facts() -> Iterator[Check]:
    yield Check("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _torch()
    yield cuda_verdict(torch.version.cuda, _driver_version(), torch.cuda.is_available())
    with closing(new_loop()) as loop:
        yield Check("event loop", "ok", type(loop).__module__.partition(".")[0])
    yield Check("start method", "ok", f"{multiprocessing.get_start_method()} for DataLoader's workers")
    quota = limits.cpu_quota()
    limited = "no quota" if quota == float("inf") else f"a quota of {quota:g}"
    yield Check("cpu", "ok", f"{os.cpu_count()} cores, {limited}, {limits.cores()} for this rank")
    yield _shared_memory()
    descriptors = limits.descriptor_limit()
    if descriptors < 256:
        yield Check("descriptor limit", "warning", f"{descriptors}, which caps concurrency", "raise it: ulimit -n 4096")
    else:
        yield Check("descriptor limit", "ok", str(descriptors))


def _torch() -> Check:
    versions = f"{torch.__version__} with NumPy {np.__version__}"
    try:
        torch.from_numpy(np.zeros(1))
    except Exception as error:
        return Check("torch", "FAULT", f"{versions}: {error}", "install a torch that was built for this NumPy")
    return Check("torch", "ok", versions)


def _driver_version() -> str | None:
    """The newest CUDA that the NVIDIA driver supports, if there is a driver."""
    try:
        report = subprocess.run(["nvidia-smi", "--query"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return next((line.split(":")[1].strip() for line in report.splitlines() if line.startswith("CUDA Version")), None)


def cuda_verdict(built_for: str | None, driver: str | None, available: bool) -> Check:
    built = f"torch is built for CUDA {built_for}" if built_for else "torch is built without CUDA"
    detail = f"{built}; " + (f"the driver supports CUDA {driver}" if driver else "no NVIDIA driver answers")
    if available or driver is None:
        return Check("cuda", "ok", detail)
    if built_for is None:
        return Check("cuda", "warning", detail, "to use the GPU, install a CUDA build of torch")
    if int(built_for.split(".")[0]) > int(driver.split(".")[0]):
        return Check("cuda", "FAULT", detail, f"upgrade the driver, or install torch built for CUDA {driver} or older")
    return Check(
        "cuda", "warning", f"{detail}; torch sees no GPU", "check CUDA_VISIBLE_DEVICES and the container's GPUs"
    )


def _shared_memory() -> Check:
    if not os.path.isdir("/dev/shm"):
        return Check("shared memory", "ok", "no /dev/shm; batches come through unnamed temporary files")
    free = shutil.disk_usage("/dev/shm").free // 2**20
    return Check("shared memory", "ok", f"{free:,} MiB free in /dev/shm, which our batches do not use")


# Running the trials in a child, so that a crash or a hang in one is a finding and not the end.

_START = 120.0  # importing torch from a cold network disk
_BOOT = "import os, sys; from aioloader.cli.trials import main; main(*sys.argv[1:]); os._exit(0)"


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


# The command.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="module:name",
        help="a dataset, DataLoader, Pipeline or Loader, or a function without arguments that returns one",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--timeout", type=float, default=30, help="seconds before a step counts as hung (default: 30)")


def run(arguments: argparse.Namespace) -> int:
    checks = []
    for check in examine(arguments.target, arguments.timeout):
        checks.append(check)
        if not arguments.json:
            print(f"{check.status:<8}{check.name}: {check.detail}".replace("\n", "\n" + " " * 8), flush=True)
            if check.remedy:
                print(f"{'':<8}remedy: {check.remedy}")
    fault = next((check.name for check in checks if check.status == "FAULT"), None)
    if arguments.json:
        report = {"ok": not fault, "first_fault": fault, "checks": list(map(dataclasses.asdict, checks))}
        print(json.dumps(report, indent=2))
    else:
        print(f"\nThe first step that fails: {fault}" if fault else "\nNo fault found.")
    return 1 if fault else 0
