"""What this process may use of the machine, which sets the ceilings of `concurrency="auto"`."""

import math
import os
import sys
from pathlib import Path

from aioloader.executors.ranks import cpus_of_job, ranks_on_machine


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of our control group and its parents, in cores. Infinite without one."""
    folders = {root, root / "cpu"}
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders.update((root / "cpu" if controllers else root) / part for part in (own, *own.parents))
    tightest = math.inf
    for folder in folders:
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        words = (_read(folder / "cpu.max") or version_1).split()
        if len(words) == 2 and words[0].isdecimal():
            tightest = min(tightest, int(words[0]) / int(words[1]))
    return tightest


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cores() -> int:
    """This rank's share of the machine's cores, within its affinity. Where srun binds tasks, that is the share."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared = min(cpus_of_job() or max(allowed, os.cpu_count() or 1), cpu_quota())
    return max(1, min(allowed, math.ceil(shared) // ranks_on_machine()))


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return 2048
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def thread_ceiling() -> int:
    return max(2, min(16 * cores(), 128, descriptor_limit() // 8))


def process_ceiling() -> int:
    return max(2, min(2 * cores(), descriptor_limit() // 16))


def task_ceiling() -> int:
    """For async calls, each of which may hold a connection."""
    return max(2, min(128 * cores(), 256, descriptor_limit() // 4))
