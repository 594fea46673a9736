"""The facts about an installation that explain most crashes at the first iteration."""

import multiprocessing
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from aioloader.executors import limits
from aioloader.executors.portals import new_loop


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
